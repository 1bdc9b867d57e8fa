import json
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import concap_scale as cs
from concap_scale import analysis
from concap_scale.analysis.groups import assign_groups, compare_groups


def one_difference(a, b, paired=False, numerical=0.0):
    bits = np.concatenate([a, b])
    (found,) = compare_groups(["a"] * len(a) + ["b"] * len(b), bits, np.full(len(bits), numerical), paired)
    return found


def test_intervals_are_welchs_or_the_paired_ones():
    a, b = np.random.default_rng(0).normal([[7.5], [7.4]], [[0.02], [0.2]], (2, 5))
    assert one_difference(a[:3], b).interval == pytest.approx(
        stats.ttest_ind(a[:3], b, equal_var=False).confidence_interval()
    )
    assert one_difference(a, b, paired=True).interval == pytest.approx(stats.ttest_rel(a, b).confidence_interval())


@pytest.mark.parametrize(
    ("sizes", "deviations", "shared"),
    [((5, 5), (0.1, 0.1), 0), ((4, 8), (0.3, 0.05), 0), ((3, 3), (0.1, 0.1), 0), ((3, 3), (0.02, 0.05), 0.5)],
)
def test_without_a_true_difference_the_interval_holds_zero_95_times_in_100(sizes, deviations, shared):
    rng, held = np.random.default_rng(1), []
    for _ in range(1000):
        luck = shared * rng.normal(size=max(sizes))
        a, b = (rng.normal(7 + luck[:size], deviation) for size, deviation in zip(sizes, deviations, strict=True))
        held.append(not one_difference(a, b, paired=shared > 0).is_clear)
    assert np.mean(held) == pytest.approx(0.955, abs=0.02)  # Welch's interval is a little wide for three a side.


@pytest.mark.parametrize(
    ("a", "b", "numerical", "verdict"),
    [
        ([9.0], [5.0, 5.1], 0, "too few to tell"),
        ([9.0, 9.0], [5.0, 5.0], 0, "no spread to judge by"),
        ([9.0, 9.1], [5.0, 5.1], 0, "higher"),
        ([5.0, 5.1], [9.0, 9.1], 0, "lower"),
        ([5.0, 5.2], [5.1, 5.3], 0, "no clear difference"),
        ([9.0, 9.1], [5.0, 5.1], 3, "no clear difference"),
    ],
)
def test_the_verdict_claims_no_more_than_the_replicates_show(a, b, numerical, verdict):
    assert one_difference(a, b, numerical=numerical).verdict == verdict


def test_holms_correction_covers_capacity_and_separation():
    bits, separation = np.random.default_rng(0).normal([0, 0.2, 0.3], 0.1, (2, 4, 3))
    found = compare_groups("abc" * 4, bits.ravel(), np.zeros(12), False, np.array([separation.ravel(), np.zeros(12)]))
    pairs = [(0, 1), (0, 2), (1, 2)]
    raw = np.array(
        [stats.ttest_ind(*v.T[[a, b]], equal_var=False).pvalue for v in (bits, separation) for a, b in pairs]
    )
    holm = [min(1, max((raw >= q).sum() * q for q in raw[raw <= p])) for p in raw]
    assert [one.quantity for one in found] == ["capacity"] * 3 + ["separation"] * 3
    assert [one.p_value for one in found] == pytest.approx(raw)
    assert [one.holm_p_value for one in found] == pytest.approx(holm)
    assert [one.is_clear for one in found] == [p < 0.05 for p in holm] != [p < 0.05 for p in raw]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (["w=wide*", "d=lr=*"], "wdw"),
        (["wide*", "lr=0.1*"], ["wide*", "lr=0.1*", "wide*"]),
        (["x=a/*.zarr", "y=b/*", "x=lr*"], "xxy"),
        ({"w": "wide?", "d": "lr=0.1"}, "wdw"),
        (["lr=1", "wide1", "lr=1"], ["lr=1", "wide1", "lr=1"]),
        (["net[1]", "net[2]", "net[1]"], ["net[1]", "net[2]", "net[1]"]),
        (["wide*"], "lr=0.1 is in 0 groups"),
        (["*", "w=wide1"], "wide1 is in 2 groups"),
        (["*", "deep*"], "'deep.' matches no run"),
    ],
)
def test_groups_are_globs_or_one_name_for_each_run(given, expected):
    runs = ["wide1", "lr=0.1", "wide2"], [Path("/a/wide1.zarr"), Path("/a/lr=0.1.zarr"), Path("/b/wide2.zarr")]
    if len(expected) == 3:
        assert assign_groups(given, *runs) == tuple(expected)
    else:
        with pytest.raises(cs.InputError, match=expected):
            assign_groups(given, *runs)


def test_compare_gives_the_differences_of_its_groups(concap, trained):
    runs, bits = [trained.paths[i] for i in (0, 1, 1, 2)], [result.bits for result in trained.results]
    groups = [flag for group in "abab" for flag in ("--group", group)]
    status, out, _ = concap("compare", *runs, *groups, "--paired", "--json", "--workers", 1)
    (found,) = json.loads(out)["differences"]
    assert (status, found["first"], found["second"], found["paired"]) == (0, "a", "b", True)
    assert found["interval"] == pytest.approx(stats.ttest_rel(bits[:2], bits[1:]).confidence_interval())
    separations = [result.separation for result in trained.results]
    (other,) = json.loads(out)["separation_differences"]
    assert other["p_value"] == pytest.approx(stats.ttest_rel(separations[:2], separations[1:]).pvalue)
    assert "too few to tell" in str(analysis.compare(runs[:2], groups=["a", "b"], workers=1))
    for names, message in [(None, "needs two groups"), (list("aaab"), r"3 \(a\), 1 \(b\) runs")]:
        with pytest.raises(cs.InputError, match=message):
            analysis.compare(runs, groups=names, paired=True)


def test_a_sweep_pairs_its_shared_samples(trained):
    found = analysis.sweep(trained.paths[:2], [40, 400], repeats=3, workers=1)
    (small,), (whole,) = found.differences.values()
    assert small.interval == pytest.approx(stats.ttest_rel(*found.bits[:, 0]).confidence_interval())
    assert (whole.bits, whole.interval) == (pytest.approx(trained.results[0].bits - trained.results[1].bits), None)
    assert [entry["points"] for entry in found.to_dict()["differences"]] == [40, 400]
    assert "too few to tell" in str(found)
