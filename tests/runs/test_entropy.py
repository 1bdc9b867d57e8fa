"""Stages 2 and 3 through the store and Dask, on matrices whose answers are known."""

import math

import numpy as np
import pytest

import concap_scale as cs
from testkit import naive

rng = np.random.default_rng(0)
ITERATIVE = [("lanczos", "implicit"), ("randomized", "tiles")]


def shuffled(labels):
    return labels[rng.permutation(len(labels))][:, rng.permutation(labels.shape[1])]


def groups(count, n=1000):
    return np.repeat(np.arange(count), math.ceil(n / count))[:, None].repeat(40, axis=1)


def rare_rows():
    labels = np.zeros((1000, 300), int)
    labels[::250] = rng.integers(0, 3, (4, 300))
    return labels


# Each with its capacity, or None for the dense reference's.
CASES = {
    "half window": (lambda: shuffled(naive.half_window(4096)[0]), 2.139738),
    "walsh": (lambda: shuffled(naive.walsh(4096)[0]), 6.998359),
    "small half window": (lambda: naive.half_window(64)[0], 2.095684),
    "small walsh": (lambda: naive.walsh(64)[0], 3.941766),
    "one row": (lambda: np.array([[3, 1]]), 0),
    "equal rows": (lambda: np.tile(np.arange(50), (1000, 1)), 0),
    **{f"{r} groups": (lambda r=r: groups(r), math.log2(r)) for r in (3, 64, 65, 200)},
    "rare rows": (rare_rows, None),
    "300 classes at random": (lambda: rng.integers(0, 300, (900, 900)), None),
    "repeated rows": (
        lambda: naive.smooth_labels(150, 200).repeat(7, axis=0),
        naive.capacity(naive.smooth_labels(150, 200)),
    ),
    "just below the block": (lambda: naive.smooth_labels(63, 100), None),
    "just above the block": (lambda: naive.smooth_labels(65, 100), None),
    "few points": (lambda: naive.smooth_labels(1500, 9), None),
}


@pytest.fixture(scope="module", params=CASES)
def case(request):
    make, expected = CASES[request.param]
    labels = make()
    return labels, naive.capacity(labels) if expected is None else expected


@pytest.mark.parametrize(("solver", "route"), ITERATIVE)
def test_closed_forms_and_degenerate_cases(case, solver, route):
    labels, expected = case
    result = cs.entropy(labels=labels, solver=solver, similarity=route, rank=16)
    assert result.converged
    assert result.bits == pytest.approx(expected, abs=1e-3)
    assert result.interval[1] - result.interval[0] <= 2e-3
    if solver == "randomized":
        assert result.spectrum.bounds[0] - 1e-6 <= expected <= result.spectrum.bounds[1] + 1e-6


@pytest.fixture(scope="module")
def smooth():
    labels = naive.smooth_labels(1301, 777)
    return labels, naive.spectrum(naive.counts(labels))


def test_routes_workers_and_budgets_agree(smooth):
    (labels, eigenvalues), results = smooth, {}
    for route in ("implicit", "tiles"):
        options = [{"workers": 3}, {"workers": 1, "memory": "1.2GB"}]
        results[route] = [cs.entropy(labels=labels, solver="lanczos", similarity=route, **option) for option in options]
        assert np.ptp([result.bits for result in results[route]]) < 1e-6
    first = results["tiles"][0]
    assert abs(first.bits - results["implicit"][0].bits) < 1e-5  # the routes round their float32 sums differently
    assert (first.solver, len(first.eigenvalues) > 20) == ("lanczos", True)
    assert first.interval[0] < naive.bits(eigenvalues) < first.interval[1]
    assert (abs(first.eigenvalues - eigenvalues[: len(first.eigenvalues)]) <= first.spectrum.residuals + 1e-7).all()
    exact = cs.entropy(labels=labels, solver="exact", similarity="implicit")
    np.testing.assert_allclose(exact.eigenvalues, eigenvalues, atol=1e-14)


