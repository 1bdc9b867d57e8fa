"""What a report says: its sections, each with its figures and tables."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from concap_scale.analysis import plots
from concap_scale.analysis.comparison import Comparison
from concap_scale.analysis.differences import Difference, difference_table
from concap_scale.analysis.history import History
from concap_scale.analysis.patterns import Patterns
from concap_scale.analysis.reporting import run_plots
from concap_scale.analysis.reporting.content import SAMPLING_LIMITS, Picture, Section
from concap_scale.analysis.reporting.run_plots import RENYI_ORDERS, Runs
from concap_scale.analysis.sweeps import Sweep
from concap_scale.runs.control import ControlRecord
from concap_scale.runs.result import Result
from concap_scale.runs.run import Run
from concap_scale.settings import SOURCES
from concap_scale.spectrum.quadrature import entropy_terms
from concap_scale.store import RunStore
from concap_scale.tables import HALF_WIDTH, LOW_HIGH, SAMPLING_ERROR, Table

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
}


def results(runs: Runs, differences: Sequence[Difference]) -> Section:
    header = ("run", "capacity", SAMPLING_ERROR, *LOW_HIGH, *_OF_A_RESULT.values(), "passes", "group")
    rows, context, beyond = [], [], []
    for run in runs:
        found, group = run.result, run.group if differences else None
        further = [*(getattr(found, field) for field in _OF_A_RESULT), found.passes or None, group]
        rows.append((run.name, found.bits, found.sampling_error, *found.interval, *further))
        context.append((run.name, *(getattr(found, field) for field in _CONTEXT)))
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
        tables.append(difference_table(differences))
    notes = [f"{run.name}: {run.result.reading}" for run in runs if run.result.reading] if len(runs) > 1 else []
    reasons = dict.fromkeys(run.result.sampling_error_reason for run in runs)
    notes += [f"Where there is no sampling error: {reason}" for reason in reasons if reason]
    return Section("Capacity", text, tables=tables, notes=notes)


def _named(runs: Runs) -> list[tuple[str, Result]]:
    return [(run.name, run.result) for run in runs]


def spectra(runs: Runs) -> Section:
    rows = []
    for name, result in _named(runs):
        values, counts = run_plots.density(result.spectrum)
        columns = zip(values, counts, np.cumsum(counts * entropy_terms(values)), strict=True)
        rows += [(name, index < len(result.eigenvalues), *row) for index, row in enumerate(columns)]
    eigenvalues = run_plots.against_rank(runs, "eigenvalue of the density matrix", cumulative=False)
    entropies = run_plots.against_rank(runs, "entropy up to this rank (bits)", cumulative=True)
    pictures = [
        Picture("spectrum", eigenvalues, "Eigenvalues against their rank."),
        Picture("cumulative-entropy", entropies, "The capacity, summed from the largest down."),
    ]
    text = (
        "The capacity is the entropy of these eigenvalues. A solid line joins eigenvalues that are known one by one. "
        "A dashed line is the rest, as the solver's first batch of probes estimates their density."
    )
    header = ("run", "known", "eigenvalue", "count", "cumulative entropy")
    return Section("Spectrum", text, pictures, downloads=[Table("spectrum", header, rows)])


def convergence(runs: Runs) -> Iterator[Section]:
    if (figure := run_plots.convergence(runs)) is None:
        return
    rows = [(name, *step) for name, result in _named(runs) for step in result.spectrum.entropy.history]
    yield Section(
        "Convergence",
        "A pass is one product with the similarity matrix. Runs that were solved exactly take none.",
        [Picture("convergence", figure, "The estimate and its numerical interval after each pass.")],
        downloads=[Table("convergence", ("run", "passes", "capacity", HALF_WIDTH), rows)],
        folded=True,
    )


def classes(runs: Runs) -> Iterator[Section]:
    if (figure := run_plots.per_class(runs)) is None:
        return
    header = ["run", "accuracy", *(n + end for n in ("separation", "complexity") for end in ("", " low", " high"))]
    rows = [
        (name, r.accuracy, r.separation, *r.separation_interval, r.complexity, *(r.complexity_interval or [None] * 2))
        for name, r in _named(runs)
        if r.separation_interval
    ]
    each = [
        (name, c.target, c.size, c.bits, *c.interval, r.class_names.get(c.target))
        for name, r in _named(runs)
        for c in r.per_class
    ]
    yield Section(
        "Classes",
        "A class is measured on its own concepts and points. Separation is the mean over the classes, weighted by "
        "size. Complexity is capacity / (capacity - separation), and is left blank where that is undefined.",
        [Picture("classes", figure, "Capacity per class. A dotted line is the run's separation.")],
        [Table("separation", header, rows)],
        [Table("classes", ("run", "class", "points", "capacity", *LOW_HIGH, "class name"), each)],
    )


def renyi(runs: Runs) -> Section:
    found = [(name, [result.renyi(order) for order in RENYI_ORDERS]) for name, result in _named(runs)]
    titles = [f"order {order:g}" for order in RENYI_ORDERS]
    each = [(name, t, e.bits, *e.interval) for name, row in found for t, e in zip(titles, row, strict=True)]
    return Section(
        "Rényi entropies",
        "Order 1 is the capacity. Higher orders weigh the common concepts more, and the last sees only the largest "
        "eigenvalue.",
        [Picture("renyi", run_plots.renyi(runs), "Rényi entropy against its order.")],
        [Table("renyi", ("run", *titles), [(name, *(e.bits for e in row)) for name, row in found])],
        [Table("renyi-intervals", ("run", "order", "entropy", *LOW_HIGH), each)],
        folded=True,
    )


def comparison(found: Comparison) -> Section:
    if found.against:
        runs, correlations = found.tables()
        return Section(
            "Capacity against a metric",
            "Kendall's tau is 1 if capacity puts the runs in the metric's order, and -1 for the opposite order. Its "
            "interval takes the runs as independent. Where it is lower within the groups, they explain part of it.",
            [Picture("against", plots.against_scatter(found), f"Capacity against {found.against.metric}.")],
            [correlations],
            [runs],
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


def sweep(found: Sweep, groups: Sequence[str] | None) -> Section:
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


def training(groups: dict[str, list[History]]) -> Section:
    named = [(group, number, one) for group, own in groups.items() for number, one in enumerate(own)]
    (table,), caption = named[0][2].tables(), f"Capacity against the {named[0][2].axis}."
    if len(named) > 1:
        shared = len(table.header) - len(named[0][2].metrics)  # The user's own metrics may differ between histories.
        rows = [(group or None, number, *row[:shared]) for group, number, one in named for row in one.tables()[0].rows]
        table = replace(table, header=("group", "replicate", *table.header[:shared]), rows=rows)
    if len(named) > len(groups):
        caption += " A line is the mean of a group's replicates, in a band from the lowest to the highest."
    text = "Each history is one network at several stages of its training, on the same points."
    return Section("Training", text, [Picture("training", plots.training_curves(groups), caption)], downloads=[table])


def patterns(found: Sequence[Patterns]) -> Section:
    tables = [(one.name, one.tables()[0]) for one in found]
    rows = [(name, *row) for name, table in tables for row in table.rows]
    return Section(
        "Activation patterns",
        "A pattern is the set of ReLUs that a point turns on. Where nothing else in a network bends, the entropy of "
        "the patterns over all layers is an upper bound on its capacity.",
        [
            Picture(f"patterns-{number}", plots.pattern_entropies(one), "Pattern entropy beside the capacity.")
            for number, one in enumerate(found, 1)
        ],
        [replace(tables[0][1], header=("run", *tables[0][1].header), rows=rows)],
        notes=[f"{one.name}: {note}" for one in found for note in one.notes],
    )


def _listed(settings: Mapping[str, object]) -> str:
    return ", ".join(f"{name} {value}" for name, value in settings.items() if value is not None)


def _last_name(spec: str) -> str:
    """Cut an input's path down to the name of its file, with any key. A name on the Hub is no path."""
    path, _, key = spec.removeprefix("hf:").partition(":")
    return ":".join(filter(None, [Path(path).name, key])) if Path(path).is_absolute() else spec


