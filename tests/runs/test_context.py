"""The sampling error, the context of a value, and the test accuracy."""

import json
import shutil
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import concap_scale as cs
from concap_scale.analysis.given_runs import paired_error
from concap_scale.settings import Request
from concap_scale.stages import open_store
from concap_scale.stages import stage3_engine as engine
from concap_scale.stages import stage3_sampling as sampling
from concap_scale.stages.stage3_solves import HalfOfConcepts, stored_influence, stored_solves
from testkit import naive
from testkit.plans import plan
from tests.store.runs import FAST

X = np.random.default_rng(0).normal(size=(1200, 5)).astype(np.float32)
N = 120


def network(seed=0):
    torch.manual_seed(seed)
    module = nn.Sequential(nn.Linear(5, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4))
    for layer in module[::2]:
        nn.init.normal_(layer.weight)
    return module


def labels_of(result):
    return cs.open_run(result.path).array("labels")[:]


def left_out(labels, evaluated):
    """K without each point in turn: its concept and its column together, if it has both."""
    n, m = labels.shape
    column_of = {row: [column] for column, row in enumerate(evaluated)}
    rows = [naive.capacity(np.delete(np.delete(labels, i, 0), column_of.get(i, []), 1)) for i in range(n)]
    if len(evaluated):
        return [np.array(rows)[evaluated], np.delete(rows, evaluated)]
    return [np.array([naive.capacity(np.delete(labels, j, 1)) for j in range(m)]), np.array(rows)]


def jackknife(groups):
    return np.sqrt(sum((len(values) - 1) * values.var() for values in groups if len(values)))


@pytest.mark.parametrize("options", [{}, {"eval_points": 70}, {"eval_data": X[-70:]}], ids=["all", "sampled", "other"])
def test_the_error_is_that_of_a_brute_force_jackknife(tmp_path, options):
    results = [cs.capacity(network(seed), X[:N], tmp_path / str(seed), **options, **FAST) for seed in (0, 1)]
    run = cs.open_run(results[0].path)
    evaluated = [] if "eval_data" in options else run.array("eval_indices")[:]
    first, second = (left_out(labels_of(result), evaluated) for result in results)
    assert results[0].sampling_error == pytest.approx(jackknife(first), rel=0.06)
    assert results[0].sampling_error_reason is None
    paired = paired_error(*(open_store(result.path) for result in results))
    assert paired == pytest.approx(jackknife([a - b for a, b in zip(first, second, strict=True)]), rel=0.08)


def test_the_points_influences_average_to_the_capacity(tmp_path):
    result = cs.capacity(network(), X[:N], tmp_path, eval_data=X[-70:], **FAST)
    assert stored_influence(open_store(tmp_path)).evaluated.of_sample.sum() == pytest.approx(result.bits)


def test_probes_give_the_dense_error_after_every_solver_and_from_a_sample_of_the_points(tmp_path, monkeypatch):
    def error(**options):
        return cs.capacity(network(), X[:600], tmp_path, tol=0.01, **options, **FAST).sampling_error

    dense = error()
    shutil.rmtree(tmp_path / "spectrum/exact-influence")
    monkeypatch.setattr(engine, "DENSE_UP_TO", 0)
    assert 0 < abs(error() / dense - 1) < 0.02
    assert error(solver="randomized", rank=8) == pytest.approx(dense, rel=0.02)
    monkeypatch.setattr(sampling, "SAMPLE", 350)
    assert error(solver="lanczos") == pytest.approx(dense, rel=0.1)


def test_the_context_is_the_ceiling_the_predictions_and_the_gain_on_two_halves(tmp_path):
    result = cs.capacity(network(), X[:N], tmp_path, **FAST)
    labels, store = labels_of(result), open_store(tmp_path)
    halves = [solve.view(store) for solve in stored_solves(store, Request()) if isinstance(solve, HalfOfConcepts)]
    assert sorted(np.concatenate([half.rows for half in halves])) == list(range(N))
    bits = [naive.capacity(labels[np.ix_(half.rows, half.rows)]) for half in halves]
    assert result.gain_per_doubling == pytest.approx(result.bits - np.mean(bits))
    assert result.prediction_bits == pytest.approx(naive.bits(np.bincount(labels.diagonal()) / N))
    assert result.ceiling_bits == pytest.approx(np.log2(N))
    rows = dict(result.summary())
    assert rows["ceiling, log2 N"].startswith(f"{np.log2(N):.2f} bits")
    assert rows["predictions alone"] == f"{result.prediction_bits:.2f} bits"
    assert rows["gain per doubling of N"].startswith(f"{result.gain_per_doubling:+.2f} bits")
    assert f"ceiling of {np.log2(N):.2f}" in result.reading
    assert result.doubts == ()


def test_one_flag_turns_it_off_and_a_resume_adds_it(tmp_path, concap):
    off = cs.capacity(network(), X[:N], tmp_path, context=False, **FAST)
    assert (off.sampling_error, off.gain_per_doubling) == (None, None)
    assert "--no-context" in off.sampling_error_reason
    assert cs.resume(tmp_path).sampling_error is None
    added = json.loads(concap("resume", tmp_path, "--context", "--json")[1])
    assert added["sampling_error"] == cs.capacity(network(), X[:N], **FAST).sampling_error > 0
    assert "--matrix" in cs.entropy(matrix=np.eye(20), **FAST).sampling_error_reason


