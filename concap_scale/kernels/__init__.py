"""The arithmetic of all three stages, behind one protocol: `Backend` takes arrays and returns arrays.

This file has that protocol, the types that it passes, and the choice of a backend. Each subpackage implements it.
"""

import contextlib
import ctypes
import functools
import importlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple, Protocol

import numpy as np

from concap_scale.errors import ConcapError

MIB = 1 << 20
# The threads of a process share the weights of a larger model. A smaller one is copied for each thread, so that a
# `forward` that writes to its weights, as some quantised networks do, is measured as it is.
LARGE_MODEL_BYTES = 100_000_000

# For each device, the subpackage of each backend by its name in --kernels. "auto" takes the first, and steps down only
# to torch. Each subpackage has `create(device, device_memory)`, which makes the backend, and `costs(device)`.
BACKENDS = {
    "cpu": {"numba": "cpu", "torch": "torch"},
    "cuda": {"cupy": "cuda", "torch": "torch"},
}


class Block(Protocol):
    """Whatever a backend has put or packed. A caller may keep it, and needs to know only its size."""

    @property
    def nbytes(self) -> int: ...


class Array(Block, Protocol):
    """An array in the backend's memory. This is what a NumPy array, a CuPy array and a torch tensor have in common.

    Each library has its own types for indices, operands and elements, so those are left open.
    """

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> Any: ...
    @property
    def itemsize(self) -> int: ...
    @property
    def T(self) -> "Array": ...
    def reshape(self, size: int, /) -> "Array": ...
    def __len__(self) -> int: ...
    def __getitem__(self, index: Any, /) -> Any: ...
    def __setitem__(self, index: Any, value: Any, /) -> None: ...
    def __mul__(self, other: Any, /) -> Any: ...
    def __matmul__(self, other: Any, /) -> Any: ...


@dataclass(frozen=True)
class Packed:
    """A block of labels in the layout that one of a backend's kernels reads fastest."""

    data: Any  # of that backend's array library
    n_rows: int
    n_points: int
    n_classes: int

    @property
    def nbytes(self) -> int:
        return int(self.data.nbytes)


class Tile(NamedTuple):
    """A block of a symmetric matrix. Off the diagonal it also stands for its mirror image."""

    row: int
    column: int
    values: Array


class ScaledRows(NamedTuple):
    """Consecutive (n, D) rows of a table, centred and divided by the kernel's bandwidth, in one `gaussian_dtype`."""

    first: int
    values: Array


