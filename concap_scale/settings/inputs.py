"""The model and the data of a run, as the user named them."""

import contextlib
import csv
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import asdict, dataclass, field, fields
from numbers import Real
from pathlib import Path
from typing import Annotated, Any, TypedDict

import numpy as np

from concap_scale import factories
from concap_scale.data import Preprocessing, Selection, reference
from concap_scale.errors import InputError, whole_number
from concap_scale.settings.documents import from_known
from concap_scale.settings.flag import Flag

IN_MEMORY = {"in_memory": True}
KINDS = ("model", "concepts", "labels", "matrix", "embeddings")
KERNELS = ("cosine", "rbf")
SOURCES = (*KINDS, "weights", "data", "eval_data", "targets", "test_data", "test_targets")
_OF_MODELS = {
    "weights",
    "layer",
    "model_args",
    "outputs",
    "output_key",
    "input_key",
    "text_column",
    "max_length",
    "test_data",
    "keep_concepts",
}
_OF_POINTS = {"data", "eval_data", "eval_points", *(option.name for option in fields(Preprocessing))}
_OF_ROWS = {"label_column", *(option.name for option in fields(Selection))}
_OF_EMBEDDINGS = {"kernel", "bandwidth"}
_MEANINGLESS = {
    "model": _OF_EMBEDDINGS,
    "concepts": _OF_EMBEDDINGS | _OF_MODELS,
    "labels": _OF_EMBEDDINGS | _OF_MODELS | _OF_POINTS | _OF_ROWS,
    "matrix": _OF_EMBEDDINGS | _OF_MODELS | _OF_POINTS | _OF_ROWS | {"targets", "classes"},
    "embeddings": _OF_MODELS | _OF_POINTS | {"targets", "classes"},
}


class ModelOptions(TypedDict, total=False):
    weights: Annotated[object, Flag(str, "FILE", "A state dict or safetensors; FILE:KEY picks one of several.")]
    model_args: Annotated[
        Mapping[str, object] | None,
        Flag(list[str], "NAME=VALUE", "Literal arguments for the factory. The flag may be repeated.", "model_arg"),
    ]
    outputs: Annotated[
        Sequence[int] | None, Flag(tuple[int], "U,U,...", "Measure only these outputs. Changes the quantity.")
    ]
    output_key: Annotated[
        str | int | None,
        Flag(str, "KEY", "The index or key of the logits, among several things that the model returns."),
    ]
    input_key: Annotated[str | None, Flag(str, "NAME", "Which of several inputs the tangents are taken at.")]
    text_column: Annotated[
        str | int | Sequence[str | int] | None,
        Flag(list[str], "NAME", "The column that an hf: model's tokenizer reads. Give it twice for sentence pairs."),
    ]
    max_length: Annotated[int | None, Flag(int, "T", "Pad or cut texts to T tokens. By default, pad to the longest.")]
    # The flag is a list so that a second one is refused, where the command line would keep only the last.
    layer: Annotated[str | None, Flag(list[str], "NAME", "Take tangents at this module's output: another quantity.")]
    keep_concepts: Annotated[bool | None, Flag(bool, "", "Store the tangents, or label and drop them.")]
    test_data: Annotated[
        object, Flag(str, "SPEC", "Held-out points, read like --data. Adds the test accuracy and gap.")
    ]
    test_targets: Annotated[object, Flag(str, "FILE", "The true classes of the test data, unless it holds them.")]


class DataOptions(TypedDict, total=False):
    targets: Annotated[object, Flag(str, "FILE", "The true classes. Adds accuracy, separation and complexity.")]
    classes: Annotated[
        str | Sequence[str | int] | None, Flag(str, "NAME,NAME,...", "The names of the classes, in the model's order.")
    ]
    label_column: Annotated[str | int | None, Flag(str, "NAME", "The table's column of classes, by name or number.")]
    drop_column: Annotated[
        str | int | Sequence[str | int] | None,
        Flag(list[str], "NAME", "Columns to leave out. The flag may be repeated."),
    ]
    header: Annotated[bool | None, Flag(bool, "", "Whether a text table begins with names, if the file cannot tell.")]
    encoding: Annotated[str | None, Flag(str, "NAME", "The encoding of text tables, such as cp1251 or shift_jis.")]
    limit: Annotated[int | None, Flag(int, "N", "Take the first N rows.")]
    samples: Annotated[int | None, Flag(int, "N", "Take N rows at random.")]
    sample_seed: Annotated[int | None, Flag(int, "S", "Seed of the random rows and evaluation points.")]
    eval_points: Annotated[int | None, Flag(int, "M", "Judge the concepts on M random points, which reads low.")]
    eval_data: Annotated[object, Flag(str, "SPEC", "Judge the concepts on these other points, such as the test set.")]
    scale: Annotated[float | None, Flag(float, "A", "Multiply the inputs by this.")]
    shift: Annotated[float | None, Flag(float, "B", "Then add this.")]
    input_shape: Annotated[int | Sequence[int] | None, Flag(tuple[int], "C,H,W", "The shape of one sample.")]
    resize: Annotated[int | Sequence[int] | None, Flag(tuple[int], "H[,W]", "Resize images.")]
    mean: Annotated[float | Sequence[float] | None, Flag(tuple[float], "R,G,B", "Subtract this, after the shift.")]
    std: Annotated[float | Sequence[float] | None, Flag(tuple[float], "R,G,B", "Then divide by this, per channel.")]
    channels_last: Annotated[bool | None, Flag(bool, "", "Images are stored as H,W,C.")]
    allow_pickle: Annotated[bool | None, Flag(bool, "", "Load pickled objects, which runs their code.")]


