"""Opens the points at which tangents are taken, any others that the concepts are judged on, and the test data."""

import functools
import json
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from concap_scale import factories
from concap_scale.data.contents import Encoder, ModelTraits, Selection
from concap_scale.data.decoding import Decoder
from concap_scale.data.points import Points, open_points
from concap_scale.data.preprocessing import Preprocessing
from concap_scale.data.targets import has_class
from concap_scale.errors import InputError
from concap_scale.inputs.checks import check_same_range
from concap_scale.inputs.source import OnRows, Scan, Source, fingerprint
from concap_scale.options import FileOptions, declared_in
from concap_scale.settings import Inputs
from concap_scale.stages.stage1_tangents import HeldOutBatch
from concap_scale.store.arrays import Scaling
from concap_scale.store.layout import EVAL
from concap_scale.store.manifest import NamedInput, Problem, spans
from concap_scale.store.run import RunStore


def _encoder(inputs: Inputs) -> Encoder | None:
    if not isinstance(inputs.model, str) or factories.parse_hub_name(inputs.model) is None:
        return None
    from concap_scale.models import open_encoder

    return open_encoder(inputs.model, inputs.max_length)


@contextmanager
def _naming_errors(flag: str, renamed: dict[str, str]) -> Iterator[None]:
    """Say which data a refusal is about, and give the flags that it names as they are called for that data."""
    try:
        yield
    except InputError as error:
        text = str(error)
        for usual, own in renamed.items():
            text = text.replace(usual, own)
        raise InputError(f"In {flag}: {text}") from None


def _scaling(points: Points, steps: Preprocessing) -> Scaling | None:
    """Return how stored bytes become the points, or None if the points must be stored in float32."""
    if points.source_dtype.itemsize > 1 or steps.resize is not None:
        return None
    return Scaling(
        "int8" if points.source_dtype == np.int8 else "uint8", steps.scale, steps.shift, steps.mean, steps.std
    )


def _describe(points: Points) -> str:
    """Describe the shape of one sample, or of each of its inputs."""
    shapes = {**({points.key: points.shape[1:]} if points.key else {}), **points.named}
    return ", ".join(f"{name} {shape}" for name, shape in sorted(shapes.items())) or f"shape {points.shape[1:]}"


def _n_tokens(points: Points) -> int | None:
    shape, _ = points.named.get("input_ids", ((), ""))
    return shape[0] if len(shape) == 1 else None


