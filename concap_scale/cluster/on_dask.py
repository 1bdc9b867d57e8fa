"""A job on Dask's workers: first the workers' side, and then the driver's.

The job is sent to each worker once, as a plugin. A task then carries only the job's token and its own item.
"""

import asyncio
import contextlib
import functools
import itertools
import operator
import pickle
import queue
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from distributed import Client, Future, KilledWorker, Worker, WorkerPlugin, get_worker

from concap_scale.cluster import scheduler
from concap_scale.cluster.in_process import WITHDRAWN, Resident, Work
from concap_scale.cluster.node import own_version
from concap_scale.cluster.scheduler import (
    RESUME,
    LostScheduler,
    call_while_alive,
    clean_up_within,
    list_workers,
    name_worker,
    run_on_workers,
    wait_for_workers,
)
from concap_scale.errors import ConcapError, InputError
from concap_scale.remarks import warn

Item = TypeVar("Item")
Value = TypeVar("Value")

# The jobs that this process holds, by token and worker. Workers may share a process, and leave it one by one.
_residents: dict[tuple[str, str], Resident] = {}


class FolderUnseen(InputError):
    """This worker does not share the driver's folder, so it must do no work."""


class JobPlugin(WorkerPlugin):
    """Carries a job to the workers. The scheduler keeps it for any worker that restarts or joins late.

    A worker proves that it shares the run's folder by opening `witness`, a new file there that an old copy would lack.
    """

    def __init__(self, token: str, job: object, witness: Path | None = None) -> None:
        self.name = token
        self._pickled, self._version, self._witness = pickle.dumps(job), own_version(), witness

    def setup(self, worker: Worker) -> None:
        _residents[self.name, worker.address] = Resident(self._unpickle)

    def teardown(self, worker: Worker) -> None:
        if (self.name, worker.address) in _residents:
            _residents.pop((self.name, worker.address)).close()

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


def _attempt_item(token: str, item: object, address: str) -> object:
    try:
        resident = _residents.get((token, address))
        if resident is None:
            raise ConcapError(WITHDRAWN)
        return resident.run(item)
    except (ConcapError, OSError, MemoryError) as error:
        return Failure(error, address)


def run_task(token: str, item: object) -> object:
    return _attempt_item(token, item, get_worker().address)


