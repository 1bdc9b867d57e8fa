"""The screen's two inner loops: all products in bytes, and a few in float32."""

import numpy as np

from concap_scale.kernels.cpu.rounding import LANES, PANEL, ROWS
from concap_scale.kernels.cpu.simd import CACHE_LINE, helper, load, multiply_add, prefetch, splat, store, total, zeros
from concap_scale.kernels.cpu.x86 import add_products, closed

FLOATS = CACHE_LINE // 4


@helper
def multiply(
    slope_words: np.ndarray, row: int, point_words: np.ndarray, start: int, products: np.ndarray, wanted: np.ndarray
) -> None:
    """Writes the (ROWS, PANEL) products of the slopes from `row` on with the points from `start` on.

    Meanwhile the float32 array `wanted` is brought to the cache, a few lines at a time.
    """
    _, n_chunks, n_steps, _ = point_words.shape
    fetched, lines = 0, -(-wanted.size * LANES // (FLOATS * PANEL * n_chunks))
    x_at = start * n_chunks * n_steps
    for to in range(0, PANEL, LANES):
        for r in range(ROWS):
            store(products, to + r * PANEL, zeros(products, LANES))
        for chunk in range(n_chunks):
            for _ in range(lines):
                prefetch(wanted, fetched)
                fetched += FLOATS
            w = slope_words[np.uintp(row // ROWS), chunk]
            s0, s1, s2 = splat(w[0, 0], LANES), splat(w[0, 1], LANES), splat(w[0, 2], LANES)
            s3, s4, s5 = splat(w[0, 3], LANES), splat(w[0, 4], LANES), splat(w[0, 5], LANES)
            for pair in range(n_steps // 2):
                for half in range(2):  # unrolled, because the loop is bound by the number of instructions
                    x, at = load(point_words, x_at, LANES), (2 * pair + half + 1) * ROWS
                    s0 = add_products(s0, x, w, at)
                    s1 = add_products(s1, x, w, at + 1)
                    s2 = add_products(s2, x, w, at + 2)
                    s3 = add_products(s3, x, w, at + 3)
                    s4 = add_products(s4, x, w, at + 4)
                    s5 = add_products(s5, x, w, at + 5)
                    x_at += LANES
            _add(products, to, s0)
            _add(products, to + PANEL, s1)
            _add(products, to + 2 * PANEL, s2)
            _add(products, to + 3 * PANEL, s3)
            _add(products, to + 4 * PANEL, s4)
            _add(products, to + 5 * PANEL, s5)


@helper
def _add(products: np.ndarray, at: int, sums: np.ndarray) -> None:
    store(products, at, load(products, at, LANES) + closed(sums))


@helper
def two_dots(a: np.ndarray, b: np.ndarray, point: np.ndarray) -> tuple[np.float32, np.float32]:
    """Together, because reading is what they cost. Both add in the same order, so equal slopes tie exactly."""
    firsts = seconds = zeros(point, FLOATS)
    whole = len(point) // FLOATS * FLOATS
    for at in range(0, whole, FLOATS):
        x = load(point, at, FLOATS)
        firsts, seconds = multiply_add(load(a, at, FLOATS), x, firsts), multiply_add(load(b, at, FLOATS), x, seconds)
    first, second = total(firsts), total(seconds)
    for k in range(whole, len(point)):
        first += a[k] * point[k]
        second += b[k] * point[k]
    return first, second
