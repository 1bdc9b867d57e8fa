"""The cores, memory and GPUs of this node, and the workers that a run gets on it.

GPUs are found through NVML alone, since touching CUDA before the workers start could put them all on GPU 0.
"""

import contextlib
import functools
import importlib.metadata
import importlib.util
import itertools
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import psutil
import pynvml

from concap_scale.errors import InputError
from concap_scale.remarks import warn
from concap_scale.settings import Resources

T = TypeVar("T")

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


@dataclass(frozen=True)
class Gpu:
    """One device. A fact that NVML does not give, such as the architecture of a MIG instance, is None."""

    id: str  # as CUDA_VISIBLE_DEVICES names it
    uuid: str | None = None
    name: str | None = None
    memory: int | None = None
    capability: tuple[int, int] | None = None


def _ask_nvml(query: Callable[..., T], *arguments: object) -> T | None:
    """Return NVML's answer, or None if there is no driver or the device does not support the query."""
    try:
        pynvml.nvmlInit()
        return query(*arguments)
    except pynvml.NVMLError:
        return None


def installed_gpus() -> int:
    """Return how many GPUs the node has, including those that CUDA_VISIBLE_DEVICES hides."""
    return _ask_nvml(pynvml.nvmlDeviceGetCount) or 0


def _complete_uuid(name: str) -> str:
    """Return the whole UUID of the one GPU or MIG instance whose UUID begins with `name`, or else `name`.

    CUDA takes the start of a UUID, but NVML and Dask-CUDA know a device only by the whole of it.
    """
    gpus = [_ask_nvml(pynvml.nvmlDeviceGetHandleByIndex, index) for index in range(installed_gpus())]
    handles = list(gpus)
    for gpu in filter(None, gpus):
        for index in range(_ask_nvml(pynvml.nvmlDeviceGetMaxMigDeviceCount, gpu) or 0):
            handles.append(_ask_nvml(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, gpu, index))
    uuids = [_ask_nvml(pynvml.nvmlDeviceGetUUID, handle) for handle in handles if handle]
    matches = [uuid for uuid in uuids if uuid and uuid.startswith(name)]
    return matches[0] if len(matches) == 1 else name


def visible_gpus() -> list[str]:
    """Return the devices that CUDA would use. It reads CUDA_VISIBLE_DEVICES up to the first entry that names none."""
    indices = [str(index) for index in range(installed_gpus())]
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None or not indices:
        return indices
    names = (name.strip() for name in listed.split(","))
    valid = itertools.takewhile(lambda name: name in indices or name.startswith(("GPU-", "MIG-")), names)
    return list(dict.fromkeys(name if name in indices else _complete_uuid(name) for name in valid))


def describe_gpu(name: str) -> Gpu:
    if name.isdigit():
        handle = _ask_nvml(pynvml.nvmlDeviceGetHandleByIndex, int(name))
    else:
        handle = _ask_nvml(pynvml.nvmlDeviceGetHandleByUUID, name)
    if handle is None:
        return Gpu(name)
    return Gpu(
        name,
        _ask_nvml(pynvml.nvmlDeviceGetUUID, handle),
        _ask_nvml(pynvml.nvmlDeviceGetName, handle),
        _ask_nvml(lambda: pynvml.nvmlDeviceGetMemoryInfo(handle).total),
        _ask_nvml(pynvml.nvmlDeviceGetCudaComputeCapability, handle),
    )


def driver_version() -> str | None:
    return _ask_nvml(pynvml.nvmlSystemGetDriverVersion)


def driver_cuda() -> tuple[int, int] | None:
    """Return the newest version of CUDA that the driver runs."""
    number = _ask_nvml(pynvml.nvmlSystemGetCudaDriverVersion)
    return (number // 1000, number % 1000 // 10) if number else None


def is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def gpu_kernels(wanted: str) -> str | None:
    """Return the --kernels that this node's GPUs would run, given the user's choice, or None if none can run."""
    if wanted != "torch" and is_installed("cupy"):
        return wanted
    if wanted == "cupy":
        return None
    import torch

    return "torch" if torch.cuda.is_available() else None  # this makes no context, and workers are spawned


def _read_cgroup_limits() -> list[int]:
    """Return the memory limits of this process's control groups and their parents, as SLURM and containers set."""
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
    """Return the default budget: most of what is free on this node and allowed by its control groups."""
    free = psutil.virtual_memory().available + psutil.Process().memory_info().rss
    return int(0.8 * min([free, *_read_cgroup_limits()]))


def available_cores() -> int:
    """Return how many cores this process's affinity and control groups allow."""
    from dask.system import CPU_COUNT

    return int(CPU_COUNT)


@functools.cache
def own_version() -> str:
    return importlib.metadata.version("concap-scale")


def local_topology(resources: Resources) -> Topology:
    """Choose this node's GPUs if they can be used and the user has not ruled them out, and otherwise its cores."""
    memory, wanted = resources.memory or memory_limit(), resources.wanted_device
    gpus = visible_gpus()[: resources.workers] if wanted != "cpu" else []
    kernels = gpu_kernels(resources.kernels) if gpus else None
    if kernels:
        if len(gpus) > 1 and not is_installed("dask_cuda"):
            warn(f"Running on one of the {len(gpus)} GPUs: the others need Dask-CUDA. {INSTALL_CUDA}.")
            gpus = gpus[:1]
        sizes = filter(None, [describe_gpu(gpu).memory for gpu in gpus])
        topology = gpu_topology(len(gpus), memory, kernels, available_cores())
        return replace(topology, device_memory=min(sizes, default=None))
    lacking = f"there is a GPU, but {LACKING.get(resources.kernels)}. {INSTALL_CUDA}"
    if wanted == "cuda":
        flag = "--device cuda" if resources.device == "cuda" else f"--kernels {resources.kernels}"
        reason = lacking if gpus else "no GPU is visible; see `concap doctor`"
        # The flag may be one that the run remembers, so leaving it out would not help.
        advice = "--device cpu --kernels auto" if resources.kernels == "cupy" else "--device cpu"
        raise InputError(f"{flag} cannot run here: {reason}. Give {advice} to run on the processor.")
    if gpus:
        warn(f"Running on the CPU: {lacking}.")
    return Topology("cpu", resources.workers or available_cores(), memory, kernels=resources.kernels)


def gpu_topology(gpus: int, memory: int, kernels: str = "auto", cores: int | None = None) -> Topology:
    """Describe a node with one process for each GPU, and no more threads than its `cores` can run, if given."""
    threads = THREADS_PER_GPU if cores is None else max(2, min(THREADS_PER_GPU, (cores - DRIVER_CORES) // gpus))
    return Topology("cuda", gpus, memory, processes=gpus, threads_per_worker=threads, kernels=kernels)
