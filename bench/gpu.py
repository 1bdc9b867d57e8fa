"""`concap bench` on one GPU, up to 60,000 points: both routes against the CPU, and the kernels against ceilings."""

import concap_scale as cs
from bench.harness import IMAGES
from concap_scale.cluster.node import visible_gpus


def measure(network):
    found = cs.bench(network.model, IMAGES, sizes=(4000, 60_000), device="cuda", workers=1, **network.options())
    print(found)
    return found.to_dict()


def unavailable():
    return None if visible_gpus() else "no GPU is visible"
