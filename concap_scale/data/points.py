"""The points that are measured: selected, preprocessed and fingerprinted."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import TypeVar

import numpy as np
import xxhash

from concap_scale.data.blocks import Dataset, clip_rows, gather, rows_per_block, take_rows
from concap_scale.data.columns import PAIRS_ADVICE, Columns, as_tuple, match_columns
from concap_scale.data.contents import Contents, Encoder, ModelTraits, ReadOptions, Selection, account_for, list_names
from concap_scale.data.decoding import Decoder, KeptRows
from concap_scale.data.named import choose_input, keep_vectors
from concap_scale.data.preprocessing import Preprocessing
from concap_scale.data.sources import open_contents
from concap_scale.data.targets import Classes, has_class, read_targets
from concap_scale.data.tokens import lengthen_tokens, normalise_padding
from concap_scale.data.value_checks import ValueChecks
from concap_scale.errors import InputError
from concap_scale.remarks import doubt, note
from concap_scale.tables import human_bytes

T = TypeVar("T")

_ALL_ROWS = Selection()
_AS_STORED = Preprocessing()
_STRETCHES, _SAMPLE_ROWS = 16, 1024
TARGET_BYTES = 48  # A row takes this much while its target is read, numbered and compared with a prediction.
_HUGE = np.finfo(np.float32).max
_FILL_IN = ". Every value must be finite: remove that row, or fill the value in."


def spread_rows(n_points: int, n_rows: int) -> list[slice]:
    """Return about `n_rows` of `n_points` positions, in stretches from all over, since data may be sorted by class."""
    step = -(-n_points // min(_STRETCHES, n_rows))
    length = min(step, -(-n_rows // _STRETCHES))
    return [slice(start, min(start + length, n_points)) for start in range(0, n_points, step)]


def _checksums_of(block: np.ndarray) -> np.ndarray:
    """Return a hash of each row's values, whatever their byte order."""
    native = np.ascontiguousarray(block, block.dtype.newbyteorder("="))
    return np.array([xxhash.xxh32_intdigest(row.data) for row in native.reshape(len(block), -1)], np.uint32)


