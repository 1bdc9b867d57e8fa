"""The average over the K fields, for either machine.

Every quantity of the theory is a mean of a function of one unit's field a and of A+ and A-, the chances
of output +1 when that unit says +1 and -1. The rows of a `Fields` run over the other units, its columns
over a.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import erfcx, expit, log_ndtr

from concap_scale.weightspace.cavity import check_solvable, parity_of_others, vote_of_others
from concap_scale.weightspace.machine import Machine
from concap_scale.weightspace.numerics import gaussian_rule, log_add

PARITY_STEP, COMMITTEE_STEP = 0.06, 0.12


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
        """E ln Tr prod_l u(tau_l a_l)."""
        return self.log_norm + self.mean(self.log_z)

    def gradient(self) -> np.ndarray:
        """d ln Z / da = phi(a) (A+ - A-) / Z for u = Phi, in factors that stay accurate for any a."""
        hazard = np.sqrt(2 / np.pi) / erfcx(-self.a / np.sqrt(2))  # phi(a) / Phi(a)
        return hazard * expit(self.logit + self.gap) * -np.expm1(-self.gap)

    def aligned_mass(self, tilt: np.ndarray | float = 1.0) -> np.ndarray:
        """The distribution of tau a on the nodes, given output +1; `tilt` (S, n) reweights the cases."""
        plus = self.row_weights @ (tilt * expit(self.logit + self.gap))
        minus = self.row_weights @ (tilt * expit(-self.logit - self.gap))
        mass = (plus + minus[::-1]) * self.column_weights
        return mass / mass.sum()


def fields(machine: Machine, gamma: float, log_u: Callable[[np.ndarray], np.ndarray] = log_ndtr) -> Fields:
    """The cases for fields of variance gamma, where a unit's sign tau has the weight u(tau a)."""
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
