"""How an option appears on the command line and in help texts."""

import contextlib
import csv
import dataclasses
import functools
import inspect
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import asdict, dataclass, field, fields, replace
from datetime import timedelta
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, TypedDict, TypeVar, get_args, get_type_hints

import numpy as np

from concap_scale import factories
from concap_scale.data import Preprocessing, Selection, reference
from concap_scale.errors import InputError, whole_number
from concap_scale.remarks import checked_codes
from concap_scale.spectrum import MIN_TOL, WIDTH, subspace_width, typical_depth

if TYPE_CHECKING:
    from distributed import Client


class Flag(NamedTuple):
    """`kind` is the type that the text of the flag becomes, or None for an option that only Python has.

    A tuple type stands for values separated by commas, and a list type for a flag that may be repeated.
    """

    kind: Any
    metavar: str
    help: str
    singular: str = ""  # the name of a repeated flag, where it differs from the keyword


@functools.cache
def flags_of(options: type) -> dict[str, Flag]:
    """The flag of each key of a TypedDict of options."""
    return {name: hint.__metadata__[0] for name, hint in get_type_hints(options, include_extras=True).items()}


T = TypeVar("T")


def from_known(settings: type[T], document: dict[str, Any]) -> T:
    """A dataclass from JSON. Keys that a later version of the same format has added are ignored."""
    known = {field.name for field in dataclasses.fields(settings)}  # type: ignore[arg-type]
    return settings(**{key: value for key, value in document.items() if key in known})


IN_MEMORY = {"in_memory": True}
KINDS = ("model", "concepts", "labels", "matrix", "embeddings")
EMBEDDING_KERNELS = ("cosine", "rbf")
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
        if kernel not in EMBEDDING_KERNELS:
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


Solver = Literal["auto", "exact", "lanczos", "randomized"]
Route = Literal["auto", "tiles", "implicit"]
SOLVERS, ROUTES = get_args(Solver), get_args(Route)
EXACT_UP_TO = 3000  # LAPACK is about as quick as Lanczos here, and gives every eigenvalue


class SolverOptions(TypedDict, total=False):
    solver: Annotated[Solver | None, Flag(str, "NAME", "auto, exact, lanczos or randomized.")]
    similarity: Annotated[
        Route | None, Flag(str, "ROUTE", "auto, tiles (stored counts) or implicit (from the labels).")
    ]
    tol: Annotated[float | None, Flag(float, "BITS", "Half-width of the 95% numerical interval.")]
    seed: Annotated[int | None, Flag(int, "S", "Seed of the solver's probes.")]
    rank: Annotated[int | None, Flag(int, "K", "Eigenpairs that the randomized solver looks for.")]
    max_passes: Annotated[int | None, Flag(int, "P", "The most products with the matrix, of 64 columns each.")]


class ContextOptions(TypedDict, total=False):
    context: Annotated[bool | None, Flag(bool, "", "Also find the sampling error and the gain per doubling of N.")]


class AcceptOptions(TypedDict, total=False):
    accept: Annotated[
        str | Sequence[str] | None,
        Flag(list[str], "CODE", "Measure an input that is refused with this code as it is. The flag may be repeated."),
    ]


@dataclass(frozen=True)
class Request:
    solver: str = "auto"
    similarity: str = "auto"
    tol: float = 1e-3
    seed: int = 0
    rank: int = 64
    max_passes: int = 200
    context: bool = True
    accept: tuple[str, ...] = field(default=(), compare=False)

    def __post_init__(self) -> None:
        for flag, value, choices in (("solver", self.solver, SOLVERS), ("similarity", self.similarity, ROUTES)):
            if value not in choices:
                raise InputError(f"--{flag} is one of {', '.join(choices)}, not {value!r}.")
        object.__setattr__(self, "accept", checked_codes(self.accept))
        for name, least in (("seed", 0), ("rank", 1), ("max_passes", 1)):
            object.__setattr__(self, name, whole_number(getattr(self, name), f"--{name.replace('_', '-')}", least))
        if not isinstance(self.tol, Real) or not 0 < float(self.tol) < math.inf:
            raise InputError(f"--tol takes a number of bits above 0, not {self.tol!r}.")
        object.__setattr__(self, "tol", float(self.tol))
        if self.tol < MIN_TOL and self.solver in ("lanczos", "randomized"):
            raise InputError(
                f"--tol {self.tol:g} is below the {MIN_TOL:g} bits that float32 products can promise. "
                "Use --solver exact, or a wider tolerance."
            )
        least_passes = subspace_width(self.rank) // WIDTH + 1
        if self.solver == "randomized" and self.max_passes < least_passes:
            raise InputError(f"--rank {self.rank} needs --max-passes {least_passes} or more, not {self.max_passes}.")

    def solver_for(self, size: int) -> str:
        if self.solver != "auto":
            return self.solver
        return "exact" if size <= EXACT_UP_TO or self.tol < MIN_TOL else "lanczos"

    def key(self, size: int, subset: str = "") -> str:
        """Where a spectrum is stored. Tolerance and route are not part of it: they share their Lanczos steps."""
        solver = self.solver_for(size)
        parts = [solver]
        if solver == "randomized":
            parts.append(f"rank{self.rank}")
        if solver != "exact":
            parts.append(f"seed{self.seed}")
        if subset:
            parts.append(subset)
        return "-".join(parts)

    def expected_passes(self, size: int) -> int:
        passes = typical_depth(size, self.tol)
        if self.solver == "randomized":
            passes += 10 * subspace_width(self.rank) / WIDTH
        return min(self.max_passes, max(2, round(passes)))


