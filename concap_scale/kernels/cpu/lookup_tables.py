"""The implicit product `E (E^T V)`, straight from the labels.

`E^T V` adds row i of V into a table at `[n, H[i, n]]`, and `E` gathers the table back. To do fewer of those
additions, one byte-sized *code* stands for the labels of several points (two at 10 classes, eight at 2), and
the table has an entry per code. Between scatter and gather it is folded into per-point sums and unfolded again.
"""

from collections.abc import Iterable

import numpy as np

from concap_scale.kernels import Packed, ceil_div, label_dtype, place_pieces
from concap_scale.kernels.cpu.simd import (
    aligned_zeros,
    helper,
    load,
    narrow,
    prefetch,
    starting_at,
    store,
    widen,
    zeros,
)
from concap_scale.numba_cache import kernel

LANES = 32  # A panel has so many columns of V, and a row of it stays in registers.
TABLES = 8  # So many are filled in one sweep over the rows.
# float32 running sums move into float64 this often. Without that, N = 60,000 loses 1e-3 bits.
FLUSH_ROWS = 4096
FLUSH_SWEEPS = 64
PACK_ROWS = 32
ROWS_AHEAD = 16


def sweeps_at_once(n_rows: int, n_classes: int) -> int:
    """Return how many sweeps share each block of FLUSH_ROWS rows while it is in the cache, to spare main memory."""
    return 8 if n_rows > FLUSH_ROWS and n_classes <= 256 else 1


def points_per_code(n_classes: int) -> int:
    return max([1] + [size for size in range(2, 9) if max(n_classes, 2) ** size <= 256])


def pack(pieces: Iterable[np.ndarray], shape: tuple[int, int], n_classes: int) -> np.ndarray:
    """Return (sweeps, N, TABLES) codes. Digit k of code c, in base `n_classes`, is point `k * n_codes + c`."""
    n_rows, n_points = shape
    size = points_per_code(n_classes)
    codes = np.empty((ceil_div(n_points, size * TABLES), n_rows, TABLES), label_dtype(n_classes))
    for row, piece in place_pieces(pieces, shape, n_classes):
        _pack(np.ascontiguousarray(piece), n_classes, size, codes, row)
    return codes


@kernel
def _pack(labels: np.ndarray, n_classes: int, size: int, codes: np.ndarray, first_row: int) -> None:
    sweeps, n_rows, _ = codes.shape
    n_codes = sweeps * TABLES
    block = np.empty((PACK_ROWS, n_codes), codes.dtype)
    for start in range(0, len(labels), PACK_ROWS):
        height = min(PACK_ROWS, len(labels) - start)
        for row in range(height):
            code = block[row]
            code[:] = 0
            for k in range(size):
                digits = labels[start + row, k * n_codes : (k + 1) * n_codes]
                place = codes.dtype.type(n_classes**k)
                for c in range(len(digits)):
                    code[c] += digits[c] * place
        for sweep in range(sweeps):
            for row in range(height):
                eight = load(block, row * n_codes + sweep * TABLES, TABLES)
                store(codes, (sweep * n_rows + first_row + start + row) * TABLES, eight)


