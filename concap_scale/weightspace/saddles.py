"""The saddle points for random labels.

First come the replica-symmetric ones, at r = 1 (the dominant volumes) and r -> 0 (all the volumes). Then comes one step
of symmetry breaking: its onset, the parity machine beyond it, and the storage capacity.
"""

from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations_with_replacement

import numpy as np
from scipy.special import bdtr, log_ndtr, ndtr

from concap_scale.weightspace.bayes import parity_transition
from concap_scale.weightspace.fields import (
    COMMITTEE_STEP,
    Fields,
    calibrated_weights,
    log_tails,
    make_fields,
    sample_fields,
    vote_of_others,
)
from concap_scale.weightspace.machine import Machine, check_load
from concap_scale.weightspace.numerics import (
    LN2,
    gaussian_rule,
    log_minimum,
    log_minimum_2d,
    log_normal_density,
    log_root,
    unit_rule,
)
from concap_scale.weightspace.perceptron import (
    MAX_ODDS,
    MIN_GAMMA,
    cell_count_entropy,
    dominant_size,
    inner_overlap,
    log_moment_at_zero,
)

MAX_GAMMA = 1e4
MAX_CAPACITY_COMMITTEE = 25


@dataclass(frozen=True)
class Saddle:
    """A solution at one r: G = (1/N) E ln sum_T V_T^r, and the size w and entropy of the volumes behind it."""

    g: float
    w: float | None
    entropy: float
    q: float | None
    q_star: float | None


def mitchison_durbin(machine: Machine, alpha: float) -> float:
    """Return the upper bound on N_R that holds for any decoder: Cover's count for each branch, over 2^P labels."""
    return cell_count_entropy(check_load(alpha) * machine.hidden) - alpha * LN2


@lru_cache
def symmetric_capacity(machine: Machine) -> float:
    """Return the load at which q -> 1: 1 / E[D^2], D the distance from Gaussian fields to output +1."""
    if machine.has_zero_overlap:
        return np.inf
    k = machine.hidden
    nodes, weights = unit_rule(96)
    reach = min(9, 20 / np.sqrt(k))
    x = reach * nodes
    # The chance that a unit with field -x is one of those that must cross 0.
    must_cross = 2 * ndtr(-x) if machine.is_parity else bdtr(machine.majority - 1, k - 1, ndtr(x))
    return float(1 / (k * reach * weights @ (x * x * np.exp(log_normal_density(x)) * must_cross)))


def load_at(machine: Machine, gamma: float) -> float:
    """Return the load whose r = 1 saddle has this gamma.

    The saddle equation gamma = alpha K E[g^2], g = d ln Z / da, is used after an integration by parts:
    as q -> 1, g jumps where two fields cross, and a trapezoid rule gets a jump right but not its square.
    """
    cases = make_fields(machine, gamma)
    return -(gamma**2) / ((1 + gamma) * machine.hidden * cases.mean(cases.a * cases.gradient()))


def dominant_at(machine: Machine, alpha: float, gamma: float) -> Saddle:
    cases = make_fields(machine, gamma)
    prior = (gamma - float(np.log1p(gamma))) / 2
    g = prior + alpha * cases.mean(cases.log_z)
    odds, size = dominant_size(cases.a, cases.aligned_mass(), alpha * machine.hidden, 1 - gamma)
    w = prior + size
    return Saddle(g, w, g - w, gamma / (1 + gamma), inner_overlap(gamma, odds))


def solve_dominant(machine: Machine, alpha: float) -> Saddle | None:
    """Return the saddle at r = 1, whose entropy is N_D; None where there is none."""
    if alpha >= symmetric_capacity(machine):
        return None
    if machine.has_zero_overlap:
        return dominant_at(machine, alpha, 0)
    gamma = log_root(lambda gamma: load_at(machine, gamma) - alpha, 1, MIN_GAMMA, MAX_GAMMA)
    if gamma == MAX_GAMMA:
        return None
    return dominant_at(machine, alpha, 0 if gamma == MIN_GAMMA else gamma)


def counting_terms(machine: Machine, gamma: float, mu: float) -> tuple[float, float]:
    """Return the two terms of G(0) = min {entropic + alpha energetic}."""
    entropic = float(np.log1p(mu) + mu * gamma / (1 + mu)) / 2
    return entropic, make_fields(machine, gamma, lambda a: log_moment_at_zero(a, mu)).log_trace()


