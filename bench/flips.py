"""How well each score of `examples` finds flipped labels, beside the network's loss and plain nearest neighbours."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import NearestNeighbors
from torch import nn

import concap_scale as cs
from bench.harness import Network
from bench.networks import load_images
from concap_scale.experiments.networks import mlp

N, FLIPPED, SEEDS, NEIGHBOURS, MOST_EPOCHS = 2000, 200, 3, 30, 500
# The class that each of Fashion-MNIST's is easily taken for: a T-shirt for a shirt, a sandal for a sneaker, and so on.
SIMILAR = np.array([6, 3, 4, 0, 2, 7, 0, 9, 6, 7])


def flip(classes, kind, seed):
    rng, given = np.random.default_rng(seed), classes.copy()
    rows = rng.permutation(len(classes))[:FLIPPED]
    given[rows] = SIMILAR[classes[rows]] if kind == "similar" else (classes[rows] + rng.integers(1, 10, FLIPPED)) % 10
    return given


def fit(images, classes, seed):
    """Train a perceptron up to its first epoch without a mistake."""
    torch.manual_seed(seed)
    network = mlp([images.shape[1], 256, 256, 10])
    optimiser = torch.optim.Adam(network.parameters(), fused=True)
    for _ in range(MOST_EPOCHS):
        for batch in torch.randperm(len(images)).split(128):
            optimiser.zero_grad()
            nn.functional.cross_entropy(network(images[batch]), classes[batch]).backward()
            optimiser.step()
        if (network(images).argmax(1) == classes).all():
            return network
    raise RuntimeError(f"seed {seed} did not fit in {MOST_EPOCHS} epochs")


def scores(images, given, neighbours, seed):
    """Each score is turned so that a high value is suspect."""
    network = fit(images, torch.from_numpy(given), seed)
    with tempfile.TemporaryDirectory() as folder:
        run = cs.capacity(network, images, Path(folder, "run"), targets=given, solver="lanczos", keep_concepts=False)
        found = cs.analysis.examples(run)
    loss = nn.functional.cross_entropy(network(images).double(), torch.from_numpy(given), reduction="none")
    return {
        "share": found.share,
        "support": -found.support,
        "loss": loss.detach().numpy(),
        "neighbours": (given[neighbours] != given[:, None]).mean(axis=1),
    }


def measure():
    images, classes = load_images(Network("", None), N)
    images, classes = images.flatten(1), classes.numpy().astype(np.int64)
    neighbours = NearestNeighbors(n_neighbors=NEIGHBOURS).fit(images).kneighbors(return_distance=False)
    auroc = {}
    for kind in ("random", "similar"):
        for seed in range(SEEDS):
            given = flip(classes, kind, seed)
            for name, values in scores(images, given, neighbours, seed).items():
                auroc.setdefault(kind, {}).setdefault(name, []).append(roc_auc_score(given != classes, values))
    return {"n_points": N, "flipped": FLIPPED, "neighbours": NEIGHBOURS, "auroc_by_seed": auroc}
