"""Which of a network's ReLUs are on, read from its autograd graph.

The graph shows modules, functional calls, TorchScript and exported programs alike, and only the ReLUs that reach
the outputs. It also shows whether anything else in the network bends.
"""

import functools
import re
from collections import Counter
from collections.abc import Iterator
from operator import methodcaller

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from concap_scale.errors import InputError
from concap_scale.models import Network
from concap_scale.models.network import Rows, count, graph_nodes, take

# These operations are affine in all their inputs together. Batch norm is so only in eval mode.
_AFFINE = re.compile(
    r"AccumulateGrad|Add|Sub|Rsub|Neg|Sum|Mean|Cat|Stack|Clone|ToCopy|Alias|(Unsafe)?View|Reshape(Alias)?|AsStrided"
    r"|T|Transpose|Permute|Squeeze|Unsqueeze|Expand|Repeat|Slice|Select|Index(Select)?|Unbind|(Unsafe)?Split\w*"
    r"|Flip|Roll|\w+Pad(Nd|\dD)|(Adaptive)?AvgPool\dD|Upsample\w+|Pixel(Uns|S)huffle|NativeBatchNorm\w*"
)
# These are affine as long as only one factor depends on the input.
_PRODUCTS = re.compile(r"Mul|Mm|Mv|Bmm|Dot|Addmm|Addmv|Linear|(Mkldnn)?Convolution")


def _name_operation(node: Node) -> str:
    return re.sub(r"Backward\d*$", "", node.name().rpartition("::")[2])


def _get_saved(node: Node, name: str) -> Tensor | None:
    return getattr(node, f"_saved_{name}", None)


def _is_affine(node: Node) -> bool:
    operation, varying = _name_operation(node), [source is not None for source, _ in node.next_functions]
    if operation == "Div":
        return not any(varying[1:])
    if operation == "NativeBatchNorm" and getattr(node, "_saved_training", True):
        return False  # It has no running statistics, or is an instance norm.
    if _PRODUCTS.fullmatch(operation):
        factors = varying[1:] if operation.startswith("Add") else varying  # The first input of addmm is its bias.
        return sum(factors) <= 1
    return bool(_AFFINE.fullmatch(operation))


def _find_constants(nodes: list[Node]) -> set[tuple[str, torch.Size]]:
    """Return the operation and the shape of each tensor that the graph takes for a constant."""
    found = set()
    for node in filter(_is_affine, nodes):
        for name in dir(node):
            saved = getattr(node, name) if name.startswith("_saved_") else None
            if isinstance(saved, Tensor) and not saved.requires_grad:
                found.add((_name_operation(node), saved.shape))
    return found


def _read_gate(node: Node) -> Tensor | None:
    """Return the side of its kink that each unit is on, as the gradient sees it, or None if this is not a ReLU."""
    operation = _name_operation(node)
    if operation in ("Relu", "LeakyRelu", "PreluKernel"):
        values = _get_saved(node, "result" if hasattr(node, "_saved_result") else "self")
        return None if values is None else values > 0
    if operation in ("Clamp", "ClampMin") and _get_saved(node, "max") is None:
        values, floor = _get_saved(node, "self"), _get_saved(node, "min")
        if values is not None and floor is not None and not getattr(floor, "requires_grad", False):
            return values >= floor
    return None


def _read_gates(nodes: list[Node]) -> dict[Node, Tensor]:
    states = {node: _read_gate(node) for node in nodes}
    return {node: on for node, on in states.items() if on is not None}


class ReluStates:
    """The ReLU layers of a private `network`, in running order, found by running it on copies of one point.

    No batch has a single row, since an exported model may pad that to two.
    """

    def __init__(self, network: Network, one: Rows) -> None:
        self._network = network
        makers: dict[Node, str] = {}
        hooks = [
            part.register_forward_hook(functools.partial(_note_maker, makers, name))
            for name, part in network.module.named_modules()
            if name and not isinstance(part, torch.jit.ScriptModule) and not any(part.children())
        ]
        nodes = self._trace_graph(take(one, [0, 0]))
        for hook in hooks:
            hook.remove()
        gates = _read_gates(nodes)
        self.names = list(_name_gates(list(gates), makers))
        self.units = [on.numel() // 2 for on in gates.values()]
        nodes_of_three = self._trace_graph(take(one, [0, 0, 0]))
        bends = {_name_operation(node) for node in nodes if node not in gates and not _is_affine(node)}
        # A constant that grows with the batch is made from the points, as the mask in `x * (x > 0)` is.
        masked = {operation for operation, _ in _find_constants(nodes) ^ _find_constants(nodes_of_three)}
        self.other_nonlinearities = sorted(bends | masked)
        if not gates:
            raise InputError(
                f"Found no ReLU between the model's {'input' if network.layer is None else 'layer'} and its outputs, "
                f"so it has no activation patterns. It bends by: {', '.join(self.other_nonlinearities) or 'nothing'}."
            )
        self._shapes = [on.shape for on in gates.values()]
        self._batch_axes = self._find_batch_axes(list(_read_gates(nodes_of_three).values()))

    def read(self, points: Rows) -> list[np.ndarray]:
        """Return a (B, bytes) array for each layer, with one bit per unit."""
        size = count(points)
        if size == 1:
            return [layer[:1] for layer in self.read(take(points, [0, 0]))]
        masks = list(_read_gates(self._trace_graph(points)).values())
        expected = [
            (*shape[:a], size, *shape[a + 1 :]) for shape, a in zip(self._shapes, self._batch_axes, strict=True)
        ]
        if [mask.shape for mask in masks] != expected:
            raise _explain_irregular()
        rows = (mask.movedim(axis, 0).reshape(size, -1) for mask, axis in zip(masks, self._batch_axes, strict=True))
        return [np.packbits(row.contiguous().numpy(), axis=1) for row in rows]

    def _trace_graph(self, points: Rows) -> list[Node]:
        """Run the network, and return the nodes behind its outputs in the order in which they ran."""
        with self._network.running(gradients=True):
            return sorted(graph_nodes(self._network.evaluate(points)[0]), key=methodcaller("_sequence_nr"))

    def _find_batch_axes(self, of_three: list[Tensor]) -> list[int]:
        """Find the axis of each layer that grows with the batch. In a sequence model it may be the second."""
        sizes = [list(zip(two, mask.shape, strict=False)) for two, mask in zip(self._shapes, of_three, strict=False)]
        if len(of_three) != len(self._shapes) or not all((2, 3) in pairs for pairs in sizes):
            raise _explain_irregular()
        return [pairs.index((2, 3)) for pairs in sizes]


def _explain_irregular() -> InputError:
    return InputError(
        "The model's ReLUs cannot be read point by point: each must run for every batch, with the batch as one of "
        "its axes. Give the model as a factory, or export it with a dynamic batch size."
    )


def _note_maker(makers: dict[Node, str], name: str, module: nn.Module, inputs: tuple, output: object) -> None:
    if isinstance(output, Tensor) and output.grad_fn is not None:
        makers.setdefault(output.grad_fn, name)


def _name_gates(gates: list[Node], makers: dict[Node, str]) -> Iterator[str]:
    """Name each gate after its ReLU module, or else after the module that feeds it. A second use is numbered."""
    uses: Counter[str] = Counter()
    for node in gates:
        source = node.next_functions[0][0]
        feeder = None if source is None else makers.get(source)
        name = makers.get(node) or (f"relu({feeder})" if feeder else "relu")
        uses[name] += 1
        yield name if uses[name] == 1 else f"{name} #{uses[name]}"
