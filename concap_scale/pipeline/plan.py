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
from concap_scale.kernels import label_dtype
from concap_scale.pipeline.needs import MB, Need, basis_block_bytes, spectrum_need, stage_needs
from concap_scale.pipeline.rates import Rates
from concap_scale.pipeline.request import Request
from concap_scale.spectrum import MAX_DEPTH, WIDTH
from concap_scale.store import Blocks, Manifest, Problem
from concap_scale.store.layout import Layout

USABLE = 0.92  # of the budget; the rest is for what the allocator holds back
LIBRARY_BYTES = 420 * MB  # Python, NumPy, Dask, zarr and Numba while it compiles
TORCH_BYTES = 280 * MB
CUDA_BYTES = 1500 * MB  # of host memory, for a context and its libraries
TASK_SECONDS = 0.01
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
    def seconds(self) -> float:
        return sum(stage.seconds for stage in self.stages.values())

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
        needs, stages = stage_needs(self.problem, self.blocks), {}
        for name in layout.stages:
            if name != "similarity" or route == "tiles":
                frozen = name in layout.frozen
                tasks = min(layout.n_blocks(name), FREEZING_THREADS if frozen else self.topology.slots)
                stage = self._fit(name, needs[name], tasks, remaining.get(name, 1.0))
                seconds = self._block_seconds(stage, needs[name], frozen) + TASK_SECONDS * layout.n_blocks(name) / tasks
                stages[name] = replace(stage, seconds=seconds * stage.remaining)

        need = spectrum_need(self.problem, self.blocks, self.request, route)
        n, m = self.problem.n_concepts, self.problem.n_points
        tasks = (
            math.ceil(m / self.blocks.stripe)
            if route == "implicit"
            else math.comb(math.ceil(n / self.blocks.tile) + 1, 2)
        )
        stage = self._fit("spectrum", need, tasks, 1.0)
        basis = 0
        if self.request.solver_for(n) != "exact":
            # The basis is read three times per step and the labels once, so it has the first claim on the room.
            spare = stage.allowance.cache_bytes * max(1, self.topology.processes)
            wanted = (min(MAX_DEPTH, self.request.expected_passes(n)) + 4) * basis_block_bytes(n)
            basis = min(wanted, max(spare // 3, spare - need.cacheable // self.topology.nodes))
            stage = self._fit("spectrum", replace(need, shared=need.shared + basis), tasks, 1.0, stage.least_memory)
        stages["spectrum"] = replace(stage, seconds=self._solver_seconds(stage, need, route))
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

    def _parallel(self, stage: StagePlan) -> int:
        return min(stage.allowance.at_once, self.topology.workers)

    def _uncached(self, stage: StagePlan, need: Need, *, owned: bool) -> float:
        """The share of the blocks that is read again each time. Owned blocks are kept by one process only."""
        topology, room = self.topology, stage.allowance.cache_bytes
        if topology.device == "cuda":
            room = (self.device_memory or 80_000 * MB) // 2
        keepers = max(1, topology.processes) * topology.nodes if owned else 1
        return max(0.0, 1 - room * keepers / max(1, need.cacheable))

    def _label_bytes(self) -> int:
        return self.problem.n_concepts * self.problem.n_points * label_dtype(self.problem.n_classes).itemsize

    def _block_seconds(self, stage: StagePlan, need: Need, frozen: bool) -> float:
        problem, rates = self.problem, self.rates
        n, m = problem.n_concepts, problem.n_points
        seconds = need.disk * rates.disk + (stage.name == "labels") * self._label_bytes() * rates.codec
        if frozen:  # read once to check it and once to copy it, on one thread
            return 3 * seconds
        if need.uses_model:
            seconds += n * rates.tangent / (problem.n_outputs + 1 if stage.name == "features" else 1)
        if stage.name == "labels":
            seconds += 2 * n * m * problem.n_features * (problem.n_classes - 1) * rates.flop
            seconds += n / self.blocks.batch * self._uncached(stage, need, owned=False) * need.cacheable * rates.disk
        if stage.name == "similarity":
            seconds += self._counting_seconds(stage, need)
        return seconds / self._parallel(stage)

    def _counting_seconds(self, stage: StagePlan, need: Need) -> float:
        n, tile = self.problem.n_concepts, min(self.blocks.tile, self.problem.n_concepts)
        reads = 1 + n / tile * self._uncached(stage, need, owned=False)
        return (
            n * (n + tile) / 2 * self.problem.n_points * self.rates.count
            + reads * self._label_bytes() * self.rates.codec
        )

    def _solver_seconds(self, stage: StagePlan, need: Need, route: str) -> float:
        n, m, rates = self.problem.n_concepts, self.problem.n_points, self.rates
        passes = self.request.expected_passes(n)
        if self.request.solver_for(n) == "exact":
            counting = self._counting_seconds(stage, need) / self._parallel(stage) if route == "implicit" else 0
            return counting + 7 * n**3 * rates.host_flop / math.sqrt(self.topology.workers)
        if route == "implicit":
            product, read = n * m * rates.implicit, self._label_bytes() * rates.codec
        else:
            product, read = n * n * rates.tiled, need.cacheable * rates.disk
        shared = passes * product + (1 + (passes - 1) * self._uncached(stage, need, owned=True)) * read
        # Three projections on a growing basis, two QRs in float64, and two small eigenproblems, per step.
        depth = min(passes, MAX_DEPTH)
        own = passes * (n * WIDTH**2 * (10 * depth + 120) + 12 * (depth * WIDTH) ** 3) * rates.host_flop
        if self.problem.has_targets:  # each class reads the labels once and is solved by itself
            shared += max(2, self.problem.n_classes) * self._label_bytes() * rates.codec
            own *= 2
        return (shared / self._parallel(stage) + own + 5 * TASK_SECONDS * passes) * (
            1.6 if m < n and self.problem.n_outputs else 1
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
