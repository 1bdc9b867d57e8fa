"""Recipes make the same module again, in any thread or process. There is one for each form that a model comes in."""

import io
import pickle
import sys
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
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
from concap_scale.models.copies import (
    LOADING_LOCK,
    Originals,
    copy_module,
    differ,
    find_loose_tensors,
    is_weight,
    named_tensors,
    parameter_bytes,
    storage_address,
)
from concap_scale.models.failures import not_a_network
from concap_scale.models.outputs import find_float_tensors, replace_tensors
from concap_scale.models.state_dicts import give_storage
from concap_scale.remarks import refuse
from concap_scale.torch_settings import full_precision

# A recipe takes a device and returns a private module on it, frozen and in eval mode.
Recipe = Callable[[str], nn.Module]
SetWeights = Callable[[nn.Module], None]


def _unwrap(module: nn.Module) -> nn.Module:
    """Return the module inside any wrappers from DataParallel and torch.compile."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrap(module.module)
    inner = module._modules.get("_orig_mod") if not isinstance(module, torch.jit.ScriptModule) else None
    return module if inner is None else _unwrap(inner)


def _freeze(module: nn.Module, device: str) -> nn.Module:
    """Change `module` to float32 on `device`, in eval mode, with no gradients for the weights."""
    for name, tensor in named_tensors(module).items():
        if tensor.is_meta and name not in module.state_dict():
            raise InputError(
                f"The model's {name} is on the meta device, and no weights file holds it, since it is not in the "
                "state dict. Have the factory make it on the CPU."
            )
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise InputError(f"The model's {name} has no values yet. Give --weights, or run the model once.")
    module.float().to(device)
    with suppress(NotImplementedError):  # An exported graph has its mode built in.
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
    """Replace parametrized weights by their values, because a parametrized module cannot be pickled.

    Torch's own `remove_parametrizations` would edit a class that the caller's module shares with its copies.
    """
    values = {name: getattr(part, name).detach() for name in part.parametrizations}
    part.__class__ = parametrize.type_before_parametrizations(part)
    del part.parametrizations
    for name, value in values.items():
        part.register_parameter(name, nn.Parameter(value, requires_grad=False))


def _call_factory(factory: Callable[[], object], seed: int = 0) -> nn.Module:
    with seeded(seed):
        made = factory()
    full_precision.enforce()  # The factory may have turned TF32 on.
    if not isinstance(made, nn.Module):
        raise not_a_network(f"The factory returned a {type(made).__name__}, and not a torch.nn.Module")
    return _unwrap(made)


class SendableRecipe:
    """Carries a recipe to other processes, by cloudpickle or by way of `file`.

    Unpickled in its own process, it is the same object again. Otherwise, unpickling a class of `__main__` where that
    was defined would replace the methods of the user's class.
    """

    _live: ClassVar["weakref.WeakValueDictionary[str, SendableRecipe]"] = weakref.WeakValueDictionary()

    def __init__(self, recipe: Recipe, token: str | None = None, file: Path | None = None) -> None:
        self.recipe, self._file = recipe, file
        self._token = token or uuid.uuid4().hex
        self._live[self._token] = self

    def __call__(self, device: str) -> nn.Module:
        return self.recipe(device)

    def saved_to(self, file: Path) -> "SendableRecipe":
        """Save the recipe to `file`, and return a form of it that sends only that path."""
        with file.open("wb") as opened, _sending():
            torch.save(self.recipe, opened, pickle_module=cloudpickle, pickle_protocol=pickle.HIGHEST_PROTOCOL)
        return SendableRecipe(self.recipe, file=file)

    def __reduce__(self) -> tuple[Callable[[str, bytes], "SendableRecipe"], tuple[str, bytes]]:
        with _sending():
            pickled = cloudpickle.dumps(self.recipe if self._file is None else partial(_build_from_file, self._file))
        return SendableRecipe._restore, (self._token, pickled)

    @staticmethod
    def _restore(token: str, pickled: bytes) -> "SendableRecipe":
        return SendableRecipe._live.get(token) or SendableRecipe(pickle.loads(pickled), token)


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


def _build_from_file(path: Path, device: str) -> nn.Module:
    """Load a saved recipe and run it. A large file is mapped, so that the workers of a node share its pages."""
    return torch.load(path, "cpu", weights_only=False, mmap=path.stat().st_size > LARGE_MODEL_BYTES)(device)


@dataclass(frozen=True)
class FromModule:
    """Copies a frozen module, which is itself a private copy of the user's. Large weights are shared on the CPU."""

    module: nn.Module

    def __call__(self, device: str) -> nn.Module:
        sharing = parameter_bytes(self.module) > LARGE_MODEL_BYTES
        return _freeze(copy_module(self.module, device, sharing=sharing), device)


class FromFactory:
    """Calls the factory again, and gives the new module the weights of `module`. Large ones are shared on the CPU."""

    def __init__(self, factory: Callable[[], object], module: nn.Module) -> None:
        self._factory = factory
        self._values = {name: tensor.detach() for name, tensor in named_tensors(module).items()}

    def __call__(self, device: str) -> nn.Module:
        module, values = _call_factory(self._factory), self._values
        give_storage(module, values)
        for name, tensor in named_tensors(module).items():
            if nn.parameter.is_lazy(tensor) and name in values:
                tensor.materialize(values[name].shape)
        tensors = named_tensors(_freeze(module, "cpu"))
        if {k: t.shape for k, t in tensors.items()} != {k: t.shape for k, t in values.items()}:
            raise InputError(
                "The factory now builds another network than when the run began. "
                "Have it build the same one on every call and on every node."
            )
        loose = {storage_address(tensor) for tensor in find_loose_tensors(module)}
        sharing = parameter_bytes(module) > LARGE_MODEL_BYTES
        for name, tensor in tensors.items():
            if (
                sharing and is_weight(tensor) and storage_address(tensor) not in loose
            ):  # A loose view needs the values too.
                tensor.data = values[name]
            else:
                tensor.detach().copy_(values[name])
        return _freeze(copy_module(module, device) if loose and device != "cpu" else module, device)


