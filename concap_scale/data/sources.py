"""Choosing the reader for a path, a factory or an object, and checking what it returns."""

import os
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from concap_scale.borrowed import seeded
from concap_scale.data.columns import suspect_columns
from concap_scale.data.container import Columns, Contents, ReadOptions, as_tuple, listing, reading
from concap_scale.data.dataset import Dataset
from concap_scale.data.formats import (
    array_trees,
    arrow_sources,
    binary,
    cifar,
    images,
    matlab,
    objects,
    tables,
    torch_files,
)
from concap_scale.data.formats.arrow_tables import open_arrow_table
from concap_scale.data.formats.folders import open_folder
from concap_scale.errors import InputError
from concap_scale.factories import Factory
from concap_scale.remarks import refuse_all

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
        contents = objects.open_object(source, options)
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
