"""What an experiment measured, summarised over seeds: as text, JSON, CSV and figures."""

import contextlib
import json
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import combinations, product
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter
from torch import nn

from concap_scale import figures as look
from concap_scale.analysis import Comparison, Study, plots
from concap_scale.experiments.datasets import Examples
from concap_scale.experiments.settings import Experiment, Trial
from concap_scale.experiments.training import Snapshot
from concap_scale.files import write_folder_of_files
from concap_scale.runs.result import Result
from concap_scale.tables import Table, Tabular

FORMATS = ("png", "pdf")
_AXIS_NAMES = {
    "points": "points N",
    "data.confusion": "confusion set, images",
    "network.depth": "hidden layers",
    "network.scale": "width, as a share of the paper's",
}
_TANGENT_HALF_LENGTH, _ARROW_LENGTH = 0.09, 0.035
_VIEW = (-0.05, 1.05)


@dataclass(frozen=True)
class TrialCapacity:
    """The capacity of one set of weights on one sample of points."""

    trial: Trial
    snapshot: Snapshot
    run: Path
    n_points: int
    sample: int
    bits: float
    result: Result | None = None  # A sample that was cut from the run has none.

    def position(self, against: str) -> float | None:
        if against == "points":
            return self.n_points
        return self.snapshot.epoch if self.trial.training.snapshots else self.trial.value


@dataclass(frozen=True)
class CurvePoint:
    """One point of one curve. Each tuple has an entry per seed, and a seed's bits are its mean over samples."""

    panel: str
    series: str
    x: float | None
    parameters: int
    seeds: tuple[int, ...]
    bits: tuple[float, ...]
    train_error: tuple[float, ...]
    test_error: tuple[float, ...]
    epochs: tuple[int, ...]

    @property
    def mean_bits(self) -> float:
        return fmean(self.bits)

    @property
    def sd_bits(self) -> float | None:
        return stdev(self.bits) if len(self.bits) > 1 else None


def _summarise_seeds(panel: str, series: str, x: float | None, by_seed: dict[int, list[TrialCapacity]]) -> CurvePoint:
    snapshots = [readings[0].snapshot for readings in by_seed.values()]
    return CurvePoint(
        panel,
        series,
        x,
        snapshots[0].parameters,
        seeds=tuple(by_seed),
        bits=tuple(fmean(reading.bits for reading in readings) for readings in by_seed.values()),
        train_error=tuple(snapshot.train_error for snapshot in snapshots),
        test_error=tuple(snapshot.test_error for snapshot in snapshots),
        epochs=tuple(snapshot.epoch for snapshot in snapshots),
    )


