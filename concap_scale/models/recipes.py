"""The ways to make the same module again, in any thread or process."""

import copy
import io
import pickle
import threading
import uuid
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from concap_scale.errors import InputError
from concap_scale.factories import seeded
from concap_scale.models.network import as_logits

# A recipe takes a device and returns a private module on it, frozen and in eval mode.
Recipe = Callable[[str], nn.Module]

_LOAD_LOCK = threading.Lock()


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Parameters, buffers, and tensors kept as plain attributes."""
    found: dict[str, Tensor] = dict(module.named_parameters()) | dict(module.named_buffers())
    for prefix, part in module.named_modules():
        attributes = {key: value for key, value in vars(part).items() if isinstance(value, Tensor)}
        found |= {f"{prefix}.{key}".lstrip("."): value for key, value in attributes.items()}
    return found


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside any wrappers from DataParallel and torch.compile."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    inner = module._modules.get("_orig_mod") if not isinstance(module, torch.jit.ScriptModule) else None
    return module if inner is None else unwrapped(inner)


def freeze(module: nn.Module, device: str) -> nn.Module:
    """Changes `module` to float32 on `device`, in eval mode, with no gradients for the weights."""
    for name, tensor in named_tensors(module).items():
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise InputError(f"The model's {name} has no values yet. Give --weights, or run the model once.")
    module.float().to(device)
    with suppress(NotImplementedError):  # an exported graph has its mode built in
        module.eval()
    for part in module.modules():
        for key, value in vars(part).items():
            if isinstance(value, Tensor):
                dtype = torch.float32 if value.is_floating_point() else value.dtype
                vars(part)[key] = value.detach().to(device, dtype)
    for parameter in module.parameters():
        parameter.requires_grad_(False)
    for part in [part for part in module.modules() if parametrize.is_parametrized(part)]:
        _bake_parametrizations(part)
    return module


def _bake_parametrizations(part: Any) -> None:
    """Replaces parametrized weights by their values, because a parametrized module cannot be pickled.

    Torch's own `remove_parametrizations` would edit a class that the caller's module shares with its copies.
    """
    values = {name: getattr(part, name).detach() for name in part.parametrizations}
    part.__class__ = parametrize.type_before_parametrizations(part)
    del part.parametrizations
    for name, value in values.items():
        part.register_parameter(name, nn.Parameter(value, requires_grad=False))


def private_copy(module: nn.Module) -> nn.Module:
    # deepcopy refuses tensors with a history, which weight_norm and cached activations leave on a module.
    memo: dict[int, Any] = {id(t): t.detach().clone() for t in named_tensors(module).values() if not t.is_leaf}
    try:
        return copy.deepcopy(module, memo)
    except Exception as error:
        raise InputError(
            f"The model cannot be copied ({type(error).__name__}: {error}), and each worker needs its own. "
            "Give a function that builds it instead."
        ) from error


def call_factory(factory: Callable[[], Any], seed: int = 0) -> nn.Module:
    with seeded(seed):
        made = factory()
    if not isinstance(made, nn.Module):
        raise InputError(f"The factory returned a {type(made).__name__}. Have it return a torch.nn.Module.")
    return unwrapped(made)


def copy_of_result(factory: Callable[[], Any]) -> nn.Module:
    return private_copy(unwrapped(factory()))


class _Shared:
    """An object that travels by cloudpickle, but is itself again when unpickled in its own process.

    Unpickling a class of `__main__` where it was defined would replace the methods of the user's class.
    """

    _live: ClassVar["weakref.WeakValueDictionary[str, _Shared]"] = weakref.WeakValueDictionary()

    def __init__(self, value: Any, token: str | None = None) -> None:
        self.value = value
        self._token = token or uuid.uuid4().hex
        self._live[self._token] = self

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle

        try:
            return _Shared._restore, (self._token, cloudpickle.dumps(self.value))
        except Exception as error:
            raise InputError(
                f"The model cannot be sent to workers ({type(error).__name__}: {error}). "
                "Give it as file.py:factory instead."
            ) from error

    @staticmethod
    def _restore(token: str, pickled: bytes) -> "_Shared":
        return _Shared._live.get(token) or _Shared(pickle.loads(pickled), token)


class FromModule:
    """Makes copies of a frozen module, which is itself a private copy of the user's."""

    def __init__(self, module: nn.Module) -> None:
        self._module = _Shared(module)

    def __call__(self, device: str) -> nn.Module:
        return freeze(private_copy(self._module.value), device)


class FromFactory:
    """Calls the factory again, then overwrites the new module's weights with those of `module`."""

    def __init__(self, factory: Callable[[], Any], module: nn.Module) -> None:
        self._factory = _Shared(factory)
        self._values = _Shared({name: tensor.detach() for name, tensor in named_tensors(module).items()})

    def __call__(self, device: str) -> nn.Module:
        module, values = call_factory(self._factory.value), self._values.value
        for name, tensor in named_tensors(module).items():
            if nn.parameter.is_lazy(tensor) and name in values:
                tensor.materialize(values[name].shape)
        tensors = named_tensors(freeze(module, "cpu"))
        if {k: t.shape for k, t in tensors.items()} != {k: t.shape for k, t in values.items()}:
            raise InputError(
                "The factory now builds another network than when the run began. "
                "Have it build the same one on every call and on every node."
            )
        for name, tensor in tensors.items():
            tensor.detach().copy_(values[name])
        return freeze(module, device)


@dataclass(frozen=True)
class FromTorchScript:
    archive: bytes

    def __call__(self, device: str) -> nn.Module:
        with _LOAD_LOCK:
            return freeze(torch.jit.load(io.BytesIO(self.archive), map_location=device), device)


@dataclass(frozen=True)
class FromExport:
    archive: bytes

    def __call__(self, device: str) -> nn.Module:
        from torch.export.passes import move_to_device_pass

        with _LOAD_LOCK:
            program = move_to_device_pass(torch.export.load(io.BytesIO(self.archive)), device)
            module = freeze(program.module(), device)
        names = program.graph_signature.user_inputs
        if len(names) != 1:
            raise InputError(f"The exported model takes {len(names)} inputs. Export it with one tensor of points.")
        example = next(node.meta["val"] for node in program.graph.nodes if node.name == names[0])
        return _FixedBatch(module, example.shape[0]) if isinstance(example.shape[0], int) else module


class _FixedBatch(nn.Module):
    """Runs a graph that was exported for one batch size on any, in padded pieces."""

    def __init__(self, exported: nn.Module, size: int) -> None:
        super().__init__()
        self.exported, self.size = exported, size

    def forward(self, x: Tensor) -> Tensor:
        padding = x[-1:].detach().expand(-len(x) % self.size, *x.shape[1:])
        pieces = torch.cat([x, padding]).split(self.size)
        return torch.cat([as_logits(self.exported(piece.clone()), self.size) for piece in pieces])[: len(x)]
