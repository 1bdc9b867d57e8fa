"""The GPU route on a stand-in device: the host's core-seconds, the bytes moved each way and the launches, by stage."""

import functools
import math
import shutil
import warnings

import numpy as np

import concap_scale as cs
from bench.harness import CLASSES, IMAGES, WORK, best_seconds
from concap_scale.models import open_model, single_threaded
from concap_scale.models.work import WorkCounter
from testkit.rehearsal import rehearse
from testkit.resnets import resnet

RUN = WORK / "rehearsal.zarr"
N_IMAGES, N_EVALUATED = 1024, 2000


@functools.cache
def launch_seconds():
    """What one operation costs the host, from the tangents of a ResNet-50 so thin that it has next to no arithmetic."""
    network, point, passes = open_model(resnet("thin 50")).build(), np.ones((1, 3, 8, 8), np.float32), slice(16)
    with single_threaded():
        (seconds,) = best_seconds(lambda: network.tangents(point, outputs=passes))
        with WorkCounter() as counter:
            network.tangents(point, outputs=passes)
    return seconds / counter.operations


def one_job(model, data, **options):
    shutil.rmtree(RUN, ignore_errors=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", cs.ConcapWarning)
        plan, stages = rehearse(model, data, RUN, **options)
    shutil.rmtree(RUN)
    for counts in stages.values():
        counts["host_seconds"] += counts.get("launches", 0) * launch_seconds()
    problem, blocks = plan.problem, plan.blocks
    n_chunks = math.ceil(problem.n_concepts / blocks.band) * math.ceil(problem.n_points / blocks.stripe)
    decoded = sum(counts.pop("label_chunks_decoded", 0) for counts in stages.values())
    return {"stages": stages, "decodes_of_each_label": decoded / n_chunks, "plan": plan.to_dict()}


def imagenet():
    images = np.random.default_rng(0).integers(0, 256, (N_IMAGES + N_EVALUATED, 3, 224, 224), np.uint8)
    options = {"eval_data": images[N_IMAGES:], "scale": 1 / 255, "keep_concepts": False, "context": False}
    found = one_job(resnet(50), images[:N_IMAGES], n_classes=1000, **options)
    each = {name: value / N_IMAGES for name, value in found["stages"]["labels"].items() if "peak" not in name}
    return found | {
        "each_concept": each,
        "jacobians_fetched": found["stages"]["labels"]["down"] / (4000 * images[0].size),
    }


def measure(network):
    WORK.mkdir(exist_ok=True)
    options = network.options() | {"targets": CLASSES, "n_classes": 10}
    return {
        "launch_seconds": launch_seconds(),
        "imagenet": imagenet(),
        "fashion": one_job(network.model, IMAGES, **options),
        "fashion_not_kept": one_job(network.model, IMAGES, keep_concepts=False, **options),
    }
