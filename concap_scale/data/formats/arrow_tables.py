"""From a table's columns to points: plain features, named arrays, texts or images, and the targets."""

import io
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from concap_scale.data.arrays import SlicedArray
from concap_scale.data.blocks import Computed, rows_per_block
from concap_scale.data.columns import (
    ID_NAMES,
    TARGET_NAMES,
    TEXT_NAMES,
    column_index,
    is_row_names,
    split_columns,
    text_columns,
)
from concap_scale.data.container import Contents, ReadOptions, account, listing, reading
from concap_scale.data.dataset import Dataset
from concap_scale.data.formats.arrow_columns import ColumnReader, Kind
from concap_scale.data.formats.arrow_sources import ArrowTable
from concap_scale.data.formats.images import open_image_files
from concap_scale.data.formats.texts import TEXTS_PER_BLOCK, open_texts
from concap_scale.data.named import from_inputs, spooled
from concap_scale.data.raw import ByteLayout, RawArray, Spool
from concap_scale.data.targets import NamedClasses, from_categories
from concap_scale.data.tokens import spooled_tokens
from concap_scale.errors import InputError
from concap_scale.remarks import refuse

if TYPE_CHECKING:
    import pyarrow as pa

_FEATURE_ROWS_PER_BATCH = 1 << 14
_FIRST_BATCH_ROWS = 16
_TARGETS_PER_BATCH = 1 << 16


def open_arrow_table(table: ArrowTable, key: str | None, options: ReadOptions) -> Contents:
    """Copy the selected rows to temporary files. `key` names the only column to read."""
    import pyarrow

    if not table.n_rows:
        raise InputError(f"There are no rows in {table.name}. Save or copy it again.")
    name, count = Counter(table.schema.names).most_common(1)[0]
    if count > 1:
        raise InputError(f"There are {count} columns named {name!r} in {table.name}. Give each its own name.")
    with reading(table.name):
        known = options.like.categories if options.like else {}
        readers = {field.name: ColumnReader(table.name, field, known.get(field.name, ())) for field in table.schema}
        names, label = _roles(table, readers, key, options)
        if options.classes and label is not None:
            return Contents(_targets(table, readers[label]))
        contents, used = _inputs(table, [readers[name] for name in names], options)
        account(readers, {*used, label}, "column", table.name)
        targets = (
            None if label is None or (options.like and options.separate_targets) else _targets(table, readers[label])
        )
    pyarrow.default_memory_pool().release_unused()  # The pool would hold its buffers for the whole run.
    if isinstance(targets, NamedClasses) and targets.read(0, table.n_rows).max() < 0:
        targets = None  # `datasets` marks the rows of a split without published classes with -1.
    return replace(contents, targets=targets, n_source_rows=table.n_rows, has_columns=True)


def _roles(
    table: ArrowTable, readers: dict[str, ColumnReader], key: str | None, options: ReadOptions
) -> tuple[list[str], str | None]:
    """The columns that may be inputs, and the label column."""
    every = list(readers)
    if key is not None:
        column = every[column_index(key, [every], len(every), table.name)]
        return ([], column) if options.classes else ([column], split_columns(every, options, table.name, ())[1])
    has_samples = options.encoder is not None or any(r.kind in ("array", "image") for r in readers.values())
    finds_label = options.classes or (options.points and (table.finds_label or has_samples))
    label_names = (*TARGET_NAMES, *map(str.lower, table.features("ClassLabel", "names"))) if finds_label else ()
    names, label = split_columns(every, options, table.name, label_names)
    index = table.index_columns()
    names = [name for name in names if name not in index and not is_row_names(name)]
    return ([], names[0]) if options.classes and label is None and len(names) == 1 else (names, label)


def _inputs(table: ArrowTable, columns: list[ColumnReader], options: ReadOptions) -> tuple[Contents, list[str]]:
    """The inputs among the columns, and the names of those that were read. The others describe the row."""

    def named(*kinds: Kind) -> list[str]:
        return [column.name for column in columns if column.kind in kinds]

    if encoder := options.encoder_of("text"):
        empty = [column.name for column in columns if column.type == "null" and column.name.lower() in TEXT_NAMES]
        texts = [*empty, *named("text")] or named("category")
        if names := text_columns(table.schema.names, texts, options, table.name):
            where = f"column {' or '.join(map(repr, names))} of {table.name}"
            return open_texts(lambda: [_cells(table, n) for n in names], table.n_rows, encoder, options, where), names
    indices = options.selection.indices(table.n_rows)
    if named("image") and "pixel_values" not in named("array"):
        read, names = _images, named("image")
    elif named("array"):
        read, names = _arrays, named("array") + [name for name in named("number") if name.lower() not in ID_NAMES]
    else:
        read, names = _features, [column.name for column in columns]
    wanted = set(names)
    contents = read(table, [column for column in columns if column.name in wanted], indices, options)
    return replace(contents, indices=indices), names


