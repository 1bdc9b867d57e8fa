"""One way to run tasks, whether on threads, on GPUs or on a user's cluster."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol

from concap_scale.cluster.blas import serial_blas
from concap_scale.cluster.on_threads import OnThreads
from concap_scale.cluster.resources import Resources, Topology, local_topology

SMALL_SECONDS = 5.0  # with less work than this, starting and closing Dask would be a visible share of the call


class Installed(Protocol):
    """A job that the workers hold."""

    def map(self, items: Iterable[Any], at_once: int) -> Iterator[tuple[Any, Any]]:
        """Yield each item with its result, in the order of finishing. A failure waits for the tasks in flight."""

    def spread(self, items: Sequence[Any]) -> Iterator[Any]:
        """Start all the items now, and return an iterator over each worker's sum of its results.

        Item k always goes to the same worker, which has its cache. Dropping the iterator abandons the work.
        """

    def on_each_worker(self, item: Any) -> dict[str, Any]:
        """Run `item` once on every worker. Returns each one's result or exception, by the worker's name."""


class Pool(contextlib.ExitStack):
    """Workers that start when the first job needs them, and stop with the `with` block."""

    def __init__(self, resources: Resources, topology: Topology | None = None) -> None:
        super().__init__()
        self.resources = resources
        self._topology = topology
        self._small = False
        self._left_out: set[str] = set()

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

    @functools.cached_property
    def _threads(self) -> ThreadPoolExecutor:
        threads = ThreadPoolExecutor(self.topology.slots, thread_name_prefix="concap")
        self.callback(threads.shutdown, wait=False, cancel_futures=True)
        return threads

    def expect(self, seconds: float) -> None:
        """Say how much work the next jobs hold. If it is little, and for this process, they run without Dask."""
        self._small = seconds < SMALL_SECONDS and not self.topology.processes and "client" not in vars(self)

    @contextlib.contextmanager
    def install(self, job: Any, folder: Path | None = None) -> Iterator[Installed]:
        """Send `job` to every worker once: a picklable callable, with a context manager `running()`.

        A worker that cannot write to `folder` does none of the job's tasks.
        """
        in_this_process = not self.topology.processes
        with contextlib.ExitStack() as stack:
            if in_this_process:  # a caller's own limit on BLAS would keep every other thread from setting one
                stack.enter_context(serial_blas())
            if self._small:
                yield stack.enter_context(OnThreads(job, self._threads))
            else:
                from concap_scale.cluster.on_dask import installed_on_dask

                folder = None if in_this_process else folder
                yield stack.enter_context(installed_on_dask(self.client, job, folder, self._left_out))
