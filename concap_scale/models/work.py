"""Measures the memory, the flops and the operations that a model takes for one tangent, from which a run is planned."""

import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from concap_scale.models.copies import Keywords, named_tensors
from concap_scale.models.failures import MODEL_FAILURES
from concap_scale.models.network import Network, Rows, count, graph_nodes

# The widest layer holds this many tensors at once: its input and output, their gradients, and oneDNN's two copies.
_WIDEST_COPIES = 6
_one_counter = threading.Lock()  # A dispatch mode sets a flag of the whole process, and puts back what it found.


def _recurrent_flops(steps: Tensor, from_input: Tensor, from_state: Tensor, *_: object, **__: object) -> int:
    return 2 * steps.shape[:-1].numel() * (from_input.numel() + from_state.numel())


# Torch has formulas for products, convolutions and attention, but none for these kernels of the CPU.
_aten = torch.ops.aten
_FORMULAS: dict[object, Callable[..., int]] = {
    **flop_registry,
    _aten._scaled_dot_product_flash_attention_for_cpu: flop_registry[_aten._scaled_dot_product_flash_attention],
    _aten._scaled_dot_product_flash_attention_for_cpu_backward: flop_registry[
        _aten._scaled_dot_product_flash_attention_backward
    ],
    _aten.mkldnn_rnn_layer: _recurrent_flops,
    _aten.mkldnn_rnn_layer_backward: _recurrent_flops,
}


class WorkCounter(TorchDispatchMode):
    """Counts the flops and the operations of its block. Torch's own counter takes two seconds to import a compiler."""

    flops = operations = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, operation: Any, _: object, args: Sequence = (), kwargs: Keywords = None) -> object:
        result = operation(*args, **(kwargs or {}))
        self.operations += not operation.is_view
        if operation.overloadpacket in _FORMULAS:
            self.flops += _FORMULAS[operation.overloadpacket](*args, **(kwargs or {}), out_val=result)
        return result


def count_work(network: Network, rows: Rows) -> tuple[int, int, int]:
    """Return the flops of one sample's forward and backward pass, and the operations of a backward pass.

    All three are 0 if the model does not run under the counter.
    """
    with suppress(*MODEL_FAILURES), _one_counter, network.running(gradients=True):
        with WorkCounter() as forward:
            logits, features = network.evaluate(rows)
        with WorkCounter() as backward:
            network.gradient(logits, features, torch.ones_like(logits), keep=False)
        return forward.flops // count(rows), backward.flops // count(rows), backward.operations
    return 0, 0, 0


def measure_activation_bytes(network: Network, rows: Rows) -> int:
    """Return the memory that one sample's tangent takes: what its graph saves, plus copies of the widest tensor."""
    weights = {t.untyped_storage().data_ptr() for t in named_tensors(network.module).values() if not t.is_sparse}
    saved: dict[int, int] = {}
    row_bytes = sum(values.nbytes for values in rows.values()) if isinstance(rows, dict) else rows.nbytes
    sizes = [row_bytes]

    def on_save(tensor: Tensor) -> Tensor:
        if not tensor.is_sparse and tensor.untyped_storage().data_ptr() not in weights:
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    def measure(values: object) -> None:
        values = values if isinstance(values, tuple | list) else [values]
        sizes.extend(v.numel() * v.itemsize for v in values if isinstance(v, Tensor))

    with network.running(gradients=True), ExitStack() as hooks:
        for part in network.module.modules():  # Layers before --layer are in no graph, so hooks measure them.
            if not isinstance(part, torch.jit.ScriptModule):
                hooks.enter_context(part.register_forward_hook(lambda _, __, output: measure(output)))
        with torch.autograd.graph.saved_tensors_hooks(on_save, lambda tensor: tensor):
            logits, features = network.evaluate(rows)
        for node in graph_nodes(logits):
            node.register_prehook(measure)
        network.gradient(logits, features, torch.ones_like(logits), keep=False)
    inputs = 2 * (row_bytes + features.numel() * features.itemsize)
    return -(-(sum(saved.values()) + _WIDEST_COPIES * max(sizes) + inputs) // count(rows))
