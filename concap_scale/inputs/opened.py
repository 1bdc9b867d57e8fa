"""Opens the user's model and arrays when a stage needs them, and refuses any that are not those of the run."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import numpy as np

from concap_scale.borrowed import generators_kept
from concap_scale.data.columns import find_suspect_columns
from concap_scale.data.contents import ModelTraits
from concap_scale.data.decoding import Decoder
from concap_scale.data.points import Points, spread_rows
from concap_scale.errors import Doubt, InputError
from concap_scale.inputs.arrays import ConceptsSource, EmbeddingsSource, LabelsSource, MatrixSource
from concap_scale.inputs.checks import check_scaled, faults_of_numbering, faults_of_numbers, suspicions_of
from concap_scale.inputs.points import PointsSource, TestData
from concap_scale.inputs.source import Scan, Source
from concap_scale.progress import OnProgress, count_progress
from concap_scale.remarks import Topic, about, collecting_remarks, refuse_all, without_paths
from concap_scale.settings import Inputs
from concap_scale.stages import store_at
from concap_scale.stages.stage import Store
from concap_scale.stages.stage1_tangents import classes_of
from concap_scale.store.manifest import Blocks, Manifest, Problem, spans
from concap_scale.store.metadata import Damaged
from concap_scale.store.run import RunStore

if TYPE_CHECKING:
    from concap_scale.models import Model, ModelInfo, Rows

PROBE_ROWS = 4
PROBE_OUTPUTS = 32  # of each, in the manifest
PADDING_ROWS = 256  # searched for padding at a time
WITHOUT_A_MODEL: dict[str, Callable[[Inputs, ExitStack], Source]] = {
    "concepts": ConceptsSource,
    "labels": LabelsSource,
    "matrix": MatrixSource,
    "embeddings": EmbeddingsSource,
}


def _blocks(source: PointsSource) -> Iterator["Rows"]:
    """Yield all the points and any evaluation data, a few at a time, as the model takes them."""
    for points in filter(None, (source.points, source.others)):
        for rows in spans(points.shape[0], PADDING_ROWS):
            yield points.model_rows(rows.start, rows.stop)


class OpenInputs(ExitStack):
    """Opens each input when it is first needed. `inputs` is None for a run that has lost its record of them.

    What the checks say of the inputs is gathered in `remarks`, until the `with` block ends. Any random numbers
    that the model draws meanwhile are then put back.
    """

    def __init__(
        self, inputs: Inputs | None, on_progress: OnProgress, memory: float = math.inf, accepted: Iterable[str] = ()
    ) -> None:
        super().__init__()
        self.inputs, self.on_progress, self._memory = inputs, on_progress, memory
        self.enter_context(generators_kept())
        self.remarks = self.enter_context(collecting_remarks(accepted))
        self.decoder = Decoder()
        self.callback(self.decoder.drop_kept)
        self._loaded: Model | None = None
        self._checked: ModelInfo | None = None
        self.resumed: Manifest | None = None  # that of the run, if the inputs come from its record

    def _available(self, *names: str) -> Inputs:
        if self.inputs is None:
            raise InputError("The run has no record of where its inputs are. Repeat the command that started it.")
        if gone := self.inputs.in_memory(*names):
            how = "`resume(path, model=...)`" if gone[0] in ("model", "weights") else "the call that started it"
            raise InputError(f"The run still needs its {gone[0]}, given as a Python object. Continue it with {how}.")
        return self.inputs

    @functools.cached_property
    def _source(self) -> Source:
        inputs = self._available("data", "eval_data", "targets", "labels", "matrix", "concepts", "embeddings")
        with about("data"):
            if inputs.kind == "model":
                return PointsSource(inputs, self, lambda: self._traits, self._memory, self.decoder)
            return WITHOUT_A_MODEL[inputs.kind](inputs, self)

    @functools.cached_property
    def _traits(self) -> ModelTraits:
        """What the model says of its data. A run that is resumed or repaired may have to do without its model."""
        from concap_scale.models import arguments_of, class_names, padding_of

        try:
            module = self._load().build().module
        except InputError:
            if self.resumed is None:
                raise
            return ModelTraits(class_names=self.resumed.class_names)
        names, arguments = dict(enumerate(class_names(module))), arguments_of(module)
        if self.resumed is not None and not self.resumed.is_strict:
            names = self.resumed.class_names
        return ModelTraits(arguments.names, arguments.takes_any, padding_of(module), names)

    @functools.cached_property
    @about("data")
    def _scan(self) -> Scan:
        return self._source.scan(count_progress(self.on_progress, "check", self._source.problem.n_concepts))

    @functools.cached_property
    @about("test data")
    def _test_data(self) -> TestData | None:
        if self._available("test_data", "test_targets").test_data is None:
            return None
        assert isinstance(self._source, PointsSource)
        return TestData(self._source.open_test_data())

    @property
    def n_test_points(self) -> int:
        return 0 if self._test_data is None else len(self._test_data.targets)

    @about("test data")
    def test_fingerprint(self) -> str | None:
        return None if self._test_data is None else self._test_data.fingerprint

    def test_data(self, store: RunStore) -> TestData:
        if self._test_data is None:
            raise InputError("The run still needs its test data. Repeat the command that started it, with --test-data.")
        if store.manifest.awaited_test != self._test_data.fingerprint:
            raise _other_inputs(store, ["the test data"])
        return self._test_data

    @about("weights")
    def _load(self) -> "Model":
        """Return the model, not yet checked, and with no layer."""
        from concap_scale.models import open_model

        if self._loaded is None:
            inputs = self._available("model", "weights")
            options = inputs.pick("allow_pickle", "model_args", "outputs", "output_key")
            self._loaded = open_model(inputs.model, inputs.weights, **options)
        return self._loaded

    def unchecked_model(self) -> tuple["Model", "Rows"]:
        """Return the model and a few points from all over the data, by which its layers can be chosen."""
        from concap_scale.models import join_rows

        assert isinstance(self._source, PointsSource)
        points = self._source.points
        stretches = spread_rows(points.shape[0], PROBE_ROWS)
        return self._load(), join_rows([points.model_rows(rows.start, rows.stop) for rows in stretches])

    def change_model(self, **options: object) -> None:
        """Take another layer, or other weights, for the same points, and forget what was said of the last."""
        self.inputs, self._checked = replace(self._available("model"), **options), None
        if options.keys() <= {"layer"}:
            self.remarks.keep_only({"data", "test data", "weights"})
        else:
            self.remarks.keep_only({"data", "test data"})
            self._loaded = None

    def remarks_on(self, topics: set[Topic]) -> tuple[tuple[Doubt, ...], tuple[str, ...]]:
        """Return the doubts and the notes about some topics, without the paths that a shared run would give away."""
        remarks, files = self.remarks, self.inputs.files().values() if self.inputs else ()
        doubts = (Doubt(doubt.code, without_paths(doubt, files)) for doubt in remarks.select(remarks.doubts, topics))
        notes = (without_paths(text, files) for text in remarks.select(remarks.notes, topics))
        return tuple(dict.fromkeys(doubts)), tuple(dict.fromkeys(notes))

    def _check(
        self, read: Callable[[slice], "Rows"], problem: Problem, source: PointsSource | None = None
    ) -> "ModelInfo":
        """Check the model on the points that `read` gives. All of `source` is searched for padding."""
        from concap_scale.models import check_model, single_threaded

        def sample(n_rows: int) -> list["Rows"]:
            with suppress(Damaged):  # The run is being repaired, and only its first points are known to be sound.
                return [read(rows) for rows in spread_rows(problem.n_concepts, n_rows)]
            return [first]

        model, first = self._load().at_layer(self._available("model").layer), read(slice(0, PROBE_ROWS))
        model = model.for_rows(first, problem.input_key, _blocks(source) if source else None)
        with single_threaded():
            if source is None:
                return check_model(replace(model, layer_parts=problem.layer_parts), first, sample=sample)
            dtype = source.points.source_dtype
            return check_model(model, first, source_dtype=dtype, blocks=_blocks(source), sample=sample)

    def _check_with_data(self, source: PointsSource) -> "ModelInfo":
        """Check the model on the user's points, and then the points and their classes against the model."""
        from concap_scale.models import takes_fewer_columns

        points, inputs = source.points, self._available("model")
        suspects = (
            list(find_suspect_columns(points.contents.columns, *points.sample, "the data")) if not points.named else []
        )
        try:
            info = self._check(lambda rows: points.model_rows(rows.start, rows.stop), source.problem, source)
        except InputError:
            refuse_all(fault for fault, _ in suspects)  # A column too many may be why the model fails.
            raise
        # A model that takes exactly these columns was trained on them, unless the name and the values both say no.
        takes_others = bool(suspects) and takes_fewer_columns(info.model, points.model_rows(0, PROBE_ROWS))
        refuse_all(fault for fault, is_sure in suspects if is_sure or takes_others)
        if not inputs.is_scale_given:
            check_scaled(points, may_be_tokens=info.has_embedding)
        if points.classes is not None:
            stretches = spread_rows(points.shape[0], info.sample_size)[: len(info.sample_outputs)]
            sample = np.array([row for rows in stretches for row in range(rows.start, rows.stop)], int)
            predictions = np.array([c for outputs in info.sample_outputs for c in classes_of(outputs)], int)
            refuse_all(faults_of_numbering(points.classes, info.n_all_outputs, inputs.outputs, sample, predictions))
        if self._test_data is not None:
            with about("test data"):
                refuse_all(_faults_of_test_classes(self._test_data.points, points, info))
        if inputs.classes is not None and len(inputs.classes) != max(2, info.n_all_outputs):
            raise InputError(
                f"--classes has {len(inputs.classes):,} names, and the model has {max(2, info.n_all_outputs):,} "
                "classes. Name them all, in the order of its outputs."
            )
        return info

    def _checked_model(self) -> "ModelInfo | None":
        """Check the model on the user's points, once. Return None if the input is not a model."""
        source = self._source
        if isinstance(source, PointsSource) and source.problem.kind == "model":
            self._checked = self._checked or self._check_with_data(source)
        return self._checked

    def sample(self, n_rows: int) -> tuple["Model", "Rows"] | None:
        """Return the checked model with the first points, if there is a model."""
        source, info = self._source, self._checked_model()
        return (info.model, source.points.model_rows(0, n_rows)) if info and isinstance(source, PointsSource) else None

    def problem(self) -> Problem:
        """Return the sizes, from headers and a few rows. Only token ids are read in full, for their padding."""
        problem, info = self._source.problem, self._checked_model()
        if info is None:
            return problem
        names = "parameter_bytes", "activation_bytes", "forward_flops", "backward_flops", "operations"
        sizes = {name: getattr(info, name) for name in names}
        layer = {"layer": info.model.layer, "layer_parts": info.model.layer_parts}
        return problem.with_outputs(info.n_outputs, info.n_features, has_baselines=True, **layer, **sizes)

    def scanned_problem(self) -> Problem:
        """Check every value, and return the sizes. Only then are the classes of labels, or a bandwidth, known."""
        class_ids = self._scan.class_ids
        problem = self.problem()
        return replace(problem, n_classes=len(class_ids) or problem.n_classes)

    def _model_identity(self) -> tuple[dict[str, Any], list[list[float]]]:
        if self._checked is None:
            return {}, []
        model, info = self._checked.model, self._checked
        fingerprints = {"weights": info.weights_fingerprint, "layer": {"--layer": model.layer}}
        fingerprints["outputs"] = {"--outputs": model.outputs and list(model.outputs)}
        return fingerprints, [row[:PROBE_OUTPUTS] for row in info.probe_logits]

    def new_manifest(self, problem: Problem, blocks: Blocks) -> Manifest:
        scan = self._scan
        fingerprints, probe_logits = self._model_identity()
        created_by = f"concap-scale {version('concap-scale')}"
        manifest = Manifest(
            problem, blocks, scan.fingerprints | fingerprints, probe_logits, scan.class_ids, scan.trace, created_by
        )
        if self._checked is not None:
            manifest = replace(manifest, probes=self._checked.probes, log_weight_norm=self._checked.log_weight_norm)
        return replace(manifest, is_strict=True)

    def class_names(self) -> dict[int, str]:
        """Return the names that the data gives its classes, or else those that the model gives its outputs."""
        classes, info = self._source.classes, self._checked
        if classes is not None and classes.names:
            return classes.names
        own = dict(enumerate(self._available().classes or (info.class_names if info else ())))
        if info is None or not info.model.outputs:
            return own
        shown = {*info.model.outputs, *(() if classes is None else np.unique(classes.values).tolist())}
        return {number: name for number, name in own.items() if number in shown}

    def join_run(self, store: Store) -> Store:
        """Return an existing run with any targets or sharpness that it lacked. Refuse one of other inputs."""
        stored = store.manifest
        if self.problem().kind != stored.problem.kind:
            raise _other_inputs(store, [f"the kind of input (it was --{stored.problem.kind})"])
        if self._source.targets is not None and not stored.problem.has_targets:
            store = store_at(store.path, stored.with_targets(self._scan.fingerprints["targets"]))
        if self._source.problem.wants_sharpness:
            store = store_at(store.path, store.manifest.with_sharpness())
        self._require(store, self._scan.fingerprints, with_model=True)
        bandwidth = self._source.problem.bandwidth
        if bandwidth is not None and not math.isclose(bandwidth, stored.problem.bandwidth or 0):
            raise _other_inputs(store, ["the median distance that is the bandwidth, by another --sample-seed"])
        return store

    def source(self, store: RunStore, stage: str) -> Source:
        self._require(store, self._scan.fingerprints, with_model=False)
        if stage == "targets" and self._source.targets is None:
            raise InputError("The run still needs its targets. Repeat the command that started it, with --targets.")
        return self._source

    def model(self, store: RunStore) -> "Model":
        """Return the run's model, checked on the run's own points. Their padding was looked for when it was made."""
        self._checked = self._checked or self._check(store.model_rows, store.manifest.problem)
        self._require(store, {}, with_model=True)
        return self._checked.model

    def _require(self, store: RunStore, fingerprints: dict[str, Any], *, with_model: bool) -> None:
        of_model, probe_logits = self._model_identity() if with_model else ({}, [])
        given = {name: value for name, value in (fingerprints | of_model).items() if value is not None}
        differences = store.manifest.differences(given, probe_logits)
        if with_model and self._checked is not None and not differences:
            differences = store.manifest.differences_in_model(self._checked.probes, self._checked.model.layer_parts)
        if differences:
            raise _other_inputs(store, differences)


def _faults_of_test_classes(test: Points, training: Points, info: "ModelInfo") -> Iterator[Doubt]:
    """Yield the faults of the test targets. If both sets name their classes, they have been checked together."""
    assert test.classes is not None
    if not (test.class_names and training.class_names):
        faults = list(faults_of_numbers(test.classes.values, info.n_all_outputs))
        faults += suspicions_of(test.classes, info.n_all_outputs, None)
        yield from (Doubt(fault.code, f"In --test-data: {fault}") for fault in faults)


def _other_inputs(store: RunStore, differences: list[str]) -> InputError:
    return InputError(
        f"{store.path} holds a run of other inputs. Changed: {', '.join(differences)}. "
        "Restore them to continue that run, or choose another --out."
    )