def solve_numerous(machine: Machine, alpha: float) -> Saddle | None:
    """Return the saddle at r -> 0, whose entropy is N_R; None where there is none."""
    if alpha >= symmetric_capacity(machine):
        return None
    bound, branch_load = mitchison_durbin(machine, alpha), alpha * machine.hidden
    every_table = (machine.hidden - 1) * alpha * LN2
    deficit = every_table - bound
    if branch_load <= 2 or deficit < 1e-9:
        return Saddle(bound, None, bound, None, None)
    at_zero_overlap = Saddle(bound, None, bound, 0.0, 1.0)
    if machine.has_zero_overlap:
        return at_zero_overlap
    scale = min(deficit, 1)  # the minimum flattens out as the branch load falls to 2

    def excess(gamma: float, mu: float) -> float:
        entropic, energetic = counting_terms(machine, gamma, mu)
        return (entropic + alpha * energetic - bound) / scale

    gamma, _, least = log_minimum_2d(excess, (1, branch_load * (branch_load - 2)), (MAX_GAMMA, MAX_ODDS))
    if gamma > MAX_GAMMA / 2:
        return None
    if machine.is_parity and least > -1e-9:  # two units, still at q = 0
        return at_zero_overlap
    return Saddle(bound + scale * least, None, bound + scale * least, gamma / (1 + gamma), 1.0)


def committee_instability(machine: Machine, gamma: float) -> float:
    """Return sum_lk E[(d^2 ln Z / da_l da_k)^2]. Replica symmetry is stable while alpha times this is below 1."""
    cases = make_fields(machine, gamma)
    g = cases.gradient()
    diagonal = cases.mean((g * (cases.a + g)) ** 2)

    # Z is bilinear in two units' chances, so d^2 ln Z / da_1 da_2 = phi_1 phi_2 (T0 T2 - T1^2) / Z^2,
    # where Tj is the chance of output +1 when j of the two say +1.
    a, weights = gaussian_rule(gamma, COMMITTEE_STEP * (2 if machine.is_sampled else 1))
    log_p = log_ndtr(a)
    rows, log_t = vote_of_others(machine, gamma, a, weights, log_p - log_p[::-1], n_fixed=2)
    t0, t1, t2 = np.exp(log_t - log_t[2])[:, :, None]
    p, density = np.exp(log_p), np.exp(log_normal_density(a))
    off_diagonal = 0.0
    for weight, yes, no, phi in zip(weights, p, p[::-1], density, strict=True):
        z = yes * (p * t2 + p[::-1] * t1) + no * (p * t1 + p[::-1] * t0)
        mixed = (phi * density / z) * ((t0 * t2 - t1 * t1) / z)
        off_diagonal += weight * (rows @ mixed**2 @ weights)
    return machine.hidden * (diagonal + (machine.hidden - 1) * float(off_diagonal))


@dataclass(frozen=True)
class BrokenSaddle:
    """The parity machine's one-step solution: regions of overlap q1, at overlap 0 from each other."""

    alpha: float
    g: float
    n_d: float
    q1: float
    m: float
    q_star: float


@lru_cache
def find_onset(machine: Machine) -> tuple[float, float]:
    """Return alpha_RSB, and the gamma there: of q for a committee, of the new q1 for a parity machine."""
    if machine.is_parity:
        return parity_transition(machine)
    gamma = log_root(lambda g: load_at(machine, g) * committee_instability(machine, g) - 1, 1.5, 0.1, 20)
    return load_at(machine, gamma), gamma


def parity_gammas(machine: Machine) -> tuple[float, float]:
    """Return the range of q1 / (1 - q1) over which the one-step solution is followed."""
    first = max(find_onset(machine)[1], 0.02)
    return first, 1e4 * max(first, 10)


def solve_broken(machine: Machine, alpha: float) -> BrokenSaddle | None:
    """Return the one-step solution at this load, or None outside (alpha_RSB, alpha_c) and too near either end."""
    if not find_onset(machine)[0] < alpha < find_capacity(machine)[0]:
        return None
    low, high = parity_gammas(machine)
    gamma = log_root(lambda g: _stationary(machine, g, make_fields(machine, g))[0] - alpha, 3 * low, low, high)
    return None if gamma in (low, high) else broken_at(machine, gamma, alpha)


def broken_at(machine: Machine, gamma: float, alpha: float | None = None) -> BrokenSaddle:
    """Return the one-step solution with q1 = gamma / (1 + gamma), by default at the load that makes it a saddle."""
    cases = make_fields(machine, gamma)
    stationary_load, m = _stationary(machine, gamma, cases)
    alpha = stationary_load if alpha is None else alpha
    tilt, spread = np.exp(m * cases.log_z), 1 + m * gamma
    g = float(np.log(spread) / (2 * m) - np.log1p(gamma) / 2 + alpha / m * np.log(cases.mean(tilt)))
    odds, size = dominant_size(cases.a, cases.aligned_mass(tilt), alpha * machine.hidden, 1 - gamma / spread)
    w = size + (gamma / spread - float(np.log1p(gamma))) / 2
    return BrokenSaddle(alpha, g, g - w, gamma / (1 + gamma), m, inner_overlap(gamma, odds))


