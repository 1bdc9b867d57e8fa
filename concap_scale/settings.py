"""The checked settings of a call: its inputs, what it asks of the solver, and the resources that it may use.

Each class has a field for every option of its groups in `options.py`, and adds the checks that involve several options.
"""

import contextlib
import os
from collections.abc import Mapping
from dataclasses import field, fields, make_dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from concap_scale import factories
from concap_scale.data.contents import Selection
from concap_scale.data.preprocessing import Preprocessing
from concap_scale.data.sources import reference
from concap_scale.errors import InputError
from concap_scale.option_checks import literal_texts
from concap_scale.options import (
    INPUT_KINDS,
    AcceptOptions,
    ArraySources,
    ContextOptions,
    DataOptions,
    DataSource,
    EmbeddingOptions,
    ModelOptions,
    ModelSource,
    Option,
    Options,
    ResourceOptions,
    SolverOptions,
    declared_in,
    flag_of,
)
from concap_scale.spectrum.estimate import MIN_TOL, typical_depth
from concap_scale.spectrum.krylov import WIDTH
from concap_scale.spectrum.randomized import subspace_width

T = TypeVar("T")

IN_MEMORY = {"in_memory": True}  # This stands for a Python object in a run's record of its inputs.
EXACT_UP_TO = 3000  # LAPACK is about as quick as Lanczos here, and gives every eigenvalue.
_ONLY_ON = {"numba": "cpu", "cupy": "cuda"}  # These kernels run on just one kind of device.
_INPUT_OPTIONS = declared_in(ModelSource, ArraySources, DataSource, ModelOptions, DataOptions, EmbeddingOptions)
_IS_SCALE_GIVEN = Option(None, "", "Set by --scale, even of 1, or by a --mean or --std in the units of bytes.", False)
SOURCES = tuple(name for name, option in _INPUT_OPTIONS.items() if option.is_source)


def _dataclass_of(declared: Mapping[str, Option]) -> Any:
    """Return a frozen dataclass with a field for each option, which checks and converts the values that it is given."""

    def check_each(self: object) -> None:
        for name, option in declared.items():
            value = getattr(self, name)
            if option.check and value is not None:
                object.__setattr__(self, name, option.check(value, flag_of(name)))

    # Accepting a refusal changes no number, so two requests that differ only in that are equal.
    own = [(name, Any, field(default=option.default, compare=name != "accept")) for name, option in declared.items()]
    return make_dataclass("CheckedOptions", own, namespace={"__post_init__": check_each}, frozen=True)


_InputFields: Any = _dataclass_of(_INPUT_OPTIONS | {"is_scale_given": _IS_SCALE_GIVEN})
_RequestFields: Any = _dataclass_of(declared_in(SolverOptions, ContextOptions, AcceptOptions))
_ResourceFields: Any = _dataclass_of(declared_in(ResourceOptions))


def from_known(kind: type[T], document: Mapping[str, Any]) -> T:
    """Make a dataclass from the entries that are its fields. A later version of a format may have added others."""
    known = {field.name for field in fields(kind)}  # type: ignore[arg-type]
    return kind(**{key: value for key, value in document.items() if key in known})


