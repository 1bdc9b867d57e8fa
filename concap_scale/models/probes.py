"""A few numbers from all over the data, by which a run recognises its model.

A hash of the weights misses an edit of the code, such as another activation function. The outputs miss an edit that
only lets a gradient through. So a run keeps a mixture of the outputs, and one slope of it, at each of many points.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from concap_scale.models.network import MODEL_FAILURES, Network
from concap_scale.models.signature import Rows, take

_OUTPUT_ROWS, _SLOPE_ROWS = 16, 4  # of each batch
_LARGEST = 1e3  # An output that is masked with -1e9 must not hide the others.
_BESIDE = 0.01  # as a share of a row's mean size


def _weights(n_outputs: int) -> np.ndarray:
    return np.random.default_rng(0).uniform(0.5, 1.5, n_outputs).astype(np.float32)


def _noise(like: Tensor, seed: int) -> Tensor:
    """Return normal noise of this shape. A row's noise does not depend on how many rows follow it."""
    return torch.from_numpy(np.random.default_rng(seed).standard_normal(tuple(like.shape), np.float32))


def _beside(features: Tensor) -> Tensor:
    """Move each row a little, since on a kink, such as a tie in a max-pool, rounding would pick the slope."""
    sizes = features.reshape(len(features), -1).abs().mean(dim=1)
    return features + _BESIDE * sizes.reshape(-1, *[1] * (features.ndim - 1)) * _noise(features, 1)


def _slopes(network: Network, rows: Rows) -> np.ndarray:
    with network.running(gradients=True):
        try:
            logits, features = network.evaluate_all(rows, _beside)
        except MODEL_FAILURES:  # It takes only values like the data's.
            logits, features = network.evaluate_all(rows)
        gradient = network.gradient(logits, features, torch.from_numpy(_weights(logits.shape[1])), keep=False)
    return (gradient * _noise(features, 2)).reshape(len(gradient), -1).sum(dim=1).numpy()


def take_probes(
    network: Network, batches: Sequence[Rows], outputs: Sequence[np.ndarray]
) -> dict[str, list[list[float]]]:
    """Return the mixed outputs and the slopes at the first rows of each batch. `outputs` are the model's there."""
    mixed = [found[:_OUTPUT_ROWS].clip(-_LARGEST, _LARGEST) @ _weights(found.shape[1]) for found in outputs]
    slopes = [_slopes(network, take(rows, slice(_SLOPE_ROWS))) for rows in batches]
    return {
        "outputs": [np.nan_to_num(values).tolist() for values in mixed],
        "slopes": [np.nan_to_num(values).tolist() for values in slopes],
    }
