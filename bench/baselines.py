"""What the baselines add to a study: its time with them, and with every part of them switched off."""

import contextlib
from dataclasses import replace
from unittest import mock

import numpy as np
import torch

import concap_scale as cs
from bench import networks
from bench.harness import WORK, best_seconds
from concap_scale.inputs.opened import OpenInputs
from concap_scale.remarks import without_warnings

N_TEST = 10_000
JOBS = {"perceptron": (networks.perceptron, 1500), "2CONV": (networks.conv, 2000)}


@contextlib.contextmanager
def without_baselines():
    problem = OpenInputs.problem
    with (
        mock.patch.object(OpenInputs, "problem", lambda self: replace(problem(self), has_baselines=False)),
        mock.patch("concap_scale.stages.stage1_tangents.measure_jacobians", lambda weights: np.zeros(len(weights))),
        mock.patch("concap_scale.models.info.sum_log_norms", lambda _: None),
    ):
        yield


def time_study(factory, n, n_networks=2):
    images, classes = networks.load_images(networks.trained(networks.perceptron), n + N_TEST)
    files = [WORK / f"study-{seed}.pt" for seed in range(n_networks)]
    for seed, file in enumerate(files):
        torch.manual_seed(seed)
        networks.train_and_save(factory(), images[:n], classes[:n], file, epochs=10, batch_size=64, rate=1e-3)

    def study():
        with without_warnings():
            test = {"test_data": images[n:], "test_targets": classes[n:]}
            return cs.analysis.study(factory, files, images[:n], targets=classes[:n], device="cpu", **test)

    bare = without_baselines()(study)
    assert study().results[0].baselines["sharpness"] and not any(bare().results[0].baselines.values())
    with_them, without = best_seconds(study, bare)
    return {"n": n, "seconds_each": with_them / n_networks, "added": with_them / without - 1}


def measure():
    return {name: time_study(*job) for name, job in JOBS.items()}
