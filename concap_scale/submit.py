"""Queues a run, or a series of them, as a SLURM job, which is checked and sized on the login node."""

import math
import os
import resource
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from concap_scale.analysis.checkpoints import find_checkpoints, place_checkpoints, split_off_key
from concap_scale.analysis.studies import design_study, with_study_defaults
from concap_scale.analysis.tracking import hash_weights
from concap_scale.benchmark import bench_settings, require_same_call
from concap_scale.cluster.node import DRIVER_CORES, Topology, gpu_topology, visible_gpus
from concap_scale.cluster.queued import ATTEMPTS, RECORD, SCRIPT, UNKNOWN, JobRecord, QueuedJob, find_job
from concap_scale.cluster.slurm import WARNING_SECONDS, JobRefused, Later, SlurmJob, SlurmOptions, find_sbatch, sbatch
from concap_scale.doctor import explain_unusable_gpus
from concap_scale.errors import ConcapError, InputError, whole_number
from concap_scale.factories import parse_hub_name
from concap_scale.files import Folder, write_file
from concap_scale.options import Options, as_arguments
from concap_scale.planning.advice import refuse_unless_it_fits
from concap_scale.planning.plan import Plan
from concap_scale.progress import OnProgress
from concap_scale.remarks import warn
from concap_scale.runs.control import read_control
from concap_scale.runs.driver import QUICKLY_SCANNED_VALUES, Driver
from concap_scale.runs.folders import require_own_folder
from concap_scale.settings import Resources, settings_of, split_options
from concap_scale.stages import find_store
from concap_scale.stages.costs import is_light_model
from concap_scale.store.lease import Lease, find_driver, refusing_unwritable
from concap_scale.store.manifest import Problem
from concap_scale.store.metadata import METADATA
from concap_scale.tables import duration

GIB = 1 << 30
# The most that a job asks for, unless --workers and --memory say otherwise.
CORES = 8
MEMORY_PER_CORE = 2 * GIB
MEMORY_PER_GPU = 32 * GIB
# The margins over a plan, whose rates are only assumed.
MEMORY_MARGIN = 1.25
TIME_MARGIN = 3
SPARE_SECONDS = 1800
CHECKED_VALUES_PER_SECOND = 2e7  # as when one core decodes images


@dataclass(frozen=True)
class Queue:
    """The flags that `submit` adds to those of the command that it queues."""

    slurm: SlurmOptions
    gpus: int | None = None
    dry_run: bool = False


@dataclass(frozen=True)
class Work:
    """What a job does, and on what share of a node. Without plans, its time limit is left to the partition."""

    words: Sequence[str]  # These follow `concap`. The same words again must continue the work.
    node: Topology
    plans: Sequence[Plan] = ()  # There is one for each run.
    resuming: Sequence[str] = ()  # These replace `words` once an attempt has taken up the run.
    check_seconds: float = 0.0  # An attempt spends these on checking the data, with no checkpoint.


@dataclass(frozen=True)
class Submission:
    """A queued job. After a dry run there is none, so `job_id` and `log` are None."""

    run: Path
    script: str
    job_id: str | None = None
    log: str | None = None
    already_queued: bool = False


def target_node(gpus: int | None, resources: Resources) -> Topology:
    """Return the largest share of a node that the job may ask for."""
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


def planned_node(options: Options) -> Topology | None:
    """Return the GPU node that a job is planned for, if it asks for GPUs and there are none here, or else None."""
    resources = settings_of(options)[2]
    elsewhere = resources.wanted_device == "cuda" and not resources.external and not visible_gpus()
    return target_node(None, resources) if elsewhere else None


def _options_on(node: Topology) -> Options:
    """Return the options that hold a call to the node. A job that was promised GPUs must fail without them."""
    return {"device": node.device, "workers": node.workers, "memory": node.memory}


def _shrink_node(node: Topology, plans: Sequence[Plan], given: Resources) -> Topology:
    """Give up the memory and the cores that no stage would use, unless the user has asked for them."""
    if given.memory is None:
        # This process has opened the inputs, so its peak covers any that are loaded whole, which a plan leaves out.
        own_peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        wanted = MEMORY_MARGIN * max(plan.peak_memory for plan in plans) + own_peak
        node = replace(node, memory=min(node.memory, GIB * math.ceil(wanted / GIB)))
    at_once = max(stage.allowance.at_once for plan in plans for stage in plan.stages.values() if stage.remaining)
    if node.device == "cuda":
        return gpu_topology(node.workers, node.memory, node.kernels, at_once + DRIVER_CORES)
    return replace(node, workers=given.workers or at_once)


