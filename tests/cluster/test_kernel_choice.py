"""Which device and kernels a run gets, and whole runs on the torch kernels."""

import contextlib
from dataclasses import replace

import numpy as np
import pytest
import torch

import concap_scale as cs
from concap_scale import kernels
from concap_scale.cluster import node
from concap_scale.kernels.cuda import CudaBackend
from concap_scale.kernels.selftest import SelfTestError
from concap_scale.kernels.torch import TorchBackend
from concap_scale.planning.plan import choose_blocks
from concap_scale.settings import Resources
from concap_scale.stages import jobs as tasks
from concap_scale.stages import open_store
from concap_scale.stages.costs import Budget
from concap_scale.stages.stage2_stripes import Stripes
from concap_scale.stages.stage2_tiles import LabelView
from concap_scale.store.arrays import ChunkedArray
from concap_scale.store.manifest import Problem
from testkit import naive
from tests.cluster.support import ROUTES
from tests.kernels.test_cuda_faults import Tf32


def on_a_node(monkeypatch, n_gpus, installed, cores=64, **options):
    """The topology on a node whose torch can use its GPUs if "torch" is among the `installed`."""
    monkeypatch.setattr(node, "visible_gpus", lambda: list(map(str, range(n_gpus))))
    monkeypatch.setattr(node, "describe_gpu", lambda name: node.Gpu(name, memory=80 - int(name)))
    monkeypatch.setattr(node, "available_cores", lambda: cores)
    monkeypatch.setattr(node, "is_installed", installed.split().__contains__)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: "torch" in installed)
    return node.local_topology(Resources(**options))


@pytest.mark.filterwarnings("error::concap_scale.errors.ConcapWarning")
@pytest.mark.parametrize(
    ("n_gpus", "installed", "options", "expected", "warning"),
    [
        (4, "cupy dask_cuda torch", {}, ("cuda", 4, "auto"), None),
        (4, "cupy dask_cuda torch", {"kernels": "torch"}, ("cuda", 4, "torch"), None),
        (4, "cupy dask_cuda torch", {"kernels": "numba"}, ("cpu", 64, "numba"), None),
        (4, "cupy dask_cuda torch", {"kernels": "torch", "device": "cpu"}, ("cpu", 64, "torch"), None),
        (4, "dask_cuda torch", {}, ("cuda", 4, "torch"), None),
        (1, "torch", {}, ("cuda", 1, "torch"), None),
        (1, "cupy", {}, ("cuda", 1, "auto"), None),
        (4, "torch", {"workers": 1}, ("cuda", 1, "torch"), None),
        (4, "torch", {}, ("cuda", 1, "torch"), "one of the 4 GPUs: the others need Dask-CUDA. `concap doctor`"),
        (1, "", {}, ("cpu", 64, "auto"), "there is a GPU, but no CuPy, and this PyTorch cannot use it"),
        (0, "torch", {"kernels": "torch"}, ("cpu", 64, "torch"), None),
    ],
)
def test_a_node_gets_the_best_route_that_it_has(monkeypatch, n_gpus, installed, options, expected, warning):
    with pytest.warns(cs.ConcapWarning, match=warning) if warning else contextlib.nullcontext():
        found = on_a_node(monkeypatch, n_gpus, installed, **options)
    assert (found.device, found.workers, found.kernels) == expected
    assert found.device_memory == (81 - found.workers if found.device == "cuda" else None)


@pytest.mark.parametrize(
    ("n_gpus", "installed", "options", "message"),
    [
        (1, "torch", {"kernels": "cupy"}, "--kernels cupy cannot run here: there is a GPU, but no CuPy"),
        (0, "cupy", {"kernels": "cupy"}, "--kernels cupy cannot run here: no GPU is visible"),
        (1, "cupy", {"kernels": "torch", "device": "cuda"}, "--device cuda cannot .* this PyTorch cannot use it"),
        (1, "cupy", {"kernels": "numba", "device": "cuda"}, "--kernels numba contradicts --device cuda"),
        (1, "cupy", {"kernels": "cuda"}, "--kernels is one of auto, numba, cupy, torch"),
    ],
)
def test_what_a_node_cannot_give_is_refused(monkeypatch, n_gpus, installed, options, message):
    with pytest.raises(cs.InputError, match=message):
        on_a_node(monkeypatch, n_gpus, installed, **options)


