"""A block is loaded once, a run's labels serve all its solves, and a long pass has checkpoints."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import concap_scale as cs
from concap_scale.stages import open_store, stage3_costs, stage3_sampling, stage3_solves
from concap_scale.stages.costs import Budget
from concap_scale.stages.jobs import Allowance, Job
from concap_scale.stages.stage2_stripes import Stripes
from concap_scale.store.arrays import ChunkedArray
from concap_scale.store.manifest import Blocks
from testkit import naive
from tests.runs.test_context import X, network
from tests.store import runs

BLOCKS = Blocks(points=512, model=32, batch=256, band=256, stripe=256, tile=256)


@pytest.mark.parametrize("fails", [False, True])
def test_threads_that_want_one_block_share_its_load(fails):
    job, loads, all_there = Job(Allowance(cache_bytes=0)), [], threading.Event()

    def load():
        loads.append(1)
        all_there.wait(0.2)
        if fails:
            raise cs.ConcapError("no block")
        return np.zeros(8)

    with job.running(), ThreadPoolExecutor(6) as threads:
        asked = [threads.submit(job.cached, 0, load) for _ in range(6)]
        assert [bool(future.exception()) for future in asked] == [fails] * 6
        assert len(loads) == 1
        all_there.set()
        assert job.cached(0, lambda: np.ones(8)).all()  # It had no room, and a failure is not kept either.


def run_with_parts(folder, monkeypatch, cache_bytes=None, **options):
    """Return the values of a run that has large and small classes, and how often it decoded each chunk of labels."""
    targets = np.minimum(np.arange(len(X)) % 12, 6)
    run = runs.create(folder, BLOCKS, model=network(), data=X, targets=targets, solver="lanczos", tol=0.02, **options)
    read, fit, reads = ChunkedArray.read_chunk, Budget.fit, []

    def with_that_cache(*given, **uses_model):
        found = fit(*given, **uses_model)
        return replace(found, allowance=replace(found.allowance, cache_bytes=cache_bytes))

    with monkeypatch.context() as patch:
        patch.setattr(stage3_solves, "EXACT_UP_TO", 100)
        patch.setattr(stage3_sampling, "SAMPLE", 400)
        patch.setattr(ChunkedArray, "read_chunk", lambda self, at: reads.append(self.path.name) or read(self, at))
        if cache_bytes is not None:
            patch.setattr(Budget, "fit", with_that_cache)
        result = cs.resume(run, model=network())
    values = [result.bits, result.sampling_error, result.gain_per_doubling, *(c.bits for c in result.per_class)]
    return values, reads.count("labels") / 25


@pytest.mark.filterwarnings("ignore::concap_scale.ConcapWarning")
def test_all_the_solves_decode_each_label_once_and_a_smaller_cache_changes_no_value(tmp_path, monkeypatch):
    options = {"similarity": "implicit", "accept": ["class_numbers"]}
    values, decodes = run_with_parts(tmp_path / "ample", monkeypatch, **options)
    assert decodes == 1
    whole_bytes = 1200 * 1216 // 4
    tight, none = (run_with_parts(tmp_path / str(size), monkeypatch, size, **options) for size in (whole_bytes, 0))
    assert tight[0] == none[0] == values
    assert 1 < tight[1] < 4 < none[1]  # A part's own stripes displace whole ones, and are not decoded in every pass.


def test_the_sampling_error_ignores_classes_that_no_concept_gives():
    rng = np.random.default_rng(0)
    weights, bias = rng.standard_normal((40, 5, 5), np.float32), rng.standard_normal((40, 5))
    many = {"weights": np.zeros((40, 700, 5), np.float32), "bias": np.full((40, 700), -1e6)}
    many["weights"][:, 100::130], many["bias"][:, 100::130] = weights, bias
    few, padded = (cs.entropy(concepts=c, data=X[:40], **runs.FAST) for c in ({"weights": weights, "bias": bias}, many))
    assert padded.sampling_error == pytest.approx(few.sampling_error, rel=1e-5)


@pytest.mark.parametrize("route", ["implicit", "tiles"])
def test_a_long_pass_is_resumed_from_its_last_round_on_the_same_route_only(tmp_path, monkeypatch, route):
    options = {"labels": naive.smooth_labels(700, 1024), "solver": "lanczos", "similarity": "implicit", "tol": 0.05}
    expected = cs.resume(runs.create(tmp_path / "at once", BLOCKS, **options))
    run, multiply, stripes = runs.create(tmp_path / "run", BLOCKS, **options), Stripes.multiply, []

    def stops_once(self, blocks, **files):
        stripes.extend(blocks)
        if len(stripes) == 7:
            raise KeyboardInterrupt
        return multiply(self, blocks, **files)

    monkeypatch.setattr(stage3_costs, "CHECKPOINT_SECONDS", 1e-9)
    monkeypatch.setattr(Stripes, "multiply", stops_once)
    with pytest.raises(KeyboardInterrupt):
        cs.resume(run)
    assert runs.faults(run) == []
    assert cs.resume(run, similarity=route).bits == pytest.approx(expected.bits, abs=1e-5)
    assert stripes[:10] == [0, 1, 2, 3, 0, 1, 2] + ([2, 3, 0] if route == "implicit" else [])
    assert "product" not in open_store(run).spectrum("lanczos-seed0").names()