def _require_usable_gpus(queue: Queue, node: Topology, *, needs_model: bool) -> None:
    """Refuse GPUs that this Python could not use. `needs_model` says whether PyTorch must run on them."""
    if node.device == "cuda" and (lack := explain_unusable_gpus(node.workers, node.kernels, needs_model=needs_model)):
        if not queue.dry_run:
            raise InputError(lack)
        warn(f"The job would be refused. {lack}")


def _count_values(problem: Problem) -> int:
    """Count the values of the data, all of which are read before a run is made."""
    n_rows = problem.n_concepts + problem.n_test_points + (problem.n_points if problem.has_eval_data else 0)
    return n_rows * math.prod(problem.sample_shape)


def _with_pinned_model(options: Options, folder: Path) -> Options:
    """Name an `hf:` model by its commits, which the job reads from the cache. A folder keeps those that it has."""
    name = parse_hub_name(options.get("model"))
    if name is None:
        return options
    from concap_scale.models.hub import BASE_COMMIT, pin_revision

    recorded = str(read_control(folder).get("inputs", {}).get("model"))
    is_pinned = recorded.startswith((f"hf:{name}@", f"hf:{name}{BASE_COMMIT}"))
    return {**options, "model": recorded if is_pinned else pin_revision(name)}


def submit(out: Folder, queue: Queue, options: Options, progress: OnProgress | None = None) -> Submission:
    """Queue a run. `options` are those of `concap run`. Small inputs are copied here, and large ones by the job."""
    folder, existing = Path(out).expanduser().absolute(), find_store(out)
    given = settings_of(options).resources
    needs_model = existing is None or bool(existing.manifest.awaited_test or options.get("test_data"))
    if existing is not None:
        needs_model |= any(existing.missing(name) for name, stage in existing.stages.items() if stage.uses_model)

    def prepare(node: Topology) -> Work:
        pinned = _with_pinned_model(options, folder)
        inputs, request, resources = settings_of({**pinned, **_options_on(node)})
        with Driver(inputs, request, resources, progress, topology=node) as driver:
            plan = driver.preview(existing)
            _require_usable_gpus(queue, node, needs_model=needs_model and not is_light_model(plan.problem))
            refuse_unless_it_fits(plan, folder)
            node = _shrink_node(node, [plan], given)
            driver.resources = resources = replace(resources, **_options_on(node))
            # Every option is spelled out, since the run remembers only what was last asked of it, by anyone.
            flags = asdict(request) | asdict(resources) | {"accept": list(request.accept)}
            resuming, n_values = ["resume", str(folder), *as_arguments(flags)], _count_values(plan.problem)
            if n_values > QUICKLY_SCANNED_VALUES:
                driver.opened.remarks.settle()
                words = ["run", *as_arguments({**pinned, **flags, "out": folder})]
                return Work(words, node, [plan], resuming, n_values / CHECKED_VALUES_PER_SECOND)
            store = driver.open(folder)
            if not queue.dry_run:
                driver.prepare(store)
        return Work(resuming, node, [plan])

    return submit_work(folder, queue, options, prepare)


def _series_work(words: Sequence[str], folder: Path, queue: Queue, options: Options, plans: Sequence[Plan]) -> Work:
    """Size the job of a series, which makes its runs itself and checks the data in every attempt."""
    _require_usable_gpus(queue, plans[0].topology, needs_model=not all(is_light_model(plan.problem) for plan in plans))
    for plan in plans:
        refuse_unless_it_fits(plan, folder)
    node = _shrink_node(plans[0].topology, plans, split_options(options).resources)
    words = [*words, *as_arguments({**options, **_options_on(node), "out": folder})]
    return Work(words, node, plans, check_seconds=_count_values(plans[0].problem) / CHECKED_VALUES_PER_SECOND)


def _preview(options: Options, node: Topology) -> Plan:
    """Check the model and the data of one run of a series, and plan it."""
    with Driver(*settings_of({**options, **_options_on(node)}), topology=node) as driver:
        plan = driver.preview(None)
        driver.opened.remarks.settle()
    return plan


