"""Every eigenvalue, from LAPACK: the one solver that holds N x N in memory."""

import numpy as np
import scipy.linalg

from concap_scale.spectrum.protocols import Operator
from concap_scale.spectrum.quadrature import entropy_terms, refuse_if_indefinite
from concap_scale.spectrum.results import Estimate, Spectrum


def exact(operator: Operator) -> Spectrum:
    size = operator.size
    # The transpose is the same matrix in the order that LAPACK can overwrite without a copy.
    eigenvalues = scipy.linalg.eigvalsh(operator.dense().T, overwrite_a=True, check_finite=False)[::-1].copy()
    refuse_if_indefinite(eigenvalues)
    # Each eigenvalue is off by a modest multiple of eps * |rho|, which matters most to those at 0.
    error = np.full(size, np.finfo(float).eps * np.sqrt(size) * eigenvalues[0])
    bits, half_width = float(entropy_terms(eigenvalues).sum()), float(entropy_terms(error).sum())
    entropy = Estimate(bits, (bits - half_width, bits + half_width), converged=True)
    return Spectrum("exact", size, entropy.within(0.0, float(np.log2(size))), eigenvalues, error)
