"""The workers and the memory that a call has, and how many tasks of a stage fit in them."""

import math
from dataclasses import dataclass, field

import psutil

from concap_scale.cluster import Topology
from concap_scale.kernels import Costs, costs_of
from concap_scale.planning.needs import MB, Need
from concap_scale.stages.jobs import Allowance
from concap_scale.store import Problem

USABLE = 0.92  # of the budget; the rest is for what the allocator holds back
LIBRARY_BYTES = 380 * MB  # Python, NumPy, Dask, zarr and Numba while it compiles
TORCH_BYTES = 240 * MB


@dataclass(frozen=True)
class Fit:
    """A stage within a budget. Both sizes are in bytes on one node."""

    allowance: Allowance
    least_memory: int  # with one task at a time and no cache
    peak_memory: int


@dataclass(frozen=True)
class Budget:
    """`resident` is what the calling process held when the budget was made."""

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

    @property
    def device_cache_bytes(self) -> int:
        """What one GPU is counted on to keep of the blocks, before the host's cache is used. It is 0 on the CPU."""
        assumed = self.costs.device_cache_bytes
        return self.device_bytes // 2 if assumed and self.device_bytes else assumed

    def allowance(self, at_once: int = 1, cache_bytes: int = 0) -> Allowance:
        return Allowance(self.topology.device, self.device_memory, at_once, cache_bytes, kernels=self.topology.kernels)

    def fit(self, problem: Problem, need: Need, tasks: int) -> Fit:
        """Run as many of the `tasks` at once as there is room for, and give what is left to the caches."""
        topology, processes = self.topology, max(1, self.topology.processes)
        fixed = self._idle_bytes(problem) + need.shared + (self.model_bytes(problem) if need.uses_model else 0)
        room = int(topology.memory * USABLE) - fixed
        per_node = max(1, min(math.ceil(min(tasks, topology.slots) / topology.nodes), room // need.per_task))
        cache = max(0, room - per_node * need.per_task) // processes
        if topology.process_memory is not None:  # Dask pauses a worker for good at 80% of its limit
            busy = LIBRARY_BYTES + TORCH_BYTES + need.per_task * math.ceil(per_node / processes)
            busy += self.worker_model_bytes(problem) if need.uses_model else 0
            cache = max(0, min(cache, int(0.6 * topology.process_memory) - busy))
        kept = min(cache * processes, max(0, need.cacheable - self.device_cache_bytes * processes))
        allowance = self.allowance(min(per_node * topology.nodes, topology.slots), cache)
        return Fit(allowance, math.ceil((fixed + need.per_task) / USABLE), fixed + per_node * need.per_task + kept)

    def worker_model_bytes(self, problem: Problem) -> int:
        """A worker process holds the weights once, and once more while a further thread builds its network."""
        topology = self.topology
        several_networks = topology.device == "cpu" and topology.slots > topology.processes * topology.nodes
        return problem.parameter_bytes * (2 if several_networks else 1)

    def model_bytes(self, problem: Problem) -> int:
        """The copies of the model on one node. The driver has one, and a second while it builds a network."""
        in_workers = self.topology.processes * self.worker_model_bytes(problem)
        return problem.parameter_bytes + max(problem.parameter_bytes, in_workers)

    def _idle_bytes(self, problem: Problem) -> int:
        """What our processes on a node hold before any work."""
        uses_torch = problem.kind == "model" or (problem.kind == "concepts" and self.costs.labels_with_torch)
        libraries = LIBRARY_BYTES + (TORCH_BYTES if uses_torch else 0)
        # Some builds of torch are heavier. Past 1 GB, though, the memory is the caller's own.
        driver = max(libraries, min(self.resident + 150 * MB, 1000 * MB, self.topology.memory // 2))
        return driver + self.topology.processes * (libraries + self.costs.process_bytes)
