"""Chooses the reader for a path, a factory or an object in memory, and checks what it returns."""

import os
import sys
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from concap_scale.borrowed import seeded
from concap_scale.data.arrays import SlicedArray, is_a, is_array, is_pair, to_numpy
from concap_scale.data.blocks import Dataset
from concap_scale.data.columns import (
    Columns,
    as_tuple,
    find_suspect_columns,
    find_text_columns,
    is_row_names,
    split_columns,
)
from concap_scale.data.contents import Contents, ReadOptions, account_for, list_names, reading
from concap_scale.data.formats import array_trees, arrow, binary, images, loaders, tables
from concap_scale.data.formats.folders import open_folder
from concap_scale.data.named import TARGET_KEYS, open_named
from concap_scale.data.targets import read_categories
from concap_scale.data.tokens import TOKEN_KEYS, holds_texts, open_texts, spool_tokens
from concap_scale.errors import InputError
from concap_scale.factories import Factory
from concap_scale.remarks import refuse, refuse_all

_MAX_LENGTH = 2**31 - 1  # of an array in rows, and of a row in values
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
            suspects = find_suspect_columns(contents.columns, first, np.arange(len(first)), "the table")
            refuse_all(fault for fault, _ in suspects)
        yield contents.data


def reference(source: object) -> str | None:
    """Return the text that reopens `source` from any working directory, or None for an object in memory."""
    if not isinstance(source, str | os.PathLike):
        return None
    located = _locate(os.fspath(source))
    if isinstance(located, Factory):
        return str(located)
    path, key = located
    return str(path) if key is None else f"{path}:{key}"


def open_contents(source: object, options: ReadOptions) -> Contents:
    """Open a path, a factory or an object, and refuse it if it does not fit the options."""
    name = "The array"
    if not isinstance(source, str | os.PathLike):
        contents = _open_object(source, options)
    else:
        name = os.fspath(source)
        with reading(name):
            located = _locate(name)
            if isinstance(located, Factory):
                with seeded(0):
                    return open_contents(located(), options)
            contents = _open_path(*located, options)
    if options.for_targets and contents.targets is not None:
        contents = Contents(contents.targets)
    if len(contents.inputs) > 1 and not options.for_points:
        raise InputError(f"{name} holds several arrays: {list_names(contents.inputs)}. Give one of them.")
    for array in contents.inputs.values() or [contents.data]:
        _check_array(array, name, options)
    if options.like is None:  # Otherwise the options were meant for the training data, which may be in another format.
        _require_options_used(contents, options)
    return contents


def _require_options_used(contents: Contents, options: ReadOptions) -> None:
    if options.label_column is not None and not contents.has_columns:
        raise InputError(
            "--label-column names a column of a table, and the data is not one. Give the classes with --targets; "
            "a column of another table is --targets FILE.csv:COLUMN."
        )
    if options.drop_column and not contents.has_columns:
        raise InputError("--drop-column names a column of a table, and the data is not one. Leave it out.")
    if options.header is not None and not contents.is_text_table:
        raise InputError("--header and --no-header are for CSV and TSV files, and the data is not one. Leave it out.")
    if options.text_column and not (contents.encoded and options.tokenizer):
        raise InputError(
            "--text-column needs a table with text in it, and a model with a tokenizer (--model hf:NAME). Leave it out."
        )


def _check_array(data: Dataset, name: str, options: ReadOptions) -> None:
    if not data.shape or 0 in data.shape:
        raise InputError(f"{name} has shape {data.shape}. Expected at least one row of at least one value.")
    if data.dtype.kind not in ("biufUSOT" if options.for_targets else "biuf"):
        raise InputError(f"{name} holds values of type {data.dtype}. Convert them to real numbers first.")
    if data.shape[0] > _MAX_LENGTH or np.prod(data.shape[1:], dtype=float) > _MAX_LENGTH:
        raise InputError(
            f"{name} has shape {data.shape}, past the limit of {_MAX_LENGTH:,} rows of {_MAX_LENGTH:,} values. "
            "If that shape is right, save a part of it."
        )


def _locate(spec: str) -> Factory | tuple[Path, str | None]:
    """Return the factory that `spec` names, or else its path and key. The longest path that exists wins."""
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
    """Open a folder or a file. A file's first bytes decide its format, or else its suffix."""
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
    if reader := _choose_keyed_reader(path, head):
        return reader(path, key, options)
    if key is not None:
        raise InputError(f"{path} holds no named arrays, so it has no {key!r}. Leave the key out.")
    if head.startswith(b"\x93NUMPY"):
        return binary.open_npy(path, options)
    if path.suffix == ".bin":
        return binary.open_cifar([path], options)
    if len(head) >= 4 and head[:2] == b"\0\0" and head[2] in binary.IDX_TYPES:
        return binary.open_idx(path, options)
    raise InputError(f"{path} is in no format that can be read as an array. {_advise_on_file(path, head)}")


