"""Reading any object that has a shape and can be sliced: NumPy, torch, Dask, h5py, zarr or a user's own class."""

import mmap
import sys
from typing import Any, Protocol, TypeGuard

import numpy as np

from concap_scale.data.blocks import clip
from concap_scale.data.container import reading
from concap_scale.errors import InputError

_SUM_TOLERANCE = 1e-2


class Sliceable(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: slice, /) -> object: ...


def is_a(value: object, module: str, name: str) -> bool:
    """`isinstance`, without importing a library that the caller has not."""
    kind = getattr(sys.modules.get(module), name, None)
    return isinstance(kind, type) and isinstance(value, kind)


def is_array(value: object) -> TypeGuard[Sliceable]:
    return hasattr(value, "shape") and (hasattr(value, "__getitem__") or hasattr(value, "tocsr"))


def one_hot_rows(rows: np.ndarray) -> np.ndarray:
    """Which rows of a matrix share out a weight of 1 among the classes."""
    if rows.dtype.kind not in "biuf":
        return np.zeros(len(rows), bool)
    return (rows >= 0).all(axis=1) & (np.abs(rows.sum(axis=1, dtype=float) - 1) <= _SUM_TOLERANCE)


def is_pair(value: object) -> bool:
    """Whether `value` is (points, targets), as opposed to two rows. Arrays of one shape need one-hot targets."""
    if not isinstance(value, tuple | list) or len(value) != 2 or not all(map(is_array, value)):
        return False
    x, y = (tuple(item.shape) for item in value)
    if len(x) < 2 or len(y) not in (1, 2) or x[0] != y[0]:
        return False
    # A tensor that is still in its file has no values to look at. They are checked when they are read as targets.
    return x != y or getattr(value[1], "is_meta", False) or bool(one_hot_rows(to_numpy(value[1])).all())


def to_numpy(value: Any) -> np.ndarray:
    """`value` as a NumPy array, without a copy if possible. Float types that NumPy lacks widen to float32."""
    if is_a(value, "torch", "Tensor"):
        value = value.detach()
        if value.is_floating_point() and value.itemsize <= 2 and str(value.dtype) != "torch.float16":
            value = value.float()
        return value.to_dense().numpy(force=True)
    if hasattr(value, "toarray"):  # SciPy's sparse matrices
        value = value.toarray()
    elif hasattr(value, "__cuda_array_interface__") and hasattr(value, "get"):
        value = value.get()
    array = np.asarray(value)
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


class _SparseRows:
    """A sparse torch tensor, which cannot be sliced by itself."""

    def __init__(self, tensor: Any) -> None:
        self._tensor, self.shape = tensor.detach().to_sparse_coo().coalesce(), tensor.shape

    def __getitem__(self, rows: slice) -> object:
        return self._tensor.narrow_copy(0, rows.start, rows.stop - rows.start)


class SlicedArray:
    """A Dataset over an object that gives rows when it is sliced."""

    def __init__(self, array: Any, name: object = "the array") -> None:
        self._name = name
        self._mapping = _shared_mapping(array)
        if isinstance(array, np.ma.MaskedArray) and np.ma.is_masked(array):
            raise InputError(f"Some values of {name} are masked. Fill them in (targets with -1), or remove their rows.")
        with reading(name):
            if is_a(array, "dask.array", "Array") and np.isnan(array.shape).any():  # as it is after a filter
                array = array.copy().compute_chunk_sizes()
            if is_a(array, "torch", "Tensor") and "sparse" in str(array.layout):
                array = _SparseRows(array)
            self._array = array.tocsr() if hasattr(array, "tocsr") else getattr(array, "iloc", array)
            self.shape = tuple(int(n) for n in array.shape)
            dtype = getattr(array, "dtype", None)
            if not isinstance(dtype, np.dtype) or dtype.name == "bfloat16":
                dtype = to_numpy(self._array[0:1] if self.shape else array).dtype
        self.dtype: np.dtype = dtype if dtype.isnative else dtype.newbyteorder("=")

    def read(self, start: int, stop: int) -> np.ndarray:
        start, stop = clip(start, stop, self.shape[0])
        with reading(self._name):
            rows = np.ascontiguousarray(to_numpy(self._array[start:stop]), self.dtype)
            if rows.shape != (stop - start, *self.shape[1:]):
                raise ValueError(f"its shape is {self.shape}, but [{start}:{stop}] has shape {rows.shape}")
        if self._mapping is not None:
            # Touched pages of a memory map count as resident until they are given back.
            rows = rows if rows.flags.owndata else rows.copy()
            self._mapping.madvise(mmap.MADV_DONTNEED)
        return rows


def _shared_mapping(array: object) -> mmap.mmap | None:
    """The map under a `np.memmap` or a view of one, unless dropping its pages could lose edits."""
    while isinstance(array, np.ndarray):
        if isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap):
            return array.base if array.mode != "c" and hasattr(mmap, "MADV_DONTNEED") else None
        array = array.base
    return None
