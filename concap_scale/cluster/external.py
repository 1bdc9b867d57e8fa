"""A cluster that the user runs: connecting to it, and checking that it can do the job."""

import collections
import contextlib
import importlib.metadata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from distributed import Client

from concap_scale.cluster.resources import Resources, Topology
from concap_scale.errors import InputError

CONNECT_SECONDS = 20
FIRST_WORKER_SECONDS = 120


@contextlib.contextmanager
def external_client(resources: Resources) -> Iterator[Client]:
    if resources.client is not None:
        yield resources.client
        return
    where = str(resources.scheduler)
    is_file = Path(where).is_file()
    if not is_file and (":" not in where or where.endswith(".json")):
        raise InputError(f"--scheduler {where} is neither an address such as tcp://host:8786 nor a scheduler file.")
    try:
        options: dict[str, Any] = {"scheduler_file" if is_file else "address": where}
        client = Client(**options, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"No Dask scheduler answers at {where} ({error}). Check that it is running.") from None
    with contextlib.closing(client):
        yield client


def workers_of(client: Client) -> dict[str, dict[str, Any]]:
    return dict(client.sync(client.scheduler.identity, n_workers=-1)["workers"])  # type: ignore[union-attr]


def survey(client: Client, resources: Resources) -> Topology:
    """Refuses a cluster unless every worker has this version and, if it is asked for, a GPU."""

    # A closure travels by value, so it also runs where this package is missing.
    def inspect(wants_gpu: bool) -> tuple[str | None, int, bool]:
        try:
            version = importlib.metadata.version("concap-scale")
            from concap_scale.cluster.resources import memory_limit, missing_cuda_packages, visible_gpus
        except ImportError:
            return None, 0, False
        return version, memory_limit(), wants_gpu and bool(visible_gpus()) and not missing_cuda_packages()

    try:
        client.wait_for_workers(1, timeout=FIRST_WORKER_SECONDS)
    except TimeoutError:
        raise InputError("The cluster has no workers. Start some with `dask worker` or `dask cuda worker`.") from None
    reports = client.run(inspect, resources.device != "cpu")
    workers = {address: worker for address, worker in workers_of(client).items() if address in reports}
    ours = importlib.metadata.version("concap-scale")
    for address, (version, _, has_gpu) in reports.items():
        if version != ours:
            found = f"version {version} of" if version else "no"
            raise InputError(
                f"Worker {address} has {found} concap-scale, and this is {ours}. Install it on every node."
            )
        if resources.device == "cuda" and not has_gpu:
            raise InputError(f"--device cuda, but worker {address} has no GPU or no CuPy. Run `concap doctor` there.")
    on_gpus = all(has_gpu for _, _, has_gpu in reports.values())
    threads = [worker["nthreads"] for worker in workers.values()]
    available = len(workers) if on_gpus else sum(threads)
    hosts = collections.Counter(worker["host"] for worker in workers.values())
    return Topology(
        "cuda" if on_gpus else "cpu",
        min(available, resources.workers or available),
        resources.memory or min(memory for _, memory, _ in reports.values()),
        nodes=len(hosts),
        processes=max(hosts.values()),
        process_memory=min((w["memory_limit"] for w in workers.values() if w["memory_limit"]), default=None),
        threads_per_worker=min(threads) if on_gpus else 1,
    )
