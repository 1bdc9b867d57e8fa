"""The points that are measured: selected, preprocessed and fingerprinted."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import xxhash

from concap_scale.data.blocks import gather, rows_per_block
from concap_scale.data.container import Contents, ReadOptions, listing
from concap_scale.data.dataset import Dataset
from concap_scale.data.encoders import Encoder
from concap_scale.data.matching import with_columns_of
from concap_scale.data.named import choose_input
from concap_scale.data.preprocessing import Preprocessing
from concap_scale.data.selection import Selection
from concap_scale.data.sources import open_contents
from concap_scale.data.targets import read_targets
from concap_scale.data.value_checks import ValueChecks
from concap_scale.errors import InputError

_ALL_ROWS = Selection()
_AS_STORED = Preprocessing()
_HUGE = np.finfo(np.float32).max
_FILL_IN = "Remove that row or fill the value in."


class Points:
    """A Dataset of float32 rows as the model takes them, with whatever else is known of each point.

    Attributes:
        contents: The source as it was opened.
        indices: The points' (N,) int64 rows in the source.
        targets: Their (N,) int64 classes, if known.
        class_names: The names of the classes by number. It is empty if they are only numbers.
        files: Each point's file, relative to the folder, if the data is a folder of images.
        key: The keyword of the input that `read` gives and that tangents are taken at. It is None for plain data,
            and for named inputs of which none is differentiated; `read` then gives the token ids or the first array.
        named: The sample shape and dtype name of every named input but `key`. It is empty for plain data.
        source_shape, source_dtype: The shape (N, ...) and type of the rows that `read_source` gives.
    """

    dtype = np.dtype(np.float32)

    def __init__(
        self, contents: Contents, selection: Selection, preprocessing: Preprocessing, key: str | None, name: str
    ) -> None:
        self.contents, self._name = contents, name
        if contents.indices is None:
            self._rows = self.indices = selection.indices(contents.data.shape[0])
        else:
            self._rows, self.indices = np.arange(len(contents.indices)), contents.indices
        self._source = contents.data if key is None else contents.inputs[key]
        self._others = {name: array for name, array in contents.inputs.items() if name != key}
        self._preprocessing, self._columns = preprocessing, contents.columns
        self.key = key
        self.named = {name: (array.shape[1:], array.dtype.name) for name, array in self._others.items()}
        self.source_shape, self.source_dtype = (len(self._rows), *self._source.shape[1:]), self._source.dtype
        self.shape = (len(self._rows), *preprocessing.sample_shape(self._source.shape[1:]))
        self.files = None if contents.files is None else [contents.files[row] for row in self._rows]
        self.targets: np.ndarray | None = None
        self.class_names: dict[int, str] = {}

    def read(self, start: int, stop: int) -> np.ndarray:
        rows = self._rows[start:stop]
        points = np.empty((len(rows), *self.shape[1:]), np.float32)
        for at, stored in self._stored(rows):
            points[at : at + len(stored)] = self._preprocessing.apply(stored)
        return points

    def read_source(self, start: int, stop: int) -> np.ndarray:
        """The rows that `read` gives, as they are stored and before preprocessing."""
        return _rows_of(self._source, self._rows[start:stop])

    def read_named(self, start: int, stop: int) -> dict[str, np.ndarray]:
        """The same rows of each input in `named`, in its own dtype."""
        return {name: _rows_of(array, self._rows[start:stop]) for name, array in self._others.items()}

    def scan(self, on_rows: Callable[[int], None] | None = None) -> str:
        """Check every value, and return a fingerprint of the stored values rounded to float32 and the named inputs.

        NaN and infinity are refused. A fill value, or a column that float32 cannot resolve, raises a doubt.
        `on_rows` is called after each block with the number of rows in it.
        """
        digest = xxhash.xxh3_128(f"{len(self._rows)}x{math.prod(self._source.shape[1:])}".encode())
        checks = ValueChecks(self._source.shape[1:], self._source.dtype, self._columns, self._name)

        def require_finite(block: np.ndarray, at: int, when: str, advice: str, *, as_stored: bool = True) -> None:
            if block.dtype.kind == "f" and not (finite := np.isfinite(block)).all():
                place = f", {checks.place(int(finite.argmin()) % finite[0].size)}" if as_stored else ""
                raise self._not_finite(block, finite, at, self.key, place + when, advice)

        for at, stored in self._stored(self._rows):
            require_finite(stored, at, "", _FILL_IN)
            with np.errstate(over="ignore"):
                values = stored.astype("<f4")
            require_finite(values, at, ", in float32", "Bring the values into its range.")
            advice = "Check --scale, --shift, --mean and --std."
            require_finite(self._preprocessing.apply(values), at, " after preprocessing", advice, as_stored=False)
            checks.add(stored, values, self.indices[at : at + len(stored)])
            values += 0  # -0.0 becomes 0.0
            digest.update(values.data)
            if on_rows is not None:
                on_rows(len(stored))
        if self.key is not None or not self.named:
            checks.report()
        if self.key is not None or self.named:
            digest.update(repr((self.key, sorted(self.named.items()))).encode())
        for name in sorted(self.named):
            array, is_mask = self._others[name], "mask" in name.lower()
            checks = ValueChecks(array.shape[1:], self.dtype, None, f"input {name!r} of the {self._name}")
            for at, block in gather(array, self._rows):
                if block.dtype.kind == "f":
                    # An additive attention mask marks what is hidden with minus infinity.
                    allowed = np.isfinite(block) | (is_mask & (block == -np.inf))
                    if not allowed.all():
                        raise self._not_finite(block, allowed, at, name, "", _FILL_IN)
                    block = block + 0
                    if not is_mask:
                        checks.add(
                            block, block.clip(-_HUGE, _HUGE).astype(self.dtype), self.indices[at : at + len(block)]
                        )
                digest.update(block.astype(block.dtype.newbyteorder("<")).data)
            checks.report()
        return digest.hexdigest()

    def _stored(self, rows: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Stored rows, in blocks that are small both before and after resizing."""
        step = rows_per_block(self.shape)
        for at, block in gather(self._source, rows):
            for start in range(0, len(block), step):
                yield at + start, block[start : start + step]

    def _not_finite(
        self, block: np.ndarray, finite: np.ndarray, at: int, name: str | None, detail: str, advice: str
    ) -> InputError:
        first = int(finite.argmin())
        found = "NaN" if np.isnan(block.flat[first]) else "an infinite value"
        return InputError(
            f"The {'data' if name is None else f'input {name!r}'} has {found} in row "
            f"{self.indices[at + first // finite[0].size]} (counting from 0){detail}, "
            f"and every value must be finite. {advice}"
        )


