"""A private copy of a model, and its tangents."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from concap_scale.errors import ConcapError, InputError
from concap_scale.models.failures import naming_failures
from concap_scale.models.outputs import as_logits
from concap_scale.models.placement import Placement
from concap_scale.models.pooling import SecondDerivative, SparsePooling
from concap_scale.models.scripts import is_recurrent
from concap_scale.models.signature import EMBEDDINGS, Rows, count, take
from concap_scale.models.taps import FIRST_OUTPUT, Change, Parts, Tap
from concap_scale.torch_settings import follow_thread_limit, full_precision, without_cudnn

# What a model raises when it is given points that it cannot take.
MODEL_FAILURES = (RuntimeError, LookupError, ValueError, TypeError, ArithmeticError, AssertionError, torch.jit.Error)
_MAX_LISTED_LAYERS = 60


class Tangents(NamedTuple):
    """Concept b is `z -> logits[b] + weights[b] @ (z - features[b])`. All are float32."""

    logits: np.ndarray  # (B, U)
    weights: np.ndarray  # (B, U, D)
    features: np.ndarray  # (B, D)


class Network:
    """Runs `module`, a private frozen copy in float32 and eval mode. Threads that share it take turns.

    Tangents are taken at the output of `layer`, or else at the input. If the rows are a dict, `key` names that input.
    With `outputs`, the logits are those of the model's outputs, in that order. `output_key` says where the logits are
    in what the model returns, and `layer_parts` which of the layer's tensors are measured.
    """

    def __init__(
        self,
        module: nn.Module,
        layer: str | None = None,
        device: str = "cpu",
        key: str | None = None,
        outputs: Sequence[int] | None = None,
        placement: Placement | None = None,
        output_key: str | None = None,
        layer_parts: Parts = FIRST_OUTPUT,
    ) -> None:
        self.module, self.layer, self.key, self.outputs = module, layer, key, outputs
        self.device = torch.device(device)
        self.placement = placement or Placement(device)
        self._turn = threading.RLock()
        self._recurrent = is_recurrent(module)
        self._may_pool = self.device.type == "cpu" and any(weight.ndim == 4 for weight in module.parameters())
        self._reentrant = False
        self._batch_limit: int | None = None
        self.output_key, self.tap = output_key, Tap(layer, layer_parts)
        for name, part in module.named_modules():
            if isinstance(part, EMBEDDINGS):
                part.register_forward_pre_hook(partial(_as_tokens, name=name, allowed=layer is not None))
        if layer is not None:
            _find_layer(module, layer).register_forward_hook(self.tap)

    def tangents(self, x: Rows, relative: bool = False, name_row: Callable[[int], str] | None = None) -> Tangents:
        """Takes one backward pass per output over the whole batch, which is right only if samples do not interact.

        With `relative`, the slope of output 0 is subtracted from every slope, which changes no argmax and saves one
        pass. The logits stay as they are, and so does a single output, which is judged by its sign.
        With `name_row`, an exception in the model becomes a message that names the row.
        """
        compute = partial(self._in_batches, partial(self._tangents, relative=relative), gradients=True)
        return Tangents(*(compute(x) if name_row is None else naming_failures(compute, x, name_row)))

    def forward(
        self, x: Rows, name_row: Callable[[int], str] = "point {} (counting from 0)".format
    ) -> tuple[np.ndarray, np.ndarray]:
        """(B, U) logits and (B, D) features, without gradients."""
        compute = partial(self._in_batches, lambda rows: [*map(_rows, self.evaluate(rows))], gradients=False)
        logits, features = naming_failures(compute, x, name_row)
        return logits, features

    def _tangents(self, x: Rows, relative: bool) -> list[np.ndarray]:
        try:
            with SparsePooling() if self._may_pool else nullcontext():
                logits, features = self.evaluate(x)
        except SecondDerivative:
            self._may_pool = False
            logits, features = self.evaluate(x)
        n_rows, n_outputs = logits.shape
        first = int(relative and n_outputs > 1)
        weights = features.new_empty((n_rows, n_outputs, *features.shape[1:]))
        weights[:, :first] = 0
        for output in range(first, n_outputs):
            chosen = torch.zeros_like(logits)
            chosen[:, output], chosen[:, :first] = 1, -1
            weights[:, output] = self.gradient(logits, features, chosen, keep=output < n_outputs - 1)
        return [_rows(logits), weights.reshape(n_rows, n_outputs, -1).cpu().numpy(), _rows(features)]

    def _in_batches(self, compute: Callable[[Rows], list[np.ndarray]], x: Rows, *, gradients: bool) -> list[np.ndarray]:
        """Computes all rows at once, or in halves, quarters and so on once the device has run out of memory."""
        parts: list[list[np.ndarray]] = []
        done = 0
        while done < count(x):
            rows = take(x, slice(done, done + (self._batch_limit or count(x))))
            try:
                with self.running(gradients=gradients):
                    corrections = full_precision.enforce()
                    part = compute(rows)
                    # A factory that ran in another thread meanwhile may have turned TF32 on for the whole process.
                    parts.append(part if full_precision.enforce() == corrections else compute(rows))
                done += count(rows)
            except RuntimeError as error:
                # TorchScript, cuBLAS and cuDNN report a lack of memory as a plain RuntimeError, so any may be one.
                if count(rows) == 1 and not isinstance(error, torch.OutOfMemoryError):
                    raise
                if count(rows) == 1:
                    raise ConcapError(
                        f"The device {self.device} ran out of memory on a single point. Free its memory, lower "
                        "--device-memory to leave more to the model, or resume with --device cpu."
                    ) from error
                self._batch_limit = count(rows) // 2
        return parts[0] if len(parts) == 1 else [np.concatenate(arrays) for arrays in zip(*parts, strict=True)]

    @contextmanager
    def running(self, *, gradients: bool) -> Iterator[None]:
        """Puts torch in the modes that `evaluate` and `gradient` need, whatever modes the caller has set."""
        follow_thread_limit()
        with ExitStack() as stack:
            stack.enter_context(self._turn)
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(gradients))
            stack.enter_context(torch.autocast(self.device.type, enabled=False))
            # TorchScript otherwise fuses after a few calls, and later batches would round differently.
            stack.enter_context(torch.jit.optimized_execution(False))
            stack.enter_context(full_precision)
            if self._recurrent and self.device.type == "cuda":
                stack.enter_context(without_cudnn)  # cuDNN has no RNN backward pass in eval mode
            stack.enter_context(self.placement)
            yield

    def evaluate(self, x: Rows, change: Change | None = None) -> tuple[Tensor, Tensor]:
        """Return the (B, U) logits, and the tensor that tangents are taken at, to which `change` is applied first."""
        logits, features = self.evaluate_all(x, change)
        if self.outputs is None:
            return logits, features
        if max(self.outputs) >= logits.shape[1]:
            raise InputError(
                f"--outputs names output {max(self.outputs)}, but the model has {logits.shape[1]}. "
                f"Give numbers from 0 to {logits.shape[1] - 1}."
            )
        return logits[:, list(self.outputs)], features

    def evaluate_all(self, x: Rows, change: Change | None = None) -> tuple[Tensor, Tensor]:
        """Like `evaluate`, with all the model's outputs."""
        n_rows = count(x)
        if self.layer is None:
            leaf = self._tensor(x[str(self.key)] if isinstance(x, dict) else x, as_float=True)
            leaf = (leaf if change is None else change(leaf)).requires_grad_()
            output = self.call(x, leaf.clone())  # The clone lets the first layer work in place.
            return as_logits(output, n_rows, self.output_key), leaf
        leaves = self.tap.start(n_rows, change)
        try:
            output = self.call(x)
        finally:
            self.tap.stop()
        logits = as_logits(output, n_rows, self.output_key)
        if len(leaves) != 1:
            raise InputError(
                f"The layer {self.layer!r} runs {len(leaves)} times in a forward pass. "
                "Give --layer a module that runs exactly once."
            )
        return logits, leaves[0]

    def call(self, x: Rows, points: Tensor | None = None) -> object:
        """Return whatever the model returns for these rows. `points` takes the place of the input under `key`."""
        if not isinstance(x, dict):
            return self.module(self._tensor(x, as_float=True) if points is None else points)
        inputs = {key: self._tensor(values, as_float=values.dtype.kind == "f") for key, values in x.items()}
        if self.layer is None:
            inputs[str(self.key)] = self._tensor(x[str(self.key)], as_float=True) if points is None else points
        return self.module(**inputs)

    def _tensor(self, values: np.ndarray, *, as_float: bool) -> Tensor:
        return torch.tensor(np.ascontiguousarray(values), dtype=torch.float32 if as_float else None, device=self.device)

    def gradient(self, logits: Tensor, features: Tensor, along: Tensor, *, keep: bool) -> Tensor:
        """The gradient of `sum(logits * along)` in `features`. With `keep`, the graph stays for another call."""
        found = self._backward(logits, features, along, keep) if logits.requires_grad else None
        if found is not None:
            return found
        source = "its input" if self.layer is None else f"the layer {self.layer!r}"
        raise InputError(
            f"The model's graph is cut off from {source}, so its outputs have no gradient. Look in `forward` "
            "for detach(), no_grad, NumPy or a cast to integer tokens, and remove it or give --layer a module "
            "that comes after it."
        )

    def _backward(self, logits: Tensor, features: Tensor, along: Tensor, keep: bool) -> Tensor | None:
        total = (logits * along).sum()  # Giving `along` to autograd instead would import SymPy, which takes a second.
        if not self._reentrant:
            try:
                return torch.autograd.grad(total, features, retain_graph=keep, allow_unused=True)[0]
            except RuntimeError:
                if not any(node.name() == "CheckpointFunctionBackward" for node in graph_nodes(total)):
                    raise
                self._reentrant = True
        # Reentrant activation checkpoints work only with `backward`. The weights are frozen, so they gather nothing.
        features.grad = None
        total.backward(retain_graph=keep)
        return features.grad


