"""Ranks networks by capacity and by each baseline, against one number such as the generalisation gap."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np

from concap_scale.analysis.groups import list_members
from concap_scale.analysis.history_index import place_of
from concap_scale.analysis.metrics import Entry, JoinedTable
from concap_scale.analysis.taus import RankCorrelation, average_known, kendall, list_sets_along, subtract_taus
from concap_scale.errors import Doubt, InputError
from concap_scale.runs.result import Result
from concap_scale.stages.stage1_baselines import BASELINES
from concap_scale.tables import Cell, Table, Tabular, as_cell, with_nulls

GAP = "gap"
FROM_TEST_DATA = (GAP, "gap_error", "test_accuracy")
OTHER_MEASURES = ("complexity", *BASELINES)  # A run may lack any of these.
Settings = Mapping[str, Sequence[Entry]]
EXPLAINING_SHARE = 0.5  # of the gap's variance
_NEEDS = {
    "complexity": "targets, and a capacity that is clear of the separation",
    "inverse_margin": "targets, and an accuracy above 90%",
    "loss": "targets",
    "log_weight_norm": "weight matrices, none of them all zeros",
    "sharpness": "targets, and `concap study` or --sharpness",
}


@dataclass(frozen=True)
class RankedMeasure(RankCorrelation):
    """How well one measure ranks the networks. Theory expects each measure to rise with the gap.

    Attributes:
        difference, difference_interval: Its tau less that of capacity on the same networks, with a 95% interval.
        axes: For each setting that is varied, the mean tau over the sets of networks that agree on all the others.
        mean_of_axes: The mean of those.
        within: The correlation within each group.
    """

    difference: float | None = None
    difference_interval: tuple[float, float] | None = None
    axes: dict[str, float | None] = field(default_factory=dict)
    mean_of_axes: float | None = None
    within: dict[str, RankCorrelation] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Against(Tabular):
    """The capacities and the baselines of R runs, set against one other number. NaN is a value that a run lacks.

    Attributes:
        metric: The name of that number.
        values: Its value for each run.
        capacity: Each run's capacity in bits.
        groups: Each run's group, if there are groups.
        others: Each run's complexity and baselines, by name.
        settings: Each run's value of every setting that is varied.
        gap_error: The standard error of each value, if the values are the runs' own gaps.
        sampling_error: That of each capacity.
        doubts: What was left out, and what casts doubt on the ranking.
    """

    metric: str
    values: np.ndarray
    capacity: np.ndarray
    groups: tuple[str, ...] | None = None
    others: Mapping[str, np.ndarray] = field(default_factory=dict)
    settings: Settings = field(default_factory=dict)
    gap_error: np.ndarray | None = None
    sampling_error: np.ndarray | None = None
    doubts: tuple[Doubt, ...] = ()

    @property
    def columns(self) -> dict[str, np.ndarray]:
        """Each run's value of every measure that some run has."""
        known = {name: values for name, values in self.others.items() if not np.isnan(values).all()}
        return {"capacity": self.capacity} | known

    @cached_property
    def measures(self) -> dict[str, RankedMeasure]:
        """How well each measure ranks the runs, by its name."""
        others = {name: self._rank(values) for name, values in self.others.items()}
        return {"capacity": replace(self._rank(self.capacity), difference=None, difference_interval=None)} | others

    def _rank(self, measure: np.ndarray) -> RankedMeasure:
        def correlate(rows: list[int]) -> RankCorrelation:
            return kendall(measure[rows], self.values[rows])

        sets = {axis: list_sets_along(axis, self.settings) for axis in self.settings}
        axes = {axis: average_known([correlate(rows).tau for rows in sets[axis]]) for axis in sets}
        difference, interval = subtract_taus(measure, self.capacity, self.values)
        return RankedMeasure(
            **vars(kendall(measure, self.values)),
            difference=difference,
            difference_interval=interval,
            axes=axes,
            mean_of_axes=average_known(list(axes.values())),
            within={group: correlate(rows) for group, rows in list_members(self.groups).items()},
        )

    @cached_property
    def overall(self) -> RankCorrelation:
        """The correlation of capacity among all the runs."""
        return kendall(self.capacity, self.values)

    @property
    def tau(self) -> float | None:
        """Kendall's tau-b of capacity among all the runs."""
        return self.overall.tau

    @property
    def within(self) -> dict[str, RankCorrelation]:
        """The correlation within each group. Where it is well below `tau`, the groups explain much of that."""
        return self.measures["capacity"].within

    @property
    def lacking(self) -> list[str]:
        """A sentence for each measure that is not known for every run."""
        total, sentences = len(self.values), []
        have_none = np.isnan(self.others.get("jacobian_norm", np.zeros(total)))
        if have_none.any():
            sentences.append(
                f"{have_none.sum():,} of {total:,} runs have no baselines, which need a run of a model by release "
                "0.3.0 or later."
            )
        for name, values in self.others.items():
            if count := np.isnan(values[~have_none]).sum():
                sentences.append(f"{count:,} of {total:,} runs have no {name}, which needs {_NEEDS[name]}.")
        return sentences

    def table(self) -> Table:
        """Return a row for each measure."""
        header = ["measure", "runs", f"tau with {self.metric}", "95% low", "95% high"]
        header += ["less capacity's", "its low", "its high"]
        header += [f"along {axis}" for axis in self.settings] + ["mean of axes"]
        header += [f"within {group}" for group in self.within]
        rows = []
        for name in self.columns:
            found = self.measures[name]
            row: list[Cell] = [name, found.count, found.tau, *(found.interval or (None, None))]
            row += [found.difference, *(found.difference_interval or (None, None))]
            row += [*found.axes.values(), found.mean_of_axes, *(one.tau for one in found.within.values())]
            rows.append(row)
        return Table("measures", header, rows, "z.2f")

    def tables(self) -> list[Table]:
        return [self.table()]

    def _shown(self) -> list[Table | str]:
        return [self.table(), "\n".join(self.lacking)] if self.lacking else [self.table()]

    def tabulate_runs(self, first_columns: Mapping[str, Sequence[Cell]]) -> Table:
        """Return a row for each run: these columns, and then the metric and the measures that they lack."""
        own = self.gap_error is not None
        title = f"given {self.metric}" if self.metric in (*first_columns, *self.others) else self.metric
        columns = {title: [as_cell(GAP, v) if own else v for v in with_nulls(self.values)]}
        if self.gap_error is not None:
            columns["gap error"] = [as_cell("gap_error", error) for error in with_nulls(self.gap_error)]
        columns |= {name: with_nulls(values) for name, values in self.others.items()}
        titles, cells = [*first_columns, *columns], [*first_columns.values(), *columns.values()]
        return Table("runs", titles, list(zip(*cells, strict=True)), "z.5g")

    def to_dict(self) -> dict[str, Any]:
        """Return what `--json` prints under `against` and under `measures`."""
        within = {group: asdict(found) for group, found in self.within.items()}
        against = {"metric": self.metric, "values": with_nulls(self.values), **asdict(self.overall), "within": within}
        values = {"capacity": self.capacity, **self.others}
        measures = {name: asdict(found) | {"values": with_nulls(values[name])} for name, found in self.measures.items()}
        return {"against": against, "measures": measures}


