"""Files written by `torch.save`, which hold one tensor, an (x, y) pair, or several tensors in dicts and lists."""

import pickle
import sys
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from concap_scale.data.arrays import Sliceable, SlicedArray, is_array, is_pair, to_numpy
from concap_scale.data.container import Contents, ReadOptions, account
from concap_scale.data.dataset import Dataset
from concap_scale.data.formats.binary import seek_member
from concap_scale.data.formats.loaders import is_loader, open_loader
from concap_scale.data.named import open_members
from concap_scale.data.raw import ByteLayout, RawArray
from concap_scale.errors import InputError
from concap_scale.remarks import warn

_LARGE_BYTES = 1 << 28


def open_torch_file(path: Path, key: str | None, options: ReadOptions) -> Contents:
    import torch

    # On the meta device a tensor has no values, but knows where in the file they are.
    if _readable_in_place(path):
        try:
            return _contents(torch.load(path, "meta", weights_only=True), path, key, options)
        except (pickle.UnpicklingError, _NeedsValues):
            pass
    try:
        saved = torch.load(path, "cpu", weights_only=not options.allow_pickle)
    except pickle.UnpicklingError as error:
        if options.allow_pickle:
            raise
        raise InputError(
            f"{path} holds pickled Python objects, and loading them can run code. Save plain tensors, "
            "or add --allow-pickle if you trust the file."
        ) from error
    if path.stat().st_size > _LARGE_BYTES:
        message = f"{path} can only be loaded whole, outside the memory budget. Save plain tensors or .npy."
        warn(message)
    if not is_array(saved) and is_loader(saved) and not isinstance(saved, Mapping | list | tuple):
        return open_loader(saved, options)
    return _contents(saved, path, key, options)


class _NeedsValues(Exception):
    """The tensor is not a plain strided view of bytes in the file."""


def _readable_in_place(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        orders = {archive.read(m).decode() for m in members if m.filename.endswith("/byteorder")}
    stored = all(m.compress_type == zipfile.ZIP_STORED for m in members)
    return stored and (orders or {"little"}) == {sys.byteorder}


def _contents(saved: Any, path: Path, key: str | None, options: ReadOptions) -> Contents:
    if key is None and is_pair(saved):
        return Contents(_dataset(saved[0], path, options), _dataset(saved[1], path, options))
    arrays = _arrays(saved, "")
    if options.points and isinstance(saved, Mapping):
        account(
            map(str, saved), {*arrays, *(name.partition("/")[0] for name in arrays)}, "item", f"the data from {path}"
        )
    shapes = {name: tuple(array.shape) for name, array in arrays.items()}
    return open_members(path, key, shapes, lambda name: _dataset(arrays[name], path, options), options)


def _arrays(value: object, name: str) -> dict[str, Sliceable]:
    if is_array(value):
        return {name: value}
    if isinstance(value, list) and value and all(isinstance(item, int | float | str) for item in value):
        return {name: np.array(value)}
    items = value.items() if isinstance(value, Mapping) else enumerate(value) if isinstance(value, list | tuple) else ()
    return {k: a for key, item in items for k, a in _arrays(item, f"{name}/{key}".lstrip("/")).items()}


def _dataset(tensor: Any, path: Path, options: ReadOptions) -> Dataset:
    import torch

    if not getattr(tensor, "is_meta", False):
        return SlicedArray(tensor, path)
    bfloat16 = tensor.dtype == torch.bfloat16
    if tensor.layout != torch.strided or tensor.is_neg() or tensor.is_quantized:
        raise _NeedsValues
    dtype = np.dtype(np.uint16) if bfloat16 else to_numpy(torch.empty(0, dtype=tensor.dtype)).dtype
    start = getattr(tensor.untyped_storage(), "_checkpoint_offset", None)
    file = options.stack.enter_context(path.open("rb"))
    with zipfile.ZipFile(file) as archive:
        sizes = {seek_member(file, member): member.file_size for member in archive.infolist()}
    # Torch works the offset out from how it writes archives, which is wrong for one that was zipped again.
    if start is None or start not in sizes or dtype.itemsize != tensor.itemsize:
        raise _NeedsValues
    strides = None if tensor.is_contiguous() else tuple(n * dtype.itemsize for n in tensor.stride())
    layout = ByteLayout(tuple(tensor.shape), dtype, start + tensor.storage_offset() * dtype.itemsize, strides, bfloat16)
    layout.require(min(start + sizes[start], path.stat().st_size), path)
    return RawArray(file, layout, path)
