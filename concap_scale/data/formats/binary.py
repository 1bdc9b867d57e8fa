"""Formats whose values are read in place, as plain bytes: .npy, .npz, IDX, safetensors, CIFAR and `torch.save`."""

import gzip
import json
import math
import pickle
import struct
import sys
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any, cast

import numpy as np

from concap_scale.data.arrays import RawArray, SlicedArray, Spool, is_array, is_pair, to_numpy
from concap_scale.data.blocks import Computed, Dataset
from concap_scale.data.contents import Contents, ReadOptions, account_for
from concap_scale.data.formats.loaders import is_loader, open_loader
from concap_scale.data.named import open_members
from concap_scale.errors import InputError
from concap_scale.remarks import warn

IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_SAFETENSORS_TYPES = {"BOOL": "?", "BF16": "<u2", "F16": "<f2", "F32": "<f4", "F64": "<f8"} | {
    f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)
}
_MAX_DEFLATE_RATIO = 1032
_MAX_SAFETENSORS_HEADER = 100_000_000  # the format's own limit
_CIFAR_PIXELS = 3 * 32 * 32
_LARGE_BYTES = 1 << 28
_PICKLED = "holds pickled Python objects, and loading them can run code."


def open_stream(path: Path, stack: ExitStack) -> tuple[IO[bytes], int]:
    """Return a stream of the file's bytes, gunzipped if need be, and an upper bound on its length."""
    file = stack.enter_context(path.open("rb"))
    size = path.stat().st_size
    if file.peek(2)[:2] != b"\x1f\x8b":
        return file, size
    return cast(IO[bytes], stack.enter_context(gzip.GzipFile(fileobj=file))), size * _MAX_DEFLATE_RATIO


def open_idx(path: Path, options: ReadOptions) -> Contents:
    stream, n_bytes = open_stream(path, options.stack)
    _, code, n_axes = struct.unpack(">HBB", stream.read(4))
    shape = struct.unpack(f">{n_axes}I", stream.read(4 * n_axes))
    return Contents(RawArray(stream, path, shape, np.dtype(IDX_TYPES[code]), stream.tell()).require_within(n_bytes))


def open_npy(path: Path, options: ReadOptions) -> Contents:
    return Contents(_read_npy(*open_stream(path, options.stack), path, options))


def open_npz(path: Path, key: str | None, options: ReadOptions) -> Contents:
    archive = options.stack.enter_context(zipfile.ZipFile(path))
    members = {m.filename[:-4]: m for m in archive.infolist() if m.filename.endswith(".npy")}
    if key is None and {"format", "shape", "data"} <= members.keys() and len(members) > 3:
        from scipy.sparse import load_npz

        return Contents(SlicedArray(load_npz(path), path))
    headers = {}
    for name, member in members.items():
        with archive.open(member) as stream:
            headers[name] = _read_npy_header(stream, name)

    def open_member(name: str) -> Dataset:
        member, size = members[name], path.stat().st_size
        if member.compress_type == zipfile.ZIP_STORED:
            stream: IO[bytes] = options.stack.enter_context(path.open("rb"))
            n_bytes = min(_seek_member(stream, member) + member.file_size, size)
        else:
            stream = options.stack.enter_context(archive.open(member))
            n_bytes = min(member.file_size, size * _MAX_DEFLATE_RATIO)
        return _read_npy(stream, n_bytes, f"{path}:{name}", options)

    return open_members(path, key, headers, open_member, options)


def _seek_member(file: IO[bytes], member: zipfile.ZipInfo) -> int:
    """Move `file` to the first byte of a zip member's data. This avoids zipfile, which seeks by reading."""
    file.seek(member.header_offset + 26)
    return file.seek(sum(struct.unpack("<HH", file.read(4))), 1)


def _read_npy_header(stream: IO[bytes], name: object) -> RawArray:
    npy = np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, is_fortran, dtype = read_header(stream)
    strides = tuple(dtype.itemsize * math.prod(shape[:a]) for a in range(len(shape))) if is_fortran else None
    return RawArray(stream, name, shape, dtype, stream.tell(), strides)


