"""The style that all figures share, and saving them. Nothing here touches pyplot or leaves rcParams changed."""

import io
import math
import os
from collections.abc import Sequence
from typing import Literal, NotRequired, TypedDict

import numpy as np
from matplotlib import rc_context
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from numpy.typing import ArrayLike

from concap_scale.files import FIGURE_SUFFIXES, check_output, write_output
from concap_scale.tables import printable

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")  # Okabe and Ito's
MARKERS = ("o", "s", "^", "D", "v", "P", "X", "*")
GREY = "#666666"
CAPACITY = "conceptual capacity (bits)"
DPI = 150
LONGEST_NAME = 36
Line = Literal["-", "--", ":"]


class Look(TypedDict):
    color: str
    marker: NotRequired[str]
    markersize: NotRequired[float]
    linestyle: NotRequired[Line]


class NotebookFigure(Figure):
    """A figure that a notebook shows, though pyplot has never been imported."""

    def _repr_png_(self) -> bytes:
        return render(self)


def plain(name: str) -> str:
    """Prepare a user's name for a figure: shorten it in the middle, and keep it from being read as mathtext."""
    text, half = printable(name), LONGEST_NAME // 2
    return (text if len(text) <= LONGEST_NAME else f"{text[: half - 1]}…{text[-half:]}").replace("$", r"\$")


def series(index: int, size: float = 4.5) -> Look:
    """Return the colour and the marker of a series. Markers differ too, for print in grey."""
    return {"color": COLOURS[index % len(COLOURS)], "marker": MARKERS[index % len(MARKERS)], "markersize": size}


def style(axes: Axes, xlabel: str = "", ylabel: str = "") -> Axes:
    axes.set(xlabel=xlabel, ylabel=ylabel, axisbelow=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e6e6e6", linewidth=0.6)
    return axes


def new_figure(xlabel: str = "", ylabel: str = "", size: tuple[float, float] = (6.4, 4.0)) -> tuple[Figure, Axes]:
    figure = NotebookFigure(size, layout="constrained")
    return figure, style(figure.add_subplot(), xlabel, ylabel)


def name_ticks(axes: Axes, places: Sequence[int], names: Sequence[str]) -> None:
    """Write names under the axes, slanted if they would collide."""
    if max(map(len, names)) * len(names) > 60:
        axes.set_xticks(places, names, rotation=35, ha="right", rotation_mode="anchor", fontsize=8.5)
    else:
        axes.set_xticks(places, names)


def draw_mean_in_band(axes: Axes, x: ArrayLike, values: np.ndarray, look: Look) -> Line2D:
    """Draw the mean of each row of `values` at its `x`, in a band from the row's lowest value to its highest."""
    axes.fill_between(x, values.min(axis=1), values.max(axis=1), color=look["color"], alpha=0.2, linewidth=0)
    return axes.plot(x, values.mean(axis=1), **look)[0]


def legend(axes: Axes, handles: Sequence[Artist], names: Sequence[str]) -> None:
    """Add a legend below the axes, and make the figure taller to hold it."""
    texts, figure = [plain(name) for name in names], axes.get_figure()
    assert isinstance(figure, Figure)
    columns = max(1, min(len(texts), int(12 * figure.get_figwidth()) // (max(map(len, texts)) + 8)))
    figure.set_figheight(figure.get_figheight() + 0.21 * math.ceil(len(texts) / columns))
    # The texts are set afterwards, because Matplotlib drops a label that starts with an underscore.
    made = figure.legend(handles, ["?"] * len(texts), loc="outside lower center", ncols=columns, frameon=False)
    for entry, text in zip(made.get_texts(), texts, strict=True):
        entry.set_text(text)


def render(figure: Figure, kind: str = "png") -> bytes:
    content = io.BytesIO()
    with rc_context({"pdf.fonttype": 42}):  # This is TrueType. Journals refuse the default, Type 3.
        figure.savefig(content, format=kind, dpi=DPI, facecolor="white")
    return content.getvalue()


def save_figure(figure: Figure, path: str | os.PathLike[str]) -> None:
    """Save a figure as PNG, PDF or SVG, by the end of `path`."""
    write_output(path, render(figure, check_output(path, FIGURE_SUFFIXES).suffix[1:].lower()))
