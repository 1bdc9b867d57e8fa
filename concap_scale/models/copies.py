"""Copies the caller's module, and proves that the copy runs without it."""

import copy
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from concap_scale.errors import InputError


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Parameters, buffers, and tensors kept as plain attributes."""
    found: dict[str, Tensor] = dict(module.named_parameters()) | dict(module.named_buffers())
    for prefix, part in module.named_modules():
        attributes = {key: value for key, value in vars(part).items() if isinstance(value, Tensor)}
        found |= {f"{prefix}.{key}".lstrip("."): value for key, value in attributes.items()}
    return found


def address(tensor: Tensor) -> int:
    """Where a tensor's storage is, which its views share. It is 0 for a tensor that has none."""
    if nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided:
        return 0
    try:
        return tensor.untyped_storage().data_ptr()
    except RuntimeError:  # Tensors inside torch.func transforms, and some subclasses, only wrap another.
        return 0


def private_copy(module: nn.Module) -> nn.Module:
    """A deep copy, in which lambdas and hooks that captured parts of `module` refer to the parts of the copy."""
    reached = list(_reachable(module))
    # deepcopy refuses tensors with a history, which weight_norm and cached activations leave on a module.
    memo: dict[int, Any] = {id(t): t.detach().clone() for t in reached if isinstance(t, Tensor) and not t.is_leaf}
    # deepcopy never copies a function, so each closure is given a twin, whose cells are filled afterwards.
    closures = [value for value in reached if isinstance(value, FunctionType) and _contents(value)]
    cells = {id(cell): CellType() for function in closures for cell in function.__closure__ or ()}
    for function in closures:
        closure = tuple(cells[id(cell)] for cell in function.__closure__ or ())
        memo[id(function)] = FunctionType(function.__code__, function.__globals__, function.__name__, None, closure)
    try:
        with torch.no_grad():  # The copy of a TorchScript layer's weights would otherwise keep a link to the original.
            copied = copy.deepcopy(module, memo)
            for function in closures:
                _fill(memo[id(function)], function, memo)
    except Exception as error:
        raise InputError(
            f"The model cannot be copied ({type(error).__name__}: {error}), and each worker needs its own. "
            "Give a function that builds it instead."
        ) from error
    return copied


def _contents(value: Any) -> list[Any]:
    """What a module, container or function holds directly."""
    if isinstance(value, FunctionType):
        held = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # A cell is empty until its variable is assigned.
                held.append(cell.cell_contents)
        return held
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__self__]
    if isinstance(value, nn.Module | dict):
        return list((value if isinstance(value, dict) else vars(value)).values())
    return list(value) if isinstance(value, list | tuple) else []


def _reachable(root: Any) -> Iterator[Any]:
    seen, pending = set(), [root]
    while pending:
        if id(value := pending.pop()) not in seen:
            seen.add(id(value))
            pending += _contents(value)
            yield value


def _fill(twin: FunctionType, function: FunctionType, memo: dict[int, Any]) -> None:
    """Gives `twin` copies of the modules and tensors that `function` captured. Anything else stays shared."""

    def own(value: Any) -> Any:
        of_model = id(value) in memo or any(isinstance(held, nn.Module | Tensor) for held in _reachable(value))
        return copy.deepcopy(value, memo) if of_model else value

    vars(twin).update({key: memo.get(id(value), value) for key, value in vars(function).items()})
    twin.__defaults__ = tuple(map(own, function.__defaults__ or ())) or None
    twin.__kwdefaults__ = {key: own(value) for key, value in (function.__kwdefaults__ or {}).items()} or None
    for new, old in zip(twin.__closure__ or (), function.__closure__ or (), strict=True):
        with suppress(ValueError):
            new.cell_contents = own(old.cell_contents)


class Originals:
    """The caller's tensors, which no copy may touch. They are held weakly, and do not travel to other processes."""

    def __init__(self, module: nn.Module | None = None) -> None:
        self._tensors = {} if module is None else {k: weakref.ref(t) for k, t in named_tensors(module).items()}

    def __reduce__(self) -> tuple[Any, ...]:
        return Originals, ()

    def guarded(self) -> TorchFunctionMode:
        """A context that refuses, before it runs, any operation on these tensors or that updates statistics."""
        alive = {name: tensor for name, held in self._tensors.items() if (tensor := held()) is not None}
        return _Guard({address(tensor): name for name, tensor in alive.items() if address(tensor)})


class _Guard(TorchFunctionMode):
    def __init__(self, names: dict[int, str]) -> None:
        self._names = names

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Iterable[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        args, kwargs = tuple(args), kwargs or {}
        for value in (*args, *kwargs.values()):
            for tensor in value if isinstance(value, list | tuple) else [value]:
                if isinstance(tensor, Tensor) and (name := self._names.get(address(tensor))):
                    raise InputError(
                        f"A copy of the model still uses the original's {name}, through a global variable or another "
                        "reference that cannot be copied. It would ignore the given weights and could change your "
                        "model. Have `forward` reach its layers through `self`, or give a function that builds it anew."
                    )
        if func is nn.functional.batch_norm and kwargs.get("training") and args[1] is not None:
            raise InputError(
                "The model runs a BatchNorm in training mode, so samples interact and its statistics would change. "
                "Make that layer an attribute of the model, so that `eval()` reaches it."
            )
        return func(*args, **kwargs)
