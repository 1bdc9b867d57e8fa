"""The GPU as CuPy shows it, and the CUDA source with the sizes on which it and the code that launches it must agree.

Only this file touches CuPy.
"""

import collections
import contextlib
import os
from importlib import resources
from types import ModuleType
from typing import TYPE_CHECKING, Protocol

import numpy as np
from numpy.typing import DTypeLike

from concap_scale.errors import InputError, device_error
from concap_scale.kernels import Array, ceil_div
from concap_scale.kernels.workspace import PINNED_BYTES, UPLOADS_IN_FLIGHT, DeviceMemory, Workspace

if TYPE_CHECKING:
    import cupy

THREADS = 256  # per block, where each thread works alone
GROUP = 16  # labels in one vector load; cuBLAS also wants int8 dimensions in multiples of this
TILE = 64  # rows and columns of counts in one block of `compare`
LANES = 32  # columns of the vectors that one warp carries
WINDOW = 128  # table entries that one warp of `scatter` holds in shared memory
SCATTER_WARPS = 3  # Their windows fill the 48 KiB that a block may declare.
GATHER_WARPS = 16
# float32 running sums move into float64 this often.
FLUSH_ROWS = 4096
FLUSH_CODES = 64

OPTIONS = ("--std=c++17",)
LABEL_TYPES = {np.dtype(np.uint8): "unsigned char", np.dtype(np.uint16): "unsigned short"}
FILES = ("common.cuh", "labelling.cu", "counting.cu", "implicit.cu")

Dimensions = tuple[int, ...]


def cuda_source(label_type: np.dtype) -> str:
    """Return every kernel, for labels of one type. The text includes no header, so NVRTC alone can compile it."""
    sizes = {
        "GROUP": GROUP,
        "TILE": TILE,
        "LANES": LANES,
        "WINDOW": WINDOW,
        "SCATTER_WARPS": SCATTER_WARPS,
        "GATHER_WARPS": GATHER_WARPS,
        "FLUSH_ROWS": FLUSH_ROWS,
        "FLUSH_CODES": FLUSH_CODES,
    }
    parts = [f"using label_t = {LABEL_TYPES[label_type]};"]
    parts += [f"constexpr int {name} = {size};" for name, size in sizes.items()]
    parts += [f'#line 1 "{name}"\n{resources.files(__package__).joinpath(name).read_text()}' for name in FILES]
    return "\n".join(parts)


class Device(DeviceMemory, Protocol):
    """A GPU as CuPy shows it. Whatever allocates raises `MemoryError` when the device is full."""

    xp: ModuleType

    def launch(
        self, kernel: str, label_type: np.dtype, grid: Dimensions, block: Dimensions, *args: Array | int
    ) -> None:
        """Queue a kernel of `cuda_source(label_type)`, on C-contiguous arrays and integers."""

    def address(self, array: Array) -> int: ...

    def gemm_ex(self, *args: int) -> None:
        """Queue `cublasGemmEx`, given its arguments after the handle."""


class CupyDevice:
    """CUDA device 0 and its default stream. Dask-CUDA gives each worker a different device 0."""

    def __init__(self) -> None:
        try:
            import cupy
        except ImportError as error:
            advice = "Run `concap doctor` for the command that installs it, or use --device cpu."
            diagnosis = f"The CUDA backend needs CuPy, which did not import ({error})"
            raise device_error(InputError, diagnosis, advice) from error
        if os.environ.get("CUPY_TF32", "0") != "0":  # It would round every float32 product to 11 bits.
            cupy._core.set_compute_type(np.float32, cupy._core._routines_linalg.COMPUTE_TYPE_DEFAULT)
        try:
            properties = cupy.cuda.runtime.getDeviceProperties(0)
        except RuntimeError as error:
            raise device_error(InputError, f"CuPy found no usable CUDA device ({error})") from error
        self.name = f"{properties['name'].decode()} (sm_{properties['major']}{properties['minor']})"
        self.xp: ModuleType = cupy
        self._kernels: dict[tuple[str, np.dtype], cupy.RawKernel] = {}
        self._uploads: collections.deque[cupy.cuda.Event] = collections.deque()

    def upload(self, array: Array) -> Array:
        if not isinstance(array, np.ndarray):
            return self.xp.ascontiguousarray(array)
        if array.nbytes > PINNED_BYTES:
            copy = self.xp.empty(array.shape, array.dtype)
            copy.set(np.ascontiguousarray(array))
            return copy
        # CuPy stages the copy in pinned memory and returns. A reader that outran the device would pin it all.
        copy = self.xp.asarray(array, order="C")
        self._uploads.append(self.xp.cuda.get_current_stream().record())
        if len(self._uploads) > UPLOADS_IN_FLIGHT:
            self._uploads.popleft().synchronize()
        return copy

    def download(self, array: "cupy.ndarray") -> np.ndarray:
        import cupyx

        pinned = None
        if 0 < array.nbytes <= PINNED_BYTES:
            with contextlib.suppress(MemoryError, RuntimeError):  # Pinned memory runs out early under WSL2.
                pinned = cupyx.empty_pinned(array.shape, array.dtype)
        return array.get(out=pinned)

    def launch(
        self, kernel: str, label_type: np.dtype, grid: Dimensions, block: Dimensions, *args: Array | int
    ) -> None:
        key = kernel, label_type
        if key not in self._kernels:  # CuPy compiles a source once, whichever kernel is asked for.
            self._kernels[key] = self.xp.RawKernel(cuda_source(label_type), kernel, options=OPTIONS)
        self._kernels[key](grid, block, args)

    def address(self, array: "cupy.ndarray") -> int:
        return array.data.ptr

    def gemm_ex(self, *args: int) -> None:
        from cupy_backends.cuda.libs import cublas  # This is undocumented. If it goes, the self-test steps down.

        cublas.gemmEx(self.xp.cuda.device.get_cublas_handle(), *args)  # Each thread has its own handle.

    def memory(self) -> tuple[int, int]:
        pool = self.xp.get_default_memory_pool()
        used, free = pool.used_bytes(), self.xp.cuda.runtime.memGetInfo()[0] + pool.free_bytes()
        limit = pool.get_limit()  # It comes from CUPY_GPU_MEMORY_LIMIT, and 0 means none.
        return used, min(free, limit - used) if limit else free

    def release(self) -> None:
        self.xp.get_default_memory_pool().free_all_blocks()
        self.xp.get_default_pinned_memory_pool().free_all_blocks()


class CudaWorkspace(Workspace[Device]):
    @property
    def xp(self) -> ModuleType:
        return self.device.xp

    def zeros(self, what: str, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        return self.allocate(what, lambda: self.xp.zeros(shape, dtype))

    def launch_each(self, kernel: str, label_type: np.dtype, n_threads: int, *args: Array | int) -> None:
        """Queue a kernel whose threads work alone."""
        self.device.launch(kernel, label_type, (ceil_div(n_threads, THREADS),), (THREADS,), *args)
