"""Stage 2 as stage 3 sees it: the density matrix rho = S / trace(S), as an operator that multiplies vectors.

It comes from stored tiles, straight from the labels, or from embeddings. The jobs run on the workers, and the operators
below them in the driver.
"""

import contextlib
import functools
import uuid
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from concap_scale.cluster.pool import Installed, Pool
from concap_scale.kernels import Array, Packed, ScaledRows, Tile, label_dtype
from concap_scale.spectrum import WIDTH, Operator
from concap_scale.stages.jobs import Allowance, Job
from concap_scale.stages.stage2_tiles import CountTiles, LabelView
from concap_scale.store.manifest import Blocks, Problem, spans
from concap_scale.store.run import RunStore

EXPONENTIAL_FLOPS = 80  # what one exponential costs beside a matrix product's additions
BYTES_PER_ROW = 12 * WIDTH  # of the float32 vectors and their float64 product


class Share(NamedTuple):
    """One task of a pass: every `of`-th block from `first` on. The vectors are a file, which outlives a worker."""

    vectors: Path
    first: int
    of: int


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


class MultiplyTiles(Job):
    def __init__(self, store: RunStore, allowance: Allowance) -> None:
        super().__init__(allowance)
        self.store = store
        self.blocks = upper_tiles(store.manifest.problem.n_concepts, store.manifest.blocks.tile)
        self.device_bytes_per_task = BYTES_PER_ROW * store.manifest.problem.n_concepts

    def __call__(self, share: Share) -> np.ndarray:
        tiles = (
            Tile(
                rows.start,
                columns.start,
                self.cached((rows.start, columns.start), functools.partial(self._load, rows, columns)),
            )
            for rows, columns in self.blocks[share.first :: share.of]
        )
        return self.backend.multiply_tiles(tiles, np.load(share.vectors))

    def _load(self, rows: slice, columns: slice) -> Array:
        tile = read_tile(self.store, rows, columns)
        return self.backend.put(tile.astype(np.float32) if tile.dtype.kind == "f" else tile)


class SquareTiles(MultiplyTiles):
    def __call__(self, block: int) -> float:  # type: ignore[override]
        rows, columns = self.blocks[block]
        tile = read_tile(self.store, rows, columns)
        return float(np.einsum("ij,ij->", tile, tile, dtype=float)) * (1 if rows == columns else 2)


class MultiplyStripes(Job):
    """Multiplies by stripes of labels. A stripe holds every row, so one read serves both halves of `E (E^T V)`."""

    def __init__(self, view: LabelView, allowance: Allowance) -> None:
        super().__init__(allowance)
        self.view = view
        self.blocks = view.stripes()
        stripe = view.store.manifest.blocks.stripe * label_dtype(view.n_classes).itemsize
        self.device_bytes_per_task = (BYTES_PER_ROW + stripe) * view.shape[0]

    def __call__(self, share: Share) -> np.ndarray:
        stripes = (
            self.cached(columns.start, functools.partial(self._load, columns))
            for columns in self.blocks[share.first :: share.of]
        )
        return self.backend.multiply_stripes(stripes, np.load(share.vectors))

    def _load(self, columns: slice) -> Packed:
        view = self.view
        pieces = (view.read(rows, columns) for rows in view.bands())
        return self.backend.pack_stripe(pieces, (view.shape[0], columns.stop - columns.start), view.n_classes)


class Distributed(contextlib.ExitStack):
    """An operator whose blocks are shared among the workers. Each keeps what it can until the `with` block ends."""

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
    """The matrix from the run's stored tiles: agreement counts, or the user's own matrix."""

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
    """The matrix straight from the labels, at N M per pass: S is never formed, so the cubic stage disappears."""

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


class KernelWork(NamedTuple):
    """What a kernel on embeddings costs."""

    stored_bytes: int  # of all the rows
    task_bytes: int  # that one task holds, beside its vectors
    flops: float  # of one pass, counted in float32


def kernel_work(problem: Problem, blocks: Blocks) -> KernelWork:
    n, d, size = problem.n_concepts, problem.n_features, problem.matrix_size
    rows, itemsize = min(n, blocks.tile), np.dtype(problem.matrix_dtype).itemsize
    task_bytes = 8 * (5 * rows * d + 2 * max(rows, size if size < n else 0) ** 2)
    if problem.kernel == "cosine":
        return KernelWork(n * d * itemsize, task_bytes, 2 * n * d * size)
    each_entry = d * itemsize / 2 + 4 * WIDTH + EXPONENTIAL_FLOPS
    return KernelWork(n * d * itemsize, task_bytes, n * (n + rows) / 2 * each_entry)


def _directions(store: RunStore, rows: slice) -> np.ndarray:
    """Read some rows at unit length, in float64. Dividing by the largest value first keeps the squares in range."""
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
    """The matrix of a kernel on embeddings. Its tiles are computed when they are needed, and never stored.

    Under the cosine kernel, `dense` gives the smaller of `X X^T` and `X^T X`. The two have the same eigenvalues, zeros
    apart, so one pass over the rows finds them all.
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