def _rows_of(array: Dataset, rows: np.ndarray) -> np.ndarray:
    values = np.empty((len(rows), *array.shape[1:]), array.dtype)
    for at, block in gather(array, rows):
        values[at : at + len(block)] = block
    return values


@contextmanager
def open_points(
    data: Any,
    targets: Any = None,
    *,
    selection: Selection = _ALL_ROWS,
    preprocessing: Preprocessing = _AS_STORED,
    label_column: str | int | None = None,
    drop_column: Sequence[str | int] = (),
    header: bool | None = None,
    input_key: str | None = None,
    at_layer: bool = False,
    encoder: Encoder | None = None,
    text_column: str | int | None = None,
    allow_pickle: bool = False,
    like: Points | None = None,
) -> Iterator[Points]:
    """Open the selected rows of `data`.

    Args:
        data: A path, a factory's name, or an array, mapping, table or loader.
        targets: One class per row of `data`. They override any that it holds itself.
        selection: Which rows to take.
        preprocessing: The steps to apply to the input that tangents are taken at.
        label_column: The column or entry that holds the classes, by name or number.
        drop_column: The columns or entries to leave out, by name or number.
        header: Whether a text table begins with column names. By default the file decides.
        input_key: Which of several named inputs tangents are taken at. By default it is the only floating one.
        at_layer: Whether tangents are taken at a layer, so that no input has to be chosen.
        encoder: The model's own tokenizer or image processor, for data that is text or images.
        text_column: The column that the tokenizer encodes. By default it is the only column of text.
        allow_pickle: Whether to load pickled objects, which can run code.
        like: The training points, if these are evaluation data. A table's columns and categories are matched to theirs.
    """
    with ExitStack() as stack:
        options = ReadOptions(
            stack,
            allow_pickle,
            points=True,
            label_column=label_column,
            drop_column=drop_column,
            header=header,
            input_key=input_key,
            encoder=encoder,
            text_column=text_column,
            resize=preprocessing.resize,
            selection=selection,
            separate_targets=targets is not None,
            like=like.contents if like else None,
        )
        contents = open_contents(data, options)
        if like is not None:
            contents = with_columns_of(like.contents, replace(contents, targets=None))
        key = choose_input(contents.inputs, input_key, at_layer=at_layer)
        if key is None and contents.inputs and preprocessing != _AS_STORED:
            raise InputError(
                "Options such as --scale and --resize apply to the input that tangents are taken at, and none of "
                f"{listing(contents.inputs)} is that input. Leave them out, or name one with --input-key."
            )
        points = Points(contents, selection, preprocessing, key, "evaluation data" if like else "data")
        with ExitStack() as while_reading:
            found = contents.targets
            if targets is not None:
                found = _separate_targets(targets, contents, ReadOptions(while_reading, allow_pickle, classes=True))
            if found is not None:
                classes, points.class_names = read_targets(found, encoder)
                # A loader's own targets are those of the selected rows. All others have one per row of the source.
                points.targets = classes if len(classes) == len(points.indices) else classes[points.indices]
        yield points


def _separate_targets(targets: Any, data: Contents, options: ReadOptions) -> Dataset:
    if data.shuffled:
        raise InputError(
            "The loader shuffles, so separate targets would not line up with its rows. "
            "Have it yield (x, y) pairs, or turn shuffling off."
        )
    found = open_contents(targets, options).data
    n_rows = data.data.shape[0] if data.indices is None else data.n_source_rows
    if found.shape[0] != n_rows and (n_rows is not None or found.shape[0] < data.data.shape[0]):
        raise InputError(
            f"There are {found.shape[0]:,} targets for {n_rows or data.data.shape[0]:,} rows of data. "
            "Give one target per row, before any --limit or --samples."
        )
    return found
