"""The checks that a model must pass, each of which refuses one kind of wrong or undefined tangent.

Its samples must be independent, its gradients finite and true to its outputs, and those outputs must be logits.
"""

import functools
import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import Node

from concap_scale.errors import InputError
from concap_scale.models.failures import BAD_TOKEN, MODEL_FAILURES, describe_error
from concap_scale.models.network import Network, Rows, count, find_embeddings, graph_nodes, take
from concap_scale.remarks import doubt, note, refuse

_BEYOND_ROUNDING = 1e-3  # as a share of the logits' size
_INTERACT = (
    "Samples interact in the model: {}. A concept must depend on its own point alone. Look for BatchNorm "
    "without running statistics or exported in training mode, or for a mean, softmax or attention over the "
    "batch axis (batch_first=False), and make it work per sample."
)

# Finite differences.
_N_STEPS = 4
_STEP = 2e-3  # as a share of each feature's size
_JITTER = 10 * _STEP
_SLOPE_TOLERANCE = 0.02  # as a share of the slope in a typical direction
_ROUNDING_OF_A_SUM = 16 * float(np.finfo(np.float32).eps)

# Saturation.
_TIE = 1e-6  # about eight steps of float32, as a share of the outputs' size
_NEAR, _FAR = 0.01, 100  # as multiples of the features' size
# These match autograd's nodes. A clamp may be a guard that never acts, so it counts only if an output sits at a bound.
_ACTIVATION = re.compile(
    r"Sigmoid|LogSigmoid|Hardsigmoid|Tanh|Softmax|Softplus|Relu|LeakyRelu|Prelu|PreluKernel|RreluWithNoise|Elu|Celu"
    r"|Gelu|Silu|Mish|Hardswish|Hardshrink|Softshrink|Threshold|Exp|Erf|Atan|Abs"
)
_CLAMP = re.compile(r"Clamp|ClampMin|ClampMax|Hardtanh")
_PICKS = re.compile(r"Slice|Select|Index|IndexSelect|Split|SplitWithSizes|Unbind")
_PASSES_ON = re.compile(
    r"(Unsafe)?View|Reshape(Alias)?|Squeeze|Unsqueeze|Clone|ToCopy|Alias|Permute|T|Transpose|Expand|Cat|Stack"
    r"|Add|Sub|Rsub|Mul|Div|Neg|MaskedFill|LogSoftmax"
)


def check_task(network: Network) -> None:
    """Refuse a model whose config says that it does not choose one class for each point."""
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


def check_graph(network: Network, batch: Rows) -> int:
    """Refuse an operation with no backward pass, of which torch only warns. Return the number of all outputs."""
    with network.running(gradients=True):
        logits, _ = network.evaluate_all(batch)
    if any("WarnNotImplemented" in node.name() for node in graph_nodes(logits)):
        raise InputError(
            "The model has an operation with no backward pass, such as a quantised layer, so its tangents would "
            "leave out that branch. Give the model as it was before quantisation, or give --layer a later module."
        )
    return logits.shape[1]


def check_first_rows(network: Network, rows: Rows, batch: Rows) -> tuple[np.ndarray, int, float]:
    """Run `batch`, and then each of `rows` alone, and refuse outputs that depend on the batch.

    Return the logits of `rows`, the number of features, and the largest change in a logit that rounding explains.
    Gradients are not compared, because they jump at a kink.
    """
    together, rounding = _check_batch(network, batch)
    alone, n_features, is_flat = _check_each_row(network, rows)
    if together.shape[1] != alone.shape[1]:
        raise InputError(_INTERACT.format("the number of outputs changes with the batch size"))
    gaps = np.abs(together[: len(alone)] - alone[: len(together)]).max(axis=1)
    # Rounding may carry one row over a step, as in quantisation or routing, but not most of them.
    if 2 * np.count_nonzero(gaps > rounding) > len(gaps):
        raise InputError(_INTERACT.format(f"outputs in a batch and alone differ by {gaps.max():.3g}"))
    if is_flat:
        doubt(
            "zero_gradient",
            "The model's gradient is zero at each of the first points, so its concepts there are constants. "
            "Check the preprocessing, and look for rounding or a step function in the model.",
        )
    return alone, n_features, rounding


def _check_batch(network: Network, batch: Rows) -> tuple[np.ndarray, float]:
    """Check the rows as one batch. Return their logits, and the largest change in a logit that rounding explains."""
    with network.running(gradients=True):
        logits, features = network.evaluate(batch)
        _require_finite(logits, "output")
        along = draw_noise(logits)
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


def _check_each_row(network: Network, rows: Rows) -> tuple[np.ndarray, int, bool]:
    """Check each row alone. Return the logits, the number of features, and whether every gradient is zero."""
    alone, is_flat = [], True
    with network.running(gradients=True):
        for row in range(count(rows)):
            logits, features = network.evaluate(take(rows, [row]))
            _require_finite(logits, "output", row)
            gradient = network.gradient(logits, features, draw_noise(logits), keep=False)
            _require_finite(gradient, "gradient", row)
            is_flat = is_flat and not gradient.any()
            alone.append(logits.detach().numpy())
    return np.concatenate(alone), features.numel(), is_flat


