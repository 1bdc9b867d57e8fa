"""The two ways to a Dask client: starting a cluster on this node's GPUs, and connecting to the user's."""

import asyncio
import collections
import contextlib
import importlib.metadata
import json
import logging
import os
import signal
import sys
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

import dask
import distributed.utils
from distributed import Client, LocalCluster, Scheduler, Security, Worker, WorkerPlugin
from distributed.comm import CommClosedError
from distributed.diagnostics import nvml
from distributed.utils import silence_logging_cmgr

from concap_scale.borrowed import Loan
from concap_scale.cluster.node import Topology, is_installed, own_version
from concap_scale.cluster.scheduler import (
    PARTING_SECONDS,
    PATIENCE_SECONDS,
    NoWorkers,
    call_while_alive,
    clean_up_within,
    name_worker,
    run_on_workers,
)
from concap_scale.errors import ConcapError, ConcapWarning, InputError, device_error
from concap_scale.remarks import warn
from concap_scale.settings import Resources

CONNECT_SECONDS = 20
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
    "distributed.diagnostics.nvml": False,  # Dask's GPU monitor fails in a MIG container, and on a short UUID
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
# Dask-CUDA asks NVML about a worker's GPU before it makes the context, and counts on Dask's monitor to have started it.
START_NVML = "from concap_scale.cluster.node import installed_gpus; installed_gpus()"


@contextlib.contextmanager
def _replacing_offload_thread() -> Iterator[None]:
    """Give Dask a new executor. After a fork, its own believes that it still has its thread, and runs no call."""
    before = getattr(distributed.utils, "_offload_executor", None)
    if before is None:
        yield
        return
    fresh = ThreadPoolExecutor(1, thread_name_prefix="Dask-Offload")
    distributed.utils._offload_executor = fresh
    try:
        yield
    finally:
        distributed.utils._offload_executor = before
        fresh.shutdown(wait=False)


_fresh_offload_thread = Loan(_replacing_offload_thread)


def _ignore_unread_timers(client: Client) -> None:
    """Keep the event loop of a client of our own from logging time-outs that nobody has read.

    A stream that closes just as its timer expires leaves one, and asyncio would log it when the garbage is collected.
    """

    def report(loop: asyncio.AbstractEventLoop, context: dict[str, object]) -> None:
        if not ("future" in context and isinstance(context.get("exception"), TimeoutError)):
            loop.default_exception_handler(context)

    async def install() -> None:
        asyncio.get_running_loop().set_exception_handler(report)

    client.sync(install)


def choose_cores(near: set[int], allowed: set[int], wanted: int) -> set[int]:
    """Return the allowed cores near a worker's GPU if the node's `wanted` threads fit on them, or else all allowed.

    Dask-CUDA takes the nearest cores whoever owns them, and a SLURM job may hold only one of those, or none.
    """
    return near & allowed if len(near & allowed) >= wanted else allowed


class _ChildProcess(WorkerPlugin):
    """Sets up a worker of our own, which shares the driver's terminal and its allowance of cores."""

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
            os.sched_setaffinity(0, choose_cores(os.sched_getaffinity(0), self._cores, self._threads_in_all))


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
def _hiding_main_script() -> Iterator[None]:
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
        _hiding_main_script(),
        contextlib.ExitStack() as stack,
    ):
        stack.callback(setattr, nvml, "NVML_STATE", nvml.NVML_STATE)  # Dask would keep its monitor off for good
        yield


_cluster_settings = Loan(_changing_settings)


def _start_on_gpus(devices: list[str], threads: int) -> LocalCluster:
    cluster, with_dask_cuda = None, is_installed("dask_cuda")
    options: dict[str, Any]
    try:
        if with_dask_cuda:
            from dask_cuda import LocalCUDACluster as Cluster

            # There is no spilling: tasks return little, and the caches are ours.
            options = {"CUDA_VISIBLE_DEVICES": ",".join(devices), "device_memory_limit": None, "data": {}}
            options["preload"] = [START_NVML]
        else:
            (device,) = devices
            Cluster, options = LocalCluster, {"n_workers": 1, "env": {"CUDA_VISIBLE_DEVICES": device}}
        # The object is made first, so that its scheduler can be closed if the constructor fails at a worker.
        cluster = Cluster.__new__(Cluster)
        cluster.__init__(threads_per_worker=threads, security=Security.temporary(), **options, **LOOPBACK)
    except Exception as error:
        if cluster is not None:
            clean_up_within(SHUTDOWN_SECONDS, cluster.close)
        diagnosis = (
            f"{'Dask-CUDA' if with_dask_cuda else 'Dask'} did not start on the devices {', '.join(devices)} "
            f"({type(error).__name__}: {error})"
        )
        raise device_error(ConcapError, diagnosis, "Run `concap doctor`, or use --device cpu.") from error
    return cluster


