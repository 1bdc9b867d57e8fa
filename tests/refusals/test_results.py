"""Runs are ranked only if they measure the same quantity, and a sampling error is right with rare points."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch

import concap_scale as cs
from concap_scale.stages import stage3_sampling as sampling
from tests.refusals.support import Applied, X, measure, perceptron, trained

pytestmark = pytest.mark.filterwarnings("ignore::concap_scale.ConcapWarning")
N = 900


@pytest.mark.parametrize("change", [{"limit": 48}, {"eval_points": 48}, {"layer": "2"}, {"outputs": [0, 1]}])
def test_one_network_is_not_ranked_against_itself(tmp_path, concap, change):
    runs = [measure(trained(), out=tmp_path / "a"), measure(trained(), out=tmp_path / "b", **change)]
    ranking = {"against": "score", "metrics": {"run": ["a", "b"], "score": [1, 2]}}
    for call in (lambda: cs.analysis.compare(runs, **ranking), lambda: cs.divergence(*runs)):
        with pytest.raises(cs.InputError, match=r"points|different quantities"):
            call()
    accepted = cs.analysis.compare(runs, accept="unlike_runs", **ranking)
    assert accepted.against.tau is not None and any("Measure them alike" in note for note in accepted.notes)
    assert concap("report", tmp_path / "a", tmp_path / "b", "--out", tmp_path / "page.html", "--no-examples")[0] == 0
    page = (tmp_path / "page.html").read_text()
    assert "are not ranked" in page and "bits more" not in page


def test_metrics_in_any_table(tmp_path):
    runs = [measure(perceptron(seed=seed), out=tmp_path / name) for seed, name in enumerate("abc")]
    columns = {"run": list("abc"), "size": [560, 12000, None]}
    (tmp_path / "a.csv").write_text("run;потеря;size\na;0,5;560\nb;0,25;12.000\nc;1;\n", "cp1251")
    for table in (pd.DataFrame(columns).convert_dtypes(), pl.DataFrame(columns), pa.table(columns), tmp_path / "a.csv"):
        found = cs.analysis.compare(runs, against="size", metrics=table, encoding="cp1251").against
        np.testing.assert_array_equal(found.values, [560, 12000, np.nan])
    (tmp_path / "a.csv").write_text("run;size\na;560\nb;12.000\n")
    for table in (tmp_path / "a.csv", [{"run": "a", "size": 1}], {"a": 1, "b": 2}):
        with pytest.raises(cs.InputError, match=r"thousands|not made of columns"):
            cs.analysis.compare(runs, against="size", metrics=table)


def test_another_seed_of_the_bandwidth_is_another_run(tmp_path, monkeypatch):
    monkeypatch.setattr("concap_scale.inputs.arrays.MEDIAN_ROWS", 20)
    cs.entropy(embeddings=X, kernel="rbf", out=tmp_path)
    with pytest.raises(cs.InputError, match="--sample-seed"):
        cs.entropy(embeddings=X, kernel="rbf", out=tmp_path, sample_seed=1)


def binary_error(share, count, slope=1):
    """The standard error of the binary entropy of `slope * share`, where the share is of `count` draws."""
    return slope * np.log2((1 - slope * share) / (slope * share)) * np.sqrt(share * (1 - share) / count)


@pytest.fixture
def points(monkeypatch):
    """Too many points for a dense influence, and a sample of 100. The second coordinate marks five of them."""
    monkeypatch.setattr(sampling, "SAMPLE", 100)
    points = np.random.default_rng(0).standard_normal((N, 2), np.float32).clip(-4, 4)
    points[np.random.default_rng(1).permutation(N)[:5], 1] = 6
    return points


@pytest.mark.parametrize("options", [{"eval_data": X[:, :2]}, {"solver": "lanczos"}, {"eval_points": 300}])
def test_rare_concepts(points, options):
    opposed = Applied(lambda _, x: torch.where(x[:, 1:] > 5, -x[:, :1], x[:, :1]))
    result = measure(opposed, points, context=True, **options)
    assert result.sampling_error == pytest.approx(binary_error(5 / N, N), rel=0.03)


def test_rare_evaluation_points(points):
    # Half of the concepts are 1 everywhere, and the other half too, except at the marked points.
    halves = Applied(lambda _, x: torch.where(x[:, :1] > 0, 5 - x[:, 1:], 5 + 0 * x[:, 1:]))
    concepts = np.c_[np.tile([-1, 1], 50), np.zeros(100)]
    result = measure(halves, concepts, eval_data=points, context=True)
    assert result.sampling_error == pytest.approx(binary_error(5 / N, N, slope=0.5), rel=0.03)


def test_rare_concepts_cancel_in_a_paired_error_only_if_both_runs_have_them(points, tmp_path):
    runs = []
    for name, least in (("rare", 5), ("again", 5.5), ("none", 7)):
        opposed = Applied(lambda _, x, least=least: torch.where(x[:, 1:] > least, -x[:, :1], x[:, :1]))
        runs.append(measure(opposed, points, tmp_path / name, eval_data=X[:, :2], context=True))
    errors = cs.analysis.compare(runs, against="bits").paired_error[0]
    assert errors == pytest.approx([0, 0, binary_error(5 / N, N)], rel=0.03, abs=1e-6)
