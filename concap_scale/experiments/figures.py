"""An experiment's figures: a column per panel, a colour per series."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter
from torch import nn

from concap_scale import figures as look
from concap_scale.analysis import plots
from concap_scale.experiments.datasets import Examples
from concap_scale.experiments.results import Cell, ExperimentResult
from concap_scale.experiments.zoo import MEASURES, OVERALL, Zoo

FORMATS = ("png", "pdf")
_AXIS_NAMES = {
    "points": "points N",
    "data.confusion": "confusion set, images",
    "network.depth": "hidden layers",
    "network.scale": "width, as a share of the paper's",
}
_TANGENT_HALF_LENGTH, _ARROW_LENGTH = 0.09, 0.035
_VIEW = (-0.05, 1.05)


@dataclass(frozen=True, eq=False)
class Drawing:
    """A network of one output, and its training points in the unit square."""

    title: str
    network: nn.Module
    examples: Examples


def _unique(values: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(values))


def _band(axes: Axes, cells: Sequence[Cell], field: str, how: look.Look) -> None:
    """Draw the mean over seeds, and the range from the lowest seed to the highest."""
    x, values = np.array([cell.x for cell in cells]), np.array([getattr(cell, field) for cell in cells])
    axes.plot(x, values.mean(1), **how)
    if len(cells) > 1:
        axes.fill_between(x, values.min(1), values.max(1), color=how["color"], alpha=0.18, linewidth=0)
    else:
        axes.vlines(x, values.min(1), values.max(1), color=how["color"])


def curves(outcome: ExperimentResult) -> Figure:
    """Draw capacity along the experiment's axis, and the errors below it where they change along that axis."""
    against, cells = outcome.experiment.against, outcome.cells
    panels, names = _unique(cell.panel for cell in cells), _unique(cell.series for cell in cells)
    with_errors = against != "points"
    figure = Figure((max(5.6, 3.7 * len(panels)), 5.2 if with_errors else 3.8), layout="constrained")
    heights = [3, 2] if with_errors else [1]
    grid = figure.subplots(len(heights), len(panels), squeeze=False, sharex="col", height_ratios=heights)
    for axes in grid[0, 1:]:
        axes.sharey(grid[0, 0])
    for (column, panel), (index, name) in product(enumerate(panels), enumerate(names)):
        if own := [cell for cell in cells if (cell.panel, cell.series) == (panel, name)]:
            _band(grid[0, column], own, "bits", look.series(index))
            if with_errors:
                _band(grid[1, column], own, "test_error", look.series(index))
                _band(grid[1, column], own, "train_error", {"color": look.series(index)["color"], "linestyle": "--"})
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


def gaps(zoo: Zoo) -> Figure:
    """Draw the generalisation gap of every network that fits against each measure, with Kendall's tau over all."""
    figure, names = Figure((9.6, 3.4), layout="constrained"), _unique(network.series for network in zoo.networks)
    panels = figure.subplots(1, len(MEASURES), sharey=True)
    for axes, measure in zip(panels, MEASURES, strict=True):
        handles, overall = [], zoo.correlations[OVERALL, measure]
        for index, name in enumerate(names):
            own = [network for network in zoo.fitted if network.series == name]
            values = [getattr(network, measure) for network in own]
            handles += axes.plot(values, [network.gap for network in own], ls="", **look.series(index))
        look.style(axes, MEASURES[measure]).yaxis.set_major_formatter(PercentFormatter(1))
        axes.set_title("" if overall.tau is None else f"Kendall's tau {overall.tau:.2f}", fontsize=10)
    panels[0].set_ylabel("test error less training error")
    if any(names):
        look.legend(panels[0], handles, names)
    return figure


def boundaries(network: nn.Module, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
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


def tangents(drawings: Sequence[Drawing]) -> Figure:
    columns = min(3, len(drawings))
    rows = math.ceil(len(drawings) / columns)
    figure, ticks = Figure((3.5 * columns, 3.7 * rows), layout="constrained"), np.linspace(*_VIEW, 200, dtype="f4")
    plane = torch.from_numpy(np.stack(np.meshgrid(ticks, ticks), -1).reshape(-1, 2))
    for place, drawing in enumerate(drawings, 1):
        axes, examples = figure.add_subplot(rows, columns, place), drawing.examples
        with torch.no_grad():
            logits = drawing.network(plane).numpy().reshape(len(ticks), -1)
        axes.contourf(ticks, ticks, logits, [0, np.inf], colors=["#dbeaf5"])
        feet, normals = boundaries(drawing.network, examples.points)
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
    figures = {"tangents": tangents(drawings)} if drawings else {}
    for number, (panel, comparison) in enumerate(outcome.maps.items(), 1):
        trials = [trial for trial in outcome.experiment.trials if trial.panel == panel]
        figures[f"map-{number}"] = figure = plots.mds_map(comparison, trail=len(trials) == 1)
        figure.suptitle(look.plain(panel))
    if outcome.zoo:
        figures["gap"] = gaps(outcome.zoo)
    elif not outcome.maps:
        figures["capacity"] = curves(outcome)
    return {f"{name}.{kind}": look.render(figure, kind) for (name, figure), kind in product(figures.items(), FORMATS)}
