"""Figures of finished runs, each run a series. A figure that no run has anything for is None."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from concap_scale.analysis.reporting.content import Subject
from concap_scale.figures import CAPACITY, GREY, legend, name_ticks, new_figure, plain, series, style
from concap_scale.spectrum import Spectrum
from concap_scale.spectrum.quadrature import entropy_terms

RENYI_ORDERS = (1, 1.5, 2, 3, 4, 8, math.inf)
MOST_TICKS = 20
Runs = Sequence[Subject]


def density(spectrum: Spectrum) -> tuple[np.ndarray, np.ndarray]:
    """Descending eigenvalues, and how many each stands for: 1 for a known one, any number for a node of the tail.

    The tail's weights are tilted by a line so that its count and its trace are exact, as the solver does.
    """
    known, (nodes, weights) = spectrum.eigenvalues, spectrum.tail()
    if len(nodes):
        scale = np.abs(nodes).max(initial=np.finfo(float).tiny)
        line = np.stack([np.ones_like(nodes), nodes / scale])
        wanted = np.array([spectrum.size - len(known), (1 - known.sum()) / scale])
        tilt = np.linalg.lstsq((line * weights) @ line.T, wanted - line @ weights, rcond=1e-14)[0]
        weights = np.maximum(0, weights * (1 + tilt @ line))
    return np.concatenate([known, nodes]), np.concatenate([np.ones(len(known)), weights])


def _key(axes: Axes, runs: Runs) -> None:
    """Add a legend with one entry for each group."""
    groups = {run.colour: run.group for run in runs}
    legend(axes, [Line2D([], [], **series(colour)) for colour in groups], list(groups.values()))


def against_rank(runs: Runs, ylabel: str, *, cumulative: bool) -> Figure:
    figure, axes = new_figure("rank", ylabel)
    for run in runs:
        index, result = run.colour, run.result
        (values, counts), known = density(result.spectrum), len(result.eigenvalues)
        ranks = np.maximum(1, np.cumsum(counts))
        visible = np.where(values > 1e-12, values, np.nan)  # the rest are zeros, as far as rounding can tell
        heights = np.cumsum(counts * entropy_terms(values)) if cumulative else visible
        head, tail = slice(known), slice(max(0, known - 1), None)
        axes.plot(ranks[head], heights[head], **series(index), markevery=slice(0, 8))
        axes.plot(ranks[tail], heights[tail], "--", color=series(index)["color"], linewidth=1.2)
    axes.set(xscale="log", yscale="linear" if cumulative else "log")
    _key(axes, runs)
    return figure


def convergence(runs: Runs) -> Figure | None:
    iterated = [run for run in runs if run.result.spectrum.entropy.history]
    if not iterated:
        return None
    figure = Figure((6.4, 4.0), layout="constrained")
    left, right = figure.subplots(1, 2)
    for run in iterated:
        index, result = run.colour, run.result
        passes, bits, half_width = np.array(result.spectrum.entropy.history).T
        left.plot(passes, bits, **series(index))
        left.fill_between(passes, bits - half_width, bits + half_width, color=series(index)["color"], alpha=0.2, lw=0)
        right.semilogy(passes, half_width, **series(index))
    for axes, ylabel in ((left, CAPACITY), (right, "half-width of the numerical interval (bits)")):
        style(axes, "passes", ylabel).xaxis.set_major_locator(MaxNLocator(6, integer=True))
    _key(left, iterated)
    return figure


def per_class(runs: Runs) -> Figure | None:
    """Draw each class's own capacity, and each run's separation as a dotted line."""
    targeted = [run for run in runs if run.result.per_class]
    if not targeted:
        return None
    figure, axes = new_figure("class", "capacity of the class by itself (bits)")
    targets = sorted({entry.target for run in targeted for entry in run.result.per_class})
    for position, run in enumerate(targeted):
        places = np.searchsorted(targets, [entry.target for entry in run.result.per_class])
        offset, look = 0.6 * ((position + 0.5) / len(targeted) - 0.5), series(run.colour)
        axes.plot(places + offset, [entry.bits for entry in run.result.per_class], ls="", **look)
        axes.axhline(run.result.separation or 0, color=look["color"], linestyle=":", linewidth=1)
    ticks, names = class_ticks(targets, targeted[0].result.class_names)
    name_ticks(axes, ticks, names)
    axes.set_xlim(-0.5, len(targets) - 0.5)
    _key(axes, targeted)
    return figure


def class_ticks(classes: Sequence[int], class_names: dict[int, str]) -> tuple[range, list[str]]:
    """Choose as many of the classes as an axis can name, and return their positions with their short names."""
    places = range(0, len(classes), math.ceil(len(classes) / MOST_TICKS))
    names = (class_names.get(classes[place], str(classes[place])) for place in places)
    return places, [plain(name if len(name) <= 16 else f"{name[:15]}…") for name in names]


def renyi(runs: Runs) -> Figure:
    figure, axes = new_figure("order", "Rényi entropy (bits)")
    places = range(len(RENYI_ORDERS))
    for run in runs:
        index, result = run.colour, run.result
        found = [result.renyi(order) for order in RENYI_ORDERS]
        axes.plot(places, [estimate.bits for estimate in found], **series(index))
        axes.vlines(places, *zip(*(estimate.interval for estimate in found), strict=True), color=GREY, linewidth=1)
    axes.set_xticks(places, [f"{order:g}".replace("inf", "∞") for order in RENYI_ORDERS])
    axes.set_ylim(bottom=0)
    _key(axes, runs)
    return figure
