"""Makes the plan of a run: its route and solver, and each stage's concurrency, memory, disk and time."""

from dataclasses import asdict, dataclass, replace

from concap_scale.cluster.node import Topology
from concap_scale.settings import Request
from concap_scale.spectrum.extrapolation import beyond_checked_range
from concap_scale.stages import stages_of
from concap_scale.stages.costs import Budget, Forecast, Rates, StagePlan, assumed_rates
from concap_scale.stages.stage3_costs import candidate_routes
from concap_scale.stages.stage3_solves import plan_solves
from concap_scale.store.manifest import Blocks, Manifest, Problem


@dataclass(frozen=True)
class Plan:
    problem: Problem
    blocks: Blocks
    budget: Budget
    request: Request
    similarity: str  # "tiles" or "implicit"
    stages: dict[str, StagePlan]
    rates: Rates | None  # measured ones; without them, the times come from assumed rates

    @property
    def calibrated(self) -> bool:
        return self.rates is not None

    @property
    def hungriest(self) -> str:
        """The unfinished stage that needs the most memory."""
        return max((stage.least_memory, name) for name, stage in self.stages.items() if stage.remaining)[1]

    @property
    def least_memory(self) -> int:
        return self.stages[self.hungriest].least_memory

    @property
    def least_device_memory(self) -> int:
        """What each GPU must hold while the model runs: its weights, and the tangent at one point."""
        problem = self.problem
        using_model = [stage.name for stage in stages_of(Manifest(problem, self.blocks, {})) if stage.uses_model]
        if self.topology.device == "cpu" or not any(self.stages[name].remaining for name in using_model):
            return 0
        return problem.parameter_bytes + problem.activation_bytes + 4 * problem.n_outputs * problem.n_features

    @property
    def notes(self) -> list[str]:
        """What the user should know of the answer that this plan will give."""
        problem = self.problem
        caveat = beyond_checked_range(problem.n_concepts, problem.n_points) if problem.samples_its_points else None
        return [caveat] if caveat else []

    @property
    def files(self) -> int:
        return sum(stage.files for stage in self.stages.values())

    @property
    def working_seconds(self) -> float:
        return sum(stage.seconds for stage in self.stages.values())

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
        imports = 4.0 if self.problem.kind == "model" else 1.5
        return imports + self.budget.costs.start_seconds + self.working_seconds

    @property
    def peak_memory(self) -> int:
        return max(stage.peak_memory for stage in self.stages.values())

    def to_dict(self) -> dict[str, object]:
        """What `concap plan --json` prints. Sizes are in bytes."""
        totals = ("peak_memory", "disk", "files", "seconds")
        return {
            "n_concepts": self.problem.n_concepts,
            "n_points": self.problem.n_points,
            "device": self.topology.device,
            "workers": self.topology.workers,
            "memory": self.topology.memory,
            "least_device_memory": self.least_device_memory,
            "tol": self.request.tol,
            "notes": self.notes,
            "blocks": asdict(self.blocks),
            **{name: getattr(self, name) for name in ("similarity", "solver", "calibrated", *totals)},
            "stages": [{"name": name} | {key: getattr(s, key) for key in totals} for name, s in self.stages.items()],
        }


@dataclass(frozen=True)
class Planner:
    """Plans one job, from measured `rates` or else from those that the backend assumes."""

    problem: Problem
    blocks: Blocks
    budget: Budget
    request: Request
    rates: Rates | None = None

    def plan(self, remaining: dict[str, float] | None = None) -> Plan:
        """Return the plan on the quickest route that fits in memory. `remaining` is each stage's unfinished share."""
        plans = [self._plan(route, remaining or {}) for route in candidate_routes(self.problem, self.request)]
        return min(plans, key=lambda plan: (plan.least_memory > self.budget.topology.memory, plan.seconds))

    def _plan(self, route: str, remaining: dict[str, float]) -> Plan:
        problem, budget, manifest = self.problem, self.budget, Manifest(self.problem, self.blocks, {})
        forecast = Forecast(problem, self.blocks, budget, self.rates or assumed_rates(problem, budget.costs))
        stages = [stage for stage in stages_of(manifest) if stage.is_on(route)]
        plans = {stage.name: stage.plan(forecast, remaining.get(stage.name, 1.0)) for stage in stages}
        plans["spectrum"] = plan_solves(manifest, forecast, self.request, route)
        with_model = [stage.name for stage in stages if stage.uses_model and plans[stage.name].remaining]
        if with_model and budget.topology.processes:  # The workers map the weights from a file in the run.
            last = plans[with_model[-1]]
            plans[with_model[-1]] = replace(last, disk=last.disk + problem.parameter_bytes)
        return Plan(problem, self.blocks, budget, self.request, route, plans, self.rates)