def submit_track(
    out: Folder, queue: Queue, options: Options, checkpoints: Sequence[str], pattern: str | None, own: Options
) -> Submission:
    """Queue `concap track`, whose `own` flags only change its output. The first checkpoint stands for them all."""
    folder = require_own_folder(out, {"checkpoints": 1})
    paths, key = split_off_key(checkpoints)
    ending = "" if key is None else f":{key}"
    words = ["track", *(f"{path}{ending}" for path in paths), *as_arguments({"pattern": pattern, **own})]

    def prepare(node: Topology) -> Work:
        pinned = _with_pinned_model(options, folder)
        varied = "model" if options.get("model") is None else "weights"

        def identify(file: Path) -> str | Path:
            return hash_weights(settings_of({**pinned, varied: f"{file}{ending}"}).inputs) or file

        files = list(place_checkpoints(paths, pattern, identify).files.values())
        plan = _preview({"keep_concepts": False, **pinned, varied: f"{files[0]}{ending}"}, node)
        return _series_work(words, folder, queue, pinned, [plan] * len(files))

    return submit_work(folder, queue, {**options, "track": words}, prepare)


def submit_study(
    out: Folder, queue: Queue, options: Options, checkpoints: Sequence[str], asked: dict[str, Any], own: Options
) -> Submission:
    """Queue `concap study`, whose `own` flags only change its output. The largest network stands for them all.

    `asked` are the arguments of `design_study`.
    """
    folder = require_own_folder(out, {"study": 1})
    paths, key = split_off_key(checkpoints)
    words = ["study", *(f"{path}:{key}" if key else str(path) for path in paths), *as_arguments({**asked, **own})]

    def prepare(node: Topology) -> Work:
        pinned = _with_pinned_model(options, folder)
        design = design_study(checkpoints, pinned, **asked)
        sizes = [path.stat().st_size for path in find_checkpoints(paths, asked["pattern"]).values()]
        largest = design.list_options(split_options(pinned).inputs.model_args)[sizes.index(max(sizes))]
        plan = _preview({**with_study_defaults(pinned), **largest}, node)
        return _series_work(words, folder, queue, pinned, [plan] * len(sizes))

    return submit_work(folder, queue, {**options, "study": words}, prepare)


def submit_layers(out: Folder, queue: Queue, options: Options, globs: list[str], own: Options) -> Submission:
    """Queue `concap layers`, whose `own` flags only change its output. Each layer is checked and planned."""
    from concap_scale.models.layers import find_layers

    folder = require_own_folder(out, {"layers": 1})
    words = ["layers", *as_arguments({"layer": globs, **own})]

    def prepare(node: Topology) -> Work:
        pinned, plans = _with_pinned_model(options, folder), []
        settings = settings_of({"keep_concepts": False, **pinned, "layer": globs[0], **_options_on(node)})
        with Driver(*settings, topology=node) as driver:
            model, rows = driver.opened.unchecked_model()
            for name in find_layers(model, globs, rows)[0]:
                driver.opened.change_model(layer=name)
                plans.append(driver.preview(None))
                driver.opened.remarks.settle()
        return _series_work(words, folder, queue, pinned, plans)

    return submit_work(folder, queue, {**options, "layers": words}, prepare)


def submit_bench(out: Folder, queue: Queue, options: Options, workers: list[int], own: Options) -> Submission:
    """Queue `concap bench` with its `own` flags. Its budget is what it measures, so the plan does not lower that."""
    folder = require_own_folder(out, {"bench": 1})
    bench_settings(folder, options)

    def prepare(node: Topology) -> Work:
        _require_usable_gpus(queue, node, needs_model=True)
        on_node = {**_with_pinned_model(options, folder), **_options_on(node)}
        require_same_call(folder, bench_settings(folder, on_node))
        flags = {**on_node, **own, "workers": tuple(workers) or node.workers, "out": folder}
        return Work(["bench", *as_arguments(flags)], node)

    return submit_work(
        folder, queue, {**options, "workers": max(workers, default=None), "bench": (workers, own)}, prepare
    )


