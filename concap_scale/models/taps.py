"""Starts the autograd graph at a layer's output, which may be several tensors."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from concap_scale.errors import InputError
from concap_scale.models.outputs import float_tensors, with_tensors

# Each measured tensor's position among the layer's floating outputs, and the axis that runs over the batch in it.
Parts = tuple[tuple[int, int], ...]
FIRST_OUTPUT: Parts = ((0, 0),)
Change = Callable[[Tensor], Tensor]


class Tap:
    """A forward hook that joins the layer's `parts` into one (B, D) leaf, and lets the network go on from that."""

    def __init__(self, name: str | None, parts: Parts) -> None:
        self.name, self.parts = name, parts
        self.stop()

    def start(self, n_rows: int, change: Change | None) -> list[Tensor]:
        """Return the list that the leaves of the next passes go to. `change` is applied to their values first."""
        self._n_rows, self._change = n_rows, change
        self._leaves: list[Tensor] = []
        return self._leaves

    def stop(self) -> None:
        self.start(0, None)

    def __call__(self, module: nn.Module, inputs: object, output: object) -> object:
        if not self._n_rows:
            return None
        tensors = list(float_tensors(output).items())
        if not tensors:
            raise InputError(f"The layer {self.name!r} gives no float tensor. Give --layer another module.")
        by_row = [tensors[position][1].detach().movedim(axis, 0) for position, axis in self.parts]
        if by_row[0].shape[:1] != (self._n_rows,):
            raise InputError(
                f"The layer {self.name!r} gives shape {tuple(by_row[0].shape)} for {self._n_rows} samples. "
                "Give --layer a module whose output has an axis for the batch."
            )
        values = torch.cat([part.reshape(self._n_rows, -1) for part in by_row], dim=1)
        leaf = (values if self._change is None else self._change(values)).requires_grad_()
        self._leaves.append(leaf)
        replaced = {}
        with torch.enable_grad():  # A frozen backbone is often run under no_grad.
            pieces = leaf.split([part.numel() // self._n_rows for part in by_row], dim=1)
            for (position, axis), part, piece in zip(self.parts, by_row, pieces, strict=True):
                key, original = tensors[position]
                # The copy has the original's strides, on which a later view() may rely.
                replaced[key] = torch.empty_like(original).copy_(piece.reshape(part.shape).movedim(0, axis))
        return with_tensors(output, replaced)
