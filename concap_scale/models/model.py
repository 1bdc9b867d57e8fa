"""Opens a model in any of the forms that users give, as a recipe from which every worker builds its own copy."""

import io
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from concap_scale.errors import ConcapError, ConcapWarning, InputError
from concap_scale.factories import Factory, seeded
from concap_scale.models import recipes
from concap_scale.models.network import Network
from concap_scale.models.recipes import Recipe, call_factory, freeze, named_tensors, private_copy, unwrapped
from concap_scale.models.weights import archive_members, load_file, load_weights

SetWeights = Callable[[nn.Module], None]


@dataclass(frozen=True)
class Model:
    """Builds identical private networks, and can be pickled to reach a worker.

    The references are the texts from which the model and its weights reopen. They are None for objects in memory.
    """

    recipe: Recipe = field(repr=False)
    reference: str | None = None
    weights_reference: str | None = None
    layer: str | None = None

    def build(self, device: str = "cpu") -> Network:
        with torch.inference_mode(False), torch.no_grad():
            return Network(self.recipe(device), self.layer, device)


def open_model(model: Any, weights: Any = None, *, allow_pickle: bool = False, layer: str | None = None) -> Model:
    """`model` is a module, a factory, `file.py:factory`, `package.module:factory` or a model file.

    `weights` is a file or a state dict. With `layer`, tangents are taken at that module's output.
    """
    if isinstance(model, str | os.PathLike):
        model = Factory.parse(os.fspath(model)) or _existing_file(model, "model")
    weights_file = _existing_file(weights, "weights") if isinstance(weights, str | os.PathLike) else None

    def set_weights(module: nn.Module) -> None:
        if weights_file is None:
            load_weights(module, weights, "the given state dict")
        else:
            with _loading(weights_file):
                load_weights(module, load_file(weights_file, allow_pickle=allow_pickle), weights_file)

    reference = str(model) if isinstance(model, Factory | Path) else None
    with torch.inference_mode(False), seeded(0), _loading(reference or "the model"):
        source = _read_file(model, allow_pickle) if isinstance(model, Path) else model
        recipe = _recipe(source, None if weights is None else set_weights)
        if layer is not None and isinstance(recipe, recipes.FromExport | recipes.FromTorchScript):
            raise InputError(
                "--layer cannot look inside an exported or TorchScript model. Give it as a factory with --weights."
            )
        opened = Model(recipe, reference, str(weights_file) if weights_file else None, layer)
        if layer is not None or isinstance(model, Path):
            opened.build()  # an unknown layer or a damaged archive is refused now
    return opened


def _existing_file(spec: str | os.PathLike[str], what: str) -> Path:
    path = Path(spec).expanduser()
    if not path.is_file():
        problem = "is a folder" if path.is_dir() else "does not exist"
        forms = "a model file, file.py:factory or an installed package.module:factory"
        raise InputError(f"The {what} {spec} {problem}. Give {forms if what == 'model' else 'a weights file'}.")
    return path.absolute()


@contextmanager
def _loading(name: object) -> Iterator[None]:
    try:
        yield
    except (ConcapError, MemoryError, Warning):
        raise
    except Exception as error:
        detail = str(error).strip().partition("\n")[0]
        raise InputError(
            f"Could not load {name} ({type(error).__name__}: {detail}). "
            "Check that it is complete and that it loads in plain PyTorch."
        ) from error


def _read_file(path: Path, allow_pickle: bool) -> Any:
    members = archive_members(path)
    if "archive_format" in members:
        return recipes.FromExport(path.read_bytes())
    if "constants.pkl" in members:
        return recipes.FromTorchScript(path.read_bytes())
    if path.suffix in (".onnx", ".h5", ".keras", ".pb", ".tflite", ".msgpack"):
        raise InputError(
            f"{path} is not a PyTorch model. Compute its tangents in its own framework, "
            "and give them to `concap entropy --concepts FILE --data DATA`."
        )
    saved = load_file(path, allow_pickle=allow_pickle)
    module = saved.get("model") if isinstance(saved, dict) else saved
    if not isinstance(module, nn.Module):
        raise InputError(
            f"{path} holds weights or data but no network. Give it as --weights, with --model "
            "file.py:factory naming a function that builds the network."
        )
    return module


def _recipe(source: Any, set_weights: SetWeights | None) -> Recipe:
    if type(source).__name__ == "ExportedProgram":
        source = recipes.FromExport(_saved(torch.export.save, source))
    if isinstance(source, recipes.FromExport | recipes.FromTorchScript):
        if set_weights is not None:
            raise InputError("An exported or TorchScript model holds its own weights. Leave out --weights.")
        return source
    if isinstance(source, nn.Module):
        return _from_module(unwrapped(source), set_weights)
    if not callable(source):
        raise InputError(
            f"The model is a {type(source).__name__}. Give a torch.nn.Module, a function that builds one, or a path."
        )
    return _from_factory(source, set_weights)


def _from_module(original: nn.Module, set_weights: SetWeights | None) -> Recipe:
    scripted = isinstance(original, torch.jit.ScriptModule)
    module = recipes.FromTorchScript(_saved(torch.jit.save, original))("cpu") if scripted else private_copy(original)
    if set_weights is not None:
        set_weights(module.float())
    freeze(module, "cpu")
    return recipes.FromTorchScript(_saved(torch.jit.save, module)) if scripted else recipes.FromModule(module)


def _from_factory(factory: Callable[[], Any], set_weights: SetWeights | None) -> Recipe:
    module, again = call_factory(factory), call_factory(factory, seed=1)
    first, second = named_tensors(module), named_tensors(again)
    if module is again or not {id(t) for t in first.values()}.isdisjoint(map(id, second.values())):
        # The factory hands out a module that already exists, which is not ours to change.
        factory = partial(recipes.copy_of_result, factory)
        module, again = call_factory(factory), call_factory(factory, seed=1)
    if set_weights is not None:
        set_weights(module.float())
    freeze(module, "cpu")
    if set_weights is None and _differ(module, freeze(again, "cpu")):
        warnings.warn(
            "The factory gives other weights on every call and there is no --weights, so an untrained "
            "network is measured, initialised from seed 0.",
            ConcapWarning,
            stacklevel=4,
        )
    return recipes.FromFactory(factory, module)


def _differ(a: nn.Module, b: nn.Module) -> bool:
    pairs = zip(named_tensors(a).values(), named_tensors(b).values(), strict=False)
    return any(x.shape != y.shape or bool(((x != y) & (x == x)).any()) for x, y in pairs)


def _saved(save: Callable[[Any, io.BytesIO], object], model: Any) -> bytes:
    buffer = io.BytesIO()
    save(model, buffer)
    return buffer.getvalue()
