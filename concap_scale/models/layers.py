"""Finds whether a network can be measured from a layer, and on which of that layer's outputs.

The concepts at a layer are those of the network after it. There is such a network only if all of the signal passes
through the layer. Otherwise each tangent would freeze, at its own point, whatever goes around.
"""

import contextlib
import re
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

import numpy as np
import torch
from torch import Tensor, nn

from concap_scale.errors import InputError
from concap_scale.models.failures import MODEL_FAILURES
from concap_scale.models.inputs import padding_of
from concap_scale.models.model import Model
from concap_scale.models.network import (
    FIRST_OUTPUT,
    LayerParts,
    Network,
    Rows,
    count,
    find_embeddings,
    graph_nodes,
    take,
)
from concap_scale.models.outputs import as_logits, find_float_tensors, find_logits, replace_tensors
from concap_scale.remarks import is_accepted, refuse
from concap_scale.torch_settings import single_threaded

_MAX_LISTED = 40
_NOT_SIGNAL = re.compile(r"(.*_)?(masks?|len|lens|lengths?)|token_type_ids|position_ids")
_ROUNDING = 1e-5  # as a share of the logits' size


def _flag_likely_padding(values: np.ndarray, module: nn.Module) -> np.ndarray:
    """Flag the values from which a model may derive its mask: special tokens, or whole time steps of zeros."""
    if values.ndim == 3:
        return np.broadcast_to(~values.any(axis=2, keepdims=True), values.shape)
    are_tokens = values.ndim == 2 and not (values % 1).any() and bool(find_embeddings(module))
    if not are_tokens:
        return np.zeros(values.shape, bool)
    ends, counts = np.unique(values[:, -1], return_counts=True)
    end_of_text = getattr(getattr(module, "config", None), "eos_token_id", None)
    return np.isin(values, np.hstack([0, padding_of(module) or 0, end_of_text or 0, ends[counts > 1]]))


def _swap_signal(network: Network, rows: Rows) -> Rows:
    """Give each row the values of the row before it, and keep its own masks, lengths and padding."""

    def swapped(values: np.ndarray) -> np.ndarray:
        is_padding, others = _flag_likely_padding(values, network.module), np.roll(values, 1, axis=0)
        mixed = np.where(is_padding | np.roll(is_padding, 1, axis=0), values, others)
        return others if np.array_equal(mixed, values) else mixed

    if not isinstance(rows, dict):
        return swapped(rows)
    return {name: values if _NOT_SIGNAL.fullmatch(name) else swapped(values) for name, values in rows.items()}


def _trace_layer_outputs(network: Network, rows: Rows) -> list[tuple[Tensor, bool]]:
    """Return each floating tensor that the layer gives, and whether the logits are computed from it."""
    leaves: dict[str, Tensor] = {}

    def start_graphs(module: nn.Module, inputs: object, output: object) -> object:
        leaves.update(
            {key: tensor.detach().clone().requires_grad_() for key, tensor in find_float_tensors(output).items()}
        )
        with torch.enable_grad():
            return replace_tensors(output, {key: leaves[key].clone() for key in find_float_tensors(output)})

    layer = network.module.get_submodule(str(network.layer))
    with network.running(gradients=True), layer.register_forward_hook(start_graphs):
        logits = as_logits(network.call(rows), count(rows), network.output_key)
    reached = {id(node.variable) for node in graph_nodes(logits) if hasattr(node, "variable")}
    return [(leaf.detach(), id(leaf) in reached) for leaf in leaves.values()]


def _find_parts(network: Network, rows: Rows) -> LayerParts:
    """Return the layer's outputs that carry the signal on to the logits, each with its axis for the batch."""
    three = take(rows, [at % count(rows) for at in range(3)])
    of_two, of_three = _trace_layer_outputs(network, take(three, slice(2))), _trace_layer_outputs(network, three)
    parts = []
    for position, ((fewer, _), (tensor, goes_on)) in enumerate(zip(of_two, of_three, strict=False)):
        axes = [axis for axis, sizes in enumerate(zip(fewer.shape, tensor.shape, strict=False)) if sizes == (2, 3)]
        if goes_on and len(axes) == 1:
            parts.append((position, axes[0]))
    if len(parts) > 1:  # A layer may also hand on a mask or a bias for the positions, which is no part of the signal.
        with contextlib.suppress(*MODEL_FAILURES):
            moved = _trace_layer_outputs(network, _swap_signal(network, three))
            parts = [(at, axis) for at, axis in parts if not torch.equal(moved[at][0], of_three[at][0])] or parts
    return tuple(parts) or FIRST_OUTPUT


