"""The clusters that we start ourselves. Every listener is on loopback: a scheduler port runs arbitrary code."""

import contextlib
import logging
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import dask
from distributed import Client, LocalCluster

from concap_scale.cluster.resources import THREADS_PER_GPU, Topology, visible_gpus

SHUTDOWN_SECONDS = 15  # closing can hang after a worker was killed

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


def cuda_cluster(devices: list[str]) -> Any:
    """One worker process per device, each seeing its own as device 0."""
    from dask_cuda import LocalCUDACluster

    return LocalCUDACluster(
        CUDA_VISIBLE_DEVICES=",".join(devices),
        threads_per_worker=THREADS_PER_GPU,
        device_memory_limit=None,  # no spilling: tasks return little, and caches are ours
        data={},
        **LOOPBACK,
    )


def _with_deadline(close: Callable[[], object]) -> None:
    def quietly() -> None:
        with contextlib.suppress(Exception):
            close()

    thread = threading.Thread(target=quietly, name="concap-shutdown", daemon=True)
    thread.start()
    thread.join(SHUTDOWN_SECONDS)


@contextlib.contextmanager
def _restoring_environment() -> Iterator[None]:
    """A nanny writes OMP_NUM_THREADS=1 and its kin into its parent's environment."""
    before = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


@contextlib.contextmanager
def local_client(topology: Topology) -> Iterator[Client]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(dask.config.set(QUIET))
        if topology.device == "cuda":
            stack.enter_context(_restoring_environment())
            cluster = cuda_cluster(visible_gpus()[: topology.workers])
        else:
            # Threads, so that scripts and notebooks need no __main__ guard. The kernels release the GIL.
            cluster = LocalCluster(processes=False, n_workers=1, threads_per_worker=topology.slots, **LOOPBACK)
        stack.callback(_with_deadline, cluster.close)
        client = Client(cluster, set_as_default=False, direct_to_workers=True)
        stack.callback(_with_deadline, client.close)
        yield client
