"""Stage 2: the counts of the points on which two concepts agree, one tile of the similarity matrix in each task."""

import functools
import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from concap_scale.kernels import Costs, Packed, label_bits, label_dtype
from concap_scale.stages.costs import Forecast, Need, count_tiles
from concap_scale.stages.jobs import Allowance, Job
from concap_scale.stages.stage import Store, TiledStage
from concap_scale.stages.stage1_labels import packed_label_bytes
from concap_scale.store.arrays import ArraySpec
from concap_scale.store.layout import Region, StageLayout, blocks_over
from concap_scale.store.manifest import Blocks, Problem, spans
from concap_scale.store.run import RunStore

if TYPE_CHECKING:
    from concap_scale.models import Model

SLAB_POINTS = 8192  # counted in one kernel call; a multiple of every stripe width


def counting_need(problem: Problem, blocks: Blocks) -> Need:
    """Return the memory in which a task counts one tile."""
    tile, slab = min(problem.n_concepts, blocks.tile), min(problem.n_points, SLAB_POINTS)
    per_label = 2 * label_dtype(problem.n_classes).itemsize + label_bits(problem.n_classes) // 2 + 1
    on_device = 8 * tile**2 + 2 * tile * slab * label_dtype(problem.n_classes).itemsize
    return Need(
        10 * tile**2 + tile * slab * per_label, cacheable=packed_label_bytes(problem), device_per_task=on_device
    )


def counting_seconds(forecast: Forecast, allowance: Allowance) -> float:
    """Return the time for one worker to count every tile."""
    problem, need = forecast.problem, counting_need(forecast.problem, forecast.blocks)
    n, tile = problem.n_concepts, min(forecast.blocks.tile, problem.n_concepts)
    reads = 1 + n / tile * forecast.uncached_share(need, allowance)
    return n * (n + tile) / 2 * problem.n_points * forecast.rates.count + reads * forecast.codec_seconds


def _tile_number(i: int, j: int) -> int:
    """Return the block that is tile (i, j), with i <= j. The tiles are numbered column by column."""
    return math.comb(j + 1, 2) + i


class Similarity(TiledStage):
    name = "similarity"
    reads = ("labels",)
    route = "tiles"
    sized_by = ("tile",)

    @property
    def n_blocks(self) -> int:
        return count_tiles(self.n_rows, self.block_rows)

    def arrays(self) -> dict[str, ArraySpec]:
        return {"similarity": self.square("uint16" if self.problem.n_points <= 65_535 else "uint32")}

    def region(self, block: int) -> Region:
        j = (math.isqrt(8 * block + 1) - 1) // 2
        return self.rows(block - _tile_number(0, j)), self.rows(j)

    def blocks_made_from(self, earlier: StageLayout, blocks: set[int]) -> set[int]:
        sides = range(math.ceil(self.n_rows / self.block_rows))
        touched = blocks_over(map(earlier.rows, blocks), self.block_rows)
        return {_tile_number(min(i, j), max(i, j)) for i in touched for j in sides}

    def outdates_spectra(self, finished: set[int]) -> bool:
        return bool(finished)

    def need(self, costs: Costs) -> Need:
        return replace(
            counting_need(self.problem, self.blocks), disk=self.stored_bytes(self.arrays()["similarity"].dtype)
        )

    def work_seconds(self, forecast: Forecast, allowance: Allowance) -> float:
        return counting_seconds(forecast, allowance)

    def job(self, store: Store, model: "Model | None", allowance: Allowance) -> "WriteTiles":
        return WriteTiles(LabelView(store), allowance)


@dataclass(frozen=True, eq=False)
class LabelView:
    """A run's labels, or a part: `rows` picks concepts and `columns` points, each ascending. None takes them all."""

    store: RunStore
    rows: np.ndarray | None = None
    columns: np.ndarray | None = None

    @property
    def shape(self) -> tuple[int, int]:
        problem = self.store.manifest.problem
        return (
            problem.n_concepts if self.rows is None else len(self.rows),
            problem.n_points if self.columns is None else len(self.columns),
        )

    @property
    def is_whole(self) -> bool:
        return self.rows is None and self.columns is None

    @property
    def n_classes(self) -> int:
        return self.store.manifest.problem.n_classes

    def positions(self, axis: int) -> np.ndarray:
        """Return the numbers in the run of the view's rows, for axis 0, or of its columns."""
        chosen = (self.rows, self.columns)[axis]
        return np.arange(self.shape[axis]) if chosen is None else chosen

    def read(self, rows: slice, columns: slice) -> np.ndarray:
        return self.store.array("labels").read(
            rows if self.rows is None else self.rows[rows],
            columns if self.columns is None else self.columns[columns],
        )


class CountTiles(Job):
    def __init__(self, view: LabelView, allowance: Allowance) -> None:
        super().__init__(allowance)
        self.view = view

    def __call__(self, tile: tuple[slice, slice]) -> np.ndarray:
        rows, columns = tile

        def pair(slab: slice) -> tuple[Packed, Packed]:
            left = self._packed(rows, slab)
            return left, left if rows == columns else self._packed(columns, slab)

        return self.backend.count(map(pair, spans(self.view.shape[1], SLAB_POINTS)))

    def _packed(self, rows: slice, slab: slice) -> Packed:
        return self.cached((rows.start, slab.start), functools.partial(self._pack, rows, slab))

    def _pack(self, rows: slice, slab: slice) -> Packed:
        return self.backend.pack_rows(self.view.read(rows, slab), self.view.n_classes)


class WriteTiles(CountTiles):
    def __call__(self, block: int) -> None:  # type: ignore[override]
        if self.view.store.is_finished("similarity", block):
            return
        with self.view.store.block("similarity", block) as (rows, columns):
            self.view.store.array("similarity").write(super().__call__((rows, columns)), rows, columns)
