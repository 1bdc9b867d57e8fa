"""Rounds slopes and points to bytes, with subtractive dither.

A row is divided by its unit, a uniform offset is added to each feature, and the sum is rounded. Once the offset is
taken off again, the errors are independent and uniform within half a unit, whatever the row holds. So a margin of Z
standard deviations wrongly rules out a rival with a chance under `exp(-Z^2 / 2)`. Slopes share one seeded set of
offsets and points another, so taking them off a product costs one number for each slope and each point.

A row is read as (steps, chunks) words of four bytes. The first two bytes of a chunk's words make one strand and the
other two another. Where a strand's products are summed in 16 bits, the unit keeps its norm within `NORM`, and by
Cauchy-Schwarz the sum is in range.

The error grows with a point's norm, and real data have most of theirs in a few directions. So a point's coordinates
along those are kept in float32, and only the rest of it is rounded.
"""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from concap_scale.kernels import ceil_div, round_up
from concap_scale.kernels.cpu.products import PANEL, SLOPE_MULTIPLE, Product
from concap_scale.kernels.cpu.simd import aligned_copy, reduction

Z = 5.5  # standard deviations of the error in a margin
STEPS = 28  # at most
NORM = math.sqrt(2**15 - 1) - math.sqrt(2 * STEPS) - 0.01  # Dither and rounding move each byte by 1 at most.
ROW_NORM = math.sqrt(2**31 - 1) - 1  # the same for a whole row, whose products are summed in 32 bits
LARGEST = 126.4
LARGEST_POINT_IN_16_BITS = 62.4  # so that no pair of products saturates
SMALLEST_UNIT = 1e-18  # The product of two is still a normal float32.

DIRECTIONS = 8
DIRECTION_POINTS = 255  # from which they are found
# The rest of a point is rounded as if it had at least this share of the norm, to cover float32's error in splitting it.
LEAST_REST = 1 / 64

UNIT, SHIFT, SQUARED_MARGIN, LEADING = range(4)  # A row's terms end with its coordinates along the directions.
N_TERMS = LEADING + DIRECTIONS


class Rounded(NamedTuple):
    """Rows as bytes, with the terms that turn a product of bytes into a score and its margin.

    A slope's product with a point is `leading @ leading + unit * unit * (bytes @ bytes - shift - shift + error)`.
    The sum of their two squared margins is the square of Z standard deviations of the error.
    """

    packed: Any  # the bytes, as the product reads them
    terms: np.ndarray  # float32: (slopes, N_TERMS), or (panels, N_TERMS, PANEL) for points


