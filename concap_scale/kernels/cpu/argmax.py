"""Labelling: one SGEMM, with a running argmax taken while its result is still in cache."""

import numpy as np

from concap_scale.kernels.backend import label_dtype
from concap_scale.kernels.cpu.simd import kernel

SCORE_ROWS = 2560  # (concept, class) pairs per product: enough to hide the cost of packing the points


def label(slopes: np.ndarray, offsets: np.ndarray, points: np.ndarray) -> np.ndarray:
    n_concepts, n_slopes, n_features = slopes.shape
    labels = np.zeros((n_concepts, len(points)), label_dtype(n_slopes + 1))
    step = max(1, SCORE_ROWS // n_slopes)
    for first in range(0, n_concepts, step):
        concepts = slice(first, first + step)
        best = np.repeat(offsets[concepts, :1], len(points), axis=1)
        for start in range(0, n_slopes, SCORE_ROWS):
            block = slopes[concepts, start : start + SCORE_ROWS]
            scores = (block.reshape(-1, n_features) @ points.T).reshape(*block.shape[:2], -1)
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
                score = row[n] + offset
                wins = score > top[n]  # strictly, so that the first of equals stays
                top[n] = score if wins else top[n]
                winner[n] = candidate if wins else winner[n]
