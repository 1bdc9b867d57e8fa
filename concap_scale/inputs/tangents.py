"""Tangents that another framework has computed, as the input of a run."""

import math
import os
from collections.abc import Mapping
from contextlib import ExitStack

import numpy as np
import xxhash

from concap_scale.data import Dataset, open_array
from concap_scale.data.blocks import gather, rows_per_block
from concap_scale.errors import InputError
from concap_scale.inputs.class_checks import faults_without_a_model
from concap_scale.inputs.points import PointsSource
from concap_scale.inputs.scale_checks import check_scaled
from concap_scale.inputs.source import OnRows, Scan
from concap_scale.options import Inputs
from concap_scale.remarks import refuse_all
from concap_scale.stages.stage1_tangents import bias_of
from concap_scale.store import RunStore, spans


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
