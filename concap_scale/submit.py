"""Queueing a run: it is checked, planned and created here, and the job only resumes it."""

import os
import sys
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from concap_scale.cluster.node import DRIVER_CORES, Topology, gpu_topology, visible_gpus
from concap_scale.cluster.slurm import SlurmJob, SlurmOptions, find_sbatch, sbatch
from concap_scale.errors import InputError, whole_number
from concap_scale.factories import parse_hub_name
from concap_scale.files import write_file
from concap_scale.options import Options, as_arguments
from concap_scale.planning.advice import refuse_unless_it_fits
from concap_scale.progress import OnProgress
from concap_scale.runs.control import ControlRecord
from concap_scale.runs.driver import Driver
from concap_scale.settings import Inputs, Resources, settings_of
from concap_scale.stages import find_store

SCRIPT = "job.sbatch"
GIB = 1 << 30
# What a job asks for, unless --workers and --memory say otherwise.
CORES = 8
MEMORY_PER_CORE = 2 * GIB
MEMORY_PER_GPU = 32 * GIB


@dataclass(frozen=True)
class Submission:
    """A queued run. After a dry run there is no job, so `job_id` and `log` are None."""

    run: Path
    script: str
    job_id: str | None = None
    log: str | None = None


def target_node(gpus: int | None, resources: Resources) -> Topology:
    """Return the share of a node that the job asks for."""
    if resources.external:
        raise InputError("A submitted job starts its own workers. Leave out --scheduler, or use `concap run`.")
    if gpus is None:
        gpus = 0 if resources.wanted_device == "cpu" else resources.workers or 1
    gpus = whole_number(gpus, "--gpus", 0)
    if resources.wanted_device == ("cpu" if gpus else "cuda"):
        other = f"--kernels {resources.kernels}" if resources.device == "auto" else f"--device {resources.device}"
        raise InputError(f"--gpus {gpus} contradicts {other}. Leave one of them out.")
    if not gpus:
        cores = resources.workers or CORES
        return Topology("cpu", cores, resources.memory or MEMORY_PER_CORE * max(2, cores), kernels=resources.kernels)
    if resources.workers not in (None, gpus):
        raise InputError(f"--workers {resources.workers} contradicts --gpus {gpus}: each GPU is one worker.")
    return gpu_topology(gpus, resources.memory or MEMORY_PER_GPU * gpus, resources.kernels)


def _with_pinned_model(inputs: Inputs, out: str | os.PathLike[str]) -> Inputs:
    """Name an `hf:` model by its commit, which the job reads from the cache. A run keeps the commit that it has."""
    name = parse_hub_name(inputs.model)
    if name is None:
        return inputs
    from concap_scale.models.hub import pin_revision

    existing = find_store(out)
    recorded = ControlRecord(existing).inputs if existing else None
    if recorded is not None and str(recorded.model).startswith(f"hf:{name}@"):
        return replace(inputs, model=recorded.model)
    return replace(inputs, model=pin_revision(name))


def submit(
    out: str | os.PathLike[str],
    slurm: SlurmOptions,
    *,
    gpus: int | None = None,
    dry_run: bool = False,
    progress: OnProgress | None = None,
    **options: object,
) -> Submission:
    """Copy a run's inputs and queue its job. `options` are those of `concap run`.

    A dry run makes the same checks, and writes nothing.
    """
    inputs, request, resources = settings_of(options)
    node = target_node(gpus, resources)
    # Never "auto": a job that was promised GPUs must fail without them.
    resources = replace(resources, device=node.device, workers=node.workers, memory=node.memory)
    if not dry_run:
        find_sbatch()
    with Driver(_with_pinned_model(inputs, out), request, resources, progress, topology=node) as driver:
        store = driver.open(out)
        if dry_run:
            refuse_unless_it_fits(driver.forecast(store.path), store.path)  # `open` plans only a new run
        else:
            driver.prepare(store)

    # Every option is spelled out, since the run remembers only what was last asked of it, by anyone.
    flags = as_arguments(asdict(request) | asdict(resources) | {"accept": list(request.accept)})
    on_gpus = node.device == "cuda"
    job = SlurmJob(
        name=store.path.name,
        command=[sys.executable, "-m", "concap_scale", "resume", str(store.path), *flags],
        folder=Path.cwd(),  # a factory may open files by relative paths
        logs=store.control,
        gpus=node.workers if on_gpus else 0,
        cores=node.slots + DRIVER_CORES if on_gpus else node.slots,
        memory=node.memory,
        options=slurm,
    )
    if dry_run:
        return Submission(store.path, job.script())
    write_file(store.control / SCRIPT, job.script().encode())
    job_id = sbatch(store.control / SCRIPT, job.arguments())
    return Submission(store.path, job.script(), job_id, job.log(job_id))


def planned_node(options: Options) -> Topology | None:
    """Return the GPU node that a job is planned for, if it asks for GPUs and there are none here, or else None."""
    resources = settings_of(options)[2]
    elsewhere = resources.wanted_device == "cuda" and not resources.external and not visible_gpus()
    return target_node(None, resources) if elsewhere else None