def draw_noise(like: Tensor, seed: int | np.random.Generator = 0) -> Tensor:
    """Return normal noise in the shape of `like`. A row's noise does not depend on how many rows follow it.

    As weights on the outputs, it lets one backward pass stand for all of them.
    """
    return torch.from_numpy(np.random.default_rng(seed).standard_normal(tuple(like.shape), np.float32))


def _require_finite(values: Tensor, what: str, first_row: int = 0) -> None:
    finite = values.detach().isfinite().reshape(len(values), -1).all(dim=1)
    if not finite.all():
        raise InputError(
            f"The model's {what} is NaN or infinite at point {first_row + int(finite.int().argmin())}. Check the "
            "weights and the preprocessing, and look for a square root, logarithm or division at zero."
        )


def check_slopes(network: Network, batch: Rows) -> None:
    """Walk a short random line near each row, and compare the rise of a mixture of the logits with its gradient.

    A hidden branch adds the same gap to every step of the line. Kinks, curvature and rounding add gaps too, but those
    differ from step to step, and are no larger than the change in the gradient itself. So only a steady gap counts.
    """
    rng = np.random.default_rng(1)
    with network.running(gradients=False):
        logits, features = network.evaluate(batch)
    along = draw_noise(logits)
    # The line starts beside the row, because ties in a max-pool, or zeros at a ReLU, put the row itself on a kink.
    start, step = _draw_offset(features, _JITTER, rng), _draw_offset(features, _STEP, rng)
    readings = []
    with network.running(gradients=True):
        for taken in range(_N_STEPS + 1):
            try:
                logits, moved = network.evaluate(batch, (start + taken * step).add)
                terms = (network.gradient(logits, moved, along, keep=False) * step).double().reshape(len(step), -1)
            except MODEL_FAILURES:  # It takes only values like the data's, such as whole numbers in some column.
                note("The gradient was not checked against finite differences, since the model fails beside the data.")
                return
            mixed = logits.detach().double() * along
            readings.append(torch.stack([mixed.sum(1), mixed.abs().sum(1), terms.sum(1), terms.norm(dim=1)]))
    values, magnitudes, slopes, typical = torch.stack(readings, dim=1).numpy()  # Each is (steps + 1, rows).
    with np.errstate(invalid="ignore"):  # A line that leaves the model's domain gives NaN, and so no verdict.
        gaps = np.diff(values, axis=0) - (slopes[1:] + slopes[:-1]) / 2
        explained = 2 * np.ptp(gaps, axis=0) + np.ptp(slopes, axis=0) + _ROUNDING_OF_A_SUM * magnitudes.max(axis=0)
        wrong = np.abs(gaps).min(axis=0) > explained + _SLOPE_TOLERANCE * typical.max(axis=0)
    if wrong.any():
        refuse(
            "gradient_mismatch",
            "The model's gradient disagrees with finite differences, so its tangents would be "
            "wrong. Look in `forward` for a branch that autograd cannot see, and remove its detach(), no_grad, NumPy "
            "call, quantisation or custom backward pass, or give --layer a module after it.",
        )


def _draw_offset(features: Tensor, share: float, seed: int | np.random.Generator = 0) -> Tensor:
    """Return noise of that share of each feature's largest size. A feature of zeros takes the others' median size."""
    size = features.detach().abs().amax(dim=0)
    size = size.where(size > 0, size[size > 0].median() if size.any() else 1.0)
    return share * size * draw_noise(features, seed).to(size.device)


def check_saturation(network: Network, batches: Sequence[Rows], outputs: Sequence[np.ndarray]) -> None:
    """Refuse outputs that are not logits, judging by their values and by the last steps of their autograd graph.

    `outputs` are all the model's outputs for each of the `batches`.
    """
    # Logits may look like probabilities at the data, but then they do not far from it.
    seen = np.concatenate([*outputs, *(compute_outputs(network, rows, _FAR) for rows in batches[::4])])
    seen = seen[np.isfinite(seen).all(axis=1)]
    sums, spread = seen.sum(axis=1), np.ptp(seen, axis=0).max()
    have_one_sum = seen.min() >= 0 and np.ptp(sums) < 1e-3 * spread
    at_the_data = np.concatenate(outputs)
    is_at_bound = max(np.count_nonzero(at_the_data == bound) for bound in (seen.min(), seen.max())) > 1
    if seen.min() < 0 < seen.max():  # Zero is no bound. It is what dead units give in a network without biases.
        outputs = [np.where(found.any(axis=1, keepdims=True), found, np.nan) for found in outputs]
    # An output that never changes is masked out, and not saturated.
    columns = [u for u in network.outputs or range(seen.shape[1]) if np.ptp(seen[:, u])]
    activation = _find_last_activation(network, take(batches[0], [0]), bool(is_at_bound))
    if activation:
        finding = f"come from a last activation ({activation})"
    elif have_one_sum or (seen.min() >= 0 and seen.max() <= 1 and spread > 0.5):
        finding = "look like probabilities"
    elif any(_stay_tied(network, rows, found, columns) for rows, found in zip(batches, outputs, strict=True)):
        finding = "saturate: at some points several of them tie, and stay tied nearby"
    else:
        return
    refuse(
        "saturated_outputs",
        f"The model's outputs {finding}. Capacity is defined on logits, whose tangents differ from those of "
        "probabilities or other squashed values. Remove the final softmax, sigmoid, tanh, ReLU or clamp.",
    )


