"""Labels a batch of concepts by whichever route is quickest on this processor and these data.

There are two routes: SGEMM, and a screen in bytes, which is two to four times as fast. Both give each score a margin
for its rounding error and leave the labels to `decision`, so both give the same labels.
"""

import functools
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from concap_scale.kernels import label_dtype, round_up
from concap_scale.kernels.cpu import products
from concap_scale.kernels.cpu.decision import Decider
from concap_scale.kernels.cpu.products import PANEL, ROWS, VectorProduct
from concap_scale.kernels.cpu.quantising import Rounded, Rounding, arrange_by_panel, leading_directions, rounded_bytes
from concap_scale.kernels.cpu.simd import aligned_copy, has, reduction

MIN_FEATURES = 32  # Below this, the screen's margins cost more than its product saves.
MAX_DOUBT = 0.2  # The screen gives up once it has had to compute this share of the scores again.
FEW_FEATURES = 4096  # Up to here a panel of whole points fits the cache, and the vector product needs no tile.
TILE_SLOPES = 360  # The scores of a tile with so many stay in the cache.
LARGE_TILE_SLOPES = 1152  # With SGEMM or many features, reading the points costs more than the scores do.
FUSED_BYTES = 6 << 20  # So much of float32 slopes stays in the last-level cache while a block of points goes past.
SGEMM_ERROR = 2.0**-18  # of a score, relative to the sum of its terms' sizes. It is over ten standard deviations.

LEAST_TRIAL = 1 << 23  # Fewer multiplications of a batch with its first block are not worth timing.
TRIAL_ROUNDS = 3


def screen_suits(n_features: int) -> bool:
    return has("avx2") and n_features >= MIN_FEATURES


class PackedPoints:
    """A block of points, which is rounded for the screen when that is first needed."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = aligned_copy(np.asarray(values, np.float32))
        self.nbytes = self.values.nbytes + (rounded_bytes(*values.shape) if screen_suits(values.shape[1]) else 0)
        self.is_reused = False  # whether an earlier batch had it too
        self._rounded: tuple[Rounding, Rounded] | None = None

    def rounded(self, rounding: Rounding) -> Rounded:
        kept = self._rounded
        if kept is None or kept[0] is not rounding:
            kept = self._rounded = rounding, rounding.points(self.values)
        return kept[1]


class _Route:
    """A batch of concepts in slabs, each of which makes one tile of scores with a block of points."""

    def __init__(self, slopes: np.ndarray, offsets: np.ndarray, slab_slopes: int) -> None:
        n_concepts, n_slopes, n_features = slopes.shape
        step = max(1, slab_slopes // n_slopes)
        self._offsets, self._decide = offsets, Decider(n_slopes)
        self._slabs = [slice(first, first + step) for first in range(0, n_concepts, step)]
        self._rows = [slopes[slab].reshape(-1, n_features) for slab in self._slabs]

    def _empty_labels(self, points: PackedPoints) -> np.ndarray:
        n_concepts, n_classes = self._offsets.shape
        return np.empty((n_concepts, len(points.values)), label_dtype(n_classes))


class Screen(_Route):
    def __init__(self, slopes: np.ndarray, offsets: np.ndarray, rounding: Rounding) -> None:
        self._fused = False
        if slopes.shape[2] > FEW_FEATURES:
            slab_slopes = LARGE_TILE_SLOPES
        elif isinstance(rounding.product, VectorProduct):
            self._fused, slab_slopes = True, FUSED_BYTES // slopes[0, 0].nbytes
        else:
            slab_slopes = TILE_SLOPES
        super().__init__(slopes, offsets, slab_slopes)
        self._rounding = rounding
        self._rounded = [rounding.slopes(rows) for rows in self._rows]

    def label(self, points: PackedPoints) -> np.ndarray | None:
        """Return the labels, or None if so many scores are close that computing them all in float32 is quicker."""
        labels, values, rounded = self._empty_labels(points), points.values, points.rounded(self._rounding)
        for slab, rows, (packed, terms) in zip(self._slabs, self._rows, self._rounded, strict=True):
            if self._fused:
                tile, words = self._decide.tile(ROWS, PANEL), (packed, rounded.packed)
            else:
                scratch = self._decide.tile(len(terms), len(values))
                tile, words = self._rounding.product.multiply(packed, rounded.packed, scratch), None
            doubts = self._decide(tile, words, terms, rounded.terms, rows, self._offsets[slab], values, labels[slab])
            if doubts > MAX_DOUBT * len(rows) * len(values):
                return None
        return labels


class Sgemm(_Route):
    """Scores in float32. By Cauchy-Schwarz, the sum of the terms' sizes `sum |w x|` is at most `|w / s| |x s|`.

    The scales s of the columns keep that bound tight in any units.
    """

    def __init__(self, slopes: np.ndarray, offsets: np.ndarray) -> None:
        super().__init__(slopes, offsets, LARGE_TILE_SLOPES)
        self._scales = np.full(slopes.shape[2], np.finfo(np.float32).tiny, float)
        _add_sizes(slopes.reshape(-1, slopes.shape[2]), self._scales)
        self._scales /= slopes[..., 0].size
        self._terms = [_norms(rows, 1 / self._scales) for rows in self._rows]

    def label(self, points: PackedPoints) -> np.ndarray:
        labels, values = self._empty_labels(points), points.values
        point_terms = np.zeros((round_up(len(values), PANEL), 1), np.float32)
        point_terms[: len(values)] = _norms(values, SGEMM_ERROR * self._scales)
        point_terms = arrange_by_panel(point_terms)
        for slab, rows, terms in zip(self._slabs, self._rows, self._terms, strict=True):
            tile = self._decide.tile(len(rows), len(values))
            np.matmul(rows, values.T, out=tile.view(np.float32)[:, : len(values)])
            self._decide(tile, None, terms, point_terms, rows, self._offsets[slab], values, labels[slab])
        return labels


@reduction
def _add_sizes(rows: np.ndarray, sums: np.ndarray) -> None:
    for i in range(len(rows)):
        for k in range(len(sums)):
            sums[k] += abs(rows[i, k])


@reduction
def _norms(rows: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Return the (n, 1) norms of the rows, once each column is multiplied by its scale."""
    norms = np.empty((len(rows), 1), np.float32)
    for i in range(len(rows)):
        squares = 0.0
        for k in range(len(scales)):
            squares += (rows[i, k] * scales[k]) ** 2
        norms[i, 0] = np.sqrt(squares)
    return norms


