"""Several networks side by side: their divergences, their groups, and their capacity against another number."""

import functools
import itertools
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Unpack

import numpy as np
from scipy.spatial.distance import squareform

from concap_scale.analysis.correlation import Against
from concap_scale.analysis.differences import Difference, between_groups, difference_table, separations
from concap_scale.analysis.given_runs import (
    RunLike,
    cautions,
    finished_result,
    mismatch,
    names_of,
    open_stores,
    paired_errors,
    readable_result,
    refuse_unlike,
    repeat_doubts,
    require_same_points,
    warn_of_differences,
)
from concap_scale.analysis.groups import Groups, check_pairing, groups_of, members
from concap_scale.analysis.mds import embed, stress
from concap_scale.analysis.metrics import Metrics, from_results, from_table
from concap_scale.analysis.work_folder import WorkFolder
from concap_scale.errors import InputError
from concap_scale.options import SolveOptions, listing_options
from concap_scale.progress import OnProgress
from concap_scale.remarks import doubt
from concap_scale.runs.result import INTERVAL
from concap_scale.settings import split_solving
from concap_scale.spectrum import Estimate
from concap_scale.stages.stage3_engine import following
from concap_scale.stages.stage3_records import Matrix
from concap_scale.store import RunStore
from concap_scale.tables import HALF_WIDTH, SAMPLING_ERROR, Table, Tabular, with_nulls


@dataclass(frozen=True)
class Spread:
    """Mean and sample standard deviation, in bits. One value has no deviation."""

    count: int
    mean: float
    std: float | None

    @classmethod
    def of(cls, values: Sequence[float] | np.ndarray) -> "Spread":
        return cls(len(values), float(np.mean(values)), float(np.std(values, ddof=1)) if len(values) > 1 else None)


@dataclass(frozen=True, eq=False)
class Comparison(Tabular):
    """R runs side by side, in bits. NaN stands for a value that is not known.

    Attributes:
        names: The name of each run.
        divergence: (R, R), symmetric, with a diagonal of 0. It is not computed with `against`.
        half_width: (R, R), of its 95% numerical intervals.
        capacity: (R,), each run's own.
        capacity_half_width: (R,), of its 95% numerical intervals.
        converged: Whether every numerical interval is within the tolerance.
        groups: Each run's group. The runs of one group are replicates.
        paired: Whether the k-th runs of all the groups belong together, as when they share a seed.
        notes: What casts doubt on the runs or on the comparison, and what was left out.
        sampling_error: (R,), the standard error of each capacity over samples of N points.
        paired_error: (R, R), that of the difference of two capacities on the same points, which is often far smaller.
        separation: (2, R), the separations and their numerical half-widths, if every run has one.
        against: The rank correlation of capacity with a metric, if one was asked for.
    """

    names: tuple[str, ...]
    divergence: np.ndarray
    half_width: np.ndarray
    capacity: np.ndarray
    capacity_half_width: np.ndarray
    converged: bool
    groups: tuple[str, ...] | None = None
    paired: bool = False
    notes: tuple[str, ...] = ()
    sampling_error: np.ndarray = field(default_factory=lambda: np.empty(0))
    paired_error: np.ndarray = field(default_factory=lambda: np.empty((0, 0)))
    separation: np.ndarray | None = None
    against: Against | None = None

    def __post_init__(self) -> None:
        for name, like in (("sampling_error", self.capacity), ("paired_error", self.divergence)):
            if not getattr(self, name).size:
                object.__setattr__(self, name, np.full(like.shape, np.nan))

    @functools.cached_property
    def coordinates(self) -> np.ndarray:
        """An (R, 2) map whose distances are as near the divergences as a plane allows."""
        if self.against:
            raise InputError("A comparison against a metric has no divergences to map. Compare again without it.")
        return embed(self.divergence)

    @property
    def stress(self) -> float:
        """The map's error in distance, relative to the divergences: 0 is faithful."""
        return stress(self.divergence, self.coordinates)

    @property
    def group_capacity(self) -> dict[str, Spread]:
        """The capacities of each group."""
        return {group: Spread.of(self.capacity[rows]) for group, rows in members(self.groups or ()).items()}

    @property
    def within(self) -> dict[str, Spread]:
        """The divergences among the replicates of each group that has two or more."""
        pairs = {group: list(itertools.combinations(rows, 2)) for group, rows in members(self.groups or ()).items()}
        return {group: Spread.of([self.divergence[p] for p in found]) for group, found in pairs.items() if found}

    @property
    def between(self) -> dict[tuple[str, str], Spread]:
        """The divergences from each run of one group to each run of a later one."""
        return {
            (first, second): Spread.of(self.divergence[np.ix_(rows, columns)].ravel())
            for (first, rows), (second, columns) in itertools.combinations(members(self.groups or ()).items(), 2)
        }

    @property
    def differences(self) -> list[Difference]:
        """The mean capacity of each group less that of each later one, with a 95% interval over the replicates."""
        return [one for one in self._tests if one.quantity == "capacity"]

    @property
    def separation_differences(self) -> list[Difference]:
        """The same for separation. Holm's correction is over both lists together."""
        return [one for one in self._tests if one.quantity == "separation"]

    @functools.cached_property
    def _tests(self) -> list[Difference]:
        return between_groups(self.groups or (), self.capacity, self.capacity_half_width, self.paired, self.separation)

    def _shown(self) -> list[Table]:
        return [*self.tables(), difference_table(self._tests)] if self._tests else self.tables()

    def _runs_table(self, name: str, titles: Sequence[str], further: Sequence[Sequence[float | None]]) -> Table:
        groups = self.groups or [None] * len(self.names)
        errors = with_nulls(self.sampling_error)
        rows = zip(self.names, groups, self.capacity, self.capacity_half_width, errors, *further, strict=True)
        return Table(name, ("run", "group", "capacity", HALF_WIDTH, SAMPLING_ERROR, *titles), list(rows))

    def _pairs_table(self) -> Table:
        rows, errors = [], with_nulls(self.paired_error)
        for i, j in itertools.combinations(range(len(self.names)), 2):
            apart = self.divergence[i, j], self.half_width[i, j]
            rows.append((self.names[i], self.names[j], *apart, self.capacity[i] - self.capacity[j], errors[i][j]))
        header = ("run", "other run", "divergence", HALF_WIDTH, "capacity less other", f"paired {SAMPLING_ERROR}")
        return Table("divergence", header, rows)

    def tables(self) -> list[Table]:
        """The runs, their pairs and any groups; or with `against`, the runs and the correlations."""
        if against := self.against:
            runs = self._runs_table("against-runs", [against.metric], [with_nulls(against.values)])
            is_tiny = np.nanmax(np.abs(against.values), initial=0) < 0.01  # as a learning rate is
            return [replace(runs, style="z.5g") if is_tiny else runs, against.table()]
        found = [self._runs_table("map", ["map x", "map y"], self.coordinates.T.tolist()), self._pairs_table()]
        if self.groups:
            rows = [("capacity", group, None, spread) for group, spread in self.group_capacity.items()]
            rows += [("divergence within", group, None, spread) for group, spread in self.within.items()]
            across = [("divergence between", *pair, spread) for pair, spread in self.between.items()]
            header = ("quantity", "group", "other group", "count", "mean", "standard deviation")
            cells = [(quantity, a, b, s.count, s.mean, s.std) for quantity, a, b, s in [*rows, *across]]
            found.append(Table("groups", header, cells))
        return found

    def to_dict(self) -> dict[str, Any]:
        """What `concap compare --json` prints."""
        arrays = ("capacity", "capacity_half_width", "sampling_error", "paired_error")
        always = {
            **{name: getattr(self, name) for name in ("names", "converged", "notes", "groups")},
            **{name: with_nulls(getattr(self, name)) for name in arrays},
            "interval_meaning": INTERVAL,
            "group_capacity": {group: asdict(spread) for group, spread in self.group_capacity.items()},
            "differences": [found.to_dict() for found in self.differences],
            "separation_differences": [found.to_dict() for found in self.separation_differences],
        }
        if self.against:
            return always | {"against": self.against.to_dict()}
        return always | {
            **{name: getattr(self, name).tolist() for name in ("divergence", "half_width", "coordinates")},
            "stress": self.stress,
            "within": {group: asdict(spread) for group, spread in self.within.items()},
            "between": [{"groups": pair, **asdict(spread)} for pair, spread in self.between.items()],
        }


