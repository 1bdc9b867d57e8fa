"""The memory of one solve: of a run's whole matrix, of a part of it, or of a mixture of several."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from concap_scale.errors import InputError
from concap_scale.options import Request
from concap_scale.planning.budget import USABLE, Budget, Fit
from concap_scale.planning.needs import Need, basis_block_bytes, basis_columns, expected_passes, spectrum_need
from concap_scale.planning.routes import stored_route
from concap_scale.spectrum import max_depth
from concap_scale.stages.jobs import Allowance
from concap_scale.stages.stage2_tiles import LabelView
from concap_scale.store import Blocks, Problem
from concap_scale.tables import human_bytes

SLACK = 1.02  # packed stripes are padded


def fit_solver(problem: Problem, blocks: Blocks, budget: Budget, request: Request, route: str) -> tuple[Need, Fit, int]:
    """What stage 3 needs, how it fits, and how many bytes of its basis stay in memory."""
    n, m, topology = problem.n_concepts, problem.n_points, budget.topology
    need = spectrum_need(problem, blocks, budget.costs, request, route, in_driver=not topology.processes)
    by_stripes = route == "implicit" and problem.has_labels
    tasks = math.ceil(m / blocks.stripe) if by_stripes else math.comb(math.ceil(n / blocks.tile) + 1, 2)
    bare = budget.fit(problem, need, tasks)
    if request.solver_for(n) == "exact":
        return need, bare, 0
    # Stripes that are all kept need no room to pass through.
    keeping = replace(need, per_task=need.per_task - need.passing)
    kept = budget.fit(problem, keeping, tasks).allowance
    if not topology.processes and kept.cache_bytes >= SLACK * need.cacheable:
        need = keeping
    # Labels have the first claim on the room if they all fit, since decoding them costs more than reading the basis.
    spare = budget.fit(problem, need, tasks).allowance.cache_bytes * max(1, topology.processes)
    left = spare - int(SLACK * need.cacheable / topology.nodes)
    n_blocks = min(max_depth(n, request.tol), expected_passes(problem, request) + 3) + 1
    basis = min(n_blocks * basis_block_bytes(n), left if left >= 0 else spare // 3)
    fit = budget.fit(problem, replace(need, shared=need.shared + basis), tasks)
    return need, replace(fit, least_memory=bare.least_memory), basis


@dataclass(frozen=True)
class SolvePlan:
    """A route and an allowance for each of the matrices that are solved together."""

    routes: list[str]
    allowances: list[Allowance]
    basis_cache_bytes: int
    least_memory: int


def plan_solve(views: Sequence[LabelView], budget: Budget, request: Request) -> SolvePlan:
    size, count = views[0].shape[0], len(views)
    # A mixture adds a second dense matrix; or a second product, and two more bases' newest blocks and coefficients.
    iterating = 4 * basis_block_bytes(size) + 8 * basis_columns(size, request) ** 2
    added = int((count - 1) * (8 * size**2 if request.solver_for(size) == "exact" else iterating) / USABLE)
    left = replace(budget, topology=replace(budget.topology, memory=max(1, budget.topology.memory - added)))
    routes, fits, bases = [stored_route(view, request) for view in views], [], []
    for view, route in zip(views, routes, strict=True):
        manifest = view.store.manifest
        problem = replace(manifest.problem, n_concepts=size, n_points=view.shape[1])
        _, fit, basis = fit_solver(problem, manifest.blocks, left, request, route)
        fits.append(fit)
        bases.append(basis)
    cache = min(fit.allowance.cache_bytes for fit in fits) // count
    allowances = [replace(fit.allowance, cache_bytes=cache, device_share=1 / count) for fit in fits]
    return SolvePlan(routes, allowances, min(bases), max(fit.least_memory for fit in fits) + added)


def require_room(views: Sequence[LabelView], budget: Budget, request: Request) -> None:
    """Refuse, before any work, matrices that could not be solved together within the budget."""
    size, least = views[0].shape[0], plan_solve(views, budget, request).least_memory
    if least > budget.topology.memory:
        advice = ", or use --solver lanczos where the command has it" if request.solver_for(size) == "exact" else ""
        raise InputError(
            f"This analysis of {size:,} concepts needs {human_bytes(least)} of memory, and the budget is "
            f"{human_bytes(budget.topology.memory)}. Raise --memory{advice}."
        )
