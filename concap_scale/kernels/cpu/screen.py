"""Labelling in 16-bit integers, which x86 multiplies up to twice as fast as float32, with no loss of accuracy.

Each slope and point is scaled to a norm of at most `NORM` and rounded. By Cauchy-Schwarz their product fits in an
int32, and is off by at most `NORM * sqrt(D)`. A class that leads by more than these errors is the argmax. Where none
does, the scores of the contenders are computed again in float32.
"""

import math

import numpy as np

from concap_scale.kernels.backend import label_dtype
from concap_scale.kernels.cpu.simd import aligned_zeros, has, kernel, load, multiply_pairs, reduction, store, zeros

NORM = 46_000  # still under the square root of 2^31 after rounding
LARGEST = 32_700  # and no element leaves int16
SMALLEST_UNIT = 1e-18  # the product of two is still a normal float32

# Outside these limits SGEMM is quicker. The error grows as sqrt(D), while the gaps between scores shrink as fast.
FEATURES = range(48, 4097)
MIN_SLOPES = 128  # in a batch, to repay rounding the points
MAX_DOUBT = 0.05  # the share of the scores that are computed again

PANEL = 64  # points that stay in cache while every slope goes past
ROWS = 6  # slopes multiplied at once by LANES points: the sums fill the registers
LANES = 64 if has("avx512bw") else 16


def pays(slopes: np.ndarray) -> bool:
    return has("avx2") and slopes.shape[2] in FEATURES and slopes[..., 0].size >= MIN_SLOPES


