"""The figure of a benchmark."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter, StrMethodFormatter

from concap_scale.benchmark.results import Benchmark
from concap_scale.figures import GREY, Panels, new_panels, series, style

PANEL_INCHES = 4.8, 4.2


def benchmark_curves(found: Benchmark, *, ax: Panels | None = None) -> Figure:
    """Draw memory and time against N, and any speed-up. A dotted line ends at the projection to the whole data set.

    `ax` is an Axes for the memory, or several for the panels in that order.
    """
    n_panels = 3 if found.speed_up else 2
    figure, panels = new_panels(ax, (n_panels * PANEL_INCHES[0], PANEL_INCHES[1]), columns=n_panels)
    _draw_memory(style(panels[0], "points, N", "bytes"), found)
    if len(panels) > 1:
        _draw_time(style(panels[1], "points, N", "seconds"), found)
    for axes in panels[:2]:
        axes.set(xscale="log", yscale="log", xticks=sorted({row.n for row in found.rows} | {found.projection["n"]}))
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.xaxis.set(major_formatter=EngFormatter(sep=""), minor_formatter=NullFormatter())
        axes.yaxis.set(major_formatter=StrMethodFormatter("{x:g}"), minor_formatter=NullFormatter())
    panels[0].yaxis.set_major_formatter(EngFormatter("B"))
    if len(panels) > 2:
        counts, axes = list(found.speed_up), style(panels[2], "workers", f"speed-up at N = {found.rows[-1].n:,}")
        axes.plot(counts, list(found.speed_up.values()), label="measured", **series(0))
        axes.plot(counts, [count / counts[0] for count in counts], ":", color=GREY, label="ideal")
        axes.set_xticks(counts)
    for axes in panels:
        axes.legend(frameon=False, fontsize=9, ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1))
    return figure


def _draw_figure(axes: Axes, found: Benchmark, name: str, label: str, number: int) -> None:
    """Draw one of the rows' figures, and a dotted line from the largest size to its projection."""
    sizes, values, look = [row.n for row in found.rows], [getattr(row, name) for row in found.rows], series(number)
    axes.plot(sizes, values, label=label, **look)
    whole = found.projection
    if whole["n"] > sizes[-1]:
        ends = [sizes[-1], whole["n"]], [values[-1], whole[name]]
        axes.plot(*ends, linestyle=":", markerfacecolor="white", markevery=[1], **look)


def _draw_memory(axes: Axes, found: Benchmark) -> None:
    sizes = [row.n for row in found.rows]
    _draw_figure(axes, found, "peak_bytes", "peak memory", 0)
    axes.plot(sizes, [row.planned_peak_bytes for row in found.rows], "--", color=series(0)["color"], label="planned")
    if found.rows[-1].peak_device_bytes:
        _draw_figure(axes, found, "peak_device_bytes", "peak GPU memory", 1)
    _draw_figure(axes, found, "disk_bytes", "disk", 2)
    ends = sizes[0], found.projection["n"]
    axes.plot(ends, [8 * n**2 for n in ends], "-.", color=GREY, label="dense matrix, 8 N²")


def _draw_time(axes: Axes, found: Benchmark) -> None:
    sizes = [row.n for row in found.rows]
    _draw_figure(axes, found, "seconds", "all stages", 0)
    axes.plot(sizes, [row.planned_seconds for row in found.rows], "--", color=series(0)["color"], label="planned")
    for number, stage in enumerate(("tangents", "labels", "similarity", "spectrum"), 1):
        rows = [row for row in found.rows if stage in row.stages]
        if rows:
            axes.plot(
                [row.n for row in rows], [row.stages[stage].seconds for row in rows], label=stage, **series(number)
            )
