"""Runs a model on a few points, to find what is wrong with it before a run writes anything."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from concap_scale.borrowed import generators_kept
from concap_scale.errors import ConcapError, InputError
from concap_scale.models import copies, footprint
from concap_scale.models.failures import BAD_TOKEN, detail_of
from concap_scale.models.finite_differences import check_slopes
from concap_scale.models.layers import find_parts, is_bypassed, refuse_bypassed
from concap_scale.models.model import Model
from concap_scale.models.network import MODEL_FAILURES, Network, graph_nodes
from concap_scale.models.outputs import class_names, find_logits
from concap_scale.models.padding import check_left_padding, check_padding, has_masked_tokens
from concap_scale.models.probes import take_probes
from concap_scale.models.saturation import affordable_rows, check_saturation, outputs_at
from concap_scale.models.signature import EMBEDDINGS, Rows, count, join_rows, take
from concap_scale.remarks import doubt, note, refuse

_BATCH_ROWS = 3
_SCATTERED_ROWS = 4
_BEYOND_ROUNDING = 1e-3
_INTERACT = (
    "Samples interact in the model: {}. A concept must depend on its own point alone. Look for BatchNorm "
    "without running statistics or exported in training mode, or for a mean, softmax or attention over the "
    "batch axis (batch_first=False), and make it work per sample."
)


@dataclass(frozen=True, eq=False)
class ModelInfo:
    """What a run needs to know of its model, to plan its memory and to recognise the model on a resume."""

    model: Model  # It now knows where its logits are, and which outputs of its layer are measured.
    n_outputs: int  # that are measured
    n_all_outputs: int
    n_features: int
    parameter_bytes: int
    activation_bytes: int  # peak working memory of `Network.tangents` per sample, without its result
    weights_fingerprint: str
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
    """Refuses a model whose tangents would be wrong or undefined. `rows` are the first few preprocessed points.

    `blocks` are all the rows. They are read only if they are tokens with a mask, to check their padding.
    `sample(n)` gives about n rows from all over the data, in batches.
    """
    network = model.build()
    fingerprint = footprint.weights_fingerprint(network.module)
    rows = rows if isinstance(rows, dict) else np.asarray(rows, np.float32)
    batch = take(rows, slice(_BATCH_ROWS) if count(rows) > 1 else [0, 0])
    has_embedding = any(isinstance(part, EMBEDDINGS) for part in network.module.modules())
    _check_task(network)
    with generators_kept(), _rejections(network, rows, source_dtype):
        with network.running(gradients=False):
            network.output_key = find_logits(network.call(batch), count(batch), model.output_key)
        if model.layer is not None:
            scattered = _scattered_rows(network, sample) or [rows]
            network.tap.parts = model.layer_parts or find_parts(network, join_rows(scattered))
            if is_bypassed(network, join_rows(scattered)):
                refuse_bypassed(model.layer)
        with network.running(gradients=True):
            logits, _ = network.evaluate_all(batch)
        _require_gradients(logits)
        n_all_outputs = logits.shape[1]
        del logits  # Its graph holds as much memory as that of the next pass.
        together, rounding = _check_batch(network, batch)
        alone, n_features, is_flat = _check_each(network, rows)
        _require_same(together[: len(alone)], alone[: len(together)], rounding)
        if has_masked_tokens(rows):
            check_padding(network, blocks or [rows], rounding)
        if is_flat:
            doubt(
                "zero_gradient",
                "The model's gradient is zero at each of the first points, so its concepts there are constants. "
                "Check the preprocessing, and look for rounding or a step function in the model.",
            )
        activation_bytes = footprint.activation_bytes(network, take(batch, slice(2)))
        parameter_bytes = copies.parameter_bytes(network.module)
        sample_size = affordable_rows(activation_bytes, parameter_bytes)
        batches = sample(sample_size) if sample else [rows]
        outputs, probes = _check_sample(network, batches)
        usable = batches if outputs else [rows]
        check_slopes(network, _first_rows(usable, max(_BATCH_ROWS, sample_size // len(usable))) if sample else batch)
        if has_embedding and model.layer is not None and not has_masked_tokens(rows):
            check_left_padding(network, join_rows(usable), rounding)
    names = class_names(network.module)
    return ModelInfo(
        model=replace(model, output_key=network.output_key, layer_parts=network.tap.parts),
        n_outputs=alone.shape[1],
        n_all_outputs=n_all_outputs,
        n_features=n_features,
        parameter_bytes=parameter_bytes,
        activation_bytes=activation_bytes,
        weights_fingerprint=fingerprint,
        probe_logits=alone.tolist(),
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


def _scattered_rows(network: Network, sample: Callable[[int], list[Rows]] | None) -> list[Rows]:
    """Return a few rows that are unlike one another, as the first may not be. The run will name a row that fails."""
    batches = sample(_SCATTERED_ROWS) if sample else []
    try:
        with network.running(gradients=False):
            for rows in batches:
                network.call(rows)
    except MODEL_FAILURES:
        return []
    return batches


def _first_rows(batches: list[Rows], most: int) -> Rows:
    """Return the first row of each of at most so many batches, which are chosen evenly."""
    chosen = np.unique(np.linspace(0, len(batches) - 1, most).astype(int))
    return join_rows([take(batches[at], [0]) for at in chosen])


def _check_task(network: Network) -> None:
    """Refuses a model whose config says that it does not choose one class for each point."""
    task = getattr(getattr(network.module, "config", None), "problem_type", None)
    if task == "regression":
        refuse(
            "not_single_label",
            "The model was trained for regression, and capacity is defined for classifiers. Wrap it in a module that "
            "subtracts a threshold that means something, to measure the decision whether the output is above that.",
        )
    elif task == "multi_label_classification" and len(network.outputs or ()) != 1:
        refuse(
            "not_single_label",
            "The model is a multi-label classifier, and would be measured as if it had to choose one label. Give "
            "--outputs the number of one label, to measure the decision on that one.",
        )


def _check_sample(network: Network, batches: list[Rows]) -> tuple[list[np.ndarray], dict[str, list[list[float]]]]:
    """Checks rows from all over the data for a last activation. Returns the model's outputs and probes there."""
    try:
        outputs = [outputs_at(network, rows) for rows in batches]
    except MODEL_FAILURES as error:  # The run will name the row that fails.
        note(f"The outputs were not checked for saturation, since the model raised {type(error).__name__}.")
        return [], {}
    check_saturation(network, batches, outputs)
    return outputs, take_probes(network, batches, outputs)


