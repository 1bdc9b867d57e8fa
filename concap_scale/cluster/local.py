"""The clusters that we start ourselves. Every listener is on loopback: a scheduler port runs arbitrary code."""

import contextlib
import logging
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from typing import Any

import dask
from distributed import Client, LocalCluster, Worker, WorkerPlugin

from concap_scale.cluster.gpus import visible_gpus
from concap_scale.cluster.resources import THREADS_PER_GPU, Topology
from concap_scale.cluster.scheduler import PATIENCE_SECONDS
from concap_scale.errors import ConcapError, ConcapWarning

SHUTDOWN_SECONDS = 15  # closing can hang after a worker was killed
WORKER_LOG = logging.getLogger("distributed.worker")

LOOPBACK: dict[str, Any] = {
    "host": "127.0.0.1",
    "protocol": "tcp",
    "dashboard_address": "127.0.0.1:0",  # None would still bind the scheduler's HTTP server to every interface
    "scheduler_kwargs": {"dashboard": False},
    "silence_logs": logging.ERROR,
    "memory_limit": 0,  # the plan keeps the budget. Dask would count the caller's memory, and pause for good.
}
QUIET = {
    "distributed.worker.profile.enabled": False,
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.admin.tick.limit": "1h",
    "distributed.admin.large-graph-warning-threshold": "100GB",
    "distributed.scheduler.worker-ttl": None,
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
}
# Dask's GPU monitor fails to start when CUDA_VISIBLE_DEVICES is -1 or NoDevFiles on a node that has a GPU.
FOR_CPU = {"distributed.diagnostics.nvml": False}
FOR_GPUS = {
    "distributed.deploy.lost-worker-timeout": f"{PATIENCE_SECONDS}s",  # by default a restart gets 15 s to import
    "distributed.worker.multiprocessing-method": "spawn",  # a fork would inherit the caller's CUDA state
    "distributed-ucxx": {},  # Dask-CUDA overwrites it; named here, it is put back
}


class _NotAHeartbeat(logging.Filter):
    """A worker that closes with a heartbeat under way logs a traceback, though nothing is wrong."""

    def filter(self, record: logging.LogRecord) -> bool:
        return "scheduler during heartbeat" not in str(record.msg)


class _ChildProcess(WorkerPlugin):
    """Our own workers share the driver's terminal and its allowance of cores."""

    def __init__(self) -> None:
        self._cores = os.sched_getaffinity(0)

    def setup(self, worker: Worker) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches them all, and the driver stops them
        warnings.filterwarnings("ignore", ".*stepped down", ConcapWarning)  # the driver says it once
        WORKER_LOG.addFilter(_NotAHeartbeat())
        os.dup2(2, 1)  # what a model prints must not mix with --json
        # Dask-CUDA has moved this worker to the cores nearest its GPU, even those of another SLURM job.
        os.sched_setaffinity(0, os.sched_getaffinity(0) & self._cores or self._cores)


def _with_deadline(close: Callable[[], object]) -> None:
    def quietly() -> None:
        with contextlib.suppress(Exception):
            close()

    thread = threading.Thread(target=quietly, name="concap-shutdown", daemon=True)
    thread.start()
    thread.join(SHUTDOWN_SECONDS)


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
    """A spawned process runs the caller's script again, unless it looks like a package's `__main__`.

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
def _client_of(cluster: Any) -> Iterator[Client]:
    with contextlib.ExitStack() as stack:
        WORKER_LOG.addFilter(quiet := _NotAHeartbeat())
        stack.callback(WORKER_LOG.removeFilter, quiet)
        stack.callback(_with_deadline, cluster.close)
        client = Client(cluster, set_as_default=False, direct_to_workers=True)
        stack.callback(_with_deadline, client.close)
        yield client


def _start_dask_cuda(devices: list[str]) -> Any:
    cluster = None
    try:
        from dask_cuda import LocalCUDACluster

        # The object is made first, so that its scheduler can be closed if the constructor fails at a worker.
        cluster = LocalCUDACluster.__new__(LocalCUDACluster)
        cluster.__init__(
            CUDA_VISIBLE_DEVICES=",".join(devices),
            threads_per_worker=THREADS_PER_GPU,
            device_memory_limit=None,  # no spilling: tasks return little, and caches are ours
            data={},
            **LOOPBACK,
        )
    except Exception as error:
        if cluster is not None:
            _with_deadline(cluster.close)
        raise ConcapError(
            f"Dask-CUDA did not start on the devices {', '.join(devices)} ({type(error).__name__}: {error}). "
            "Run `concap doctor`, or use --device cpu."
        ) from error
    return cluster


@contextlib.contextmanager
def cuda_cluster(devices: list[str]) -> Iterator[Client]:
    """One worker process per device, each seeing its own as device 0.

    A worker that gets no CUDA context only logs it, and starts all the same. Its first job then fails.
    """
    with (
        dask.config.set(QUIET | FOR_GPUS),
        _restoring_environment(),
        _main_stays_here(),
        _client_of(_start_dask_cuda(devices)) as client,
    ):
        client.register_plugin(_ChildProcess())
        yield client


@contextlib.contextmanager
def _thread_cluster(threads: int) -> Iterator[Client]:
    """One worker inside this process. Threads are enough because the kernels release the GIL."""
    with (
        dask.config.set(QUIET | FOR_CPU),
        _client_of(LocalCluster(processes=False, n_workers=1, threads_per_worker=threads, **LOOPBACK)) as client,
    ):
        yield client


def local_client(topology: Topology) -> contextlib.AbstractContextManager[Client]:
    if topology.device == "cuda":
        return cuda_cluster(visible_gpus()[: topology.workers])
    return _thread_cluster(topology.slots)