def _find_last_activation(network: Network, rows: Rows, is_at_bound: bool) -> str | None:
    """Name the activation that made the outputs, looking past views, constants and `log_softmax`."""

    @functools.cache
    def trace(node: Node) -> tuple[str | None, frozenset[Node]]:
        """Return the activation that bends this node's values, if any, and the nodes that they start from."""
        kind = node.name().rpartition("::")[2].partition("Backward")[0]
        bends = _ACTIVATION.fullmatch(kind) or (is_at_bound and _CLAMP.fullmatch(kind))
        if not (bends or any(kinds.fullmatch(kind) for kinds in (_CLAMP, _PICKS, _PASSES_ON))):
            return None, frozenset([node])
        inputs = [trace(earlier) for earlier, _ in node.next_functions if earlier is not None]
        names = [name for name, _ in inputs if name]
        starts = frozenset(start for _, own in inputs for start in own)
        # One bent branch beside a straight one is a gate or a residual, unless both start from the same tensor.
        is_bent = names and (len(names) == len(inputs) or len(starts) == 1)
        name = kind if bends else names[0] if is_bent else None
        return name, frozenset([node]) if _PICKS.fullmatch(kind) else starts

    with network.running(gradients=True):
        logits, _ = network.evaluate_all(rows)
    name, starts = trace(logits.grad_fn) if logits.grad_fn else (None, frozenset())
    is_whole_model = network.layer is None and all(hasattr(start, "variable") for start in starts)
    return None if is_whole_model else name


def compute_outputs(network: Network, rows: Rows, distance: float = 0) -> np.ndarray:
    """Return all outputs at `distance` from each row, or at the row if the model takes only values like the data's."""
    with network.running(gradients=False):
        logits, features = network.evaluate_all(rows)
        if distance:
            with suppress(*MODEL_FAILURES):
                logits, _ = network.evaluate_all(rows, _draw_offset(features, distance).add)
    return logits.detach().cpu().numpy()


def _stay_tied(network: Network, rows: Rows, outputs: np.ndarray, columns: list[int]) -> bool:
    """Whether outputs that tie still do once the point is moved a little. Only those at a bound stay tied."""
    if len(columns) < 2:
        return False
    spread = float(np.ptp(np.nan_to_num(outputs[:, columns].astype(float), posinf=0, neginf=0)))
    tied = np.flatnonzero(_are_tied(outputs[:, columns], spread)).tolist()
    if not tied:
        return False
    return bool(_are_tied(compute_outputs(network, take(rows, tied), _NEAR)[:, columns], spread).any())


def _are_tied(outputs: np.ndarray, spread: float) -> np.ndarray:
    """Return for each row whether its two largest or its two smallest outputs are equal up to rounding."""
    ordered = np.sort(outputs, axis=1)
    ends, neighbours = ordered[:, [0, -1]], ordered[:, [1, -2]]
    is_resolved = np.abs(ends) / 1e3 < spread  # A huge offset that all outputs share makes ties, but is no bound.
    return (np.isclose(ends, neighbours, rtol=_TIE, atol=0) & is_resolved).any(axis=1)


def explain_rejection(network: Network, rows: Rows, source_dtype: np.dtype | None, error: Exception) -> str:
    """Return the refusal for an exception that the model raised on these rows, with advice that fits it."""
    if isinstance(rows, dict):
        given = ", ".join(f"{key} as {values.dtype} of shape {values.shape[1:]}" for key, values in rows.items())
    else:
        given = f"float32 samples of shape {rows.shape[1:]}"
    return f"The model rejects {given} ({describe_error(error)}). {_advise(error, network, rows, source_dtype)}"


def _advise(error: Exception, network: Network, rows: Rows, source_dtype: np.dtype | None) -> str:
    if isinstance(error, NameError | AttributeError | ImportError | KeyError | NotImplementedError):
        return "Check that its `forward` and its backward pass run in plain PyTorch, in eval mode, unquantised."
    with suppress(*MODEL_FAILURES), network.running(gradients=False):
        network.evaluate_all(rows)
        return (
            "It runs only without gradients. Look in `forward` for NumPy, where its graph is cut off, or for a step "
            "that overwrites a tensor in place, or give --layer a later module."
        )
    if isinstance(error, IndexError) and find_embeddings(network.module):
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
