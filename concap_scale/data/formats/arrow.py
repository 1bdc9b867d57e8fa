"""Parquet and Arrow files, DataFrames and `datasets.Dataset`, each read as a stream of Arrow batches.

The selected rows are copied to temporary files, as plain features, named arrays, texts or images.
"""

import io
import json
import math
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from concap_scale.data.arrays import SlicedArray, Spool, is_a
from concap_scale.data.blocks import Computed, Dataset, rows_per_block
from concap_scale.data.columns import (
    ID_NAMES,
    TARGET_NAMES,
    TEXT_NAMES,
    find_column_name,
    find_text_columns,
    is_row_names,
    split_columns,
)
from concap_scale.data.contents import Contents, ReadOptions, account_for, list_names, reading, require_input
from concap_scale.data.formats.images import open_image_files
from concap_scale.data.named import make_contents, spool_blocks
from concap_scale.data.targets import NamedClasses, read_categories
from concap_scale.data.tokens import TEXTS_PER_BLOCK, TOKEN_KEYS, open_texts, spool_tokens
from concap_scale.errors import InputError
from concap_scale.remarks import refuse

if TYPE_CHECKING:
    import datasets
    import pyarrow as pa

_BUFFER_BYTES = 1 << 16  # Without a buffer, pyarrow reads a column of a whole row group at once.
_PARQUET_COLUMNS_AT_ONCE = 8  # Each open column holds a page and a dictionary, which can take 3 MB.
_FEATURE_ROWS_PER_BATCH = 1 << 14
_FIRST_BATCH_ROWS = 16
_TARGETS_PER_BATCH = 1 << 16

Kind = Literal["number", "category", "array", "text", "image", "other"]


@dataclass(frozen=True)
class ArrowTable:
    """A table that can be read any number of times from its start."""

    name: str
    schema: "pa.Schema"
    n_rows: int
    batches: Callable[[list[str], int], Iterator["pa.RecordBatch"]]  # these columns, at most so many rows at a time
    finds_label: bool = True  # whether a column called `label` among plain numbers is the targets without being named
    columns_at_once: int | None = None  # set if memory is saved by reading so many columns in each pass

    def find_features(self, kind: str, setting: str) -> dict[str, Any]:
        """Return a setting of each column to which `datasets` has given this kind, such as a ClassLabel's names."""
        document = json.loads((self.schema.metadata or {}).get(b"huggingface", "{}"))
        features = document.get("info", {}).get("features") or {}
        return {name: f.get(setting) for name, f in features.items() if isinstance(f, dict) and f.get("_type") == kind}

    def read_cells(self, name: str) -> Iterator[object]:
        for batch in self.batches([name], TEXTS_PER_BLOCK):
            yield from batch.column(name).to_pylist()

    def read_rows(
        self, names: list[str], indices: np.ndarray, size: int
    ) -> Iterator[tuple["pa.RecordBatch", np.ndarray]]:
        """Yield batches of the rows at increasing `indices`, each with its rows' numbers. Stop after the last."""
        start = 0
        for batch in self.batches(names, size):
            low, high = np.searchsorted(indices, [start, start + len(batch)])
            if high > low:
                rows = indices[low:high]
                yield batch if len(rows) == len(batch) else batch.take(rows - start), rows
            start += len(batch)
            if high == len(indices):
                return


def open_files(paths: list[Path], name: Path, key: str | None, options: ReadOptions) -> Contents:
    """Open Parquet or Arrow files as the parts of one table."""
    _import_pyarrow(name)
    parts = [_describe_file(path) for path in paths]
    for part in parts:
        if not part.schema.equals(parts[0].schema):
            raise InputError(
                f"{part.name} and {parts[0].name} differ in their columns or their types. Name one of them."
            )

    def read_batches(columns: list[str], size: int) -> Iterator["pa.RecordBatch"]:
        return (batch for part in parts for batch in part.batches(columns, size))

    n_rows = sum(part.n_rows for part in parts)
    return _open_table(replace(parts[0], name=str(name), n_rows=n_rows, batches=read_batches), key, options)