@pytest.mark.parametrize("solver", ["exact", "lanczos"])
def test_renyi_entropies(smooth, solver):
    labels, eigenvalues = smooth
    result = cs.entropy(labels=labels, solver=solver)
    assert result.renyi(1).bits == result.bits
    for order in (1.01, 1.5, 2, 50, math.inf):
        total = (
            np.log2((eigenvalues.clip(0) ** order).sum()) / (1 - order)
            if order < math.inf
            else -np.log2(eigenvalues[0])
        )
        found = result.renyi(order)
        assert found.interval[0] - 1e-9 <= total <= found.interval[1] + 1e-9
        assert found.half_width < 3e-3
    if solver != "exact":
        with pytest.raises(cs.InputError, match="from 1 up"):
            result.renyi(0.5)


def test_a_matrix_in_half_precision_is_doubted_even_if_it_is_definite():
    with pytest.warns(cs.ConcapWarning, match="float16"):
        assert "float16" in cs.entropy(matrix=np.eye(3, dtype=np.float16) + 0.1).notes[0]


def test_ids_may_be_negative_or_sparse(smooth):
    labels = smooth[0][:100]
    assert cs.entropy(labels=(labels - 4) * 10**12).bits == cs.entropy(labels=labels).bits


def test_counts_above_65535_do_not_wrap(tmp_path):
    labels = np.zeros((3, 70_000), np.uint8)
    labels[2, :1000] = 1
    cs.entropy(labels=labels, out=tmp_path / "run")
    np.testing.assert_array_equal(cs.open_run(tmp_path / "run").array("similarity")[:], naive.counts(labels))


def test_the_vendi_scores_published_example():
    result = cs.entropy(matrix=[[1, 0.9, 0], [0.9, 1, 0], [0, 0, 1]])
    assert (result.bits, result.effective_concepts) == pytest.approx((1.109227, 2.1573), abs=5e-5)


@pytest.mark.parametrize(("solver", "scale"), [("exact", 1), ("lanczos", 1e-60), ("randomized", 1e60)])
def test_a_matrix_is_normalised_by_its_trace(smooth, solver, scale):
    weights = np.linspace(1, 2, 700)
    matrix = naive.counts(smooth[0][:700]) * weights * weights[:, None]
    result = cs.entropy(matrix=matrix * scale, solver=solver, rank=8)
    assert result.bits == pytest.approx(naive.bits(naive.spectrum(matrix)), abs=1.2e-3)


def test_a_tighter_tolerance_continues_and_a_shortage_of_passes_is_reported(tmp_path, smooth):
    options = {"labels": smooth[0], "solver": "lanczos"}
    short = cs.entropy(out=tmp_path / "run", max_passes=2, **options)
    assert (short.converged, short.passes) == (False, 2)
    assert short.interval[0] < naive.bits(smooth[1]) < short.interval[1]
    assert cs.resume(tmp_path / "run", max_passes=50).bits == pytest.approx(cs.entropy(**options).bits, abs=1e-6)


def test_complexity_is_undefined_where_its_denominator_may_be_zero(smooth):
    result = cs.entropy(labels=smooth[0][:80, :80], targets=np.zeros(80, int))
    assert (result.separation, result.complexity) == (pytest.approx(result.bits), None)
    assert "undefined" in str(result)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tol": 1e-5, "solver": "lanczos"}, "--solver exact"),
        ({"tol": math.nan}, "--tol"),
        ({"solver": "power"}, "--solver is one of"),
        ({"seed": -1}, "--seed"),
        ({"memory": "lots"}, "--memory"),
        ({"workers": 0}, "--workers"),
        ({"limit": 2}, "--limit has no meaning with --labels"),
        ({"matrix": np.eye(2)}, "exactly one"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(tmp_path, options, message):
    with pytest.raises(cs.InputError, match=message):
        cs.entropy(labels=np.eye(3), out=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_a_mistyped_option_is_a_type_error():
    with pytest.raises(TypeError, match="tolerance"):
        cs.entropy(labels=np.eye(3), tolerance=0.1)


def test_a_notebook_shows_users_text_as_text(tmp_path):
    page = cs.entropy(labels=np.eye(3), out=tmp_path / "<b>run")._repr_html_()
    assert "&lt;b&gt;run" in page
    assert "95% numerical interval" in page


def test_rounding_in_a_large_null_space_stays_inside_the_interval():
    result = cs.entropy(labels=groups(2, 30_000)[:, :8].astype(np.uint8))
    assert result.converged
    assert abs(result.bits - 1) < 0.6 * (result.interval[1] - result.bits)
