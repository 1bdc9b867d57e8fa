"""Differences between groups of replicates, with 95% intervals and Holm's correction."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from concap_scale.analysis.groups import members
from concap_scale.runs.result import Result
from concap_scale.tables import Cell, Table

CONFIDENCE, Z_95 = 0.95, 1.959964
DIFFERENCE_COLUMNS = ("difference", "95% low", "95% high", "verdict", "p, Holm")


@dataclass(frozen=True)
class Difference:
    """The mean capacity or separation of `first` less that of `second`, in bits.

    Attributes:
        first, second: The names of the two groups, or in a sweep those of the two runs.
        bits: The difference of their means.
        interval: Its 95% interval by Student's t, or None if the replicates are too few to show any spread.
        counts: The number of replicates on each side.
        paired: Whether the replicates were taken in pairs. If not, the interval is Welch's.
        numerical_half_width: How far the solver's own error could move `bits`.
        quantity: "capacity" or "separation".
        p_value: The two-sided p-value of the test that goes with `interval`.
        holm_p_value: That value with Holm's correction for all the tests that were made with this one.
    """

    first: str
    second: str
    bits: float
    interval: tuple[float, float] | None
    counts: tuple[int, int]
    paired: bool
    numerical_half_width: float
    quantity: str = "capacity"
    p_value: float | None = None
    holm_p_value: float | None = None

    @property
    def is_clear(self) -> bool:
        """Whether neither chance, over all the tests, nor the solver's error can account for the difference."""
        if self.interval is None or abs(self.bits) <= self.numerical_half_width:
            return False
        if self.holm_p_value is not None:
            return self.holm_p_value < 1 - CONFIDENCE
        return not self.interval[0] <= 0 <= self.interval[1]

    @property
    def verdict(self) -> str:
        """The conclusion in a few words."""
        if self.interval is None:
            return "too few to tell" if min(self.counts) < 2 else "no spread to judge by"
        return ("higher" if self.bits > 0 else "lower") if self.is_clear else "no clear difference"

    def cells(self) -> tuple[Cell, ...]:
        """The two names, and then the `DIFFERENCE_COLUMNS`."""
        return self.first, self.second, self.bits, *(self.interval or (None, None)), self.verdict, self.holm_p_value

    def to_dict(self) -> dict[str, Any]:
        """The fields and the verdict, for JSON."""
        return asdict(self) | {"verdict": self.verdict}


def _error_of_mean(*samples: np.ndarray) -> tuple[float, float] | None:
    """The standard error and degrees of freedom of a sample's mean, or of the difference of two independent means."""
    if min(map(len, samples)) < 2 or not any(np.ptp(sample) for sample in samples):
        return None
    variances = [np.var(sample, ddof=1) / len(sample) for sample in samples]
    # These are Welch and Satterthwaite's degrees of freedom, which for one sample are its size less one.
    freedom = sum(variances) ** 2 / sum(v**2 / (len(s) - 1) for v, s in zip(variances, samples, strict=True))
    return math.sqrt(sum(variances)), freedom


def half_width_of_mean(*samples: np.ndarray) -> float | None:
    """Return the 95% half-width of one sample's mean, or of the difference of two independent samples' means."""
    from scipy.special import stdtrit

    if (found := _error_of_mean(*samples)) is None:
        return None
    error, freedom = found
    return float(stdtrit(freedom, (1 + CONFIDENCE) / 2)) * error


def difference(names: tuple[str, str], a: np.ndarray, b: np.ndarray, numerical: float, paired: bool) -> Difference:
    from scipy.special import stdtr

    bits, samples = float(a.mean() - b.mean()), [a - b] if paired else [a, b]
    untested = Difference(*names, bits, None, (len(a), len(b)), paired, float(numerical))
    spread, half = _error_of_mean(*samples), half_width_of_mean(*samples)
    if spread is None or half is None:
        return untested
    error, freedom = spread
    return replace(untested, interval=(bits - half, bits + half), p_value=float(2 * stdtr(freedom, -abs(bits) / error)))


def with_holm(family: Sequence[Difference]) -> list[Difference]:
    """Correct the p-values, so that the chance of any false verdict in the family is at most one in twenty."""
    tested = sorted((one.p_value, position) for position, one in enumerate(family) if one.p_value is not None)
    corrected, highest = list(family), 0.0
    for rank, (p_value, position) in enumerate(tested):
        highest = max(highest, (len(tested) - rank) * p_value)
        corrected[position] = replace(family[position], holm_p_value=min(1.0, highest))
    return corrected


def separations(results: Sequence[Result | None]) -> np.ndarray | None:
    """(2, R): each run's separation and its numerical half-width, if every run has one."""
    found = [(r.separation, np.ptp(r.separation_interval) / 2) for r in results if r and r.separation_interval]
    return np.array(found).T if len(found) == len(results) else None


def between_groups(
    groups: Sequence[str], bits: np.ndarray, half_width: np.ndarray, paired: bool, separation: np.ndarray | None = None
) -> list[Difference]:
    """Test each group against every later one, in capacity and then in separation. The arrays have an entry per run."""
    quantities = {"capacity": (bits, half_width)}
    if separation is not None:
        quantities["separation"] = (separation[0], separation[1])
    family = []
    for quantity, (values, numerical) in quantities.items():
        for (first, a), (second, b) in itertools.combinations(members(groups).items(), 2):
            found = difference((first, second), values[a], values[b], numerical[a].mean() + numerical[b].mean(), paired)
            family.append(replace(found, quantity=quantity))
    return with_holm(family)


def difference_table(found: Sequence[Difference]) -> Table:
    rows = [(*one.cells(), one.quantity) for one in found]
    return Table("differences", ("group", "less group", *DIFFERENCE_COLUMNS, "quantity"), rows)
