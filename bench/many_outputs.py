"""Stage 1 with 1,000 outputs, beside plain torch on one core."""

import shutil
import time

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import nn

import concap_scale as cs
from bench.harness import WORK
from testkit.resnets import resnet

OUTPUTS = 1000
RUN = WORK / "many_outputs.zarr"


def perceptron():
    return nn.Sequential(nn.Linear(8192, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, OUTPUTS))


def by_jacrev(module, point):
    return torch.func.jacrev(lambda x: module(x[None])[0])(point)


def output_by_output(module, point):
    point = point.clone().requires_grad_()
    return torch.stack([torch.autograd.grad(logit, point, retain_graph=True)[0] for logit in module(point[None])[0]])


def plain_labels(jacobian_of, module, points, evaluated):
    """Return the seconds for each point, and the labels, by a Jacobian and one product."""
    start, labels = time.perf_counter(), []
    for point in points:
        jacobian = jacobian_of(module, point).flatten(1)
        scores = jacobian @ (evaluated - point).flatten(1).T + module(point[None]).T
        labels.append(scores.argmax(dim=0).numpy())
    return (time.perf_counter() - start) / len(points), np.array(labels)


def our_labels(module, points, evaluated, keep_concepts):
    """Return the seconds of stage 1 for each point, and the labels."""
    shutil.rmtree(RUN, ignore_errors=True)
    options = {"eval_data": evaluated, "keep_concepts": keep_concepts, "context": False}
    cs.capacity(module, points, RUN, device="cpu", workers=1, **options)
    run = cs.open_run(RUN)
    seconds = sum(stage.seconds for stage in run.stages() if stage.name in ("concepts", "labels"))
    labels = run.array("labels")[:]
    shutil.rmtree(RUN)
    return seconds / len(points), labels


def compare(module, jacobian_of, shape, n_points, n_evaluated, n_plain):
    """The peer runs on the first `n_plain` points before and after our runs, and its quicker time counts."""
    module, (points, evaluated) = (
        module.eval().requires_grad_(False),
        (torch.randn(n, *shape) for n in (n_points, n_evaluated)),
    )
    before, expected = plain_labels(jacobian_of, module, points[:n_plain], evaluated)
    ours = {keep: our_labels(module, points, evaluated, keep) for keep in (True, False)}
    plain = min(before, plain_labels(jacobian_of, module, points[:n_plain], evaluated)[0])
    found = {"peer": jacobian_of.__name__, "n_concepts": n_points, "n_points": n_evaluated, "peer_seconds": plain}
    for keep, (seconds, labels) in ours.items():
        found["kept" if keep else "not_kept"] = {
            "seconds": seconds,
            "over_peer": seconds / plain,
            "labels_compared": expected.size,
            "labels_differing": int((labels[:n_plain] != expected).sum()),
        }
    return found


def measure():

    WORK.mkdir(exist_ok=True)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    with threadpool_limits(1):
        return {
            "perceptron": compare(perceptron(), by_jacrev, (8192,), 128, 2000, n_plain=16),
            "perceptron_on_few_points": compare(perceptron(), by_jacrev, (8192,), 128, 500, n_plain=16),
            "resnet": compare(resnet(18), output_by_output, (3, 64, 64), 8, 2000, n_plain=2),
        }
