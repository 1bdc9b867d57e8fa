"""One way to run tasks, whether on threads, on GPUs or on a user's cluster."""

import contextlib
import functools
import itertools
import queue
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from typing import Any, TypeVar

from concap_scale.cluster.resources import Resources, Topology, local_topology
from concap_scale.cluster.scheduler import PATIENCE_SECONDS, worker_name, workers_of
from concap_scale.errors import ConcapError

T = TypeVar("T")

LOOK_SECONDS = 5.0  # while the driver waits for a task, it checks this often that a worker is left
RESUME = "The finished blocks are kept: resume the run"


def _lost_scheduler() -> ConcapError:
    return ConcapError(f"The connection to the Dask scheduler was lost. {RESUME} when it is back.")


class Pool(contextlib.ExitStack):
    """A Dask client that starts when the first job needs it, and closes with the `with` block."""

    def __init__(self, resources: Resources, topology: Topology | None = None) -> None:
        super().__init__()
        self.resources = resources
        self._topology = topology

    @property
    def topology(self) -> Topology:
        if self._topology is None and self.resources.external:
            from concap_scale.cluster.external import survey

            self._topology = survey(self.client, self.resources)
        self._topology = self._topology or local_topology(self.resources)
        return self._topology

    @functools.cached_property
    def client(self) -> Any:
        from concap_scale.cluster.external import external_client
        from concap_scale.cluster.local import local_client

        external = self.resources.external
        return self.enter_context(external_client(self.resources) if external else local_client(self.topology))

    @contextlib.contextmanager
    def install(self, job: Any) -> Iterator["Installed"]:
        """Send `job` to every worker once: a picklable callable, with a context manager `running()`."""
        from concap_scale.cluster.blas import serial_blas

        # Threads share this process's BLAS, which a caller's own limit keeps every other thread from setting.
        with contextlib.nullcontext() if self.topology.processes else serial_blas(), self._plugged_in(job) as token:
            yield Installed(self.client, token)

    @contextlib.contextmanager
    def _plugged_in(self, job: Any) -> Iterator[str]:
        from concap_scale.cluster.worker import JobPlugin

        client = self.client
        token = f"concap/{client.id}/{type(job).__name__}/{uuid.uuid4().hex}"
        plugin = JobPlugin(token, job)
        try:
            try:
                client.register_plugin(plugin, name=token)
            except OSError:  # a worker died meanwhile, and the others may not have been reached
                client.register_plugin(plugin, name=token)
            yield token
        except Exception as error:
            if client.status != "running" or isinstance(error, CancelledError):
                raise _lost_scheduler() from error
            raise
        finally:
            with contextlib.suppress(Exception):  # a worker that died has nothing to remove
                if client.status == "running":
                    client.unregister_worker_plugin(token)


class Installed:
    """A job that the workers hold."""

    def __init__(self, client: Any, token: str) -> None:
        self._client, self._token = client, token
        self._owners: list[str] = []

    def map(self, items: Iterable[Any], at_once: int) -> Iterator[tuple[Any, Any]]:
        """Yield each item with its result, in the order of finishing. A failure waits for the tasks in flight."""
        from concap_scale.cluster.worker import run_task

        waiting, running = iter(items), {}
        finished: queue.SimpleQueue[Any] = queue.SimpleQueue()

        def start(count: int) -> None:
            for item in itertools.islice(waiting, count):
                running[future := self._submit(run_task, item)] = item
                future.add_done_callback(finished.put)

        start(at_once)
        while running:
            future = self._patiently(finished.get)
            item = running.pop(future)
            result = self._result(future, running)
            start(1)
            yield item, result

    def spread(self, items: Sequence[Any]) -> Iterator[Any]:
        """Yield each worker's sum of its results. Item k always goes to the same worker, which has its cache."""
        from concap_scale.cluster.worker import run_and_add

        # A worker that restarts keeps its name and changes its address. Dask cannot be given the name itself:
        # Dask-CUDA's are integers, which it refuses while that worker is down.
        workers = workers_of(self._client)
        addresses = {str(worker["name"]): address for address, worker in workers.items()}
        if not self._owners:
            threads = sorted((k, str(worker["name"])) for worker in workers.values() for k in range(worker["nthreads"]))
            self._owners = [name for _, name in threads]
        by_owner: dict[str, list[Any]] = {}
        for item, owner in zip(items, itertools.cycle(self._owners or [""])):
            by_owner.setdefault(owner, []).append(item)
        futures = []
        for owner, owned in by_owner.items():
            placement = {"workers": [addresses[owner]], "allow_other_workers": True} if owner in addresses else {}
            futures.append(self._submit(run_and_add, owned, **placement))
        while futures:
            yield self._result(futures.pop(0), futures)

    def on_each_worker(self, item: Any) -> dict[str, Any]:
        """Run `item` once on every worker. Returns each one's result or exception, by the worker's name."""
        from concap_scale.cluster.worker import Failure, run_here

        workers = workers_of(self._client)
        results = self._client.run(run_here, self._token, item, workers=list(workers), on_error="return")
        return {
            worker_name(address, workers[address]): result.error if isinstance(result, Failure) else result
            for address, result in results.items()
        }

    def _submit(self, task: Callable[..., Any], item: Any, **placement: Any) -> Any:
        key = f"{self._token.split('/')[-2]}-{uuid.uuid4().hex}"
        return self._client.submit(task, self._token, item, key=key, **placement)

    def _patiently(self, wait: Callable[..., T]) -> T:
        """Wait while some worker is running. Dask itself waits for ever when all have gone or are paused."""
        last_seen = time.monotonic()
        while True:
            with contextlib.suppress(queue.Empty):
                return wait(timeout=LOOK_SECONDS)
            if any(worker["status"] == "running" for worker in workers_of(self._client).values()):
                last_seen = time.monotonic()
            elif time.monotonic() - last_seen > PATIENCE_SECONDS:
                raise ConcapError(
                    f"No worker has been at work for {PATIENCE_SECONDS:.0f} s: all have gone, or Dask has paused "
                    f"them at their --memory-limit. {RESUME} when some are back."
                )

    def _wait(self, future: Any) -> None:
        if not future.done():
            # Dask's own time-outs are avoided, since one that expires can log "exception was never retrieved".
            finished: queue.SimpleQueue[Any] = queue.SimpleQueue()
            future.add_done_callback(finished.put)
            self._patiently(finished.get)

    def _result(self, future: Any, others: Iterable[Any]) -> Any:
        from distributed import KilledWorker

        from concap_scale.cluster.worker import Failure

        self._wait(future)
        try:
            result = future.result()
        except KilledWorker:
            result = Failure(ConcapError(f"One task killed several workers in a row. {RESUME} with a lower --memory."))
        if isinstance(result, Failure):
            for other in others:
                self._wait(other)
            raise result.error
        return result
