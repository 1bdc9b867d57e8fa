"""The points that are measured: selected, preprocessed and fingerprinted."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import xxhash

from concap_scale.data.blocks import gather, rows_per_block
from concap_scale.data.container import Contents, ReadOptions
from concap_scale.data.dataset import Dataset
from concap_scale.data.preprocessing import Preprocessing
from concap_scale.data.selection import Selection
from concap_scale.data.sources import open_contents
from concap_scale.data.targets import read_targets
from concap_scale.errors import InputError

_ALL_ROWS = Selection()
_AS_STORED = Preprocessing()


class Points:
    """A Dataset of float32 rows as the model takes them.

    `indices` are their (N,) int64 rows in the source, and `targets` their (N,) int64 classes, if known.
    """

    dtype = np.dtype(np.float32)

    def __init__(
        self,
        source: Dataset,
        rows: np.ndarray,
        preprocessing: Preprocessing,
        indices: np.ndarray,
        targets: np.ndarray | None,
    ) -> None:
        self._source, self._rows, self._preprocessing = source, rows, preprocessing
        self.shape = (len(rows), *preprocessing.sample_shape(source.shape[1:]))
        self.indices = indices
        self.targets = targets
        self.source_dtype = source.dtype

    def read(self, start: int, stop: int) -> np.ndarray:
        rows = self._rows[start:stop]
        points = np.empty((len(rows), *self.shape[1:]), np.float32)
        for at, stored in self._stored(rows):
            points[at : at + len(stored)] = self._preprocessing.apply(stored)
        return points

    def scan(self, on_rows: Callable[[int], None] | None = None) -> str:
        """Refuses NaN and infinity, and fingerprints the stored values, rounded to float32, in one pass.

        `on_rows` is called after each block with the number of rows in it.
        """
        digest = xxhash.xxh3_128(f"{len(self._rows)}x{math.prod(self._source.shape[1:])}".encode())
        for at, stored in self._stored(self._rows):
            self._require_finite(stored, at, "", "Remove that row or fill the value in.")
            with np.errstate(over="ignore"):
                values = stored.astype("<f4")
            self._require_finite(values, at, " in float32", "Bring the values into its range.")
            advice = "Check --scale, --shift, --mean and --std."
            self._require_finite(self._preprocessing.apply(values), at, " after preprocessing", advice)
            values += 0  # -0.0 becomes 0.0
            digest.update(values.data)
            if on_rows is not None:
                on_rows(len(stored))
        return digest.hexdigest()

    def _stored(self, rows: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Stored rows, in blocks that are small both before and after resizing."""
        step = rows_per_block(self.shape)
        for at, block in gather(self._source, rows):
            for start in range(0, len(block), step):
                yield at + start, block[start : start + step]

    def _require_finite(self, block: np.ndarray, at: int, when: str, advice: str) -> None:
        if block.dtype.kind != "f" or np.isfinite(block).all():
            return
        flat = block.reshape(len(block), -1)
        row, column = divmod(int(np.isfinite(flat).argmin()), flat.shape[1])
        found = "NaN" if np.isnan(flat[row, column]) else "an infinite value"
        raise InputError(
            f"The data has {found} in row {self.indices[at + row]} (counting from 0){when}, "
            f"and every value must be finite. {advice}"
        )


@contextmanager
def open_points(
    data: Any,
    targets: Any = None,
    *,
    selection: Selection = _ALL_ROWS,
    preprocessing: Preprocessing = _AS_STORED,
    label_column: str | int | None = None,
    allow_pickle: bool = False,
) -> Iterator[Points]:
    """The selected rows of `data`. `targets`, one per row of `data`, override any that it holds itself."""
    with ExitStack() as stack:
        contents = open_contents(data, ReadOptions(stack, allow_pickle, label_column, preprocessing.resize, selection))
        if label_column is not None and not contents.has_columns:
            raise InputError(
                "--label-column names a column of a CSV or TSV file, and the data is not one. Give the classes "
                "with --targets; a column of another table is --targets FILE.csv:COLUMN."
            )
        if contents.indices is None:
            rows = indices = selection.indices(contents.data.shape[0])
        else:
            rows, indices = np.arange(len(contents.indices)), contents.indices
        if targets is not None:
            classes = _separate_targets(targets, contents, allow_pickle)[indices]
        else:
            classes = None if contents.targets is None else read_targets(contents.targets)[rows]
        yield Points(contents.data, rows, preprocessing, indices, classes)


def _separate_targets(targets: Any, data: Contents, allow_pickle: bool) -> np.ndarray:
    if data.shuffled:
        raise InputError(
            "The loader shuffles, so separate targets would not line up with its rows. "
            "Have it yield (x, y) pairs, or turn shuffling off."
        )
    with ExitStack() as stack:
        found = open_contents(targets, ReadOptions(stack, allow_pickle, classes=True)).data
        n_rows = data.data.shape[0] if data.indices is None else data.n_source_rows
        if found.shape[0] != n_rows and (n_rows is not None or found.shape[0] < data.data.shape[0]):
            raise InputError(
                f"There are {found.shape[0]:,} targets for {n_rows or data.data.shape[0]:,} rows of data. "
                "Give one target per row, before any --limit or --samples."
            )
        return read_targets(found)
