"""The pipeline's entry points, for Python and for the command line alike."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from concap_scale.cluster.resources import gpu_topology, memory_limit, visible_gpus
from concap_scale.pipeline.driver import Driver
from concap_scale.pipeline.events import OnProgress, Progress, ignore
from concap_scale.pipeline.journal import Journal
from concap_scale.pipeline.options import refuse_leftovers, split, take
from concap_scale.pipeline.plan import Plan
from concap_scale.pipeline.result import Result
from concap_scale.pipeline.run import Run
from concap_scale.pipeline.scratch import folder_or_scratch, scratch_root
from concap_scale.store import RunStore
from concap_scale.store.verify import Fault, find_faults

Folder = str | os.PathLike[str]


def capacity(
    model: Any, data: Any, out: Folder | None = None, *, progress: OnProgress | None = None, **options: Any
) -> Result:
    """The conceptual capacity of `model` on `data`.

    `model` is a torch module, a factory or a model file, and `data` an array, a file, a Dataset or a DataLoader.
    `options` are the flags of `concap run` (`weights`, `targets`, `tol`, `memory`, ...), and `client` for a Dask
    client. With `out`, the run is kept there, and the same call continues it. `progress` receives events.
    """
    return _measure(out, progress, options | {"model": model, "data": data})


def entropy(
    *,
    labels: Any = None,
    matrix: Any = None,
    concepts: Any = None,
    out: Folder | None = None,
    progress: OnProgress | None = None,
    **options: Any,
) -> Result:
    """The capacity of an N x M label matrix, a positive semi-definite matrix, or `concepts` at `data`.

    `options` are the flags of `concap entropy`.
    """
    return _measure(out, progress, options | {"labels": labels, "matrix": matrix, "concepts": concepts})


def _measure(out: Folder | None, progress: OnProgress | None, options: dict[str, Any]) -> Result:
    inputs, request, resources = split(options)
    with folder_or_scratch(out, resources) as folder, Driver(inputs, request, resources, progress) as driver:
        result = driver.complete(driver.open(folder))
    return replace(result, path=None) if out is None else result


def resume(run: Folder, *, model: Any = None, progress: OnProgress | None = None, **options: Any) -> Result:
    """Continue a run with the options that it last had, or with others for the solver and the resources.

    `model` is for a run that was started with a model in memory and has not finished stage 1.
    """
    return _resume(RunStore.open(run), [], model, progress, options)


def _resume(
    store: RunStore, faults: list[Fault], model: Any, progress: OnProgress | None, options: dict[str, Any]
) -> Result:
    journal, options = Journal(store), dict(options)
    request, resources, inputs = take(journal.request, options), take(journal.resources, options), journal.inputs
    refuse_leftovers(options)
    if model is not None and inputs is not None:
        inputs = replace(inputs, model=model, weights=None if inputs.in_memory("weights") else inputs.weights)
    with Driver(inputs, request, resources, progress) as driver:
        return driver.complete(store, faults)


def open_run(path: Folder) -> Run:
    """A stored run, finished or not, for reading."""
    return Run(path)


def plan(out: Folder | None = None, **options: Any) -> Plan:
    """What a run would need. Where there is no GPU, `device="cuda"` projects a run on `workers` of them."""
    inputs, request, resources = split(options)
    elsewhere = resources.device == "cuda" and not resources.external and not visible_gpus()
    topology = gpu_topology(resources.workers or 1, resources.memory or memory_limit()) if elsewhere else None
    with Driver(inputs, request, resources, topology=topology) as driver:
        return driver.forecast(scratch_root() / "concap-plan.zarr" if out is None else Path(out).absolute())


def verify(run: Folder, progress: OnProgress = ignore) -> list[Fault]:
    return list(find_faults(RunStore.open(run), lambda *counts: progress(Progress(*counts))))


def repair(run: Folder, faults: list[Fault], progress: OnProgress | None = None, **options: Any) -> Result:
    return _resume(RunStore.open(run), faults, None, progress, options)
