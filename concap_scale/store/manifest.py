"""The sizes and fingerprints of a run's inputs, and how it is cut into blocks. Both are fixed when the run is made."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import xxhash

from concap_scale.errors import Doubt, InputError
from concap_scale.remarks import REFUSALS
from concap_scale.settings import from_known
from concap_scale.store import older
from concap_scale.store.arrays import Scaling

FORMAT = 3
MAX_CLASSES = 65_536  # labels are stored in 16 bits
MASKED = 1e3  # a logit beyond this is judged on its own scale alone


# These fingerprints tell one run's shards from another's. None of them can join a run after it is made.
SEALED = (
    "concepts",
    "data",
    "embeddings",
    "evaluation points",
    "labels",
    "layer",
    "matrix",
    "outputs",
    "preprocessing",
    "weights",
)


def spans(length: int, size: int) -> list[slice]:
    """Cut `range(length)` into consecutive pieces of `size`. The last may be shorter."""
    return spans_of(slice(0, length), size)


def spans_of(whole: slice, size: int) -> list[slice]:
    """Cut a span into consecutive pieces of `size`."""
    return [slice(start, min(start + size, whole.stop)) for start in range(whole.start, whole.stop, size)]


class NamedInput(NamedTuple):
    """An input that the model takes by keyword, and that tangents are not taken at."""

    name: str
    sample_shape: tuple[int, ...]
    dtype: str


def _tuples(value: Any) -> Any:
    """JSON's lists as the tuples that they were, at any depth."""
    if isinstance(value, dict):
        return {key: _tuples(item) for key, item in value.items()}
    return tuple(map(_tuples, value)) if isinstance(value, list | tuple) else value


@dataclass(frozen=True)
class Problem:
    """The sizes of a job. `kind` names what the user gave, and so the first stage."""

    kind: Literal["model", "concepts", "labels", "matrix", "embeddings"]
    n_concepts: int  # N
    n_points: int  # M
    n_classes: int = 0  # labels run from 0 to n_classes - 1; a single output makes two classes
    n_outputs: int = 0  # U
    n_features: int = 0  # D
    sample_shape: tuple[int, ...] = ()
    layer: str | None = None
    keep_concepts: bool = True
    has_targets: bool = False
    matrix_dtype: str | None = None
    parameter_bytes: int = 0  # of the model
    activation_bytes: int = 0  # of the model, for the tangent at one point
    outputs: tuple[int, ...] | None = None  # the model's own numbers of the U outputs, if only some are measured
    input_key: str | None = None  # the keyword by which the model takes the points
    named: tuple[NamedInput, ...] = ()
    scaling: Scaling | None = None
    has_eval_data: bool = False  # the M evaluation points are other data, not rows of the points
    eval_scaling: Scaling | None = None
    file_name_bytes: int = 0  # of the longest, if the points are files
    kernel: str | None = None  # on embeddings, whose rows are stored as `matrix_dtype`
    bandwidth: float | None = None
    layer_parts: tuple[tuple[int, int], ...] = ((0, 0),)  # which of the layer's tensors, each with its batch axis
    forward_flops: int = 0  # of the model at one point, or 0 if they were not counted
    backward_flops: int = 0  # likewise, for one output
    operations: int = 0  # in one backward pass, each of which is a launch on a GPU
    has_baselines: bool = False  # Stage 1 keeps each point's logits and the norm of its Jacobian.
    wants_sharpness: bool = False
    n_test_points: int = 0  # set only for a plan, since test data may join a run or be replaced

    @classmethod
    def from_document(cls, document: dict[str, Any]) -> "Problem":
        sizes = _tuples(document)
        sizes |= {key: from_known(Scaling, sizes[key]) for key in ("scaling", "eval_scaling") if sizes.get(key)}
        return from_known(cls, sizes | {"named": tuple(NamedInput(*entry) for entry in sizes.get("named", ()))})

    @property
    def has_labels(self) -> bool:
        return self.kind not in ("matrix", "embeddings")

    @property
    def has_tangents(self) -> bool:
        return self.kind in ("model", "concepts")

    @property
    def matrix_size(self) -> int:
        """The rows of the matrix that is solved. The cosine kernel has the eigenvalues of a D x D matrix."""
        return min(self.n_concepts, self.n_features) if self.kernel == "cosine" else self.n_concepts

    @property
    def samples_its_points(self) -> bool:
        """Whether the concepts are judged on a sample of the points that they were taken at."""
        return bool(self.n_outputs) and not self.has_eval_data and self.n_points < self.n_concepts

    def model_classes(self, labels: np.ndarray) -> np.ndarray:
        """Stored labels as the model's class numbers. For a single chosen output, -1 stands for any other class."""
        if self.outputs is None:
            return labels
        return np.array(self.outputs if len(self.outputs) > 1 else (-1, *self.outputs))[labels]

    def with_outputs(self, n_outputs: int, n_features: int, **changes: Any) -> "Problem":
        if n_outputs > MAX_CLASSES:
            raise InputError(
                f"There are {n_outputs:,} outputs, and the limit is {MAX_CLASSES:,}. Keep those that matter."
            )
        return replace(self, n_outputs=n_outputs, n_classes=max(2, n_outputs), n_features=n_features, **changes)


