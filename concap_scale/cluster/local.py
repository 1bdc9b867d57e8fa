"""The cluster that we start on this node's GPUs.

A Dask port runs any code that it is sent, and every user of a node can reach its loopback. So the cluster speaks TLS,
with keys that are made for it and that only our own client has.
"""

import contextlib
import logging
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from typing import Any

import dask
from distributed import Client, LocalCluster, Security, Worker, WorkerPlugin
from distributed.utils import silence_logging_cmgr

from concap_scale.borrowed import Loan
from concap_scale.cluster.gpus import is_installed
from concap_scale.cluster.scheduler import PATIENCE_SECONDS, Background, fresh_offload_thread, ignore_unread_timers
from concap_scale.errors import ConcapError, ConcapWarning, device_error

SHUTDOWN_SECONDS = 15  # closing can hang after a worker was killed

LOOPBACK: dict[str, Any] = {
    "host": "127.0.0.1",
    "protocol": "tls",
    "dashboard_address": "127.0.0.1:0",  # None would still bind the scheduler's HTTP server to every interface
    "scheduler_kwargs": {"dashboard": False},
    "silence_logs": logging.ERROR,
    "memory_limit": 0,  # the plan keeps the budget. Dask would count the caller's memory, and pause for good.
}
SETTINGS = {
    "distributed.worker.profile.enabled": False,
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.admin.tick.limit": "1h",
    "distributed.admin.large-graph-warning-threshold": "100GB",
    "distributed.scheduler.worker-ttl": None,
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.deploy.lost-worker-timeout": f"{PATIENCE_SECONDS}s",  # by default a restart gets 15 s to import
    "distributed.worker.multiprocessing-method": "spawn",  # a fork would inherit the caller's CUDA state
    "distributed-ucxx": {},  # Dask-CUDA overwrites it; named here, it is put back
}
# The nanny has glibc hand every freed block back to the kernel, and faulting the pages in again doubles the host's
# work on a band of labels. A worker of ours keeps them until its job ends. Only the main arena can keep large ones.
KEEP_FREED_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(1 << 40), "MALLOC_MMAP_MAX_": "0", "MALLOC_ARENA_MAX": "1"}


def cores_for_worker(near: set[int], allowed: set[int], wanted: int) -> set[int]:
    """The allowed cores near a worker's GPU, if all `wanted` threads of the node would fit on them, or else all.

    Dask-CUDA takes the nearest cores whoever owns them, and a SLURM job may hold only one of those, or none.
    """
    return near & allowed if len(near & allowed) >= wanted else allowed


class _ChildProcess(WorkerPlugin):
    """Our own workers share the driver's terminal and its allowance of cores."""

    def __init__(self, threads_in_all: int) -> None:
        self._threads_in_all = threads_in_all
        self._cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None  # only Linux has it

    def setup(self, worker: Worker) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches them all, and the driver stops them
        warnings.filterwarnings("ignore", ".*stepped down", ConcapWarning)  # the driver says it once
        # A worker that closes with a heartbeat under way logs a traceback, though nothing is wrong.
        logging.getLogger("distributed.worker").addFilter(lambda record: "during heartbeat" not in str(record.msg))
        os.dup2(2, 1)  # what a model prints must not mix with --json
        if self._cores is not None:
            os.sched_setaffinity(0, cores_for_worker(os.sched_getaffinity(0), self._cores, self._threads_in_all))


@contextlib.contextmanager
def _restoring_environment() -> Iterator[None]:
    """Undo what a nanny writes into its parent's environment, such as OMP_NUM_THREADS=1."""
    before = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


@contextlib.contextmanager
def _main_stays_here() -> Iterator[None]:
    """Keep a spawned process from running the caller's script again, by making it look like a package's `__main__`.

    The script would need a guard, and any CUDA call at its top would put every worker on GPU 0. Workers do not
    need it: its classes and functions travel by value.
    """
    main = sys.modules["__main__"]
    before = getattr(main, "__spec__", None)
    main.__spec__ = ModuleSpec(f"{getattr(main, '__package__', None) or ''}.__main__".lstrip("."), None)
    try:
        yield
    finally:
        main.__spec__ = before


@contextlib.contextmanager
def _changing_settings() -> Iterator[None]:
    key = "distributed.nanny.pre-spawn-environ"
    with (
        dask.config.set(SETTINGS | {key: dask.config.get(key) | KEEP_FREED_MEMORY}),
        # The cluster silences the logs too, but would put back whatever level an overlapping call had set.
        silence_logging_cmgr(logging.ERROR),
        _restoring_environment(),
        _main_stays_here(),
    ):
        yield


_cluster_settings = Loan(_changing_settings)


def _with_deadline(close: Callable[[], object]) -> None:
    Background(close).ends_within(SHUTDOWN_SECONDS)


def _start_on_gpus(devices: list[str], threads: int) -> LocalCluster:
    cluster, with_dask_cuda = None, is_installed("dask_cuda")
    options: dict[str, Any]
    try:
        if with_dask_cuda:
            from dask_cuda import LocalCUDACluster as Cluster

            # There is no spilling: tasks return little, and the caches are ours.
            options = {"CUDA_VISIBLE_DEVICES": ",".join(devices), "device_memory_limit": None, "data": {}}
        else:
            (device,) = devices
            Cluster, options = LocalCluster, {"n_workers": 1, "env": {"CUDA_VISIBLE_DEVICES": device}}
        # The object is made first, so that its scheduler can be closed if the constructor fails at a worker.
        cluster = Cluster.__new__(Cluster)
        cluster.__init__(threads_per_worker=threads, security=Security.temporary(), **options, **LOOPBACK)
    except Exception as error:
        if cluster is not None:
            _with_deadline(cluster.close)
        diagnosis = (
            f"{'Dask-CUDA' if with_dask_cuda else 'Dask'} did not start on the devices {', '.join(devices)} "
            f"({type(error).__name__}: {error})"
        )
        raise device_error(ConcapError, diagnosis, "Run `concap doctor`, or use --device cpu.") from error
    return cluster


@contextlib.contextmanager
def cuda_cluster(devices: list[str], threads: int = 2) -> Iterator[Client]:
    """One worker process per device, each seeing its own as device 0. More than one needs Dask-CUDA.

    A worker that gets no CUDA context only logs it, and starts all the same. Its first job then fails.
    """
    with _cluster_settings, fresh_offload_thread, contextlib.ExitStack() as stack:
        cluster = _start_on_gpus(devices, threads)
        stack.callback(_with_deadline, cluster.close)
        client = Client(cluster, set_as_default=False, direct_to_workers=True)
        stack.callback(_with_deadline, client.close)
        ignore_unread_timers(client)
        client.register_plugin(_ChildProcess(threads * len(devices)))
        yield client