def _choose_keyed_reader(path: Path, head: bytes) -> Callable[[Path, str | None, ReadOptions], Contents] | None:
    """Return the file's reader, if it is in a format that can hold several arrays or columns."""
    suffix = path.suffix.lower()
    if head.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
        if any(name.endswith("/data.pkl") for name in names):
            return binary.open_torch_file
        return binary.open_npz if any(name.endswith(".npy") for name in names) else None
    if head.startswith(_LEGACY_TORCH_MAGIC):
        return binary.open_torch_file
    if any(head.startswith(b"\x89HDF\r\n", offset) for offset in (0, 512, 1024, 2048)):
        return array_trees.open_hdf5
    is_arrow_stream = head.startswith(b"\xff\xff\xff\xff") and suffix in (".arrow", ".arrows", ".ipc")
    if is_arrow_stream or head.startswith((b"PAR1\x15", b"ARROW1\0")):
        return partial(arrow.open_files, [path])
    if head.startswith(b"MATLAB 5") or (suffix == ".mat" and head[2:3] == b"\0"):  # Version 4 has no signature.
        return array_trees.open_matlab
    if path.suffix == ".safetensors" or head[4:10] == b'\0\0\0\0{"':
        return binary.open_safetensors
    is_table = Path(path.name.lower().removesuffix(".gz")).suffix in tables.SUFFIXES
    return tables.open_table if is_table and not head.startswith(b"\x93NUMPY") else None


def _advise_on_file(path: Path, head: bytes) -> str:
    if head.startswith(b"version https://git-lfs"):
        return "It is a Git LFS pointer: run `git lfs pull`."
    if path.suffix.lower() in (".xls", ".xlsx", ".ods"):
        return "Export the sheet as CSV."
    if images.is_image_file(path.name):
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


def _open_object(source: Any, options: ReadOptions) -> Contents:
    if is_a(source, "datasets", "Dataset"):
        if source.format["type"] == "custom":  # Its transform runs only when a sample is read.
            return loaders.open_loader(source, options)
        return arrow.open_dataset(source, options)
    if is_a(source, "pyarrow", "Array") or is_a(source, "pyarrow", "ChunkedArray"):
        source = sys.modules["pyarrow"].table({"column": source})
    if is_a(source, "polars", "Series") and source.dtype.is_nested():
        source = source.to_frame()
    is_series = hasattr(source, "dtype") and not hasattr(source, "columns")
    if is_a(source, "pandas", "DataFrame") or (hasattr(type(source), "__arrow_c_stream__") and not is_series):
        return _open_frame(source, options)
    if is_a(source, "zarr", "Group"):
        group = array_trees.reopen_group(source)
        account_for(sorted(group.group_keys()), (), "subgroup", "the zarr group")
        source = dict(sorted(group.arrays()))
    if isinstance(source, Mapping):
        return _open_mapping(source, options)
    if options.tokenizer and holds_texts(source):
        return open_texts(lambda: [source], len(source), options, "the texts")
    if _is_data_with_targets(source, options):
        return _add_targets(_open_object(source[0], options), _open_rows(source[1], "the targets"))
    if options.tokenizer and isinstance(source, list | tuple) and source and holds_texts(source[0]):
        return loaders.open_loader(source, options)
    if array_trees.is_chunked(source):
        return Contents(array_trees.open_chunked(source, "the array", options))
    if is_array(source):
        return Contents(_open_rows(source, "the array") if options.for_targets else SlicedArray(source))
    if hasattr(source, "read") and hasattr(source, "shape"):
        return Contents(source)
    if isinstance(source, list | tuple | range) and not loaders.holds_samples(source):
        if options.for_points and isinstance(source, tuple) and len(source) == 2 and is_array(source[0]):
            refuse(
                "pair_as_rows",
                "The data is a tuple of two arrays that are not (points, targets), and would be read as two points. "
                "Give one array with a row for each point, and any classes as `targets`.",
            )
        return Contents(_open_rows(source, "the list"), may_be_batches=True)
    if options.for_targets and holds_texts(source):
        return Contents(_open_rows(list(source), "the list"))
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
    if options.tokenizer and holds_texts(x):
        return all(isinstance(text, str) for text in x) and (isinstance(value, tuple) or len(x) != 2)
    if isinstance(value, tuple) and isinstance(x, Mapping):
        return is_array(y) or isinstance(y, list)
    has_list = isinstance(value, tuple) and is_array(x) and len(x.shape) > 1 and isinstance(y, list)
    return has_list or is_pair(value)


