"""Renyi entropies from a spectrum that has been measured already, each with bounds of its own.

They rest only on what every stored result has: the converged eigenvalues, the Gauss rules and the entropy.

After k steps, a probe's Gauss rule has the true moments up to degree 2k - 1. Among all measures on an interval with
those moments, the k-point Gauss rule and the Lobatto rule with a node at each end give the least and the greatest
sum of any power, in one order or the other (the theorem of Markov and Krein).
"""

import math
from dataclasses import replace
from numbers import Real

import numpy as np

from concap_scale.errors import InputError
from concap_scale.spectrum.interface import Estimate, Spectrum
from concap_scale.spectrum.krylov import RESIDUAL
from concap_scale.spectrum.quadrature import ROUNDING_BITS, Quadrature, entropy_terms, entry_error, sampling_error

RESOLVED_BITS = 0.01  # an order is `converged` if its half-width is within this, or within the entropy's
SKEW = 1.3  # on Student's t: where few eigenvalues carry a high power, its samples are as skewed as a chi-square
MOST_STEPS = 24  # further moments would narrow the bounds by less than the probes' noise
LEAST_WEIGHT = 0.4  # an eigenvector's mean square over 32 probes falls below this once in 1,000; over 64, almost never


def renyi(spectrum: Spectrum, order: float | str) -> Estimate:
    """Return `log2(sum(p ** order)) / (1 - order)`, for an order from 1 to "inf", or from 0 after an exact solve."""
    order, entropy = _check_order(order, spectrum), spectrum.entropy
    if abs(order - 1) < 1e-6:
        return entropy
    found = _from_rules(spectrum, order) if spectrum.rules else _from_eigenvalues(spectrum, order)
    # Rounding can move a whole diagonal one way, and with it the trace that every eigenvalue is divided by.
    drift = 6 * (entry_error(*spectrum.tail()) + entry_error(spectrum.eigenvalues))
    found = replace(found, interval=(found.interval[0] - drift, found.interval[1] + drift))
    found = found.within(0.0, math.log2(spectrum.size))
    resolved = found.half_width <= max(entropy.half_width, RESOLVED_BITS)
    return replace(found, converged=entropy.converged and resolved)


def _check_order(order: float | str, spectrum: Spectrum) -> float:
    if isinstance(order, str) and order.strip().lower() in ("inf", "infinity"):
        return math.inf
    if not isinstance(order, Real) or not float(order) >= 0:
        raise InputError(f'A Renyi order is a number from 0 up, or "inf", not {order!r}.')
    if float(order) < 1 and spectrum.rules:
        raise InputError(
            f"The {spectrum.solver} solver gives Renyi orders from 1 up, not {order}: lower ones hang on the smallest "
            "eigenvalues, which it does not resolve. Use --solver exact."
        )
    return float(order)


class _Power:
    """Computes `(p / top) ** order`, and 0 for p <= 0. Without `top`, high orders would underflow.

    Near order 1 the sum is divided by almost 0, so the part that the trace fixes is taken out, and no error in the
    trace is magnified.
    """

    def __init__(self, order: float, top: float) -> None:
        self._order, self._top = order, top
        self._slope = 1.0 if abs(order - 1) < 0.5 else 0.0

    def __call__(self, p: np.ndarray) -> np.ndarray:
        scaled = np.maximum(p, 0) / self._top
        return np.where(p > 0, scaled**self._order, 0) - self._slope * scaled

    def bits(self, total: float) -> float:
        total += self._slope / self._top
        if total <= 0:
            return math.copysign(math.inf, self._order - 1)
        return math.log2(total) / (1 - self._order) + math.log2(self._top) * (self._order / (1 - self._order))


