"""One step of replica symmetry breaking: its onset, the parity machine beyond it, and the capacity."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations_with_replacement

import numpy as np
from scipy.special import log_ndtr, ndtr

from concap_scale.weightspace.bayes import parity_transition
from concap_scale.weightspace.cavity import calibrated_weights, log_tails, sample_fields
from concap_scale.weightspace.fields import Fields, fields
from concap_scale.weightspace.machine import Machine
from concap_scale.weightspace.numerics import (
    gaussian_rule,
    log_minimum,
    log_minimum_2d,
    log_normal_density,
    log_root,
    unit_rule,
)
from concap_scale.weightspace.perceptron import dominant_size, inner_overlap
from concap_scale.weightspace.symmetric import committee_instability, load_at

MAX_CAPACITY_COMMITTEE = 25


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
def onset(machine: Machine) -> tuple[float, float]:
    """alpha_RSB, and the gamma there: of q for a committee, of the new q1 for a parity machine."""
    if machine.is_parity:
        return parity_transition(machine)
    gamma = log_root(lambda g: load_at(machine, g) * committee_instability(machine, g) - 1, 1.5, 0.1, 20)
    return load_at(machine, gamma), gamma


def parity_gammas(machine: Machine) -> tuple[float, float]:
    """The range of q1 / (1 - q1) over which the one-step solution is followed."""
    first = max(onset(machine)[1], 0.02)
    return first, 1e4 * max(first, 10)


def parity_broken(machine: Machine, alpha: float) -> BrokenSaddle | None:
    """The one-step solution at this load; None outside (alpha_RSB, alpha_c), or too near an end to resolve."""
    if not onset(machine)[0] < alpha < capacity(machine)[0]:
        return None
    low, high = parity_gammas(machine)
    gamma = log_root(lambda g: _stationary(machine, g, fields(machine, g))[0] - alpha, 3 * low, low, high)
    return None if gamma in (low, high) else parity_broken_at(machine, gamma, alpha)


def parity_broken_at(machine: Machine, gamma: float, alpha: float | None = None) -> BrokenSaddle:
    """The one-step solution with q1 = gamma / (1 + gamma), by default at the load that makes it a saddle."""
    cases = fields(machine, gamma)
    stationary_load, m = _stationary(machine, gamma, cases)
    alpha = stationary_load if alpha is None else alpha
    tilt, spread = np.exp(m * cases.log_z), 1 + m * gamma
    g = float(np.log(spread) / (2 * m) - np.log1p(gamma) / 2 + alpha / m * np.log(cases.mean(tilt)))
    odds, size = dominant_size(cases.a, cases.aligned_mass(tilt), alpha * machine.hidden, 1 - gamma / spread)
    w = size + (gamma / spread - float(np.log1p(gamma))) / 2
    return BrokenSaddle(alpha, g, g - w, gamma / (1 + gamma), m, inner_overlap(gamma, odds))


def _stationary(machine: Machine, gamma: float, cases: Fields) -> tuple[float, float]:
    """The load and the m at which this gamma is stationary.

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
def capacity(machine: Machine) -> tuple[float, float]:
    """The one-step storage capacity and its q0: the least -[ln(1 + mu) + mu gamma / (1 + mu)] / (2 E ln I).

    I = E_x exp(-mu D^2 / 2), with D the distance from the fields a + x to the set where the output is +1.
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
    """The parity is wrong half the time, and D is then the smallest of K absolute values."""
    nodes, weights = unit_rule(96)
    reach = min(9 / np.sqrt(1 + mu), 45 / hidden)
    x = reach * nodes
    log_density = np.log(2 * hidden) + log_normal_density(x) + (hidden - 1) * np.log(2 * ndtr(-x))
    return float(-np.log1p(mu) / (2 * np.log((1 + reach * weights @ np.exp(log_density - mu * x * x / 2)) / 2)))


def _committee_fields(machine: Machine, gamma: float) -> tuple[np.ndarray, np.ndarray]:
    """Weights (S,) and fields (K, S)."""
    if machine.is_sampled:
        a = np.sqrt(gamma) * sample_fields(machine.hidden, 1024, machine.seed)
        nodes, weights = gaussian_rule(gamma, 0.1)
        return calibrated_weights(2 * ndtr(a) - 1, 2 * ndtr(nodes) - 1, weights), a
    nodes, weights = np.polynomial.hermite_e.hermegauss(20)
    index = np.array(list(combinations_with_replacement(range(len(nodes)), 3))).T
    orders = np.array([1, 3, 6])[(np.diff(index, axis=0) > 0).sum(axis=0)]
    return orders * (weights / weights.sum())[index].prod(axis=0), np.sqrt(gamma) * nodes[index]


def vote_kernel(a: np.ndarray, mu: float) -> np.ndarray:
    """E_x exp(-mu D^2 / 2) for a committee with mean fields a, (K, S).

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
