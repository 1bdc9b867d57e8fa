"""What a stage's costs are reckoned in: the memory that it needs, the budget that it has, and the rates of a worker."""

import math
from dataclasses import dataclass, field, replace

import psutil

from concap_scale.cluster.node import Topology
from concap_scale.data.points import TARGET_BYTES
from concap_scale.kernels import Costs, costs_of, label_dtype
from concap_scale.kernels.workspace import MAX_ROOM
from concap_scale.stages.jobs import DEVICE_USABLE, Allowance, device_cache_bytes
from concap_scale.store.manifest import Blocks, Problem

MB = 1_000_000
TASK_SECONDS = 0.01
LIGHT_MODEL_SECONDS = 60
CHECKPOINT_SECONDS = 300  # the most work, at the assumed rates, that a stop may lose
BLOCK_LAUNCHES = 10  # that a GPU takes for one block of points or of labels
SCORE_FLOPS = 50  # what storing and comparing one score costs, which counts when D is small
USABLE = 0.92  # of the budget; the rest is for what the allocator holds back
LIBRARY_BYTES = 380 * MB  # Python, NumPy, Dask, zarr and Numba while it compiles
TORCH_BYTES = 240 * MB


def count_tiles(size: int, tile: int) -> int:
    """Count the tiles on and above the diagonal of a square matrix."""
    return math.comb(math.ceil(size / tile) + 1, 2)


@dataclass(frozen=True)
class Need:
    """The bytes that a stage needs."""

    per_task: int
    shared: int = 0  # in the driver, however many tasks run
    cacheable: int = 0  # worth keeping, if there is room
    disk: int = 0
    passing: int = 0  # the part of `per_task` that holds cacheable blocks while they are in use
    # These three are on each GPU.
    device_shared: int = 0  # however many tasks run there
    device_per_task: int = 0
    device_wanted: int = 0  # on top of those, for work that is split further if the device has no room for it


@dataclass(frozen=True)
class Fit:
    """A stage within a budget. The sizes are in bytes, on one node or on one GPU."""

    allowance: Allowance
    least_memory: int  # with one task at a time and no cache
    peak_memory: int
    least_device_memory: int
    peak_device_memory: int


@dataclass(frozen=True)
class StagePlan(Fit):
    remaining: float  # the share of its work that is still to do
    disk: int  # still to be written
    files: int  # likewise, with folders
    seconds: float
    checkpoint_seconds: float  # from one checkpoint to the next