class Inputs(_InputFields):
    """The model and the data of a run, as the user named them. Nothing is opened yet."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for part in (self.selection, self.preprocessing):  # These check their own options.
            for name, value in vars(part).items():
                object.__setattr__(self, name, value)

    @property
    def selection(self) -> Selection:
        return from_known(Selection, vars(self))

    @property
    def preprocessing(self) -> Preprocessing:
        return from_known(Preprocessing, vars(self))

    @property
    def kind(self) -> str:
        return next(name for name in INPUT_KINDS if getattr(self, name) is not None)

    def check_together(self) -> "Inputs":
        """Refuse options that are missing or have no meaning beside the others. Return them with a kernel chosen."""
        if sum(getattr(self, name) is not None for name in INPUT_KINDS) != 1:
            raise InputError("Give exactly one of --labels, --matrix, --concepts and --embeddings, or a model.")
        if factories.parse_hub_name(self.model) is None and (self.text_column, self.max_length) != (None, None):
            raise InputError("--text-column and --max-length are for the tokenizer of --model hf:NAME. Leave them out.")
        meaningful = {self.kind, *declared_in(*INPUT_KINDS[self.kind])}
        if "data" in meaningful and self.data is None:
            raise InputError(f"--{self.kind} needs --data: the points at which the tangents are taken.")
        if self.test_targets is not None and self.test_data is None:
            raise InputError("--test-targets needs --test-data: the points that those classes belong to.")
        for name, option in _INPUT_OPTIONS.items():
            value = getattr(self, name)
            if name not in meaningful and value is not None and (option.default is None or value != option.default):
                flag = flag_of(f"no_{name}" if value is False else name)
                raise InputError(f"{flag} has no meaning with --{self.kind}. Leave it out.")
        return self._with_kernel() if self.kind == "embeddings" else self

    def _with_kernel(self) -> "Inputs":
        kernel = self.kernel or ("cosine" if self.bandwidth is None else "rbf")
        if kernel not in ("cosine", "rbf"):
            raise InputError(f"--kernel is cosine or rbf, not {kernel!r}. Give any other kernel as --matrix.")
        if kernel == "cosine" and self.bandwidth is not None:
            raise InputError("--bandwidth has no meaning with --kernel cosine. Leave it out, or use --kernel rbf.")
        return replace(self, kernel=kernel)

    def pick(self, *names: str) -> dict[str, Any]:
        """Return some of the options by keyword, to pass them on."""
        return {name: getattr(self, name) for name in names}

    def with_model(self, model: object) -> "Inputs":
        """Return recorded inputs with the model that the caller has given again, if they have."""
        if model is None:
            return self
        return replace(self, model=model, weights=None if self.in_memory("weights") else self.weights)

    def in_memory(self, *names: str) -> list[str]:
        """List which of these inputs, or of all, were objects in a process that has ended."""
        values = self.pick(*(names or SOURCES))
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
        """Return the JSON from which a later process, in any folder, can open the same files."""
        document = dict(vars(self))
        document |= {name: _reference(name, document[name]) for name in SOURCES if document[name] is not None}
        document["model_args"] = self.model_args and literal_texts(self.model_args)  # JSON has no tuples.
        for name, part in (("selection", self.selection), ("preprocessing", self.preprocessing)):
            document[name] = {key: document.pop(key) for key in vars(part)}
        return document

    @classmethod
    def from_document(cls, document: dict[str, Any]) -> "Inputs":
        return from_known(cls, document | document["selection"] | document["preprocessing"])


def _reference(name: str, source: object) -> object:
    """Return the text by which another process can open an input."""
    if not isinstance(source, str | os.PathLike):
        return IN_MEMORY
    if name == "model":
        return factories.reference(source)
    if name == "weights":
        return str(Path(source).expanduser().absolute())
    return reference(source)


class Request(_RequestFields):
    """What the user wants of stages 2 and 3. Unlike the inputs, it may change from one resume to the next."""

    def __post_init__(self) -> None:
        super().__post_init__()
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
        """Return the name of a spectrum's folder. All tolerances and routes share it, and so their Lanczos steps."""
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


class Resources(_ResourceFields):
    """The memory, workers and devices that a call may use. They change how fast it goes, never what it computes."""

    def __post_init__(self) -> None:
        super().__post_init__()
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
        return _ONLY_ON.get(self.kernels) or self.device

    @property
    def external(self) -> bool:
        """Whether the work goes to a cluster that the user runs."""
        return self.scheduler is not None or self.client is not None


class Settings(NamedTuple):
    inputs: Inputs
    request: Request
    resources: Resources


def _take(base: Any, options: dict[str, Any]) -> Any:
    """Return `base` with the options that are its fields, and remove those from `options`."""
    given = {field.name: options.pop(field.name) for field in fields(base) if field.name in options}
    return replace(base, **{name: value for name, value in given.items() if value is not None})


def split_solving(
    options: Options, request: Request | None = None, resources: Resources | None = None
) -> tuple[Request, Resources]:
    """Return the given request and resources, or the defaults, as `options` change them."""
    left = dict(options)
    settings = _take(request or Request(), left), _take(resources or Resources(), left)
    if left:
        raise TypeError(f"unexpected option {next(iter(left))!r}")
    return settings


def split_options(options: Options) -> Settings:
    """Sort options into settings, and check each by itself. The model or the data may still be missing."""
    left = dict(options)
    inputs = _take(Inputs(), left)
    is_in_bytes = max((0, *(inputs.mean or ()), *(inputs.std or ()))) > 1
    return Settings(
        replace(inputs, is_scale_given=options.get("scale") is not None or is_in_bytes), *split_solving(left)
    )


def settings_of(options: Options) -> Settings:
    """Return all the settings of a new run, checked one by one and together."""
    inputs, request, resources = split_options(options)
    return Settings(inputs.check_together(), request, resources)
