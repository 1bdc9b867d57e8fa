"""The labels stage against SGEMM on one thread, on six kinds of data, with and without VNNI and AMX."""

import contextlib
import math
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from llvmlite.binding import get_host_cpu_name
from sklearn.datasets import load_sample_images
from threadpoolctl import threadpool_limits
from torch import nn

from bench.harness import IMAGES, WORK, best_seconds, machine
from concap_scale.kernels.cpu.simd import has
from concap_scale.models import open_model
from concap_scale.runs.driver import Driver
from concap_scale.settings import settings_of
from concap_scale.stages.jobs import Allowance
from concap_scale.stages.stage1_guard import CHECKED, DIFFERED
from concap_scale.stages.stage1_labels import LabelBands
from concap_scale.stages.stage1_tangents import WriteConcepts

MASKED = ("avx512vnni", "avxvnni", "amx-int8")
SGEMM_SIDE = 2048
CLASSES = 10


def perceptron(n_features):
    return nn.Sequential(nn.Flatten(), nn.Linear(n_features, 128), nn.ReLU(), nn.Linear(128, CLASSES))


def convolutional(channels):
    layers = []
    for before, after in ((channels, 16), (16, 32), (32, 32)):
        layers += [nn.Conv2d(before, after, 3, stride=2, padding=1), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(32 * 16, CLASSES))


def white_noise(rng, n, n_features):
    return {"model": perceptron(n_features), "data": rng.standard_normal((n, n_features), np.float32)}


def bag_of_words(rng, n, n_words):
    """Counts in texts of 80 words, drawn by Zipf's law."""
    frequencies = 1 / np.arange(1, n_words + 1)
    counts = rng.multinomial(80, frequencies / frequencies.sum(), n)
    return {"model": perceptron(n_words), "data": counts.astype(np.float32)}


def photographs(rng, n, channels, side):
    """Crops of scikit-learn's two sample photographs."""
    photos = np.stack(load_sample_images().images).transpose(0, 3, 1, 2)[:, :channels]
    corners = rng.integers(0, [2, photos.shape[2] - side, photos.shape[3] - side], (n, 3))
    crops = np.stack([photos[k, :, top : top + side, left : left + side] for k, top, left in corners])
    return {"model": convolutional(channels), "data": crops, "scale": 2 / 255, "shift": -1}


def fashion(network, n):
    return {"model": network.model, "data": IMAGES, "limit": n} | network.options()


@contextlib.contextmanager
def first_band(options):
    """A run with the concepts of its first band of labels."""
    WORK.mkdir(exist_ok=True)
    settings = settings_of(options | {"device": "cpu", "workers": 1, "memory": "8GB"})
    with tempfile.TemporaryDirectory(dir=WORK) as folder, Driver(*settings) as driver:
        driver.prepare(store := driver.open(Path(folder, "run")))
        job = WriteConcepts(store, open_model(options["model"], options.get("weights")), Allowance())
        with store.writing():
            store.begin("concepts")
            store.begin("labels")
            with job.running():
                for block in range(math.ceil(store.manifest.blocks.band / store.stages["concepts"].block_rows)):
                    job(block)
            yield store


def stage_rate(options):
    """One band with its points in the cache: reading the concepts, the kernel, the guard and writing the labels.

    Only the products that are really computed count as flops: nine of ten outputs.
    """
    a, b, product = np.ones((3, SGEMM_SIDE, SGEMM_SIDE), np.float32)
    with first_band(options) as store, threadpool_limits(1):
        job, problem, records = LabelBands(store, None, Allowance(cache_bytes=2 << 30)), store.manifest.problem, []

        def band():
            store.discard("labels", [0])
            records.append(job(0))

        with job.running():
            ours, sgemm = best_seconds(band, lambda: np.matmul(a, b.T, out=product), repeats=2)
            choice = next(iter(job.backend.labeller.chosen.values()), None)
    products = len(records[0]) * (problem.n_outputs - 1) * problem.n_features * problem.n_points
    return {
        "n_features": problem.n_features,
        "n_points": problem.n_points,
        "route": type(choice.rounding.product).__name__ if choice else "SGEMM",
        "sgemm_gflops": 2 * SGEMM_SIDE**3 / sgemm / 1e9,
        "times_sgemm": (products / ours) / (SGEMM_SIDE**3 / sgemm),
        "labels_checked": int(records[-1][:, CHECKED].sum()),
        "labels_differing": int(records[-1][:, DIFFERED].sum()),
    }


def all_rates(network, share):
    rng = np.random.default_rng(0)
    torch.manual_seed(0)
    cases = {
        "fashion_mnist": lambda: fashion(network, int(60_000 * share)),
        "white_noise": lambda: white_noise(rng, int(32_768 * share), 256),
        "bag_of_words": lambda: bag_of_words(rng, int(16_384 * share), 2000),
        "white_noise_9216": lambda: white_noise(rng, int(8192 * share), 9216),
        "photographs_9216": lambda: photographs(rng, int(8192 * share), 1, 96),
        "photographs_3x224x224": lambda: photographs(rng, int(2048 * share), 3, 224),
    }
    return {"machine": machine() | {"design": get_host_cpu_name()}} | {
        name: stage_rate(make()) for name, make in cases.items()
    }


def measure(network, share=1.0):
    """Numba reads its features when it is imported, so the masked figures come from another process."""
    figures = {"unmasked": all_rates(network, share)}
    masked = [feature for feature in MASKED if has(feature)]
    if masked:
        spawning = multiprocessing.get_context("spawn")
        with mock.patch.dict(os.environ, without(masked)), ProcessPoolExecutor(1, spawning) as process:
            figures["masked"] = {"masked": masked} | process.submit(all_rates, network, share).result()
    return figures


def without(features):
    """Numba's settings for this processor less some features. SGEMM uses none of them."""
    kept = [name for name in ("avx2", "fma", "avx512f", "avx512bw", "avx512dq", "avx512vl") if has(name)]
    return {"NUMBA_CPU_FEATURES": ",".join([f"+{name}" for name in kept] + [f"-{name}" for name in features])}
