"""A job on Dask's workers, as the driver sees it."""

import contextlib
import itertools
import queue
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Generic, TypeVar

from distributed import Client, Future, KilledWorker

from concap_scale.cluster import scheduler
from concap_scale.cluster.resident import FolderUnseen
from concap_scale.cluster.scheduler import RESUME, Background, LostScheduler, WorkerFacts, ask, worker_name, workers_of
from concap_scale.cluster.worker import Failure, JobPlugin, run_and_add, run_here, run_task
from concap_scale.errors import ConcapError, InputError
from concap_scale.remarks import warn

Item = TypeVar("Item")
Value = TypeVar("Value")


@contextlib.contextmanager
def installed_on_dask(client: Client, job: object, folder: Path | None, left_out: set[str]) -> Iterator["OnDask"]:
    """`left_out` collects the addresses of workers that cannot see `folder`. It outlasts the job."""
    token = f"concap/{client.id}/{type(job).__name__}/{uuid.uuid4().hex}"
    with contextlib.ExitStack() as stack:
        witness = folder and folder / f"{uuid.uuid4().hex}.witness"
        if witness:
            witness.touch()
            stack.callback(witness.unlink, missing_ok=True)
        plugin = JobPlugin(token, job, witness)
        try:
            try:
                ask(client, lambda: client.register_plugin(plugin, name=token))
            except OSError:  # a worker died meanwhile, and the others may not have been reached
                ask(client, lambda: client.register_plugin(plugin, name=token))
            yield OnDask(client, token, left_out)
        except LostScheduler:
            raise
        except BaseException as error:
            if client.status != "running" and isinstance(error, Exception):
                raise LostScheduler from None
            Background(lambda: client.unregister_worker_plugin(token)).ends_within(scheduler.PARTING_SECONDS)
            raise
        # The work is done, so a worker or a scheduler that is lost just now can only matter to the next job.
        with contextlib.suppress(Exception):
            ask(client, lambda: client.unregister_worker_plugin(token))


class OnDask(Generic[Item, Value]):
    def __init__(self, client: Client, token: str, left_out: set[str]) -> None:
        self._client, self._token, self._left_out = client, token, left_out
        self._owners: list[str] = []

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
            future = self._next(finished)
            item = running.pop(future)
            result = self._result(future, running)
            if isinstance(result, Failure):
                start([item])
            else:
                start(itertools.islice(waiting, 1))
                yield item, result

    def spread(self, items: Sequence[Item]) -> Iterator[Value]:
        # A worker that restarts keeps its name and changes its address. Dask cannot be given the name itself:
        # Dask-CUDA's are integers, which it refuses while that worker is down.
        workers = self._usable_workers()
        addresses = {str(worker["name"]): address for address, worker in workers.items()}
        if not self._owners:
            threads = sorted((k, str(worker["name"])) for worker in workers.values() for k in range(worker["nthreads"]))
            self._owners = [name for _, name in threads]
        by_owner: dict[str, list[Item]] = {}
        for item, owner in zip(items, itertools.cycle(self._owners or [""])):
            by_owner.setdefault(owner, []).append(item)
        running = {self._submit(run_and_add, owned, addresses.get(owner)): owned for owner, owned in by_owner.items()}

        def collect() -> Iterator[Value]:
            while running:
                future = next(iter(running))
                owned = running.pop(future)
                result = self._result(future, running)
                if isinstance(result, Failure):
                    running[self._submit(run_and_add, owned)] = owned
                else:
                    yield result

        return collect()

    def on_each_worker(self, item: Item) -> dict[str, Value | Exception]:
        client, workers = self._client, self._usable_workers()
        results = ask(client, lambda: client.run(run_here, self._token, item, workers=list(workers), on_error="return"))
        return {
            worker_name(address, workers[address]): result.error if isinstance(result, Failure) else result
            for address, result in results.items()
        }

    def _usable_workers(self) -> dict[str, WorkerFacts]:
        return {address: facts for address, facts in workers_of(self._client).items() if address not in self._left_out}

    def _submit(self, task: Callable[..., object], item: Item | list[Item], address: str | None = None) -> Future:
        """The placement is only a preference, since a task that is tied to a worker stalls when that one dies."""
        preferred = [address] if address else self._running_workers() if self._left_out else None
        key = f"{self._token.split('/')[-2]}-{uuid.uuid4().hex}"
        return self._client.submit(
            task, self._token, item, key=key, workers=preferred, allow_other_workers=bool(preferred)
        )

    def _running_workers(self, unless: Callable[[], bool] = bool) -> list[str]:
        """Wait until some worker can work. Dask itself waits for ever when all have gone or are paused."""
        deadline = time.monotonic() + scheduler.PATIENCE_SECONDS
        while True:
            running = [address for address, facts in self._usable_workers().items() if facts["status"] == "running"]
            if running or unless():
                return running
            if time.monotonic() > deadline:
                raise ConcapError(
                    f"No worker has been at work for {scheduler.PATIENCE_SECONDS:.0f} s: all have gone, or Dask has "
                    f"paused them at their --memory-limit. {RESUME} when some are back."
                )
            time.sleep(scheduler.LOOK_SECONDS)

    def _next(self, finished: "queue.SimpleQueue[Future]") -> Future:
        while True:
            with contextlib.suppress(queue.Empty):
                return finished.get(timeout=scheduler.LOOK_SECONDS)
            self._running_workers(unless=lambda: not finished.empty())

    def _wait(self, future: Future) -> None:
        if not future.done():
            # Dask's own time-outs are avoided, since one that expires can log "exception was never retrieved".
            finished: queue.SimpleQueue[Future] = queue.SimpleQueue()
            future.add_done_callback(finished.put)
            self._next(finished)

    def _result(self, future: Future, others: Iterable[Future]) -> Value | Failure:
        """The task's value, or a `Failure` if its worker is left out and another must run it. Other errors raise."""
        self._wait(future)
        try:
            result = ask(self._client, future.result)
        except KilledWorker:
            result = Failure(ConcapError(f"One task killed several workers in a row. {RESUME} with a lower --memory."))
        if isinstance(result, Failure) and isinstance(result.error, FolderUnseen):
            self._leave_out(result)
        elif isinstance(result, Failure):
            for other in others:
                self._wait(other)
            # A bad row can leave a GPU failing every task, and only its own task knows the cause.
            ended = [result, *(ask(self._client, other.result) for other in others if other.status == "finished")]
            errors = [end.error for end in ended if isinstance(end, Failure) and type(end.error) is InputError]
            raise errors[0] if errors else result.error
        return result

    def _leave_out(self, failure: Failure) -> None:
        address = failure.address
        if address not in self._left_out:
            self._left_out.add(address)
            self._owners = []
            name = worker_name(address, workers_of(self._client).get(address))
            warn(f"Worker {name} is left out of the run. {failure.error}")
