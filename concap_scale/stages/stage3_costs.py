"""Reckons the memory and the time of one solve, and chooses between stored tiles and products from the labels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from concap_scale.errors import InputError
from concap_scale.kernels import label_dtype
from concap_scale.settings import EXACT_UP_TO, Request
from concap_scale.spectrum import max_depth
from concap_scale.spectrum.estimate import best_width
from concap_scale.spectrum.krylov import WIDTH
from concap_scale.spectrum.randomized import subspace_width
from concap_scale.stages.costs import CHECKPOINT_SECONDS, TASK_SECONDS, USABLE, Budget, Fit, Forecast, Need, count_tiles
from concap_scale.stages.jobs import Allowance
from concap_scale.stages.stage2_kernels import kernel_work
from concap_scale.stages.stage2_tiles import LabelView, counting_need, counting_seconds
from concap_scale.store.manifest import Blocks, Problem
from concap_scale.tables import human_bytes

EXACT_COSINE_UP_TO = 8192  # rows or columns, whichever are fewer; that solve takes 1.6 GB
PADDING = 1.02  # of packed stripes
DEVICE_ROW_BYTES = 2 * 12 * WIDTH  # of a pass's float32 vectors and float64 product, and of a pass that was dropped
VECTOR_COPIES = 4  # of a pass's vectors, at the disk's rate: to the workers, back, and into the checkpoint


def request_for(problem: Problem, request: Request) -> Request:
    """Name the exact solver where the cosine kernel has a small matrix, whose every eigenvalue one pass gives."""
    largest = EXACT_COSINE_UP_TO if request.solver == "auto" else EXACT_UP_TO
    if problem.kernel == "cosine" and problem.matrix_size <= largest:
        return replace(request, solver="exact")
    return request


def candidate_routes(problem: Problem, request: Request) -> list[str]:
    """List the routes that a run may take. The planner takes the quickest of those that fit."""
    if problem.kind == "matrix" and request.similarity == "implicit":
        raise InputError("--similarity implicit multiplies straight from labels, and --matrix has none.")
    if problem.kind == "embeddings":
        if request.similarity == "tiles":
            raise InputError("The tiles of --embeddings are computed on the fly. Leave out --similarity tiles.")
        return ["implicit"]
    if request.similarity != "auto":
        return [request.similarity]
    # The exact solver needs the counts either way, and stored ones survive an interruption.
    needs_counts = problem.kind == "matrix" or request.solver_for(problem.n_concepts) == "exact"
    return ["tiles"] if needs_counts else ["implicit", "tiles"]


def stored_route(view: LabelView, request: Request) -> str:
    """Return the route to a matrix that needs only what its run holds already."""
    store = view.store
    if store.manifest.problem.kind == "matrix":
        return "tiles"
    if store.manifest.problem.kind == "embeddings" or not view.is_whole or request.similarity == "implicit":
        return "implicit"
    if request.similarity == "tiles" and store.missing("similarity"):
        raise InputError(
            f"{store.path} has no stored tiles, and an analysis adds none. Leave out --similarity, "
            "or first run `concap resume --similarity tiles` on it."
        )
    return "implicit" if store.missing("similarity") else "tiles"


def basis_block_bytes(size: int) -> int:
    return 4 * WIDTH * size


def basis_columns(size: int, request: Request) -> int:
    """Return the most columns that a Lanczos basis can have."""
    return min(size, (min(max_depth(size, request.tol), request.max_passes) + 1) * WIDTH)


def expected_passes(problem: Problem, request: Request) -> int:
    """Project the passes of a solve. Labels on fewer points than concepts have a steeper tail, and take more."""
    fewer_points = min(1.5, max(1, problem.n_concepts / problem.n_points) ** 0.2)
    n, tol = problem.n_concepts, request.tol
    wider = best_width(n, tol, problem.n_points) / best_width(n, tol)  # twice the probes need a third more passes
    return min(request.max_passes, round(fewer_points * wider**0.4 * request.expected_passes(n)))


def _solver_need(problem: Problem, blocks: Blocks, budget: Budget, request: Request, route: str) -> Need:
    n, m, costs = problem.n_concepts, problem.n_points, budget.costs
    block, tile = basis_block_bytes(n), min(n, blocks.tile)
    if request.solver_for(n) == "exact" and problem.kind == "embeddings":
        return Need(kernel_work(problem, blocks, is_exact=True).task_bytes, 24 * problem.matrix_size**2)
    if request.solver_for(n) == "exact":
        return replace(counting_need(problem, blocks), shared=8 * n * (n + 4 * WIDTH) + 24 * tile**2, disk=16 * n)
    vectors = block if request.solver == "randomized" else block * best_width(n, request.tol, m) // WIDTH
    # Workers that are threads of the driver take turns with its algebra, so the two share some of their memory.
    # Other workers send their float64 products all at once.
    processes = budget.topology.processes * budget.topology.nodes
    shared = (11 + 2 * processes if processes else 8) * vectors + 7 * 8 * basis_columns(n, request) ** 2
    disk = (expected_passes(problem, request) + 2) * block
    if request.solver == "randomized":
        subspace = subspace_width(request.rank) // WIDTH * block
        shared, disk = shared + 7 * subspace, (Request(tol=request.tol).expected_passes(n) + 2) * block + 3 * subspace
    need = Need(
        5 * vectors,
        shared,
        disk=disk,
        device_shared=DEVICE_ROW_BYTES * (n + (problem.n_features if problem.kernel else 0)),
    )
    if problem.kind == "embeddings":
        work, rows = kernel_work(problem, blocks), 16 * tile * problem.n_features
        return replace(
            need, per_task=need.per_task + work.task_bytes, cacheable=work.stored_bytes, device_per_task=rows
        )
    size, label_bytes = costs.labels_per_code(problem.n_classes), label_dtype(problem.n_classes).itemsize
    passing = 2 * n * min(m, blocks.stripe) * label_bytes // size
    stripes = passing + 4 * blocks.band * blocks.stripe + costs.table_bytes(n, max(2, problem.n_classes))
    if route == "implicit":
        need = replace(need, per_task=need.per_task + stripes, passing=passing, device_per_task=passing)
        return replace(need, cacheable=n * m * label_bytes // size)
    # Parts of the labels are multiplied straight from them, on either route.
    tile_bytes = 4 if problem.kind == "matrix" or m > 65_535 else 2
    return replace(
        need,
        per_task=need.per_task + max(20 * tile**2, stripes if problem.has_labels else 0),
        cacheable=n * (n + tile) // 2 * tile_bytes,
        device_per_task=max(4 * tile**2, passing if problem.has_labels else 0),
    )


def _count_blocks(problem: Problem, blocks: Blocks, route: str) -> int:
    """Count the stripes or the tiles of a pass."""
    if route == "implicit" and problem.has_labels:
        return math.ceil(problem.n_points / blocks.stripe)
    return count_tiles(problem.n_concepts, blocks.tile)


def fit_solver(problem: Problem, blocks: Blocks, budget: Budget, request: Request, route: str) -> tuple[Need, Fit, int]:
    """Return what a solve needs, how it fits, and how many bytes of its basis stay in memory."""
    n, topology = problem.n_concepts, budget.topology
    need, tasks = _solver_need(problem, blocks, budget, request, route), _count_blocks(problem, blocks, route)
    bare = budget.fit(problem, need, tasks)
    if request.solver_for(n) == "exact":
        return need, bare, 0
    # Stripes that are all kept need no room to pass through.
    keeping = replace(need, per_task=need.per_task - need.passing)
    kept = budget.fit(problem, keeping, tasks).allowance
    if not topology.processes and kept.cache_bytes >= PADDING * need.cacheable:
        need = keeping
    # Labels have the first claim on the room if they all fit, since decoding them costs more than reading the basis.
    spare = budget.fit(problem, need, tasks).allowance.cache_bytes * max(1, topology.processes)
    left = spare - int(PADDING * need.cacheable / topology.nodes)
    n_blocks = min(max_depth(n, request.tol), expected_passes(problem, request) + 3) + 1
    basis = min(n_blocks * basis_block_bytes(n), left if left >= 0 else spare // 3)
    fit = budget.fit(problem, replace(need, shared=need.shared + basis), tasks)
    return need, replace(fit, least_memory=bare.least_memory), basis


class SolveTime(NamedTuple):
    """The seconds of a solve, and of the longest of its steps, each of which ends in a checkpoint."""

    seconds: float
    longest_step: float
    rounds: int = 1  # in which a step is taken, so that each ends in a checkpoint too


def project_solve(forecast: Forecast, request: Request, route: str, decoding: float = 0.0) -> SolveTime:
    """Project the time of one solve. `decoding` is what it takes to read the whole labels that a part is cut from."""
    problem, blocks, rates, topology = forecast.problem, forecast.blocks, forecast.rates, forecast.budget.topology
    need, fit, basis_bytes = fit_solver(problem, blocks, forecast.budget, request, route)
    n, m, passes = problem.n_concepts, problem.n_points, expected_passes(problem, request)
    parallel, is_exact = forecast.parallel(fit.allowance), request.solver_for(n) == "exact"
    host_flop = rates.host_flop / math.sqrt(min(8, topology.workers))  # bound by memory in part
    if problem.kind == "embeddings":
        # A product with a stored tile does 2 WIDTH flops for each entry.
        product = kernel_work(problem, blocks, is_exact=is_exact).flops * rates.tiled / (2 * WIDTH)
        read = need.cacheable * rates.disk * (2 if problem.kernel == "cosine" else 1)
        if is_exact:
            seconds = (product + read) / parallel + 7 * problem.matrix_size**3 * host_flop
            return SolveTime(seconds, seconds)
    elif is_exact:
        counting = counting_seconds(forecast, fit.allowance) + decoding if route == "implicit" else 0
        seconds = counting / parallel + 7 * n**3 * host_flop
        return SolveTime(seconds, seconds)
    elif route == "implicit":
        product, read = n * m * rates.implicit, forecast.codec_seconds + decoding
    else:
        product, read = n * n * rates.tiled, need.cacheable * rates.disk
    # What is not kept is read again for each step, and a pass has two steps if the probes are few.
    steps, owners = passes * WIDTH // best_width(n, request.tol, m), max(1, topology.processes) * topology.nodes
    n_blocks = _count_blocks(problem, blocks, route)
    each_step = passes * product / steps + forecast.traffic_seconds(need, fit.allowance, n_blocks, owners)
    on_workers = steps * each_step + (1 + (steps - 1) * forecast.uncached_share(need, fit.allowance, owners)) * read
    # Each step has a projection on a growing basis, a QR in float64, and two small eigenproblems.
    depth = min(passes, max_depth(n, request.tol))
    algebra = passes * (n * WIDTH**2 * (3 * depth + 80) + 12 * (depth * WIDTH) ** 3) * host_flop
    unkept = max(0, depth * basis_block_bytes(n) - basis_bytes)
    moved = passes * VECTOR_COPIES * basis_block_bytes(n) + steps * unkept**2 / (2 * depth * basis_block_bytes(n))
    seconds = on_workers / parallel + algebra + moved * rates.disk + 3 * TASK_SECONDS * passes
    # The first step reads every block. A round has at least one block for each worker.
    first_step = (each_step + read) / parallel
    rounds = min(math.ceil(first_step / CHECKPOINT_SECONDS), math.ceil(n_blocks / parallel))
    return SolveTime(seconds, first_step / max(1, rounds), rounds)


def decoding_seconds(forecast: Forecast, request: Request) -> float:
    """Return what it takes to decode, for one part of the labels, those stripes that the workers do not keep."""
    topology = forecast.budget.topology
    need, fit, _ = fit_solver(forecast.problem, forecast.blocks, forecast.budget, request, "implicit")
    owners = max(1, topology.processes) * topology.nodes
    return forecast.codec_seconds * forecast.uncached_share(need, fit.allowance, owners)


@dataclass(frozen=True)
class SolvePlan:
    """A route and an allowance for each of the matrices that are solved together."""

    routes: list[str]
    allowances: list[Allowance]
    basis_cache_bytes: int
    least_memory: int
    rounds: int  # in which a pass is taken


def plan_solve(views: Sequence[LabelView], budget: Budget, request: Request) -> SolvePlan:
    size, count = views[0].shape[0], len(views)
    # A mixture adds a second dense matrix; or a second product, and two more bases' newest blocks and coefficients.
    iterating = 4 * basis_block_bytes(size) + 8 * basis_columns(size, request) ** 2
    added = int((count - 1) * (8 * size**2 if request.solver_for(size) == "exact" else iterating) / USABLE)
    left = replace(budget, topology=replace(budget.topology, memory=max(1, budget.topology.memory - added)))
    routes, fits, bases, rounds = [stored_route(view, request) for view in views], [], [], 1
    for view, route in zip(views, routes, strict=True):
        manifest = view.store.manifest
        problem = replace(manifest.problem, n_concepts=size, n_points=view.shape[1])
        _, fit, basis = fit_solver(problem, manifest.blocks, left, request, route)
        fits.append(fit)
        bases.append(basis)
        decoding = 0.0
        if not view.is_whole:
            decoding = decoding_seconds(Forecast.assumed(manifest.problem, manifest.blocks, left), request)
        forecast = Forecast.assumed(problem, manifest.blocks, left)
        rounds = max(rounds, project_solve(forecast, request, route, decoding).rounds)
    cache = min(fit.allowance.cache_bytes for fit in fits) // count
    allowances = [replace(fit.allowance, cache_bytes=cache, device_share=1 / count) for fit in fits]
    return SolvePlan(routes, allowances, min(bases), max(fit.least_memory for fit in fits) + added, rounds)


def require_room(views: Sequence[LabelView], budget: Budget, request: Request) -> None:
    """Refuse, before any work, matrices that could not be solved together within the budget."""
    size, least = views[0].shape[0], plan_solve(views, budget, request).least_memory
    if least > budget.topology.memory:
        advice = ", or use --solver lanczos where the command has it" if request.solver_for(size) == "exact" else ""
        raise InputError(
            f"This analysis of {size:,} concepts needs {human_bytes(least)} of memory, and the budget is "
            f"{human_bytes(budget.topology.memory)}. Raise --memory{advice}."
        )
