"""The planner's figures for a million points on eight GPUs. Nothing is run: the GPUs' rates are assumed, and the
host's is the one that the part `host` last measured."""

import json
from dataclasses import replace

from bench.harness import RESULTS
from concap_scale.cluster.resources import gpu_topology
from concap_scale.planning.blocks import choose_blocks
from concap_scale.planning.budget import Budget
from concap_scale.planning.plan import Planner
from concap_scale.planning.rates import assumed_rates
from concap_scale.settings.request import Request
from concap_scale.store import Problem

N = 1_000_000


def measure():
    budget = Budget(gpu_topology(8, 512 * 10**9))
    two_conv = {"parameter_bytes": 3_340_000, "activation_bytes": 1_000_000}
    problem = Problem("model", N, N, sample_shape=(1, 28, 28)).with_outputs(10, 784, **two_conv)
    blocks = choose_blocks(problem, budget)
    host = json.loads((RESULTS / "host.json").read_text())["seconds_per_label"]
    rates = replace(assumed_rates(problem, budget.costs), codec=max(host["written"], host["decoded"]))
    plans = {
        route: Planner(problem, blocks, budget, Request(similarity=route), rates).plan().to_dict()
        for route in ("implicit", "tiles")
    }
    return {"host_seconds_per_label": rates.codec} | {
        route: plan | {"calibrated": False} for route, plan in plans.items()
    }
