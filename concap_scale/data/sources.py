"""Choosing the reader for a path, a factory or an object, and checking what it returns."""

import os
import sys
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from concap_scale.borrowed import seeded
from concap_scale.data.arrays import SlicedArray, is_a, is_array, is_pair, to_numpy
from concap_scale.data.blocks import Dataset
from concap_scale.data.columns import is_row_names, split_columns, suspect_columns, text_columns
from concap_scale.data.contents import Columns, Contents, ReadOptions, account, as_tuple, listing, reading
from concap_scale.data.formats import array_trees, binary, images, loaders, tables
from concap_scale.data.formats import array_trees as matlab
from concap_scale.data.formats import arrow as arrow_sources
from concap_scale.data.formats import binary as cifar
from concap_scale.data.formats import binary as torch_files
from concap_scale.data.formats.array_trees import as_it_is_now, is_chunked, open_chunked
from concap_scale.data.formats.arrow import open_arrow_table
from concap_scale.data.formats.folders import open_folder
from concap_scale.data.named import TARGET_KEYS, open_named
from concap_scale.data.targets import from_categories
from concap_scale.data.tokens import TOKEN_KEYS, holds_texts, open_texts, spooled_tokens
from concap_scale.errors import InputError
from concap_scale.factories import Factory
from concap_scale.remarks import refuse, refuse_all

MAX_ROWS = 2**31 - 1
MAX_ROW_VALUES = 2**31 - 1
_FIRST_ROWS = 100
_LEGACY_TORCH_MAGIC = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46"


@contextmanager
def open_array(
    source: object,
    *,
    drop_column: Columns = (),
    header: bool | None = None,
    encoding: str | None = None,
    allow_pickle: bool = False,
) -> Iterator[Dataset]:
    """Open any array of numbers, in memory or on disk, as a Dataset. The keywords are those of `open_points`."""
    with ExitStack() as stack:
        options = ReadOptions(stack, allow_pickle, drop_column=as_tuple(drop_column), header=header, encoding=encoding)
        contents = open_contents(source, options)
        if contents.columns:
            first = contents.data.read(0, _FIRST_ROWS)
            refuse_all(
                fault for fault, _ in suspect_columns(contents.columns, first, np.arange(len(first)), "the table")
            )
        yield contents.data


def reference(source: object) -> str | None:
    """The spec that reopens `source` from any working directory; None for an object in memory."""
    if not isinstance(source, str | os.PathLike):
        return None
    located = _locate(os.fspath(source))
    if isinstance(located, Factory):
        return str(located)
    path, key = located
    return str(path) if key is None else f"{path}:{key}"


def open_contents(source: object, options: ReadOptions) -> Contents:
    name = "The array"
    if not isinstance(source, str | os.PathLike):
        contents = open_object(source, options)
    else:
        name = os.fspath(source)
        with reading(name):
            located = _locate(name)
            if isinstance(located, Factory):
                with seeded(0):
                    return open_contents(located(), options)
            contents = _open_path(*located, options)
    if options.classes and contents.targets is not None:
        contents = Contents(contents.targets)
    if len(contents.inputs) > 1 and not options.points:
        raise InputError(f"{name} holds several arrays: {listing(contents.inputs)}. Give one of them.")
    for array in contents.inputs.values() or [contents.data]:
        _check(array, name, options)
    _require_options_used(contents, options)
    return contents


def _require_options_used(contents: Contents, options: ReadOptions) -> None:
    if options.like is not None:  # they were meant for the training data, which may be in another format
        return
    if options.label_column is not None and not contents.has_columns:
        raise InputError(
            "--label-column names a column of a table, and the data is not one. Give the classes with --targets; "
            "a column of another table is --targets FILE.csv:COLUMN."
        )
    if options.drop_column and not contents.has_columns:
        raise InputError("--drop-column names a column of a table, and the data is not one. Leave it out.")
    if options.header is not None and not contents.is_text_table:
        raise InputError("--header and --no-header are for CSV and TSV files, and the data is not one. Leave it out.")
    if options.text_column and not (contents.encoded and options.encoder_of("text")):
        raise InputError(
            "--text-column needs a table with text in it, and a model with a tokenizer (--model hf:NAME). Leave it out."
        )


