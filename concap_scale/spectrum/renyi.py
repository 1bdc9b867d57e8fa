"""Renyi entropies from a spectrum that has been measured already."""

import math

import numpy as np

from concap_scale.errors import InputError
from concap_scale.spectrum.quadrature import sampling_error
from concap_scale.spectrum.results import Estimate, Spectrum


def renyi(spectrum: Spectrum, order: float) -> Estimate:
    """`log2(sum(p ** order)) / (1 - order)`.

    Above order 1 the power is smoother at 0 than `p log p` is, so the rule that resolved the entropy resolves
    it too, and the entropy's own half-width is allowed for quadrature and rounding.
    """
    if not order >= 1:
        raise InputError(f"Renyi orders from 1 up are supported, not {order}: lower ones hang on the unresolved tail.")
    entropy = spectrum.entropy
    if order < 1 + 1e-6:
        return entropy
    rules = spectrum.rules
    top = float(np.concatenate([spectrum.eigenvalues, spectrum.tail()[0]]).max())
    if order == math.inf:
        # A Ritz value that has not converged only bounds the largest eigenvalue from below.
        low = -math.log2(top) - entropy.half_width if len(spectrum.eigenvalues) else 0.0
        found = Estimate(-math.log2(top), (low, -math.log2(top) + entropy.half_width), low > 0 or top > 0.999)
        return found.within(0.0, math.log2(spectrum.size))

    def power(p: np.ndarray) -> np.ndarray:
        return (np.maximum(p, 0) / top) ** order  # scaled, or high orders underflow

    def bits(total: float) -> float:
        return (math.log2(max(total, 1.0)) + order * math.log2(top)) / (1 - order)

    if rules:
        samples = np.concatenate([rule.samples(power) for rule in rules])
        total, error = float(samples.mean()), sampling_error(samples)
    else:
        total, error = float(power(spectrum.eigenvalues).sum()), 0.0
    interval = (bits(total + error) - entropy.half_width, bits(total - error) + entropy.half_width)
    return Estimate(bits(total), interval, entropy.converged).within(0.0, math.log2(spectrum.size))
