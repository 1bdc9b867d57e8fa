"""Decides labels from a tile of approximate scores.

Each score has a margin for its rounding error. A class that leads by more than the margins is the argmax. Where none
does, the contenders are scored again by one float32 sum in a fixed order, so the labels do not depend on the route.
"""

import numpy as np

from concap_scale.kernels import round_up
from concap_scale.kernels.cpu.products import LANES, PANEL, ROWS, multiply_panel
from concap_scale.kernels.cpu.quantising import DIRECTIONS, LEADING, SHIFT, SQUARED_MARGIN, UNIT
from concap_scale.kernels.cpu.simd import (
    FLOATS,
    aligned_zeros,
    as_floats,
    bit_of_each,
    helper,
    larger,
    load,
    lowest_bit,
    multiply_add,
    not_below,
    splat,
    starting_at,
    store,
    total,
    zeros,
)
from concap_scale.numba_cache import kernel

Words = tuple[np.ndarray, np.ndarray]  # slopes and points, as `VectorProduct` packs them

FEW_SLOPES = 32  # With fewer in a concept, a panel's doubts need most of them, so all are fetched ahead.
WORD = 32  # The doubts at so many points are the bits of one integer.
RIVALS = 1 << 17  # So many are listed before they are scored again.
STRETCH = 1024  # So many features of all listed rivals are read before the next, so that each row is fetched once.


class Decider:
    """Holds the scratch arrays of one thread. Fresh pages for every tile would cost a tenth of the time."""

    def __init__(self, n_slopes: int) -> None:
        self._tile = np.empty(0, np.int32)
        self._scratch = (
            aligned_zeros((n_slopes + 2, PANEL), np.float32),
            aligned_zeros((PANEL,), np.int32),
            np.empty((RIVALS + PANEL, 3), np.uint32),
            np.empty(RIVALS + PANEL * n_slopes, np.uint32),
            np.empty(RIVALS + PANEL * n_slopes),
        )

    def tile(self, n_rows: int, n_points: int) -> np.ndarray:
        """Return room for a product, in whole panels. The screen's is int32, and SGEMM writes float32 over it."""
        size = n_rows * round_up(n_points, PANEL)
        if len(self._tile) < size:
            self._tile = aligned_zeros((size,), np.int32)
        return self._tile[:size].reshape(n_rows, -1)

    def __call__(self, tile: np.ndarray, words: Words | None, *operands: np.ndarray) -> int:
        """Call `_decide`, given its arguments up to `labels`."""
        arguments = *operands, *self._scratch
        return _decide(tile, tile.view(np.float32), words, *arguments)


