"""The sampling error against the true spread over disjoint samples, and after Lanczos against every eigenvector."""

import itertools
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch import nn

import concap_scale as cs
from bench import networks
from bench.harness import WORK, Network
from concap_scale.analysis.given_runs import paired_error
from concap_scale.stages import open_store
from concap_scale.stages import stage3_engine as engine
from concap_scale.stages import stage3_sampling as sampling

SHUFFLES = {300: 1, 1200: 3}  # by sample size: how often the training set is cut into disjoint samples
LANCZOS_SIZE = 4000
SIDE = 8


def small_conv():
    convolutions = [nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 16, 3, 2, 1), nn.ReLU()]
    return nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(16 * 4 * 4, 10))


def trained_modules(images, classes):
    torch.manual_seed(0)
    recipes = {
        "perceptron": (networks.small(), images, classes, 2),
        "random labels": (networks.small(), images[:1000], torch.randint(10, (1000,)), 150),
        "convolutional": (small_conv(), images, classes, 2),
    }
    for module, points, targets, epochs in recipes.values():
        networks.train_and_save(module, points, targets, WORK / "sampling.pt", epochs=epochs, batch_size=128, rate=3e-3)
    return {name: recipe[0] for name, recipe in recipes.items()}


def one_sample(modules, points, others):
    """The value and its standard error, for every kind of run on one sample."""
    options = {name: (module, {}) for name, module in modules.items()}
    options["sampled evaluation points"] = (modules["perceptron"], {"eval_points": len(points) // 3})
    options["separate evaluation points"] = (modules["perceptron"], {"eval_data": others})
    with tempfile.TemporaryDirectory() as folder:
        runs = {
            name: cs.capacity(module, points, Path(folder, name), workers=1, **extra)
            for name, (module, extra) in options.items()
        }
        found = {name: (run.bits, run.sampling_error) for name, run in runs.items()}
        for a, b in itertools.combinations(modules, 2):
            error = paired_error(open_store(runs[a].path), open_store(runs[b].path))
            found[f"{a} less {b}"] = (runs[a].bits - runs[b].bits, error)
    return found


def against_the_spread(modules, images, size):
    rows = []
    for shuffle in range(SHUFFLES[size]):
        order = np.random.default_rng(shuffle).permutation(len(images))
        samples = images[order].split(size)
        # The separate evaluation points are the next sample's, so they are disjoint from the concepts' and each other.
        rows += [one_sample(modules, samples[k - 1], samples[k][: size // 3]) for k in range(len(samples))]
    summary = {}
    for name in rows[0]:
        values, errors = np.array([row[name] for row in rows]).T
        summary[name] = {
            "samples": len(values),
            "spread": values.std(ddof=1),
            "estimate_over_spread": np.sqrt(np.mean(errors**2)) / values.std(ddof=1),
            "held": np.mean(np.abs(values - values.mean()) <= 1.96 * errors),
        }
    return summary


def lanczos_over_dense(module, points):
    probed = cs.capacity(module, points, solver="lanczos", workers=1)
    with mock.patch.object(engine, "DENSE_UP_TO", len(points)), mock.patch.object(sampling, "SAMPLE", len(points)):
        return probed.sampling_error / cs.capacity(module, points, solver="exact", workers=1).sampling_error


def measure():
    images, classes = networks.load_images(Network("", None, SIDE))
    modules = trained_modules(images, classes)
    return {
        "by_size": {size: against_the_spread(modules, images, size) for size in SHUFFLES},
        "lanczos_over_dense": {name: lanczos_over_dense(m, images[:LANCZOS_SIZE]) for name, m in modules.items()},
    }
