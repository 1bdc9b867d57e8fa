"""Opens a model in any of the forms that users give, as a recipe from which every worker builds its own copy."""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from concap_scale.borrowed import seeded
from concap_scale.errors import InputError
from concap_scale.factories import Factory, parse_hub_name, reference
from concap_scale.models.copies import DefaultDevice, Originals, Placement, move_scripts
from concap_scale.models.failures import describe_error, explaining_failures, list_some, not_a_network
from concap_scale.models.hub import load_classifier
from concap_scale.models.inputs import match_inputs
from concap_scale.models.network import FIRST_OUTPUT, LayerParts, Network, Rows
from concap_scale.models.outputs import checked_outputs
from concap_scale.models.recipes import (
    FromExport,
    FromTorchScript,
    SendableRecipe,
    SetWeights,
    adopt_module,
    is_export,
    make_recipe_of_built,
    make_recipe_of_factory,
)
from concap_scale.models.state_dicts import load_weights, report_tensors_beside_model
from concap_scale.models.weights import load_file, recognise_file

_LIGHTNING_RECORDS = ("_instantiator", "_class_path")


@dataclass(frozen=True)
class Model:
    """Builds identical private networks, and can be pickled to reach a worker. `Network` describes most fields."""

    recipe: SendableRecipe = field(repr=False)
    layer: str | None = None
    key: str | None = None
    outputs: tuple[int, ...] | None = None
    originals: Originals = field(default_factory=Originals, repr=False, compare=False)
    uses_default_device: bool = False  # It was opened under `torch.set_default_device`, which `forward` may rely on.
    needs_cpu: bool = False  # It has failed on a GPU, so workers that have one run it on their CPU.
    output_key: str | None = None
    layer_parts: LayerParts | None = None  # They are None until `check_model` has found them.

    def build(self, device: str = "cpu") -> Network:
        """Return a new network on `device`. On the CPU, its weights may be shared and must not be written to."""
        with torch.inference_mode(False), torch.no_grad(), DefaultDevice("cpu"):
            module = move_scripts(self.recipe(device), device)
            placement = Placement(device, self.uses_default_device, self.originals.stand_in(module))
            parts = self.layer_parts or FIRST_OUTPUT
            return Network(module, placement, self.layer, parts, self.key, self.outputs, self.output_key)

    def sent_through(self, file: Path) -> "Model":
        """Return this model, saved to `file` for other processes to read, since a message cannot hold large weights."""
        return replace(self, recipe=self.recipe.saved_to(file))

    def at_layer(self, layer: str | None) -> "Model":
        """Return this model, with its tangents taken at the output of `layer`."""
        if layer is not None and isinstance(self.recipe.recipe, FromExport | FromTorchScript):
            raise InputError(
                "--layer cannot look inside an exported or TorchScript model. Give it as a factory with --weights."
            )
        return replace(self, layer=layer)

    def for_rows(self, rows: Rows, key: str | None, blocks: Iterable[Rows] | None = None) -> "Model":
        """Return this model, set up for rows like these. `key` names the entry of a dict that tangents are taken at.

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
    """Open a module, a factory, `file.py:factory`, `package.module:factory`, `hf:NAME` or a model file.

    `weights` is a state dict, a file or `file:KEY`. `model_args` are the factory's keywords. With `layer`, tangents
    are taken at that module's output. With `outputs`, only those of the model's outputs are measured. `output_key`
    says where the logits are in what the model returns.
    """
    chosen = None if outputs is None else checked_outputs(outputs)
    name = reference(model) if isinstance(model, str | os.PathLike) else "the model"
    on_the_hub, key = parse_hub_name(model), None
    if isinstance(model, str | os.PathLike) and on_the_hub is None:
        factory = Factory.parse(os.fspath(model))
        model, key = (factory, None) if factory else _split_file_and_key(model, "model")
    is_built = isinstance(model, nn.Module) or is_export(model)
    is_factory = callable(model) and not is_built
    if model_args and not is_factory:
        raise InputError("--model-arg passes arguments to a factory or a class, but this model is already built.")
    # Copying a built model draws no random numbers, and seeding would disturb a training on another thread.
    generators = nullcontext() if is_built else seeded(0)
    with torch.inference_mode(False), generators, DefaultDevice("cpu"):
        saved, set_weights = _open_weights(weights, allow_pickle)
        with _loading(name):
            if is_factory:
                recipe, originals = make_recipe_of_factory(_bind_arguments(model, model_args or {}, saved), set_weights)
            elif on_the_hub is not None:
                recipe, originals = adopt_module(load_classifier(on_the_hub), set_weights), Originals()
            else:
                built = _read_model_file(model, key, allow_pickle) if isinstance(model, Path) else model
                recipe, originals = make_recipe_of_built(built, set_weights)
            opened = Model(SendableRecipe(recipe), outputs=chosen, originals=originals, output_key=output_key)
            if isinstance(model, Path):
                opened.build()  # A damaged archive is refused now.
    return replace(opened, uses_default_device=torch.get_default_device().type != "cpu").at_layer(layer)


def name_factory_arguments(model: object) -> list[str]:
    """List the arguments that a model's factory takes by name. A model in another form has none."""
    if isinstance(model, str | os.PathLike):
        factory = None if parse_hub_name(model) else Factory.parse(os.fspath(model))
        with _loading(factory):
            model = factory and factory.function()
    if not callable(model) or isinstance(model, nn.Module):
        return []
    parameters = inspect.signature(model).parameters.values()
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]


