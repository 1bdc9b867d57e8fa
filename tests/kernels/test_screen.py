import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from concap_scale.kernels import get_backend
from concap_scale.kernels.cpu import rounding, screen

pytestmark = pytest.mark.skipif(not screen.has("avx2"), reason="the screen needs AVX2")
AVX2 = "+avx,+avx2,+fma,+bmi,+bmi2"


@pytest.fixture(autouse=True)
def screening_small_problems(monkeypatch):
    monkeypatch.setattr(screen, "pays", lambda *_: True)


def screened(slopes, offsets, points, directions=None, max_doubt=np.inf):
    directions = rounding.leading_directions(points) if directions is None else directions
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(screen, "MAX_DOUBT", max_doubt)
        return screen.Screen(slopes, offsets, directions).label(points, rounding.round_points(points, directions))


def no_directions(points):
    """Otherwise a few points would lie wholly along their own directions, and nothing be left to round."""
    return np.zeros((points.shape[1], rounding.DIRECTIONS), np.float32)


def scores_of(slopes, offsets, points):
    return np.pad(slopes, ((0, 0), (1, 0), (0, 0))).astype(float) @ points.T.astype(float) + offsets[:, :, None]


def assert_argmax(labels, slopes, offsets, points):
    """To within float32's rounding of the two scores, which is far less than the integers' error."""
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
    assert_argmax(screened(*problem), *problem)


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
    assert_argmax(screened(slopes, offsets, points, max_doubt=screen.MAX_DOUBT), slopes, offsets, points)


@pytest.mark.parametrize("n_features", [1, 2, 49, 112, screen.FEATURES[-1]])
def test_parallel_vectors_and_spikes_do_not_overflow(n_features):
    points = np.vstack([np.ones(n_features), np.eye(1, n_features), np.linspace(1, 2, n_features)]).astype(np.float32)
    points = np.vstack([points, -points])
    slopes, offsets = points[:, None].copy(), np.zeros((6, 2), np.float32)
    np.testing.assert_array_equal(screened(slopes, offsets, points, no_directions(points)), points @ points.T > 0)


@pytest.mark.parametrize("fraction", [0.47, 0.53])
@pytest.mark.parametrize("lead", [-1e-5, 1e-5])
def test_the_bound_holds_when_every_element_rounds_the_same_way(fraction, lead):
    steps = min(range(20, 29, 2), key=lambda n: abs(rounding.NORM / (2 * n) ** 0.5 % 1 - fraction))
    n_features = 4 * steps * 4
    slopes, offsets = np.ones((1, 1, n_features), np.float32), np.array([[n_features * (1 - lead), 0]], np.float32)
    assert screened(slopes, offsets, slopes[0], no_directions(slopes[0])).item() == (lead > 0)


@pytest.mark.parametrize("kind", ["gaussian", "constant", "signs", "sparse", "low rank"])
def test_errors_have_the_stated_size_for_any_data(kind, monkeypatch):
    """One product, under many dithers. Rounding with none would give the constant rows one large error."""
    rng, errors = np.random.default_rng(0), []
    rows = {
        "gaussian": rng.normal(size=(2, 300)),
        "constant": np.ones((2, 300)),
        "signs": rng.choice([-1, 1], (2, 300)),
        "sparse": rng.normal(size=(2, 300)) * (rng.random(300) < 0.03),
        "low rank": rng.normal(size=(2, 300)),
    }[kind].astype(np.float32)
    directions = rounding.leading_directions(rows[1:]) if kind == "low rank" else no_directions(rows)
    features, dither = rounding._dealt(300)
    for _ in range(300):
        fresh = rng.uniform(-0.5, 0.5, dither.shape).astype(np.float32) * (features < 300)
        monkeypatch.setattr(rounding, "_dealt", lambda _, fresh=fresh: (features, fresh))
        slope, point = rounding.round_slopes(rows[:1], directions), rounding.round_points(rows[1:], directions)
        p, q = (words.copy().view(np.int8).astype(int) for words in (slope.words[0, :, 1:, 0], point.words[0, ..., 0]))
        a, b = slope.terms[0].astype(float), point.terms[0, :, 0].astype(float)
        rest = rows[0].astype(float) @ rows[1] - a[rounding.LEADING :] @ b[rounding.LEADING :]
        error = (p * (q - rounding.ZERO)).sum() - (a + b)[rounding.SHIFT] - rest / (a * b)[rounding.UNIT]
        errors.append(rounding.Z * error / (a + b)[rounding.SQUARED_MARGIN] ** 0.5)
    assert abs(np.mean(errors)) < 0.2
    assert 0.85 < np.std(errors) < 1.15


