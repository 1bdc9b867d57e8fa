"""Slopes and points as bytes, rounded with subtractive dither.

A row is divided by its unit, a uniform offset is added to each feature, and the sum is rounded. Once the offset is
taken off again, the errors are independent and uniform within half a unit, whatever the row holds. Slopes share one
seeded set of offsets and points another, so taking them off a product costs one number for each slope and each point.

The features are shuffled and dealt into chunks of at most `STEPS` words of four bytes. The first two bytes of a
chunk's words make one strand and the other two another. A strand's products are summed in 16 bits, so the unit keeps
its norm within `NORM`, and by Cauchy-Schwarz the sum is in range.

The error grows with a point's norm, and real data have most of theirs in a few directions. So a point's coordinates
along those are kept in float32, and only the rest of it is rounded.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from concap_scale.kernels.cpu import x86
from concap_scale.kernels.cpu.simd import aligned_copy, reduction

Z = 5.5  # standard deviations of the error in a margin
STEPS = 28
NORM = math.sqrt(2**15 - 1) - math.sqrt(2 * STEPS) - 0.01  # dither and rounding move each byte by 1 at most
ZERO = 64  # is added to a point's bytes, which must be unsigned, and under 128 so that no pair of products saturates
LARGEST_POINT, LARGEST_SLOPE = 62.4, 126.4
SMALLEST_UNIT = 1e-18  # the product of two is still a normal float32

ROWS = 6  # slopes multiplied at once by LANES points: the sums fill the registers
LANES = 64 if x86.WIDE else 16
PANEL = 128  # points that stay in the second-level cache, as bytes and as floats, while every slope goes past

DIRECTIONS = 8
DIRECTION_POINTS = 255  # from which they are found
# The rest of a point is rounded as if it had at least this share of the norm, to cover float32's error in splitting it.
LEAST_REST = 1 / 64

UNIT, SHIFT, SQUARED_MARGIN, LEADING = range(4)  # the terms of a row; its coordinates along the directions come last
N_TERMS = LEADING + DIRECTIONS


class Rounded(NamedTuple):
    """A slope's product with a point is `leading @ leading + unit * unit * (bytes @ bytes - shift - shift + error)`.

    The sum of their two squared margins is the square of Z standard deviations of the error.
    """

    words: np.ndarray  # (rows / width, chunks, steps, width) int32; a chunk of slopes has its opening sums first
    terms: np.ndarray  # float32: (slopes, N_TERMS), or (panels, N_TERMS, PANEL) for points


def leading_directions(points: np.ndarray) -> np.ndarray:
    """(D, DIRECTIONS) columns, orthonormal or zero, that hold much of the points' norms. Only speed depends on them."""
    sample = np.nan_to_num(points[:: -(-len(points) // DIRECTION_POINTS)]).astype(float)
    sample /= np.maximum(np.linalg.norm(sample, axis=1, keepdims=True), SMALLEST_UNIT)
    mixed = sample.T @ np.random.default_rng(0).standard_normal((len(sample), DIRECTIONS))
    directions = np.linalg.qr(sample.T @ (sample @ mixed))[0]  # one step of subspace iteration
    return np.pad(directions, ((0, 0), (0, DIRECTIONS - directions.shape[1]))).astype(np.float32)


def round_points(points: np.ndarray, directions: np.ndarray) -> Rounded:
    """(m, D) points, padded to whole panels."""
    leading = points @ directions
    rest = leading @ directions.T
    np.subtract(points, rest, out=rest)
    words, terms = _rounded(rest, leading, PANEL, slopes=False)
    words = words.reshape(-1, LANES, *words.shape[1:]).transpose(0, 2, 3, 1)[:, :, 1:]
    return Rounded(aligned_copy(words), aligned_copy(terms.reshape(-1, PANEL, N_TERMS).transpose(0, 2, 1)))


def round_slopes(slopes: np.ndarray, directions: np.ndarray) -> Rounded:
    """(n, D) slopes, padded to whole groups of ROWS."""
    words, terms = _rounded(slopes, slopes @ directions, ROWS, slopes=True)
    return Rounded(aligned_copy(words.reshape(-1, ROWS, *words.shape[1:]).transpose(0, 2, 3, 1)), terms)


def rounded_bytes(n_points: int, n_features: int) -> int:
    """The size of what `round_points` returns."""
    return -(-n_points // PANEL) * PANEL * (_dealt(n_features)[0].size + 4 * N_TERMS)


@functools.lru_cache(maxsize=8)
def _dealt(n_features: int) -> tuple[np.ndarray, np.ndarray]:
    """The feature in each place of each strand, and the dither there for points and for slopes.

    Places that are left over have the feature `n_features`, which is always 0, and no dither.
    """
    n_chunks = -(-n_features // (4 * STEPS))
    n_places = 4 * -(-n_features // (8 * n_chunks))  # for an even number of steps
    rng = np.random.default_rng(0)
    features = np.minimum(rng.permutation(2 * n_chunks * n_places), n_features).reshape(-1, n_places)
    dither = (rng.random((2, *features.shape)) - 0.5) * (features < n_features)
    return features.astype(np.uint32), dither.astype(np.float32)


def _rounded(rows: np.ndarray, leading: np.ndarray, multiple: int, *, slopes: bool) -> tuple[np.ndarray, np.ndarray]:
    n_padded = -(-len(rows) // multiple) * multiple
    features, dither = _dealt(rows.shape[1])
    words = np.zeros((n_padded, len(features) // 2, 1 + features.shape[1] // 2), np.int32)
    terms = np.zeros((n_padded, N_TERMS), np.float32)
    terms[: len(rows), LEADING:] = leading
    terms[: len(rows), UNIT] = SMALLEST_UNIT
    if not slopes:
        terms[: len(rows), UNIT] += LEAST_REST / NORM / math.sqrt(len(features)) * abs(leading).max(axis=1)
    own, other = dither[::-1] if slopes else dither
    largest, zero = (LARGEST_SLOPE, 0) if slopes else (LARGEST_POINT, ZERO)
    scratch = np.zeros(rows.shape[1] + 1, np.float32), np.empty_like(own), np.empty(own.shape, np.int8)
    _round(rows, features, own, other, largest, zero, *scratch, scratch[2].view(np.uint16), words, terms)
    return words, terms


@reduction
def _round(
    rows: np.ndarray,
    features: np.ndarray,
    own: np.ndarray,
    other: np.ndarray,
    limit: float,
    zero: int,
    padded: np.ndarray,
    dealt: np.ndarray,
    rounded: np.ndarray,
    pairs: np.ndarray,
    words: np.ndarray,
    terms: np.ndarray,
) -> None:
    """Fills `words` and `terms`, whose units are on entry the least that they may be.

    With bytes p and q and dithers c and d, `(p - c) @ (q - d) = p @ q - (p - c / 2) @ d - (q - d / 2) @ c`.
    """
    n_strands, n_places = features.shape
    for i in range(len(rows)):
        for k in range(rows.shape[1]):
            padded[k] = rows[i, k]
        heaviest, largest = 0.0, np.int32(0)
        for s in range(n_strands):
            for k in range(n_places):
                dealt[s, k] = padded[features[s, k]]
            weight = 0.0
            for k in range(n_places):
                weight += np.float64(dealt[s, k]) * np.float64(dealt[s, k])
                # Magnitudes order as their bits do, and a maximum of floats does not vectorise.
                largest = max(largest, np.int32(np.float32(dealt[s, k]).view(np.int32) & 0x7FFFFFFF))
            heaviest = max(heaviest, weight)
        peak = float(np.int32(largest).view(np.float32))
        unit = max(math.sqrt(heaviest) / NORM, peak / limit, float(terms[i, UNIT]))
        per_unit, shift, squares, low = np.float32(1 / unit), np.float32(0), np.float32(0), 0
        for s in range(n_strands):
            total = np.float32(0)
            for k in range(n_places):
                byte = np.rint(dealt[s, k] * per_unit + own[s, k])
                rounded[s, k] = np.int32(byte) + zero
                total += byte
                shift += (byte - np.float32(0.5) * own[s, k]) * other[s, k]
                squares += (byte - own[s, k]) * (byte - own[s, k])
            if s % 2 == 0:
                low = -ZERO * int(total)
                continue
            words[i, s // 2, 0] = x86.opening(low, -ZERO * int(total))
            for k in range(n_places // 2):
                words[i, s // 2, 1 + k] = pairs[s - 1, k] | (pairs[s, k] << 16)
        terms[i, UNIT], terms[i, SHIFT], terms[i, SQUARED_MARGIN] = unit, shift, Z * Z / 12 * squares
