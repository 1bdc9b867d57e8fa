import functools
import os
import subprocess
import sys
import time
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from concap_scale.kernels.cpu import CpuBackend, decision, labelling, products, quantising

pytestmark = pytest.mark.skipif(not labelling.has("avx2"), reason="the screen needs AVX2")
AVX2 = "+avx,+avx2,+fma,+bmi,+bmi2"
VECTOR = products.VectorProduct()


@pytest.fixture(
    scope="module", params=["vector", "vector, by tiles", "torch", pytest.param("cuda", marks=pytest.mark.gpu)]
)
def screen(request):
    """Each form of the screen's product. Torch's is the one for AMX and for a GPU."""
    if request.param.startswith("vector"):
        few_features = labelling.FEW_FEATURES if request.param == "vector" else 0
        return functools.partial(screened, few_features=few_features)
    import torch

    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("torch finds no GPU")
    return functools.partial(screened, product=products.TorchProduct(request.param.replace("torch", "cpu")))


def screened(slopes, offsets, points, directions=None, *, max_doubt=np.inf, product=VECTOR, few_features=4096):
    directions = quantising.leading_directions(points) if directions is None else directions
    with mock.patch.multiple(labelling, MAX_DOUBT=max_doubt, FEW_FEATURES=few_features):
        screen = labelling.Screen(slopes, offsets, quantising.Rounding(directions, product))
        return screen.label(labelling.PackedPoints(points))


def by_sgemm(slopes, offsets, points):
    return labelling.Sgemm(slopes, offsets).label(labelling.PackedPoints(points))


def no_directions(points):
    """Otherwise a few points would lie wholly along their own directions, and nothing be left to round."""
    return np.zeros((points.shape[1], quantising.DIRECTIONS), np.float32)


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


@pytest.mark.parametrize("n_classes", [2, 10, 129, 300])
@settings(max_examples=6)
@given(n=st.integers(5, 20), d=st.integers(1, 200), m=st.integers(1, 200), seed=st.integers(0, 99))
def test_labels_are_the_argmax(screen, n_classes, n, d, m, seed):
    problem = gaussian(seed, n, n_classes, d, m)
    assert_argmax(screen(*problem), *problem)


@pytest.mark.parametrize("n_features", [4097, 3 * 224 * 224])
def test_any_number_of_features(screen, n_features):
    problem = gaussian(0, 3, 5, n_features, 12)
    assert_argmax(screen(*problem, no_directions(problem[2])), *problem)


@pytest.mark.parametrize("n_features", [100, 2100])
def test_every_route_gives_the_same_labels_where_float32_cannot_tell(screen, n_features):
    """Otherwise a run's labels would depend on the timing of its trial."""
    slopes, offsets, points = gaussian(0, 12, 4, n_features, 200)
    slopes[:, 1], offsets[:] = np.nextafter(slopes[:, 0], slopes[:, 2]), 0
    labels = by_sgemm(slopes, offsets, points)
    assert (labels != scores_of(slopes, offsets, points).argmax(axis=1)).mean() > 0.02
    np.testing.assert_array_equal(screen(slopes, offsets, points), labels)


