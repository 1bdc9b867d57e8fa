"""A private copy of a model, and its tangents."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from concap_scale.errors import InputError
from concap_scale.models.torch_settings import follow_thread_limit, full_precision, without_cudnn

_MAX_LISTED_LAYERS = 60
_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)


class Tangents(NamedTuple):
    """Concept b is `z -> logits[b] + weights[b] @ (z - features[b])`. All are float32."""

    logits: np.ndarray  # (B, U)
    weights: np.ndarray  # (B, U, D)
    features: np.ndarray  # (B, D)


class Network:
    """Runs `module`, a private frozen copy in float32 and eval mode. Only one thread may use it at a time."""

    def __init__(self, module: nn.Module, layer: str | None = None, device: str = "cpu") -> None:
        self.module = module
        self.layer = layer
        self.device = torch.device(device)
        self._tapped: list[Tensor] = []
        self._recurrent = any(isinstance(part, nn.RNNBase) for part in module.modules())
        for name, part in module.named_modules():
            if isinstance(part, _EMBEDDINGS):
                part.register_forward_pre_hook(_TokenGate(name, allowed=layer is not None))
        if layer is not None:
            _find_layer(module, layer).register_forward_hook(_Tap(layer, self._tapped))

    def tangents(self, x: np.ndarray) -> Tangents:
        """Takes one backward pass per output over the whole batch, which is right only if samples do not interact."""
        with self.running(gradients=True):
            logits, features = self.evaluate(x)
            n_rows, n_outputs = logits.shape
            weights = features.new_empty((n_rows, n_outputs, *features.shape[1:]))
            for output in range(n_outputs):
                chosen = torch.zeros_like(logits)
                chosen[:, output] = 1
                weights[:, output] = self.gradient(logits, features, chosen, keep=output < n_outputs - 1)
            return Tangents(_rows(logits), weights.reshape(n_rows, n_outputs, -1).cpu().numpy(), _rows(features))

    def forward(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(B, U) logits and (B, D) features, without gradients."""
        with self.running(gradients=False):
            logits, features = self.evaluate(x)
            return _rows(logits), _rows(features)

    @contextmanager
    def running(self, *, gradients: bool) -> Iterator[None]:
        """Puts torch in the modes that `evaluate` and `gradient` need, whatever modes the caller has set."""
        follow_thread_limit()
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(gradients))
            stack.enter_context(torch.autocast(self.device.type, enabled=False))
            # TorchScript otherwise fuses after a few calls, and later batches would round differently.
            stack.enter_context(torch.jit.optimized_execution(False))
            stack.enter_context(full_precision)
            if self._recurrent and self.device.type == "cuda":
                stack.enter_context(without_cudnn)  # cuDNN has no RNN backward pass in eval mode
            yield

    def evaluate(self, x: np.ndarray) -> tuple[Tensor, Tensor]:
        """The (B, U) logits, and the tensor that tangents are taken at: the input, or the output of the layer."""
        inputs = torch.tensor(np.ascontiguousarray(x), dtype=torch.float32, device=self.device)
        if self.layer is None:
            # The clone lets the first layer work in place.
            return as_logits(self.module(inputs.requires_grad_().clone()), len(x)), inputs
        try:
            logits, tapped = as_logits(self.module(inputs), len(x)), self._tapped.copy()
        finally:
            self._tapped.clear()
        if len(tapped) != 1:
            raise InputError(
                f"The layer {self.layer!r} runs {len(tapped)} times in a forward pass. "
                "Give --layer a module that runs exactly once."
            )
        if tapped[0].shape[:1] != (len(x),):
            raise InputError(
                f"The layer {self.layer!r} gives shape {tuple(tapped[0].shape)} for {len(x)} samples. "
                "Give --layer a module whose output has the batch as its first axis."
            )
        return logits, tapped[0]

    def gradient(self, logits: Tensor, features: Tensor, along: Tensor, *, keep: bool) -> Tensor:
        """The gradient of `sum(logits * along)` in `features`. With `keep`, the graph stays for another call."""
        if logits.requires_grad:
            (found,) = torch.autograd.grad(logits, features, along, retain_graph=keep, allow_unused=True)
            if found is not None:
                return found
        source = "its input" if self.layer is None else f"the layer {self.layer!r}"
        raise InputError(
            f"The model's graph is cut off from {source}, so its outputs have no gradient. Look in `forward` "
            "for detach(), no_grad, NumPy or a cast to integer tokens, and remove it or give --layer a module "
            "that comes after it."
        )


