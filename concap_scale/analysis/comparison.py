"""Several networks side by side: their divergences, their groups, and their capacity against another number."""

import functools
import itertools
import os
from collections.abc import Sequence
from dataclasses import asdict, astuple, dataclass, field, replace
from typing import Any, Unpack

import numpy as np
from scipy.spatial.distance import pdist, squareform

from concap_scale.analysis.given_runs import (
    GivenRun,
    RunLike,
    find_mismatch,
    find_paired_errors,
    list_lesser_differences,
    open_runs,
    refuse_unlike,
    repeat_doubts,
    require_same_points,
    warn_of_differences,
)
from concap_scale.analysis.groups import (
    Difference,
    Groups,
    Spread,
    assign_groups,
    check_pairing,
    compare_groups,
    gather_separations,
    list_members,
    tabulate_differences,
)
from concap_scale.analysis.metrics import Metrics, join_table
from concap_scale.analysis.ranking import Against, RankedMeasure, rank_results, read_settings
from concap_scale.analysis.work_folder import WorkFolder
from concap_scale.errors import InputError
from concap_scale.options import SolveOptions, listing_options
from concap_scale.progress import OnProgress
from concap_scale.remarks import warn
from concap_scale.runs.result import INTERVAL
from concap_scale.settings import split_solving
from concap_scale.spectrum import Estimate
from concap_scale.stages.stage3_engine import report_each
from concap_scale.stages.stage3_records import Matrix
from concap_scale.tables import HALF_WIDTH, SAMPLING_ERROR, Cell, Table, Tabular, with_nulls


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
        against: The capacities and the baselines against a metric, if one was asked for.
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
        return place_on_plane(self.divergence)

    @property
    def measures(self) -> dict[str, RankedMeasure]:
        """With `against`, how well each measure ranks the runs, by its name."""
        return self.against.measures if self.against else {}

    @property
    def stress(self) -> float:
        """The map's error in distance, relative to the divergences: 0 is faithful."""
        return measure_stress(self.divergence, self.coordinates)

    @property
    def group_capacity(self) -> dict[str, Spread]:
        """The capacities of each group."""
        return {group: Spread.of(self.capacity[rows]) for group, rows in list_members(self.groups).items()}

    @property
    def within(self) -> dict[str, Spread]:
        """The divergences among the replicates of each group that has two or more."""
        pairs = {group: list(itertools.combinations(rows, 2)) for group, rows in list_members(self.groups).items()}
        return {group: Spread.of([self.divergence[p] for p in found]) for group, found in pairs.items() if found}

    @property
    def between(self) -> dict[tuple[str, str], Spread]:
        """The divergences from each run of one group to each run of a later one."""
        return {
            (first, second): Spread.of(self.divergence[np.ix_(rows, columns)].ravel())
            for (first, rows), (second, columns) in itertools.combinations(list_members(self.groups).items(), 2)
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
        return compare_groups(self.groups, self.capacity, self.capacity_half_width, self.paired, self.separation)

    def _shown(self) -> list[Table | str]:
        shown: list[Table | str] = [self.tables()[0], *self.against._shown()] if self.against else [*self.tables()]
        return [*shown, tabulate_differences(self._tests)] if self._tests else shown

    def _describe_runs(self) -> dict[str, Sequence[Cell]]:
        return {
            "run": self.names,
            "group": self.groups or [None] * len(self.names),
            "capacity": self.capacity.tolist(),
            HALF_WIDTH: self.capacity_half_width.tolist(),
            SAMPLING_ERROR: with_nulls(self.sampling_error),
        }

    def _tabulate_pairs(self) -> Table:
        rows, errors = [], with_nulls(self.paired_error)
        for i, j in itertools.combinations(range(len(self.names)), 2):
            apart = self.divergence[i, j], self.half_width[i, j]
            rows.append((self.names[i], self.names[j], *apart, self.capacity[i] - self.capacity[j], errors[i][j]))
        header = ("run", "other run", "divergence", HALF_WIDTH, "capacity less other", f"paired {SAMPLING_ERROR}")
        return Table("divergence", header, rows)

    def _tabulate_groups(self) -> Table:
        rows: list[tuple] = [("capacity", group, None, *astuple(one)) for group, one in self.group_capacity.items()]
        rows += [("divergence within", group, None, *astuple(one)) for group, one in self.within.items()]
        rows += [("divergence between", *pair, *astuple(one)) for pair, one in self.between.items()]
        return Table("groups", ("quantity", "group", "other group", "count", "mean", "standard deviation"), rows)

    def tables(self) -> list[Table]:
        """Return the runs, their pairs and any groups; or with `against`, the runs and the correlations."""
        if self.against:
            return [self.against.tabulate_runs(self._describe_runs()), self.against.table()]
        columns = self._describe_runs() | dict(zip(("map x", "map y"), self.coordinates.T.tolist(), strict=True))
        found = [Table("map", list(columns), list(zip(*columns.values(), strict=True))), self._tabulate_pairs()]
        return [*found, self._tabulate_groups()] if self.groups else found

    def main_table(self) -> Table:
        return self.tables()[0] if self.against else self._tabulate_pairs()

    def to_dict(self) -> dict[str, Any]:
        """Return what `concap compare --json` prints."""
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
            return always | self.against.to_dict()
        return always | {
            **{name: getattr(self, name).tolist() for name in ("divergence", "half_width", "coordinates")},
            "stress": self.stress,
            "within": {group: asdict(spread) for group, spread in self.within.items()},
            "between": [{"groups": pair, **asdict(spread)} for pair, spread in self.between.items()],
        }


def _check_for_divergence(runs: Sequence[GivenRun], options: SolveOptions) -> tuple[str, ...]:
    """Refuse runs that have no divergence. Warn of what casts doubt on it, and return that as notes."""
    return require_same_points(runs) + refuse_unlike(runs, split_solving(options)[0].accept) + repeat_doubts(runs)


def _measure_divergences(
    runs: Sequence[GivenRun], out: str | os.PathLike[str] | None, progress: OnProgress | None, options: SolveOptions
) -> Comparison:
    matrices = [Matrix.of(run.store) for run in runs]
    notes = _check_for_divergence(runs, options)
    pairs = list(itertools.combinations(matrices, 2))
    with WorkFolder([run.store for run in runs], out, options) as solver:
        for pair in pairs:
            solver.require_room(*pair)
        own = [solver.entropy(matrix, on_step) for matrix, on_step in report_each(matrices, "capacities", progress)]
        apart = [solver.divergence(*pair, on_step) for pair, on_step in report_each(pairs, "pairs", progress)]
    return Comparison(
        names=tuple(run.name for run in runs),
        divergence=squareform([estimate.bits for estimate in apart]),
        half_width=squareform([estimate.half_width for estimate in apart]),
        capacity=np.array([estimate.bits for estimate in own]),
        capacity_half_width=np.array([estimate.half_width for estimate in own]),
        converged=all(estimate.converged for estimate in own + apart),
        notes=notes,
    )


def _rank_against(
    runs: Sequence[GivenRun],
    groups: tuple[str, ...] | None,
    metric: str,
    metrics: Metrics | None,
    vary: Sequence[str],
    encoding: str | None,
    options: SolveOptions,
) -> Comparison:
    names, results = tuple(run.name for run in runs), [run.result for run in runs]
    unlike = refuse_unlike(runs, split_solving(options)[0].accept)
    table = None if metrics is None else join_table(metrics, names, [run.store.path for run in runs], encoding)
    ranking = rank_results(names, results, metric, table, read_settings(vary, names, table), groups)
    for note in ranking.doubts:
        warn(note)
    notes: list[str] = [*ranking.doubts, *unlike]
    if not unlike and (reason := find_mismatch(runs)):
        notes += warn_of_differences([f"{reason} A difference in capacity may come from that."])
    notes += warn_of_differences(list_lesser_differences(runs)) + repeat_doubts(runs)
    capacity, half_width = np.array([(result.bits, result.spectrum.entropy.half_width) for result in results]).T
    unknown = np.full((len(runs), len(runs)), np.nan)
    converged = all(result.converged for result in results)
    return Comparison(names, unknown, unknown, capacity, half_width, converged, notes=tuple(notes), against=ranking)


@listing_options
def compare(
    runs: Sequence[RunLike],
    *,
    names: Sequence[str] | None = None,
    groups: Groups | None = None,
    paired: bool = False,
    against: str | None = None,
    metrics: Metrics | None = None,
    vary: str | Sequence[str] = (),
    encoding: str | None = None,
    out: str | os.PathLike[str] | None = None,
    progress: OnProgress | None = None,
    **options: Unpack[SolveOptions],
) -> Comparison:
    """Measure the divergence of every pair of `runs` and map them, or rank them against a metric as `study` does.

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
        vary: The columns of `metrics` that are the settings of a grid, as in `study`.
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
    given = open_runs(runs, names)
    if len(given) < 2:
        raise InputError("A comparison needs two runs or more, and one was given.")
    groups = assign_groups(groups, [run.name for run in given], [run.store.path for run in given])
    if paired:
        check_pairing(groups)
    if against is not None:
        found = _rank_against(
            given, groups, against, metrics, [vary] if isinstance(vary, str) else vary, encoding, options
        )
    elif metrics is not None or vary:
        raise InputError(f"{'--vary' if vary else '--metrics'} needs --against: what the runs are ranked against.")
    else:
        found = _measure_divergences(given, out, progress, options)
    results = [run.readable_result for run in given]
    return replace(
        found,
        groups=groups,
        paired=paired,
        separation=gather_separations(results),
        sampling_error=np.array([result and result.sampling_error for result in results], float),
        paired_error=find_paired_errors([run.store for run in given]),
    )


@listing_options
def divergence(
    a: RunLike,
    b: RunLike,
    *,
    out: str | os.PathLike[str] | None = None,
    progress: OnProgress | None = None,
    **options: Unpack[SolveOptions],
) -> Estimate:
    """Measure the conceptual divergence of two networks, `K((S_a + S_b) / 2) - (K(S_a) + K(S_b)) / 2`: 0 to 1 bit.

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
    runs = open_runs([a, b])
    pairs = [(Matrix.of(runs[0].store), Matrix.of(runs[1].store))]
    _check_for_divergence(runs, options)
    with WorkFolder([run.store for run in runs], out, options) as solver:
        (found,) = [solver.divergence(*pair, on_step) for pair, on_step in report_each(pairs, "pairs", progress)]
    return found


def place_on_plane(distances: np.ndarray) -> np.ndarray:
    """Return (R, 2) points whose distances come near to `distances`, by metric multidimensional scaling.

    SMACOF starts from the classical solution. The map is then turned so that its longer axis is horizontal, and
    mirrored so that the first point has no positive coordinate. So the same distances always give the same map.
    """
    from sklearn.manifold import smacof

    scale = distances.max()
    if scale == 0:
        return np.zeros((len(distances), 2))
    unit, centring = distances / scale, np.eye(len(distances)) - 1 / len(distances)
    values, vectors = np.linalg.eigh(-centring @ unit**2 @ centring / 2)
    points = vectors[:, :-3:-1] * np.sqrt(np.maximum(values[:-3:-1], 0))
    if measure_stress(unit, points) > 1e-6:
        points, _ = smacof(unit, init=points, n_init=1, max_iter=1000, eps=1e-10, normalized_stress=False)
    points = points - points.mean(axis=0)
    points = points @ np.linalg.svd(points, full_matrices=False)[2].T
    return np.where(points[0] > 0, -scale, scale) * points + 0.0  # Adding zero turns -0.0 into 0.0.


def measure_stress(distances: np.ndarray, points: np.ndarray) -> float:
    wanted = squareform(distances, checks=False)
    return float(np.linalg.norm(pdist(points) - wanted) / np.linalg.norm(wanted)) if wanted.any() else 0.0