def _open_weights(weights: Any, allow_pickle: bool) -> tuple[Any, SetWeights | None]:
    """Return what the weights hold, and a function that loads them into a module."""
    if weights is None:
        return None, None
    if not isinstance(weights, str | os.PathLike):
        return weights, partial(load_weights, saved=weights, name="the given state dict")
    file, key = _split_file_and_key(weights, "weights")
    with _loading(file):
        saved = load_file(file, allow_pickle=allow_pickle)
    return saved, partial(load_weights, saved=saved, name=file, key=key)


def _split_file_and_key(spec: str | os.PathLike[str], what: str) -> tuple[Path, str | None]:
    """Split `FILE` or `FILE:KEY`, and refuse a file that is not there."""
    before, _, after = os.fspath(spec).rpartition(":")
    has_key = not Path(spec).expanduser().exists() and bool(before) and Path(before).expanduser().exists()
    path = Path(before if has_key else spec).expanduser()
    if not (path.exists() if what == "weights" else path.is_file()):  # A distributed checkpoint is a folder.
        problem = "is a folder" if path.is_dir() else "does not exist"
        forms = "a model file, file.py:factory, an installed package.module:factory or hf:NAME_OR_FOLDER"
        raise InputError(f"The {what} {spec} {problem}. Give {forms if what == 'model' else 'a weights file'}.")
    return path.absolute(), after if has_key else None


def _loading(name: object) -> AbstractContextManager[None]:
    advice = "Check that it is complete and that it loads in plain PyTorch."
    return explaining_failures(lambda error: f"Could not load {name} ({describe_error(error)}). {advice}")


def _read_model_file(path: Path, key: str | None, allow_pickle: bool) -> Any:
    """Return the recipe of an export or a script, or else the pickled module that the file holds under `key`."""
    kind = recognise_file(path)
    if kind in ("export", "script"):
        if key is not None:
            raise InputError(f"{path} holds one model, so it has no {key!r}. Leave the key out.")
        if not allow_pickle:
            raise InputError(
                f"{path} is {'an exported program' if kind == 'export' else 'TorchScript'}, which can run any code. "
                "Add --allow-pickle if you trust the file, or give a factory with the state dict as --weights."
            )
        return FromExport(path.read_bytes()) if kind == "export" else FromTorchScript(path.read_bytes())
    if kind == "foreign":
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
            f"{path} has no network under {key or 'model'!r}. Give --model FILE:KEY one of {list_some(networks)}."
        )
    report_tensors_beside_model(entries, key)
    return entries[key or "model"]


def _call_and_configure(factory: Callable[..., Any], arguments: dict[str, object]) -> Any:
    made = factory(**arguments)
    if _is_lightning(type(made)):
        made.configure_model()  # A Lightning module may put off making its layers until this call.
    return made


def _bind_arguments(
    factory: Callable[..., object], given: Mapping[str, object], checkpoint: object
) -> Callable[[], Any]:
    """Return the factory as a function of no arguments. Refuse arguments that it does not take, or lacks.

    They are those of --model-arg, and those that a Lightning checkpoint saved.
    """
    function = factory.function() if isinstance(factory, Factory) else factory
    try:
        signature = inspect.signature(function)
    except ValueError:  # Some built-in functions have no signature.
        return partial(_call_and_configure, factory, dict(given))
    arguments = {**_read_hyper_parameters(function, signature, checkpoint), **given}
    try:
        signature.bind_partial(**arguments)  # An unknown name is reported before the missing one that it was meant for.
        signature.bind(**arguments)
    except TypeError as error:
        name = factory if isinstance(factory, Factory) else getattr(function, "__name__", "The factory")
        takes = ", ".join(signature.parameters) or "no arguments"
        if not arguments and not inspect.isclass(function):
            raise not_a_network(
                f"{name} takes {takes}, but a function is called to build the model, with only the arguments of "
                "--model-arg. If it maps points to scores, wrap it in a torch.nn.Module that holds its layers"
            ) from None
        raise InputError(
            f"{name} cannot be called: {error}. It takes {takes}. "
            "Give each argument as --model-arg NAME=VALUE (`model_args` in Python)."
        ) from None
    return partial(_call_and_configure, factory, arguments)


def _is_lightning(function: object) -> bool:
    return hasattr(function, "CHECKPOINT_HYPER_PARAMS_KEY") and hasattr(function, "configure_model")


def _read_hyper_parameters(function: object, signature: inspect.Signature, checkpoint: object) -> dict[str, object]:
    """Return the arguments that `load_from_checkpoint` would pass to a Lightning module's class."""
    if not _is_lightning(function) or not isinstance(checkpoint, Mapping):
        return {}
    saved = {k: v for k, v in checkpoint.get("hyper_parameters", {}).items() if k not in _LIGHTNING_RECORDS}
    named = [p.name for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
    if checkpoint.get("hparams_name") in named:  # They were all given as one argument.
        return {checkpoint["hparams_name"]: saved}
    return saved if len(named) < len(signature.parameters) else {k: v for k, v in saved.items() if k in named}
