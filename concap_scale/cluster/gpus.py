"""This node's GPUs, from NVML alone: touching CUDA before the workers start could put them all on GPU 0.

NVML comes with the driver and is called directly, so that a GPU is noticed when no package for it is installed.
"""

import ctypes
import functools
import importlib.util
import itertools
import os
from dataclasses import dataclass
from typing import Any

TEXT_BYTES = 96  # NVML's longest name, UUID or version


@dataclass(frozen=True)
class Gpu:
    """What NVML does not tell, as of a MIG instance's architecture, is None."""

    id: str  # as CUDA_VISIBLE_DEVICES names it
    uuid: str | None = None
    name: str | None = None
    memory: int | None = None
    capability: tuple[int, int] | None = None


@functools.cache
def _nvml() -> ctypes.CDLL | None:
    try:
        library = ctypes.CDLL("libnvidia-ml.so.1")
        return library if library.nvmlInitWithFlags(0) == 0 else None
    except (OSError, AttributeError):
        return None


def _call(function: str, *arguments: Any) -> bool:
    """Whether it exists and succeeded."""
    found = getattr(_nvml(), f"nvml{function}", None)
    return found is not None and found(*arguments) == 0


def _number(function: str) -> int:
    number = ctypes.c_int()
    return number.value if _call(function, ctypes.byref(number)) else 0


def _text(function: str, *arguments: Any) -> str | None:
    text = ctypes.create_string_buffer(TEXT_BYTES)
    return text.value.decode(errors="replace") if _call(function, *arguments, text, TEXT_BYTES) else None


def installed_gpus() -> int:
    """Whatever CUDA_VISIBLE_DEVICES says."""
    return _number("DeviceGetCount_v2")


def visible_gpus() -> list[str]:
    """As CUDA reads CUDA_VISIBLE_DEVICES: up to the first entry that names no device, such as -1."""
    indices = [str(index) for index in range(installed_gpus())]
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None or not indices:
        return indices
    names = (name.strip() for name in listed.split(","))
    return list(dict.fromkeys(itertools.takewhile(lambda n: n in indices or n.startswith(("GPU-", "MIG-")), names)))


def describe_gpu(name: str) -> Gpu:
    handle, major, minor = ctypes.c_void_p(), ctypes.c_int(), ctypes.c_int()
    total_free_used = (ctypes.c_ulonglong * 3)()
    by, key = ("Index_v2", int(name)) if name.isdigit() else ("UUID", name.encode())
    if not _call(f"DeviceGetHandleBy{by}", key, ctypes.byref(handle)):
        return Gpu(name)
    has_capability = _call("DeviceGetCudaComputeCapability", handle, ctypes.byref(major), ctypes.byref(minor))
    return Gpu(
        name,
        _text("DeviceGetUUID", handle),
        _text("DeviceGetName", handle),
        total_free_used[0] if _call("DeviceGetMemoryInfo", handle, total_free_used) else None,
        (major.value, minor.value) if has_capability else None,
    )


def driver_version() -> str | None:
    return _text("SystemGetDriverVersion")


def driver_cuda() -> tuple[int, int] | None:
    """The newest CUDA that the driver runs."""
    number = _number("SystemGetCudaDriverVersion")
    return (number // 1000, number % 1000 // 10) if number else None


def missing_cuda_packages() -> list[str]:
    return [name for name in ("cupy", "dask_cuda") if importlib.util.find_spec(name) is None]
