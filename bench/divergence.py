"""A divergence of about 0.01 bits at N = 8,000: the solver on shared probes, against dense eigenvalues."""

import tempfile
from pathlib import Path

import numpy as np
import scipy.linalg
import torch

import concap_scale as cs
from bench import harness, networks

N, SEEDS = 8000, 4
NOISE = 0.007  # of each tensor's standard deviation


def jittered(weights):
    state, generator = torch.load(weights), torch.Generator().manual_seed(0)
    return {name: w + NOISE * w.std() * torch.randn(w.shape, generator=generator) for name, w in state.items()}


def upper_counts(run):
    """The stored agreement counts, which are filled on and above the diagonal. Some rows are counted again here."""
    counts, labels = np.triu(run.array("similarity")[:]), run.array("labels")[:]
    for row in range(0, N, 500):
        np.testing.assert_array_equal(counts[row, row:], (labels[row:] == labels[row]).sum(axis=1))
    return counts


def dense_bits(counts):
    p = scipy.linalg.eigvalsh((counts / np.trace(counts)).T, lower=True, overwrite_a=True)
    return float(-p[p > 0] @ np.log2(p[p > 0]))


def measure():
    network = networks.trained(networks.small)
    with tempfile.TemporaryDirectory(dir=harness.WORK) as folder:
        options = network.options() | {"limit": N, "similarity": "tiles", "keep_concepts": False, "workers": 1}
        results = [
            cs.capacity(network.model, harness.IMAGES, Path(folder, name), **options | {"weights": weights})
            for name, weights in (("trained", network.weights), ("jittered", jittered(network.weights)))
        ]
        solved = [cs.divergence(*results, seed=seed, workers=1) for seed in range(SEEDS)]
        a, b = (upper_counts(cs.open_run(result.path)) for result in results)
    mixed, *own = (dense_bits(counts) for counts in (a + b, a, b))
    dense = mixed - sum(own) / 2
    errors = np.array([found.bits - dense for found in solved])
    return {
        "n": N,
        "noise": NOISE,
        "dense": {"bits": dense, "capacities": own},
        "seeds": [{"bits": found.bits, "half_width": found.half_width, "passes": found.passes} for found in solved],
        "largest_error": float(np.abs(errors).max()),
        "largest_relative_error": float(np.abs(errors).max() / dense),
        "covered": sum(found.interval[0] <= dense <= found.interval[1] for found in solved),
    }
