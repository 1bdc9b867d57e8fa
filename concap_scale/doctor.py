"""What this node can run. It starts the workers that a run would, and has each test its kernels."""

import platform
from dataclasses import dataclass

from concap_scale.cluster import Pool, Resources, Topology, gpus, packages
from concap_scale.cluster.resources import LACKING, gpu_topology, local_topology
from concap_scale.errors import ConcapError
from concap_scale.kernels import without_advice
from concap_scale.kernels.device_backend import DeviceBackend
from concap_scale.kernels.selftest import Check, check_counts, check_products
from concap_scale.stages.jobs import Allowance, Job


@dataclass(frozen=True)
class WorkerReport:
    worker: str
    device: str
    route: str | None  # None if it cannot work
    checks: list[Check]
    error: str | None = None


@dataclass(frozen=True)
class Diagnosis:
    """`problems` keep a run from using this node in full. `install` may also be for a GPU node elsewhere."""

    versions: dict[str, str]
    cores: int
    memory: int
    driver: str | None
    driver_cuda: str | None
    gpus: list[gpus.Gpu]
    workers: list[WorkerReport]
    problems: list[str]
    install: list[str]


def _torch_on_gpu() -> Check:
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
        return backend.describe(), [*backend.checks, *([_torch_on_gpu()] if self.allowance.device == "cuda" else [])]


def examine(pool: Pool) -> list[WorkerReport]:
    device = pool.topology.device
    try:
        with pool.install(SelfTest(Allowance(device, kernels=pool.topology.kernels))) as job:
            answers = job.on_each_worker(None)
    except ConcapError as error:
        answers = {"processes": error}
    return [
        WorkerReport(worker, device, None, getattr(answer, "checks", []), without_advice(answer))
        if isinstance(answer, Exception)
        else WorkerReport(worker, device, *answer)
        for worker, answer in sorted(answers.items())
    ]


def _problems(report: WorkerReport) -> list[str]:
    who = "The CPU" if report.device == "cpu" else f"Worker {report.worker}"
    if report.error:
        return [f"{who}: {report.error}"]
    failed = [f"{who} failed the check {c.name!r}: {c.detail}" for c in report.checks if not c.passed]
    return failed or ([f"{who}: {report.route}"] if "stepped down" in str(report.route) else [])


def _torch_cuda() -> int | None:
    import torch

    return int(torch.version.cuda.partition(".")[0]) if torch.version.cuda else None


def diagnose() -> Diagnosis:
    cpu = local_topology(Resources(device="cpu"))
    found, cuda = [gpus.describe_gpu(name) for name in gpus.visible_gpus()], gpus.driver_cuda()
    versions, usable = packages.installed_versions(), packages.usable_majors(cuda, found)
    topologies, problems = [Topology("cpu", 1, cpu.memory)], []
    kernels = gpus.gpu_kernels("auto") if found else None
    if found and not usable:
        problems.append("The NVIDIA driver is too old: CUDA 12 needs version 525 or later.")
    elif kernels:
        used = len(found) if gpus.is_installed("dask_cuda") else 1
        if used < len(found):
            problems.append(f"There are {len(found)} GPUs but no Dask-CUDA, so runs use only one.")
        topologies.append(gpu_topology(used, cpu.memory, kernels))
    elif found:
        problems.append(f"There is a GPU but {LACKING['auto']}, so runs use the CPU.")
    elif gpus.installed_gpus():
        problems.append("CUDA_VISIBLE_DEVICES hides every GPU of this node, so runs use the CPU.")
    reports, on_linux = [], platform.system() == "Linux"  # Dask-CUDA runs nowhere else
    for topology in topologies:
        with Pool(Resources(), topology) as pool:
            reports += examine(pool)
    return Diagnosis(
        versions={"python": platform.python_version()} | versions,
        cores=cpu.workers,
        memory=cpu.memory,
        driver=gpus.driver_version(),
        driver_cuda=cuda and f"{cuda[0]}.{cuda[1]}",
        gpus=found,
        workers=reports,
        problems=problems + [problem for report in reports for problem in _problems(report)],
        install=packages.install_commands(usable, versions, _torch_cuda()) if usable and on_linux else [],
    )
