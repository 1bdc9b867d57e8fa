"""Stage 2 as stage 3 sees it: the density matrix rho = S / trace(S), as an operator that multiplies vectors.

This file shares a product among the workers, and has the operator on stored tiles. The jobs run on the workers, and
the operators in the driver. `stage2_stripes.py` has the operator on labels, and `stage2_kernels.py` that on embeddings.
"""

import contextlib
import functools
import math
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from concap_scale.cluster.pool import Installed, Pool
from concap_scale.kernels import Array, Tile
from concap_scale.spectrum import Operator
from concap_scale.spectrum.interface import Checkpoint
from concap_scale.stages.jobs import Allowance, Job
from concap_scale.store.manifest import spans
from concap_scale.store.run import RunStore

Work = Callable[[Any, range], Any]  # It is given a worker's `SharedJob`, and the numbers of some blocks.
PARTIAL = "product"  # the checkpoint that holds the sum of a long pass so far


class Share(NamedTuple):
    """One worker's task: some work on its own blocks."""

    work: Work
    blocks: range


class SharedJob(Job):
    """A job whose blocks each stay with one worker. A task brings its own work, so that many kinds share the cache."""

    n_blocks: int

    def __call__(self, share: Share) -> Any:
        return share.work(self, share.blocks)

    def multiply(self, blocks: range, vectors: Path) -> np.ndarray:
        """Return the product of some blocks with the vectors. Those are a file, which outlives a worker."""
        raise NotImplementedError


def while_wanted(blocks: Iterable[int], vectors: Path) -> Iterator[int]:
    """Yield the blocks, and raise once the driver has dropped the pass, which it does by deleting the vectors."""
    for block in blocks:
        vectors.stat()
        yield block


def write_array(folder: Path, array: np.ndarray) -> Path:
    """Write an array to a new file for the workers. `np.save` would hide the cause when the disk is full."""
    path = folder / f"{uuid.uuid4().hex}.npy"
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(array))
        file.write(array.ravel("A").data)
    return path


class Crew(contextlib.ExitStack):
    """The workers with one job, which is sent when it is first needed. They keep its blocks until this is closed."""

    def __init__(self, job: SharedJob, pool: Pool, exchange: Path) -> None:
        super().__init__()
        self.job, self.n_blocks, self.pool, self.exchange = job, job.n_blocks, pool, exchange
        self._installed: Installed | None = None

    def spread(self, work: Work, blocks: slice = slice(None)) -> Iterator[Any]:
        """Start `work` on each worker for its own among `blocks`, and return an iterator over sums of its results."""
        if self._installed is None:
            self._installed = self.enter_context(self.pool.install(self.job, self.exchange))
            self.callback(setattr, self, "_installed", None)
        allowance, (start, stop, _) = self.job.allowance, blocks.indices(self.n_blocks)
        count = min(math.ceil(allowance.at_once / allowance.per_worker), self.n_blocks)
        shares = [range(start + (k - start) % count, stop, count) for k in range(count)]
        return self._installed.spread([Share(work, own) for own in shares])


class Distributed(contextlib.ExitStack):
    """An operator whose blocks are shared among a crew of workers."""

    def __init__(self, crew: Crew, size: int, trace: float) -> None:
        super().__init__()
        self.size, self._trace, self._crew = size, trace, crew
        self._rounds: list[slice] = [slice(0, crew.n_blocks)]
        self._checkpoint: Checkpoint | None = None
        # The pass that is under way: its vectors, the file in which the workers read them, and its partial sums.
        self._vectors: np.ndarray | None = None
        self._file: Path | None = None
        self._partials: Iterator[np.ndarray] = iter(())

    def __exit__(self, *details: Any) -> bool | None:
        self._drop_pass()
        return super().__exit__(*details)

    def take_rounds(self, count: int, checkpoint: Checkpoint) -> None:
        """Take each pass in about `count` rounds, and keep the sum so far in `checkpoint`, since one pass is long."""
        self._rounds, self._checkpoint = spans(self._crew.n_blocks, math.ceil(self._crew.n_blocks / count)), checkpoint

    def prefetch(self, vectors: np.ndarray) -> None:
        """Start the product that `multiply` will be asked for next, where that takes no core from the caller."""
        if self._crew.pool.topology.processes and self._checkpoint is None:
            self._start_pass(vectors, self._rounds[0])

    def multiply(self, vectors: np.ndarray) -> np.ndarray:
        try:
            if self._checkpoint is not None:
                return self._multiply_in_rounds(vectors, self._checkpoint) / self._trace
            partials = self._partials if vectors is self._vectors else self._start_pass(vectors, self._rounds[0])
            # Partials are float64 sums of per-block results, so how blocks are shared changes only the last bit.
            return functools.reduce(np.add, partials) / self._trace
        finally:
            self._drop_pass()

    def _multiply_in_rounds(self, vectors: np.ndarray, checkpoint: Checkpoint) -> np.ndarray:
        # Both routes share a solve's checkpoints, and a sum over some stripes is no sum over as many tiles.
        hashed = xxhash.xxh3_128(type(self._crew.job).__name__.encode())
        hashed.update(np.ascontiguousarray(vectors).data)
        digest = np.frombuffer(hashed.digest(), np.uint8)
        saved, total, done = checkpoint.load(PARTIAL), np.zeros(vectors.shape), 0
        if saved is not None and np.array_equal(saved["digest"], digest):
            total, done = saved["sum"], int(saved["blocks"][0])
        for blocks in self._rounds:
            if blocks.stop > done:
                total = sum(self._start_pass(vectors, slice(max(done, blocks.start), blocks.stop)), total)
                checkpoint.save(PARTIAL, {"digest": digest, "sum": total, "blocks": np.array([blocks.stop])})
        checkpoint.drop(PARTIAL)
        return total

    def dense(self) -> np.ndarray:
        raise NotImplementedError

    def sum_of_squares(self) -> float | None:
        return None

    def _work(self, vectors: Path) -> Work:
        return functools.partial(type(self._crew.job).multiply, vectors=vectors)

    def _start_pass(self, vectors: np.ndarray, blocks: slice) -> Iterator[np.ndarray]:
        self._drop_pass()
        self._file = write_array(self._crew.exchange, vectors)
        self._partials = self._crew.spread(self._work(self._file), blocks)
        self._vectors = vectors
        return self._partials

    def _drop_pass(self) -> None:
        """Forget the pass that was last started, without waiting for it."""
        if self._file is not None:
            self._file.unlink(missing_ok=True)
        self._file, self._vectors, self._partials = None, None, iter(())

    def _install(self, job: Job) -> contextlib.AbstractContextManager[Installed]:
        """Send the workers another job. That has a cache of its own, so the crew's is freed."""
        self._drop_pass()
        self._crew.close()
        return self._crew.pool.install(job, self._crew.exchange)

    def _assemble(self, tiles: Iterable[tuple[tuple[slice, slice], np.ndarray]]) -> np.ndarray:
        rho = np.empty((self.size, self.size))
        for (rows, columns), values in tiles:
            rho[rows, columns] = values
            rho[columns, rows] = values.T
        rho /= self._trace
        return rho


