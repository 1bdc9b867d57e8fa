"""The arithmetic of all three stages, behind one protocol. Arrays in, arrays out."""

import functools
import importlib

from concap_scale.kernels.backend import Array, Backend, Packed, Tile, label_bits, label_dtype
from concap_scale.kernels.costs import Costs

__all__ = ["Array", "Backend", "Costs", "Packed", "Tile", "costs_of", "get_backend", "label_bits", "label_dtype"]

# Each package has `create(device_memory)`, which makes its backend, and `COSTS`, from which runs on it are planned.
BACKENDS = {"cpu": "concap_scale.kernels.cpu", "cuda": "concap_scale.kernels.cuda"}


@functools.cache
def get_backend(name: str, device_memory: int | None = None) -> Backend:
    """This process's instance of a backend. There is no falling back from one to another."""
    return importlib.import_module(BACKENDS[name]).create(device_memory)


def costs_of(name: str) -> Costs:
    """What a backend costs. Asking needs no device."""
    return importlib.import_module(BACKENDS[name]).COSTS