def submit_work(folder: Path, queue: Queue, options: Options, prepare: Callable[[Topology], Work]) -> Submission:
    """Queue the work that `prepare` describes for a node, unless `folder` has a live job. A dry run writes nothing.

    `options` choose the node, and tell a repeated call from a different one.
    """
    control = folder / "control"
    resources = Resources(**{name: options[name] for name in vars(Resources()) if name in options})
    node = target_node(queue.gpus, resources)
    asked = {**options, **asdict(queue.slurm), "gpus": queue.gpus}
    texts = {name: str(value) for name, value in asked.items() if value is not None}
    if not queue.dry_run:
        find_sbatch()
        if live := _find_live_job(control, texts):
            return _describe_live_job(folder, live)
    work = prepare(node)
    job = _make_job(folder, work, _with_time_limit(queue.slurm, work))
    if queue.dry_run:
        return Submission(folder, job.script())
    with refusing_unwritable(folder), Lease(control / "job-lock"):  # Another call may have queued one meanwhile.
        if live := _find_live_job(control, texts):
            return _describe_live_job(folder, live)
        try:
            job_id, cluster = _hand_over(job, control)
        except JobRefused:
            if job.options == queue.slurm:
                raise
            job = replace(job, options=queue.slurm)  # An account or a QOS may allow less time than the partition.
            job_id, cluster = _hand_over(job, control)
        script, seconds = str(control / SCRIPT), _average_stages(work.plans)
        JobRecord(job_id, cluster, script, job.log_pattern, texts, len(work.plans), seconds).write(control)
    return Submission(folder, job.script(), job_id, job.log(job_id))


def _find_live_job(control: Path, asked: dict[str, str]) -> QueuedJob | None:
    """Return the live job that the same call has queued. Refuse a folder in which something else may be at work."""
    job, folder = find_job(control), control.parent
    if job and job.state == UNKNOWN:
        raise ConcapError(
            f"squeue did not say whether job {job.id} of {folder} has ended. Try again, or if you know that it has, "
            f"delete {control / RECORD}."
        )
    if job and job.is_live:
        if job.record.asked != asked:
            raise InputError(
                f"{folder} has job {job.id}, which is {job.state} and was submitted with other options. "
                f"Wait for it, or run `scancel {job.id}` and submit again."
            )
        return job
    if driver := find_driver(control):
        raise InputError(f"{folder} is in use by {driver}. Wait for it or stop it; `concap status` shows its progress.")
    return None


def _describe_live_job(folder: Path, job: QueuedJob) -> Submission:
    return Submission(folder, Path(job.record.script).read_text(), job.id, job.log, already_queued=True)


def _with_time_limit(slurm: SlurmOptions, work: Work) -> SlurmOptions:
    """Take the limit from the plans, unless the user has set one or the partition's is not known."""
    if not work.plans:
        return slurm
    interval = max(s.checkpoint_seconds for plan in work.plans for s in plan.stages.values() if s.remaining)
    limit: float | None = slurm.time_seconds
    if limit is None and "SBATCH_TIMELIMIT" not in os.environ and (longest := slurm.find_partition_limit()):
        planned = work.check_seconds + max(interval, sum(plan.seconds for plan in work.plans))
        limit = min(longest, TIME_MARGIN * planned + SPARE_SECONDS)
        slurm = replace(slurm, time=str(math.ceil(limit / 60)))
    if limit is not None and work.check_seconds + interval > limit - min(WARNING_SECONDS, limit / 2):
        warn(
            f"An attempt of {duration(limit)} may end before it has saved any work, which by the plan takes "
            f"{duration(work.check_seconds + interval)}. Give a longer --time, or a --partition that allows one."
        )
    return slurm


def _average_stages(plans: Sequence[Plan]) -> dict[str, float]:
    """Return the seconds for the whole of each unfinished stage, as a mean over the runs."""
    seconds: dict[str, float] = defaultdict(float)
    for plan in plans:
        for name, stage in plan.stages.items():
            if stage.remaining:
                seconds[name] += stage.seconds / stage.remaining / len(plans)
    return dict(seconds)


def _make_job(folder: Path, work: Work, slurm: SlurmOptions) -> SlurmJob:
    node, control, concap = work.node, folder / "control", [sys.executable, "-m", "concap_scale"]
    on_gpus = node.device == "cuda"
    return SlurmJob(
        name=folder.name,
        command=[*concap, *work.words],
        folder=Path.cwd(),  # a factory may open files by relative paths
        logs=control,
        gpus=node.workers if on_gpus else 0,
        cores=node.slots + DRIVER_CORES if on_gpus else node.slots,
        memory=node.memory,
        options=slurm,
        attempts=control / ATTEMPTS,
        # A driver writes the control record once it has accepted the inputs.
        later=Later(control / METADATA, control / SCRIPT, [*concap, *work.resuming]) if work.resuming else None,
    )


def _hand_over(job: SlurmJob, control: Path) -> tuple[str, str | None]:
    """Write the script in place of any earlier job's, and submit it."""
    for name in (RECORD, ATTEMPTS):
        (control / name).unlink(missing_ok=True)
    write_file(control / SCRIPT, job.script().encode())
    return sbatch(control / SCRIPT, job.arguments())