class PointsSource(Source):
    def __init__(
        self,
        inputs: Inputs,
        stack: ExitStack,
        model: Callable[[], ModelTraits] = ModelTraits,
        memory: float = math.inf,
        decoder: Decoder | None = None,
    ) -> None:
        super().__init__()
        self._inputs, self._stack, self._model, self._memory = inputs, stack, model, memory
        self._encoder, self._decoder = _encoder(inputs), decoder
        self.points = self._open(inputs.data, inputs.targets, selection=inputs.selection)
        self.others = None if inputs.eval_data is None else self._open_evaluation_data()
        self.classes = self.points.classes
        n, *sample_shape = self.points.shape
        m = self.others.shape[0] if self.others else min(n, inputs.eval_points or n)
        self._file_names = [name.encode("utf-8", "surrogateescape") for name in self.points.files or ()]
        self.problem = Problem(
            "model",
            n,
            m,
            sample_shape=tuple(sample_shape),
            keep_concepts=inputs.keep_concepts,
            wants_sharpness=inputs.sharpness,
            has_targets=self.targets is not None,
            outputs=inputs.outputs,
            input_key=self.points.key,
            named=tuple(NamedInput(name, *entry) for name, entry in sorted(self.points.named.items())),
            scaling=_scaling(self.points, inputs.preprocessing),
            has_eval_data=self.others is not None,
            eval_scaling=_scaling(self.others, inputs.preprocessing) if self.others else None,
            file_name_bytes=max(map(len, self._file_names), default=0),
        )

    @functools.cached_property
    def _evaluated(self) -> np.ndarray:
        """The evaluation points, from stream 1 of the seed. Stream 0 has chosen --samples."""
        order = np.random.default_rng([self._inputs.selection.sample_seed, 1]).permutation(self.problem.n_concepts)
        return np.sort(order[: self.problem.n_points])

    def _open(self, data: object, targets: object, like: Points | None = None, **changes: Any) -> Points:
        """Open data with the options of --data. Data `like` it need not have the label column if that is not read."""
        inputs = self._inputs
        options = inputs.pick(
            *declared_in(FileOptions), "preprocessing", "label_column", "classes", "input_key", "text_column"
        )
        if like is not None and inputs.label_column is not None and (targets is not None or not changes.get("is_test")):
            options |= {"label_column": None, "drop_column": (*inputs.drop_column, inputs.label_column)}
        options |= {
            "at_layer": inputs.layer is not None,
            "encoder": self._encoder,
            "model": self._model,
            "memory": self._memory,
            "decoder": self._decoder,
        }
        return self._stack.enter_context(open_points(data, targets, like=like, **options, **changes))

    def _open_evaluation_data(self) -> Points:
        """Open --eval-data, and pad its tokens and those of the points to one length."""
        selection = Selection(samples=self._inputs.eval_points, sample_seed=self._inputs.selection.sample_seed)
        with _naming_errors("--eval-data", {"--samples": "--eval-points"}):
            others = self._open(self._inputs.eval_data, None, self.points, selection=selection)
            ours, theirs = _n_tokens(self.points), _n_tokens(others)
            if ours and theirs and (ours != theirs or others.named.keys() != self.points.named.keys()):
                for points in (self.points, others):
                    points.pad_tokens(max(ours, theirs), self._model().padding_id)
        self._require_alike(others, "--eval-data")
        return others

    def open_test_data(self) -> Points:
        """Open all of --test-data, with their targets under the training data's class numbers."""
        with _naming_errors("--test-data", {"--targets": "--test-targets"}):
            test = self._open(self._inputs.test_data, self._inputs.test_targets, self.points, is_test=True)
        if not (_n_tokens(test) and _n_tokens(self.points)):
            self._require_alike(test, "--test-data")
        return test

    def _require_alike(self, others: Points, flag: str) -> None:
        if _describe(others) != _describe(self.points):
            raise InputError(
                f"{flag} has samples of {_describe(others)}, and --data has {_describe(self.points)}. "
                "Give both in the same shape and type."
            )
        check_same_range(self.points, others, flag)

    def scan(self, on_rows: OnRows) -> Scan:
        preprocessing = asdict(self._inputs.preprocessing) | {"input_shape": self.problem.sample_shape}
        return Scan(
            {
                "number of points": {"N": self.problem.n_concepts, "M": self.problem.n_points},
                "data": self.points.scan(on_rows),
                "preprocessing": json.loads(json.dumps(preprocessing)),
                "evaluation points": self._scan_evaluation_points(),
                "targets": fingerprint(self.targets),
            }
        )

    def _scan_evaluation_points(self) -> str | None:
        with _naming_errors("--eval-data", {}):
            return self.others.scan() if self.others else fingerprint(self._evaluated)

    def _values(self, store: RunStore, stage: str, rows: slice) -> list[np.ndarray]:
        problem = store.manifest.problem
        if stage == "indices":
            values = {"indices": self.points.indices, "eval_indices": self._evaluated}
            if width := problem.file_name_bytes:  # a repair from the same values in another container has no names
                names = np.array(self._file_names or [b""] * problem.n_concepts, f"S{width}")
                values["file_names"] = names.view(np.uint8).reshape(-1, width)
            return [values[name] for name in store.stages[stage].arrays()]
        points = self.others if self.others and stage.startswith(EVAL) else self.points
        if scaling := store.array(stage).spec.scaling:
            unscaled = replace(self._inputs.preprocessing, scale=1, shift=0, mean=None, std=None)
            main = unscaled.apply(points.read_source(rows.start, rows.stop)).astype(scaling.dtype)
        else:
            main = points.read(rows.start, rows.stop)
        named = points.read_named(rows.start, rows.stop)
        source_rows = [points.indices[rows]] if points is self.others else []
        return [main, *(named[entry.name] for entry in problem.named), *source_rows]


class TestData:
    """The test data, which is read in batches and never copied into the run."""

    def __init__(self, points: Points) -> None:
        if points.targets is None or not has_class(points.targets).any():
            raise InputError("--test-data has no classes, and a test accuracy needs them. Give them as --test-targets.")
        self.points, self.targets = points, points.targets

    @functools.cached_property
    def fingerprint(self) -> str:
        """The hash of its points and targets. Finding it checks every value."""
        try:
            return f"{self.points.scan()}-{fingerprint(self.targets)}"
        except InputError as error:
            raise InputError(f"In --test-data: {error}") from None

    def batches(self, n_rows: int) -> Iterator[HeldOutBatch]:
        for rows in spans(len(self.targets), n_rows):
            yield HeldOutBatch(rows.start, self.points.model_rows(rows.start, rows.stop))
