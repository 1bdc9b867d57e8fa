"""One small problem for every kind of cluster, and ways to look at processes."""

import copy
import ipaddress
import logging
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import pytest
import threadpoolctl

import concap_scale as cs
from concap_scale.cluster.node import installed_gpus

ROUTES = ("tiles", "implicit")
# The budget sets the block sizes, and float32 results change with those.
OPTIONS = {"solver": "lanczos", "tol": 0.01, "memory": "8GB"}
ODD_NAME = "a b'c\"d $HOME `id` %j #1"
NETWORK = """
import torch
from torch import nn

def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 10))
"""

without_a_gpu = pytest.mark.skipif(installed_gpus() > 0, reason="this machine has a GPU")


@dataclass(frozen=True)
class Problem:
    model: str
    data: Path
    folder: Path

    def run(self, out, route="tiles", **options):
        return cs.capacity(self.model, self.data, out, similarity=route, **OPTIONS | options)

    def arguments(self, out):
        return ["--model", self.model, "--data", str(self.data), "--out", str(out)]


def assert_same_run(found, expected):
    assert found.bits == pytest.approx(expected.bits, abs=1e-6) and found.solver == "lanczos"
    ours, theirs = cs.open_run(found.path), cs.open_run(expected.path)
    route = theirs.status()["similarity"]
    assert ours.status()["similarity"] == route
    for name in ["labels", "similarity"] if route == "tiles" else ["labels"]:
        np.testing.assert_array_equal(ours.array(name)[:], theirs.array(name)[:])


def listeners(*processes):
    """The addresses on which these processes and their children accept connections."""
    family = [member for process in processes for member in (process, *process.children(recursive=True))]
    sockets = [socket for process in family if process.status() != "zombie" for socket in process.net_connections()]
    return {socket.laddr for socket in sockets if socket.status == psutil.CONN_LISTEN}


def settings():
    """Everything of this process that a call may borrow, and must give back."""
    import dask
    import distributed
    import torch

    return {
        "environment": {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"},
        "dask": copy.deepcopy(dask.config.config),
        "logging": [handler.level for handler in logging.getLogger("distributed").handlers],
        "log filters": [logging.getLogger(name).filters[:] for name in ("asyncio", "distributed.worker")],
        "offloading": distributed.utils._offload_executor,
        "blas": {library["filepath"]: library["num_threads"] for library in threadpoolctl.threadpool_info()},
        "torch": (torch.get_num_threads(), torch.backends.cuda.matmul.fp32_precision),
        "main": sys.modules["__main__"].__spec__,
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "listeners": listeners(psutil.Process()),
    }


def assert_on_loopback(addresses, at_least):
    assert len(addresses) >= at_least
    assert all(ipaddress.ip_address(address.ip).is_loopback for address in addresses), addresses


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(0.1)
    return found


def python(*arguments, env=None, cwd=None):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | (env or {}), cwd=cwd, capture_output=True, text=True, timeout=300)
