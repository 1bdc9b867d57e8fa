"""Measures the capacity at each of a network's layers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Unpack

from concap_scale.errors import ConcapError, InputError
from concap_scale.files import Folder
from concap_scale.options import CapacityOptions, listing_options
from concap_scale.progress import OnProgress, Progress, ignore
from concap_scale.runs.driver import Driver
from concap_scale.runs.folders import folder_or_scratch
from concap_scale.runs.result import INTERVAL, Result
from concap_scale.runs.series import Series, named_progress, run_name
from concap_scale.settings import Settings, settings_of
from concap_scale.tables import LOW_HIGH, SAMPLING_ERROR, Table, Tabular


@dataclass(frozen=True, eq=False)
class LayerProfile(Tabular):
    """One network, measured at several layers on the same points.

    Attributes:
        layers: Their names, in the order in which they give their outputs.
        results: The result at each.
        notes: Which layers were left out, and why.
    """

    layers: tuple[str, ...]
    results: tuple[Result, ...]
    notes: tuple[str, ...] = ()

    @property
    def bits(self) -> list[float]:
        """The capacity at each layer."""
        return [result.bits for result in self.results]

    @property
    def sampling_error(self) -> list[float | None]:
        """The standard error of each capacity over samples of N points."""
        return [result.sampling_error for result in self.results]

    @property
    def converged(self) -> bool:
        """Whether every numerical interval is within the tolerance."""
        return all(result.converged for result in self.results)

    def tables(self) -> list[Table]:
        """Return one table, with a row for each layer."""
        rows = [
            (r.layer, r.bits, r.sampling_error, *r.interval, r.gain_per_doubling, r.separation) for r in self.results
        ]
        header = ("layer", "capacity", SAMPLING_ERROR, *LOW_HIGH, "gain per doubling", "separation")
        return [Table("layers", header, rows)]

    def to_dict(self) -> dict[str, Any]:
        """Return what `concap layers --json` prints."""
        own = {name: getattr(self, name) for name in ("layers", "bits", "sampling_error", "converged", "notes")}
        return own | {"interval_meaning": INTERVAL, "results": [result.to_dict() for result in self.results]}


@listing_options
def layers(
    model: object,
    data: object,
    layers: str | Sequence[str] = "*",
    out: Folder | None = None,
    *,
    progress: OnProgress | None = None,
    **options: Unpack[CapacityOptions],
) -> LayerProfile:
    """The capacity of a model at each layer that matches, as `capacity(layer=...)` gives it.

    The data is read and the model loaded once. Tangents are dropped unless `keep_concepts` is true.

    Args:
        model: The model, as for `capacity`.
        data: The points, as for `capacity`.
        layers: Globs for the names of its modules, in which `*` also matches dots. A module that only a wildcard
            matches, and that cannot be measured, is left out with a note.
        out: A folder that keeps a run for each layer. The same call continues, and other globs add their layers.
        progress: A function that receives `Progress` events.

    Example:
        >>> import torch
        >>> import concap_scale as cs
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 9), torch.nn.ReLU(), torch.nn.Linear(9, 3))
        >>> cs.analysis.layers(model, torch.randn(12, 4), "[01]").layers
        ('0', '1')
    """
    globs = [layers] if isinstance(layers, str) else list(layers)
    if options.get("layer") is not None or not globs:
        raise InputError("A profile takes its layers as `layers`: one glob or several, such as 'blocks.*'.")
    own = {"model": model, "data": data, "layer": globs[0], "keep_concepts": bool(options.get("keep_concepts"))}
    settings = settings_of({**options, **own})
    with folder_or_scratch(out, settings.resources, outlives_failure=True) as folder:
        found = measure_layers(settings, folder, progress or ignore, globs)
    if out is None:
        return replace(found, results=tuple(replace(result, path=None) for result in found.results))
    return found


def measure_layers(settings: Settings, out: Folder, report: OnProgress, globs: list[str]) -> LayerProfile:
    from concap_scale.models.layers import find_layers

    series, results = Series("layers", out), list[Result]()
    with Driver(*settings) as driver:
        model, rows = driver.opened.unchecked_model()
        names, notes = find_layers(model, globs, rows)
        with series.held():
            series.record_call(settings, globs=globs)
            series.record_index({"runs": list(map(run_name, names))})
            for name in names:
                driver.opened.change_model(layer=name)
                on_progress = named_progress(report, Progress("layers", len(results), len(names), name))
                try:
                    results.append(series.measure(driver, f"layer {name}", run_name(name), on_progress))
                except ConcapError as error:
                    error.add_note(f"This was at the layer {name!r}.")
                    raise
    report(Progress("layers", len(names), len(names)))
    return LayerProfile(tuple(names), tuple(results), tuple(notes))
