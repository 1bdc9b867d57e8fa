"""The ways to make the same module again, in any thread or process."""

import io
import pickle
import sys
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import cloudpickle
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from concap_scale.borrowed import seeded
from concap_scale.errors import InputError
from concap_scale.kernels import LARGE_MODEL_BYTES
from concap_scale.models.copies import address, is_weight, loose_tensors, named_tensors, parameter_bytes, private_copy
from concap_scale.models.outputs import float_tensors, not_a_network, with_tensors
from concap_scale.models.scripts import LOAD_LOCK
from concap_scale.models.state_dicts import give_storage
from concap_scale.torch_settings import full_precision

# A recipe takes a device and returns a private module on it, frozen and in eval mode.
Recipe = Callable[[str], nn.Module]


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside any wrappers from DataParallel and torch.compile."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    inner = module._modules.get("_orig_mod") if not isinstance(module, torch.jit.ScriptModule) else None
    return module if inner is None else unwrapped(inner)


def freeze(module: nn.Module, device: str) -> nn.Module:
    """Changes `module` to float32 on `device`, in eval mode, with no gradients for the weights."""
    for name, tensor in named_tensors(module).items():
        if tensor.is_meta and name not in module.state_dict():
            raise InputError(
                f"The model's {name} is on the meta device, and no weights file holds it, since it is not in the "
                "state dict. Have the factory make it on the CPU."
            )
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise InputError(f"The model's {name} has no values yet. Give --weights, or run the model once.")
    module.float().to(device)
    with suppress(NotImplementedError):  # an exported graph has its mode built in
        module.eval()
    for part in module.modules():
        if getattr(part, "use_nested_tensor", False):
            # Without gradients, a TransformerEncoder would take a path that gives other outputs at padded positions.
            part.use_nested_tensor = False  # type: ignore[assignment]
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


def call_factory(factory: Callable[[], object], seed: int = 0) -> nn.Module:
    with seeded(seed):
        made = factory()
    full_precision.enforce()  # The factory may have turned TF32 on.
    if not isinstance(made, nn.Module):
        raise not_a_network(f"The factory returned a {type(made).__name__}, and not a torch.nn.Module")
    return unwrapped(made)


def copy_of_result(factory: Callable[[], nn.Module]) -> nn.Module:
    return private_copy(unwrapped(factory()))


class _Shared:
    """A recipe that travels by cloudpickle, or by way of `file`, but is itself again in its own process.

    Unpickling a class of `__main__` where it was defined would replace the methods of the user's class.
    """

    _live: ClassVar["weakref.WeakValueDictionary[str, _Shared]"] = weakref.WeakValueDictionary()

    def __init__(self, recipe: Recipe, token: str | None = None, file: Path | None = None) -> None:
        self.recipe, self._file = recipe, file
        self._token = token or uuid.uuid4().hex
        self._live[self._token] = self

    def __call__(self, device: str) -> nn.Module:
        return self.recipe(device)

    def __reduce__(self) -> tuple[Callable[[str, bytes], "_Shared"], tuple[str, bytes]]:
        with _sending():
            pickled = cloudpickle.dumps(self.recipe if self._file is None else partial(_from_file, self._file))
        return _Shared._restore, (self._token, pickled)

    @staticmethod
    def _restore(token: str, pickled: bytes) -> "_Shared":
        return _Shared._live.get(token) or _Shared(pickle.loads(pickled), token)


def sendable(recipe: Recipe, file: Path | None = None) -> Recipe:
    """The recipe in a form that can be pickled. With `file`, it is saved there, and only that path travels."""
    recipe = recipe.recipe if isinstance(recipe, _Shared) else recipe
    if file is not None:
        with file.open("wb") as opened, _sending():
            torch.save(recipe, opened, pickle_module=cloudpickle, pickle_protocol=pickle.HIGHEST_PROTOCOL)
    return _Shared(recipe, file=file)


@contextmanager
def _sending() -> Iterator[None]:
    try:
        yield
    except (pickle.PicklingError, TypeError, AttributeError, ValueError, RuntimeError) as error:
        if isinstance(error.__context__, OSError):  # Torch fails again as it closes a file on a full disk.
            raise error.__context__ from None
        raise InputError(
            f"The model cannot be sent to workers ({type(error).__name__}: {error}). "
            "Give it as file.py:factory instead."
        ) from error


def _from_file(path: Path, device: str) -> nn.Module:
    """A large file is mapped, so that the workers of a node share its pages."""
    return torch.load(path, "cpu", weights_only=False, mmap=path.stat().st_size > LARGE_MODEL_BYTES)(device)


