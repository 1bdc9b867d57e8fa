"""Runs the checks on a model before a run writes anything, and gathers its sizes and what identifies it."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from concap_scale.models import checks
from concap_scale.models.copies import parameter_bytes
from concap_scale.models.failures import MODEL_FAILURES, explaining_failures
from concap_scale.models.inputs import check_left_padding, check_padding, has_masked_tokens
from concap_scale.models.layers import check_layer
from concap_scale.models.model import Model
from concap_scale.models.network import Network, Rows, count, find_embeddings, join_rows, take
from concap_scale.models.outputs import class_names, find_logits
from concap_scale.models.work import count_work, measure_activation_bytes
from concap_scale.remarks import note

_BATCH_ROWS = 3  # The first rows are checked as a batch of this size.
_SCATTERED_ROWS = 4  # A layer is checked on so many rows from all over the data.
_OUTPUT_ROWS, _SLOPE_ROWS = 16, 4  # So many rows of each batch are probed.
_LARGEST = 1e3  # Probes are clipped here, so that an output that is masked with -1e9 does not hide the others.
_BESIDE = 0.01  # A slope is probed this share of the row's mean size away from it.
_HASHED_AT_ONCE = 1 << 22


@dataclass(frozen=True, eq=False)
class ModelInfo:
    """What a run needs to know of its model, to plan its memory and to recognise the model on a resume."""

    model: Model  # It now knows where its logits are, and which outputs of its layer are measured.
    n_outputs: int  # that are measured
    n_all_outputs: int
    n_features: int
    parameter_bytes: int
    activation_bytes: int  # peak working memory of `Network.tangents` per sample, without its result
    forward_flops: int  # per sample
    backward_flops: int
    operations: int  # in a backward pass
    weights_fingerprint: str
    log_weight_norm: float | None
    probe_logits: list[list[float]]
    probes: dict[str, list[list[float]]]
    class_names: list[str]  # by the model's own class number, whatever --outputs says
    has_embedding: bool
    sample_size: int  # the number of rows that `sample` was asked for
    sample_outputs: list[np.ndarray]  # all the outputs for each of its batches, or nothing if the model failed there


def check_model(
    model: Model,
    rows: Rows,
    *,
    source_dtype: np.dtype | None = None,
    blocks: Iterable[Rows] | None = None,
    sample: Callable[[int], list[Rows]] | None = None,
) -> ModelInfo:
    """Refuse a model whose tangents would be wrong or undefined. `rows` are the first few preprocessed points.

    `blocks` are all the rows. They are read only if they are tokens with a mask, to check their padding.
    `sample(n)` gives about n rows from all over the data, in batches.
    """
    network = model.build()
    fingerprint = weights_fingerprint(network.module)
    rows = rows if isinstance(rows, dict) else np.asarray(rows, np.float32)
    batch = take(rows, slice(_BATCH_ROWS) if count(rows) > 1 else [0, 0])
    has_embedding = bool(find_embeddings(network.module))
    checks.check_task(network)
    with explaining_failures(partial(checks.explain_rejection, network, rows, source_dtype)):
        with network.running(gradients=False):
            network.output_key = find_logits(network.call(batch), count(batch), model.output_key)
        if model.layer is not None:
            check_layer(network, join_rows(_pick_scattered_rows(network, sample) or [rows]), model.layer_parts)
        n_all_outputs = checks.check_graph(network, batch)
        probe_logits, n_features, rounding = checks.check_first_rows(network, rows, batch)
        if has_masked_tokens(rows):
            check_padding(network, blocks or [rows], rounding)
        activation_bytes = measure_activation_bytes(network, take(batch, slice(2)))
        forward_flops, backward_flops, operations = count_work(network, take(batch, slice(2)))
        weight_bytes = parameter_bytes(network.module)
        # The forward pass of this many points takes a second or so.
        sample_size = int(np.clip(min(2**29 // activation_bytes, 2**35 // max(1, weight_bytes)), 16, 1024))
        batches = sample(sample_size) if sample else [rows]
        outputs, probes = _check_sample(network, batches)
        usable = batches if outputs else [rows]
        n_lines = max(_BATCH_ROWS, sample_size // len(usable))
        checks.check_slopes(network, _pick_first_rows(usable, n_lines) if sample else batch)
        if has_embedding and model.layer is not None and not has_masked_tokens(rows):
            check_left_padding(network, join_rows(usable), rounding)
    names = class_names(network.module)
    return ModelInfo(
        model=replace(model, output_key=network.output_key, layer_parts=network.tap.parts),
        n_outputs=probe_logits.shape[1],
        n_all_outputs=n_all_outputs,
        n_features=n_features,
        parameter_bytes=weight_bytes,
        activation_bytes=activation_bytes,
        forward_flops=forward_flops,
        backward_flops=backward_flops,
        operations=operations,
        weights_fingerprint=fingerprint,
        log_weight_norm=sum_log_norms(network.module),
        probe_logits=probe_logits.tolist(),
        probes=probes,
        class_names=names if len(names) == max(2, n_all_outputs) else [],
        has_embedding=has_embedding,
        sample_size=sample_size,
        sample_outputs=outputs,
    )


def takes_fewer_columns(model: Model, rows: Rows) -> bool:
    """Whether the model also runs on these (B, D) rows without their last column."""
    network = model.build()
    with suppress(*MODEL_FAILURES), network.running(gradients=False):
        network.call({key: x[:, :-1] for key, x in rows.items()} if isinstance(rows, dict) else rows[:, :-1])
        return True
    return False


def _pick_scattered_rows(network: Network, sample: Callable[[int], list[Rows]] | None) -> list[Rows]:
    """Return a few rows that are unlike one another, as the first may not be. The run will name a row that fails."""
    batches = sample(_SCATTERED_ROWS) if sample else []
    try:
        with network.running(gradients=False):
            for rows in batches:
                network.call(rows)
    except MODEL_FAILURES:
        return []
    return batches


def _pick_first_rows(batches: list[Rows], most: int) -> Rows:
    """Return the first row of each of at most so many batches, which are chosen evenly."""
    chosen = np.unique(np.linspace(0, len(batches) - 1, most).astype(int))
    return join_rows([take(batches[at], [0]) for at in chosen])


def _check_sample(network: Network, batches: list[Rows]) -> tuple[list[np.ndarray], dict[str, list[list[float]]]]:
    """Check rows from all over the data for a last activation. Return the model's outputs and probes there."""
    try:
        outputs = [checks.compute_outputs(network, rows) for rows in batches]
    except MODEL_FAILURES as error:  # The run will name the row that fails.
        note(f"The outputs were not checked for saturation, since the model raised {type(error).__name__}.")
        return [], {}
    checks.check_saturation(network, batches, outputs)
    return outputs, _take_probes(network, batches, outputs)


