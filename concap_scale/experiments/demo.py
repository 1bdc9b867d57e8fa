"""One network, trained on true and on random labels of scikit-learn's 1,797 digits."""

import torch
from sklearn.datasets import load_digits
from torch import nn

from concap_scale.api import capacity
from concap_scale.experiments.networks import mlp
from concap_scale.factories import seeded
from concap_scale.progress import OnProgress, Progress
from concap_scale.runs.result import Result

STEPS = 400


def _train(images: torch.Tensor, classes: torch.Tensor, stage: str, progress: OnProgress) -> nn.Module:
    network = mlp([64, 256, 256, 10])
    optimiser = torch.optim.Adam(network.parameters(), lr=3e-3)
    for step in range(STEPS):
        optimiser.zero_grad()
        nn.functional.cross_entropy(network(images), classes).backward()
        optimiser.step()
        progress(Progress(stage, step + 1, STEPS))
    return network


def run_demo(progress: OnProgress) -> dict[str, Result]:
    pixels, digits = load_digits(return_X_y=True)
    images, true = torch.tensor(pixels / 8 - 1, dtype=torch.float32), torch.tensor(digits)
    results = {}
    for name in ("true", "random"):
        with seeded(0):
            classes = true if name == "true" else true[torch.randperm(len(true))]
            network = _train(images, classes, f"train {name}", progress)
        results[name] = capacity(network, images, targets=classes, solver="lanczos", progress=progress)
    return results
