"""Block sizes for a new run. They are powers of two, so that smaller ones divide larger ones."""

import math

from concap_scale.kernels import label_dtype
from concap_scale.stages.costs import Budget
from concap_scale.store.manifest import Blocks, Problem

SHARD_BYTES = 256 << 20
FEWEST_SHARDS = 512  # before chunks are put together, since a shard is one task's work, and what a kill loses
MOST_SHARDS = 2048  # of one array; beyond that they grow past SHARD_BYTES


def _size(*limits: float, least: int = 1) -> int:
    """The largest power of two within all the limits."""
    return max(least, 1 << int(math.log2(max(1, min(limits)))))


def _shard_rows(n_rows: int, row_bytes: int, least: int) -> int:
    """The rows in one file, which holds at least one chunk of `least` rows."""
    needed = 1 << (math.ceil(n_rows / MOST_SHARDS) - 1).bit_length()
    return _size(SHARD_BYTES / row_bytes, n_rows / FEWEST_SHARDS, least=max(least, needed))


def choose_blocks(problem: Problem, budget: Budget) -> Blocks:
    """Blocks are as large as pays, yet leave each stage dozens of tasks to share out and to resume from."""
    n, m, memory = problem.n_concepts, problem.n_points, budget.topology.memory
    costs = budget.costs

    def chunk_bytes(n_vectors: int) -> float:
        """A chunk may grow until it holds so many vectors of D features, or labelling would be bound by memory."""
        return max(min(memory / 60, costs.chunk_bytes), min(memory / 24, 4 * n_vectors * problem.n_features))

    point_bytes = 4 * max(1, problem.n_features, math.prod(problem.sample_shape))
    concept_bytes = 4 * max(1, problem.n_outputs * problem.n_features)
    label_bytes = label_dtype(problem.n_classes).itemsize

    tallest_band = _size(memory / 14 / (m * label_bytes))
    band = _size(1024, max(64, n / (32 if problem.n_outputs else 8)), tallest_band)
    batch = _size(band, costs.batch_rows, chunk_bytes(320) / concept_bytes)
    points = _size(1024, chunk_bytes(128) / point_bytes)
    working_bytes = memory / 15
    if costs.device_cache_bytes:  # a GPU's threads share a quarter of what the weights leave
        working_bytes = (
            max(0, (budget.device_bytes or math.inf) - problem.parameter_bytes) / 4 / budget.topology.threads_per_worker
        )
    tile = _size(costs.tile_rows, max(256, n / 4))
    if problem.kind == "matrix":  # it arrives by rows, a tile's height at a time
        tile = _size(tile, memory / 14 / (8 * n), least=16)
    if problem.kind == "embeddings":
        tile = _size(tile, chunk_bytes(0) / point_bytes, least=16)
    return Blocks(
        points=points,
        model=_size(
            batch, costs.model_rows, min(costs.activation_bytes, working_bytes) / max(1, problem.activation_bytes)
        ),
        batch=batch,
        band=min(tallest_band, _shard_rows(n, m * label_bytes, least=min(band, 16 * batch))),
        stripe=_size(1024 if m < 1 << 17 else 2048, max(256, m / 7), memory / 8 / (n * label_bytes), least=32),
        tile=tile,
        point_shard=_shard_rows(max(n, m), point_bytes, least=points),
        concept_shard=_shard_rows(n, concept_bytes, least=batch),
    )
