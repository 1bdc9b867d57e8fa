"""From concepts to labels, against the definition in float64."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from concap_scale.kernels import get_backend
from concap_scale.kernels.cpu import labelling, products, quantising
from concap_scale.stages.stage1_labels import centre_of, relative_to_first_output, scattered, score_at

cpu = get_backend("cpu")


@pytest.fixture(params=["sgemm", "screen", "screen, then sgemm"])
def route(request, monkeypatch):
    if request.param != "sgemm" and not labelling.has("avx2"):
        pytest.skip("the screen needs AVX2")

    def choose(self, slopes, offsets, points):
        screen = quantising.Rounding(quantising.leading_directions(points.values), products.VectorProduct())
        return None if request.param == "sgemm" else labelling.Choice(screen, 0)

    monkeypatch.setattr(labelling.Labeller, "_choose", choose)
    monkeypatch.setattr(labelling, "MAX_DOUBT", 0.0 if "then" in request.param else np.inf)


def labels_of(weights, bias, points):
    centre = centre_of(points[scattered(len(points), 31)])
    blocks = [cpu.pack_points(block - centre) for block in np.array_split(points, 2)]
    return cpu.label(*relative_to_first_output(weights, bias, score_at(weights, bias, centre)), blocks)


def scores_of(weights, bias, points):
    scores = weights.astype(float) @ points.T.astype(float) + bias[:, :, None]
    return scores if len(bias[0]) > 1 else np.concatenate([0 * scores, scores], axis=1)


SHAPES = {"u": st.sampled_from([1, 2, 3, 10]), "d": st.sampled_from([1, 7, 60, 130]), "seed": st.integers(0, 999)}


def test_outliers_offsets_and_scales_leave_the_labels_alone(route):
    @given(
        outlier=st.sampled_from([0, 1e10, -1e20, 9.96921e36]),
        offset=st.sampled_from([0, 3, 1e5]),
        decades=st.sampled_from([0, 3, 15]),
        **SHAPES,
    )
    def check(u, d, seed, outlier, offset, decades):
        rng = np.random.default_rng(seed)
        scales = 10 ** rng.uniform(-decades, decades, d)
        points = ((rng.normal(size=(150, d)) + offset * rng.normal(size=d)) * scales).astype(np.float32)
        points = points[points[:, 0].argsort()]
        weights = (rng.normal(size=(20, u, d)) / scales).astype(np.float32)
        bias = rng.normal(size=(20, u)) - np.einsum("bud,bd->bu", weights, points[::7][:20], dtype=float)
        if outlier:
            points[:3, rng.integers(d)] = outlier
        # The outliers' own scores may overflow float32.
        wrong = (labels_of(weights, bias, points) != scores_of(weights, bias, points).argmax(axis=1))[:, 3:]
        assert not wrong.any()

    check()


def test_integer_ties_go_to_the_first_class(route):
    @given(offset=st.sampled_from([0, 1, 100_001]), top=st.sampled_from([1, 2, 9]), **SHAPES)
    def check(u, d, seed, offset, top):
        rng = np.random.default_rng(seed)
        points = (rng.integers(0, top + 1, (150, d)) + offset).astype(np.float32)
        weights = rng.integers(-1, 2, (20, u, d)).astype(np.float32)
        bias = -np.einsum("bud,bd->bu", weights, points[:20], dtype=float)  # all classes tie at a concept's own point
        np.testing.assert_array_equal(labels_of(weights, bias, points), scores_of(weights, bias, points).argmax(axis=1))

    check()


def test_the_centre_is_inside_columns_of_every_kind():
    noise = np.random.default_rng(0).normal(size=255)
    columns = [noise, noise + 1e6, 1e-30 * (noise + 50), 1e-44 * noise, np.full(255, 0.1), noise > 1, 3e38 + 0 * noise]
    points = np.array(columns, np.float32).T
    centre = centre_of(points)
    assert (abs(centre - np.median(points, axis=0)) <= 0.5 * points.std(axis=0, dtype=float)).all()
    assert centre[0] == 0


@pytest.mark.parametrize("period", [2, 10, 100])
def test_scattered_positions_cover_sorted_and_periodic_data(period):
    positions = scattered(25_500, 255)
    assert np.diff(positions, prepend=0, append=25_500).max() < 250
    assert 0.4 < (positions % period < period / 2).mean() < 0.6


@pytest.mark.parametrize("d", [50, 200])
def test_a_copy_of_an_earlier_output_never_wins(route, d):
    rng = np.random.default_rng(0)
    weights, bias = rng.normal(size=(67, 10, d)).astype(np.float32), rng.normal(size=(67, 10))
    weights[:, [5, 9]], bias[:, [5, 9]] = weights[:, [2]], bias[:, [2]]
    weights[:, 7], bias[:, 7] = weights[:, 3, ::-1], bias[:, 3]  # the same bias and sum, but no copy
    points = rng.normal(size=(701, d)).astype(np.float32)
    scores = scores_of(weights, bias, points)
    scores[:, [5, 9]] = -np.inf
    np.testing.assert_array_equal(labels_of(weights, bias, points), scores.argmax(axis=1))
