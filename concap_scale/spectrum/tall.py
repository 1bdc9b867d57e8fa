"""Linear algebra on tall float32 blocks, with every small matrix in float64.

Work is cut into slabs of rows that fit in cache. Their bounds are fixed and their results are summed in order,
so the answer is the same to the bit on any number of threads, which a threaded BLAS does not promise.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from concap_scale.borrowed import blas_threads

SLAB_ROWS = 2048
NOISE = 1e-7

T = TypeVar("T")
_map: contextvars.ContextVar[Callable[..., Iterator]] = contextvars.ContextVar("map", default=map)


@contextlib.contextmanager
def threads(count: int) -> Iterator[None]:
    """Share out the slabs of this thread's calls over `count` threads, each with a serial BLAS."""
    with blas_threads(1), ThreadPoolExecutor(count, "concap-algebra") as pool:
        token = _map.set(pool.map if count > 1 else map)
        try:
            yield
        finally:
            _map.reset(token)


def _by_slab(work: Callable[[slice], T], n_rows: int) -> Iterator[T]:
    return _map.get()(work, [slice(start, start + SLAB_ROWS) for start in range(0, n_rows, SLAB_ROWS)])


def gram(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return `a.T @ b` in float64."""

    def part(rows: slice) -> np.ndarray:
        left = a[rows].astype(float)
        return left.T @ (left if b is a else b[rows].astype(float))

    return sum(_by_slab(part, len(a)), np.zeros((a.shape[1], b.shape[1])))


def times(a: np.ndarray, small: np.ndarray) -> np.ndarray:
    """Return `a @ small`, computed in float64 and rounded once to float32."""
    product = np.empty((len(a), small.shape[1]), np.float32)
    list(_by_slab(lambda rows: np.copyto(product[rows], a[rows].astype(float) @ small), len(a)))
    return product


def add_product(total: np.ndarray, a: np.ndarray, small: np.ndarray) -> None:
    """Do `total += a @ small`, without a temporary as large as `total`."""
    list(_by_slab(lambda rows: np.add(total[rows], a[rows] @ small, out=total[rows]), len(a)))


def project_out(w: np.ndarray, blocks: Sequence[np.ndarray]) -> np.ndarray:
    """Take out of `w`, in place, its part along orthonormal `blocks`, and return that part's coefficients."""
    shape = (len(blocks), blocks[0].shape[1], w.shape[1])
    coefficients = sum(_by_slab(lambda rows: [q[rows].T @ w[rows] for q in blocks], len(w)), np.zeros(shape))
    rounded = np.asarray(coefficients, np.float32)

    def subtract(rows: slice) -> None:
        for q, small in zip(blocks, rounded, strict=True):
            w[rows] -= q[rows] @ small

    list(_by_slab(subtract, len(w)))
    return rounded.astype(float)


def column_norms(a: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("ij,ij->j", a, a, dtype=float))


def cholesky_q(a: np.ndarray) -> np.ndarray:
    """Return the Q of a shifted Cholesky QR. Two rounds make a block with condition 1e8 orthonormal."""
    products = gram(a, a)
    products[np.diag_indices_from(products)] += 1e-14 * np.trace(products)
    return times(a, np.linalg.inv(np.linalg.cholesky(products)).T)


def with_noise(a: np.ndarray, scale: float, rng: np.random.Generator) -> np.ndarray:
    """Return `a` plus random columns of norm `NOISE * scale`, which give new directions where it has lost rank."""
    noisy = rng.random(a.shape, np.float32)
    noisy -= 0.5
    noisy *= NOISE * max(scale, 1e-20) * (12 / len(a)) ** 0.5
    noisy += a
    return noisy
