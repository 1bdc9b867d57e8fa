"""How many bytes of memory and disk each stage needs. `bench/` holds these figures to the measured peaks."""

import math
from dataclasses import dataclass

import numpy as np

from concap_scale.kernels import LARGE_MODEL_BYTES, Costs, label_bits, label_dtype
from concap_scale.options import EXACT_UP_TO, Request
from concap_scale.planning.embeddings import SAMPLE_BYTES, kernel_work
from concap_scale.spectrum import WIDTH, best_width, max_depth, subspace_width
from concap_scale.stages.stage2_tiles import SLAB_POINTS
from concap_scale.store import Blocks, Problem

MB = 1_000_000
READ_BYTES = 60 * MB  # a reader's own buffers


@dataclass(frozen=True)
class Need:
    per_task: int
    shared: int = 0  # in the driver, however many tasks run
    cacheable: int = 0  # worth keeping, if there is room
    disk: int = 0
    uses_model: bool = False
    passing: int = 0  # the part of `per_task` that holds cacheable blocks while they are in use


def stage_needs(problem: Problem, blocks: Blocks, costs: Costs) -> dict[str, Need]:
    """The needs of every stage that writes blocks, including those that this run does not go through."""
    n, m, u, d = problem.n_concepts, problem.n_points, problem.n_outputs, problem.n_features
    if problem.kind == "embeddings":
        work = kernel_work(problem, blocks)
        return {"embeddings": Need(work.task_bytes, READ_BYTES + SAMPLE_BYTES, disk=work.stored_bytes)}
    label_bytes, planes = label_dtype(problem.n_classes).itemsize, label_bits(problem.n_classes)
    point = 4 * math.prod(problem.sample_shape)
    named = sum(math.prod(entry.sample_shape) * np.dtype(entry.dtype).itemsize for entry in problem.named)
    points = min(max(n, m), blocks.points) * (max(point, 4 * d) + named)
    batch = min(n, blocks.batch) * 4 * u * d
    band = min(n, blocks.band) * m * label_bytes
    label_disk = n * m * planes // 8

    own_weights = min(problem.parameter_bytes, LARGE_MODEL_BYTES)  # threads share those of a larger model
    model_task = own_weights + blocks.model * (problem.activation_bytes + 8 * u * d) + 2 * points
    scores = costs.labelling_bytes(min(n, blocks.points), u)
    joining = max(band, 2 * min(n, blocks.batch) * m * label_bytes)  # the batches' labels, beside the band they make
    labelling = 3 * batch + band + joining + 3 * points + scores
    cached_points = 5 * m * d  # in float32, and on a CPU in 8 bits too
    fused = problem.kind == "model" and not problem.keep_concepts

    tile, slab = min(n, blocks.tile), min(m, SLAB_POINTS)
    tile_entries = math.comb(math.ceil(n / tile) + 1, 2) * tile**2
    matrix_bytes = np.dtype(problem.matrix_dtype or "f8").itemsize
    return {
        "indices": Need(48 * n, disk=8 * (n + m) + n * problem.file_name_bytes // 2),
        "targets": Need(24 * n, disk=8 * n),
        "points": Need(2 * points, READ_BYTES, disk=n * (named + (point // 4 if problem.scaling else point))),
        "eval_points": Need(2 * points, READ_BYTES, disk=m * (named + (point // 4 if problem.eval_scaling else point))),
        "eval_features": Need(model_task + 3 * points, disk=4 * m * d, uses_model=True),
        "features": Need(model_task + 3 * points, disk=4 * n * d, uses_model=True),
        "concepts": Need(model_task + 2 * batch, disk=n * u * (4 * d + 8), uses_model=True)
        if problem.kind == "model"
        else Need(4 * batch + points, READ_BYTES, disk=n * u * (4 * d + 8)),
        "labels": Need(band + 4 * MB, READ_BYTES, disk=label_disk)
        if problem.kind == "labels"
        else Need(labelling + (model_task if fused else 0), 0, cached_points, label_disk, fused),
        "matrix": Need(tile * (n + 2 * tile) * matrix_bytes, READ_BYTES, disk=tile_entries * matrix_bytes),
        "similarity": Need(
            10 * tile**2 + tile * slab * (2 * label_bytes + planes // 2 + 1),
            cacheable=label_disk,
            disk=tile_entries * (2 if m <= 65_535 else 4),
        ),
    }


def basis_block_bytes(size: int) -> int:
    return 4 * WIDTH * size


def basis_columns(size: int, request: Request) -> int:
    """The most that a Lanczos basis can have."""
    return min(size, (min(max_depth(size, request.tol), request.max_passes) + 1) * WIDTH)


def has_large_classes(problem: Problem) -> bool:
    """Whether classes are solved one by one. The plan takes them to be as many as the labels, and of one size."""
    return problem.has_targets and problem.n_concepts > EXACT_UP_TO * max(1, problem.n_classes)


def has_context(problem: Problem, request: Request) -> bool:
    return request.context and problem.kind in ("model", "concepts")


def expected_passes(problem: Problem, request: Request) -> int:
    """Labels on fewer points than concepts have a steeper tail, which takes up to half as many passes again."""
    fewer_points = min(1.5, max(1, problem.n_concepts / problem.n_points) ** 0.2)
    n, tol = problem.n_concepts, request.tol
    wider = best_width(n, tol, problem.n_points) / best_width(n, tol)  # twice the probes need a third more passes
    return min(request.max_passes, round(fewer_points * wider**0.4 * request.expected_passes(n)))


def solver_files(problem: Problem, request: Request) -> int:
    """The files and folders of the answers, and of the steps that are kept."""
    steps = 0 if request.solver_for(problem.n_concepts) == "exact" else expected_passes(problem, request) + 4
    with_steps = 1 + (problem.n_classes if has_large_classes(problem) else 0)
    answers = with_steps + (6 if problem.samples_its_points else 0) + (3 if has_context(problem, request) else 0)
    return 10 + 12 * steps * with_steps + 25 * answers + (12 if problem.has_targets else 0)


def spectrum_need(
    problem: Problem, blocks: Blocks, costs: Costs, request: Request, route: str, *, in_driver: bool
) -> Need:
    """Workers that are threads `in_driver` take turns with its algebra, so the two share some of their memory."""
    n, m = problem.n_concepts, problem.n_points
    block, tile = basis_block_bytes(n), min(n, blocks.tile)
    if request.solver_for(n) == "exact" and problem.kind == "embeddings":
        return Need(kernel_work(problem, blocks).task_bytes, 24 * problem.matrix_size**2)
    if request.solver_for(n) == "exact":
        counting = stage_needs(problem, blocks, costs)["similarity"]
        return Need(counting.per_task, 8 * n * (n + 4 * WIDTH) + 24 * tile**2, counting.cacheable, 16 * n)

    vectors = block if request.solver == "randomized" else block * best_width(n, request.tol, m) // WIDTH
    shared = (8 if in_driver else 13) * vectors + 7 * 8 * basis_columns(n, request) ** 2
    # A part's steps, or the influences' vectors, are on the disk for a while beside those of the whole.
    for_a_while = 5 if problem.samples_its_points or has_context(problem, request) else 0
    disk = (expected_passes(problem, request) + 2 + for_a_while) * block
    if request.solver == "randomized":
        subspace = subspace_width(request.rank) // WIDTH * block
        shared, disk = shared + 7 * subspace, (Request(tol=request.tol).expected_passes(n) + 2) * block + 3 * subspace
    if problem.kind == "embeddings":
        work = kernel_work(problem, blocks)
        return Need(5 * vectors + work.task_bytes, shared, work.stored_bytes, disk)
    size, label_bytes = costs.labels_per_code(problem.n_classes), label_dtype(problem.n_classes).itemsize
    tables = costs.table_bytes(n, max(2, problem.n_classes))
    passing = 2 * n * min(m, blocks.stripe) * label_bytes // size
    stripes = passing + 4 * blocks.band * blocks.stripe + tables
    if route == "implicit":
        return Need(5 * vectors + stripes, shared, n * m * label_bytes // size, disk, passing=passing)
    # Parts of the matrix are always multiplied straight from the labels.
    subsets = problem.has_targets or problem.samples_its_points or has_context(problem, request)
    tile_bytes = 4 if problem.kind == "matrix" or m > 65_535 else 2
    return Need(
        5 * vectors + max(20 * tile**2, stripes if subsets else 0), shared, n * (n + tile) // 2 * tile_bytes, disk
    )
