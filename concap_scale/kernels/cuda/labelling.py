"""Labelling: SGEMM over slabs of (concept, class) rows, with a running argmax."""

import numpy as np

from concap_scale.kernels.backend import Array, label_dtype
from concap_scale.kernels.cuda.workspace import CudaWorkspace
from concap_scale.kernels.workspace import ceil_div


def label_block(work: CudaWorkspace, rows: Array, offsets: Array, points: Array) -> Array:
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