@contextlib.contextmanager
def cuda_cluster(devices: list[str], threads: int = 2) -> Iterator[Client]:
    """Start one worker process for each device, which it sees as device 0. More than one needs Dask-CUDA.

    A Dask port runs any code that it is sent, and every user of a node can reach its loopback. So the cluster speaks
    TLS, with keys that are made for it and that only our own client has.

    A worker that gets no CUDA context only logs it, and starts all the same. Its first job then fails.
    """
    with _cluster_settings, _fresh_offload_thread, contextlib.ExitStack() as stack:
        cluster = _start_on_gpus(devices, threads)
        stack.callback(clean_up_within, SHUTDOWN_SECONDS, cluster.close)
        client = Client(cluster, set_as_default=False, direct_to_workers=True)
        stack.callback(clean_up_within, SHUTDOWN_SECONDS, client.close)
        _ignore_unread_timers(client)
        client.register_plugin(_ChildProcess(threads * len(devices)))
        yield client


@contextlib.contextmanager
def _dropping_logs(logger: str, *phrases: str) -> Iterator[None]:
    """Drop the logger's messages that hold one of the phrases. A logged exception is known by its type's name."""

    def keep(record: logging.LogRecord) -> bool:
        return not any(phrase in repr(record.msg) for phrase in phrases)

    logging.getLogger(logger).addFilter(keep)
    try:
        yield
    finally:
        logging.getLogger(logger).removeFilter(keep)


def _find_address(scheduler: str) -> str:
    """Return the address that `--scheduler` means. Dask would wait for ever on a scheduler file that is missing."""
    path = Path(scheduler).expanduser()
    if not path.is_file():
        if ":" not in scheduler or scheduler.endswith(".json"):
            raise InputError(
                f"--scheduler {scheduler} is neither an address such as tcp://host:8786 nor a scheduler file."
            )
        return scheduler
    try:
        return str(json.loads(path.read_bytes())["address"])
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(
            f"{scheduler} holds no scheduler's address. Give the file that `dask scheduler --scheduler-file` writes."
        ) from None


def _connect(address: str) -> Client:
    """Connect to the user's scheduler, with the TLS keys that Dask's configuration names."""
    advice = "Set DASK_CONFIG to the file that names the cluster's keys, as docs/clusters.md shows."
    try:
        keys = Security().get_connection_args("client")
    except OSError as error:
        raise InputError(f"The TLS keys in Dask's configuration cannot be read ({error}). {advice}") from None
    if address.startswith("tls://") and keys["ssl_context"] is None:
        raise InputError(f"The Dask scheduler at {address} needs TLS keys, and this process has none. {advice}")
    try:
        return Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (CommClosedError, RuntimeError) as error:  # the second is Dask's refusal to connect without encryption
        raise InputError(
            f"The connection to {address} was refused ({error}). A cluster with TLS needs an address that begins "
            f"with tls://, and its own keys. {advice}"
        ) from None
    except (OSError, ValueError) as error:
        raise InputError(f"No Dask scheduler answers at {address} ({error}). Check that it is running.") from None


def _remove_abandoned_jobs(client: Client) -> None:
    """Remove the jobs that killed drivers have left on the workers, with all that they had cached."""

    # A closure travels by value, so the scheduler needs no copy of this package.
    def abandoned(dask_scheduler: Scheduler) -> list[str]:
        ours = [name for name in dask_scheduler.worker_plugins if name.startswith("concap/")]
        return [name for name in ours if name.split("/")[1] not in dask_scheduler.clients]

    def remove() -> None:
        for name in client.run_on_scheduler(abandoned):
            client.unregister_worker_plugin(name)

    with contextlib.suppress(KeyError, ValueError, OSError):  # another driver was quicker, or the scheduler forbids it
        call_while_alive(client, remove)


