"""All that a batch of probes knows for certain of the tail, and the two extreme spectra that would look the same.

After k steps, a probe's Gauss rule has the true moments up to degree 2k - 1. Among all measures on an interval with
those moments, the k-point Gauss rule and the Lobatto rule with a node at each end give the least and the greatest
sum of any power, in one order or the other (the theorem of Markov and Krein).
"""

import numpy as np

from concap_scale.spectrum.quadrature import Quadrature

MOST_STEPS = 24  # further moments would narrow the bounds by less than the probes' noise
LEAST_WEIGHT = 0.4  # an eigenvector's mean square over 32 probes falls below this once in 1,000; over 64, almost never


class TailMoments:
    """Of a rule whose first `deflated` known eigenvalues did not come from its own steps."""

    def __init__(self, rule: Quadrature, deflated: int) -> None:
        self.rule = rule
        steps = (len(rule.known) - deflated + len(rule.nodes)) // rule.weights.shape[1]
        self._steps = min(steps, MOST_STEPS)
        self._jacobi = _jacobi(rule.nodes, rule.weights, self._steps)

    def gauss(self) -> Quadrature:
        return self._rule_of(self._jacobi)

    def lobatto(self, ceiling: float) -> Quadrature:
        """With nodes at `ceiling`, which is above every node, and at 0, or just below all nodes if one is negative."""
        floor = min(0.0, 2 * float(self.rule.nodes.min())) - 1e-12 * ceiling
        unit = np.eye(self._steps)
        low, high = (np.linalg.inv(self._jacobi - end * unit)[:, -1, -1] for end in (floor, ceiling))
        coupling = (ceiling - floor) / (low - high)
        jacobi = np.pad(self._jacobi, ((0, 0), (0, 1), (0, 1)))
        jacobi[:, -1, -1], jacobi[:, -1, -2] = floor + low * coupling, np.sqrt(coupling)
        return self._rule_of(jacobi, ceiling)

    def could_hide(self, values: np.ndarray) -> np.ndarray:
        """Whether the tail could have an eigenvalue at each of `values`, which lie above its nodes.

        It would carry at least `LEAST_WEIGHT * value` of the probes' trace, and the moments leave at most
        `1 / sum(q(value) ** 2)` at one place, for the orthonormal polynomials q of that trace (Christoffel's function).
        """
        mass = self.rule.counts * np.abs(self.rule.nodes) + np.finfo(float).tiny
        (jacobi,) = _jacobi(self.rule.nodes, mass[:, None], self._steps)
        before, q = np.zeros_like(values), np.ones_like(values)
        squares = q**2
        for k in range(self._steps - 1):
            behind = jacobi[k, k - 1] * before if k else 0
            before, q = q, np.clip(((values - jacobi[k, k]) * q - behind) / max(jacobi[k + 1, k], 1e-30), -1e50, 1e50)
            squares += q**2
        return LEAST_WEIGHT * values * squares <= mass.sum()

    def _rule_of(self, jacobi: np.ndarray, ceiling: float = np.inf) -> Quadrature:
        """Each probe has nodes of its own, where the others have no weight."""
        nodes, vectors = np.linalg.eigh(jacobi, UPLO="L")
        own = vectors[:, 0] ** 2 * self.rule.weights.sum(axis=0)[:, None]
        weights = (own[:, :, None] * np.eye(len(own))[:, None]).reshape(nodes.size, -1)
        return Quadrature(self.rule.size, self.rule.known, np.minimum(nodes.ravel(), ceiling), weights)


def _jacobi(nodes: np.ndarray, weights: np.ndarray, steps: int) -> np.ndarray:
    """(b, steps, steps): Lanczos on the diagonal matrix of `nodes`, from the root of each column of `weights`."""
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