def weights_fingerprint(module: nn.Module) -> str:
    """Hash the parameters and buffers in order. Their names are left out, since wrappers and exports change them."""
    digest = xxhash.xxh3_128()
    for tensor in (*module.parameters(), *module.buffers()):
        if tensor.is_floating_point():  # Integer buffers are counters and index tables.
            digest.update(str(tuple(tensor.shape)).encode())
            for piece in tensor.detach().to_dense().reshape(-1).split(_HASHED_AT_ONCE):
                digest.update((piece + 0.0).cpu().numpy().data)  # Adding zero makes -0.0 the same as 0.0.
    return digest.hexdigest()


def _list_weights(module: nn.Module) -> list[Tensor]:
    """List each parameter once. Where a hook of pruning or of a norm makes a weight from some, list that instead."""
    weights: dict[int, Tensor] = {}
    for layer in module.modules():
        for name, parameter in layer.named_parameters(recurse=False):
            stem, _, suffix = name.rpartition("_")
            made = vars(layer).get(stem) if suffix in ("orig", "g", "v") else None
            weight = made if isinstance(made, Tensor) else parameter
            weights[id(weight)] = weight
    return list(weights.values())


def sum_log_norms(module: nn.Module) -> float | None:
    """Sum the natural logarithms of the Frobenius norms of the weights that have two or more axes.

    Return None if there is no such weight, or if one is all zeros.
    """
    logarithms = []
    for weight in _list_weights(module):
        if weight.ndim > 1 and weight.is_floating_point():
            pieces = weight.detach().to_dense().reshape(-1).split(_HASHED_AT_ONCE)
            squares = sum(float(piece.double().square().sum()) for piece in pieces)
            if not 0 < squares < math.inf:
                return None
            logarithms.append(math.log(squares) / 2)
    return sum(logarithms) if logarithms else None


def _mixing_weights(n_outputs: int) -> np.ndarray:
    return np.random.default_rng(0).uniform(0.5, 1.5, n_outputs).astype(np.float32)


def _move_beside(features: Tensor) -> Tensor:
    """Move each row a little, since on a kink, such as a tie in a max-pool, rounding would pick the slope."""
    sizes = features.reshape(len(features), -1).abs().mean(dim=1)
    return features + _BESIDE * sizes.reshape(-1, *[1] * (features.ndim - 1)) * checks.draw_noise(features, 1)


def _probe_slopes(network: Network, rows: Rows) -> np.ndarray:
    with network.running(gradients=True):
        try:
            logits, features = network.evaluate_all(rows, _move_beside)
        except MODEL_FAILURES:  # It takes only values like the data's.
            logits, features = network.evaluate_all(rows)
        gradient = network.gradient(logits, features, torch.from_numpy(_mixing_weights(logits.shape[1])), keep=False)
    return (gradient * checks.draw_noise(features, 2)).reshape(len(gradient), -1).sum(dim=1).numpy()


def _take_probes(
    network: Network, batches: Sequence[Rows], outputs: Sequence[np.ndarray]
) -> dict[str, list[list[float]]]:
    """Return a mixture of the `outputs`, and one slope of it, at the first rows of each batch.

    A run recognises its model by these. A hash of the weights would miss an edit of the code, such as another
    activation function, and the outputs alone would miss an edit that only lets a gradient through.
    """
    mixed = [found[:_OUTPUT_ROWS].clip(-_LARGEST, _LARGEST) @ _mixing_weights(found.shape[1]) for found in outputs]
    slopes = [_probe_slopes(network, take(rows, slice(_SLOPE_ROWS))) for rows in batches]
    return {
        "outputs": [np.nan_to_num(values).tolist() for values in mixed],
        "slopes": [np.nan_to_num(values).tolist() for values in slopes],
    }
