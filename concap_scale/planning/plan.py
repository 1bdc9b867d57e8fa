"""Makes the plan of a run: its block sizes, its route, and each stage's concurrency, memory, disk and time."""

import math
from dataclasses import asdict, dataclass, replace

from concap_scale.cluster.node import Topology
from concap_scale.kernels import label_dtype
from concap_scale.kernels.workspace import MAX_ROOM
from concap_scale.settings import Request
from concap_scale.spectrum.extrapolation import beyond_checked_range
from concap_scale.stages import stages_of, stages_on
from concap_scale.stages.costs import CHECKPOINT_SECONDS, Budget, Forecast, ModelTimes, Rates, StagePlan, assumed_rates
from concap_scale.stages.stage import Stage
from concap_scale.stages.stage1_labels import LEADER_BYTES
from concap_scale.stages.stage3_costs import candidate_routes
from concap_scale.stages.stage3_solves import plan_solves
from concap_scale.store.manifest import MAX_CLASSES, Blocks, Manifest, Problem

SHARD_BYTES = 256 << 20
FEWEST_SHARDS = 512  # before chunks are put together, since a shard is one task's work, and what a kill loses
MOST_SLOWDOWN = 1.5  # of a stage, for the sake of its checkpoints
MOST_BLOCKS = 1 << 16  # of a stage, for the same sake. Each leaves up to seven files and folders.
UNKNOWN_CARD = 16 << 30  # Blocks are chosen for this if the GPU is not known, since they cannot change afterwards.
MOST_SHARDS = 2048  # of one array; beyond that they grow past SHARD_BYTES


@dataclass(frozen=True)
class Plan:
    """What a job will do and cost. `stages` has those that write blocks, and then all of stage 3 as "spectrum"."""

    problem: Problem
    blocks: Blocks
    budget: Budget
    request: Request
    route: str  # "tiles" or "implicit"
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
    def hungriest_on_device(self) -> str:
        return max((stage.least_device_memory, name) for name, stage in self.stages.items() if stage.remaining)[1]

    @property
    def least_device_memory(self) -> int:
        """What each GPU must have, with one task at a time and the model's passes split as far as they go."""
        return self.stages[self.hungriest_on_device].least_device_memory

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

    @property
    def peak_device_memory(self) -> int:
        return max(stage.peak_device_memory for stage in self.stages.values())

    def to_dict(self) -> dict[str, object]:
        """Return what `concap plan --json` prints. Sizes are in bytes."""
        totals = ("peak_memory", "peak_device_memory", "disk", "files", "seconds")
        of_stage = (*totals, "checkpoint_seconds")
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
            "similarity": self.route,
            **{name: getattr(self, name) for name in ("solver", "calibrated", *totals)},
            "stages": [{"name": name} | {key: getattr(s, key) for key in of_stage} for name, s in self.stages.items()],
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
        forecast = Forecast(
            problem, self.blocks, budget, self.rates or assumed_rates(problem, self.blocks, budget.costs)
        )
        stages = stages_on(route, stages_of(manifest))
        plans = {stage.name: stage.plan(forecast, remaining.get(stage.name, 1.0)) for stage in stages}
        plans["spectrum"] = plan_solves(manifest, forecast, self.request, route)
        with_model = [stage.name for stage in stages if stage.uses_model and plans[stage.name].remaining]
        if with_model and budget.topology.processes:  # The workers map the weights from a file in the run.
            last = plans[with_model[-1]]
            plans[with_model[-1]] = replace(last, disk=last.disk + problem.parameter_bytes)
        return Plan(problem, self.blocks, budget, self.request, route, plans, self.rates)


def _size(*limits: float, least: int = 1) -> int:
    """Return the largest power of two within all the limits, so that smaller blocks divide larger ones."""
    return max(least, 1 << int(math.log2(max(1, min(limits)))))


def _shard_rows(n_rows: int, row_bytes: int, least: int) -> int:
    """Return the rows in one file, which holds at least one chunk of `least` rows."""
    needed = 1 << (math.ceil(n_rows / MOST_SHARDS) - 1).bit_length()
    return _size(SHARD_BYTES / row_bytes, n_rows / FEWEST_SHARDS, least=max(least, needed))


def choose_blocks(problem: Problem, budget: Budget) -> Blocks:
    """Choose blocks for a new run: as large as pays, yet with dozens of tasks to share out and to resume from."""
    blocks = _fit_passes(_fit_memory(problem, budget), problem, budget)
    for stage in stages_of(Manifest(problem, blocks, {})):
        if stage.sized_by and not stage.is_copied:
            blocks = _fit_checkpoints(stage, budget, blocks)
    return blocks