def read_tile(store: RunStore, rows: slice, columns: slice) -> np.ndarray:
    """Read counts as they are stored, or a user's matrix scaled to a mean diagonal of 1, which float32 can hold."""
    manifest = store.manifest
    if manifest.problem.kind != "matrix":
        return store.array("similarity").read(rows, columns)
    return np.divide(
        store.array("matrix").read(rows, columns), manifest.trace / manifest.problem.n_concepts, dtype=float
    )


def upper_tiles(size: int, tile: int) -> list[tuple[slice, slice]]:
    sides = spans(size, tile)
    return [(rows, columns) for j, columns in enumerate(sides) for rows in sides[: j + 1]]


class MultiplyTiles(SharedJob):
    def __init__(self, store: RunStore, allowance: Allowance) -> None:
        super().__init__(allowance)
        self.store = store
        self.blocks = self._list_blocks()
        self.n_blocks = len(self.blocks)

    def _list_blocks(self) -> list[tuple[slice, slice]]:
        return upper_tiles(self.store.manifest.problem.n_concepts, self.store.manifest.blocks.tile)

    def multiply(self, blocks: range, vectors: Path) -> np.ndarray:
        return self.backend.multiply_tiles(self.load_ahead(self._tile, while_wanted(blocks, vectors)), np.load(vectors))

    def _tile(self, block: int) -> Tile:
        rows, columns = self.blocks[block]
        return Tile(rows.start, columns.start, self.cached(block, functools.partial(self._load, rows, columns)))

    def _load(self, rows: slice, columns: slice) -> Array:
        tile = read_tile(self.store, rows, columns)
        return self.backend.put(tile.astype(np.float32) if tile.dtype.kind == "f" else tile)


class SquareTiles(Job):
    def __init__(self, store: RunStore, allowance: Allowance) -> None:
        super().__init__(allowance)
        self._store = store

    def __call__(self, tile: tuple[slice, slice]) -> float:
        values = read_tile(self._store, *tile)
        return float(np.einsum("ij,ij->", values, values, dtype=float)) * (1 if tile[0] == tile[1] else 2)


class Tiled(Distributed):
    """The matrix from the run's stored tiles: agreement counts, or the user's own matrix."""

    def __init__(self, store: RunStore, pool: Pool, allowance: Allowance, exchange: Path) -> None:
        problem = store.manifest.problem
        trace = problem.n_concepts * (1 if problem.kind == "matrix" else problem.n_points)
        super().__init__(Crew(MultiplyTiles(store, allowance), pool, exchange), problem.n_concepts, trace)
        self.enter_context(self._crew)
        self._store, self.n_points = store, problem.n_points

    def dense(self) -> np.ndarray:
        self._drop_pass()
        tiles = upper_tiles(self.size, self._store.manifest.blocks.tile)
        return self._assemble((tile, read_tile(self._store, *tile)) for tile in tiles)

    def sum_of_squares(self) -> float:
        job = SquareTiles(self._store, self._crew.job.allowance)
        tiles = upper_tiles(self.size, self._store.manifest.blocks.tile)
        with self._crew.pool.install(job, self._crew.exchange) as installed:
            squares = [square for _, square in installed.map(tiles, job.allowance.at_once)]
        return math.fsum(squares) / self._trace**2  # That sum is the same in any order.


class Mixture:
    """The mean of several density matrices over the same points."""

    def __init__(self, parts: Sequence[Operator]) -> None:
        self._parts, self.size = parts, parts[0].size

    def prefetch(self, vectors: np.ndarray) -> None:
        """Start the product of the first part only, so that the workers hold one product at a time."""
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
