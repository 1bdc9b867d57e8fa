"""A job is the work of one stage in one worker process. Its tasks share a backend and a cache."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from concap_scale.errors import ConcapError
from concap_scale.kernels import Block, get_backend
from concap_scale.kernels.device_backend import DeviceBackend
from concap_scale.kernels.workspace import MAX_ROOM

T = TypeVar("T", bound=Block)

Item = TypeVar("Item")
Value = TypeVar("Value")
DEVICE_USABLE = 0.85  # of a GPU; the rest is for the context and for what the memory pools hold back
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
    per_worker: int = 1  # of the tasks, that share one core or one GPU
    device_held: int = 0  # the bytes that they hold on a GPU, beside the cache and the kernels' slabs


def device_cache_bytes(usable: int, held: int) -> int:
    """Return what a GPU keeps of a stage's blocks, beside what its tasks hold and the room for the kernels' slabs."""
    spare = max(0, int(DEVICE_USABLE * usable) - held)
    return spare - min(2 * MAX_ROOM, spare // 2)


def _torch_threads(allowance: Allowance) -> contextlib.AbstractContextManager[None]:
    """Hold torch's kernels to one core for each task, as the other kernels are."""
    if allowance.kernels != "torch":
        return contextlib.nullcontext()
    from concap_scale.models import single_threaded

    return single_threaded()


class Job:
    """Work that is sent to each worker, which calls it once per item, on several threads, while `running`."""

    def __init__(self, allowance: Allowance) -> None:
        self.allowance = allowance

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        allowance = self.allowance
        with _starting:
            self.backend = get_backend(allowance.device, allowance.device_memory, allowance.kernels)
        # The cache has two places on a GPU: first the device, and then the host.
        self._room = [allowance.cache_bytes]
        if allowance.device != "cpu":
            assert isinstance(self.backend, DeviceBackend)
            on_device = device_cache_bytes(self.backend.usable_bytes(), allowance.device_held)
            self._room.insert(0, int(on_device * allowance.device_share))
        self._cache: dict[Hashable, tuple[Block, int]] = {}  # each block with its place
        self._loading: dict[Hashable, Future[Block]] = {}
        self._lock = threading.RLock()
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

        Threads that want a block at the same time share one load. The first blocks that fit are kept, and no later
        one displaces them, since under repeated sweeps LRU would never hit.
        """
        self.stop_if_withdrawn()
        own: Future[Block] = Future()
        with self._lock:
            if key in self._cache:
                return cast(T, self._cache[key][0])
            loading = self._loading.setdefault(key, own)
        if loading is not own:
            return cast(T, loading.result())
        try:
            block = load()
            self._keep(key, block)
        except BaseException as error:
            own.set_exception(error)
            raise
        finally:
            del self._loading[key]
        own.set_result(block)
        return block

    def _keep(self, key: Hashable, block: Block) -> None:
        with self._lock:
            place = next((place for place, room in enumerate(self._room) if block.nbytes <= room), None)
            if place is None or self._withdrawn:
                return
            self._cache[key] = (cast(DeviceBackend, self.backend).to_host(block) if place else block), place
            self._room[place] -= block.nbytes

    def _forget(self, key: Hashable) -> None:
        with self._lock:
            block, place = self._cache.pop(key)
            self._room[place] += block.nbytes

    def load_ahead(self, load: Callable[[Item], Value], items: Iterable[Item]) -> Iterator[Value]:
        """Yield `load(item)` in order, for a task that has a worker to itself. A GPU's other threads load ahead."""
        count = self.allowance.per_worker
        if count == 1:
            yield from map(load, items)
            return
        with ThreadPoolExecutor(count, "concap-load") as threads:
            ahead: deque[Future[Value]] = deque()
            for item in items:
                ahead.append(threads.submit(load, item))
                if len(ahead) == count:
                    yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()
