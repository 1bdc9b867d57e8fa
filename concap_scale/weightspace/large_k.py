"""The paper's laws for many hidden units, each beside the number that it approximates."""

from dataclasses import dataclass

import numpy as np
from scipy.special import log_ndtr

from concap_scale.errors import InputError
from concap_scale.weightspace.bayes import information, unit_error
from concap_scale.weightspace.machine import Flag, Machine, check_load
from concap_scale.weightspace.numerics import LN2, gaussian_rule, log_minimum, log_root
from concap_scale.weightspace.perceptron import cell_entropy, gamma_constant


@dataclass(frozen=True)
class Law:
    """A limit, and what the equations give at this K and load when they are solved."""

    quantity: str
    formula: str
    law: float
    solved: float
    flags: tuple[Flag, ...]


def large_k_laws(machine: Machine, alpha: float) -> list[Law]:
    """Return the laws at this K and load.

    A parity machine is solved at its own K, with q = 0. A committee is solved at K = infinity, where its
    vote is one Gaussian field; K then enters only through the cell entropy, N_D = h(alpha K) + G(1).
    """
    alpha, k, constant = check_load(alpha), machine.hidden, gamma_constant()
    if alpha < 1e-3:
        raise InputError(f"Found the load {alpha:g}; these laws are for large loads. Give at least 0.001.")
    h, odds = cell_entropy(alpha * k)
    inner = np.pi * constant / (np.sqrt(2) * alpha * k)
    rows = [
        ("1 - q*", "(pi Gamma / (alpha K))^2 / 2", inner**2, 1 / (1 + odds)),
        ("h", "ln(alpha K) + 1/2 - ln(pi Gamma / sqrt 2)", 0.5 - np.log(inner), h),
    ]
    if machine.is_parity:
        alpha_d = log_root(lambda a: a * LN2 - cell_entropy(a * k)[0], 4, 1, 100)
        rows += [
            ("N_D", "ln K - alpha ln 2", np.log(k) - alpha * LN2, h - alpha * LN2),
            ("alpha_D", "log2 K", np.log2(k), alpha_d),
        ]
    else:
        alpha_d = log_root(lambda a: -cell_entropy(a * k)[0] - _solve_storage(a)[1], 4, 1, 100)
        gamma, g = _solve_storage(alpha)
        aligned, s_g = _solve_learning(alpha)
        g_law = -((np.pi * alpha) ** 2) / 256
        rows += [
            ("N_D", "ln K - (pi alpha)^2 / 256", np.log(k) + g_law, h + g),
            ("alpha_D", "(16 / pi) sqrt(ln K)", 16 / np.pi * np.sqrt(np.log(k)), alpha_d),
            ("1 - q", "128 / (pi alpha)^2", 128 / (np.pi * alpha) ** 2, 1 / (1 + gamma)),
            ("G(1)", "-(pi alpha)^2 / 256", g_law, g),
            (
                "1 - q, teacher",
                "pi^6 Gamma^4 / (2 alpha^4)",
                np.pi**6 * (constant / alpha) ** 4 / 2,
                1 / (1 + aligned),
            ),
            ("S_G", "2 ln alpha", 2 * np.log(alpha), s_g),
            ("eps_g", "2 Gamma / alpha", 2 * constant / alpha, unit_error(_vote_gamma(aligned))),
            ("M_D", "ln K - ln alpha", np.log(k / alpha), h - s_g),
        ]
    laws = []
    for quantity, formula, law, solved in rows:
        negative = (Flag.NEGATIVE_ENTROPY,) if quantity in ("N_D", "M_D") and solved < 0 else ()
        laws.append(Law(quantity, formula, float(law), float(solved), (Flag.LEADING_ORDER, *negative)))
    return laws


def _vote_gamma(gamma: float) -> float:
    """Return the odds of the overlap (2 / pi) arcsin q between two summed votes."""
    return 1 / (2 * unit_error(gamma)) - 1


def _vote_cases(gamma: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the weights and ln Z for the infinite committee."""
    field, weights = gaussian_rule(max(_vote_gamma(gamma), 0), 0.1)
    return weights, log_ndtr(field)


def _solve_storage(alpha: float) -> tuple[float, float]:
    """Return gamma and G(1) of the infinite committee."""

    def g(gamma: float) -> float:
        weights, log_z = _vote_cases(gamma)
        return (gamma - np.log1p(gamma)) / 2 + alpha * (weights @ log_z)

    return log_minimum(g, 1e-8, 1e10)


def _solve_learning(alpha: float) -> tuple[float, float]:
    """Return gamma and S_G of the infinite committee."""

    def s_g(gamma: float) -> float:
        weights, log_z = _vote_cases(gamma)
        return information(gamma) - 2 * alpha * (weights @ (np.exp(log_z) * log_z))

    return log_minimum(s_g, 1e-8, 1e20)
