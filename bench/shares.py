"""The shares that `examples` reads from a Lanczos solve, against those from every eigenvector, at N = 4,000."""

import tempfile
from pathlib import Path

import numpy as np
from scipy.special import entr

import concap_scale as cs
from bench import networks
from bench.harness import IMAGES

N = 4000


def measure():
    network = networks.trained(networks.small)
    with tempfile.TemporaryDirectory() as folder:
        result = cs.capacity(
            network.model, IMAGES, Path(folder, "run"), limit=N, similarity="tiles", **network.options()
        )
        shares, counts = cs.analysis.examples(result).share, cs.open_run(result.path).array("similarity")[:]
    values, vectors = np.linalg.eigh(counts / N**2)
    errors = np.abs(shares / (vectors**2 @ entr(np.maximum(values, 0)) / np.log(2)) - 1)
    return {
        "n_points": N,
        "solver": result.solver,
        "passes": result.passes,
        "interval": result.interval,
        "sum_of_shares": shares.sum(),
        "median_error": np.median(errors),
        "largest_error": errors.max(),
    }
