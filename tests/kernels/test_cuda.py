"""The CUDA backend's answers. Each test runs on the emulator, and on a GPU where there is one."""

import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from concap_scale.errors import InputError
from concap_scale.kernels import Tile, label_dtype
from concap_scale.kernels.cuda import CudaBackend, counting
from concap_scale.kernels.cuda.device import CupyDevice
from tests import naive
from tests.kernels.cuda_emulator import EmulatedDevice

CLASSES = [1, 2, 3, 10, 17, 256, 300]
few_examples = settings(max_examples=8)


@functools.cache
def real_device():
    try:
        return CupyDevice()
    except InputError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="module", params=["forwards", "backwards", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "gpu":
        return real_device()
    emulator = EmulatedDevice()
    emulator.backwards = request.param == "backwards"
    return emulator


@pytest.fixture(scope="module")
def cuda(device):
    return CudaBackend(device=device)


def random_labels(seed, shape, n_classes):
    return np.random.default_rng(seed).integers(0, n_classes, shape).astype(label_dtype(n_classes))


def count_by(route, cuda, slabs):
    return counting.count(cuda._workspace(), slabs, counting.ROUTES[route], counting.ROUTES[route])


def test_every_route_passes_the_self_test(cuda):
    assert [check for check in cuda.checks if not check.passed] == []
    assert cuda.describe().endswith("counting by int8, and by compare above 64 classes")


@pytest.mark.parametrize("route", counting.ROUTES)
@settings(max_examples=15)
@given(
    n_classes=st.sampled_from(CLASSES),
    n=st.integers(1, 70),
    k=st.integers(1, 70),
    m=st.integers(1, 150),
    seed=st.integers(0, 99),
)
def test_every_route_counts_exactly(cuda, route, n_classes, n, k, m, seed):
    a, b = random_labels(seed, (n, m), n_classes), random_labels(seed + 1, (k, m), n_classes)
    slabs = [[cuda.pack_rows(x[:, s : s + 70], n_classes) for x in (a, b)] for s in range(0, m, 70)]
    found = count_by(route, cuda, slabs)
    assert found.dtype == np.int32
    np.testing.assert_array_equal(found, naive.counts(a, b))
    np.testing.assert_array_equal(count_by(route, cuda, [(x, x) for x, _ in slabs]), naive.counts(a))


@pytest.mark.parametrize("route", counting.ROUTES)
def test_counts_pass_the_range_of_16_bits(cuda, route):
    packed = cuda.pack_rows(np.repeat(np.array([[0], [1]], np.uint8), 70_001, axis=1), 2)
    assert count_by(route, cuda, [(packed, packed)]).tolist() == [[70_001, 0], [0, 70_001]]


@pytest.mark.parametrize("n_bits", [8, 16])
def test_labels_that_differ_in_any_one_bit_disagree(cuda, n_bits):
    values = np.array([0, 2**n_bits - 1, *(1 << np.arange(n_bits))], label_dtype(2**n_bits))
    labels = np.random.default_rng(0).choice(values, (70, 101))
    packed = cuda.pack_rows(labels, 2**n_bits)
    np.testing.assert_array_equal(cuda.count([(packed, packed)]), naive.counts(labels))


@pytest.mark.parametrize(("n_concepts", "n_classes"), [(3, 1), (7, 2), (301, 10), (11, 300), (2, 2700)])
@pytest.mark.parametrize("device_memory", [None, 60_000])
def test_labels_are_the_first_argmax(device, n_concepts, n_classes, device_memory):
    cuda = CudaBackend(device_memory, device=device)
    rng = np.random.default_rng(0)  # small integers: the arithmetic is exact and ties abound
    slopes = rng.integers(-3, 4, (n_concepts, n_classes - 1, 5)).astype(np.float32)
    offsets = rng.integers(-3, 4, (n_concepts, n_classes)).astype(np.float32)
    points = rng.integers(-3, 4, (53, 5)).astype(np.float32)
    scores = np.pad(slopes, ((0, 0), (1, 0), (0, 0))) @ points.T + offsets[:, :, None]
    found = cuda.label(slopes, offsets, iter([cuda.put(points[:40]), points[40:40], points[40:]]))
    assert found.dtype == label_dtype(n_classes)
    np.testing.assert_array_equal(found, scores.argmax(axis=1))


def test_upper_tiles_multiply_as_the_whole_matrix(cuda):
    counts = naive.counts(random_labels(0, (300, 20), 3)).astype(np.uint16)
    vectors = np.random.default_rng(0).normal(size=(300, 5)).astype(np.float32)
    tiles = [Tile(i, j, counts[i : i + 170, j : j + 170]) for i, j in [(0, 0), (0, 170), (170, 170)]]
    tiles[1] = tiles[1]._replace(values=cuda.put(tiles[1].values))
    np.testing.assert_allclose(cuda.multiply_tiles(tiles, vectors), counts @ vectors.astype(float), atol=1e-3)


@pytest.mark.parametrize("n_classes", CLASSES)
@few_examples
@given(n=st.integers(1, 290), m=st.integers(1, 170), width=st.integers(1, 70), seed=st.integers(0, 99))
def test_implicit_product_equals_the_dense_one(cuda, n_classes, n, m, width, seed):
    labels = random_labels(seed, (n, m), n_classes)
    vectors = np.random.default_rng(seed).normal(size=(n, width)).astype(np.float32)
    stripes = (
        cuda.pack_stripe((stripe[r : r + 37] for r in range(0, n, 37)), stripe.shape, n_classes)
        for stripe in (labels[:, s : s + 141] for s in range(0, m, 141))
    )
    expected = naive.counts(labels) @ vectors.astype(float)
    np.testing.assert_allclose(cuda.multiply_stripes(stripes, vectors), expected, atol=2e-6 * abs(expected).max())


@pytest.mark.parametrize("shape", [(200_000, 3), (3, 20_000)])
def test_long_sums_keep_their_precision(cuda, shape):
    vectors = np.full((shape[0], 1), 0.1, np.float32)
    stripe = cuda.pack_stripe([np.zeros(shape, np.uint8)], shape, 12)
    tolerance = 5e-5 if shape[0] > shape[1] else 2e-6
    np.testing.assert_allclose(cuda.multiply_stripes([stripe], vectors), 0.1 * np.prod(shape), rtol=tolerance)


def test_threads_share_a_backend_and_get_the_same_bits(cuda):
    labels = random_labels(0, (150, 90), 10)
    vectors = np.random.default_rng(0).normal(size=(150, 7)).astype(np.float32)

    def both(_):
        slabs = (cuda.pack_rows(slab, 10) for slab in np.hsplit(labels, 3))
        stripes = (cuda.pack_stripe([stripe], stripe.shape, 10) for stripe in np.hsplit(labels, 3))
        return cuda.count((x, x) for x in slabs), cuda.multiply_stripes(stripes, vectors)

    _, alone = both(None)
    with ThreadPoolExecutor(4) as pool:
        for counts, product in pool.map(both, range(8)):
            np.testing.assert_array_equal(counts, naive.counts(labels))
            np.testing.assert_array_equal(product, alone)


def test_input_that_a_kernel_would_misread_is_refused(cuda):
    labels = np.full((2, 3), 9, np.uint8)
    packed, stripe = cuda.pack_rows(labels, 10), cuda.pack_stripe([labels], (2, 3), 10)
    slopes, offsets = np.zeros((2, 1, 3), np.float32), np.zeros((2, 2), np.float32)
    for message, call in {
        "label 9 among 9": lambda: cuda.pack_rows(labels, 9),
        "label 9 among 5": lambda: cuda.pack_stripe([labels], (2, 3), 5),
        "found int64": lambda: cuda.pack_rows(labels.astype(np.int64), 10),
        "cannot count": lambda: cuda.count([(packed, cuda.pack_rows(labels[:, :2], 10))]),
        "at row 2 do not fit": lambda: cuda.pack_stripe([labels, labels], (3, 3), 10),
        "expected 3 rows": lambda: cuda.pack_stripe([labels], (3, 3), 10),
        "cannot multiply": lambda: cuda.multiply_stripes([stripe], np.ones((3, 1), np.float32)),
        "offsets do not fit": lambda: cuda.label(slopes, offsets[:1], []),
        "expected float32 points": lambda: cuda.label(slopes, offsets, [np.zeros((4, 3))]),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.gpu
def test_a_full_size_tile_is_exact_by_every_route():
    """cuBLAS picks other kernels at this size than in the self-test."""
    cuda = CudaBackend(device=real_device())
    a, b = random_labels(0, (4096, 8192), 10), random_labels(1, (4001, 8192), 10)
    slabs = [(cuda.pack_rows(a, 10), cuda.pack_rows(b, 10))] * 2
    counts = cuda.count(slabs)
    np.testing.assert_array_equal(counts[::97], 2 * naive.counts(a[::97], b))
    for route in counting.ROUTES:
        np.testing.assert_array_equal(count_by(route, cuda, slabs), counts)


@pytest.mark.gpu
def test_a_stripe_of_more_than_2_to_the_32_codes():
    cuda = CudaBackend(device=real_device())
    if cuda.cache_bytes(0) < 6 << 30:
        pytest.skip("needs 6 GiB on the device")
    piece, repeats = random_labels(0, (1024, 4100), 12), 1024
    stripe = cuda.pack_stripe([piece] * repeats, (1024 * repeats, 4100), 12)
    product = cuda.multiply_stripes([stripe], np.ones((stripe.n_rows, 1), np.float32))
    expected = np.tile(repeats * naive.counts(piece).sum(axis=1), repeats)
    np.testing.assert_allclose(product[:, 0], expected, rtol=1e-6)


@pytest.mark.gpu
def test_cupy_running_out_of_memory_shrinks_the_slab(monkeypatch):
    device = real_device()
    cuda, pool = CudaBackend(device=device), device.xp.get_default_memory_pool()
    labels = random_labels(0, (512, 8192), 10)  # 40 MiB as one-hot
    packed = cuda.pack_rows(labels, 10)
    cuda.release()
    monkeypatch.setattr(device, "memory", lambda: (0, 1 << 40))
    limit = pool.get_limit()
    pool.set_limit(size=pool.total_bytes() + (8 << 20))
    try:
        np.testing.assert_array_equal(cuda.count([(packed, packed)])[:9], naive.counts(labels[:9], labels))
    finally:
        pool.set_limit(size=limit)
