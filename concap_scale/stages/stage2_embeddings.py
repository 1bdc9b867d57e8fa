"""The density matrix of a kernel on embeddings. Its tiles are computed when they are needed, and never stored."""

import functools
from pathlib import Path

import numpy as np

from concap_scale.cluster import Pool
from concap_scale.kernels import ScaledRows
from concap_scale.stages.jobs import Allowance, Job
from concap_scale.stages.stage2_operators import Distributed
from concap_scale.stages.stage2_products import MultiplyTiles, Share, upper_tiles
from concap_scale.store import RunStore, spans


def _directions(store: RunStore, rows: slice) -> np.ndarray:
    """Some rows at unit length, in float64. Dividing by the largest value first keeps the squares in range."""
    block = store.array("embeddings").read(rows).astype(float)
    block /= np.abs(block).max(axis=1, keepdims=True)
    return block / np.linalg.norm(block, axis=1, keepdims=True)


class MultiplyGaussian(MultiplyTiles):
    def __call__(self, share: Share) -> np.ndarray:
        pairs = ((self._rows(rows), self._rows(columns)) for rows, columns in self.blocks[share.first :: share.of])
        return self.backend.multiply_gaussian(pairs, np.load(share.vectors))

    def _rows(self, rows: slice) -> ScaledRows:
        return ScaledRows(rows.start, self.cached(rows.start, lambda: self.backend.put(self._read(rows))))

    def _read(self, rows: slice) -> np.ndarray:
        return self.store.array("embeddings").read(rows)


class KernelTiles(Job):
    """A tile of the kernel in float64, for the exact solver."""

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
    """`X^T X` for some rows at unit length."""

    def __call__(self, rows: slice) -> np.ndarray:  # type: ignore[override]
        directions = _directions(self._store, rows)
        return directions.T @ directions


class Embedded(Distributed):
    """Under the cosine kernel only `dense` is of use, and it gives the smaller of `X X^T` and `X^T X`.

    The two have the same eigenvalues, zeros apart, so one pass over the rows finds them all.
    """

    def __init__(self, store: RunStore, pool: Pool, allowance: Allowance, exchange: Path) -> None:
        problem = store.manifest.problem
        super().__init__(MultiplyGaussian(store, allowance), problem.matrix_size, problem.n_concepts, pool, exchange)
        self._store = store

    def dense(self) -> np.ndarray:
        self._drop_pass()
        store, allowance = self._store, self._job.allowance
        n, tile = store.manifest.problem.n_concepts, store.manifest.blocks.tile
        if self.size == n:
            with self._pool.install(KernelTiles(store, allowance), self._exchange) as job:
                return self._assemble(job.map(upper_tiles(n, tile), allowance.at_once))
        with self._pool.install(SecondMoments(store, allowance), self._exchange) as job:
            total = functools.reduce(np.add, (part for _, part in job.map(spans(n, tile), allowance.at_once)))
        return total / n
