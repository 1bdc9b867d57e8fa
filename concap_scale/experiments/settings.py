"""An experiment's settings, read from a TOML file or a preset: a grid of trials, each of which trains one network.

The annotations are what pydantic checks when a file is read. `Trial` checks the settings against each other.
"""

import difflib
import os
import tomllib
from collections import ChainMap
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal, get_type_hints

from pydantic import AfterValidator, BaseModel, Field, StrictBool, TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from concap_scale.errors import InputError

PRESETS = Path(__file__).with_name("presets")
TOYS = ("spiral", "xor", "lin")

Toml = dict[str, Any]
Whole = Annotated[int, Field(strict=True, ge=0)]
Count = Annotated[int, Field(strict=True, ge=1)]
Real = Annotated[float, Field(strict=True, ge=0, allow_inf_nan=False)]
Positive = Annotated[float, Field(strict=True, gt=0, allow_inf_nan=False)]
_SORTED = AfterValidator(lambda items: tuple(sorted(set(items))))
Wholes = Annotated[tuple[Whole, ...], _SORTED]
Reals = Annotated[tuple[Real, ...], _SORTED]


@dataclass(frozen=True)
class Data:
    name: Literal["fashion-mnist", "mnist", "cifar10", "spiral", "xor", "lin"] = "fashion-mnist"
    train: Annotated[int, Field(strict=True, ge=2)] = 1000  # Capacity is measured on these first rows of the file.
    validation: Whole = 0  # These are the last rows of the training file.
    test: Count = 10_000
    side: Count = 48  # Images are resized to side x side pixels.
    amplitude: Positive = 128.0  # Pixels run from -amplitude to amplitude.
    random_labels: StrictBool = False
    confusion: Whole = 0  # So many further images are trained on, with random labels.
    total: Whole = 0  # Further images with true labels fill the training set up to this size.
    label_noise: Annotated[Real, Field(le=1)] = 0.0  # This fraction of `train` gets a wrong class, at random.

    @property
    def n_extra(self) -> int:
        return max(self.confusion, self.total - self.train)


@dataclass(frozen=True)
class Architecture:
    kind: Literal["2conv", "vgg16", "resnet101", "mlp"] = "2conv"
    scale: Positive = 1.0  # This multiplies the width of every hidden layer in a convolutional network.
    activation: Literal["relu", "sigmoid"] = "relu"  # This applies to the fully connected hidden layers only.
    init: Literal["glorot", "he"] = "glorot"
    depth: Count = 3  # An MLP has so many hidden layers, each of `units` units.
    units: Count = 128
    parameters: Whole = 0  # If given, an MLP's units are chosen to come nearest to this size.
    init_scale: Positive = 1.0  # This multiplies the initial weights.


@dataclass(frozen=True)
class Training:
    optimiser: Literal["adam", "sgd"] = "adam"
    learning_rate: Positive = 1e-3
    decay: Positive = 1.0  # This multiplies the learning rate after each `decay_every` epochs.
    decay_every: Count = 1
    batch: Count = 128
    epochs: Whole = 200
    keep: Literal["last", "best-validation", "zero-error"] = "last"
    loss_under: Real = 0.0  # If given, "zero-error" trains on until the loss is under it too.
    attempts: Count = 1  # "zero-error" starts again from new weights if the epochs run out.
    snapshots: Wholes = ()  # These epochs are measured, in place of the kept weights.
    weight_decay: Real = 0.0  # The weights, times this, are added to their gradient.


@dataclass(frozen=True)
class Measure:
    points: Whole = 0  # A run is on so many random points of data.train, or on all of them if this is 0.
    samples: Count = 1  # Each sample of points gets a run, and every network gets the same samples.
    sizes: Wholes = ()  # Capacity is also found at these smaller N, by cutting each run's labels.
    repeats: Count = 5  # Each size is cut so many times.