def test_ties_go_to_the_first_class():
    rng = np.random.default_rng(0)  # small integers, so that float32 is exact
    slopes, offsets, points = (rng.integers(-1, 2, s).astype(np.float32) for s in ((30, 9, 50), (30, 10), (12, 50)))
    scores = scores_of(slopes, offsets, points)
    assert ((scores == scores.max(axis=1, keepdims=True)).sum(axis=1) > 1).sum() > 20
    np.testing.assert_array_equal(screened(slopes, offsets, points), scores.argmax(axis=1))


def test_sgemm_takes_over_when_most_scores_are_in_doubt():
    slopes, offsets, points = gaussian(0, 40, 10, 101, 300)
    offsets[:], points[100:200] = 0, 0
    assert screened(slopes, offsets, points[100:200], max_doubt=screen.MAX_DOUBT) is None
    labels = get_backend("cpu").label(slopes, offsets, np.split(points, 3))
    assert_argmax(labels, slopes, offsets, points)
    assert not labels[:, 100:200].any()


def test_packed_points_serve_many_calls_and_slabs(monkeypatch):
    monkeypatch.setattr(screen, "SLAB_BYTES", 50_000)
    slopes, offsets, points = gaussian(0, 40, 10, 131, 300)
    cpu = get_backend("cpu")
    first, second = (cpu.pack_points(block) for block in np.split(points, 2))
    assert_argmax(cpu.label(slopes, offsets, [first, points[:0], second]), slopes, offsets, points)
    assert_argmax(cpu.label(slopes, offsets, [second]), slopes, offsets, points[150:])  # along other directions
    assert second.nbytes == sum(array.nbytes for array in (second.values, *second.rounded(second.directions)))
    with pytest.raises(ValueError, match="do not fit"):
        cpu.label(slopes, offsets, [points[:, :100]])


def compiled_for(features, script, cache):
    target = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": features, "NUMBA_CACHE_DIR": str(cache)}
    done = subprocess.run([sys.executable, "-c", script], env=os.environ | target, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.skipif(not screen.has("avx512bw"), reason="the other tests have that layout")
def test_the_layout_for_narrow_registers_gives_the_same_labels(tmp_path):
    script = (
        "from tests.kernels.test_screen import *; assert screen.LANES == 16; p = gaussian(0, 41, 10, 199, 150);"
        "assert_argmax(screened(*p, max_doubt=screen.MAX_DOUBT), *p)"
    )
    compiled_for(AVX2, script, tmp_path)


@pytest.mark.parametrize(("feature", "register"), [("avxvnni", "ymm"), ("avx512vnni,+avx512bw", "zmm")])
def test_a_processor_with_vnni_gets_its_instruction(feature, register, tmp_path):
    """The code is compiled and read, not run."""
    if register == "zmm" and not screen.has("avx512bw"):
        pytest.skip("Numba runs some of what it compiles")
    script = """
import numba
from concap_scale.kernels.cpu.simd import load, store
from concap_scale.kernels.cpu.x86 import add_products, closed
@numba.njit("void(int32[::1])")
def step(a):
    store(a, 0, closed(add_products(load(a, 0, 32), load(a, 32, 32), a, 64)))
print(*step.inspect_asm().values())
"""
    lines = compiled_for(f"{AVX2},+{feature}", script, tmp_path).splitlines()
    assert sum("vpdpbusd" in line and register in line for line in lines) == {"ymm": 4, "zmm": 2}[register]
    assert not any("vpmadd" in line for line in lines)
