"""The worker's share of one pass: its blocks times the vectors."""

import functools
from pathlib import Path
from typing import NamedTuple

import numpy as np

from concap_scale.kernels import Array, Packed, Tile, label_dtype
from concap_scale.spectrum import WIDTH
from concap_scale.stages.jobs import Allowance, Job
from concap_scale.stages.stage2_tiles import LabelView
from concap_scale.store import RunStore, spans

BYTES_PER_ROW = 12 * WIDTH  # of the float32 vectors and their float64 product


class Share(NamedTuple):
    """Every `of`-th block from `first` on. The vectors travel as a file: scattered data dies with its worker."""

    vectors: Path
    first: int
    of: int


def read_tile(store: RunStore, rows: slice, columns: slice) -> np.ndarray:
    """Counts as they are stored, or a user's matrix scaled to a mean diagonal of 1, which float32 can hold."""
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
    """A stripe holds every row, so one read of it serves both halves of `E (E^T V)`."""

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