@pytest.mark.parametrize(("cores", "threads"), [(2, 2), (18, 4), (26, 6), (128, 6)])
def test_four_gpus_get_the_threads_that_the_cores_can_run(monkeypatch, cores, threads):
    assert on_a_node(monkeypatch, 4, "cupy dask_cuda", cores).threads_per_worker == threads


@pytest.mark.parametrize(("has", "allowed", "rows"), [(80e9, None, 512), (12e9, None, 256), (80e9, 2e9, 64)])
def test_the_models_batch_is_sized_from_the_device(has, allowed, rows):
    topology = replace(node.gpu_topology(1, 10**11), device_memory=has)
    problem = Problem("model", 10**5, 10**5, sample_shape=(784,)).with_outputs(10, 784, activation_bytes=10**7)
    assert choose_blocks(problem, Budget(topology, allowed)).model == rows


def test_cupy_that_fails_its_self_test_steps_down_to_torch_unless_it_was_named(monkeypatch):
    monkeypatch.setattr(kernels.cuda, "create", lambda *_: CudaBackend(device=Tf32()))
    monkeypatch.setattr(kernels.torch, "create", lambda *_: TorchBackend("cpu"))
    get_backend = kernels.get_backend.__wrapped__
    with pytest.warns(cs.ConcapWarning, match=r"through torch.*stepped down from CuPy \(Emulated GPU failed .* label"):
        assert isinstance(get_backend("cuda"), TorchBackend)
    with pytest.raises(SelfTestError):
        get_backend("cuda", None, "cupy")


@pytest.mark.parametrize(("closed_form", "route"), [*zip([naive.half_window, naive.walsh], ROUTES, strict=True)])
def test_torch_gives_exact_counts_and_the_closed_forms(tmp_path, closed_form, route):
    labels, eigenvalues = closed_form(512)
    options = {"similarity": route, "solver": "lanczos", "tol": 0.002, "device": "cpu", "kernels": "torch"}
    result = cs.entropy(labels=labels, out=tmp_path / "run", **options)
    assert result.interval[0] <= naive.bits(eigenvalues) <= result.interval[1] and result.converged
    if route == "tiles":
        counts = cs.open_run(result.path).array("similarity")[:]
        np.testing.assert_array_equal(np.triu(counts), np.triu(naive.counts(labels)))


def test_torch_labels_a_model_as_numba_does_and_a_resume_keeps_to_torch(problem, alone, tmp_path, monkeypatch):
    asked, get_backend = set(), tasks.get_backend
    monkeypatch.setattr(tasks, "get_backend", lambda *what: asked.add(what[-1]) or get_backend(*what))

    def interrupt(event):
        if event.stage == "labels" and event.done == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        problem.run(tmp_path / "run", device="cpu", kernels="torch", progress=interrupt)
    result = cs.resume(tmp_path / "run")
    ours, theirs = (cs.open_run(run.path).array("labels")[:] for run in (result, alone["tiles"]))
    assert asked == {"torch"} and (ours != theirs).mean() < 1e-5  # near-ties round otherwise
    assert result.bits == pytest.approx(alone["tiles"].bits, abs=1e-4)


def test_a_stripe_is_read_once_while_the_device_and_the_host_together_hold_it(alone, tmp_path, monkeypatch):
    view, backend = LabelView(open_store(alone["implicit"].path)), TorchBackend("cpu")
    np.save(tmp_path / "vectors.npy", vectors := np.eye(1024, 2, dtype=np.float32))
    expected = naive.counts(view.read(slice(None), slice(None))) @ vectors
    stripe_bytes, reads, read = 1024 * 256 // 2, set(), ChunkedArray.read
    monkeypatch.setattr(ChunkedArray, "read", lambda *where: reads.add(where[2].start) or read(*where))
    monkeypatch.setattr(tasks, "get_backend", lambda *_: backend)
    monkeypatch.setattr(tasks, "device_cache_bytes", lambda *_: stripe_bytes)

    for on_host, read_again in (3, 0), (1, 2):
        job = Stripes(view.store, tasks.Allowance("cuda", cache_bytes=on_host * stripe_bytes, per_worker=3))
        with job.running():
            for n_reads in 4, read_again:
                reads.clear()
                np.testing.assert_array_equal(job.multiply(range(4), tmp_path / "vectors.npy"), expected)
                assert len(reads) == n_reads