TimeLimit = str | float | timedelta
Device = Literal["auto", "cpu", "cuda"]
DEVICES = get_args(Device)
Kernels = Literal["auto", "numba", "cupy", "torch"]
KERNELS = get_args(Kernels)
ONLY_ON = {"numba": "cpu", "cupy": "cuda"}  # the kernels that run on just one kind of device


class ResourceOptions(TypedDict, total=False):
    memory: Annotated[str | float | None, Flag(str, "SIZE", "Host memory of all our processes on a node, as in 4GB.")]
    device_memory: Annotated[str | float | None, Flag(str, "SIZE", "Memory to use on each GPU.")]
    workers: Annotated[int | None, Flag(int, "K", "Cores or GPUs to use. By default, all of them.")]
    device: Annotated[Device | None, Flag(str, "NAME", "auto, cpu or cuda.")]
    kernels: Annotated[Kernels | None, Flag(str, "NAME", "auto, numba (CPU), cupy (GPU) or torch (either).")]
    scheduler: Annotated[
        str | os.PathLike[str] | None, Flag(str, "ADDRESS", "A running Dask cluster: its address or scheduler file.")
    ]
    client: Annotated[Any, Flag(None, "", "A `distributed.Client` of your own, which is left open.")]


def _size(value: str | float | None, flag: str) -> int | None:
    if value is None:
        return None
    from dask.utils import parse_bytes

    with contextlib.suppress(ValueError, TypeError, AttributeError, OverflowError):
        size = parse_bytes(value)
        if size > 0 and any(map(str.isdigit, str(value))):
            return size
    raise InputError(f"{flag} takes a size such as 4GB or 512MiB, not {value!r}.")


def seconds_of(limit: TimeLimit) -> float:
    """A number counts seconds. Text must name its unit, since `--within 6` could mean any."""
    from dask.utils import parse_timedelta

    has_unit = not isinstance(limit, str) or (limit[-1:].isalpha() and any(map(str.isdigit, limit)))
    with contextlib.suppress(ValueError, KeyError, TypeError):
        seconds = float(parse_timedelta(limit)) if has_unit else 0
        if 0 < seconds < math.inf:
            return seconds
    raise InputError(f"--within takes one number and a unit, such as 90m, 6h or 1.5d, not {limit!r}.")


@dataclass(frozen=True)
class Resources:
    """These change how fast a run goes, never what it computes."""

    memory: Any = None  # host bytes for all our processes on a node; "4GB" is converted
    device_memory: Any = None
    workers: int | None = None
    device: str = "auto"
    scheduler: str | os.PathLike[str] | None = None
    client: "Client | None" = None
    kernels: str = "auto"

    def __post_init__(self) -> None:
        object.__setattr__(self, "memory", _size(self.memory, "--memory"))
        object.__setattr__(self, "device_memory", _size(self.device_memory, "--device-memory"))
        if self.workers is not None:
            object.__setattr__(self, "workers", whole_number(self.workers, "--workers", 1))
        if self.device not in DEVICES:
            raise InputError(f"--device is one of {', '.join(DEVICES)}, not {self.device!r}.")
        if self.kernels not in KERNELS:
            raise InputError(f"--kernels is one of {', '.join(KERNELS)}, not {self.kernels!r}.")
        if self.device not in ("auto", self.wanted_device):
            raise InputError(
                f"--kernels {self.kernels} contradicts --device {self.device}. "
                f"Give --kernels auto, or --device {self.wanted_device}."
            )
        if self.scheduler is not None and self.client is not None:
            raise InputError("Give either a scheduler or a client, not both.")

    @property
    def wanted_device(self) -> str:
        """The device that `device` names or `kernels` implies, or "auto" if neither does."""
        return ONLY_ON.get(self.kernels, self.device)

    @property
    def external(self) -> bool:
        return self.scheduler is not None or self.client is not None