def _origin(store: RunStore, result: Result) -> Iterator[tuple[str, str]]:
    manifest, control = store.manifest, ControlRecord(store)
    yield "folder", store.path.name
    yield "made by", f"{manifest.created_by}, run format {manifest.format}"
    if inputs := control.inputs:
        for name in SOURCES:
            if (source := getattr(inputs, name)) is not None:
                yield name, "an object in memory" if inputs.in_memory(name) else _last_name(str(source))
        if inputs.data is not None:
            yield "selection", _listed(asdict(inputs.selection) | {"eval_points": inputs.eval_points})
    for name, value in manifest.fingerprints.items():
        if isinstance(value, dict):
            yield name, _listed(value)
        elif value is not None:
            yield f"fingerprint of {name}", str(value)
    yield "decision rule", result.decision_rule or ""
    if result.labels_differing is not None:
        yield "checked labels that differ from float64", f"{result.labels_differing:.3%}"
    yield "solver", _listed(asdict(control.answered) | {"similarity": control.route, "accept": None})
    yield "accepted", ", ".join(result.accepted)


def provenance(runs: Runs) -> Section:
    rows = [(run.name, item, value) for run in runs for item, value in _origin(run.store, run.result) if value]
    text = "Where each run came from. Equal fingerprints mean equal values, whatever file held them."
    return Section("Provenance", text, tables=[Table("provenance", ("run", "item", "value"), rows)], folded=True)


def timings(runs: Runs) -> Section:
    spent = [(run.name, {stage.name: stage.seconds for stage in Run(run.store.path).stages()}) for run in runs]
    stages = sorted(dict.fromkeys(stage for _, seconds in spent for stage in seconds), key=lambda s: s == "spectrum")
    rows = [(name, *map(seconds.get, stages), sum(seconds.values())) for name, seconds in spent]
    text = "Seconds of wall time in each stage, summed over the run's resumes."
    return Section(
        "Stage timings", text, tables=[Table("timings", ("run", *stages, "in all"), rows, style=",.1f")], folded=True
    )
