"""How well capacity ranks networks by another number, such as their generalisation gap."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np

from concap_scale.analysis.differences import Z_95
from concap_scale.analysis.groups import members
from concap_scale.tables import Cell, Table, with_nulls

TAU_COLUMNS = ("Kendall's tau", "95% low", "95% high", "p")


@dataclass(frozen=True)
class RankCorrelation:
    """Kendall's tau-b. It is None where either side has fewer than two different values.

    Attributes:
        count: The number of networks that have both values.
        tau: From -1, for opposite orders, to 1, for the same order.
        interval: Its 95% interval, if the networks are independent draws.
        p_value: The two-sided p-value of no association.
    """

    count: int
    tau: float | None = None
    interval: tuple[float, float] | None = None
    p_value: float | None = None

    def __str__(self) -> str:
        if self.interval is None:
            return "undefined"
        return f"{self.tau:z.2f} (95%: {self.interval[0]:z.2f} to {self.interval[1]:z.2f})"

    def cells(self) -> tuple[Cell, ...]:
        """The count, and then the `TAU_COLUMNS`."""
        return self.count, self.tau, *(self.interval or (None, None)), self.p_value


def _score_interval(tau: float, count: int) -> tuple[float, float]:
    """Every t with |tau - t| <= z sqrt(v (1 - t^2)), where v is the variance of tau under independence.

    As with Wilson's interval for a proportion, a few networks in perfect order still leave a wide interval.
    """
    k = Z_95**2 * 2 * (2 * count + 5) / (9 * count * (count - 1))
    continuity = 1 / math.comb(count, 2)

    def lowest(observed: float) -> float:
        corrected = max(-1.0, observed - continuity)
        return max(-1.0, (corrected - math.sqrt(k * (1 + k - corrected**2))) / (1 + k))

    return min(tau, lowest(tau)), max(tau, -lowest(-tau))


def kendall(first: Sequence[float] | np.ndarray, second: Sequence[float] | np.ndarray) -> RankCorrelation:
    """The rank correlation of two numbers for each network. A network with a NaN is left out."""
    from scipy.stats import kendalltau

    pairs = np.array([first, second], float)
    x, y = pairs[:, ~np.isnan(pairs).any(axis=0)]
    if min(len(set(x)), len(set(y))) < 2:
        return RankCorrelation(len(x))
    tau, p_value = map(float, kendalltau(x, y))
    return RankCorrelation(len(x), tau, _score_interval(tau, len(x)), p_value)


@dataclass(frozen=True, eq=False)
class Against:
    """The capacities of R runs, set against one other number.

    Attributes:
        metric: The name of that number.
        values: Its value for each run, or NaN where a run has none.
        capacity: Each run's capacity in bits.
        groups: Each run's group, if there are groups.
    """

    metric: str
    values: np.ndarray
    capacity: np.ndarray
    groups: tuple[str, ...] | None = None

    @cached_property
    def overall(self) -> RankCorrelation:
        """The correlation among all the runs."""
        return kendall(self.capacity, self.values)

    @property
    def tau(self) -> float | None:
        """Kendall's tau-b among all the runs."""
        return self.overall.tau

    @property
    def within(self) -> dict[str, RankCorrelation]:
        """The correlation within each group. Where it is well below `tau`, the groups explain much of that."""
        groups = members(self.groups or ())
        return {group: kendall(self.capacity[rows], self.values[rows]) for group, rows in groups.items()}

    def table(self) -> Table:
        """A row for all the runs, and one for each group."""
        rows = [(among, *found.cells()) for among, found in [("all runs", self.overall), *self.within.items()]]
        return Table("against", (f"capacity against {self.metric}", "runs", *TAU_COLUMNS), rows, "z.3f")

    def to_dict(self) -> dict[str, Any]:
        """What `concap compare --json` prints under `against`."""
        within = {group: asdict(found) for group, found in self.within.items()}
        return {"metric": self.metric, "values": with_nulls(self.values), **asdict(self.overall), "within": within}
