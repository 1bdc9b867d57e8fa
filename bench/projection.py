"""The planner's figures for large jobs on eight GPUs. The models' flops are counted, and every rate is assumed."""

from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np

from bench import networks
from concap_scale.cluster.node import gpu_topology
from concap_scale.models import open_model
from concap_scale.models.work import count_work, measure_activation_bytes
from concap_scale.planning.advice import SAMPLE_POINTS, SAMPLE_TOL, Advice, Disk, fit_to_time
from concap_scale.planning.plan import Planner, choose_blocks
from concap_scale.settings import Request
from concap_scale.stages.costs import Budget
from concap_scale.store.arrays import Scaling
from concap_scale.store.manifest import Problem
from testkit.resnets import resnet

BUDGET = Budget(replace(gpu_topology(8, 512 * 10**9), device_memory=80 * 10**9))


def plan_of(module, n, shape, n_outputs):
    network, rows = open_model(module).build(), np.ones((2, *shape), np.float32)
    sizes = dict(zip(("forward_flops", "backward_flops", "operations"), count_work(network, rows), strict=True))
    sizes["activation_bytes"] = measure_activation_bytes(network, rows)
    sizes["parameter_bytes"] = sum(parameter.nbytes for parameter in module.parameters())
    problem = Problem("model", n, n, sample_shape=shape, scaling=Scaling("uint8", 1 / 255, 0, None, None))
    problem = problem.with_outputs(n_outputs, rows[0].size, **sizes)
    return Planner(problem, choose_blocks(problem, BUDGET), BUDGET, Request()).plan()


def describe(advice):
    return advice.plan.to_dict() | {"options": str(advice)}


def measure():
    imagenet = plan_of(resnet(50), 1_281_167, (3, 224, 224), 1000)
    sampled = Advice(imagenet).with_points(SAMPLE_POINTS).with_tolerance(SAMPLE_TOL).without_concepts()
    with mock.patch.object(Disk, "of", return_value=Disk(Path(), 10**13, 10**6)):
        quick = fit_to_time(imagenet, Path("absent"), 6 * 3600, given=[])
    problem = imagenet.problem
    return {
        "resnet_50": {name: getattr(problem, name) for name in ("forward_flops", "backward_flops", "operations")},
        "million": plan_of(networks.conv(), 1_000_000, (1, 28, 28), 10).to_dict(),
        "imagenet": imagenet.to_dict(),
        "imagenet_on_a_sample": describe(sampled),
        "imagenet_within_6h": describe(quick),
    }
