"""Each point's share of the entropy, and its influence on the entropy. The influences' spread is the sampling error.

The shares are the diagonal of `f(rho)`, with `f(p) = -p log2 p`.

With `S = N rho`, whose diagonal is 1, and `F = t (S + t)^-1`, leaving out concept i lowers N K by a constant and

    a_i = integral over t > 0 of [(F - F^2)_ii / F_ii - 1 / (1 + t)] dt / ln 2.

With e_nc the indicator of the concepts that give point n the class c, that point's influence is

    b_n = sum over c of e_nc^T (-log2 rho) e_nc / N,

and the mean of b is K.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from concap_scale.errors import ConcapError
from concap_scale.spectrum.exact import eigenpairs
from concap_scale.spectrum.interface import Checkpoint, Operator, Spectrum, deflation_prefix, step_name
from concap_scale.spectrum.krylov import NARROW, Krylov, Ritz
from concap_scale.spectrum.quadrature import entropy_terms
from concap_scale.spectrum.tall import add_product

VECTOR_BYTES = 1 << 27  # in a group of Ritz vectors; two are in memory at most, and each reads the basis again
LOG_STEP = 0.5  # of the trapezoidal rule in log t
HEAD = 32  # eigenvectors of the logarithm that count exactly after Lanczos
PROBES = 32  # that stand for the rest of it
DENSE_UP_TO = 600  # rows; at 3,000 every eigenpair costs 50 times the probes, and moves the error by under 1%
NULL = 1e-12  # an eigenvalue below this adds nothing to any b

Function = Callable[[np.ndarray], np.ndarray]
Load = Callable[[int], dict[str, np.ndarray]]


def exact_shares(operator: Operator) -> np.ndarray:
    """Return the (N,) shares in bits, from every eigenpair. This holds two N x N matrices."""
    values, vectors = eigenpairs(operator, operator.size)
    return np.einsum("ij,ij,j->i", vectors, vectors, entropy_terms(values))


def shares(spectrum: Spectrum, checkpoint: Checkpoint, diagonal: np.ndarray | float) -> np.ndarray:
    """Return the (N,) shares in bits, from the steps that an iterative solve left in `checkpoint`.

    This takes no further pass. `diagonal` is that of rho: 1 / N for labels. The shares sum to the solve's entropy.
    """
    return shares_with_errors(spectrum, checkpoint, diagonal)[0]


def shares_with_errors(
    spectrum: Spectrum, checkpoint: Checkpoint, diagonal: np.ndarray | float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the `shares` and their standard errors. The probes' noise cancels in the sum, but not in one share."""
    if not spectrum.rules:
        raise ValueError("an exact solve leaves no steps to take shares from; use exact_shares")
    count = len(spectrum.rules)
    found, variances, gaps = np.mean(
        [_estimate_batch(spectrum, checkpoint, batch, diagonal) for batch in range(count)], 0
    )
    return np.maximum(found, 0), np.sqrt(variances / count + gaps**2)


