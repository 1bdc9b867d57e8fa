"""Reads weights files in the forms that people save them in, and loads them into a module."""

import argparse
import pickle
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from concap_scale.errors import InputError

_NESTS = ("state_dict", "model_state_dict", "model", "model_state", "net", "network", "module", "weights")
_WRAPPERS = ("module", "_orig_mod")
_MAX_LISTED = 5


def archive_members(path: Path) -> set[str]:
    """The names inside a torch archive, without its top folder. Empty for other files."""
    if not zipfile.is_zipfile(path):
        return set()
    with zipfile.ZipFile(path) as archive:
        return {name.partition("/")[2] for name in archive.namelist()}


def load_file(path: Path, *, allow_pickle: bool) -> Any:
    """What a safetensors or `torch.save` file holds. Runs no code from it without `allow_pickle`."""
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
    wanted = [argparse.Namespace, np.ndarray, np.dtype, scalar, array, *dtypes]
    # `safe_globals` disallows its entries again on exit, so leave out those that the caller has already allowed.
    return [item for item in wanted if item not in torch.serialization.get_safe_globals()]


def load_weights(module: nn.Module, saved: Any, name: object) -> None:
    """Sets every weight of `module` from `saved`, or refuses."""
    expected = module.state_dict(keep_vars=True)
    state = _renamed(_find_state(saved, name), expected)
    # Safetensors stores a tied weight under only one of its names.
    tied = {id(expected[key]): value for key, value in state.items() if key in expected}
    state |= {key: tied[id(value)] for key, value in expected.items() if key not in state and id(value) in tied}
    try:
        missing, unexpected = module.load_state_dict(state, strict=False)
    except RuntimeError as error:
        lines = [line.strip() for line in str(error).splitlines()[1:]] or [str(error)]
        raise InputError(
            f"The weights in {name} do not fit the model: {lines[0]} Have the factory build the network "
            "with the sizes that it was trained with."
        ) from error
    if missing or unexpected:
        faults = [f"{what} {_some(keys)}" for what, keys in (("lack", missing), ("add", unexpected)) if keys]
        raise InputError(
            f"The weights in {name} do not fit the model: they {' and '.join(faults)}. "
            "Have the factory build the network that they were saved from."
        )


def _find_state(saved: Any, name: object) -> Mapping[str, Any]:
    if isinstance(saved, nn.Module):
        return saved.state_dict()
    if not isinstance(saved, Mapping):
        raise InputError(f"{name} holds a {type(saved).__name__}. Expected a state dict.")
    nested = [key for key, value in saved.items() if _holds_weights(value)]
    if known := [key for key in _NESTS if key in nested]:
        return _find_state(saved[known[0]], name)
    if len(nested) == 1:
        return _find_state(saved[nested[0]], name)
    if not nested and any(isinstance(value, Tensor) for value in saved.values()):
        return saved
    problem = f"several state dicts: {_some(nested)}" if nested else f"no state dict, only {_some(list(saved))}"
    raise InputError(f"{name} holds {problem}. Save the one to measure alone or under 'state_dict'.")


def _holds_weights(value: Any) -> bool:
    if not isinstance(value, Mapping):
        return isinstance(value, nn.Module)
    return any(isinstance(item, Tensor) or (key in _NESTS and _holds_weights(item)) for key, item in value.items())


def _renamed(state: Mapping[str, Any], expected: Mapping[str, Any]) -> dict[str, Any]:
    """Undoes DataParallel and torch.compile, at any depth, and a trainer's prefix such as `model.`."""

    def bare(key: str) -> str:
        return ".".join(part for part in str(key).split(".") if part not in _WRAPPERS)

    names = {bare(key): key for key in expected}
    found = {bare(key): value for key, value in state.items()}
    if state.keys() == expected.keys() or len(names) < len(expected) or len(found) < len(state):
        return dict(state)
    prefixes = {key.partition(".")[0] for key in found}
    if len(prefixes) == 1 and names.keys().isdisjoint(found):
        inner = {key.partition(".")[2]: value for key, value in found.items()}
        found = inner if inner.keys() <= names.keys() else found
    return {names.get(key, key): value for key, value in found.items()}


def _some(keys: list[Any]) -> str:
    rest = len(keys) - _MAX_LISTED
    return ", ".join(map(str, keys[:_MAX_LISTED])) + (f" and {rest} more" if rest > 0 else "")
