"""The style that all figures share, and saving them. Nothing here touches pyplot or leaves rcParams changed."""

import io
import math
import os
import re
import textwrap
from collections.abc import Sequence
from itertools import groupby
from typing import Literal, NotRequired, TypedDict
from weakref import WeakSet

import numpy as np
from matplotlib import rc_context
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backend_bases import RendererBase
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Annotation, Text
from matplotlib.ticker import Locator
from numpy.typing import ArrayLike

from concap_scale.errors import InputError
from concap_scale.files import FIGURE_SUFFIXES, check_output, write_output
from concap_scale.tables import printable

# The first seven are Okabe and Ito's, and the last three are Tol's.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#882255", "#999933", "#332288")
MARKERS = ("o", "s", "^", "D", "v", "P", "X", "*")
GREY = "#666666"
CAPACITY = "conceptual capacity (bits)"
DPI = 150
LONGEST_NAME = 36
NAME_SIZE = 8.5  # in points
Line = Literal["-", "--", ":"]
Panels = Axes | Sequence[Axes] | np.ndarray
_WORD = re.compile(r"[^\W\d_]+(?:[-=_. ]?\d+(?:\.\d+)?)?|\d+(?:\.\d+)?|.")  # A word keeps its number, as in lr=0.04.
_USERS_AXES: WeakSet[Axes] = WeakSet()  # These were given as `ax`, so the figure around them must stay as it is.


class Look(TypedDict):
    color: str
    marker: NotRequired[str]
    markersize: NotRequired[float]
    linestyle: NotRequired[Line]
    linewidth: NotRequired[float]


class NotebookFigure(Figure):
    """A figure that a notebook shows, though pyplot has never been imported."""

    def _repr_png_(self) -> bytes:
        return render(self)


def _cut_middle(text: str, longest: int) -> str:
    return text if len(text) <= longest else f"{text[: longest // 2 - 1]}…{text[-(longest // 2) :]}"


def plain(name: str) -> str:
    """Prepare a user's name for a figure: shorten it in the middle, and keep it from being read as mathtext."""
    return _cut_middle(printable(name), LONGEST_NAME).replace("$", r"\$")


def wrap_name(name: str) -> str:
    """Prepare a user's name for a title, which has room for all of it on several lines."""
    return textwrap.fill(printable(name), LONGEST_NAME).replace("$", r"\$")


