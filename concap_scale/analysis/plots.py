"""The result of each analysis as a Matplotlib figure. `save_figure` writes one to a file.

With `ax`, a function draws into that Axes, leaves the rest of its figure as it is, and returns that figure.
"""

from collections.abc import Sequence

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, NullLocator, PercentFormatter
from numpy.typing import ArrayLike

from concap_scale.analysis.comparison import Comparison
from concap_scale.analysis.groups import Z_95, list_members
from concap_scale.analysis.history import Histories, History, group_histories
from concap_scale.analysis.patterns import Patterns
from concap_scale.analysis.profiles import LayerProfile
from concap_scale.analysis.ranking_plots import MOST_NAMED, measure_panels
from concap_scale.analysis.ranking_plots import against_scatter as against_scatter
from concap_scale.analysis.studies import Study
from concap_scale.analysis.sweeps import Sweep
from concap_scale.benchmark.figure import benchmark_curves
from concap_scale.benchmark.results import Benchmark
from concap_scale.errors import InputError
from concap_scale.figures import (
    CAPACITY,
    COLOURS,
    GREY,
    Line,
    Look,
    Panels,
    draw_mean_in_band,
    legend,
    name_points,
    name_ticks,
    new_figure,
    new_panels,
    series,
    shorten_names,
    style,
    wrap_name,
)
from concap_scale.figures import save_figure as save_figure

BARS = "bars: ±1.96 sampling errors"
MOST_ON_A_MAP = 40
# Each further curve of a training has its panel and its line style.
FURTHER: dict[str, tuple[int, Line]] = {"separation": (0, "--"), "accuracy": (1, "-"), "test_accuracy": (1, ":")}


def _draw_bars(axes: Axes, x: ArrayLike, bits: ArrayLike, errors: ArrayLike | list[float | None], colour: str) -> None:
    """Draw the 95% sampling interval of each capacity that has one."""
    axes.errorbar(x, bits, Z_95 * np.array(errors, float), fmt="none", ecolor=colour, elinewidth=1, capsize=2)


def layer_profile(profile: LayerProfile, *, ax: Axes | None = None) -> Figure:
    """Draw the capacity at each layer in forward order, with its sampling error."""
    places, errors = range(len(profile.layers)), np.array(profile.sampling_error, float)
    figure, axes = new_figure("layer", CAPACITY, (max(6.4, 0.2 * len(places)), 4.0), ax)
    _draw_bars(axes, places, profile.bits, errors, COLOURS[0])
    axes.plot(places, profile.bits, **series(0))
    name_ticks(axes.xaxis, places, profile.layers)
    axes.set_title("" if np.isnan(errors).all() else BARS, fontsize=10)
    return figure


def mds_map(comparison: Comparison, *, trail: bool = False, ax: Axes | None = None) -> Figure:
    """Draw the runs on a plane, coloured by group. `trail` joins them in order, as for the epochs of one training.

    Up to 40 runs are named, or up to 12 if a legend names their groups.
    """
    points, count = comparison.coordinates, len(comparison.names)
    members = list_members(comparison.groups or ("",) * count)
    is_named = count <= (MOST_NAMED if 1 < len(members) <= len(COLOURS) else MOST_ON_A_MAP)
    figure, axes = new_figure("bits", "bits", (7.2, 6.4) if is_named and count > MOST_NAMED else (6.4, 4.8), ax)
    if trail:
        axes.plot(*points.T, "--", color=GREY, linewidth=0.8)
    handles = [
        axes.plot(*points[rows].T, linestyle="", **series(index, size=7, among=len(members)))[0]
        for index, rows in enumerate(members.values())
    ]
    if is_named:
        name_points(axes, points, comparison.names)
    axes.margins(0.1)
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    is_shared = axes in axes.get_shared_x_axes() and axes in axes.get_shared_y_axes()
    axes.set_aspect("equal", adjustable="box" if is_shared else "datalim")  # Matplotlib allows no other then.
    axes.set_title(f"Distance stands for divergence (stress {comparison.stress:.2f})", fontsize=10)
    if comparison.groups:
        legend(axes, handles, list(members))
    return figure


def divergence_matrix(comparison: Comparison, *, ax: Axes | None = None) -> Figure:
    """Draw the divergence of every pair as a shaded table. With long names, the columns have the rows' numbers."""
    values, names = comparison.divergence, comparison.names
    side = min(max(4, 0.19 * len(names) + 0.5), 8)
    figure, axes = new_figure(size=(side + 3, side), ax=ax)
    image = axes.imshow(values, cmap="Blues", vmin=0, vmax=values.max() or 1, aspect="auto")
    axes.figure.colorbar(image, axes.inset_axes((1.03, 0, 0.04, 1)), label="conceptual divergence (bits)")
    rows, columns = names, names
    if max(map(len, names)) * len(names) > 45:
        columns = tuple(str(number) for number in range(1, len(names) + 1))
        rows = tuple(f"{name}  {number}" for name, number in zip(shorten_names(names, 30), columns, strict=True))
    name_ticks(axes.xaxis, range(len(names)), columns)
    name_ticks(axes.yaxis, range(len(names)), rows)
    axes.grid(visible=False)
    if len(names) <= 8:
        for (i, j), value in np.ndenumerate(values):
            colour = "white" if value > 0.6 * values.max() else "black"
            axes.text(j, i, f"{value:.3f}", ha="center", va="center", color=colour, fontsize=8)
    return figure


