"""Agreement counts, by four routes that are all exact.

A packed slab is the plain labels, with rows and points padded by zeros to multiples of 16. Every route counts
the padding too: all rows agree on it, so it is subtracted once, at the end.
"""

import functools
from collections.abc import Callable, Iterable

import numpy as np

from concap_scale.kernels import dense
from concap_scale.kernels.backend import Array, Packed, label_dtype
from concap_scale.kernels.cuda.source import GROUP, TILE
from concap_scale.kernels.cuda.workspace import Workspace, ceil_div, padded

# Adds to `counts` the agreements of two padded slabs of labels, given the number of classes.
Route = Callable[[Workspace, Array, Array, Array, int], None]

# One-hot products cost in proportion to the classes, and `compare` does not. By an H100's instruction rates
# they should break even near here.
MANY_CLASSES = 64

# From cublas_api.h and library_types.h.
OP_N, OP_T, R_8I, R_32I, COMPUTE_32I, DEFAULT_ALGORITHM = 0, 1, 3, 10, 72, -1
ONE = np.ones(1, np.int32)  # cuBLAS reads alpha and beta from the host, in the type that it computes in


def check_labels(labels: np.ndarray, n_classes: int) -> None:
    if labels.dtype != label_dtype(n_classes):
        raise ValueError(f"expected {label_dtype(n_classes)} for {n_classes} classes, found {labels.dtype}")
    if labels.max(initial=0) >= n_classes:
        raise ValueError(f"found label {labels.max()} among {n_classes} classes")


def pack(work: Workspace, labels: np.ndarray, n_classes: int) -> Packed:
    check_labels(labels, n_classes)
    data = work.upload("a slab of labels", padded(labels, (GROUP, GROUP)))
    return Packed(data, len(labels), labels.shape[1], n_classes)


def count(work: Workspace, slabs: Iterable[tuple[Packed, Packed]], few: Route, many: Route) -> np.ndarray:
    """Sum over the slabs by route `few`, or by `many` above `MANY_CLASSES`. Only the end waits for the device."""
    counts, shape, padding = None, (0, 0), 0
    for a, b in slabs:
        if counts is None:
            shape = a.n_rows, b.n_rows
            counts = work.zeros("a tile of counts", (len(a.data), len(b.data)), np.int32)
        if (a.n_rows, b.n_rows) != shape or (a.n_points, a.n_classes) != (b.n_points, b.n_classes):
            left, right = (f"{x.n_rows} x {x.n_points} labels of {x.n_classes} classes" for x in (a, b))
            raise ValueError(f"cannot count {left} against {right} into {shape}")
        if counts.size:
            (many if a.n_classes > MANY_CLASSES else few)(work, counts, a.data, b.data, a.n_classes)
        padding += a.data.shape[1] - a.n_points
    if counts is None:
        return np.zeros(shape, np.int32)
    counts -= padding
    return np.ascontiguousarray(work.device.download(counts)[: shape[0], : shape[1]])


def add_int8_product(work: Workspace, counts: Array, left: Array, right: Array) -> None:
    """`counts += left @ right.T` on tensor cores, from int8 into int32.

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


def _by_int8(work: Workspace, counts: Array, a: Array, b: Array, n_classes: int) -> None:
    def one_hot(labels: Array, start: int, n_points: int) -> Array:
        hot = work.xp.empty((len(labels), n_classes * n_points), np.int8)
        sizes = *labels.shape, start, n_points, n_classes
        work.launch_each("one_hot", labels.dtype, len(labels) * n_points // GROUP, labels, hot, *sizes)
        return hot

    def step(start: int, stop: int) -> None:
        left = one_hot(a, start, stop - start)
        add_int8_product(work, counts, left, left if b is a else one_hot(b, start, stop - start))

    work.in_slabs(step, a.shape[1], bytes_each=(len(a) + len(b)) * n_classes, unit=GROUP)


def _by_floats(dtype: type, most: int, work: Workspace, counts: Array, a: Array, b: Array, n_classes: int) -> None:
    def step(start: int, stop: int) -> None:
        part = dense.count_one_hot(work.xp, a[:, start:stop], b[:, start:stop], n_classes, dtype, most)
        work.xp.add(counts, part, out=counts)

    bytes_each = (len(a) + len(b)) * n_classes * (1 + np.dtype(dtype).itemsize)  # as booleans, then as floats
    work.in_slabs(step, a.shape[1], bytes_each, unit=GROUP, most=most)


def _by_comparing(work: Workspace, counts: Array, a: Array, b: Array, n_classes: int) -> None:
    grid = ceil_div(len(b), TILE), ceil_div(len(a), TILE)
    work.device.launch("compare", a.dtype, grid, (GROUP, GROUP), a, b, counts, len(a), len(b), a.shape[1])


ROUTES: dict[str, Route] = {
    "int8": _by_int8,
    "float16": functools.partial(_by_floats, np.float16, 2**11),
    "float32": functools.partial(_by_floats, np.float32, 2**24),
    "compare": _by_comparing,
}
# The routes in order of preference, for few classes and for many.
FOR_FEW = ("int8", "float16", "float32")
FOR_MANY = ("compare", *FOR_FEW)
