"""What this node can run, and the pip commands that would let it use its GPUs.

The doctor starts the workers that a run would, and has each of them test its kernels.
"""

import contextlib
import importlib.metadata
import platform
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from concap_scale.cluster import node
from concap_scale.cluster.node import LACKING, Gpu, Topology, gpu_topology, local_topology
from concap_scale.cluster.pool import Pool
from concap_scale.errors import ConcapError
from concap_scale.kernels import without_advice
from concap_scale.kernels.device_backend import DeviceBackend
from concap_scale.kernels.selftest import Check, check_counts, check_products
from concap_scale.settings import Resources
from concap_scale.stages.jobs import Allowance, Job

CUDA_MAJORS = (12, 13)
OLDEST_FOR_CUDA_13 = (7, 5)
# PyPI's Linux builds of PyTorch moved from CUDA 12 to CUDA 13 after 2.10.
TORCH = {12: "torch==2.10.*", 13: "torch>=2.11"}
REPORTED = ("concap-scale", "numpy", "numba", "torch", "zarr", "dask", "distributed", "dask-cuda", "cuda-bindings")


def _parse_package_name(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement)[0]


def _name_cupy(major: int) -> str:
    return f"cupy-cuda{major}x"


def find_versions() -> dict[str, str]:
    """Return the version of each relevant package that is installed. Conda's CuPy is named plain `cupy`."""
    found = {}
    for name in (*REPORTED, "cupy", *map(_name_cupy, CUDA_MAJORS)):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def _read_extra(major: int) -> list[str]:
    """Return the requirements of our extra `cuda12` or `cuda13`, to spell out: this project is on no index."""
    requirements = (line.partition(";") for line in importlib.metadata.requires("concap-scale") or [])
    return [wanted.strip() for wanted, _, marker in requirements if re.search(rf"extra == .cuda{major}.", marker)]


def find_usable_majors(driver_cuda: tuple[int, int] | None, gpus: Sequence[Gpu]) -> list[int]:
    """Return the CUDA versions that this node can run. CUDA 13 needs a recent driver and a GPU newer than the V100."""
    too_old = any(gpu.capability and gpu.capability < OLDEST_FOR_CUDA_13 for gpu in gpus)
    newest = min(driver_cuda[0] if driver_cuda else 13, 12 if too_old else 13)
    return [major for major in CUDA_MAJORS if major <= newest]


def suggest_installs(usable: Sequence[int], versions: Mapping[str, str], torch_cuda: int | None) -> list[str]:
    """Return the pip commands that bring CuPy, Dask-CUDA and PyTorch to one of the `usable` CUDA versions."""
    cupys = [major for major in CUDA_MAJORS if _name_cupy(major) in versions]
    major = next(major for major in (*cupys, torch_cuda, max(usable)) if major in usable)
    assert major is not None
    pip = [sys.executable, "-m", "pip"]
    commands, present = [], set(versions)
    if set(cupys) - {major}:  # they share their files, so removing one breaks the other
        commands.append([*pip, "uninstall", "-y", *map(_name_cupy, cupys)])
        present -= {"dask-cuda", *map(_name_cupy, cupys)}
    if "cuda-bindings" not in present:  # Dask-CUDA without its extra does not import
        present.discard("dask-cuda")
    if "cupy" in present:
        present.add(_name_cupy(major))
    wanted = [requirement for requirement in _read_extra(major) if _parse_package_name(requirement) not in present]
    if wanted:
        commands.append([*pip, "install", *wanted])
    if torch_cuda not in usable:  # pip would take a CPU build as meeting the requirement
        commands += [[*pip, "uninstall", "-y", "torch"], [*pip, "install", TORCH[major]]]
    return [shlex.join(command) for command in commands]


@dataclass(frozen=True)
class WorkerReport:
    worker: str
    device: str
    route: str | None  # None if it cannot work
    checks: list[Check]
    error: str | None = None


@dataclass(frozen=True)
class Diagnosis:
    """All that `concap doctor` prints. `problems` keep a run from using this node in full.

    Without a GPU, `install` prepares this environment for a node that has one.
    """

    versions: dict[str, str]
    cores: int
    memory: int
    driver: str | None
    driver_cuda: str | None
    gpus: list[Gpu]
    workers: list[WorkerReport]
    problems: list[str]
    install: list[str]


def _check_torch_on_gpu() -> Check:
    import torch

    try:
        x = torch.arange(4.0, device="cuda", requires_grad=True)
        (gradient,) = torch.autograd.grad(x @ x, x)
        return Check("torch", gradient.tolist() == [0, 2, 4, 6], f"a gradient, with PyTorch {torch.__version__}")
    except (AssertionError, RuntimeError) as error:  # a CPU build asserts, and an old driver raises
        return Check("torch", False, f"{type(error).__name__}: {error}")