def _read_npy(stream: IO[bytes], n_bytes: int, name: object, options: ReadOptions) -> Dataset:
    """Open the .npy array at the stream's position. It must end within the stream's first `n_bytes`."""
    start = stream.tell()
    array = _read_npy_header(stream, name)
    if array.stored_dtype.hasobject:
        if not options.allow_pickle:
            raise InputError(
                f"{name} {_PICKLED} Save it as an array of numbers, or add --allow-pickle if you trust it."
            )
        stream.seek(start)
        return SlicedArray(np.array(np.lib.format.read_array(stream, allow_pickle=True).tolist()), name)
    array.require_within(n_bytes)
    if array.strides is None or not isinstance(stream, gzip.GzipFile | zipfile.ZipExtFile):
        return array
    spool = Spool(options.stack)  # In Fortran order each row is spread over the whole stream, so it is unpacked once.
    while piece := stream.read(1 << 22):
        spool.write(piece)
    return replace(array, stream=spool.file, offset=0).require_within(spool.file.tell())


def open_safetensors(path: Path, key: str | None, options: ReadOptions) -> Contents:
    """Open a safetensors file without its library, which maps the whole file for as long as it is open."""
    file, size = options.stack.enter_context(path.open("rb")), path.stat().st_size
    (length,) = struct.unpack("<Q", file.read(8))
    if length > min(size, _MAX_SAFETENSORS_HEADER):
        raise ValueError(f"a safetensors header of {length:,} bytes in a file of {size:,}")
    header = json.loads(file.read(length))
    entries = {name: SimpleNamespace(**entry) for name, entry in header.items() if name != "__metadata__"}

    def open_member(name: str) -> Dataset:
        kind, shape = entries[name].dtype, tuple(entries[name].shape)
        if kind not in _SAFETENSORS_TYPES:
            raise InputError(f"{path}:{name} holds {kind} values, which are not supported. Save them as float32.")
        start, end = (8 + length + offset for offset in entries[name].data_offsets)
        array = RawArray(file, path, shape, np.dtype(_SAFETENSORS_TYPES[kind]), start, is_bfloat16=kind == "BF16")
        return array.require_within(min(size, end))

    return open_members(path, key, entries, open_member, options)


def open_cifar(paths: list[Path], options: ReadOptions) -> Contents:
    """Join CIFAR's binary batches. Each record is a label (coarse, then fine in CIFAR-100) and 3 x 32 x 32 bytes."""
    images, labels = zip(*(_open_cifar_batch(path, options) for path in paths), strict=True)
    return Contents(_join_rows(images), _join_rows(labels))


def _open_cifar_batch(path: Path, options: ReadOptions) -> tuple[Dataset, Dataset]:
    file, size, byte = options.stack.enter_context(path.open("rb")), path.stat().st_size, np.dtype(np.uint8)
    for n_labels, n_classes in ((1, 10), (2, 100)):
        record = n_labels + _CIFAR_PIXELS
        n_rows, rest = divmod(size, record)
        labels = RawArray(file, path, (n_rows,), byte, n_labels - 1, (record,))
        if n_rows and not rest and labels.read(0, 1000).max() < n_classes:
            return RawArray(file, path, (n_rows, 3, 32, 32), byte, n_labels, (record, 1024, 32, 1)), labels
    raise InputError(
        f"{path} is not a CIFAR batch: its {size:,} bytes are not labelled records of 3,073 or 3,074 bytes. "
        "Copy it again if it is cut short; save other raw values as .npy."
    )


def _join_rows(parts: tuple[Dataset, ...]) -> Dataset:
    firsts = np.cumsum([0, *(part.shape[0] for part in parts)]).tolist()

    def read_rows(start: int, stop: int) -> np.ndarray:
        pieces = [part.read(max(start - at, 0), max(stop - at, 0)) for part, at in zip(parts, firsts, strict=False)]
        return np.concatenate(pieces)

    return Computed((firsts[-1], *parts[0].shape[1:]), parts[0].dtype, read_rows)


