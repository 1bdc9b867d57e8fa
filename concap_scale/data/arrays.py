"""Datasets over arrays: objects that can be sliced, plain bytes in a file, and temporary copies of rows."""

import math
import mmap
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from typing import IO, Any, Self, TypeGuard

import numpy as np

from concap_scale.data.blocks import clip_rows
from concap_scale.data.contents import reading
from concap_scale.errors import InputError

_ONE_HOT_TOLERANCE = 1e-2
_PIECE_BYTES = 1 << 22
_WINDOW_BYTES = 1 << 24


def is_a(value: object, module: str, name: str) -> bool:
    """Like `isinstance`, but without importing a library that the caller has not imported."""
    kind = getattr(sys.modules.get(module), name, None)
    return isinstance(kind, type) and isinstance(value, kind)


def is_array(value: object) -> TypeGuard[Any]:
    return hasattr(value, "shape") and (hasattr(value, "__getitem__") or hasattr(value, "tocsr"))


def are_one_hot(rows: np.ndarray) -> np.ndarray:
    """Flag the rows of a matrix that share out a weight of 1 among the classes."""
    if rows.dtype.kind not in "biuf":
        return np.zeros(len(rows), bool)
    return (rows >= 0).all(axis=1) & (np.abs(rows.sum(axis=1, dtype=float) - 1) <= _ONE_HOT_TOLERANCE)


def is_pair(value: object) -> bool:
    """Whether `value` is (points, targets), as opposed to two rows. Arrays of one shape need one-hot targets."""
    if not isinstance(value, tuple | list) or len(value) != 2 or not all(map(is_array, value)):
        return False
    x, y = (tuple(item.shape) for item in value)
    if len(x) < 2 or len(y) not in (1, 2) or x[0] != y[0]:
        return False
    # A tensor that is still in its file has no values to look at. They are checked when they are read as targets.
    return x != y or getattr(value[1], "is_meta", False) or bool(are_one_hot(to_numpy(value[1])).all())


def to_numpy(value: Any) -> np.ndarray:
    """Return `value` as a NumPy array, without a copy if possible. Floats that NumPy lacks become float32."""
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
    """A Dataset over an object that gives rows when it is sliced: NumPy, torch, Dask, h5py, zarr or a user's own."""

    def __init__(self, array: Any, name: object = "the array") -> None:
        self._name = name
        self._memory_map = _find_memory_map(array)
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
        start, stop = clip_rows(start, stop, self.shape[0])
        with reading(self._name):
            rows = np.ascontiguousarray(to_numpy(self._array[start:stop]), self.dtype)
            if rows.shape != (stop - start, *self.shape[1:]):
                raise ValueError(f"its shape is {self.shape}, but [{start}:{stop}] has shape {rows.shape}")
        if self._memory_map is not None:
            # Touched pages of a memory map count as resident until they are given back.
            rows = rows if rows.flags.owndata else rows.copy()
            self._memory_map.madvise(mmap.MADV_DONTNEED)
        return rows


def _find_memory_map(array: object) -> mmap.mmap | None:
    """Return the map under a `np.memmap` or a view of one, unless dropping its pages could lose edits."""
    while isinstance(array, np.ndarray):
        if isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap):
            return array.base if array.mode != "c" and hasattr(mmap, "MADV_DONTNEED") else None
        array = array.base
    return None