def _from_eigenvalues(spectrum: Spectrum, order: float) -> Estimate:
    """Find the Renyi entropy from all the eigenvalues.

    Each may be off by LAPACK's error, and in a rounded matrix by twice the depth of the lowest.
    """
    values = spectrum.eigenvalues
    error = max(float(spectrum.residuals.max()), -2 * float(values[-1]))
    top = float(values[0])
    least, most = -math.log2(top + error), -math.log2(max(top - error, 1 / spectrum.size))
    if order == math.inf:
        return Estimate(-math.log2(top), (least, most), True)
    power = _Power(order, top + error)
    at = np.where(values > spectrum.residuals, values, 0)  # or a low order would count zeros as eigenvalues
    terms = np.stack([power(at), power(values - error), power(values + error)])
    low, high = sorted(power.bits(float(ends.sum())) for ends in (terms.min(axis=0), terms.max(axis=0)))
    slack = 1e-14 / abs(order - 1)  # for the arithmetic here
    found = Estimate(power.bits(float(terms[0].sum())), (low - slack, high + slack), True)
    return found.within(least, most * order / (order - 1) if order > 1 else math.inf)


class TailMoments:
    """The moments of a rule's tail, and the two extreme spectra that have them.

    The rule's first `deflated` known eigenvalues did not come from its own steps.
    """

    def __init__(self, rule: Quadrature, deflated: int) -> None:
        self.rule = rule
        steps = (len(rule.known) - deflated + len(rule.nodes)) // rule.weights.shape[1]
        self._steps = min(steps, MOST_STEPS)
        self._jacobi = _tridiagonalise(rule.nodes, rule.weights, self._steps)

    def gauss(self) -> Quadrature:
        return self._make_rule(self._jacobi)

    def lobatto(self, ceiling: float) -> Quadrature:
        """Return the rule with a node at `ceiling`, above all others, and one at 0 or below any negative node."""
        floor = min(0.0, 2 * float(self.rule.nodes.min())) - 1e-12 * ceiling
        unit = np.eye(self._steps)
        low, high = (np.linalg.inv(self._jacobi - end * unit)[:, -1, -1] for end in (floor, ceiling))
        coupling = (ceiling - floor) / (low - high)
        jacobi = np.pad(self._jacobi, ((0, 0), (0, 1), (0, 1)))
        jacobi[:, -1, -1], jacobi[:, -1, -2] = floor + low * coupling, np.sqrt(coupling)
        return self._make_rule(jacobi, ceiling)

    def could_hide(self, values: np.ndarray) -> np.ndarray:
        """Return whether the tail could have an eigenvalue at each of `values`, which lie above its nodes.

        It would carry at least `LEAST_WEIGHT * value` of the probes' trace, and the moments leave at most
        `1 / sum(q(value) ** 2)` at one place, for the orthonormal polynomials q of that trace (Christoffel's function).
        """
        mass = self.rule.counts * np.abs(self.rule.nodes) + np.finfo(float).tiny
        (jacobi,) = _tridiagonalise(self.rule.nodes, mass[:, None], self._steps)
        before, q = np.zeros_like(values), np.ones_like(values)
        squares = q**2
        for k in range(self._steps - 1):
            behind = jacobi[k, k - 1] * before if k else 0
            before, q = q, np.clip(((values - jacobi[k, k]) * q - behind) / max(jacobi[k + 1, k], 1e-30), -1e50, 1e50)
            squares += q**2
        return LEAST_WEIGHT * values * squares <= mass.sum()

    def _make_rule(self, jacobi: np.ndarray, ceiling: float = np.inf) -> Quadrature:
        """Return the probes' Jacobi matrices as one rule, in which each probe has weight only on its own nodes."""
        nodes, vectors = np.linalg.eigh(jacobi, UPLO="L")
        own = vectors[:, 0] ** 2 * self.rule.weights.sum(axis=0)[:, None]
        weights = (own[:, :, None] * np.eye(len(own))[:, None]).reshape(nodes.size, -1)
        return Quadrature(self.rule.size, self.rule.known, np.minimum(nodes.ravel(), ceiling), weights)


