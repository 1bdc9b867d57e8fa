"""Judges whether a model's outputs are logits, from their values and from the last steps of their autograd graph."""

import functools
import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from torch.autograd.graph import Node

from concap_scale.models.finite_differences import random_offset
from concap_scale.models.network import MODEL_FAILURES, Network
from concap_scale.models.signature import Rows, take
from concap_scale.remarks import refuse

_TIE = 1e-6  # about eight steps of float32, as a share of the outputs' size
_NEAR, _FAR = 0.01, 100  # as multiples of the features' size
# The names of autograd's nodes. A clamp may be a guard that never acts, so it counts only if an output sits at a bound.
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


def affordable_rows(activation_bytes: int, parameter_bytes: int) -> int:
    """How many points to look at, so that their forward pass takes a second or so."""
    return int(np.clip(min(2**29 // activation_bytes, 2**35 // max(1, parameter_bytes)), 16, 1024))


def check_saturation(network: Network, batches: Sequence[Rows], outputs: Sequence[np.ndarray]) -> None:
    """Refuses a last activation. `outputs` are all the model's outputs for each of the `batches`."""
    # Logits may look like probabilities at the data, but then they do not far from it.
    seen = np.concatenate([*outputs, *(outputs_at(network, rows, _FAR) for rows in batches[::4])])
    seen = seen[np.isfinite(seen).all(axis=1)]
    sums, spread = seen.sum(axis=1), np.ptp(seen, axis=0).max()
    have_one_sum = seen.min() >= 0 and np.ptp(sums) < 1e-3 * spread
    at_the_data = np.concatenate(outputs)
    is_at_bound = max(np.count_nonzero(at_the_data == bound) for bound in (seen.min(), seen.max())) > 1
    if seen.min() < 0 < seen.max():  # Zero is no bound. It is what dead units give in a network without biases.
        outputs = [np.where(found.any(axis=1, keepdims=True), found, np.nan) for found in outputs]
    # An output that never changes is masked out, and not saturated.
    columns = [u for u in network.outputs or range(seen.shape[1]) if np.ptp(seen[:, u])]
    if activation := _last_activation(network, take(batches[0], [0]), bool(is_at_bound)):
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


def _last_activation(network: Network, rows: Rows, is_at_bound: bool) -> str | None:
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


def outputs_at(network: Network, rows: Rows, distance: float = 0) -> np.ndarray:
    """All the outputs at `distance` from each row, or at the row if the model takes only values like the data's."""
    with network.running(gradients=False):
        logits, features = network.evaluate_all(rows)
        if distance:
            with suppress(*MODEL_FAILURES):
                logits, _ = network.evaluate_all(rows, random_offset(features, distance, np.random.default_rng(0)).add)
    return logits.detach().cpu().numpy()


def _stay_tied(network: Network, rows: Rows, outputs: np.ndarray, columns: list[int]) -> bool:
    """Outputs that tie by chance come apart when the point is moved a little. Those at a bound do not."""
    if len(columns) < 2:
        return False
    spread = float(np.ptp(np.nan_to_num(outputs[:, columns].astype(float), posinf=0, neginf=0)))
    tied = np.flatnonzero(_are_tied(outputs[:, columns], spread)).tolist()
    if not tied:
        return False
    return bool(_are_tied(outputs_at(network, take(rows, tied), _NEAR)[:, columns], spread).any())


def _are_tied(outputs: np.ndarray, spread: float) -> np.ndarray:
    """For each row, whether its two largest or its two smallest outputs are equal up to rounding."""
    ordered = np.sort(outputs, axis=1)
    ends, neighbours = ordered[:, [0, -1]], ordered[:, [1, -2]]
    is_resolved = np.abs(ends) / 1e3 < spread  # A huge offset that all outputs share makes ties, but is no bound.
    return (np.isclose(ends, neighbours, rtol=_TIE, atol=0) & is_resolved).any(axis=1)
