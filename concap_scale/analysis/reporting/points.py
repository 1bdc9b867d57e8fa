"""The sections on single concepts and points: the agreement matrix, and the points that stand out."""

import io
from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from PIL import Image

from concap_scale.analysis.reporting.content import Gallery, Panel, Picture, Section, Subject, Thumbnail
from concap_scale.analysis.reporting.run_plots import class_ticks
from concap_scale.analysis.scores import COLUMNS, ExampleScores
from concap_scale.analysis.stored_points import StoredPoints
from concap_scale.figures import plain, series
from concap_scale.tables import Cell, Table

LISTED = [name for name in COLUMNS if name != "agreement"]
MOST_RUNS = 4
MOST_CONCEPTS, MOST_COLUMNS = 300, 4096  # An agreement on this many points has a standard error under 0.01.
PER_GALLERY, THUMBNAIL_SIDE = 8, 96


def representatives(runs: Sequence[Subject]) -> list[Subject]:
    """Choose the first run of each group, and of many groups a few from the first to the last."""
    firsts = list({run.colour: run for run in reversed(runs)}.values())
    firsts.sort(key=lambda run: run.colour)
    return [firsts[i] for i in np.linspace(0, len(firsts) - 1, min(MOST_RUNS, len(firsts))).round().astype(int)]


def _which(shown: Sequence[Subject], runs: Sequence[Subject]) -> str:
    return f" Of the {len(runs)} runs, {len(shown)} are shown here." if len(shown) < len(runs) else ""