class EmbeddingOptions(TypedDict, total=False):
    kernel: Annotated[str | None, Flag(str, "NAME", "cosine or rbf. It is rbf with a bandwidth, and else cosine.")]
    bandwidth: Annotated[float | None, Flag(float, "S", "Of exp(-d^2 / 2 S^2). By default, the median distance.")]


def _as_texts(arguments: Mapping[str, object]) -> list[str]:
    return [f"{name}={value!r}" for name, value in arguments.items()]


def _model_args(given: Mapping[str, object] | Sequence[str]) -> dict[str, object]:
    """The arguments, from a mapping or from the flags' texts. Only literals are taken, since the run records them."""
    if not isinstance(given, Mapping):
        return factories.parse_model_args([given] if isinstance(given, str) else given)
    plain = {name: value.item() if isinstance(value, np.generic) else value for name, value in given.items()}
    for name, value in factories.parse_model_args(_as_texts(plain)).items():
        if type(value) is not type(plain[name]) or value != plain[name]:
            raise InputError(
                f"model_args has a {type(plain[name]).__name__} for {name}, and a run can record only literals: "
                "numbers, text, and lists, tuples or dicts of them. Make the object inside the factory."
            )
    return plain


def _outputs(given: Sequence[int]) -> tuple[int, ...]:
    """In ascending order, so that a tie goes to the same class as it does in the whole model."""
    plain = given.tolist() if hasattr(given, "tolist") else given  # NumPy cannot read a tensor on a GPU
    chosen = np.atleast_1d(plain)
    if chosen.dtype == bool and len(chosen) > 1:  # a mask over the outputs
        chosen = np.flatnonzero(chosen)
    outputs = [whole_number(output, "--outputs", 0) for output in chosen.tolist()]
    if not outputs or len(set(outputs)) < len(outputs):
        raise InputError(f"--outputs takes one or more different numbers, not {outputs}.")
    return tuple(sorted(outputs))


def _one_layer(given: str | Sequence[str]) -> str:
    names = [given] if isinstance(given, str) else list(dict.fromkeys(given))
    if len(names) != 1:
        raise InputError(
            f"A run measures at one layer, and --layer names {len(names)}: {', '.join(map(str, names))}. "
            "Use `concap layers` for a profile over several."
        )
    return names[0]


def _bandwidth(given: object) -> float:
    if not isinstance(given, Real) or not 0 < float(given) < math.inf:
        raise InputError(f"--bandwidth takes a distance above 0, not {given!r}.")
    return float(given)


def _class_names(given: str | Sequence[str | int]) -> tuple[str, ...]:
    """Return the names in a list, or in a text that is written as a line of CSV."""
    listed = next(csv.reader([given], skipinitialspace=True), []) if isinstance(given, str) else given
    if isinstance(listed, Mapping | Set):
        raise InputError(f"`classes` is a {type(listed).__name__}. Give a list of the names, in the model's order.")
    names = tuple(re.sub(r"^(-?\d+)\.0$", r"\1", str(name).strip()) for name in listed)  # Targets 1.0 and 1 are alike.
    if len(set(names)) < max(2, len(names)) or not all(names):
        raise InputError(f"--classes takes two or more different names, separated by commas, not {given!r}.")
    return names


def checked_encoding(name: str) -> str:
    try:
        "".encode(name)
    except (LookupError, TypeError):
        raise InputError(f"--encoding takes the name of an encoding, such as utf-8 or cp1251, not {name!r}.") from None
    return name


_CONVERSIONS: dict[str, Callable[..., object]] = {
    "bandwidth": _bandwidth,
    "classes": _class_names,
    "encoding": checked_encoding,
    "output_key": str,
    "eval_points": lambda value: whole_number(value, "--eval-points", 1),
    "max_length": lambda value: whole_number(value, "--max-length", 1),
    "drop_column": lambda value: (value,) if isinstance(value, str | int) else tuple(value),
    "layer": _one_layer,
    "model_args": _model_args,
    "outputs": _outputs,
}


