"""The implicit product `E (E^T V)`, straight from the labels.

As on the CPU, one *code* stands for several points: digit k of code c, in base `n_classes`, is the label of
point `c * n_digits + k`. `scatter` sums the rows of V by the value of their code, the table's *entry*. A row
with entry e is owed the sum at entry f once for each digit on which e and f agree, which is one small matrix
product. `gather` hands every row its dues.
"""

import functools
from collections.abc import Iterable

import numpy as np

from concap_scale.kernels.backend import Array, Packed, label_dtype
from concap_scale.kernels.cuda.counting import check_labels
from concap_scale.kernels.cuda.source import FLUSH_ROWS, GATHER_WARPS, GROUP, LANES, SCATTER_WARPS, WINDOW
from concap_scale.kernels.cuda.workspace import Workspace, ceil_div, padded

SEGMENTS = 4  # warps that share the rows of one code: a stripe has too few codes to fill a large device
MAX_CODES = 65535 * SCATTER_WARPS  # in one launch, by the limit on a grid's second dimension


def points_per_code(n_classes: int) -> int:
    return max([1] + [size for size in range(2, 8) if max(n_classes, 2) ** size <= WINDOW])


def pack(work: Workspace, pieces: Iterable[np.ndarray], shape: tuple[int, int], n_classes: int) -> Packed:
    """Encode a stripe as a (codes, N) array of table entries, with N padded to a multiple of 16."""
    n_rows, n_points = shape
    layout = ceil_div(n_points, points_per_code(n_classes)), ceil_div(n_rows, GROUP) * GROUP
    codes = work.zeros("a stripe of labels", layout, label_dtype(n_classes))

    def encode(piece: np.ndarray, first_row: int, start: int, stop: int) -> None:
        labels = work.device.upload(piece[start:stop])
        sizes = *labels.shape, n_classes, points_per_code(n_classes), first_row + start, codes.shape[1]
        work.launch_each("encode", codes.dtype, len(codes) * len(labels), labels, codes, *sizes)

    row = 0
    for piece in pieces:
        if piece.shape[1] != n_points or row + len(piece) > n_rows:
            raise ValueError(f"{piece.shape} labels at row {row} do not fit a {shape} stripe")
        check_labels(piece, n_classes)  # a larger one would index past the end of a table
        if piece.size:
            work.in_slabs(functools.partial(encode, piece, row), len(piece), bytes_each=piece[0].nbytes)
        row += len(piece)
    if row != n_rows:
        raise ValueError(f"expected {n_rows} rows of labels, found {row}")
    return Packed(codes, n_rows, n_points, n_classes)


def multiply(work: Workspace, stripes: Iterable[Packed], vectors: np.ndarray) -> np.ndarray:
    n_rows, width = vectors.shape
    # Padded rows have entry 0, to which their zeros add nothing.
    panels = work.upload("the vectors", padded(vectors.astype(np.float32, copy=False), (GROUP, LANES)))
    product = work.zeros("the product", panels.shape, np.float64)
    agreements: dict[int, Array] = {}
    for stripe in stripes:
        if stripe.n_rows != n_rows:
            raise ValueError(f"cannot multiply {stripe.n_rows} rows of labels by {n_rows} rows")
        if stripe.n_classes not in agreements and points_per_code(stripe.n_classes) > 1:
            agreements[stripe.n_classes] = work.upload("a table", _agreements(stripe.n_classes))
        if product.size:
            _add_stripe(work, product, stripe, panels, agreements.get(stripe.n_classes))
    return work.device.download(product)[:n_rows, :width]


@functools.cache
def _agreements(n_classes: int) -> np.ndarray:
    """At `[k, e, f]`, the number of digits up to and including digit k on which entries e and f agree."""
    n_digits = points_per_code(n_classes)
    digits = np.arange(n_classes**n_digits) // n_classes ** np.arange(n_digits)[:, None] % n_classes
    return np.cumsum(digits[:, :, None] == digits[:, None, :], axis=0, dtype=np.float64)


def _add_stripe(work: Workspace, product: Array, stripe: Packed, vectors: Array, agree: Array | None) -> None:
    n_rows, width = vectors.shape
    n_digits = points_per_code(stripe.n_classes)
    n_entries = stripe.n_classes**n_digits
    segments = min(SEGMENTS, ceil_div(n_rows, FLUSH_ROWS))
    launch = work.device.launch

    def step(start: int, stop: int) -> None:
        codes, n_codes = stripe.data[start:stop], stop - start
        sums = work.xp.zeros((segments, n_entries, n_codes, width), np.float64)
        grid: tuple[int, ...]
        grid = width // LANES * ceil_div(n_entries, WINDOW), ceil_div(n_codes, SCATTER_WARPS), segments
        sizes = n_codes, n_rows, n_entries, width
        launch("scatter", codes.dtype, grid, (LANES, SCATTER_WARPS), codes, vectors, sums, *sizes)

        dues = sums = sums.sum(axis=0)
        if agree is not None:
            dues = (agree[-1] @ sums.reshape(n_entries, -1)).reshape(sums.shape)
            if stop * n_digits > stripe.n_points:  # the last code has digits that stand for no point
                dues[:, -1] = agree[stripe.n_points % n_digits - 1] @ sums[:, -1]
        table = dues.astype(np.float32, order="C")

        grid = ceil_div(n_rows, GROUP * GATHER_WARPS), width // LANES
        launch("gather", codes.dtype, grid, (LANES, GATHER_WARPS), codes, table, product, n_codes, n_rows, width)

    work.in_slabs(step, len(stripe.data), bytes_each=8 * (segments + 2) * n_entries * width, most=MAX_CODES)
