"""Results as DataFrames, and the units in which people see them."""

import io
import sys
from dataclasses import replace

import pandas as pd
import pytest

import concap_scale as cs
from concap_scale import analysis
from concap_scale.analysis.given_runs import open_runs
from concap_scale.analysis.history import Measurement
from concap_scale.analysis.reporting import sections
from concap_scale.analysis.reporting.page import make_subjects


def test_a_frame_is_the_table_that_csv_prints(concap, trained):
    runs = trained.paths[:2]
    for found, command in [
        (analysis.compare(runs, workers=1), ["compare", *runs, "--workers", 1]),
        (analysis.sweep(runs, [20], workers=1), ["sweep", *runs, "--sizes", 20, "--workers", 1]),
        (analysis.examples(runs[0], workers=1), ["examples", runs[0], "--workers", 1]),
        (analysis.activation_patterns(runs[0]), ["patterns", runs[0]]),
    ]:
        pd.testing.assert_frame_equal(found.to_frame(), pd.read_csv(io.StringIO(concap(*command, "--csv")[1])))


def test_a_frame_has_names_as_they_are_and_fractions(trained):
    result, names = replace(trained.results[0], accuracy=0.975, test_accuracy=0.85), ["=1+1", "a\nb", "caf\udce9"]
    history = analysis.History([Measurement(name, step, result) for step, name in enumerate(names)])
    frame = history.to_frame()
    assert frame["checkpoint"].tolist() == ["=1+1", "a\nb", r"caf\udce9"]
    assert (frame["gap"].dtype, frame["gap"][0], frame["accuracy"][0]) == (float, result.gap, 0.975)
    assert str(history).endswith(" 85.00%  12.50 pp")
    assert history.main_table().csv().endswith(",0.85,0.125\n")

    (run,) = make_subjects(open_runs(result.path), None)
    run.result = result
    assert str(sections.describe_results([run], []).tables[1]).split()[-4:] == ["97.50%", "85.00%", "12.50", "pp"]


def test_results_join_into_a_table_of_runs(trained):
    results = [*trained.results, cs.entropy(labels=[[0, 0], [0, 1]], workers=1)]
    frame = pd.concat(result.to_frame() for result in results)
    assert frame["capacity"].tolist() == [result.bits for result in results]
    assert (frame["accuracy"].dtype, frame["accuracy"].isna().tolist()) == (float, [False, False, False, True])


def test_without_pandas_the_error_says_what_to_install(trained, monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(cs.InputError, match="pip install pandas"):
        trained.results[0].to_frame()
