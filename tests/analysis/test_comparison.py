import csv
import io
import json
import shutil

import numpy as np
import pytest
from scipy.spatial.distance import pdist, squareform

import concap_scale as cs
from concap_scale import analysis
from concap_scale.analysis.comparison import measure_stress, place_on_plane
from concap_scale.analysis.given_runs import paired_error
from concap_scale.stages import open_store
from concap_scale.stages.stage2_operators import Tiled
from concap_scale.stages.stage2_stripes import Implicit
from testkit import naive

LANCZOS = {"solver": "lanczos", "tol": 0.004, "workers": 1}


def dense_divergence(a, b):
    rhos = [matrix / np.trace(matrix) for matrix in (a, b)]
    mixed, *own = (naive.bits(naive.spectrum(rho)) for rho in (sum(rhos), *rhos))
    return mixed - sum(own) / 2


def naive_divergence(a, b):
    return dense_divergence(naive.counts(a), naive.counts(b))


def snapshot(*folders):
    return {path: path.stat().st_mtime_ns for folder in folders for path in (folder, *folder.rglob("*"))}


@pytest.fixture(scope="module")
def truth(iterated):
    return naive_divergence(*iterated.labels)


@pytest.fixture
def products(monkeypatch):
    """Every product with a similarity matrix, and every time that one is formed."""
    calls = []
    for kind in (Implicit, Tiled):
        for name in ("multiply", "dense"):
            original = getattr(kind, name)
            monkeypatch.setattr(kind, name, lambda *given, f=original: calls.append(given[0]) or f(*given))
    return calls


def test_small_runs_match_the_dense_reference_and_are_not_written_to(trained):
    before = snapshot(*trained.paths)
    found = analysis.compare([trained.paths[0], cs.open_run(trained.paths[1]), trained.results[2]], workers=1)
    assert snapshot(*trained.paths) == before
    counts = [naive.counts(labels) for labels in trained.labels]
    expected = np.array([[dense_divergence(a, b) for b in counts] for a in counts])
    assert squareform(expected, checks=False).min() > 0.01
    np.testing.assert_allclose(found.divergence, expected, atol=1e-9)
    np.testing.assert_allclose(found.capacity, [naive.capacity(labels) for labels in trained.labels], atol=1e-9)
    assert found.names == ("seed0", "seed1", "seed2")
    assert found.converged
    assert 0 < found.half_width.max() < 1e-8
    assert found.sampling_error.tolist() == [result.sampling_error for result in trained.results]
    assert (
        found.paired_error[2, 1]
        == paired_error(*map(open_store, trained.paths[1:]))
        < np.hypot(*found.sampling_error[1:])
    )
    assert f"{found.paired_error[2, 1]:.4f}" in str(found).splitlines()[-1]


def test_a_run_is_at_zero_from_itself_and_from_its_relabelling(iterated, tmp_path):
    assert cs.divergence(iterated.paths[0], iterated.paths[0]).interval == (0, 0)
    renamed = cs.entropy(labels=3 - iterated.labels[0], out=tmp_path / "renamed", **LANCZOS)
    assert cs.divergence(iterated.paths[0], renamed, workers=1).bits < 1e-9
    found = cs.divergence(iterated.paths[0], renamed, **LANCZOS)
    assert found.interval[0] == 0
    assert found.bits < 1e-5


@pytest.mark.parametrize("seed", [0, 1])  # the runs hold steps for seed 0 only
def test_shared_probes_resolve_a_small_divergence(iterated, truth, seed):
    before = snapshot(*iterated.paths)
    found = cs.divergence(*iterated.results, seed=seed, **LANCZOS | {"tol": 0.001})
    assert snapshot(*iterated.paths) == before
    assert 0.005 < truth < 0.1
    assert found.converged
    assert found.passes > 1
    assert found.interval[0] <= truth <= found.interval[1] <= found.interval[0] + 0.002


def test_lanczos_falls_back_on_runs_too_small_for_it(tmp_path):
    labels = [naive.smooth_labels(90, 50, seed=seed) for seed in range(2)]
    runs = [cs.entropy(labels=matrix, out=tmp_path / str(k), workers=1) for k, matrix in enumerate(labels)]
    assert cs.divergence(*runs, **LANCZOS).bits == pytest.approx(naive_divergence(*labels), abs=1e-9)


