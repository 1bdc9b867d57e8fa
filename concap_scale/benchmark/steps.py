"""The steps of a benchmark, each of which is called in a fresh process."""

import contextlib
import platform
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from concap_scale import doctor
from concap_scale.cluster import node
from concap_scale.errors import ConcapError, InputError
from concap_scale.files import delete_folder
from concap_scale.planning.advice import refuse_unless_it_fits
from concap_scale.planning.plan import Plan
from concap_scale.progress import OnProgress
from concap_scale.remarks import warn, without_warnings
from concap_scale.runs.control import ControlRecord
from concap_scale.runs.driver import Driver
from concap_scale.runs.result import Result
from concap_scale.settings import Settings
from concap_scale.stages import open_store
from concap_scale.store.lease import has_lease

BUILT_IN = "concap_scale.benchmark.built_in:network"
SIZES = (4000, 8000, 16_000, 24_000)
WARMING_POINTS = 700  # enough for Lanczos and every part, so that their kernels are compiled before anything is timed
COMPARED_ROWS = 2048
NEAR_TIES = 1e-3  # the share of the labels that two devices may round differently, at kinks too


def built_in_job(folder: Path) -> dict[str, object]:
    return {"model": BUILT_IN, "weights": folder / "network.safetensors", "data": folder / "points.npy"}


def with_size(settings: Settings, n: int) -> Settings:
    """Take n points at random, or the first n if the user has given a limit."""
    option = "samples" if settings.inputs.limit is None else "limit"
    return settings._replace(inputs=replace(settings.inputs, **{option: n}))


def _plan(settings: Settings, folder: Path) -> Plan:
    with Driver(*settings) as driver:
        return driver.forecast(folder)


def _run(folder: Path, settings: Settings, on_progress: OnProgress, *, is_timed: bool = False) -> Result:
    """Make or continue a run. Its doubts are about a value that nobody will use, so they are not shown."""
    with without_warnings(), Driver(*settings, on_progress) as driver:
        if is_timed:
            driver.use_every_worker()
        return driver.complete(driver.open(folder))


def survey(folder: Path, settings: Settings, sizes: Sequence[int], on_progress: OnProgress) -> dict[str, Any]:
    """Plan every size and the whole data set, refuse a size that does not fit, and warm the kernels."""
    own = built_in_job(folder.parent)
    if all(str(getattr(settings.inputs, name)) == str(value) for name, value in own.items()):
        from concap_scale.benchmark.built_in import write_job

        write_job(Path(settings.inputs.weights), Path(settings.inputs.data))
    delete_folder(folder)
    whole = _plan(settings, folder)
    if (settings.resources.workers or 0) > whole.topology.workers:
        raise InputError(f"--workers asks for more than the {whole.topology.workers} that there are. Give fewer.")
    sizes = _choose_sizes(sizes, whole.problem.n_concepts)
    with without_warnings():
        plans = [_plan(with_size(settings, n), folder) for n in sizes]
    for plan in plans:
        refuse_unless_it_fits(plan, folder)
    warming = settings._replace(request=replace(settings.request, solver="lanczos", tol=0.05, similarity="implicit"))
    _run(folder, with_size(warming, min(WARMING_POINTS, *sizes)), on_progress)
    return {"machine": _describe_machine(whole), "plans": list(map(_figures, plans)), "whole": _figures(whole)}