@pytest.mark.parametrize("stage", ["influence", "halves"])
def test_an_interrupted_context_resumes_without_the_model(tmp_path, stage):
    def interrupt(event):
        if event.stage == stage and event.done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cs.capacity(network(), X[:N], tmp_path, progress=interrupt, **FAST)
    assert cs.open_run(tmp_path).status()["state"] == "stopped"
    resumed, whole = cs.resume(tmp_path), cs.capacity(network(), X[:N], **FAST)
    assert (resumed.sampling_error, resumed.gain_per_doubling) == (whole.sampling_error, whole.gain_per_doubling)


class NearlyFlat(nn.Module):
    """Its tangents give almost every point the class of their own point."""

    def forward(self, x):
        return torch.tanh(40 * x[:, :1]) * torch.tensor([1.0, -1.0]) + 1e-3 * x[:, 1:3]


def test_doubts_near_the_ceiling_and_near_the_predictions():
    with pytest.warns(cs.ConcapWarning, match="of a possible 5.000 bits"):
        cs.entropy(labels=np.random.default_rng(0).integers(200, size=(32, 40)), **FAST)
    rng = np.random.default_rng(0)
    concepts = {"weights": rng.normal(size=(100, 2, 60)), "bias": np.zeros((100, 2))}
    with pytest.warns(cs.ConcapWarning, match="of the 4.315 bits that 2 classes allow"):
        cs.entropy(concepts=concepts, data=rng.normal(size=(100, 60)), context=False, **FAST)
    x = X[:N].copy()
    x[:, 0] += np.where(np.arange(N) < 20, 0, np.sign(x[:, 0]))
    x[:20, 0] = np.sign(x[:20, 0]) * 0.073
    with warnings.catch_warnings(action="ignore"):
        result = cs.capacity(NearlyFlat(), x, **FAST)
    assert "near_predictions" in result.doubt_codes


def test_the_test_accuracy_and_the_gap(tmp_path, concap):
    module, flipped = network(), np.arange(len(X)) % 5 == 0
    predicted = module(torch.from_numpy(X)).argmax(1).numpy()
    targets = np.where(flipped, (predicted + 1) % 4, predicted)
    plain = cs.capacity(module, X[:N], tmp_path, targets=predicted[:N], **FAST)
    assert (plain.test_accuracy, plain.gap) == (None, None)

    def tested(rows):
        return cs.capacity(module, X[:N], tmp_path, test_data=X[rows], test_targets=targets[rows], **FAST)

    result = tested(slice(200, None))
    assert (result.accuracy, result.test_accuracy, result.gap) == pytest.approx((1, 0.8, 0.2))
    assert result.bits == plain.bits
    with pytest.warns(cs.ConcapWarning, match="test accuracy is 0.0%"):
        assert tested(flipped).test_accuracy == 0
    assert json.loads(concap("status", tmp_path, "--json")[1])["result"]["gap"] == 1


def test_test_data_that_fails_or_is_unlike_the_data(tmp_path):
    module = network()
    targets = module(torch.from_numpy(X[:N])).argmax(1).numpy()

    def tested(**options):
        return cs.capacity(module, X[:N], tmp_path, targets=targets, context=False, **options, **FAST)

    assert tested(test_data=X[:N], test_targets=targets).gap == 0
    with pytest.raises(cs.InputError, match="not finite at row 0 of the test data"):
        tested(test_data=np.full((2, 5), 3e38), test_targets=[0, 1])
    assert cs.open_run(tmp_path).status()["state"] == "stopped"
    assert cs.open_run(tmp_path).result.gap == tested().gap == 0
    assert cs.open_run(tmp_path).status()["state"] == "finished"
    with pytest.raises(cs.InputError) as refusal:
        tested(test_data=np.full((3, 5), 200, np.uint8), test_targets=[4, 4, 4])
    assert set(refusal.value.codes) == {"ranges_differ", "class_numbers"}


def test_the_plan_counts_the_test_data():
    options = {"model": network(), "data": X[:N], **FAST}
    many = {"test_data": np.zeros((500_000, 5), np.float32), "test_targets": np.zeros(500_000, int)}
    assert plan(**options, **many).working_seconds > 10 * plan(**options).working_seconds


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"test_data": X[:9]}, "--test-targets"),
        ({"test_data": X[:2], "test_targets": [-100, -100]}, "has no classes"),
        ({"test_targets": [0, 1]}, "needs --test-data"),
        ({"test_data": X[:9], "test_targets": [0, 1]}, "2 targets for 9 rows"),
        ({"test_data": X[:2, :3], "test_targets": [0, 1]}, "--test-data"),
        ({"test_data": np.full((2, 5), np.nan), "test_targets": [0, 1]}, "In --test-data.*NaN in row 0"),
        ({"layer": ["0", "2"]}, "concap layers"),
    ],
)
def test_refusals_come_before_any_work(tmp_path, options, message):
    with pytest.raises(cs.InputError, match=message):
        cs.capacity(network(), X[:N], tmp_path / "run", **options, **FAST)
    assert not (tmp_path / "run").exists()