def test_matrices_are_mixed_at_equal_trace_and_reach_one_bit(tmp_path):
    runs = [
        cs.entropy(matrix=np.diag(diagonal), out=tmp_path / str(k), workers=1)
        for k, diagonal in enumerate(([1.0, 1, 0, 0], [0, 0, 70.0, 30]))
    ]
    assert cs.divergence(*runs, workers=1).bits == pytest.approx(1)
    with pytest.raises(cs.InputError, match="does not pair them"):
        analysis.sweep(runs)


def test_an_interrupted_comparison_resumes_to_the_same_digits(iterated, tmp_path, products):
    options = LANCZOS | {"seed": 2}
    whole = analysis.compare(iterated.paths, **options)
    needed = len(products)

    def interrupt(event):
        if event.stage == "pairs" and event.detail.startswith("pass 2"):
            raise KeyboardInterrupt

    products.clear()
    with pytest.raises(KeyboardInterrupt):
        analysis.compare(iterated.paths, out=tmp_path, progress=interrupt, **options)
    assert 0 < len(products) < needed
    assert analysis.compare(iterated.paths, out=tmp_path, **options).to_dict() == whole.to_dict()
    assert len(products) == needed
    assert analysis.compare(iterated.paths[::-1], out=tmp_path, **options).divergence[0, 1] == whole.divergence[0, 1]
    assert len(products) == needed


def test_a_short_solve_is_flagged_and_a_damaged_checkpoint_is_made_again(iterated, truth, tmp_path):
    assert not cs.divergence(*iterated.paths, out=tmp_path, max_passes=1, **LANCZOS).converged
    for chunk in tmp_path.glob("*/batch0-step1/basis/c/0/0"):
        chunk.write_bytes(b"damaged")
    found = cs.divergence(*iterated.paths, out=tmp_path, **LANCZOS)
    assert found.converged
    assert found.interval[0] <= truth <= found.interval[1]


def test_a_folder_follows_its_runs_content_not_their_paths(trained, tmp_path, products):
    shutil.copytree(trained.paths[1], tmp_path / "run")
    first = cs.divergence(trained.paths[0], tmp_path / "run", out=tmp_path / "work", workers=1)
    shutil.rmtree(tmp_path / "run")
    shutil.copytree(trained.paths[2], tmp_path / "run")
    second = cs.divergence(trained.paths[0], tmp_path / "run", out=tmp_path / "work", workers=1)
    products.clear()
    found = analysis.compare(trained.paths, out=tmp_path / "work", workers=1)
    assert first.bits != second.bits
    assert found.divergence[0].tolist() == [0, first.bits, second.bits]
    assert len(products) == 2  # the one new pair


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_bytes(b"damaged")])
def test_a_damaged_run_is_an_error(iterated, tmp_path, damage):
    shutil.copytree(iterated.paths[1], tmp_path / "run")
    damage(tmp_path / "run/labels/c/0/0")
    with pytest.raises(cs.ConcapError, match="verify --repair"):
        cs.divergence(iterated.paths[0], tmp_path / "run", out=tmp_path / "work", workers=1)


def test_runs_on_other_points_are_refused(trained, tmp_path):
    def measure(name, x, **options):
        return cs.capacity(trained.models[0], x, tmp_path / name, workers=1, context=False, **options)

    x = trained.x[:40]
    plain = measure("plain", x)
    with pytest.raises(cs.InputError, match="40 x 40 and 400 x 400"):
        analysis.compare([plain, trained.paths[0]])
    for others, reason in [
        ((plain, measure("reversed", x[::-1])), "another order"),
        ([measure(f"drawn{seed}", x, eval_points=20, sample_seed=seed) for seed in range(2)], "evaluation points"),
    ]:
        for analyse in (analysis.compare, analysis.sweep):
            with pytest.raises(cs.InputError, match=f"different points.*{reason}"):
                analyse(others, out=tmp_path / "work")
    assert not (tmp_path / "work").exists()
    assert cs.divergence(plain, measure("stored otherwise", x * 4, scale=0.25)).bits == 0
    with pytest.warns(cs.ConcapWarning, match="preprocess"):
        assert cs.divergence(plain, measure("scaled", x, scale=3), workers=1).bits > 0
    with pytest.warns(cs.ConcapWarning, match=r"different layers \(the input, '1'\)"):
        mixed = analysis.compare([plain, measure("inner", x, layer="1")], workers=1, accept="unlike_runs").to_dict()
    assert "different layers" in mixed["notes"][0]
    assert (mixed["sampling_error"], mixed["paired_error"][0][1]) == ([None, None], None)


