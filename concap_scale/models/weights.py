"""Recognises and reads the files that people save weights in. None runs code without --allow-pickle."""

import argparse
import json
import os
import pickle
import re
import tarfile
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from numbers import Integral
from pathlib import Path, PosixPath
from typing import Any, Literal, cast

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from concap_scale.errors import InputError
from concap_scale.models.failures import explaining_failures, list_some

# `torch.save` writes a zip archive, or before torch 1.6 a series of pickles, or in its first versions a tar archive.
FileKind = Literal["zip", "pickles", "tar", "safetensors", "script", "export", "lfs pointer", "foreign"]

_STEP_KEYS = ("global_step", "step", "iteration", "iter_num")
_LEGACY_MAGIC = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")  # It begins a series of pickles.
_UNREADABLE = (ValueError, OSError, EOFError, RuntimeError, zipfile.BadZipFile, safetensors.SafetensorError)

_HARMLESS_IN_METADATA = re.compile(
    r"torch\.distributed\.checkpoint\.(metadata|filesystem):(\w*(Metadata|Meta|Properties|Index|Info)|_MEM\w+)"
    r"|torch:(Size|bool|\w*(int|float|complex)\d\w*)|torch\.serialization:_get_layout|pathlib[.\w]*:\w*Path"
)


def recognise_file(path: Path) -> FileKind:
    """Return the format of a file, judged by its contents. A plain pickle or an ONNX graph is "foreign"."""
    with path.open("rb") as file:
        head = file.read(64)
    if head.startswith(b"PK"):
        return _recognise_zip(path)
    if _LEGACY_MAGIC in head:
        return "pickles"
    if head[8:9] == b"{":
        return "safetensors"
    with suppress(tarfile.TarError), tarfile.open(path, "r:") as archive:
        if "storages" in archive.getnames():
            return "tar"
    return "lfs pointer" if b"git-lfs" in head else "foreign"


def _recognise_zip(path: Path) -> FileKind:
    if not zipfile.is_zipfile(path):
        return "zip"  # It is cut short, and loading it will say so.
    with zipfile.ZipFile(path) as archive:
        members = {name.partition("/")[2] for name in archive.namelist()}
    if "archive_format" in members:
        return "export"
    if "constants.pkl" in members:
        return "script"
    return "zip" if "data.pkl" in members else "foreign"


def load_file(path: Path, *, allow_pickle: bool) -> object:
    """Return what a weights file, an index of shards or a distributed checkpoint holds."""
    if path.is_dir() or path.suffix == ".distcp":
        return _load_distributed(path if path.is_dir() else path.parent)
    if path.suffix == ".json":
        return _load_shards(path, allow_pickle=allow_pickle)
    kind = recognise_file(path)
    if kind == "safetensors":
        return safetensors.torch.load_file(path)
    if kind in ("lfs pointer", "foreign"):
        hint = "Check the path." if kind == "foreign" else "It is a Git LFS pointer: run `git lfs pull`."
        raise InputError(f"{path} is neither a safetensors file nor one written by torch.save. {hint}")
    if kind in ("script", "export"):
        found = "a TorchScript model" if kind == "script" else "an exported program"
        raise InputError(f"{path} is {found}, not weights. Give it as --model, with no --weights.")
    if kind == "tar" and not allow_pickle:
        raise InputError(
            f"{path} is in torch's first format, whose loading can run code. Add --allow-pickle if you trust it."
        )
    try:
        with torch.serialization.safe_globals(_plain_data_types()):
            return torch.load(path, map_location="cpu", weights_only=not allow_pickle, mmap=kind == "zip")
    except pickle.UnpicklingError as error:
        if allow_pickle:
            raise
        named = torch.serialization.get_unsafe_globals_in_checkpoint(path) if kind == "zip" else []
        raise InputError(
            f"{path} holds pickled Python objects ({list_some(sorted(named)) or 'of unknown types'}), and loading them "
            "can run code. Add --allow-pickle if you trust the file, or save only `model.state_dict()` and "
            "give it as --weights with a factory."
        ) from error
    except (AttributeError, ImportError) as error:
        raise InputError(
            f"{path} was pickled with code that cannot be imported here ({error}). Put that code on "
            "PYTHONPATH, or save `model.state_dict()` and give it as --weights with a factory."
        ) from error


