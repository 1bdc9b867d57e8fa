"""The entropy of a kernel on embeddings, against dense float64 solves."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist, pdist

import concap_scale as cs
from concap_scale.cluster.node import Topology
from concap_scale.planning.plan import Planner, choose_blocks
from concap_scale.settings import Request
from concap_scale.stages import stage3_costs
from concap_scale.stages.costs import Budget
from concap_scale.stages.stage2_kernels import Embedded
from concap_scale.store.manifest import Problem
from testkit import naive
from tests.store.runs import FAST

RNG = np.random.default_rng(0)
ROWS = RNG.normal(size=(12, 6))[RNG.integers(12, size=900)] + 0.4 * RNG.normal(size=(900, 6))
MEDIAN = np.median(pdist(ROWS))


def rbf_bits(rows, bandwidth):
    return naive.bits(naive.spectrum(np.exp(-cdist(rows, rows, "sqeuclidean") / (2 * bandwidth**2))))


def cosine_bits(rows):
    return naive.bits(naive.spectrum(1 - cdist(rows, rows, "cosine")))


@pytest.mark.parametrize(("share", "kernels"), [(1, "numba"), (0.4, "torch"), (0.15, "numba")])
def test_rbf_by_lanczos_far_from_the_origin(share, kernels):
    options = {"bandwidth": share * MEDIAN, "solver": "lanczos", "kernels": kernels, "tol": 0.002}
    result = cs.entropy(embeddings=ROWS + 3000, **options, **FAST)
    assert result.bits == pytest.approx(rbf_bits(ROWS, share * MEDIAN), abs=0.002)


def test_clusters_far_apart_keep_their_inner_distances():
    rows = ROWS[:300] + 1e4 * (np.arange(300) % 3)[:, None]
    assert cs.entropy(embeddings=rows, bandwidth=1, **FAST).bits == pytest.approx(rbf_bits(rows, 1), abs=1e-5)


def test_the_default_bandwidth_is_the_median_distance_and_the_result_says_so():
    result = cs.entropy(embeddings=ROWS, kernel="rbf", **FAST)
    assert result.bandwidth == pytest.approx(MEDIAN)
    assert result.bits == pytest.approx(rbf_bits(ROWS, MEDIAN), abs=1e-5)
    assert "median distance" in str(result)
    assert result.doubts == ()


@pytest.mark.parametrize("rows", [ROWS, ROWS.reshape(20, 270), 1e200 * ROWS], ids=["tall", "wide", "huge"])
@pytest.mark.filterwarnings("ignore::concap_scale.ConcapWarning")
def test_cosine_is_exact(rows):
    result = cs.entropy(embeddings=rows, kernel="cosine", **FAST)
    assert result.bits == pytest.approx(cosine_bits(rows / rows.max()), abs=1e-9)
    assert result.solver == "exact"


@pytest.mark.parametrize("kernels", ["numba", "torch"])
def test_wide_rows_under_the_cosine_kernel_are_solved_without_their_matrix(monkeypatch, kernels):
    monkeypatch.setattr(stage3_costs, "EXACT_COSINE_UP_TO", 100)
    monkeypatch.setattr(stage3_costs, "EXACT_UP_TO", 100)
    monkeypatch.setattr(Embedded, "dense", None)
    rows = np.tanh(ROWS @ np.random.default_rng(0).normal(size=(6, 1000)))
    result = cs.entropy(embeddings=rows, solver="lanczos", tol=0.002, kernels=kernels, **FAST)
    assert result.solver == "lanczos"
    assert result.bits == pytest.approx(cosine_bits(rows), abs=0.002)


@pytest.mark.parametrize(
    ("n", "d", "asked", "solver"),
    [(20_000, 50_000, "auto", "lanczos"), (10**6, 4096, "auto", "exact"), (10**6, 768, "lanczos", "exact")],
)
def test_the_cosine_kernel_fits_2_gb_at_any_width(n, d, asked, solver):
    problem = Problem("embeddings", n, n, n_features=d, matrix_dtype="float32", kernel="cosine")
    budget = Budget(Topology("cpu", 1, 2 * 10**9), resident=0)
    request = stage3_costs.request_for(problem, Request(solver=asked))
    plan = Planner(problem, choose_blocks(problem, budget), budget, request).plan()
    assert plan.solver == solver
    assert plan.least_memory <= 2 * 10**9


def test_the_published_example_of_the_vendi_score():
    rows = np.linalg.cholesky([[1, 0.9, 0], [0.9, 1, 0], [0, 0, 1]])
    assert cs.entropy(embeddings=rows, **FAST).vendi_score == pytest.approx(2.1573, abs=1e-4)


def test_the_command_reads_a_table_and_plans_for_it(tmp_path, concap):
    table = tmp_path / "rows.csv"
    pd.DataFrame(ROWS[:200], columns=list("abcdef")).assign(name="x").to_csv(table, index=False)
    flags = ["--embeddings", table, "--drop-column", "name", "--bandwidth", 2, "--workers", 1]
    found = json.loads(concap("entropy", *flags, "--out", tmp_path / "run", "--json")[1])
    assert found["vendi_score"] == pytest.approx(2 ** rbf_bits(ROWS[:200], 2), rel=1e-5)
    squares = np.exp(-cdist(ROWS[:200], ROWS[:200], "sqeuclidean") / 4).mean()
    assert found["renyi"]["2"]["bits"] == pytest.approx(-np.log2(squares), abs=1e-5)
    assert "Vendi score" in concap("status", tmp_path / "run")[1]
    assert concap("verify", tmp_path / "run")[0] == 0
    assert json.loads(concap("plan", *flags, "--json")[1])["fits"]
    status, _, message = concap("entropy", *flags[:4], "--bandwidth", 3, "--out", tmp_path / "run")
    assert status == 2
    assert "--bandwidth was 2.0, is now 3.0" in message


def test_a_report_names_the_score_and_doubts_two_bandwidths(tmp_path):
    runs = [cs.entropy(embeddings=ROWS[:100], bandwidth=s, out=tmp_path / str(s), **FAST) for s in (2, 3)]
    page = cs.analysis.report(runs[:1], tmp_path / "one.html").read_text()
    assert f"The Vendi score of 2 is {runs[0].vendi_score:.1f}" in page
    page = cs.analysis.report(runs, tmp_path / "two.html").read_text()
    assert "different kernels or bandwidths" in page
    assert "train each network" not in page


def test_an_interrupted_solve_resumes_to_the_same_value(tmp_path):
    def interrupt(event):
        if event.stage == "spectrum" and event.done == 2:
            raise KeyboardInterrupt

    options = {"embeddings": ROWS, "bandwidth": 1, "solver": "lanczos", "tol": 0.01} | FAST
    with pytest.raises(KeyboardInterrupt):
        cs.entropy(out=tmp_path, progress=interrupt, **options)
    assert cs.resume(tmp_path).bits == cs.entropy(**options).bits


@pytest.mark.parametrize(("share", "code"), [(1e-3, "kernel_near_identity"), (20, "kernel_near_constant")])
def test_a_useless_bandwidth_is_doubted(share, code):
    with pytest.warns(cs.ConcapWarning, match="--bandwidth"):
        assert cs.entropy(embeddings=ROWS[:100], bandwidth=share * MEDIAN, **FAST).doubt_codes == (code,)


@pytest.mark.parametrize(
    ("value", "options", "message"),
    [
        (0, {}, "Row 7 .* is zero"),
        (np.nan, {"kernel": "rbf"}, "Row 7 .* NaN"),
        (np.inf, {}, "Row 7 .* infinity"),
        (1, {"kernel": "cosine", "bandwidth": 1}, "no meaning"),
        (1, {"bandwidth": 0}, "above 0"),
        (1, {"kernel": "linear"}, "cosine or rbf"),
        (1, {"scale": 2}, "--scale has no meaning"),
    ],
)
def test_refusals(value, options, message):
    rows = ROWS[:20].copy()
    rows[7] = value
    with pytest.raises(cs.InputError, match=message):
        cs.entropy(embeddings=rows, **options, **FAST)
