"""A model above 4 GiB on two worker processes: each worker's peak memory against its share of the plan."""

import shutil
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import nn

import concap_scale as cs
from bench.harness import WORK
from concap_scale.cluster.clients import LOOPBACK
from concap_scale.cluster.pool import Pool
from concap_scale.planning.plan import Planner
from concap_scale.settings import Request, Resources
from concap_scale.stages import open_store
from concap_scale.stages.costs import LIBRARY_BYTES, TORCH_BYTES, Budget
from concap_scale.stages.stage1_tangents import Concepts

WIDTH, DEPTH, POINTS, WORKERS, MEMORY = 4096, 65, 128, 2, "18GB"


class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(8, WIDTH), nn.Linear(WIDTH, 2, bias=False)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(DEPTH))

    def forward(self, x):
        x = self.first(x)
        for layer in self.layers:
            x = x + 0.3 * layer(x.relu())
        return self.last(x)


def unavailable():
    return "it needs 17 GB of free memory" if psutil.virtual_memory().available < 17e9 else None


def peak_bytes():
    """This process's highest resident memory, mapped files included."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith("VmHWM"))


def measure():
    from distributed import Client, LocalCluster, Security

    folder = WORK / "large_model"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    torch.manual_seed(0)
    torch.save(Deep().state_dict(), folder / "weights.pt")
    points = 3 * np.random.default_rng(0).standard_normal((POINTS, 8), np.float32)
    cluster = LocalCluster(n_workers=WORKERS, threads_per_worker=1, security=Security.temporary(), **LOOPBACK)
    with cluster, Client(cluster) as client:
        options = {"client": client, "device": "cpu", "memory": MEMORY}
        with Pool(Resources(**options)) as pool:
            budget = Budget(pool.topology)
        result = cs.capacity(f"{__file__}:Deep", points, folder / "run.zarr", weights=folder / "weights.pt", **options)
        peaks = list(client.run(peak_bytes).values())
    manifest = open_store(result.path).manifest
    problem = manifest.problem
    plan = Planner(problem, manifest.blocks, budget, Request()).plan()
    task_bytes = Concepts(manifest).need(budget.costs).per_task
    shutil.rmtree(folder)
    return {
        "model_bytes": problem.parameter_bytes,
        "bits": result.bits,
        "planned_node_bytes": plan.peak_memory,
        "planned_worker_bytes": LIBRARY_BYTES + TORCH_BYTES + budget.worker_model_bytes(problem) + task_bytes,
        "worker_peak_bytes": peaks,
        "driver_peak_bytes": peak_bytes(),
    }
