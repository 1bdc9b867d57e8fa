"""What this node can run. It starts the workers that a run would, and has each test its kernels."""

import platform
from dataclasses import dataclass

import numpy as np

from concap_scale.cluster import Pool, Resources, Topology, gpus, packages
from concap_scale.cluster.resources import gpu_topology, local_topology
from concap_scale.errors import ConcapError
from concap_scale.jobs import Allowance, Job
from concap_scale.kernels import Backend, Tile
from concap_scale.kernels.cuda import Check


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


def _exact_answers(backend: Backend) -> list[Check]:
    """Each operation on small integers, where float32 is exact. The CUDA backend has a longer test of its own."""
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 10, (37, 2101), np.uint8)
    counts = (labels[:, None] == labels).sum(axis=2)
    shapes = [(37, 64), (7, 9, 5), (7, 10), (53, 5)]
    vectors, slopes, offsets, points = (rng.integers(-2, 3, shape).astype(np.float32) for shape in shapes)
    scores = np.pad(slopes, ((0, 0), (1, 0), (0, 0))) @ points.T + offsets[:, :, None]
    rows, stripe = backend.pack_rows(labels, 10), backend.pack_stripe([labels], labels.shape, 10)
    tile = Tile(0, 0, backend.put(counts.astype(np.uint16)))
    cases = {
        "label": (backend.label(slopes, offsets, [backend.put(points)]), scores.argmax(axis=1)),
        "tiles": (backend.multiply_tiles([tile], vectors), counts @ vectors),
        "stripes": (backend.multiply_stripes([stripe], vectors), counts @ vectors),
        "count": (backend.count([(rows, rows)]), counts),
    }
    wrong = {name: (int((found != expected).sum()), expected.size) for name, (found, expected) in cases.items()}
    return [
        Check(name, not n, f"{n} of {size} wrong" if n else f"{size:,} values exact")
        for name, (n, size) in wrong.items()
    ]


def _torch_on_gpu() -> Check:
    import torch

    try:
        x = torch.arange(4.0, device="cuda", requires_grad=True)
        (gradient,) = torch.autograd.grad(x @ x, x)
        return Check("torch", gradient.tolist() == [0, 2, 4, 6], f"a gradient, with PyTorch {torch.__version__}")
    except Exception as error:  # a CPU build asserts, and an old driver or a missing architecture raises
        return Check("torch", False, f"{type(error).__name__}: {error}")


class SelfTest(Job):
    def __call__(self, _: object) -> tuple[str, list[Check]]:
        if self.allowance.device == "cpu":
            return self.backend.describe(), _exact_answers(self.backend)
        return self.backend.describe(), [*getattr(self.backend, "checks", []), _torch_on_gpu()]


def examine(pool: Pool) -> list[WorkerReport]:
    device = pool.topology.device
    try:
        with pool.install(SelfTest(Allowance(device))) as job:
            answers = job.on_each_worker(None)
    except ConcapError as error:
        answers = {"processes": error}
    return [
        WorkerReport(worker, device, None, getattr(answer, "checks", []), str(answer).partition(" Run `concap")[0])
        if isinstance(answer, Exception)
        else WorkerReport(worker, device, *answer)
        for worker, answer in sorted(answers.items())
    ]


def _problems(report: WorkerReport) -> list[str]:
    who = "The CPU" if report.device == "cpu" else f"Worker {report.worker}"
    if report.error:
        return [f"{who}: {report.error}"]
    return [f"{who} failed the check {c.name!r}: {c.detail}" for c in report.checks if not c.passed]


def _torch_cuda() -> int | None:
    import torch

    return int(torch.version.cuda.partition(".")[0]) if torch.version.cuda else None


def diagnose() -> Diagnosis:
    cpu = local_topology(Resources(device="cpu"))
    found, cuda = [gpus.describe_gpu(name) for name in gpus.visible_gpus()], gpus.driver_cuda()
    versions, usable = packages.installed_versions(), packages.usable_majors(cuda, found)
    topologies, problems = [Topology("cpu", 1, cpu.memory)], []
    if found and not usable:
        problems.append("The NVIDIA driver is too old: CUDA 12 needs version 525 or later.")
    elif found and (missing := gpus.missing_cuda_packages()):
        problems.append(f"There is a GPU but no {' or '.join(missing)}, so runs use the CPU.")
    elif found:
        topologies.append(gpu_topology(len(found), cpu.memory))
    elif hidden := gpus.installed_gpus():
        problems.append(f"CUDA_VISIBLE_DEVICES hides all {hidden} GPU(s) of this node, so runs use the CPU.")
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