def shorten_names(names: Sequence[str], longest: int = LONGEST_NAME) -> list[str]:
    """Return a different label for each name, of at most `longest` characters. Each still needs `plain`.

    Long names lose the words that they all share, apart from the first. If that is not enough they lose their middle,
    and if two are then equal, each label ends in its position.
    """
    texts = [printable(name) for name in names]
    words = {text: _WORD.findall(text) for text in texts if len(text) > longest // 2}
    if len(words) > 1 and max(map(len, words)) > longest:
        shared, short = set.intersection(*map(set, words.values())), {}
        for text, (first, *rest) in words.items():
            parts = [(is_shared, "".join(part)) for is_shared, part in groupby(rest, shared.__contains__)]
            short[text] = first + "".join("…" if is_shared and len(part) > 3 else part for is_shared, part in parts)
        texts = [short.get(text, text) for text in texts]
    labels = [_cut_middle(text, longest) for text in texts]
    if len(set(labels)) == len(labels):
        return labels
    return [f"{_cut_middle(text, longest - 6)} #{position}" for position, text in enumerate(texts, 1)]


def series(index: int, size: float = 4.5, among: int = 1) -> Look:
    """Return the colour and the marker of a series. Markers differ too, for print in grey.

    If it is `among` more series than there are colours, all look alike, since a repeated colour would suggest a group.
    """
    if among > len(COLOURS):
        return {"color": COLOURS[0], "marker": MARKERS[0], "markersize": 0.6 * size, "linewidth": 0.6}
    return {"color": COLOURS[index % len(COLOURS)], "marker": MARKERS[index % len(MARKERS)], "markersize": size}


def style(axes: Axes, xlabel: str = "", ylabel: str = "") -> Axes:
    axes.set(xlabel=xlabel, ylabel=ylabel, axisbelow=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e6e6e6", linewidth=0.6)
    return axes


def new_panels(
    ax: Panels | None, size: tuple[float, float], heights: Sequence[float] = (1,), columns: int = 1
) -> tuple[Figure, list[Axes]]:
    """Return a new figure with its panels, or the user's figure with as many of the panels as `ax` has Axes for."""
    if ax is None:
        figure = NotebookFigure(size, layout="constrained")
        grid = figure.subplots(len(heights), columns, sharex="col", squeeze=False, height_ratios=heights)
        return figure, list(grid.flat)
    panels = list(np.array(ax, object).flat)[: len(heights) * columns]
    if not panels or not all(isinstance(panel, Axes) for panel in panels):
        raise InputError(f"Found a {type(ax).__name__} for `ax`. Give a Matplotlib Axes, or a sequence of them.")
    _USERS_AXES.update(panels)
    return panels[0].figure.figure, panels  # The second step leads from a SubFigure to the whole.


def new_figure(
    xlabel: str = "", ylabel: str = "", size: tuple[float, float] = (6.4, 4.0), ax: Axes | None = None
) -> tuple[Figure, Axes]:
    """Return a figure of one styled panel: a new one of this `size` in inches, or that of the user's `ax`."""
    figure, (axes,) = new_panels(ax, size)
    return figure, style(axes, xlabel, ylabel)


def _make_taller(axes: Axes, inches: float) -> None:
    if axes not in _USERS_AXES and isinstance(axes.figure, Figure):
        axes.figure.set_figheight(axes.figure.get_figheight() + inches)


class _SpacedTicks(Locator):
    """As many of some ascending places as lie `pitch` points apart, at the size at which the axes is drawn."""

    def __init__(self, axes: Axes, dimension: int, places: ArrayLike, pitch: float) -> None:
        self.axes, self.dimension, self.places, self.pitch = axes, dimension, np.asarray(places), pitch

    def __call__(self) -> list[float]:
        pixels = self.axes.transData.transform(np.column_stack([self.places] * 2))[:, self.dimension]
        kept, last = [], math.inf
        for place, position in zip(self.places, pixels * 72 / self.axes.figure.dpi, strict=True):
            if abs(position - last) >= self.pitch:
                kept.append(place)
                last = position
        return kept


def name_ticks(axis: Axis, places: ArrayLike, names: Sequence[str]) -> None:
    """Write names along an axis. Under the axes they stand upright if need be. Those that still collide are skipped."""
    axes, labels, pitch = axis.axes, shorten_names(names), 1.2 * NAME_SIZE
    width = 0.62 * NAME_SIZE * (max(map(len, labels)) + 0.5)  # It is an estimate, in points.
    is_upright = axis is axes.xaxis and width > max(
        2.5 * NAME_SIZE, 72 * axes.bbox.width / axes.figure.dpi / len(labels)
    )
    if is_upright:
        _make_taller(axes, width / 72)
    elif axis is axes.xaxis:
        pitch = width
    axis.set_ticks(places, map(plain, labels))
    axis.set_tick_params(labelsize=NAME_SIZE, labelrotation=90 if is_upright else 0)
    axis.set_major_locator(_SpacedTicks(axes, int(axis is axes.yaxis), places, pitch))


class _LabelPlacer(Artist):
    """Moves each label to the nearest free place. It does so when it is drawn, since only then are the sizes known."""

    zorder = 0  # It must be drawn before its labels.

    def __init__(self, axes: Axes, labels: Sequence[Annotation]) -> None:
        super().__init__()
        self.panel, self.labels = axes, labels

    def draw(self, renderer: RendererBase) -> None:
        unit, frame, key = self.panel.figure.dpi / 72, self.panel.bbox, self.panel.get_legend()
        points = self.panel.transData.transform([label.xy for label in self.labels])
        taken = list(np.hstack([points - 4 * unit, points + 4 * unit]))  # Each box is left, bottom, right and top.
        if key:
            taken.append(key.get_window_extent(renderer).get_points().ravel())
        angles = np.radians([0, 180, 90, 270, *range(15, 360, 30)])
        directions = np.column_stack([np.cos(angles), np.sin(angles)])
        offsets = np.concatenate([distance * directions for distance in range(6, 120, 5)])
        for label, point in zip(self.labels, points, strict=True):
            label.set(visible=True, position=(0, 0))
            half = np.array(Text.get_window_extent(label, renderer).size) / 2 + unit
            centres = point + unit * offsets + half * np.sign(offsets.round(6))
            lows, highs, boxes = centres - half, centres + half, np.array(taken)
            collides = ((lows[:, None] < boxes[:, 2:]) & (highs[:, None] > boxes[:, :2])).all(axis=2).any(axis=1)
            is_free = ~collides & ((lows >= frame.min) & (highs <= frame.max)).all(axis=1)
            best = is_free.argmax()
            label.set(visible=is_free[best], position=tuple((centres[best] - point) / unit))
            if is_free[best]:
                taken.append(np.concatenate([lows[best], highs[best]]))


def name_points(axes: Axes, points: np.ndarray, names: Sequence[str]) -> None:
    """Name some (R, 2) points inside the axes, clear of each other. A name that finds no room is left out."""
    leader = {"arrowstyle": "-", "color": "#aaaaaa", "linewidth": 0.5, "shrinkA": 0, "shrinkB": 2}
    labels = []
    for name, point in zip(shorten_names(names), points, strict=True):
        label = axes.annotate(plain(name), point, (0, 0), textcoords="offset points", arrowprops=leader)
        label.set(ha="center", va="center", size=NAME_SIZE - 1, in_layout=False, bbox={"pad": 0, "alpha": 0})
        labels.append(label)
    axes.add_artist(_LabelPlacer(axes, labels)).set_in_layout(False)


def draw_mean_in_band(axes: Axes, x: ArrayLike, values: np.ndarray, look: Look) -> Line2D:
    """Draw the mean of each row of `values` at its `x`, in a band from the row's lowest value to its highest."""
    axes.fill_between(x, values.min(axis=1), values.max(axis=1), color=look["color"], alpha=0.2, linewidth=0)
    return axes.plot(x, values.mean(axis=1), **look)[0]


def legend(axes: Axes, handles: Sequence[Artist], names: Sequence[str]) -> None:
    """Add a legend, unless two of its lines have the same colour and style.

    It goes below a figure of our own, which grows to hold it, and inside an Axes of the user's.
    """
    looks = [(line.get_color(), line.get_linestyle()) for line in handles if isinstance(line, Line2D)]
    if not handles or len(set(looks)) < len(looks):
        return
    # The texts are set afterwards, because Matplotlib drops a label that starts with an underscore.
    texts, blanks = [plain(name) for name in shorten_names(names)], ["?"] * len(names)
    if axes in _USERS_AXES:
        made = axes.legend(handles, blanks, frameon=False, fontsize=NAME_SIZE)
    else:
        characters = int(12 * axes.figure.bbox.width / axes.figure.dpi)
        columns = max(1, min(len(texts), characters // (max(map(len, texts)) + 8)))
        _make_taller(axes, 0.21 * math.ceil(len(texts) / columns))
        made = axes.figure.legend(handles, blanks, loc="outside lower center", ncols=columns, frameon=False)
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
