"""Learning from a teacher of the same architecture: the Bayesian entropy, M_D and the Gibbs error."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy.special import bdtrc, gammaln

from concap_scale.weightspace.fields import make_fields
from concap_scale.weightspace.machine import Flag, Machine, check_load, collect_flags
from concap_scale.weightspace.numerics import LN2, log_minimum, log_root, unit_rule
from concap_scale.weightspace.perceptron import MAX_ODDS, MIN_GAMMA, cell_entropy, inner_overlap


@dataclass(frozen=True)
class Learning:
    """A student drawn from the posterior after alpha N examples. Entropies are nats per weight."""

    alpha: float
    s_g: float  # the entropy of the teacher's labels
    m_d: float  # the entropy of the internal representation, given the labels
    q: float  # the overlap of student and teacher
    q_star: float  # the overlap within one volume
    eps_g: float  # the chance that student and teacher disagree on a new input
    flags: tuple[Flag, ...]


def learning(machine: Machine, alpha: float) -> Learning:
    """Solve the teacher-student problem at one load."""
    alpha = check_load(alpha)
    onset, least_gamma = parity_transition(machine) if machine.is_parity else (0, 0)
    gamma, s_g = 0.0, alpha * LN2
    if alpha > onset:
        low = max(least_gamma, MIN_GAMMA)
        gamma = log_root(lambda gamma: _learning_load(machine, gamma) - alpha, alpha**2, low, MAX_ODDS)
        s_g = min(s_g, information(gamma) + alpha * _label_entropy(machine, gamma))
    h, odds = cell_entropy(alpha * machine.hidden)
    q, error = gamma / (1 + gamma), gibbs_error(machine, gamma)
    return Learning(alpha, s_g, h - s_g, q, inner_overlap(0, odds), error, collect_flags(machine))


def information(gamma: float) -> float:
    """Return -ln(1 - q)/2 - q/2: what it takes to know the teacher to an overlap q."""
    return float(np.log1p(gamma) - gamma / (1 + gamma)) / 2


def unit_error(gamma: float) -> float:
    """Return arccos(q) / pi, the chance that one hidden unit of the student disagrees with the teacher's."""
    return float(2 / np.pi * np.arcsin(np.sqrt(0.5 / (1 + gamma))))


def gibbs_error(machine: Machine, gamma: float) -> float:
    k, flip = machine.hidden, unit_error(gamma)
    if gamma == 0:
        return 0.5
    if machine.is_parity:
        return float(-np.expm1(k * np.log1p(-2 * flip)) / 2)
    # With j units flipped the votes are S + F and S - F, which disagree when |F| > |S|.
    error = 0.0
    for j in range(1, k + 1):
        plus = np.arange(j + 1)
        size, rest = np.abs(2 * plus - j), k - j
        larger = 2 * bdtrc(np.minimum((rest + size) // 2, rest), rest, 0.5)  # P(|S| > |F|)
        error += _binomial(j, k, flip) * (_binomial(plus, j, 0.5) @ (1 - larger))
    return float(error)


def _binomial(j: np.ndarray | int, n: int, p: float) -> np.ndarray:
    return np.exp(gammaln(n + 1) - gammaln(j + 1) - gammaln(n - j + 1) + j * np.log(p) + (n - j) * np.log1p(-p))


@lru_cache
def parity_transition(machine: Machine) -> tuple[float, float]:
    """Return alpha_0, where a parity machine starts to generalise, and the gamma that it jumps to.

    It is the least load at which some q > 0 has a lower S_G than q = 0. Two units start continuously,
    where q = 0 turns unstable: 2 alpha (d^2 ln Z / da_1 da_2)^2 = 1, the derivative being 2 / pi.
    """
    if machine.hidden == 2:
        return np.pi**2 / 8, 0.0
    scale = machine.hidden**2
    gamma, gain = log_minimum(
        lambda gamma: (_label_entropy(machine, gamma) - LN2) / information(gamma), scale / 5, scale * 2e3, 1e-4
    )
    return -1 / gain, log_root(lambda gamma: _learning_load(machine, gamma) + 1 / gain, gamma, gamma / 2, 2 * gamma)


def _entropy_slope(machine: Machine, gamma: float) -> float:
    """Return -(1 - q) dH/dq = K E[(dZ/da)^2 / Z], H being the entropy of a label given the fields."""
    cases = make_fields(machine, gamma)
    return machine.hidden * cases.mean(np.exp(cases.log_z) * cases.gradient() ** 2)


def _learning_load(machine: Machine, gamma: float) -> float:
    return gamma / (1 + gamma) / (2 * _entropy_slope(machine, gamma))


def _label_entropy(machine: Machine, gamma: float) -> float:
    """Return H = -2 E[Z ln Z]."""
    if machine.is_sampled:
        # As q -> 1 the few samples with a field near 0 would carry all of H. The slope has no such noise,
        # because the field that it differentiates by is integrated exactly.
        return LN2 * _integrated_slope(machine, gamma) / _integrated_slope(machine, 0)
    cases = make_fields(machine, gamma)
    return -2 * cases.mean(np.exp(cases.log_z) * cases.log_z)


@lru_cache
def _integrated_slope(machine: Machine, gamma: float) -> float:
    """Return H as the integral of its slope down from q = 1, in the variable s = (1 - q)^(1/4)."""
    nodes, weights = unit_rule(12)
    slopes = [_entropy_slope(machine, (1 + gamma) / s**4 - 1) for s in nodes]
    return float(4 * (weights / nodes) @ slopes)
