"""How a job's memory, disk and time grow with N, measured on this machine. On a GPU it is also an acceptance test."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from concap_scale.benchmark import steps
from concap_scale.benchmark.fresh_process import call_afresh
from concap_scale.benchmark.results import Agreement, Benchmark, Row
from concap_scale.errors import InputError, whole_number
from concap_scale.files import Folder, delete_folder
from concap_scale.options import Options
from concap_scale.progress import OnProgress, Progress, ignore
from concap_scale.runs.control import read_control, settings_document
from concap_scale.runs.folders import folder_or_scratch
from concap_scale.runs.series import Series, named_progress
from concap_scale.settings import Inputs, Settings, settings_of, split_options
from concap_scale.store.metadata import read_document

GPU_ROUTES = [("cuda", kernels, route) for kernels in ("cupy", "torch") for route in ("implicit", "tiles")]


def bench(
    model: object = None,
    data: object = None,
    out: Folder | None = None,
    *,
    sizes: Sequence[int] | None = None,
    workers: int | Sequence[int] | None = None,
    progress: OnProgress | None = None,
    **options: Any,
) -> Benchmark:
    """Measure the memory, disk and time of `capacity` on samples of several sizes, and project the whole data set.

    Each size runs in a fresh process, so that its peak is its own. On a GPU, the smallest size is also held against
    the CPU, and each kernel against its ceiling. `options` are those of `capacity`.

    Args:
        model: As in `capacity`. Without it and `data`, a built-in network and 60,000 built-in points are taken.
        data: As in `capacity`.
        out: A folder in which the finished sizes are kept, so that the same call continues. Each run is deleted.
        sizes: The numbers of points. By default they are 4,000 to 24,000, as far as the data has them.
        workers: The cores or GPUs. With several counts, the largest size runs on each, which gives the speed-up.
        progress: A function that receives a `Progress` event whenever a block of work finishes.

    Example:
        >>> import concap_scale as cs
        >>> (row,) = cs.bench(sizes=[100], device="cpu").rows
        >>> row.n, row.dense_bytes, row.peak_bytes > 0
        (100, 80000, True)
    """
    counts = whole_numbers(workers, "--workers")
    options = {**options, "workers": max(counts, default=None)}
    with folder_or_scratch(out, split_options(options).resources) as folder:
        settings = bench_settings(Path(folder), {**options, "model": model, "data": data})
        return measure_sizes(settings, folder, progress or ignore, whole_numbers(sizes, "--sizes"), counts)


def whole_numbers(values: int | Sequence[int] | None, flag: str) -> list[int]:
    given = [values] if isinstance(values, int) else list(() if values is None else values)
    return sorted({whole_number(value, flag, 1) for value in given})


def bench_settings(folder: Path, options: Options) -> Settings:
    """Check the options. If there is no model, name the built-in one, whose files will be made in `folder`."""
    if options.get("client") is not None:
        raise InputError("A client cannot go to a fresh process. Give its scheduler's address as `scheduler`.")
    if options.get("model") is not None:
        return settings_of(options)
    inputs = split_options(options).inputs
    if inputs.data is not None or inputs.weights is not None:
        raise InputError("--data and --weights need --model. Give it too, or none of them for the built-in job.")
    return settings_of({**options, **steps.built_in_job(folder.expanduser().absolute())})


def require_same_call(folder: Path, settings: Settings) -> None:
    """Refuse a folder that holds the benchmark of another call, or of one that cannot be told from another."""
    earlier = read_control(folder)
    if "inputs" not in earlier:
        return
    now = json.loads(json.dumps(settings_document(*settings)))
    if any(earlier[part] != now[part] for part in now):
        raise InputError(f"{folder} holds a benchmark with other options. Restore them, or choose another --out.")
    if objects := Inputs.from_document(now["inputs"]).in_memory():
        raise InputError(
            f"{folder} holds a benchmark whose {objects[0]} was a Python object, which cannot be recognised again. "
            "Choose another `out`, and give files if it is to be continued."
        )


def measure_sizes(
    settings: Settings, out: Folder, report: OnProgress, sizes: list[int], workers: list[int]
) -> Benchmark:
    """Measure what the folder's index lacks. Each finding is saved there under a name, as soon as it is made."""
    series = Series("bench", out)
    assert series.folder is not None
    folder = series.folder
    require_same_call(folder, settings)
    with series.held():
        found: dict[str, Any] = read_document(folder).get("found", {})

        def find(name: str, place: Progress, step: Callable[..., object], *arguments: object) -> Any:
            """Return a step's finding, from a fresh process unless it is saved. The step may make one run."""
            run = folder / f"{name}.scratch.zarr"  # It is deleted, so it must not be named as a user's run might be.
            if name not in found:
                report(place)
                on_progress = named_progress(report, replace(place, detail=name))
                found[name] = call_afresh(step, run, *arguments, on_progress=on_progress)
                series.record_call(settings, sizes=sizes, workers=workers)
                series.record_index({"found": found})
                series.save()
            delete_folder(run)
            return found[name]

        survey = find("-".join(["survey", *map(str, sizes)]), Progress("plans", 0, 1), steps.survey, settings, sizes)
        report(Progress("plans", 1, 1))
        has_gpu = survey["machine"]["device"] == "cuda" and not settings.resources.external
        work = _list_work(settings, survey["plans"], workers, has_gpu=has_gpu)
        for done, (name, call) in enumerate(work.items()):
            find(name, Progress("sizes", done, len(work)), *call)
        series.record_index({"found": found, "is_finished": True})
        series.save()
        report(Progress("sizes", len(work), len(work)))
    largest = survey["plans"][-1]["n"]
    names = {count: _name_run(largest, count) for count in workers[:-1]}
    names |= {count: _name_run(largest) for count in workers[-1:]}
    return Benchmark(
        rows=tuple(Row.of(found[_name_run(plan["n"])], plan) for plan in survey["plans"]),
        whole_plan=survey["whole"],
        seconds_by_workers={count: sum(found[name]["seconds"].values()) for count, name in names.items()},
        machine=survey["machine"],
        agreement=tuple(Agreement(**entry) for entry in found.get("agreement", ())),
        kernels=tuple(found.get("kernels", ())),
    )


def _name_run(n: int, fewer_workers: int | None = None) -> str:
    return f"n{n}" if fewer_workers is None else f"n{n}-workers{fewer_workers}"


def _list_work(
    settings: Settings, plans: list[dict[str, Any]], workers: list[int], *, has_gpu: bool
) -> dict[str, tuple[Any, ...]]:
    """Return each step with its arguments, by name. The checks of this node's GPU come first, as the quickest."""

    def as_planned(plan: dict[str, Any], count: int | None) -> Settings:
        request = replace(settings.request, similarity=plan["similarity"])
        return steps.with_size(
            Settings(settings.inputs, request, replace(settings.resources, workers=count)), plan["n"]
        )

    work: dict[str, tuple[Any, ...]] = {}
    if has_gpu:
        work["agreement"] = steps.compare_with_cpu, steps.with_size(settings, plans[0]["n"]), GPU_ROUTES
        work["kernels"] = (steps.measure_kernels,)
    for plan in plans:
        work[_name_run(plan["n"])] = steps.measure_run, as_planned(plan, settings.resources.workers)
    for count in workers[:-1]:
        work[_name_run(plans[-1]["n"], count)] = steps.measure_run, as_planned(plans[-1], count)
    return work
