"""Agreement counts from bit planes.

Two labels differ exactly when some bit of them does. With the labels of a row split into `ceil(log2 U)` planes
of one bit per point, the points on which two rows disagree are `popcount(OR over planes of (a XOR b))`.
"""

import functools
from collections.abc import Callable

import numpy as np

from concap_scale.kernels import label_bits
from concap_scale.kernels.cpu.simd import aligned_zeros, bit_of_each, load, popcount, total, zeros
from concap_scale.numba_cache import kernel

BYTES = 32  # of one plane in one vector
POINTS = 8 * BYTES
MAX_WORDS = 31  # A byte lane gains at most 8 per word, and 31 * 8 < 256.
ROWS = 4  # So many rows of b meet one row of a in registers.
L1_BYTES = 16 << 10  # What is reused of b stays in half of the first-level cache.


def pack(labels: np.ndarray, n_classes: int) -> np.ndarray:
    """Return (n, m) labels as (n, words, planes, BYTES) uint8. Padding is zero, so it never disagrees."""
    n, m = labels.shape
    if m % POINTS:
        labels = np.pad(labels, ((0, 0), (0, -m % POINTS)))
    planes = aligned_zeros((n, labels.shape[1] // POINTS, label_bits(n_classes), BYTES), np.uint8)
    _pack(np.ascontiguousarray(labels), planes.view(np.uint32))
    return planes


@kernel
def _pack(labels: np.ndarray, planes: np.ndarray) -> None:
    n, words, depth, parts = planes.shape
    for row in range(n):
        for word in range(words):
            for part in range(parts):
                points = load(labels, (row * words + word) * POINTS + 32 * part, 32)
                for plane in range(depth):
                    planes[row, word, plane, part] = bit_of_each(points, plane)


def add_agreements(counts: np.ndarray, a: np.ndarray, b: np.ndarray, n_points: int) -> None:
    """Add to `counts[i, j]` the number of the `n_points` packed points on which `a[i]` and `b[j]` agree."""
    if a.shape[1:] != b.shape[1:] or counts.shape != (len(a), len(b)):
        raise ValueError(f"cannot count {a.shape} against {b.shape} into {counts.shape}")
    _make_counter(a.shape[2])(counts, a, b, n_points)


@functools.cache
def _make_counter(depth: int) -> Callable[[np.ndarray, np.ndarray, np.ndarray, int], None]:
    """Return the kernel for `depth` planes. That number is a constant in it, so that the loop over planes unrolls."""
    step = depth * BYTES

    @kernel
    def count(counts: np.ndarray, a: np.ndarray, b: np.ndarray, n_points: int) -> None:
        n, m = counts.shape
        words = a.shape[1]
        stride = words * step
        panel = max(1, L1_BYTES // (ROWS * stride)) * ROWS
        for first in range(0, m, panel):
            for i in range(n):
                for j in range(first, min(first + panel, m), ROWS):
                    # Past the last row of b, read that row again and drop the result.
                    j1, j2, j3 = min(j + 1, m - 1), min(j + 2, m - 1), min(j + 3, m - 1)
                    n0 = n1 = n2 = n3 = n_points
                    for start in range(0, words, MAX_WORDS):
                        c0 = c1 = c2 = c3 = zeros(a, BYTES)
                        for word in range(start, min(start + MAX_WORDS, words)):
                            d0 = d1 = d2 = d3 = zeros(a, BYTES)
                            for plane in range(depth):
                                at = word * step + plane * BYTES
                                x = load(a, i * stride + at, BYTES)
                                d0 |= x ^ load(b, j * stride + at, BYTES)
                                d1 |= x ^ load(b, j1 * stride + at, BYTES)
                                d2 |= x ^ load(b, j2 * stride + at, BYTES)
                                d3 |= x ^ load(b, j3 * stride + at, BYTES)
                            c0 += popcount(d0)
                            c1 += popcount(d1)
                            c2 += popcount(d2)
                            c3 += popcount(d3)
                        n0 -= total(c0)
                        n1 -= total(c1)
                        n2 -= total(c2)
                        n3 -= total(c3)
                    counts[i, j] += n0
                    if j + 1 < m:
                        counts[i, j + 1] += n1
                    if j + 2 < m:
                        counts[i, j + 2] += n2
                    if j + 3 < m:
                        counts[i, j + 3] += n3

    return count
