"""Each row's part of the entropy: the diagonal of `f(rho)`, with `f(p) = -p log2 p`."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from concap_scale.errors import ConcapError
from concap_scale.spectrum.exact import eigenpairs
from concap_scale.spectrum.krylov import NARROW, Krylov
from concap_scale.spectrum.protocols import Checkpoint, Operator
from concap_scale.spectrum.quadrature import entropy_terms
from concap_scale.spectrum.record_names import deflation_prefix, step_name
from concap_scale.spectrum.results import Spectrum
from concap_scale.spectrum.ritz import Ritz
from concap_scale.spectrum.tall import add_product

VECTOR_BYTES = 1 << 27  # in a group of Ritz vectors; two are in memory at most, and each reads the basis again

Load = Callable[[int], dict[str, np.ndarray]]


def exact_shares(operator: Operator) -> np.ndarray:
    """(N,) bits, from every eigenpair. It holds two N x N matrices."""
    values, vectors = eigenpairs(operator, operator.size)
    return np.einsum("ij,ij,j->i", vectors, vectors, entropy_terms(values))


def shares(spectrum: Spectrum, checkpoint: Checkpoint, diagonal: np.ndarray | float) -> np.ndarray:
    """(N,) bits, from the steps that an iterative solve left in `checkpoint`, with no further pass.

    `diagonal` is that of rho: 1 / N for labels. The shares sum to the solve's entropy.
    """
    return shares_with_errors(spectrum, checkpoint, diagonal)[0]


def shares_with_errors(
    spectrum: Spectrum, checkpoint: Checkpoint, diagonal: np.ndarray | float
) -> tuple[np.ndarray, np.ndarray]:
    """The `shares`, and the standard error of each. The probes' noise cancels in the sum, but not in one share."""
    if not spectrum.rules:
        raise ValueError("an exact solve leaves no steps to take shares from; use exact_shares")
    count = len(spectrum.rules)
    found, variances, gaps = np.mean([_of_batch(spectrum, checkpoint, batch, diagonal) for batch in range(count)], 0)
    return np.maximum(found, 0), np.sqrt(variances / count + gaps**2)


def _of_batch(
    spectrum: Spectrum, checkpoint: Checkpoint, batch: int, diagonal: np.ndarray | float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return what `_of_steps` finds from the stored steps of one batch."""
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
    return _of_steps(ritz, load, deflated, stored.known[: deflated.shape[1]], diagonal)


def shares_of_space(space: Krylov, size: int) -> np.ndarray:
    """Return rough (N,) shares of a matrix of labels, from one batch of probes."""
    none = np.empty((size, 0), np.float32)
    return _of_steps(space.ritz(), lambda index: {"basis": space.block(index)}, none, np.empty(0), 1 / size)[0]


def _of_steps(
    ritz: Ritz, load: Load, deflated: np.ndarray, known: np.ndarray, diagonal: np.ndarray | float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The solver's estimator, row by row: the head exactly, a line through the tail exactly, and the rest by probes.

    With each share come its variance over the probes, and its part of half the gap between the quadrature rules.
    `deflated` holds the eigenvectors that the probes stayed clear of, and `known` their eigenvalues.
    """
    size, width = len(deflated), ritz.probes.shape[1]
    reading = ritz.read(size, known)
    rule, head, tail = reading.rule, ritz.vectors[:, : ritz.head], ritz.vectors[:, ritz.head :]
    a, b = rule.line(entropy_terms)

    def beyond_line(p: np.ndarray) -> np.ndarray:
        return entropy_terms(p) - a - b * p

    # Each probe z's part in the tail, and g(rho) z for that part: the mean of their product is g(rho)'s diagonal.
    probes = ritz.probes[ritz.head :]
    both = _combined(load, width, size, tail @ np.hstack([probes, beyond_line(rule.nodes)[:, None] * probes]))
    by_probe = np.multiply(both[:, :width], both[:, width:], out=both[:, :width])
    found = a + b * diagonal + by_probe.mean(axis=1, dtype=float)
    variances = by_probe.var(axis=1, ddof=1) / width

    in_tail, done = np.ones(size), 0
    for group in itertools.chain([deflated], _in_groups(load, width, size, head)):
        found += np.einsum("ij,ij,j->i", group, group, beyond_line(rule.known[done : done + group.shape[1]]))
        in_tail -= np.einsum("ij,ij->i", group, group)
        done += group.shape[1]
    # The entropy is midway between the Gauss and Radau rules, which differ over the many smallest eigenvalues.
    gaps = reading.gaps.mean() / 2 * in_tail / in_tail.sum()
    return found - gaps, variances, gaps


def _in_groups(load: Load, width: int, size: int, mixing: np.ndarray) -> Iterator[np.ndarray]:
    count = max(width, VECTOR_BYTES // (4 * size))
    for first in range(0, mixing.shape[1], count):
        yield _combined(load, width, size, mixing[:, first : first + count])


def _combined(load: Load, width: int, size: int, mixing: np.ndarray) -> np.ndarray:
    """`Q @ mixing` in float32, with one block of the basis Q in memory at a time."""
    product = np.zeros((size, mixing.shape[1]), np.float32)
    for index, part in enumerate(np.split(mixing.astype(np.float32), len(mixing) // width)):
        add_product(product, load(index)["basis"], part)
    return product
