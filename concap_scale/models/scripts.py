"""Undoes what tracing bakes into a TorchScript graph, and finds the RNNs in scripted and exported graphs.

A trace records the device of the machine that made it, and that machine's cuDNN flags, which outrank the global ones.
"""

import io
import re
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

LOAD_LOCK = threading.Lock()

_RECURRENT = re.compile(r"aten(::|\.)(lstm|gru|rnn_tanh|rnn_relu)\b")
_CONVOLUTION_FLAGS = {9: False, 10: True, 12: False}  # benchmark, deterministic and allow_tf32, by their position


def is_recurrent(module: nn.Module) -> bool:
    for part in module.modules():
        if isinstance(part, torch.jit.ScriptModule):
            operations = [node.kind() for graph in _graphs(part) for node in _nodes(graph)]
        else:
            operations = (
                [str(node.target) for node in part.graph.nodes] if isinstance(part, torch.fx.GraphModule) else []
            )
        if isinstance(part, nn.RNNBase) or any(map(_RECURRENT.match, operations)):
            return True
    return False


def with_own_graphs(module: nn.Module, device: str) -> nn.Module:
    """Replaces each TorchScript module in `module` by one that runs on `device`, in full precision."""
    if not isinstance(module, torch.jit.ScriptModule):
        for name, child in list(module._modules.items()):
            module._modules[name] = None if child is None else with_own_graphs(child, device)
        return module
    if not any(True for _ in _baked_inputs(module, device)):
        return module
    # Copies of a script share its graphs, also with the caller's. One that is loaded anew has its own.
    with LOAD_LOCK:
        module = torch.jit.load(io.BytesIO(module.save_to_buffer()))
    for graph, node, position, value in list(_baked_inputs(module, device)):
        constant = graph.insertConstant(value)
        constant.node().moveBefore(node)
        node.replaceInput(position, constant)
    return module


def _baked_inputs(module: nn.Module, device: str) -> Iterator[tuple[Any, Any, int, Any]]:
    """Each constant input that must change, as its graph, its node, its position and its new value."""
    for graph in (graph for part in module.modules() for graph in _graphs(part)):
        for node in _nodes(graph):
            flags = _CONVOLUTION_FLAGS if node.kind() == "aten::_convolution" else {}
            for position, given in enumerate(node.inputs()):
                if given.node().kind() != "prim::Constant":
                    continue
                is_device = given.type().kind() == "DeviceObjType" and not _makes_lengths(node)
                wanted = torch.device(device) if is_device else flags.get(position)
                if wanted is not None and given.toIValue() != wanted:
                    yield graph, node, position, wanted


def _makes_lengths(node: Any) -> bool:
    """The lengths of packed sequences must stay on the CPU, wherever the model runs."""
    uses = [use for output in node.outputs() for use in output.uses()]
    return any(
        (use.user.kind() == "aten::_pack_padded_sequence" and use.offset == 1)
        or (use.user.kind() in ("aten::to", "aten::sort") and _makes_lengths(use.user))
        for use in uses
    )


def _graphs(script: Any) -> list[Any]:
    return [script._c._get_method(name).graph for name in script._c._method_names()]


def _nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes(inner)