def sweep_curves(sweep: Sweep, *, groups: Sequence[str] | None = None, ax: Axes | None = None) -> Figure:
    """Draw the mean over the samples, in a band from the lowest to the highest. `groups` pools each group's runs."""
    figure, axes = new_figure("points N", CAPACITY, ax=ax)
    handles = []
    rows = list_members(groups).items() if groups else [(name, [row]) for row, name in enumerate(sweep.names)]
    for index, (_, own) in enumerate(rows):
        bits = np.hstack(list(sweep.bits[own]))
        handles.append(draw_mean_in_band(axes, sweep.sizes, bits, series(index, among=len(rows))))
    axes.set_xscale("log")
    if len(sweep.sizes) <= 10:
        name_ticks(axes.xaxis, sweep.sizes, [f"{size:,}" for size in sweep.sizes])
        axes.xaxis.set_minor_locator(NullLocator())
    legend(axes, handles, [name for name, _ in rows])
    return figure


def _draw_replicates(axes: Axes, histories: Sequence[History], field: str, look: Look) -> Line2D:
    """Draw the mean at the steps that all the histories have. If some have further steps, draw each one thinly too."""
    curves = [{entry.step: getattr(entry.result, field) for entry in one.measurements} for one in histories]
    shared = sorted(set(curves[0]).intersection(*curves))
    if any(len(curve) > len(shared) for curve in curves):
        for curve in curves:
            steps, values = np.array(sorted(curve.items()), float).T
            axes.plot(steps, values, ".-", color=look["color"], linewidth=0.6, markersize=2)
    if len(histories) == 1 and field == "bits":
        errors = [result.sampling_error for result in histories[0].results]
        _draw_bars(axes, histories[0].steps, histories[0].bits, errors, look["color"])
    values = np.array([[curve[step] for step in shared] for curve in curves], float)
    return draw_mean_in_band(axes, shared, values.T, look)


def training_curves(history: Histories, *, ax: Panels | None = None) -> Figure:
    """Draw capacity during training. With targets, draw the separation too, and the accuracy in a panel below.

    `history` is one history, several replicates, or a mapping from the name of each group to its replicates.
    Replicates are drawn as their mean, in a band from the lowest to the highest. A single history has bars of 1.96
    sampling errors. `ax` is an Axes for the capacity, or two for both panels.
    """
    groups = group_histories(history)
    every = [one for own in groups.values() for one in own]
    results = [result for one in every for result in one.results]
    further = {field: how for field, how in FURTHER.items() if any(getattr(r, field) is not None for r in results)}
    figure, panels = new_panels(ax, (6.4, 4.4), heights=(2, 1) if further else (1,))
    further = {field: how for field, how in further.items() if how[0] < len(panels)}
    for axes, label in zip(panels, (CAPACITY, "accuracy"), strict=False):
        style(axes, ylabel=label).xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    for axes in panels[1:]:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    keys = {}
    for index, (name, own) in enumerate(groups.items()):
        look = series(index, among=len(groups))
        curve = _draw_replicates(panels[0], own, "bits", look)
        if len(groups) <= len(COLOURS):
            keys[name or "capacity"] = curve
        for field, (panel, line) in further.items():
            _draw_replicates(panels[panel], own, field, {"color": look["color"], "linestyle": line, "marker": "."})
    for field, (_, line) in further.items():
        if line != "-":
            keys[field.replace("_", " ")] = Line2D([], [], color=GREY, linestyle=line)
    if further or any(groups):
        legend(panels[0], list(keys.values()), list(keys))
    panels[-1].set_xlabel(every[0].axis if every else "step")
    return figure


def pattern_entropies(patterns: Patterns, *, ax: Axes | None = None) -> Figure:
    """Draw a bar for each layer and one for all, against the capacity and the ceiling."""
    counts = [*patterns.layers, patterns.overall]
    size = 6.4, 1.4 + 0.3 * len(counts)
    figure, axes = new_figure("entropy of the activation patterns (bits)", "layer", size, ax)
    keys: dict[str, Artist] = {}
    for at_ceiling, name, colour in ((False, "pattern entropy", COLOURS[0]), (True, "uninformative", "#bbbbbb")):
        if rows := [row for row, count in enumerate(counts) if count.at_ceiling == at_ceiling]:
            keys[name] = axes.barh(rows, [counts[row].bits for row in rows], 0.6, color=colour)[0]
    if patterns.overall.bits_given_target is not None:
        given = np.array([count.bits_given_target for count in counts])
        (keys["given the target"],) = axes.plot(given, range(len(counts)), "D", color="white", markeredgecolor="black")
    keys["capacity"] = axes.axvline(patterns.capacity, color=COLOURS[1], linewidth=2)
    keys["ceiling, log₂ N"] = axes.axvline(patterns.ceiling, color="black", linestyle="--", linewidth=1)
    name_ticks(axes.yaxis, range(len(counts)), [count.name for count in counts])
    axes.set(xlim=(0, 1.03 * max(1, patterns.ceiling)), ylim=(len(counts) - 0.4, -0.6))
    axes.set_title(wrap_name(patterns.name), fontsize=10)
    axes.grid(visible=False, axis="y")
    legend(axes, list(keys.values()), list(keys))
    return figure


def draw_result(found: object) -> Figure:
    """Draw the figure that `--plot` writes for the result of an analysis."""
    match found:
        case Study():
            return measure_panels(found)
        case Comparison():
            return measure_panels(found) if found.against else mds_map(found)
        case Sweep():
            return sweep_curves(found)
        case History():
            return training_curves(found)
        case LayerProfile():
            return layer_profile(found)
        case Benchmark():
            return benchmark_curves(found)
        case Patterns():
            return pattern_entropies(found)
    raise InputError(f"There is no figure of a {type(found).__name__}. Leave out --plot.")
