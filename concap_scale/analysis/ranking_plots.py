"""Draws a study, or a comparison against a metric: each measure's tau, and its values against the metric."""

import math
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter

from concap_scale.analysis.comparison import Comparison
from concap_scale.analysis.groups import Z_95, list_members
from concap_scale.analysis.ranking import Against
from concap_scale.analysis.studies import Study
from concap_scale.errors import InputError
from concap_scale.figures import (
    CAPACITY,
    COLOURS,
    GREY,
    NotebookFigure,
    Panels,
    legend,
    name_points,
    new_figure,
    new_panels,
    plain,
    series,
    style,
)

MOST_NAMED = 12
WIDE_RANGE = 30  # A positive measure whose values span this factor gets a logarithmic axis.


def _get_ranking(found: Study | Comparison) -> Against:
    if found.against is None:
        raise InputError("This comparison has no metric to draw. Make it with `against=`.")
    return found.against


def _draw_measure(axes: Axes, against: Against, measure: str, size: float) -> list[Line2D]:
    """Draw one measure against the metric, with bars of 1.96 standard errors. Return a mark for each group."""
    values, groups = against.columns[measure], list_members(against.groups or [""] * len(against.values))
    style(axes, plain(against.metric), CAPACITY if measure == "capacity" else measure)
    if against.gap_error is not None:
        axes.set_xlabel("gap (percentage points)")
        axes.xaxis.set_major_formatter(FuncFormatter(lambda fraction, _: f"{round(100 * fraction, 6):zg}"))
    if 0 < WIDE_RANGE * np.nanmin(values) < np.nanmax(values):
        axes.set_yscale("log")
    handles, opacity = [], min(0.8, 2 / math.sqrt(len(values)))  # Many bars must not hide the marks.
    for index, rows in enumerate(groups.values()):
        x, y, look = against.values[rows], values[rows], series(index, size, among=len(groups))
        draw_bars = partial(axes.errorbar, x, y, fmt="none", ecolor=look["color"], elinewidth=0.8, alpha=opacity)
        if measure == "capacity" and against.sampling_error is not None:
            draw_bars(yerr=Z_95 * against.sampling_error[rows])
        if against.gap_error is not None:
            draw_bars(xerr=Z_95 * against.gap_error[rows])
        handles += axes.plot(x, y, linestyle="", **look)
    axes.set_title(f"τ {against.measures[measure]}", fontsize=10)
    return handles


def _draw_taus(axes: Axes, against: Against) -> None:
    """Draw each measure's tau in its 95% interval."""
    style(axes, f"Kendall's τ with {plain(against.metric)}")
    axes.axvline(0, color=GREY, linewidth=0.8)
    for row, name in enumerate(against.columns):
        found, colour = against.measures[name], COLOURS[1] if name == "capacity" else "black"
        if found.tau is not None and found.interval is not None:
            axes.hlines(row, *found.interval, color=colour, linewidth=1.5)
            axes.plot(found.tau, row, "o", color=colour, markersize=5)
    axes.set_yticks(range(len(against.columns)), list(against.columns), fontsize=9)
    axes.set(xlim=(-1.05, 1.05), ylim=(len(against.columns) - 0.5, -0.5))
    axes.set_title("each measure, with its 95% interval", fontsize=10)
    axes.grid(visible=False, axis="y")


def against_scatter(comparison: Comparison | Study, measure: str = "capacity", *, ax: Axes | None = None) -> Figure:
    """Draw one measure against the metric of a study or of `compare(against=...)`. Bars span 1.96 standard errors."""
    against = _get_ranking(comparison)
    if measure not in against.columns:
        raise InputError(f"The runs have no measure called {measure!r}. They have: {', '.join(against.columns)}.")
    figure, axes = new_figure(size=(6.4, 4.4), ax=ax)
    handles = _draw_measure(axes, against, measure, 6)
    if within := against.measures[measure].within:
        taus = {group: "" if one.tau is None else f" (τ {one.tau:z.2f})" for group, one in within.items()}
        legend(axes, handles, [group + tau for group, tau in taus.items()])
    elif len(comparison.names) <= MOST_NAMED:
        points = np.column_stack([against.values, against.columns[measure]])
        known = ~np.isnan(points).any(axis=1)
        axes.margins(0.08, 0.12)
        name_points(
            axes, points[known], [name for name, is_known in zip(comparison.names, known, strict=True) if is_known]
        )
    return figure


def measure_panels(found: Study | Comparison, *, ax: Panels | None = None) -> Figure:
    """Draw the tau of every measure, and then a panel for each against the metric. Bars span 1.96 standard errors."""
    against = _get_ranking(found)
    count = 1 + len(against.columns)
    if ax is None:
        rows = math.ceil(count / 4)
        columns = math.ceil(count / rows)
        figure: Figure = NotebookFigure((0.6 + 3.1 * columns, 3.0 * rows), layout=ConstrainedLayoutEngine(hspace=0.08))
        panels = [figure.add_subplot(rows, columns, place) for place in range(1, count + 1)]
    else:
        figure, panels = new_panels(ax, (0, 0), columns=count)
    _draw_taus(panels[0], against)
    handles = []
    for axes, measure in zip(panels[1:], against.columns, strict=False):
        handles = _draw_measure(axes, against, measure, 4)
    if against.groups:
        legend(panels[-1], handles, list(against.within))
    return figure
