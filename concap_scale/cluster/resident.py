"""A job in the process that runs its tasks."""

import contextlib
import threading
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

from concap_scale.borrowed import blas_threads, per_thread_blas
from concap_scale.errors import ConcapError, InputError

Item = TypeVar("Item", contravariant=True)
Value = TypeVar("Value", covariant=True)


class FolderUnseen(InputError):
    """This worker does not share the driver's folder, so it must do no work."""


class Work(Protocol[Item, Value]):
    """A job. Each worker has a copy, which is called for each item, from several threads, while it is `running`."""

    def running(self) -> contextlib.AbstractContextManager[None]: ...

    def __call__(self, item: Item, /) -> Value: ...


class Resident(Generic[Item, Value]):
    """The first task loads the job, so that importing torch does not stall a worker's event loop."""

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
                    raise ConcapError("the job was withdrawn from this worker")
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
