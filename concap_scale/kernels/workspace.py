"""Manages a device's memory: how large a slab may be, and what happens when it is too large after all."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from concap_scale.errors import ConcapError
from concap_scale.kernels import Array

T = TypeVar("T")

# Enough for the int8 one-hot forms of two 4,096 x 8,192 slabs at 16 classes. While twice this is free, slabs
# and hence float32 rounding do not depend on the device's state.
MAX_ROOM = 1 << 30
PINNED_BYTES = 128 << 20  # Larger copies are rare, and are not worth locking host memory for.
UPLOADS_IN_FLIGHT = 6


class DeviceMemory(Protocol):
    """All work joins one queue, in order, so an array may be dropped while a kernel has yet to read it."""

    name: str

    def upload(self, array: Array) -> Array:
        """Return a C-contiguous array on the device, from one on either side. The copy may still be under way."""

    def download(self, array: Array) -> np.ndarray:
        """Copy a C-contiguous array to the host, after the work that was queued before it."""

    def memory(self) -> tuple[int, int]:
        """Return the bytes that our arrays hold, and the bytes that are free for more."""

    def release(self) -> None:
        """Return pooled memory to the driver."""


D = TypeVar("D", bound=DeviceMemory)


def pad_to_multiples(array: np.ndarray, multiples: tuple[int, ...]) -> np.ndarray:
    """Pad each axis with zeros at its end, until its length is a multiple of the given number."""
    extra = [(0, -length % multiple) for length, multiple in zip(array.shape, multiples, strict=True)]
    return np.pad(array, extra) if any(after for _, after in extra) else array


def release_pools(device: DeviceMemory) -> None:
    """Empty the device's pool, and the one in which torch keeps the model's memory."""
    device.release()
    with contextlib.suppress(KeyError, AttributeError):  # Torch is absent, or another thread is importing it.
        sys.modules["torch"].cuda.empty_cache()


class Workspace(Generic[D]):
    """The device, for the length of one call of the backend.

    `room` is the bytes that the temporary arrays of one slab may take. Threads share `lock`, and hold it only
    while they queue a slab's work, so only one slab's temporaries exist at a time.
    """

    out_of_memory: type[Exception] = MemoryError  # The array library raises this when the device is full.
    full_precision: contextlib.AbstractContextManager[object] = contextlib.nullcontext()  # Within it, TF32 is off.

    def __init__(self, device: D, lock: threading.RLock, limit: int | None, max_room: int) -> None:
        self.device, self._lock, self._limit, self._max_room = device, lock, limit, max_room

    @functools.cached_property
    def free(self) -> int:
        """The bytes that were free, within the limit, when the call first asked.

        The limit is no hard cap, so a quarter of it counts as free even when other tasks have taken it all.
        """
        used, free = self.device.memory()
        return free if self._limit is None else min(free, max(self._limit - used, self._limit // 4))

    @functools.cached_property
    def room(self) -> int:
        return min(self._max_room, self.free // 2)

    def allocate(self, what: str, make: Callable[[], T]) -> T:
        """Allocate what cannot be split, emptying the memory pools if need be. `make` may be called twice."""
        with contextlib.suppress(self.out_of_memory):
            return make()
        with self._lock:  # No other thread's slab is in the way now.
            release_pools(self.device)
            try:
                return make()
            except self.out_of_memory as error:
                raise ConcapError(
                    f"The GPU has no room for {what} ({error}). Stop other programs on it, "
                    "or lower --device-memory so that less is kept there, and resume."
                ) from None

    def upload(self, what: str, array: Array) -> Array:
        return self.allocate(what, lambda: self.device.upload(array))

    @property
    def xp(self) -> ModuleType:
        """The array library."""
        raise NotImplementedError

    def zeros(self, what: str, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        """Return a new array on the device, of a NumPy `dtype`."""
        raise NotImplementedError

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
                except self.out_of_memory:
                    self.room = size * bytes_each // 2
