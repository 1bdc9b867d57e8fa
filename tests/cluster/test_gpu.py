"""Whole runs by two backends, against each other and against the CPU: CuPy and torch on real GPUs. Where a test
can, it also runs with Numba and torch on the CPU in their places, so that its own logic is tried without a GPU."""

import json

import numpy as np
import pytest

import concap_scale as cs
from concap_scale.cluster import pool
from concap_scale.cluster.clients import cuda_cluster
from concap_scale.cluster.node import visible_gpus
from testkit import naive
from tests.cluster.support import ROUTES, python

needs_a_gpu = pytest.mark.skipif(not visible_gpus(), reason="no GPU is visible")


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_a_gpu])])
def rivals(request):
    """The options of two backends. The GPUs' share one cluster, since starting one takes longer than a run."""
    if request.param == "cpu":
        yield [{"device": "cpu", "kernels": kernels} for kernels in ("numba", "torch")]
    else:
        with cuda_cluster(visible_gpus()) as client:
            yield [{"device": "cuda", "kernels": kernels, "client": client} for kernels in ("cupy", "torch")]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("n_classes", [10, 300])
def test_the_same_labels_give_the_same_counts_and_capacity(rivals, tmp_path, route, n_classes):
    labels = naive.smooth_labels(*((3001, 2503) if rivals[0]["device"] == "cuda" else (301, 53)), n_classes)
    options = {"labels": labels, "similarity": route, "solver": "lanczos"}
    cpu = cs.entropy(**options, device="cpu")
    exact = naive.counts(labels.astype(np.uint16)) if route == "tiles" else None
    for backend in rivals:
        result = cs.entropy(**options, **backend, out=tmp_path / backend["kernels"])
        assert result.bits == pytest.approx(cpu.bits, abs=1e-4)  # the interval's allowance for rounding
        if route == "tiles":
            counts = cs.open_run(result.path).array("similarity")[:]
            np.testing.assert_array_equal(np.triu(counts), np.triu(exact))


@pytest.mark.gpu
@needs_a_gpu
@pytest.mark.parametrize(
    ("kernels", "route", "on_workers"),
    [("auto", "tiles", True), ("auto", "implicit", False), ("torch", "implicit", False)],
)
def test_a_model_gives_the_capacity_of_the_cpu(problem, alone, tmp_path, monkeypatch, kernels, route, on_workers):
    if on_workers:
        monkeypatch.setattr(pool, "SMALL_SECONDS", 0)
    events = []
    result = problem.run(tmp_path / "run", route, device="cuda", kernels=kernels, memory=None, progress=events.append)
    (workers,) = (event for event in events if event.stage == "workers")
    assert workers.done == (len(visible_gpus()) if on_workers else 1) and "counting by int8" in workers.detail
    assert ("through torch" in workers.detail) == (kernels == "torch")

    run = cs.open_run(result.path)
    labels = run.array("labels")[:]
    assert (labels != cs.open_run(alone[route].path).array("labels")[:]).mean() < 1e-4  # near-ties round otherwise
    if route == "tiles":
        np.testing.assert_array_equal(np.triu(run.array("similarity")[:]), np.triu(naive.counts(labels)))
    assert result.bits == pytest.approx(alone[route].bits, abs=1e-3)


@pytest.mark.gpu
@needs_a_gpu
def test_the_doctor_passes_every_gpu():
    done = python("-m", "concap_scale", "doctor", "--json")
    found = json.loads(done.stdout)
    assert (found["problems"], found["install"], done.returncode) == ([], [], 0)
    assert [worker["device"] for worker in found["workers"]] == ["cpu"] + ["cuda"] * len(visible_gpus())