@dataclass(frozen=True)
class FromTorchScript:
    archive: bytes

    def __call__(self, device: str) -> nn.Module:
        with LOADING_LOCK:
            return _freeze(torch.jit.load(io.BytesIO(self.archive), map_location=device), device)


@dataclass(frozen=True)
class FromExport:
    archive: bytes

    def __call__(self, device: str) -> nn.Module:
        from torch.export.passes import move_to_device_pass

        with LOADING_LOCK:
            program = move_to_device_pass(torch.export.load(io.BytesIO(self.archive)), device)
            module = _freeze(program.module(), device)
        return _Exported(module, program)


def _find_batch_sizes(size: int | torch.SymInt, program: "torch.export.ExportedProgram") -> tuple[int, int]:
    """Return the least and the most rows to give an export. It takes every number between them too."""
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
        self._least, self._most = _find_batch_sizes(size, program)

    def forward(self, *args: Tensor, **named: Tensor) -> object:
        inputs = args or [named[name] for name in self.exported_inputs]
        n_rows = len(inputs[0])
        size = min(max(n_rows, self._least), self._most)
        if size == n_rows:
            return self._call(inputs)
        padded = [torch.cat([x, x[-1:].detach().expand(-n_rows % size, *x.shape[1:])]) for x in inputs]
        pieces = zip(*(x.split(size) for x in padded), strict=True)
        outputs = [self._call([x.clone() for x in piece]) for piece in pieces]
        by_piece, joined = list(map(find_float_tensors, outputs)), {}
        for key, first in by_piece[0].items():
            if first.shape[:1] == (size,):
                joined[key] = torch.cat([tensors[key] for tensors in by_piece])[:n_rows]
            elif size == 1:  # The model has squeezed the axis of the batch away.
                joined[key] = torch.stack([tensors[key] for tensors in by_piece])
        return replace_tensors(outputs[0], joined)

    def _call(self, inputs: Sequence[Tensor]) -> object:
        args, named = self._layout.unflatten(inputs)
        return self.exported(*args, **named)


def make_recipe_of_built(source: Any, set_weights: SetWeights | None) -> tuple[Recipe, Originals]:
    """Return the recipe for the caller's own module or export, or for what a model file holds."""
    if is_export(source):
        archive = io.BytesIO()
        torch.export.save(source, archive)
        source = FromExport(archive.getvalue())
    if isinstance(source, FromExport | FromTorchScript):
        if set_weights is not None:
            raise InputError("An exported or TorchScript model holds its own weights. Leave out --weights.")
        return source, Originals()
    if not isinstance(source, nn.Module):
        raise not_a_network(
            f"The model is a {type(source).__name__}, and not a torch.nn.Module, a function that builds one or a path"
        )
    original = _unwrap(source)
    if isinstance(original, torch.jit.ScriptModule):
        module = FromTorchScript(original.save_to_buffer())("cpu")
    else:
        module = copy_module(original)
    return adopt_module(module, set_weights), Originals(original, module if set_weights else None)


def adopt_module(module: nn.Module, set_weights: SetWeights | None) -> Recipe:
    """Give a module its weights and _freeze it, and return its recipe. It must not be the caller's own."""
    if set_weights is not None:
        set_weights(module.float())
    _freeze(module, "cpu")
    if isinstance(module, torch.jit.ScriptModule):
        return FromTorchScript(module.save_to_buffer())
    return FromModule(module)


def make_recipe_of_factory(
    factory: Callable[[], nn.Module], set_weights: SetWeights | None
) -> tuple[Recipe, Originals]:
    """Return the recipe for a factory, which is called twice to see whether its modules are new and trained."""
    module, again = _call_factory(factory), _call_factory(factory, seed=1)
    existing = None
    if module is again or not _find_storages(module).isdisjoint(_find_storages(again)):
        # The factory hands out a module or tensors that already exist, which are not ours to change.
        factory, existing = partial(_copy_result, factory), module
        module, again = _call_factory(factory), _call_factory(factory, seed=1)
    if set_weights is None and any(map(differ, _frozen_tensors(module), _frozen_tensors(again))):
        refuse(
            "untrained_weights",
            "The factory gives other weights on every call, so its network is untrained, and is initialised from "
            "seed 0. Give the trained ones with --weights.",
        )
    del again  # Reading the weights takes as much memory.
    if set_weights is not None:
        set_weights(module.float())
    _freeze(module, "cpu")
    return FromFactory(factory, module), Originals(existing, module if set_weights else None)


def is_export(model: object) -> bool:
    return type(model).__name__ == "ExportedProgram"


def _copy_result(factory: Callable[[], nn.Module]) -> nn.Module:
    return copy_module(_unwrap(factory()))


def _frozen_tensors(module: nn.Module) -> Iterable[torch.Tensor]:
    return named_tensors(_freeze(module, "cpu")).values()


def _find_storages(module: nn.Module) -> set[int]:
    """Return where the module's values are kept. Two tensors with one address change together."""
    return {storage_address(tensor) or id(tensor) for tensor in named_tensors(module).values()}