class Points:
    """A Dataset of float32 rows as the model takes them, with whatever else is known of each point.

    Attributes:
        contents: The source as it was opened.
        indices: The points' (N,) int64 rows in the source.
        classes: Their classes, if known.
        files: Each point's file, relative to the folder, or the start of its text. Other data has none.
        key: The keyword of the input that `read` gives and that tangents are taken at. It is None for plain data,
            and for named inputs of which none is differentiated; `read` then gives the token ids or the first array.
        named: The sample shape and dtype name of every named input but `key`. It is empty for plain data.
        source_shape, source_dtype: The shape (N, ...) and type of the rows that `read_source` gives.
    """

    dtype = np.dtype(np.float32)

    def __init__(
        self, contents: Contents, options: ReadOptions, preprocessing: Preprocessing, key: str | None, name: str
    ) -> None:
        self.key, self._preprocessing, self._name = key, preprocessing, name
        self._decoder, self._kept = options.decoder, KeptRows()
        # No array as long as the data is made here, so that a plan can refuse a job of any size.
        self._selection = options.selection if contents.indices is None else _ALL_ROWS
        self._n_points = self._selection.count(contents.data.shape[0])
        self.classes: Classes | None = None
        self._checksums: dict[str | None, np.ndarray] = {}  # `scan` finds one for each row of each input.
        self._set_contents(contents)

    def _set_contents(self, contents: Contents) -> None:
        self.contents = contents
        self._source = contents.data if self.key is None else contents.inputs[self.key]
        self._decoding_bytes: np.ndarray | None = getattr(self._source, "decoding_bytes", None)
        self._others = {name: array for name, array in contents.inputs.items() if name != self.key}
        self.named = {name: (array.shape[1:], array.dtype.name) for name, array in self._others.items()}
        self.source_shape, self.source_dtype = (self._n_points, *self._source.shape[1:]), self._source.dtype
        self.shape = (self._n_points, *self._preprocessing.sample_shape(self._source.shape[1:]))

    @property
    def targets(self) -> np.ndarray | None:
        return None if self.classes is None else self.classes.values

    @property
    def class_names(self) -> dict[int, str]:
        """The names of the classes by number. It is empty if they are only numbers."""
        return {} if self.classes is None else self.classes.names

    @functools.cached_property
    def sample(self) -> tuple[np.ndarray, np.ndarray]:
        """Some rows from all over the points as they are stored, and their numbers in the source."""
        stretches = spread_rows(self._n_points, min(_SAMPLE_ROWS, max(_STRETCHES, rows_per_block(self.source_shape))))
        rows = np.concatenate([self._find_rows(part.start, part.stop) for part in stretches])
        return take_rows(self._source, rows), rows if self.contents.indices is None else self.contents.indices[rows]

    def pad_tokens(self, length: int, pad_id: int | None) -> None:
        """Pad the token ids, and the inputs that go with them, to `length`."""
        self._set_contents(lengthen_tokens(self.contents, length, pad_id))

    @functools.cached_property
    def _rows(self) -> np.ndarray:
        """The points' rows in `contents`."""
        return self._selection.indices(self.contents.data.shape[0])

    @property
    def indices(self) -> np.ndarray:
        return self._rows if self.contents.indices is None else self.contents.indices

    @functools.cached_property
    def files(self) -> list[str] | None:
        return None if self.contents.files is None else [self.contents.files[row] for row in self._rows]

    def _find_rows(self, start: int, stop: int) -> np.ndarray:
        if self._selection.samples is None:
            return np.arange(*clip_rows(start, stop, self._n_points))
        return self._rows[start:stop]

    def read(self, start: int, stop: int) -> np.ndarray:
        return self._read_array(start, stop, self._preprocessing.apply, self.shape, self.dtype)

    def read_source(self, start: int, stop: int) -> np.ndarray:
        """Return the rows that `read` gives, as they are stored and before preprocessing."""
        return self._read_array(start, stop, np.asarray, self.source_shape, self.source_dtype)

    def _read_array(
        self, start: int, stop: int, change: Callable[[np.ndarray], np.ndarray], shape: tuple[int, ...], dtype: np.dtype
    ) -> np.ndarray:
        rows = np.empty((len(self._find_rows(start, stop)), *shape[1:]), dtype)
        for at, stored, changed in self._read_stored(start, stop, change):
            self._require_unchanged(self.key, start + at, stored)
            rows[at : at + len(stored)] = changed
            del changed  # It would be held while the next block is made.
        return rows

    def read_named(self, start: int, stop: int) -> dict[str, np.ndarray]:
        """Return the same rows of each input in `named`, in its own dtype."""
        rows = self._find_rows(start, stop)
        return {
            name: self._require_unchanged(name, start, take_rows(array, rows)) for name, array in self._others.items()
        }

    def _require_unchanged(self, key: str | None, start: int, block: np.ndarray) -> np.ndarray:
        """Return rows that have been read again, or refuse them if they are not those that were fingerprinted."""
        if key in self._checksums and len(block):
            changed = np.flatnonzero(_checksums_of(block) != self._checksums[key][start : start + len(block)])
            if len(changed):
                raise InputError(
                    f"Row {self.indices[start + changed[0]]} of the {self._name} (counting from 0) has changed since "
                    "this call first read it. Put the values back to continue, or choose another --out."
                )
        return block

    def model_rows(self, start: int, stop: int) -> np.ndarray | dict[str, np.ndarray]:
        """Return the same rows as the model takes them: one array, or all the inputs by keyword."""
        named = self.read_named(start, stop)
        if self.key is not None:
            named[self.key] = self.read(start, stop)
        return named or self.read(start, stop)

    def scan(self, on_rows: Callable[[int], None] | None = None) -> str:
        """Check every value, and return a fingerprint of the stored values rounded to float32 and the named inputs.

        NaN and infinity are refused. So are a fill value, and a column that float32 cannot resolve.
        `on_rows` is called after each block with the number of rows in it.
        Decoded images are kept for the next read, if the decoder has room for them.
        """
        digest = xxhash.xxh3_128(f"{len(self._rows)}x{math.prod(self._source.shape[1:])}".encode())
        checks = ValueChecks(self._source.shape[1:], self._source.dtype, self.contents.columns, self._name)
        checksums = np.empty(self._n_points, np.uint32)
        n_bytes = math.prod(self.source_shape) * self.source_dtype.itemsize
        kept = KeptRows() if self._decoding_bytes is None else self._decoder.start_keeping(n_bytes)
        for at, stored, stays_finite in self._read_stored(0, self._n_points, self._stays_finite):
            kept.append(stored)
            checksums[at : at + len(stored)] = _checksums_of(stored)
            self._require_finite(stored, at, self.key, checks, _FILL_IN)
            with np.errstate(over="ignore"):
                values = stored.astype("<f4")
            self._require_finite(values, at, self.key, checks, ", in float32. Bring the values into its range.")
            if not stays_finite:
                ending = " after preprocessing. Check --scale, --shift, --mean and --std."
                self._require_finite(self._preprocessing.apply(values), at, self.key, None, ending)
            checks.add(stored, values, self.indices[at : at + len(stored)])
            values += 0  # -0.0 becomes 0.0
            digest.update(values.data)
            if on_rows is not None:
                on_rows(len(stored))
        self._checksums[self.key], self._kept = checksums, kept
        if self.key is not None or not self.named:
            checks.report()
        if self.contents.inputs:
            digest.update(repr((self.key, sorted(self.named.items()))).encode())
        for name in sorted(self.named):
            self._scan_named(name, digest)
        return digest.hexdigest()

    def _scan_named(self, name: str, digest: xxhash.xxh3_128) -> None:
        array = self._others[name]
        checks = ValueChecks(array.shape[1:], self.dtype, None, f"input {name!r} of the {self._name}")
        checksums = np.empty(self._n_points, np.uint32)
        for at, block in gather(array, self._rows):
            checksums[at : at + len(block)] = _checksums_of(block)
            if block.dtype.kind == "f":
                block = block + 0  # -0.0 becomes 0.0
                if "mask" in name.lower():  # An additive attention mask marks what is hidden with minus infinity.
                    self._require_finite(np.where(block == -np.inf, 0, block), at, name, checks, _FILL_IN)
                else:
                    self._require_finite(block, at, name, checks, _FILL_IN)
                    checks.add(block, block.clip(-_HUGE, _HUGE).astype(self.dtype), self.indices[at : at + len(block)])
            digest.update(block.astype(block.dtype.newbyteorder("<")).data)
        self._checksums[name] = checksums
        checks.report()

    def _stays_finite(self, stored: np.ndarray) -> bool:
        return bool(np.isfinite(self._preprocessing.apply(stored)).all())

    def _read_stored(
        self, start: int, stop: int, work: Callable[[np.ndarray], T]
    ) -> Iterator[tuple[int, np.ndarray, T]]:
        """Yield blocks of stored rows, each between its position after `start` and what `work` makes of it.

        A block is small both before and after resizing. An image file is a block of its own, and is decoded and
        worked on by one of the decoder's threads.
        """
        rows, step = self._find_rows(start, stop), rows_per_block(self.shape)

        def read_image(at: int) -> tuple[int, np.ndarray, T]:
            stored = np.empty((1, *self.source_shape[1:]), self.source_dtype)
            if not self._kept.take(start + at, stored):
                stored = self._source.read(rows[at], rows[at] + 1)
            return at, stored, work(stored)

        if self._decoding_bytes is not None:  # A row is also held in float32, as it is stored and as a point.
            yield from self._decoder.map(read_image, self._decoding_bytes[rows] + 8 * math.prod(self.shape[1:]))
            return
        for at, block in gather(self._source, rows):
            for first in range(0, len(block), step):
                stored = block[first : first + step]
                yield at + first, stored, work(stored)

    def _require_finite(
        self, block: np.ndarray, at: int, key: str | None, checks: ValueChecks | None, end: str
    ) -> None:
        """Refuse the first value that is not finite, by its row and, if `checks` can name it, its column."""
        if block.dtype.kind != "f" or np.isfinite(block).all():
            return
        first = int(np.isfinite(block).argmin())
        row, column = divmod(first, block[0].size)
        found = "NaN" if np.isnan(block.flat[first]) else "an infinite value"
        what = "data" if key is None else f"input {key!r}"
        place = f", {checks.place(column)}" if checks else ""
        raise InputError(f"The {what} has {found} in row {self.indices[at + row]} (counting from 0){place}{end}")


