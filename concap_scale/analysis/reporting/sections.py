"""The sections of a report. Each `describe_` function makes one, with its text, its figures and its tables."""

import io
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter
from PIL import Image

from concap_scale.analysis import plots
from concap_scale.analysis.comparison import Comparison
from concap_scale.analysis.given_runs import holds_points
from concap_scale.analysis.groups import Difference, tabulate_differences
from concap_scale.analysis.history import History
from concap_scale.analysis.patterns import Patterns
from concap_scale.analysis.reporting.page import SAMPLING_LIMITS, Gallery, Panel, Picture, Section, Subject, Thumbnail
from concap_scale.analysis.scores import COLUMNS, ExampleScores, StoredPoints, examples
from concap_scale.analysis.studies import Study
from concap_scale.analysis.sweeps import Sweep
from concap_scale.figures import (
    CAPACITY,
    COLOURS,
    GREY,
    Look,
    legend,
    name_ticks,
    new_figure,
    series,
    shorten_names,
    style,
    wrap_name,
)
from concap_scale.options import ResourceOptions
from concap_scale.progress import OnProgress
from concap_scale.runs.control import ControlRecord
from concap_scale.runs.run import Run
from concap_scale.settings import SOURCES
from concap_scale.spectrum import Spectrum
from concap_scale.spectrum.quadrature import entropy_terms
from concap_scale.tables import HALF_WIDTH, LOW_HIGH, SAMPLING_ERROR, Cell, Table, as_cell

Runs = Sequence[Subject]
LISTED = [name for name in COLUMNS if name != "agreement"]
MOST_RUNS = 4
MOST_CONCEPTS, MOST_COLUMNS = 300, 4096  # An agreement on this many points has a standard error under 0.01.
PER_GALLERY, THUMBNAIL_SIDE = 8, 96
RENYI_ORDERS = (1, 1.5, 2, 3, 4, 8, math.inf)
MOST_DIVIDED = 20  # Lines between more classes than this would hide their agreements.
# These fields of a result are columns of the section on capacity, under these titles.
_OF_A_RESULT = {
    "effective_concepts": "effective concepts",
    "n_concepts": "concepts",
    "n_points": "points",
    "solver": "solver",
}
_CONTEXT = {
    "ceiling_bits": "ceiling",
    "prediction_bits": "entropy of the predictions",
    "gain_per_doubling": "gain per doubling",
    "accuracy": "accuracy",
    "test_accuracy": "test accuracy",
    "gap": "gap",
    "gap_error": "gap error",
}


def _choose_representatives(runs: Runs) -> list[Subject]:
    """Choose the first run of each group, and of many groups a few from the first to the last."""
    firsts: dict[int, Subject] = {}
    for run in runs:
        firsts.setdefault(run.colour, run)
    if len(firsts) > len(COLOURS):  # They then share one colour, as in the figures.
        firsts = {colour: replace(run, colour=0) for colour, run in firsts.items()}
    return [firsts[i] for i in np.linspace(0, len(firsts) - 1, min(MOST_RUNS, len(firsts))).round().astype(int)]