def _estimate_batch(
    spectrum: Spectrum, checkpoint: Checkpoint, batch: int, diagonal: np.ndarray | float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return what `_estimate_shares` finds from the stored steps of one batch."""
    size, stored = spectrum.size, spectrum.rules[batch]
    deflated, prefix = np.empty((size, 0), np.float32), ""
    if spectrum.vectors is not None:
        # The first reading follows the subspace iteration by one pass.
        deflated, prefix = spectrum.vectors, deflation_prefix(spectrum.entropy.history[0].passes - 1)
    width = stored.weights.shape[1]
    depth = (len(stored.known) - deflated.shape[1] + len(stored.nodes)) // width

    def load(index: int) -> dict[str, np.ndarray]:
        name = step_name(prefix, batch, index, narrow=width == NARROW)
        if (record := checkpoint.load(name)) is None:
            raise ConcapError(f"Shares come from the solver's steps, but {name} is gone. Solve again to have them.")
        return record

    ritz = Ritz.of([load(index)["coefficients"] for index in range(depth + 1)])
    return _estimate_shares(ritz, load, deflated, stored.known[: deflated.shape[1]], diagonal)


def shares_of_space(space: Krylov, size: int) -> np.ndarray:
    """Return rough (N,) shares of a matrix of labels, from one batch of probes."""
    none = np.empty((size, 0), np.float32)
    return _estimate_shares(space.ritz(), lambda index: {"basis": space.block(index)}, none, np.empty(0), 1 / size)[0]


def _estimate_shares(
    ritz: Ritz, load: Load, deflated: np.ndarray, known: np.ndarray, diagonal: np.ndarray | float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each row's share, its variance over the probes, and its part of half the gap between the two rules.

    This is the solver's estimator, row by row: the head exactly, a line through the tail exactly, and the rest by
    probes. `deflated` holds the eigenvectors that the probes stayed clear of, and `known` their eigenvalues.
    """
    size, width = len(deflated), ritz.probes.shape[1]
    reading = ritz.read(size, known)
    rule, head, tail = reading.rule, ritz.vectors[:, : ritz.head], ritz.vectors[:, ritz.head :]
    a, b = rule.line(entropy_terms)

    def beyond_line(p: np.ndarray) -> np.ndarray:
        return entropy_terms(p) - a - b * p

    # Each probe z's part in the tail, and g(rho) z for that part: the mean of their product is g(rho)'s diagonal.
    probes = ritz.probes[ritz.head :]
    both = _combine_basis(load, width, size, tail @ np.hstack([probes, beyond_line(rule.nodes)[:, None] * probes]))
    by_probe = np.multiply(both[:, :width], both[:, width:], out=both[:, :width])
    found = a + b * diagonal + by_probe.mean(axis=1, dtype=float)
    variances = by_probe.var(axis=1, ddof=1) / width

    in_tail, done = np.ones(size), 0
    for group in itertools.chain([deflated], _combine_in_groups(load, width, size, head)):
        found += np.einsum("ij,ij,j->i", group, group, beyond_line(rule.known[done : done + group.shape[1]]))
        in_tail -= np.einsum("ij,ij->i", group, group)
        done += group.shape[1]
    # The entropy is midway between the Gauss and Radau rules, which differ over the many smallest eigenvalues.
    gaps = reading.gaps.mean() / 2 * in_tail / in_tail.sum()
    return found - gaps, variances, gaps


def _combine_in_groups(load: Load, width: int, size: int, mixing: np.ndarray) -> Iterator[np.ndarray]:
    count = max(width, VECTOR_BYTES // (4 * size))
    for first in range(0, mixing.shape[1], count):
        yield _combine_basis(load, width, size, mixing[:, first : first + count])


def _combine_basis(load: Load, width: int, size: int, mixing: np.ndarray) -> np.ndarray:
    """Return `Q @ mixing` in float32, with one block of the basis Q in memory at a time."""
    product = np.zeros((size, mixing.shape[1]), np.float32)
    for index, part in enumerate(np.split(mixing.astype(np.float32), len(mixing) // width)):
        add_product(product, load(index)["basis"], part)
    return product


@dataclass(frozen=True, eq=False)
class Logarithm:
    """`-log2 rho`, or an unbiased estimate of it, as `level * I + vectors @ diag(weights) @ vectors.T`."""

    level: float
    vectors: np.ndarray  # (N, k) float32
    weights: np.ndarray  # (k,)


def exact_influence(operator: Operator, rows: np.ndarray) -> tuple[np.ndarray, Logarithm]:
    """Return `a` at `rows`, and the logarithm from which `b` follows, from every eigenpair."""
    values, vectors = eigenpairs(operator, operator.size)
    squares = vectors[rows] ** 2
    a = _integrate_influence(lambda f: squares @ f(np.maximum(values, 0)), operator.size)
    kept = values > NULL
    return a, Logarithm(0.0, np.ascontiguousarray(vectors[:, kept], np.float32), -np.log2(values[kept]))


def probed_influence(space: Krylov, size: int, rows: np.ndarray) -> tuple[np.ndarray, Logarithm]:
    """Return `a` at `rows`, and the logarithm from which `b` follows, from Lanczos steps.

    The head counts exactly, and so does a line through the tail. The probes estimate the rest.
    """
    ritz = space.ritz()
    head, values = ritz.head, np.maximum(ritz.values, NULL)
    rule = ritz.read(size, np.empty(0)).rule

    # The logarithm has fewer exact eigenvectors, since each of its columns costs a sweep over the sampled labels.
    few = min(head, HEAD)
    logs, probes = -np.log2(values), ritz.probes[few:, :PROBES]
    level = float(np.average(logs[few:], weights=values[few:] * (probes**2).sum(axis=1)))
    z, image = ritz.vectors[:, few:] @ probes, ritz.vectors[:, few:] @ ((logs[few:, None] - level) * probes)
    # The mean of `z image^T` is the rest of the logarithm, and x y = ((x + y)^2 - (x - y)^2) / 4.
    mixing = np.hstack([ritz.vectors[:, :few], z + image, z - image])
    weights = np.concatenate([logs[:few] - level, np.repeat([1, -1], PROBES) / (4 * PROBES)])
    vectors, basis_rows = space.combine(mixing, rows)

    # Row i's weight on a Ritz value: the square of its eigenvector in the head, and what the probes see in the tail.
    ritz_rows = basis_rows @ ritz.vectors
    in_head, in_tail, probes = ritz_rows[:, :head], ritz_rows[:, head:], ritz.probes[head:]
    masses = np.hstack([in_head**2, in_tail * (in_tail @ probes @ probes.T) / probes.shape[1]])

    def diagonal(f: Function) -> np.ndarray:
        offset, slope = rule.line(lambda p: f(np.maximum(p, 0)))
        return offset + slope / size + masses @ (f(values) - offset - slope * values)

    return _integrate_influence(diagonal, size), Logarithm(level, vectors, weights)


def _integrate_influence(diagonal: Callable[[Function], np.ndarray], size: int) -> np.ndarray:
    """Return `a` in bits, given a function that finds the diagonal of f(rho)."""

    def integrand(t: float) -> np.ndarray:
        # Both limits follow from the unit diagonal of S, and they keep the probes' noise out of the division.
        first = np.maximum(diagonal(lambda p: t / (size * p + t)), t / (1 + t))
        second = diagonal(lambda p: t * size * p / (size * p + t) ** 2)
        return t * (np.clip(second / first, 0, 1 / (1 + t)) - 1 / (1 + t))

    grid = np.exp(np.arange(-9, np.log(size) + 9, LOG_STEP))
    return np.sum([integrand(t) for t in grid], axis=0) * LOG_STEP / np.log(2)