@contextlib.contextmanager
def external_client(resources: Resources) -> Iterator[Client]:
    """Give a client of the user's cluster. One that we connect is closed afterwards; the user's own stays open."""
    with contextlib.ExitStack() as stack:
        client = resources.client
        if resources.scheduler is not None:
            address = _find_address(os.fspath(resources.scheduler))
            stack.enter_context(_fresh_offload_thread)
            client = _connect(address)
            # We report a lost scheduler ourselves. Dask would add the traceback of its attempt to reconnect.
            # A result that is lost with its worker is computed again, which needs no warning.
            phrases = "Failed to reconnect", "CancelledError", "gather %s keys, rescheduling"
            stack.enter_context(_dropping_logs("distributed.client", *phrases))
            stack.callback(clean_up_within, PARTING_SECONDS, client.close)
            _ignore_unread_timers(client)
        elif not isinstance(client, Client):
            raise InputError(f"client= takes a distributed.Client, not a {type(client).__name__}.")
        elif client.asynchronous or client.status != "running":
            state = "asynchronous" if client.asynchronous else client.status
            raise InputError(f"The Dask client is {state}. Give one that is connected and blocks.")
        _remove_abandoned_jobs(client)
        yield client


def survey_cluster(client: Client, resources: Resources) -> Topology:
    """Describe the cluster, or refuse it if a worker lacks this version or a GPU that was asked for."""
    ours, wanted, kernels = own_version(), resources.wanted_device, resources.kernels

    # This closure travels by value, so it also runs where this package is missing or different.
    def inspect() -> dict[str, Any]:
        try:
            version = importlib.metadata.version("concap-scale")
            if version != ours:
                return {"version": version}
            from concap_scale.cluster import node
        except ImportError:
            return {"version": None}
        report = {"version": version, "memory": node.memory_limit(), "gpu": None}
        visible = node.visible_gpus() if wanted != "cpu" else []
        usable = node.gpu_kernels(kernels) if visible else None
        if usable:
            gpu = node.describe_gpu(visible[0])
            report |= {"gpu": gpu.uuid or gpu.id, "device_memory": gpu.memory, "kernels": usable}
        return report

    async def inspect_on_a_thread() -> dict[str, Any]:  # importing torch would stall the event loop
        return await asyncio.to_thread(inspect)

    try:
        workers, reports = run_on_workers(client, inspect_on_a_thread)
    except NoWorkers:
        raise InputError("The cluster has no workers. Start some with `dask worker` or `dask cuda worker`.") from None
    gpus = []
    for address, report in reports.items():
        name = name_worker(address, workers[address])
        if isinstance(report, Exception):
            raise ConcapError(f"Worker {name} could not be checked ({report!r}). See its log.") from report
        version = report["version"]
        if version != ours:
            found = f"version {version} of" if version else "no"
            raise InputError(f"Worker {name} has {found} concap-scale, and this is {ours}. Install it on every node.")
        if wanted == "cuda" and report["gpu"] is None:
            raise InputError(
                f"--device cuda, but worker {name} has no GPU that --kernels {kernels} can use. "
                "Run `concap doctor` there."
            )
        gpus.append((workers[address]["host"], report["gpu"]) if report["gpu"] else None)
    on_gpus = _check_gpus(gpus)
    only_torch = on_gpus and all(report["kernels"] == "torch" for report in reports.values())
    sizes = [report["device_memory"] for report in reports.values() if on_gpus and report["device_memory"]]
    threads = [worker["nthreads"] for worker in workers.values()]
    available = len(workers) if on_gpus else sum(threads)
    hosts = collections.Counter(worker["host"] for worker in workers.values())
    return Topology(
        "cuda" if on_gpus else "cpu",
        min(available, resources.workers or available),
        resources.memory or min(report["memory"] for report in reports.values()),
        nodes=len(hosts),
        processes=max(hosts.values()),
        process_memory=min((w["memory_limit"] for w in workers.values() if w["memory_limit"]), default=None),
        threads_per_worker=min(threads) if on_gpus else 1,
        kernels="torch" if only_torch else kernels,
        device_memory=min(sizes, default=None),
    )


def _check_gpus(gpus: list[tuple[str, str] | None]) -> bool:
    """Return whether every worker has a GPU, given each one's host and device 0. Warn of idle or shared GPUs."""
    found = [gpu for gpu in gpus if gpu]
    if 0 < len(found) < len(gpus):
        warn(f"Running on the CPU: only {len(found)} of the {len(gpus)} workers have a GPU that they can use.")
    elif len(set(found)) < len(found):
        warn(
            f"{len(found)} workers share {len(set(found))} GPU(s), and each plans on having its own. "
            "Start them with `dask cuda worker`, or divide the memory with --device-memory."
        )
    return len(found) == len(gpus)
