"""What the user allows, and what the machine has."""

import contextlib
import functools
import importlib.metadata
import warnings
from dataclasses import dataclass
from pathlib import Path

import psutil

from concap_scale.cluster.gpus import missing_cuda_packages, visible_gpus
from concap_scale.errors import ConcapWarning, InputError
from concap_scale.settings.resources import Resources

THREADS_PER_GPU = 2  # one reads or writes while the other computes
INSTALL_CUDA = "`concap doctor` prints the command that installs them"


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
    memory = resources.memory or memory_limit()
    gpus = visible_gpus() if resources.device != "cpu" else []
    missing = " and ".join(missing_cuda_packages()) if gpus else ""
    if gpus and not missing:
        return gpu_topology(min(len(gpus), resources.workers or len(gpus)), memory)
    if resources.device == "cuda":
        reason = f"{missing} not installed; {INSTALL_CUDA}" if gpus else "no GPU is visible; see `concap doctor`"
        raise InputError(f"--device cuda cannot run here: {reason}. Use --device cpu to run on the processor.")
    if gpus:
        warnings.warn(f"Running on the CPU: there is a GPU, but no {missing}; {INSTALL_CUDA}.", ConcapWarning, 2)
    return Topology("cpu", resources.workers or available_cores(), memory)


def gpu_topology(gpus: int, memory: int) -> Topology:
    return Topology("cuda", gpus, memory, processes=gpus, threads_per_worker=THREADS_PER_GPU)
