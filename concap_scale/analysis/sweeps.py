"""Capacity against the number of points, from labels that are stored already."""

import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Unpack

import numpy as np

from concap_scale.analysis.given_runs import (
    GivenRun,
    RunLike,
    compare_layers,
    open_runs,
    repeat_doubts,
    require_same_points,
    warn_of_differences,
)
from concap_scale.analysis.groups import DIFFERENCE_COLUMNS, Difference, Spread, compare_means, correct_by_holm
from concap_scale.analysis.work_folder import WorkFolder
from concap_scale.data.contents import Selection
from concap_scale.errors import InputError, whole_number
from concap_scale.options import REPEATS, SolveOptions, listing_options
from concap_scale.progress import OnProgress
from concap_scale.runs.result import INTERVAL
from concap_scale.stages.stage3_engine import report_each
from concap_scale.stages.stage3_records import Matrix
from concap_scale.tables import HALF_WIDTH, Table, Tabular, with_nulls

HALVINGS = 5
SMALLEST = 16


@dataclass(frozen=True, eq=False)
class Sweep(Tabular):
    """The capacities of R runs on samples of their points.

    Attributes:
        names: The name of each run.
        sizes: The numbers of points, ascending.
        bits: `bits[r, s, k]` is run r's capacity on `sample(k, sizes[s], r)`: those concepts, judged on those points.
            It is NaN at a size that the run does not reach.
        half_width: The half-widths of their 95% numerical intervals.
        converged: Whether all of those are within the tolerance.
        population: The rows of the first run that samples are drawn from: its evaluation points.
        sample_seed: The seed of the samples.
        notes: What casts doubt on the runs, or on setting them side by side.
        others: For runs of unequal N, each run's N and its population.
    """

    names: tuple[str, ...]
    sizes: tuple[int, ...]
    bits: np.ndarray
    half_width: np.ndarray
    converged: bool
    population: np.ndarray
    sample_seed: int
    notes: tuple[str, ...] = ()
    others: tuple[tuple[int, np.ndarray], ...] = ()

    def _get_population(self, run: int) -> np.ndarray:
        return self.others[run][1] if self.others else self.population

    def sample(self, repeat: int, size: int, run: int = 0) -> np.ndarray:
        """Return the rows of one sample, ascending. Runs of equal N have the same samples."""
        population = self._get_population(run)
        return population[_draw_sample(len(population), size, self.sample_seed, repeat)]

    def _get_repeats(self, run: int, s: int) -> np.ndarray:
        """Return a run's capacities at size `s`. All the points make one sample, however often they are drawn."""
        most = len(self._get_population(run))
        if self.sizes[s] > most:
            return np.empty(0)
        return self.bits[run, s, :1] if self.sizes[s] == most else self.bits[run, s]

    @property
    def differences(self) -> dict[int, list[Difference]]:
        """At each size, each run's capacity less that of each later run, paired if they share their samples.

        An interval covers the choice of points for these trained networks. It says nothing of training seeds.
        """
        found: dict[int, list[Difference]] = {}
        pairs = itertools.combinations(range(len(self.names)), 2)
        for (s, size), (a, b) in itertools.product(enumerate(self.sizes), pairs):
            first, second = self._get_repeats(a, s), self._get_repeats(b, s)
            if len(first) and len(second):
                numerical = self.half_width[[a, b], s].mean(axis=1).sum()
                paired = not self.others or self.others[a][0] == self.others[b][0]
                one = compare_means((self.names[a], self.names[b]), first, second, numerical, paired)
                found.setdefault(size, []).append(one)
        return {size: correct_by_holm(family) for size, family in found.items()}

    def summary(self) -> list[Table]:
        """Return the tables for people to read: the mean of each run at each size, and then any differences."""
        means = self.tables()[0]
        rows = [(size, *one.cells()) for size, found in self.differences.items() for one in found]
        if not rows:
            return [means]
        return [means, Table("sweep-differences", ("points", "run", "less run", *DIFFERENCE_COLUMNS), rows)]

    def tables(self) -> list[Table]:
        """Return a table of the means, and one of every sample."""
        summary, samples = [], []
        for (r, name), (s, size) in itertools.product(enumerate(self.names), enumerate(self.sizes)):
            bits = self._get_repeats(r, s)
            if not len(bits):
                continue
            spread = Spread.of(bits)
            summary.append((name, size, spread.count, spread.mean, spread.std))
            samples += [(name, size, k, value, self.half_width[r, s, k]) for k, value in enumerate(bits)]
        return [
            Table("sweep", ("run", "points", "samples", "mean capacity", "standard deviation"), summary),
            Table("sweep-samples", ("run", "points", "repeat", "capacity", HALF_WIDTH), samples),
        ]

    def main_table(self) -> Table:
        return self.tables()[1]

    def to_dict(self) -> dict[str, Any]:
        """Return what `concap sweep --json` prints."""
        plain = {name: getattr(self, name) for name in ("names", "sizes", "converged", "sample_seed", "notes")}
        arrays = {"bits": with_nulls(self.bits), "half_width": with_nulls(self.half_width)}
        apart = [{"points": size} | one.to_dict() for size, found in self.differences.items() for one in found]
        return plain | arrays | {"interval_meaning": INTERVAL, "differences": apart}

    def _shown(self) -> list[Table]:
        return self.summary()


