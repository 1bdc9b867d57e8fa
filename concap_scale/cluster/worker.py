"""The worker's side: jobs are installed once, and tasks name them by a token."""

import contextlib
import pickle
import threading
from dataclasses import dataclass
from typing import Any

from distributed import Worker, WorkerPlugin
from threadpoolctl import threadpool_limits

from concap_scale.errors import ConcapError


class _Resident:
    """Unpickled by the first task, so that importing torch does not stall the worker's event loop."""

    def __init__(self, pickled: bytes) -> None:
        self._pickled = pickled
        self._job: Any = None
        self._lock = threading.Lock()
        self._stack = contextlib.ExitStack()

    def job(self) -> Any:
        with self._lock:
            if self._job is None:
                job = pickle.loads(self._pickled)
                self._stack.enter_context(job.running())
                self._stack.enter_context(threadpool_limits(1, "blas"))
                self._job = job
            return self._job

    def close(self) -> None:
        with self._lock:
            self._stack.close()
            self._job = None


_residents: dict[str, _Resident] = {}


class JobPlugin(WorkerPlugin):
    """The scheduler keeps it, so a worker that restarts or joins late gets the job too."""

    def __init__(self, token: str, job: Any) -> None:
        self.name = token
        self._pickled = pickle.dumps(job)

    def setup(self, worker: Worker) -> None:
        _residents.setdefault(self.name, _Resident(self._pickled))

    def teardown(self, worker: Worker) -> None:
        if resident := _residents.pop(self.name, None):
            resident.close()


@dataclass(frozen=True)
class Failure:
    """An error meant for the user, returned as a value so that Dask logs no traceback."""

    error: BaseException


def run_task(token: str, item: Any) -> Any:
    try:
        if token not in _residents:
            raise ConcapError("the job was withdrawn from this worker")
        return _residents[token].job()(item)
    except (ConcapError, OSError, MemoryError) as error:
        return Failure(error)