def _by_divergence(
    stores: Sequence[RunStore],
    names: tuple[str, ...],
    out: str | os.PathLike[str] | None,
    progress: OnProgress | None,
    options: SolveOptions,
) -> Comparison:
    matrices = [Matrix.of(store) for store in stores]
    notes = require_same_points(stores) + refuse_unlike(stores, split_solving(options)[0].accept)
    notes += repeat_doubts(stores, names)
    pairs = list(itertools.combinations(range(len(stores)), 2))
    with WorkFolder(stores, out, options) as solver:
        for i, j in pairs:
            solver.require_room(matrices[i], matrices[j])
        own = [solver.entropy(matrix, on_step) for matrix, on_step in following(matrices, "capacities", progress)]
        apart = [
            solver.divergence(matrices[i], matrices[j], on_step)
            for (i, j), on_step in following(pairs, "pairs", progress)
        ]
    bits, half_width = squareform([e.bits for e in apart]), squareform([e.half_width for e in apart])
    capacity, capacity_half_width = np.array([(estimate.bits, estimate.half_width) for estimate in own]).T
    converged = all(estimate.converged for estimate in own + apart)
    return Comparison(names, bits, half_width, capacity, capacity_half_width, converged, notes=notes)


def _by_metric(
    stores: Sequence[RunStore],
    names: tuple[str, ...],
    groups: tuple[str, ...] | None,
    metric: str,
    metrics: Metrics | None,
    encoding: str | None,
    accepted: Sequence[str],
) -> Comparison:
    results = [finished_result(store) for store in stores]
    unlike = refuse_unlike(stores, accepted)
    if metrics is None:
        values, notes = from_results(metric, results), list[str]()
    else:
        values, notes = from_table(metrics, metric, names, [store.path for store in stores], encoding)
    if lacking := [name for name, value in zip(names, values, strict=True) if np.isnan(value)]:
        notes.append(f"Left out {len(lacking):,} of {len(names):,} runs, which have no {metric}: {', '.join(lacking)}.")
    if len(np.unique(values[~np.isnan(values)])) < 2:
        notes.append(f"There is no tau, because the runs have fewer than two different values of {metric}.")
    for note in notes:
        doubt("metrics_incomplete", note)
    notes += unlike
    if not unlike and (reason := mismatch(stores, names)):
        notes += warn_of_differences([f"{reason} A difference in capacity may come from that."])
    notes += warn_of_differences(cautions(stores)) + repeat_doubts(stores, names)
    capacity, half_width = np.array([(result.bits, result.spectrum.entropy.half_width) for result in results]).T
    unknown = np.full((len(stores), len(stores)), np.nan)
    found = Comparison(names, unknown, unknown, capacity, half_width, all(result.converged for result in results))
    return replace(found, notes=tuple(notes), against=Against(metric, values, capacity, groups))


