"""The screen's product of bytes: by vector instructions, or by torch, which uses AMX on a CPU and cuBLAS on a GPU."""

from typing import TYPE_CHECKING, Protocol, TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

from concap_scale.kernels.cpu.simd import (
    FLOATS,
    VNNI,
    WIDE,
    add_products,
    aligned_zeros,
    close_sums,
    has,
    helper,
    load,
    open_sums,
    prefetch,
    splat,
    starting_at,
    store,
    zeros,
)
from concap_scale.numba_cache import kernel

if TYPE_CHECKING:
    from torch import Tensor

A = TypeVar("A")

ROWS = 6  # So many slopes are multiplied at once by LANES points, and their sums fill the registers.
LANES = 64 if WIDE else 16
PANEL = 128  # So many points stay in the second-level cache while every slope goes past.
CHUNKS_AT_ONCE = 18  # of a panel: 252 KiB
SLOPE_MULTIPLE = 4 * ROWS  # On a GPU, torch's product takes more than 16 rows.
ZERO = 128 if VNNI else 64  # It is added to a point's bytes, which the instructions take as unsigned.


class Product(Protocol[A]):
    """Multiplies rounded slopes by rounded points.

    Rows arrive as (n, steps, chunks, 4) int8, in multiples of SLOPE_MULTIPLE slopes and of PANEL points. Up to 4,096
    features, a `VectorProduct` is fused with the decision, and its `multiply` is not called.
    """

    sums_in_16_bits: bool  # If so, the bytes must be smaller, and more scores are in doubt.

    def pack_slopes(self, rounded: np.ndarray) -> A: ...

    def pack_points(self, rounded: np.ndarray) -> A: ...

    def multiply(self, slopes: A, points: A, scratch: np.ndarray) -> np.ndarray:
        """Return the exact int32 (slopes, points) products. They may be written into `scratch`, of that shape."""


def available() -> list[Product]:
    """Return the products that may be the quickest on this processor."""
    found: list[Product] = [VectorProduct()]
    if has("amx-int8"):
        import torch

        if hasattr(torch, "_int_mm"):
            found.append(TorchProduct("cpu"))
    return found


class TorchProduct:
    sums_in_16_bits = False

    def __init__(self, device: str) -> None:
        import torch

        self._torch, self._device = torch, device
        self._openmp = ThreadpoolController().select(user_api="openmp")

    def pack_slopes(self, rounded: np.ndarray) -> "Tensor":
        return self._torch.as_tensor(rounded.reshape(len(rounded), -1), device=self._device)

    pack_points = pack_slopes

    def multiply(self, slopes: "Tensor", points: "Tensor", scratch: np.ndarray) -> np.ndarray:
        tile = self._torch.as_tensor(scratch, device=self._device)
        self._torch.get_num_threads()  # A thread's first call of this would undo the limit.
        with self._openmp.limit(limits=1):
            self._torch._int_mm(slopes, points.T, out=tile)
        return tile.cpu().numpy()