def _check_batch(network: Network, batch: Rows) -> tuple[np.ndarray, float]:
    """Checks the rows as one batch. Returns their logits, and the largest change in a logit that rounding explains."""
    with network.running(gradients=True):
        logits, features = network.evaluate(batch)
        _require_finite(logits, "output")
        along = _mixture(logits)
        gradient = network.gradient(logits, features, along, keep=True)
        _require_finite(gradient, "gradient")
        # Large terms that cancel leave errors on the scale of the terms, not of their sum.
        terms = (gradient * features.detach()).abs().sum() / len(logits) / logits.shape[1] ** 0.5
        rounding = _BEYOND_ROUNDING * float(logits.detach().abs().max() + 1e-2 * terms)
        if np.abs(network.forward(batch)[0] - logits.detach().numpy()).max() > rounding:
            raise InputError(
                "The model gives other outputs each time it sees the same points. Look for dropout that "
                "ignores eval mode, sampling, state kept between calls, or an export made in training mode."
            )
        # Between independent samples these gradients are exactly zero, whatever the kinks and rounding.
        for row in (0, len(logits) - 1):
            others = torch.arange(len(logits)) != row
            leak = network.gradient(logits, features, along * ~others[:, None], keep=True).abs()
            if leak[others].max() > 1e-6 * leak.max():
                raise InputError(_INTERACT.format("one sample's outputs have a gradient in the others"))
        return logits.detach().numpy(), rounding


