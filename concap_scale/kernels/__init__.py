"""The arithmetic of all three stages, behind one protocol. Arrays in, arrays out."""

import functools

from concap_scale.kernels.backend import Array, Backend, Packed, Tile, label_dtype

__all__ = ["Array", "Backend", "Packed", "Tile", "get_backend", "label_dtype"]


@functools.cache
def get_backend(device: str, device_memory: int | None = None) -> Backend:
    """This process's backend for `device`, "cpu" or "cuda". There is no falling back from one to the other."""
    if device == "cuda":
        from concap_scale.kernels.cuda import CudaBackend

        return CudaBackend(device_memory)
    from concap_scale.kernels.cpu import CpuBackend

    return CpuBackend()