class VectorProduct:
    sums_in_16_bits = not VNNI

    def pack_slopes(self, rounded: np.ndarray) -> np.ndarray:
        """Return (n / ROWS, chunks, 1 + steps, ROWS) words. A chunk's first words open its sums, and cancel ZERO."""
        n_rows, n_steps, n_chunks, _ = rounded.shape
        words = aligned_zeros((n_rows // ROWS, n_chunks, 1 + n_steps, ROWS), np.int32)
        _write_openings(rounded.reshape(n_rows, n_steps, -1), words)
        _interleave(rounded.view(np.int32), 1, words)
        return words

    def pack_points(self, rounded: np.ndarray) -> np.ndarray:
        """Return (n / LANES, chunks, steps, LANES) words."""
        n_rows, n_steps, n_chunks, _ = rounded.shape
        words = aligned_zeros((n_rows // LANES, n_chunks, n_steps, LANES), np.int32)
        _interleave(rounded.view(np.int32), 0, words)
        words.view(np.uint8)[...] += ZERO
        return words

    def multiply(self, slopes: np.ndarray, points: np.ndarray, scratch: np.ndarray) -> np.ndarray:
        _multiply(slopes, points, scratch)
        return scratch


@kernel
def _interleave(rows: np.ndarray, first_step: int, words: np.ndarray) -> None:
    """Copy (n, steps, chunks, 1) words into (n / width, chunks, first_step + steps, width) ones."""
    n_groups, n_chunks, _, width = words.shape
    for group in range(n_groups):
        some = rows[group * width :]
        for chunk in range(n_chunks):
            target = words[group, chunk, first_step:]
            for r in range(width):
                for step in range(len(target)):
                    target[step, r] = some[r, step, chunk, 0]


@kernel
def _write_openings(rows: np.ndarray, words: np.ndarray) -> None:
    """Write the first words of each chunk, from (n, steps, 4 * chunks) bytes."""
    sums = np.empty(rows.shape[2], np.int16)
    for i in range(len(rows)):
        sums[:] = 0
        for step in range(rows.shape[1]):
            for k in range(len(sums)):
                sums[k] += rows[i, step, k]
        for chunk in range(words.shape[1]):
            low, high = sums[4 * chunk] + sums[4 * chunk + 1], sums[4 * chunk + 2] + sums[4 * chunk + 3]
            words[i // ROWS, chunk, 0, i % ROWS] = open_sums(-ZERO * low, -ZERO * high)


@kernel
def _multiply(slopes: np.ndarray, points: np.ndarray, tile: np.ndarray) -> None:
    tile[:] = 0
    for first in range(0, points.shape[1], CHUNKS_AT_ONCE):
        chunks = slice(first, first + CHUNKS_AT_ONCE)
        for panel in range(0, tile.shape[1], PANEL):
            for group in range(len(slopes)):
                for start in range(panel, panel + PANEL, LANES):
                    at = group * ROWS * tile.shape[1] + start
                    _add_block(slopes[group, chunks], points[start // LANES, chunks], tile, at, tile, 0)


@helper
def multiply_panel(slopes: np.ndarray, points: np.ndarray, start: int, tile: np.ndarray, wanted: np.ndarray) -> None:
    """Write the (ROWS, PANEL) products of one group of slopes with the points from `start` on.

    Meanwhile the float32 array `wanted` is brought to the cache, a few lines at a time.
    """
    n_chunks = points.shape[1]
    lines = -(-wanted.size * LANES // (FLOATS * PANEL * n_chunks))
    for to in range(0, PANEL, LANES):
        for r in range(ROWS):
            store(tile, to + r * PANEL, zeros(tile, LANES))
        rest = starting_at(wanted, to // LANES * n_chunks * lines * FLOATS)
        _add_block(slopes, points[(start + to) // LANES], tile, to, rest, lines)


@helper
def _add_block(
    slopes: np.ndarray, points: np.ndarray, tile: np.ndarray, to: int, wanted: np.ndarray, lines: int
) -> None:
    """Add the products of ROWS slopes and LANES points over some chunks. With each, it fetches lines of `wanted`."""
    n_chunks, n_steps, _ = points.shape
    x_at, width = 0, tile.shape[1]
    for chunk in range(n_chunks):
        for line in range(lines):
            prefetch(wanted, (chunk * lines + line) * FLOATS)
        w = slopes[chunk]
        s0, s1, s2 = splat(w[0, 0], LANES), splat(w[0, 1], LANES), splat(w[0, 2], LANES)
        s3, s4, s5 = splat(w[0, 3], LANES), splat(w[0, 4], LANES), splat(w[0, 5], LANES)
        for pair in range(n_steps // 2):
            for half in range(2):  # This is unrolled, because the number of instructions bounds the loop.
                x, at = load(points, x_at, LANES), (2 * pair + half + 1) * ROWS
                s0 = add_products(s0, x, w, at)
                s1 = add_products(s1, x, w, at + 1)
                s2 = add_products(s2, x, w, at + 2)
                s3 = add_products(s3, x, w, at + 3)
                s4 = add_products(s4, x, w, at + 4)
                s5 = add_products(s5, x, w, at + 5)
                x_at += LANES
        _add(tile, to, s0)
        _add(tile, to + width, s1)
        _add(tile, to + 2 * width, s2)
        _add(tile, to + 3 * width, s3)
        _add(tile, to + 4 * width, s4)
        _add(tile, to + 5 * width, s5)


@helper
def _add(tile: np.ndarray, at: int, sums: np.ndarray) -> None:
    store(tile, at, load(tile, at, LANES) + close_sums(sums))