@kernel
def _decide(
    integers: np.ndarray,
    floats: np.ndarray,
    words: Words | None,
    slope_terms: np.ndarray,
    point_terms: np.ndarray,
    slopes: np.ndarray,
    offsets: np.ndarray,
    points: np.ndarray,
    labels: np.ndarray,
    bounds: np.ndarray,
    winners: np.ndarray,
    doubts: np.ndarray,
    rivals: np.ndarray,
    sums: np.ndarray,
) -> int:
    """Write the labels of a tile, and return the number of scores that were in doubt.

    The screen's terms are those of `Rounded`. SGEMM has one for each row, and a margin is the product of two.
    Given `words`, the tile is only (ROWS, PANEL), and each product is made just before it is needed.
    For each point, the rows of `bounds` hold the most that each class can score, and last the least that the best can.
    A row of `doubts` has a concept, a point, and where the classes that contend there end in `rivals`.
    """
    n_concepts, n_slopes, floor = len(offsets), offsets.shape[1] - 1, bounds[len(bounds) - 1]
    by_sgemm, n_panels = slope_terms.shape[1] == 1, len(point_terms)
    n_fetched = ROWS if n_slopes < FEW_SLOPES else 0
    n_doubts = n_rivals = n_settled = 0
    n_steps = n_concepts * n_panels
    for step in range(n_steps):
        # SGEMM's large tile is read in order. The screen has many more doubts, and keeps their points in the cache.
        i, panel = divmod(step, n_panels) if by_sgemm else divmod(step, n_concepts)[::-1]
        start, terms = panel * PANEL, point_terms[panel]
        for n in range(PANEL):
            bounds[0, n] = floor[n] = offsets[i, 0]  # Class 0 has no slope, and so no error.
        for u in range(1, n_slopes + 1):
            row = i * n_slopes + u - 1
            at = row * integers.shape[1] + start
            if words is not None:
                at = row % ROWS * PANEL
                if at == 0:
                    multiply_panel(words[0][row // ROWS], words[1], start, integers, slopes[row : row + n_fetched])
            if by_sgemm:
                _bound_floats(starting_at(floats, at), slope_terms[row, 0], terms, offsets[i, u], bounds[u], floor)
            else:
                _bound_integers(starting_at(integers, at), slope_terms[row], terms, offsets[i, u], bounds[u], floor)
        n_points = min(PANEL, len(points) - start)
        for first in range(0, n_points, WORD):
            doubtful = _contend(bounds, first, winners) & ((1 << min(WORD, n_points - first)) - 1)
            while doubtful:
                n = first + lowest_bit(doubtful)
                n_rivals = _list_rivals(bounds, n, rivals, n_rivals)
                doubts[n_doubts, 0], doubts[n_doubts, 1], doubts[n_doubts, 2] = i, start + n, n_rivals
                n_doubts += 1
                doubtful &= doubtful - 1  # This clears the lowest bit.
        for n in range(n_points):
            labels[i, np.uintp(start + n)] = winners[n]
        if n_doubts and (words is not None or by_sgemm or n_rivals >= RIVALS or step == n_steps - 1):
            _settle(slopes, offsets, points, doubts[:n_doubts], rivals[:n_rivals], sums, labels)
            n_settled += n_rivals
            n_doubts = n_rivals = 0
    return n_settled


@helper
def _bound_floats(
    scores: np.ndarray, norm: np.float32, points: np.ndarray, offset: np.float32, upper: np.ndarray, floor: np.ndarray
) -> None:
    for n in range(0, PANEL, LANES):
        _record(load(scores, n, LANES), splat(norm, LANES) * load(points, n, LANES), offset, n, upper, floor)


@helper
def _bound_integers(
    products: np.ndarray,
    slope: np.ndarray,
    points: np.ndarray,
    offset: np.float32,
    upper: np.ndarray,
    floor: np.ndarray,
) -> None:
    """Record the bounds of one class from the screen's products.

    A margin is the root of a sum. Roots are slow, so its tangent at the first point stands in, which lies above.
    """
    first = np.sqrt(slope[SQUARED_MARGIN] + points[SQUARED_MARGIN, 0])
    rate = np.float32(0.5) / first
    base = np.float32(0.5) * first + rate * slope[SQUARED_MARGIN]
    for n in range(0, PANEL, LANES):
        shift = splat(slope[SHIFT], LANES) + load(points, SHIFT * PANEL + n, LANES)
        unit = splat(slope[UNIT], LANES) * load(points, UNIT * PANEL + n, LANES)
        score = (as_floats(load(products, n, LANES)) - shift) * unit
        for k in range(LEADING, LEADING + DIRECTIONS):
            score = multiply_add(splat(slope[k], LANES), load(points, k * PANEL + n, LANES), score)
        margin = multiply_add(splat(rate, LANES), load(points, SQUARED_MARGIN * PANEL + n, LANES), splat(base, LANES))
        _record(score, margin * unit, offset, n, upper, floor)


@helper
def _record(
    score: np.ndarray, margin: np.ndarray, offset: np.float32, n: int, upper: np.ndarray, floor: np.ndarray
) -> None:
    """Store the bounds of scores. The offset comes last: rounding keeps order, so it cannot rule out the argmax."""
    store(upper, n, score + margin + splat(offset, LANES))
    store(floor, n, larger(score - margin + splat(offset, LANES), load(floor, n, LANES)))


@helper
def _contend(bounds: np.ndarray, first: int, winners: np.ndarray) -> int:
    """Write the winners at WORD points from `first` on. Return a bit for each, which is set where it has a rival."""
    floor = load(bounds, (len(bounds) - 1) * PANEL + first, WORD)
    winner = once = twice = zeros(winners, WORD)
    for u in range(len(bounds) - 1):
        contends = not_below(load(bounds, u * PANEL + first, WORD), floor)  # A score that overflowed contends too.
        winner |= contends & splat(np.int32(u), WORD)
        twice |= contends & once
        once |= contends
    store(winners, first, winner)
    return int(np.intp(bit_of_each(twice, 0)))


@helper
def _list_rivals(bounds: np.ndarray, n: int, rivals: np.ndarray, n_rivals: int) -> int:
    """Append the classes from 1 on that contend at point `n` of the panel. Return the length of the list."""
    floor, count = bounds[len(bounds) - 1, np.uintp(n)], np.uintp(n_rivals)
    for u in range(1, len(bounds) - 1):
        rivals[count] = u
        count += np.uintp(not bounds[u, np.uintp(n)] < floor)
    return int(np.intp(count))


@helper
def _settle(
    slopes: np.ndarray,
    offsets: np.ndarray,
    points: np.ndarray,
    doubts: np.ndarray,
    rivals: np.ndarray,
    sums: np.ndarray,
    labels: np.ndarray,
) -> None:
    """Give each label in doubt the first argmax among class 0 and its rivals. The last stretch's answer stands."""
    n_slopes, n_features = offsets.shape[1] - 1, points.shape[1]
    for k in range(len(rivals)):
        sums[k] = 0
    for first in range(0, n_features, STRETCH):
        length, begin = min(STRETCH, n_features - first), 0
        for d in range(len(doubts)):
            i, n, end = doubts[d, 0], doubts[d, 1], int(np.intp(doubts[d, 2]))
            best, winner = np.float64(offsets[i, 0]), np.uint32(0)
            point, row_0 = starting_at(points, n * n_features + first), (i * n_slopes - 1) * n_features + first
            for k in range(begin, end, 2):
                j, m = np.uintp(k), np.uintp(k + 1 if k + 1 < end else k)
                a, b = _two_dots(slopes, row_0 + rivals[j] * n_features, row_0 + rivals[m] * n_features, point, length)
                sums[j], sums[m] = sums[j] + a, sums[m] + b
                for u, score in ((rivals[j], sums[j]), (rivals[m], sums[m])):
                    # Strictly greater, so that the first of equals stays. Rivals ascend, so a maximum selects it.
                    winner = max(winner, np.uint32(u * (score + offsets[i, u] > best)))
                    best = max(best, score + offsets[i, u])
            labels[i, n], begin = winner, end


@helper
def _two_dots(slopes: np.ndarray, a: int, b: int, point: np.ndarray, length: int) -> tuple[np.float32, np.float32]:
    """Multiply `point` by the slopes at offsets a and b, in one order. They share its loads, which are the cost."""
    firsts = seconds = zeros(point, FLOATS)
    vectors = length // FLOATS * FLOATS
    for at in range(0, vectors, FLOATS):
        x = load(point, at, FLOATS)
        firsts = multiply_add(load(slopes, a + at, FLOATS), x, firsts)
        seconds = multiply_add(load(slopes, b + at, FLOATS), x, seconds)
    first, second = total(firsts), total(seconds)
    for at in range(vectors, length):
        first += total(load(slopes, a + at, 1) * load(point, at, 1))
        second += total(load(slopes, b + at, 1) * load(point, at, 1))
    return first, second
