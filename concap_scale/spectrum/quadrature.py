"""Sums over a spectrum of which only the head is known, and what its negative part says of rounding.

Rounding a matrix's entries scatters the eigenvalues near 0 to both sides, and only the positive ones add entropy. The
negative ones show how much that was. The functions for this take eigenvalues or nodes, and how many each stands for.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from concap_scale.errors import InputError

ROUNDING_BITS = 1e-4  # allowed for float32 products
NEGATIVE_MASS = 1e-3  # of the trace: a matrix with more below zero is refused, unless rounding explains it
COARSEST = 5e-4  # of the diagonal: the error of entries that have three digits, with room to spare
FLOAT32_NOISE = 2e-7  # of the diagonal: float32 products alone can make exact entries look nearly this far off


def entropy_terms(p: np.ndarray) -> np.ndarray:
    """Return `-p log2 p`, and 0 for p <= 0. No small p is cut off, since real ones reach 1e-8 at N = 10^6."""
    return np.maximum(p, 0) * -np.log2(np.where(p > 0, p, 1.0)) + 0.0


def student(degrees: int) -> float:
    """Return the 97.5% point of Student's t, by Fisher's expansion.

    It is right to 1e-6 from 15 degrees of freedom up, and to 0.004 at 3. This spares every run an import of SciPy.
    """
    return float(np.polyval([1.589534, 2.555850, 2.822499, 2.372271, 1.959964], 1 / degrees))


def sampling_error(samples: np.ndarray) -> float:
    """Return half the 95% Student interval of the mean."""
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
        """How many eigenvalues each node stands for, (k,)."""
        return self.weights.mean(axis=1)

    def samples(self, f: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Return one estimate of `sum(f(eigenvalues))` per probe.

        The tail's count and trace are known exactly, so a line through f costs nothing and only the remainder
        is sampled. A third moment would cancel catastrophically.
        """
        a, b = self.line(f)
        exactly = f(self.known).sum() + a * (self.size - len(self.known)) + b * (1 - self.known.sum())
        return exactly + (f(self.nodes) - a - b * self.nodes) @ self.weights

    def line(self, f: Callable[[np.ndarray], np.ndarray]) -> tuple[float, float]:
        """Return `a` and `b` of the line `a + b p` that is nearest to f over the tail, by least squares."""
        scale = np.abs(self.nodes).max(initial=np.finfo(float).tiny)
        terms, root = np.stack([np.ones_like(self.nodes), self.nodes / scale], axis=1), np.sqrt(self.counts)
        a, b = np.linalg.lstsq(terms * root[:, None], f(self.nodes) * root, rcond=1e-7)[0]
        return a, b / scale


def rounding_bits(values: np.ndarray, counts: np.ndarray | float = 1.0) -> float:
    """Return the bits to allow for rounding, which are twice the entropy of the negative eigenvalues' sizes.

    The lowest eigenvalue counts eight times more, since the negative ones mirror the positive only roughly when few.
    """
    terms = entropy_terms(-values)
    return float(2 * (counts * terms).sum() + 8 * terms.max(initial=0))


def rounding_notes(values: np.ndarray, counts: np.ndarray | float = 1.0) -> tuple[str, ...]:
    bits = rounding_bits(values, counts)
    if bits < ROUNDING_BITS or (error := entry_error(values, counts)) < FLOAT32_NOISE:
        return ()
    return (
        f"The matrix has negative eigenvalues, as if {_describe_precision(error)}. The interval is widened by "
        f"{bits:.2g} bits for that, and more passes will not narrow it. Compute and save the matrix in float32 or "
        "float64.",
    )


def refuse_if_indefinite(values: np.ndarray, counts: np.ndarray | float = 1.0) -> None:
    mass = float((counts * np.minimum(values, 0)).sum())
    if mass < -NEGATIVE_MASS and (error := entry_error(values, counts)) > COARSEST:
        advice = (
            f" It looks as if {_describe_precision(error)}: if so, compute and save it in float32."
            if error < 1e-2
            else ""
        )
        raise InputError(
            f"the matrix is not positive semi-definite: its negative eigenvalues sum to about {mass:.2g} "
            f"of its trace, the lowest being at most {values.min():.2g}. Entropy needs a Gram or kernel matrix.{advice}"
        )


def entry_error(values: np.ndarray, counts: np.ndarray | float = 1.0) -> float:
    """Return the entries' root-mean-square error, as a fraction of the mean diagonal.

    That is the norm of the noise in rho, half of whose square lies in the negative eigenvalues.
    """
    return math.sqrt(2 * (counts * np.minimum(values, 0) ** 2).sum())


def _describe_precision(error: float) -> str:
    digits = round(-math.log10(error * math.sqrt(12)))  # rounding to a step q errs by q / sqrt(12)
    like = {2: ", like bfloat16", 3: ", like float16"}.get(digits, "")
    unit = "digit" if digits == 1 else "digits"
    return f"its entries were rounded to a precision of about {digits} {unit}{like}"