@dataclass(frozen=True)
class Budget:
    """The workers and the memory that a call has. `resident` is what its process held when the budget was made."""

    topology: Topology
    device_memory: int | None = None
    resident: int = field(default_factory=lambda: psutil.Process().memory_info().rss)

    @property
    def costs(self) -> Costs:
        return costs_of(self.topology.device, self.topology.kernels)

    @property
    def device_bytes(self) -> int | None:
        """The memory of one GPU that may be used, if the device or the user has told it."""
        return min(filter(None, [self.topology.device_memory, self.device_memory]), default=None)

    def device_cache_bytes(self, allowance: Allowance) -> int:
        """Return what one GPU is counted on to keep of the blocks, before the host's cache. It is 0 on the CPU."""
        return device_cache_bytes(self._counted_device_bytes, allowance.device_held)

    @property
    def _counted_device_bytes(self) -> int:
        """The memory of one GPU, as it is known or assumed. It is 0 on the CPU."""
        if not self.costs.device_bytes:
            return 0
        return self.device_bytes or self.costs.device_bytes

    def allowance(self) -> Allowance:
        return Allowance(self.topology.device, self.device_memory, kernels=self.topology.kernels)

    def fit(self, problem: Problem, need: Need, tasks: int, *, uses_model: bool = False) -> Fit:
        """Run as many of the `tasks` at once as there is room for, and give what is left to the caches."""
        topology, processes, on_gpu = self.topology, max(1, self.topology.processes), self._counted_device_bytes
        if not on_gpu:
            need = replace(need, device_shared=0, device_per_task=0, device_wanted=0)
        elif need.device_per_task:
            for_tasks = int(DEVICE_USABLE * on_gpu) - need.device_shared - need.device_wanted
            tasks = min(tasks, topology.workers * max(1, for_tasks // need.device_per_task))
        fixed = self._idle_bytes(problem) + need.shared + (self.model_bytes(problem) if uses_model else 0)
        room = int(topology.memory * USABLE) - fixed
        per_node = max(1, min(math.ceil(min(tasks, topology.slots) / topology.nodes), room // need.per_task))
        cache = max(0, room - per_node * need.per_task) // processes
        if topology.process_memory is not None:  # Dask pauses a worker for good at 80% of its limit
            busy = LIBRARY_BYTES + TORCH_BYTES + need.per_task * math.ceil(per_node / processes)
            busy += self.worker_model_bytes(problem) if uses_model else 0
            cache = max(0, min(cache, int(0.6 * topology.process_memory) - busy))
        at_once = min(per_node * topology.nodes, topology.slots)
        per_worker = math.ceil(at_once / topology.workers)
        held = need.device_shared + need.device_wanted + per_worker * need.device_per_task
        allowance = replace(
            self.allowance(), at_once=at_once, cache_bytes=cache, per_worker=per_worker, device_held=held
        )
        on_device = min(need.cacheable, self.device_cache_bytes(allowance))
        kept = min(cache * processes, max(0, need.cacheable - on_device * processes))
        return Fit(
            allowance,
            least_memory=math.ceil((fixed + need.per_task) / USABLE),
            peak_memory=fixed + per_node * need.per_task + kept,
            least_device_memory=math.ceil((need.device_shared + need.device_per_task) / DEVICE_USABLE),
            peak_device_memory=min(on_gpu, held + on_device + MAX_ROOM) if held else 0,
        )

    def worker_model_bytes(self, problem: Problem) -> int:
        """Return the weights in one worker process: one copy, and another while a further thread builds its network."""
        topology = self.topology
        several_networks = topology.device == "cpu" and topology.slots > topology.processes * topology.nodes
        return problem.parameter_bytes * (2 if several_networks else 1)

    def model_bytes(self, problem: Problem) -> int:
        """Return the bytes of all the copies of the model on one node. The driver has two while it builds a network."""
        in_workers = self.topology.processes * self.worker_model_bytes(problem)
        return problem.parameter_bytes + max(problem.parameter_bytes, in_workers)

    def _idle_bytes(self, problem: Problem) -> int:
        """Return what our processes on a node hold before any work."""
        uses_torch = problem.kind == "model" or (problem.kind == "concepts" and self.costs.labels_with_torch)
        libraries = LIBRARY_BYTES + (TORCH_BYTES if uses_torch else 0)
        # Some builds of torch are heavier. Past 1 GB, though, the memory is the caller's own.
        driver = max(libraries, min(self.resident + 150 * MB, 1000 * MB, self.topology.memory // 2))
        driver += problem.n_test_points * TARGET_BYTES
        return driver + self.topology.processes * (libraries + self.costs.process_bytes)


@dataclass(frozen=True)
class Rates:
    """Seconds per unit on one core or one GPU."""

    flop: float  # of labelling
    count: float  # per pair of concepts and point
    implicit: float  # per label and pass
    tiled: float  # per entry of the whole matrix and pass
    codec: float  # per byte of labels read or written
    tangent: float  # per point
    forward: float = 0.0  # of the model, per point
    host_flop: float = 1 / 80e9  # of the solver's own algebra, on one core of the driver
    disk: float = 1 / 1e9  # per byte
    upload: float = 1 / 10e9  # per byte that goes to a GPU


@dataclass(frozen=True)
class ModelTimes:
    """The assumed seconds of a model's passes on one worker."""

    forward: float  # for each row
    backward: float
    each_pass: float  # however few its rows: the launches, and reading the weights

    @classmethod
    def of(cls, problem: Problem, costs: Costs) -> "ModelTimes":
        forward, backward = problem.forward_flops, problem.backward_flops
        if not forward:  # They were not counted. A small convolutional network does about 20 for each weight.
            forward = backward = max(1, 5 * problem.parameter_bytes)
        after_the_layer = problem.parameter_bytes * min(1, backward / forward)
        each_pass = problem.operations * costs.launch + after_the_layer * costs.weight_byte
        return cls(forward * costs.model_flop, backward * costs.model_flop, each_pass)

    def tangent(self, blocks: Blocks, n_outputs: int) -> float:
        """Return the seconds for the slopes of so many outputs at one point."""
        n_forward, n_backward = math.ceil(n_outputs / blocks.outputs), math.ceil(n_outputs / blocks.copies)
        arithmetic = blocks.copies * (n_forward * self.forward + n_backward * self.backward)
        return arithmetic + (n_forward + n_backward) * self.each_pass / blocks.model

    def rates(self, blocks: Blocks, n_outputs: int, slowness: float = 1.0) -> dict[str, float]:
        """Return the model's fields of `Rates`, for a worker that takes `slowness` times as long as is assumed."""
        forward = self.forward + self.each_pass / blocks.model
        return {"tangent": slowness * self.tangent(blocks, n_outputs), "forward": slowness * forward}


def is_light_model(problem: Problem) -> bool:
    """Say whether one core would take all the tangents so soon that a GPU may wait for it."""
    times = ModelTimes.of(problem, costs_of("cpu"))
    passes = times.forward * problem.n_concepts + times.backward * problem.n_concepts * problem.n_outputs
    return passes < LIGHT_MODEL_SECONDS


def assumed_rates(problem: Problem, blocks: Blocks, costs: Costs) -> Rates:
    classes = max(2, problem.n_classes)
    implicit = costs.implicit(problem.n_concepts, classes)
    of_model = ModelTimes.of(problem, costs).rates(blocks, problem.n_outputs)
    return Rates(costs.flop, costs.count(classes), implicit, costs.tiled, costs.codec, **of_model)


@dataclass(frozen=True)
class Forecast:
    """A job's sizes, with the budget and the rates from which its times are projected."""

    problem: Problem
    blocks: Blocks
    budget: Budget
    rates: Rates

    @classmethod
    def assumed(cls, problem: Problem, blocks: Blocks, budget: Budget) -> "Forecast":
        return cls(problem, blocks, budget, assumed_rates(problem, blocks, budget.costs))

    def resized(self, n_concepts: int, n_points: int) -> "Forecast":
        """Return the forecast for a part of the labels."""
        return replace(self, problem=replace(self.problem, n_concepts=max(1, n_concepts), n_points=max(1, n_points)))

    @property
    def codec_seconds(self) -> float:
        """The time for one worker, with all its threads, to read or to write every label."""
        problem = self.problem
        label_bytes = problem.n_concepts * problem.n_points * label_dtype(problem.n_classes).itemsize
        return label_bytes * self.rates.codec / self.budget.topology.threads_per_worker

    def parallel(self, allowance: Allowance) -> int:
        return min(allowance.at_once, self.budget.topology.workers)

    def uncached_share(self, need: Need, allowance: Allowance, owners: int = 1) -> float:
        """Return the share of the blocks that is read again each time, when `owners` processes keep different ones."""
        room = allowance.cache_bytes + self.budget.device_cache_bytes(allowance)
        return max(0.0, 1 - room * owners / max(1, need.cacheable))

    def traffic_seconds(self, need: Need, allowance: Allowance, n_blocks: int, owners: int = 1) -> float:
        """Return what one sweep over the blocks takes in launches, and in uploads of those that a GPU does not keep."""
        if allowance.device == "cpu":
            return 0.0
        uploaded = max(0, need.cacheable - owners * self.budget.device_cache_bytes(allowance))
        return uploaded * self.rates.upload + n_blocks * BLOCK_LAUNCHES * self.budget.costs.launch
