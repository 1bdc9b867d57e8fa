"""Makes this process a node whose four GPUs are the strict device. Starting a cluster on it is a failure."""

import contextlib
import gc
import importlib
import io
import math
import pickle
import tempfile
import traceback
from unittest import mock

import pytest
import torch

from concap_scale.cluster import pool
from concap_scale.cluster.node import Topology
from concap_scale.cluster.pool import Pool
from concap_scale.kernels.torch.device import TorchDevice
from concap_scale.models import Model
from concap_scale.runs.preflight import CheckWorker
from tests.strict import device

GPU = device.NAME


class JobPickler(pickle.Pickler):
    """Leaves out the model, which need not be one that can be sent if the job is small."""

    def persistent_id(self, value):
        return "model" if isinstance(value, Model) else None


def install():
    device.register()
    local_topology, build, start, check = pool.local_topology, Model.build, TorchDevice.__init__, CheckWorker.__call__

    def topology(resources):
        if resources.device == "cpu":
            return local_topology(resources)
        size = min(device.state.capacity, 80 << 30)
        return Topology("cuda", 4, 64 << 30, processes=4, threads_per_worker=3, kernels="torch", device_memory=size)

    def start_on_the_device(self, kind):
        start(self, "cpu")
        if kind == "cuda":
            self.where, self.is_gpu, self.name = torch.device(GPU, 0), True, GPU

    def no_cluster(_):
        raise AssertionError("A small call started a cluster.")

    def install_if_sendable(self, job, folder=None):
        JobPickler(io.BytesIO()).dump(job)  # On a real node it goes to other processes.
        return install_job(self, job, folder)

    install_job, Pool.install = Pool.install, install_if_sendable
    pool.local_topology = topology
    Pool.client = property(no_cluster)
    Model.build = lambda self, where="cpu": build(self, GPU if where == "cuda" else where)
    CheckWorker.__call__ = mock.patch("torch.cuda.is_available", lambda: True)(check)
    TorchDevice.__init__ = start_on_the_device
    TorchDevice._pinned_like = lambda *_: None
    TorchDevice.memory = lambda _: (device.state.used, min(device.state.capacity, 80 << 30) - device.state.used)


@contextlib.contextmanager
def memory(free=math.inf):
    """Leaves `free` bytes on the device. Yields a function that gives the most that has been taken since."""
    gc.collect()
    before = device.state.peak = device.state.used
    with mock.patch.object(device.state, "capacity", before + free):
        yield lambda: device.state.peak - before


def failure_of(module, name, arguments):
    """The test's traceback, if it fails. It runs in a folder of its own."""
    device.state.dead = False
    try:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            getattr(importlib.import_module(module), name)(**arguments)
    except (Exception, pytest.fail.Exception):
        return traceback.format_exc()
    return None
