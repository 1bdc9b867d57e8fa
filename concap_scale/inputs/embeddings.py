"""Opens a table of embeddings as the input of a run."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import xxhash

from concap_scale.data.blocks import rows_per_block
from concap_scale.data.columns import suspect_columns
from concap_scale.data.points import open_points
from concap_scale.data.value_checks import ValueChecks
from concap_scale.errors import InputError
from concap_scale.inputs.source import OnRows, Scan, Source
from concap_scale.kernels import gaussian_dtype
from concap_scale.options import FileOptions, declared_in
from concap_scale.remarks import note, refuse, refuse_all
from concap_scale.settings import Inputs
from concap_scale.stages.stage1_labels import FLOAT32_MAX
from concap_scale.store.manifest import Problem, spans
from concap_scale.store.run import RunStore

MEDIAN_ROWS = 2000  # whose distances give the default bandwidth
MEDIAN_VALUES = 1 << 23  # in that sample at most, so that very wide rows are fewer


class EmbeddingsSource(Source):
    """For the cosine kernel a run keeps the rows as they are; for RBF, centred and divided by the bandwidth."""

    def __init__(self, inputs: Inputs, stack: ExitStack) -> None:
        super().__init__()
        options = inputs.pick(*declared_in(FileOptions), "selection", "label_column")
        self._points = stack.enter_context(open_points(inputs.embeddings, as_embeddings=True, **options))
        self._check_rows()
        self._inputs = inputs
        n, d = self._points.source_shape[0], math.prod(self._points.source_shape[1:])
        self._centre = np.zeros(d)
        dtype = "float32" if np.can_cast(self._points.source_dtype, np.float32) else "float64"
        self.problem = Problem("embeddings", n, n, n_features=d, matrix_dtype=dtype, kernel=inputs.kernel)

    def _check_rows(self) -> None:
        contents, row_shape = self._points.contents, self._points.source_shape[1:]
        refuse_all(fault for fault, _ in suspect_columns(contents.columns, *self._points.sample, "the embeddings"))
        if sum(length > 1 for length in row_shape) < 2:
            return
        if contents.may_be_batches:
            refuse(
                "batches_as_rows",
                f"Each item of the embeddings has shape {row_shape}, so it may be a batch of rows or one row. Join the "
                "batches, or flatten each item.",
            )
        note(f"Each row of the embeddings has shape {row_shape}, and is flattened into one vector.")

    def _read(self, rows: slice) -> np.ndarray:
        return self._points.read_source(rows.start, rows.stop).reshape(rows.stop - rows.start, -1).astype(float)

    def _blocks(self) -> Iterator[tuple[slice, np.ndarray]]:
        for rows in spans(self.problem.n_concepts, rows_per_block(self._points.source_shape)):
            yield rows, self._read(rows)

    def scan(self, on_rows: OnRows) -> Scan:
        n, d = self.problem.n_concepts, self.problem.n_features
        digest = xxhash.xxh3_128(f"{n}x{d}".encode())
        checks = ValueChecks((d,), np.dtype(np.float32), self._points.contents.columns, "table of embeddings")
        for rows, block in self._blocks():
            self._refuse(rows, ~np.isfinite(block).all(axis=1), "holds NaN or infinity. Remove it or fill the value in")
            if self.problem.kernel == "cosine":
                is_zero = np.count_nonzero(block, axis=1) == 0
                self._refuse(rows, is_zero, "is zero, so it has no direction. Remove it, or use --kernel rbf")
            checks.add(block, block.clip(-FLOAT32_MAX, FLOAT32_MAX).astype(np.float32), self._points.indices[rows])
            digest.update((block + 0).data)  # -0.0 becomes 0.0
            self._centre += (block / n).sum(axis=0)
            on_rows(len(block))
        checks.report()
        if self._points.contents.targets is not None:
            note("The classes that come with the embeddings are left out.")
        if self.problem.kernel == "rbf":
            self._choose_scale()
        kernel = {"--kernel": self.problem.kernel, "--bandwidth": self._inputs.bandwidth}
        return Scan({"embeddings": digest.hexdigest(), "kernel": kernel})

    def _refuse(self, rows: slice, is_bad: np.ndarray, fault: str) -> None:
        if is_bad.any():
            row = self._points.indices[rows.start + is_bad.argmax()]
            raise InputError(f"Row {row} of the embeddings (counting from 0) {fault}.")

    def _choose_scale(self) -> None:
        """Find the bandwidth, and a precision in which the distances do not cancel away."""
        n, d = self.problem.n_concepts, self.problem.n_features
        order = np.random.default_rng([self._inputs.sample_seed, 2]).permutation(n)
        is_sampled = order < min(MEDIAN_ROWS, max(100, MEDIAN_VALUES // d))
        sample, reach = [], 0.0
        for rows, block in self._blocks():
            block -= self._centre
            reach = max(reach, float(np.einsum("ij,ij->i", block, block).max()))
            sample.append(block[is_sampled[rows]])
        bandwidth = self._inputs.bandwidth or _median_distance(np.concatenate(sample))
        largest_square = reach / bandwidth / bandwidth
        if not math.isfinite(largest_square):
            raise InputError(
                f"The embeddings' squared distances overflow at a bandwidth of {bandwidth:g}. Rescale them."
            )
        self.problem = replace(self.problem, bandwidth=bandwidth, matrix_dtype=gaussian_dtype(largest_square).name)

    def _values(self, store: RunStore, stage: str, rows: slice) -> list[np.ndarray]:
        problem, block = store.manifest.problem, self._read(rows)
        if problem.bandwidth is not None:
            block = (block - self._centre) / problem.bandwidth
        return [block.astype(problem.matrix_dtype)]


def _median_distance(rows: np.ndarray) -> float:
    from scipy.spatial.distance import pdist

    median = float(np.median(pdist(rows))) if len(rows) > 1 else 0.0
    if not median:
        raise InputError("Most of the embeddings are equal, so their median distance is 0. Give a --bandwidth.")
    note(f"No --bandwidth was given, so it is the median distance among {len(rows):,} random rows: {median:.6g}.")
    return median