@dataclass(frozen=True)
class Trial:
    """One network to train and measure. `value` and `grid` hold the settings that the experiment varies."""

    data: Data
    network: Architecture
    training: Training
    measure: Measure
    seed: int = 0
    panel: str = ""
    series: str = ""
    value: int | float | None = None
    grid: tuple[tuple[str, int | float], ...] = ()

    def __post_init__(self) -> None:
        data, network, training = self.data, self.network, self.training
        if 0 < data.total < data.train + data.confusion:
            raise InputError(
                f"data.total is {data.total:,}, under the {data.train + data.confusion:,} of data.train and "
                "data.confusion. Raise it or leave it out."
            )
        if network.kind == "resnet101" and network.activation == "sigmoid":
            raise InputError('resnet101 has no fully connected hidden layer to make "sigmoid". Use "relu".')
        if training.keep != "zero-error" and (training.loss_under or training.attempts > 1):
            raise InputError('training.loss_under and training.attempts need keep = "zero-error". Leave them out.')
        if training.snapshots and (training.keep != "last" or max(training.snapshots) > training.epochs):
            raise InputError(f'training.snapshots needs keep = "last", and no epoch past the last, {training.epochs}.')
        if self.measure.points > data.train:
            raise InputError(f"measure.points is {self.n_points:,}, over data.train, {data.train:,}. Lower it.")
        if not all(2 <= size <= self.n_points for size in self.measure.sizes):
            raise InputError(f"measure.sizes is {list(self.measure.sizes)}. Give sizes from 2 to {self.n_points:,}.")
        if training.keep == "best-validation" and not data.validation:
            raise InputError('keep = "best-validation" needs points to validate on. Set data.validation.')
        if data.name in TOYS and network.kind != "mlp":
            raise InputError(f'{network.kind} takes images, but {data.name} is 2-D. Use kind = "mlp".')
        if network.kind == "resnet101" and training.batch < 2:
            raise InputError("resnet101 normalises over the batch, so training.batch must be 2 or more.")

    @property
    def n_points(self) -> int:
        return self.measure.points or self.data.train

    @property
    def label(self) -> str:
        parts = [self.panel, self.series, "" if self.value is None else f"{self.value:g}"]
        parts += [f"{name.partition('.')[2]} {value:g}" for name, value in self.grid]
        return ", ".join(filter(None, [*parts, f"seed {self.seed}"]))


@dataclass(frozen=True)
class Experiment:
    """The trials of one file. `against` is "points", "epoch", "map", "gap" or the name of the varied setting."""

    name: str
    title: str
    against: str
    trials: tuple[Trial, ...]


class _Series(BaseModel, extra="forbid"):
    data: Data = Data()
    network: Architecture = Architecture()
    training: Training = Training()
    measure: Measure = Measure()
    seeds: Annotated[Wholes, Field(min_length=1)] = (0,)


class _Panel(_Series):
    series: dict[str, _Series] = {}


class _File(_Panel):
    panel: dict[str, _Panel] = {}
    title: str = ""
    against: str = ""
    values: object = None  # Their type is that of the setting which `against` names.
    grid: dict[str, dict[str, object]] = {}


_SECTIONS = {name: get_type_hints(kind) for name, kind in get_type_hints(_Series).items() if name != "seeds"}
_NUMERIC = {f"{s}.{key}": kind for s, keys in _SECTIONS.items() for key, kind in keys.items() if kind in (int, float)}
_KEYS = _SECTIONS | {"file": _File.model_fields, "panel": _Panel.model_fields, "series": _Series.model_fields}
_ADVICE = {
    "int_type": "Expected a whole number",
    "float_type": "Expected a number",
    "finite_number": "Expected a finite number",
    "bool_type": "Expected true or false",
    "string_type": "Expected text",
    "tuple_type": "Expected a list, as in [1, 2]",
    "too_short": "Give at least one, as in [0]",
    "less_than_equal": "Give {le:g} or less",
    "greater_than": "Give a number above {gt:g}",
    "greater_than_equal": "Give {ge:g} or more",
}


def list_presets() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.toml"))


def load(name_or_file: str | os.PathLike[str]) -> Experiment:
    """Read an experiment and check every trial, so that no mistake first shows after hours of training."""
    spec = os.fspath(name_or_file)
    path = PRESETS / f"{spec}.toml" if spec in list_presets() else Path(spec).expanduser()
    if not path.is_file():
        raise InputError(f"{spec} is neither a file nor a preset. {_suggest_choices(spec, list_presets())}")
    try:
        return _read_experiment(path.stem, tomllib.loads(path.read_text("utf-8-sig")))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{spec} is not TOML in UTF-8: {error}.") from None
    except InputError as error:
        raise InputError(f"{spec}: {error}") from None