@dataclass(frozen=True, eq=False)
class ExperimentResult(Tabular):
    experiment: Experiment
    readings: tuple[TrialCapacity, ...]
    maps: dict[str, Comparison]  # Each panel's map lists its networks in the order of `readings`.
    folder: Path
    study: Study | None = None  # It ranks the networks that fit their training set, if that is asked and some do.

    @cached_property
    def cells(self) -> list[CurvePoint]:
        groups: dict[tuple, dict[int, list[TrialCapacity]]] = defaultdict(lambda: defaultdict(list))
        for reading in self.readings:
            trial = reading.trial
            groups[trial.panel, trial.series, reading.position(self.experiment.against)][trial.seed].append(reading)
        return [_summarise_seeds(panel, series, x, by_seed) for (panel, series, x), by_seed in groups.items()]

    @property
    def notes(self) -> tuple[str, ...]:
        notes: list[str] = list(self.study.against.doubts) if self.study else []
        unfit = {reading.trial for reading in self.readings if reading.snapshot.train_error}
        if unfit and self.experiment.against == "gap":
            notes.append(f"{len(unfit):,} network(s) are not ranked, since they do not fit their training set.")
        return (*notes, f"The tables and figures are in {self.folder}.")

    def tables(self) -> list[Table]:
        """Return the tables that the experiment's folder holds as CSV."""
        rows = [
            {key: getattr(reading.trial, key) for key in ("panel", "series", "value", "seed")}
            | {key: getattr(reading.snapshot, key) for key in ("epoch", "attempt", "parameters")}
            | {key: getattr(reading.snapshot, key) for key in ("train_error", "test_error")}
            | {key: getattr(reading, key) for key in ("n_points", "sample", "bits")}
            | {"run": reading.run.relative_to(self.folder.parent).as_posix()}
            for reading in self.readings
        ]
        tables = [Table("readings", list(rows[0]), [list(row.values()) for row in rows])]
        if self.study:
            networks, measures = self.study.tables()
            tables += [replace(measures, name="correlations"), replace(networks, name="networks")]
        if self.maps:
            pairs = [
                (panel, first, second, float(found.divergence[i, j]), float(found.half_width[i, j]))
                for panel, found in self.maps.items()
                for (i, first), (j, second) in combinations(enumerate(found.names), 2)
            ]
            tables.append(Table("divergences", ["panel", "first", "second", "bits", "half_width"], pairs))
        return tables

    def _shown(self) -> list[Table]:
        if self.study:
            return self.study.against.tables()
        axis = "epoch" if self.experiment.against == "map" else self.experiment.against
        rows = [
            (
                ", ".join(filter(None, [cell.panel, cell.series])),
                "" if cell.x is None else f"{cell.x:,g}",
                f"{cell.mean_bits:.3f}",
                "" if cell.sd_bits is None else f"{cell.sd_bits:.3f}",
                f"{fmean(cell.train_error):.2%}",
                f"{fmean(cell.test_error):.2%}",
            )
            for cell in self.cells
        ]
        return [Table("cells", ("", axis, "bits", "sd over seeds", "training error", "test error"), rows)]

    def to_dict(self) -> dict[str, Any]:
        """Return what `summary.json` holds and `--json` prints. It has no path in it."""
        maps = {
            panel: {"names": list(found.names)}
            | {key: getattr(found, key).tolist() for key in ("divergence", "half_width", "coordinates")}
            for panel, found in self.maps.items()
        }
        about = {key: getattr(self.experiment, key) for key in ("name", "title", "against")}
        if self.study:
            return (
                about
                | {key: self.study.to_dict()[key] for key in ("names", "columns", "measures")}
                | {"gaps": self.study.against.values.tolist()}
            )
        cells = [asdict(cell) | {"mean_bits": cell.mean_bits, "sd_bits": cell.sd_bits} for cell in self.cells]
        return about | {"cells": cells} | ({"maps": maps} if maps else {})


def _has_our_summary(folder: Path) -> bool:
    """Whether an experiment has written here. Releases before 0.3.0 kept no record of their files."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        return {"name", "title", "against"} <= set(json.loads((folder / "summary.json").read_bytes()))
    return False


def write_results(outcome: ExperimentResult, figures: dict[str, bytes]) -> None:
    """Write the summary, the tables and the rendered `figures` to the experiment's folder."""
    files = {"summary.json": json.dumps(outcome.to_dict(), indent=1, allow_nan=False).encode() + b"\n"}
    files |= {f"{table.name}.csv": table.csv().encode() for table in outcome.tables()}
    write_folder_of_files(outcome.folder, files | figures, is_all_ours=_has_our_summary(outcome.folder))


@dataclass(frozen=True, eq=False)
class Drawing:
    """A network of one output, and its training points in the unit square."""

    title: str
    network: nn.Module
    examples: Examples


def _draw_seeds(axes: Axes, cells: Sequence[CurvePoint], field: str, how: look.Look) -> None:
    """Draw the mean over seeds, and the range from the lowest seed to the highest."""
    x, values = np.array([cell.x for cell in cells]), np.array([getattr(cell, field) for cell in cells])
    look.draw_mean_in_band(axes, x, values, how)
    if len(cells) == 1:  # A band at one place has no width.
        axes.vlines(x, values.min(1), values.max(1), color=how["color"])


