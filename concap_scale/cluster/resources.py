"""What the user allows, and what the machine has."""

import contextlib
import functools
import importlib.metadata
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from concap_scale.cluster.gpus import describe_gpu, gpu_kernels, is_installed, visible_gpus
from concap_scale.errors import InputError
from concap_scale.remarks import warn
from concap_scale.settings import Resources

THREADS_PER_GPU = 6  # decoding or writing a label takes a core about five times as long as an H100 needs for it
DRIVER_CORES = 2  # beside the GPU workers' threads, for the scheduler and the solver
INSTALL_CUDA = "`concap doctor` prints the command that installs what is missing"
LACKING = {
    "auto": "no CuPy, and this PyTorch cannot use it",
    "cupy": "no CuPy",
    "torch": "this PyTorch cannot use it",
}


@dataclass(frozen=True)
class Topology:
    """The workers, as the planner needs to know them."""

    device: str  # "cpu" or "cuda"
    workers: int  # cores or GPUs in all
    memory: int  # budget on one node
    nodes: int = 1
    processes: int = 0  # worker processes on the fullest node; 0 when they are threads of the driver
    process_memory: int | None = None  # the limit at which Dask pauses a worker process
    threads_per_worker: int = 1
    kernels: str = "auto"  # as in --kernels
    device_memory: int | None = None  # the bytes of the smallest GPU, where that is known

    @property
    def slots(self) -> int:
        return self.workers * self.threads_per_worker


def _cgroup_limits() -> list[int]:
    """Memory limits of this process's control groups and their parents. SLURM and containers set them."""
    limits = []
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            root, name = ("memory", "memory.limit_in_bytes") if "memory" in controllers else ("", "memory.max")
            for folder in (Path(group), *Path(group).parents):
                with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                    limits.append(int(Path("/sys/fs/cgroup", root, *folder.parts[1:], name).read_text()))
    return limits


def memory_limit() -> int:
    """The default budget: most of what is free on this node, and of what its control groups allow."""
    free = psutil.virtual_memory().available + psutil.Process().memory_info().rss
    return int(0.8 * min([free, *_cgroup_limits()]))


def available_cores() -> int:
    """Within this process's affinity and control groups."""
    from dask.system import CPU_COUNT

    return int(CPU_COUNT)


@functools.cache
def own_version() -> str:
    return importlib.metadata.version("concap-scale")


def local_topology(resources: Resources) -> Topology:
    """This node's GPUs if they can be used and are not ruled out, or else its cores."""
    memory, wanted = resources.memory or memory_limit(), resources.wanted_device
    gpus = visible_gpus()[: resources.workers] if wanted != "cpu" else []
    kernels = gpu_kernels(resources.kernels) if gpus else None
    if kernels:
        if len(gpus) > 1 and not is_installed("dask_cuda"):
            message = f"Running on one of the {len(gpus)} GPUs: the others need Dask-CUDA. {INSTALL_CUDA}."
            warn(message)
            gpus = gpus[:1]
        sizes = filter(None, [describe_gpu(gpu).memory for gpu in gpus])
        topology = gpu_topology(len(gpus), memory, kernels, available_cores())
        return replace(topology, device_memory=min(sizes, default=None))
    lacking = f"there is a GPU, but {LACKING.get(resources.kernels)}. {INSTALL_CUDA}"
    if wanted == "cuda":
        flag = "--device cuda" if resources.device == "cuda" else f"--kernels {resources.kernels}"
        reason = lacking if gpus else "no GPU is visible; see `concap doctor`"
        raise InputError(f"{flag} cannot run here: {reason}. Leave it out to run on the processor.")
    if gpus:
        warn(f"Running on the CPU: {lacking}.")
    return Topology("cpu", resources.workers or available_cores(), memory, kernels=resources.kernels)


def gpu_topology(gpus: int, memory: int, kernels: str = "auto", cores: int | None = None) -> Topology:
    """One process for each GPU. Given the node's `cores`, it has no more threads than they can run."""
    threads = THREADS_PER_GPU if cores is None else max(2, min(THREADS_PER_GPU, (cores - DRIVER_CORES) // gpus))
    return Topology("cuda", gpus, memory, processes=gpus, threads_per_worker=threads, kernels=kernels)