def test_runs_of_embeddings_are_reported_or_refused_by_name(concap, tmp_path):
    rows = np.random.default_rng(0).normal(size=(2, 20, 3))
    runs = [cs.entropy(embeddings=rows[k], out=tmp_path / f"run{k}", workers=1).path for k in range(2)]
    for command in (["compare", *runs], ["sweep", *runs], ["examples", runs[0]], ["patterns", runs[0]]):
        status, _, error = concap(*command)
        assert (status, "a run of --embeddings" in error) == (2, True)
    assert analysis.compare(runs, against="bits").against.tau == 1
    assert concap("report", *runs, "--out", tmp_path / "page.html")[0] == 0


def test_bad_requests_are_refused_before_anything_is_written(trained, iterated, tmp_path):
    (tmp_path / "thesis.tex").touch()
    for runs, options, message in [
        (trained.paths[:1], {}, "two runs or more"),
        (trained.paths, {"names": ["a"]}, "1 of --name for 3 runs"),
        (trained.paths, {"groups": "abc"}, "1 of --group for 3 runs"),
        (trained.paths, {"out": tmp_path}, "holds something other"),
        (trained.paths, {"out": trained.paths[1] / "work"}, "only read"),
        (trained.paths, {"solver": "randomized"}, "no eigenvectors"),
        (trained.paths, {"memory": "100MB"}, "budget is 100 MB"),
        (iterated.paths, {"similarity": "tiles"}, "no stored tiles"),
        ([trained.paths[0], cs.entropy(labels=[[0]], workers=1)], {}, "was not kept"),
        ([trained.paths[0], trained.models[0]], {}, "Found a Sequential"),
    ]:
        with pytest.raises(cs.InputError, match=message):
            analysis.compare(runs, **{"out": tmp_path / "work"} | options)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


def test_replicate_statistics():
    bits = squareform([0.1, 0.5, 0.2, 0.6, 0.3, 0.7])
    found = analysis.Comparison(tuple("abcd"), bits, 0 * bits, np.array([1, 2, 9, 3]), np.zeros(4), True, tuple("xxyx"))
    assert vars(found.group_capacity["x"]) == {"count": 3, "mean": 2, "std": 1}
    assert found.group_capacity["y"].std is None
    assert list(found.within) == ["x"]
    assert vars(found.within["x"]) == pytest.approx({"count": 3, "mean": 0.2, "std": 0.1})
    assert vars(found.between["x", "y"]) == pytest.approx({"count": 3, "mean": 0.6, "std": 0.1})


@pytest.mark.parametrize("count", [2, 3, 9])
def test_the_map_recovers_a_plane(count):
    distances = pdist(1e-3 * np.random.default_rng(count).normal(size=(count, 2)))
    np.testing.assert_allclose(pdist(place_on_plane(squareform(distances))), distances, rtol=1e-6)


def test_the_map_of_a_tetrahedron_is_a_square_and_says_how_wrong_it_is():
    distances = 1 - np.eye(4) + 1e-6 * squareform(np.arange(6))
    assert measure_stress(distances, place_on_plane(distances)) == pytest.approx(
        np.sqrt(1 - (4 + 2 * 2**0.5) ** 2 / 48), abs=1e-3
    )
    assert not place_on_plane(np.zeros((3, 3))).any()


def test_compare_command(concap, trained, iterated, tmp_path):
    groups = ["--group", "a", "--group", "a", "--group", "b"]
    status, out, _ = concap("compare", *trained.paths, *groups, "--json", "--plot", tmp_path / "map.pdf")
    found = json.loads(out)
    assert status == 0
    assert found["divergence"][2][1] == pytest.approx(naive_divergence(*trained.labels[1:]))
    assert found["within"]["a"]["mean"] == found["divergence"][0][1]
    drawn = (tmp_path / "map.pdf").read_bytes()
    assert b"/FontFile2" in drawn and b"/Type3" not in drawn
    status, out, _ = concap("compare", *iterated.paths, "--solver", "lanczos", "--max-passes", 1, "--csv")
    assert status == 3
    assert list(csv.reader(io.StringIO(out)))[1][:2] == ["tiles", "implicit"]
    status, out, error = concap("compare", trained.paths[0], iterated.paths[0])
    assert (status, out) == (2, "")
    assert "different points" in error
