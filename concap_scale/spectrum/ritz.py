"""What a block Lanczos basis says of the spectrum: Ritz pairs, a Gauss rule, and how far off that rule can be."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from concap_scale.spectrum.quadrature import Quadrature, entropy_terms
from concap_scale.spectrum.rounding import refuse_if_indefinite

RESIDUAL = 1e-3  # relative, for a Ritz value to count exactly; 5e-2 biases the estimate by five standard errors
SEPARATION = 0.95
LOG_STEP = 1.0  # of the trapezoidal rule for the gap, which is then right to 1 part in 1,000


@dataclass(frozen=True, eq=False)
class Reading:
    """What one batch of probes says at one depth."""

    rule: Quadrature
    residuals: np.ndarray  # of the Ritz values that count exactly
    samples: np.ndarray  # Gauss estimates of the entropy in bits, one per probe
    gaps: np.ndarray  # Gauss minus Gauss-Radau, one per probe: the truth lies between the two rules


@dataclass(frozen=True, eq=False)
class Ritz:
    """The eigenpairs of `T = Q^T rho Q`, for a basis Q of k columns that grew from b probes."""

    values: np.ndarray  # (k,) descending
    vectors: np.ndarray  # (k, k), in the terms of Q
    probes: np.ndarray  # (k, b): each probe's part along each Ritz vector
    misfits: np.ndarray  # (b, k): `rho u - theta u` for each Ritz vector u, in the terms of the next block
    head: int  # how many of the first values count exactly

    @classmethod
    def of(cls, columns: Sequence[np.ndarray]) -> "Ritz":
        """From the steps' coefficients: R of the probes, then T's block columns, each above its R."""
        width = columns[0].shape[1]
        t = np.zeros((width * (len(columns) - 1),) * 2)
        for index, column in enumerate(columns[1:], 1):
            t[: index * width, (index - 1) * width : index * width] = column[:-width]
        values, vectors = np.linalg.eigh(t.T, UPLO="L")
        values, vectors = values[::-1], np.ascontiguousarray(vectors[:, ::-1])
        misfits = columns[-1][-width:] @ vectors[-width:]
        head = _count_converged(values, np.linalg.norm(misfits, axis=0), width)
        return cls(values, vectors, vectors[:width].T @ columns[0], misfits, head)

    def read(self, size: int, deflated: np.ndarray) -> Reading:
        """For a matrix with `size` rows, whose eigenvalues `deflated` the probes stayed clear of."""
        head, weights = self.head, self.probes**2
        refuse_if_indefinite(self.values, weights.mean(axis=1))
        rule = Quadrature(size, np.concatenate([deflated, self.values[:head]]), self.values[head:], weights[head:])
        # A probe's gap goes with the part of the tail's trace that it caught, and the true trace is known.
        gaps, caught = self.gaps(), np.abs(rule.nodes) @ rule.weights
        gaps -= gaps.mean() / max(caught.mean(), 1e-30) * (rule.nodes @ rule.weights - (1 - rule.known.sum()))
        return Reading(rule, np.linalg.norm(self.misfits[:, :head], axis=0), rule.samples(entropy_terms), gaps)

    def gaps(self) -> np.ndarray:
        """For each probe, the Gauss rule's entropy less that of the Gauss-Radau rule with b nodes at 0, in bits.

        `-x ln x` is the integral over s > 0 of `x / (x + s) - x / (1 + s)`, and the two rules' resolvents differ by
        a Schur complement. With the misfits G and `X = G diag(1 / (theta + s)) probes`, the gap is the integral of
        `X^T (I + G diag(1 / (theta (theta + s))) G^T)^-1 X`, which needs no second eigenproblem.
        """
        g = self.misfits
        # Rounding leaves null eigenvalues on either side of 0, where they are as good as nodes of the Radau rule.
        theta = np.maximum(np.abs(self.values), 1e-5 * np.linalg.norm(g, axis=0) + 1e-30)

        def integrand(s: float) -> np.ndarray:
            scaled = g / (theta + s)
            x = scaled @ self.probes
            return s * np.einsum("ij,ij->j", x, np.linalg.solve(np.eye(len(g)) + (scaled / theta) @ g.T, x))

        # Far below the lowest node the integrand grows as s, so the terms there sum as a geometric series.
        s = max(theta.min(), 1e-13) * np.exp(-4.0)
        last = integrand(s)
        total = last / (1 - np.exp(-LOG_STEP))
        while last.sum() > 1e-4 * total.sum():
            s *= np.exp(LOG_STEP)
            last = integrand(s)
            total += last
        return total * LOG_STEP / np.log(2)


def _count_converged(theta: np.ndarray, residuals: np.ndarray, width: int) -> int:
    """How many of the descending Ritz values are eigenvalues, with none missing between them.

    A block sees at most `width` copies of an eigenvalue. A value that fills the block may have more.
    """
    below = np.concatenate([theta[width - 1 :], np.full(width - 1, np.inf)])
    return int(np.argmin((residuals < RESIDUAL * theta) & (below < SEPARATION * theta)))
