"""From whatever the user hands in to the reader for it."""

import gzip
import os
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from concap_scale.data import binary, groups
from concap_scale.data.arrays import SlicedArray, is_array, to_numpy
from concap_scale.data.container import Contents, Request, reading
from concap_scale.data.dataset import Dataset
from concap_scale.errors import InputError
from concap_scale.factories import Factory, seeded

MAX_ROWS = 2**31 - 1
MAX_ROW_VALUES = 2**31 - 1


@contextmanager
def open_array(source: Any, *, allow_pickle: bool = False) -> Iterator[Dataset]:
    """Any array of numbers, in memory or on disk, as a Dataset."""
    with ExitStack() as stack:
        yield open_contents(source, Request(stack, allow_pickle)).data


def reference(source: Any) -> str | None:
    """The spec that reopens `source` from any working directory; None for an object in memory."""
    if not isinstance(source, str | os.PathLike):
        return None
    located = _locate(os.fspath(source))
    if isinstance(located, Factory):
        return str(located)
    path, key = located
    return str(path) if key is None else f"{path}:{key}"


def open_contents(source: Any, request: Request) -> Contents:
    name = "the array"
    if not isinstance(source, str | os.PathLike):
        contents = _open_object(source, request)
    else:
        name = os.fspath(source)
        with reading(name):
            located = _locate(name)
            if isinstance(located, Factory):
                with seeded(0):
                    made = located()
                return open_contents(made, request)
            contents = _open_path(*located, request)
    _check(contents.data, name, request)
    return contents


def _check(data: Dataset, name: str, request: Request) -> None:
    name = name.replace("the array", "The array", 1) if name == "the array" else name
    if not data.shape or 0 in data.shape:
        raise InputError(f"{name} has shape {data.shape}. Expected at least one row of at least one value.")
    if data.dtype.kind not in ("biufUSOT" if request.classes else "biuf"):
        raise InputError(f"{name} holds {data.dtype} values. Convert them to real numbers first.")
    if data.shape[0] > MAX_ROWS or np.prod(data.shape[1:], dtype=float) > MAX_ROW_VALUES:
        raise InputError(
            f"{name} has shape {data.shape}, past the limit of {MAX_ROWS:,} rows of {MAX_ROW_VALUES:,} values. "
            "If that shape is right, save a part of it."
        )


def _locate(spec: str) -> Factory | tuple[Path, str | None]:
    """Splits `file:key` at the last colon that leaves an existing path, since both may hold colons."""
    if not spec:
        raise InputError("The path is empty. Name a file or a folder.")
    if not Path(spec).expanduser().is_dir() and (factory := Factory.parse(spec)):
        return factory
    for cut in [len(spec), *(i for i in reversed(range(1, len(spec))) if spec[i] == ":")]:
        path = Path(spec[:cut]).expanduser()
        if path.exists():
            return path.resolve(), spec[cut + 1 :] or None
    raise InputError(f"{spec} does not exist. Check the path; the working directory is {Path.cwd()}.")


def _open_path(path: Path, key: str | None, request: Request) -> Contents:
    if any((path / marker).is_file() for marker in groups.ZARR_MARKERS):
        return groups.open_zarr(path, key, request)
    with path.open("rb") as file:
        head = file.read(512)
    if head.startswith(binary.GZIP_MAGIC):
        with gzip.open(path) as unpacked:
            head = unpacked.read(512)
    if head.startswith(b"PK"):
        return binary.open_npz(path, key, request)
    if head.startswith(b"\x93NUMPY"):
        return binary.open_npy(path, request)
    return binary.open_idx(path, request)


def _open_object(source: Any, request: Request) -> Contents:
    return Contents(SlicedArray(source if is_array(source) else to_numpy(source)))