def _as_tokens(module: nn.Module, inputs: tuple[object, ...], *, name: str, allowed: bool) -> tuple[object, ...] | None:
    """Turns points into token ids as they enter an embedding. Ids below 2^24 are exact in float32."""
    if not inputs or not isinstance(inputs[0], Tensor) or inputs[0].dtype in (torch.int32, torch.int64):
        return None
    if not inputs[0].is_floating_point():
        return (inputs[0].long(), *inputs[1:])
    tokens = inputs[0].long()
    fractional = bool((tokens != inputs[0]).any())
    if fractional and type(module).forward not in (kind.forward for kind in EMBEDDINGS):
        return None  # A subclass that embeds positions may be given activations, for their shape alone.
    if not allowed:
        raise InputError(
            f"The model takes integer tokens, which have no gradient. Add --layer {name} to measure "
            "it from the output of its embedding."
        )
    if fractional:
        raise InputError(
            f"The embedding {name!r} takes integer tokens, but the points are not whole numbers. "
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


def graph_nodes(output: Tensor) -> Iterator[Node]:
    seen, pending = set(), [output.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending.extend(following for following, _ in node.next_functions)
            yield node


def _rows(tensor: Tensor) -> np.ndarray:
    return tensor.detach().reshape(len(tensor), -1).float().contiguous().cpu().numpy()
