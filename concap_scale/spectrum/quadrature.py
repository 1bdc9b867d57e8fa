"""Sums over a spectrum of which only the head is known."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import entr, stdtrit

from concap_scale.errors import InputError

ROUNDING_BITS = 1e-4  # allowed for float32 products
NEGATIVE_MASS = 1e-3  # of the trace: far more than rounding leaves below zero


def entropy_terms(p: np.ndarray) -> np.ndarray:
    """`-p log2 p`, and 0 for p <= 0. Nothing is cut off: at N = 10^6 real eigenvalues are as small as 1e-8."""
    return entr(np.maximum(p, 0)) / np.log(2)


def sampling_error(samples: np.ndarray) -> float:
    """Half the 95% Student interval of the mean."""
    return float(stdtrit(len(samples) - 1, 0.975) * samples.std(ddof=1) / np.sqrt(len(samples)))


def refuse_if_indefinite(values: np.ndarray, counts: np.ndarray | float = 1.0) -> None:
    mass = float((counts * np.minimum(values, 0)).sum())
    if mass < -NEGATIVE_MASS:
        raise InputError(
            f"the matrix is not positive semi-definite: its negative eigenvalues sum to about {mass:.2g} "
            f"of its trace, the lowest being at most {values.min():.2g}. Entropy needs a Gram or kernel matrix."
        )


@dataclass(frozen=True, eq=False)
class Quadrature:
    """The spectrum of an N x N density matrix as b probes see it."""

    size: int
    known: np.ndarray  # (h,) eigenvalues that count exactly, with weight 1
    nodes: np.ndarray  # (k,) Gauss nodes for the other N - h
    weights: np.ndarray  # (k, b): each probe's weights sum to N - h on average

    def samples(self, f: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """One estimate of `sum(f(eigenvalues))` per probe.

        The tail's count and trace are known exactly, so a line through f costs nothing and only the remainder
        is sampled. A third moment would cancel catastrophically.
        """
        scale = np.abs(self.nodes).max(initial=np.finfo(float).tiny)
        line = np.stack([np.ones_like(self.nodes), self.nodes / scale], axis=1)
        values, root = f(self.nodes), np.sqrt(self.weights.mean(axis=1))
        fit = np.linalg.lstsq(line * root[:, None], values * root, rcond=1e-7)[0]
        moments = np.array([self.size - len(self.known), (1 - self.known.sum()) / scale])
        return f(self.known).sum() + fit @ moments + (values - line @ fit) @ self.weights
