"""The average over the K fields, for either machine.

Every quantity of the theory is a mean of a function of one unit's field a and of A+ and A-, the chances of output +1
when that unit says +1 and -1. Unit l says +1 with log-odds `logit(a_l)`, an odd function of a_l ~ N(0, gamma).
A weighted set of cases stands for the other units. These are the rows of a `Fields`, and its columns run over a.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy.interpolate import CubicSpline
from scipy.special import bdtr, erfcx, expit, log_ndtr, ndtri

from concap_scale.errors import InputError
from concap_scale.weightspace.machine import Machine
from concap_scale.weightspace.numerics import gaussian_rule, log_add

MAX_PARITY = 10**4
MAX_COMMITTEE = 1001
GRID_STEP = 0.1
PARITY_STEP, COMMITTEE_STEP = 0.06, 0.12  # of the rule for one unit's field

Cases = tuple[np.ndarray, np.ndarray]  # weights (S,) that sum to 1, and values (..., S)


def check_solvable(machine: Machine) -> None:
    limit = MAX_PARITY if machine.is_parity else MAX_COMMITTEE
    if machine.hidden > limit:
        raise InputError(
            f"Found a {machine.kind} machine of {machine.hidden:,} hidden units; the finite-K equations are "
            f"solved up to {limit:,}. Use the large-K laws (`concap weightspace large-k`)."
        )


@dataclass(frozen=True, eq=False)
class Fields:
    """Tr prod_l u(tau_l a_l) = Z prod_l (u(a_l) + u(-a_l)), with Z = p A+ + (1 - p) A-."""

    a: np.ndarray  # (n,)
    column_weights: np.ndarray  # (n,)
    logit: np.ndarray  # (n,) ln u(a) - ln u(-a), the log-odds of p
    row_weights: np.ndarray  # (S,)
    gap: np.ndarray  # (S, 1) ln A+ - ln A-
    log_z: np.ndarray  # (S, n)
    log_norm: float  # E ln prod_l (u(a_l) + u(-a_l))

    def mean(self, values: np.ndarray) -> float:
        return float(self.row_weights @ values @ self.column_weights)

    def log_trace(self) -> float:
        """Return E ln Tr prod_l u(tau_l a_l)."""
        return self.log_norm + self.mean(self.log_z)

    def gradient(self) -> np.ndarray:
        """Return d ln Z / da = phi(a) (A+ - A-) / Z for u = Phi, in factors that stay accurate for any a."""
        hazard = np.sqrt(2 / np.pi) / erfcx(-self.a / np.sqrt(2))  # phi(a) / Phi(a)
        return hazard * expit(self.logit + self.gap) * -np.expm1(-self.gap)

    def aligned_mass(self, tilt: np.ndarray | float = 1.0) -> np.ndarray:
        """Return the distribution of tau a on the nodes, given output +1; `tilt` (S, n) reweights the cases."""
        plus = self.row_weights @ (tilt * expit(self.logit + self.gap))
        minus = self.row_weights @ (tilt * expit(-self.logit - self.gap))
        mass = (plus + minus[::-1]) * self.column_weights
        return mass / mass.sum()


def make_fields(machine: Machine, gamma: float, log_u: Callable[[np.ndarray], np.ndarray] = log_ndtr) -> Fields:
    """Return the cases for fields of variance gamma, where a unit's sign tau has the weight u(tau a)."""
    check_solvable(machine)
    a, weights = gaussian_rule(gamma, PARITY_STEP if machine.is_parity else COMMITTEE_STEP)
    log_weight = log_u(a)
    logit = log_weight - log_weight[::-1]
    if not machine.is_parity:
        rows, (log_minus, log_plus) = vote_of_others(machine, gamma, a, weights, logit, n_fixed=1)
        gap = log_plus - log_minus
    else:
        rows, gap = parity_of_others(machine.hidden - 1, weights, logit) if gamma else (weights, logit)
        log_plus = -log_add(-gap, 0)
    log_plus, gap = log_plus[:, None], gap[:, None]
    log_p = -log_add(-logit, 0)
    log_z = log_plus + log_add(log_p, log_p[::-1] - gap)
    log_norm = machine.hidden * float(weights @ log_add(log_weight, log_weight[::-1]))
    return Fields(a, weights, logit, rows, gap, log_z, log_norm)


def parity_of_others(n_units: int, weights: np.ndarray, logit: np.ndarray) -> Cases:
    """Return the size of the log-odds that `n_units` signs multiply to +1, by repeated squaring.

    Its sign can be dropped: flipping it together with the field of the fixed unit changes nothing.
    """
    middle = len(logit) // 2
    unit = np.append(weights[middle], 2 * weights[middle + 1 :]), np.abs(logit[middle:])
    product = unit
    for bit in f"{n_units:b}"[1:]:
        product = _multiply(product, product)
        if bit == "1":
            product = _multiply(product, unit)
    return product


def _multiply(first: Cases, second: Cases) -> Cases:
    x, y = first[1][:, None], second[1]
    logit = np.minimum(x, y) + np.log1p(np.exp(-(x + y))) - np.log1p(np.exp(-np.abs(x - y)))
    return _regrid(np.outer(first[0], second[0]).ravel(), np.abs(logit).ravel())


