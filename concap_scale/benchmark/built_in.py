"""The job of `concap bench` when it is given none: a small perceptron on noisy copies of scikit-learn's digits."""

import io
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save
from torch import nn

from concap_scale.files import write_file

N_POINTS = 60_000
STEPS, BATCH = 300, 128


def network() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10))


def write_job(weights: Path, data: Path) -> None:
    """Draw the points and train the network, unless both files are there. This seeds torch's generator."""
    if weights.exists() and data.exists():
        return
    from sklearn.datasets import load_digits

    digits, rng = load_digits(), np.random.default_rng(0)
    chosen = rng.integers(len(digits.data), size=N_POINTS)
    points = (digits.data[chosen] / 8 - 1 + rng.normal(scale=0.3, size=(N_POINTS, 64))).astype(np.float32)
    torch.manual_seed(0)
    module, inputs, classes = network(), torch.from_numpy(points), torch.from_numpy(digits.target[chosen])
    optimiser = torch.optim.SGD(module.parameters(), lr=0.05, momentum=0.9)
    for rows in torch.arange(STEPS * BATCH).split(BATCH):
        optimiser.zero_grad()
        nn.functional.cross_entropy(module(inputs[rows]), classes[rows]).backward()
        optimiser.step()
    content = io.BytesIO()
    np.save(content, points)
    write_file(data, content.getvalue())
    write_file(weights, save(module.state_dict()))