class Screen:
    """A batch of concepts, rounded once for many blocks of points."""

    def __init__(self, slopes: np.ndarray, offsets: np.ndarray) -> None:
        n_concepts, n_slopes, n_features = slopes.shape
        n_pairs = -(-n_features // 2)
        self._slopes, self._offsets = np.ascontiguousarray(slopes), np.ascontiguousarray(offsets)
        self._pairs = np.zeros((n_concepts * n_slopes + ROWS, n_pairs), np.int32)
        self._units = np.empty((n_concepts, n_slopes), np.float32)
        _round(self._slopes.reshape(-1, n_features), self._pairs.view(np.int16), self._units.reshape(-1))
        self._panel = aligned_zeros((PANEL // LANES, n_pairs, LANES), np.int32)
        group = ROWS if n_slopes < 128 else 1  # concepts whose slopes are a multiple of ROWS, or very many
        self._products = aligned_zeros((group * n_slopes + ROWS - 1, PANEL), np.int32)

    def label(self, points: np.ndarray) -> np.ndarray | None:
        """None if so many scores are close that it is quicker to compute them all in float32."""
        labels = np.empty((len(self._slopes), len(points)), label_dtype(self._offsets.shape[1]))
        concepts = self._slopes, self._offsets, self._pairs, self._units
        return labels if _label(*concepts, np.ascontiguousarray(points), self._panel, self._products, labels) else None


@kernel
def _label(
    slopes: np.ndarray,
    offsets: np.ndarray,
    slope_pairs: np.ndarray,
    slope_units: np.ndarray,
    points: np.ndarray,
    panel: np.ndarray,
    products: np.ndarray,
    labels: np.ndarray,
) -> bool:
    n_concepts, n_slopes, n_features = slopes.shape
    group = (len(products) - ROWS + 1) // n_slopes
    error = np.float32(1.02 * NORM * math.sqrt(n_features))  # 2% more covers float32's own rounding
    pairs, units = np.zeros((PANEL, panel.shape[1]), np.int32), np.zeros(PANEL, np.float32)
    upper, floor = np.empty((n_slopes + 1, PANEL), np.float32), np.empty(PANEL, np.float32)
    tally, doubts = np.empty((2, PANEL), np.int32), 0
    for start in range(0, len(points), PANEL):
        some = points[start : start + PANEL]
        _round(some, pairs.view(np.int16), units)
        _transpose(pairs, panel)
        for i in range(n_concepts):
            if i % group == 0:
                _multiply(slope_pairs[i * n_slopes :], min(group, n_concepts - i) * n_slopes, panel, products)
            _bound(products[i % group * n_slopes :], error, slope_units[i], units, offsets[i], upper, floor)
            doubts += _decide(upper, floor, slopes[i], offsets[i], some, tally, labels[i, start : start + PANEL])
        if doubts > MAX_DOUBT * n_concepts * n_slopes * (start + PANEL):
            return False
    return True


@reduction
def _round(rows: np.ndarray, rounded: np.ndarray, units: np.ndarray) -> None:
    """Makes `units[i] * rounded[i]` equal `rows[i]`, to half a unit in each element."""
    for i in range(len(rows)):
        row, squares, largest = rows[i], 0.0, np.int32(0)
        bits = row.view(np.int32)  # magnitudes order as their bits do, and a maximum of floats does not vectorise
        for k in range(len(row)):
            squares += np.float64(row[k]) ** 2
            largest = max(largest, np.int32(bits[k] & 0x7FFFFFFF))
        units[i] = max(math.sqrt(squares) / NORM, float(np.int32(largest).view(np.float32)) / LARGEST, SMALLEST_UNIT)
        per_unit = np.float32(1) / units[i]
        for k in range(len(row)):
            rounded[i, k] = np.int32(np.rint(row[k] * per_unit))


@kernel
def _transpose(pairs: np.ndarray, panel: np.ndarray) -> None:
    for part in range(len(panel)):
        for k in range(panel.shape[1]):
            for n in range(LANES):
                panel[part, k, n] = pairs[part * LANES + n, k]


@kernel
def _multiply(slope_pairs: np.ndarray, n_rows: int, panel: np.ndarray, products: np.ndarray) -> None:
    """Computes whole groups of ROWS, so both arrays need that much room past `n_rows`."""
    n_pairs = slope_pairs.shape[1]
    for row in range(0, n_rows, ROWS):
        six = slope_pairs[row : row + ROWS]
        for part in range(len(panel)):
            s0 = s1 = s2 = s3 = s4 = s5 = zeros(products, LANES)
            for k in range(n_pairs):
                x = load(panel, (part * n_pairs + k) * LANES, LANES)
                s0 += multiply_pairs(x, six[0, k])
                s1 += multiply_pairs(x, six[1, k])
                s2 += multiply_pairs(x, six[2, k])
                s3 += multiply_pairs(x, six[3, k])
                s4 += multiply_pairs(x, six[4, k])
                s5 += multiply_pairs(x, six[5, k])
            for r, total in enumerate((s0, s1, s2, s3, s4, s5)):
                store(products, (row + r) * PANEL + part * LANES, total)


@kernel
def _bound(
    products: np.ndarray,
    error: np.float32,
    slope_units: np.ndarray,
    units: np.ndarray,
    offsets: np.ndarray,
    upper: np.ndarray,
    floor: np.ndarray,
) -> None:
    """For one concept at each point: the most that each class can score, and the least that the best can."""
    for n in range(PANEL):
        upper[0, n] = floor[n] = offsets[0]
    for u in range(1, len(offsets)):
        slope_unit, offset = slope_units[u - 1], offsets[u]
        for n in range(PANEL):
            product, unit = np.float32(products[u - 1, n]), units[n] * slope_unit
            upper[u, n] = (product + error) * unit + offset
            floor[n] = max(floor[n], (product - error) * unit + offset)


@kernel
def _decide(
    upper: np.ndarray,
    floor: np.ndarray,
    slopes: np.ndarray,
    offsets: np.ndarray,
    points: np.ndarray,
    tally: np.ndarray,
    labels: np.ndarray,
) -> int:
    """Writes one concept's labels, and returns how many scores were in doubt."""
    contenders, winner, doubts = tally[0], tally[1], 0
    contenders[:], winner[:] = 0, 0
    for u in range(len(upper)):
        for n in range(PANEL):
            contends = upper[u, n] >= floor[n]
            contenders[n] += contends
            winner[n] += contends * u
    for n in range(len(points)):
        if contenders[n] != 1:
            doubts += contenders[n]
            best, winner[n] = offsets[0], 0
            for u in range(1, len(upper)):
                if upper[u, n] >= floor[n]:
                    score = _dot(slopes[u - 1], points[n]) + offsets[u]
                    if score > best:  # strictly, so that the first of equals stays
                        best, winner[n] = score, u
        labels[n] = winner[n]
    return doubts


@reduction
def _dot(a: np.ndarray, b: np.ndarray) -> np.float32:
    total = np.float32(0)
    for k in range(len(a)):
        total += a[k] * b[k]
    return total
