"""One way to run tasks, whether on threads, on GPUs or on a user's cluster."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, TypeVar

from concap_scale.cluster.in_process import OnThreads, Work
from concap_scale.cluster.node import Topology, local_topology, visible_gpus
from concap_scale.settings import Resources

if TYPE_CHECKING:
    from distributed import Client

Item = TypeVar("Item")
Value = TypeVar("Value")

SMALL_SECONDS = 15.0  # with less work than this for one GPU, starting a cluster would be a visible share of the call


class Installed(Protocol[Item, Value]):
    """A job that the workers hold."""

    def map(self, items: Iterable[Item], at_once: int) -> Iterator[tuple[Item, Value]]:
        """Yield each item with its result, in the order of finishing. A failure waits for the tasks in flight."""

    def spread(self, items: Sequence[Item]) -> Iterator[Value]:
        """Start all the items now, and return an iterator over each worker's sum of its results.

        Item k goes to the same worker, which has its cache, unless workers come or go. Dropping the iterator abandons
        the work.
        """

    def on_each_worker(self, item: Item) -> dict[str, Value | Exception]:
        """Run `item` once on every worker, and return each one's result or exception by the worker's name."""


class Pool(contextlib.ExitStack):
    """Workers that start when the first job needs them, and stop with the `with` block."""

    def __init__(self, resources: Resources, topology: Topology | None = None) -> None:
        super().__init__()
        self.resources = resources
        self._topology = topology
        self.may_skip_cluster = True
        self._has_little_work = False
        self._left_out: set[str] = set()

    @property
    def topology(self) -> Topology:
        if self._topology is None and self.resources.external:
            from concap_scale.cluster.clients import survey_cluster

            self._topology = survey_cluster(self.client, self.resources)
        elif self._topology is None:
            self._topology = local_topology(self.resources)
        return self._topology

    @functools.cached_property
    def client(self) -> "Client":
        from concap_scale.cluster.clients import cuda_cluster, external_client

        if self.resources.external:
            return self.enter_context(external_client(self.resources))
        devices = visible_gpus()[: self.topology.workers]
        return self.enter_context(cuda_cluster(devices, self.topology.threads_per_worker))

    @functools.cached_property
    def _threads(self) -> ThreadPoolExecutor:
        """The threads of this process. They have all its cores, but only its first GPU."""
        topology = self.topology
        count = topology.slots if topology.device == "cpu" else topology.threads_per_worker
        threads = ThreadPoolExecutor(count, thread_name_prefix="concap")
        self.callback(threads.shutdown, wait=False, cancel_futures=True)
        return threads

    def expect(self, seconds: float) -> None:
        """Say how long the next jobs would take on all the workers, so that little work for GPUs starts no cluster."""
        is_little = seconds * self.topology.workers < SMALL_SECONDS
        self._has_little_work = is_little and self.may_skip_cluster and "client" not in vars(self)

    @property
    def in_this_process(self) -> bool:
        """Whether jobs run on threads of this process. On this machine's CPUs they always do, so no port is opened."""
        return not self.resources.external and (self.topology.device == "cpu" or self._has_little_work)

    @contextlib.contextmanager
    def install(self, job: Work[Item, Value], folder: Path | None = None) -> Iterator[Installed[Item, Value]]:
        """Send `job` to every worker once. A worker that cannot write to `folder` does none of its tasks."""
        if self.in_this_process:
            with OnThreads(job, self._threads) as on_threads:
                yield on_threads
        else:
            from concap_scale.cluster.on_dask import install_on_dask

            with install_on_dask(self.client, job, folder, self._left_out, self.resources.external) as on_dask:
                yield on_dask