@dataclass(frozen=True)
class Inputs:
    """One of the `KINDS` of input, with what goes with it. Nothing is opened yet."""

    model: object = None
    weights: object = None
    data: object = None
    targets: object = None
    labels: object = None
    matrix: object = None
    concepts: object = None
    selection: Selection = field(default_factory=Selection)
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    eval_points: int | None = None
    keep_concepts: bool = True
    layer: str | None = None
    label_column: str | int | None = None
    allow_pickle: bool = False
    model_args: Mapping[str, object] | None = None
    outputs: tuple[int, ...] | None = None  # ascending
    input_key: str | None = None
    text_column: str | int | Sequence[str | int] | None = None
    max_length: int | None = None
    drop_column: tuple[str | int, ...] = ()
    header: bool | None = None
    eval_data: object = None
    test_data: object = None
    test_targets: object = None
    embeddings: object = None
    kernel: str | None = None
    bandwidth: float | None = None
    output_key: str | None = None
    classes: tuple[str, ...] | None = None
    encoding: str | None = None
    is_scale_given: bool = False  # by --scale, even if that is 1, or by a --mean or --std in the units of bytes

    def __post_init__(self) -> None:
        if sum(getattr(self, name) is not None for name in KINDS) != 1:
            raise InputError("Give exactly one of --labels, --matrix, --concepts and --embeddings, or a model.")
        for name, convert in _CONVERSIONS.items():
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, convert(value))
        from_hub = isinstance(self.model, str) and factories.hub_name(self.model) is not None
        if not from_hub and (self.text_column, self.max_length) != (None, None):
            raise InputError("--text-column and --max-length are for the tokenizer of --model hf:NAME. Leave them out.")
        if self.kind in ("model", "concepts") and self.data is None:
            raise InputError(f"--{self.kind} needs --data: the points at which the tangents are taken.")
        if self.test_targets is not None and self.test_data is None:
            raise InputError("--test-targets needs --test-data: the points that those classes belong to.")
        self._refuse_unused()
        if self.kind == "embeddings":
            self._choose_kernel()

    def _refuse_unused(self) -> None:
        parts = (self, self.selection, self.preprocessing)
        for option, value in ((f, getattr(part, f.name)) for part in parts for f in fields(part)):
            if option.name not in _MEANINGLESS[self.kind]:
                continue
            if option.name == "keep_concepts" and not value:
                raise InputError(f"--no-keep-concepts has no meaning with --{self.kind}. Leave it out.")
            if value is not None and (option.default is None or value != option.default):
                raise InputError(f"--{option.name.replace('_', '-')} has no meaning with --{self.kind}. Leave it out.")

    def _choose_kernel(self) -> None:
        kernel = self.kernel or ("cosine" if self.bandwidth is None else "rbf")
        if kernel not in KERNELS:
            raise InputError(f"--kernel is cosine or rbf, not {kernel!r}. Give any other kernel as --matrix.")
        if kernel == "cosine" and self.bandwidth is not None:
            raise InputError("--bandwidth has no meaning with --kernel cosine. Leave it out, or use --kernel rbf.")
        object.__setattr__(self, "kernel", kernel)

    @property
    def kind(self) -> str:
        return next(name for name in KINDS if getattr(self, name) is not None)

    def in_memory(self, *names: str) -> list[str]:
        """Which of these inputs were objects in a process that has ended."""
        values = {name: getattr(self, name) for name in names or SOURCES}
        return [name for name, value in values.items() if isinstance(value, Mapping) and value.get("in_memory") is True]

    def files(self) -> dict[str, Path]:
        """Return the file or folder of each input that has one, without any key."""
        found = {}
        for name in SOURCES:
            spec = None
            with contextlib.suppress(InputError):  # The file is gone.
                spec = _reference(name, getattr(self, name))
            parts = spec.removeprefix("hf:").split(":") if isinstance(spec, str) else []
            paths = (Path(":".join(parts[:end])) for end in range(len(parts), 0, -1))
            if path := next((path for path in paths if path.is_absolute() and path.exists()), None):
                found[name] = path
        return found

    def to_document(self) -> dict[str, Any]:
        """JSON from which a later process, in any folder, can open the same files."""
        document = {f.name: getattr(self, f.name) for f in fields(self)}
        document |= {name: _reference(name, document[name]) for name in SOURCES if document[name] is not None}
        document["model_args"] = self.model_args and _as_texts(self.model_args)  # JSON would turn tuples into lists
        return document | {"selection": asdict(self.selection), "preprocessing": asdict(self.preprocessing)}

    @classmethod
    def from_document(cls, document: dict[str, Any]) -> "Inputs":
        settings: dict[str, Any] = {
            "selection": from_known(Selection, document["selection"]),
            "preprocessing": from_known(Preprocessing, document["preprocessing"]),
        }
        # Runs from before release 0.3.0 have no "output_key", and opened a model file without asking.
        model = document.get("model")
        if "output_key" not in document and isinstance(model, str) and Path(model).is_file():
            settings["allow_pickle"] = True
        return from_known(cls, document | settings)


def _reference(name: str, source: object) -> object:
    if not isinstance(source, str | os.PathLike):
        return IN_MEMORY
    if name == "model":
        return factories.reference(source)
    if name == "weights":
        return str(Path(source).expanduser().absolute())
    return reference(source)