def _regrid(weights: np.ndarray, values: np.ndarray) -> Cases:
    """Move the cases to a grid in asinh(value), keeping the mean of every smooth even function.

    This is the transpose of six-point Lagrange interpolation, so a weight can come out negative.
    """
    fraction, cell = np.modf(np.arcsinh(values) / GRID_STEP)
    index, offsets = cell.astype(np.intp), range(-2, 4)
    moved = np.zeros(index.max() + 4)
    for offset in offsets:
        share = weights.copy()
        for other in offsets:
            if other != offset:
                share *= (fraction - other) / (offset - other)
        moved += np.bincount(np.abs(index + offset), share, len(moved))
    return moved, np.sinh(GRID_STEP * np.arange(len(moved)))


def vote_of_others(
    machine: Machine, gamma: float, nodes: np.ndarray, weights: np.ndarray, logit: np.ndarray, n_fixed: int
) -> Cases:
    """Return ln P(output +1) when 0, 1, ..., `n_fixed` of the fixed units say +1: (n_fixed + 1, S)."""
    n_units = machine.hidden - n_fixed
    if gamma == 0:
        shares, logits = np.ones(1), np.zeros((n_units, 1))
    elif n_units == 1:
        shares, logits = weights, logit[None]
    elif n_units == 2:
        i, j = np.triu_indices(len(nodes))
        shares, logits = weights[i] * weights[j] * (2 - (i == j)), np.stack([logit[i], logit[j]])
    else:
        n_samples = 4096 if n_units < 32 else 1024 if n_units < 256 else 256
        logits = CubicSpline(nodes, logit)(np.sqrt(gamma) * sample_fields(n_units, n_samples, machine.seed))
        shares = calibrated_weights(np.tanh(logits / 2), np.tanh(logit / 2), weights)
    return shares, log_tails(logits, machine.majority, n_fixed)


def log_tails(logits: np.ndarray, needed: int, n_fewer: int) -> np.ndarray:
    """Return ln P(at least `needed`, `needed` - 1, ..., `needed` - `n_fewer` units say +1); logits (n_units, S).

    This is the Poisson-binomial recursion, in positive terms. All the odds are first raised by exp(tilt), until
    the vote is about even, so that a chance of exp(-10000) does not underflow.
    """
    n_units, n_cases = logits.shape
    pivot = max(n_units - needed, 0)
    tilt = np.maximum(-np.partition(logits, pivot, axis=0)[pivot], 0)
    tilted, decay = logits + tilt, np.exp(-tilt)
    exactly = np.zeros((needed, n_cases))
    exactly[0] = 1
    at_least = np.zeros(n_cases)  # the sum over j >= needed of P(j) exp(-tilt (j - needed))
    for seen, (yes, no) in enumerate(zip(expit(tilted), expit(-tilted), strict=True)):
        at_least = at_least * (no + yes * decay) + exactly[-1] * yes
        live = exactly[max(needed - n_fewer - (n_units - seen), 0) : seen + 2]  # can still get there
        rising = live[:-1] * yes
        live *= no
        live[1:] += rising
    tails = [at_least]
    for fewer in range(1, n_fewer + 1):
        tails.append(exactly[needed - fewer] + decay * tails[-1])
    # Undo the tilt: sum_l ln[(1 + e^tilted) / (1 + e^logit)] - tilt j. The multiples of the tilt are
    # counted as integers, since the logits reach 1e16 and would not cancel in floating point.
    raised = tilted >= 0
    multiples = raised.sum(axis=0) - needed + np.arange(n_fewer + 1)[:, None]
    large = tilt * multiples + (np.minimum(logits, 0) * raised).sum(axis=0)
    small = (log_add(-np.abs(tilted), 0) - log_add(-np.abs(logits), 0)).sum(axis=0)
    with np.errstate(divide="ignore"):
        return large + (np.log(tails) + small)


@lru_cache(maxsize=8)
def sample_fields(n_units: int, n_samples: int, seed: int) -> np.ndarray:
    """Return standard normal fields up to their order, (n_units, n_samples), from a scrambled Sobol sequence.

    The first coordinate draws how many are positive, which decides the vote as q -> 1.
    """
    from scipy.stats import qmc  # slow to import, and K = 3 does without it

    points = qmc.Sobol(n_units + 1, seed=seed).random(n_samples).T
    n_positive = np.searchsorted(bdtr(np.arange(n_units + 1), n_units, 0.5), points[0])
    return np.where(np.arange(n_units)[:, None] < n_positive, 1, -1) * ndtri((1 + points[1:]) / 2)


def calibrated_weights(sampled: np.ndarray, exact: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return weights for the samples that make the low moments of the summed votes exact (control variates).

    `sampled` (n_units, S) are the units' mean votes; `exact` and `weights` give their true distribution.
    """
    n_units, n_samples = sampled.shape
    variance = weights @ exact**2
    if variance < 1e-24:
        return np.full(n_samples, 1 / n_samples)
    excess = max(weights @ exact**4 / variance**2 - 1, 1e-16)
    x = sampled.sum(axis=0) / np.sqrt(n_units * variance)
    y = (sampled**2 / variance - 1).sum(axis=0) / np.sqrt(n_units * excess)
    features = np.stack([np.ones(n_samples), x, x**2, x**3, x**4, y, x * y, x**2 * y])
    means = [1, 0, 1, 0, 3 + (excess - 2) / n_units, 0, 0, np.sqrt(excess / n_units)]
    # As q -> 1, y comes from the rare fields near 0. Its constraints fade out once the samples hold too
    # few of those to meet them.
    ridge = np.diag([0, 0, 0, 0, 0, 1, 1, 1]) * 300 / (n_units * excess)
    return np.linalg.solve(features @ features.T + ridge, means) @ features
