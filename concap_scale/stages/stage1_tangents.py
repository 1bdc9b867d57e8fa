"""Stage 1, first half: the model's tangent map at every point, and its activations at a layer."""

import contextlib
import gc
import math
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from operator import methodcaller
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np

from concap_scale.errors import ConcapError, InputError
from concap_scale.kernels import LARGE_MODEL_BYTES, Costs, costs_of, label_dtype
from concap_scale.stages.costs import TASK_SECONDS, Forecast, Need
from concap_scale.stages.jobs import Allowance, Job
from concap_scale.stages.stage import PointStage, Stage, Store
from concap_scale.store.arrays import ArraySpec
from concap_scale.store.manifest import Blocks, Problem, spans
from concap_scale.store.run import RunStore

if TYPE_CHECKING:
    from concap_scale.models import Model, Network, Rows

T = TypeVar("T")
FLOAT32_MAX = float(np.finfo(np.float32).max)


def point_chunk_bytes(problem: Problem, blocks: Blocks) -> int:
    """Return the memory of one chunk of points or of features, with the model's other inputs."""
    named = sum(math.prod(entry.sample_shape) * np.dtype(entry.dtype).itemsize for entry in problem.named)
    widest = max(math.prod(problem.sample_shape), problem.n_features)
    return min(max(problem.n_concepts, problem.n_points), blocks.points) * (4 * widest + named)


def batch_bytes(problem: Problem, blocks: Blocks) -> int:
    """Return the memory of one batch of concepts."""
    return min(problem.n_concepts, blocks.batch) * 4 * problem.n_outputs * problem.n_features


def slope_bytes(problem: Problem, blocks: Blocks) -> int:
    """Return the memory of the slopes that one call of the model gives."""
    return blocks.model * 4 * min(problem.n_outputs, blocks.outputs) * problem.n_features


def point_arrays(problem: Problem, chunk: int) -> dict[str, ArraySpec]:
    """Return the arrays in which the stage that runs the model keeps what it found at each point."""
    n = problem.n_concepts
    arrays = {"predictions": ArraySpec((n,), label_dtype(problem.n_classes).name, (chunk,))}
    if problem.has_baselines:
        arrays["logits"] = ArraySpec((n, problem.n_outputs), "float32", (chunk,))
        arrays["jacobian_norms"] = ArraySpec((n,), "float32", (chunk,))
    return arrays


def logit_bytes(problem: Problem, n_rows: int) -> int:
    return 4 * n_rows * (problem.n_outputs + 1) if problem.has_baselines else 0


def with_model(need: Need, problem: Problem, blocks: Blocks, costs: Costs) -> Need:
    """Add the memory in which the tasks run the model.

    The threads of a CPU share the weights of a large one. Those of a GPU share one network, and take turns at it.
    """
    activations = blocks.model * blocks.copies * problem.activation_bytes
    own_weights = min(problem.parameter_bytes, LARGE_MODEL_BYTES)
    on_host = own_weights + 2 * slope_bytes(problem, blocks) + 2 * point_chunk_bytes(problem, blocks)
    return replace(
        need,
        per_task=need.per_task + on_host + (0 if costs.device_bytes else activations),
        device_shared=need.device_shared + problem.parameter_bytes + problem.activation_bytes,
        device_wanted=activations + slope_bytes(problem, blocks),
    )


def model_seconds(forecast: Forecast) -> float:
    """Return the time for one worker to take every tangent, and to put the test data through the model before."""
    problem = forecast.problem
    test_batches = math.ceil(problem.n_test_points / forecast.blocks.model)
    testing = problem.n_test_points * forecast.rates.forward + test_batches * TASK_SECONDS
    return problem.n_concepts * forecast.rates.tangent + testing


class Features(PointStage):
    """The activations of `--layer`, which stand in for the points when concepts are labelled."""

    name = "features"
    reads = ("points",)
    sized_by = ("point_shard", "points")
    uses_model = True

    def arrays(self) -> dict[str, ArraySpec]:
        return {self.name: ArraySpec((self.n_rows, self.problem.n_features), "float32", (self.blocks.points,))}

    def need(self, costs: Costs) -> Need:
        need = Need(3 * point_chunk_bytes(self.problem, self.blocks), disk=4 * self.n_rows * self.problem.n_features)
        return with_model(need, self.problem, self.blocks, costs)

    def work_seconds(self, forecast: Forecast, allowance: Allowance) -> float:
        return self.n_rows * forecast.rates.forward

    def job(self, store: Store, model: "Model | None", allowance: Allowance) -> "WriteFeatures":
        return WriteFeatures(store, model, allowance, self.prefix)


