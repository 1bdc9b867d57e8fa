"""Formats that are a header and then the values: .npy, .npz, IDX and safetensors."""

import gzip
import json
import math
import pickle
import struct
import sys
import zipfile
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, cast

import numpy as np

from concap_scale.data.arrays import ByteLayout, RawArray, Sliceable, SlicedArray, Spool, is_array, is_pair, to_numpy
from concap_scale.data.blocks import Computed, Dataset
from concap_scale.data.contents import Contents, ReadOptions, account
from concap_scale.data.formats.loaders import is_loader, open_loader
from concap_scale.data.named import open_members
from concap_scale.errors import InputError
from concap_scale.remarks import warn

GZIP_MAGIC = b"\x1f\x8b"
IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_SAFETENSORS_TYPES = {"BOOL": "?", "BF16": "<u2", "F16": "<f2", "F32": "<f4", "F64": "<f8"} | {
    f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)
}
_MAX_DEFLATE_RATIO = 1032
_MAX_SAFETENSORS_HEADER = 100_000_000  # the format's own limit


def open_stream(path: Path, stack: ExitStack) -> tuple[IO[bytes], int]:
    """A stream of the file's bytes, gunzipped if need be, and an upper bound on its length."""
    file = stack.enter_context(path.open("rb"))
    size = path.stat().st_size
    if file.peek(2)[:2] != GZIP_MAGIC:
        return file, size
    return cast(IO[bytes], stack.enter_context(gzip.GzipFile(fileobj=file))), size * _MAX_DEFLATE_RATIO


def open_idx(path: Path, options: ReadOptions) -> Contents:
    stream, available = open_stream(path, options.stack)
    _, code, n_axes = struct.unpack(">HBB", stream.read(4))
    shape = struct.unpack(f">{n_axes}I", stream.read(4 * n_axes))
    layout = ByteLayout(shape, np.dtype(IDX_TYPES[code]), stream.tell())
    layout.require(available, path)
    return Contents(RawArray(stream, layout, path))


def open_npy(path: Path, options: ReadOptions) -> Contents:
    stream, available = open_stream(path, options.stack)
    return Contents(_npy(stream, available, path, options, compressed=isinstance(stream, gzip.GzipFile)))


def open_npz(path: Path, key: str | None, options: ReadOptions) -> Contents:
    archive = options.stack.enter_context(zipfile.ZipFile(path))
    members = {m.filename[:-4]: m for m in archive.infolist() if m.filename.endswith(".npy")}
    if key is None and {"format", "shape", "data"} <= members.keys() and len(members) > 3:
        from scipy.sparse import load_npz

        return Contents(SlicedArray(load_npz(path), path))
    shapes = {}
    for name, member in members.items():
        with archive.open(member) as header:
            shapes[name] = _npy_layout(header).shape

    def open_member(key: str) -> Dataset:
        member, name, size = members[key], f"{path}:{key}", path.stat().st_size
        if member.compress_type != zipfile.ZIP_STORED:
            stream = options.stack.enter_context(archive.open(member))
            return _npy(stream, min(member.file_size, size * _MAX_DEFLATE_RATIO), name, options, compressed=True)
        file = options.stack.enter_context(path.open("rb"))
        start = seek_member(file, member)
        return _npy(file, min(start + member.file_size, size), name, options, compressed=False)

    return open_members(path, key, shapes, open_member, options)


def seek_member(file: IO[bytes], member: zipfile.ZipInfo) -> int:
    """Move `file` to the first byte of a zip member's data. This avoids zipfile, which seeks by reading."""
    file.seek(member.header_offset + 26)
    return file.seek(sum(struct.unpack("<HH", file.read(4))), 1)


