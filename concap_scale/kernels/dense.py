"""Kernels that are matrix products, written against an array module `xp`.

The lines that CuPy or torch runs on a GPU are the lines that NumPy runs in the tests.
"""

from types import ModuleType

from concap_scale.kernels import Array, ScaledRows, Tile

# A kernel value of 4e-18 is as good as 0, and its products with vectors are far from denormal, which would be slow.
LEAST_EXPONENT = -40.0


def one_hot(xp: ModuleType, labels: Array, n_classes: int, dtype: type) -> Array:
    """Return (n, m) labels as the (n, m * n_classes) matrix E, whose `E @ E.T` is the agreement counts."""
    classes = xp.arange(n_classes).astype(labels.dtype)
    return (labels[:, :, None] == classes).astype(dtype).reshape(len(labels), -1)


def count_one_hot(xp: ModuleType, a: Array, b: Array, n_classes: int, dtype: type, points_per_product: int) -> Array:
    """Return the agreement counts, from one-hot products in a float `dtype` that are summed in int32.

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


def add_strip(xp: ModuleType, product: Array, strip: Tile, vectors: Array, mirror: bool) -> None:
    """Add some rows of a tile, and perhaps their mirror image, times `vectors` to the float64 `product`.

    Both terms exist before either is added, so running out of memory leaves `product` as it was.
    """
    values = _cast(strip.values, xp.float32)
    rows = slice(strip.row, strip.row + values.shape[0])
    columns = slice(strip.column, strip.column + values.shape[1])
    terms = [(product[rows], _cast(values @ vectors[columns], xp.float64))]
    if mirror:
        terms.append((product[columns], _cast(values.T @ vectors[rows], xp.float64)))
    for total, term in terms:
        total += term


def extend_rows(xp: ModuleType, rows: Array, left: bool) -> Array:
    """Add two columns, such that a left row x times a right row y is `x @ y - |x|^2 / 2 - |y|^2 / 2`."""
    halves = (rows * rows).sum(1)[:, None] * -0.5
    ones = xp.ones_like(halves)
    return xp.concatenate([rows, halves, ones] if left else [rows, ones, halves], 1)


def add_gaussian_strip(xp: ModuleType, product: Array, left: ScaledRows, right: ScaledRows, vectors: Array) -> None:
    """Call `add_strip` on the Gaussian kernel between some extended rows of one block and all those of another."""
    values = _cast(left.values @ right.values.T, xp.float32)
    xp.clip(values, LEAST_EXPONENT, 0.0, out=values)
    xp.exp(values, out=values)
    first_column = left.first - right.first
    on_diagonal = 0 <= first_column < len(right.values)
    if on_diagonal:
        values.reshape(-1)[first_column :: len(right.values) + 1] = 1
    add_strip(xp, product, Tile(left.first, right.first, values), vectors, mirror=not on_diagonal)


def _cast(array: Array, dtype: object) -> Array:
    if hasattr(array, "astype"):
        return array.astype(dtype, copy=False)
    return array.to(dtype)  # type: ignore[attr-defined]  # It is a tensor.
