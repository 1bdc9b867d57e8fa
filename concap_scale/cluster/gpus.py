"""This node's GPUs, from NVML alone: touching CUDA before the workers start could put them all on GPU 0."""

import contextlib
import importlib.util
import itertools
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Gpu:
    """What NVML does not tell, as of a MIG instance's architecture, is None."""

    id: str  # as CUDA_VISIBLE_DEVICES names it
    uuid: str | None
    name: str | None
    memory: int | None
    capability: tuple[int, int] | None


def _ask(question: Callable[[Any], T]) -> T | None:
    with contextlib.suppress(ImportError):
        import pynvml

        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            try:
                return question(pynvml)
            finally:
                pynvml.nvmlShutdown()
    return None


def installed_gpus() -> int:
    """Whatever CUDA_VISIBLE_DEVICES says. NVML's bindings come with Dask-CUDA, so they may be missing."""
    if importlib.util.find_spec("pynvml") is None:
        return len(list(Path("/proc/driver/nvidia/gpus").glob("*")))
    return _ask(lambda nvml: nvml.nvmlDeviceGetCount()) or 0


def visible_gpus() -> list[str]:
    """As CUDA reads CUDA_VISIBLE_DEVICES: up to the first entry that names no device, such as -1."""
    indices = [str(index) for index in range(installed_gpus())]
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None or not indices:
        return indices
    names = (name.strip() for name in listed.split(","))
    return list(dict.fromkeys(itertools.takewhile(lambda n: n in indices or n.startswith(("GPU-", "MIG-")), names)))


def describe_gpu(name: str) -> Gpu:
    def ask(function: str) -> Any:
        def question(nvml: Any) -> Any:
            by_index = name.isdigit()
            handle = nvml.nvmlDeviceGetHandleByIndex(int(name)) if by_index else nvml.nvmlDeviceGetHandleByUUID(name)
            return getattr(nvml, f"nvmlDeviceGet{function}")(handle)

        return _ask(question)

    memory = ask("MemoryInfo")
    return Gpu(name, ask("UUID"), ask("Name"), memory and memory.total, ask("CudaComputeCapability"))


def driver_version() -> str | None:
    return _ask(lambda nvml: nvml.nvmlSystemGetDriverVersion())


def driver_cuda() -> tuple[int, int] | None:
    """The newest CUDA that the driver runs."""
    number = _ask(lambda nvml: nvml.nvmlSystemGetCudaDriverVersion())
    return (number // 1000, number % 1000 // 10) if number else None


def missing_cuda_packages() -> list[str]:
    return [name for name in ("cupy", "dask_cuda") if importlib.util.find_spec(name) is None]
