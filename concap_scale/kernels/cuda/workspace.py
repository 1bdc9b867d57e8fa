"""Device memory: how large a slab may be, and what happens when it is too large after all."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from concap_scale.errors import ConcapError
from concap_scale.kernels.backend import Array
from concap_scale.kernels.cuda.device import Device
from concap_scale.kernels.cuda.source import THREADS

T = TypeVar("T")

# Enough for the int8 one-hot forms of two 4,096 x 8,192 slabs at 16 classes. While twice this is free, slabs
# and hence float32 rounding do not depend on the device's state.
MAX_ROOM = 1 << 30


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def padded(array: np.ndarray, multiples: tuple[int, ...]) -> np.ndarray:
    """`array`, with zeros at the end of each axis up to a multiple of its length."""
    extra = [(0, -length % multiple) for length, multiple in zip(array.shape, multiples, strict=True)]
    return np.pad(array, extra) if any(after for _, after in extra) else array


def release(device: Device) -> None:
    device.release()
    with contextlib.suppress(KeyError, AttributeError):  # torch is absent, or another thread is importing it
        sys.modules["torch"].cuda.empty_cache()


class Workspace:
    """The device, for the length of one call of the backend.

    `room` is the bytes that the temporary arrays of one slab may take. Threads share `lock`, and hold it only
    while they queue a slab's work, so only one slab's temporaries exist at a time.
    """

    def __init__(self, device: Device, lock: threading.RLock, limit: int | None = None) -> None:
        self.device, self.xp, self._lock, self._limit = device, device.xp, lock, limit

    @functools.cached_property
    def room(self) -> int:
        used, free = self.device.memory()
        return min(MAX_ROOM, (free if self._limit is None else min(free, self._limit - used)) // 2)

    def allocate(self, what: str, make: Callable[[], T]) -> T:
        """Allocate what cannot be split, emptying the memory pools if need be. `make` may be called twice."""
        try:
            return make()
        except MemoryError:
            pass
        with self._lock:  # no other thread's slab is in the way now
            release(self.device)
            try:
                return make()
            except MemoryError as error:
                raise ConcapError(
                    f"the GPU has no room for {what} ({error}). Stop other programs on it, "
                    "or lower --device-memory so that less is kept there, and resume."
                ) from None

    def upload(self, what: str, array: Array) -> Array:
        return self.allocate(what, lambda: self.device.upload(array))

    def zeros(self, what: str, shape: tuple[int, ...], dtype: Any) -> Array:
        return self.allocate(what, lambda: self.xp.zeros(shape, dtype))

    def in_slabs(
        self, step: Callable[[int, int], None], total: int, bytes_each: int, unit: int = 1, most: int = sys.maxsize
    ) -> None:
        """Cover `range(total)` with calls of `step(start, stop)`, in multiples of `unit` up to `most`.

        A step that runs out of memory is repeated at half the size, so it must allocate all that it needs
        before it changes a result.
        """
        start = 0
        while start < total:
            size = min(max(unit, min(most, self.room // bytes_each) // unit * unit), total - start)
            slab = functools.partial(step, start, start + size)
            with self._lock:
                try:
                    if size > unit:
                        slab()
                    else:
                        self.allocate("even the smallest slab", slab)
                    start += size
                except MemoryError:
                    self.room = size * bytes_each // 2

    def launch_each(self, kernel: str, label_type: np.dtype, n_threads: int, *args: Any) -> None:
        """Queue a kernel whose threads work alone."""
        self.device.launch(kernel, label_type, (ceil_div(n_threads, THREADS),), (THREADS,), *args)
