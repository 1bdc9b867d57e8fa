"""The plan: route, solver, and each stage's concurrency, memory, disk and time. Over budget, it is refused."""

import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from concap_scale.cluster import Topology
from concap_scale.errors import InputError
from concap_scale.output.tables import human_bytes
from concap_scale.planning.budget import Budget, Fit
from concap_scale.planning.forecast import Forecast
from concap_scale.planning.rates import Rates, assumed_rates
from concap_scale.planning.routes import candidate_routes
from concap_scale.planning.sizes import stage_needs
from concap_scale.planning.solves import fit_solver
from concap_scale.settings.request import Request
from concap_scale.store import Blocks, Manifest, Problem
from concap_scale.store.layout import Layout

FREEZING_THREADS = 4


@dataclass(frozen=True)
class StagePlan(Fit):
    remaining: float  # the share of its work that is still to do
    disk: int  # still to be written
    seconds: float


@dataclass(frozen=True)
class Plan:
    problem: Problem
    blocks: Blocks
    budget: Budget
    request: Request
    similarity: str  # "tiles" or "implicit"
    stages: dict[str, StagePlan]
    calibrated: bool  # otherwise the times are a projection from assumed rates

    @property
    def topology(self) -> Topology:
        return self.budget.topology

    @property
    def solver(self) -> str:
        return self.request.solver_for(self.problem.n_concepts)

    @property
    def disk(self) -> int:
        return sum(stage.disk for stage in self.stages.values())

    @property
    def seconds(self) -> float:
        imports = 1.5 + 2.5 * (self.problem.kind == "model")
        return imports + self.budget.costs.start_seconds + sum(stage.seconds for stage in self.stages.values())

    @property
    def peak_memory(self) -> int:
        return max(stage.peak_memory for stage in self.stages.values())

    def to_dict(self) -> dict[str, Any]:
        """What `concap plan --json` prints. Sizes are in bytes."""
        totals = ("peak_memory", "disk", "seconds")
        return {
            "n_concepts": self.problem.n_concepts,
            "n_points": self.problem.n_points,
            "device": self.topology.device,
            "workers": self.topology.workers,
            "memory": self.topology.memory,
            "blocks": asdict(self.blocks),
            **{name: getattr(self, name) for name in ("similarity", "solver", "calibrated", *totals)},
            "stages": [{"name": name} | {key: getattr(s, key) for key in totals} for name, s in self.stages.items()],
        }


@dataclass(frozen=True)
class Planner:
    """Without measured `rates`, it plans from those that the backend assumes."""

    problem: Problem
    blocks: Blocks
    budget: Budget
    request: Request
    rates: Rates | None = None

    def plan(self, remaining: dict[str, float] | None = None) -> Plan:
        """The plan on the quickest route that fits in memory. `remaining` is the unfinished share of each stage."""
        plans = [self._plan(route, remaining or {}) for route in candidate_routes(self.problem, self.request)]
        return min(plans, key=lambda plan: (_over_budget(plan) is not None, plan.seconds))

    def _plan(self, route: str, remaining: dict[str, float]) -> Plan:
        problem, blocks, budget = self.problem, self.blocks, self.budget
        layout, needs, stages = Layout(Manifest(problem, blocks, {})), stage_needs(problem, blocks, budget.costs), {}
        forecast = Forecast(problem, blocks, budget, self.rates or assumed_rates(problem, budget.costs))
        for name in layout.stages_on(route):
            frozen, n_blocks, share = name in layout.frozen, layout.n_blocks(name), remaining.get(name, 1.0)
            fit = budget.fit(problem, needs[name], min(n_blocks, FREEZING_THREADS) if frozen else n_blocks)
            seconds = share * forecast.stage(name, needs[name], fit.allowance, n_blocks, frozen=frozen)
            stages[name] = StagePlan(**vars(fit), remaining=share, disk=int(share * needs[name].disk), seconds=seconds)
        need, fit, _ = fit_solver(problem, blocks, budget, self.request, route)
        seconds = forecast.solver(self.request, route, need, fit.allowance)
        stages["spectrum"] = StagePlan(**vars(fit), remaining=1.0, disk=need.disk, seconds=seconds)
        return Plan(problem, blocks, budget, self.request, route, stages, self.rates is not None)


def _over_budget(plan: Plan) -> str | None:
    """The stage that needs the most memory, if that is more than the budget."""
    least, name = max((stage.least_memory, name) for name, stage in plan.stages.items() if stage.remaining)
    return name if least > plan.topology.memory else None


def refuse_unless_it_fits(plan: Plan, folder: Path) -> None:
    problem = plan.problem
    fewer = ["fewer points (--samples)"] if problem.n_outputs else []
    if name := _over_budget(plan):
        stage = plan.stages[name]
        options = [f"--memory {human_bytes(stage.least_memory * 1.01).replace(' ', '')}"]
        if name == "spectrum" and plan.solver != "lanczos":
            options += ["--solver lanczos (with --tol 0.0002 or more)" if plan.solver == "exact" else "a lower --rank"]
        elif name in ("concepts", "labels") and problem.kind == "model":
            options += ["--layer with a narrower layer", "--resize", "--eval-points"]
        raise InputError(
            f"The {name} stage needs {human_bytes(stage.least_memory)} of memory, and the budget is "
            f"{human_bytes(plan.topology.memory)}. To make it fit, use {' or '.join(options + fewer)}."
        )
    existing = next(parent for parent in (folder, *folder.parents) if parent.exists())
    free = shutil.disk_usage(existing).free
    if plan.disk > free:
        savings = {
            "similarity": "--similarity implicit",
            **({"concepts": "--no-keep-concepts"} if problem.kind == "model" else {}),
            **({"labels": "--eval-points"} if problem.n_outputs else {}),
        }
        options = [
            f"{flag} ({name}: {human_bytes(plan.stages[name].disk)})"
            for name, flag in savings.items()
            if name in plan.stages and plan.stages[name].remaining == 1 and plan.stages[name].disk > plan.disk / 50
        ]
        raise InputError(
            f"The run needs {human_bytes(plan.disk)} of disk, and {existing} has {human_bytes(free)} free. "
            f"To make it fit, use {' or '.join([*options, *fewer, 'an --out on a larger disk'])}."
        )
