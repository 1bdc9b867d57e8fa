"""A `Device` without a GPU: NumPy for CuPy, the package's own CUDA source compiled by g++, and cuBLAS's int8
product read from its raw arguments.

It is as strict as a GPU. Host and device arrays do not mix, memory runs out, fresh memory holds rubbish, and
launches are held to CUDA's limits and to the kernels' signatures.
"""

import ctypes
import functools
import math
import re
import subprocess
import tempfile
import threading
import types
import weakref
from pathlib import Path

import numpy as np

from concap_scale.kernels.cuda.device import cuda_source

MARGIN = 256  # bytes around each allocation, which no kernel may write
RUBBISH = 0xFF  # NaN as a float
C_TYPES = {"float": np.float32, "double": np.float64, "int": np.int32, "signed char": np.int8}
ONE_KERNEL_AT_A_TIME = threading.Lock()


@functools.cache
def kernels(label_type):
    """For each kernel: the types of its arguments (None for an integer), and whether it has barriers."""
    found = {}
    pattern = r"__global__ void\s+(?:__launch_bounds__\(.*?\)\s+)?(\w+)\((.*?)\) \{(.*?)\n\}"
    for name, parameters, body in re.findall(pattern, cuda_source(label_type), re.DOTALL):
        kinds = [re.match(r"\s*(?:const )?(?:([\w ]+)\*|i64 )", p)[1] for p in parameters.split(",")]
        known = {**C_TYPES, "label_t": label_type, None: None}
        found[name] = [known[kind] for kind in kinds], "__syncthreads" in body
    return found


@functools.cache
def library(label_type):
    exports = [f"EXPORT({name}, {int(barriers)})" for name, (_, barriers) in kernels(label_type).items()]
    text = "\n".join([Path(__file__).with_name("cuda_shim.h").read_text(), cuda_source(label_type), *exports])
    # A misaligned vector access, or an index outside shared memory, stops the process.
    flags = "-std=c++17 -O1 -shared -fPIC -fno-strict-aliasing -fsanitize=alignment,bounds -fno-sanitize-recover"
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/kernels.so"
        subprocess.run(["g++", *flags.split(), "-xc++", "-", "-o", path], input=text.encode(), check=True)
        return ctypes.CDLL(path)


def plain(array):
    return np.ndarray.view(array, np.ndarray)


class DeviceArray(np.ndarray):
    """Whatever would allocate in CuPy allocates from `owner`."""

    def __array_finalize__(self, parent):
        self.owner, self.raw = getattr(parent, "owner", None), getattr(parent, "raw", None)

    def __array_ufunc__(self, ufunc, method, *inputs, out=None, **options):
        arrays = [x for x in (*inputs, *(out or ())) if isinstance(x, np.ndarray)]
        assert all(isinstance(x, DeviceArray) for x in arrays), f"{ufunc.__name__} was given a host array"
        inputs = [plain(x) if isinstance(x, np.ndarray) else x for x in inputs]
        if out:
            getattr(ufunc, method)(*inputs, out=plain(out[0]), **options)
            return out[0]
        if ufunc is np.matmul:
            return self.owner.copy(self.owner.matmul(*inputs))
        return self.owner.copy(getattr(ufunc, method)(*inputs, **options))

    def __array_function__(self, function, *_):
        raise TypeError(f"numpy.{function.__name__} was given a device array")

    def __setitem__(self, index, value):
        assert isinstance(value, DeviceArray) or np.isscalar(value), "a host array was assigned on the device"
        super().__setitem__(index, value)

    def sum(self, axis):  # NumPy keeps a reference to an array whose `reduce` raises
        return self.owner.copy(plain(self).sum(axis))

    def astype(self, dtype, order="K", copy=True):
        return self if dtype == self.dtype and not copy else self.owner.copy(plain(self).astype(dtype, order))


