"""Runs a private copy of a model on rows of data, and takes its tangents at the input or at a layer."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.utils.hooks import RemovableHandle

from concap_scale.errors import ConcapError, InputError
from concap_scale.models.copies import Placement, is_recurrent
from concap_scale.models.failures import BAD_TOKEN, describe_error
from concap_scale.models.outputs import as_logits, find_float_tensors, replace_tensors
from concap_scale.models.pooling import SecondDerivative, SparsePooling
from concap_scale.torch_settings import follow_thread_limit, full_precision, without_cudnn

# One array is the model's only argument. The arrays of a dict are passed as keywords.
Rows = np.ndarray | dict[str, np.ndarray]
# For each tensor that is measured, its position among the layer's floating outputs, and its axis for the batch.
LayerParts = tuple[tuple[int, int], ...]
FIRST_OUTPUT: LayerParts = ((0, 0),)
Change = Callable[[Tensor], Tensor]

EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
_MAX_LISTED_LAYERS = 60


def count(rows: Rows) -> int:
    return len(next(iter(rows.values())) if isinstance(rows, dict) else rows)


def take(rows: Rows, chosen: slice | list[int]) -> Rows:
    return {key: values[chosen] for key, values in rows.items()} if isinstance(rows, dict) else rows[chosen]


def join_rows(batches: list[Rows]) -> Rows:
    if isinstance(batches[0], dict):
        return {key: np.concatenate([rows[key] for rows in batches]) for key in batches[0]}
    return np.concatenate(batches)  # type: ignore[arg-type]


def find_embeddings(module: nn.Module) -> dict[str, nn.Embedding | nn.EmbeddingBag]:
    return {name: part for name, part in module.named_modules() if isinstance(part, EMBEDDINGS)}


class Tap:
    """A forward hook that starts the autograd graph at a layer's output, which may be several tensors.

    It joins the layer's `parts` into one (B, D) leaf, and lets the network go on from that.
    """

    def __init__(self, name: str | None, parts: LayerParts) -> None:
        self.name, self.parts = name, parts
        self._n_rows = 0  # The hook does nothing while this is 0.
        self._change: Change | None = None
        self._leaves: list[Tensor] = []

    @contextmanager
    def recording(self, n_rows: int, change: Change | None) -> Iterator[list[Tensor]]:
        """Make the hook act inside the block, and yield the list of its leaves. `change` is applied to their values."""
        self._n_rows, self._change = n_rows, change
        try:
            yield self._leaves
        finally:
            self._n_rows, self._change, self._leaves = 0, None, []

    def __call__(self, module: nn.Module, inputs: object, output: object) -> object:
        if not self._n_rows:
            return None
        tensors = list(find_float_tensors(output).items())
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
        return replace_tensors(output, replaced)


class Tangents(NamedTuple):
    """Concept b is `z -> logits[b] + weights[b] @ (z - features[b])`. All are float32."""

    logits: np.ndarray  # (B, U)
    weights: np.ndarray  # (B, U, D)
    features: np.ndarray  # (B, D)


def _reserve_hook_ids(module: nn.Module) -> None:
    """Keep our hooks from replacing those of an unpickled model, whose ids were counted in another process."""
    for part in module.modules():
        own = [*part._forward_hooks, *part._forward_pre_hooks]
        RemovableHandle.next_id = max(RemovableHandle.next_id, max(own, default=-1) + 1)


class Network:
    """Runs `module`, a private frozen copy in float32 and eval mode. Threads that share it take turns.

    Tangents are taken at the output of `layer`, or else at the input. If the rows are a dict, `key` names that input.
    With `outputs`, the logits are those of the model's outputs, in that order. `output_key` says where the logits are
    in what the model returns, and `layer_parts` which of the layer's tensors are measured.
    """

    def __init__(
        self,
        module: nn.Module,
        placement: Placement,
        layer: str | None,
        layer_parts: LayerParts,
        key: str | None,
        outputs: Sequence[int] | None,
        output_key: str | None,
    ) -> None:
        self.module, self.layer, self.key, self.outputs = module, layer, key, outputs
        self.placement, self.device = placement, placement.device
        self._turn = threading.RLock()
        self._recurrent = is_recurrent(module)
        self._may_pool = self.device.type == "cpu" and any(weight.ndim == 4 for weight in module.parameters())
        self._reentrant = False
        self._batch_limit: int | None = None
        self.output_key, self.tap = output_key, Tap(layer, layer_parts)
        _reserve_hook_ids(module)
        for name, part in find_embeddings(module).items():
            part.register_forward_pre_hook(partial(_cast_to_tokens, name=name, allowed=layer is not None))
        if layer is not None:
            _find_layer(module, layer).register_forward_hook(self.tap)

    def tangents(self, x: Rows, relative: bool = False, name_row: Callable[[int], str] | None = None) -> Tangents:
        """Return the tangent at each row, by one backward pass per output over the whole batch.

        That is right only if samples do not interact. With `relative`, the slope of output 0 is subtracted from every
        slope, which changes no argmax and saves one pass. The logits stay as they are, and so does a single output,
        which is judged by its sign. With `name_row`, an exception in the model becomes a message that names the row.
        """
        compute = partial(self._compute_in_batches, partial(self._take_tangents, relative=relative), gradients=True)
        return Tangents(*(compute(x) if name_row is None else _compute_or_blame_row(compute, x, name_row)))

    def forward(
        self, x: Rows, name_row: Callable[[int], str] = "point {} (counting from 0)".format
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the (B, U) logits and the (B, D) features, without gradients."""
        compute = partial(self._compute_in_batches, self._evaluate_to_arrays, gradients=False)
        logits, features = _compute_or_blame_row(compute, x, name_row)
        return logits, features

    def _evaluate_to_arrays(self, x: Rows) -> list[np.ndarray]:
        return [_to_matrix(tensor) for tensor in self.evaluate(x)]

    def _take_tangents(self, x: Rows, relative: bool) -> list[np.ndarray]:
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
        return [_to_matrix(logits), weights.reshape(n_rows, n_outputs, -1).cpu().numpy(), _to_matrix(features)]

    def _compute_in_batches(
        self, compute: Callable[[Rows], list[np.ndarray]], x: Rows, *, gradients: bool
    ) -> list[np.ndarray]:
        """Compute all rows at once, or in halves, quarters and so on once the device has run out of memory."""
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
                if count(rows) > 1:
                    self._batch_limit = count(rows) // 2
                elif isinstance(error, torch.OutOfMemoryError):
                    raise ConcapError(
                        f"The device {self.device} ran out of memory on a single point. Free its memory, lower "
                        "--device-memory to leave more to the model, or resume with --device cpu."
                    ) from error
                else:
                    raise
        return parts[0] if len(parts) == 1 else [np.concatenate(arrays) for arrays in zip(*parts, strict=True)]

    @contextmanager
    def running(self, *, gradients: bool) -> Iterator[None]:
        """Put torch in the modes that `evaluate` and `gradient` need, whatever modes the caller has set."""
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
                stack.enter_context(without_cudnn)  # cuDNN has no RNN backward pass in eval mode.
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
        """Do what `evaluate` does, but return all of the model's outputs."""
        n_rows = count(x)
        if self.layer is None:
            leaf = self._to_tensor(x[str(self.key)] if isinstance(x, dict) else x, as_float=True)
            leaf = (leaf if change is None else change(leaf)).requires_grad_()
            output = self.call(x, leaf.clone())  # The clone lets the first layer work in place.
            return as_logits(output, n_rows, self.output_key), leaf
        with self.tap.recording(n_rows, change) as leaves:
            output = self.call(x)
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
            return self.module(self._to_tensor(x, as_float=True) if points is None else points)
        inputs = {key: self._to_tensor(values, as_float=values.dtype.kind == "f") for key, values in x.items()}
        if self.layer is None:
            inputs[str(self.key)] = self._to_tensor(x[str(self.key)], as_float=True) if points is None else points
        return self.module(**inputs)

    def _to_tensor(self, values: np.ndarray, *, as_float: bool) -> Tensor:
        return torch.tensor(np.ascontiguousarray(values), dtype=torch.float32 if as_float else None, device=self.device)

    def gradient(self, logits: Tensor, features: Tensor, along: Tensor, *, keep: bool) -> Tensor:
        """Return the gradient of `sum(logits * along)` in `features`. With `keep`, the graph stays for another call."""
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