def _check_each(network: Network, rows: Rows) -> tuple[np.ndarray, int, bool]:
    """Checks each row alone. Returns the logits, the number of features, and whether every gradient is zero."""
    alone, flat = [], True
    with network.running(gradients=True):
        for row in range(count(rows)):
            logits, features = network.evaluate(take(rows, [row]))
            _require_finite(logits, "output", row)
            gradient = network.gradient(logits, features, _mixture(logits), keep=False)
            _require_finite(gradient, "gradient", row)
            flat = flat and not gradient.any()
            alone.append(logits.detach().numpy())
    return np.concatenate(alone), features.numel(), flat


def _mixture(logits: Tensor) -> Tensor:
    """Random weights on the outputs, so that one backward pass stands for all of them."""
    return torch.from_numpy(np.random.default_rng(0).standard_normal(tuple(logits.shape), np.float32))


def _require_same(together: np.ndarray, alone: np.ndarray, rounding: float) -> None:
    """Refuses outputs that depend on the batch. Gradients are not compared, because they jump at a kink."""
    if together.shape != alone.shape:
        raise InputError(_INTERACT.format("the number of outputs changes with the batch size"))
    gaps = np.abs(together - alone).max(axis=1)
    # Rounding may carry one row over a step, as in quantisation or routing, but not most of them.
    if 2 * np.count_nonzero(gaps > rounding) > len(gaps):
        raise InputError(_INTERACT.format(f"outputs in a batch and alone differ by {gaps.max():.3g}"))


def _require_finite(values: Tensor, what: str, first_row: int = 0) -> None:
    finite = values.detach().isfinite().reshape(len(values), -1).all(dim=1)
    if not finite.all():
        raise InputError(
            f"The model's {what} is NaN or infinite at point {first_row + int(finite.int().argmin())}. Check the "
            "weights and the preprocessing, and look for a square root, logarithm or division at zero."
        )


def _require_gradients(logits: Tensor) -> None:
    """Torch passes no gradient through an operation that has no backward pass, and only warns of it."""
    if any("WarnNotImplemented" in node.name() for node in graph_nodes(logits)):
        raise InputError(
            "The model has an operation with no backward pass, such as a quantised layer, so its tangents would "
            "leave out that branch. Give the model as it was before quantisation, or give --layer a later module."
        )


@contextmanager
def _rejections(network: Network, rows: Rows, source_dtype: np.dtype | None) -> Iterator[None]:
    """Turns an exception in the model into a refusal, with advice that fits it."""
    try:
        yield
    except (ConcapError, MemoryError, Warning):
        raise
    except Exception as error:
        if isinstance(rows, dict):
            given = ", ".join(f"{key} as {values.dtype} of shape {values.shape[1:]}" for key, values in rows.items())
        else:
            given = f"float32 samples of shape {rows.shape[1:]}"
        advice = _advice(error, network, rows, source_dtype)
        raise InputError(f"The model rejects {given} ({type(error).__name__}: {detail_of(error)}). {advice}") from error


def _advice(error: Exception, network: Network, rows: Rows, source_dtype: np.dtype | None) -> str:
    if isinstance(error, NameError | AttributeError | ImportError | KeyError | NotImplementedError):
        return "Check that its `forward` and its backward pass run in plain PyTorch, in eval mode, unquantised."
    with suppress(*MODEL_FAILURES), network.running(gradients=False):
        network.evaluate_all(rows)
        return (
            "It runs only without gradients. Look in `forward` for NumPy, where its graph is cut off, or for a step "
            "that overwrites a tensor in place, or give --layer a later module."
        )
    if isinstance(error, IndexError) and any(isinstance(part, EMBEDDINGS) for part in network.module.modules()):
        return BAD_TOKEN
    if isinstance(rows, dict):
        return "Give each array the type and the shape that the model was trained on."
    advice = "Give the shape of one sample with --input-shape, and see --channels-last and --resize."
    if rows.ndim == 3:
        advice += " If each item of the data is a batch, join them, or yield (x, y) pairs."
    if rows.ndim > 2:
        return f"{advice} Grey images become RGB with --input-shape 3,H,W."
    if source_dtype is not None and source_dtype.kind in "iu":
        return f"{advice} Give integer tokens as a mapping of named arrays, with --layer naming their embedding."
    return advice
