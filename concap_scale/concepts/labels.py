"""The label matrix H, a band of rows at a time."""

import functools
from collections.abc import Iterator

import numpy as np

from concap_scale.concepts.tangents import ModelJob
from concap_scale.kernels import Array
from concap_scale.store import ChunkedArray, spans

FLOAT32_MAX = float(np.finfo(np.float32).max)


def relative_to_first_output(
    weights: np.ndarray, bias: np.ndarray, centre: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The same classifiers, as slopes and offsets for `Backend.label` on points less `centre`.

    An argmax ignores what all outputs share, so output 0 needs no slope, which saves 1/U of the work. Offsets
    are taken from the largest instead: output 0 may be masked with a bias of -1e9.
    """
    offsets = bias + np.einsum("bud,d->bu", weights, centre, dtype=float)
    if weights.shape[1] == 1:  # one output competes with the constant 0
        slopes, offsets = weights, np.hstack([np.zeros_like(offsets), offsets])
    else:
        slopes = weights[:, 1:] - weights[:, :1]
    return slopes, np.maximum(offsets - offsets.max(axis=1, keepdims=True), -FLOAT32_MAX).astype(np.float32)


class LabelBands(ModelJob):
    """Labels stored concepts or, given a model, concepts that are made and dropped."""

    def __call__(self, block: int) -> int:
        """Returns how many concepts give their own point another class than the network does."""
        if self.store.is_finished("labels", block):
            return 0
        stored, blocks = self.store.array("labels"), self.store.manifest.blocks
        with self.store.block("labels", block) as (band,):
            labels = np.empty((band.stop - band.start, stored.shape[1]), stored.dtype)
            for part in spans(len(labels), blocks.batch):
                rows = slice(band.start + part.start, band.start + part.stop)
                slopes, offsets = relative_to_first_output(*self._concepts(rows), self._centre)
                labels[part] = self.backend.label(slopes, offsets, self._evaluation_points())
            stored.write(labels, band)
            return self._disagreements(labels, band)

    def _concepts(self, rows: slice) -> tuple[np.ndarray, np.ndarray]:
        if self.model is not None:
            return self.concepts(rows)
        return self.store.array("concepts/weights").read(rows), self.store.array("concepts/bias").read(rows)

    @property
    def _points(self) -> ChunkedArray:
        return self.store.array("points" if self.store.manifest.problem.layer is None else "features")

    @functools.cached_property
    def _centre(self) -> np.ndarray:
        """Any point inside the cloud will do. Without one, float32 scores cancel badly far from the origin."""
        first = self._points.read(slice(0, self.store.manifest.blocks.points))
        return first.reshape(len(first), -1).mean(axis=0, dtype=float).astype(np.float32)

    @functools.cached_property
    def _chosen(self) -> np.ndarray:
        return self.store.array("eval_indices").read()

    def _evaluation_points(self) -> Iterator[Array]:
        for part in spans(len(self._chosen), self.store.manifest.blocks.points):
            yield self.cached(part.start, functools.partial(self._load_points, part))

    def _load_points(self, part: slice) -> Array:
        points = self._points.read(self._chosen[part])
        return self.backend.put(points.reshape(len(points), -1) - self._centre)

    def _disagreements(self, labels: np.ndarray, band: slice) -> int:
        """A tangent touches the network at its own point, so H[i, i] is the prediction, near-ties aside."""
        if self.store.manifest.problem.kind != "model":
            return 0
        columns = np.arange(*np.searchsorted(self._chosen, [band.start, band.stop]))
        rows = self._chosen[columns] - band.start
        return int((labels[rows, columns] != self.store.array("predictions").read(band)[rows]).sum())
