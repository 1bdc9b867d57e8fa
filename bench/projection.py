"""The planner's figures for a million points on eight GPUs. A projection from assumed rates: nothing is run."""

from concap_scale.cluster.resources import gpu_topology
from concap_scale.planning.blocks import choose_blocks
from concap_scale.planning.budget import Budget
from concap_scale.planning.plan import Planner
from concap_scale.settings.request import Request
from concap_scale.store import Problem

N = 1_000_000


def measure():
    budget = Budget(gpu_topology(8, 512 * 10**9))
    two_conv = {"parameter_bytes": 3_340_000, "activation_bytes": 1_000_000}
    problem = Problem("model", N, N, sample_shape=(1, 28, 28)).with_outputs(10, 784, **two_conv)
    blocks = choose_blocks(problem, budget)
    plans = {
        route: Planner(problem, blocks, budget, Request(similarity=route)).plan() for route in ("implicit", "tiles")
    }
    return {route: plan.to_dict() for route, plan in plans.items()}
