"""Kendall's tau with its interval, the difference of two taus, and tau along one axis of a grid."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from concap_scale.analysis.groups import Z_95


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


def _find_interval(tau: float, count: int) -> tuple[float, float]:
    """Return the range of the t with |tau - t| <= z sqrt(v (1 - t^2)), where v is tau's variance under independence.

    As with Wilson's interval for a proportion, a few networks in perfect order still leave a wide interval.
    """
    k = Z_95**2 * 2 * (2 * count + 5) / (9 * count * (count - 1))
    continuity = 1 / math.comb(count, 2)

    def lowest(observed: float) -> float:
        corrected = max(-1.0, observed - continuity)
        return max(-1.0, (corrected - math.sqrt(k * (1 + k - corrected**2))) / (1 + k))

    return min(tau, lowest(tau)), max(tau, -lowest(-tau))


def kendall(first: Sequence[float] | np.ndarray, second: Sequence[float] | np.ndarray) -> RankCorrelation:
    """Return the rank correlation of two numbers for each network. A network with a NaN is left out."""
    from scipy.stats import kendalltau

    pairs = np.array([first, second], float)
    x, y = pairs[:, ~np.isnan(pairs).any(axis=0)]
    if min(len(set(x)), len(set(y))) < 2:
        return RankCorrelation(len(x))
    tau, p_value = map(float, kendalltau(x, y))
    return RankCorrelation(len(x), tau, _find_interval(tau, len(x)), p_value)


def subtract_taus(
    first: np.ndarray, second: np.ndarray, metric: np.ndarray
) -> tuple[float, tuple[float, float]] | tuple[None, None]:
    """Return the tau of `first` with the metric less that of `second`, and its 95% interval.

    Both are taken on the networks that have all three values. The two taus' own intervals are combined as in Zou
    (2007), by the correlation of the two estimates. A bootstrap would give no width to a few networks in perfect order.
    """
    columns = np.array([first, second, metric])
    columns = columns[:, ~np.isnan(columns).any(axis=0)]
    ours, theirs = (kendall(column, columns[2]) for column in columns[:2])
    if ours.tau is None or theirs.tau is None or ours.interval is None or theirs.interval is None:
        return None, None
    # Leaving a network out takes its concordances from each tau, so the jackknife's correlation is theirs.
    signs = np.sign(columns[:, :, None] - columns[:, None, :])
    concordances = (signs[:2] * signs[2]).sum(axis=2)
    correlation = np.corrcoef(concordances)[0, 1] if np.ptp(concordances, axis=1).all() else 0.0
    if correlation > 0:  # Among a few networks it is often near 1 by chance, which would leave the interval no width.
        correlation *= max(0.0, 1 - 3 / ours.count)

    def combine(one: float, other: float) -> float:
        return math.sqrt(max(0.0, one**2 + other**2 - 2 * correlation * one * other))

    difference = ours.tau - theirs.tau
    below = combine(ours.tau - ours.interval[0], theirs.interval[1] - theirs.tau)
    above = combine(ours.interval[1] - ours.tau, theirs.tau - theirs.interval[0])
    return difference, (difference - below, difference + above)


def average_known(taus: Sequence[float | None]) -> float | None:
    known = [tau for tau in taus if tau is not None]
    return fmean(known) if known else None


def list_sets_along(axis: str, settings: Mapping[str, Sequence[Hashable]]) -> list[list[int]]:
    """List the sets of networks that agree on every setting but `axis`, and do differ in that."""
    sets = defaultdict(list)
    for row in range(len(settings[axis])):
        sets[tuple(values[row] for name, values in settings.items() if name != axis)].append(row)
    return [rows for rows in sets.values() if len({settings[axis][row] for row in rows}) > 1]