def _read_own_values(metric: str, results: Sequence[Result]) -> np.ndarray | None:
    """Return a numeric field of each result, or a metric that a Tracker recorded with it, if some run has it."""
    for source in _list_own_numbers(results):  # All the runs use one, in case the user's metric has a field's name.
        if any(metric in own for own in source):
            return np.array([own.get(metric) for own in source], float)
    return None


def _list_own_numbers(results: Sequence[Result]) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Return for each run the metrics that a Tracker recorded, and the numbers that it measured."""
    entries = [place_of(result.path)[0] for result in results]
    fields = [result.to_dict() | result.baselines for result in results]
    measured = [{name: value for name, value in own.items() if isinstance(value, Real)} for own in fields]
    return [entry.metrics if entry else {} for entry in entries], measured


def read_metric(metric: str, results: Sequence[Result], table: JoinedTable | None) -> np.ndarray:
    """Return each run's value of the metric: from the user's table if it has that column, or else the run's own."""
    own = _read_own_values(metric, results)
    if table is not None and table.has(metric):
        given = table.read_numbers(metric)
        if own is None or metric != GAP:
            return given
        if (np.subtract.outer(own, own) * np.subtract.outer(given, given) < -1e-12).any():
            raise InputError(
                f"{table.where} has a column called gap, and it puts the runs in another order than their own gaps. "
                "To rank against that column, rename it. To rank against their own, delete it."
            )
        return given if np.isnan(own).any() else own
    if own is not None:
        return own
    known = {name for source in _list_own_numbers(results) for own in source for name in own}
    remedy = "Measure them with --targets and --test-data" if metric in FROM_TEST_DATA else "Choose one"
    raise InputError(
        f"No run has a number called {metric!r}. They have: {', '.join(sorted(known))}. {remedy}, or give it as a "
        "column of --metrics" + (f", whose columns are: {', '.join(table.header)}." if table else ".")
    )


