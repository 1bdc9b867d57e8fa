"""Opens a model in any of the forms that users give, as a recipe from which every worker builds its own copy."""

import io
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from concap_scale import factories
from concap_scale.borrowed import seeded
from concap_scale.errors import ConcapError, InputError
from concap_scale.factories import Factory, hub_name
from concap_scale.models import recipes
from concap_scale.models.arguments import with_arguments
from concap_scale.models.copies import Originals, address, differ, named_tensors, private_copy
from concap_scale.models.hub import load_classifier
from concap_scale.models.network import Network
from concap_scale.models.outputs import chosen_outputs, not_a_network
from concap_scale.models.placement import DefaultDevice, Placement
from concap_scale.models.recipes import Recipe, call_factory, freeze, unwrapped
from concap_scale.models.scripts import with_own_graphs
from concap_scale.models.signature import Rows, match_inputs
from concap_scale.models.state_dicts import account_for_others, load_weights
from concap_scale.models.taps import FIRST_OUTPUT, Parts
from concap_scale.models.weights import archive_members, is_foreign, load_file, some
from concap_scale.remarks import refuse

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
    key: str | None = None
    outputs: tuple[int, ...] | None = None
    originals: Originals = field(default_factory=Originals, repr=False, compare=False)
    uses_default_device: bool = False  # It was opened under `torch.set_default_device`, which `forward` may rely on.
    needs_cpu: bool = False  # It has failed on a GPU, so workers that have one run it on their CPU.
    output_key: str | None = None
    layer_parts: Parts | None = None  # None until `check_model` has found them.

    def build(self, device: str = "cpu") -> Network:
        """A network of its own on `device`. On the CPU, its weights may be shared and must not be written to."""
        with torch.inference_mode(False), torch.no_grad(), DefaultDevice("cpu"):
            module = with_own_graphs(self.recipe(device), device)
            placement = Placement(device, self.uses_default_device, self.originals.stand_in(module))
            parts = self.layer_parts or FIRST_OUTPUT
            return Network(module, self.layer, device, self.key, self.outputs, placement, self.output_key, parts)

    def sent_through(self, file: Path) -> "Model":
        """This model, saved to `file` for other processes to read, since a message cannot hold large weights."""
        return replace(self, recipe=recipes.sendable(self.recipe, file))

    def at_layer(self, layer: str | None) -> "Model":
        """This model, with its tangents taken at the output of `layer`."""
        if layer is not None and isinstance(
            getattr(self.recipe, "recipe", None), recipes.FromExport | recipes.FromTorchScript
        ):
            raise InputError(
                "--layer cannot look inside an exported or TorchScript model. Give it as a factory with --weights."
            )
        return replace(self, layer=layer)

    def taking(self, rows: Rows, key: str | None, blocks: Iterable[Rows] | None = None) -> "Model":
        """This model, set up for rows like these. `key` names the entry of a dict that tangents are taken at.

        Token ids have no gradient, so without a layer they are measured from the embedding that the model names.
        `blocks` are all the rows. They are read only if they are tokens without a mask, to look for padding.
        """
        key, layer = match_inputs(self.build().module, rows, key, self.layer, blocks or [rows])
        return replace(self, key=key, layer=layer)


def open_model(
    model: Any,
    weights: Any = None,
    *,
    allow_pickle: bool = False,
    layer: str | None = None,
    model_args: Mapping[str, Any] | None = None,
    outputs: Sequence[int] | None = None,
    output_key: str | None = None,
) -> Model:
    """`model` is a module, a factory, `file.py:factory`, `package.module:factory`, `hf:NAME` or a model file.

    `weights` is a state dict, a file or `file:KEY`. `model_args` are the factory's keywords. With `layer`, tangents
    are taken at that module's output. With `outputs`, only those of the model's outputs are measured. `output_key`
    says where the logits are in what the model returns.
    """
    chosen = None if outputs is None else chosen_outputs(outputs)
    reference = factories.reference(model) if isinstance(model, str | os.PathLike) else None
    key = None
    if reference is not None and hub_name(model) is None:
        factory = Factory.parse(os.fspath(model))
        model, key = (factory, None) if factory else _file_and_key(model, "model")
    is_factory = callable(model) and not isinstance(model, nn.Module) and type(model).__name__ != "ExportedProgram"
    if model_args and not is_factory:
        raise InputError("--model-arg passes arguments to a factory or a class, but this model is already built.")
    # Copying a built module draws no random numbers, and seeding would disturb a training on another thread.
    generators = nullcontext() if isinstance(model, nn.Module) else seeded(0)
    with torch.inference_mode(False), generators, DefaultDevice("cpu"):
        saved, set_weights, weights_reference = _open_weights(weights, allow_pickle)
        with _loading(reference or "the model"):
            if is_factory:
                recipe, originals = _from_factory(with_arguments(model, model_args or {}, saved), set_weights)
            elif (name := hub_name(model)) is not None:
                recipe, originals = _from_own_module(load_classifier(name), set_weights), Originals()
            else:
                source = _read_file(model, key, allow_pickle) if isinstance(model, Path) else model
                recipe, originals = _from_built(source, set_weights)
            opened = Model(recipes.sendable(recipe), reference, weights_reference, None, None, chosen, originals)
            if isinstance(model, Path):
                opened.build()  # A damaged archive is refused now.
    return replace(
        opened, output_key=output_key, uses_default_device=torch.get_default_device().type != "cpu"
    ).at_layer(layer)