def _add_targets(contents: Contents, targets: Dataset) -> Contents:
    n_rows = contents.n_source_rows or contents.data.shape[0]
    if targets.shape[0] != n_rows:
        raise InputError(f"There are {targets.shape[0]:,} targets for {n_rows:,} rows of data. Give one per row.")
    return replace(contents, targets=targets)


def _open_rows(value: Any, name: str) -> Dataset:
    """Open an array, a list of rows or a categorical column."""
    categorical = getattr(value, "cat", value)
    if hasattr(categorical, "categories"):
        return read_categories(np.asarray(categorical.codes), list(categorical.categories), ordered=categorical.ordered)
    if is_a(getattr(value, "dtype", None), "polars", "Enum"):
        codes = value.to_physical().cast(int).fill_null(-1).to_numpy()
        return read_categories(codes, list(value.dtype.categories), ordered=True)
    if is_array(value):
        return SlicedArray(value, name)
    try:
        return SlicedArray(np.array([to_numpy(row) for row in value]))
    except ValueError as error:
        raise InputError(
            f"The rows of {name} differ in length. Pad or cut them to one shape, or join them if they are batches."
        ) from error


def _open_frame(frame: Any, options: ReadOptions) -> Contents:
    """Open a table in memory. A frame of plain numbers is an array already, however wide, and needs no pyarrow."""
    if is_a(frame, "pandas", "DataFrame"):
        kinds = {dtype.kind if isinstance(dtype, np.dtype) else "O" for dtype in frame.dtypes}
        plain = kinds == {"b"} or kinds <= set("iuf")
    else:
        plain = is_array(frame) and hasattr(frame, "columns") and find_spec("pyarrow") is None
    names = list(map(str, frame.columns)) if plain else []
    asks_for_columns = options.label_column is not None or options.drop_column or options.text_column
    if not names or asks_for_columns or (len(names) > 1 and is_row_names(names[0])):
        return arrow.open_frame(frame, options)
    return Contents(SlicedArray(frame), columns=names)


def _open_mapping(mapping: Mapping[object, Any], options: ReadOptions) -> Contents:
    entries = {str(key): mapping[key] for key in mapping}
    names = list(entries)
    if not options.for_points or not names:
        raise InputError(f"Found a mapping with the keys {list_names(names) or 'none'}. Give one array of it.")

    def open_entry(name: str) -> Dataset:
        value = entries[name]
        has_rows = is_array(value) or (isinstance(value, Sequence) and not isinstance(value, str))
        if not has_rows or is_a(value, "datasets", "Dataset"):
            raise InputError(
                f"In the mapping, {name!r} is a {type(value).__name__}, where an array with a row per point was "
                f"expected. If the keys {list_names(names)} are splits, give one of them."
            )
        if array_trees.is_chunked(value):
            return array_trees.open_chunked(value, repr(name), options)
        return _open_rows(value, repr(name))

    if options.tokenizer:
        kept, label = split_columns(names, options, "the mapping", TARGET_KEYS)
        texts = [name for name in kept if holds_texts(entries[name])]
        texts = find_text_columns(names, texts, options, "the mapping")
        if texts:
            columns = [entries[name] for name in texts]
            if len(columns[0]) != len(columns[-1]):
                raise InputError(f"In the mapping, {list_names(texts)} differ in length. Give each a text per point.")
            account_for(names, [*texts, label], "column", "the mapping")
            contents = open_texts(lambda: columns, len(columns[0]), options, "the texts")
            return contents if label is None else _add_targets(contents, open_entry(label))
    ids = entries.get("input_ids", ())
    is_list = isinstance(ids, Sequence) or getattr(ids, "dtype", None) == np.object_
    padded: dict[str, Dataset] = {}
    if is_list and len(set(map(np.shape, ids))) > 1:
        rows = {name: np.fromiter(map(to_numpy, entries[name]), object) for name in names if name in TOKEN_KEYS}
        padded = spool_tokens(lambda: [rows], options)
    return open_named(list(entries | padded), lambda name: padded.get(name) or open_entry(name), options, "the mapping")
