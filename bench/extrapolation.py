"""How often the interval extrapolated from M sampled points holds the capacity on all N."""

import numpy as np
import torch

from bench import networks
from bench.coverage import Labels
from bench.harness import WORK, Network
from bench.sizes import run_of
from concap_scale import open_run, spectrum
from concap_scale.planning.advice import SAMPLE_TOL
from tests.naive import MemoryCheckpoint
from tests.spectrum.operators import OPTIONS

N, RATIOS, SAMPLES = 10_000, (4, 7.5, 15, 30), 5


def memorising():
    """The perceptron, trained on the first N images with their classes drawn at random."""
    weights = WORK / "memorising.pt"
    network = Network(f"{networks.__file__}:small", str(weights), 8)
    if not weights.exists():
        torch.manual_seed(0)
        module, images, classes = networks.small(), networks.load_images(network, N)[0], torch.randint(10, (N,))
        networks.train_and_save(module, images, classes, weights, epochs=150, batch_size=250, rate=2e-3)
    return network


def trial(labels, full_bits, ratio, seed):
    n_points = round(N / ratio)
    sample = labels[:, np.sort(np.random.default_rng(seed).choice(N, n_points, replace=False))]

    def entropy(columns, tol):
        return spectrum.lanczos(Labels(columns), MemoryCheckpoint(), **OPTIONS | {"tol": tol, "seed": seed}).entropy

    whole = entropy(sample, SAMPLE_TOL)
    parts = {name: entropy(sample[:, c], spectrum.PART_TOL) for name, c in spectrum.column_parts(n_points).items()}
    found = spectrum.extrapolate(whole, parts, N, n_points)
    row = {"ratio": ratio, "refused": found.bits is None, "error_on_sample": whole.bits - full_bits}
    if found.bits is None:
        return row
    low, high = found.interval
    return row | {"held": low <= full_bits <= high, "error": found.bits - full_bits, "half_width": (high - low) / 2}


def summary(rows):
    given = [row for row in rows if not row["refused"]]
    found = {"trials": len(rows), "refused": len(rows) - len(given), "held": sum(row["held"] for row in given)}
    if given:
        errors = np.array([row["error"] for row in given])
        found |= {
            "mean_error_on_sample": float(np.mean([row["error_on_sample"] for row in given])),
            "mean_error": float(errors.mean()),
            "rms_error": float(np.sqrt(np.mean(errors**2))),
            "median_half_width": float(np.median([row["half_width"] for row in given])),
        }
    return found


def measure(network):
    found, rows = {}, []
    for name, run in (
        ("given", run_of(network, N)),
        ("perceptron", run_of(networks.trained(networks.small), N, "small")),
        ("perceptron on random labels", run_of(memorising(), N, "memorising")),
    ):
        labels = open_run(run.path).array("labels")[:]
        with spectrum.threads(1):
            own = [trial(labels, run.bits, ratio, len(rows) + k) for k, ratio in enumerate(RATIOS * SAMPLES)]
        found[name] = {"bits": run.bits} | summary(own)
        rows += own
    by_ratio = {f"{ratio:g}": summary([row for row in rows if row["ratio"] == ratio]) for ratio in RATIOS}
    return {"n": N, "all": summary(rows), "by_network": found, "by_ratio": by_ratio}
