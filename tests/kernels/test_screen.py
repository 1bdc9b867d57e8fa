import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from concap_scale.kernels import get_backend
from concap_scale.kernels.cpu import screen


def scores_of(slopes, offsets, points):
    return np.pad(slopes, ((0, 0), (1, 0), (0, 0))).astype(float) @ points.T.astype(float) + offsets[:, :, None]


def assert_argmax(labels, slopes, offsets, points):
    """To within float32's rounding of the two scores, which is a thousandth of the integers' error."""
    scores = scores_of(slopes, offsets, points)
    rounding = 2e-7 * scores_of(abs(slopes), abs(offsets), abs(points))
    chosen = np.take_along_axis(scores + rounding, labels[:, None].astype(int), axis=1)[:, 0]
    assert (chosen >= (scores - rounding).max(axis=1)).all()


def gaussian(seed, n_concepts, n_classes, n_features, n_points):
    shapes = (n_concepts, n_classes - 1, n_features), (n_concepts, n_classes), (n_points, n_features)
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


@pytest.mark.parametrize("n_classes", [2, 3, 10, 128, 129, 300])
@given(n=st.integers(5, 20), d=st.integers(1, 200), m=st.integers(1, 200), seed=st.integers(0, 99))
def test_labels_are_the_argmax(n_classes, n, d, m, seed):
    problem = gaussian(seed, n, n_classes, d, m)
    assert_argmax(screen.Screen(*problem[:2]).label(problem[2]), *problem)


@pytest.mark.parametrize("slope_scale", [1e-25, 1e-12, 1, 1e15])
@pytest.mark.parametrize("point_scale", [1e-8, 1, 1e15])
def test_scale_changes_nothing(slope_scale, point_scale):
    slopes, offsets, points = gaussian(0, 40, 10, 101, 150)
    problem = slopes * slope_scale, offsets * (slope_scale * point_scale), points * point_scale
    assert_argmax(get_backend("cpu").label(*problem[:2], [problem[2]]), *problem)


def test_a_steep_class_a_masked_one_and_a_zero_point_blur_no_others():
    slopes, offsets, points = gaussian(0, 40, 10, 101, 150)
    slopes[:, 2] *= 1e6
    offsets[:, 0], points[7] = -1e9, 0
    assert_argmax(screen.Screen(slopes, offsets).label(points), slopes, offsets, points)


@pytest.mark.parametrize("n_features", [1, 2, 49, screen.FEATURES[-1]])
def test_parallel_vectors_and_spikes_do_not_overflow(n_features):
    points = np.vstack([np.ones(n_features), np.eye(1, n_features), np.linspace(1, 2, n_features)]).astype(np.float32)
    points = np.vstack([points, -points])
    slopes, offsets = points[:, None].copy(), np.zeros((6, 2), np.float32)
    np.testing.assert_array_equal(screen.Screen(slopes, offsets).label(points), points @ points.T > 0)


@pytest.mark.parametrize("fraction", [0.47, 0.53])
@pytest.mark.parametrize("lead", [-1e-5, 1e-5])
def test_the_bound_holds_when_every_element_rounds_the_same_way(fraction, lead):
    n_features = min(screen.FEATURES[1000:], key=lambda d: abs(screen.NORM / d**0.5 % 1 - fraction))
    slopes, offsets = np.ones((1, 1, n_features), np.float32), np.array([[n_features * (1 - lead), 0]], np.float32)
    assert screen.Screen(slopes, offsets).label(slopes[0]).item() == (lead > 0)


def test_ties_go_to_the_first_class():
    rng = np.random.default_rng(0)  # small integers, so that float32 is exact
    slopes, offsets, points = (rng.integers(-1, 2, s).astype(np.float32) for s in ((30, 9, 50), (30, 10), (12, 50)))
    scores = scores_of(slopes, offsets, points)
    assert ((scores == scores.max(axis=1, keepdims=True)).sum(axis=1) > 1).sum() > 20
    np.testing.assert_array_equal(screen.Screen(slopes, offsets).label(points), scores.argmax(axis=1))


def test_sgemm_takes_over_when_most_scores_are_in_doubt():
    slopes, offsets, points = gaussian(0, 40, 10, 101, 300)
    offsets[:], points[100:200] = 0, 0
    assert screen.Screen(slopes, offsets).label(points[100:200]) is None
    labels = get_backend("cpu").label(slopes, offsets, np.split(points, 3))
    assert_argmax(labels, slopes, offsets, points)
    assert not labels[:, 100:200].any()


def test_the_layout_for_narrow_registers_gives_the_same_labels(tmp_path):
    script = (
        "from tests.kernels.test_screen import *; assert screen.LANES < screen.PANEL; p = gaussian(0, 41, 10, 99, 150);"
        "assert_argmax(screen.Screen(*p[:2]).label(p[2]), *p)"
    )
    plain = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": "", "NUMBA_CACHE_DIR": str(tmp_path)}
    assert subprocess.run([sys.executable, "-c", script], env=os.environ | plain, check=False).returncode == 0
