"""Products with stored tiles, whether they are resident or still on the host."""

import functools
from collections.abc import Iterable

import numpy as np

from concap_scale.kernels import dense
from concap_scale.kernels.backend import Tile
from concap_scale.kernels.cuda.workspace import Workspace

STRIP_ROWS = 4096  # the longest float32 sum down a tile


def multiply(work: Workspace, tiles: Iterable[Tile], vectors: np.ndarray) -> np.ndarray:
    resident = work.upload("the vectors", vectors)
    product = work.zeros("the product", vectors.shape, np.float64)

    def step(tile: Tile, start: int, stop: int) -> None:
        strip = work.device.upload(tile.values[start:stop])
        mirror = tile.row != tile.column
        dense.add_strip(work.xp, product, Tile(tile.row + start, tile.column, strip), resident, mirror)

    for tile in tiles:
        height, width = tile.values.shape
        bytes_each = width * (tile.values.itemsize + 4) + 4 * vectors.shape[1]
        work.in_slabs(functools.partial(step, tile), height, bytes_each, most=STRIP_ROWS)
    return work.device.download(product)