@listing_options
def compare(
    runs: Sequence[RunLike],
    *,
    names: Sequence[str] | None = None,
    groups: Groups | None = None,
    paired: bool = False,
    against: str | None = None,
    metrics: Metrics | None = None,
    encoding: str | None = None,
    out: str | os.PathLike[str] | None = None,
    progress: OnProgress | None = None,
    **options: Unpack[SolveOptions],
) -> Comparison:
    """The capacities of `runs`, with the divergence of every pair and a map, or ranked against a metric.

    Args:
        runs: Folders, `Run`s, or `Result`s that were measured with `out=`, all on the same points. They are only read.
        names: A name for each run. By default they are named after their folders.
        groups: The groups of replicates, such as training seeds: a name for each run, or globs, as in
            `["wide=wide*", "deep=deep*"]` or `{"wide": "wide*", "deep": "deep*"}`.
        paired: Whether the k-th runs of all the groups belong together. The `differences` are then paired, not Welch's.
        against: A number to rank the capacities against: a field of the results such as `"gap"`, a metric that a
            `Tracker` recorded, or a column of `metrics`. The stored capacities are then used, the runs may be on
            different points of equal number, and no divergence is computed.
        metrics: A CSV file, a DataFrame or a mapping of columns, whose column `run` has the runs' names or paths.
        encoding: That of the CSV file, if it is not UTF-8, UTF-16 or Windows-1252.
        out: A folder that keeps the work. The same call continues it, and more runs add only the new pairs.
        progress: A function that receives `Progress` events.

    Example:
        >>> import concap_scale as cs
        >>> a = cs.entropy(labels=[[0, 0], [0, 0]], out="a.zarr")
        >>> b = cs.entropy(labels=[[0, 0], [1, 1]], out="b.zarr")
        >>> cs.analysis.compare([a, b]).divergence.round(4).tolist()
        [[0.0, 0.3113], [0.3113, 0.0]]
    """
    stores = open_stores(runs)
    if len(stores) < 2:
        raise InputError("A comparison needs two runs or more, and one was given.")
    names = names_of(stores, names)
    groups = groups_of(groups, names, [store.path for store in stores])
    if paired:
        check_pairing(groups)
    if against is not None:
        found = _by_metric(stores, names, groups, against, metrics, encoding, split_solving(options)[0].accept)
    elif metrics is not None:
        raise InputError("--metrics needs --against: the column that the capacities are ranked against.")
    else:
        found = _by_divergence(stores, names, out, progress, options)
    results = [readable_result(store) for store in stores]
    errors = np.array([result and result.sampling_error for result in results], float)
    found = replace(found, groups=groups, paired=paired, separation=separations(results))
    return replace(found, sampling_error=errors, paired_error=paired_errors(stores))


@listing_options
def divergence(
    a: RunLike,
    b: RunLike,
    *,
    out: str | os.PathLike[str] | None = None,
    progress: OnProgress | None = None,
    **options: Unpack[SolveOptions],
) -> Estimate:
    """The conceptual divergence of two networks, `K((S_a + S_b) / 2) - (K(S_a) + K(S_b)) / 2`, from 0 to 1 bit.

    Args:
        a: A run's folder, a `Run`, or a `Result` that was measured with `out=`.
        b: Another run on the same points.
        out: A folder that keeps the work, so that the same call continues it.
        progress: A function that receives `Progress` events.

    Example:
        >>> import concap_scale as cs
        >>> a = cs.entropy(labels=[[0, 0], [0, 0]], out="a.zarr")
        >>> b = cs.entropy(labels=[[0, 0], [1, 1]], out="b.zarr")
        >>> round(cs.divergence(a, b).bits, 4)
        0.3113
    """
    stores = open_stores([a, b])
    first, second = (Matrix.of(store) for store in stores)
    require_same_points(stores)
    refuse_unlike(stores, split_solving(options)[0].accept)
    repeat_doubts(stores, names_of(stores, None))
    with WorkFolder(stores, out, options) as solver:
        (found,) = [solver.divergence(first, second, on_step) for _, on_step in following([None], "pairs", progress)]
    return found