def test_more_doubts_than_their_list_holds(screen):
    slopes, offsets, points = gaussian(0, 40, 10, 8, decision.RIVALS // 300)
    slopes[:], offsets[:] = slopes[:, :1], 0
    np.testing.assert_array_equal(screen(slopes, offsets, points), slopes[:, 0] @ points.T > 0)


def test_sgemm_doubts_few_scores_whatever_the_units_of_the_columns(monkeypatch):
    slopes, offsets, points = gaussian(0, 40, 10, 200, 300)
    units, counts, decide = np.logspace(-9, 9, 200, dtype=np.float32), [], decision._decide
    monkeypatch.setattr(decision, "_decide", lambda *arguments: counts.append(decide(*arguments)))
    assert_argmax(by_sgemm(slopes / units, offsets, points * units), slopes / units, offsets, points * units)
    assert sum(counts) < 1e-3 * 360 * 300


@pytest.mark.parametrize("slope_scale", [1e-25, 1e-12, 1, 1e15])
@pytest.mark.parametrize("point_scale", [1e-8, 1, 1e15])
def test_scale_changes_nothing(slope_scale, point_scale):
    slopes, offsets, points = gaussian(0, 40, 10, 101, 150)
    problem = slopes * slope_scale, offsets * (slope_scale * point_scale), points * point_scale
    assert_argmax(screened(*problem), *problem)
    assert_argmax(by_sgemm(*problem), *problem)


def test_a_steep_class_a_masked_one_and_a_zero_point_blur_no_others():
    slopes, offsets, points = gaussian(0, 40, 10, 101, 150)
    slopes[:, 2] *= 1e6
    offsets[:, 0], points[7] = -1e9, 0
    assert_argmax(screened(slopes, offsets, points, max_doubt=labelling.MAX_DOUBT), slopes, offsets, points)


@pytest.mark.parametrize("n_features", [1, 2, 49, 112, 4096])
def test_parallel_vectors_and_spikes_do_not_overflow(screen, n_features):
    points = np.vstack([np.ones(n_features), np.eye(1, n_features), np.linspace(1, 2, n_features)]).astype(np.float32)
    points = np.vstack([points, -points])
    slopes, offsets = points[:, None].copy(), np.zeros((6, 2), np.float32)
    np.testing.assert_array_equal(screen(slopes, offsets, points, no_directions(points)), points @ points.T > 0)


def test_a_row_too_long_for_32_bits_is_scaled_down():
    row = np.ones((1, 200_000), np.float32)
    bytes_only = mock.Mock(sums_in_16_bits=False, pack_slopes=np.int64)
    rounded = quantising.Rounding(no_directions(row), bytes_only).slopes(row).packed[0]
    assert 2**30 < (rounded**2).sum() < 2**31


@pytest.mark.parametrize("n_features", range(400, 409))
@pytest.mark.parametrize("lead", [-1e-5, 1e-5])
def test_the_bound_holds_when_every_element_rounds_the_same_way(n_features, lead):
    slopes, offsets = np.ones((1, 1, n_features), np.float32), np.array([[n_features * (1 - lead), 0]], np.float32)
    assert screened(slopes, offsets, slopes[0], no_directions(slopes[0])).item() == (lead > 0)


@pytest.mark.parametrize("kind", ["gaussian", "constant", "signs", "sparse", "low rank"])
def test_errors_have_the_stated_size_for_any_data(kind):
    """One product, under many dithers. Rounding with none would give the constant rows one large error."""
    rng, errors = np.random.default_rng(0), []
    rows = {
        "gaussian": rng.normal(size=(2, 300)),
        "constant": np.ones((2, 300)),
        "signs": rng.choice([-1, 1], (2, 300)),
        "sparse": rng.normal(size=(2, 300)) * (rng.random(300) < 0.03),
        "low rank": rng.normal(size=(2, 300)),
    }[kind].astype(np.float32)
    directions = quantising.leading_directions(rows[1:]) if kind == "low rank" else no_directions(rows)
    bytes_only = mock.Mock(sums_in_16_bits=True, pack_slopes=np.int64, pack_points=np.int64)
    for seed in range(300):
        dithered = quantising.Rounding(directions, bytes_only, seed)
        slope, point = dithered.slopes(rows[:1]), dithered.points(rows[1:])
        a, b = slope.terms[0].astype(float), point.terms[0, :, 0].astype(float)
        rest = rows[0].astype(float) @ rows[1] - a[quantising.LEADING :] @ b[quantising.LEADING :]
        error = (slope.packed[0] * point.packed[0]).sum() - (a + b)[quantising.SHIFT] - rest / (a * b)[quantising.UNIT]
        errors.append(quantising.Z * error / (a + b)[quantising.SQUARED_MARGIN] ** 0.5)
    assert abs(np.mean(errors)) < 0.2
    assert 0.85 < np.std(errors) < 1.15


def test_ties_go_to_the_first_class(screen):
    rng = np.random.default_rng(0)  # small integers, so that float32 is exact
    slopes, offsets, points = (rng.integers(-1, 2, s).astype(np.float32) for s in ((30, 9, 50), (30, 10), (12, 50)))
    scores = scores_of(slopes, offsets, points)
    assert ((scores == scores.max(axis=1, keepdims=True)).sum(axis=1) > 1).sum() > 20
    np.testing.assert_array_equal(screen(slopes, offsets, points), scores.argmax(axis=1))


@pytest.fixture
def routes_taken(monkeypatch):
    """The name of the route of each block. A test may make a route slow by a clock that only this moves."""
    taken = []

    def watch(route):
        label = route.label
        monkeypatch.setattr(route, "label", lambda self, points: taken.append(route.__name__) or label(self, points))

    watch(labelling.Screen)
    watch(labelling.Sgemm)
    monkeypatch.setattr(labelling, "LEAST_TRIAL", 0)
    monkeypatch.setattr(products, "available", lambda: [VECTOR])
    return taken


def slow_down(monkeypatch, taken, route):
    monkeypatch.setattr(labelling, "time", mock.Mock(time, perf_counter=lambda: taken.count(route)))


@pytest.mark.parametrize(("slow", "quick"), [("Screen", "Sgemm"), ("Sgemm", "Screen")])
def test_the_quicker_route_is_kept_until_the_stage_ends(routes_taken, monkeypatch, slow, quick):
    slow_down(monkeypatch, routes_taken, slow)
    cpu, (slopes, offsets, points) = CpuBackend(), gaussian(0, 40, 10, 101, 300)
    cpu.label(slopes, offsets, np.split(points, 3))
    routes_taken.clear()
    assert_argmax(cpu.label(-slopes, offsets, np.split(points, 3)), -slopes, offsets, points)
    assert routes_taken == [quick] * 3
    cpu.release()
    cpu.label(slopes, offsets, [points])
    assert slow in routes_taken


def test_a_product_that_is_wrong_is_not_chosen(routes_taken, monkeypatch):
    slow_down(monkeypatch, routes_taken, "Sgemm")
    wrong = mock.Mock(sums_in_16_bits=True, multiply=lambda slopes, points, scratch: 0 * scratch)
    monkeypatch.setattr(products, "available", lambda: [wrong])
    slopes, offsets, points = gaussian(0, 40, 10, 101, 100)
    assert_argmax(CpuBackend().label(slopes, offsets, [points]), slopes, offsets, points)


def test_amx_adds_the_product_of_torch(monkeypatch):
    monkeypatch.setattr(products, "has", lambda feature: feature == "amx-int8")
    assert [type(product) for product in products.available()] == [products.VectorProduct, products.TorchProduct]
    monkeypatch.delattr("torch._int_mm")
    assert len(products.available()) == 1


def test_a_small_batch_does_not_round_points_that_may_never_come_again(routes_taken, monkeypatch):
    cpu, (slopes, offsets, points) = CpuBackend(), gaussian(0, 40, 10, 101, 100)
    choice = labelling.Choice(quantising.Rounding(no_directions(points), VECTOR), least_concepts=41)
    monkeypatch.setattr(labelling, "find_quickest_screen", lambda *_: choice)
    kept = cpu.pack_points(points)
    for _ in range(2):
        cpu.label(slopes, offsets, [kept, points])
    assert routes_taken == ["Sgemm", "Sgemm", "Screen", "Sgemm"]


def test_sgemm_takes_over_when_most_scores_are_in_doubt(routes_taken, monkeypatch):
    slow_down(monkeypatch, routes_taken, "Sgemm")
    slopes, offsets, points = gaussian(0, 40, 10, 101, 300)
    offsets[:], points[100:200] = 0, 0
    labels = CpuBackend().label(slopes, offsets, np.split(points, 3))
    assert routes_taken[-4:] == ["Screen", "Screen", "Sgemm", "Sgemm"]
    assert_argmax(labels, slopes, offsets, points)
    assert not labels[:, 100:200].any()


def test_packed_points_serve_many_calls_and_slabs(routes_taken, monkeypatch):
    slow_down(monkeypatch, routes_taken, "Sgemm")
    monkeypatch.setattr(labelling, "FUSED_BYTES", 50_000)
    cpu, (slopes, offsets, points) = CpuBackend(), gaussian(0, 40, 10, 131, 300)
    first, second = (cpu.pack_points(block) for block in np.split(points, 2))
    assert_argmax(cpu.label(slopes, offsets, [first, points[:0], second]), slopes, offsets, points)
    assert_argmax(cpu.label(slopes, offsets, [second]), slopes, offsets, points[150:])  # along other directions
    rounded = second.rounded(quantising.Rounding(no_directions(points), VECTOR))
    assert second.nbytes == sum(array.nbytes for array in (second.values, *rounded))
    with pytest.raises(ValueError, match="do not fit"):
        cpu.label(slopes, offsets, [points[:, :100]])


def compiled_for(features, script, cache):
    target = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": features, "NUMBA_CACHE_DIR": str(cache)}
    done = subprocess.run([sys.executable, "-c", script], env=os.environ | target, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.skipif(not labelling.has("avx512bw"), reason="the other tests have that layout")
def test_narrow_registers_without_vnni_give_the_same_labels(tmp_path):
    script = (
        "from tests.kernels.test_screen import *; assert products.LANES == 16; p = gaussian(0, 41, 10, 199, 150);"
        "assert_argmax(screened(*p, max_doubt=labelling.MAX_DOUBT), *p)"
    )
    compiled_for(AVX2, script, tmp_path)


@pytest.mark.parametrize(("feature", "register"), [("avxvnni", "ymm"), ("avx512vnni,+avx512bw", "zmm")])
def test_a_processor_with_vnni_gets_its_instruction(feature, register, tmp_path):
    """The code is compiled and read, not run."""
    if register == "zmm" and not labelling.has("avx512bw"):
        pytest.skip("Numba runs some of what it compiles")
    script = """
import numba
from concap_scale.kernels.cpu.simd import load, store
from concap_scale.kernels.cpu.simd import add_products, close_sums
@numba.njit("void(int32[::1])")
def step(a):
    store(a, 0, close_sums(add_products(load(a, 0, 32), load(a, 32, 32), a, 64)))
print(*step.inspect_asm().values())
"""
    lines = compiled_for(f"{AVX2},+{feature}", script, tmp_path).splitlines()
    assert sum("vpdpbusd" in line and register in line for line in lines) == {"ymm": 4, "zmm": 2}[register]
    assert not any("vpmadd" in line for line in lines)
