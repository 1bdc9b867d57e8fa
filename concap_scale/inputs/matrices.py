"""A matrix of labels, or of similarities, as the input of a run."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np

from concap_scale.data import Dataset, open_array, open_points, scan_matrix
from concap_scale.data.blocks import rows_per_block
from concap_scale.data.matrices import renumber, scan_labels
from concap_scale.errors import InputError
from concap_scale.inputs.class_checks import faults_without_a_model
from concap_scale.inputs.source import OnRows, Scan, Source, fingerprint
from concap_scale.options import Inputs
from concap_scale.remarks import doubt, refuse_all
from concap_scale.store import Problem, RunStore, spans


def _open(array: Any, inputs: Inputs, stack: ExitStack) -> Dataset:
    options = {name: getattr(inputs, name) for name in ("drop_column", "header", "encoding", "allow_pickle")}
    return stack.enter_context(open_array(array, **options))


def _fill(out: np.ndarray, dataset: Dataset, rows: slice, put: Callable[[np.ndarray, np.ndarray], object]) -> None:
    """Convert rows in small pieces: the stored type may be eight times as wide as ours."""
    for part in spans(len(out), rows_per_block(dataset.shape)):
        put(dataset.read(rows.start + part.start, rows.start + part.stop), out[part])


class LabelsSource(Source):
    def __init__(self, inputs: Inputs, stack: ExitStack) -> None:
        super().__init__()
        self._labels = _open(inputs.labels, inputs, stack)
        seen = scan_labels(self._labels, first_block_only=True).ids  # enough to refuse a hopeless job at once
        n, m = self._labels.shape
        if inputs.targets is not None:
            if n != m:
                raise InputError(f"--targets needs N x N labels, concept i belonging to point i, not {n:,} x {m:,}.")
            options = {name: getattr(inputs, name) for name in ("classes", "encoding", "allow_pickle")}
            with open_points(np.zeros(n), inputs.targets, **options) as rows:
                self.classes = rows.classes
        if self.classes is not None:
            refuse_all(faults_without_a_model(self.classes))
        self.problem = Problem("labels", n, m, len(seen), has_targets=self.targets is not None)

    def scan(self, on_rows: OnRows) -> Scan:
        found = scan_labels(self._labels, on_rows)
        return Scan({"labels": found.fingerprint, "targets": fingerprint(self.targets)}, found.ids)

    def _values(self, store: RunStore, stage: str, rows: slice) -> list[np.ndarray]:
        band = np.empty((rows.stop - rows.start, self.problem.n_points), store.array("labels").dtype)
        _fill(band, self._labels, rows, lambda block, out: renumber(block, store.manifest.class_ids, out))
        return [band]


class MatrixSource(Source):
    def __init__(self, inputs: Inputs, stack: ExitStack) -> None:
        super().__init__()
        self._matrix = _open(inputs.matrix, inputs, stack)
        n = self._matrix.shape[0]
        if self._matrix.shape != (n, n):
            raise InputError(f"The matrix has shape {self._matrix.shape}. Expected a square one, N x N.")
        self.problem = Problem(
            "matrix", n, n, matrix_dtype=np.promote_types(self._matrix.dtype, "f4").name.replace("128", "64")
        )

    def scan(self, on_rows: OnRows) -> Scan:
        found = scan_matrix(self._matrix, on_rows)
        if self._matrix.dtype == np.float16:  # a solver sees the rounding only where it makes eigenvalues negative
            doubt(
                "rounded_matrix",
                "The matrix is float16, whose entries have about three digits. That can move its entropy by more "
                "than the interval shows. Give it in float32 or float64 if you can.",
            )
        return Scan({"matrix": found.fingerprint}, trace=found.trace)

    def _values(self, store: RunStore, stage: str, rows: slice) -> list[np.ndarray]:
        band = np.empty((rows.stop - rows.start, self.problem.n_points - rows.start), store.array("matrix").dtype)
        _fill(band, self._matrix, rows, lambda block, out: np.copyto(out, block[:, rows.start :], "unsafe"))
        return [band]
