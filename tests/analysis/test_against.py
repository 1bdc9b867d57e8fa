"""Capacity against a metric: Kendall's tau, its interval, and the user's table."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from torch import nn

import concap_scale as cs
from concap_scale import analysis
from concap_scale.analysis.metrics import join_table
from concap_scale.analysis.taus import kendall, subtract_taus

NAMES = ["wide/seed0", "deep/seed0", "caf\xe9.pt"]
PATHS = [Path("/runs", f"{name}.zarr") for name in NAMES]


def small():
    return nn.Sequential(nn.Linear(4, 12), nn.ReLU(), nn.Linear(12, 3))


def test_six_networks_go_from_checkpoints_to_a_scatter_in_two_commands(concap, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    x = torch.randn(340, 4)
    y, gaps = x[:, :3].argmax(1), []
    np.savez("d.npz", x=x[:40], y=y[:40], test=x[40:], truth=y[40:])
    Path("nets").mkdir()
    for number, name in enumerate(["brief1", "brief2", "brief3", "long4", "long5", "long6"], 1):
        model = small()
        optimiser = torch.optim.Adam(model.parameters(), 0.05)
        for _ in range(number**2):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(x[:40]), y[:40]).backward()
            optimiser.step()
        torch.save(model.state_dict(), f"nets/{name}.pt")
        hits = (model(x).argmax(1) == y).numpy()
        gaps.append(hits[:40].mean() - hits[40:].mean())

    flags = ["--data", "d.npz:x", "--targets", "d.npz:y", "--test-data", "d.npz:test", "--test-targets", "d.npz:truth"]
    assert concap("track", "nets", "--model", f"{__file__}:small", *flags, "--out", "runs", "--workers", 1)[0] == 0
    runs, groups = sorted(Path("runs").glob("*.zarr")), ["--group", "a=brief*", "--group", "b=long*"]
    status, out, _ = concap("compare", *runs, "--against", "gap", *groups, "--plot", "gap.png", "--json")

    results = [cs.open_run(run).result for run in runs]
    found, bits = json.loads(out)["against"], [result.bits for result in results]
    assert (status, found["values"]) == (0, pytest.approx(gaps))
    assert (found["tau"], found["p_value"]) == pytest.approx(tuple(stats.kendalltau(bits, gaps)))
    assert found["interval"][0] < found["tau"] <= found["interval"][1]
    assert found["within"]["b"]["tau"] == pytest.approx(stats.kendalltau(bits[3:], gaps[3:]).statistic)
    assert Path("gap.png").read_bytes().startswith(b"\x89PNG")
    bars = analysis.plots.against_scatter(analysis.compare(runs, against="gap")).axes[0].collections[0].get_segments()
    expected = [[(r.gap, r.bits + side * 1.96 * r.sampling_error) for side in (-1, 1)] for r in results]
    np.testing.assert_allclose(bars, expected, atol=1e-4)


@pytest.mark.parametrize(("count", "rho"), [(4, 0), (6, 0.5), (6, 0.95), (30, 0), (30, 0.7)])
def test_the_interval_holds_the_true_tau(count, rho):
    draws = np.random.default_rng(count).multivariate_normal([0, 0], [[1, rho], [rho, 1]], (200, count))
    low, high = np.array([kendall(*draw.T).interval for draw in draws]).T
    true = 2 / np.pi * np.arcsin(rho)
    assert ((low <= true) & (true <= high)).mean() >= 0.93
    assert np.median(high - low) < 2 * 1.96 * np.sqrt(1 / count)


@pytest.mark.parametrize(
    ("count", "first", "second", "between"),
    [(6, 0.5, 0.5, 0.3), (12, 0.9, 0.2, 0.1), (30, 0.6, 0.5, 0.95), (64, 0.6, 0.15, -0.2)],
)
def test_the_interval_holds_the_true_difference_of_two_taus(count, first, second, between):
    spread = [[1, between, first], [between, 1, second], [first, second, 1]]
    draws = np.random.default_rng(count).multivariate_normal([0, 0, 0], spread, (200, count))
    found, intervals = zip(*(subtract_taus(*draw.T) for draw in draws), strict=True)
    low, high = np.array(intervals).T
    true = 2 / np.pi * (np.arcsin(first) - np.arcsin(second))
    assert ((low <= true) & (true <= high)).mean() >= 0.92
    assert np.median(high - low) < 1.6 * 2 * 1.96 * np.std(found)


def test_a_few_networks_seldom_tell_two_useless_measures_apart():
    draws = np.random.default_rng(0).standard_normal((1000, 3, 5))
    low, high = np.array([subtract_taus(*draw)[1] for draw in draws]).T
    assert ((low > 0) | (high < 0)).mean() <= 0.06


def test_a_few_networks_in_perfect_order_leave_a_wide_difference():
    rising = np.arange(5.0)
    difference, (low, high) = subtract_taus(rising, 2 * rising, rising)
    assert (difference, low < -0.5, high > 0.5) == (0, True, True)


def test_tau_needs_two_different_values_and_passes_over_missing_ones():
    assert vars(kendall([1, 2, 3], [5, 5, np.nan])) == {"count": 2, "tau": None, "interval": None, "p_value": None}
    assert kendall([1, 2, 3, 4], [1, 1, np.nan, 2]).tau == pytest.approx(2 / 6**0.5)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("run,gap\ncaf\xe9.pt,0.25\nwide/seed0,1.5\ndeep/seed0,-2\n", "utf-8"),
        (
            "sep=;\r\nResults\r\nGap ; Run;\r\n-2;deep\\seed0.zarr\r\n1,5;.\\wide\\seed0\r\n0,25;caf\xe9\r\n;;\r\n",
            "cp1252",
        ),
        ('"run"\t"gap"\n/runs/wide/seed0.zarr/\t150%\n../runs/deep/seed0\t-200%\ncaf\xe9.pt.zarr\t25%', "utf-16"),
        (',run,note,gap\n0,wide/seed0,"a, b",15e-1\n1,deep/seed0,,-2.0\n2,runs/caf\xe9,,.25\n', "utf-8-sig"),
    ],
)
def test_a_table_as_people_save_it(text, encoding, tmp_path):
    (tmp_path / "m.csv").write_bytes(text.encode(encoding))
    table = join_table(tmp_path / "m.csv", NAMES, PATHS)
    assert (table.read_numbers("gap").tolist(), table.notes) == ([1.5, -2, 0.25], [])
    assert table.read_entries("gap") == [1.5, -2, 0.25]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name,gap\nwide/seed0,1\n", "called 'run'.*name, gap"),
        ("run,gap,gap\nwide/seed0,1,2\n", "called 'gap' .* found 2"),
        ("run,gap\nseed0,1\n", "could mean wide/seed0 and deep/seed0"),
        ("run,gap\nwide/seed0,1\nwide/seed0.zarr,2\n", "several rows"),
        ("run,gap\nother/seed0,1\n", "No row"),
        ("run,gap\nwide/seed0,high\ndeep/seed0,1\n", "'high', which is not a number"),
        ("run,gap\nwide/seed0,0,5\ndeep/seed0,1\n", "more cells"),
        ("run;gap\nwide/seed0;1,234\ndeep/seed0;2\n", "decimal marks"),
    ],
)
def test_a_table_that_is_in_doubt_is_refused(text, message, tmp_path):
    (tmp_path / "m.csv").write_text(text)
    with pytest.raises(cs.InputError, match=message):
        join_table(tmp_path / "m.csv", NAMES, PATHS).read_numbers("gap")


def test_missing_and_extra_rows_are_counted_and_named(trained):
    table = pd.DataFrame({"run": ["seed2", "seed7", "seed0", "seed1"], "loss": [1.0, 5.0, 2.0, None]})
    with pytest.warns(cs.ConcapWarning, match="Left out"):
        found = analysis.compare(trained.paths, against="loss", metrics=table)
    assert found.against.tau == np.sign(trained.results[0].bits - trained.results[2].bits)
    assert found.to_dict()["against"]["values"] == [2, None, 1]
    assert found.notes[0].endswith("1 row(s) of the metrics that name none of the runs: 'seed7'.")
    assert found.notes[1] == "Left out 1 of 3 runs, which have no loss: seed1."
    for options, message in [({"against": "gap"}, "--test-data"), ({"metrics": table}, "needs --against")]:
        with pytest.raises(cs.InputError, match=message):
            analysis.compare(trained.paths, **options)
