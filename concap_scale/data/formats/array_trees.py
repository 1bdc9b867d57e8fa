"""Trees of named arrays: HDF5, zarr and MATLAB, whose newest format is HDF5."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from concap_scale.data.arrays import SlicedArray, is_a
from concap_scale.data.blocks import Dataset, read_blocks
from concap_scale.data.contents import Contents, ReadOptions, Selection, account_for
from concap_scale.data.named import TARGET_KEYS, open_members
from concap_scale.errors import InputError
from concap_scale.remarks import note, refuse

if TYPE_CHECKING:
    import h5py
    import zarr

ZARR_MARKERS = ("zarr.json", ".zarray", ".zgroup")

# An array that is this large, and this empty, is refused without being read.
_LARGE_BYTES = 1 << 30
_LEAST_WRITTEN_SHARE = 1e-3


def open_hdf5(path: Path, key: str | None, options: ReadOptions) -> Contents:
    import h5py

    file = options.stack.enter_context(h5py.File(path, "r"))
    if any(_is_matlab_variable(file.get(name)) for name in file):
        return _open_matlab_hdf5(file, path, key, options)
    names: list[str] = []
    file.visit(names.append)
    if key:
        names.append(key.strip("/"))  # It may be a link, which is not visited.
    arrays = {name: file[name] for name in names if isinstance(file.get(name or "/"), h5py.Dataset)}
    return open_members(path, key, arrays, lambda name: open_chunked(arrays[name], f"{path}:/{name}", options), options)


def open_zarr(path: Path, key: str | None, options: ReadOptions) -> Contents:
    import zarr

    node = zarr.open(zarr.storage.LocalStore(path, read_only=True), mode="r")
    if isinstance(node, zarr.Group):
        members = sorted(reopen_group(node).members(max_depth=None))
        arrays = {name: member for name, member in members if isinstance(member, zarr.Array)}
        return open_members(path, key, arrays, lambda name: open_chunked(arrays[name], path / name, options), options)
    if key is not None:
        raise InputError(f"{path} is a single zarr array and has no {key!r}. Leave the key out.")
    return Contents(open_chunked(node, path, options))


def reopen_group(group: "zarr.Group") -> "zarr.Group":
    """Open the group without its consolidated metadata, which does not follow an array that has grown since."""
    import zarr

    return zarr.open_group(group.store, path=group.path, mode="r", use_consolidated=False)


def is_chunked(value: object) -> bool:
    return is_a(value, "h5py", "Dataset") or is_a(value, "zarr", "Array")


def _count_chunks(array: Any) -> tuple[int | None, int]:
    """Count the files or chunks that the array has, if that can be known, and those that it should have."""
    chunk = getattr(array, "shards", None) or array.chunks or array.shape
    n_chunks = math.prod(-(-length // max(1, step)) for length, step in zip(array.shape, chunk, strict=True))
    if is_a(array, "h5py", "Dataset"):
        if array.is_virtual or array.external or not array.size:
            return n_chunks, n_chunks
        return array.id.get_num_chunks() if array.chunks else int(array.id.get_storage_size() > 0), n_chunks
    if not is_a(array.store, "zarr.storage", "LocalStore"):
        return None, n_chunks
    files = Path(array.store.root, array.path).rglob("*")
    return sum(p.is_file() and p.name[0] != "." and p.name not in ZARR_MARKERS for p in files), n_chunks


def _find_blank_band(dataset: Dataset, fill: object, height: int, n_rows: int) -> int | None:
    """Return the first row of the first band of `height` rows that holds nothing but the fill value."""
    is_blank = np.zeros(n_rows, bool)
    for start, block in read_blocks(dataset):
        if start >= n_rows:
            break
        is_blank[start : start + len(block)] = (block == fill).reshape(len(block), -1).all(axis=1)[: n_rows - start]
    return next((start for start in range(0, n_rows, height) if is_blank[start : start + height].all()), None)


def open_chunked(array: Any, name: object, options: ReadOptions) -> Dataset:
    """Open an array of HDF5 or zarr, and refuse it if parts were never written, since they read as the fill value.

    Zarr also leaves out a chunk that holds only zeros, as those of targets, masks and label matrices often do.
    """
    dataset = SlicedArray(array, name)
    if not dataset.shape or not math.prod(dataset.shape):
        return dataset
    n_written, n_chunks = _count_chunks(array)
    lacks_chunks = n_written is not None and n_written < n_chunks
    found = f"{n_written or 0:,} of its {n_chunks:,} chunks were written"
    if lacks_chunks and array.nbytes > _LARGE_BYTES and (n_written or 0) < _LEAST_WRITTEN_SHARE * n_chunks:
        raise InputError(
            f"The header of {name} describes shape {array.shape}, but only {found}. Write or copy it again."
        )
    is_zarr, own_name = is_a(array, "zarr", "Array"), array.name.rpartition("/")[2].lower()
    may_be_zeros = options.for_targets or own_name in (*TARGET_KEYS, "token_type_ids") or "mask" in own_name
    advice = "Write or copy it again, or take the rows that it has with --limit."
    if lacks_chunks and options.selection.limit is None and (not is_zarr or (options.for_points and not may_be_zeros)):
        refuse("missing_parts", f"In {name}, only {found}, and the others would read as the fill value. {advice}")
        return dataset
    if (lacks_chunks or n_written is None or getattr(array, "shards", None)) and not may_be_zeros:
        # The count cannot show which rows lack a chunk, or what a shard lacks, so the rows that are needed are read.
        fill = (array.fill_value or 0) if is_zarr else array.fillvalue
        n_rows = Selection(options.selection.limit).count(dataset.shape[0])
        blank = _find_blank_band(dataset, fill, (array.chunks or array.shape)[0], n_rows)
        if blank is not None:
            refuse("missing_parts", f"In {name}, the chunks that begin at row {blank:,} were not written. {advice}")
    if lacks_chunks:
        note(f"In {name}, {found}. The others read as the fill value.")
    return dataset


def open_matlab(path: Path, key: str | None, options: ReadOptions) -> Contents:
    """Open a MATLAB file of version 4 to 7. SciPy reads each variable whole."""
    from scipy.io import loadmat, whosmat

    arrays = {}

    def visit(name: str, value: np.ndarray) -> None:
        if value.dtype.names and value.size == 1:  # The fields of a struct are named as in a path.
            for field in value.dtype.names:
                visit(f"{name}/{field}", value[field].item())
        elif value.dtype.kind in "biufc":
            arrays[name] = value

    wanted = (key or "").strip("/").partition("/")[0]
    variables = [name for name, _, _ in whosmat(path)]
    for name, value in loadmat(path, variable_names=[wanted] if wanted in variables else None).items():
        if not name.startswith("__"):
            visit(name, value)
    return _open_variables(arrays, variables, path, key, options)


def _is_matlab_variable(node: "h5py.HLObject | None") -> bool:
    return node is not None and "MATLAB_class" in node.attrs


def _open_matlab_hdf5(file: "h5py.File", path: Path, key: str | None, options: ReadOptions) -> Contents:
    """Open a MATLAB file of version 7.3, with each array in the shape that MATLAB shows."""
    arrays = {}

    def visit(name: str, node: "h5py.HLObject") -> None:
        if name.startswith("#") or not _is_matlab_variable(node) or "MATLAB_empty" in node.attrs:
            return
        is_text_or_cell = np.bytes_(node.attrs["MATLAB_class"]) in (b"char", b"cell")
        if "MATLAB_sparse" in node.attrs:
            arrays[name] = _read_sparse(node)
        elif hasattr(node, "shape") and not is_text_or_cell and "MATLAB_object_decode" not in node.attrs:
            arrays[name] = _Transposed(node)

    file.visititems(visit)
    return _open_variables(arrays, [name for name in file if not name.startswith("#")], path, key, options)


def _read_sparse(group: "h5py.Group") -> Any:
    from scipy.sparse import csc_array

    shape = int(group.attrs["MATLAB_sparse"]), len(group["jc"]) - 1
    if "data" not in group:
        return csc_array(shape)
    return csc_array((group["data"][:], group["ir"][:].astype(np.int64), group["jc"][:].astype(np.int64)), shape)


class _Transposed:
    """An array of HDF5 with its axes reversed, as MATLAB stores it."""

    def __init__(self, array: "h5py.Dataset") -> None:
        self._array, self.shape, self.dtype = array, array.shape[::-1], array.dtype

    def __getitem__(self, rows: slice) -> np.ndarray:
        return self._array[..., rows].T


def _open_variables(
    arrays: dict[str, Any], variables: list[str], path: Path, key: str | None, options: ReadOptions
) -> Contents:
    def open_member(name: str) -> Dataset:
        array = SlicedArray(arrays[name], f"{path}:{name}")
        are_targets = options.for_targets or (options.for_points and name.rpartition("/")[2].lower() in TARGET_KEYS)
        # MATLAB has no arrays of one axis, so targets are as often a row as a column.
        return SlicedArray(array.read(0, 1).ravel()) if are_targets and array.shape[0] == 1 else array

    if options.for_points:
        account_for(variables, {name.partition("/")[0] for name in arrays}, "variable", f"the data from {path}")
    return open_members(path, key, arrays, open_member, options)
