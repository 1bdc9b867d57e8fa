"""Finds the logits in what a model returns, and the names of its classes."""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from concap_scale.errors import InputError, whole_number
from concap_scale.models.failures import list_some
from concap_scale.remarks import refuse_at_once


def _members(value: Any) -> dict[Any, object]:
    """Return what a tuple, a list, a mapping or a record holds, by position or by name."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple | list):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return {"logits": value.logits} if hasattr(value, "logits") else {}


def find_float_tensors(value: object, key: str = "") -> dict[str, Tensor]:
    """Return every floating tensor in what a module returns, by its dotted key. A lone tensor has the empty key."""
    if isinstance(value, Tensor):
        return {key: value} if value.is_floating_point() else {}
    found: dict[str, Tensor] = {}
    for name, member in _members(value).items():
        found |= find_float_tensors(member, f"{key}.{name}" if key else str(name))
    return found


def replace_tensors(value: Any, tensors: Mapping[str, Tensor], key: str = "") -> Any:
    """Return a copy of what a module returns, with `tensors` in the places that their keys name."""
    if isinstance(value, Tensor) or not _members(value):
        return tensors.get(key, value)
    members = {
        name: replace_tensors(old, tensors, f"{key}.{name}" if key else str(name))
        for name, old in _members(value).items()
    }
    if isinstance(value, tuple | list):
        return type(value)(*members.values()) if hasattr(value, "_fields") else type(value)(members.values())
    changed = copy.copy(value)
    for name, member in members.items():
        if isinstance(value, Mapping):
            changed[name] = member
        else:
            object.__setattr__(changed, name, member)  # The record may be frozen.
    return changed


def _has_a_row_each(tensor: Tensor, n_rows: int) -> bool:
    """Whether the tensor has the shape of logits. A squeeze() drops the axis of a single output or a single sample."""
    is_batched = tensor.shape[:1] == (n_rows,) or (n_rows == 1 and tensor.ndim <= 1)
    return is_batched and tensor.numel() > 0 and sum(n > 1 for n in tensor.shape[1:]) <= 1


def _possible_keys(tensors: Mapping[str, Tensor], n_rows: int) -> list[str]:
    """Return the keys under which the logits may be, the likeliest first.

    A name such as `logits` settles it. Otherwise they are any tensor of their shape, or the first tensor, whose shape
    may only be wrong.
    """
    named = [key for key in tensors if key.rpartition(".")[2] == "logits"]
    if named:
        return ["logits"] if "logits" in named else named
    usual = [key for key in tensors if key in ("out", "output")]
    if usual:
        return usual + [key for key in tensors if "logit" in key]
    shaped = [key for key, tensor in tensors.items() if _has_a_row_each(tensor, n_rows)]
    first = [key for key, tensor in tensors.items() if tensor.ndim][:1]
    return list(dict.fromkeys([*shaped, *first])) or list(tensors)


def _list_shapes(tensors: Mapping[str, Tensor]) -> str:
    return list_some(f"{key} of shape {tuple(tensor.shape[1:])}" for key, tensor in tensors.items())


def find_logits(output: object, n_rows: int, given: str | None) -> str | None:
    """Return the key of the logits in a model's output, from `given` if there is one. Refuse if several could be."""
    tensors = find_float_tensors(output)
    if given is None:
        keys = _possible_keys(tensors, n_rows)
        if len(keys) > 1:
            shapes = _list_shapes({key: tensors[key] for key in keys})
            refuse_at_once(
                "several_outputs",
                f"The model returns several tensors for each sample: {shapes}. "
                f"Say which holds the logits with --output-key, or else it is {keys[0]}.",
            )
        return keys[0] if keys else None
    names = list(map(str, _members(output)))
    by_position = {str(position): name for at, name in enumerate(names) for position in (at, at - len(names))}
    key = given if given in tensors else by_position.get(given)
    if key not in tensors:
        found = (
            "one tensor. Leave it out" if isinstance(output, Tensor) else f"{_list_shapes(tensors)}. Give one of those"
        )
        raise InputError(f"--output-key is {given!r}, but the model returns {found}.")
    return key


def as_logits(output: object, n_rows: int, key: str | None = None) -> Tensor:
    """Return the (B, U) logits in a model's output: those under `key`, or else the likeliest."""
    tensors = find_float_tensors(output)
    if not tensors:
        found = f"{output.dtype} values" if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise InputError(f"The model returns {found}. Have it return a tensor of logits, not classes.")
    logits = tensors[_possible_keys(tensors, n_rows)[0] if key is None else key]
    if not _has_a_row_each(logits, n_rows):
        raise InputError(
            f"The model returns shape {tuple(logits.shape)} for {n_rows} samples; expected ({n_rows}, outputs). Check "
            "--input-shape, and that the data gives samples and not batches, or wrap the model so that it returns one "
            "row of logits per sample."
        )
    return logits.reshape(n_rows, -1).float()


def checked_outputs(outputs: Sequence[int] | Tensor) -> tuple[int, ...]:
    listed = outputs.tolist() if isinstance(outputs, Tensor) else outputs
    chosen = tuple(whole_number(output, "--outputs", 0) for output in listed)
    if not chosen or len(set(chosen)) < len(chosen):
        raise InputError(f"--outputs takes distinct class numbers, such as 0,217,482, not {list(chosen)}.")
    return chosen


def class_names(module: nn.Module) -> list[str]:
    """Return the names in the model's `config.id2label`, `class_names` or `classes`, without placeholders."""
    labels = getattr(getattr(module, "config", None), "id2label", None)
    configured = [labels.get(n, n) for n in range(len(labels))] if isinstance(labels, Mapping) else None
    for names in (configured, getattr(module, "class_names", None), getattr(module, "classes", None)):
        if isinstance(names, list | tuple) and any(name != f"LABEL_{n}" for n, name in enumerate(names)):
            return [str(name) for name in names]
    return []