def _check(data: Dataset, name: str, options: ReadOptions) -> None:
    if not data.shape or 0 in data.shape:
        raise InputError(f"{name} has shape {data.shape}. Expected at least one row of at least one value.")
    if data.dtype.kind not in ("biufUSOT" if options.classes else "biuf"):
        raise InputError(f"{name} holds values of type {data.dtype}. Convert them to real numbers first.")
    if data.shape[0] > MAX_ROWS or np.prod(data.shape[1:], dtype=float) > MAX_ROW_VALUES:
        raise InputError(
            f"{name} has shape {data.shape}, past the limit of {MAX_ROWS:,} rows of {MAX_ROW_VALUES:,} values. "
            "If that shape is right, save a part of it."
        )


def _locate(spec: str) -> Factory | tuple[Path, str | None]:
    """Splits `file:key` at the last colon that leaves an existing path, since both may hold colons."""
    if not spec:
        raise InputError("The path is empty. Name a file or a folder.")
    factory = None if Path(spec).expanduser().is_dir() else Factory.parse(spec)
    if factory is not None:
        return factory
    for cut in [len(spec), *(i for i in reversed(range(1, len(spec))) if spec[i] == ":")]:
        path = Path(spec[:cut]).expanduser()
        if path.exists():
            return path.resolve(), spec[cut + 1 :] or None
    raise InputError(f"{spec} does not exist. Check the path; the working directory is {Path.cwd()}.")


def _open_path(path: Path, key: str | None, options: ReadOptions) -> Contents:
    if any((path / marker).is_file() for marker in array_trees.ZARR_MARKERS):
        return array_trees.open_zarr(path, key, options)
    if path.is_dir():
        return open_folder(path, key, options)
    if not path.is_file():
        raise InputError(f"{path} is a pipe or a device, which can be read only once. Save it to a file first.")
    with ExitStack() as stack:
        head = binary.open_stream(path, stack)[0].read(4096)
    if not head:
        raise InputError(f"{path} is empty. Save or copy it again.")
    if reader := _keyed_reader(path, head):
        return reader(path, key, options)
    if key is not None:
        raise InputError(f"{path} holds no named arrays, so it has no {key!r}. Leave the key out.")
    if head.startswith(b"\x93NUMPY"):
        return binary.open_npy(path, options)
    if path.suffix == ".bin":
        return cifar.open_cifar([path], options)
    if len(head) >= 4 and head[:2] == b"\0\0" and head[2] in binary.IDX_TYPES:
        return binary.open_idx(path, options)
    raise InputError(f"{path} is in no format that can be read as an array. {_advice(path, head)}")


def _keyed_reader(path: Path, head: bytes) -> Callable[[Path, str | None, ReadOptions], Contents] | None:
    """The reader for a format that can hold several arrays. Its first bytes decide, or else its suffix."""
    if head.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
        if any(name.endswith("/data.pkl") for name in names):
            return torch_files.open_torch_file
        return binary.open_npz if any(name.endswith(".npy") for name in names) else None
    if head.startswith(_LEGACY_TORCH_MAGIC):
        return torch_files.open_torch_file
    if any(head.startswith(b"\x89HDF\r\n", offset) for offset in (0, 512, 1024, 2048)):
        return array_trees.open_hdf5
    if arrow_sources.is_arrow_file(path, head):
        return lambda path, key, options: open_arrow_table(arrow_sources.from_files([path], path), key, options)
    if head.startswith(b"MATLAB 5") or (path.suffix.lower() == ".mat" and b"\0" in head[:4] and head[2:3] == b"\0"):
        return matlab.open_matlab
    if path.suffix == ".safetensors" or head[4:10] == b'\0\0\0\0{"':
        return binary.open_safetensors
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    return tables.open_table if suffix in tables.SUFFIXES and not head.startswith(b"\x93NUMPY") else None


