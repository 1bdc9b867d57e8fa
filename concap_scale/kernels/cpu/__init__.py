"""The CPU backend: BLAS for matrix products, Numba for the rest. Every call uses one core."""

import gc
from collections.abc import Iterable

import numpy as np

from concap_scale.kernels import MIB, Costs, Packed, ScaledRows, Tile, dense, label_bits, trim_host_memory
from concap_scale.kernels.cpu import bitplanes, lookup_tables
from concap_scale.kernels.cpu.labelling import LARGE_TILE_SLOPES, Labeller, PackedPoints
from concap_scale.kernels.cpu.lookup_tables import LANES, TABLES, points_per_code, sweeps_at_once
from concap_scale.kernels.cpu.products import PANEL
from concap_scale.kernels.cpu.simd import has

STRIP_ROWS = 512  # So many rows of a tile, as float32, stay in the cache for both of their products.


class CpuBackend:
    def __init__(self) -> None:
        self.labeller = Labeller()

    def describe(self) -> str:
        return "CPU, bit planes and look-up tables in Numba"

    def release(self) -> None:
        self.labeller = Labeller()  # The next stage has other concepts, and chooses afresh.
        gc.collect(1)
        trim_host_memory()

    def put(self, array: np.ndarray) -> np.ndarray:
        return array

    def pack_points(self, points: np.ndarray) -> PackedPoints:
        return PackedPoints(points)

    def label(self, slopes: np.ndarray, offsets: np.ndarray, points: Iterable[np.ndarray | PackedPoints]) -> np.ndarray:
        return self.labeller(slopes, offsets, points)

    def pack_rows(self, labels: np.ndarray, n_classes: int) -> Packed:
        return Packed(bitplanes.pack(labels, n_classes), len(labels), labels.shape[1], n_classes)

    def count(self, slabs: Iterable[tuple[Packed, Packed]]) -> np.ndarray:
        counts = np.zeros((0, 0), np.int32)
        for a, b in slabs:
            if not counts.size:
                counts = np.zeros((a.n_rows, b.n_rows), np.int32)
            bitplanes.add_agreements(counts, a.data, b.data, a.n_points)
        return counts

    def multiply_tiles(self, tiles: Iterable[Tile], vectors: np.ndarray) -> np.ndarray:
        product = np.zeros(vectors.shape)
        for row, column, values in tiles:
            for start in range(0, len(values), STRIP_ROWS):
                strip = Tile(row + start, column, values[start : start + STRIP_ROWS])
                dense.add_strip(np, product, strip, vectors, mirror=row != column)
        return product

    def multiply_gaussian(self, pairs: Iterable[tuple[ScaledRows, ScaledRows]], vectors: np.ndarray) -> np.ndarray:
        product = np.zeros(vectors.shape)
        for a, b in pairs:
            right = ScaledRows(b.first, dense.extend_rows(np, b.values, left=False))
            for start in range(0, len(a.values), STRIP_ROWS):
                left = dense.extend_rows(np, a.values[start : start + STRIP_ROWS], left=True)
                dense.add_gaussian_strip(np, product, ScaledRows(a.first + start, left), right, vectors)
        return product

    def pack_stripe(self, pieces: Iterable[np.ndarray], shape: tuple[int, int], n_classes: int) -> Packed:
        return Packed(lookup_tables.pack(pieces, shape, n_classes), *shape, n_classes)

    def multiply_stripes(self, stripes: Iterable[Packed], vectors: np.ndarray) -> np.ndarray:
        return lookup_tables.multiply(stripes, vectors)

    def unpack_stripe(self, stripe: Packed, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return lookup_tables.unpack(stripe, rows, columns)

    def sum_by_class(self, stripes: Iterable[Packed], vectors: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return lookup_tables.sum_by_class(stripes, vectors, weights)


def create(device: str, device_memory: int | None) -> CpuBackend:
    return CpuBackend()


def _implicit_seconds(n_concepts: int, n_classes: int) -> float:
    size = points_per_code(n_classes)
    return 6.6e-9 / size * (1 + 3 * size * n_classes**size / n_concepts)


def _table_bytes(n_concepts: int, n_classes: int) -> int:
    """Return the size of a stripe's float32 tables, those of the stripe before, and the float64 sums by point."""
    size = points_per_code(n_classes)
    return sweeps_at_once(n_concepts, n_classes) * TABLES * LANES * 8 * (n_classes**size + size * n_classes)


def _labelling_bytes(n_points: int, n_outputs: int) -> int:
    """Return the size of a tile of scores and the lists of its doubts, for the screen and for SGEMM."""
    return 2 * (4 * max(LARGE_TILE_SLOPES, n_outputs) * max(PANEL, n_points) + 16 * PANEL * n_outputs + 3 * MIB)


def costs(device: str) -> Costs:
    """Return the costs. The assumed speeds are those of a server core of 2021."""
    return Costs(
        chunk_bytes=32 * MIB,
        activation_bytes=128 * MIB,
        model_rows=32,
        batch_rows=1024,
        tile_rows=2048,
        trial_rows=512,
        flop=1 / 125e9 if has("avx2") else 1 / 80e9,  # by the screen, or by SGEMM
        model_flop=1 / 40e9,
        launch=15e-6,
        weight_byte=1 / 5e9,
        tiled=2.3e-9,
        codec=0.9e-9,
        count=lambda n_classes: 1.9e-12 * label_bits(n_classes),
        implicit=_implicit_seconds,
        labelling_bytes=_labelling_bytes,
        table_bytes=_table_bytes,
        labels_per_code=points_per_code,
        labels_with_torch=has("amx-int8"),
    )
