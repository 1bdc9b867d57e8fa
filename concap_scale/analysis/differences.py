"""Differences of mean capacity, with 95% intervals over replicates."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from concap_scale.errors import InputError
from concap_scale.output.tables import Table

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Difference:
    """The mean capacity of `first` less that of `second`, in bits.

    Attributes:
        first, second: The names of the two groups, or in a sweep those of the two runs.
        bits: The difference of their means.
        interval: Its 95% interval by Student's t, or None if the replicates are too few to show any spread.
        counts: The number of replicates on each side.
        paired: Whether the replicates were taken in pairs. If not, the interval is Welch's.
        numerical_half_width: How far the solver's own error could move `bits`.
    """

    first: str
    second: str
    bits: float
    interval: tuple[float, float] | None
    counts: tuple[int, int]
    paired: bool
    numerical_half_width: float

    @property
    def is_clear(self) -> bool:
        """Whether neither the spread over replicates nor the solver's error can account for the difference."""
        if self.interval is None or abs(self.bits) <= self.numerical_half_width:
            return False
        return not self.interval[0] <= 0 <= self.interval[1]

    @property
    def verdict(self) -> str:
        """The conclusion in a few words."""
        if self.interval is None:
            return "too few to tell" if min(self.counts) < 2 else "no spread to judge by"
        return ("higher" if self.bits > 0 else "lower") if self.is_clear else "no clear difference"

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"verdict": self.verdict}


def half_width_of_mean(*samples: np.ndarray) -> float | None:
    """Return the 95% half-width of one sample's mean, or of the difference of two independent samples' means."""
    from scipy.special import stdtrit

    if min(map(len, samples)) < 2 or not any(np.ptp(sample) for sample in samples):
        return None
    variances = [np.var(sample, ddof=1) / len(sample) for sample in samples]
    # These are Welch and Satterthwaite's degrees of freedom, which for one sample are its size less one.
    freedom = sum(variances) ** 2 / sum(v**2 / (len(s) - 1) for v, s in zip(variances, samples, strict=True))
    return float(stdtrit(freedom, (1 + CONFIDENCE) / 2)) * math.sqrt(sum(variances))


def difference(names: tuple[str, str], a: np.ndarray, b: np.ndarray, numerical: float, paired: bool) -> Difference:
    bits, half = float(a.mean() - b.mean()), half_width_of_mean(a - b) if paired else half_width_of_mean(a, b)
    interval = None if half is None else (bits - half, bits + half)
    return Difference(*names, bits, interval, (len(a), len(b)), paired, float(numerical))


def members(groups: Sequence[str]) -> dict[str, list[int]]:
    """List the positions that each group holds, with the groups in the order of their first appearance."""
    return {group: [i for i, other in enumerate(groups) if other == group] for group in groups}


def check_pairing(groups: Sequence[str] | None) -> None:
    sizes = {group: len(rows) for group, rows in members(groups or ()).items()}
    if len(sizes) < 2:
        raise InputError("--paired needs two groups or more. Give --group once for each run.")
    if len(set(sizes.values())) > 1:
        raise InputError(
            "--paired matches each group's first run with the others' first, and so on, but the groups have "
            f"{', '.join(f'{size} ({group})' for group, size in sizes.items())} runs. Make them equal, or leave it out."
        )


def between_groups(groups: Sequence[str], bits: np.ndarray, half_width: np.ndarray, paired: bool) -> list[Difference]:
    """Set each group against every later one. `bits` and the numerical `half_width` have an entry per run."""
    return [
        difference((first, second), bits[a], bits[b], half_width[a].mean() + half_width[b].mean(), paired)
        for (first, a), (second, b) in itertools.combinations(members(groups).items(), 2)
    ]


def difference_cells(found: Difference) -> tuple[Any, ...]:
    return found.first, found.second, found.bits, *(found.interval or (None, None)), found.verdict


DIFFERENCE_COLUMNS = ("difference", "95% low", "95% high", "verdict")


def difference_table(found: Sequence[Difference]) -> Table:
    return Table("differences", ("group", "less group", *DIFFERENCE_COLUMNS), [difference_cells(one) for one in found])