def _advice(path: Path, head: bytes) -> str:
    if head.startswith(b"version https://git-lfs"):
        return "It is a Git LFS pointer: run `git lfs pull`."
    if path.suffix.lower() in (".xls", ".xlsx", ".ods"):
        return "Export the sheet as CSV."
    if path.suffix.lower() in images.suffixes():
        return "Give the folder that holds the images."
    if head.startswith(b"PK") or head.startswith(b"ustar", 257):
        return "Unpack it first."
    if head.startswith(b"\x80"):
        return "It is a pickle: load it in a file.py:factory, or for CIFAR take the binary version."
    if path.suffix.lower() == ".mat":
        return "In MATLAB or Octave, save it with -v7."
    return (
        "Give .npy, .npz, HDF5, zarr, IDX, .pt, safetensors, .mat, CIFAR .bin, .csv, .tsv, Parquet or Arrow, "
        "or file.py:factory."
    )


def open_object(source: Any, options: ReadOptions) -> Contents:
    if is_a(source, "datasets", "Dataset"):
        if source.format["type"] == "custom":  # Its transform runs only when a sample is read.
            return loaders.open_loader(source, options)
        return open_arrow_table(arrow_sources.from_dataset(source), None, options)
    if is_a(source, "pyarrow", "Array") or is_a(source, "pyarrow", "ChunkedArray"):
        source = sys.modules["pyarrow"].table({"column": source})
    if is_a(source, "polars", "Series") and source.dtype.is_nested():
        source = source.to_frame()
    is_series = hasattr(source, "dtype") and not hasattr(source, "columns")
    if is_a(source, "pandas", "DataFrame") or (hasattr(type(source), "__arrow_c_stream__") and not is_series):
        return _open_table(source, options)
    if is_a(source, "zarr", "Group"):
        source = as_it_is_now(source)
        account(sorted(source.group_keys()), (), "subgroup", "the zarr group")
        source = dict(sorted(source.arrays()))
    if isinstance(source, Mapping):
        return _open_mapping(source, options)
    encoder = options.encoder_of("text")
    if encoder and holds_texts(source):
        return open_texts(lambda: [source], len(source), encoder, options, "the texts")
    if _is_data_with_targets(source, options):
        return _with_targets(open_object(source[0], options), _array(source[1], "the targets"))
    if encoder and isinstance(source, list | tuple) and source and holds_texts(source[0]):
        return loaders.open_loader(source, options)
    if is_chunked(source):
        return Contents(open_chunked(source, "the array", options))
    if is_array(source):
        return Contents(_array(source, "the array") if options.classes else SlicedArray(source))
    if hasattr(source, "read") and hasattr(source, "shape"):
        return Contents(source)
    if isinstance(source, list | tuple | range) and not loaders.holds_samples(source):
        if options.points and isinstance(source, tuple) and len(source) == 2 and is_array(source[0]):
            refuse(
                "pair_as_rows",
                "The data is a tuple of two arrays that are not (points, targets), and would be read as two points. "
                "Give one array with a row for each point, and any classes as `targets`.",
            )
        return Contents(_array(source, "the list"), may_be_batches=True)
    if options.classes and holds_texts(source):
        return Contents(_array(list(source), "the list"))
    if loaders.is_loader(source):
        return loaders.open_loader(source, options)
    raise InputError(
        f"Found a {type(source).__name__} where data was expected. Give an array, a path, a table, a mapping of "
        "arrays, a torch Dataset or DataLoader, or an iterable of samples."
    )


def _is_data_with_targets(value: object, options: ReadOptions) -> bool:
    """Whether `value` is (points, targets), as opposed to two rows or two samples."""
    if not isinstance(value, tuple | list) or len(value) != 2:
        return False
    x, y = value
    if options.encoder_of("text") and holds_texts(x):
        return all(isinstance(text, str) for text in x) and (isinstance(value, tuple) or len(x) != 2)
    if isinstance(value, tuple) and isinstance(x, Mapping):
        return is_array(y) or isinstance(y, list)
    has_list = isinstance(value, tuple) and is_array(x) and len(x.shape) > 1 and isinstance(y, list)
    return has_list or is_pair(value)


