"""The sampling error of a run, from the influence of its points on the entropy.

The influence is found for a uniform sample of the points, and for every rare one. A few rare points may hold most of
the variance, and a sample would have too many of them or none.
"""

import functools
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from concap_scale.kernels import Packed, label_dtype
from concap_scale.progress import OnProgress, count_progress
from concap_scale.stages.stage2_operators import write_array
from concap_scale.stages.stage2_stripes import Stripes
from concap_scale.stages.stage2_tiles import LabelView
from concap_scale.stages.stage3_engine import Engine
from concap_scale.stages.stage3_records import RESULT, Matrix, SolverRecords
from concap_scale.store.manifest import spans
from concap_scale.store.records import Records
from concap_scale.store.run import RunStore

SAMPLE = 3000  # points whose influence is found, which gives the error to about 2%
RARE_FROM = 5  # standard deviations from the median, in a quick measure of a point's influence
MOST_RARE = 1500  # points by each such measure
SCOUTED_BANDS, SCOUTED_ROWS = 4, 64  # in which the concepts are read to find rare evaluation points
LOGARITHM = "logarithm"  # the checkpoint between the concepts' influence and that of the points


@dataclass(frozen=True, eq=False)
class Contributions:
    """What some of `count` independent points add to K, in bits: those of the uniform sample, and the rare ones."""

    count: int
    of_sample: np.ndarray
    rare: np.ndarray  # their ascending positions
    of_rare: np.ndarray

    def _of_ordinary(self) -> np.ndarray:
        return self.of_sample[~np.isin(_sample(self.count), self.rare)]

    def _at(self, positions: np.ndarray, of_other_run: np.ndarray) -> np.ndarray:
        """Return the values at `positions`. An unknown one is ordinary, and as near the other run's as can be."""
        known = dict(zip([*_sample(self.count), *self.rare], [*self.of_sample, *self.of_rare], strict=True))
        ordinary = self._of_ordinary()
        nearest = of_other_run.clip(ordinary.min(), ordinary.max())
        return np.array([known.get(position, value) for position, value in zip(positions, nearest, strict=True)])

    def __sub__(self, other: "Contributions") -> "Contributions":
        difference: dict[int, float] = {}
        for own, rival, sign in ((self, other, 1), (other, self, -1)):
            if len(own.rare):
                difference |= dict(zip(own.rare, sign * (own.of_rare - rival._at(own.rare, own.of_rare)), strict=True))
        rare = np.array(sorted(difference), np.int64)
        return Contributions(
            self.count, self.of_sample - other.of_sample, rare, np.array([difference[p] for p in rare])
        )

    @property
    def variance(self) -> float:
        """The variance of the sum over all the points. Each ordinary point of the sample stands for its share."""
        ordinary = self._of_ordinary()
        if len(ordinary) < 2:
            return 0.0
        n_ordinary = self.count - len(self.rare)
        mean = (n_ordinary * ordinary.mean() + self.of_rare.sum()) / self.count
        of_ordinary = ordinary.var(ddof=1) + (ordinary.mean() - mean) ** 2
        return float(n_ordinary * of_ordinary + np.square(self.of_rare - mean).sum())


@dataclass(frozen=True, eq=False)
class Influence:
    """What the two kinds of independent points add to K."""

    evaluated: Contributions  # evaluation points, each with its own concept if it has one
    others: Contributions  # concepts whose points are not evaluation points

    def __sub__(self, other: "Influence") -> "Influence":
        """Return the influence on the difference of two runs on the same points."""
        return Influence(self.evaluated - other.evaluated, self.others - other.others)

    @property
    def standard_error(self) -> float:
        return math.sqrt(self.evaluated.variance + self.others.variance)


