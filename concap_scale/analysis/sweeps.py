"""Capacity against the number of points, from labels that are stored already."""

import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Unpack

import numpy as np

from concap_scale.analysis.comparison import Spread
from concap_scale.analysis.differences import DIFFERENCE_COLUMNS, Difference, difference, difference_cells
from concap_scale.analysis.given_runs import RunLike, names_of, open_stores, repeat_doubts, require_same_points
from concap_scale.data import Selection
from concap_scale.errors import InputError, whole_number
from concap_scale.output.tables import HALF_WIDTH, Table, Tabular
from concap_scale.progress import OnProgress
from concap_scale.runs.result import INTERVAL
from concap_scale.settings.analyses import REPEATS
from concap_scale.settings.keywords import SolveOptions, listing_options
from concap_scale.solving.matrices import Matrix
from concap_scale.solving.reporting import following
from concap_scale.solving.work_folder import WorkFolder
from concap_scale.store import RunStore

HALVINGS = 5
SMALLEST = 16


@dataclass(frozen=True, eq=False)
class Sweep(Tabular):
    """`bits[r, s, k]` is run r's capacity on `sample(k, sizes[s])`: those concepts, judged on those points."""

    names: tuple[str, ...]
    sizes: tuple[int, ...]  # ascending
    bits: np.ndarray  # (R, sizes, repeats)
    half_width: np.ndarray  # of the 95% numerical intervals
    converged: bool
    population: np.ndarray  # the rows of the runs that samples are drawn from: their evaluation points
    sample_seed: int
    notes: tuple[str, ...] = ()

    def sample(self, repeat: int, size: int) -> np.ndarray:
        """The rows of the runs in one sample, ascending."""
        return self.population[_draw(len(self.population), size, self.sample_seed, repeat)]

    @property
    def differences(self) -> dict[int, list[Difference]]:
        """At each size, each run's capacity less that of each later run, paired over the samples that they share.

        An interval covers the choice of points for these trained networks. It says nothing of training seeds.
        """
        found: dict[int, list[Difference]] = {}
        for (s, size), (a, b) in itertools.product(
            enumerate(self.sizes), itertools.combinations(range(len(self.names)), 2)
        ):
            first, second = self.bits[[a, b], s, : 1 if size == len(self.population) else None]
            numerical = self.half_width[[a, b], s].mean(axis=1).sum()
            found.setdefault(size, []).append(
                difference((self.names[a], self.names[b]), first, second, numerical, True)
            )
        return found

    def summary(self) -> list[Table]:
        """The tables for people to read: the mean of each run at each size, and then the differences."""
        rows = [(size, *difference_cells(one)) for size, found in self.differences.items() for one in found]
        header = ("points", "run", "less run", *DIFFERENCE_COLUMNS)
        return self.tables()[:1] + ([Table("sweep-differences", header, rows)] if rows else [])

    def tables(self) -> list[Table]:
        """A summary, then every sample. All the points make one sample, however often they are drawn."""
        summary, samples = [], []
        for (r, name), (s, size) in itertools.product(enumerate(self.names), enumerate(self.sizes)):
            bits = self.bits[r, s, : 1 if size == len(self.population) else None]
            spread = Spread.of(bits)
            summary.append((name, size, spread.count, spread.mean, spread.std))
            samples += [(name, size, k, value, self.half_width[r, s, k]) for k, value in enumerate(bits)]
        return [
            Table("sweep", ("run", "points", "samples", "mean capacity", "standard deviation"), summary),
            Table("sweep-samples", ("run", "points", "repeat", "capacity", HALF_WIDTH), samples),
        ]

    def to_dict(self) -> dict[str, Any]:
        """What `concap sweep --json` prints."""
        plain = {name: getattr(self, name) for name in ("names", "sizes", "converged", "sample_seed", "notes")}
        arrays = {"bits": self.bits.tolist(), "half_width": self.half_width.tolist()}
        apart = [{"points": size} | one.to_dict() for size, found in self.differences.items() for one in found]
        return plain | arrays | {"interval_meaning": INTERVAL, "differences": apart}

    def _shown(self) -> list[Table]:
        return self.summary()


def _draw(population: int, size: int, seed: int, repeat: int) -> np.ndarray:
    """Within a repeat, each sample holds the smaller ones, so a curve's steps are not sampling noise."""
    return np.sort(np.random.default_rng([seed, 2, repeat]).permutation(population)[:size])


def _population(stores: Sequence[RunStore]) -> np.ndarray:
    """The rows that samples are drawn from: those of the evaluation points, or with --eval-data all of them."""
    for store in stores:
        problem = store.manifest.problem
        if problem.kind == "matrix" or (problem.kind == "labels" and problem.n_concepts != problem.n_points):
            raise InputError(
                f"A sweep drops points together with their concepts, and {store.path} does not pair them. "
                "Give runs of a model, of tangents, or of N x N labels."
            )
    problem = stores[0].manifest.problem
    return stores[0].array("eval_indices").read() if problem.samples_its_points else np.arange(problem.n_concepts)


def _checked_sizes(sizes: Sequence[int] | None, most: int) -> tuple[int, ...]:
    if sizes is None:
        return tuple(most >> k for k in range(HALVINGS, -1, -1) if most >> k >= SMALLEST or k == 0)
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
    """Each run's capacity on random samples of its points, cut from the stored labels.

    Args:
        runs: One run or several, on the same points. Every run gets the same samples.
        sizes: The numbers of points. By default they are all the points, halved five times.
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
    stores = open_stores(runs)
    names = names_of(stores, names)
    repeats, sample_seed = whole_number(repeats, "--repeats", 1), whole_number(sample_seed, "--sample-seed", 0)
    matrices = [Matrix.of(store) for store in stores]
    notes = require_same_points(stores) + repeat_doubts(stores, names)
    population = _population(stores)
    has_eval_data = any(store.manifest.problem.has_eval_data for store in stores)
    sizes = _checked_sizes(sizes, len(population))

    def part(matrix: Matrix, size: int, repeat: int) -> Matrix:
        drawn = _draw(len(population), size, sample_seed, repeat)
        return matrix.part(population[drawn], np.arange(matrix.view.shape[1]) if has_eval_data else drawn)

    cases = list(itertools.product(matrices, sizes, range(repeats)))
    with WorkFolder(stores, out, options) as solver:
        for matrix, size in itertools.product(matrices, sizes):
            solver.require_room(part(matrix, size, 0))
        found = [solver.entropy(part(*case), on_step) for case, on_step in following(cases, "samples", progress)]
    bits, half_width = np.array([(e.bits, e.half_width) for e in found]).T.reshape(2, len(stores), len(sizes), repeats)
    return Sweep(names, sizes, bits, half_width, all(e.converged for e in found), population, sample_seed, notes)
