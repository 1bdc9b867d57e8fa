"""A job in the process that runs its tasks, which is either a Dask worker or the driver itself."""

import contextlib
import copy
import functools
import itertools
import operator
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent import futures
from typing import Generic, Protocol, TypeVar

from concap_scale.borrowed import blas_threads, per_thread_blas
from concap_scale.errors import ConcapError, InputError

Item = TypeVar("Item")
Value = TypeVar("Value")
Argument = TypeVar("Argument", contravariant=True)
Outcome = TypeVar("Outcome", covariant=True)

WITHDRAWN = "the job was withdrawn from this worker"


class Work(Protocol[Argument, Outcome]):
    """A job. Each worker has a copy, which is called for each item, from several threads, while it is `running`."""

    def running(self) -> contextlib.AbstractContextManager[None]: ...

    def __call__(self, item: Argument, /) -> Outcome: ...


class Resident(Generic[Item, Value]):
    """One process's copy of a job, which holds BLAS to one thread until it is closed.

    The first task loads the job, so that importing torch does not stall a worker's event loop.
    """

    def __init__(self, load: Callable[[], Work[Item, Value]]) -> None:
        self._load: Callable[[], Work[Item, Value]] | None = load
        self._job: Work[Item, Value] | None = None
        self._lock = threading.Lock()
        self._stack = contextlib.ExitStack()
        self._stack.enter_context(blas_threads(1))  # on the thread that will call `close`

    def run(self, item: Item) -> Value:
        with self._lock:
            if self._job is None:
                if self._load is None:
                    raise ConcapError(WITHDRAWN)
                job = self._load()
                self._stack.enter_context(job.running())
                self._job, self._blas = job, per_thread_blas()
            job = self._job
        with self._blas.limit(limits=1):
            return job(item)

    def close(self) -> None:
        with self._lock:
            self._stack.close()
            self._job = self._load = None


class OnThreads(contextlib.ExitStack, Generic[Item, Value]):
    """A job on the driver's threads. They run a shallow copy, so the caller's own keeps no backend and no cache."""

    def __init__(self, job: Work[Item, Value], threads: futures.Executor) -> None:
        super().__init__()
        self._threads = threads
        self._resident: Resident[Item, Value] = Resident(lambda: copy.copy(job))
        self.callback(self._resident.close)

    def _submit(self, item: Item) -> futures.Future[Value]:
        return self._threads.submit(self._resident.run, item)

    def map(self, items: Iterable[Item], at_once: int) -> Iterator[tuple[Item, Value]]:
        waiting = iter(items)
        running = {self._submit(item): item for item in itertools.islice(waiting, at_once)}
        while running:
            future = next(futures.as_completed(running))
            if future.exception():
                futures.wait(running)
                # A bad row can leave a GPU failing every task, and only its own task knows the cause.
                future = next((one for one in running if isinstance(one.exception(), InputError)), future)
            finished = running.pop(future), future.result()
            for item in itertools.islice(waiting, 1):
                running[self._submit(item)] = item
            yield finished

    def spread(self, items: Sequence[Item]) -> Iterator[Value]:
        running = [self._submit(item) for item in items]

        def collect() -> Iterator[Value]:
            futures.wait(running)
            yield functools.reduce(operator.iadd, (future.result() for future in running))

        return collect()

    def on_each_worker(self, item: Item) -> dict[str, Value | Exception]:
        future = self._submit(item)
        error = future.exception()
        return {"threads": error if isinstance(error, Exception) else future.result()}
