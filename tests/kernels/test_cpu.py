import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from concap_scale.kernels import ScaledRows, Tile, dense, gaussian_dtype, get_backend, label_dtype
from concap_scale.kernels.cpu import bitplanes
from testkit import naive

CLASSES = [1, 2, 3, 10, 17, 256, 300]
cpu = get_backend("cpu")


def random_labels(seed, shape, n_classes):
    return np.random.default_rng(seed).integers(0, n_classes, shape).astype(label_dtype(n_classes))


@pytest.mark.parametrize("n_classes", CLASSES)
@given(n=st.integers(1, 20), k=st.integers(1, 20), m=st.integers(1, 700), seed=st.integers(0, 99))
def test_bit_planes_and_one_hot_products_count_exactly(n_classes, n, k, m, seed):
    a, b = random_labels(seed, (n, m), n_classes), random_labels(seed + 1, (k, m), n_classes)
    slabs = [[cpu.pack_rows(x[:, s : s + 300], n_classes) for x in (a, b)] for s in range(0, m, 300)]
    np.testing.assert_array_equal(cpu.count(slabs), naive.counts(a, b))
    np.testing.assert_array_equal(dense.count_one_hot(np, a, b, n_classes, np.float32, 256), naive.counts(a, b))


def test_byte_counters_do_not_overflow_when_rows_always_disagree():
    labels = np.repeat(np.array([[0], [1]], np.uint8), 70_001, axis=1)
    packed = cpu.pack_rows(labels, 2)
    assert cpu.count([(packed, packed)]).tolist() == [[70_001, 0], [0, 70_001]]


def test_half_precision_counts_past_2048_only_in_slabs():
    ones = np.ones((1, 4099), np.uint8)
    assert dense.count_one_hot(np, ones, ones, 2, np.float16, 2048).item() == 4099
    with pytest.raises(ValueError, match="cannot count"):
        dense.count_one_hot(np, ones, ones, 2, np.float16, 2049)


@pytest.mark.parametrize("n_classes", CLASSES)
@given(n=st.integers(1, 90), m=st.integers(1, 1200), width=st.integers(1, 70), seed=st.integers(0, 99))
def test_implicit_product_equals_the_dense_one(n_classes, n, m, width, seed):
    labels = random_labels(seed, (n, m), n_classes)
    vectors = np.random.default_rng(seed).normal(size=(n, width)).astype(np.float32)
    stripes = [
        cpu.pack_stripe((stripe[r : r + 37] for r in range(0, n, 37)), stripe.shape, n_classes)
        for stripe in (labels[:, s : s + 1100] for s in range(0, m, 1100))
    ]
    expected = naive.counts(labels) @ vectors.astype(float)
    np.testing.assert_allclose(cpu.multiply_stripes(stripes, vectors), expected, atol=2e-6 * abs(expected).max())


@pytest.mark.parametrize("n_classes", CLASSES)
@given(n=st.integers(1, 90), m=st.integers(1, 170), width=st.integers(1, 70), seed=st.integers(0, 99))
def test_a_stripe_gives_back_its_labels_and_their_sums_by_class(n_classes, n, m, width, seed):
    rng, labels = np.random.default_rng(seed), random_labels(seed, (n, m), n_classes)
    stripes = [cpu.pack_stripe([part], part.shape, n_classes) for part in (labels, labels[:, :3])]
    rows, columns = (np.unique(rng.integers(size, size=size)) for size in (n, m))
    np.testing.assert_array_equal(cpu.unpack_stripe(stripes[0], rows, columns), labels[np.ix_(rows, columns)])
    with pytest.raises(ValueError, match="outside"):
        cpu.unpack_stripe(stripes[0], rows + n, columns)

    vectors, weights = rng.normal(size=(n, width)).astype(np.float32), rng.random(width)
    expected = naive.sum_by_class(np.hstack([labels, labels[:, :3]]), vectors, weights)
    np.testing.assert_allclose(cpu.sum_by_class(iter(stripes), vectors, weights), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("n_classes", "m"), [(2, 700), (10, 1100), (300, 70)])
def test_implicit_product_holds_over_several_blocks_of_rows(n_classes, m):
    labels, vectors = random_labels(0, (9001, m), n_classes), np.random.default_rng(0).normal(size=(9001, 33))
    product = cpu.multiply_stripes([cpu.pack_stripe([labels], labels.shape, n_classes)], vectors.astype(np.float32))
    expected = naive.counts(labels[::100], labels) @ vectors
    np.testing.assert_allclose(product[::100], expected, atol=2e-6 * abs(expected).max())