@contextmanager
def open_points(
    data: object,
    targets: object = None,
    *,
    selection: Selection = _ALL_ROWS,
    preprocessing: Preprocessing = _AS_STORED,
    label_column: str | int | None = None,
    drop_column: Columns = (),
    header: bool | None = None,
    input_key: str | None = None,
    at_layer: bool = False,
    encoder: Encoder | None = None,
    text_column: Columns = None,
    allow_pickle: bool = False,
    like: Points | None = None,
    is_test: bool = False,
    model: Callable[[], ModelTraits] = ModelTraits,
    classes: Sequence[str] | None = None,
    encoding: str | None = None,
    as_embeddings: bool = False,
    memory: float = math.inf,
    decoder: Decoder | None = None,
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
        text_column: The column that the tokenizer encodes, or two for pairs. By default it is the only one of text.
        allow_pickle: Whether to load pickled objects, which can run code.
        like: The training points, if these are evaluation data. A table's columns and categories are matched to theirs.
        is_test: With `like`, whether to read the targets too. Class names get the numbers that they have there.
        model: Gives what the model says of its data. It is called only for tokens, dicts of samples and class names.
        classes: The names of the classes in the model's order.
        encoding: That of text tables. By default it is UTF-8, UTF-16 or Windows-1252.
        as_embeddings: Whether each row is one vector, so that there are no further inputs and no targets.
        memory: The budget in bytes. Targets are held whole, so more of them than it has room for are refused.
        decoder: The threads and the disk for image files. By default there is one thread, and nothing is kept.
    """
    if len(as_tuple(text_column)) > 2:
        raise InputError("--text-column is given more than twice. A tokenizer takes one text, or a pair.")
    name = "data" if like is None else "test data" if is_test else "evaluation data"
    needs_targets = (like is None or is_test) and not as_embeddings
    with ExitStack() as stack:
        options = ReadOptions(
            stack,
            allow_pickle,
            for_points=True,
            label_column=label_column,
            drop_column=as_tuple(drop_column),
            header=header,
            input_key=input_key,
            encoder=encoder,
            text_column=as_tuple(text_column),
            model=model,
            encoding=encoding,
            resize=preprocessing.resize,
            rgb=preprocessing.asks_for_rgb or (like is not None and like.source_shape[1:-2] == (3,)),
            selection=selection,
            separate_targets=targets is not None or (like is not None and not is_test),
            like=like.contents if like else None,
            decoder=decoder or Decoder(),
        )
        contents = open_contents(data, options)
        if like is not None:
            contents = match_columns(like.contents, contents, f"the {name}")
        if as_embeddings and contents.inputs:
            contents = keep_vectors(contents)
        if input_key is None or contents.inputs:
            contents = normalise_padding(contents, options)
        key = choose_input(contents.inputs, input_key, at_layer=at_layer)
        if key is None and contents.inputs and preprocessing != _AS_STORED:
            raise InputError(
                "Options such as --scale and --resize apply to the input that tangents are taken at, and none of "
                f"{list_names(contents.inputs)} is that input. Leave them out, or name one with --input-key."
            )
        points = Points(contents, options, preprocessing, key, name)
        with ExitStack() as while_reading:
            found = contents.targets
            if targets is not None:
                for_targets = ReadOptions(while_reading, allow_pickle, for_targets=True, encoding=encoding)
                found = _open_separate_targets(targets, contents, for_targets)
            if found is not None and needs_targets:
                _require_room(found.shape[0], memory, name)
                training = like.class_names if like else None
                every = read_targets(found, classes, model, training, keeps_numerals=bool(encoder))
                points.classes = _select_classes(every, points, selection, name)
        yield points


def _require_room(n_targets: int, memory: float, name: str) -> None:
    if n_targets * TARGET_BYTES > memory:
        raise InputError(
            f"The {n_targets:,} targets of the {name} need {human_bytes(n_targets * TARGET_BYTES)} of memory, and the "
            f"budget is {human_bytes(memory)}. Raise --memory, or give files with fewer rows."
        )


def _select_classes(every: Classes, points: Points, selection: Selection, name: str) -> Classes:
    """Keep the classes of the selected rows. A loader's are those already, and all others have one per source row."""
    n_points = points.shape[0]
    targets = every.values if len(every.values) == n_points else every.values[points.indices]
    n_unlabelled = np.count_nonzero(~has_class(targets))
    if n_unlabelled:
        note(
            f"{n_unlabelled:,} of the {n_points:,} points of the {name} are unlabelled, with a target of -1 or -100. "
            "They belong to no class, and accuracy leaves them out."
        )
    if selection.limit is not None and len(targets) < len(every.values):
        shares = np.unique(every.values, return_counts=True)[1] / len(every.values)
        chances = 1 - (1 - shares) ** n_points  # that a random sample of this size has each class
        n_classes = len(np.unique(targets))
        if chances.sum() - n_classes > 0.5 + 4 * np.sqrt(chances @ (1 - chances)):
            doubt(
                "limit_cuts_classes",
                f"The data is sorted by class, and --limit keeps only {n_classes:,} of its {len(shares):,} classes. "
                "The value is that of these rows. For a sample of the whole, use --samples.",
            )
    return replace(every, values=targets)


def _open_separate_targets(targets: object, data: Contents, options: ReadOptions) -> Dataset:
    if data.shuffled:
        raise InputError(
            "The data shuffles, so separate targets would not line up with its rows. "
            "Have it yield (x, y) pairs, or turn shuffling off."
        )
    if data.targets is not None:
        may_be_texts = data.encoded and data.targets.dtype.kind in "UO" and not data.has_columns
        if may_be_texts:  # Class names would repeat.
            own = data.targets.read(0, _SAMPLE_ROWS).tolist()
            may_be_texts = 2 * len(set(own)) > len(own)
        account_for(["its own"], (), "set of targets", "the data", PAIRS_ADVICE if may_be_texts else "")
    found = open_contents(targets, options).data
    n_rows = data.data.shape[0] if data.indices is None else data.n_source_rows
    if found.shape[0] != n_rows and (n_rows is not None or found.shape[0] < data.data.shape[0]):
        raise InputError(
            f"There are {found.shape[0]:,} targets for {n_rows or data.data.shape[0]:,} rows of data. "
            "Give one target per row, before any --limit or --samples."
        )
    return found
