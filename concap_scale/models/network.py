"""Runs a private copy of a model on rows of data, and takes its tangents at the input or at a layer."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Generic, NamedTuple, TypeVar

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
Compute = Callable[[Rows, int], list[Tensor]]  # It is given some rows, and how often to repeat each.
Values = TypeVar("Values", np.ndarray, Tensor)

EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
ALL_OUTPUTS = slice(None)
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


class Tangents(NamedTuple, Generic[Values]):
    """Concept b is `z -> logits[b] + weights[b] @ (z - features[b])`. All are float32."""

    logits: np.ndarray  # (B, U)
    weights: Values  # (B, U, D), or only some of the U
    features: Values  # (B, D)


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
        self.batch_limit: int | None = None  # the most rows in a pass, copies included
        self.output_key, self.tap = output_key, Tap(layer, layer_parts)
        _reserve_hook_ids(module)
        for name, part in find_embeddings(module).items():
            part.register_forward_pre_hook(partial(_cast_to_tokens, name=name, allowed=layer is not None))
        if layer is not None:
            _find_layer(module, layer).register_forward_hook(self.tap)

    def tangents(
        self,
        x: Rows,
        relative: bool = False,
        name_row: Callable[[int], str] | None = None,
        copies: int = 1,
        outputs: slice = ALL_OUTPUTS,
    ) -> Tangents[np.ndarray]:
        """Return the tangent at each row, by backward passes over the whole batch.

        That is right only if samples do not interact.

        Args:
            x: The rows.
            relative: Whether to subtract the slope of output 0 from every slope, which changes no argmax and saves
                that output's pass. The logits stay as they are, and so does a single output, judged by its sign.
            name_row: With this, an exception in the model becomes a message that names the row.
            copies: How often each row is repeated. Each copy takes another output, so that few rows fill a pass.
            outputs: Those whose slopes are wanted.
        """

        def on_the_host(rows: Rows, copies: int) -> list[Tensor]:
            return [tensor.cpu() for tensor in self._take_tangents(rows, copies, relative, outputs)]

        found = self._compute(on_the_host, x, name_row, copies, gradients=True)
        return Tangents(*(tensor.numpy() for tensor in found))

    def tangents_in_place(
        self, x: Rows, name_row: Callable[[int], str] | None = None, copies: int = 1, outputs: slice = ALL_OUTPUTS
    ) -> Tangents[Tensor]:
        """Return the relative `tangents`, and leave all but the logits on the network's device."""
        compute = partial(self._take_tangents, relative=True, outputs=outputs)
        logits, weights, features = self._compute(compute, x, name_row, copies, gradients=True)
        return Tangents(logits.numpy(), weights, features)

    def forward(
        self, x: Rows, name_row: Callable[[int], str] = "point {} (counting from 0)".format
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the (B, U) logits and the (B, D) features, without gradients."""

        def on_the_host(rows: Rows, copies: int) -> list[Tensor]:
            return [_to_matrix(tensor).cpu() for tensor in self.evaluate(rows)]

        logits, features = self._compute(on_the_host, x, name_row, 1, gradients=False)
        return logits.numpy(), features.numpy()

    def forward_with_noise(self, x: Rows, scale: float, seed: int, batch: int) -> list[np.ndarray]:
        """Return the logits with every parameter w at `w (1 + scale z)`, and then at `w (1 - scale z)`.

        Each z is standard normal, and drawn on the CPU. A model without parameters gives NaN.
        """

        def compute_logits() -> np.ndarray:
            starts = range(0, count(x), batch)
            return np.concatenate([self.forward(take(x, slice(start, start + batch)))[0] for start in starts])

        generator = torch.Generator().manual_seed(seed)
        with self._turn:  # The values may be shared with other copies, so they are replaced and not written to.
            plain = [(weight, weight.data) for weight in self.module.parameters() if weight.is_floating_point()]
            try:
                for weight, values in plain:
                    noise = torch.randn(values.shape, generator=generator, dtype=values.dtype, device="cpu")
                    weight.data = values * noise.to(values.device).mul_(scale).add_(1)
                added = compute_logits()
                for weight, values in plain:
                    weight.data = 2 * values - weight.data
                return [added, compute_logits()] if plain else [added * np.nan] * 2
            finally:
                for weight, values in plain:
                    weight.data = values

    def find_repeats(self, x: Rows, logits: np.ndarray, batch: int) -> Iterator[tuple[int, int, int]]:
        """Yield each row, earlier output and later output that have the same tangent there.

        Their slopes cannot be compared, since a pass may round each of its rows in another way. But the gradient of
        their difference is exactly 0. It is taken for `batch` pairs at a time, and only where the logits are equal.
        """
        order = logits.argsort(axis=1, kind="stable")
        rows, places = np.nonzero(np.diff(np.take_along_axis(logits, order, 1)) == 0)
        ties = np.stack([rows, order[rows, places], order[rows, places + 1]], axis=1)
        batch = min(batch, self.batch_limit or batch)
        for start in range(0, len(ties), batch):
            some = ties[start : start + batch]
            along = np.zeros((len(some), logits.shape[1]), np.float32)
            np.put_along_axis(along, some[:, 1:], [-1, 1], axis=1)
            with self.running(gradients=True):
                graph = self.evaluate(take(x, some[:, 0].tolist()))
                gradient = self.gradient(*graph, self._to_tensor(along, as_float=True), keep=False)
                differ = _to_matrix(gradient).any(dim=1).cpu().numpy()
            yield from map(tuple, some[~differ].tolist())

    def _take_tangents(self, x: Rows, copies: int, relative: bool, outputs: slice) -> list[Tensor]:
        try:
            with SparsePooling() if self._may_pool else nullcontext():
                logits, features = self.evaluate(x, copies=copies)
        except SecondDerivative:
            self._may_pool = False
            logits, features = self.evaluate(x, copies=copies)
        n_rows, n_outputs = count(x), logits.shape[1]
        first, stop, _ = outputs.indices(n_outputs)
        n_subtracted = int(relative and n_outputs > 1)
        weights = features.new_empty((n_rows, stop - first, *features.shape[1:]))
        if first < n_subtracted:
            weights[:, 0] = 0
        for start in range(max(first, n_subtracted), stop, copies):
            along = logits.new_zeros((n_rows, copies, n_outputs))
            along.diagonal(start, 1, 2).fill_(1)  # Copy k takes output `start + k`.
            along[:, :, :n_subtracted] = -1
            gradient = self.gradient(logits, features, along.flatten(0, 1), keep=start + copies < stop)
            by_copy = gradient.unflatten(0, (n_rows, copies))
            weights[:, start - first : start - first + copies] = by_copy[:, : stop - start]
        slopes = weights.reshape(n_rows, stop - first, -1)
        return [_to_matrix(logits[::copies]).cpu(), slopes, _to_matrix(features[::copies].clone())]

    def _compute(
        self, compute: Compute, x: Rows, name_row: Callable[[int], str] | None, copies: int, *, gradients: bool
    ) -> list[Tensor]:
        in_batches = partial(self._compute_in_batches, compute, copies=copies, gradients=gradients)
        return in_batches(x) if name_row is None else _compute_or_blame_row(in_batches, x, name_row)

    def _compute_in_batches(self, compute: Compute, x: Rows, *, copies: int, gradients: bool) -> list[Tensor]:
        """Compute all rows at once, or in halves, quarters and so on once the device has run out of memory."""
        parts: list[list[Tensor]] = []
        done = 0
        while done < count(x):
            limit = self.batch_limit or count(x) * copies
            copies = min(copies, limit)
            rows = take(x, slice(done, done + limit // copies))
            try:
                with self.running(gradients=gradients):
                    corrections = full_precision.enforce()
                    part = compute(rows, copies)
                    # A factory that ran in another thread meanwhile may have turned TF32 on for the whole process.
                    parts.append(part if full_precision.enforce() == corrections else compute(rows, copies))
                done += count(rows)
            except RuntimeError as error:
                # TorchScript, cuBLAS and cuDNN report a lack of memory as a plain RuntimeError, so any may be one.
                if count(rows) * copies > 1:
                    self.batch_limit = count(rows) * copies // 2
                elif isinstance(error, torch.OutOfMemoryError):
                    raise ConcapError(
                        f"The device {self.device} ran out of memory on a single point. Free its memory, lower "
                        "--device-memory to leave more to the model, or resume with --device cpu."
                    ) from error
                else:
                    raise
        return parts[0] if len(parts) == 1 else [torch.cat(tensors) for tensors in zip(*parts, strict=True)]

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

    def evaluate(self, x: Rows, change: Change | None = None, copies: int = 1) -> tuple[Tensor, Tensor]:
        """Return the (B, U) logits, and the tensor that tangents are taken at, to which `change` is applied first.

        With `copies`, each row is repeated so many times, on the device.
        """
        logits, features = self.evaluate_all(x, change, copies)
        if self.outputs is None:
            return logits, features
        if max(self.outputs) >= logits.shape[1]:
            raise InputError(
                f"--outputs names output {max(self.outputs)}, but the model has {logits.shape[1]}. "
                f"Give numbers from 0 to {logits.shape[1] - 1}."
            )
        return logits[:, list(self.outputs)], features

    def evaluate_all(self, x: Rows, change: Change | None = None, copies: int = 1) -> tuple[Tensor, Tensor]:
        """Do what `evaluate` does, but return all of the model's outputs."""
        n_rows = count(x) * copies
        if self.layer is None:
            leaf = self._to_tensor(x[str(self.key)] if isinstance(x, dict) else x, copies, as_float=True)
            leaf = (leaf if change is None else change(leaf)).requires_grad_()
            output = self.call(x, leaf.clone(), copies)  # The clone lets the first layer work in place.
            return as_logits(output, n_rows, self.output_key), leaf
        with self.tap.recording(n_rows, change) as leaves:
            output = self.call(x, copies=copies)
        logits = as_logits(output, n_rows, self.output_key)
        if len(leaves) != 1:
            raise InputError(
                f"The layer {self.layer!r} runs {len(leaves)} times in a forward pass. "
                "Give --layer a module that runs exactly once."
            )
        return logits, leaves[0]

    def call(self, x: Rows, points: Tensor | None = None, copies: int = 1) -> object:
        """Return whatever the model returns for these rows. `points` takes the place of the input under `key`."""
        to_tensor = partial(self._to_tensor, copies=copies)
        if not isinstance(x, dict):
            return self.module(to_tensor(x, as_float=True) if points is None else points)
        inputs = {key: to_tensor(values, as_float=values.dtype.kind == "f") for key, values in x.items()}
        if self.layer is None:
            inputs[str(self.key)] = to_tensor(x[str(self.key)], as_float=True) if points is None else points
        return self.module(**inputs)

    def _to_tensor(self, values: np.ndarray, copies: int = 1, *, as_float: bool) -> Tensor:
        dtype = torch.float32 if as_float else None
        tensor = torch.tensor(np.ascontiguousarray(values), dtype=dtype, device=self.device)
        return tensor if copies == 1 else tensor.repeat_interleave(copies, dim=0)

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
    compute: Callable[[Rows], list[Tensor]], rows: Rows, name_row: Callable[[int], str]
) -> list[Tensor]:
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


def _to_matrix(tensor: Tensor) -> Tensor:
    return tensor.detach().reshape(len(tensor), -1).float().contiguous()
