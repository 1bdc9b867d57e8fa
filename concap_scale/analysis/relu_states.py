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

# Affine in all their inputs together. Batch norm is, in eval mode.
_AFFINE = re.compile(
    r"AccumulateGrad|Add|Sub|Rsub|Neg|Sum|Mean|Cat|Stack|Clone|ToCopy|Alias|(Unsafe)?View|Reshape(Alias)?|AsStrided"
    r"|T|Transpose|Permute|Squeeze|Unsqueeze|Expand|Repeat|Slice|Select|Index(Select)?|Unbind|(Unsafe)?Split\w*"
    r"|Flip|Roll|\w+Pad(Nd|\dD)|(Adaptive)?AvgPool\dD|Upsample\w+|Pixel(Uns|S)huffle|NativeBatchNorm\w*"
)
# Affine as long as only one factor depends on the input.
_PRODUCTS = re.compile(r"Mul|Mm|Mv|Bmm|Dot|Addmm|Addmv|Linear|(Mkldnn)?Convolution")


def _operation(node: Node) -> str:
    return re.sub(r"Backward\d*$", "", node.name().rpartition("::")[2])


def _saved(node: Node, name: str) -> Tensor | None:
    return getattr(node, f"_saved_{name}", None)


def _is_affine(node: Node) -> bool:
    operation, varying = _operation(node), [source is not None for source, _ in node.next_functions]
    if operation == "Div":
        return not any(varying[1:])
    if operation == "NativeBatchNorm" and getattr(node, "_saved_training", True):
        return False  # It has no running statistics, or is an instance norm.
    if _PRODUCTS.fullmatch(operation):
        return sum(varying[operation.startswith("Add") :]) <= 1
    return bool(_AFFINE.fullmatch(operation))


def _constants(nodes: list[Node]) -> set[tuple[str, torch.Size]]:
    """Return the operation and the shape of each tensor that the graph takes for a constant."""
    found = set()
    for node in filter(_is_affine, nodes):
        for name in dir(node):
            saved = getattr(node, name) if name.startswith("_saved_") else None
            if isinstance(saved, Tensor) and not saved.requires_grad:
                found.add((_operation(node), saved.shape))
    return found


def _is_on(node: Node) -> Tensor | None:
    """The side of its kink that each unit is on, as the gradient sees it. None if this is not a ReLU."""
    operation = _operation(node)
    if operation in ("Relu", "LeakyRelu", "PreluKernel"):
        values = _saved(node, "result" if hasattr(node, "_saved_result") else "self")
        return None if values is None else values > 0
    if operation in ("Clamp", "ClampMin") and _saved(node, "max") is None:
        values, floor = _saved(node, "self"), _saved(node, "min")
        if values is not None and floor is not None and not getattr(floor, "requires_grad", False):
            return values >= floor
    return None


def _gates(nodes: list[Node]) -> dict[Node, Tensor]:
    states = {node: _is_on(node) for node in nodes}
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
        nodes = self._graph(take(one, [0, 0]))
        for hook in hooks:
            hook.remove()
        gates = _gates(nodes)
        self.names = list(_names(list(gates), makers))
        self.units = [on.numel() // 2 for on in gates.values()]
        nodes_of_three = self._graph(take(one, [0, 0, 0]))
        bends = {_operation(node) for node in nodes if node not in gates and not _is_affine(node)}
        # A constant that grows with the batch is made from the points, as the mask in `x * (x > 0)` is.
        masked = {operation for operation, _ in _constants(nodes) ^ _constants(nodes_of_three)}
        self.other_nonlinearities = sorted(bends | masked)
        if not gates:
            raise InputError(
                f"Found no ReLU between the model's {'input' if network.layer is None else 'layer'} and its outputs, "
                f"so it has no activation patterns. It bends by: {', '.join(self.other_nonlinearities) or 'nothing'}."
            )
        self._shapes = [on.shape for on in gates.values()]
        self._batch_axes = self._find_batch_axes(list(_gates(nodes_of_three).values()))

    def read(self, points: Rows) -> list[np.ndarray]:
        """For each layer, (B, bytes) with one bit per unit."""
        size = count(points)
        if size == 1:
            return [layer[:1] for layer in self.read(take(points, [0, 0]))]
        masks = self._masks(points)
        expected = [
            (*shape[:a], size, *shape[a + 1 :]) for shape, a in zip(self._shapes, self._batch_axes, strict=True)
        ]
        if [mask.shape for mask in masks] != expected:
            raise _irregular()
        rows = (mask.movedim(axis, 0).reshape(size, -1) for mask, axis in zip(masks, self._batch_axes, strict=True))
        return [np.packbits(row.contiguous().numpy(), axis=1) for row in rows]

    def _graph(self, points: Rows) -> list[Node]:
        """The nodes behind the outputs, in the order in which they ran."""
        with self._network.running(gradients=True):
            return sorted(graph_nodes(self._network.evaluate(points)[0]), key=methodcaller("_sequence_nr"))

    def _masks(self, points: Rows) -> list[Tensor]:
        return list(_gates(self._graph(points)).values())

    def _find_batch_axes(self, of_three: list[Tensor]) -> list[int]:
        """Sequence models keep the batch on their second axis."""
        sizes = [list(zip(two, mask.shape, strict=False)) for two, mask in zip(self._shapes, of_three, strict=False)]
        if len(of_three) != len(self._shapes) or not all((2, 3) in pairs for pairs in sizes):
            raise _irregular()
        return [pairs.index((2, 3)) for pairs in sizes]


def _irregular() -> InputError:
    return InputError(
        "The model's ReLUs cannot be read point by point: each must run for every batch, with the batch as one of "
        "its axes. Give the model as a factory, or export it with a dynamic batch size."
    )


def _note_maker(makers: dict[Node, str], name: str, module: nn.Module, inputs: tuple, output: object) -> None:
    if isinstance(output, Tensor) and output.grad_fn is not None:
        makers.setdefault(output.grad_fn, name)


def _names(gates: list[Node], makers: dict[Node, str]) -> Iterator[str]:
    """A ReLU module's own name, or else that of the module that feeds it. A second use is numbered."""
    uses: Counter[str] = Counter()
    for node in gates:
        source = node.next_functions[0][0]
        feeder = None if source is None else makers.get(source)
        name = makers.get(node) or (f"relu({feeder})" if feeder else "relu")
        uses[name] += 1
        yield name if uses[name] == 1 else f"{name} #{uses[name]}"
