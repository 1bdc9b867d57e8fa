"""From a TOML file, or the name of a preset, to a checked grid of trials."""

import difflib
import math
import os
import tomllib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

from concap_scale.errors import InputError
from concap_scale.experiments.settings import Data, Experiment, Measure, Network, Training, Trial

PRESETS = Path(__file__).with_name("presets")
Table = dict[str, Any]

_SECTIONS: dict[str, Any] = {"data": Data, "network": Network, "training": Training, "measure": Measure}
_TYPES = {name: get_type_hints(section) for name, section in _SECTIONS.items()}
_NUMERIC = {f"{name}.{key}": kind for name in _TYPES for key, kind in _TYPES[name].items() if kind in (int, float)}


def presets() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.toml"))


def load(name_or_file: str | os.PathLike[str]) -> Experiment:
    """Every trial is checked here, so that no mistake waits for hours of training to show."""
    spec = os.fspath(name_or_file)
    path = PRESETS / f"{spec}.toml" if spec in presets() else Path(spec).expanduser()
    if not path.is_file():
        raise InputError(f"{spec} is neither a file nor a preset. {_choices(spec, presets())}")
    try:
        return _experiment(path.stem, tomllib.loads(path.read_text("utf-8-sig")))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{spec} is not TOML in UTF-8: {error}.") from None
    except InputError as error:
        raise InputError(f"{spec}: {error}") from None


def _choices(found: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(found, known, 1)
    return (f"Did you mean {close[0]}? " if close else "") + f"The choices are: {', '.join(known)}."


def _table(value: Any, where: str, known: Collection[str] | None = None) -> Table:
    if not isinstance(value, dict):
        raise InputError(f"{where.rstrip('.')} is {value!r}. Expected a table, as in [{where.rstrip('.')}].")
    for key in value:
        if known is not None and key not in known:
            raise InputError(f"unknown key {where}{key}. {_choices(key, known)}")
    return value


def _value(value: Any, kind: Any, where: str) -> Any:
    if get_origin(kind) is Literal:
        if value not in get_args(kind):
            raise InputError(f"{where} is {value!r}. {_choices(str(value), get_args(kind))}")
        return value
    if get_origin(kind) is tuple:
        if not isinstance(value, list):
            raise InputError(f"{where} is {value!r}. Expected a list, as in [1, 2].")
        return tuple(sorted({_value(item, get_args(kind)[0], f"an item of {where}") for item in value}))
    right_type = type(value) is kind or (kind is float and type(value) is int)
    if not right_type or (kind is not str and not 0 <= value < math.inf):
        words = {int: "a whole number of 0 or more", float: "a number of 0 or more", bool: "true or false", str: "text"}
        raise InputError(f"{where} is {value!r}. Expected {words[kind]}.")
    return kind(value)


def _settings(table: Any, where: str, *others: str) -> Table:
    """The settings in one table of the file, by their dotted names."""
    table = _table(table, where, [*_SECTIONS, "seeds", *others])
    found = {
        f"{name}.{key}": _value(value, _TYPES[name][key], f"{where}{name}.{key}")
        for name in _SECTIONS
        for key, value in _table(table.get(name, {}), f"{where}{name}.", _TYPES[name]).items()
    }
    if "seeds" in table:
        found["seeds"] = _value(table["seeds"], tuple[int, ...], f"{where}seeds")
        if not found["seeds"]:
            raise InputError(f"{where}seeds is empty. Give at least one, as in [0].")
    return found


def _series(table: Table, where: str) -> dict[str, Table]:
    named = _table(table.get("series", {}), f"{where}series.")
    return {name: _settings(entry, f"{where}series.{name}.") for name, entry in named.items()}


def _cells(document: Table) -> Iterator[tuple[str, str, Table]]:
    """Each series of each panel. The series' settings override the panel's, and those the file's."""
    base = _settings(document, "", "title", "against", "values", "panel", "series")
    common = _series(document, "") or {"": {}}
    for panel, table in (_table(document.get("panel", {}), "panel.") or {"": {}}).items():
        own = _settings(table, f"panel.{panel}.", "series")
        for series, overrides in (_series(table, f"panel.{panel}.") or common).items():
            yield panel, series, base | own | overrides


def _experiment(name: str, document: Table) -> Experiment:
    cells = list(_cells(document))
    against = _value(document.get("against", "points"), str, "against")
    if against not in (choices := ["points", "epoch", "map", *_NUMERIC]):
        raise InputError(f"against is {against!r}. {_choices(against, choices)}")
    if (against in _NUMERIC) != bool(document.get("values")):
        raise InputError('values and a setting to vary go together, as in against = "network.depth", values = [1, 2].')
    kind = tuple[int, ...] if _NUMERIC.get(against) is int else tuple[float, ...]
    values = _value(document["values"], kind, "values") if against in _NUMERIC else [None]
    trials = []
    for panel, series, settings in cells:
        for value in values:
            try:
                flat = settings if value is None else settings | {against: value}
                data, network, training, measure = (
                    section(**{key: flat[f"{part}.{key}"] for key in _TYPES[part] if f"{part}.{key}" in flat})
                    for part, section in _SECTIONS.items()
                )
                _check_axis(against, training, measure)
                seeds = settings.get("seeds", [0])
                trials += [Trial(data, network, training, measure, seed, panel, series, value) for seed in seeds]
            except InputError as error:
                place = ", ".join(filter(None, [panel, series]))
                raise InputError(f"in {place}, {error}" if place else str(error)) from None
    if against == "map":
        _check_maps(trials)
    return Experiment(name, _value(document.get("title", name), str, "title"), against, tuple(trials))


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
