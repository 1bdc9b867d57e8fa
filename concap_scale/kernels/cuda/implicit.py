"""The implicit product `E (E^T V)`, straight from the labels.

As on the CPU, one *code* stands for several points: digit k of code c, in base `n_classes`, is the label of
point `c * n_digits + k`. `scatter` sums the rows of V by the value of their code, the table's *entry*. A row
with entry e is owed the sum at entry f once for each digit on which e and f agree, which is one small matrix
product. `gather` hands every row its dues.
"""

import functools
from collections.abc import Iterable

import numpy as np

from concap_scale.kernels.backend import Array, Packed
from concap_scale.kernels.cuda.source import FLUSH_ROWS, GATHER_WARPS, GROUP, LANES, SCATTER_WARPS, WINDOW
from concap_scale.kernels.cuda.workspace import CudaWorkspace
from concap_scale.kernels.workspace import ceil_div, padded

SEGMENTS = 4  # warps that share the rows of one code: a stripe has too few codes to fill a large device
MAX_CODES = 65535 * SCATTER_WARPS  # in one launch, by the limit on a grid's second dimension


def points_per_code(n_classes: int) -> int:
    return max([1] + [size for size in range(2, 8) if max(n_classes, 2) ** size <= WINDOW])


def padded_rows(n_rows: int) -> int:
    return n_rows + -n_rows % GROUP


def encode(work: CudaWorkspace, labels: Array, n_classes: int, codes: Array, first_row: int) -> None:
    sizes = *labels.shape, n_classes, points_per_code(n_classes), first_row, codes.shape[1]
    work.launch_each("encode", codes.dtype, len(codes) * len(labels), labels, codes, *sizes)


def multiply(work: CudaWorkspace, stripes: Iterable[Packed], vectors: np.ndarray) -> Array:
    # Padded rows have entry 0, to which their zeros add nothing.
    panels = work.upload("the vectors", padded(vectors, (GROUP, LANES)))
    product = work.zeros("the product", panels.shape, np.float64)
    agreements: dict[int, Array] = {}
    for stripe in stripes:
        if stripe.n_classes not in agreements and points_per_code(stripe.n_classes) > 1:
            agreements[stripe.n_classes] = work.upload("a table", _agreements(stripe.n_classes))
        _add_stripe(work, product, stripe, panels, agreements.get(stripe.n_classes))
    return product


@functools.cache
def _agreements(n_classes: int) -> np.ndarray:
    """At `[k, e, f]`, the number of digits up to and including digit k on which entries e and f agree."""
    n_digits = points_per_code(n_classes)
    digits = np.arange(n_classes**n_digits) // n_classes ** np.arange(n_digits)[:, None] % n_classes
    return np.cumsum(digits[:, :, None] == digits[:, None, :], axis=0, dtype=np.float64)


def _add_stripe(work: CudaWorkspace, product: Array, stripe: Packed, vectors: Array, agree: Array | None) -> None:
    n_rows, width = vectors.shape
    n_digits = points_per_code(stripe.n_classes)
    n_entries = stripe.n_classes**n_digits
    segments = min(SEGMENTS, ceil_div(n_rows, FLUSH_ROWS))
    launch = work.device.launch

    def step(start: int, stop: int) -> None:
        codes, n_codes = work.device.upload(stripe.data[start:stop]), stop - start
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

    uploaded = stripe.data[:1].nbytes if type(stripe.data) is np.ndarray else 0  # a stripe that is kept on the host
    work.in_slabs(step, len(stripe.data), 8 * (segments + 2) * n_entries * width + uploaded, most=MAX_CODES)