def open_frame(frame: Any, options: ReadOptions) -> Contents:
    """Open a pandas frame, or any table with `__arrow_c_stream__`, as those of pyarrow, polars and DuckDB have."""
    is_pandas = is_a(frame, "pandas", "DataFrame")
    name = "the DataFrame" if is_pandas else "the table"
    pyarrow = _import_pyarrow(name)

    def convert_column(column: Any) -> "pa.Array":
        try:
            return pyarrow.array(column)
        except (pyarrow.ArrowException, TypeError):  # It holds Python objects, and is refused only if it is needed.
            return pyarrow.nulls(len(frame))

    with reading("the table"):
        if is_pandas:
            table = pyarrow.table([convert_column(c) for _, c in frame.items()], list(map(str, frame.columns)))
        else:
            table = pyarrow.table(frame)

    def read_batches(columns: list[str], size: int) -> Iterator["pa.RecordBatch"]:
        return iter(table.select(columns).to_batches(size))

    return _open_table(ArrowTable(name, table.schema, len(table), read_batches, finds_label=False), None, options)


def open_dataset(dataset: "datasets.Dataset", options: ReadOptions) -> Contents:
    """Open the columns that the data set's format shows, in the order of any shuffle or selection."""
    if dataset.format["columns"] and not dataset.format["output_all_columns"]:
        dataset = dataset.select_columns([name for name in dataset.column_names if name in dataset.format["columns"]])

    def read_batches(columns: list[str], size: int) -> Iterator["pa.RecordBatch"]:
        return dataset.with_format("arrow", columns).iter(size)

    table = ArrowTable("the data set", dataset.features.arrow_schema, len(dataset), read_batches)
    return _open_table(table, None, options)


def _import_pyarrow(name: object) -> ModuleType:
    try:
        import pyarrow
    except ImportError as error:
        raise InputError(f"Reading {name} needs pyarrow, which is not installed. Run `pip install pyarrow`.") from error
    return pyarrow


