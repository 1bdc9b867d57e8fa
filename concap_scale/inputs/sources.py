"""The user's arrays, opened: sized, fingerprinted, and copied into the run a block at a time."""

import json
import math
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import xxhash

from concap_scale.concepts import bias_of
from concap_scale.data import Dataset, open_array, open_points, scan_matrix
from concap_scale.data.blocks import gather, rows_per_block
from concap_scale.data.labels import renumber, scan_labels
from concap_scale.errors import InputError
from concap_scale.settings.inputs import Inputs
from concap_scale.store import Problem, RunStore, spans

OnRows = Callable[[int], None]


@dataclass(frozen=True)
class Scan:
    """The facts about an input that take a pass over all its values."""

    fingerprints: dict[str, Any]
    class_ids: list[int] = field(default_factory=list)
    trace: float = 0.0


def _fingerprint(values: np.ndarray | None) -> str | None:
    return None if values is None else xxhash.xxh3_128_hexdigest(np.ascontiguousarray(values, "<i8").data)


class Source(ABC):
    problem: Problem  # as far as the arrays know it: a model adds its outputs
    targets: np.ndarray | None = None

    def __init__(self) -> None:
        self._reading = threading.Lock()  # users' lazy arrays need not be thread-safe; compression overlaps

    @abstractmethod
    def scan(self, on_rows: OnRows) -> Scan: ...

    @abstractmethod
    def _values(self, store: RunStore, stage: str, rows: slice) -> list[np.ndarray]:
        """One block of each of the stage's arrays."""

    def freeze(self, store: RunStore, stage: str, block: int) -> None:
        with store.block(stage, block) as region:
            with self._reading:
                values: list[Any] = [self.targets] if stage == "targets" else self._values(store, stage, region[0])
            for name, array in zip(store.layout.stages[stage], values, strict=True):
                store.array(name).write(array, *region)


def _fill(out: np.ndarray, dataset: Dataset, rows: slice, put: Callable[[np.ndarray, np.ndarray], object]) -> None:
    """Convert rows in small pieces: the stored type may be eight times as wide as ours."""
    for part in spans(len(out), rows_per_block(dataset.shape)):
        put(dataset.read(rows.start + part.start, rows.start + part.stop), out[part])


class PointsSource(Source):
    def __init__(self, inputs: Inputs, stack: ExitStack) -> None:
        super().__init__()
        self.points = stack.enter_context(
            open_points(
                inputs.data,
                inputs.targets,
                selection=inputs.selection,
                preprocessing=inputs.preprocessing,
                label_column=inputs.label_column,
                allow_pickle=inputs.allow_pickle,
            )
        )
        self._inputs, self.targets = inputs, self.points.targets
        n, *sample_shape = self.points.shape
        m = min(n, inputs.eval_points or n)
        # Stream 1 of the seed; stream 0 has chosen --samples.
        self._evaluated = np.sort(np.random.default_rng([inputs.selection.sample_seed, 1]).permutation(n)[:m])
        self.problem = Problem(
            "model",
            n,
            m,
            sample_shape=tuple(sample_shape),
            layer=inputs.layer,
            keep_concepts=inputs.keep_concepts,
            has_targets=self.targets is not None,
        )

    def scan(self, on_rows: OnRows) -> Scan:
        preprocessing = asdict(self._inputs.preprocessing) | {"input_shape": self.problem.sample_shape}
        return Scan(
            {
                "number of points": {"N": self.problem.n_concepts, "M": self.problem.n_points},
                "data": self.points.scan(on_rows),
                "preprocessing": json.loads(json.dumps(preprocessing)),
                "evaluation points": _fingerprint(self._evaluated),
                "targets": _fingerprint(self.targets),
            }
        )

    def _values(self, store: RunStore, stage: str, rows: slice) -> list[np.ndarray]:
        if stage == "indices":
            return [self.points.indices, self._evaluated]
        return [self.points.read(rows.start, rows.stop)]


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


class LabelsSource(Source):
    def __init__(self, inputs: Inputs, stack: ExitStack) -> None:
        super().__init__()
        self._labels = stack.enter_context(open_array(inputs.labels, allow_pickle=inputs.allow_pickle))
        seen = scan_labels(self._labels, first_block_only=True).ids  # enough to refuse a hopeless job at once
        n, m = self._labels.shape
        if inputs.targets is not None:
            if n != m:
                raise InputError(f"--targets needs N x N labels, concept i belonging to point i, not {n:,} x {m:,}.")
            with open_points(np.zeros(n), inputs.targets, allow_pickle=inputs.allow_pickle) as rows:
                self.targets = rows.targets
        self.problem = Problem("labels", n, m, len(seen), has_targets=self.targets is not None)

    def scan(self, on_rows: OnRows) -> Scan:
        found = scan_labels(self._labels, on_rows)
        return Scan({"labels": found.fingerprint, "targets": _fingerprint(self.targets)}, found.ids)

    def _values(self, store: RunStore, stage: str, rows: slice) -> list[np.ndarray]:
        band = np.empty((rows.stop - rows.start, self.problem.n_points), store.array("labels").dtype)
        _fill(band, self._labels, rows, lambda block, out: renumber(block, store.manifest.class_ids, out))
        return [band]


class MatrixSource(Source):
    def __init__(self, inputs: Inputs, stack: ExitStack) -> None:
        super().__init__()
        self._matrix = stack.enter_context(open_array(inputs.matrix, allow_pickle=inputs.allow_pickle))
        n = self._matrix.shape[0]
        if self._matrix.shape != (n, n):
            raise InputError(f"The matrix has shape {self._matrix.shape}. Expected a square one, N x N.")
        self.problem = Problem(
            "matrix", n, n, matrix_dtype=np.promote_types(self._matrix.dtype, "f4").name.replace("128", "64")
        )

    def scan(self, on_rows: OnRows) -> Scan:
        found = scan_matrix(self._matrix, on_rows)
        return Scan({"matrix": found.fingerprint}, trace=found.trace)

    def _values(self, store: RunStore, stage: str, rows: slice) -> list[np.ndarray]:
        band = np.empty((rows.stop - rows.start, self.problem.n_points - rows.start), store.array("matrix").dtype)
        _fill(band, self._matrix, rows, lambda block, out: np.copyto(out, block[:, rows.start :], "unsafe"))
        return [band]


def open_source(inputs: Inputs, stack: ExitStack) -> Source:
    kinds: dict[str, Callable[[Inputs, ExitStack], Source]] = {
        "model": PointsSource,
        "concepts": ConceptsSource,
        "labels": LabelsSource,
        "matrix": MatrixSource,
    }
    return kinds[inputs.kind](inputs, stack)