def _is_bypassed(network: Network, rows: Rows) -> bool:
    """Whether the logits still follow the input while the layer's output is held fixed."""
    with network.running(gradients=False):
        logits, held = network.evaluate_all(rows)
        try:
            others, _ = network.evaluate_all(_swap_signal(network, rows), lambda _: held.detach().clone())
        except MODEL_FAILURES:  # It takes only rows like the data's, so whole rows change places.
            others, _ = network.evaluate_all(take(rows, [-1, *range(count(rows) - 1)]), lambda _: held.detach().clone())
    size = logits.abs().amax(dim=0)
    return bool(((others - logits).abs() > _ROUNDING * size.clamp(min=size.median())).any())


def check_layer(network: Network, rows: Rows, known_parts: LayerParts | None) -> None:
    """Set the outputs of the layer that the network is measured on, and refuse a layer that the signal goes around."""
    network.tap.parts = known_parts or _find_parts(network, rows)
    if _is_bypassed(network, rows):
        refuse(
            "bypassed_layer",
            f"Part of the signal goes around the layer {network.layer!r}, by a skip connection, another branch or "
            "another input, so there is no network after that layer to measure. Give --layer a module that carries "
            "all of it, such as the whole block; `concap layers` finds them.",
        )


def _find_obstacle(model: Model, layer: str, rows: Rows) -> str | None:
    """Say why tangents cannot be taken at this layer, if they cannot."""
    network = replace(model, layer=layer).build()
    try:
        if model.output_key:
            with network.running(gradients=False):
                network.output_key = find_logits(network.call(rows), count(rows), model.output_key)
        network.tap.parts = _find_parts(network, rows)
        if _is_bypassed(network, rows) and not is_accepted("bypassed_layer"):
            return "Part of the signal goes around it, so there is no network after it."
        with network.running(gradients=True):
            logits, features = network.evaluate(rows)
            network.gradient(logits, features, torch.ones_like(logits), keep=False)
    except MODEL_FAILURES as error:
        return str(error)
    return None


def _sort_by_forward_order(model: Model, layers: Sequence[str], rows: Rows) -> list[str]:
    """Sort the layers by when each gives its output. One that gives none comes first."""
    network = replace(model, layer=layers[0]).build()
    finished: list[nn.Module] = []
    parts = {name: network.module.get_submodule(name) for name in layers}
    for part in parts.values():
        part.register_forward_hook(lambda module, *_: finished.append(module))
    with contextlib.suppress(InputError):
        network.forward(rows)
    return sorted(layers, key=lambda name: finished.index(parts[name]) if parts[name] in finished else -1)


def find_layers(model: Model, globs: Sequence[str], rows: Rows) -> tuple[list[str], list[str]]:
    """Return the layers to measure at, and a note for each that only a wildcard matches and that cannot be measured.

    A layer that is named outright and cannot be measured comes first, so that its run is refused before any work.
    """
    model.at_layer(globs[0])  # This refuses a model that hides its layers.
    names = [name for name, _ in model.build().module.named_modules(remove_duplicate=False) if name]
    for glob in globs:
        if not any(name == glob or fnmatchcase(name, glob) for name in names):
            shallow = ", ".join(sorted(names, key=lambda name: name.count("."))[:_MAX_LISTED]) or "none"
            raise InputError(
                f"--layer {glob!r} matches none of the model's {len(names)} layers. They begin: {shallow}."
            )
    matched = [name for name in names if name in globs or any(fnmatchcase(name, glob) for glob in globs)]
    with single_threaded():
        obstacles = {name: _find_obstacle(model, name, rows) for name in matched}
        # If none can be measured, the fault may lie with the model or the data, and the first run will name it.
        kept = [name for name in matched if name in globs or not obstacles[name]] or matched
        notes = [f"{name} was left out. {obstacles[name]}" for name in matched if name not in kept]
        return sorted(_sort_by_forward_order(model, kept, rows), key=lambda name: not obstacles[name]), notes
