"""All 60,000 points under a 3 GB budget, against the floor that torch and SGEMM set."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

import concap_scale as cs
from bench.harness import CLASSES, CORES, WORK, best_seconds, concap, disk_bytes
from bench.networks import load_images
from concap_scale.models import open_model
from concap_scale.runs.control import read_control

N, SAMPLE = 60_000, 1024
RUN = WORK / "whole.zarr"


def floor_seconds(network):
    """Plain torch on a sample of the points, at its best batch size and threading, and NumPy's SGEMM."""
    module = open_model(network.model, network.weights).build().module
    images = load_images(network, SAMPLE)[0]

    def backward_passes(batch, threads):
        torch.set_num_threads(threads)
        batch = batch.clone().requires_grad_()
        logits = module(batch)
        return [torch.autograd.grad(column.sum(), batch, retain_graph=True) for column in logits.T]

    def all_points(size, threads):
        with ThreadPoolExecutor(CORES // threads) as pool:
            list(pool.map(lambda batch: len(backward_passes(batch, threads)), images.split(size)))

    ways = [lambda s=size, t=threads: all_points(s, t) for size, threads in ((32, 1), (32, CORES), (128, CORES))]
    a, b = np.ones((2, 4096, 4096), np.float32)
    flops = 2 * N * N * images[0].numel() * module(images[:1]).shape[1]
    rate = 2 * 4096**3 / best_seconds(lambda: a @ b.T, repeats=3)[0]
    return {
        "backward": min(best_seconds(*ways, repeats=2)) * N / SAMPLE,
        "labelling": flops / rate,
        "sgemm_gflops": rate / 1e9,
    }


def measure(network):
    shutil.rmtree(RUN, ignore_errors=True)
    flags = [*network.flags(), "--targets", CLASSES, "--memory", "3GB", "--device", "cpu", "--out", RUN]
    before, plan = floor_seconds(network), concap("plan", *flags)
    run, after = concap("run", *flags), floor_seconds(network)
    floor = {name: (max if name == "sgemm_gflops" else min)(before[name], after[name]) for name in before}
    timers = read_control(RUN)["seconds"]
    context, targets = timers["context"], timers["targets"] + timers["subsets"]
    without_targets = run["seconds"] - targets
    return {
        "run": run,
        "context_seconds": context,
        "context_adds": context / (without_targets - context),
        "targets_seconds": targets,
        "targets_add": targets / without_targets,
        "stage_seconds": {stage.name: stage.seconds for stage in cs.open_run(RUN).stages()},
        "disk_bytes": disk_bytes(RUN),
        "plan": plan,
        "floor": floor,
        "ratio_to_floor": without_targets / (floor["backward"] + floor["labelling"]),
    }