class EvalFeatures(Features):
    name = "eval_features"
    reads = ("eval_points",)


class Concepts(Stage):
    """The Jacobian and the bias of every tangent. With --no-keep-concepts the labels' stage makes and drops them."""

    name = "concepts"
    reads = ("points",)
    sized_by = ("concept_shard", "batch", "model")

    @property
    def uses_model(self) -> bool:
        return not self.is_copied

    @property
    def block_rows(self) -> int:
        return self.blocks.concept_shard or self.blocks.batch

    @property
    def part_rows(self) -> int:
        return self.blocks.batch

    def arrays(self) -> dict[str, ArraySpec]:
        problem, chunk = self.problem, (self.blocks.batch,)
        n, u, d = problem.n_concepts, problem.n_outputs, problem.n_features
        arrays = {
            "concepts/weights": ArraySpec((n, u, d), "float32", chunk),
            "concepts/bias": ArraySpec((n, u), "float64", chunk),
        }
        return arrays | point_arrays(problem, self.blocks.batch) if self.uses_model else arrays

    def need(self, costs: Costs) -> Need:
        problem, blocks = self.problem, self.blocks
        disk = problem.n_concepts * problem.n_outputs * (4 * problem.n_features + 8)
        disk += logit_bytes(problem, problem.n_concepts)
        need = Need(
            2 * batch_bytes(problem, blocks), disk=disk, device_shared=slope_bytes(problem, blocks) // blocks.model
        )
        return with_model(need, problem, blocks, costs)

    def work_seconds(self, forecast: Forecast, allowance: Allowance) -> float:
        return model_seconds(forecast)

    def job(self, store: Store, model: "Model | None", allowance: Allowance) -> "WriteConcepts":
        return WriteConcepts(store, model, allowance)


def bias_of(logits: np.ndarray, weights: np.ndarray, features: np.ndarray) -> np.ndarray:
    """Return `f(x) - J x`. It is float64 because it cancels against `J x` again whenever the concept is used."""
    return logits - np.einsum("bud,bd->bu", weights, features, dtype=float)


def measure_jacobians(weights: np.ndarray) -> np.ndarray:
    """Return the Frobenius norm of each (U, D) Jacobian, less its mean over the outputs if there are several."""
    n_outputs, squares = weights.shape[1], np.zeros(len(weights))
    with np.errstate(over="ignore", invalid="ignore"):  # A gradient that is not finite is refused afterwards.
        mean = weights.mean(axis=1, keepdims=True) if n_outputs > 1 else 0
        for some in spans(n_outputs, 16):
            centred = weights[:, some] - mean
            squares += np.einsum("bud,bud->bu", centred, centred).sum(axis=1)
    return np.sqrt(squares)


def describe_points(logits: np.ndarray, jacobian_norms: np.ndarray) -> dict[str, np.ndarray]:
    """Return some rows of the `point_arrays`, by name."""
    return {"predictions": classes_of(logits), "logits": logits, "jacobian_norms": jacobian_norms}


def offsets_of(scores: np.ndarray) -> np.ndarray:
    """Return (B, classes) scores in float32, less each row's largest, since class 0 may be masked with -1e9."""
    return np.maximum(scores - scores.max(axis=1, keepdims=True), -FLOAT32_MAX).astype(np.float32)


def classes_of(logits: np.ndarray) -> np.ndarray:
    """Return the class of each point: the first of the largest outputs, or class 1 where a single output is above 0."""
    classes = logits.argmax(axis=1) if logits.shape[1] > 1 else logits[:, 0] > 0
    return classes.astype(np.int64)


def join(arrays: list[np.ndarray], axis: int = 0) -> np.ndarray:
    """Concatenate arrays, without copying a single one."""
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays, axis)