S = TypeVar("S", Request, Resources, Selection, Preprocessing)
Call = TypeVar("Call", bound=Callable[..., Any])

_DEFAULTS = {f.name: f.default for kind in (Inputs, Selection, Preprocessing, Request, Resources) for f in fields(kind)}


class SolveOptions(AcceptOptions, SolverOptions, ResourceOptions, total=False):
    """The options of a call that starts from stored runs."""


class ResumeOptions(SolveOptions, ContextOptions, total=False):
    """The options of a call that continues one run."""


class EntropyOptions(EmbeddingOptions, DataOptions, ResumeOptions, total=False):
    """The options of a call that starts from arrays."""


class CapacityOptions(ModelOptions, DataOptions, ResumeOptions, total=False):
    """The options of a call that starts from a model."""


def help_of(options: type) -> dict[str, str]:
    """The help of each option, ending in the default that its settings class states."""
    shown = {name: f" Default: {value}." for name, value in _DEFAULTS.items() if value not in (None, ())}
    return {name: flag.help + shown.get(name, "") for name, flag in flags_of(options).items()}


def listing_options(call: Call) -> Call:
    """Append to the docstring of `call` every keyword that its `**options` takes."""
    (options,) = get_args(call.__annotations__["options"])
    lines = "".join(f"\n    {name}: {text}" for name, text in help_of(options).items())
    call.__doc__ = f"{inspect.cleandoc(call.__doc__ or '')}\n\nKeyword Args:{lines}"
    return call


def _take(base: S, options: dict[str, Any]) -> S:
    """`base` with the options that are its fields, which are removed. None means "not given"."""
    given = {field.name: options.pop(field.name) for field in fields(base) if field.name in options}
    return replace(base, **{name: value for name, value in given.items() if value is not None})


def split_solving(
    options: Mapping[str, Any], request: Request | None = None, resources: Resources | None = None
) -> tuple[Request, Resources]:
    """The solver's and the resources' settings: the given ones, or the defaults, changed by `options`."""
    left = dict(options)
    settings = _take(request or Request(), left), _take(resources or Resources(), left)
    if left:
        raise TypeError(f"unexpected option {next(iter(left))!r}")
    return settings


def split(options: Mapping[str, Any]) -> tuple[Inputs, Request, Resources]:
    """All the settings of a new run."""
    left = dict(options)
    nested: dict[str, Any] = {"selection": _take(Selection(), left), "preprocessing": _take(Preprocessing(), left)}
    given = {f.name: left.pop(f.name) for f in fields(Inputs) if f.name in left and f.name not in nested}
    steps = nested["preprocessing"]
    given["is_scale_given"] = options.get("scale") is not None or max((0, *(steps.mean or ()), *(steps.std or ()))) > 1
    request, resources = split_solving(left)
    inputs = Inputs(**nested | {name: value for name, value in given.items() if value is not None})
    if inputs.kernel == "cosine":  # one pass gives every eigenvalue, so no other solver could do better
        request = replace(request, solver="exact")
    return inputs, request, resources


Options = Mapping[str, object]  # by keyword; None stands for an option that is not given


def as_arguments(options: Options) -> list[str]:
    """A list is a flag that is repeated, and a tuple one whose values are separated by commas."""
    arguments, declared = [], flags_of(CapacityOptions)
    for name, value in options.items():
        singular = declared[name].singular if name in declared else ""
        flag = (singular or name).replace("_", "-")
        if isinstance(value, bool):
            arguments.append(f"--{flag}" if value else f"--no-{flag}")
        elif isinstance(value, tuple):
            arguments += [f"--{flag}", ",".join(map(str, value))]
        elif value is not None:
            for each in value if isinstance(value, list) else [value]:
                arguments += [f"--{flag}", str(each)]
    return arguments


REPEATS = 5
TOP = 10
REPORT_FILE = "report.html"
REPORT_TITLE = "Conceptual capacity"
FIGURE_FORMAT = "png"