def sample_agreement(points: StoredPoints, classes: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Sample some concepts, and return their positions and agreements: by class, the most typical of each first."""
    chosen = np.sort(np.random.default_rng(0).permutation(points.size)[:MOST_CONCEPTS])
    values = points.measure_agreement_among(chosen, MOST_COLUMNS)
    own = np.zeros(len(chosen)) if classes is None else classes[chosen]
    order = np.lexsort((-(values * (own[:, None] == own)).sum(axis=1), own))
    return chosen[order], values[np.ix_(order, order)]


def _draw_agreement(number: int, run: Subject) -> Picture:
    points, is_matrix = StoredPoints(run.store), run.problem.kind == "matrix"
    classes, kind = (points.read_predictions(), "prediction") if points.targets is None else (points.targets, "target")
    positions, values = sample_agreement(points, classes)
    figure = Figure((5.2, 4.5), layout="constrained")
    axes = figure.add_subplot(xticks=[], yticks=[])
    image = axes.imshow(values, cmap="magma_r", vmin=min(0, values.min()), vmax=1, interpolation="nearest")
    label, ticks = ("cosine", None) if is_matrix else ("points on which two concepts agree", PercentFormatter(1))
    figure.colorbar(image, shrink=0.8, label=label, format=ticks).outline.set_visible(False)
    axes.set_title(wrap_name(run.name), color=series(run.colour)["color"], fontweight="bold")
    axes.spines[:].set_visible(False)
    if classes is not None:
        found, starts, sizes = np.unique(classes[positions], return_index=True, return_counts=True)
        for axis in (axes.xaxis, axes.yaxis):
            name_ticks(axis, starts + (sizes - 1) / 2, name_classes(found.tolist(), run.result.class_names))
        axes.tick_params(length=0)
        if len(found) <= MOST_DIVIDED:
            for start in starts[1:]:
                axes.axhline(start - 0.5, color="white", linewidth=0.6)
                axes.axvline(start - 0.5, color="white", linewidth=0.6)
    caption = f"{len(positions):,} of the {points.size:,} concepts" if len(positions) < points.size else "Every concept"
    caption += ", the most typical first." if classes is None else f", by {kind}, the most typical of a class first."
    if len(values) > 1:
        mean = values[~np.eye(len(values), dtype=bool)].mean()
        caption += f" The mean cosine is {mean:.2f}." if is_matrix else f" On average, two agree on {mean:.0%}."
    return Picture(f"agreement-{number}", figure, caption)


def _read_images(run: Subject, positions: np.ndarray) -> np.ndarray | None:
    """Return the points at some ascending `positions`, if the run holds them and they are shaped like images.

    They come as (count, height, width, 1 or 3) bytes, with each channel stretched to the full range.
    """
    if not holds_points(run.store) or (run.problem.named and not run.problem.input_key):
        return None
    points = run.store.array("points").read(positions)
    if points.ndim == 3 and points.shape[1] == points.shape[2]:
        points = points[..., None]
    elif points.ndim == 4 and points.shape[1] in (1, 3):
        points = np.moveaxis(points, 1, -1)
    if points.ndim != 4 or points.shape[3] not in (1, 3) or min(points.shape[1:3]) < 4:
        return None
    low, span = points.min(axis=(0, 1, 2)), np.ptp(points, axis=(0, 1, 2))
    return np.round(255 * (points - low) / np.where(span > 0, span, 1)).astype(np.uint8)


def _make_thumbnail(pixels: np.ndarray, scores: ExampleScores, i: int, by_support: bool) -> Thumbnail:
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
    title = row if scores.file is None else scores.file[i]
    return Thumbnail(content.getvalue(), f"image/{kind}", title, [classes, score, row])


def _make_panel(run: Subject, scores: ExampleScores) -> Panel:
    extremes = scores.standing_out(PER_GALLERY)
    shown = np.unique(np.concatenate(list(extremes.values())))
    images = _read_images(run, shown)
    galleries = []
    for title, positions in extremes.items():
        thumbnails = []
        if images is not None:
            thumbnails = [_make_thumbnail(images[shown == i][0], scores, i, "support" in title) for i in positions]
        galleries.append(Gallery(title, scores.table_of(positions), thumbnails))
    return Panel(run, galleries, [note for note in scores.notes if note not in run.result.notes])


def _list_extremes(run: Subject, scores: ExampleScores) -> Iterator[tuple[Cell, ...]]:
    columns = [values for name, values in scores.columns().items() if name in LISTED]
    for title, positions in scores.standing_out(PER_GALLERY).items():
        for i in positions:
            yield run.name, title.lower(), *(values[i] if values else None for values in columns)


def describe_points(runs: Runs, progress: OnProgress | None, options: ResourceOptions) -> list[Section]:
    """Score the points of a few of the runs, and return the section on their agreement and that on their extremes."""
    shown = _choose_representatives(runs)
    scored = [(run, examples(run.store.path, progress=progress, **options)) for run in shown]
    pictures = [_draw_agreement(number, run) for number, run in enumerate(shown, 1)]
    panels = [_make_panel(run, scores) for run, scores in scored]
    listed = Table("standing-out", ("run", "list", *LISTED), [row for one in scored for row in _list_extremes(*one)])
    on_agreement = (
        "A point's concept is the linear classifier that the network acts as at that point. The darker a cell, the "
        "more two concepts agree. Large dark blocks are concepts that many points share, which keeps capacity low."
    )
    on_scores = "A point's share is its part of the capacity, which is high when few other concepts are like its own."
    if any(scores.support is not None for _, scores in scored):
        on_scores += (
            " Its support is the fraction of the other concepts that give it its target. A point of low support is "
            "fitted by its own concept, if at all, and its label deserves a look."
        )
    if any("→" in one.lines[0] for panel in panels for gallery in panel.galleries for one in gallery.thumbnails):
        on_scores += " An arrow leads from a target to a wrong prediction."
    which = f" Of the {len(runs)} runs, {len(shown)} are shown here." if len(shown) < len(runs) else ""
    return [
        Section("Agreement between concepts", on_agreement + which, pictures),
        Section("Points that stand out", on_scores + which, downloads=[listed], panels=panels),
    ]


def describe_results(runs: Runs, differences: Sequence[Difference]) -> Section:
    header = ("run", "capacity", SAMPLING_ERROR, *LOW_HIGH, *_OF_A_RESULT.values(), "passes", "group")
    rows, context, beyond = [], [], []
    for run in runs:
        found, group = run.result, run.group if differences else None
        further = [*(getattr(found, field) for field in _OF_A_RESULT), found.passes or None, group]
        rows.append((run.name, found.bits, found.sampling_error, *found.interval, *further))
        context.append((run.name, *(as_cell(field, getattr(found, field)) for field in _CONTEXT)))
        if found.all_points_interval:
            beyond.append((run.name, found.all_points_bits, *found.all_points_interval))
    text = f"Capacities are in bits. A numerical interval is only the solver's own 95% error. {SAMPLING_LIMITS}"
    tables = [Table("capacity", header, rows), Table("context", ("run", *_CONTEXT.values()), context)]
    if beyond:
        tables.append(Table("extrapolation", ("run", "extrapolated to all points", "low", "high"), beyond))
    if differences:
        method = "a paired" if differences[0].paired else "Welch's"
        text += f" A difference between groups has {method} interval, which comes from the spread of their runs."
        text += " Its verdict has Holm's correction for all the tests in the table."
        tables.append(tabulate_differences(differences))
    notes = [f"{run.name}: {run.result.reading}" for run in runs] if 1 < len(runs) <= MOST_RUNS else []
    reasons = dict.fromkeys(run.result.sampling_error_reason for run in runs)
    notes += [f"Where there is no sampling error: {reason}" for reason in reasons if reason]
    return Section("Capacity", text, tables=tables, notes=notes)


def _choose_look(run: Subject, runs: Runs) -> Look:
    return series(run.colour, among=len({one.colour for one in runs}))


def _add_legend(axes: Axes, runs: Runs) -> None:
    """Add a legend with one entry for each group."""
    groups = {run.colour: run for run in runs}.values()
    legend(axes, [Line2D([], [], **_choose_look(run, runs)) for run in groups], [run.group for run in groups])


def estimate_density(spectrum: Spectrum) -> tuple[np.ndarray, np.ndarray]:
    """Return descending eigenvalues, and how many each stands for: 1 if it is known, any number if it is in the tail.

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


def describe_spectra(runs: Runs) -> Section:
    first, of_values = new_figure("rank", "eigenvalue of the density matrix")
    second, of_entropies = new_figure("rank", "entropy up to this rank (bits)")
    rows = []
    for run in runs:
        values, counts = estimate_density(run.result.spectrum)
        ranks, entropies = np.maximum(1, np.cumsum(counts)), np.cumsum(counts * entropy_terms(values))
        visible = np.where(values > 1e-12, values, np.nan)  # The rest are zeros, as far as rounding can tell.
        known, look = len(run.result.eigenvalues), _choose_look(run, runs)
        head, tail = slice(known), slice(max(0, known - 1), None)
        for axes, heights in ((of_values, visible), (of_entropies, entropies)):
            axes.plot(ranks[head], heights[head], **look, markevery=slice(0, 8))
            axes.plot(ranks[tail], heights[tail], "--", color=look["color"], linewidth=1.2)
        rows += [(run.name, i < known, values[i], counts[i], entropies[i]) for i in range(len(values))]
    for axes, scale in ((of_values, "log"), (of_entropies, "linear")):
        axes.set(xscale="log", yscale=scale)
        _add_legend(axes, runs)
    pictures = [
        Picture("spectrum", first, "Eigenvalues against their rank."),
        Picture("cumulative-entropy", second, "The capacity, summed from the largest down."),
    ]
    text = (
        "The capacity is the entropy of these eigenvalues. A solid line joins eigenvalues that are known one by one. "
        "A dashed line is the rest, as the solver's first batch of probes estimates their density."
    )
    header = ("run", "known", "eigenvalue", "count", "cumulative entropy")
    return Section("Spectrum", text, pictures, downloads=[Table("spectrum", header, rows)])


def describe_convergence(runs: Runs) -> Section:
    """Show the passes of runs that were solved iteratively."""
    figure = Figure((6.4, 4.0), layout="constrained")
    left, right = figure.subplots(1, 2)
    rows = []
    for run in runs:
        steps, look = run.result.spectrum.entropy.history, _choose_look(run, runs)
        passes, bits, half_width = np.array(steps).T
        left.plot(passes, bits, **look)
        left.fill_between(passes, bits - half_width, bits + half_width, color=look["color"], alpha=0.2, lw=0)
        right.semilogy(passes, half_width, **look)
        rows += [(run.name, *step) for step in steps]
    for axes, ylabel in ((left, CAPACITY), (right, "half-width of the numerical interval (bits)")):
        style(axes, "passes", ylabel).xaxis.set_major_locator(MaxNLocator(6, integer=True))
    _add_legend(left, runs)
    return Section(
        "Convergence",
        "A pass is one product with the similarity matrix. Runs that were solved exactly take none.",
        [Picture("convergence", figure, "The estimate and its numerical interval after each pass.")],
        downloads=[Table("convergence", ("run", "passes", "capacity", HALF_WIDTH), rows)],
        folded=True,
    )


def name_classes(classes: Sequence[int], class_names: dict[int, str]) -> list[str]:
    return shorten_names([class_names.get(number, str(number)) for number in classes], 16)


def describe_classes(runs: Runs) -> Section:
    """Show each class's own capacity, for runs that have targets."""
    figure, axes = new_figure("class", "capacity of the class by itself (bits)")
    targets = sorted({entry.target for run in runs for entry in run.result.per_class})
    totals, each = [], []
    for position, run in enumerate(runs):
        result, look = run.result, _choose_look(run, runs)
        places = np.searchsorted(targets, [entry.target for entry in result.per_class])
        offset = 0.6 * ((position + 0.5) / len(runs) - 0.5)
        axes.plot(places + offset, [entry.bits for entry in result.per_class], ls="", **look)
        axes.axhline(result.separation or 0, color=look["color"], linestyle=":", linewidth=1)
        if result.separation_interval:
            low, high = result.complexity_interval or (None, None)
            separation = result.separation, *result.separation_interval
            totals.append((run.name, as_cell("accuracy", result.accuracy), *separation, result.complexity, low, high))
        for c in result.per_class:
            each.append((run.name, c.target, c.size, c.bits, *c.interval, result.class_names.get(c.target)))
    name_ticks(axes.xaxis, range(len(targets)), name_classes(targets, runs[0].result.class_names))
    axes.set_xlim(-0.5, len(targets) - 0.5)
    _add_legend(axes, runs)
    header = ["run", "accuracy", *(n + end for n in ("separation", "complexity") for end in ("", " low", " high"))]
    return Section(
        "Classes",
        "A class is measured on its own concepts and points. Separation is the mean over the classes, weighted by "
        "size. Complexity is capacity / (capacity - separation), and is left blank where that is undefined.",
        [Picture("classes", figure, "Capacity per class. A dotted line is the run's separation.")],
        [Table("separation", header, totals)],
        [Table("classes", ("run", "class", "points", "capacity", *LOW_HIGH, "class name"), each)],
    )


def describe_renyi(runs: Runs) -> Section:
    figure, axes = new_figure("order", "Rényi entropy (bits)")
    places, titles = range(len(RENYI_ORDERS)), [f"order {order:g}" for order in RENYI_ORDERS]
    rows: list[list[Cell]] = []
    each = []
    for run in runs:
        found = [run.result.renyi(order) for order in RENYI_ORDERS]
        bits = [estimate.bits for estimate in found]
        axes.plot(places, bits, **_choose_look(run, runs))
        axes.vlines(places, *zip(*(estimate.interval for estimate in found), strict=True), color=GREY, linewidth=1)
        rows.append([run.name, *bits])
        each += [(run.name, title, one.bits, *one.interval) for title, one in zip(titles, found, strict=True)]
    axes.set_xticks(places, [f"{order:g}".replace("inf", "∞") for order in RENYI_ORDERS])
    axes.set_ylim(bottom=0)
    _add_legend(axes, runs)
    return Section(
        "Rényi entropies",
        "Order 1 is the capacity. Higher orders weigh the common concepts more, and the last sees only the largest "
        "eigenvalue.",
        [Picture("renyi", figure, "Rényi entropy against its order.")],
        [Table("renyi", ("run", *titles), rows)],
        [Table("renyi-intervals", ("run", "order", "entropy", *LOW_HIGH), each)],
        folded=True,
    )


def describe_networks(study: Study) -> Section:
    text = "Each network's settings and measures. The gap is in percentage points, and its error is one standard error."
    return Section("Networks", text, tables=study.tables()[:1])


def describe_comparison(found: Comparison) -> Section:
    if found.against:
        runs, correlations = found.tables()
        return Section(
            "Capacity against a metric",
            "Kendall's tau is 1 if a measure puts the runs in the metric's order, and -1 for the opposite order. Its "
            "interval takes the runs as independent. Where it is lower within the groups, they explain part of it.",
            [Picture("against", plots.against_scatter(found), f"Capacity against {found.against.metric}.")],
            [correlations],
            [runs],
            notes=found.against.lacking,
        )
    positions, pairs, *groups = found.tables()
    few = len(found.names) <= 4
    return Section(
        "Comparison",
        "Conceptual divergence is 0 for networks whose concepts agree with one another in the same way, and 1 bit at "
        "most. The map is metric multidimensional scaling; its stress is the relative error of its distances.",
        [
            Picture("divergence", plots.divergence_matrix(found), "The divergence of each pair."),
            Picture("map", plots.mds_map(found), "The runs on a plane."),
        ],
        [pairs, *groups] if few else groups,
        [positions] if few else [pairs, positions],
    )


def describe_sweep(found: Sweep, groups: Sequence[str] | None) -> Section:
    summary, samples, few = found.summary(), found.tables()[1], len(found.names) <= 3
    text = "Each sample keeps some of the points and their concepts. Runs of equal N are measured on the same samples."
    if len(summary) > 1:
        text += " So their differences are paired. These intervals cover the choice of points, not of training seeds."
    caption = "The mean over the samples, in a band from the lowest to the highest."
    return Section(
        "Capacity against N",
        text,
        [Picture("sweep", plots.sweep_curves(found, groups=groups), caption)],
        summary if few else [],
        [samples] if few else [*summary, samples],
    )


def describe_training(groups: dict[str, list[History]]) -> Section:
    named = [(group, number, one) for group, own in groups.items() for number, one in enumerate(own)]
    _, _, first = named[0]
    table, caption = first.tables()[0], f"Capacity against the {first.axis}."
    if len(named) > 1:
        shared = len(table.header) - len(first.metrics)  # The user's own metrics may differ between histories.
        rows = [(group or None, number, *row[:shared]) for group, number, one in named for row in one.tables()[0].rows]
        table = replace(table, header=("group", "replicate", *table.header[:shared]), rows=rows)
    if len(named) > len(groups):
        caption += " A line is the mean of a group's replicates, in a band from the lowest to the highest."
    text = "Each history is one network at several stages of its training, on the same points."
    return Section("Training", text, [Picture("training", plots.training_curves(groups), caption)], downloads=[table])


def describe_patterns(found: Sequence[Patterns]) -> Section:
    rows = [(one.name, *row) for one in found for row in one.tables()[0].rows]
    return Section(
        "Activation patterns",
        "A pattern is the set of ReLUs that a point turns on. Where nothing else in a network bends, the entropy of "
        "the patterns over all layers is an upper bound on its capacity.",
        [
            Picture(f"patterns-{number}", plots.pattern_entropies(one), "Pattern entropy beside the capacity.")
            for number, one in enumerate(found, 1)
        ],
        [Table("patterns", ("run", *found[0].tables()[0].header), rows)],
        notes=[f"{one.name}: {note}" for one in found for note in one.notes],
    )


def _join_settings(settings: Mapping[str, object]) -> str:
    return ", ".join(f"{name} {value}" for name, value in settings.items() if value is not None)


def _cut_path(spec: str) -> str:
    """Cut an input's path down to the name of its file, with any key. A name on the Hub is no path."""
    path, _, key = spec.removeprefix("hf:").partition(":")
    return ":".join(filter(None, [Path(path).name, key])) if Path(path).is_absolute() else spec


def _list_origins(run: Subject) -> Iterator[tuple[str, str]]:
    manifest, control, result = run.store.manifest, ControlRecord(run.store), run.result
    yield "folder", run.store.path.name
    yield "made by", f"{manifest.created_by}, run format {manifest.format}"
    if inputs := control.inputs:
        for name in SOURCES:
            if (source := getattr(inputs, name)) is not None:
                yield name, "an object in memory" if inputs.in_memory(name) else _cut_path(str(source))
        if inputs.data is not None:
            yield "selection", _join_settings(asdict(inputs.selection) | {"eval_points": inputs.eval_points})
    for name, value in manifest.fingerprints.items():
        if isinstance(value, dict):
            yield name, _join_settings(value)
        elif value is not None:
            yield f"fingerprint of {name}", str(value)
    yield "decision rule", result.decision_rule or ""
    if result.labels_differing is not None:
        yield "checked labels that differ from float64", f"{result.labels_differing:.3%}"
    yield "solver", _join_settings(asdict(control.answered) | {"similarity": control.route, "accept": None})
    yield "accepted", ", ".join(result.accepted)


def describe_provenance(runs: Runs) -> Section:
    rows = [(run.name, item, value) for run in runs for item, value in _list_origins(run) if value]
    text = "Where each run came from. Equal fingerprints mean equal values, whatever file held them."
    return Section("Provenance", text, tables=[Table("provenance", ("run", "item", "value"), rows)], folded=True)


def describe_timings(runs: Runs) -> Section:
    spent = [(run.name, {stage.name: stage.seconds for stage in Run(run.store.path).stages()}) for run in runs]
    stages = list(dict.fromkeys(stage for _, seconds in spent for stage in seconds))
    stages.sort(key=lambda stage: stage == "spectrum")  # It stays last, even if a later run has further stages.
    rows = [(name, *map(seconds.get, stages), sum(seconds.values())) for name, seconds in spent]
    text = "Seconds of wall time in each stage, summed over the run's resumes."
    table = Table("timings", ("run", *stages, "in all"), rows, style=",.1f")
    return Section("Stage timings", text, tables=[table], folded=True)
