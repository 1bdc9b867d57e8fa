"""Reads weights files in the forms that people save them in."""

import argparse
import json
import os
import pickle
import re
import zipfile
from collections.abc import Mapping
from numbers import Integral
from pathlib import Path, PosixPath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from concap_scale.errors import InputError

_STEP_KEYS = ("global_step", "step", "iteration", "iter_num")


def archive_members(path: Path) -> set[str]:
    """The names inside a torch archive, without its top folder. Empty for other files."""
    if not zipfile.is_zipfile(path):
        return set()
    with zipfile.ZipFile(path) as archive:
        return {name.partition("/")[2] for name in archive.namelist()}


def load_file(path: Path, *, allow_pickle: bool) -> Any:
    """What a safetensors or `torch.save` file holds, or an index of them. Runs no code without `allow_pickle`."""
    if path.suffix == ".json":
        return _load_shards(path, allow_pickle=allow_pickle)
    with path.open("rb") as file:
        head = file.read(64)
    if head[8:9] == b"{" and not head.startswith((b"PK", b"\x80\x02\x8a")):
        from safetensors.torch import load

        return load(path.read_bytes())
    if not head.startswith((b"PK", b"\x80")):
        hint = "It is a Git LFS pointer: run `git lfs pull`." if b"git-lfs" in head else "Check the path."
        raise InputError(f"{path} is neither a safetensors file nor one written by torch.save. {hint}")
    if "constants.pkl" in archive_members(path):
        raise InputError(f"{path} is a TorchScript model, not weights. Give it as --model, with no --weights.")
    try:
        with torch.serialization.safe_globals(_plain_data_types()):
            return torch.load(path, map_location="cpu", weights_only=not allow_pickle)
    except pickle.UnpicklingError as error:
        if allow_pickle:
            raise
        named = re.search(r"GLOBAL (\S+)", str(error))
        raise InputError(
            f"{path} holds pickled Python objects{f' such as {named[1]}' if named else ''}, and loading them "
            "can run code. Add --allow-pickle if you trust the file, or save only `model.state_dict()` and "
            "give it as --weights with a factory."
        ) from error
    except (AttributeError, ImportError) as error:
        raise InputError(
            f"{path} was pickled with code that cannot be imported here ({error}). Put that code on "
            "PYTHONPATH, or save `model.state_dict()` and give it as --weights with a factory."
        ) from error


def _plain_data_types() -> list[Any]:
    """The harmless types that training scripts save beside the weights: their arguments, and scores from NumPy."""
    scalar, array = np.float64(0).__reduce__()[0], np.empty(0).__reduce__()[0]
    dtypes = {type(np.dtype(code)) for code in "?bBhHiIlLqQefd"}
    wanted = [argparse.Namespace, PosixPath, np.ndarray, np.dtype, scalar, array, *dtypes]
    # `safe_globals` disallows its entries again on exit, so leave out those that the caller has already allowed.
    return [item for item in wanted if item not in torch.serialization.get_safe_globals()]


def _load_shards(index: Path, *, allow_pickle: bool) -> dict[str, Any]:
    listing = json.loads(index.read_bytes())
    if not isinstance(listing, dict) or "weight_map" not in listing:
        raise InputError(f"{index} is not an index of shards. Give the weights file, or its .index.json file.")
    state: dict[str, Any] = {}
    for name in sorted(set(listing["weight_map"].values())):
        if not (shard := index.parent / name).is_file():
            raise InputError(f"{index} lists the shard {name}, which is not beside it. Copy every shard there.")
        state |= load_file(shard, allow_pickle=allow_pickle)
    return state


def saved_step(path: str | os.PathLike[str]) -> int | None:
    """The global step that a checkpoint records, or None if it has none or cannot be read without running code."""
    try:
        saved = load_file(Path(path), allow_pickle=False)
    except Exception:  # Measuring the checkpoint will say what is wrong with it.
        return None
    for key in _STEP_KEYS if isinstance(saved, Mapping) else ():
        step = saved.get(key)
        step = step.item() if isinstance(step, Tensor) and step.numel() == 1 else step
        if isinstance(step, Integral) and not isinstance(step, bool):
            return int(step)
    return None