@dataclass(frozen=True)
class FromModule:
    """Copies a frozen module, which is itself a private copy of the user's. Large weights are shared on the CPU."""

    module: nn.Module

    def __call__(self, device: str) -> nn.Module:
        sharing = parameter_bytes(self.module) > LARGE_MODEL_BYTES
        return freeze(private_copy(self.module, device, sharing=sharing), device)


class FromFactory:
    """Calls the factory again, and gives the new module the weights of `module`. Large ones are shared on the CPU."""

    def __init__(self, factory: Callable[[], object], module: nn.Module) -> None:
        self._factory = factory
        self._values = {name: tensor.detach() for name, tensor in named_tensors(module).items()}

    def __call__(self, device: str) -> nn.Module:
        module, values = call_factory(self._factory), self._values
        give_storage(module, values)
        for name, tensor in named_tensors(module).items():
            if nn.parameter.is_lazy(tensor) and name in values:
                tensor.materialize(values[name].shape)
        tensors = named_tensors(freeze(module, "cpu"))
        if {k: t.shape for k, t in tensors.items()} != {k: t.shape for k, t in values.items()}:
            raise InputError(
                "The factory now builds another network than when the run began. "
                "Have it build the same one on every call and on every node."
            )
        loose = {address(tensor) for tensor in loose_tensors(module)}
        sharing = parameter_bytes(module) > LARGE_MODEL_BYTES
        for name, tensor in tensors.items():
            if sharing and is_weight(tensor) and address(tensor) not in loose:  # A loose view needs the values too.
                tensor.data = values[name]
            else:
                tensor.detach().copy_(values[name])
        return freeze(private_copy(module, device) if loose and device != "cpu" else module, device)


@dataclass(frozen=True)
class FromTorchScript:
    archive: bytes

    def __call__(self, device: str) -> nn.Module:
        with LOAD_LOCK:
            return freeze(torch.jit.load(io.BytesIO(self.archive), map_location=device), device)


@dataclass(frozen=True)
class FromExport:
    archive: bytes

    def __call__(self, device: str) -> nn.Module:
        from torch.export.passes import move_to_device_pass

        with LOAD_LOCK:
            program = move_to_device_pass(torch.export.load(io.BytesIO(self.archive)), device)
            module = freeze(program.module(), device)
        return _Exported(module, program)


def _batch_sizes(size: int | torch.SymInt, program: "torch.export.ExportedProgram") -> tuple[int, int]:
    """The least and the most rows that an export takes. Every number between them must do too."""
    if isinstance(size, int):
        return size, size
    bounds = program.range_constraints[size.node.expr]
    least, most = int(bounds.lower), int(min(bounds.upper, sys.maxsize))
    if size.node.expr.is_symbol:
        return least, most
    valid = most if most < sys.maxsize else int(size.node.expr.subs(dict.fromkeys(size.node.expr.free_symbols, 16)))
    return valid, valid  # The size is derived, such as 2 * batch.


class _Exported(nn.Module):
    """Passes inputs to an exported graph as they were passed in the export.

    A graph that was exported for one batch size, or a range of them, runs on any, in padded pieces.
    """

    def __init__(self, exported: nn.Module, program: "torch.export.ExportedProgram") -> None:
        super().__init__()
        self.exported, self._layout = exported, program.call_spec.in_spec
        self.exported_inputs = list(program.graph_signature.user_inputs)
        examples = {node.name: node.meta.get("val") for node in program.graph.nodes}
        if not self.exported_inputs or not all(isinstance(examples.get(k), Tensor) for k in self.exported_inputs):
            raise InputError("The exported model takes inputs that are not tensors. Export it with tensors alone.")
        size = examples[self.exported_inputs[0]].shape[0]
        self._least, self._most = _batch_sizes(size, program)

    def forward(self, *args: Tensor, **named: Tensor) -> object:
        inputs = args or [named[name] for name in self.exported_inputs]
        n_rows = len(inputs[0])
        size = min(max(n_rows, self._least), self._most)
        if size == n_rows:
            return self._call(inputs)
        padded = [torch.cat([x, x[-1:].detach().expand(-n_rows % size, *x.shape[1:])]) for x in inputs]
        pieces = zip(*(x.split(size) for x in padded), strict=True)
        outputs = [self._call([x.clone() for x in piece]) for piece in pieces]
        by_piece, joined = list(map(float_tensors, outputs)), {}
        for key, first in by_piece[0].items():
            if first.shape[:1] == (size,):
                joined[key] = torch.cat([tensors[key] for tensors in by_piece])[:n_rows]
            elif size == 1:  # The model has squeezed the axis of the batch away.
                joined[key] = torch.stack([tensors[key] for tensors in by_piece])
        return with_tensors(outputs[0], joined)

    def _call(self, inputs: Sequence[Tensor]) -> object:
        args, named = self._layout.unflatten(inputs)
        return self.exported(*args, **named)
