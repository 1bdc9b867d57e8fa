"""The CuPy backend: cuBLAS for matrix products, and small NVRTC kernels for the rest. It imports without CuPy.

Agreements are counted by one of four exact routes, on rows and points that come padded to multiples of 16.

The implicit product `E (E^T V)` is taken straight from the labels. As on the CPU, one *code* stands for several points:
digit k of code c, in base `n_classes`, is the label of point `c * n_digits + k`. `scatter` sums the rows of V by the
value of their code, the table's *entry*. A row with entry e is owed the sum at entry f once for each digit on which e
and f agree, which is one small matrix product. `gather` hands every row its dues.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from concap_scale.kernels import MIB, Array, Costs, Packed, ceil_div, dense, label_dtype, round_up
from concap_scale.kernels.cuda.device import (
    FLUSH_ROWS,
    GATHER_WARPS,
    GROUP,
    LANES,
    SCATTER_WARPS,
    TILE,
    WINDOW,
    CudaWorkspace,
    CupyDevice,
    Device,
)
from concap_scale.kernels.device_backend import CountingRoute, DeviceBackend
from concap_scale.kernels.workspace import pad_to_multiples

# One-hot products cost in proportion to the classes, and `compare` does not. By an H100's instruction rates
# they should break even near here.
MANY_CLASSES = 64

# From cublas_api.h and library_types.h.
OP_N, OP_T, R_8I, R_32I, COMPUTE_32I, DEFAULT_ALGORITHM = 0, 1, 3, 10, 72, -1
ONE = np.ones(1, np.int32)  # cuBLAS reads alpha and beta from the host, in the type that it computes in.

SEGMENTS = 4  # So many warps share the rows of one code, since a stripe has too few codes to fill a large device.
MAX_CODES = 65535 * SCATTER_WARPS  # in one launch, by the limit on a grid's second dimension


def add_int8_product(work: CudaWorkspace, counts: Array, left: Array, right: Array) -> None:
    """Add `left @ right.T` to `counts` on tensor cores, from int8 into int32.

    cuBLAS is column-major, so it sees each array transposed, and is asked for `counts.T += right @ left.T`.
    That is its "TN" form, the one that has int8 tensor-core kernels.
    """
    (n, k), m = left.shape, len(right)
    at, one = work.device.address, ONE.ctypes.data
    work.device.gemm_ex(
        *(OP_T, OP_N, m, n, k),
        *(one, at(right), R_8I, k, at(left), R_8I, k),
        *(one, at(counts), R_32I, m),
        *(COMPUTE_32I, DEFAULT_ALGORITHM),
    )


def _count_by_int8(work: CudaWorkspace, counts: Array, a: Array, b: Array, n_classes: int) -> None:
    def one_hot(labels: Array, start: int, n_points: int) -> Array:
        hot = work.xp.empty((len(labels), n_classes * n_points), np.int8)
        sizes = *labels.shape, start, n_points, n_classes
        work.launch_each("one_hot", labels.dtype, len(labels) * n_points // GROUP, labels, hot, *sizes)
        return hot

    def step(start: int, stop: int) -> None:
        left = one_hot(a, start, stop - start)
        add_int8_product(work, counts, left, left if b is a else one_hot(b, start, stop - start))

    work.in_slabs(step, a.shape[1], bytes_each=(len(a) + len(b)) * n_classes, unit=GROUP)


def _count_by_floats(
    dtype: type, most: int, work: CudaWorkspace, counts: Array, a: Array, b: Array, n_classes: int
) -> None:
    def step(start: int, stop: int) -> None:
        part = dense.count_one_hot(work.xp, a[:, start:stop], b[:, start:stop], n_classes, dtype, most)
        work.xp.add(counts, part, out=counts)

    bytes_each = (len(a) + len(b)) * n_classes * (1 + np.dtype(dtype).itemsize)  # as booleans, then as floats
    work.in_slabs(step, a.shape[1], bytes_each, unit=GROUP, most=most)


def _count_by_comparing(work: CudaWorkspace, counts: Array, a: Array, b: Array, n_classes: int) -> None:
    grid = ceil_div(len(b), TILE), ceil_div(len(a), TILE)
    work.device.launch("compare", a.dtype, grid, (GROUP, GROUP), a, b, counts, len(a), len(b), a.shape[1])


ROUTES: dict[str, CountingRoute[CudaWorkspace, Array]] = {
    "int8": _count_by_int8,
    "float16": functools.partial(_count_by_floats, np.float16, 2**11),
    "float32": functools.partial(_count_by_floats, np.float32, 2**24),
    "compare": _count_by_comparing,
}


def points_per_code(n_classes: int) -> int:
    return max([1] + [size for size in range(2, 8) if max(n_classes, 2) ** size <= WINDOW])


def _list_digits(n_classes: int) -> np.ndarray:
    """Return at `[k, e]` digit k of entry e."""
    n_digits = points_per_code(n_classes)
    return np.arange(n_classes**n_digits) // n_classes ** np.arange(n_digits)[:, None] % n_classes


@functools.cache
def _count_shared_digits(n_classes: int) -> np.ndarray:
    """Return at `[k, e, f]` the number of digits up to and including digit k on which entries e and f agree."""
    digits = _list_digits(n_classes)
    return np.cumsum(digits[:, :, None] == digits[:, None, :], axis=0, dtype=np.float64)


def _scatter_slabs(
    work: CudaWorkspace, stripe: Packed, vectors: Array, use: Callable[[int, Array, Array], None]
) -> None:
    """Call `use` for each slab of a stripe, with its start, its codes and the (entries, codes, width) sums."""
    n_rows, width = vectors.shape
    n_entries = stripe.n_classes ** points_per_code(stripe.n_classes)
    segments = min(SEGMENTS, ceil_div(n_rows, FLUSH_ROWS))

    def step(start: int, stop: int) -> None:
        codes, n_codes = work.device.upload(stripe.data[start:stop]), stop - start
        sums = work.xp.zeros((segments, n_entries, n_codes, width), np.float64)
        grid = width // LANES * ceil_div(n_entries, WINDOW), ceil_div(n_codes, SCATTER_WARPS), segments
        sizes = n_codes, n_rows, n_entries, width
        work.device.launch("scatter", codes.dtype, grid, (LANES, SCATTER_WARPS), codes, vectors, sums, *sizes)
        sums = sums.sum(axis=0)
        use(start, codes, sums)

    uploaded = stripe.data[:1].nbytes if type(stripe.data) is np.ndarray else 0  # The stripe may be on the host.
    work.in_slabs(step, len(stripe.data), 8 * (segments + 2) * n_entries * width + uploaded, most=MAX_CODES)


def _add_stripe(work: CudaWorkspace, product: Array, stripe: Packed, vectors: Array, agree: Array | None) -> None:
    (n_rows, width), n_digits = vectors.shape, points_per_code(stripe.n_classes)

    def gather(start: int, codes: Array, sums: Any) -> None:
        dues = sums
        if agree is not None:
            dues = (agree[-1] @ sums.reshape(len(sums), -1)).reshape(sums.shape)
            if (start + len(codes)) * n_digits > stripe.n_points:  # The last code has digits that stand for no point.
                dues[:, -1] = agree[stripe.n_points % n_digits - 1] @ sums[:, -1]
        table = dues.astype(np.float32, order="C")
        grid, sizes = (ceil_div(n_rows, GROUP * GATHER_WARPS), width // LANES), (len(codes), n_rows, width)
        work.device.launch("gather", codes.dtype, grid, (LANES, GATHER_WARPS), codes, table, product, *sizes)

    _scatter_slabs(work, stripe, vectors, gather)


class CudaBackend(DeviceBackend[CudaWorkspace]):
    """The `Backend` on one GPU. `device` stands in for the GPU, as an emulator does in the tests."""

    workspace_type = CudaWorkspace
    routes = ROUTES
    many_classes = MANY_CLASSES
    slab_multiples = GROUP, GROUP
    _points_per_code = staticmethod(points_per_code)

    def __init__(self, device_memory: int | None = None, *, device: Device | None = None) -> None:
        super().__init__(device or CupyDevice(), device_memory)

    @staticmethod
    def _label_block(work: CudaWorkspace, rows: Array, offsets: Array, points: Array) -> Array:
        """Score slabs of (concept, class) rows by SGEMM, and keep a running argmax."""
        (n_concepts, n_classes), (n_points, n_features) = offsets.shape, points.shape
        n_slopes = n_classes - 1
        labels = work.zeros("a block of labels", (n_concepts, n_points), label_dtype(n_classes))
        carries = [work.zeros("a row of scores", (n_points,), np.float32) for _ in range(2)]

        def step(start: int, stop: int) -> None:
            scores = work.device.upload(rows[start:stop]) @ points.T
            n_threads = (ceil_div(stop, n_slopes) - start // n_slopes) * n_points
            sizes = start, stop, n_slopes, n_points
            work.launch_each("keep_best", labels.dtype, n_threads, scores, offsets, *carries, labels, *sizes)
            carries.reverse()

        if n_points:
            work.in_slabs(step, len(rows), bytes_each=4 * (n_points + n_features))
        return labels

    @staticmethod
    def _padded_rows(n_rows: int) -> int:
        return round_up(n_rows, GROUP)

    @staticmethod
    def _encode(work: CudaWorkspace, labels: Array, n_classes: int, codes: Array, first_row: int) -> None:
        sizes = *labels.shape, n_classes, points_per_code(n_classes), first_row, codes.shape[1]
        work.launch_each("encode", codes.dtype, len(codes) * len(labels), labels, codes, *sizes)

    @staticmethod
    def _decode(work: CudaWorkspace, codes: Array, n_classes: int, rows: Array, columns: Array) -> Array:
        labels = work.xp.empty((len(rows), len(columns)), codes.dtype)
        sizes = *labels.shape, n_classes, points_per_code(n_classes), codes.shape[1]
        work.launch_each("decode", codes.dtype, len(rows) * len(columns), codes, rows, columns, labels, *sizes)
        return labels

    @staticmethod
    def _upload_vectors(work: CudaWorkspace, vectors: np.ndarray) -> Array:
        # Padded rows have entry 0, to which their zeros add nothing.
        return work.upload("the vectors", pad_to_multiples(vectors, (GROUP, LANES)))

    @staticmethod
    def _square_sums(work: CudaWorkspace, stripe: Packed, vectors: Array) -> Array:
        n_digits, width = points_per_code(stripe.n_classes), vectors.shape[1]
        squares: Any = work.zeros("the sums", (len(stripe.data), n_digits, width), np.float64)
        has_label = None  # At `[k, c, e]`, it says whether digit k of entry e is c.
        if n_digits > 1:
            classes = np.arange(stripe.n_classes)[:, None]
            has_label = work.upload("a table", (_list_digits(stripe.n_classes)[:, None] == classes).astype(float))

        def square(start: int, codes: Array, sums: Any) -> None:
            by_entry = sums.reshape(len(sums), -1)
            for digit in range(n_digits):
                by_class = by_entry if has_label is None else has_label[digit] @ by_entry
                squares[start : start + len(codes), digit] = (by_class * by_class).sum(axis=0).reshape(-1, width)

        _scatter_slabs(work, stripe, vectors, square)
        return squares.reshape(-1, width)

    @staticmethod
    def _multiply_codes(work: CudaWorkspace, stripes: Iterable[Packed], vectors: np.ndarray) -> Array:
        panels = CudaBackend._upload_vectors(work, vectors)
        product = work.zeros("the product", panels.shape, np.float64)
        agreements: dict[int, Array] = {}
        for stripe in stripes:
            if stripe.n_classes not in agreements and points_per_code(stripe.n_classes) > 1:
                agreements[stripe.n_classes] = work.upload("a table", _count_shared_digits(stripe.n_classes))
            _add_stripe(work, product, stripe, panels, agreements.get(stripe.n_classes))
        return product


def create(device: str, device_memory: int | None) -> CudaBackend:
    return CudaBackend(device_memory)


def costs(device: str) -> Costs:
    """Return the costs. The assumed speeds are those of an H100, at 40 TFLOP/s in float32 and 900 TOP/s in int8."""
    return Costs(
        chunk_bytes=128 * MIB,
        activation_bytes=8192 * MIB,
        model_rows=1024,
        batch_rows=1024,
        tile_rows=4096,
        trial_rows=2048,
        flop=1 / 40e12,
        model_flop=1 / 20e12,  # A model also has operations that are bound by memory.
        launch=10e-6,
        weight_byte=1 / 2e12,
        tiled=5e-12,
        codec=1.7e-9,  # measured on a host thread, by the benchmark part `host`
        count=lambda n_classes: 2 * min(n_classes, 128) / 900e12,
        implicit=lambda n_concepts, n_classes: 1e-10,
        start_seconds=10,
        process_bytes=1500 * 10**6,
        device_bytes=80 * 10**9,
        labels_per_code=points_per_code,
        labels_in_place=True,
    )