async def run_and_add(token: str, items: list[object]) -> object:
    """Run the items on the worker's own threads, and add their results in order, so that only one sum travels."""
    worker = get_worker()
    on_a_thread = functools.partial(asyncio.get_running_loop().run_in_executor, worker.executor)
    attempts = (on_a_thread(_attempt_item, token, item, worker.address) for item in items)
    results = await asyncio.gather(*attempts, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
        if isinstance(result, Failure):
            return result
    return await on_a_thread(functools.reduce, operator.iadd, results)


async def run_here(token: str, item: object, dask_worker: Worker) -> object:
    """Run one item through `Client.run`, which reaches a chosen worker where the scheduler might move a task."""
    return await asyncio.to_thread(_attempt_item, token, item, dask_worker.address)


@contextlib.contextmanager
def install_on_dask(
    client: Client, job: object, folder: Path | None, left_out: set[str], external: bool
) -> Iterator["OnDask"]:
    """Keep `job` on the workers during the block. Those that cannot see `folder` are added to `left_out`."""
    token = f"concap/{client.id}/{type(job).__name__}/{uuid.uuid4().hex}"
    with contextlib.ExitStack() as stack:
        witness = None
        if folder is not None:
            witness = folder / f"{uuid.uuid4().hex}.witness"
            witness.touch()
            stack.callback(witness.unlink, missing_ok=True)
        register = functools.partial(client.register_plugin, JobPlugin(token, job, witness), name=token)
        unregister = functools.partial(client.unregister_worker_plugin, token)
        try:
            try:
                call_while_alive(client, register)
            except OSError:  # a worker died meanwhile, and the others may not have been reached
                call_while_alive(client, register)
            yield OnDask(client, token, left_out, external)
        except LostScheduler:
            raise
        except BaseException as error:
            if client.status != "running" and isinstance(error, Exception):
                raise LostScheduler from None
            clean_up_within(scheduler.PARTING_SECONDS, unregister)
            raise
        # The work is done, so a worker or a scheduler that is lost just now can only matter to the next job.
        with contextlib.suppress(Exception):
            call_while_alive(client, unregister)


class OnDask(Generic[Item, Value]):
    def __init__(self, client: Client, token: str, left_out: set[str], external: bool) -> None:
        self._client, self._token, self._left_out = client, token, left_out
        self._attempts = scheduler.ATTEMPTS if external else 1  # a worker of our own leaves only if it has crashed
        self._owners: dict[int, str] = {}  # the worker of each item of `spread`, in the order in which they were dealt
        self._placed: weakref.WeakSet[Future] = weakref.WeakSet()  # the tasks that prefer some workers

    def map(self, items: Iterable[Item], at_once: int) -> Iterator[tuple[Item, Value]]:
        waiting, running = iter(items), {}
        finished: queue.SimpleQueue[Future] = queue.SimpleQueue()

        def start(batch: Iterable[Item]) -> None:
            for item in batch:
                future = self._submit(run_task, item)
                running[future] = item
                future.add_done_callback(finished.put)

        start(itertools.islice(waiting, at_once))
        while running:
            future = self._wait_for_next(finished)
            item = running.pop(future)
            result = self._fetch_result(future, running)
            if isinstance(result, Failure):
                start([item])
            else:
                start(itertools.islice(waiting, 1))
                yield item, result

    def spread(self, items: Sequence[Item]) -> Iterator[Value]:
        self._deal_items(len(items))
        by_owner: dict[str | None, list[Item]] = {}
        for index, item in enumerate(items):
            by_owner.setdefault(self._owners.get(index), []).append(item)
        running = {self._submit(run_and_add, owned, owner): owned for owner, owned in by_owner.items()}

        def collect() -> Iterator[Value]:
            while running:
                for future in running:
                    self._wait(future)
                # The results are large, so they come from all the workers at the same time.
                ended = [future for future in running if future.status == "finished"]
                gather = functools.partial(self._client.gather, ended)
                fetched: dict[Future, Value | Failure] = {}
                with contextlib.suppress(KilledWorker):
                    fetched = dict(zip(ended, call_while_alive(self._client, gather, self._look), strict=True))
                for future in list(running):
                    owned, result = running.pop(future), fetched.pop(future, None)
                    if result is None or isinstance(result, Failure):
                        result = self._fetch_result(future, running)
                    if isinstance(result, Failure):
                        running[self._submit(run_and_add, owned)] = owned
                    else:
                        yield result

        return collect()

    def on_each_worker(self, item: Item) -> dict[str, Value | Exception]:
        workers, answers = run_on_workers(
            self._client, run_here, self._token, item, left_out=self._left_out, attempts=self._attempts
        )
        return {
            name_worker(address, workers[address]): answer.error if isinstance(answer, Failure) else answer
            for address, answer in answers.items()
        }

    def _deal_items(self, count: int) -> None:
        """Deal `count` items out to the threads of the present workers. Each keeps what it can, for its cache."""
        owners = set(self._owners.values())
        threads = sorted(
            (thread, address not in owners, address)
            for address, facts in list_workers(self._client).items()
            if address not in self._left_out
            for thread in range(facts["nthreads"])
        )
        seats = [address for _, _, address in itertools.islice(itertools.cycle(threads), count)]
        kept = {}
        for index, owner in self._owners.items():
            if index < count and owner in seats:
                seats.remove(owner)
                kept[index] = owner
        unowned = [index for index in range(count) if index not in kept]
        self._owners = kept | dict(zip(unowned, seats, strict=False))  # there are no seats while there are no workers

    def _submit(self, task: Callable[..., object], item: Item | list[Item], address: str | None = None) -> Future:
        """Start a task. Its worker is only a preference, since a task that is tied to one stalls if that one dies."""
        preferred = [address] if address else None
        if preferred is None and self._left_out:
            preferred = list(wait_for_workers(self._client, self._left_out))
        key = f"{self._token.split('/')[-2]}-{uuid.uuid4().hex}"
        future = self._client.submit(
            task, self._token, item, key=key, workers=preferred, allow_other_workers=bool(preferred)
        )
        if preferred:
            self._placed.add(future)
        return future

    def _look(self) -> None:
        """Wait until some worker is running, and start the stranded tasks again.

        A task whose worker leaves goes to another only if one is running just then. Dask offers it to none that comes.
        """
        wait_for_workers(self._client, self._left_out)
        at_work = set().union(*call_while_alive(self._client, self._client.processing).values())
        stranded = [future for future in self._placed if not future.done() and future.key not in at_work]
        if stranded:
            call_while_alive(self._client, functools.partial(self._client.retry, stranded))

    def _wait_for_next(self, finished: queue.SimpleQueue[Future]) -> Future:
        while True:
            with contextlib.suppress(queue.Empty):
                return finished.get(timeout=scheduler.LOOK_SECONDS)
            self._look()

    def _wait(self, future: Future) -> None:
        if not future.done():
            # Dask's own time-outs are avoided, since one that expires can log "exception was never retrieved".
            finished: queue.SimpleQueue[Future] = queue.SimpleQueue()
            future.add_done_callback(finished.put)
            self._wait_for_next(finished)

    def _fetch_result(self, future: Future, others: Iterable[Future]) -> Value | Failure:
        """Return the task's value, or a `Failure` if its worker is left out and another must run it.

        Any other failure is raised, once the `others` that are in flight have ended.
        """
        self._wait(future)
        try:
            result = call_while_alive(self._client, future.result, self._look)
        except KilledWorker:
            result = Failure(ConcapError(f"One task killed several workers in a row. {RESUME} with a lower --memory."))
        if not isinstance(result, Failure):
            return result
        if isinstance(result.error, FolderUnseen):
            self._leave_out(result)
            return result
        for other in others:
            self._wait(other)
        # A bad row can leave a GPU failing every task, and only its own task knows the cause.
        finished = [other for other in others if other.status == "finished"]
        ended = [call_while_alive(self._client, other.result, self._look) for other in finished]
        errors = [end.error for end in (result, *ended) if isinstance(end, Failure) and type(end.error) is InputError]
        raise errors[0] if errors else result.error

    def _leave_out(self, failure: Failure) -> None:
        address = failure.address
        if address not in self._left_out:
            self._left_out.add(address)
            name = name_worker(address, list_workers(self._client).get(address))
            warn(f"Worker {name} is left out of the run. {failure.error}")
