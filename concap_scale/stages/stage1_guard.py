"""Checks every band of labels against the definition in float64, whichever backend computed them."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from concap_scale.errors import Doubt

CHECKED, DIFFERED, LOST = range(3)  # the columns of a record of checks, which has a row for each concept

FEWEST_LABELS, FEWEST_CONCEPTS = 2048, 4  # of a run are checked, however small it is
POINTS_PER_ROW = 32  # at least, to repay converting the concept to float64
STRETCH = 1024  # features are converted at a time, so that they stay in the cache

NORMAL_SHARE = 1e-5  # of the labels may be so nearly tied that float32 and float64 differ
CHANCE = 1e-6  # that a run with that share is doubted

ROUNDING = 4 * float(np.finfo(np.float32).eps)  # of a network's outputs and gradients, relative to their size
UNRESOLVED_SHARE = 0.25  # of a concept's labels are within that rounding of a tie, for it to count as lost
NEAR_TIE = 1e-4  # of a concept's usual lead: below this, its own point may go either way
MAX_NAMED = 5


# Given some rows of a batch and (m, D) points, it returns their (rows, classes, m) scores in float64.
Definition = Callable[[np.ndarray, np.ndarray], np.ndarray]


class Effort(NamedTuple):
    """The guard checks one label in so many, and takes them from at most one concept in so many."""

    labels: int
    concepts: int


# In float64 a label costs five to ten times what it does in the kernel. The check runs on the host, so on a GPU it
# costs far more, and each concept that it takes must cross the bus.
EFFORT = {"cpu": Effort(1024, 16), "cuda": Effort(16_384, 256)}


def score_in_float64(weights: np.ndarray, bias: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the (B, U, m) scores that (B, U, D) concepts give (m, D) points."""
    rows = weights.reshape(-1, weights.shape[2])
    products = np.zeros((len(rows), len(points)))
    for start in range(0, rows.shape[1], STRETCH):
        some = slice(start, start + STRETCH)
        products += rows[:, some].astype(float) @ points[:, some].astype(float).T
    return products.reshape(*bias.shape, len(points)) + bias[:, :, None]


def with_rival(scores: np.ndarray) -> np.ndarray:
    """Return the scores by class, along axis 1. A single output competes with the constant 0."""
    return np.concatenate([np.zeros_like(scores), scores], axis=1) if scores.shape[1] == 1 else scores