class _NeedsValues(Exception):
    """The tensor is not a plain strided view of bytes in the file."""


def open_torch_file(path: Path, key: str | None, options: ReadOptions) -> Contents:
    """Open a file of `torch.save`: one tensor, an (x, y) pair, tensors in dicts and lists, or a pickled loader."""
    import torch

    if _is_readable_in_place(path):
        # On the meta device a tensor has no values, but knows where in the file they are.
        with suppress(pickle.UnpicklingError, _NeedsValues):
            return _open_saved(torch.load(path, "meta", weights_only=True), path, key, options)
    try:
        saved = torch.load(path, "cpu", weights_only=not options.allow_pickle)
    except pickle.UnpicklingError as error:
        if options.allow_pickle:
            raise
        raise InputError(
            f"{path} {_PICKLED} Save plain tensors, or add --allow-pickle if you trust the file."
        ) from error
    if path.stat().st_size > _LARGE_BYTES:
        warn(f"{path} can only be loaded whole, outside the memory budget. Save plain tensors or .npy.")
    if not is_array(saved) and is_loader(saved) and not isinstance(saved, Mapping | list | tuple):
        return open_loader(saved, options)
    return _open_saved(saved, path, key, options)


def _is_readable_in_place(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        orders = {archive.read(m).decode() for m in members if m.filename.endswith("/byteorder")}
    is_stored = all(m.compress_type == zipfile.ZIP_STORED for m in members)
    return is_stored and (orders or {"little"}) == {sys.byteorder}


def _open_saved(saved: Any, path: Path, key: str | None, options: ReadOptions) -> Contents:
    if key is None and is_pair(saved):
        return Contents(_open_tensor(saved[0], path, options), _open_tensor(saved[1], path, options))
    arrays = dict(_find_arrays(saved, ""))
    if options.for_points and isinstance(saved, Mapping):
        with_arrays = {*arrays, *(name.partition("/")[0] for name in arrays)}
        account_for(map(str, saved), with_arrays, "item", f"the data from {path}")
    return open_members(path, key, arrays, lambda name: _open_tensor(arrays[name], path, options), options)


def _find_arrays(value: object, name: str) -> Iterator[tuple[str, Any]]:
    """Yield each array within dicts and lists, after its path. A list of numbers or names counts as one."""
    if is_array(value):
        yield name, value
    elif isinstance(value, list) and value and all(isinstance(item, int | float | str) for item in value):
        yield name, np.array(value)
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _find_arrays(item, f"{name}/{key}".lstrip("/"))


def _open_tensor(tensor: Any, path: Path, options: ReadOptions) -> Dataset:
    import torch

    if not getattr(tensor, "is_meta", False):
        return SlicedArray(tensor, path)
    if tensor.layout != torch.strided or tensor.is_neg() or tensor.is_quantized:
        raise _NeedsValues
    is_bfloat16 = tensor.dtype == torch.bfloat16
    dtype = np.dtype(np.uint16) if is_bfloat16 else to_numpy(torch.empty(0, dtype=tensor.dtype)).dtype
    start = getattr(tensor.untyped_storage(), "_checkpoint_offset", None)
    file = options.stack.enter_context(path.open("rb"))
    with zipfile.ZipFile(file) as archive:
        sizes = {_seek_member(file, member): member.file_size for member in archive.infolist()}
    # Torch works the offset out from how it writes archives, which is wrong for one that was zipped again.
    if start is None or start not in sizes or dtype.itemsize != tensor.itemsize:
        raise _NeedsValues
    offset = start + tensor.storage_offset() * dtype.itemsize
    strides = None if tensor.is_contiguous() else tuple(n * dtype.itemsize for n in tensor.stride())
    array = RawArray(file, path, tuple(tensor.shape), dtype, offset, strides, is_bfloat16)
    return array.require_within(min(start + sizes[start], path.stat().st_size))