def _stationary(machine: Machine, gamma: float, cases: Fields) -> tuple[float, float]:
    """Return the load and the m at which this gamma is stationary.

    dG1/dgamma = 0 and dG1/dm = 0 are both linear in alpha, so m is where their two loads agree.
    """
    g = cases.gradient()

    def loads(m: float) -> tuple[float, float]:
        tilt, mu = np.exp(m * cases.log_z), m * gamma
        norm = cases.mean(tilt)
        # The second form is the first integrated by parts: see `load_at`. It is 0 / 0 at m = 1.
        square = g * g if m > 0.9 else cases.a * g * (1 + gamma) / (gamma * (m - 1))
        from_gamma = gamma / (1 + mu) * norm / (machine.hidden * cases.mean(tilt * square))
        divergence = m * cases.mean(tilt * cases.log_z) / norm - np.log(norm)
        return from_gamma, float((np.log1p(mu) - mu / (1 + mu)) / (2 * divergence))

    m = log_root(lambda m: float(np.subtract(*loads(m))), 1, 0.01 / (1 + gamma), 1)
    return loads(m)[0], m


@lru_cache
def find_capacity(machine: Machine) -> tuple[float, float]:
    """Return the one-step storage capacity and its q0.

    The capacity is the least -[ln(1 + mu) + mu gamma / (1 + mu)] / (2 E ln I). Here I = E_x exp(-mu D^2 / 2), with D
    the distance from the fields a + x to the set where the output is +1.
    """
    if machine.is_parity:
        scale = machine.hidden**2
        return log_minimum(lambda mu: _parity_load(machine.hidden, mu), scale / 4, scale * 1e5)[1], 0.0

    def committee_load(gamma: float, mu: float) -> float:
        weights, a = _committee_fields(machine, gamma)
        energy = weights @ np.log(vote_kernel(a, mu))
        return float(-(np.log1p(mu) + mu * gamma / (1 + mu)) / (2 * energy))

    gamma, _, alpha = log_minimum_2d(committee_load, (1.8, 2.0 * machine.hidden**2), (20, 1e7))
    return alpha, gamma / (1 + gamma)


def _parity_load(hidden: int, mu: float) -> float:
    """Return -ln(1 + mu) / (2 ln I). A parity is wrong half the time, and D is then the least of K sizes."""
    nodes, weights = unit_rule(96)
    reach = min(9 / np.sqrt(1 + mu), 45 / hidden)
    x = reach * nodes
    log_density = np.log(2 * hidden) + log_normal_density(x) + (hidden - 1) * np.log(2 * ndtr(-x))
    return float(-np.log1p(mu) / (2 * np.log((1 + reach * weights @ np.exp(log_density - mu * x * x / 2)) / 2)))


def _committee_fields(machine: Machine, gamma: float) -> tuple[np.ndarray, np.ndarray]:
    """Return weights (S,) and fields (K, S) that stand for the average over all the units."""
    if machine.is_sampled:
        a = np.sqrt(gamma) * sample_fields(machine.hidden, 1024, machine.seed)
        nodes, weights = gaussian_rule(gamma, 0.1)
        return calibrated_weights(2 * ndtr(a) - 1, 2 * ndtr(nodes) - 1, weights), a
    nodes, weights = np.polynomial.hermite_e.hermegauss(20)
    index = np.array(list(combinations_with_replacement(range(len(nodes)), 3))).T
    orders = np.array([1, 3, 6])[(np.diff(index, axis=0) > 0).sum(axis=0)]
    return orders * (weights / weights.sum())[index].prod(axis=0), np.sqrt(gamma) * nodes[index]


def vote_kernel(a: np.ndarray, mu: float) -> np.ndarray:
    """Return E_x exp(-mu D^2 / 2) for a committee with mean fields a, (K, S).

    D^2 sums the squared negative parts of the larger half of the fields. It is 0 if the median field is
    positive. Otherwise, given the median x, the units are independent: each is below x at no cost, or above
    it and pays for its own negative part. So only x is integrated numerically.
    """
    half, root = len(a) // 2, np.sqrt(1 + mu)
    nodes, weights = unit_rule(20)
    reach = 6.5 / root + np.maximum(-np.median(a, axis=0), 0) / (1 + mu)
    x = -reach * nodes[:, None]
    without = np.zeros((half + 1, *x.shape))  # by the number of units above x, before one has taken x
    without[0] = 1
    with_median = np.zeros_like(without)
    for field in a:
        below = ndtr(x - field)
        between = ndtr(-field / root) - ndtr(root * x - field / root)
        above = ndtr(field) + np.exp(-mu * field**2 / (2 * (1 + mu))) / root * between
        taken = without * np.exp(log_normal_density(x - field) - mu * x * x / 2)
        for counts in (without, with_median):
            rising = counts[:-1] * above
            counts *= below
            counts[1:] += rising
        with_median += taken
    right = np.exp(log_tails(log_ndtr(a) - log_ndtr(-a), half + 1, 0)[0])
    return right + reach * (weights @ with_median[half])
