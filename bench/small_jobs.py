"""A warm call on 200 points, and what 1,000 classes add to a run on 5,000."""

import shutil

import numpy as np
import torch

import concap_scale as cs
from bench import networks
from bench.harness import WORK, best_seconds, timed
from testkit import naive
from testkit.plans import plan

N, CLASSES = 5000, 1000


def warm_calls():
    labels, model, points = naive.smooth_labels(200, 200), networks.small(), torch.randn(200, 64)
    calls = {
        "entropy": lambda: cs.entropy(labels=labels, device="cpu"),
        "capacity": lambda: cs.capacity(model, points, device="cpu"),
        "numpy": lambda: naive.capacity(labels),
    }
    return dict(zip(calls, best_seconds(*calls.values(), repeats=9), strict=True))


def many_classes():
    labels = naive.smooth_labels(N, N, CLASSES).astype(np.uint16)
    targets, found = np.random.default_rng(0).permutation(N) % CLASSES, {}
    cs.entropy(labels=labels[:3100, :300], device="cpu")  # warm
    for name, given in (("without_targets", None), ("with_targets", targets)):
        shutil.rmtree(out := WORK / "classes.zarr", ignore_errors=True)
        options = {"labels": labels, "targets": given, "device": "cpu", "out": out}
        planned = plan(**options).working_seconds
        seconds, _ = timed(lambda options=options: cs.entropy(**options))
        found[name] = {"seconds": seconds, "over_plan": seconds / planned, "files": len(list(out.rglob("*")))}
    return found | {"ratio": found["with_targets"]["seconds"] / found["without_targets"]["seconds"]}


def measure():
    WORK.mkdir(exist_ok=True)
    return {"warm_seconds_at_200": warm_calls(), "thousand_classes": many_classes()}
