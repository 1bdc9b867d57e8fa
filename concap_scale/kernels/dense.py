"""Kernels that are matrix products, written against an array module `xp`.

The lines that CuPy runs on a GPU are the lines that NumPy runs in the tests.
"""

from collections.abc import Iterable
from types import ModuleType

from concap_scale.kernels.backend import Array, Tile


def one_hot(xp: ModuleType, labels: Array, n_classes: int, dtype: type) -> Array:
    """(n, m) labels as the (n, m * n_classes) matrix E, whose `E @ E.T` is the agreement counts."""
    classes = xp.arange(n_classes).astype(labels.dtype)
    return (labels[:, :, None] == classes).astype(dtype).reshape(len(labels), -1)


def count_one_hot(xp: ModuleType, a: Array, b: Array, n_classes: int, dtype: type, points_per_product: int) -> Array:
    """Agreement counts as one-hot matmuls in a float `dtype`, summed in int32.

    They are exact as long as `dtype` holds every integer up to `points_per_product`.
    """
    if points_per_product > 2 ** (xp.finfo(dtype).nmant + 1):
        raise ValueError(f"{xp.dtype(dtype)} cannot count to {points_per_product} exactly")
    counts = xp.zeros((len(a), len(b)), xp.int32)
    for start in range(0, a.shape[1], points_per_product):
        slab = slice(start, start + points_per_product)
        left, right = (one_hot(xp, side[:, slab], n_classes, dtype) for side in (a, b))
        counts += (left @ right.T).astype(xp.int32)
    return counts


def multiply_tiles(xp: ModuleType, tiles: Iterable[Tile], vectors: Array, strip_rows: int) -> Array:
    """Tiles become float32 `strip_rows` at a time; sums longer than one tile are kept in float64."""
    product = xp.zeros(vectors.shape, xp.float64)
    for row, column, values in tiles:
        for start in range(0, len(values), strip_rows):
            strip = Tile(row + start, column, values[start : start + strip_rows])
            add_strip(xp, product, strip, vectors, mirror=row != column)
    return product


def add_strip(xp: ModuleType, product: Array, strip: Tile, vectors: Array, mirror: bool) -> None:
    """Add some rows of a tile, and perhaps their mirror image, times `vectors` to `product`.

    Both terms exist before either is added, so running out of memory leaves `product` as it was.
    """
    values = strip.values.astype(xp.float32, copy=False)
    rows = slice(strip.row, strip.row + values.shape[0])
    columns = slice(strip.column, strip.column + values.shape[1])
    terms = [(product[rows], values @ vectors[columns])]
    if mirror:
        terms.append((product[columns], values.T @ vectors[rows]))
    for total, term in terms:
        total += term