class SelfTest(Job):
    def __call__(self, _: object) -> tuple[str, list[Check]]:
        backend = self.backend
        if not isinstance(backend, DeviceBackend):
            return backend.describe(), [*check_products(backend), check_counts(backend)]
        checks = list(backend.checks)
        if self.allowance.device == "cuda":
            checks.append(_check_torch_on_gpu())
        return backend.describe(), checks


def examine_workers(pool: Pool) -> list[WorkerReport]:
    device = pool.topology.device
    try:
        with pool.install(SelfTest(Allowance(device, kernels=pool.topology.kernels))) as job:
            answers = job.on_each_worker(None)
    except ConcapError as error:
        answers = {"processes": error}
    reports = []
    for worker, answer in sorted(answers.items()):
        if isinstance(answer, Exception):
            reports.append(WorkerReport(worker, device, None, getattr(answer, "checks", []), without_advice(answer)))
        else:
            reports.append(WorkerReport(worker, device, *answer))
    return reports


def _list_problems(report: WorkerReport) -> list[str]:
    who = "The CPU" if report.device == "cpu" else f"Worker {report.worker}"
    if report.error:
        return [f"{who}: {report.error}"]
    failed = [f"{who} failed the check {c.name!r}: {c.detail}" for c in report.checks if not c.passed]
    if not failed and "stepped down" in str(report.route):
        return [f"{who}: {report.route}"]
    return failed


def _find_torch_cuda() -> int | None:
    import torch

    return int(torch.version.cuda.partition(".")[0]) if torch.version.cuda else None


def explain_unusable_gpus(n_gpus: int, kernels: str, *, needs_model: bool) -> str | None:
    """Say what this Python lacks to use so many GPUs of another node, and how to mend it. Return None if nothing."""
    torch_cuda, has_cupy, lacking = _find_torch_cuda(), node.is_installed("cupy"), []
    if torch_cuda is None and (needs_model or kernels == "torch" or not has_cupy):
        lacking.append("a CUDA build of PyTorch")
    if kernels == "cupy" and not has_cupy:
        lacking.append("CuPy")
    advice = "--gpus 1" if not lacking else "--gpus 0 --kernels auto" if kernels == "cupy" else "--gpus 0"
    if n_gpus > 1 and not node.is_installed("dask_cuda"):
        lacking.append("Dask-CUDA")
    if not lacking:
        return None
    commands = "".join(f"\n  {command}" for command in suggest_installs(CUDA_MAJORS, find_versions(), torch_cuda))
    return (
        f"A job on {n_gpus} GPU(s) needs {' and '.join(lacking)}, which {sys.executable} lacks. "
        f"Give {advice}, or install what is missing:{commands}"
    )


def diagnose() -> Diagnosis:
    cpu = local_topology(Resources(device="cpu"))
    found, cuda = [node.describe_gpu(name) for name in node.visible_gpus()], node.driver_cuda()
    versions, usable = find_versions(), find_usable_majors(cuda, found)
    topologies, problems = [Topology("cpu", 1, cpu.memory)], []
    kernels = node.gpu_kernels("auto") if found else None
    if found and not usable:
        problems.append("The NVIDIA driver is too old: CUDA 12 needs version 525 or later.")
    elif kernels:
        used = len(found) if node.is_installed("dask_cuda") else 1
        if used < len(found):
            problems.append(f"There are {len(found)} GPUs but no Dask-CUDA, so runs use only one.")
        topologies.append(gpu_topology(used, cpu.memory, kernels))
    elif found:
        problems.append(f"There is a GPU but {LACKING['auto']}, so runs use the CPU.")
    elif node.installed_gpus():
        problems.append("CUDA_VISIBLE_DEVICES hides every GPU of this node, so runs use the CPU.")
    reports, on_linux = [], platform.system() == "Linux"  # Dask-CUDA runs nowhere else
    for topology in topologies:
        with Pool(Resources(), topology) as pool:
            reports += examine_workers(pool)
    return Diagnosis(
        versions={"python": platform.python_version()} | versions,
        cores=cpu.workers,
        memory=cpu.memory,
        driver=node.driver_version(),
        driver_cuda=cuda and f"{cuda[0]}.{cuda[1]}",
        gpus=found,
        workers=reports,
        problems=problems + [problem for report in reports for problem in _list_problems(report)],
        install=suggest_installs(usable, versions, _find_torch_cuda()) if usable and on_linux else [],
    )