def _describe_file(path: Path) -> ArrowTable:
    import pyarrow as pa
    import pyarrow.parquet as pq

    with path.open("rb") as file:
        magic = file.read(4)

    def read_parquet(columns: list[str], size: int) -> Iterator["pa.RecordBatch"]:
        with pq.ParquetFile(path, metadata=metadata, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
            for group in range(file.num_row_groups):
                yield from file.iter_batches(size, [group], columns, use_threads=False)

    if magic == b"PAR1":
        with pq.ParquetFile(path) as parquet:
            schema, metadata = _clear_lost_orders(parquet.schema_arrow, parquet.metadata), parquet.metadata
        return ArrowTable(str(path), schema, metadata.num_rows, read_parquet, True, _PARQUET_COLUMNS_AT_ONCE)
    open_reader = pa.ipc.open_file if magic == b"ARRO" else pa.ipc.open_stream

    def read_stored() -> Iterator["pa.RecordBatch"]:
        with pa.OSFile(str(path)) as file:
            reader = open_reader(file, options=pa.ipc.IpcReadOptions(use_threads=False))
            yield from map(reader.get_batch, range(reader.num_record_batches)) if magic == b"ARRO" else reader

    def read_batches(columns: list[str], size: int) -> Iterator["pa.RecordBatch"]:
        for batch in read_stored():
            yield from (batch.select(columns).slice(start, size) for start in range(0, len(batch), size))

    with pa.OSFile(str(path)) as file:
        return ArrowTable(str(path), open_reader(file).schema, sum(map(len, read_stored())), read_batches)


def _clear_lost_orders(schema: "pa.Schema", metadata: "pa.parquet.FileMetaData") -> "pa.Schema":
    """Mark as unordered each categorical column without a dictionary page, where alone Parquet keeps the order."""
    import pyarrow as pa

    group = metadata.row_group(0) if metadata.num_row_groups else None
    for chunk in map(group.column, range(group.num_columns)) if group else ():
        at = schema.get_field_index(chunk.path_in_schema)
        if at >= 0 and pa.types.is_dictionary(kind := schema.field(at).type) and not chunk.has_dictionary_page:
            schema = schema.set(at, schema.field(at).with_type(pa.dictionary(kind.index_type, kind.value_type)))
    return schema


def _find_kind(arrow_type: "pa.DataType") -> Kind:
    from pyarrow import types

    if getattr(arrow_type, "extension_name", None) == "pandas.period":  # dates, though they are stored as integers
        return "other"
    arrow_type = getattr(arrow_type, "storage_type", arrow_type)
    if types.is_dictionary(arrow_type):
        return "number" if _find_kind(arrow_type.value_type) == "number" else "category"
    if hasattr(arrow_type, "value_field"):
        return "array" if _find_kind(arrow_type.value_type) in ("number", "array") else "other"
    if types.is_struct(arrow_type):
        return "image" if {field.name for field in arrow_type} == {"bytes", "path"} else "other"
    if types.is_string(arrow_type) or types.is_large_string(arrow_type) or types.is_string_view(arrow_type):
        return "text"
    numeric = (types.is_boolean, types.is_integer, types.is_floating, types.is_decimal)
    return "number" if any(test(arrow_type) for test in numeric) else "other"


class ColumnReader:
    """Converts one column, a batch at a time. `rows` are always the batch's row numbers in the table.

    `categories` has the code of each category met so far, in the column's own order. If some are `known` from another
    table, they keep their codes and no other may occur. `ordered` says that the codes are in the author's order.
    """

    def __init__(self, table: str, field: "pa.Field", known: Sequence[object] = ()) -> None:
        self.name: str = field.name
        self.type, self.kind = field.type, _find_kind(field.type)
        self.categories: dict[object, int] = {name: code for code, name in enumerate(known)}
        self._n_known = len(known) or math.inf
        self._table = table
        self.ordered: bool = getattr(field.type, "ordered", False)

    def read(self, batch: "pa.RecordBatch", rows: np.ndarray) -> np.ndarray:
        """Return numbers as (n,), lists of numbers as (n, ...), categories as their codes, and texts as objects."""
        import pyarrow as pa
        import pyarrow.compute

        array = self.read_arrow(batch, rows)
        if self.kind == "category":
            # The bins that `pandas.cut` makes arrive as their two ends.
            stored = array.dictionary.to_pylist()
            names = [" to ".join(map(str, name.values())) if isinstance(name, dict) else name for name in stored]
            self.ordered &= list(self.categories) in ([], names)  # The parts of a table may each have their own.
            codes = [self.categories.setdefault(name, len(self.categories)) for name in names]
            values = np.array(codes)[array.indices.to_numpy()]
            if values.max() >= self._n_known:
                raise InputError(
                    f"In {self._table}, column {self.name!r} has the category {list(self.categories)[values.max()]!r}, "
                    "which the training data lacks. Give the column the same categories in both."
                )
            return values
        if isinstance(array.type, pa.FixedShapeTensorType):
            return array.to_numpy_ndarray()
        array, shape = getattr(array, "storage", array), list[int]()
        while hasattr(array.type, "value_field"):
            lengths = pa.compute.list_value_length(array).to_numpy()
            uneven = lengths != lengths[0]
            if uneven.any() and self.name in TOKEN_KEYS and not shape:  # These are padded later.
                self._require_values(array.flatten(), np.repeat(rows, lengths), 1)
                return array.to_numpy(zero_copy_only=False)
            if uneven.any():
                raise InputError(
                    f"In {self._table}, column {self.name!r} has a list of {lengths[0]:,} values in row {rows[0]:,} "
                    f"and of {lengths[uneven.argmax()]:,} in row {rows[uneven.argmax() // math.prod(shape)]:,}. "
                    "Pad them to one length."
                )
            array, shape = array.flatten(), [*shape, int(lengths[0])]
            self._require_values(array, rows, math.prod(shape))
        if pa.types.is_dictionary(array.type):
            array = array.dictionary_decode()
        if pa.types.is_decimal(array.type):
            array = array.cast(pa.float64())
        return array.to_numpy(zero_copy_only=False).reshape(len(rows), *shape)

    def read_arrow(self, batch: "pa.RecordBatch", rows: np.ndarray) -> "pa.Array":
        """Return the column's Arrow array in the batch, or refuse a missing value."""
        array = batch.column(self.name)
        if hasattr(array, "chunks"):
            array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
        self._require_values(array, rows, 1)
        return array

    def _require_values(self, array: "pa.Array", rows: np.ndarray, per_row: int) -> None:
        if array.null_count:
            row = rows[array.is_null().to_numpy(zero_copy_only=False).argmax() // per_row]
            raise InputError(
                f"In {self._table}, column {self.name!r} has no value in row {row:,} (counting from 0). Fill it in, "
                f"remove the row, or add --drop-column {self.name}."
            )


def _open_table(table: ArrowTable, key: str | None, options: ReadOptions) -> Contents:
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
        names, label = _split_table(table, readers, key, options)
        if options.for_targets and label is not None:
            return Contents(_read_classes(table, readers[label]))
        contents, used = _read_inputs(table, [readers[name] for name in names], options)
        account_for(readers, {*used, label}, "column", table.name)
        targets = None if label is None or options.skips_targets else _read_classes(table, readers[label])
    pyarrow.default_memory_pool().release_unused()  # The pool would hold its buffers for the whole run.
    if isinstance(targets, NamedClasses) and targets.read(0, table.n_rows).max() < 0:
        targets = None  # `datasets` marks the rows of a split without published classes with -1.
    return replace(contents, targets=targets, n_source_rows=table.n_rows, has_columns=True)


def _split_table(
    table: ArrowTable, readers: dict[str, ColumnReader], key: str | None, options: ReadOptions
) -> tuple[list[str], str | None]:
    """Return the columns that may be inputs, and the label column."""
    every = list(readers)
    if key is not None:
        column = find_column_name(key, every, table.name)
        return ([], column) if options.for_targets else ([column], split_columns(every, options, table.name, ())[1])
    has_samples = options.encoder is not None or any(r.kind in ("array", "image") for r in readers.values())
    finds_label = options.for_targets or (options.for_points and (table.finds_label or has_samples))
    label_names = (*TARGET_NAMES, *map(str.lower, table.find_features("ClassLabel", "names"))) if finds_label else ()
    names, label = split_columns(every, options, table.name, label_names)
    index = (table.schema.pandas_metadata or {}).get("index_columns", [])
    names = [name for name in names if name not in index and not is_row_names(name)]
    return ([], names[0]) if options.for_targets and label is None and len(names) == 1 else (names, label)


def _read_inputs(table: ArrowTable, columns: list[ColumnReader], options: ReadOptions) -> tuple[Contents, list[str]]:
    """Read the inputs among the columns, and return their names too. The other columns only describe the rows."""

    def find_names(kind: Kind) -> list[str]:
        return [column.name for column in columns if column.kind == kind]

    if options.tokenizer:
        empty = [column.name for column in columns if column.type == "null" and column.name.lower() in TEXT_NAMES]
        texts = [*empty, *find_names("text")] or find_names("category")
        if names := find_text_columns(table.schema.names, texts, options, table.name):
            where = f"column {' or '.join(map(repr, names))} of {table.name}"
            return open_texts(lambda: list(map(table.read_cells, names)), table.n_rows, options, where), names
    indices = options.selection.indices(table.n_rows)
    if find_names("image") and "pixel_values" not in find_names("array"):
        read, names = _read_images, find_names("image")
    elif find_names("array"):
        numbers = [name for name in find_names("number") if name.lower() not in ID_NAMES]
        read, names = _read_arrays, find_names("array") + numbers
    else:
        read, names = _read_features, [column.name for column in columns]
    wanted = set(names)
    contents = read(table, [column for column in columns if column.name in wanted], indices, options)
    return replace(contents, indices=indices), names


def _read_features(
    table: ArrowTable, columns: list[ColumnReader], indices: np.ndarray, options: ReadOptions
) -> Contents:
    """Read columns of single values into one array, side by side."""
    require_input(columns, table.name)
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
        group = columns[start : start + step]
        size = min(_FEATURE_ROWS_PER_BATCH, rows_per_block((1, len(group))))
        for batch, rows in table.read_rows(names[start : start + step], indices, size):
            spool.append(np.array([column.read(batch, rows) for column in group]).T)
        parts.append(spool.finish())
    for column in columns:
        if column.kind == "category" and not column.ordered and options.like is None:
            codes = list_names(f"{code} = {name}" for name, code in column.categories.items())
            refuse(
                "unordered_categories",
                f"In {table.name}, column {column.name!r} has categories in no order, and would be read as "
                f"the codes {codes}. If it is the class, add --label-column {column.name}. Otherwise give the codes "
                "that the model was trained on, or an ordered categorical.",
            )
    shape, dtype = (len(indices), len(names)), np.result_type(*{part.dtype for part in parts})
    data = Computed(shape, dtype, lambda start, stop: np.hstack([part.read(start, stop) for part in parts]))
    return Contents(data, columns=names, categories={column.name: list(column.categories) for column in columns})


def _read_arrays(table: ArrowTable, columns: list[ColumnReader], indices: np.ndarray, options: ReadOptions) -> Contents:
    """Read each column of lists or numbers as a named input."""
    names = [column.name for column in columns]
    first = next(table.read_rows(names, indices[:1], _FIRST_BATCH_ROWS))
    size = rows_per_block((1, sum(column.read(*first).size for column in columns)))

    def read_columns() -> Iterator[dict[str, np.ndarray]]:
        for batch, rows in table.read_rows(names, indices, size):
            yield {column.name: column.read(batch, rows) for column in columns}

    arrays = spool_tokens(read_columns, options) if "input_ids" in names else spool_blocks(read_columns(), options)
    return make_contents(arrays, options, table.name)


def _read_images(table: ArrowTable, columns: list[ColumnReader], indices: np.ndarray, options: ReadOptions) -> Contents:
    """Copy the selected image files of a column end to end, and read them as those of a folder are read."""
    column, *others = columns
    if others:
        names = list_names(c.name for c in columns)
        raise InputError(f"There are several columns of images in {table.name}: {names}. Keep one with --drop-column.")
    spool, ends, seeking = Spool(options.stack), [0], threading.Lock()
    for batch, rows in table.read_rows([column.name], indices, 1):
        (cell,) = column.read_arrow(batch, rows).to_pylist()
        spool.write(cell["bytes"] or Path(cell["path"]).read_bytes())
        ends.append(spool.file.tell())

    def open_file(at: int) -> io.BytesIO:
        with seeking:
            spool.file.seek(ends[at])
            return io.BytesIO(spool.file.read(ends[at + 1] - ends[at]))

    places = [f"row {row:,} of {table.name}" for row in indices]
    mode = table.find_features("Image", "mode").get(column.name)
    return open_image_files(places, open_file, options, table.name, mode=mode, resize_all=True)


def _read_classes(table: ArrowTable, column: ColumnReader) -> Dataset:
    if column.kind in ("image", "other"):
        raise InputError(f"In {table.name}, column {column.name!r} holds {column.type}, not classes. Name another.")
    batches = table.read_rows([column.name], np.arange(table.n_rows), _TARGETS_PER_BATCH)
    values = np.concatenate([column.read(batch, rows) for batch, rows in batches])
    if column.kind == "category":
        return read_categories(values, list(column.categories), ordered=column.ordered)
    names = table.find_features("ClassLabel", "names").get(column.name)
    return NamedClasses(values, names, stored=True) if names else SlicedArray(values)