def _suggest_choices(found: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(found, known, 1)
    choices = f"The choices are: {', '.join(known)}."
    return f"Did you mean {close[0]}? {choices}" if close else choices


def _explain_mistake(error: ErrorDetails, *place: str) -> str:
    """Say what pydantic refused, with the dotted name that it has in the file."""
    path, found, cause = [*place, *error["loc"]], error["input"], error["type"]
    where = ".".join(key for key in path if isinstance(key, str))
    if isinstance(path[-1], int):
        where = f"an item of {where}"
    if cause in ("extra_forbidden", "unexpected_keyword_argument"):
        # The path holds pairs, such as "panel" and its name, then perhaps a section, then the key.
        table = str(["file", *path[:-1:2]][-1])
        return f"unknown key {where}. {_suggest_choices(str(path[-1]), _KEYS[table])}"
    if cause == "literal_error":
        known = error["msg"].split("'")[1::2]
        return f"{where} is {found!r}. {_suggest_choices(str(found), known)}"
    advice = _ADVICE.get(cause, "Expected a table, as in [{where}]").format(where=where, **error.get("ctx", {}))
    return f"{where} is {'empty' if found == [] else repr(found)}. {advice}."


def _validate(kind: Any, value: object, *place: str, final: bool = True) -> Any:
    """Convert `value` to `kind`, or refuse it. Unless it is final, a number may be too small: it may be overridden."""
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError as mistakes:
        for error in mistakes.errors():
            is_too_small = error["type"].startswith("greater") and error["input"] >= 0
            if final or not is_too_small:
                raise InputError(_explain_mistake(error, *place)) from None


def _list_series(document: Toml) -> Iterator[tuple[str, str, list[Toml]]]:
    """Yield the names of each panel and series, with the tables that set it. A later table overrides an earlier one."""
    for panel, own in (document.get("panel") or {"": {}}).items():
        for series, overrides in (own.get("series") or document.get("series") or {"": {}}).items():
            yield panel, series, [document, own, overrides]


def _read_values(setting: str, given: object, *place: str) -> list[tuple[str, float]]:
    """Pair the dotted name of a numeric setting with each of the values that are listed for it."""
    if setting not in _NUMERIC:
        raise InputError(f"unknown key {'.'.join(place)}. {_suggest_choices(setting, _NUMERIC)}")
    kind = Annotated[Wholes, Field(min_length=1)] if _NUMERIC[setting] is int else Annotated[Reals, Field(min_length=1)]
    return [(setting, value) for value in _validate(kind, given, *place)]


def _merge_tables(tables: list[Toml], varied: Iterable[tuple[str, float]]) -> _Series:
    merged = {name: {k: v for table in tables for k, v in table.get(name, {}).items()} for name in _SECTIONS}
    for setting, value in varied:
        section, key = setting.split(".")
        merged[section][key] = value
    return _validate(_Series, merged | {"seeds": ChainMap(*reversed(tables)).get("seeds", [0])})


def _read_experiment(name: str, document: Toml) -> Experiment:
    _validate(_File, document, final=False)
    against, choices = document.get("against", "points"), ["points", "epoch", "map", "gap", *_NUMERIC]
    if against not in choices:
        raise InputError(f"against is {against!r}. {_suggest_choices(against, choices)}")
    if (against in _NUMERIC) != bool(document.get("values")):
        raise InputError('values and a setting to vary go together, as in against = "network.depth", values = [1, 2].')
    if "grid" in document and against != "gap":
        raise InputError('[grid] needs against = "gap". To vary one setting, name it in against and list its values.')
    if "panel" in document and against == "gap":
        raise InputError('against = "gap" ranks all its networks together. Use series in place of panels.')
    axes = [_read_values(against, document["values"], "values")] if against in _NUMERIC else []
    for section, keys in document.get("grid", {}).items():
        axes += [_read_values(f"{section}.{key}", given, "grid", section, key) for key, given in keys.items()]
    trials = []
    for (panel, series, tables), varied in product(_list_series(document), product(*axes)):
        value, grid = (varied[0][1], ()) if against in _NUMERIC else (None, varied)
        try:
            own = _merge_tables(tables, varied)
            _check_axis(against, own.training, own.measure)
            settings = own.data, own.network, own.training, own.measure
            trials += [Trial(*settings, seed, panel, series, value, grid) for seed in own.seeds]
        except InputError as error:
            place = ", ".join(filter(None, [panel, series]))
            raise InputError(f"in {place}, {error}" if place else str(error)) from None
    if against == "map":
        _check_maps(trials)
    return Experiment(name, document.get("title", name), against, tuple(trials))


def _check_axis(against: str, training: Training, measure: Measure) -> None:
    if measure.sizes and against != "points":
        raise InputError('measure.sizes needs against = "points". Leave it out.')
    if training.snapshots and against not in ("epoch", "map"):
        raise InputError('training.snapshots needs against = "epoch" or "map". Leave it out.')
    if against == "epoch" and not training.snapshots:
        raise InputError('against = "epoch" needs the epochs to measure. List them in training.snapshots.')
    if against == "map" and measure.samples > 1:
        raise InputError("a map compares networks on one sample of points. Leave measure.samples out.")


def _check_maps(trials: list[Trial]) -> None:
    for panel in dict.fromkeys(trial.panel for trial in trials):
        own, place = [trial for trial in trials if trial.panel == panel], panel or "the map"
        if sum(len(trial.training.snapshots) or 1 for trial in own) < 2:
            raise InputError(f"{place} has one network. Add seeds, series or snapshots to compare it with.")
        if len({(t.data.name, t.data.train, t.data.side, t.data.amplitude, t.n_points) for t in own}) > 1:
            raise InputError(f"the networks of {place} are on different points. Give them the same data and points.")
