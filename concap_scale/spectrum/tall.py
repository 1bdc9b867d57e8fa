"""Linear algebra on tall float32 blocks, with every small matrix in float64."""

import numpy as np

SLAB_ROWS = 2048  # of a block at a time become float64
NOISE = 1e-7


def gram(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """`a.T @ b` in float64."""
    total = np.zeros((a.shape[1], b.shape[1]))
    for start in range(0, len(a), SLAB_ROWS):
        left = a[start : start + SLAB_ROWS].astype(float)
        total += left.T @ (left if b is a else b[start : start + SLAB_ROWS].astype(float))
    return total


def times(a: np.ndarray, small: np.ndarray) -> np.ndarray:
    """`a @ small`, computed in float64 and rounded once to float32."""
    product = np.empty((len(a), small.shape[1]), np.float32)
    for start in range(0, len(a), SLAB_ROWS):
        product[start : start + SLAB_ROWS] = a[start : start + SLAB_ROWS].astype(float) @ small
    return product


def column_norms(a: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("ij,ij->j", a, a, dtype=float))


def cholesky_q(a: np.ndarray) -> np.ndarray:
    """The Q of a shifted Cholesky QR. Two rounds make a block with condition 1e8 orthonormal."""
    products = gram(a, a)
    products[np.diag_indices_from(products)] += 1e-14 * np.trace(products)
    return times(a, np.linalg.inv(np.linalg.cholesky(products)).T)


def with_noise(a: np.ndarray, scale: float, rng: np.random.Generator) -> np.ndarray:
    """`a` plus random columns of norm `NOISE * scale`: where `a` has lost rank, new directions take over."""
    noisy = rng.random(a.shape, np.float32)
    noisy -= 0.5
    noisy *= NOISE * max(scale, 1e-20) * (12 / len(a)) ** 0.5
    noisy += a
    return noisy