def unpack(stripe: Packed, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return the labels at some rows and columns of a stripe."""
    codes, size = stripe.data, points_per_code(stripe.n_classes)
    if rows.max() >= stripe.n_rows or columns.max() >= stripe.n_points or min(rows.min(), columns.min()) < 0:
        raise ValueError(f"some of the labels lie outside a stripe of {stripe.n_rows} x {stripe.n_points}")
    n_entries = stripe.n_classes**size
    digits = (np.arange(n_entries) // stripe.n_classes ** np.arange(size)[:, None] % stripe.n_classes).ravel()
    digit, code = np.divmod(columns, len(codes) * TABLES)
    starts = code // TABLES * stripe.n_rows * TABLES + code % TABLES
    labels = np.empty((len(rows), len(columns)), codes.dtype)
    of_rows, of_columns, tables = (at.astype(np.uint64) for at in (rows * TABLES, starts, digit * n_entries))
    _unpack(codes.ravel(), digits.astype(codes.dtype), of_rows, of_columns, tables, labels)
    return labels


@kernel
def _unpack(
    codes: np.ndarray, digits: np.ndarray, rows: np.ndarray, columns: np.ndarray, tables: np.ndarray, out: np.ndarray
) -> None:
    """Look up each label. A row and a column add up to its code's place, and the column picks a table of `digits`."""
    for i in range(len(rows)):
        row = rows[i]
        for j in range(len(columns)):
            out[i, j] = digits[tables[j] + codes[row + columns[j]]]


def _cut_into_panels(vectors: np.ndarray) -> np.ndarray:
    """Return (panels, N, LANES) float32 columns, padded with zeros."""
    panels = aligned_zeros((ceil_div(vectors.shape[1], LANES), len(vectors), LANES), np.float32)
    for p, panel in enumerate(panels):
        columns = vectors[:, p * LANES : (p + 1) * LANES]
        panel[:, : columns.shape[1]] = columns
    return panels


def _make_tables(stripe: Packed, n_rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Return room for the sums by code and the sums by point of as many sweeps as are taken at once."""
    if stripe.n_rows != n_rows:
        raise ValueError(f"cannot multiply {stripe.n_rows} rows of labels by {n_rows} rows")
    size, sweeps = points_per_code(stripe.n_classes), sweeps_at_once(n_rows, stripe.n_classes)
    tables = aligned_zeros((sweeps, TABLES, stripe.n_classes**size, LANES), np.float32)
    return tables, aligned_zeros((sweeps, TABLES, size, stripe.n_classes, LANES), np.float64)


def multiply(stripes: Iterable[Packed], vectors: np.ndarray) -> np.ndarray:
    (n_rows, width), panels = vectors.shape, _cut_into_panels(vectors)
    product = aligned_zeros((n_rows, len(panels) * LANES), np.float64)
    recent = aligned_zeros((n_rows, LANES), np.float32)
    for stripe in stripes:
        tables, by_point = _make_tables(stripe, n_rows)
        for p, panel in enumerate(panels):
            _multiply(stripe.data, stripe.n_points, panel, tables, by_point, recent, product, p)
    return product[:, :width]


def sum_by_class(stripes: Iterable[Packed], vectors: np.ndarray, weights: np.ndarray) -> np.ndarray:
    panels, of_panels, found = _cut_into_panels(vectors), _cut_into_panels(weights[None])[:, 0], []
    for stripe in stripes:
        tables, by_point = _make_tables(stripe, len(vectors))
        totals = np.zeros((len(stripe.data), *by_point.shape[1:3]))
        for first in range(0, len(totals), len(tables)):
            group = stripe.data[first : first + len(tables)]
            for panel, of_panel in zip(panels, of_panels, strict=True):
                _sum_by_point(group, panel, tables[0], by_point)
                sums = by_point[: len(group)]
                totals[first : first + len(group)] += np.einsum("...cl,...cl->...l", sums, sums) @ of_panel
        found.append(totals.transpose(2, 0, 1).ravel()[: stripe.n_points])
    return np.concatenate(found)


@kernel
def _sum_by_point(group: np.ndarray, panel: np.ndarray, table: np.ndarray, by_point: np.ndarray) -> None:
    """Write `E^T V` for some sweeps into `by_point`."""
    _clear(by_point)
    _clear(table)
    for start in range(0, len(panel), FLUSH_ROWS):
        for s in range(len(group)):
            _scatter(group[s, start : start + FLUSH_ROWS], panel[start:], table)
            for t in range(TABLES):
                _fold(table[t], by_point[s, t])


@kernel
def _multiply(
    codes: np.ndarray,
    n_points: int,
    panel: np.ndarray,
    tables: np.ndarray,
    by_point: np.ndarray,
    recent: np.ndarray,
    product: np.ndarray,
    p: int,
) -> None:
    sweeps, n_rows, _ = codes.shape
    for first in range(0, sweeps, len(tables)):
        group = codes[first : first + len(tables)]
        _sum_by_point(group, panel, tables[0], by_point)
        for s in range(len(group)):
            for t in range(TABLES):
                # The last codes of a stripe have digits that stand for no point.
                real_digits = max(0, -(-(n_points - (first + s) * TABLES - t) // (sweeps * TABLES)))
                _clear(by_point[s, t, real_digits:])
                _unfold(by_point[s, t], tables[s, t])
        for start in range(0, n_rows, FLUSH_ROWS):
            for s in range(len(group)):
                _gather(group[s, start : start + FLUSH_ROWS], tables[s], recent[start:])
        done = first + len(group)
        if done % FLUSH_SWEEPS == 0 or done == sweeps:
            for i in range(n_rows):
                _flush(recent, i * LANES, product, i * product.shape[1] + p * LANES)


@helper
def _clear(array: np.ndarray) -> None:
    for at in range(0, array.size, LANES):
        store(array, at, zeros(array, LANES))


@helper
def _flush(source: np.ndarray, at: int, target: np.ndarray, to: int) -> None:
    store(target, to, load(target, to, LANES) + widen(load(source, at, LANES)))
    store(source, at, zeros(source, LANES))


@helper
def _fetch_ahead(rows: np.ndarray, i: int) -> None:
    """Prefetch a later row. The look-ups fill the processor's queues, so by itself it would be late."""
    for line in range(2):
        prefetch(rows, (i + ROWS_AHEAD) * LANES + line * LANES // 2)


@helper
def _scatter(codes: np.ndarray, panel: np.ndarray, table: np.ndarray) -> None:
    """Add each row to the entries of its codes."""
    entries = table.shape[1]
    for i in range(len(codes)):
        _fetch_ahead(panel, i)
        row = load(panel, i * LANES, LANES)
        for t in range(TABLES):
            entry = starting_at(table, (t * entries + codes[i, t]) * LANES)
            store(entry, 0, load(entry, 0, LANES) + row)


@helper
def _fold(table: np.ndarray, by_point: np.ndarray) -> None:
    """From the sum of the rows with each code, add the sum of those with each label at each of its points.

    Each round sums out the lowest digit, and leaves the shorter table at the start. `table` ends as zeros.
    """
    size, n_classes, _ = by_point.shape
    n_rest = len(table)
    for k in range(size):
        n_rest //= n_classes
        for digit in range(n_classes):
            total, at = zeros(table, LANES), (k * n_classes + digit) * LANES
            for rest in range(n_rest):
                total += load(table, (rest * n_classes + digit) * LANES, LANES)
            store(by_point, at, load(by_point, at, LANES) + widen(total))
        for rest in range(n_rest):
            total = zeros(table, LANES)
            for digit in range(n_classes):
                total += load(table, (rest * n_classes + digit) * LANES, LANES)
            store(table, rest * LANES, total)
    _clear(table)


@helper
def _unfold(by_point: np.ndarray, table: np.ndarray) -> None:
    """Write for each code the sum, over its points, of the rows that agree there. Each round appends a digit."""
    size, n_classes, _ = by_point.shape
    store(table, 0, zeros(table, LANES))
    n_rest = 1
    for k in range(size - 1, -1, -1):
        for rest in range(n_rest - 1, -1, -1):
            so_far = load(table, rest * LANES, LANES)
            for digit in range(n_classes):
                agreeing = narrow(load(by_point, (k * n_classes + digit) * LANES, LANES))
                store(table, (rest * n_classes + digit) * LANES, so_far + agreeing)
        n_rest *= n_classes


@helper
def _gather(codes: np.ndarray, table: np.ndarray, recent: np.ndarray) -> None:
    entries = table.shape[1]
    for i in range(len(codes)):
        _fetch_ahead(recent, i)
        row = load(starting_at(table, codes[i, 0] * LANES), 0, LANES)
        for t in range(1, TABLES):
            row += load(starting_at(table, (t * entries + codes[i, t]) * LANES), 0, LANES)
        store(recent, i * LANES, load(recent, i * LANES, LANES) + row)
