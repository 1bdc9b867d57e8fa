"""The density matrix rho = S / trace(S), for solvers: from tiles, straight from labels, or as a mixture."""

import contextlib
import functools
import uuid
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from concap_scale.cluster import Installed, Pool
from concap_scale.spectrum import Operator
from concap_scale.stages.jobs import Allowance
from concap_scale.stages.stage2_products import (
    MultiplyStripes,
    MultiplyTiles,
    Share,
    SquareTiles,
    read_tile,
    upper_tiles,
)
from concap_scale.stages.stage2_tiles import CountTiles, LabelView
from concap_scale.store import RunStore


class Distributed(contextlib.ExitStack):
    """Each worker owns a share of the blocks and keeps what it can of them until the `with` block ends."""

    def __init__(
        self, job: MultiplyTiles | MultiplyStripes, size: int, trace: float, pool: Pool, exchange: Path
    ) -> None:
        super().__init__()
        self.size, self._trace = size, trace
        self._job, self._pool, self._exchange = job, pool, exchange
        # The pass that is under way: its vectors, the file in which the workers read them, and its partial sums.
        self._vectors: np.ndarray | None = None
        self._file: Path | None = None
        self._partials: Iterator[np.ndarray] = iter(())

    @functools.cached_property
    def _installed(self) -> Installed:
        installed = self.enter_context(self._pool.install(self._job, self._exchange))
        self.callback(self._drop_pass)
        return installed

    def prefetch(self, vectors: np.ndarray) -> None:
        """Start the product that `multiply` will be asked for next, where that takes no core from the caller."""
        if self._pool.topology.processes:
            self._start_pass(vectors)

    def multiply(self, vectors: np.ndarray) -> np.ndarray:
        try:
            partials = self._partials if vectors is self._vectors else self._start_pass(vectors)
            # Partials are float64 sums of per-block results, so how blocks are shared changes only the last bit.
            return functools.reduce(np.add, partials) / self._trace
        finally:
            self._drop_pass()

    def sum_of_squares(self) -> float | None:
        return None

    def _start_pass(self, vectors: np.ndarray) -> Iterator[np.ndarray]:
        self._drop_pass()
        installed, n_shares = self._installed, min(self._job.allowance.at_once, len(self._job.blocks))
        self._file = self._exchange / f"{uuid.uuid4().hex}.npy"
        with self._file.open("wb") as file:  # not np.save, which hides the cause when the disk is full
            np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(vectors))
            file.write(vectors.ravel("A").data)
        self._partials = installed.spread([Share(self._file, k, n_shares) for k in range(n_shares)])
        self._vectors = vectors
        return self._partials

    def _drop_pass(self) -> None:
        """Forget the pass that was last started, without waiting for it."""
        if self._file is not None:
            self._file.unlink(missing_ok=True)
        self._file, self._vectors, self._partials = None, None, iter(())

    def _assemble(self, tiles: Iterable[tuple[tuple[slice, slice], np.ndarray]]) -> np.ndarray:
        rho = np.empty((self.size, self.size))
        for (rows, columns), values in tiles:
            rho[rows, columns] = values
            rho[columns, rows] = values.T
        rho /= self._trace
        return rho


class Tiled(Distributed):
    """From the run's stored tiles: agreement counts, or the user's own matrix."""

    def __init__(self, store: RunStore, pool: Pool, allowance: Allowance, exchange: Path) -> None:
        problem = store.manifest.problem
        trace = problem.n_concepts * (1 if problem.kind == "matrix" else problem.n_points)
        super().__init__(MultiplyTiles(store, allowance), problem.n_concepts, trace, pool, exchange)
        self._store, self.n_points = store, problem.n_points

    def dense(self) -> np.ndarray:
        self._drop_pass()
        tiles = upper_tiles(self.size, self._store.manifest.blocks.tile)
        return self._assemble((tile, read_tile(self._store, *tile)) for tile in tiles)

    def sum_of_squares(self) -> float:
        job = SquareTiles(self._store, self._job.allowance)
        with self._pool.install(job, self._exchange) as installed:
            squares = dict(installed.map(range(len(job.blocks)), job.allowance.at_once))
        return sum(squares[block] for block in sorted(squares)) / self._trace**2


class Implicit(Distributed):
    """From labels, at N M per pass: S is never formed, so the cubic stage disappears."""

    def __init__(self, view: LabelView, pool: Pool, allowance: Allowance, exchange: Path) -> None:
        n, m = view.shape
        super().__init__(MultiplyStripes(view, allowance), n, n * m, pool, exchange)
        self._view, self.n_points = view, m

    def dense(self) -> np.ndarray:
        self.close()  # frees the cached stripes; counting has a cache of its own
        vars(self).pop("_installed", None)
        allowance = self._job.allowance
        with self._pool.install(CountTiles(self._view, allowance), self._exchange) as installed:
            tiles = upper_tiles(self.size, self._view.store.manifest.blocks.tile)
            return self._assemble(installed.map(tiles, allowance.at_once))


class Mixture:
    """The mean of several density matrices over the same points."""

    def __init__(self, parts: Sequence[Operator]) -> None:
        self._parts, self.size = parts, parts[0].size

    def prefetch(self, vectors: np.ndarray) -> None:
        """Only the first part starts early, so that the workers hold one product at a time."""
        if isinstance(self._parts[0], Distributed):
            self._parts[0].prefetch(vectors)

    def multiply(self, vectors: np.ndarray) -> np.ndarray:
        return self._mean(part.multiply(vectors) for part in self._parts)

    def dense(self) -> np.ndarray:
        return self._mean(part.dense() for part in self._parts)

    def sum_of_squares(self) -> None:
        return None

    def _mean(self, terms: Iterator[np.ndarray]) -> np.ndarray:
        total = next(terms)
        for term in terms:
            total += term
        total /= len(self._parts)
        return total