def _features(table: ArrowTable, columns: list[ColumnReader], indices: np.ndarray, options: ReadOptions) -> Contents:
    """Columns of single values, side by side in one array."""
    if not columns:
        raise InputError(f"There is no input in {table.name}, apart from the targets and dropped columns. Add one.")
    for column in columns:
        if column.kind not in ("number", "category"):
            holds = "text" if column.kind == "text" else "no plain values" if column.type == "null" else column.type
            hint = " Text needs a model with a tokenizer (--model hf:NAME)." if column.kind == "text" else ""
            raise InputError(
                f"In {table.name}, column {column.name!r} holds {holds}, which cannot be a feature. If it is the "
                f"class, add --label-column {column.name}; otherwise convert it to numbers, or add --drop-column "
                f"{column.name}.{hint}"
            )
    names = [column.name for column in columns]
    spool, parts = Spool(options.stack), []
    step = table.columns_at_once or len(columns)
    for start in range(0, len(columns), step):
        group, offset = columns[start : start + step], spool.file.tell()
        size = min(_FEATURE_ROWS_PER_BATCH, rows_per_block((1, len(group))))
        for batch, rows in _selected(table, names[start : start + step], indices, size):
            spool.append(np.array([column.values(batch, rows) for column in group]).T)
        parts.append(RawArray(spool.file, ByteLayout((len(indices), len(group)), spool.dtype, offset), table.name))
    for column in columns:
        if column.kind == "category" and not column.ordered and options.like is None:
            codes = listing(f"{code} = {name}" for name, code in column.categories.items())
            refuse(
                "unordered_categories",
                f"In {table.name}, column {column.name!r} has categories in no order, and would be read as "
                f"the codes {codes}. If it is the class, add --label-column {column.name}. Otherwise give the codes "
                "that the model was trained on, or an ordered categorical.",
            )
    shape, dtype = (len(indices), len(names)), np.result_type(*{part.dtype for part in parts})
    data = Computed(shape, dtype, lambda start, stop: np.hstack([part.read(start, stop) for part in parts]))
    return Contents(data, columns=names, categories={column.name: list(column.categories) for column in columns})


def _arrays(table: ArrowTable, columns: list[ColumnReader], indices: np.ndarray, options: ReadOptions) -> Contents:
    """Each column of lists or numbers as a named input."""
    names = [column.name for column in columns]
    first = next(_selected(table, names, indices[:1], _FIRST_BATCH_ROWS))
    size = rows_per_block((1, sum(column.values(*first).size for column in columns)))

    def blocks() -> Iterator[dict[str, np.ndarray]]:
        for batch, rows in _selected(table, names, indices, size):
            yield {column.name: column.values(batch, rows) for column in columns}

    arrays = spooled_tokens(blocks, options) if "input_ids" in names else spooled(blocks(), options)
    return from_inputs(arrays, None, options, table.name)


def _images(table: ArrowTable, columns: list[ColumnReader], indices: np.ndarray, options: ReadOptions) -> Contents:
    """The column of images. The selected files are copied end to end, and then read as those of a folder are."""
    column, *others = columns
    if others:
        names = listing(c.name for c in columns)
        raise InputError(f"There are several columns of images in {table.name}: {names}. Keep one with --drop-column.")
    spool, ends = Spool(options.stack), [0]
    for batch, rows in _selected(table, [column.name], indices, 1):
        (cell,) = column.complete(batch, rows).to_pylist()
        spool.write(cell["bytes"] or Path(cell["path"]).read_bytes())
        ends.append(spool.file.tell())

    def file_at(at: int) -> io.BytesIO:
        spool.file.seek(ends[at])
        return io.BytesIO(spool.file.read(ends[at + 1] - ends[at]))

    places = [f"row {row:,} of {table.name}" for row in indices]
    mode = table.features("Image", "mode").get(column.name)
    return open_image_files(places, file_at, options, table.name, mode=mode, resize_all=True)


def _targets(table: ArrowTable, column: ColumnReader) -> Dataset:
    if column.kind in ("image", "other"):
        raise InputError(f"In {table.name}, column {column.name!r} holds {column.type}, not classes. Name another.")
    batches = _selected(table, [column.name], np.arange(table.n_rows), _TARGETS_PER_BATCH)
    values = np.concatenate([column.values(batch, rows) for batch, rows in batches])
    if column.kind == "category":
        return from_categories(values, list(column.categories), ordered=column.ordered)
    names = table.features("ClassLabel", "names").get(column.name)
    return NamedClasses(values, names, stored=True) if names else SlicedArray(values)


def _selected(
    table: ArrowTable, names: list[str], indices: np.ndarray, size: int
) -> Iterator[tuple["pa.RecordBatch", np.ndarray]]:
    """Batches of the rows at increasing `indices`, each with those rows' numbers. It reads no further than the last."""
    start = 0
    for batch in table.batches(names, size):
        low, high = np.searchsorted(indices, [start, start + len(batch)])
        if high > low:
            rows = indices[low:high]
            yield batch if len(rows) == len(batch) else batch.take(rows - start), rows
        start += len(batch)
        if high == len(indices):
            return


def _cells(table: ArrowTable, name: str) -> Iterator[object]:
    for batch in table.batches([name], TEXTS_PER_BLOCK):
        yield from batch.column(name).to_pylist()
