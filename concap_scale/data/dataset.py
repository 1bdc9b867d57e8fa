"""The interface through which every kind of file and object is read."""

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
        """Rows `start` to `stop`, C-contiguous. The caller must not write to the result."""