def open_safetensors(path: Path, key: str | None, options: ReadOptions) -> Contents:
    """Reads the header itself, since the library maps the whole file for as long as it is open."""
    file, size = options.stack.enter_context(path.open("rb")), path.stat().st_size
    (length,) = struct.unpack("<Q", file.read(8))
    if length > min(size, _MAX_SAFETENSORS_HEADER):
        raise ValueError(f"a safetensors header of {length:,} bytes in a file of {size:,}")
    entries = json.loads(file.read(length))
    entries.pop("__metadata__", None)

    def open_member(key: str) -> Dataset:
        kind, shape, (begin, end) = (entries[key][field] for field in ("dtype", "shape", "data_offsets"))
        if kind not in _SAFETENSORS_TYPES:
            raise InputError(f"{path}:{key} holds {kind} values, which are not supported. Save them as float32.")
        start = 8 + length
        layout = ByteLayout(tuple(shape), np.dtype(_SAFETENSORS_TYPES[kind]), start + begin, bfloat16=kind == "BF16")
        layout.require(min(size, start + end), path)
        return RawArray(file, layout, path)

    shapes = {name: tuple(entry["shape"]) for name, entry in entries.items()}
    return open_members(path, key, shapes, open_member, options)


def _npy_layout(stream: IO[bytes]) -> ByteLayout:
    npy = np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, fortran, dtype = read_header(stream)
    layout = ByteLayout(shape, dtype, stream.tell())
    if not fortran:
        return layout
    return replace(layout, strides=tuple(dtype.itemsize * math.prod(shape[:a]) for a in range(len(shape))))


def _npy(stream: IO[bytes], available: int, name: object, options: ReadOptions, *, compressed: bool) -> Dataset:
    start = stream.tell()
    layout = _npy_layout(stream)
    if layout.dtype.hasobject:
        if not options.allow_pickle:
            raise InputError(
                f"{name} holds pickled Python objects, and loading them can run code. Save it as an array "
                "of numbers, or add --allow-pickle if you trust it."
            )
        stream.seek(start)
        return SlicedArray(np.array(np.lib.format.read_array(stream, allow_pickle=True).tolist()), name)
    layout.require(available, name)
    if compressed and layout.strides is not None:
        # In Fortran order each row is spread over the whole stream, so it is unpacked once.
        spool = Spool(options.stack)
        while piece := stream.read(1 << 22):
            spool.write(piece)
        stream, layout = spool.file, replace(layout, offset=0)
        layout.require(stream.tell(), name)
    return RawArray(stream, layout, name)


_PIXELS = 3 * 32 * 32
_CLASSES_BY_LABEL_BYTES = {1: 10, 2: 100}


def open_cifar(paths: list[Path], options: ReadOptions) -> Contents:
    images, labels = zip(*(_open_batch(path, options) for path in paths), strict=True)
    return Contents(_joined(images), _joined(labels))


def _open_batch(path: Path, options: ReadOptions) -> tuple[Dataset, Dataset]:
    file, size, byte = options.stack.enter_context(path.open("rb")), path.stat().st_size, np.dtype(np.uint8)
    for n_labels, n_classes in _CLASSES_BY_LABEL_BYTES.items():
        record = n_labels + _PIXELS
        n_rows, rest = divmod(size, record)
        labels = RawArray(file, ByteLayout((n_rows,), byte, n_labels - 1, (record,)), path)
        if n_rows and not rest and labels.read(0, 1000).max() < n_classes:
            layout = ByteLayout((n_rows, 3, 32, 32), byte, n_labels, (record, 1024, 32, 1))
            return RawArray(file, layout, path), labels
    raise InputError(
        f"{path} is not a CIFAR batch: its {size:,} bytes are not labelled records of 3,073 or 3,074 bytes. "
        "Copy it again if it is cut short; save other raw values as .npy."
    )


def _joined(parts: tuple[Dataset, ...]) -> Dataset:
    firsts = np.cumsum([0, *(part.shape[0] for part in parts)]).tolist()

    def rows(start: int, stop: int) -> np.ndarray:
        pieces = (part.read(max(start - at, 0), max(stop - at, 0)) for part, at in zip(parts, firsts, strict=False))
        return np.concatenate(list(pieces))

    return Computed((firsts[-1], *parts[0].shape[1:]), parts[0].dtype, rows)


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
