"""Labelling: SGEMM over slabs of (concept, class) rows, with a running argmax."""

from collections.abc import Iterable

import numpy as np

from concap_scale.kernels.backend import Array, label_dtype
from concap_scale.kernels.cuda.workspace import Workspace, ceil_div


def label(work: Workspace, slopes: np.ndarray, offsets: np.ndarray, points: Iterable[Array]) -> np.ndarray:
    n_concepts, n_slopes, n_features = slopes.shape
    if offsets.shape != (n_concepts, n_slopes + 1) or not slopes.dtype == offsets.dtype == np.float32:
        raise ValueError(f"{offsets.shape} {offsets.dtype} offsets do not fit {slopes.shape} {slopes.dtype} slopes")
    offsets = work.upload("the offsets", offsets)
    rows = slopes.reshape(n_concepts * n_slopes, n_features)
    if rows.nbytes <= work.room:  # otherwise they go up a slab at a time, for each block of points
        rows = work.upload("the slopes", rows)

    done: list[np.ndarray] = []
    queued: list[Array] = []  # fetching labels waits for the device, so it is put off while there is room
    for block in points:
        if block.shape[1:] != (n_features,) or block.dtype != np.float32:
            raise ValueError(f"expected float32 points of {n_features}, found {block.shape} {block.dtype}")
        if sum(labels.nbytes for labels in queued) > work.room // 4:
            done += map(work.device.download, queued)
            queued.clear()
        queued.append(_label_block(work, rows, offsets, work.upload("a block of points", block)))
    return np.hstack([*done, *map(work.device.download, queued)])


def _label_block(work: Workspace, rows: Array, offsets: Array, points: Array) -> Array:
    (n_concepts, n_classes), (n_points, n_features) = offsets.shape, points.shape
    n_slopes = n_classes - 1
    labels = work.zeros("a block of labels", (n_concepts, n_points), label_dtype(n_classes))
    carries = [work.zeros("a row of scores", (n_points,), np.float32) for _ in range(2)]

    def step(start: int, stop: int) -> None:
        scores = work.device.upload(rows[start:stop]) @ points.T
        n_threads = (ceil_div(stop, n_slopes) - start // n_slopes) * n_points
        sizes = start, stop, n_slopes, n_points
        work.launch_each("keep_best", labels.dtype, n_threads, scores, offsets, *carries, labels, *sizes)
        carries.reverse()

    if n_points:
        work.in_slabs(step, len(rows), bytes_each=4 * (n_points + n_features))
    return labels
