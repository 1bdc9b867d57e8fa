"""Sums over a spectrum of which only the head is known."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

ROUNDING_BITS = 1e-4  # allowed for float32 products


def entropy_terms(p: np.ndarray) -> np.ndarray:
    """`-p log2 p`, and 0 for p <= 0. Nothing is cut off: at N = 10^6 real eigenvalues are as small as 1e-8."""
    return np.maximum(p, 0) * -np.log2(np.where(p > 0, p, 1.0)) + 0.0


def student(degrees: int) -> float:
    """The 97.5% point of Student's t by Fisher's expansion, which spares every run the import of scipy.special.

    It is right to 1e-6 from 15 degrees of freedom up, and to 0.004 at 3.
    """
    return float(np.polyval([1.589534, 2.555850, 2.822499, 2.372271, 1.959964], 1 / degrees))


def sampling_error(samples: np.ndarray) -> float:
    """Half the 95% Student interval of the mean."""
    return float(student(len(samples) - 1) * samples.std(ddof=1) / np.sqrt(len(samples)))


@dataclass(frozen=True, eq=False)
class Quadrature:
    """The spectrum of an N x N density matrix as b probes see it."""

    size: int
    known: np.ndarray  # (h,) eigenvalues that count exactly, with weight 1
    nodes: np.ndarray  # (k,) Gauss nodes for the other N - h
    weights: np.ndarray  # (k, b): each probe's weights sum to N - h on average

    @property
    def counts(self) -> np.ndarray:
        """(k,): how many eigenvalues each node stands for."""
        return self.weights.mean(axis=1)

    def samples(self, f: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """One estimate of `sum(f(eigenvalues))` per probe.

        The tail's count and trace are known exactly, so a line through f costs nothing and only the remainder
        is sampled. A third moment would cancel catastrophically.
        """
        a, b = self.line(f)
        exactly = f(self.known).sum() + a * (self.size - len(self.known)) + b * (1 - self.known.sum())
        return exactly + (f(self.nodes) - a - b * self.nodes) @ self.weights

    def line(self, f: Callable[[np.ndarray], np.ndarray]) -> tuple[float, float]:
        """`a` and `b` of the line `a + b p` that is nearest to f over the tail, by least squares."""
        scale = np.abs(self.nodes).max(initial=np.finfo(float).tiny)
        terms, root = np.stack([np.ones_like(self.nodes), self.nodes / scale], axis=1), np.sqrt(self.counts)
        a, b = np.linalg.lstsq(terms * root[:, None], f(self.nodes) * root, rcond=1e-7)[0]
        return a, b / scale
