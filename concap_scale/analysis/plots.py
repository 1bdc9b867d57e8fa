"""The result of each analysis as a Matplotlib figure. `save_figure` writes one to a file."""

from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator

from concap_scale.output.figures import CAPACITY, COLOURS, GREY, legend, new_figure, plain, series, style
from concap_scale.output.figures import save_figure as save_figure

if TYPE_CHECKING:
    from concap_scale.analysis.comparison import Comparison
    from concap_scale.analysis.history import History
    from concap_scale.analysis.patterns import Patterns
    from concap_scale.analysis.sweeps import Sweep


def mds_map(comparison: "Comparison", *, trail: bool = False) -> Figure:
    """The runs on a plane, coloured by group. `trail` joins them in order, as for the epochs of one training."""
    figure, axes = new_figure("bits", "bits", (6.4, 4.8))
    points, groups = comparison.coordinates, comparison.groups or ("",) * len(comparison.names)
    if trail:
        axes.plot(*points.T, "--", color=GREY, linewidth=0.8)
    members = {group: [i for i, other in enumerate(groups) if other == group] for group in groups}
    handles = [
        axes.plot(*points[rows].T, linestyle="", **series(index, size=7))[0]
        for index, rows in enumerate(members.values())
    ]
    span = np.ptp(points, axis=0).max() or 1.0
    placed: list[np.ndarray] = []
    for name, point in zip(comparison.names, points, strict=True):
        spot = point / span + (0, 0.02)
        while any((np.abs(spot - other) < (0.2, 0.04)).all() for other in placed):  # stack names that would collide
            spot = spot + (0, 0.01)  # noqa: RUF005
        placed.append(spot)
        leader = {"arrowstyle": "-", "color": "#bbbbbb", "linewidth": 0.5, "relpos": (0.5, 0)}
        moved = spot[1] - point[1] / span > 0.025
        side = "left" if spot[0] < -0.3 else "right" if spot[0] > 0.3 else "center"
        axes.annotate(
            plain(name), point, tuple(spot * span), ha=side, fontsize=8.5, arrowprops=leader if moved else None
        )
    axes.update_datalim(np.array(placed) * span)
    axes.margins(0.1)
    axes.set_aspect("equal", adjustable="datalim")
    axes.set_title(f"Distance stands for divergence (stress {comparison.stress:.2f})", fontsize=10)
    if comparison.groups:
        legend(axes, handles, list(members))
    return figure


def divergence_matrix(comparison: "Comparison") -> Figure:
    figure, axes = new_figure(size=(6.4, 4.8))
    values, names = comparison.divergence, [plain(name) for name in comparison.names]
    image = axes.imshow(values, cmap="Blues", vmin=0, vmax=values.max() or 1)
    figure.colorbar(image, label="conceptual divergence (bits)")
    axes.set_xticks(range(len(names)), names, rotation=35, ha="right", rotation_mode="anchor", fontsize=8.5)
    axes.set_yticks(range(len(names)), names, fontsize=8.5)
    axes.grid(visible=False)
    for (i, j), value in np.ndenumerate(values if len(names) <= 8 else np.empty((0, 0))):
        colour = "white" if value > 0.6 * values.max() else "black"
        axes.text(j, i, f"{value:.3f}", ha="center", va="center", color=colour, fontsize=8)
    return figure


def sweep_curves(sweep: "Sweep") -> Figure:
    """The mean over the samples, in a band from the lowest to the highest."""
    figure, axes = new_figure("points N", CAPACITY)
    handles = []
    for index, bits in enumerate(sweep.bits):
        handles += axes.plot(sweep.sizes, bits.mean(axis=1), **series(index))
        axes.fill_between(
            sweep.sizes, bits.min(axis=1), bits.max(axis=1), color=handles[-1].get_color(), alpha=0.2, lw=0
        )
    axes.set_xscale("log")
    if len(sweep.sizes) <= 10:
        axes.set_xticks(sweep.sizes, [f"{size:,}" for size in sweep.sizes])
        axes.xaxis.set_minor_locator(NullLocator())
    legend(axes, handles, sweep.names)
    return figure


def training_curves(history: "History") -> Figure:
    """Capacity against the step; with targets, separation too, and the accuracy in a panel below."""
    results, figure = history.results, Figure((6.4, 4.4), layout="constrained")
    targeted = any(result.accuracy is not None for result in results)
    panels = figure.subplots(1 + targeted, sharex=True, squeeze=False, height_ratios=(2, 1)[: 1 + targeted])[:, 0]
    handles = style(panels[0], ylabel=CAPACITY).plot(history.steps, history.bits, **series(0))
    if targeted:
        separation, accuracy = np.array([(result.separation, result.accuracy) for result in results], float).T
        handles += panels[0].plot(history.steps, separation, **series(1))
        style(panels[1], ylabel="accuracy").plot(history.steps, accuracy, **series(2))
        legend(panels[0], handles, ["capacity", "separation"])
    panels[-1].set_xlabel("step")
    panels[-1].xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure


def pattern_entropies(patterns: "Patterns") -> Figure:
    """A bar for each layer and one for all, against the capacity and the ceiling."""
    counts = [*patterns.layers, patterns.overall]
    figure, axes = new_figure("entropy of the activation patterns (bits)", "layer", (6.4, 1.4 + 0.3 * len(counts)))
    keys: dict[str, Any] = {}
    for at_ceiling, name, colour in ((False, "pattern entropy", COLOURS[0]), (True, "uninformative", "#bbbbbb")):
        if rows := [row for row, count in enumerate(counts) if count.at_ceiling == at_ceiling]:
            keys[name] = axes.barh(rows, [counts[row].bits for row in rows], 0.6, color=colour)
    if patterns.overall.bits_given_target is not None:
        given = np.array([count.bits_given_target for count in counts])
        (keys["given the target"],) = axes.plot(given, range(len(counts)), "D", color="white", markeredgecolor="black")
    keys["capacity"] = axes.axvline(patterns.capacity, color=COLOURS[1], linewidth=2)
    keys["ceiling, log₂ N"] = axes.axvline(patterns.ceiling, color="black", linestyle="--", linewidth=1)
    axes.set_yticks(range(len(counts)), [plain(count.name) for count in counts])
    axes.set(xlim=(0, 1.03 * max(1, patterns.ceiling)), ylim=(len(counts) - 0.4, -0.6))
    axes.set_title(plain(patterns.name), fontsize=10)
    axes.grid(visible=False, axis="y")
    legend(axes, list(keys.values()), list(keys))
    return figure