@dataclass(frozen=True)
class Blocks:
    """Block sizes in rows. float32 results change with them, so a later budget or device never does."""

    points: int  # of `points` in a chunk, and in one labelling product
    model: int  # in one call of the model
    batch: int  # of concepts in a chunk
    band: int  # of labels in a chunk, and in a file: a multiple of `batch`
    stripe: int  # columns of labels in a chunk
    tile: int  # rows and columns of the similarity matrix in a chunk
    point_shard: int = 0  # of `points` in a file: a multiple of `points`, or 0 for one chunk
    concept_shard: int = 0  # of concepts in a file: a multiple of `batch`, or 0 for one chunk
    copies: int = 1  # of each point in a call of the model, each of which takes another output
    outputs: int = MAX_CLASSES  # whose slopes are taken at a time


@dataclass(frozen=True)
class HeldOut:
    """How the model did on the test data."""

    fingerprint: str
    n_points: int
    accuracy: float
    chance: float | None = None  # the accuracy of the same predictions in a random order, if the targets vary


@dataclass(frozen=True)
class TestRemarks:
    """What the checks said of one set of test data. It goes when other test data replaces that."""

    doubts: tuple[Doubt, ...] = ()
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Manifest:
    """The root document of a run. Only targets, test data, the sharpness and remarks may be added later."""

    problem: Problem
    blocks: Blocks
    fingerprints: dict[str, Any]  # by the name that a refusal uses
    probe_logits: list[list[float]] = field(default_factory=list)
    class_ids: list[int] = field(default_factory=list)  # the user's id for each stored label
    trace: float = 0.0  # of `matrix`
    created_by: str = ""
    format: int = FORMAT  # a run keeps the format that it was made in
    class_names: dict[int, str] = field(default_factory=dict)  # by target
    doubts: tuple[Doubt, ...] = ()  # what was found, when the inputs were checked, that casts doubt on the result
    notes: tuple[str, ...] = ()  # what else was found then, such as files that were left out
    held_out: HeldOut | None = None
    awaited_test: str | None = None  # the fingerprint of test data that has been given, and not yet measured
    test_remarks: dict[str, TestRemarks] = field(default_factory=dict)  # by the fingerprint of the test data
    probes: dict[str, list[list[float]]] = field(default_factory=dict)  # the model's, from all over the data
    accepted: tuple[str, ...] = ()  # the codes that the user gave to --accept
    is_strict: bool = False  # The run was made by release 0.3.0 or later, which refuses what earlier ones doubted.
    first_options: dict[str, Any] = field(default_factory=dict)  # those that a time limit may have chosen
    log_weight_norm: float | None = None

    @property
    def has(self) -> older.Format:
        return older.RUN_FORMATS[self.format]

    @property
    def seal(self) -> str:
        """The name of the run in the seal of each shard."""
        identity = json.dumps([self.fingerprints.get(name) for name in SEALED], sort_keys=True)
        return xxhash.xxh3_128_hexdigest(identity.encode())

    @property
    def on_test_data(self) -> TestRemarks:
        """What was said of the test data that has been measured."""
        return self.test_remarks.get(self.held_out.fingerprint if self.held_out else "", TestRemarks())

    def accepted_codes(self, *, is_resumed: bool) -> set[str]:
        """Return the refusals that the run was made despite. An earlier release read every input as it was."""
        codes = {*self.accepted, *(doubt.code for doubt in (*self.doubts, *self.on_test_data.doubts))}
        return codes | set(REFUSALS) if is_resumed and not self.is_strict else codes

    def to_document(self) -> dict[str, Any]:
        document = _with_doubt_codes(self)
        document["class_names"] = {str(target): name for target, name in self.class_names.items()}
        document["test_remarks"] = {key: _with_doubt_codes(said) for key, said in self.test_remarks.items()}
        return document

    @classmethod
    def from_document(cls, stored: dict[str, Any]) -> "Manifest":
        document = _with_remarks_read(older.current_manifest(stored))
        parts = {
            "problem": Problem.from_document(document["problem"]),
            "blocks": from_known(Blocks, document["blocks"]),
            "class_names": {int(target): name for target, name in document.get("class_names", {}).items()},
            "accepted": tuple(document.get("accepted", ())),
            "test_remarks": {
                key: from_known(TestRemarks, _with_remarks_read(said)) for key, said in document["test_remarks"].items()
            },
        }
        if document.get("held_out"):
            parts["held_out"] = from_known(HeldOut, document["held_out"])
        return from_known(cls, document | parts)

    def with_targets(self, fingerprint: str) -> "Manifest":
        problem = replace(self.problem, has_targets=True)
        return replace(self, problem=problem, fingerprints=self.fingerprints | {"targets": fingerprint})

    def with_sharpness(self) -> "Manifest":
        return replace(self, problem=replace(self.problem, wants_sharpness=True))

    def with_remarks(self, doubts: Iterable[Doubt], notes: Iterable[str] = ()) -> "Manifest":
        """Add the notes, and the doubts whose codes are new to the run. The wording of an old one may have changed."""
        known = {doubt.code for doubt in self.doubts}
        all_doubts = tuple(dict.fromkeys((*self.doubts, *(doubt for doubt in doubts if doubt.code not in known))))
        all_notes = tuple(dict.fromkeys((*self.notes, *notes)))
        return replace(self, doubts=all_doubts, notes=all_notes)

    def with_accepted(self, codes: Iterable[str]) -> "Manifest":
        return replace(self, accepted=tuple(dict.fromkeys((*self.accepted, *codes))))

    def with_test_data(self, fingerprint: str | None, said: TestRemarks) -> "Manifest":
        """Mark test data as awaited, unless the run has measured it already or none is given."""
        measured = self.held_out and self.held_out.fingerprint
        remarks = {key: old for key, old in self.test_remarks.items() if key == measured}
        if fingerprint is not None and fingerprint != measured and said != TestRemarks():
            remarks[fingerprint] = said
        return replace(self, awaited_test=None if fingerprint == measured else fingerprint, test_remarks=remarks)

    def extends(self, stored: "Manifest") -> bool:
        """Say whether this is `stored` with nothing changed but what may be added later."""
        if self.problem.has_targets and not stored.problem.has_targets:
            stored = stored.with_targets(self.fingerprints["targets"])
        if self.problem.wants_sharpness:
            stored = stored.with_sharpness()
        growing = ("class_names", "doubts", "notes", "accepted", "held_out", "awaited_test", "test_remarks")
        return replace(stored, **{name: getattr(self, name) for name in growing}) == self

    def differences(self, fingerprints: dict[str, Any], probe_logits: list[list[float]]) -> list[str]:
        """List, in words, which of the given inputs are not this run's."""
        found = []
        for name, now in fingerprints.items():
            then = self.fingerprints.get(name, {} if isinstance(now, dict) else now)
            if isinstance(now, dict):
                changes = [f"{key} was {then.get(key)}, is now {now[key]}" for key in now if then.get(key) != now[key]]
                found += [f"the {name} ({'; '.join(changes)})"] if changes else []
            elif then != now:
                found.append(f"the {name}")
        # A hash of the weights misses a changed activation function.
        if probe_logits and not found and not self.has_logits(np.array(probe_logits), 1e-4):
            found.append("the model (it has the same weights but gives other outputs)")
        return found

    def differences_in_model(self, probes: dict[str, list[list[float]]], layer_parts: object) -> list[str]:
        """Say how a model with the run's weights and first outputs is still not the run's."""
        if layer_parts != self.problem.layer_parts:
            return ["the layer's outputs that are measured (earlier releases took only the first)"]
        # Rounding may carry one point over a kink, and so change its slope.
        for name, rounding, allowed in (("outputs", 1e-3, 0), ("slopes", 1e-2, 1)):
            stretches = zip(self.probes.get(name, ()), probes.get(name, ()), strict=False)
            pairs = np.array([pair for stretch in stretches for pair in zip(*stretch, strict=False)]).reshape(-1, 2)
            size = np.sqrt(np.square(pairs).sum() / max(1, pairs.size))
            if np.count_nonzero(np.abs(pairs[:, 0] - pairs[:, 1]) > rounding * size) > allowed:
                return [f"the model (it has the same weights but gives other {name})"]
        return []

    def has_logits(self, now: np.ndarray, rounding: float) -> bool:
        """Whether these are the probe logits. An output that is masked with -1e9 must not set the others' scale."""
        then = np.array(self.probe_logits)
        if then.shape != now.shape:
            return False
        sizes = np.abs(then).max(axis=0)
        ordinary = sizes[sizes < MASKED]
        return bool((np.abs(then - now) <= rounding * np.maximum(sizes, ordinary.max(initial=0))).all())


def _with_doubt_codes(part: Manifest | TestRemarks) -> dict[str, Any]:
    return asdict(part) | {"doubt_codes": [doubt.code for doubt in part.doubts]}


def _with_remarks_read(document: dict[str, Any]) -> dict[str, Any]:
    doubts = tuple(map(Doubt, document["doubt_codes"], document["doubts"]))
    return document | {"doubts": doubts, "notes": tuple(document.get("notes", ()))}