@dataclass(frozen=True)
class RawArray:
    """A Dataset over values that lie as plain bytes in `stream`. Messages call it `name`.

    `offset` and `strides` are in bytes. With strides, the stream must be a real file. Without them the values are in
    C order, and the stream may be compressed: it seeks forward by reading on, so a pass in row order is linear.
    """

    stream: IO[bytes]
    name: object
    shape: tuple[int, ...]
    stored_dtype: np.dtype
    offset: int = 0
    strides: tuple[int, ...] | None = None
    is_bfloat16: bool = False  # The stored type is then a 16-bit unsigned integer.

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float32) if self.is_bfloat16 else self.stored_dtype.newbyteorder("=")

    def require_within(self, n_bytes: int) -> Self:
        """Return the array, or refuse it if it does not end within the first `n_bytes` of the stream."""
        end = self.offset + self._count_bytes(self.shape)
        if min(self.shape, default=0) < 0 or end > n_bytes:
            raise InputError(
                f"The header of {self.name} describes {self.stored_dtype.name} values of shape {self.shape}, which "
                f"need {end:,} bytes, but it can hold at most {n_bytes:,}. It is cut short or damaged: "
                "save or copy it again."
            )
        return self

    def read(self, start: int, stop: int) -> np.ndarray:
        start, stop = clip_rows(start, stop, self.shape[0])
        rows = np.empty((stop - start, *self.shape[1:]), self.stored_dtype)
        with reading(self.name):
            if rows.size and self.strides is not None:
                self._fill_strided(rows, self.offset + start * self.strides[0], self.strides)
            elif rows.size:
                self._fill(rows, self.offset + start * (rows.nbytes // len(rows)))
                if stop == self.shape[0]:
                    self.stream.read(1)  # A compressed stream checks its CRC on reaching the end.
        if self.is_bfloat16:
            return np.left_shift(rows, 16, dtype=np.uint32).view(np.float32)
        return rows if self.stored_dtype.isnative else rows.byteswap(inplace=True).view(self.dtype)

    def _count_bytes(self, shape: tuple[int, ...]) -> int:
        """Count the bytes from the first value of a part of this shape to the end of its last."""
        if self.strides is None or 0 in shape:
            return math.prod(shape) * self.stored_dtype.itemsize
        return sum((n - 1) * stride for n, stride in zip(shape, self.strides, strict=True)) + self.stored_dtype.itemsize

    def _fill(self, out: np.ndarray, offset: int) -> None:
        self.stream.seek(offset)
        rest = out.reshape(-1).view(np.uint8).data
        while len(rest):
            count = self.stream.readinto(rest[:_PIECE_BYTES])  # type: ignore[attr-defined]
            if not count:
                raise EOFError(f"it ends before the {self.shape[0]:,} rows that its header describes")
            rest = rest[count:]

    def _fill_strided(self, out: np.ndarray, offset: int, strides: tuple[int, ...]) -> None:
        """Copy the values through short-lived memory maps, halving the widest axis until a map is small."""
        n_bytes = self._count_bytes(out.shape)
        if n_bytes <= max(_WINDOW_BYTES, out.itemsize):
            window = np.memmap(self.stream, np.uint8, "r", offset, n_bytes)
            out[...] = np.ndarray(out.shape, out.dtype, window, strides=strides)
            return
        axis = max(range(out.ndim), key=lambda a: (out.shape[a] - 1) * strides[a])
        half = out.shape[axis] // 2
        low, high = np.split(out, [half], axis)
        self._fill_strided(low, offset, strides)
        self._fill_strided(high, offset + half * strides[axis], strides)


class Spool:
    """Rows appended to a temporary file that has no name, so that even a kill leaves nothing behind."""

    def __init__(self, stack: ExitStack) -> None:
        self.file = stack.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
        self.n_rows = self._start = 0
        self.row_shape: tuple[int, ...] = ()
        self.dtype = np.dtype(np.float64)

    def append(self, rows: np.ndarray) -> None:
        """Add rows, which must have the shape and dtype of those before them."""
        self.row_shape, self.dtype = rows.shape[1:], rows.dtype
        self.write(np.ascontiguousarray(rows).reshape(-1).view(np.uint8).data)
        self.n_rows += len(rows)

    def write(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        try:
            while len(rest):
                rest = rest[self.file.write(rest) :]
        except OSError as error:
            raise InputError(
                f"Could not write a temporary copy of the data in {tempfile.gettempdir()} "
                f"({error.strerror}). Free some space there, or set TMPDIR to a larger disk."
            ) from error

    def finish(self) -> RawArray:
        """Return the rows that were appended since the last call. Further ones may have another shape and dtype."""
        array = RawArray(
            self.file, "the temporary copy of the data", (self.n_rows, *self.row_shape), self.dtype, self._start
        )
        self.n_rows, self._start = 0, self.file.tell()
        return array
