"""Every eigenvalue, from LAPACK: the one solver that holds N x N in memory."""

from typing import Any

import numpy as np
from threadpoolctl import threadpool_info

from concap_scale.borrowed import blas_threads
from concap_scale.spectrum.interface import Estimate, Operator, Spectrum
from concap_scale.spectrum.quadrature import entropy_terms, refuse_if_indefinite, rounding_bits, rounding_notes

COPY_UP_TO = 1500  # NumPy copies the matrix, which up to this size costs less than importing scipy.linalg


def exact(operator: Operator) -> Spectrum:
    size, rho = operator.size, operator.dense()
    ascending = np.linalg.eigvalsh(rho) if size <= COPY_UP_TO else _eigh_in_place(rho, eigvals_only=True)
    eigenvalues = ascending[::-1].copy()
    refuse_if_indefinite(eigenvalues)
    # Each eigenvalue is off by a modest multiple of eps * |rho|, which matters most to those at 0.
    error = np.full(size, np.finfo(float).eps * np.sqrt(size) * eigenvalues[0])
    bits = float(entropy_terms(eigenvalues).sum())
    half_width = float(entropy_terms(error).sum()) + rounding_bits(eigenvalues)
    entropy = Estimate(bits, (bits - half_width, bits + half_width), converged=True).within(0.0, float(np.log2(size)))
    return Spectrum("exact", size, entropy, eigenvalues, error, notes=rounding_notes(eigenvalues))


def eigenpairs(operator: Operator, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the `count` leading eigenvalues, descending, and their (N, count) eigenvectors."""
    values, vectors = _eigh_in_place(operator.dense(), subset_by_index=(operator.size - count, operator.size - 1))
    return values[::-1], vectors[:, ::-1]


def _eigh_in_place(rho: np.ndarray, **options: Any) -> Any:
    import scipy.linalg

    # SciPy brings a BLAS of its own, which a limit on the threads misses if it is loaded only now.
    with blas_threads(
        min((pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"), default=1)
    ):
        # The transpose is the same matrix in the order that LAPACK can overwrite without a copy.
        return scipy.linalg.eigh(rho.T, overwrite_a=True, check_finite=False, **options)
