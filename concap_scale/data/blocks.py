"""The `Dataset` interface, through which every file and object is read, and ways to read one in bounded memory."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np


class Dataset(Protocol):
    """An array of numbers that is read a block of rows at a time, by one thread at a time."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype:
        """The type of what `read` returns, in native byte order."""

    def read(self, start: int, stop: int) -> np.ndarray:
        """Return rows `start` to `stop`, C-contiguous. The caller must not write to the result."""


BLOCK_VALUES = 1 << 21


@dataclass(frozen=True)
class Computed:
    """A Dataset whose rows come from a function, which is asked only for rows that exist."""

    shape: tuple[int, ...]
    dtype: np.dtype
    rows: Callable[[int, int], np.ndarray]
    # If each row is a file, this is the memory that it takes to decode. Several threads may then read at once.
    decoding_bytes: np.ndarray | None = None

    def read(self, start: int, stop: int) -> np.ndarray:
        return np.ascontiguousarray(self.rows(*clip_rows(start, stop, self.shape[0])), self.dtype)


def map_rows(dataset: Dataset, change: Callable[[np.ndarray], np.ndarray]) -> Dataset:
    """Return a Dataset that applies `change` to each block of `dataset` as it is read."""
    first = change(dataset.read(0, 1))
    shape = (dataset.shape[0], *first.shape[1:])
    return Computed(shape, first.dtype, lambda start, stop: change(dataset.read(start, stop)))


def rows_per_block(shape: tuple[int, ...]) -> int:
    return max(1, BLOCK_VALUES // max(1, math.prod(shape[1:])))


def read_blocks(dataset: Dataset) -> Iterator[tuple[int, np.ndarray]]:
    """Yield all the rows in blocks, each with the number of its first row."""
    n_rows, step = dataset.shape[0], rows_per_block(dataset.shape)
    for start in range(0, n_rows, step):
        yield start, dataset.read(start, min(start + step, n_rows))


def gather(dataset: Dataset, indices: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the rows at increasing `indices` in blocks, each after its position in `indices`."""
    is_of_files = getattr(dataset, "decoding_bytes", None) is not None  # A file in a gap must not be decoded.
    step = 1 if is_of_files else rows_per_block(dataset.shape)
    at = 0
    while at < len(indices):
        first = int(indices[at])
        end = int(np.searchsorted(indices, first + step))
        block = dataset.read(first, int(indices[end - 1]) + 1)
        yield at, block if len(block) == end - at else block[indices[at:end] - first]
        at = end


def take_rows(dataset: Dataset, indices: np.ndarray) -> np.ndarray:
    """Return the rows at increasing `indices` as one array."""
    rows = np.empty((len(indices), *dataset.shape[1:]), dataset.dtype)
    for at, block in gather(dataset, indices):
        rows[at : at + len(block)] = block
    return rows


def clip_rows(start: int, stop: int, n_rows: int) -> tuple[int, int]:
    """Cut a range of rows to those that exist, as a slice would."""
    start, stop, _ = slice(start, stop).indices(n_rows)
    return start, max(start, stop)
