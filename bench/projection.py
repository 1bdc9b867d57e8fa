"""The planner's figures for large jobs on eight GPUs. Nothing is run: every rate is an assumed one."""

from pathlib import Path
from unittest import mock

from concap_scale.cluster.node import gpu_topology
from concap_scale.planning.advice import Disk, fit_to_time
from concap_scale.planning.plan import Planner, choose_blocks
from concap_scale.settings import Request
from concap_scale.stages.costs import Budget
from concap_scale.store.arrays import Scaling
from concap_scale.store.manifest import Problem

BUDGET = Budget(gpu_topology(8, 512 * 10**9))


def plan_of(n, shape, n_outputs, **model):
    problem = Problem("model", n, n, sample_shape=shape, scaling=Scaling("uint8", 1 / 255, 0, None, None))
    problem = problem.with_outputs(n_outputs, shape[0] * shape[1] * shape[2], **model)
    return Planner(problem, choose_blocks(problem, BUDGET), BUDGET, Request()).plan()


def measure():
    million = plan_of(1_000_000, (1, 28, 28), 10, parameter_bytes=3_340_000, activation_bytes=10**6)
    imagenet = plan_of(1_281_167, (3, 224, 224), 1000, parameter_bytes=10**8, activation_bytes=10**8)
    with mock.patch.object(Disk, "of", return_value=Disk(Path(), 10**13, 10**6)):
        quick = fit_to_time(imagenet, Path("absent"), 6 * 3600, given=[])
    return {
        "million": million.to_dict(),
        "imagenet": imagenet.to_dict(),
        "imagenet_within_6h": quick.plan.to_dict() | {"options": str(quick)},
    }
