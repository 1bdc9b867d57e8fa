"""What one hidden unit contributes. None of it depends on the decoder.

An overlap is passed as its odds, which keep their precision as it tends to 1: gamma = q / (1 - q), and
`odds` = t / (1 - t) with t = (q* - q) / (1 - q).
"""

from functools import cache

import numpy as np
from scipy.integrate import quad
from scipy.special import log_ndtr, ndtr

from concap_scale.weightspace.numerics import log_minimum, log_normal_density, unit_rule

MIN_ODDS, MAX_ODDS = 1e-12, 1e30
MIN_GAMMA = 1e-8


def log_moment(a: np.ndarray, odds: float, r: float) -> tuple[np.ndarray, np.ndarray]:
    """Return ln u(a) and its derivative in r, where u(a) = E_y Phi((a + y sqrt t) / sqrt(1 - t))^r.

    The argument z of Phi is N(centre, odds). Each a gets its own window around the peak of the
    integrand, placed by Phi(z)^r ~ exp(-r z^2 / 2), so that u keeps its relative accuracy in the far tail.
    """
    centre, spread = a * np.sqrt(1 + odds), np.sqrt(odds)
    narrow = spread / np.sqrt(1 + r * odds)
    peak = np.where(centre < 0, centre / (1 + r * odds), centre)
    low = np.maximum(np.minimum(peak, 0) - 9 * narrow, centre - 9 * spread)
    reach = np.where(peak + 12 * narrow < -1, 12 * narrow, 9 * spread + min(r * odds, 4))
    high = np.minimum(peak + reach, 9)  # Phi is 1 from here on
    low = np.minimum(low, high)
    edges = np.stack([low, np.clip(-3, low, high), np.clip(1.5, low, high), high], axis=1)[:, :, None]

    nodes, weights = unit_rule(40)
    widths = np.diff(edges, axis=1)
    z = (edges[:, :-1] + widths * nodes).reshape(len(a), -1)
    log_phi = log_ndtr(z)
    exponent = r * log_phi + log_normal_density((z - centre[:, None]) / spread)
    log_beyond = r * log_ndtr(high) + log_ndtr((centre - high) / spread)
    top = np.maximum(exponent.max(axis=1), log_beyond)
    terms = np.exp(exponent - top[:, None]) * (widths * weights).reshape(z.shape) / spread
    total = terms.sum(axis=1) + np.exp(log_beyond - top)
    return top + np.log(total), (terms * log_phi).sum(axis=1) / total


def log_moment_at_zero(a: np.ndarray, mu: float) -> np.ndarray:
    """Return ln u(a) in the limit r -> 0, q* -> 1 at fixed mu = r (1 - q) / (1 - q*)."""
    wrong_side = log_ndtr(-a / np.sqrt(1 + mu)) - mu * a * a / (2 * (1 + mu)) - np.log1p(mu) / 2
    return np.logaddexp(log_ndtr(a), wrong_side)


def dominant_size(a: np.ndarray, mass: np.ndarray, branch_load: float, slope: float) -> tuple[float, float]:
    """Return the odds of t at, and the value of, max_t {ln(1 - t)/2 + slope t/2 + load E[psi(a) / Phi(a)]}.

    This is the part of w at r = 1 that depends on t, with or without symmetry breaking. `mass` is the
    distribution of the aligned field tau a of one unit, over the solutions.
    """

    def negative(odds: float) -> float:
        energy = mass @ log_moment(a, odds, 1)[1]
        return np.log1p(odds) / 2 - slope * odds / (2 * (1 + odds)) - branch_load * energy

    if branch_load == 0:
        return 0.0, 0.0
    odds, value = log_minimum(negative, MIN_ODDS, MAX_ODDS)
    return odds, -value


def cell_entropy(branch_load: float) -> tuple[float, float]:
    """Return h(A), the entropy per weight of the cell that holds a random perceptron, and the odds of its q*."""
    odds, size = dominant_size(np.zeros(1), np.ones(1), branch_load, 1)
    return 0.0 - size, odds


def cell_count_entropy(branch_load: float) -> float:
    """Return the logarithm of Cover's count per weight, in the limit of many weights."""
    if branch_load <= 2:
        return branch_load * float(np.log(2))
    return float(np.log(branch_load) - (branch_load - 1) * np.log1p(-1 / branch_load))


@cache
def gamma_constant() -> float:
    """Return Gamma = -1 / (sqrt(pi) int H ln H): a perceptron's Gibbs error tends to Gamma / alpha."""
    return -1 / float(np.sqrt(np.pi) * quad(lambda u: ndtr(u) * log_ndtr(u), -12, 12)[0])


def inner_overlap(gamma: float, odds: float) -> float:
    """Return q*, from 1 - q* = (1 - q)(1 - t)."""
    return 1 - 1 / ((1 + gamma) * (1 + odds))
