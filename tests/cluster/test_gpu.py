"""Whole runs on real GPUs, against the CPU."""

import json

import numpy as np
import pytest

import concap_scale as cs
from concap_scale.cluster.gpus import visible_gpus
from tests import naive
from tests.cluster.support import ROUTES, python

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not visible_gpus(), reason="no GPU is visible")]


@pytest.mark.parametrize("route", ROUTES)
def test_a_model_gives_the_capacity_of_the_cpu(problem, alone, tmp_path, route):
    events = []
    result = problem.run(tmp_path / "run", route, device="cuda", memory=None, progress=events.append)
    (workers,) = (event for event in events if event.stage == "workers")
    assert workers.done == len(visible_gpus()) and "counting by int8" in workers.detail

    run = cs.open_run(result.path)
    labels = run.array("labels")[:]
    assert (labels != cs.open_run(alone[route].path).array("labels")[:]).mean() < 1e-4  # near-ties round otherwise
    if route == "tiles":
        np.testing.assert_array_equal(np.triu(run.array("similarity")[:]), np.triu(naive.counts(labels)))
    assert result.bits == pytest.approx(alone[route].bits, abs=1e-3)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("n_classes", [10, 300])
def test_the_same_labels_give_the_same_counts_and_capacity(tmp_path, route, n_classes):
    labels = naive.smooth_labels(3001, 2503, n_classes)
    cpu, cuda = (
        cs.entropy(labels=labels, out=tmp_path / device, device=device, similarity=route, solver="lanczos")
        for device in ("cpu", "cuda")
    )
    assert cuda.bits == pytest.approx(cpu.bits, abs=1e-4)  # the interval's allowance for rounding
    if route == "tiles":
        np.testing.assert_array_equal(*(np.triu(cs.open_run(run.path).array("similarity")[:]) for run in (cpu, cuda)))


def test_the_doctor_passes_every_gpu():
    done = python("-m", "concap_scale", "doctor", "--json")
    found = json.loads(done.stdout)
    assert (found["problems"], found["install"], done.returncode) == ([], [], 0)
    assert [worker["device"] for worker in found["workers"]] == ["cpu"] + ["cuda"] * len(visible_gpus())
