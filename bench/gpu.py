"""The CUDA kernels against their ceilings, and all 60,000 points through tiles on one GPU, start to end."""

import shutil

from bench import gpu_kernels
from bench.harness import WORK, concap
from concap_scale.cluster.resources import visible_gpus


def measure(network):
    out, runs = WORK / "gpu.zarr", {}
    for route in ("tiles", "implicit"):
        shutil.rmtree(out, ignore_errors=True)
        runs[route] = concap(
            "run", *network.flags(), "--device", "cuda", "--workers", 1, "--similarity", route, "--out", out
        )
    shutil.rmtree(out)
    return {"runs": runs, "kernels": gpu_kernels.measure()}  # last, since it holds the device from this process


def unavailable():
    return None if visible_gpus() else "no GPU is visible"
