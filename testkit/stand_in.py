"""A GPU that does no arithmetic. It keeps the shapes of its arrays, and counts their bytes, traffic and launches.

So the GPU route can be rehearsed at full size on a CPU. CuPy's arrays are `Ghost`s, and torch's are meta tensors. What
comes back from the device is made up. Each copy in either direction costs the host one pass over its bytes.
"""

import contextlib
import math
import threading
import time
import types
import weakref
from collections import Counter
from functools import cache
from unittest import mock

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from concap_scale.cluster.in_process import Resident
from concap_scale.kernels import selftest
from concap_scale.kernels.cuda import CudaBackend
from concap_scale.kernels.torch import TorchBackend
from concap_scale.kernels.torch.device import TorchDevice, TorchWorkspace
from concap_scale.models import Model, Network
from concap_scale.models.copies import Placement
from concap_scale.stages import jobs
from concap_scale.stages.stage1_tangents import ModelJob

META = torch.device("meta")
POOL = 1 << 20  # made-up values, which are repeated


class Card:
    """The books of the device. `counts` has "launches", the bytes "up" and "down", and the stand-in's own "seconds"."""

    def __init__(self, capacity, n_classes=2):
        self.capacity, self.used, self.peak, self.counts = capacity, 0, 0, Counter()
        self._n_classes, self._lock, self._thread = n_classes, threading.RLock(), threading.local()

    def add(self, **amounts):
        with self._lock:
            self.counts.update(amounts)

    def allocate(self, owner, size, error=MemoryError):
        """Take `size` bytes for as long as `owner` lives."""
        with self._lock:
            if self.used + size > self.capacity:
                raise error(f"out of memory allocating {size:,} bytes")
            self._take(size)
        weakref.finalize(owner, self._take, -size)

    def _take(self, size):
        with self._lock:
            self.used += size
            self.peak = max(self.peak, self.used)

    def memory(self):
        return self.used, self.capacity - self.used

    @contextlib.contextmanager
    def own_time(self):
        """Book this thread's time in the block to the stand-in, once, however the blocks are nested."""
        if getattr(self._thread, "is_inside", False):
            yield
            return
        self._thread.is_inside, start = True, time.thread_time()
        try:
            yield
        finally:
            self._thread.is_inside = False
            self.add(seconds=time.thread_time() - start)

    def send(self, array):
        self.add(up=array.nbytes)
        np.array(array)  # as if to pinned memory

    def fetch(self, shape, dtype):
        array = np.empty(shape, dtype)
        self.add(down=array.nbytes)
        flat, values = array.reshape(-1), _made_up(np.dtype(dtype), self._n_classes)
        for start in range(0, flat.size, POOL):
            flat[start : start + POOL] = values[: flat.size - start]
        return array


@cache
def _made_up(dtype, n_classes):
    rng = np.random.default_rng(0)
    if dtype.kind == "b":
        return np.ones(POOL, dtype)
    return (rng.normal(size=POOL) if dtype.kind == "f" else rng.integers(n_classes, size=POOL)).astype(dtype)


class Ghost:
    """As much of a CuPy array as the backend uses. A view keeps its `base` alive, and anything else is a launch."""

    def __init__(self, card, shape, dtype, base=None):
        self.card, self.shape, self.dtype, self.base = card, tuple(shape), np.dtype(dtype), base
        self.itemsize, self.nbytes = self.dtype.itemsize, math.prod(shape) * self.dtype.itemsize
        self._outline = np.broadcast_to(0, shape)
        if base is None:
            card.allocate(self, self.nbytes)

    def _view(self, shape):
        return Ghost(self.card, shape, self.dtype, self)

    def _computed(self, shape, dtype=None):
        self.card.add(launches=1)
        return Ghost(self.card, shape, dtype or self.dtype)

    def __len__(self):
        return self.shape[0]

    def __getitem__(self, index):
        return self._view(self._outline[index].shape)

    def __setitem__(self, index, value):
        self.card.add(launches=1)

    def __iadd__(self, other):
        self.card.add(launches=1)
        return self

    def __mul__(self, other):
        return self._computed(self.shape)

    def __matmul__(self, other):
        return self._computed((len(self), other.shape[1]))

    @property
    def T(self):
        return self._view(self.shape[::-1])

    def reshape(self, *shape):
        return self._view(self._outline.reshape(*shape).shape)

    def sum(self, axis):
        return self._computed(self.shape[:axis] + self.shape[axis + 1 :])

    def astype(self, dtype, order="K", copy=True):
        return self if dtype == self.dtype and not copy else self._computed(self.shape, dtype)