class EmulatedDevice:
    name = "Emulated GPU"

    def __init__(self, capacity=1 << 34):
        self.capacity = capacity
        self.hidden = 0  # bytes that `memory` calls free, but that another program has taken
        self.fail_at = None  # the number of an allocation that fails whatever its size
        self.backwards = False
        self.used = self.peak = self.allocations = self.refusals = self.downloads = self.releases = 0
        self.launched = []
        self._books = threading.RLock()
        self.xp = types.SimpleNamespace(
            **{name: getattr(np, name) for name in ("add", "exp", "dtype", "finfo", "float32", "float64", "int32")},
            clip=lambda array, low, high, out: np.clip(plain(array), low, high, out=plain(out)),
            concatenate=lambda arrays, axis: self.copy(np.concatenate([plain(array) for array in arrays], axis)),
            ones_like=lambda array: self.copy(np.ones(array.shape, array.dtype)),
            empty=self.empty,
            zeros=lambda shape, dtype: self.copy(np.zeros(shape, dtype)),
            arange=lambda n: self.copy(np.arange(n)),
        )

    def empty(self, shape, dtype):
        size = math.prod(shape) * np.dtype(dtype).itemsize
        with self._books:
            self.allocations += 1
            if self.allocations == self.fail_at or self.used + size > self.capacity - self.hidden:
                self.refusals += 1
                raise MemoryError(f"out of memory allocating {size} bytes")
            self._account(size)
        raw = np.full(size + 2 * MARGIN, RUBBISH, np.uint8)
        weakref.finalize(raw, self._account, -size)
        array = raw[MARGIN : MARGIN + size].view(dtype).reshape(shape).view(DeviceArray)
        array.owner, array.raw = self, raw
        return array

    def _account(self, size):
        with self._books:
            self.used += size
            self.peak = max(self.peak, self.used)

    def copy(self, values):
        array = self.empty(values.shape, values.dtype)
        plain(array)[...] = values
        return array

    def matmul(self, a, b):
        """As in CuPy, float16 is summed in float32 and rounded to float16."""
        assert a.dtype == b.dtype and a.dtype.kind == "f" and a.ndim == b.ndim == 2
        wide = np.promote_types(a.dtype, np.float32)
        return (a.astype(wide) @ b.astype(wide)).astype(a.dtype)

    def upload(self, array):
        return array if isinstance(array, DeviceArray) and array.flags.c_contiguous else self.copy(plain(array))

    def download(self, array):
        assert isinstance(array, DeviceArray) and array.flags.c_contiguous
        self.downloads += 1
        return plain(array).copy()

    def launch(self, kernel, label_type, grid, block, *args):
        grid, block = (*grid, 1, 1)[:3], (*block, 1, 1)[:3]
        assert min(grid + block) > 0 and grid[0] < 2**31 and max(grid[1:]) < 2**16 and math.prod(block) <= 1024
        values = []
        for arg, kind in zip(args, kernels(label_type)[kernel][0], strict=True):
            if kind is None:
                assert isinstance(arg, int | np.int64), f"{kernel} would misread a {type(arg)}"
            else:
                assert arg.dtype == kind, f"{kernel} would read {arg.dtype} as {kind}"
            values.append(arg if kind is None else self.address(arg))
        run = library(label_type)[f"run_{kernel}"]
        run.restype = ctypes.c_bool
        shape, values = (ctypes.c_uint * 6)(*grid, *block), (ctypes.c_longlong * len(values))(*values)
        with ONE_KERNEL_AT_A_TIME:
            assert run(shape, values, ctypes.c_bool(self.backwards)), f"{kernel} would hang at a barrier"
        self.launched.append(kernel)
        for raw in (arg.raw for arg in args if isinstance(arg, DeviceArray)):
            assert raw[:MARGIN].min() == raw[-MARGIN:].min() == RUBBISH, f"{kernel} wrote outside an array"

    def address(self, array):
        assert isinstance(array, DeviceArray) and array.flags.c_contiguous
        return array.ctypes.data

    def gemm_ex(self, op_a, op_b, m, n, k, alpha, a, a_type, lda, b, b_type, ldb, beta, c, c_type, ldc, *how):
        """`C = alpha op(A) op(B) + beta C`, where op(A) is m x k, op(B) is k x n and all are column-major."""

        def matrix(address, c_type, rows, columns, leading):
            assert leading >= rows
            flat = np.ctypeslib.as_array((c_type * (leading * (columns - 1) + rows)).from_address(address))
            return np.lib.stride_tricks.as_strided(flat, (rows, columns), (flat.itemsize, flat.itemsize * leading))

        assert (op_a, op_b, a_type, b_type, c_type, *how) == (1, 0, 3, 3, 10, 72, -1), "not int8 TN into int32"
        assert all(x % 16 == 0 for x in (m, n, k, a, lda, b, ldb, c, ldc)), "not aligned for tensor cores"
        assert all(0 < x < 2**31 for x in (m, n, k, lda, ldb, ldc))
        alpha, beta = (ctypes.c_int32.from_address(scalar).value for scalar in (alpha, beta))
        left, right = matrix(a, ctypes.c_int8, k, m, lda).T, matrix(b, ctypes.c_int8, k, n, ldb)
        result = matrix(c, ctypes.c_int32, m, n, ldc)
        result[...] = alpha * (left.astype(float) @ right.astype(float)) + beta * result
        self.launched.append("gemm_ex")

    def memory(self):
        return self.used, self.capacity - self.used

    def release(self):
        self.releases += 1