def _fit_checkpoints(like: Stage, budget: Budget, blocks: Blocks) -> Blocks:
    """Halve a stage's blocks until they end often enough, unless they would be too many, or much slower in all.

    They would be slower if most of their time went to reading the evaluation points, which every block must do.
    """
    problem, chosen, first_seconds = like.problem, blocks, 0.0
    while True:
        stage = type(like)(Manifest(problem, blocks, {}))
        plan = stage.plan(Forecast.assumed(problem, blocks, budget), 1.0)
        first_seconds = first_seconds or plan.seconds
        if plan.seconds > MOST_SLOWDOWN * first_seconds or stage.n_blocks > MOST_BLOCKS:
            return chosen
        chosen = blocks
        if plan.checkpoint_seconds <= CHECKPOINT_SECONDS or stage.block_rows == 1:
            return chosen
        halved = {name: min(getattr(blocks, name), stage.block_rows // 2) for name in stage.sized_by}
        blocks = _fit_passes(replace(blocks, **halved), problem, budget)


def _card_bytes(budget: Budget) -> float:
    """Return the memory of a GPU that blocks must fit. On a CPU it sets no limit."""
    if not budget.costs.device_bytes:
        return math.inf
    return budget.device_bytes or UNKNOWN_CARD


def _fit_passes(blocks: Blocks, problem: Problem, budget: Budget) -> Blocks:
    """Size the calls of the model: their points, the copies of each, and the outputs whose slopes they give."""
    costs, n_outputs = budget.costs, problem.n_outputs
    for_activations, for_slopes = budget.topology.memory / 15, budget.topology.memory / 24
    if costs.device_bytes:  # The threads take turns at the network, and each holds its own slopes and labels.
        free = max(0, _card_bytes(budget) - problem.parameter_bytes)
        for_activations, for_slopes = free / 3, min(MAX_ROOM, free / 24)
    pass_rows = min(costs.activation_bytes, for_activations) / max(1, problem.activation_bytes)
    n_slopes = for_slopes / (4 * max(1, problem.n_features))
    model = _size(blocks.batch, costs.model_rows, pass_rows, n_slopes / max(1, n_outputs))
    if costs.labels_in_place and not problem.keep_concepts:
        model = _size(model, min(MAX_ROOM, for_slopes) / (LEADER_BYTES * problem.n_points))
    outputs = MAX_CLASSES if n_slopes >= n_outputs else _size(n_slopes)
    # Each copy of a point adds to the forward pass, and saves passes. Their sum is least at this number.
    times = ModelTimes.of(problem, costs)
    best = math.sqrt(min(n_outputs, outputs) * times.each_pass / (model * times.forward))
    copies = _size(math.sqrt(2) * best, n_outputs / 6, outputs, pass_rows / model)
    return replace(blocks, model=model, copies=copies, outputs=outputs)


def _fit_memory(problem: Problem, budget: Budget) -> Blocks:
    """Size the chunks and the files of the stored arrays."""
    n, m, memory = problem.n_concepts, problem.n_points, budget.topology.memory
    costs, card = budget.costs, _card_bytes(budget)

    def chunk_bytes(n_vectors: int) -> float:
        """Return the size of a chunk. With fewer than `n_vectors` of D features, labelling is bound by memory."""
        wanted = max(min(memory / 60, costs.chunk_bytes), min(memory / 24, 4 * n_vectors * problem.n_features))
        return min(wanted, card / 64)

    point_bytes = 4 * max(1, problem.n_features, math.prod(problem.sample_shape))
    concept_bytes = 4 * max(1, problem.n_outputs * problem.n_features)
    label_bytes = label_dtype(problem.n_classes).itemsize
    tallest_band = _size(memory / 14 / (m * label_bytes))
    band = _size(1024, max(64, n / (32 if problem.n_outputs else 8)), tallest_band)
    batch = _size(band, costs.batch_rows, chunk_bytes(320) / concept_bytes, card / 32 / (m * label_bytes))
    points = _size(1024, chunk_bytes(128) / point_bytes)
    tile = _size(costs.tile_rows, max(256, n / 4), math.sqrt(card / 256))
    if problem.kind == "matrix":  # it arrives by rows, a tile's height at a time
        tile = _size(tile, memory / 14 / (8 * n), least=16)
    if problem.kind == "embeddings":
        tile = _size(tile, chunk_bytes(0) / point_bytes, least=16)
    widest_stripe = min(memory / 8, card / 32) / (n * label_bytes)
    return Blocks(
        points=points,
        model=batch,
        batch=batch,
        band=min(tallest_band, _shard_rows(n, m * label_bytes, least=min(band, 16 * batch))),
        stripe=_size(1024 if m < 1 << 17 else 2048, max(256, m / 7), widest_stripe, least=32),
        tile=tile,
        point_shard=_shard_rows(max(n, m), point_bytes, least=points),
        concept_shard=_shard_rows(n, concept_bytes, least=batch),
    )
