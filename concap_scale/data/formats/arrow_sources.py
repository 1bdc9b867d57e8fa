"""Parquet and Arrow files, DataFrames and `datasets.Dataset`, each as a stream of Arrow batches."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from concap_scale.errors import InputError

_BUFFER_BYTES = 1 << 16  # Without a buffer, pyarrow reads a column of a whole row group at once.
_PARQUET_COLUMNS_AT_ONCE = 8  # Each open column holds a page and a dictionary, which can take 3 MB.
_TYPE_SAMPLE_ROWS = 1000


@dataclass(frozen=True)
class ArrowTable:
    """A table that can be read any number of times from its start."""

    name: str
    schema: Any
    n_rows: int
    batches: Callable[[list[str], int], Iterator[Any]]  # these columns, in batches of at most that many rows
    finds_label: bool = True  # whether a column called `label` among plain numbers is the targets without being named
    columns_at_once: int | None = None  # set if memory is saved by reading so many columns in each pass

    def index_columns(self) -> list[str]:
        """The columns in which pandas has saved its index."""
        return [name for name in (self.schema.pandas_metadata or {}).get("index_columns", []) if isinstance(name, str)]

    def class_names(self) -> dict[str, list[str]]:
        """The names of the classes in each of `datasets`' ClassLabel columns."""
        document = json.loads((self.schema.metadata or {}).get(b"huggingface", "{}"))
        features = document.get("info", {}).get("features") or {}
        return {column: kind["names"] for column, kind in features.items() if _is_class_label(kind)}


def _is_class_label(feature: Any) -> bool:
    return isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and "names" in feature


def _pyarrow(name: object) -> Any:
    try:
        import pyarrow
    except ImportError as error:
        raise InputError(f"Reading {name} needs pyarrow, which is not installed. Run `pip install pyarrow`.") from error
    return pyarrow


def is_arrow_file(path: Path, head: bytes) -> bool:
    is_stream = head.startswith(b"\xff\xff\xff\xff") and path.suffix.lower() in (".arrow", ".arrows", ".ipc")
    return is_stream or head.startswith((b"PAR1\x15", b"ARROW1\0"))


def shards(folder: Path) -> list[Path]:
    """The files of a folder that holds one table in parts, as Spark and `datasets` write it, or else nothing."""
    files = [p for p in folder.iterdir() if p.name[0] not in "._" and p.suffix not in (".json", ".md")]
    files.sort(key=lambda p: re.sub("[0-9]+", lambda digits: digits[0].zfill(20), p.name))  # part.2, then part.10
    if files and all("=" in p.name and p.is_dir() and any(p.rglob("*.parquet")) for p in files):
        raise InputError(
            f"{folder} is a Parquet table partitioned by {files[0].name.partition('=')[0]!r}, a column that is only in "
            "the names of its folders. Load it with pandas or pyarrow, or save it without partitions."
        )
    if not all(p.suffix in (".parquet", ".arrow") and p.is_file() for p in files):
        return []
    files = [p for p in files if not p.name.startswith("cache-")]
    splits = sorted({"train", "validation", "test"} & {p.stem.partition("-")[0] for p in files})
    if len(splits) > 1:
        raise InputError(f"{folder} holds the splits {', '.join(splits)}. Name one file, or a folder with one split.")
    return files


def from_files(paths: list[Path], name: Path) -> ArrowTable:
    _pyarrow(name)
    parts = [_from_file(path) for path in paths]
    for part in parts:
        if not part.schema.equals(parts[0].schema):
            raise InputError(
                f"{part.name} and {parts[0].name} differ in their columns or their types. Name one of them."
            )
    return ArrowTable(
        str(name),
        parts[0].schema,
        sum(part.n_rows for part in parts),
        lambda columns, size: (batch for part in parts for batch in part.batches(columns, size)),
        columns_at_once=parts[0].columns_at_once,
    )


def _from_file(path: Path) -> ArrowTable:
    import pyarrow as pa
    import pyarrow.parquet as pq

    with path.open("rb") as file:
        magic = file.read(4)

    def parquet_batches(columns: list[str], size: int) -> Iterator[Any]:
        with pq.ParquetFile(path, metadata=metadata, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
            for group in range(file.num_row_groups):
                yield from file.iter_batches(size, [group], columns, use_threads=False)

    if magic == b"PAR1":
        with pq.ParquetFile(path) as parquet:
            schema, metadata = parquet.schema_arrow, parquet.metadata
        return ArrowTable(str(path), schema, metadata.num_rows, parquet_batches, True, _PARQUET_COLUMNS_AT_ONCE)
    open_reader = pa.ipc.open_file if magic == b"ARRO" else pa.ipc.open_stream

    def stored_batches() -> Iterator[Any]:
        with pa.OSFile(str(path)) as file:
            reader = open_reader(file, options=pa.ipc.IpcReadOptions(use_threads=False))
            yield from map(reader.get_batch, range(reader.num_record_batches)) if magic == b"ARRO" else reader

    def batches(columns: list[str], size: int) -> Iterator[Any]:
        for batch in stored_batches():
            yield from (batch.select(columns).slice(start, size) for start in range(0, len(batch), size))

    with pa.OSFile(str(path)) as file:
        return ArrowTable(str(path), open_reader(file).schema, sum(map(len, stored_batches())), batches)


def from_table(table: Any) -> ArrowTable:
    def batches(columns: list[str], size: int) -> Iterator[Any]:
        return iter(table.select(columns).to_batches(size))

    return ArrowTable("the table", table.schema, len(table), batches, finds_label=False)


def from_dataset(dataset: Any) -> ArrowTable:
    """The columns that the data set's format shows, in the order of any shuffle or selection."""
    if dataset.format["columns"] and not dataset.format["output_all_columns"]:
        dataset = dataset.select_columns([name for name in dataset.column_names if name in dataset.format["columns"]])

    def batches(columns: list[str], size: int) -> Iterator[Any]:
        return dataset.with_format("arrow", columns).iter(size)

    return ArrowTable("the data set", dataset.features.arrow_schema, len(dataset), batches)


def from_frame(frame: Any) -> ArrowTable:
    pa = _pyarrow("this DataFrame")
    series = {str(name): column for name, column in frame.items()}
    if len(series) < frame.shape[1]:
        name, count = Counter(map(str, frame.columns)).most_common(1)[0]
        raise InputError(f"The DataFrame has {count} columns named {name!r}. Give each its own name.")

    def arrow_type(column: Any) -> Any:
        sample = column.dropna() if column.dtype == object else column
        try:
            return pa.array(sample.iloc[:_TYPE_SAMPLE_ROWS]).type
        except (pa.ArrowException, TypeError):  # It holds Python objects, and is refused by name if it is needed.
            return pa.null()

    schema = pa.schema({name: arrow_type(column) for name, column in series.items()})

    def converted(name: str, rows: slice) -> Any:
        try:
            return pa.array(series[name].iloc[rows], schema.field(name).type)
        except (pa.ArrowException, TypeError) as error:
            raise InputError(
                f"In the DataFrame, column {name!r} mixes kinds of value ({error}). Convert it to one type."
            ) from error

    def batches(columns: list[str], size: int) -> Iterator[Any]:
        for start in range(0, len(frame), size):
            yield pa.table({name: converted(name, slice(start, start + size)) for name in columns})

    return ArrowTable("the DataFrame", schema, len(frame), batches, finds_label=False)
