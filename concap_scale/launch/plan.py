"""The plan of a job, for this machine or for the GPU node that `submit` would ask for."""

import os
from pathlib import Path
from typing import Any

from concap_scale.cluster.gpus import visible_gpus
from concap_scale.launch.submit import target_node
from concap_scale.planning.plan import Plan
from concap_scale.runs.driver import Driver
from concap_scale.settings.keywords import split
from concap_scale.store.scratch import scratch_root


def planned_folder(out: str | os.PathLike[str] | None) -> Path:
    return scratch_root() / "concap-plan.zarr" if out is None else Path(out).expanduser().absolute()


def plan(out: str | os.PathLike[str] | None = None, **options: Any) -> Plan:
    """What a run would need, even if it does not fit. With no GPU here, `device="cuda"` plans for `workers` GPUs."""
    inputs, request, resources = split(options)
    elsewhere = resources.wanted_device == "cuda" and not resources.external and not visible_gpus()
    with Driver(inputs, request, resources, topology=target_node(None, resources) if elsewhere else None) as driver:
        return driver.forecast(planned_folder(out))
