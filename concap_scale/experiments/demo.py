"""One network, trained on true and on random labels of scikit-learn's 1,797 digits."""

import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn

from concap_scale.analysis import report
from concap_scale.borrowed import seeded
from concap_scale.experiments.networks import mlp
from concap_scale.progress import OnProgress, Progress
from concap_scale.runs.driver import Driver
from concap_scale.runs.result import Result
from concap_scale.settings import settings_of

STEPS = 400
TITLE = "One network on handwritten digits, trained on true and on random labels"


def _train(images: torch.Tensor, classes: torch.Tensor, stage: str, progress: OnProgress) -> nn.Module:
    network = nn.Sequential(nn.Flatten(), mlp([64, 256, 256, 10]))
    optimiser = torch.optim.Adam(network.parameters(), lr=3e-3)
    for step in range(STEPS):
        optimiser.zero_grad()
        nn.functional.cross_entropy(network(images), classes).backward()
        optimiser.step()
        progress(Progress(stage, step + 1, STEPS))
    return network


def run_demo(page: Path, progress: OnProgress) -> dict[str, Result]:
    """Train and measure both networks, and write their report to `page`. Their runs are not kept."""
    digits, results = load_digits(), {}
    images, true = torch.tensor(digits.images[:, None] / 8 - 1, dtype=torch.float32), torch.tensor(digits.target)
    with tempfile.TemporaryDirectory(prefix="concap-demo-") as folder:
        for name in ("true", "random"):
            with seeded(0):
                classes = true if name == "true" else true[torch.randperm(len(true))]
                network = _train(images, classes, f"train {name}", progress)
            settings = settings_of({"model": network, "data": images, "targets": classes, "solver": "lanczos"})
            with Driver(*settings, progress) as driver:
                results[name] = driver.complete(driver.open(Path(folder, f"{name}.zarr")))
        report(list(results.values()), page, names=[f"{name} labels" for name in results], title=TITLE)
    return {name: replace(result, path=None) for name, result in results.items()}