class Guard:
    """Holds some evaluation points as they are stored, so that nothing is shared with the route that it checks.

    Args:
        columns: Their columns in the label matrix.
        points: Their (len(columns), D) values.
        shape: That of the label matrix.
        effort: How much of it to check.
    """

    def __init__(self, columns: np.ndarray, points: np.ndarray, shape: tuple[int, int], effort: Effort) -> None:
        self.columns, self.points, self._n_concepts = columns, points, shape[0]
        wanted = max(FEWEST_LABELS, math.prod(shape) // effort.labels)
        self._n_checked = max(FEWEST_CONCEPTS, min(shape[0] // effort.concepts, wanted // POINTS_PER_ROW))
        self._n_points = min(len(points), math.ceil(wanted / self._n_checked))

    def compare(self, rows: slice, labels: np.ndarray, definition: Definition) -> np.ndarray:
        """Check a batch's share of the run's sample of labels. Return its (B, 3) record, with no row marked lost."""
        checks = np.zeros((len(labels), 3), np.uint16)
        before, after = (end * self._n_checked // self._n_concepts for end in (rows.start, rows.stop))
        if after > before:
            rng = np.random.default_rng(rows.start)
            chosen = rng.permutation(len(labels))[: after - before]
            some = rng.permutation(len(self.points))[: self._n_points]
            expected = definition(chosen, self.points[some]).argmax(axis=1)
            checks[chosen, CHECKED] = len(some)
            checks[chosen, DIFFERED] = (labels[np.ix_(chosen, self.columns[some])] != expected).sum(axis=1)
        return checks

    def lost(
        self,
        at_centre: np.ndarray,
        climb: np.ndarray,
        predicted: np.ndarray,
        labelled: np.ndarray,
        definition: Definition,
    ) -> np.ndarray:
        """Say which tangents float32 has lost.

        A tangent's score at x is `f(x_i) + J (x - x_i)`. Both terms were rounded to float32, and far from the other
        points they are large and cancel. The stored concept is then wrong itself, which `compare` cannot see.

        Args:
            at_centre: The (B, classes) scores at the centre of the evaluation points.
            climb: What they gain from there to each tangent's own point.
            predicted: The class of that point by the network.
            labelled: Its class in the labels.
            definition: It is asked only for the few rows that need a closer look.
        """
        with np.errstate(over="ignore", invalid="ignore"):
            at_own = at_centre + climb
            noise = ROUNDING * (abs(at_own) + abs(climb))
            lead, blur = _leads(at_centre[:, :, None], noise)
        lost = ~np.isfinite(noise).all(axis=1)
        doubted = np.flatnonzero(~lost & ((lead <= 100 * blur)[:, 0] | (predicted != labelled)))
        if len(doubted):
            sample = self.points[:: max(1, len(self.points) // POINTS_PER_ROW)]
            lead, blur = _leads(definition(doubted, sample), noise[doubted])
            unresolved = (lead > 0) & (lead < blur)  # an exact tie is resolved: it goes to the first class
            gaps = abs(at_own[doubted, predicted[doubted]] - at_own[doubted, labelled[doubted]])
            lost[doubted] = (gaps > NEAR_TIE * np.median(lead, axis=1)) | (unresolved.mean(axis=1) > UNRESOLVED_SHARE)
        return lost


def _leads(scores: np.ndarray, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the lead of the best of (B, classes, m) scores over the second, and the sum of their noise."""
    two = np.argpartition(scores, -2, axis=1)[:, -2:]
    best = np.take_along_axis(scores, two, axis=1)
    return best[:, 1] - best[:, 0], np.take_along_axis(noise[:, :, None], two, axis=1).sum(axis=1)


def share_differing(checks: np.ndarray) -> float | None:
    """Return the share of the checked labels that differed from the definition, or None if none were checked."""
    checked = int(checks[:, CHECKED].sum())
    return int(checks[:, DIFFERED].sum()) / checked if checked else None


def bits_at_stake(share: float, n_concepts: int) -> float:
    """Return how far the capacity can move when this share of the labels, at random, is wrong.

    An agreement of two concepts involves two labels, so a share `q = 1 - (1 - share)^2` of them is replaced, and
    the density matrix becomes `(1 - q) rho + q sigma`. The entropy of that mixture is within `h(q) + q log2 N` of
    the entropy of rho, whatever sigma is. Here h is the binary entropy.
    """
    q = 1 - (1 - share) ** 2
    return sum(-p * math.log2(p) for p in (q, 1 - q) if p > 0) + q * math.log2(n_concepts)


def _beyond_chance(differed: int, checked: int) -> bool:
    """Whether Chernoff's bound on so many differences at the normal rate is under CHANCE."""
    expected = NORMAL_SHARE * checked
    return differed > expected and differed * (1 + math.log(expected / differed)) - expected < math.log(CHANCE)


def faults_of_checks(checks: np.ndarray, rows_in_data: np.ndarray, n_concepts: int, tol: float) -> list[Doubt]:
    """List what the (N, 3) record of a run says against its capacity. `rows_in_data` has each concept's row."""
    messages = []
    lost = rows_in_data[checks[:, LOST] > 0]
    if bits_at_stake(len(lost) / n_concepts, n_concepts) > tol:
        named = ", ".join(map(str, lost[:MAX_NAMED]))
        more = f" and {len(lost) - MAX_NAMED:,} more" if len(lost) > MAX_NAMED else ""
        subject = f"concept at row {named}" if len(lost) == 1 else f"concepts at rows {named}{more}"
        text = (
            f"float32 cannot resolve the {subject} of the data (counting from 0): the network's outputs there are "
            "too large beside the differences that decide the labels. The capacity depends on that rounding. Look "
            "for a huge value in the data, such as a code for a missing one, or a large constant in the outputs."
        )
        messages.append(Doubt("float32_resolution", text))
    checked, differed = (int(checks[:, column].sum()) for column in (CHECKED, DIFFERED))
    bits = bits_at_stake(differed / checked, n_concepts) if _beyond_chance(differed, checked) else 0.0
    if bits > tol:
        text = (
            f"{differed:,} of {checked:,} sampled labels ({100 * differed / checked:.2g}%) differ from the definition "
            f"in float64. That could move the capacity by up to {bits:.2g} bits, which its interval leaves out, and "
            f"the tolerance is {tol:g}. Look for huge values in the data, or outputs that are tied to within float32 "
            "rounding. If there are none, run `concap doctor` to test the kernels on this machine."
        )
        messages.append(Doubt("labels_differ", text))
    return messages
