"""Peak memory, time and disk against N and the budget, for each stage and route, beside what the plan said."""

import shutil

import concap_scale as cs
from bench import networks
from bench.harness import WORK, as_flags, concap, disk_bytes

CASES = [  # N, budget in GB, route
    (6_000, 1.5, "tiles"),
    (6_000, 8, "implicit"),
    (15_000, 8, "tiles"),
    (30_000, 1.5, "implicit"),
]


def one_case(network, n, budget, route):
    out = WORK / "budget.zarr"
    shutil.rmtree(out, ignore_errors=True)
    flags = network.flags() + as_flags(limit=n, memory=f"{budget}GB", similarity=route, device="cpu", out=out)
    plan, run = concap("plan", *flags), concap("run", *flags)
    stages, disk = {stage.name: stage.seconds for stage in cs.open_run(out).stages()}, disk_bytes(out)
    shutil.rmtree(out)
    return {
        "n": n,
        "budget_bytes": int(budget * 1e9),
        "route": route,
        **{key: run[key] for key in ("bits", "passes", "seconds", "peak_bytes", "peak_bytes_by_stage")},
        "stage_seconds": stages,
        "disk_bytes": disk,
        "plan": {key: plan[key] for key in ("peak_memory", "seconds", "disk", "stages")},
        "peak_over_budget": run["peak_bytes"] / (budget * 1e9),
        "time_over_plan": run["seconds"] / plan["seconds"],
        "disk_over_plan": disk / plan["disk"],
    }


def measure():
    network = networks.trained(networks.small)
    return {"cases": [one_case(network, *case) for case in CASES]}