def _compute_or_blame_row(
    compute: Callable[[Rows], list[np.ndarray]], rows: Rows, name_row: Callable[[int], str]
) -> list[np.ndarray]:
    """Return `compute(rows)`. If that fails, try the rows one by one, and name the first that fails alone."""
    try:
        return compute(rows)
    except (ConcapError, MemoryError, Warning):
        raise
    except Exception as error:
        for row in range(count(rows)):
            try:
                compute(take(rows, [row]))
            except Exception as alone:
                advice = BAD_TOKEN if isinstance(alone, IndexError) else "Correct or remove that row."
                raise InputError(f"The model fails at {name_row(row)} ({describe_error(alone)}). {advice}") from alone
        raise ConcapError(
            f"The model fails on the {count(rows)} rows from {name_row(0)}, but on none of them alone "
            f"({describe_error(error)}). Check that it runs on a batch of that size, and resume."
        ) from error


def _cast_to_tokens(
    module: nn.Module, inputs: tuple[object, ...], *, name: str, allowed: bool
) -> tuple[object, ...] | None:
    """Turn points into token ids as they enter an embedding. Ids below 2^24 are exact in float32."""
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
    """Yield each node of the autograd graph behind `output` once."""
    seen, pending = set(), [output.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending.extend(following for following, _ in node.next_functions)
            yield node


def _to_matrix(tensor: Tensor) -> np.ndarray:
    return tensor.detach().reshape(len(tensor), -1).float().contiguous().cpu().numpy()