def read_settings(vary: Sequence[str], names: Sequence[str], table: JoinedTable | None) -> Settings:
    """Return each run's value of the settings that are varied. Refuse a setting along which no runs can be compared."""
    if vary and table is None:
        raise InputError("--vary names columns of --metrics. Give that table, with each network's settings.")
    settings = {axis: table.read_entries(axis) for axis in vary if table}
    for axis, entries in settings.items():
        if None in entries:
            raise InputError(
                f"{names[entries.index(None)]} has no {axis} in --metrics. Fill it in, or do not --vary it."
            )
        if not list_sets_along(axis, settings):
            raise InputError(f"No two networks differ in {axis} alone among the settings of --vary. Leave it out.")
    return settings


def _doubt_accuracies(gaps: np.ndarray, accuracies: np.ndarray) -> list[Doubt]:
    """Doubt gaps that come mostly from their first term, since a measure of fit would then seem to rank them."""
    known = ~np.isnan(gaps)
    if len(np.unique(gaps[known])) < 2:
        return []
    (variance, shared), _ = np.cov(gaps[known], accuracies[known])
    if abs(shared) < EXPLAINING_SHARE * variance:
        return []
    text = (
        f"The training accuracies run from {np.nanmin(accuracies):.1%} to {np.nanmax(accuracies):.1%}, and explain "
        f"much of the gap: their own tau with it is {kendall(accuracies, gaps).tau:z.2f}. So a measure may rank how "
        "well the networks fit, and not how they generalise. Train them all to one loss."
    )
    return [Doubt("accuracy_explains_gap", text)]


def _doubt_copies(names: Sequence[str], results: Sequence[Result]) -> list[Doubt]:
    """Doubt each network whose capacity and baselines are all those of an earlier one."""
    firsts: dict[tuple[float | None, ...], str] = {}
    doubts = []
    for name, result in zip(names, results, strict=True):
        first = firsts.setdefault((result.bits, *result.baselines.values()), name)
        if first != name and any(result.baselines.values()):
            doubts.append(
                Doubt("same_network", f"{name} is the same network as {first}, and counts twice. Leave one out.")
            )
    return doubts


def rank_results(
    names: Sequence[str],
    results: Sequence[Result],
    metric: str,
    table: JoinedTable | None = None,
    settings: Settings | None = None,
    groups: Sequence[str] | None = None,
) -> Against:
    """Set every measure of the results against a metric."""

    def gather(field: str) -> np.ndarray:
        return np.array([getattr(result, field) for result in results], float)

    values = read_metric(metric, results, table)
    others = {"complexity": gather("complexity")}
    others |= {name: np.array([result.baselines.get(name) for result in results], float) for name in BASELINES}
    if np.array_equal(others.get(metric, ()), values, equal_nan=True):
        del others[metric]

    notes = table.notes if table else []
    if lacking := [name for name, value in zip(names, values, strict=True) if np.isnan(value)]:
        notes.append(f"Left out {len(lacking):,} of {len(names):,} runs, which have no {metric}: {', '.join(lacking)}.")
    if len(np.unique(values[~np.isnan(values)])) < 2:
        notes.append(f"There is no tau, because the runs have fewer than two different values of {metric}.")
    doubts = [Doubt("metrics_incomplete", note) for note in notes] + _doubt_copies(names, results)
    is_own_gap = np.array_equal(values, gather(GAP), equal_nan=True) and metric == GAP
    if is_own_gap:
        doubts += _doubt_accuracies(values, gather("accuracy"))
    return Against(
        metric,
        values,
        gather("bits"),
        None if groups is None else tuple(groups),
        others,
        settings or {},
        gather("gap_error") if is_own_gap else None,
        gather("sampling_error"),
        tuple(doubts),
    )