class _Tap:
    """A forward hook that starts the graph at a layer's output."""

    def __init__(self, name: str, tapped: list[Tensor]) -> None:
        self._name, self._tapped = name, tapped

    def __call__(self, module: nn.Module, inputs: Any, output: Any) -> Any:
        first = output[0] if type(output) in (tuple, list) and output else output
        if not isinstance(first, Tensor) or not first.is_floating_point():
            raise InputError(f"The layer {self._name!r} gives no float tensor. Give --layer another module.")
        leaf = first.detach().clone().requires_grad_()
        self._tapped.append(leaf)
        with torch.enable_grad():  # a frozen backbone is often run under no_grad
            return leaf.clone() if first is output else type(output)([leaf.clone(), *output[1:]])


class _TokenGate:
    """Turns float32 points back into token ids as they enter an embedding. Ids below 2^24 are exact in float32."""

    def __init__(self, name: str, *, allowed: bool) -> None:
        self._name, self._allowed = name, allowed

    def __call__(self, module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if not inputs or not inputs[0].is_floating_point():
            return None
        if not self._allowed:
            raise InputError(
                f"The model takes integer tokens, which have no gradient. Add --layer {self._name} to measure "
                "it from the output of its embedding."
            )
        tokens = inputs[0].long()
        if (tokens != inputs[0]).any():
            raise InputError(
                f"The embedding {self._name!r} takes integer tokens, but the points are not whole numbers. "
                "Leave out --scale, --shift, --mean and --std."
            )
        return (tokens, *inputs[1:])


def _find_layer(module: nn.Module, name: str) -> nn.Module:
    if isinstance(module, torch.jit.ScriptModule):
        raise InputError("--layer cannot look inside TorchScript. Give the model as a factory with weights.")
    layers = {key: part for key, part in module.named_modules(remove_duplicate=False) if key}
    if name in layers:
        return layers[name]
    names = sorted(layers, key=lambda key: key.count("."))[:_MAX_LISTED_LAYERS]
    shown = ", ".join(key for key in layers if key in names) or "none"
    more = f" and {len(layers) - len(names)} deeper ones" if len(layers) > len(names) else ""
    raise InputError(f"The model has no layer {name!r}. Its layers are: {shown}{more}.")


def as_logits(output: Any, n_rows: int) -> Tensor:
    """The (B, U) logits in a model's output: a tensor, an object with `.logits`, a dict, or a tuple's first item."""
    if isinstance(output, Tensor):
        shape = tuple(output.shape)
        if not output.is_floating_point():
            raise InputError(f"The model returns {output.dtype} values. Have it return logits, not classes.")
        # A squeeze() in the model drops the axis of a single output or of a single sample.
        batched = shape[:1] == (n_rows,) or (n_rows == 1 and len(shape) <= 1)
        if not batched or not output.numel() or sum(n > 1 for n in shape[1:]) > 1:
            raise InputError(
                f"The model returns shape {shape} for {n_rows} samples; expected ({n_rows}, outputs). "
                "Check --input-shape, or wrap the model so that it returns one row of logits per sample."
            )
        return output.reshape(n_rows, -1).float()
    if getattr(output, "logits", None) is not None:
        return as_logits(output.logits, n_rows)
    if isinstance(output, Mapping):
        keys = [k for k in ("logits", "out", "output") if k in output]
        keys = keys or [k for k, value in output.items() if isinstance(value, Tensor)]
        if len(keys) != 1 and "logits" not in keys:
            raise InputError(
                f"The model returns a dict with the keys {list(output)}. Put the logits under 'logits', "
                "or wrap the model so that it returns only them."
            )
        return as_logits(output[keys[0]], n_rows)
    if isinstance(output, tuple | list) and output:
        return as_logits(output[0], n_rows)
    raise InputError(f"The model returns a {type(output).__name__}. Have it return a tensor of logits.")


def _rows(tensor: Tensor) -> np.ndarray:
    return tensor.detach().reshape(len(tensor), -1).float().contiguous().cpu().numpy()
