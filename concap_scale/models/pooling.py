"""A cheaper backward pass through a convolution that is followed by a max-pool, on the CPU.

A max-pool passes a gradient to one unit of each window, and a ReLU before it stops about half of those. Torch writes
these few values into a dense array and convolves all its zeros. Here each unit that does get a gradient adds its own
filter to the input's gradient, and the list of those units is made once for all the outputs.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode

from concap_scale.models.copies import Keywords

_POOLS = (nn.functional.max_pool2d, torch.max_pool2d, torch.ops.aten.max_pool2d.default)
_MIN_PRODUCTS = 100_000  # With fewer for each sample, torch is done before the kernels have loaded.
_MAX_WEIGHTS = 250_000  # The filters are read once per unit, so they must stay in the cache.
_MIN_SHRINKAGE = 3  # The pool must take at least this many units for each one that it gives.


class SecondDerivative(Exception):
    """The model differentiates itself inside its forward pass, so it needs torch's own differentiable backward pass."""


class _Chain(NamedTuple):
    """A convolution, then perhaps a BatchNorm in eval mode, then perhaps a ReLU."""

    source: Tensor
    filters: Tensor  # with the BatchNorm's scale
    stride: tuple[int, int]
    padding: tuple[int, int]
    rectified: bool


class SparsePooling(TorchFunctionMode):
    """While it is active, each max-pool of such a chain is linked in the graph straight to the convolution's input.

    The chain is recognised in the autograd graph, so it may be written with modules or with functions. Its own nodes
    stay in the graph for anything else that uses its results.
    """

    def __torch_function__(self, func: Callable, _: object, args: Sequence = (), kwargs: Keywords = None) -> object:
        kwargs = kwargs or {}
        if func in _POOLS and args and torch.is_grad_enabled():
            # What a node has saved is private to torch. Without it, torch's own pooling is only slower.
            with suppress(AttributeError, TypeError):
                pooled = _link_pool(args[0], lambda units: func(units, *args[1:], **kwargs))
                if pooled is not None:
                    return pooled
        return func(*args, **kwargs)


def _link_pool(given: Tensor, pool: Callable[[Tensor], Tensor]) -> Tensor | None:
    """Return `pool(given)`, linked in the graph to the input of its chain, or None if that would not pay."""
    chain = _find_chain(given)
    if chain is None:
        return None
    # Torch pools several times faster with the channels last, and picks the same unit of a tie.
    units = given.detach().contiguous(memory_format=torch.channels_last).requires_grad_()
    pooled = pool(units)
    if units.numel() < _MIN_SHRINKAGE * pooled.numel():
        return None
    values = pooled.detach().clone(
        memory_format=torch.contiguous_format if given.is_contiguous() else torch.channels_last
    )
    winners = pooled.grad_fn._saved_result1  # type: ignore[union-attr]
    return _Pooled.apply(chain.source, chain, [values, winners], units.shape[2:])


def _find_chain(units: Tensor) -> _Chain | None:
    """Return the chain that made `units`, if there is one that the sparse backward pass suits."""
    # Under activation checkpointing, the saved tensors cannot be read before the backward pass.
    if torch._C._autograd._top_saved_tensors_default_hooks(False) is not None:
        return None
    node: Any = units.grad_fn
    scale = None
    rectified = _is_node(node, "ReluBackward0")
    if rectified:
        node = node.next_functions[0][0]
    if _is_node(node, "NativeBatchNormBackward0") and not node._saved_training:
        scale = (node._saved_running_var + node._saved_eps).rsqrt()
        scale = scale if node._saved_weight is None else scale * node._saved_weight
        node = node.next_functions[0][0]
    if not _is_node(node, "ConvolutionBackward0") or units.ndim != 4 or units.dtype != torch.float32:
        return None
    filters = node._saved_weight
    is_plain = not node._saved_transposed and node._saved_groups == 1 and set(node._saved_dilation) == {1}
    if not is_plain or filters.numel() > _MAX_WEIGHTS or filters.numel() * units[0, 0].numel() < _MIN_PRODUCTS:
        return None
    filters = filters if scale is None else filters * scale[:, None, None, None]
    stride, padding = ((pair[0], pair[-1]) for pair in (node._saved_stride, node._saved_padding))
    return _Chain(node._saved_input, filters, stride, padding, rectified)


def _is_node(node: Node | None, name: str) -> bool:
    """Whether the node is of this kind, with weights that do not depend on the input."""
    return node is not None and node.name() == name and all(other is None for other, _ in node.next_functions[1:])


class _Pooled(torch.autograd.Function):
    """Passes on values that are already pooled, and computes their gradient in the chain's input."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, chain: _Chain, pooled: list[Tensor], size: torch.Size) -> Tensor:
        from concap_scale.models.pooling_kernels import LANES, list_units

        values, winners = pooled
        passes = values > 0 if chain.rectified else torch.ones_like(values, dtype=torch.bool)
        ctx.units = list_units(_by_position(winners), _by_position(passes), size.numel())
        filters = chain.filters.permute(0, 2, 3, 1).flatten(1)
        ctx.filters = nn.functional.pad(filters, (0, -filters.shape[1] % LANES)).contiguous().numpy()
        ctx.shape, ctx.padding = source.shape, chain.padding
        channels, height, width = chain.filters.shape[1:]
        row_size = (source.shape[3] + 2 * chain.padding[1]) * channels
        rows, columns = (np.arange(n) * step for n, step in zip(size, chain.stride, strict=True))
        ctx.corners = (rows[:, None] * row_size + columns * channels).ravel().astype(np.uint64)
        ctx.offsets = (np.arange(height)[:, None] * row_size + np.arange(width * channels)).astype(np.uint64)
        return values

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        from concap_scale.models.pooling_kernels import add_filters

        if torch.is_grad_enabled():
            raise SecondDerivative
        (n_rows, channels, height, width), (top, left) = ctx.shape, ctx.padding
        padded = gradient.new_zeros((n_rows, height + 2 * top, width + 2 * left, channels))
        of_units = _by_position(gradient).reshape(n_rows, -1)
        starts, units, owners = ctx.units
        add_filters(of_units, starts, units, owners, ctx.filters, ctx.corners, ctx.offsets, padded.flatten(1).numpy())
        return padded[:, top : top + height, left : left + width].permute(0, 3, 1, 2), None, None, None


def _by_position(tensor: Tensor) -> np.ndarray:
    """Rearrange (B, channels, height, width) as (B, positions, channels)."""
    return tensor.detach().permute(0, 2, 3, 1).contiguous().flatten(1, 2).numpy()
