"""Labelling: by the integer screen where that pays, or else by SGEMM with a running argmax."""

import functools
from collections.abc import Iterable

import numpy as np

from concap_scale.kernels.backend import label_dtype
from concap_scale.kernels.cpu import screen
from concap_scale.kernels.cpu.rounding import Rounded, leading_directions, round_points, rounded_bytes
from concap_scale.kernels.cpu.simd import aligned_copy, kernel

SCORE_ROWS = 1280  # (concept, class) pairs per product: enough to hide the cost of packing the points


class Points:
    """A block of points, which is rounded for the screen when that is first needed."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = aligned_copy(values)
        self.nbytes = values.nbytes + (rounded_bytes(*values.shape) if screen.suits(values.shape[1]) else 0)
        self._rounded: tuple[np.ndarray, Rounded] | None = None

    @functools.cached_property
    def directions(self) -> np.ndarray:
        return leading_directions(self.values)

    def rounded(self, directions: np.ndarray) -> Rounded:
        """It is kept for the next call, which has the same directions if it starts from the same block."""
        kept = self._rounded
        if kept is None or not np.array_equal(kept[0], directions):
            kept = self._rounded = directions, round_points(self.values, directions)
        return kept[1]


@np.errstate(over="ignore", invalid="ignore")  # a point that is so large is named by the guard
def label(slopes: np.ndarray, offsets: np.ndarray, blocks: Iterable[np.ndarray | Points]) -> np.ndarray:
    labels: list[np.ndarray] = []
    scratch = np.empty(0, np.float32)
    screened: screen.Screen | None = None
    for block in blocks:
        points, found = block if isinstance(block, Points) else Points(block), None
        if points.values.shape[1:] != slopes.shape[2:]:  # the screen would read past their end
            raise ValueError(f"{points.values.shape} points do not fit {slopes.shape} slopes")
        if not len(points.values):
            continue
        if not labels and screen.pays(slopes, len(points.values)):
            screened = screen.Screen(slopes, offsets, points.directions)
        if screened:
            found = screened.label(points.values, points.rounded(screened.directions))
        if found is None:
            screened = None  # later blocks would be in doubt too
            if len(scratch) < SCORE_ROWS * len(points.values):  # one for all: fresh pages cost a tenth of the time
                scratch = np.empty(SCORE_ROWS * len(points.values), np.float32)
            found = _label_block(slopes, offsets, points.values, scratch)
        labels.append(found)
    return np.hstack(labels)


def _label_block(slopes: np.ndarray, offsets: np.ndarray, points: np.ndarray, scratch: np.ndarray) -> np.ndarray:
    n_concepts, n_slopes, n_features = slopes.shape
    labels = np.zeros((n_concepts, len(points)), label_dtype(n_slopes + 1))
    step = 1 << max(0, (SCORE_ROWS // n_slopes).bit_length() - 1)  # a power of two, so that it divides a batch
    for first in range(0, n_concepts, step):
        concepts = slice(first, first + step)
        best = np.repeat(offsets[concepts, :1], len(points), axis=1)
        for start in range(0, n_slopes, SCORE_ROWS):
            block = slopes[concepts, start : start + SCORE_ROWS]
            scores = scratch[: block[..., 0].size * len(points)].reshape(*block.shape[:2], -1)
            np.matmul(block.reshape(-1, n_features), points.T, out=scores.reshape(-1, len(points)))
            _keep_best(scores, np.ascontiguousarray(offsets[concepts]), start + 1, best, labels[concepts])
    return labels


@kernel
def _keep_best(scores: np.ndarray, offsets: np.ndarray, first_class: int, best: np.ndarray, labels: np.ndarray) -> None:
    for i in range(scores.shape[0]):
        top, winner = best[i], labels[i]
        for u in range(scores.shape[1]):
            row, offset = scores[i, u], offsets[i, first_class + u]
            candidate = labels.dtype.type(first_class + u)
            for n in range(len(row)):
                score, before = row[n] + offset, top[n]
                # Strictly greater, so that the first of equals stays. Candidates ascend, so a maximum selects
                # the winner; a conditional store would not vectorise, and costs ten times as much.
                winner[n] = max(winner[n], labels.dtype.type(candidate * (score > before)))
                top[n] = max(before, score)