def test_long_sums_keep_their_precision():
    n = 200_000
    vectors = np.full((n, 1), 0.1, np.float32)
    stripe = cpu.pack_stripe([np.zeros((n, 3), np.uint8)], (n, 3), 10)
    np.testing.assert_allclose(cpu.multiply_stripes([stripe], vectors), 3 * n * 0.1, rtol=5e-5)


def test_a_label_outside_the_tables_is_refused():
    with pytest.raises(ValueError, match="label 10 among 10"):
        cpu.pack_stripe([np.full((2, 2), 10, np.uint8)], (2, 2), 10)


def test_upper_tiles_multiply_as_the_whole_matrix():
    counts = naive.counts(random_labels(0, (1300, 20), 3)).astype(np.uint16)
    vectors = np.random.default_rng(0).normal(size=(1300, 5)).astype(np.float32)
    tiles = [Tile(i, j, counts[i : i + 700, j : j + 700]) for i, j in [(0, 0), (0, 700), (700, 700)]]
    np.testing.assert_allclose(cpu.multiply_tiles(tiles, vectors), counts @ vectors.astype(float), atol=1e-3)


@pytest.mark.parametrize(("n_concepts", "n_classes"), [(7, 2), (301, 10), (11, 300), (2, 2700)])
def test_labels_are_the_first_argmax(n_concepts, n_classes):
    rng = np.random.default_rng(0)  # small integers: the arithmetic is exact and ties abound
    slopes = rng.integers(-3, 4, (n_concepts, n_classes - 1, 5)).astype(np.float32)
    offsets = rng.integers(-3, 4, (n_concepts, n_classes)).astype(np.float32)
    points = rng.integers(-3, 4, (53, 5)).astype(np.float32)
    scores = np.pad(slopes, ((0, 0), (1, 0), (0, 0))) @ points.T + offsets[:, :, None]
    np.testing.assert_array_equal(cpu.label(slopes, offsets, [points[:40], points[40:]]), scores.argmax(axis=1))


def test_cached_kernels_load_without_the_compiler():
    work = """
import numpy as np
from concap_scale.kernels import get_backend
cpu, ones = get_backend("cpu"), np.ones((128, 128), np.float32)
for n in (2, 128):  # by SGEMM, and with a trial of the screen
    labels = cpu.label(ones[:n, None], ones[:n, :2], [np.tile(ones, (4, 1))])
rows, stripe = cpu.pack_rows(labels, 2), cpu.pack_stripe([labels], labels.shape, 2)
assert (cpu.count([(rows, rows)]) == 512).all() and (cpu.multiply_stripes([stripe], ones) == 512 * 128).all()
"""
    exec(work, {})
    if not os.access(bitplanes._pack.stats.cache_path or "", os.W_OK):
        pytest.skip("Numba has no cache to write to")
    script = work + "import sys; assert 'scipy.linalg' not in sys.modules and 'numba.np.linalg' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def check_gaussian_tiles(backend):
    rng = np.random.default_rng(0)
    rows, vectors = rng.normal(size=(700, 7)), rng.normal(size=(700, 5)).astype(np.float32)

    def product(table):
        blocks = [ScaledRows(first, backend.put(table[first:stop])) for first, stop in [(0, 99), (99, 100), (100, 700)]]
        pairs = [(blocks[i], blocks[j]) for i, j in [(0, 0), (0, 1), (2, 0), (1, 1), (1, 2), (2, 2)]]
        return backend.multiply_gaussian(iter(pairs), vectors)

    for table in rows.astype(np.float32), rows + 3000:  # so far from the origin, only float64 resolves them
        assert product(table).dtype == np.float64
        np.testing.assert_allclose(product(table), naive.gaussian_kernel(table) @ vectors, atol=2e-5)
    with np.errstate(under="raise"):
        np.testing.assert_allclose(product((300 * rows).astype(np.float32)), vectors, rtol=0, atol=1e-14)


def test_gaussian_tiles_multiply_as_the_whole_kernel():
    check_gaussian_tiles(get_backend("cpu"))


@pytest.mark.parametrize("distance", [1, 20, 100, 1e4])
def test_the_gaussian_kernel_is_accurate_between_neighbours_in_far_clusters(distance):
    rng = np.random.default_rng(0)
    centres = distance * np.repeat([[1], [-1]], 100, axis=0) * np.full(64, 1 / 8)
    table = centres + rng.normal(size=(200, 64)) / 12
    rows = ScaledRows(0, table.astype(gaussian_dtype((table**2).sum(axis=1).max())))
    kernel = get_backend("cpu").multiply_gaussian([(rows, rows)], np.eye(200, dtype=np.float32))
    np.testing.assert_allclose(kernel, naive.gaussian_kernel(table), rtol=3e-4, atol=1e-16)
    assert (kernel.diagonal() == 1).all()