def part_of(points: "Rows", part: slice) -> "Rows":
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
        if self.model_device != self.allowance.device:  # The run's passes were sized for a GPU's memory.
            each_row = max(1, self.store.manifest.problem.activation_bytes)
            network.batch_limit = max(1, costs_of("cpu").activation_bytes // each_row)
        return network

    def compute(self, work: Callable[["Network"], T]) -> T:
        """Call `work` on the network. A GPU that fails once may fail on every row, so the CPU finds the cause."""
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
        """Refuse a copy that gives other outputs than the run's. Its factory may be edited, or differ on this node."""
        manifest = self.store.manifest
        n_rows, n_outputs = np.shape(manifest.probe_logits)
        logits, _ = network.forward(self.store.model_rows(slice(0, n_rows)))
        if not manifest.has_logits(logits[:, :n_outputs], rounding=1e-2):  # wide: a GPU's convolutions round more
            raise InputError(
                "A worker's copy of the model gives other outputs than the run began with. "
                "Restore the model's file, on every node, and resume."
            )
        return network

    def concepts(self, rows: slice) -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]:
        """Return the (B, U, D) weights, the (B, U) bias and the `point_arrays` of one batch."""
        problem, blocks = self.store.manifest.problem, self.store.manifest.blocks
        points, found = self.store.model_rows(rows), []
        # Concepts that are only labelled need no slope for output 0, which saves one backward pass.
        relative = not problem.keep_concepts
        for part in spans(rows.stop - rows.start, blocks.model):
            x, name_row = part_of(points, part), partial(self.name_row, rows.start + part.start, "")
            groups = [
                self.compute(methodcaller("tangents", x, relative, name_row, blocks.copies, outputs))
                for outputs in spans(problem.n_outputs, blocks.outputs)
            ]
            logits, weights, features = groups[0].logits, join([g.weights for g in groups], 1), groups[0].features
            del groups
            if blocks.copies > 1:  # The copies of a point may round differently, and equal outputs must stay equal.
                for row, earlier, later in self.find_repeats(x, logits):
                    weights[row, later] = weights[row, earlier]
            found.append((logits, weights, bias_of(logits, weights, features), measure_jacobians(weights)))
        logits, weights, bias, norms = (join(list(arrays)) for arrays in zip(*found, strict=True))
        self.require_finite(logits, rows, "output")
        self.require_finite(bias, rows, "gradient")  # a NaN or an infinity in the weights ends up here
        return weights, bias, describe_points(logits, norms)

    def find_repeats(self, x: "Rows", logits: np.ndarray) -> Iterator[tuple[int, int, int]]:
        blocks = self.store.manifest.blocks
        return self.network().find_repeats(x, logits, blocks.model * blocks.copies)

    def name_row(self, start: int, prefix: str, offset: int) -> str:
        """Say where the point at `start + offset` is in the user's data."""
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
        self.store.write_block("concepts", block, self._make_rows)

    def _make_rows(self, rows: slice) -> list[np.ndarray]:
        weights, bias, at_points = self.concepts(rows)
        kept = self.store.stages["concepts"].arrays()
        return [weights, bias, *(values for name, values in at_points.items() if name in kept)]


class WriteFeatures(ModelJob):
    def __init__(self, store: RunStore, model: "Model | None", allowance: Allowance, prefix: str = "") -> None:
        super().__init__(store, model, allowance)
        self._prefix = prefix

    def __call__(self, block: int) -> None:
        self.store.write_block(f"{self._prefix}features", block, self._features)

    def _features(self, rows: slice) -> tuple[np.ndarray]:
        points = self.store.model_rows(rows, self._prefix)
        parts = []
        for part in spans(rows.stop - rows.start, self.store.manifest.blocks.model):
            name_row = partial(self.name_row, rows.start + part.start, self._prefix)
            parts.append(self.compute(methodcaller("forward", part_of(points, part), name_row))[1])
        features = np.concatenate(parts)
        self.require_finite(features, rows, "activation", self._prefix)
        return (features,)


class HeldOutBatch(NamedTuple):
    """Some rows of the test data, from row `start` on."""

    start: int
    points: "Rows"


class Predict(ModelJob):
    """Gives the model's classes at points that the run does not keep."""

    def __call__(self, batch: HeldOutBatch) -> np.ndarray:
        def name_row(offset: int) -> str:
            return f"row {batch.start + offset} of the test data (counting from 0)"

        logits, _ = self.compute(lambda network: network.forward(batch.points, name_row))
        finite = np.isfinite(logits).all(axis=1)
        if not finite.all():
            raise InputError(f"The model's output is not finite at {name_row(int(finite.argmin()))}. Check that row.")
        return classes_of(logits)
