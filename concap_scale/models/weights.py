"""Reads weights files in the forms that people save them in."""

import argparse
import json
import os
import pickle
import tarfile
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from numbers import Integral
from pathlib import Path, PosixPath
from typing import Any, cast

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from concap_scale.errors import InputError
from concap_scale.remarks import note, refuse

_STEP_KEYS = ("global_step", "step", "iteration", "iter_num")
_LEGACY_MAGIC = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")  # It begins the files of torch before 1.6.
_UNREADABLE = (ValueError, OSError, EOFError, RuntimeError, zipfile.BadZipFile, safetensors.SafetensorError)
_MAX_LISTED = 8


def archive_members(path: Path) -> set[str]:
    """The names inside a torch archive, without its top folder. Empty for other files."""
    if not zipfile.is_zipfile(path):
        return set()
    with zipfile.ZipFile(path) as archive:
        return {name.partition("/")[2] for name in archive.namelist()}


def is_foreign(path: Path) -> bool:
    """Whether a file was written by another framework than torch, as a plain pickle or an ONNX graph is."""
    members, head = archive_members(path), _head(path)
    if members:
        return members.isdisjoint({"data.pkl", "archive_format"})
    return not (_is_from_torch(path) or _is_safetensors(head) or b"git-lfs" in head)


def _is_from_torch(path: Path) -> bool:
    """Whether the file has one of the three formats of `torch.save`: a zip archive, pickles, or at first a tar."""
    if _head(path).startswith(b"PK") or _LEGACY_MAGIC in _head(path):
        return True
    with suppress(tarfile.TarError), tarfile.open(path, "r:") as archive:
        return "storages" in archive.getnames()
    return False


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(64)


def _is_safetensors(head: bytes) -> bool:
    return head[8:9] == b"{" and not head.startswith(b"PK") and _LEGACY_MAGIC not in head


def load_file(path: Path, *, allow_pickle: bool) -> object:
    """What a weights file, an index of shards or a distributed checkpoint holds. Only `allow_pickle` runs code."""
    if path.is_dir() or path.suffix == ".distcp":
        from concap_scale.models.distributed_checkpoints import load_folder

        return load_folder(path if path.is_dir() else path.parent)
    if path.suffix == ".json":
        return _load_shards(path, allow_pickle=allow_pickle)
    head = _head(path)
    if _is_safetensors(head):
        return safetensors.torch.load_file(path)
    if not _is_from_torch(path):
        hint = "It is a Git LFS pointer: run `git lfs pull`." if b"git-lfs" in head else "Check the path."
        raise InputError(f"{path} is neither a safetensors file nor one written by torch.save. {hint}")
    if "constants.pkl" in archive_members(path):
        raise InputError(f"{path} is a TorchScript model, not weights. Give it as --model, with no --weights.")
    if not allow_pickle and not head.startswith(b"PK") and _LEGACY_MAGIC not in head:
        raise InputError(
            f"{path} is in torch's first format, whose loading can run code. Add --allow-pickle if you trust it."
        )
    try:
        with torch.serialization.safe_globals(_plain_data_types()):
            return torch.load(path, map_location="cpu", weights_only=not allow_pickle, mmap=head.startswith(b"PK"))
    except pickle.UnpicklingError as error:
        if allow_pickle:
            raise
        named = torch.serialization.get_unsafe_globals_in_checkpoint(path) if head.startswith(b"PK") else []
        raise InputError(
            f"{path} holds pickled Python objects ({some(sorted(named)) or 'of unknown types'}), and loading them "
            "can run code. Add --allow-pickle if you trust the file, or save only `model.state_dict()` and "
            "give it as --weights with a factory."
        ) from error
    except (AttributeError, ImportError) as error:
        raise InputError(
            f"{path} was pickled with code that cannot be imported here ({error}). Put that code on "
            "PYTHONPATH, or save `model.state_dict()` and give it as --weights with a factory."
        ) from error


def _plain_data_types() -> list:
    """The harmless types that training scripts save beside the weights: their arguments, and scores from NumPy."""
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


def saved_step(path: str | os.PathLike[str]) -> int | None:
    """The global step that a checkpoint records, or None if it has none or cannot be read without running code."""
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


def state_left_out(names: Sequence[str], layers: Sequence[str], advice: str, count: int | None = None) -> None:
    """Records the saved tensors that the model does not use, and refuses if some of them are `layers`."""
    if names:
        note(f"Tensors in the weights that the model does not use ({count or len(names):,}): {some(names)}.")
    if layers:
        refuse(
            "unused_weights",
            f"The weights hold {some(layers)}, which the model has no place for, so it is a smaller network than the "
            f"one that was saved. {advice}",
        )


def some(names: Iterable[object]) -> str:
    texts = list(map(str, names))
    rest = len(texts) - _MAX_LISTED
    return ", ".join(texts[:_MAX_LISTED]) + (f" and {rest} more" if rest > 0 else "")