def _open_weights(weights: Any, allow_pickle: bool) -> tuple[Any, SetWeights | None, str | None]:
    """What the weights hold, a function that loads them into a module, and the text from which they reopen."""
    if weights is None:
        return None, None, None
    if not isinstance(weights, str | os.PathLike):
        return weights, partial(load_weights, saved=weights, name="the given state dict"), None
    file, key = _file_and_key(weights, "weights")
    with _loading(file):
        saved = load_file(file, allow_pickle=allow_pickle)
    return saved, partial(load_weights, saved=saved, name=file, key=key), f"{file}:{key}" if key else str(file)


def _file_and_key(spec: str | os.PathLike[str], what: str) -> tuple[Path, str | None]:
    """Split `FILE` or `FILE:KEY`, and refuse a file that is not there."""
    before, _, after = os.fspath(spec).rpartition(":")
    has_key = not Path(spec).expanduser().exists() and bool(before) and Path(before).expanduser().exists()
    path = Path(before if has_key else spec).expanduser()
    if not (path.exists() if what == "weights" else path.is_file()):  # A distributed checkpoint is a folder.
        problem = "is a folder" if path.is_dir() else "does not exist"
        forms = "a model file, file.py:factory, an installed package.module:factory or hf:NAME_OR_FOLDER"
        raise InputError(f"The {what} {spec} {problem}. Give {forms if what == 'model' else 'a weights file'}.")
    return path.absolute(), after if has_key else None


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


def _read_file(path: Path, key: str | None, allow_pickle: bool) -> Any:
    members = archive_members(path)
    if not members.isdisjoint({"archive_format", "constants.pkl"}):
        is_export = "archive_format" in members
        if key is not None:
            raise InputError(f"{path} holds one model, so it has no {key!r}. Leave the key out.")
        if not allow_pickle:
            raise InputError(
                f"{path} is {'an exported program' if is_export else 'TorchScript'}, which can run any code. Add "
                "--allow-pickle if you trust the file, or give a factory with the state dict as --weights."
            )
        return (recipes.FromExport if is_export else recipes.FromTorchScript)(path.read_bytes())
    if is_foreign(path):
        raise not_a_network(f"{path} is not a PyTorch model, or not one that torch saved")
    saved = load_file(path, allow_pickle=allow_pickle)
    entries = saved if isinstance(saved, dict) else {"model": saved}
    networks = [name for name, value in entries.items() if isinstance(value, nn.Module)]
    if not networks:
        raise InputError(
            f"{path} holds weights or data but no network. Give it as --weights, with --model "
            "file.py:factory naming a function that builds the network."
        )
    if (key or "model") not in networks:
        raise InputError(
            f"{path} has no network under {key or 'model'!r}. Give --model FILE:KEY one of {some(networks)}."
        )
    account_for_others(entries, key)
    return entries[key or "model"]


def _from_built(source: Any, set_weights: SetWeights | None) -> tuple[Recipe, Originals]:
    if type(source).__name__ == "ExportedProgram":
        source = recipes.FromExport(_saved(torch.export.save, source))
    if isinstance(source, recipes.FromExport | recipes.FromTorchScript):
        if set_weights is not None:
            raise InputError("An exported or TorchScript model holds its own weights. Leave out --weights.")
        return source, Originals()
    if not isinstance(source, nn.Module):
        raise not_a_network(
            f"The model is a {type(source).__name__}, and not a torch.nn.Module, a function that builds one or a path"
        )
    original = unwrapped(source)
    scripted = isinstance(original, torch.jit.ScriptModule)
    module = recipes.FromTorchScript(_saved(torch.jit.save, original))("cpu") if scripted else private_copy(original)
    recipe = _from_own_module(module, set_weights)
    return recipe, Originals(original, module if set_weights else None)


def _from_own_module(module: nn.Module, set_weights: SetWeights | None) -> Recipe:
    """The recipe for a module that is not the caller's, and so may be changed."""
    if set_weights is not None:
        set_weights(module.float())
    freeze(module, "cpu")
    scripted = isinstance(module, torch.jit.ScriptModule)
    return recipes.FromTorchScript(_saved(torch.jit.save, module)) if scripted else recipes.FromModule(module)


def _from_factory(factory: Callable[[], nn.Module], set_weights: SetWeights | None) -> tuple[Recipe, Originals]:
    module, again = call_factory(factory), call_factory(factory, seed=1)
    existing = None
    if module is again or not _identities(module).isdisjoint(_identities(again)):
        # The factory hands out a module or tensors that already exist, which are not ours to change.
        factory, existing = partial(recipes.copy_of_result, factory), module
        module, again = call_factory(factory), call_factory(factory, seed=1)
    if set_weights is None and any(map(differ, _frozen_tensors(module), _frozen_tensors(again))):
        refuse(
            "untrained_weights",
            "The factory gives other weights on every call, so its network is untrained, and is initialised from "
            "seed 0. Give the trained ones with --weights.",
        )
    del again  # Reading the weights takes as much memory.
    if set_weights is not None:
        set_weights(module.float())
    freeze(module, "cpu")
    return recipes.FromFactory(factory, module), Originals(existing, module if set_weights else None)


def _frozen_tensors(module: nn.Module) -> Iterable[torch.Tensor]:
    return named_tensors(freeze(module, "cpu")).values()


def _identities(module: nn.Module) -> set[int]:
    """Where the module's values are kept. Two tensors with one address change together."""
    return {address(tensor) or id(tensor) for tensor in named_tensors(module).values()}


def _saved(save: Callable[[Any, io.BytesIO], object], model: Any) -> bytes:
    buffer = io.BytesIO()
    save(model, buffer)
    return buffer.getvalue()