def _choose_sizes(given: Sequence[int], n_all: int) -> Sequence[int]:
    if given and max(given) > n_all:
        raise InputError(f"--sizes asks for {max(given):,} points, and the data has {n_all:,}. Give smaller sizes.")
    if given:
        return given
    if n_all < SIZES[1]:
        return sorted({max(1, n_all // 4), max(1, n_all // 2), n_all})
    return [n for n in SIZES if n <= n_all]


def _figures(plan: Plan) -> dict[str, Any]:
    return {
        "n": plan.problem.n_concepts,
        "similarity": plan.route,
        "peak_bytes": plan.peak_memory,
        "peak_device_bytes": plan.peak_device_memory,
        "disk_bytes": plan.disk,
        "seconds": {name: stage.seconds for name, stage in plan.stages.items()},
    }


def _describe_machine(plan: Plan) -> dict[str, Any]:
    """Describe the machine and the job's sizes, with no name of a host, a file or a device's own."""
    topology, problem, processor = plan.topology, plan.problem, platform.machine()
    with contextlib.suppress(OSError, IndexError):
        processor = Path("/proc/cpuinfo").read_text().split("model name")[1].splitlines()[0].strip("\t: ")
    on_gpu = topology.device == "cuda"
    return {
        "processor": processor,
        "gpus": [node.describe_gpu(name).name for name in node.visible_gpus()] if on_gpu else [],
        "driver": node.driver_version(),
        "device": topology.device,
        "workers": topology.workers,
        "memory": topology.memory,
        "n_outputs": problem.n_outputs,
        "n_features": problem.n_features,
        "parameter_bytes": problem.parameter_bytes,
        "versions": doctor.find_versions(),
    }


def measure_run(folder: Path, settings: Settings, on_progress: OnProgress) -> dict[str, Any]:
    """Run one size, and return what the run has recorded of itself."""
    if has_lease(folder / "control"):  # A run that was killed has not recorded its last stage's time.
        delete_folder(folder)
    result = _run(folder, settings, on_progress, is_timed=True)
    control = ControlRecord(open_store(folder))
    return {
        "n": result.n_concepts,
        "solver": result.solver,
        "similarity": control.route,
        "disk_bytes": sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()),
        "seconds": control.seconds,
        "peaks": control.peaks,
        "planned_peaks": control.planned_peaks,
    }


def compare_with_cpu(
    folder: Path, settings: Settings, routes: Sequence[tuple[str, str, str]], on_progress: OnProgress
) -> list[dict[str, Any]]:
    """Run one size on the CPU, and then by each device, kernels and route to the similarity. Say how they differ."""

    def run(device: str, kernels: str, route: str) -> tuple[Result, np.ndarray]:
        delete_folder(folder)
        request = replace(settings.request, similarity=route, context=False)
        resources = replace(settings.resources, device=device, kernels=kernels, workers=None, scheduler=None)
        result = _run(folder, Settings(settings.inputs, request, resources), on_progress)
        return result, open_store(folder).array("labels").read(slice(COMPARED_ROWS))

    (expected, expected_labels), found = run("cpu", "numba", "implicit"), []
    for device, kernels, route in routes:
        if kernels == "cupy" and not node.is_installed("cupy"):
            continue
        entry: dict[str, Any] = {"kernels": kernels, "similarity": route, "passed": False}
        try:
            result, labels = run(device, kernels, route)
        except ConcapError as error:
            warn(f"With --kernels {kernels} and --similarity {route}: {error}")
            entry["error"] = type(error).__name__  # The text may hold a path, and the file is made to be shared.
        else:
            apart, differing = abs(result.bits - expected.bits), float(np.mean(labels != expected_labels))
            allowed = result.spectrum.entropy.half_width + expected.spectrum.entropy.half_width + settings.request.tol
            entry |= {"bits_apart": apart, "labels_differing": differing}
            entry["passed"] = apart <= allowed and differing <= NEAR_TIES
        found.append(entry)
    return found


def measure_kernels(folder: Path, on_progress: OnProgress) -> list[dict[str, Any]]:
    """Time the kernels of each backend that starts on the first GPU. `compare_with_cpu` reports one that does not."""
    from concap_scale.benchmark.ceilings import measure_backend
    from concap_scale.kernels import BACKENDS, get_backend

    found = []
    for kernels in BACKENDS["cuda"]:
        with contextlib.suppress(ConcapError):
            found += [{"kernels": kernels} | row for row in measure_backend(get_backend("cuda", None, kernels), "cuda")]
    return found