class Choice(NamedTuple):
    """A screen that beat SGEMM."""

    rounding: Rounding
    least_concepts: float  # A smaller batch does not repay rounding a block of points that may never come again.


class Labeller:
    """Tries the routes on the first batch that it gets for some points, and keeps to the winner."""

    def __init__(self) -> None:
        self.chosen: dict[tuple[int, int], Choice | None] = {}  # None stands for SGEMM.

    @np.errstate(over="ignore", invalid="ignore")  # The guard names a point that is so large.
    def __call__(
        self, slopes: np.ndarray, offsets: np.ndarray, blocks: Iterable[np.ndarray | PackedPoints]
    ) -> np.ndarray:
        slopes, offsets = (np.ascontiguousarray(array, np.float32) for array in (slopes, offsets))
        sgemm = functools.cache(lambda: Sgemm(slopes, offsets))
        screen = functools.cache(lambda rounding: Screen(slopes, offsets, rounding))
        labels: list[np.ndarray] = []
        for block in blocks:
            points = block if isinstance(block, PackedPoints) else PackedPoints(block)
            if points.values.shape[1:] != slopes.shape[2:]:  # The kernels would read past their end.
                raise ValueError(f"{points.values.shape} points do not fit {slopes.shape} slopes")
            if not len(points.values):
                continue
            if not labels:
                choice = self._choose(slopes, offsets, points)
            found = None
            if choice and (points.is_reused or len(slopes) >= choice.least_concepts):
                found = screen(choice.rounding).label(points)
                if found is None:
                    choice = None  # Later blocks would be in doubt too.
            labels.append(sgemm().label(points) if found is None else found)
            points.is_reused = True
        return np.hstack(labels)

    def _choose(self, slopes: np.ndarray, offsets: np.ndarray, points: PackedPoints) -> Choice | None:
        problem = slopes.shape[1], hash(points.values[0].tobytes())
        is_worth_a_trial = screen_suits(slopes.shape[2]) and slopes.size * len(points.values) >= LEAST_TRIAL
        if problem not in self.chosen and is_worth_a_trial:
            one_tile = slice(max(1, TILE_SLOPES // slopes.shape[1]))
            self.chosen[problem] = find_quickest_screen(slopes[one_tile], offsets[one_tile], points)
        return self.chosen.get(problem)


def find_quickest_screen(slopes: np.ndarray, offsets: np.ndarray, points: PackedPoints) -> Choice | None:
    """Return the quickest screen, or None if none both beats SGEMM and gives its labels."""
    sgemm, directions = Sgemm(slopes, offsets), leading_directions(points.values)
    expected, screens = sgemm.label(points), {}
    for product in products.available():
        rounding = Rounding(directions, product)
        screen = Screen(slopes, offsets, rounding)
        labels = screen.label(points)
        if labels is not None and np.array_equal(labels, expected):
            works = functools.partial(screen.label, points), functools.partial(sgemm.label, points)
            screens[rounding] = _time_in_turns(*works)
    if not screens:
        return None
    winner = min(screens, key=lambda rounding: screens[rounding][0])
    screen_seconds, sgemm_seconds = screens[winner]
    if screen_seconds >= sgemm_seconds:
        return None
    (rounding_seconds,) = _time_in_turns(lambda: winner.points(points.values))
    return Choice(winner, len(slopes) * rounding_seconds / (sgemm_seconds - screen_seconds))


def _time_in_turns(*works: Callable[[], object]) -> list[float]:
    """Return the least seconds of each work. They take turns, so that a busy moment on the machine hits all alike."""
    least = [np.inf] * len(works)
    for _ in range(TRIAL_ROUNDS):
        for k, work in enumerate(works):
            start = time.perf_counter()
            work()
            least[k] = min(least[k], time.perf_counter() - start)
    return least
