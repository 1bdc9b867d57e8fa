"""Labelling in 8-bit integers, which x86 multiplies two to four times as fast as float32.

Each score gets a margin of Z standard deviations of its rounding error. A class that leads by more than the margins
is the argmax. Where none does, the scores of the contenders are computed again in float32. The errors are sums of
independent uniform terms, so a rival is wrongly ruled out with a chance under `exp(-Z^2 / 2)`, for any data.
"""

import math

import numpy as np

from concap_scale.kernels.backend import label_dtype
from concap_scale.kernels.cpu.products import multiply, two_dots
from concap_scale.kernels.cpu.rounding import (
    DIRECTIONS,
    LANES,
    LEADING,
    PANEL,
    ROWS,
    SHIFT,
    SQUARED_MARGIN,
    UNIT,
    Rounded,
    round_slopes,
)
from concap_scale.kernels.cpu.simd import (
    aligned_copy,
    aligned_zeros,
    as_floats,
    has,
    helper,
    kernel,
    larger,
    load,
    multiply_add,
    root,
    splat,
    store,
)

# Outside these limits SGEMM is quicker.
FEATURES = range(128, 4097)
MIN_SLOPES = 128  # in a batch, to repay rounding the points
MIN_POINTS = 512  # in the first block, to repay rounding the slopes
MAX_DOUBT = 0.1  # the share of the scores that are computed again

SLAB_BYTES = 6 << 20  # of float32 slopes, which stay in the last-level cache while a block of points goes past
FEW_SLOPES = 32  # with fewer than these in a concept, a panel's doubts need most of them, so all are fetched ahead


def suits(n_features: int) -> bool:
    return has("avx2") and n_features in FEATURES


def pays(slopes: np.ndarray, n_points: int) -> bool:
    return suits(slopes.shape[2]) and slopes[..., 0].size >= MIN_SLOPES and n_points >= MIN_POINTS


class Screen:
    """A batch of concepts, rounded once for many blocks of points that were rounded with the same `directions`."""

    def __init__(self, slopes: np.ndarray, offsets: np.ndarray, directions: np.ndarray) -> None:
        n_concepts, n_slopes, n_features = slopes.shape
        self.directions, self._shape, self._slabs = directions, offsets.shape, []
        step = math.ceil(n_concepts / math.ceil(slopes.nbytes / SLAB_BYTES))
        for first in range(0, n_concepts, step):
            some = slice(first, first + step)
            rows = aligned_copy(slopes[some]).reshape(-1, n_features)
            self._slabs.append((some, rows, np.ascontiguousarray(offsets[some]), *round_slopes(rows, directions)))
        self._scratch = (
            aligned_zeros((ROWS, PANEL), np.int32),
            aligned_zeros((n_slopes + 2, PANEL), np.float32),
            aligned_zeros((3, PANEL), np.uint32),
            np.empty(n_slopes + 1, np.uint32),
        )

    def label(self, points: np.ndarray, rounded: Rounded) -> np.ndarray | None:
        """None if so many scores are close that it is quicker to compute them all in float32."""
        n_concepts, n_classes = self._shape
        labels = np.empty((n_concepts, len(points)), label_dtype(n_classes))
        for some, *concepts in self._slabs:
            if not _label(*concepts, points, *rounded, MAX_DOUBT, *self._scratch, labels[some]):
                return None
        return labels


