"""Agreement counts, one tile per task."""

import functools
import itertools
from dataclasses import dataclass

import numpy as np

from concap_scale.kernels import Packed
from concap_scale.stages.jobs import Allowance, Job
from concap_scale.store import RunStore, spans

SLACK = 9 / 8  # so that the halves of two chunks, drawn at random, make one piece


def _cut_between_chunks(chosen: np.ndarray | None, length: int, size: int) -> list[slice]:
    """The chosen positions in pieces of about `size` or fewer, of which no two need the same chunk."""
    edges = [*range(0, length, size), length]
    if chosen is None:
        return list(itertools.starmap(slice, itertools.pairwise(edges)))
    pieces, start = [], 0
    for before, after in itertools.pairwise(np.searchsorted(chosen, edges).tolist()):
        if after - start > SLACK * size:
            pieces.append(slice(start, before))
            start = before
    return [*pieces, slice(start, len(chosen))]


@dataclass(frozen=True, eq=False)
class LabelView:
    """`rows` picks concepts and `columns` evaluation points, each ascending; None takes them all."""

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

    def bands(self) -> list[slice]:
        """The view's rows in pieces that, like its `stripes`, are read without decoding any chunk twice."""
        manifest = self.store.manifest
        return _cut_between_chunks(self.rows, manifest.problem.n_concepts, manifest.blocks.band)

    def stripes(self) -> list[slice]:
        manifest = self.store.manifest
        return _cut_between_chunks(self.columns, manifest.problem.n_points, manifest.blocks.stripe)

    def read(self, rows: slice, columns: slice) -> np.ndarray:
        return self.store.array("labels").read(
            rows if self.rows is None else self.rows[rows],
            columns if self.columns is None else self.columns[columns],
        )


SLAB_POINTS = 8192  # counted in one kernel call; a multiple of every stripe width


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
