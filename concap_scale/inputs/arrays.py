"""Opens the inputs that stand in for a model: labels, a similarity matrix, tangents from elsewhere, or embeddings."""

import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import xxhash

from concap_scale.data.blocks import Dataset, gather, rows_per_block
from concap_scale.data.columns import find_suspect_columns
from concap_scale.data.matrices import renumber, scan_labels, scan_matrix
from concap_scale.data.points import open_points
from concap_scale.data.sources import open_array
from concap_scale.data.value_checks import ValueChecks
from concap_scale.errors import InputError
from concap_scale.inputs.checks import check_scaled, faults_without_a_model
from concap_scale.inputs.points import PointsSource
from concap_scale.inputs.source import OnRows, Scan, Source, fingerprint
from concap_scale.kernels import gaussian_dtype
from concap_scale.options import FileOptions, declared_in
from concap_scale.remarks import doubt, note, refuse, refuse_all
from concap_scale.settings import Inputs
from concap_scale.stages.stage1_tangents import FLOAT32_MAX, bias_of
from concap_scale.store.manifest import Problem, spans
from concap_scale.store.run import RunStore

MEDIAN_ROWS = 2000  # whose distances give the default bandwidth
MEDIAN_VALUES = 1 << 23  # in that sample at most, so that very wide rows are fewer


def _open(array: Any, inputs: Inputs, stack: ExitStack) -> Dataset:
    return stack.enter_context(open_array(array, **inputs.pick(*declared_in(FileOptions))))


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
            options = inputs.pick("classes", "encoding", "allow_pickle")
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


class ConceptsSource(PointsSource):
    """Tangents from another framework: `weights` (N, U, ...), and either `bias` or `logits` (N, U)."""

    def __init__(self, inputs: Inputs, stack: ExitStack) -> None:
        super().__init__(inputs, stack)

        def member(name: str) -> Dataset:
            given = inputs.concepts
            if isinstance(given, Mapping) and name not in given:
                raise InputError(f"The concepts have the keys {list(given)}, but no {name!r}.")
            if not isinstance(given, Mapping | str | os.PathLike):
                raise InputError("Give the concepts as a file or a dict, with `weights` and `bias` or `logits`.")
            source = given[name] if isinstance(given, Mapping) else f"{os.fspath(given)}:{name}"
            return stack.enter_context(open_array(source, allow_pickle=inputs.allow_pickle))

        self._weights = member("weights")
        try:
            self._constants, self._are_logits = member("bias"), False
        except InputError as no_bias:
            try:
                self._constants, self._are_logits = member("logits"), True
            except InputError:
                raise InputError(f"The concepts need `bias` or `logits` beside `weights`. {no_bias}") from None
        n_rows, d = self._weights.shape[0], math.prod(self.problem.sample_shape)
        u = math.prod(self._constants.shape[1:])
        whole = inputs.selection.limit is None and inputs.selection.samples is None
        if (
            self._constants.shape[0] != n_rows
            or math.prod(self._weights.shape[1:]) != u * d
            or (u > 1 and self._weights.shape[1] != u)
            or (n_rows != self.problem.n_concepts if whole else n_rows <= self.points.indices[-1])
        ):
            raise InputError(
                f"The concepts have weights of shape {self._weights.shape} and constants of shape "
                f"{self._constants.shape}, for data of shape {self.points.shape}. Expected (N, U, {d}) and (N, U), "
                "with one concept for each row of the data."
            )
        self.problem = self.problem.with_outputs(u, d, kind="concepts")
        if self.classes is not None:
            refuse_all(faults_without_a_model(self.classes))
        if not inputs.is_scale_given:
            check_scaled(self.points, may_be_tokens=False)

    def _concepts(self, rows: slice) -> list[np.ndarray]:
        chosen, problem = self.points.indices[rows], self.problem
        with np.errstate(over="ignore"):
            weights, bias = (
                np.concatenate([block.astype(dtype) for _, block in gather(dataset, chosen)])
                for dataset, dtype in ((self._weights, np.float32), (self._constants, np.float64))
            )
        weights, bias = weights.reshape(-1, problem.n_outputs, problem.n_features), bias.reshape(len(bias), -1)
        finite = np.isfinite(weights).all(axis=(1, 2)) & np.isfinite(bias).all(axis=1)
        if not finite.all():
            raise InputError(f"The concept in row {chosen[finite.argmin()]} (counting from 0) holds NaN or infinity.")
        return [weights, bias]

    def scan(self, on_rows: OnRows) -> Scan:
        fingerprints = super().scan(lambda _: None).fingerprints
        digest = xxhash.xxh3_128(bytes([self._are_logits]))
        for rows in spans(self.problem.n_concepts, rows_per_block(self._weights.shape)):
            for values in self._concepts(rows):
                digest.update((values + 0).data)  # -0.0 becomes 0.0
            on_rows(rows.stop - rows.start)
        return Scan(fingerprints | {"concepts": digest.hexdigest()})

    def _values(self, store: RunStore, stage: str, rows: slice) -> list[np.ndarray]:
        if stage != "concepts":
            return super()._values(store, stage, rows)
        weights, constants = self._concepts(rows)
        if not self._are_logits:
            return [weights, constants]
        return [weights, bias_of(constants, weights, store.array("points").read(rows).reshape(len(weights), -1))]


class EmbeddingsSource(Source):
    """A table of embeddings. A run keeps its rows as they are, or for RBF centred and divided by the bandwidth."""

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
        refuse_all(fault for fault, _ in find_suspect_columns(contents.columns, *self._points.sample, "the embeddings"))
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