class GhostDevice:
    """The `Device` of the CuPy backend."""

    name = "Stand-in GPU"

    def __init__(self, card):
        self._card, self.memory = card, card.memory
        self.xp = types.SimpleNamespace(
            float32=np.float32,
            float64=np.float64,
            empty=lambda shape, dtype: Ghost(card, shape, dtype),
            zeros=lambda shape, dtype: Ghost(card, shape, dtype),
            add=self.launch,
        )

    def upload(self, array):
        if isinstance(array, Ghost):
            return array
        self._card.send(array)
        return Ghost(self._card, array.shape, array.dtype)

    def download(self, array):
        return self._card.fetch(array.shape, array.dtype)

    def launch(self, *_, **__):
        self._card.add(launches=1)

    gemm_ex = launch

    def address(self, array):
        return 0

    def release(self):
        pass


def _outline(value):
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_outline, value)) if isinstance(value, list) else value


class MetaBooks(TorchDispatchMode):
    """Keeps the books of this thread's operations on meta tensors."""

    layouts = {}  # noqa: RUF012  # of results by their arguments, since working them out is slow

    def __init__(self, card):
        super().__init__()
        self._card = card

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, operation, _, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operation is torch.ops.aten._to_copy.default and "device" in kwargs:
            if args[0].is_meta and kwargs["device"].type == "cpu":
                return torch.from_numpy(self._card.fetch(args[0].shape, str(args[0].dtype).removeprefix("torch.")))
            if args[0].is_cpu and kwargs["device"].type == "meta":
                self._card.send(args[0].detach().numpy())
        first = args[0][0] if isinstance(args[0], list) and args[0] else args[0]
        if not (getattr(first, "is_meta", False) or kwargs.get("device") == META):
            return operation(*args, **kwargs)
        with self._card.own_time():
            if operation.is_view:
                return operation(*args, **kwargs)
            self._card.add(launches=1)
            return args[0] if operation._schema.is_mutable else self._new_results(operation, args, kwargs)

    def _new_results(self, operation, args, kwargs):
        key = operation, _outline([*args, *kwargs.values()])
        if key not in self.layouts:
            self.layouts[key] = operation(*args, **kwargs)
        like = self.layouts[key]
        return self._allocate(like) if isinstance(like, torch.Tensor) else tuple(map(self._allocate, like))

    def _allocate(self, like):
        if like is None:
            return None
        tensor = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="meta")
        self._card.allocate(tensor.untyped_storage(), tensor.nbytes, torch.OutOfMemoryError)
        return tensor


@contextlib.contextmanager
def standing_in(card, device_memory=None):
    """Make `card` the GPU of this process's jobs, and yield its CuPy backend. The model's copy there is not checked."""
    passed = selftest.Check("any", True, "not run")
    with (
        mock.patch.object(selftest, "check_products", lambda *_: []),
        mock.patch.object(selftest, "check_counts", lambda *_: passed),
    ):
        by_cupy, by_torch = CudaBackend(device_memory, device=GhostDevice(card)), TorchBackend("cpu")
    device = TorchDevice("cpu")
    device.where, device.memory = META, card.memory
    by_torch = by_torch._copy(_device=device, _limit=device_memory, max_room=by_cupy.max_room)
    get_backend, build, run, to_tensor = jobs.get_backend, Model.build, Resident.run, Network._to_tensor

    def backend(device, memory, kernels):
        if device == "cpu":
            return get_backend(device, memory, kernels)
        return by_torch if kernels == "torch" else by_cupy

    def build_there(self, where="cpu"):
        network = build(self)
        if where == "cuda":
            network.module.to("meta")
            network.placement = Placement("meta", False, lambda tensor: tensor)
            network.device, network._may_pool = network.placement.device, False
        return network

    def run_with_books(self, item):
        with MetaBooks(card):
            return run(self, item)

    def send(self, values, *args, **kwargs):
        if self.device.type == "meta":
            card.send(values)
        return to_tensor(self, values, *args, **kwargs)

    with (
        mock.patch.object(jobs, "get_backend", backend),
        mock.patch.object(Model, "build", build_there),
        mock.patch.object(torch, "autocast", lambda *_, **__: contextlib.nullcontext()),  # It refuses meta tensors.
        mock.patch.object(Resident, "run", run_with_books),
        mock.patch.object(Network, "_to_tensor", send),
        # These two only queue torch's operations, and getting each of those to `MetaBooks` is slower than a launch.
        mock.patch.object(Network, "_take_tangents", card.own_time()(Network._take_tangents)),
        mock.patch.object(TorchWorkspace, "in_slabs", card.own_time()(TorchWorkspace.in_slabs)),
        mock.patch.object(ModelJob, "_checked", lambda self, network: network),
    ):
        yield by_cupy
