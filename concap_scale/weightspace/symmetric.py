"""The replica-symmetric saddle points at r = 1 (the dominant volumes) and r -> 0 (all the volumes)."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy.special import bdtr, log_ndtr, ndtr

from concap_scale.weightspace.cavity import vote_of_others
from concap_scale.weightspace.fields import COMMITTEE_STEP, fields
from concap_scale.weightspace.machine import Machine, load
from concap_scale.weightspace.numerics import (
    LN2,
    gaussian_rule,
    log_minimum_2d,
    log_normal_density,
    log_root,
    unit_rule,
)
from concap_scale.weightspace.perceptron import (
    MAX_ODDS,
    cell_count_entropy,
    dominant_size,
    inner_overlap,
    log_moment_at_zero,
)

MIN_GAMMA, MAX_GAMMA = 1e-8, 1e4


@dataclass(frozen=True)
class Saddle:
    """A solution at one r: G = (1/N) E ln sum_T V_T^r, and the size w and entropy of the volumes behind it."""

    g: float
    w: float | None
    entropy: float
    q: float | None
    q_star: float | None


def mitchison_durbin(machine: Machine, alpha: float) -> float:
    """The upper bound on N_R that holds for any decoder: Cover's count for each branch, over 2^P labels."""
    return cell_count_entropy(load(alpha) * machine.hidden) - alpha * LN2


@lru_cache
def symmetric_capacity(machine: Machine) -> float:
    """The load at which q -> 1: 1 / E[D^2], D the distance from Gaussian fields to output +1."""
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
    """The load whose r = 1 saddle has this gamma.

    The saddle equation gamma = alpha K E[g^2], g = d ln Z / da, is used after an integration by parts:
    as q -> 1, g jumps where two fields cross, and a trapezoid rule gets a jump right but not its square.
    """
    cases = fields(machine, gamma)
    return -(gamma**2) / ((1 + gamma) * machine.hidden * cases.mean(cases.a * cases.gradient()))


def dominant_at(machine: Machine, alpha: float, gamma: float) -> Saddle:
    cases = fields(machine, gamma)
    prior = (gamma - float(np.log1p(gamma))) / 2
    g = prior + alpha * cases.mean(cases.log_z)
    odds, size = dominant_size(cases.a, cases.aligned_mass(), alpha * machine.hidden, 1 - gamma)
    w = prior + size
    return Saddle(g, w, g - w, gamma / (1 + gamma), inner_overlap(gamma, odds))


def dominant(machine: Machine, alpha: float) -> Saddle | None:
    """The saddle at r = 1, whose entropy is N_D; None where there is none."""
    if alpha >= symmetric_capacity(machine):
        return None
    if machine.has_zero_overlap:
        return dominant_at(machine, alpha, 0)
    gamma = log_root(lambda gamma: load_at(machine, gamma) - alpha, 1, MIN_GAMMA, MAX_GAMMA)
    if gamma == MAX_GAMMA:
        return None
    return dominant_at(machine, alpha, 0 if gamma == MIN_GAMMA else gamma)


def counting_terms(machine: Machine, gamma: float, mu: float) -> tuple[float, float]:
    """The two terms of G(0) = min {entropic + alpha energetic}."""
    entropic = float(np.log1p(mu) + mu * gamma / (1 + mu)) / 2
    return entropic, fields(machine, gamma, lambda a: log_moment_at_zero(a, mu)).log_trace()


def numerous(machine: Machine, alpha: float) -> Saddle | None:
    """The saddle at r -> 0, whose entropy is N_R; None where there is none."""
    if alpha >= symmetric_capacity(machine):
        return None
    bound, branch_load = mitchison_durbin(machine, alpha), alpha * machine.hidden
    every_table = (machine.hidden - 1) * alpha * LN2
    deficit = every_table - bound
    if branch_load <= 2 or deficit < 1e-9:
        return Saddle(bound, None, bound, None, None)
    if machine.has_zero_overlap:
        return Saddle(bound, None, bound, 0.0, 1.0)
    scale = min(deficit, 1)  # the minimum flattens out as the branch load falls to 2

    def excess(gamma: float, mu: float) -> float:
        entropic, energetic = counting_terms(machine, gamma, mu)
        return (entropic + alpha * energetic - bound) / scale

    gamma, _, least = log_minimum_2d(excess, (1, branch_load * (branch_load - 2)), (MAX_GAMMA, MAX_ODDS))
    if gamma > MAX_GAMMA / 2:
        return None
    if machine.is_parity and least > -1e-9:  # two units, still at q = 0
        return Saddle(bound, None, bound, 0.0, 1.0)
    return Saddle(bound + scale * least, None, bound + scale * least, gamma / (1 + gamma), 1.0)


def committee_instability(machine: Machine, gamma: float) -> float:
    """sum_lk E[(d^2 ln Z / da_l da_k)^2]. Replica symmetry is stable while alpha times this is below 1."""
    cases = fields(machine, gamma)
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
