"""Holds a network's gradients against finite differences, to find a branch that autograd cannot see."""

import numpy as np
import torch
from torch import Tensor

from concap_scale.models.network import MODEL_FAILURES, Network
from concap_scale.models.signature import Rows
from concap_scale.remarks import note, refuse

_STEPS = 4
_STEP = 2e-3  # as a share of each feature's size
_JITTER = 10 * _STEP
_TOLERANCE = 0.02  # as a share of the slope in a typical direction
_ROUNDING = 16 * float(np.finfo(np.float32).eps)


def check_slopes(network: Network, batch: Rows) -> None:
    """Walks a short random line near each row, and compares the rise of a mixture of the logits with its gradient.

    A hidden branch adds the same gap to every step of the line. Kinks, curvature and rounding add gaps too, but those
    differ from step to step, and are no larger than the change in the gradient itself. So only a steady gap counts.
    """
    rng = np.random.default_rng(1)
    with network.running(gradients=False):
        logits, features = network.evaluate(batch)
    along = torch.from_numpy(np.random.default_rng(0).standard_normal(tuple(logits.shape), np.float32))
    # The line starts beside the row, because ties in a max-pool, or zeros at a ReLU, put the row itself on a kink.
    start, step = random_offset(features, _JITTER, rng), random_offset(features, _STEP, rng)
    readings = []
    with network.running(gradients=True):
        for taken in range(_STEPS + 1):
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
        explained = 2 * np.ptp(gaps, axis=0) + np.ptp(slopes, axis=0) + _ROUNDING * magnitudes.max(axis=0)
        wrong = np.abs(gaps).min(axis=0) > explained + _TOLERANCE * typical.max(axis=0)
    if wrong.any():
        refuse(
            "gradient_mismatch",
            "The model's gradient disagrees with finite differences, so its tangents would be "
            "wrong. Look in `forward` for a branch that autograd cannot see, and remove its detach(), no_grad, NumPy "
            "call, quantisation or custom backward pass, or give --layer a module after it.",
        )


def random_offset(features: Tensor, share: float, rng: np.random.Generator) -> Tensor:
    """Noise of that share of each feature's largest size. A feature of zeros takes the median size of the others."""
    size = features.detach().abs().amax(dim=0)
    size = size.where(size > 0, size[size > 0].median() if size.any() else 1.0)
    return share * size * torch.from_numpy(rng.standard_normal(tuple(features.shape), np.float32)).to(size.device)
