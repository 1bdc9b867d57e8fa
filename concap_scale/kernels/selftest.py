"""Checks every operation of a backend against exact answers, before it is trusted with a run.

All inputs are integers small enough for float32 to be exact in any order of summation, and too long for TF32.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from concap_scale.errors import ConcapError
from concap_scale.kernels import Backend, Tile, label_dtype

Cases = Iterator[tuple[str, np.ndarray, np.ndarray]]  # Each has its name, the backend's answer and the right one.

LONG = 4097  # It needs 13 bits, where TF32 and float16 keep 11.
TALL = 4101  # No backend sums this many rows in float32.


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    detail: str


class SelfTestError(ConcapError):
    """The device cannot be trusted. `checks` has every result, for a diagnosis."""

    checks: list[Check]


def check_products(backend: Backend, cramped: Backend | None = None) -> list[Check]:
    """Check labelling, tiles and stripes. `cramped` is the same backend with so little memory that it splits work."""
    labelling = _judge("label", _label_cases(backend, cramped or backend))
    return [labelling, _judge("tiles", _tile_cases(backend)), _judge("stripes", _stripe_cases(backend))]


def check_counts(backend: Backend, name: str = "count") -> Check:
    return _judge(name, _count_cases(backend))


def _judge(name: str, cases: Cases) -> Check:
    n_values = 0
    try:
        for case, found, expected in cases:
            wrong = np.argwhere(found != expected)
            if len(wrong):
                at = tuple(wrong[0])
                example = f"such as {found[at]} for {expected[at]}"
                return Check(name, False, f"{len(wrong)} of {expected.size} wrong at {case}, {example}")
            n_values += expected.size
    except Exception as error:  # The compiler, the driver and cuBLAS each raise their own kinds.
        return Check(name, False, f"{type(error).__name__}: {error}")
    return Check(name, True, f"{n_values:,} values exact")


def _label_cases(backend: Backend, cramped: Backend) -> Cases:
    rng = np.random.default_rng(0)
    # cuBLAS takes tensor cores only for round shapes, and a CPU tries its 8-bit screen only from the size of the first.
    for n_concepts, n_classes, n_points, n_features in [(16, 9, 512, 128), (7, 10, 53, 5), (3, 300, 37, 7)]:
        slopes = rng.integers(-2, 3, (n_concepts, n_classes, n_features))
        offsets = rng.integers(-2, 3, (n_concepts, n_classes))
        points = rng.integers(-2, 3, (n_points, n_features))
        points[:, :2] = LONG, LONG - 1  # If they were rounded, they would cancel.
        slopes[:, :, 1] = -slopes[:, :, 0]
        slopes[:, 0] = 0
        expected = (slopes @ points.T + offsets[:, :, None]).argmax(axis=1)
        slopes32, offsets32, points32 = (x.astype(np.float32) for x in (slopes[:, 1:], offsets, points))
        yield f"{n_classes} classes", backend.label(slopes32, offsets32, [backend.pack_points(points32)]), expected
        backend = cramped


def _count_cases(backend: Backend) -> Cases:
    rng = np.random.default_rng(0)
    for n_classes, n_a, n_b, widths in [(3, 5, 19, [2101, 50]), (10, 67, 35, [37]), (300, 3, 5, [21])]:
        a, b = (rng.integers(0, n_classes, (n, sum(widths))).astype(label_dtype(n_classes)) for n in (n_a, n_b))
        b[1] = a[2]  # an odd count above 2,048, which float16 cannot hold
        b[3] = a[1]
        b[3, 0] = a[1, 0] == 0  # 2,047 in one float16 product, which takes all its bits
        b[2] = a[0] & 0xFF  # 16-bit labels that differ only in their high byte
        edges = np.cumsum(widths[:-1], dtype=int)
        left, right = ([backend.pack_rows(slab, n_classes) for slab in np.hsplit(x, edges)] for x in (a, b))
        yield f"{n_classes} classes", backend.count(zip(left, right, strict=True)), (a[:, None] == b).sum(axis=2)


def _tile_cases(backend: Backend) -> Cases:
    rng = np.random.default_rng(0)
    half = rng.integers(0, LONG, (165, 165))
    matrix, vectors = half + half.T, rng.integers(-2, 3, (165, 64))
    for dtype in np.uint16, np.uint32:
        corners = [(0, 0), (0, 128), (128, 128)]
        blocks = [Tile(i, j, matrix[i : i + 128, j : j + 128].astype(dtype)) for i, j in corners]
        yield dtype.__name__, backend.multiply_tiles(blocks, vectors.astype(np.float32)), matrix @ vectors


def _stripe_cases(backend: Backend) -> Cases:
    rng = np.random.default_rng(0)
    for n_classes, n_rows, n_points, width in [(10, TALL, 5, 3), (10, 37, 131, 33), (2, 21, 17, 1), (300, 290, 4, 2)]:
        labels = rng.integers(0, n_classes, (n_rows, n_points)).astype(label_dtype(n_classes))
        vectors = rng.integers(-3, 4, (n_rows, width)).astype(np.float64)
        vectors[0] = LONG
        hot = (labels[:, :, None] == np.arange(n_classes)).reshape(n_rows, -1).astype(np.float64)
        stripe = backend.pack_stripe(np.array_split(labels, 2), labels.shape, n_classes)
        found = backend.multiply_stripes([stripe], vectors.astype(np.float32))
        case = f"{n_rows} x {n_points} labels of {n_classes} classes"
        yield case, found, hot @ (hot.T @ vectors)
        weights = np.arange(1.0, width + 1)
        squares = ((hot.T @ vectors) ** 2 @ weights).reshape(n_points, -1).sum(axis=1)
        yield f"the sums of {case}", backend.sum_by_class([stripe], vectors.astype(np.float32), weights), squares
        rows, columns = np.arange(1, n_rows, 2), np.arange(0, n_points, 3)
        yield f"a part of {case}", backend.unpack_stripe(stripe, rows, columns), labels[np.ix_(rows, columns)]