def ordered_agreement(points: StoredPoints, classes: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Sample some concepts, and return their positions and agreements: by class, the most typical of each first."""
    chosen = np.sort(np.random.default_rng(0).permutation(points.size)[:MOST_CONCEPTS])
    values = points.agreement_among(chosen, MOST_COLUMNS)
    own = np.zeros(len(chosen)) if classes is None else classes[chosen]
    order = np.lexsort((-(values * (own[:, None] == own)).sum(axis=1), own))
    return chosen[order], values[np.ix_(order, order)]


def _agreement_picture(number: int, run: Subject) -> Picture:
    points, is_matrix = StoredPoints(run.store), run.store.manifest.problem.kind == "matrix"
    classes, kind = (points.predictions(), "prediction") if points.targets is None else (points.targets, "target")
    positions, values = ordered_agreement(points, classes)
    figure = Figure((5.2, 4.5), layout="constrained")
    axes = figure.add_subplot(xticks=[], yticks=[])
    image = axes.imshow(values, cmap="magma_r", vmin=min(0, values.min()), vmax=1, interpolation="nearest")
    label, ticks = ("cosine", None) if is_matrix else ("points on which two concepts agree", PercentFormatter(1))
    figure.colorbar(image, shrink=0.8, label=label, format=ticks).outline.set_visible(False)
    axes.set_title(plain(run.name), color=series(run.colour)["color"], fontweight="bold")
    axes.spines[:].set_visible(False)
    if classes is not None:
        found, starts, sizes = np.unique(classes[positions], return_index=True, return_counts=True)
        places, names = class_ticks(found.tolist(), run.result.class_names)
        middles, slanted = (starts + (sizes - 1) / 2)[places], max(map(len, names)) * len(names) > 30
        axes.set_yticks(middles, names)
        axes.set_xticks(middles, names, rotation=90 if slanted else 0)
        axes.tick_params(length=0)
        for start in starts[1:] if len(found) == len(places) else ():
            axes.axhline(start - 0.5, color="white", linewidth=0.6)
            axes.axvline(start - 0.5, color="white", linewidth=0.6)
    caption = f"{len(positions):,} of the {points.size:,} concepts" if len(positions) < points.size else "Every concept"
    caption += ", the most typical first." if classes is None else f", by {kind}, the most typical of a class first."
    if len(values) > 1:
        mean = values[~np.eye(len(values), dtype=bool)].mean()
        caption += f" The mean cosine is {mean:.2f}." if is_matrix else f" On average, two agree on {mean:.0%}."
    return Picture(f"agreement-{number}", figure, caption)


def agreement(runs: Sequence[Subject]) -> Section:
    shown = representatives(runs)
    text = (
        "A point's concept is the linear classifier that the network acts as at that point. The darker a cell, the "
        "more two concepts agree. Large dark blocks are concepts that many points share, which keeps capacity low."
    )
    pictures = [_agreement_picture(number, run) for number, run in enumerate(shown, 1)]
    return Section("Agreement between concepts", text + _which(shown, runs), pictures)


def _as_images(points: np.ndarray) -> np.ndarray | None:
    """Return (count, height, width, 1 or 3) bytes if the points are shaped like images, each channel at full range."""
    if points.ndim == 3 and points.shape[1] == points.shape[2]:
        points = points[..., None]
    elif points.ndim == 4 and points.shape[1] in (1, 3):
        points = np.moveaxis(points, 1, -1)
    if points.ndim != 4 or points.shape[3] not in (1, 3) or min(points.shape[1:3]) < 4:
        return None
    low, span = points.min(axis=(0, 1, 2)), np.ptp(points, axis=(0, 1, 2))
    return np.round(255 * (points - low) / np.where(span > 0, span, 1)).astype(np.uint8)


def _thumbnail(pixels: np.ndarray, scores: ExampleScores, i: int, by_support: bool) -> Thumbnail:
    image, content = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels), io.BytesIO()
    kind = "png" if max(image.size) <= 32 else "jpeg"
    image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    image.save(content, kind)
    target, prediction = scores.class_name(scores.target, i), scores.class_name(scores.prediction, i)
    classes = " → ".join(dict.fromkeys(filter(None, [target, prediction])))
    if by_support and scores.support is not None:
        score = f"{scores.support[i]:.1%}"
    else:
        score = f"{scores.share[i] / (scores.share.mean() or 1):.2f} \N{MULTIPLICATION SIGN} mean"
    row = f"row {scores.row[i]}"
    return Thumbnail(
        content.getvalue(), f"image/{kind}", row if scores.file is None else scores.file[i], [classes, score, row]
    )


def _panel(run: Subject, scores: ExampleScores) -> Panel:
    extremes = scores.standing_out(PER_GALLERY)
    shown = np.unique(np.concatenate(list(extremes.values())))
    stored = StoredPoints(run.store).inputs_at(shown)
    images = None if stored is None else _as_images(stored)
    galleries = []
    for title, positions in extremes.items():
        pixels = () if images is None else tuple(images[np.searchsorted(shown, positions)])
        thumbnails = [_thumbnail(one, scores, i, "support" in title) for one, i in zip(pixels, positions, strict=False)]
        galleries.append(Gallery(title, scores.table_of(positions), thumbnails))
    return Panel(run, galleries, [note for note in scores.notes if note not in run.result.notes])


def _listed(run: Subject, scores: ExampleScores) -> Iterator[tuple[Cell, ...]]:
    columns = [values for name, values in scores.columns().items() if name in LISTED]
    for title, positions in scores.standing_out(PER_GALLERY).items():
        for i in positions:
            yield run.name, title.lower(), *(values[i] if values else None for values in columns)


def standing_out(scored: Sequence[tuple[Subject, ExampleScores]], runs: Sequence[Subject]) -> Section:
    panels = [_panel(run, scores) for run, scores in scored]
    listed = Table("standing-out", ("run", "list", *LISTED), [row for one in scored for row in _listed(*one)])
    text = "A point's share is its part of the capacity, which is high when few other concepts are like its own."
    if any(scores.support is not None for _, scores in scored):
        text += (
            " Its support is the fraction of the other concepts that give it its target. A point of low support is "
            "fitted by its own concept, if at all, and its label deserves a look."
        )
    if any("→" in one.lines[0] for panel in panels for gallery in panel.galleries for one in gallery.thumbnails):
        text += " An arrow leads from a target to a wrong prediction."
    return Section(
        "Points that stand out", text + _which([run for run, _ in scored], runs), downloads=[listed], panels=panels
    )
