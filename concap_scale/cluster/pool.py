"""One way to run tasks, whether on threads, on GPUs or on a user's cluster."""

import contextlib
import functools
import itertools
import uuid
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from concap_scale.cluster.resources import Resources, Topology, local_topology
from concap_scale.errors import ConcapError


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
        from concap_scale.cluster.worker import JobPlugin

        token = f"concap-{type(job).__name__}-{uuid.uuid4().hex}"
        self.client.register_plugin(JobPlugin(token, job), name=token)
        try:
            yield Installed(self.client, token)
        finally:
            with contextlib.suppress(Exception):  # a worker that died has nothing to remove
                self.client.unregister_worker_plugin(token)


class Installed:
    """A job that the workers hold."""

    def __init__(self, client: Any, token: str) -> None:
        self._client, self._token = client, token
        self._owners: list[Any] = []

    def map(self, items: Iterable[Any], at_once: int) -> Iterator[tuple[Any, Any]]:
        """Each item with its result, as they finish. After a failure, the tasks in flight still finish."""
        from distributed import as_completed

        waiting = iter(items)
        running = {self._submit(item): item for item in itertools.islice(waiting, at_once)}
        finishing = as_completed(list(running), loop=self._client.loop)
        for future in finishing:
            item = running.pop(future)
            result = self._result(future, running)
            for following in itertools.islice(waiting, 1):
                running[submitted := self._submit(following)] = following
                finishing.add(submitted)
            yield item, result

    def spread(self, items: Sequence[Any]) -> Iterator[Any]:
        """The results in order. Item k goes to the same worker on every call, where its cache is."""
        from concap_scale.cluster.external import workers_of

        if not self._owners:
            workers = workers_of(self._client).values()
            threads = sorted((k, str(w["name"]), w["name"]) for w in workers for k in range(w["nthreads"]))
            self._owners = [[name] for _, _, name in threads] or [None]
        # Names, not addresses, and only as a preference: a worker may restart, or be gone for good.
        futures = [
            self._submit(item, workers=owner, allow_other_workers=owner is not None)
            for item, owner in zip(items, itertools.cycle(self._owners))
        ]
        while futures:
            yield self._result(futures.pop(0), futures)

    def on_each_worker(self, item: Any) -> dict[str, Any]:
        from concap_scale.cluster.external import workers_of

        futures = {
            address: self._submit(item, workers=[address], allow_other_workers=True)
            for address in workers_of(self._client)
        }
        return {address: self._result(future, futures.values()) for address, future in futures.items()}

    def _submit(self, item: Any, **placement: Any) -> Any:
        from concap_scale.cluster.worker import run_task

        key = f"{self._token.split('-')[1]}-{uuid.uuid4().hex}"
        return self._client.submit(run_task, self._token, item, key=key, **placement)

    def _result(self, future: Any, others: Iterable[Any]) -> Any:
        from distributed import KilledWorker

        from concap_scale.cluster.worker import Failure

        try:
            result = future.result()
        except KilledWorker:
            result = Failure(ConcapError("one task killed several workers in a row. Try a lower --memory."))
        if isinstance(result, Failure):
            for other in others:
                other.exception()  # waits
            raise result.error
        return result