@kernel
def _label(
    slopes: np.ndarray,
    offsets: np.ndarray,
    slope_words: np.ndarray,
    slope_terms: np.ndarray,
    points: np.ndarray,
    point_words: np.ndarray,
    point_terms: np.ndarray,
    max_doubt: float,
    products: np.ndarray,
    bounds: np.ndarray,
    tally: np.ndarray,
    rivals: np.ndarray,
    labels: np.ndarray,
) -> bool:
    n_slopes, doubts = offsets.shape[1] - 1, 0
    n_fetched = ROWS if n_slopes < FEW_SLOPES else 0
    for start in range(0, len(points), PANEL):
        n_points, row, terms = min(PANEL, len(points) - start), 0, point_terms[start // PANEL]
        for i in range(len(offsets)):
            first = i * n_slopes
            _open(offsets[i, 0], bounds)
            for u in range(1, n_slopes + 1):
                if row % ROWS == 0:
                    multiply(slope_words, row, point_words, start, products, slopes[row : row + n_fetched])
                _bound(products[row % ROWS], slope_terms[row], terms, offsets[i, u], bounds[u], bounds[n_slopes + 1])
                row += 1
            for k in range(_contend(bounds, n_points, tally)):
                n = tally[2, k]
                count = _list_rivals(bounds, n, rivals)
                tally[1, n] = _settle(slopes[first:], offsets[i], points[start + n], rivals[:count])
                doubts += count
            for n in range(n_points):
                labels[i, np.uintp(start + n)] = tally[1, n]
        if doubts > max_doubt * len(slopes) * (start + PANEL):
            return False
    return True


@helper
def _open(offset: float, bounds: np.ndarray) -> None:
    """Begins a concept with class 0, which has no slope and so no error.

    For each point, the rows of `bounds` hold the most that each class can score, and last the least that the best can.
    """
    for n in range(PANEL):
        bounds[0, n] = bounds[len(bounds) - 1, n] = offset


@helper
def _bound(
    products: np.ndarray,
    slope: np.ndarray,
    points: np.ndarray,
    offset: np.float32,
    upper: np.ndarray,
    floor: np.ndarray,
) -> None:
    """One slope's scores at a panel of points, from their products in bytes and the terms of both."""
    for n in range(0, PANEL, LANES):
        exact = splat(offset, LANES)
        for k in range(LEADING, LEADING + DIRECTIONS):
            exact = multiply_add(splat(slope[k], LANES), load(points, k * PANEL + n, LANES), exact)
        shift = splat(slope[SHIFT], LANES) + load(points, SHIFT * PANEL + n, LANES)
        unit = splat(slope[UNIT], LANES) * load(points, UNIT * PANEL + n, LANES)
        margin = root(splat(slope[SQUARED_MARGIN], LANES) + load(points, SQUARED_MARGIN * PANEL + n, LANES))
        product = as_floats(load(products, n, LANES)) - shift
        store(upper, n, multiply_add(product + margin, unit, exact))
        store(floor, n, larger(multiply_add(product - margin, unit, exact), load(floor, n, LANES)))


@helper
def _contend(bounds: np.ndarray, n_points: int, tally: np.ndarray) -> int:
    """Fills `tally` with each point's contenders, their sum, and a list of the points in doubt. Returns its length."""
    floor, contenders, winner, doubtful = bounds[len(bounds) - 1], tally[0], tally[1], tally[2]
    for n in range(PANEL):
        contenders[n] = winner[n] = 0
    for u in range(len(bounds) - 1):
        for n in range(PANEL):
            contends = not bounds[u, n] < floor[n]  # a score that overflowed to NaN contends too
            contenders[n] += contends
            winner[n] += contends * u
    count = np.uintp(0)
    for n in range(n_points):
        doubtful[count] = n
        count += np.uintp(contenders[n] != 1)
    return int(np.intp(count))


@helper
def _list_rivals(bounds: np.ndarray, n: int, rivals: np.ndarray) -> int:
    """The classes from 1 on that contend at point `n`. Returns their number."""
    floor, count = bounds[len(bounds) - 1, n], np.uintp(0)
    for u in range(1, len(bounds) - 1):
        rivals[count] = u
        count += np.uintp(not bounds[u, n] < floor)
    return int(np.intp(count))


@helper
def _settle(slopes: np.ndarray, offsets: np.ndarray, point: np.ndarray, rivals: np.ndarray) -> int:
    """The first argmax in float32 among class 0 and the rivals."""
    best, winner = offsets[0], 0
    for k in range(0, len(rivals), 2):
        u, v = np.intp(rivals[k]), np.intp(rivals[min(k + 1, len(rivals) - 1)])
        first, second = two_dots(slopes[u - 1], slopes[v - 1], point)
        for label, score in ((u, first + offsets[u]), (v, second + offsets[v])):
            if score > best:  # strictly, so that the first of equals stays
                best, winner = score, int(label)
    return winner