class Rounding:
    """Rounds the slopes and the points of one screen, which must share its directions, its product and its dither."""

    def __init__(self, directions: np.ndarray, product: Product, seed: int = 0) -> None:
        self.product, self._directions = product, directions
        self._steps, self._chunks = _count_words(len(directions))
        self._dither = np.random.default_rng(seed).random((2, len(directions)), np.float32) - np.float32(0.5)

    def points(self, points: np.ndarray) -> Rounded:
        leading = points @ self._directions
        rest = leading @ self._directions.T
        np.subtract(points, rest, out=rest)
        least = SMALLEST_UNIT + LEAST_REST / NORM / math.sqrt(2 * self._chunks) * abs(leading).max(axis=1)
        largest = LARGEST_POINT_IN_16_BITS if self.product.sums_in_16_bits else LARGEST
        rounded, terms = self._round(rest, leading, least, PANEL, largest, self._dither)
        return Rounded(self.product.pack_points(rounded), arrange_by_panel(terms))

    def slopes(self, slopes: np.ndarray) -> Rounded:
        leading = slopes @ self._directions
        rounded, terms = self._round(slopes, leading, SMALLEST_UNIT, SLOPE_MULTIPLE, LARGEST, self._dither[::-1])
        return Rounded(self.product.pack_slopes(rounded), terms)

    def _round(
        self,
        rows: np.ndarray,
        leading: np.ndarray,
        least_unit: float | np.ndarray,
        multiple: int,
        largest: float,
        dither: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return (n, steps, chunks, 4) bytes and (n, N_TERMS) terms, with rows of zeros up to a multiple."""
        rounded = np.zeros((round_up(len(rows), multiple), self._steps * self._chunks * 4), np.int8)
        terms = np.zeros((len(rounded), N_TERMS), np.float32)
        terms[: len(rows), UNIT], terms[: len(rows), LEADING:] = least_unit, leading
        strand_norm = NORM if self.product.sums_in_16_bits else math.inf
        _round(rows, dither[0], dither[1], largest, strand_norm, np.empty(4 * self._chunks), rounded, terms)
        return rounded.reshape(-1, self._steps, self._chunks, 4), terms


def arrange_by_panel(terms: np.ndarray) -> np.ndarray:
    return aligned_copy(terms.reshape(-1, PANEL, terms.shape[1]).transpose(0, 2, 1))


def rounded_bytes(n_points: int, n_features: int) -> int:
    """Return the size of the result of `Rounding.points`."""
    return round_up(n_points, PANEL) * 4 * (math.prod(_count_words(n_features)) + N_TERMS)


def leading_directions(points: np.ndarray) -> np.ndarray:
    """Find (D, DIRECTIONS) orthonormal or zero columns that hold much of the points' norms. They affect only speed."""
    sample = points[:: ceil_div(len(points), DIRECTION_POINTS)]
    peaks = np.maximum(sample.max(axis=1), -sample.min(axis=1))
    usable = np.isfinite(peaks) & (peaks > SMALLEST_UNIT)
    sample = sample[usable]
    sample /= peaks[usable, None]
    mixed = sample.T @ np.random.default_rng(0).standard_normal((len(sample), DIRECTIONS), np.float32)
    directions = np.linalg.qr(sample.T @ (sample @ mixed))[0]  # one step of subspace iteration
    return np.pad(directions, ((0, 0), (0, DIRECTIONS - directions.shape[1])))


def _count_words(n_features: int) -> tuple[int, int]:
    """Return an even number of steps, and a number of chunks prime to D, so that no strand is an image's column."""
    chunks = next(n for n in itertools.count(ceil_div(n_features, 4 * STEPS)) if math.gcd(n, n_features) == 1)
    return 2 * ceil_div(n_features, 8 * chunks), chunks


@reduction
def _round(
    rows: np.ndarray,
    own: np.ndarray,
    other: np.ndarray,
    limit: float,
    strand_norm: float,
    weights: np.ndarray,
    rounded: np.ndarray,
    terms: np.ndarray,
) -> None:
    """Fill `rounded` and `terms`, whose units are on entry the least that they may be.

    With bytes p and q and dithers c and d, `(p - c) @ (q - d) = p @ q - (p - c / 2) @ d - (q - d / 2) @ c`.
    """
    n_features = rows.shape[1]
    for i in range(len(rows)):
        row, largest = rows[i], np.int32(0)
        for k in range(n_features):
            # Magnitudes order as their bits do, and a maximum of floats does not vectorise.
            largest = max(largest, np.int32(np.float32(row[k]).view(np.int32) & 0x7FFFFFFF))
        weights[:] = 0
        for start in range(0, n_features, len(weights)):
            step = row[start : start + len(weights)]
            for k in range(len(step)):
                weights[k] += np.float64(step[k]) * np.float64(step[k])
        heaviest, weight = 0.0, 0.0
        for k in range(0, len(weights), 2):
            strand = weights[k] + weights[k + 1]
            heaviest, weight = max(heaviest, strand), weight + strand
        unit = max(
            float(terms[i, UNIT]),
            float(np.int32(largest).view(np.float32)) / limit,
            math.sqrt(heaviest) / strand_norm,
            math.sqrt(weight) / (ROW_NORM - math.sqrt(n_features)),
        )
        per_unit, shift, squares = np.float32(1 / unit), np.float32(0), np.float32(0)
        for k in range(n_features):
            byte = np.rint(row[k] * per_unit + own[k])
            rounded[i, k] = np.int32(byte)
            shift += (byte - np.float32(0.5) * own[k]) * other[k]
            squares += (byte - own[k]) * (byte - own[k])
        terms[i, UNIT], terms[i, SHIFT], terms[i, SQUARED_MARGIN] = unit, shift, Z * Z / 12 * squares
