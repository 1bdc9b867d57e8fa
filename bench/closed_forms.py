"""Label matrices with known spectra, generated a block at a time, with rows and columns permuted."""

import os

import numba
import numpy as np

SIZE = int(os.environ.get("CLOSED_FORM_SIZE", 262_144))  # a power of two


@numba.njit(nogil=True)
def _half_window(rows, columns, out):
    half = np.uint32(len(columns) // 2)
    for i, row in enumerate(rows):
        for n in range(len(columns)):
            out[i, n] = (np.uint32(columns[n] - row) & half) == 0


@numba.njit(nogil=True)
def _walsh(rows, columns, out):
    for i, row in enumerate(rows):
        for n in range(len(columns)):
            x = np.uint32(columns[n] & row)
            for shift in (16, 8, 4, 2, 1):
                x = np.uint32(x ^ (x >> np.uint32(shift)))
            out[i, n] = x & np.uint32(1)


class Lazy:
    dtype = np.dtype(np.uint8)

    def __init__(self, fill, size):
        rng = np.random.default_rng(0)
        self.shape, self._fill = (size, size), fill
        self._rows, self._columns = (rng.permutation(size).astype(np.uint32) for _ in range(2))

    def __getitem__(self, rows):
        chosen = self._rows[rows]
        out = np.empty((len(chosen), self.shape[1]), self.dtype)
        self._fill(chosen, self._columns, out)
        return out


def half_window():
    return Lazy(_half_window, SIZE)


def walsh():
    return Lazy(_walsh, SIZE)


def bits(name, n):
    if name == "walsh":
        p = np.append((n + 1) / (2 * n), np.full(n - 1, 1 / (2 * n)))
    else:
        p = np.append(0.5, 2 / (n * np.sin(np.pi * np.arange(1, n, 2) / n)) ** 2)
    return float(-(p * np.log2(p)).sum())