def _draw_sample(population: int, size: int, seed: int, repeat: int) -> np.ndarray:
    """Draw `size` ascending positions.

    Within a repeat each sample holds the smaller ones, so a curve's steps are not sampling noise.
    """
    return np.sort(np.random.default_rng([seed, 2, repeat]).permutation(population)[:size])


def _read_population(run: GivenRun) -> np.ndarray:
    """Return the rows that samples are drawn from: those of the evaluation points, or with --eval-data all of them."""
    problem = run.problem
    if problem.kind == "matrix" or (problem.kind == "labels" and problem.n_concepts != problem.n_points):
        raise InputError(
            f"A sweep drops points together with their concepts, and {run.store.path} does not pair them. "
            "Give runs of a model, of tangents, or of N x N labels."
        )
    return run.store.array("eval_indices").read() if problem.samples_its_points else np.arange(problem.n_concepts)


def _choose_sizes(sizes: Sequence[int] | None, available: Sequence[int]) -> tuple[int, ...]:
    """Check the sizes against the points that each run has `available`. By default, halve the fewest of those."""
    shared, most = min(available), max(available)
    if sizes is None:
        return tuple(shared >> k for k in range(HALVINGS, -1, -1) if shared >> k >= SMALLEST or k == 0)
    found = tuple(sorted({whole_number(size, "--sizes", 1) for size in sizes}))
    if not found or found[-1] > most:
        raise InputError(f"--sizes takes numbers up to the {most:,} points that can be sampled, not {list(found)}.")
    return found


@listing_options
def sweep(
    runs: RunLike | Sequence[RunLike],
    sizes: Sequence[int] | None = None,
    *,
    repeats: int = REPEATS,
    sample_seed: int = Selection.sample_seed,
    names: Sequence[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    progress: OnProgress | None = None,
    **options: Unpack[SolveOptions],
) -> Sweep:
    """Measure each run's capacity on random samples of its points, cut from the stored labels.

    Args:
        runs: One run or several. Runs of equal N must be on the same points, and get the same samples.
        sizes: The numbers of points. By default they are the smallest run's points, halved five times.
        repeats: The number of samples of each size.
        sample_seed: The seed of the samples.
        names: A name for each run. By default they are named after their folders.
        out: A folder that keeps the work. It can be shared with `compare`.
        progress: A function that receives `Progress` events.

    Example:
        >>> import concap_scale as cs
        >>> run = cs.entropy(labels=[[k] * 4 for k in range(4)], out="four.zarr")
        >>> cs.analysis.sweep(run, [2, 4], repeats=1).bits.round(6).ravel().tolist()
        [1.0, 2.0]
    """
    given = open_runs(runs, names)
    repeats, sample_seed = whole_number(repeats, "--repeats", 1), whole_number(sample_seed, "--sample-seed", 0)
    matrices = [Matrix.of(run.store) for run in given]
    notes = require_same_points(given, any_size=True) + repeat_doubts(given)
    counts, populations = [matrix.size for matrix in matrices], [_read_population(run) for run in given]
    others = tuple(zip(counts, populations, strict=True)) if len(set(counts)) > 1 else ()
    if layers := compare_layers(given):
        notes += warn_of_differences([layers])
    if others:
        notes += warn_of_differences(["The runs differ in N, so each is sampled from its own points, unpaired."])
    has_eval_data = any(run.problem.has_eval_data for run in given)
    sizes = _choose_sizes(sizes, [len(population) for population in populations])

    def cut_sample(r: int, s: int, repeat: int) -> Matrix:
        drawn = _draw_sample(len(populations[r]), sizes[s], sample_seed, repeat)
        columns = np.arange(matrices[r].view.shape[1]) if has_eval_data else drawn
        return matrices[r].part(populations[r][drawn], columns)

    bits, half_width = np.full((2, len(given), len(sizes), repeats), np.nan)
    cases = [(r, s, k) for r, s, k in np.ndindex(bits.shape) if sizes[s] <= len(populations[r])]
    converged = True
    with WorkFolder([run.store for run in given], out, options) as solver:
        for r, s in {case[:2] for case in cases}:
            solver.require_room(cut_sample(r, s, 0))
        for case, on_step in report_each(cases, "samples", progress):
            found = solver.entropy(cut_sample(*case), on_step)
            bits[case], half_width[case] = found.bits, found.half_width
            converged &= found.converged
    names = tuple(run.name for run in given)
    return Sweep(names, sizes, bits, half_width, converged, populations[0], sample_seed, notes, others)
