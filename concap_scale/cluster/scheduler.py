"""What the driver asks of a Dask scheduler, whoever started it."""

from typing import Any

PATIENCE_SECONDS = 600.0  # how long a run waits for a worker to come back while none is at work


def workers_of(client: Any) -> dict[str, dict[str, Any]]:
    """Every worker's facts, by its address. `Client.scheduler_info` would list only the first five."""
    return dict(client.sync(client.scheduler.identity, n_workers=-1)["workers"])


def worker_name(address: str, worker: dict[str, Any]) -> str:
    """How messages name a worker. Dask-CUDA names a local one after its GPU, and others go by their address."""
    return address if worker["name"] == address else f"{worker['name']} at {address}"
