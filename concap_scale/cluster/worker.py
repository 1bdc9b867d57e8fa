"""The worker's side: jobs are installed once, and tasks name them by a token."""

import asyncio
import contextlib
import functools
import operator
import pickle
import threading
from dataclasses import dataclass
from typing import Any

from distributed import Worker, WorkerPlugin, get_worker

from concap_scale.cluster.blas import per_thread_blas, serial_blas
from concap_scale.cluster.resources import own_version
from concap_scale.errors import ConcapError, InputError


class _Resident:
    """A job on a worker. The first task unpickles it, so that importing torch does not stall the event loop."""

    def __init__(self, pickled: bytes, version: str) -> None:
        self._pickled: bytes | None = pickled
        self._version = version
        self._job: Any = None
        self._lock = threading.Lock()
        self._stack = contextlib.ExitStack()
        self._stack.enter_context(serial_blas())  # on the event loop's thread, as `close` is

    def run(self, item: Any) -> Any:
        with self._lock:
            if self._job is None:
                job = self._unpickle()
                self._stack.enter_context(job.running())
                self._job, self._blas = job, per_thread_blas()
            job = self._job
        with self._blas.limit(limits=1):
            return job(item)

    def _unpickle(self) -> Any:
        if self._pickled is None:
            raise ConcapError("the job was withdrawn from this worker")
        if self._version != own_version():  # it joined after the cluster was checked
            raise InputError(
                f"A worker has version {own_version()} of concap-scale, and the driver has {self._version}. "
                "Install the same on every node."
            )
        try:
            return pickle.loads(self._pickled)
        except (ImportError, AttributeError) as error:
            raise InputError(f"Cannot load the model ({error}). Install what it imports on every node.") from None

    def close(self) -> None:
        with self._lock:
            self._stack.close()
            self._job = self._pickled = None


_residents: dict[str, _Resident] = {}


class JobPlugin(WorkerPlugin):
    """Carries a job to the workers. The scheduler keeps it for any worker that restarts or joins late."""

    def __init__(self, token: str, job: Any) -> None:
        self.name = token
        self._pickled, self._version = pickle.dumps(job), own_version()

    def setup(self, worker: Worker) -> None:
        if self.name not in _residents:  # workers may share a process
            _residents[self.name] = _Resident(self._pickled, self._version)

    def teardown(self, worker: Worker) -> None:
        if resident := _residents.pop(self.name, None):
            resident.close()


@dataclass(frozen=True)
class Failure:
    """An error meant for the user, returned as a value so that Dask logs no traceback."""

    error: Exception


def run_task(token: str, item: Any) -> Any:
    try:
        if (resident := _residents.get(token)) is None:
            raise ConcapError("the job was withdrawn from this worker")
        return resident.run(item)
    except (ConcapError, OSError, MemoryError) as error:
        return Failure(error)


async def run_and_add(token: str, items: list[Any]) -> Any:
    """Runs the items on the worker's own threads, and adds their results in order: only one sum has to travel."""
    on_a_thread = functools.partial(asyncio.get_running_loop().run_in_executor, get_worker().executor)
    results = await asyncio.gather(*(on_a_thread(run_task, token, item) for item in items), return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
        if isinstance(result, Failure):
            return result
    return await on_a_thread(functools.reduce, operator.iadd, results)


async def run_here(token: str, item: Any) -> Any:
    """Run one item through `Client.run`, which reaches a chosen worker where the scheduler might move a task."""
    return await asyncio.to_thread(run_task, token, item)