def _sum_squares(job: Stripes, numbers: range, columns: np.ndarray, vectors: Path, weights: np.ndarray) -> np.ndarray:
    """Return `Backend.sum_by_class` at those of the ascending `columns` that lie in some stripes, and 0 elsewhere."""
    problem, wanted = job.store.manifest.problem, job.holding(columns, numbers)
    n, rows = problem.n_concepts, np.arange(problem.n_concepts)

    def pack(number: int) -> Packed:
        if problem.n_classes <= n:
            return job.pack(number, rows, columns)
        # A point gets at most N of the classes, so its labels are numbered afresh, by their first place once sorted.
        labels = np.concatenate(list(job.read(number, rows, columns)))
        places = [np.searchsorted(np.sort(column), column) for column in labels.T]
        return job.backend.pack_stripe([np.array(places, label_dtype(n)).T], labels.shape, n)

    squares = np.zeros(len(columns))
    if wanted:
        are_here = np.isin(columns // job.store.manifest.blocks.stripe, wanted)
        # The file is mapped, so that the threads of a process share it.
        squares[are_here] = job.backend.sum_by_class(job.load_ahead(pack, wanted), np.load(vectors, "r"), weights)
    return squares


def _sample(count: int) -> np.ndarray:
    """Return the positions of the uniform sample. Every run on the same points has it, so their influences pair up."""
    return np.sort(np.random.default_rng(0).permutation(count)[:SAMPLE])


def _outliers(values: np.ndarray) -> np.ndarray:
    """Return the ascending positions of the values that lie far from the others, if the sample is not of them all."""
    if len(values) <= SAMPLE:
        return np.empty(0, int)
    distances = np.abs(values - np.median(values))
    farthest = np.argsort(distances)[-MOST_RARE:]
    return np.sort(farthest[distances[farthest] > RARE_FROM * values.std()])


def _disagreement(job: Stripes, numbers: range) -> np.ndarray:
    """Return the share of pairs of concepts that disagree at each point of some stripes, from a few concepts."""
    problem = job.store.manifest.problem
    bands = spans(problem.n_concepts, job.store.manifest.blocks.band)
    chosen = [bands[at] for at in np.linspace(0, len(bands) - 1, SCOUTED_BANDS).astype(int)]
    rng = np.random.default_rng(0)
    rows = np.unique([rng.integers(band.start, band.stop, SCOUTED_ROWS) for band in chosen])
    order, columns, found = rng.permutation(len(rows)), np.arange(problem.n_points), np.zeros(problem.n_points)
    for number in numbers:
        some = np.concatenate(list(job.read(number, rows, columns)))[order]
        found[job.spans[number]] = (some != np.roll(some, 1, axis=0)).mean(axis=0)
    return found


def solve_influence(engine: Engine, store: RunStore, key: str, on_progress: OnProgress) -> None:
    """Store the influences under `key`."""
    problem, view, records = store.manifest.problem, LabelView(store), SolverRecords.of(store, key)
    n, m = view.shape
    evaluated = np.empty(0, int) if problem.has_eval_data else store.array("eval_indices").read()
    others = np.setdiff1d(np.arange(n), evaluated)
    saved = records.load(LOGARITHM)
    if saved is None or "rows" not in saved:
        saved = _influence_of_concepts(engine, store, key, evaluated, others)
        records.save(LOGARITHM, saved)
    rare, rare_others, a = saved["rare_evaluated"], saved["rare_others"], np.zeros(n)
    a[saved["rows"]] = saved["a"]
    vectors = write_array(engine.hold(), saved.pop("vectors"))
    columns, b = np.union1d(_sample(m), rare), np.zeros(m)
    advance = count_progress(on_progress, "influence", len(columns))
    try:
        work = functools.partial(_sum_squares, columns=columns, vectors=vectors, weights=saved["weights"])
        b[columns] = saved["level"] + sum(engine.labels.spread(work)) / n
    finally:
        vectors.unlink(missing_ok=True)
    advance(len(columns))
    of_evaluated = b / m + (a[evaluated] / n if len(evaluated) else 0)
    arrays: dict[str, np.ndarray] = {}
    for kind, values, positions in (("evaluated", of_evaluated, rare), ("others", a[others] / n, rare_others)):
        arrays |= {
            f"of_{kind}": values[_sample(len(values))],
            f"rare_{kind}": positions,
            f"of_rare_{kind}": values[positions],
        }
    records.save(RESULT, arrays, n_evaluated=m, n_others=len(others))


def _influence_of_concepts(
    engine: Engine, store: RunStore, key: str, evaluated: np.ndarray, others: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the arrays of the checkpoint: the rare points, `a` at them and at the sample, and the logarithm."""
    m = store.manifest.problem.n_points
    rare = {
        "rare_evaluated": _outliers(sum(engine.labels.spread(_disagreement), np.zeros(m)))
        if m > SAMPLE
        else np.empty(0, int)
    }
    rare["rare_others"] = np.empty(0, int)

    def choose_rows(shares: np.ndarray) -> np.ndarray:
        rare["rare_evaluated"] = np.union1d(rare["rare_evaluated"], _outliers(shares[evaluated]))
        rare["rare_others"] = _outliers(shares[others])
        own = evaluated[np.union1d(_sample(m), rare["rare_evaluated"])] if len(evaluated) else evaluated
        return np.union1d(own, others[np.union1d(_sample(len(others)), rare["rare_others"])])

    rows, a, logarithm = engine.influence(Matrix(LabelView(store)), choose_rows, key)
    of_logarithm = {"vectors": logarithm.vectors, "weights": logarithm.weights, "level": np.array([logarithm.level])}
    return {"rows": rows, "a": a, **rare, **of_logarithm}


def load_influence(records: Records) -> Influence | None:
    document, arrays = records.document(RESULT), records.load(RESULT)
    if document is None or arrays is None:
        return None

    def contributions(kind: str) -> Contributions:
        rare, of_rare = arrays.get(f"rare_{kind}", np.empty(0, int)), arrays.get(f"of_rare_{kind}", np.empty(0))
        return Contributions(document[f"n_{kind}"], arrays[f"of_{kind}"], rare, of_rare)

    return Influence(contributions("evaluated"), contributions("others"))
