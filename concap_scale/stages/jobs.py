"""A job is the work of one stage in one worker process. Its tasks share a backend and a cache."""

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from concap_scale.cluster.node import THREADS_PER_GPU
from concap_scale.errors import ConcapError
from concap_scale.kernels import Block, get_backend
from concap_scale.kernels.device_backend import DeviceBackend

T = TypeVar("T", bound=Block)

_starting = threading.Lock()


@dataclass(frozen=True)
class Allowance:
    """What a stage may use."""

    device: str = "cpu"
    device_memory: int | None = None
    at_once: int = 1  # tasks in the whole cluster
    cache_bytes: int = 0  # of host memory, in each worker process
    device_share: float = 1.0  # of the device's cache, when several jobs are installed together
    kernels: str = "auto"


def _torch_threads(allowance: Allowance) -> contextlib.AbstractContextManager[None]:
    """Hold torch's kernels to one core for each task, as the other kernels are."""
    if allowance.kernels != "torch":
        return contextlib.nullcontext()
    from concap_scale.models import single_threaded

    return single_threaded()


class Job:
    """Work that is sent to each worker, which calls it once per item, on several threads, while `running`."""

    device_bytes_per_task = 0  # that a task holds on a GPU beside the cache, where that is much

    def __init__(self, allowance: Allowance) -> None:
        self.allowance = allowance

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        allowance = self.allowance
        with _starting:
            self.backend = get_backend(allowance.device, allowance.device_memory, allowance.kernels)
        room, self._host_room = self.backend.cache_bytes(allowance.cache_bytes), 0
        if allowance.device != "cpu":
            room -= (THREADS_PER_GPU - 2) * self.device_bytes_per_task  # the backend's own reserve is for two tasks
            self._host_room = allowance.cache_bytes
        self._room = int(room * allowance.device_share)
        self._cache: dict[Hashable, Block] = {}
        self._lock = threading.Lock()
        self._withdrawn = False
        try:
            with _torch_threads(allowance):
                yield
        finally:
            self._withdrawn = True
            self._cache.clear()
            with contextlib.suppress(RuntimeError):  # a GPU that has failed would hide the task's own error
                self.backend.release()

    def __call__(self, item: Any, /) -> Any:
        raise NotImplementedError

    def stop_if_withdrawn(self) -> None:
        """Raise if the driver has stopped. A long task calls this now and then, since threads cannot be killed."""
        if self._withdrawn:
            raise ConcapError("the job was withdrawn")

    def cached(self, key: Hashable, load: Callable[[], T]) -> T:
        """Return the block that `load` packs, from the cache if it is there. What a GPU cannot hold stays on the host.

        The first blocks that fit are kept and none is evicted, since under repeated sweeps LRU would never hit.
        """
        self.stop_if_withdrawn()
        value = self._cache.get(key)
        if value is not None:
            return cast(T, value)
        value = load()
        with self._lock:
            if key in self._cache or self._withdrawn:
                return value
            if value.nbytes <= self._room:
                self._cache[key] = value
                self._room -= value.nbytes
            elif value.nbytes <= self._host_room and isinstance(self.backend, DeviceBackend):
                self._cache[key] = self.backend.to_host(value)
                self._host_room -= value.nbytes
        return value
