"""The plan: route, solver, and each stage's concurrency, memory, disk and time."""

from dataclasses import asdict, dataclass

from concap_scale.cluster import Topology
from concap_scale.options import Request
from concap_scale.planning.budget import Budget, Fit
from concap_scale.planning.forecast import Forecast
from concap_scale.planning.needs import solver_files, stage_needs
from concap_scale.planning.rates import Rates, assumed_rates
from concap_scale.planning.routes import candidate_routes
from concap_scale.planning.solves import fit_solver
from concap_scale.spectrum.extrapolation import beyond_checked_range
from concap_scale.store import Blocks, Manifest, Problem
from concap_scale.store.layout import Layout

FREEZING_THREADS = 4


@dataclass(frozen=True)
class StagePlan(Fit):
    remaining: float  # the share of its work that is still to do
    disk: int  # still to be written
    files: int  # likewise, with folders
    seconds: float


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
        using_model = Layout(Manifest(problem, self.blocks, {})).using_model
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
    """Without measured `rates`, it plans from those that the backend assumes."""

    problem: Problem
    blocks: Blocks
    budget: Budget
    request: Request
    rates: Rates | None = None

    def plan(self, remaining: dict[str, float] | None = None) -> Plan:
        """The plan on the quickest route that fits in memory. `remaining` is the unfinished share of each stage."""
        plans = [self._plan(route, remaining or {}) for route in candidate_routes(self.problem, self.request)]
        return min(plans, key=lambda plan: (plan.least_memory > self.budget.topology.memory, plan.seconds))

    def _plan(self, route: str, remaining: dict[str, float]) -> Plan:
        problem, blocks, budget = self.problem, self.blocks, self.budget
        layout, needs, stages = Layout(Manifest(problem, blocks, {})), stage_needs(problem, blocks, budget.costs), {}
        forecast = Forecast(problem, blocks, budget, self.rates or assumed_rates(problem, budget.costs))
        for name in layout.stages_on(route):
            frozen, n_blocks, share = name in layout.frozen, layout.n_blocks(name), remaining.get(name, 1.0)
            tasks = n_blocks
            if frozen:  # threads that took turns at the parts of their shards would read the user's data out of order
                tasks = min(n_blocks, FREEZING_THREADS) if len(layout.parts(name, 0)) == 1 else 1
            fit = budget.fit(problem, needs[name], tasks)
            seconds = share * forecast.stage(name, needs[name], fit.allowance, n_blocks, frozen=frozen)
            disk, files = int(share * needs[name].disk), int(share * layout.n_files(name))
            if budget.topology.processes and share and name in layout.using_model[-1:]:
                disk += problem.parameter_bytes  # the file from which the workers map the weights
            stages[name] = StagePlan(**vars(fit), remaining=share, disk=disk, files=files, seconds=seconds)
        need, fit, _ = fit_solver(problem, blocks, budget, self.request, route)
        seconds = forecast.solver(self.request, route)
        stages["spectrum"] = StagePlan(
            **vars(fit), remaining=1.0, disk=need.disk, files=solver_files(problem, self.request), seconds=seconds
        )
        return Plan(problem, blocks, budget, self.request, route, stages, self.rates)
