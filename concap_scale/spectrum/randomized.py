"""Randomised subspace iteration: leading eigenpairs, proven bounds, and the rest measured on fresh probes."""

import math
from dataclasses import dataclass, replace

import numpy as np

from concap_scale.spectrum.estimate import OnStep, lanczos
from concap_scale.spectrum.exact import eigenpairs, exact
from concap_scale.spectrum.interface import Checkpoint, Operator, Spectrum, Step, deflation_prefix
from concap_scale.spectrum.krylov import RESIDUAL, WIDTH, Deflation
from concap_scale.spectrum.quadrature import ROUNDING_BITS, entropy_terms, refuse_if_indefinite
from concap_scale.spectrum.tall import cholesky_q, column_norms, gram, times, with_noise

MAX_ITERATIONS = 20
NULL_RATIO = 1e-7  # of the largest eigenvalue: float32 products cannot tell a smaller one from 0


def subspace_width(rank: int) -> int:
    """Return how many columns to iterate on, which is twice the rank, rounded up to whole passes.

    In i iterations the k-th pair converges as `(eigenvalue[width] / eigenvalue[k]) ** i`.
    """
    return WIDTH * math.ceil(2 * rank / WIDTH)


@dataclass(frozen=True, eq=False)
class _RitzPairs:
    values: np.ndarray  # descending
    residuals: np.ndarray
    vectors: np.ndarray
    images: np.ndarray  # rho @ vectors

    @classmethod
    def of(cls, basis: np.ndarray, images: np.ndarray) -> "_RitzPairs":
        projected = gram(basis, images)
        values, rotation = np.linalg.eigh((projected + projected.T) / 2)
        values, rotation = values[::-1], rotation[:, ::-1]
        refuse_if_indefinite(values)
        vectors, images = times(basis, rotation), times(images, rotation)
        return cls(values, column_norms(images - vectors * values.astype(np.float32)), vectors, images)

    def worst_residual(self, rank: int) -> float:
        real = self.values[:rank] > NULL_RATIO * self.values[0]
        return float((self.residuals[:rank][real] / self.values[:rank][real]).max(initial=0))

    def n_converged(self, rank: int) -> int:
        return int(np.argmin(np.append((self.residuals < RESIDUAL * self.values)[:rank], False)))


def _iterate(operator: Operator, start: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
    basis = start / np.maximum(column_norms(start), 1e-30).astype(np.float32)
    basis = cholesky_q(cholesky_q(with_noise(basis, 1.0, rng)))
    images = np.empty_like(basis)
    for first in range(0, basis.shape[1], WIDTH):
        columns = slice(first, first + WIDTH)
        images[:, columns] = operator.multiply(np.ascontiguousarray(basis[:, columns]))
    return {"basis": basis, "images": images}


def _find_leading_pairs(
    operator: Operator, checkpoint: Checkpoint, rank: int, seed: int, max_passes: int, on_step: OnStep
) -> tuple[_RitzPairs, int]:
    """Iterate until `rank` pairs converge, progress stalls or half the passes are gone.

    Return the pairs and the passes spent. Only the latest iteration's checkpoint is kept.
    """
    width = subspace_width(rank)
    cost = width // WIDTH
    saved = ((i, checkpoint.load(f"subspace{i}")) for i in range(MAX_ITERATIONS, 0, -1))
    done, record = next(((i, found) for i, found in saved if found), (0, None))
    pairs = _RitzPairs.of(record["basis"], record["images"]) if record else None
    ended = bool(record and record["ended"].item())
    while pairs is None or (not ended and 2 * (done + 1) * cost <= max_passes):
        done += 1
        rng = np.random.default_rng([seed, 1 << 31, done])
        before = pairs.worst_residual(rank) if pairs and done > 3 else np.inf
        start = pairs.images if pairs else rng.standard_normal((operator.size, width), np.float32)
        pairs = record = None
        record = _iterate(operator, start, rng)
        pairs = _RitzPairs.of(record["basis"], record["images"])
        worst = pairs.worst_residual(rank)
        ended = (worst < RESIDUAL and done > 1) or worst > 0.9 * before or done == MAX_ITERATIONS
        checkpoint.save(f"subspace{done}", record | {"ended": np.array([ended])})
        checkpoint.drop(f"subspace{done - 1}")
        low, high = bounds(pairs.values, operator.size, None)
        on_step(Step(done * cost, (low + high) / 2, (high - low) / 2))
    return pairs, done * cost


def bounds(ritz_values: np.ndarray, size: int, sum_of_squares: float | None) -> tuple[float, float]:
    """Return limits on the entropy in bits, from the descending Ritz values of any subspace, converged or not."""
    theta = np.maximum(ritz_values, 0)
    rest = max(1 - theta.sum(), np.finfo(float).tiny)
    head = entropy_terms(theta).sum()
    # Averaging rho over the subspace's complement can only raise the entropy.
    high = head + rest * (np.log2(size - len(theta)) - np.log2(rest))
    # Eigenvalues interlace Ritz values, so the spectrum is majorised by theta with the rest on the largest.
    low = entropy_terms(np.append(theta[0] + rest, theta[1:])).sum()
    if sum_of_squares is not None:
        # The rest cannot be concentrated either, or the squares would sum to more.
        spare = max(sum_of_squares - (theta**2).sum(), 0) + 1e-6 * sum_of_squares
        low = max(low, head + rest * np.log2(2 * rest / (np.e * spare)))
    return max(0.0, float(low) - ROUNDING_BITS), float(min(np.log2(size), high + ROUNDING_BITS))


def randomized(
    operator: Operator,
    checkpoint: Checkpoint,
    *,
    rank: int,
    tol: float,
    seed: int,
    max_passes: int,
    cache_bytes: int,
    on_step: OnStep = lambda _: None,
) -> Spectrum:
    """Return the `rank` leading eigenpairs of `operator`, as far as they converge, and its entropy to `tol` bits."""
    if operator.size < subspace_width(rank) + 2 * WIDTH:
        return _add_vectors(exact(operator), operator, rank)
    pairs, spent = _find_leading_pairs(operator, checkpoint, rank, seed, max_passes, on_step)
    limits = bounds(pairs.values, operator.size, operator.sum_of_squares())
    count = pairs.n_converged(rank)
    found = Deflation(pairs.values[:count].copy(), pairs.vectors[:, :count].copy(), deflation_prefix(spent))
    residuals = pairs.residuals[:count]
    del pairs
    rest = lanczos(
        operator,
        checkpoint,
        tol=tol,
        seed=seed,
        max_passes=max_passes,
        cache_bytes=cache_bytes,
        on_step=on_step,
        deflation=found,
        spent=spent,
    )
    if rest.solver == "exact":
        return _add_vectors(rest, operator, rank)
    if rest.notes:  # the proofs assume that no eigenvalue is negative
        limits = min(limits[0], rest.entropy.interval[0]), max(limits[1], rest.entropy.interval[1])
    entropy = rest.entropy.within(*limits)
    return Spectrum(
        "randomized", operator.size, entropy, found.values, residuals, rest.rules, found.vectors, limits, rest.notes
    )


def _add_vectors(spectrum: Spectrum, operator: Operator, rank: int) -> Spectrum:
    """Add to an exact spectrum the eigenvectors and the bounds that the randomised solver promises."""
    _, vectors = eigenpairs(operator, min(rank, operator.size))
    return replace(spectrum, vectors=vectors.astype(np.float32), bounds=spectrum.entropy.interval)
