"""Both GPU routes: all 60,000 points from start to end, the one held against the other, and their kernels."""

import shutil

import numpy as np

import concap_scale as cs
from bench import gpu_kernels
from bench.harness import WORK, as_flags, concap
from concap_scale.cluster.node import visible_gpus

ROUTES = ("tiles", "implicit")
COMPARED_ROWS = 2048
NEAR_TIES = 1e-4  # the share of labels that two float32 products may round differently


def compare(run, rivals, folder):
    """Calls `run(kernels=, similarity=, out=)` for each of two backends and each route, and checks that they agree."""
    runs, labels = {kernels: {} for kernels in rivals}, {}
    for kernels in rivals:
        for route in ROUTES:
            shutil.rmtree(folder, ignore_errors=True)
            runs[kernels][route] = run(kernels=kernels, similarity=route, out=folder)
        labels[kernels] = cs.open_run(folder).array("labels")[:COMPARED_ROWS]
    shutil.rmtree(folder)
    lows, highs = zip(*(result["interval"] for by_route in runs.values() for result in by_route.values()), strict=True)
    differing = float(np.not_equal(*labels.values()).mean())
    if max(lows) > min(highs) or differing > NEAR_TIES:
        raise AssertionError(f"The backends disagree: {differing:.2g} of their labels differ, and they gave {runs}.")
    return {"runs": runs, "share_of_labels_that_differ": differing}


def measure(network):
    def run(**options):
        return concap("run", *network.flags(), *as_flags(device="cuda", workers=1, **options))

    whole = compare(run, ("cupy", "torch"), WORK / "gpu.zarr")
    return whole | {"kernels": gpu_kernels.measure()}  # last, since it holds the device from this process


def unavailable():
    return None if visible_gpus() else "no GPU is visible"
