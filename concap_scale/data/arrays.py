"""Reading any object that has a shape and can be sliced: NumPy, torch, Dask, h5py, zarr or a user's own class."""

import math
import mmap
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from typing import IO, Any, Protocol, TypeGuard

import numpy as np

from concap_scale.data.blocks import clip
from concap_scale.data.contents import reading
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


_PIECE_BYTES = 1 << 22
_WINDOW_BYTES = 1 << 24


@dataclass(frozen=True)
class ByteLayout:
    """Where an array's values are. `offset` and `strides` are in bytes; no strides means C order."""

    shape: tuple[int, ...]
    dtype: np.dtype
    offset: int = 0
    strides: tuple[int, ...] | None = None
    bfloat16: bool = False  # `dtype` is then a 16-bit unsigned integer

    @property
    def end(self) -> int:
        if self.strides is None or 0 in self.shape:
            return self.offset + math.prod(self.shape) * self.dtype.itemsize
        return self.offset + _span(self.shape, self.strides, self.dtype.itemsize)

    def require(self, available: int, name: object) -> None:
        """Refuses a header that promises more than `available` bytes can hold."""
        if min(self.shape, default=0) < 0 or self.end > available:
            raise InputError(
                f"The header of {name} describes {self.dtype.name} values of shape {self.shape}, which need "
                f"{self.end:,} bytes, but it can hold at most {available:,}. It is cut short or damaged: "
                "save or copy it again."
            )


class RawArray:
    """A Dataset over `stream`, which must be a real file if the layout has strides.

    A compressed stream seeks forward by reading on, so a pass in row order is linear.
    """

    def __init__(self, stream: IO[bytes], layout: ByteLayout, name: object) -> None:
        self._stream, self._layout, self._name = stream, layout, name
        self.shape = layout.shape
        self.dtype = np.dtype(np.float32) if layout.bfloat16 else layout.dtype.newbyteorder("=")

    def read(self, start: int, stop: int) -> np.ndarray:
        start, stop = clip(start, stop, self.shape[0])
        layout = self._layout
        rows = np.empty((stop - start, *self.shape[1:]), layout.dtype)
        if rows.size:
            with reading(self._name):
                if layout.strides is None:
                    self._fill(rows, layout.offset + start * (rows.nbytes // len(rows)))
                    if stop == self.shape[0]:
                        self._stream.read(1)  # a compressed stream checks its CRC on reaching the end
                else:
                    self._fill_strided(rows, layout.offset + start * layout.strides[0], layout.strides)
        if layout.bfloat16:
            return np.left_shift(rows, 16, dtype=np.uint32).view(np.float32)
        return rows if layout.dtype.isnative else rows.byteswap(inplace=True).view(self.dtype)

    def _fill(self, out: np.ndarray, offset: int) -> None:
        self._stream.seek(offset)
        rest = out.reshape(-1).view(np.uint8).data
        while len(rest):
            count = self._stream.readinto(rest[:_PIECE_BYTES])  # type: ignore[attr-defined]
            if not count:
                raise EOFError(f"it ends before the {self.shape[0]:,} rows that its header describes")
            rest = rest[count:]

    def _fill_strided(self, out: np.ndarray, offset: int, strides: tuple[int, ...]) -> None:
        """Copies through short-lived memory maps, halving the widest axis until a map is small."""
        span = _span(out.shape, strides, out.itemsize)
        if span <= max(_WINDOW_BYTES, out.itemsize):
            window = np.memmap(self._stream, np.uint8, "r", offset, span)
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
        self.n_rows = 0
        self.row_shape: tuple[int, ...] = ()
        self.dtype = np.dtype(np.float64)

    def append(self, rows: np.ndarray) -> None:
        """Add rows. For `finish`, every call must bring the row shape and dtype of the first."""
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
        layout = ByteLayout((self.n_rows, *self.row_shape), self.dtype)
        return RawArray(self.file, layout, "the temporary copy of the data")


def _span(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> int:
    return sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True)) + itemsize