def _tridiagonalise(nodes: np.ndarray, weights: np.ndarray, steps: int) -> np.ndarray:
    """Run Lanczos on diag(`nodes`) from the root of each column of `weights`, and return (b, steps, steps)."""
    basis = np.zeros((weights.shape[1], steps, len(nodes)))
    jacobi = np.zeros((len(basis), steps, steps))
    noise = np.random.default_rng(0).standard_normal(len(nodes)) * 1e-14  # goes on where a measure has few points
    vector = np.sqrt(weights.T) + noise
    for k in range(steps):
        for _ in range(2):
            vector = vector - (vector[:, None] @ basis[:, :k].mT @ basis[:, :k])[:, 0]
        norms = np.linalg.norm(vector, axis=1)
        basis[:, k] = vector / norms[:, None]
        vector = basis[:, k] * nodes
        jacobi[:, k, k] = np.einsum("ij,ij->i", vector, basis[:, k])
        if k:
            jacobi[:, k, k - 1] = jacobi[:, k - 1, k] = norms
        vector += np.roll(noise, k + 1) * np.abs(nodes).max()
    return jacobi


def _from_rules(spectrum: Spectrum, order: float) -> Estimate:
    deflated = len(spectrum.eigenvalues) if spectrum.solver == "randomized" else 0
    tails = [TailMoments(rule, deflated) for rule in spectrum.rules]
    seen = max(float(np.append(rule.known, rule.nodes).max()) for rule in spectrum.rules)
    entropy = spectrum.entropy  # taken at twice its half-width, so that its own misses are not added to these
    peaked = _most_peaked(entropy.bits - 2 * entropy.half_width, spectrum.size)
    ceilings = [min(_find_ceiling(tail, deflated), max(peaked[0], seen * (1 + 1e-6))) for tail in tails]
    # A Ritz value is never above the largest eigenvalue, and a converged one is within its residual of it.
    largest = max(seen, *ceilings, *(spectrum.eigenvalues + spectrum.residuals)[:1].tolist())
    least, most = -math.log2(largest) - ROUNDING_BITS, -math.log2(seen) + ROUNDING_BITS
    if order == math.inf:
        return Estimate(-math.log2(seen), (least, most), True)

    power = _Power(order, largest)

    def pooled(rules: list[Quadrature]) -> np.ndarray:
        return np.concatenate([rule.samples(power) for rule in rules])

    totals = [float(pooled(list(spectrum.rules)).mean())]
    # A shallow rule shows only part of what lies below 0, and the extreme rules blur that part further.
    rounding = 4 * max(float(rule.counts @ np.abs(power(-rule.nodes))) for rule in spectrum.rules)
    for rules in [tail.gauss() for tail in tails], [t.lobatto(c) for t, c in zip(tails, ceilings, strict=True)]:
        samples = pooled(rules)
        error = SKEW * sampling_error(samples) + rounding
        totals += [float(samples.mean()) - error, float(samples.mean()) + error]
    bits = [power.bits(total) for total in totals]
    found = Estimate(bits[0], (min(bits) - ROUNDING_BITS, max(bits) + ROUNDING_BITS), True)
    # The largest eigenvalue alone gives a part of the sum, and the entropies fall as the order grows.
    most = min(most * order / (order - 1), entropy.bits + 2 * entropy.half_width)
    of_peaked = _Power(order, peaked[0])
    return found.within(max(least, of_peaked.bits(float(of_peaked(peaked).sum())) - ROUNDING_BITS), most)


def _find_ceiling(tail: TailMoments, deflated: int) -> float:
    """Return a value that no eigenvalue of the tail passes."""
    rule = tail.rule
    top = max(float(rule.nodes.max()), 1e-12)
    candidates = top * (1 + np.geomspace(1e-6, 1 / top, 1000))
    possible = tail.could_hide(candidates) & (candidates < 1)
    if len(rule.known) > deflated:  # Lanczos counts a value exactly only when none above it is missing
        possible &= candidates < rule.known.min() * (1 + RESIDUAL)
    return float(candidates[np.argmin(possible)])


def _most_peaked(bits: float, size: int) -> np.ndarray:
    """Return a spectrum of one large eigenvalue and an even spread of the rest, with `bits` of entropy or just under.

    No spectrum with as much entropy has a larger eigenvalue, or less Renyi entropy of any order above 1.
    """
    peaks = np.geomspace(1 / size, 1, 10_000)
    rest = (1 - peaks) / (size - 1)
    first = np.argmax(entropy_terms(peaks) + (size - 1) * entropy_terms(rest) <= max(bits, 0))
    return np.append(peaks[first], np.full(size - 1, rest[first]))