def _with_targets(contents: Contents, targets: Dataset) -> Contents:
    n_rows = contents.n_source_rows or contents.data.shape[0]
    if targets.shape[0] != n_rows:
        raise InputError(f"There are {targets.shape[0]:,} targets for {n_rows:,} rows of data. Give one per row.")
    return replace(contents, targets=targets)


def _array(value: Any, name: str) -> Dataset:
    categorical = getattr(value, "cat", value)
    if hasattr(categorical, "categories"):
        return from_categories(np.asarray(categorical.codes), list(categorical.categories), ordered=categorical.ordered)
    if is_a(getattr(value, "dtype", None), "polars", "Enum"):
        codes = value.to_physical().cast(int).fill_null(-1).to_numpy()
        return from_categories(codes, list(value.dtype.categories), ordered=True)
    if is_array(value):
        return SlicedArray(value, name)
    try:
        return SlicedArray(np.array([to_numpy(row) for row in value]))
    except ValueError as error:
        raise InputError(
            f"The rows of {name} differ in length. Pad or cut them to one shape, or join them if they are batches."
        ) from error


def _open_table(frame: Any, options: ReadOptions) -> Contents:
    """A frame of plain numbers is an array already, however wide, and needs no pyarrow."""
    is_pandas = is_a(frame, "pandas", "DataFrame")
    if is_pandas:
        kinds = {dtype.kind if isinstance(dtype, np.dtype) else "O" for dtype in frame.dtypes}
        plain = kinds == {"b"} or kinds <= set("iuf")
    else:
        plain = is_array(frame) and hasattr(frame, "columns") and find_spec("pyarrow") is None
    names = list(map(str, frame.columns)) if plain else []
    asks_for_columns = options.label_column is not None or options.drop_column or options.text_column
    if not names or asks_for_columns or (len(names) > 1 and is_row_names(names[0])):
        with reading("the table"):
            table = arrow_sources.from_frame(frame) if is_pandas else arrow_sources.from_stream(frame)
        return open_arrow_table(table, None, options)
    return Contents(SlicedArray(frame), columns=names)


def _open_mapping(mapping: Mapping[object, Any], options: ReadOptions) -> Contents:
    entries = {str(key): mapping[key] for key in mapping}
    names = list(entries)
    if not options.points or not names:
        raise InputError(f"Found a mapping with the keys {listing(names) or 'none'}. Give one array of it.")

    def open_entry(name: str) -> Dataset:
        value = entries[name]
        has_rows = is_array(value) or (isinstance(value, Sequence) and not isinstance(value, str))
        if not has_rows or is_a(value, "datasets", "Dataset"):
            raise InputError(
                f"In the mapping, {name!r} is a {type(value).__name__}, where an array with a row per point was "
                f"expected. If the keys {listing(names)} are splits, give one of them."
            )
        return open_chunked(value, repr(name), options) if is_chunked(value) else _array(value, repr(name))

    if encoder := options.encoder_of("text"):
        kept, label = split_columns(names, options, "the mapping", TARGET_KEYS)
        if texts := text_columns(names, [name for name in kept if holds_texts(entries[name])], options, "the mapping"):
            columns = [entries[name] for name in texts]
            if len(columns[0]) != len(columns[-1]):
                raise InputError(f"In the mapping, {listing(texts)} differ in length. Give each a text per point.")
            account(names, [*texts, label], "column", "the mapping")
            contents = open_texts(lambda: columns, len(columns[0]), encoder, options, "the texts")
            return contents if label is None else _with_targets(contents, open_entry(label))
    ids = entries.get("input_ids", ())
    is_list = isinstance(ids, Sequence) or getattr(ids, "dtype", None) == np.object_
    if is_list and len(set(map(np.shape, ids))) > 1:
        rows = {name: np.fromiter(map(to_numpy, entries[name]), object) for name in names if name in TOKEN_KEYS}
        padded = spooled_tokens(lambda: [rows], options)
        return open_named(
            list(entries | padded), lambda name: padded.get(name) or open_entry(name), options, "the mapping"
        )
    return open_named(names, open_entry, options, "the mapping")
