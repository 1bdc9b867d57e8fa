"""A Dask worker's side: jobs are installed once, and tasks name them by a token."""

import asyncio
import functools
import operator
import pickle
from dataclasses import dataclass
from pathlib import Path

from distributed import Worker, WorkerPlugin, get_worker

from concap_scale.cluster.resident import FolderUnseen, Resident, Work
from concap_scale.cluster.resources import own_version
from concap_scale.errors import ConcapError, InputError

_residents: dict[str, Resident] = {}


class JobPlugin(WorkerPlugin):
    """Carries a job to the workers. The scheduler keeps it for any worker that restarts or joins late.

    `witness` is a new file in the shared folder, so that an old copy of that folder at the same path does not pass.
    """

    def __init__(self, token: str, job: object, witness: Path | None = None) -> None:
        self.name = token
        self._pickled, self._version, self._witness = pickle.dumps(job), own_version(), witness

    def setup(self, worker: Worker) -> None:
        if self.name not in _residents:  # workers may share a process
            _residents[self.name] = Resident(self._unpickle)

    def teardown(self, worker: Worker) -> None:
        if self.name in _residents:
            _residents.pop(self.name).close()

    def _unpickle(self) -> Work:
        if self._version != own_version():  # it joined after the cluster was checked
            raise InputError(
                f"A worker has version {own_version()} of concap-scale, and the driver has {self._version}. "
                "Install the same on every node."
            )
        if self._witness is not None:
            try:
                self._witness.open("r+b").close()
            except OSError as error:
                raise FolderUnseen(
                    f"Cannot write to the run at {self._witness.parent} ({error.strerror}). "
                    "Put it on a file system that every node has at the same path."
                ) from None
        try:
            return pickle.loads(self._pickled)
        except (ImportError, AttributeError) as error:
            raise InputError(f"Cannot load the model ({error}). Install what it imports on every node.") from None


@dataclass(frozen=True)
class Failure:
    """An error meant for the user, returned as a value so that Dask logs no traceback."""

    error: Exception
    address: str = ""  # of the worker


def _attempt(token: str, item: object, address: str) -> object:
    try:
        resident = _residents.get(token)
        if resident is None:
            raise ConcapError("the job was withdrawn from this worker")
        return resident.run(item)
    except (ConcapError, OSError, MemoryError) as error:
        return Failure(error, address)


def run_task(token: str, item: object) -> object:
    return _attempt(token, item, get_worker().address)


async def run_and_add(token: str, items: list[object]) -> object:
    """Run the items on the worker's own threads, and add their results in order, so that only one sum travels."""
    worker = get_worker()
    on_a_thread = functools.partial(asyncio.get_running_loop().run_in_executor, worker.executor)
    attempts = (on_a_thread(_attempt, token, item, worker.address) for item in items)
    results = await asyncio.gather(*attempts, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
        if isinstance(result, Failure):
            return result
    return await on_a_thread(functools.reduce, operator.iadd, results)


async def run_here(token: str, item: object, dask_worker: Worker) -> object:
    """Run one item through `Client.run`, which reaches a chosen worker where the scheduler might move a task."""
    return await asyncio.to_thread(_attempt, token, item, dask_worker.address)
