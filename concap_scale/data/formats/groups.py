"""Trees of chunked arrays: HDF5 and zarr."""

import math
from pathlib import Path
from typing import Any

from concap_scale.data.arrays import SlicedArray
from concap_scale.data.container import Contents, ReadOptions
from concap_scale.data.dataset import Dataset
from concap_scale.data.formats import matlab
from concap_scale.data.named import open_members
from concap_scale.errors import InputError

ZARR_MARKERS = ("zarr.json", ".zarray", ".zgroup")

# Both formats read what was never written as a fill value, and zarr leaves out chunks that hold nothing
# else. That is normal for some chunks, but not for nearly all of a large array.
_LARGE_BYTES = 1 << 30
_LEAST_WRITTEN_SHARE = 1e-3


def open_hdf5(path: Path, key: str | None, options: ReadOptions) -> Contents:
    import h5py

    file = options.stack.enter_context(h5py.File(path, "r"))
    node = file.get(key) if key else None
    if isinstance(node, h5py.Dataset) and not matlab.is_variable(node):
        return Contents(_hdf5_array(node, path))
    if any(matlab.is_variable(file.get(name)) for name in file):
        return matlab.open_hdf5_variables(file, path, key, options)
    shapes: dict[str, tuple[int, ...]] = {}
    file.visititems(lambda name, node: shapes.update({name: node.shape} if hasattr(node, "shape") else {}))
    return open_members(path, key, shapes, lambda name: _hdf5_array(file[name], path), options)


def _hdf5_array(array: Any, path: Path) -> Dataset:
    name = f"{path}:{array.name}"
    if array.nbytes > _LARGE_BYTES and not array.is_virtual and not array.external:
        if array.chunks:
            _require_written(array, array.id.get_num_chunks() * math.prod(array.chunks), name)
        else:
            _require_written(array, array.id.get_storage_size() // array.dtype.itemsize, name)
    return SlicedArray(array, name)


def open_zarr(path: Path, key: str | None, options: ReadOptions) -> Contents:
    import zarr

    node = zarr.open(zarr.storage.LocalStore(path, read_only=True), mode="r")
    if isinstance(node, zarr.Group):
        arrays = {name: a for name, a in sorted(node.members(max_depth=None)) if isinstance(a, zarr.Array)}
        shapes = {name: array.shape for name, array in arrays.items()}
        return open_members(path, key, shapes, lambda name: _zarr_array(arrays[name], path / name), options)
    if key is not None:
        raise InputError(f"{path} is a single zarr array and has no {key!r}. Leave the key out.")
    return Contents(_zarr_array(node, path))


def _zarr_array(array: Any, path: Path) -> Dataset:
    if math.prod(array.shape) * array.dtype.itemsize > _LARGE_BYTES:
        n_files = sum(p.is_file() and p.name not in (*ZARR_MARKERS, ".zattrs") for p in path.rglob("*"))
        _require_written(array, n_files * math.prod(array.shards or array.chunks), path)
    return SlicedArray(array, path)


def _require_written(array: Any, n_written: int, name: object) -> None:
    n_values = math.prod(array.shape)
    if n_written < _LEAST_WRITTEN_SHARE * n_values:
        raise InputError(
            f"The header of {name} describes shape {array.shape}, but at most {n_written:,} of those "
            f"{n_values:,} values were written. Finish writing it, or copy it again."
        )