class Backend(Protocol):
    """What a device must be able to do. Methods may be called from several threads, and they return host arrays.

    They draw on iterables one item at a time, so that a caller can stream blocks from disk.
    """

    def describe(self) -> str:
        """Name the device and the kernel route, for people."""

    def release(self) -> None:
        """Give freed memory back to the system, between stages."""

    def put(self, array: np.ndarray) -> Array: ...

    def pack_points(self, points: np.ndarray) -> Block:
        """Prepare an (m, D) float32 block of points for many calls of `label`."""

    def label(self, slopes: np.ndarray, offsets: np.ndarray, points: Iterable[Any]) -> np.ndarray:
        """Return the (B, M) first argmax over u of `offsets[i, u] + slopes[i, u - 1] @ x`. Class 0 has no slope.

        `slopes` is (B, U - 1, D), `offsets` (B, U) and each block of `points` (m, D), all float32. A block is an
        array or a result of `pack_points`.
        """

    def pack_rows(self, labels: np.ndarray, n_classes: int) -> Packed:
        """Prepare an (n, m) slab of labels for `count`."""

    def count(self, slabs: Iterable[tuple[Packed, Packed]]) -> np.ndarray:
        """Return the exact int32 number of points on which each two rows agree, summed over the slabs."""

    def multiply_tiles(self, tiles: Iterable[Tile], vectors: np.ndarray) -> np.ndarray:
        """Return the float64 product of the tiles' part of a symmetric matrix with (N, b) float32 `vectors`."""

    def multiply_gaussian(self, pairs: Iterable[tuple[ScaledRows, ScaledRows]], vectors: np.ndarray) -> np.ndarray:
        """Do what `multiply_tiles` does, for the tiles `exp(-|x_i - x_j|^2 / 2)` of pairs of blocks.

        The two blocks of a pair are the same rows, or have none in common. The diagonal is exactly 1.
        """

    def pack_stripe(self, pieces: Iterable[np.ndarray], shape: tuple[int, int], n_classes: int) -> Packed:
        """Prepare an (N, m) stripe of labels, given as consecutive blocks of rows, for `multiply_stripes`."""

    def multiply_stripes(self, stripes: Iterable[Packed], vectors: np.ndarray) -> np.ndarray:
        """Return `E (E^T vectors)` in float64, where E is the one-hot form of the stripes side by side."""

    def unpack_stripe(self, stripe: Packed, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return the labels at some rows and columns of a packed stripe. Both ascend, and neither is empty."""

    def sum_by_class(self, stripes: Iterable[Packed], vectors: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return for each point of the stripes `(E^T vectors)^2 @ weights` in float64, summed over the classes."""


@dataclass(frozen=True)
class Costs:
    """The limits on a backend's blocks, the host memory that it takes, and the speed assumed until it is measured."""

    chunk_bytes: int  # the most in one stored chunk of points or concepts
    activation_bytes: int  # the most that one call of the model should hold
    model_rows: int  # the most points in one call of the model, apart from copies
    batch_rows: int  # the most concepts that are labelled together
    tile_rows: int
    trial_rows: int  # the side of the blocks that calibration times

    # Seconds on one worker.
    flop: float  # of labelling
    model_flop: float
    launch: float  # of one operation, before any arithmetic
    weight_byte: float  # of reading the model's weights, which every pass does however few rows it has
    tiled: float  # per entry of the whole matrix and pass
    codec: float  # per byte of labels read or written
    count: Callable[[int], float]  # per pair of concepts and point, given the number of classes
    implicit: Callable[[int, int], float]  # per label and pass, given the numbers of concepts and classes

    start_seconds: float = 0.0
    process_bytes: int = 0  # of host memory, for a context and its libraries
    device_bytes: int = 0  # assumed of a device whose memory is not given; 0 if blocks are cached on the host
    labelling_bytes: Callable[[int, int], int] = lambda n_points, n_outputs: 0  # of one task's scratch
    table_bytes: Callable[[int, int], int] = lambda n_concepts, n_classes: 0  # of one implicit product's scratch
    labels_per_code: Callable[[int], int] = lambda n_classes: 1  # in a packed stripe
    labels_with_torch: bool = False  # whether labelling imports torch, even for a run with no model
    labels_in_place: bool = False  # whether tangents that are not kept are labelled by torch, where they are made


def _import_backend(device: str, kernels: str) -> ModuleType:
    name = next(iter(BACKENDS[device])) if kernels == "auto" else kernels
    return importlib.import_module(f"{__name__}.{BACKENDS[device][name]}")


@functools.cache
def get_backend(device: str, device_memory: int | None = None, kernels: str = "auto") -> Backend:
    """Return this process's instance of a backend. Only "auto" steps down to torch, and never to another device."""
    try:
        return _import_backend(device, kernels).create(device, device_memory)
    except ConcapError as error:
        if kernels != "auto":
            raise
        try:
            backend = _import_backend(device, "torch").create(device, device_memory)
        except ConcapError:
            raise error from None
        backend.report_steps_down([f"CuPy ({without_advice(error)})"])
        return backend


def without_advice(error: Exception) -> str:
    """Return the reason why a backend could not be made, for a message that gives its own advice."""
    return getattr(error, "diagnosis", str(error))


@functools.cache
def costs_of(device: str, kernels: str = "auto") -> Costs:
    """Return what a backend costs, which needs no device."""
    return _import_backend(device, kernels).costs(device)


def trim_host_memory() -> None:
    """Give the memory that this process has freed back to the system."""
    with contextlib.suppress(AttributeError, OSError, TypeError):  # Only glibc hoards memory, and only it trims.
        ctypes.CDLL(None).malloc_trim(0)


def label_dtype(n_classes: int) -> np.dtype:
    return np.dtype(np.uint8 if n_classes <= 256 else np.uint16)


def label_bits(n_classes: int) -> int:
    return max(1, (n_classes - 1).bit_length())


def gaussian_dtype(largest_squared_norm: float) -> np.dtype:
    """Return the type of `ScaledRows` that keeps every value of the Gaussian kernel within about 1e-4 of its size.

    An exponent is a difference of squared norms, so in float32 it is off by about 2e-7 of the largest.
    """
    return np.dtype(np.float32 if largest_squared_norm <= 512 else np.float64)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def check_labels(labels: np.ndarray, n_classes: int) -> None:
    """Raise for labels of the wrong type, or for one so large that it would index past the end of a table."""
    if labels.dtype != label_dtype(n_classes):
        raise ValueError(f"expected {label_dtype(n_classes)} for {n_classes} classes, found {labels.dtype}")
    if labels.max(initial=0) >= n_classes:
        raise ValueError(f"found label {labels.max()} among {n_classes} classes")


def place_pieces(
    pieces: Iterable[np.ndarray], shape: tuple[int, int], n_classes: int
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each piece of a stripe of labels after the number of its first row. Raise unless they fill it exactly."""
    row = 0
    for piece in pieces:
        if piece.shape[1] != shape[1] or row + len(piece) > shape[0]:
            raise ValueError(f"{piece.shape} labels at row {row} do not fit a {shape} stripe")
        check_labels(piece, n_classes)
        yield row, piece
        row += len(piece)
    if row != shape[0]:
        raise ValueError(f"expected {shape[0]} rows of labels, found {row}")
