"""Tasks that call the model."""

import contextlib
import gc
import threading
from collections.abc import Callable, Iterator
from functools import partial
from operator import methodcaller
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np

from concap_scale.errors import ConcapError, InputError
from concap_scale.kernels import LARGE_MODEL_BYTES
from concap_scale.stages.jobs import Allowance, Job
from concap_scale.store import RunStore, spans

if TYPE_CHECKING:
    from concap_scale.models import Model, Network, Rows

T = TypeVar("T")


def bias_of(logits: np.ndarray, weights: np.ndarray, features: np.ndarray) -> np.ndarray:
    """`f(x) - J x`. It is float64 because it cancels against `J x` again whenever the concept is used."""
    return logits - np.einsum("bud,bd->bu", weights, features, dtype=float)


def classes_of(logits: np.ndarray) -> np.ndarray:
    """The decision rule: the first of the largest outputs, or class 1 where a single output is above 0."""
    classes = logits.argmax(axis=1) if logits.shape[1] > 1 else logits[:, 0] > 0
    return classes.astype(np.int64)


def _part_of(points: "Rows", part: slice) -> "Rows":
    return {name: values[part] for name, values in points.items()} if isinstance(points, dict) else points[part]


class ModelJob(Job):
    """Runs the model, if there is one. A GPU holds one network. On the CPU, each thread has its own."""

    def __init__(self, store: RunStore, model: "Model | None", allowance: Allowance) -> None:
        super().__init__(allowance)
        self.store, self.model = store, model

    @property
    def model_device(self) -> str:
        return "cpu" if self.model is None or self.model.needs_cpu else self.allowance.device

    @property
    def _is_large(self) -> bool:
        return self.store.manifest.problem.parameter_bytes > LARGE_MODEL_BYTES

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(super().running())
            self._networks: dict[int | None, Network] = {}
            self._building = threading.Lock()  # A build may hold a second copy of the weights for a while.
            if self.model is not None:
                from concap_scale.models import single_threaded

                stack.enter_context(single_threaded())
                stack.callback(self._drop_networks)
            if self.model_device != "cpu":
                self._room -= self.store.manifest.problem.parameter_bytes
            yield

    def _drop_networks(self) -> None:
        self._networks.clear()
        if self._is_large:
            gc.collect()  # A hook that holds its module would keep the weights until the next job had built its own.

    def network(self) -> "Network":
        self.stop_if_withdrawn()
        owner = threading.get_ident() if self.model_device == "cpu" else None
        if owner not in self._networks:
            with self._building:
                if owner not in self._networks:
                    self._networks[owner] = self._checked(self._build())
        return self._networks[owner]

    def _build(self) -> "Network":
        assert self.model is not None
        network = self.model.build(self.model_device)
        if self._is_large and self._networks:  # A script or an export is loaded with weights of its own.
            earlier = next(iter(self._networks.values()))
            for own, shared in zip(network.module.parameters(), earlier.module.parameters(), strict=True):
                own.data = shared.data
        return network

    def compute(self, work: Callable[["Network"], T]) -> T:
        """`work(network)`. After one failure a GPU may fail on every row, so the CPU finds the row that is to blame."""
        network = self.network()
        try:
            return work(network)
        except InputError as error:
            if self.model is None or self.model_device == "cpu":
                raise
            with self._building:
                work(self.model.build("cpu"))
            raise ConcapError(
                f"The model fails on the GPU ({error.__cause__ or error}), though the same rows run on the CPU. "
                "Resume with --device cpu."
            ) from error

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

    def concepts(self, rows: slice) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The (B, U, D) weights, the (B, U) bias and the model's (B,) predictions for one batch."""
        problem = self.store.manifest.problem
        points, n_rows = self.store.model_rows(rows), rows.stop - rows.start
        weights = np.empty((n_rows, problem.n_outputs, problem.n_features), np.float32)
        logits, bias = np.empty(weights.shape[:2], np.float32), np.empty(weights.shape[:2])
        # Concepts that are only labelled need no slope for output 0, which saves one backward pass.
        relative = not problem.keep_concepts
        for part in spans(n_rows, self.store.manifest.blocks.model):
            name_row = partial(self.name_row, rows.start + part.start, "")
            tangents = methodcaller("tangents", _part_of(points, part), relative, name_row)
            logits[part], weights[part], features = self.compute(tangents)
            bias[part] = bias_of(logits[part], weights[part], features)
        self.require_finite(logits, rows, "output")
        self.require_finite(bias, rows, "gradient")  # a NaN or an infinity in the weights ends up here
        return weights, bias, classes_of(logits)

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
        if not self.store.is_finished("concepts", block):
            self.store.write_block("concepts", block, self.concepts)


class WriteFeatures(ModelJob):
    """The activations of `--layer`, which stand in for the points when concepts are labelled."""

    def __init__(self, store: RunStore, model: "Model | None", allowance: Allowance, prefix: str = "") -> None:
        super().__init__(store, model, allowance)
        self._prefix = prefix

    def __call__(self, block: int) -> None:
        stage = f"{self._prefix}features"
        if not self.store.is_finished(stage, block):
            self.store.write_block(stage, block, self._features)

    def _features(self, rows: slice) -> tuple[np.ndarray]:
        points = self.store.model_rows(rows, self._prefix)
        parts = []
        for part in spans(rows.stop - rows.start, self.store.manifest.blocks.model):
            name_row = partial(self.name_row, rows.start + part.start, self._prefix)
            parts.append(self.compute(methodcaller("forward", _part_of(points, part), name_row))[1])
        features = np.concatenate(parts)
        self.require_finite(features, rows, "activation", self._prefix)
        return (features,)


class Batch(NamedTuple):
    """Some rows of the test data, from row `start` on."""

    start: int
    points: "Rows"


class Predict(ModelJob):
    def __call__(self, batch: Batch) -> np.ndarray:
        def name_row(offset: int) -> str:
            return f"row {batch.start + offset} of the test data (counting from 0)"

        logits, _ = self.compute(lambda network: network.forward(batch.points, name_row))
        finite = np.isfinite(logits).all(axis=1)
        if not finite.all():
            raise InputError(f"The model's output is not finite at {name_row(int(finite.argmin()))}. Check that row.")
        return classes_of(logits)
