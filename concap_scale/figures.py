"""The style that all figures share, and saving them. Nothing here touches pyplot or leaves rcParams changed."""

import io
import os
from collections.abc import Sequence
from typing import Literal, NotRequired, TypedDict

from matplotlib import rc_context
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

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
    """A user's name for a figure: shortened in the middle, and never read as mathtext."""
    text, half = printable(name), LONGEST_NAME // 2
    return (text if len(text) <= LONGEST_NAME else f"{text[: half - 1]}…{text[-half:]}").replace("$", r"\$")


def series(index: int, size: float = 4.5) -> Look:
    """The colour and marker of a series. Markers differ too, for print in grey."""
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


def legend(axes: Axes, handles: Sequence[Artist], names: Sequence[str]) -> None:
    """Below the axes. The texts are set afterwards, because Matplotlib drops a label that starts with `_`."""
    texts, figure = [plain(name) for name in names], axes.get_figure()
    assert isinstance(figure, Figure)
    columns = max(1, min(len(texts), int(12 * figure.get_figwidth()) // (max(map(len, texts)) + 8)))
    figure.set_figheight(figure.get_figheight() + 0.21 * -(-len(texts) // columns))
    made = figure.legend(handles, ["?"] * len(texts), loc="outside lower center", ncols=columns, frameon=False)
    for entry, text in zip(made.get_texts(), texts, strict=True):
        entry.set_text(text)


def render(figure: Figure, kind: str = "png") -> bytes:
    content = io.BytesIO()
    with rc_context({"pdf.fonttype": 42}):  # This is TrueType. Journals refuse the default, Type 3.
        figure.savefig(content, format=kind, dpi=DPI, facecolor="white")
    return content.getvalue()


def save_figure(figure: Figure, path: str | os.PathLike[str]) -> None:
    """As PNG, PDF or SVG, by the end of `path`."""
    write_output(path, render(figure, check_output(path, FIGURE_SUFFIXES).suffix[1:].lower()))
