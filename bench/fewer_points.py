"""Capacity at N = 8,000 against the number of evaluation points, over five samples of them."""

import numpy as np

import concap_scale as cs
from bench.sizes import labels_of


def measure(network):
    labels, found = labels_of(network, 8000), {}
    orders = [np.random.default_rng(seed).permutation(8000) for seed in range(5)]
    for m in (4000, 2000, 1000, 500):
        bits = [cs.entropy(labels=labels[:, order[:m]], tol=0.005).bits for order in orders]
        found[m] = {"mean": float(np.mean(bits)), "standard_deviation": float(np.std(bits, ddof=1))}
    return {"bits_by_evaluation_points": found}
