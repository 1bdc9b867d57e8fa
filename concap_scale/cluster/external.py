"""A cluster that the user runs: connecting to it, and checking that it can do the job."""

import asyncio
import collections
import contextlib
import importlib.metadata
import json
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from distributed import Client, Scheduler

from concap_scale.cluster.resources import Topology, own_version
from concap_scale.cluster.scheduler import (
    PARTING_SECONDS,
    Background,
    ask,
    fresh_offload_thread,
    ignore_unread_timers,
    worker_name,
    workers_of,
)
from concap_scale.errors import InputError
from concap_scale.remarks import warn
from concap_scale.settings import Resources

CONNECT_SECONDS = 20
FIRST_WORKER_SECONDS = 120


@contextlib.contextmanager
def _unlogged(logger: str, *phrases: str) -> Iterator[None]:
    """Drop the logger's messages that hold one of the phrases. A logged exception is known by its type's name."""

    def keep(record: logging.LogRecord) -> bool:
        return not any(phrase in repr(record.msg) for phrase in phrases)

    logging.getLogger(logger).addFilter(keep)
    try:
        yield
    finally:
        logging.getLogger(logger).removeFilter(keep)


def _address(scheduler: str) -> str:
    """The address that `--scheduler` means. Dask would wait for ever on a scheduler file that is missing."""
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


def _remove_abandoned_jobs(client: Client) -> None:
    """A driver that was killed leaves its job on the workers, with all that it had cached."""

    # A closure travels by value, so the scheduler needs no copy of this package.
    def abandoned(dask_scheduler: Scheduler) -> list[str]:
        ours = [name for name in dask_scheduler.worker_plugins if name.startswith("concap/")]
        return [name for name in ours if name.split("/")[1] not in dask_scheduler.clients]

    def remove() -> None:
        for name in client.run_on_scheduler(abandoned):
            client.unregister_worker_plugin(name)

    with contextlib.suppress(KeyError, ValueError, OSError):  # another driver was quicker, or the scheduler forbids it
        ask(client, remove)


@contextlib.contextmanager
def external_client(resources: Resources) -> Iterator[Client]:
    """A client of the user's cluster. One that we connect is closed afterwards, and the user's own stays open."""
    with contextlib.ExitStack() as stack:
        client = resources.client
        if resources.scheduler is not None:
            address = _address(os.fspath(resources.scheduler))
            stack.enter_context(fresh_offload_thread)
            try:
                client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
            except (OSError, ValueError) as error:
                raise InputError(
                    f"No Dask scheduler answers at {address} ({error}). Check that it is running."
                ) from None
            # We report a lost scheduler ourselves. Dask would add the traceback of its attempt to reconnect.
            # A result that is lost with its worker is computed again, which needs no warning.
            phrases = "Failed to reconnect", "CancelledError", "gather %s keys, rescheduling"
            stack.enter_context(_unlogged("distributed.client", *phrases))
            stack.callback(lambda: Background(client.close).ends_within(PARTING_SECONDS))
            ignore_unread_timers(client)
        elif not isinstance(client, Client):
            raise InputError(f"client= takes a distributed.Client, not a {type(client).__name__}.")
        elif client.asynchronous or client.status != "running":
            state = "asynchronous" if client.asynchronous else client.status
            raise InputError(f"The Dask client is {state}. Give one that is connected and blocks.")
        _remove_abandoned_jobs(client)
        yield client


def survey(client: Client, resources: Resources) -> Topology:
    """Describe the cluster, or refuse it if a worker lacks this version or a GPU that was asked for."""

    # This closure travels by value, so it also runs where this package is missing or different.
    def inspect(ours: str, wants_gpu: bool, kernels: str) -> dict[str, Any]:
        try:
            version = importlib.metadata.version("concap-scale")
            if version != ours:
                return {"version": version}
            from concap_scale.cluster import gpus, memory_limit
        except ImportError:
            return {"version": None}
        report = {"version": version, "memory": memory_limit(), "gpu": None}
        visible = gpus.visible_gpus() if wants_gpu else []
        usable = gpus.gpu_kernels(kernels) if visible else None
        if usable:
            gpu = gpus.describe_gpu(visible[0])
            report |= {"gpu": gpu.uuid or gpu.id, "device_memory": gpu.memory, "kernels": usable}
        return report

    async def inspect_on_a_thread() -> dict[str, Any]:  # importing torch would stall the event loop
        return await asyncio.to_thread(inspect, ours, wanted != "cpu", kernels)

    try:
        ask(client, lambda: client.wait_for_workers(1, timeout=FIRST_WORKER_SECONDS))
    except TimeoutError:
        raise InputError("The cluster has no workers. Start some with `dask worker` or `dask cuda worker`.") from None
    workers, ours, wanted = workers_of(client), own_version(), resources.wanted_device
    kernels = resources.kernels
    reports = ask(client, lambda: client.run(inspect_on_a_thread, workers=list(workers)))
    for address, report in reports.items():
        name = worker_name(address, workers[address])
        version = report["version"]
        if version != ours:
            found = f"version {version} of" if version else "no"
            raise InputError(f"Worker {name} has {found} concap-scale, and this is {ours}. Install it on every node.")
        if wanted == "cuda" and report["gpu"] is None:
            raise InputError(
                f"--device cuda, but worker {name} has no GPU that --kernels {resources.kernels} can use. "
                "Run `concap doctor` there."
            )
    on_gpus = _all_on_gpus([r["gpu"] and (workers[address]["host"], r["gpu"]) for address, r in reports.items()])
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
        kernels="torch" if only_torch else resources.kernels,
        device_memory=min(sizes, default=None),
    )


def _all_on_gpus(gpus: list[tuple[str, str] | None]) -> bool:
    """Whether every worker has a GPU, given each one's host and device 0. Warns of idle or shared GPUs."""
    found = [gpu for gpu in gpus if gpu]
    if 0 < len(found) < len(gpus):
        message = f"Running on the CPU: only {len(found)} of the {len(gpus)} workers have a GPU that they can use."
        warn(message)
    elif len(set(found)) < len(found):
        message = (
            f"{len(found)} workers share {len(set(found))} GPU(s), and each plans on having its own. "
            "Start them with `dask cuda worker`, or divide the memory with --device-memory."
        )
        warn(message)
    return len(found) == len(gpus)
