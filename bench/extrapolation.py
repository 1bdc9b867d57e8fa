"""How often the interval extrapolated from M sampled points holds the capacity on all N."""

import numpy as np
import torch
from torch import nn

from bench import networks
from bench.coverage import Labels
from bench.harness import WORK, Network
from bench.sizes import labels_of
from concap_scale import spectrum
from concap_scale.planning.advice import SAMPLE_TOL
from concap_scale.spectrum.extrapolation import FEWEST_TO_EXTRAPOLATE
from testkit.naive import MemoryCheckpoint
from testkit.operators import OPTIONS

N, RATIOS, SAMPLES = 8000, (4, 7.5, 15, 30), 40


def memorising():
    """The perceptron, trained on the first 10,000 images with their classes drawn at random."""
    weights = WORK / "memorising.pt"
    network = Network(f"{networks.__file__}:small", str(weights), 8)
    if not weights.exists():
        torch.manual_seed(0)
        module, images, classes = (
            networks.small(),
            networks.load_images(network, 10_000)[0],
            torch.randint(10, (10_000,)),
        )
        networks.train_and_save(module, images, classes, weights, epochs=150, batch_size=250, rate=2e-3)
    return network


def tangent_labels(points, n_outputs, flag):
    """The labels of an untrained perceptron, to whose outputs `flag` times the first feature is added."""
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, n_outputs))

    def outputs(x):
        return net(x) + x[..., :1] * torch.linspace(-flag, flag, n_outputs)

    x = torch.tensor(points, dtype=torch.float32)
    slopes = torch.vmap(torch.func.jacrev(outputs))(x).detach()
    bias = outputs(x).detach() - torch.einsum("nud,nd->nu", slopes, x)
    return np.stack(
        [(x @ own.T + offset).numpy().argmax(axis=1).astype(np.uint8) for own, offset in zip(slopes, bias, strict=True)]
    )


def with_rare_points(n, n_rare):
    """One feature decides the class, so the concepts differ only at a few points that lie far out."""
    points = np.random.default_rng(0).standard_normal((n, 8))
    points[:, 0] = np.sign(points[:, 0])
    points[:n_rare, 1:] *= 100
    return tangent_labels(points, 2, flag=0.5)


def entropy(labels, tol, seed):
    operator = Labels(np.ascontiguousarray(labels))
    return spectrum.lanczos(operator, MemoryCheckpoint(), **OPTIONS | {"tol": tol, "seed": seed}).entropy


def trial(labels, full_bits, ratio, seed):
    n, n_points = len(labels), round(len(labels) / ratio)
    sample = labels.take(np.sort(np.random.default_rng(seed).choice(n, n_points, replace=False)), axis=1)
    whole = entropy(sample, SAMPLE_TOL, seed)
    columns = spectrum.column_parts(n_points)
    parts = {name: entropy(sample.take(part, axis=1), spectrum.PART_TOL, seed) for name, part in columns.items()}
    found = spectrum.extrapolate(whole, parts, n, n_points)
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


def families(network):
    yield "convolutional", labels_of(network, N)
    yield "perceptron", labels_of(networks.trained(networks.small), N, "small")
    yield "perceptron on random labels", labels_of(memorising(), N, "memorising")
    yield "heavy tails", tangent_labels(np.random.default_rng(0).standard_t(1.5, (4000, 8)), 5, flag=0)
    for n, n_rare in ((1000, 4), (4000, 8), (4000, 40)):
        yield f"{n_rare} rare points in {n:,}", with_rare_points(n, n_rare)


def measure(network):
    found = {}
    for number, (name, labels) in enumerate(families(network)):
        ratios = [ratio for ratio in RATIOS if len(labels) / ratio >= FEWEST_TO_EXTRAPOLATE] or [
            len(labels) / FEWEST_TO_EXTRAPOLATE
        ]
        with spectrum.threads(1):
            bits = entropy(labels, 1e-3, seed=0).bits
            rows = [trial(labels, bits, ratios[k % len(ratios)], number * SAMPLES + k) for k in range(SAMPLES)]
        by_ratio = {f"{ratio:g}": summary([row for row in rows if row["ratio"] == ratio]) for ratio in ratios}
        found[name] = {"n": len(labels), "bits": bits} | summary(rows) | {"by_ratio": by_ratio}
    return {"families": found}
