"""The capacity on all N points, from N concepts judged on a random sample of M of them.

Halving the sample twice shows what a doubling adds, and how quickly that gain is dying away.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from concap_scale.spectrum.interface import Estimate
from concap_scale.spectrum.quadrature import student

PART_TOL = 0.05  # bits: enough for a gain per doubling, since the middle of an interval is off by far less
FEWEST_TO_EXTRAPOLATE = 256
LARGEST_RATIO = 0.95  # of one doubling's gain to the one before: nearer 1, the gains show no sign of ending
USUAL_SPREAD = 0.9  # bits: of what single evaluation points add to K; 0.5 to 1.3 in the networks that were checked
CHECKED_UP_TO = 30  # N / M, by the benchmark part `extrapolation`
HALVES, QUARTERS = ("half0", "half1"), ("quarter0", "quarter1", "quarter2", "quarter3")


@dataclass(frozen=True)
class Extrapolation:
    """The capacity on all points with its 95% interval, or None for both. The note says which, in a sentence."""

    bits: float | None
    interval: tuple[float, float] | None
    note: str


def column_parts(n_points: int) -> dict[str, np.ndarray]:
    """Return the ascending columns of each part to solve, by name, or no parts if the points are too few.

    The parts are random, since those of sorted data would be unlike a sample. The order comes from a hash (SplitMix64)
    and not from a generator, since stored results depend on it.
    """
    if n_points < FEWEST_TO_EXTRAPOLATE:
        return {}
    keys = np.arange(1, n_points + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        keys = (keys ^ (keys >> np.uint64(shift))) * np.uint64(factor)
    order = np.argsort(keys)
    return {
        name: np.sort(order[k * n_points // len(names) : (k + 1) * n_points // len(names)])
        for names in (HALVES, QUARTERS)
        for k, name in enumerate(names)
    }


def extrapolate(whole: Estimate, parts: Mapping[str, Estimate], n_concepts: int, n_points: int) -> Extrapolation:
    """Estimate the capacity on all points from the entropies of the sample and of its `column_parts`.

    The parts are solved to `PART_TOL`, and all with the seed of the whole.
    """
    too_few = f"{n_points:,} evaluation points are too few to extrapolate to all {n_concepts:,}"
    if n_points < FEWEST_TO_EXTRAPOLATE:
        return Extrapolation(None, None, f"{too_few}: it takes at least {FEWEST_TO_EXTRAPOLATE}.")
    halves, quarters = (np.array([parts[name].bits for name in names]) for names in (HALVES, QUARTERS))
    gain, gain_before = whole.bits - float(halves.mean()), float(halves.mean() - quarters.mean())
    # The middle of a solver's interval is seldom off by more than a quarter of its half-width.
    error = max(estimate.half_width for estimate in (whole, *(parts[name] for name in HALVES + QUARTERS))) / 4
    # A kind of point that a sample misses more often than 1 time in 50 makes up at most 4 in M, and each of them would
    # add an eigenvalue of about 1 / 2M. A sample can also catch too many of them, which costs it less.
    unseen = 4 * math.log2(n_points) / (2 * n_points) * (1 - n_points / n_concepts)
    if gain - error > max(LARGEST_RATIO * (max(gain_before, 0) + error), unseen):
        return Extrapolation(
            None,
            None,
            f"{too_few}: the last two doublings of the points added {gain_before:.2f} and {gain:.2f} bits, so the "
            "capacity is not yet levelling off. Use more points.",
        )
    # From here on each gain is at least half the one before, and at most the present ratio of it.
    ratio = min(max(gain / gain_before, 0.5), 1.0) if gain_before > 0 else 1.0
    doublings, gain = math.log2(n_concepts / n_points), max(gain, 0.0)
    least, most = _sum_of_gains(0.5, doublings), _sum_of_gains(ratio, doublings)
    # The ratio falls slowly, so the truth lies in the upper part of that range.
    growth, reach = least + 2 * (most - least) / 3, (most - least) / 3
    luck = _estimate_luck(quarters, n_points) * math.sqrt(1 - n_points / n_concepts)
    half_width = math.hypot(luck, gain * reach, error * growth, whole.half_width)
    bits = whole.bits + gain * growth
    interval = bits - math.hypot(half_width, unseen / 2), bits + math.hypot(half_width, unseen)
    found = Estimate(bits, interval, True).within(0.0, math.log2(n_concepts))
    note = (
        f"On all {n_concepts:,} points the capacity would be {found.bits:.2f} bits ({found.interval[0]:.2f} to "
        f"{found.interval[1]:.2f}). That is extrapolated from {n_points:,} of them, not measured."
    )
    caveat = beyond_checked_range(n_concepts, n_points)
    return Extrapolation(found.bits, found.interval, f"{note} {caveat}" if caveat else note)


def beyond_checked_range(n_concepts: int, n_points: int) -> str | None:
    """Return a caveat if the sample is a smaller share of the points than any that was checked."""
    if n_concepts <= (CHECKED_UP_TO + 0.5) * n_points:
        return None
    return (
        f"The sample is 1 in {n_concepts / n_points:,.0f}, beyond the range that was checked (up to 1 in "
        f"{CHECKED_UP_TO}), so the interval extrapolated from it may hold less often than it should."
    )


def _estimate_luck(quarters: np.ndarray, n_points: int) -> float:
    """Return half the 95% range of K over samples of the points. The mean of the quarters varies as the whole does.

    Four values can agree by chance, so their spread is raised to the usual one, or to less where K itself is small.
    """
    least = min(USUAL_SPREAD, float(quarters.mean()) / 4) / math.sqrt(n_points)
    return student(len(quarters) - 1) * max(float(quarters.std(ddof=1)) / 2, least)


def _sum_of_gains(ratio: float, doublings: float) -> float:
    """Return `ratio + ratio ** 2 + ...` over a number of doublings that need not be whole."""
    return doublings if ratio > 1 - 1e-9 else ratio * (1 - ratio**doublings) / (1 - ratio)
