"""What every stage's tasks share inside one worker process: a backend and a cache."""

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from concap_scale.errors import ConcapError
from concap_scale.kernels import Array, get_backend

T = TypeVar("T", bound=Array)

_starting = threading.Lock()


@dataclass(frozen=True)
class Allowance:
    """What a stage may use."""

    device: str = "cpu"
    device_memory: int | None = None
    at_once: int = 1  # tasks in the whole cluster
    cache_bytes: int = 0  # of host memory, in each worker process
    device_share: float = 1.0  # of the device's cache, when several jobs are installed together


class Job:
    """Pickled by the driver, then called once per block, from several threads, while `running`."""

    def __init__(self, allowance: Allowance) -> None:
        self.allowance = allowance

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        allowance = self.allowance
        with _starting:
            self.backend = get_backend(allowance.device, allowance.device_memory)
        self._room = int(self.backend.cache_bytes(allowance.cache_bytes) * allowance.device_share)
        self._cache: dict[Hashable, Array] = {}
        self._lock = threading.Lock()
        self._withdrawn = False
        try:
            yield
        finally:
            self._withdrawn = True
            self._cache.clear()
            self.backend.release()

    def stop_if_withdrawn(self) -> None:
        """Threads cannot be killed, so long tasks look now and then whether the driver has stopped."""
        if self._withdrawn:
            raise ConcapError("the job was withdrawn")

    def cached(self, key: Hashable, load: Callable[[], T]) -> T:
        """Keeps the first blocks that fit, and never evicts: under repeated sweeps, LRU would never hit."""
        self.stop_if_withdrawn()
        if (value := self._cache.get(key)) is not None:
            return value
        value = load()
        with self._lock:
            if key not in self._cache and value.nbytes <= self._room and not self._withdrawn:
                self._cache[key] = value
                self._room -= value.nbytes
        return value