def _draw_curves(outcome: ExperimentResult) -> Figure:
    """Draw capacity along the experiment's axis, in a column for each panel and a colour for each series.

    The errors are drawn below it, unless the axis is the number of points, which does not change them.
    """
    against, cells = outcome.experiment.against, outcome.cells
    panels, names = dict.fromkeys(cell.panel for cell in cells), dict.fromkeys(cell.series for cell in cells)
    with_errors = against != "points"
    figure = Figure((max(5.6, 3.7 * len(panels)), 5.2 if with_errors else 3.8), layout="constrained")
    heights = [3, 2] if with_errors else [1]
    grid = figure.subplots(len(heights), len(panels), squeeze=False, sharex="col", height_ratios=heights)
    for axes in grid[0, 1:]:
        axes.sharey(grid[0, 0])
    for (column, panel), (index, name) in product(enumerate(panels), enumerate(names)):
        if own := [cell for cell in cells if (cell.panel, cell.series) == (panel, name)]:
            _draw_seeds(grid[0, column], own, "bits", look.series(index))
            if with_errors:
                _draw_seeds(grid[1, column], own, "test_error", look.series(index))
                dashed: look.Look = {"color": look.series(index)["color"], "linestyle": "--"}
                _draw_seeds(grid[1, column], own, "train_error", dashed)
    keys = {name: Line2D([], [], **look.series(index)) for index, name in enumerate(names) if name}
    for column, panel in enumerate(panels):
        top, bottom = grid[0, column], grid[-1, column]
        look.style(top, ylabel="" if column else look.CAPACITY).set_title(look.plain(panel), fontsize=10)
        if with_errors:
            look.style(bottom, ylabel="" if column else "error").yaxis.set_major_formatter(PercentFormatter(1))
        bottom.set_xlabel(_AXIS_NAMES.get(against, against))
        bottom.xaxis.set_major_locator(MaxNLocator(6, integer=all(isinstance(cell.x, int) for cell in cells)))
        if against == "points" and any(trial.network.activation != "relu" for trial in outcome.experiment.trials):
            sizes = sorted({cell.x for cell in cells if cell.panel == panel and cell.x})
            keys["the bound, log2 N"] = top.plot(sizes, np.log2(sizes), ":", color="black")[0]
    if with_errors:
        keys["test error"] = Line2D([], [], color=look.GREY)
        keys["training error"] = Line2D([], [], color=look.GREY, linestyle="--")
    if keys:
        look.legend(grid[0, 0], list(keys.values()), list(keys))
    return figure


def find_boundaries(network: nn.Module, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find where each point's tangent is zero: the nearest place on that line, and the unit normal towards class 1.

    A flat tangent has no line, and is left out.
    """
    x = torch.tensor(points, requires_grad=True)
    logits = network(x)
    gradient = torch.autograd.grad(logits.sum(), x)[0].numpy()
    length = np.linalg.norm(gradient, axis=1, keepdims=True)
    sloped = length[:, 0] > 0
    normals = gradient[sloped] / length[sloped]
    return points[sloped] - logits.detach().numpy()[sloped] / length[sloped] * normals, normals


def _draw_tangents(drawings: Sequence[Drawing]) -> Figure:
    """Draw each toy network's decision region, its training points, and the line where each one's tangent is zero."""
    columns = min(3, len(drawings))
    rows = math.ceil(len(drawings) / columns)
    figure, ticks = Figure((3.5 * columns, 3.7 * rows), layout="constrained"), np.linspace(*_VIEW, 200, dtype="f4")
    plane = torch.from_numpy(np.stack(np.meshgrid(ticks, ticks), -1).reshape(-1, 2))
    for place, drawing in enumerate(drawings, 1):
        axes, examples = figure.add_subplot(rows, columns, place), drawing.examples
        with torch.no_grad():
            logits = drawing.network(plane).numpy().reshape(len(ticks), -1)
        axes.contourf(ticks, ticks, logits, [0, np.inf], colors=["#dbeaf5"])
        feet, normals = find_boundaries(drawing.network, examples.points)
        along = _TANGENT_HALF_LENGTH * normals[:, ::-1] * [1, -1]
        axes.plot(*np.stack([feet - along, feet + along]).transpose(2, 0, 1), "--", color="#333333", linewidth=0.5)
        axes.quiver(*feet.T, *normals.T, color="#999999", angles="xy", scale_units="xy", scale=1 / _ARROW_LENGTH)
        for target, marker, colour in ((0, "o", look.COLOURS[1]), (1, "x", look.COLOURS[0])):
            own = examples.points[examples.classes == target]
            axes.plot(*own.T, marker, color=colour, markersize=4, markerfacecolor="none")
        axes.set(xlim=_VIEW, ylim=_VIEW, aspect="equal", xticks=[0, 1], yticks=[0, 1])
        axes.set_title(look.plain(drawing.title), fontsize=10)
    return figure


def draw(outcome: ExperimentResult, drawings: Sequence[Drawing]) -> dict[str, bytes]:
    """Render the experiment's figures, by the names of their files."""
    figures = {"tangents": _draw_tangents(drawings)} if drawings else {}
    for number, (panel, comparison) in enumerate(outcome.maps.items(), 1):
        trials = [trial for trial in outcome.experiment.trials if trial.panel == panel]
        figures[f"map-{number}"] = figure = plots.mds_map(comparison, trail=len(trials) == 1)
        figure.suptitle(look.plain(panel))
    if outcome.study:
        figures["gap"] = plots.measure_panels(outcome.study)
    elif outcome.experiment.against not in ("map", "gap"):
        figures["capacity"] = _draw_curves(outcome)
    return {f"{name}.{kind}": look.render(figure, kind) for (name, figure), kind in product(figures.items(), FORMATS)}
