"""How long each stage will take, from the work in it and the rates of one worker."""

import math
from dataclasses import dataclass, replace

from concap_scale.kernels import label_dtype
from concap_scale.options import EXACT_UP_TO, Request
from concap_scale.planning.budget import Budget
from concap_scale.planning.embeddings import kernel_work
from concap_scale.planning.needs import Need, basis_block_bytes, expected_passes, has_context, has_large_classes
from concap_scale.planning.rates import SCORE_FLOPS, Rates
from concap_scale.planning.solves import fit_solver
from concap_scale.spectrum import WIDTH, best_width, max_depth
from concap_scale.spectrum.extrapolation import PART_TOL
from concap_scale.stages.jobs import Allowance
from concap_scale.store import Blocks, Problem

TASK_SECONDS = 0.01
CLASS_SECONDS = 0.0005  # of handling one small class
VECTOR_COPIES = 4  # of a pass's vectors, at the disk's rate: to the workers, back, and into the checkpoint
INFLUENCE_POINTS = 3000  # evaluation points whose influence is found
INFLUENCE_SECONDS = 2e-8  # for each of their labels, on a core of the assumed speed


@dataclass(frozen=True)
class Forecast:
    problem: Problem
    blocks: Blocks
    budget: Budget
    rates: Rates

    def stage(self, name: str, need: Need, allowance: Allowance, n_blocks: int, *, frozen: bool) -> float:
        problem, rates = self.problem, self.rates
        n, m = problem.n_concepts, problem.n_points
        seconds = need.disk * rates.disk + (self._label_codec if name == "labels" else 0)
        if frozen:  # the user's array is read twice, on one thread: to check it and to copy it
            return 2 * seconds
        forward = rates.tangent / (problem.n_outputs + 1)
        if name.endswith("features"):
            seconds += (m if name == "eval_features" else n) * forward
        elif need.uses_model:  # the test data goes through the model just before
            test_batches = math.ceil(problem.n_test_points / self.blocks.model)
            seconds += n * rates.tangent + problem.n_test_points * forward + test_batches * TASK_SECONDS
        if name == "labels":
            seconds += n * m * (problem.n_classes - 1) * (2 * problem.n_features + SCORE_FLOPS) * rates.flop
            seconds += n / self.blocks.batch * self._uncached(need, allowance, 1) * need.cacheable * rates.disk
        if name == "similarity":
            seconds += self._counting(need, allowance)
        return (seconds + n_blocks * TASK_SECONDS) / self._parallel(allowance)

    def solver(self, request: Request, route: str) -> float:
        """Stage 3: the whole matrix, then the parts of it that the result reports, and the context."""
        problem = self.problem
        n, m, classes = problem.n_concepts, problem.n_points, max(1, problem.n_classes)
        seconds = self._solve(request, route)
        if problem.samples_its_points:
            loose = replace(request, tol=max(request.tol, PART_TOL))
            seconds += sum(count * self._part(loose, n, m // count) for count in (2, 4))
        if has_large_classes(problem):
            seconds += classes * self._part(request, n // classes, m // classes)
        elif problem.has_targets:
            each = self._of(n // classes, m // classes)._solve(replace(request, solver="exact"), "implicit")
            seconds += self._sweep + min(n, classes) * (each + CLASS_SECONDS)
        if has_context(problem, request):
            halves = replace(request, solver="auto" if n <= EXACT_UP_TO else "lanczos", tol=PART_TOL)
            seconds += 2 * self._part(halves, n // 2, m if problem.has_eval_data else m // 2)
            sums = n * min(m, INFLUENCE_POINTS) * INFLUENCE_SECONDS * self.rates.host_flop / Rates.host_flop
            seconds += self._sweep + sums / self.budget.topology.slots
        return seconds

    def _of(self, n_concepts: int, n_points: int) -> "Forecast":
        return replace(self, problem=replace(self.problem, n_concepts=max(1, n_concepts), n_points=max(1, n_points)))

    def _part(self, request: Request, n_concepts: int, n_points: int) -> float:
        """Some scattered rows and columns, to read which every chunk of the labels is decoded."""
        return self._of(n_concepts, n_points)._solve(request, "implicit", self._label_codec)

    def _solve(self, request: Request, route: str, decoding: float = 0.0) -> float:
        problem, rates, topology = self.problem, self.rates, self.budget.topology
        need, fit, basis_bytes = fit_solver(problem, self.blocks, self.budget, request, route)
        n, m, passes = problem.n_concepts, problem.n_points, expected_passes(problem, request)
        parallel = self._parallel(fit.allowance)
        host_flop = rates.host_flop / math.sqrt(min(8, topology.workers))  # bound by memory in part
        if problem.kind == "embeddings":
            product, read = kernel_work(problem, self.blocks).flops * self._kernel_flop, need.cacheable * rates.disk
            if request.solver_for(n) == "exact":
                return (product + read) / parallel + 7 * problem.matrix_size**3 * host_flop
        elif request.solver_for(n) == "exact":
            counting = self._counting(need, fit.allowance) + decoding if route == "implicit" else 0
            return counting / parallel + 7 * n**3 * host_flop
        elif route == "implicit":
            product, read = n * m * rates.implicit, self._label_codec + decoding
        else:
            product, read = n * n * rates.tiled, need.cacheable * rates.disk

        # What is not kept is read again for each step, and a pass has two steps if the probes are few.
        steps = passes * WIDTH // best_width(n, request.tol, m)
        uncached = self._uncached(need, fit.allowance, max(1, topology.processes) * topology.nodes)
        on_workers = passes * product + (1 + (steps - 1) * uncached) * read
        # Per step: a projection on a growing basis, a QR in float64, and two small eigenproblems.
        depth = min(passes, max_depth(n, request.tol))
        algebra = passes * (n * WIDTH**2 * (3 * depth + 80) + 12 * (depth * WIDTH) ** 3) * host_flop
        unkept = max(0, depth * basis_block_bytes(n) - basis_bytes)
        moved = passes * VECTOR_COPIES * basis_block_bytes(n) + steps * unkept**2 / (2 * depth * basis_block_bytes(n))
        return on_workers / parallel + algebra + moved * rates.disk + 3 * TASK_SECONDS * passes

    @property
    def _sweep(self) -> float:
        """Seconds for all the workers to read every label once."""
        return self._label_codec / self.budget.topology.workers

    @property
    def _kernel_flop(self) -> float:
        """A product with a stored tile does `2 WIDTH` flops for each entry."""
        return self.rates.tiled / (2 * WIDTH)

    @property
    def _label_codec(self) -> float:
        """Seconds for one worker, with all its threads, to read or to write every label."""
        problem = self.problem
        label_bytes = problem.n_concepts * problem.n_points * label_dtype(problem.n_classes).itemsize
        return label_bytes * self.rates.codec / self.budget.topology.threads_per_worker

    def _parallel(self, allowance: Allowance) -> int:
        return min(allowance.at_once, self.budget.topology.workers)

    def _uncached(self, need: Need, allowance: Allowance, owners: int) -> float:
        """The share of the blocks that is read again each time, when `owners` processes keep different ones."""
        room = allowance.cache_bytes + self.budget.device_cache_bytes
        return max(0.0, 1 - room * owners / max(1, need.cacheable))

    def _counting(self, need: Need, allowance: Allowance) -> float:
        n, tile = self.problem.n_concepts, min(self.blocks.tile, self.problem.n_concepts)
        reads = 1 + n / tile * self._uncached(need, allowance, 1)
        return n * (n + tile) / 2 * self.problem.n_points * self.rates.count + reads * self._label_codec