def _plain_data_types() -> list:
    """Return the harmless types that scripts save beside the weights: their arguments, and scores from NumPy."""
    scalar: Any
    array: Any
    scalar, array = np.float64(0).__reduce__()[0], np.empty(0).__reduce__()[0]
    dtypes = {type(np.dtype(code)) for code in "?bBhHiIlLqQefd"}
    wanted = [argparse.Namespace, PosixPath, np.ndarray, np.dtype, scalar, array, *dtypes]
    wanted += [(maker, f"numpy.core.multiarray.{maker.__name__}") for maker in (scalar, array)]  # as NumPy 1 names them
    # `safe_globals` disallows its entries again on exit, so leave out those that the caller has already allowed.
    return [item for item in wanted if item not in torch.serialization.get_safe_globals()]


def _load_shards(index: Path, *, allow_pickle: bool) -> dict[str, Tensor]:
    listing = json.loads(index.read_bytes())
    if not isinstance(listing, dict) or "weight_map" not in listing:
        raise InputError(f"{index} is not an index of shards. Give the weights file, or its .index.json file.")
    state: dict[str, Tensor] = {}
    for name in sorted(set(listing["weight_map"].values())):
        shard = index.parent / name
        if not shard.is_file():
            raise InputError(f"{index} lists the shard {name}, which is not beside it. Copy every shard there.")
        state |= cast(dict[str, Tensor], load_file(shard, allow_pickle=allow_pickle))
    return state


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        if not _HARMLESS_IN_METADATA.fullmatch(f"{module}:{name}"):
            raise InputError(
                f"The checkpoint's metadata holds a {module}.{name}, and loading that could run code. If you trust "
                "it, make one file of it with `python -m torch.distributed.checkpoint.format_utils dcp_to_torch`."
            )
        return super().find_class(module, name)


def _load_distributed(folder: Path) -> dict[str, object]:
    """Return the tensors of a `torch.distributed.checkpoint`, nested as they were saved.

    Anything else in it is a pickle, and stays unread. Its reader is driven by hand, because `dcp.load` would unpickle
    the metadata unchecked, and warn of being in one process.
    """
    import torch.distributed.checkpoint as dcp

    if not (folder / ".metadata").is_file():
        raise InputError(
            f"The weights {folder} is a folder with no .metadata, so not a whole torch.distributed.checkpoint. "
            "Give a weights file."
        )
    with (folder / ".metadata").open("rb") as file:
        metadata = _MetadataUnpickler(file).load()
    tensors = {
        name: torch.empty(entry.size, dtype=entry.properties.dtype, device="cpu")
        for name, entry in metadata.state_dict_metadata.items()
        if isinstance(entry, dcp.TensorStorageMetadata)
    }
    advice = "Copy the .distcp file of every rank there."
    with explaining_failures(lambda error: f"Could not read {folder} ({error}). {advice}"):
        reader, planner = dcp.FileSystemReader(folder), dcp.DefaultLoadPlanner(flatten_state_dict=False)
        reader.set_up_storage_reader(metadata, is_coordinator=True)
        planner.set_up_planner(tensors, metadata, is_coordinator=True)
        reader.read_data(planner.create_local_plan(), planner).wait()
    nested: dict = {}
    for name, tensor in tensors.items():
        *path, last = (metadata.planner_data or {}).get(name, [name])
        part = nested
        for key in path:
            part = part.setdefault(key, {})
        part[last] = tensor
    return nested


def saved_step(path: str | os.PathLike[str]) -> int | None:
    """Return the step that a checkpoint records, or None if it has none or cannot be read without running code."""
    try:
        saved = load_file(Path(path), allow_pickle=False)
    except _UNREADABLE:  # Measuring the checkpoint will say what is wrong with it.
        return None
    if not isinstance(saved, Mapping):
        return None
    for key in _STEP_KEYS:
        step = saved.get(key)
        step = step.item() if isinstance(step, Tensor) and step.numel() == 1 else step
        if isinstance(step, Integral) and not isinstance(step, bool):
            return int(step)
    return None
