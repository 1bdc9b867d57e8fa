"""Quadrature rules and one-dimensional solvers."""

from collections.abc import Callable
from functools import cache

import numpy as np
from scipy.optimize import brentq, minimize, minimize_scalar

from concap_scale.errors import ConcapError

LN2 = float(np.log(2))


def log_normal_density(x: np.ndarray) -> np.ndarray:
    return -0.5 * (x * x + np.log(2 * np.pi))


def log_add(x: np.ndarray, y: np.ndarray | float) -> np.ndarray:
    """Return `np.logaddexp` of finite numbers, from functions that NumPy vectorises."""
    return np.maximum(x, y) + np.log1p(np.exp(-np.minimum(np.abs(x - y), 100)))


@cache
def unit_rule(n_nodes: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the Gauss-Legendre nodes and weights on [0, 1]."""
    nodes, weights = np.polynomial.legendre.leggauss(n_nodes)
    return (nodes + 1) / 2, weights / 2


def gaussian_rule(gamma: float, step: float) -> tuple[np.ndarray, np.ndarray]:
    """Return nodes, symmetric about 0, and weights for a ~ N(0, gamma).

    This is a trapezoid rule in asinh(a). The integrands change within |a| of about 1 however wide the Gaussian
    is, so a uniform grid would need sqrt(gamma) nodes as q -> 1; this one needs ln(gamma).
    """
    if gamma == 0:
        return np.zeros(1), np.ones(1)
    sigma = np.sqrt(gamma)
    scale = 2.5 * sigma / np.sqrt(1 + gamma)
    half = int(np.arcsinh(8 * sigma / scale) / step) + 1
    x = step * np.arange(-half, half + 1)
    nodes = scale * np.sinh(x)
    weights = np.cosh(x) * np.exp(-0.5 * nodes**2 / gamma)
    return nodes, weights / weights.sum()


def log_minimum(f: Callable[[float], float], low: float, high: float, tol: float = 1e-6) -> tuple[float, float]:
    """Return the place and value of the one minimum of f between two positive bounds, searched in ln x."""
    found = minimize_scalar(
        lambda y: f(np.exp(y)), bounds=np.log([low, high]), method="bounded", options={"xatol": tol}
    )
    return float(np.exp(found.x)), float(found.fun)


def log_minimum_near(f: Callable[[float], float], start: float, low: float, high: float) -> tuple[float, float]:
    """Run `log_minimum` in a window around `start`, which widens while the minimum is at its edge."""
    start = min(max(start, low), high)
    left, right = max(start / 3, low), min(start * 3, high)
    while True:
        x, value = log_minimum(f, left, right, 1e-4)
        if x < 1.01 * left and left > low:
            left = max(left / 30, low)
        elif x > right / 1.01 and right < high:
            right = min(right * 30, high)
        else:
            return x, value


def log_minimum_2d(
    f: Callable[[float, float], float], start: tuple[float, float], highest: tuple[float, float]
) -> tuple[float, float, float]:
    """Return the place and value of the minimum near `start` of a smooth f of order 1, searched in ln x, ln y.

    Each search stays in a small box, which moves until the value stops falling: left to itself, L-BFGS-B
    can leap to a far corner, fail its line search there and stop short.
    """
    z, least = np.log(start), np.inf
    for _ in range(50):
        box = np.clip([z - 1.5, z + 1.5], np.log(1e-9), np.log(highest)).T
        options = {"eps": 1e-7, "ftol": 1e-12, "gtol": 1e-6}
        found = minimize(lambda z: f(*np.exp(z)), z, method="L-BFGS-B", bounds=box, options=options)
        if found.fun > least - 1e-10:
            return float(np.exp(found.x[0])), float(np.exp(found.x[1])), float(found.fun)
        z, least = found.x, found.fun
    raise ConcapError(f"The saddle point did not converge; the search ended at {np.exp(z)}.")


def log_root(f: Callable[[float], float], start: float, low: float, high: float, tol: float = 1e-8) -> float:
    """Return where an increasing f crosses 0, bracketed outwards from `start`, or the bound if it does not."""
    g = cache(lambda y: f(float(np.exp(y))))
    here, step = float(np.log(np.clip(start, low, high))), 0.5
    bound = high if g(here) < 0 else low
    while here != np.log(bound):
        there = float(np.clip(here + (step if g(here) < 0 else -step), np.log(low), np.log(high)))
        if (g(here) < 0) != (g(there) < 0):
            return float(np.exp(brentq(g, here, there, xtol=tol)))
        here, step = there, 1.5 * step
    return bound
