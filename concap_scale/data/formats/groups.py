"""Trees of chunked arrays: HDF5 and zarr."""

import math
from pathlib import Path
from typing import Any

from concap_scale.data.arrays import SlicedArray
from concap_scale.data.container import Contents, ReadOptions, choose_key
from concap_scale.errors import InputError

ZARR_MARKERS = ("zarr.json", ".zarray", ".zgroup")

# Both formats read what was never written as a fill value, and zarr leaves out chunks that hold nothing
# else. That is normal for some chunks, but not for nearly all of a large array.
_LARGE_BYTES = 1 << 30
_LEAST_WRITTEN_SHARE = 1e-3


def open_hdf5(path: Path, key: str | None, options: ReadOptions) -> Contents:
    import h5py

    file = options.stack.enter_context(h5py.File(path, "r"))
    array = file.get(key) if key else None
    if not isinstance(array, h5py.Dataset):
        shapes: dict[str, tuple[int, ...]] = {}
        file.visititems(lambda name, node: shapes.update({name: node.shape} if hasattr(node, "shape") else {}))
        array = file[choose_key(path, key, shapes)]
    name = f"{path}:{array.name}"
    if array.nbytes > _LARGE_BYTES and not array.is_virtual and not array.external:
        if array.chunks:
            _require_written(array, array.id.get_num_chunks() * math.prod(array.chunks), name)
        else:
            _require_written(array, array.id.get_storage_size() // array.dtype.itemsize, name)
    return Contents(SlicedArray(array, name))


def open_zarr(path: Path, key: str | None, options: ReadOptions) -> Contents:
    import zarr

    node: Any = zarr.open(zarr.storage.LocalStore(path, read_only=True), mode="r")
    if isinstance(node, zarr.Group):
        arrays = {name: a for name, a in node.members(max_depth=None) if isinstance(a, zarr.Array)}
        key = choose_key(path, key, {name: array.shape for name, array in arrays.items()})
        node, path = arrays[key], path / key
    elif key is not None:
        raise InputError(f"{path} is a single zarr array and has no {key!r}. Leave the key out.")
    if math.prod(node.shape) * node.dtype.itemsize > _LARGE_BYTES:
        n_files = sum(p.is_file() and p.name not in (*ZARR_MARKERS, ".zattrs") for p in path.rglob("*"))
        _require_written(node, n_files * math.prod(node.shards or node.chunks), path)
    return Contents(SlicedArray(node, path))


def _require_written(array: Any, n_written: int, name: object) -> None:
    n_values = math.prod(array.shape)
    if n_written < _LEAST_WRITTEN_SHARE * n_values:
        raise InputError(
            f"The header of {name} describes shape {array.shape}, but at most {n_written:,} of those "
            f"{n_values:,} values were written. Finish writing it, or copy it again."
        )
