"""The plan: route, solver, and each stage's concurrency, memory, disk and time. Over budget, it is refused."""

import math
import shutil
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from concap_scale.cluster import Topology
from concap_scale.errors import InputError
from concap_scale.jobs import Allowance
from concap_scale.pipeline.forecast import Forecast, start_seconds
from concap_scale.pipeline.needs import MB, Need, basis_block_bytes, spectrum_need, stage_needs
from concap_scale.pipeline.rates import Rates
from concap_scale.pipeline.request import Request
from concap_scale.spectrum import max_depth
from concap_scale.store import Blocks, Manifest, Problem
from concap_scale.store.layout import Layout

USABLE = 0.92  # of the budget; the rest is for what the allocator holds back
LIBRARY_BYTES = 380 * MB  # Python, NumPy, Dask, zarr and Numba while it compiles
TORCH_BYTES = 240 * MB
CUDA_BYTES = 1500 * MB  # of host memory, for a context and its libraries
FREEZING_THREADS = 4


def human_bytes(size: float) -> str:
    power = min(6, max(0, int(math.log10(max(1, size)) // 3)))
    return f"{size / 1000**power:.3g} {('B', 'kB', 'MB', 'GB', 'TB', 'PB', 'EB')[power]}".replace("1e+03", "1000")


@dataclass(frozen=True)
class StagePlan:
    name: str
    remaining: float  # the share of its work that is still to do
    allowance: Allowance
    least_memory: int  # on one node, with one task at a time and no cache
    peak_memory: int
    disk: int  # still to be written
    seconds: float


@dataclass(frozen=True)
class Plan:
    problem: Problem
    blocks: Blocks
    topology: Topology
    request: Request
    similarity: str  # "tiles" or "implicit"
    stages: dict[str, StagePlan]
    basis_cache_bytes: int
    calibrated: bool  # otherwise the times are a projection from assumed rates

    @property
    def solver(self) -> str:
        return self.request.solver_for(self.problem.n_concepts)

    @property
    def disk(self) -> int:
        return sum(stage.disk for stage in self.stages.values())

    @property
    def start_seconds(self) -> float:
        return start_seconds(self.problem, self.topology)

    @property
    def seconds(self) -> float:
        return self.start_seconds + sum(stage.seconds for stage in self.stages.values())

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
            "stages": [{name: getattr(stage, name) for name in ("name", *totals)} for stage in self.stages.values()],
        }


@dataclass(frozen=True)
class Planner:
    problem: Problem
    blocks: Blocks
    topology: Topology
    request: Request
    rates: Rates
    device_memory: int | None = None

    def plan(self, remaining: dict[str, float] | None = None) -> Plan:
        """With `--similarity auto`, the quicker of the routes that fit in memory."""
        routes = ["implicit", "tiles"] if self.request.similarity == "auto" else [self.request.similarity]
        if self.problem.kind == "matrix":
            if routes == ["implicit"]:
                raise InputError("--similarity implicit multiplies straight from labels, and --matrix has none.")
            routes = ["tiles"]
        elif len(routes) > 1 and self.request.solver_for(self.problem.n_concepts) == "exact":
            routes = ["tiles"]  # the counts are needed either way, and stored ones survive an interruption
        plans = [self._plan(route, remaining or {}) for route in routes]
        return min(plans, key=lambda plan: (_over_budget(plan) is not None, plan.seconds))

    def _plan(self, route: str, remaining: dict[str, float]) -> Plan:
        layout = Layout(Manifest(self.problem, self.blocks, {}))
        forecast = Forecast(self.problem, self.blocks, self.topology, self.rates)
        needs, stages = stage_needs(self.problem, self.blocks), {}
        for name in layout.stages:
            if name != "similarity" or route == "tiles":
                frozen, n_blocks = name in layout.frozen, layout.n_blocks(name)
                tasks = min(n_blocks, FREEZING_THREADS) if frozen else n_blocks
                stage = self._fit(name, needs[name], tasks, remaining.get(name, 1.0))
                seconds = forecast.stage(name, needs[name], stage.allowance, n_blocks, frozen=frozen)
                stages[name] = replace(stage, seconds=seconds * stage.remaining)

        need = spectrum_need(self.problem, self.blocks, self.request, route)
        n, m = self.problem.n_concepts, self.problem.n_points
        n_tiles = math.comb(math.ceil(n / self.blocks.tile) + 1, 2)
        tasks = math.ceil(m / self.blocks.stripe) if route == "implicit" else n_tiles
        stage = self._fit("spectrum", need, tasks, 1.0)
        basis = 0
        if self.request.solver_for(n) != "exact":
            # The basis is read twice per step and the labels once, so it has the first claim on the room.
            spare = stage.allowance.cache_bytes * max(1, self.topology.processes)
            blocks = min(max_depth(n, self.request.tol), self.request.expected_passes(n) + 3) + 1
            basis = min(blocks * basis_block_bytes(n), max(spare // 3, spare - need.cacheable // self.topology.nodes))
            stage = self._fit("spectrum", replace(need, shared=need.shared + basis), tasks, 1.0, stage.least_memory)
        stages["spectrum"] = replace(stage, seconds=forecast.solver(self.request, route, need, stage.allowance))
        return Plan(self.problem, self.blocks, self.topology, self.request, route, stages, basis, self.rates.measured)

    def _base_bytes(self) -> int:
        """What our processes on a node hold before any work."""
        libraries = LIBRARY_BYTES + TORCH_BYTES * (self.problem.kind == "model")
        # Some builds of torch are heavier. Past 1 GB, though, the memory is the caller's own.
        driver = max(
            libraries, min(psutil.Process().memory_info().rss + 150 * MB, 1000 * MB, self.topology.memory // 2)
        )
        return driver + self.topology.processes * (libraries + CUDA_BYTES * (self.topology.device == "cuda"))

    def _fit(self, name: str, need: Need, tasks: int, remaining: float, least: int | None = None) -> StagePlan:
        topology, processes = self.topology, max(1, self.topology.processes)
        fixed = (
            self._base_bytes() + need.shared + need.uses_model * 2 * self.problem.parameter_bytes * topology.processes
        )
        room = int(topology.memory * USABLE) - fixed
        per_node = max(1, min(math.ceil(min(tasks, topology.slots) / topology.nodes), room // need.per_task))
        cache = max(0, room - per_node * need.per_task) // processes
        if topology.process_memory is not None:  # Dask pauses a worker for good at 80% of its limit
            busy = LIBRARY_BYTES + TORCH_BYTES + need.per_task * math.ceil(per_node / processes)
            cache = max(0, min(cache, int(0.6 * topology.process_memory) - busy))
        at_once = min(per_node * topology.nodes, topology.slots)
        kept = 0 if topology.device == "cuda" else min(cache * processes, need.cacheable)
        return StagePlan(
            name,
            remaining,
            Allowance(topology.device, self.device_memory, at_once, cache),
            least or math.ceil((fixed + need.per_task) / USABLE),
            fixed + per_node * need.per_task + kept,
            int(need.disk * remaining),
            0.0,
        )


def _over_budget(plan: Plan) -> StagePlan | None:
    worst = max((stage for stage in plan.stages.values() if stage.remaining), key=lambda stage: stage.least_memory)
    return worst if worst.least_memory > plan.topology.memory else None


def refuse_unless_it_fits(plan: Plan, folder: Path) -> None:
    problem = plan.problem
    fewer = ["fewer points (--samples)"] if problem.n_outputs else []
    if stage := _over_budget(plan):
        options = [f"--memory {human_bytes(stage.least_memory * 1.01).replace(' ', '')}"]
        if stage.name == "spectrum" and plan.solver != "lanczos":
            options += ["--solver lanczos (with --tol 0.0002 or more)" if plan.solver == "exact" else "a lower --rank"]
        elif stage.name in ("concepts", "labels") and problem.kind == "model":
            options += ["--layer with a narrower layer", "--resize", "--eval-points"]
        raise InputError(
            f"The {stage.name} stage needs {human_bytes(stage.least_memory)} of memory, and the budget is "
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
