"""A stand-in for CuPy on a GPU that computes nothing, so that only the host's work is left. Dask preloads it.

Its arrays have shapes and no contents. The host pays what it would with a real one: a copy into pinned memory for
each upload, nothing for a download into pinned memory, and a copy for a download into any other.
"""

import collections
import importlib
import math
import sys
import types
import weakref

import numpy as np

LABELS = np.random.default_rng(0).integers(0, 10, 1 << 22, np.uint8)  # what every download of bytes holds
_free = collections.defaultdict(list)  # pinned buffers by their size and type, pooled as CuPy's are
_pinned = set()


def _fill(array):
    flat = array.reshape(-1)
    for start in range(0, len(flat), len(LABELS)):
        part = flat[start : start + len(LABELS)]
        part[:] = LABELS[: len(part)] if array.dtype == np.uint8 else 0


def empty_pinned(shape, dtype):
    pool = _free[math.prod(shape), np.dtype(dtype)]
    try:
        buffer = pool.pop()
    except IndexError:
        _fill(buffer := np.empty(math.prod(shape), dtype))
        _pinned.add(buffer.ctypes.data)
    lent = np.frombuffer(memoryview(buffer), dtype)
    weakref.finalize(lent, pool.append, buffer)
    return lent.reshape(shape)


class Array:
    data = types.SimpleNamespace(ptr=0)

    def __init__(self, shape, dtype):
        self._shadow = np.broadcast_to(np.zeros((), dtype), shape)
        self.shape, self.dtype, self.size, self.nbytes = (
            tuple(shape),
            np.dtype(dtype),
            self._shadow.size,
            self._shadow.nbytes,
        )

    def __len__(self):
        return self.shape[0]

    def __getitem__(self, index):
        return Array(self._shadow[index].shape, self.dtype)

    def __setitem__(self, index, value):
        pass

    def __matmul__(self, other):
        return Array((len(self), other.shape[1]), self.dtype)

    @property
    def T(self):
        return Array(self.shape[::-1], self.dtype)

    def reshape(self, *shape):
        return Array(self._shadow.reshape(*shape).shape, self.dtype)

    def sum(self, axis):
        return Array(np.delete(self.shape, axis).tolist(), self.dtype)

    def astype(self, dtype, **_):
        return Array(self.shape, dtype)

    def set(self, host):
        np.copyto(empty_pinned(host.shape, host.dtype), host)

    def get(self, out=None):
        out = np.empty(self.shape, self.dtype) if out is None else out
        if out.ctypes.data not in _pinned:
            _fill(out)
        return out


def asarray(host, order):
    (array := Array(host.shape, host.dtype)).set(host)
    return array


class Nothing(int):
    """Zero, whatever is asked of it: every stream, event, kernel and memory pool."""

    def __getattr__(self, _):
        return self

    def __call__(self, *_, **__):
        return self


chunk_reads = collections.Counter()  # by the name of the array


def dask_setup(worker):
    nothing, cupy, cupyx = Nothing(), types.ModuleType("cupy"), types.ModuleType("cupyx")
    runtime = types.SimpleNamespace(
        getDeviceProperties=lambda _: {"name": b"Idle GPU", "major": 9, "minor": 0},
        memGetInfo=lambda: (80 * 10**9, 80 * 10**9),
    )
    vars(cupy).update(
        dict.fromkeys(["RawKernel", "get_default_memory_pool", "get_default_pinned_memory_pool"], nothing),
        cuda=types.SimpleNamespace(runtime=runtime, get_current_stream=nothing),
        empty=Array,
        zeros=Array,
        asarray=asarray,
        ascontiguousarray=lambda array: array,
        ndarray=Array,
    )
    cupyx.empty_pinned = empty_pinned
    sys.modules.update(cupy=cupy, cupyx=cupyx)

    from concap_scale.kernels.cuda import Check
    from concap_scale.store import ChunkedArray

    importlib.import_module(Check.__module__)._judge = lambda name, _: Check(name, True, "not tried")
    read_chunk, worker.chunk_reads = ChunkedArray.read_chunk, chunk_reads

    def counted(array, *arguments, **options):
        chunk_reads[array.path.name] += 1
        return read_chunk(array, *arguments, **options)

    ChunkedArray.read_chunk = counted
