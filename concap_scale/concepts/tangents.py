"""Tasks that call the model."""

import contextlib
import threading
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from concap_scale.errors import InputError
from concap_scale.jobs import Allowance, Job
from concap_scale.store import RunStore, spans

if TYPE_CHECKING:
    from concap_scale.models import Model, Network, Rows


def bias_of(logits: np.ndarray, weights: np.ndarray, features: np.ndarray) -> np.ndarray:
    """`f(x) - J x`. It is float64 because it cancels against `J x` again whenever the concept is used."""
    return logits - np.einsum("bud,bd->bu", weights, features, dtype=float)


def _part_of(points: "Rows", part: slice) -> "Rows":
    return {name: values[part] for name, values in points.items()} if isinstance(points, dict) else points[part]


class ModelJob(Job):
    """Gives each thread its own copy of the model, if there is one."""

    def __init__(self, store: RunStore, model: "Model | None", allowance: Allowance) -> None:
        super().__init__(allowance)
        self.store, self.model = store, model

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(super().running())
            self._networks: dict[int, Network] = {}
            stack.callback(self._networks.clear)
            if self.model is not None:
                from concap_scale.models import single_threaded

                stack.enter_context(single_threaded())
            yield

    def network(self) -> "Network":
        assert self.model is not None
        self.stop_if_withdrawn()
        thread = threading.get_ident()
        if thread not in self._networks:
            self._networks[thread] = self._checked(self.model.build(self.allowance.device))
        return self._networks[thread]

    def _checked(self, network: "Network") -> "Network":
        """Each copy is built from the factory's file, which may have been edited, or differ on another node."""
        manifest = self.store.manifest
        n_rows, n_outputs = np.shape(manifest.probe_logits)
        logits, _ = network.forward(self.store.model_rows(slice(0, n_rows)))
        if not manifest.has_logits(logits[:, :n_outputs], rounding=1e-2):  # wide: a GPU's convolutions round more
            raise InputError(
                "A worker's copy of the model gives other outputs than the run began with. "
                "Restore the model's file, on every node, and resume."
            )
        return network

    def concepts(self, rows: slice) -> tuple[np.ndarray, np.ndarray]:
        """The (B, U, D) weights and (B, U) bias of one batch. Writes its predictions on the way."""
        problem = self.store.manifest.problem
        points, n_rows = self.store.model_rows(rows), rows.stop - rows.start
        weights = np.empty((n_rows, problem.n_outputs, problem.n_features), np.float32)
        logits, bias = np.empty(weights.shape[:2], np.float32), np.empty(weights.shape[:2])
        # Concepts that are only labelled need no slope for output 0, which saves one backward pass.
        relative = not problem.keep_concepts
        for part in spans(n_rows, self.store.manifest.blocks.model):
            name_row = partial(self.name_row, rows.start + part.start, "")
            logits[part], weights[part], features = self.network().tangents(_part_of(points, part), relative, name_row)
            bias[part] = bias_of(logits[part], weights[part], features)
        self.require_finite(logits, rows, "output")
        self.require_finite(bias, rows, "gradient")  # a NaN or an infinity in the weights ends up here
        predictions = logits.argmax(axis=1) if problem.n_outputs > 1 else logits[:, 0] > 0
        self.store.array("predictions").write(predictions, rows)
        return weights, bias

    def name_row(self, start: int, prefix: str, offset: int) -> str:
        """Where the point at `start + offset` is in the user's data."""
        row = self.store.array("eval_rows" if prefix else "indices").read(slice(start + offset, start + offset + 1))[0]
        return f"row {row} of the {'evaluation data' if prefix else 'data'} (counting from 0)"

    def require_finite(self, values: np.ndarray, rows: slice, what: str, prefix: str = "") -> None:
        finite = np.isfinite(values).all(axis=1)
        if not finite.all():
            raise InputError(
                f"The model's {what} is not finite at {self.name_row(rows.start, prefix, int(finite.argmin()))}. "
                "Check that row and the preprocessing, and look for a root, logarithm or division in the model."
            )


class WriteConcepts(ModelJob):
    def __call__(self, block: int) -> None:
        if self.store.is_finished("concepts", block):
            return
        with self.store.block("concepts", block) as (rows,):
            weights, bias = self.concepts(rows)
            self.store.array("concepts/weights").write(weights, rows)
            self.store.array("concepts/bias").write(bias, rows)


class WriteFeatures(ModelJob):
    """The activations of `--layer`, which stand in for the points when concepts are labelled."""

    def __init__(self, store: RunStore, model: "Model | None", allowance: Allowance, prefix: str = "") -> None:
        super().__init__(store, model, allowance)
        self._prefix = prefix

    def __call__(self, block: int) -> None:
        stage = f"{self._prefix}features"
        if self.store.is_finished(stage, block):
            return
        with self.store.block(stage, block) as (rows,):
            points = self.store.model_rows(rows, self._prefix)
            parts = []
            for part in spans(rows.stop - rows.start, self.store.manifest.blocks.model):
                name_row = partial(self.name_row, rows.start + part.start, self._prefix)
                parts.append(self.network().forward(_part_of(points, part), name_row)[1])
            features = np.concatenate(parts)
            self.require_finite(features, rows, "activation", self._prefix)
            self.store.array(stage).write(features, rows)
