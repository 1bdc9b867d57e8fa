"""Stage 2 on the implicit route: the workers keep the labels as packed stripes, and multiply straight from them.

A stripe holds every row, so one read serves both halves of `E (E^T V)`. All the solves of a run share one job.
A part of the labels is cut from the stripes that it keeps, so where those fit, each label is decoded once.
"""

import functools
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from concap_scale.kernels import Packed, costs_of, label_dtype
from concap_scale.stages.jobs import Allowance
from concap_scale.stages.stage2_operators import (
    Crew,
    Distributed,
    SharedJob,
    Work,
    upper_tiles,
    while_wanted,
    write_array,
)
from concap_scale.stages.stage2_tiles import CountTiles, LabelView
from concap_scale.store.manifest import spans
from concap_scale.store.run import RunStore

PIECE_LABELS = 1 << 22  # are taken out of a kept stripe at a time
PartFiles = tuple[Path, Path]  # They hold the rows and the columns of a part, and so they also name it.


def within(positions: np.ndarray, span: slice) -> np.ndarray:
    """Return those of the ascending positions that lie in `span`."""
    return positions[slice(*np.searchsorted(positions, [span.start, span.stop]))]


class Stripes(SharedJob):
    """Gives a run's labels, or any part of them, to the tasks of stage 3. A block is a stripe.

    The cache has the whole stripes by their numbers, and those of the latest part by its files and their numbers. With
    `keeps_whole`, a task that wants a part decodes and keeps the whole stripe, if there is room, for the parts to come.
    """

    def __init__(self, store: RunStore, allowance: Allowance, *, keeps_whole: bool = False) -> None:
        super().__init__(allowance)
        self.store, self._keeps_whole = store, keeps_whole
        self.spans = spans(store.manifest.problem.n_points, store.manifest.blocks.stripe)
        self.n_blocks = len(self.spans)

    def multiply(self, blocks: range, vectors: Path, part: PartFiles | None = None) -> np.ndarray:
        values = np.load(vectors)
        if part is None:
            return self.backend.multiply_stripes(self.load_ahead(self._whole, while_wanted(blocks, vectors)), values)
        rows, columns = map(np.load, part)
        with self._lock:
            for key in [key for key in self._cache if isinstance(key, tuple) and key[0] != part]:
                self._forget(key)

        def load(number: int) -> Packed:
            return self.cached((part, number), functools.partial(self._cut, number, rows, columns))

        numbers = while_wanted(self.holding(columns, blocks), vectors)
        return self.backend.multiply_stripes(self.load_ahead(load, numbers), values)

    def holding(self, columns: np.ndarray, blocks: range) -> list[int]:
        """List those of the stripes that have some of the ascending `columns`."""
        return [number for number in blocks if len(within(columns, self.spans[number]))]

    def read(self, number: int, rows: np.ndarray, columns: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the labels at some of a run's rows, and at those of `columns` in one stripe, in blocks of rows."""
        self.stop_if_withdrawn()
        span, problem = self.spans[number], self.store.manifest.problem
        columns = within(columns, span)
        if number in self._cache or (self._keeps_whole and max(self._room) >= self._whole_bytes):
            whole = self._whole(number)
            for some in spans(len(rows), max(1, PIECE_LABELS // whole.n_points)):
                yield self.backend.unpack_stripe(whole, rows[some], columns - span.start)
        else:
            for band in spans(problem.n_concepts, self.store.manifest.blocks.band):
                if len(some_rows := within(rows, band)):
                    yield self.store.array("labels").read(some_rows, columns)

    def pack(self, number: int, rows: np.ndarray, columns: np.ndarray) -> Packed:
        """Return what `read` yields as one packed stripe."""
        shape = len(rows), len(within(columns, self.spans[number]))
        return self.backend.pack_stripe(self.read(number, rows, columns), shape, self.store.manifest.problem.n_classes)

    def _cut(self, number: int, rows: np.ndarray, columns: np.ndarray) -> Packed:
        """Pack a part's stripe, and make room for it. Every pass needs it, and a part needs a whole one only once."""
        packed = self.pack(number, rows, columns)
        with self._lock:
            for key in [key for key in self._cache if isinstance(key, int)]:  # The first have served this part already.
                if max(self._room) < packed.nbytes:
                    self._forget(key)
        return packed

    @property
    def _whole_bytes(self) -> int:
        problem, costs = self.store.manifest.problem, costs_of(self.allowance.device, self.allowance.kernels)
        n_codes = math.ceil(self.spans[0].stop / costs.labels_per_code(problem.n_classes))
        return problem.n_concepts * n_codes * label_dtype(problem.n_classes).itemsize

    def _whole(self, number: int) -> Packed:
        return self.cached(number, functools.partial(self._decode, self.spans[number]))

    def _decode(self, span: slice) -> Packed:
        problem, labels = self.store.manifest.problem, self.store.array("labels")
        pieces = (labels.read(band, span) for band in spans(problem.n_concepts, self.store.manifest.blocks.band))
        return self.backend.pack_stripe(pieces, (problem.n_concepts, span.stop - span.start), problem.n_classes)


class Implicit(Distributed):
    """The matrix straight from the labels, at N M per pass: S is never formed, so the cubic stage disappears."""

    def __init__(self, view: LabelView, crew: Crew) -> None:
        n, m = view.shape
        super().__init__(crew, n, n * m)
        self._view, self.n_points = view, m

    @functools.cached_property
    def _part(self) -> PartFiles | None:
        if self._view.is_whole:
            return None
        rows, columns = (write_array(self._crew.exchange, self._view.positions(axis)) for axis in (0, 1))
        self.callback(rows.unlink, missing_ok=True)
        self.callback(columns.unlink, missing_ok=True)
        return rows, columns

    def _work(self, vectors: Path) -> Work:
        return functools.partial(Stripes.multiply, vectors=vectors, part=self._part)

    def dense(self) -> np.ndarray:
        tiles = upper_tiles(self.size, self._view.store.manifest.blocks.tile)
        job = CountTiles(self._view, self._crew.job.allowance)
        with self._install(job) as installed:
            return self._assemble(installed.map(tiles, job.allowance.at_once))
