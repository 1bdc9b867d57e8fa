"""Stage 2 for embeddings: the operator of a kernel on their rows. Its tiles are never stored."""

import functools
from pathlib import Path
from typing import NamedTuple

import numpy as np

from concap_scale.cluster.pool import Pool
from concap_scale.kernels import Array, ScaledRows
from concap_scale.spectrum.krylov import WIDTH
from concap_scale.stages.jobs import Allowance, Job
from concap_scale.stages.stage2_operators import Crew, Distributed, MultiplyTiles, upper_tiles, while_wanted
from concap_scale.store.manifest import Blocks, Problem, spans
from concap_scale.store.run import RunStore

EXPONENTIAL_FLOPS = 80  # what one exponential costs beside a matrix product's additions


class KernelWork(NamedTuple):
    """What a kernel on embeddings costs."""

    stored_bytes: int  # of all the rows
    task_bytes: int  # that one task holds, beside its vectors
    flops: float  # of one pass, counted in float32


def kernel_work(problem: Problem, blocks: Blocks, *, is_exact: bool = False) -> KernelWork:
    n, d, size = problem.n_concepts, problem.n_features, problem.matrix_size
    rows, itemsize = min(n, blocks.tile), np.dtype(problem.matrix_dtype).itemsize
    task_bytes = 8 * (5 * rows * d + 2 * max(rows, size if is_exact and size < n else 0) ** 2)
    if problem.kernel == "cosine" and is_exact:
        return KernelWork(n * d * itemsize, task_bytes, 2 * n * d * size)
    if problem.kernel == "cosine":
        return KernelWork(n * d * itemsize, task_bytes + 32 * WIDTH * d, 8 * n * d * WIDTH)
    each_entry = d * itemsize / 2 + 4 * WIDTH + EXPONENTIAL_FLOPS
    return KernelWork(n * d * itemsize, task_bytes, n * (n + rows) / 2 * each_entry)


def _directions(store: RunStore, rows: slice) -> np.ndarray:
    """Read some rows at unit length, in float64. Dividing by the largest value first keeps the squares in range."""
    block = store.array("embeddings").read(rows).astype(float)
    block /= np.abs(block).max(axis=1, keepdims=True)
    return block / np.linalg.norm(block, axis=1, keepdims=True)


class MultiplyGaussian(MultiplyTiles):
    def multiply(self, blocks: range, vectors: Path) -> np.ndarray:
        pairs = self.load_ahead(self._pair, while_wanted(blocks, vectors))
        return self.backend.multiply_gaussian(pairs, np.load(vectors))

    def _pair(self, block: int) -> tuple[ScaledRows, ScaledRows]:
        rows, columns = self.blocks[block]
        return self._rows(rows), self._rows(columns)

    def _rows(self, rows: slice) -> ScaledRows:
        return ScaledRows(rows.start, self.cached(rows.start, lambda: self.backend.put(self._read(rows))))

    def _read(self, rows: slice) -> np.ndarray:
        return self.store.array("embeddings").read(rows)


class MultiplyDirections(MultiplyTiles):
    """Multiplies by the symmetric matrix `[[0, X], [X^T, 0]]`, where X has the rows at unit length."""

    def _list_blocks(self) -> list[tuple[slice, slice]]:
        n, d = self.store.manifest.problem.n_concepts, self.store.manifest.problem.n_features
        return [(rows, slice(n, n + d)) for rows in spans(n, self.store.manifest.blocks.tile)]

    def _load(self, rows: slice, columns: slice) -> Array:
        return self.backend.put(_directions(self.store, rows).astype(np.float32))


class KernelTiles(Job):
    """Computes a tile of the kernel in float64, for the exact solver."""

    def __init__(self, store: RunStore, allowance: Allowance) -> None:
        super().__init__(allowance)
        self._store = store

    def __call__(self, tile: tuple[slice, slice]) -> np.ndarray:
        if self._store.manifest.problem.kernel == "cosine":
            a, b = (_directions(self._store, rows) for rows in tile)
            return a @ b.T
        a, b = (self._store.array("embeddings").read(rows).astype(float) for rows in tile)
        values = np.exp(np.minimum(0, a @ b.T - (a**2).sum(axis=1)[:, None] / 2 - (b**2).sum(axis=1) / 2))
        if tile[0] == tile[1]:
            np.fill_diagonal(values, 1)
        return values


class SecondMoments(KernelTiles):
    """Computes `X^T X` for some rows at unit length."""

    def __call__(self, rows: slice) -> np.ndarray:  # type: ignore[override]
        directions = _directions(self._store, rows)
        return directions.T @ directions


class Embedded(Distributed):
    """The matrix of the Gaussian kernel on embeddings."""

    multiplying: type[MultiplyTiles] = MultiplyGaussian

    def __init__(self, store: RunStore, pool: Pool, allowance: Allowance, exchange: Path, *, is_exact: bool) -> None:
        problem = store.manifest.problem
        size = problem.matrix_size if is_exact else problem.n_concepts
        super().__init__(Crew(self.multiplying(store, allowance), pool, exchange), size, problem.n_concepts)
        self.enter_context(self._crew)
        self._store = store

    def dense(self) -> np.ndarray:
        job = KernelTiles(self._store, self._crew.job.allowance)
        tiles = upper_tiles(self.size, self._store.manifest.blocks.tile)
        with self._install(job) as installed:
            return self._assemble(installed.map(tiles, job.allowance.at_once))


class Cosines(Embedded):
    """The matrix of the cosine kernel.

    One that `is_exact` is the smaller of `X X^T` and `X^T X`. The two have the same eigenvalues, zeros apart, so one
    pass over the rows finds them all.
    """

    multiplying = MultiplyDirections

    def prefetch(self, vectors: np.ndarray) -> None:
        """Start nothing, since the workers multiply other vectors than these."""

    def multiply(self, vectors: np.ndarray) -> np.ndarray:
        # One product gives `[0, X^T V] / N`, and the next `[X X^T V, 0] / N^2`.
        halfway = super().multiply(np.pad(vectors, [(0, self._store.manifest.problem.n_features), (0, 0)]))
        return self.size * super().multiply(halfway.astype(np.float32))[: self.size]

    def dense(self) -> np.ndarray:
        n, tile = self._store.manifest.problem.n_concepts, self._store.manifest.blocks.tile
        if self.size == n:
            return super().dense()
        job = SecondMoments(self._store, self._crew.job.allowance)
        with self._install(job) as installed:
            total = functools.reduce(np.add, (part for _, part in installed.map(spans(n, tile), job.allowance.at_once)))
        return total / n
