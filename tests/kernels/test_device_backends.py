"""The answers of the CuPy and the torch backends. Each test runs on a GPU where there is one. Elsewhere CuPy's
kernels run on the emulator, and torch's on CPU tensors."""

import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from concap_scale.errors import InputError
from concap_scale.kernels import Tile, label_dtype
from concap_scale.kernels.cuda import ROUTES, CudaBackend
from concap_scale.kernels.cuda.device import CupyDevice
from concap_scale.kernels.torch import TorchBackend
from testkit import naive
from testkit.cuda_emulator import EmulatedDevice
from tests.kernels.test_cpu import check_gaussian_tiles

CLASSES = [1, 2, 3, 10, 17, 256, 300]
few_examples = settings(max_examples=8)


@functools.cache
def real_device():
    try:
        return CupyDevice()
    except InputError as error:
        pytest.skip(str(error))


ON_A_GPU = [pytest.param(kind, marks=pytest.mark.gpu) for kind in ("CuPy on a GPU", "torch on a GPU")]


@pytest.fixture(scope="module", params=["forwards", "backwards", "torch", *ON_A_GPU])
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def backend(kind):
    if kind == "torch on a GPU" and not torch.cuda.is_available():
        pytest.skip("torch finds no GPU")
    if kind.startswith("torch"):
        return TorchBackend("cpu" if kind == "torch" else "cuda")
    if kind == "CuPy on a GPU":
        return CudaBackend(device=real_device())
    emulator = EmulatedDevice()
    emulator.backwards = kind == "backwards"
    return CudaBackend(device=emulator)


def random_labels(seed, shape, n_classes):
    return np.random.default_rng(seed).integers(0, n_classes, shape).astype(label_dtype(n_classes))


def count_by(route, backend, slabs):
    return backend.counting_by(route).count(slabs)


def test_every_route_passes_the_self_test(backend, kind):
    assert [check for check in backend.checks if not check.passed] == []
    route, many = {"torch": ("float32", 512), "torch on a GPU": ("int8", 512)}.get(kind, ("int8", 64))
    assert backend.describe().endswith(f"counting by {route}, and by compare above {many} classes")


@pytest.mark.parametrize("route", ROUTES)
@settings(max_examples=15)
@given(
    n_classes=st.sampled_from(CLASSES),
    n=st.integers(1, 70),
    k=st.integers(1, 70),
    m=st.integers(1, 150),
    seed=st.integers(0, 99),
)
def test_every_route_counts_exactly(backend, route, n_classes, n, k, m, seed):
    a, b = random_labels(seed, (n, m), n_classes), random_labels(seed + 1, (k, m), n_classes)
    slabs = [[backend.pack_rows(x[:, s : s + 70], n_classes) for x in (a, b)] for s in range(0, m, 70)]
    found = count_by(route, backend, slabs)
    assert found.dtype == np.int32
    np.testing.assert_array_equal(found, naive.counts(a, b))
    np.testing.assert_array_equal(count_by(route, backend, [(x, x) for x, _ in slabs]), naive.counts(a))


@pytest.mark.parametrize("route", ROUTES)
def test_counts_pass_the_range_of_16_bits(backend, route):
    packed = backend.pack_rows(np.repeat(np.array([[0], [1]], np.uint8), 70_001, axis=1), 2)
    assert count_by(route, backend, [(packed, packed)]).tolist() == [[70_001, 0], [0, 70_001]]


@pytest.mark.parametrize("n_bits", [8, 16])
def test_labels_that_differ_in_any_one_bit_disagree(backend, n_bits):
    values = np.array([0, 2**n_bits - 1, *(1 << np.arange(n_bits))], label_dtype(2**n_bits))
    labels = np.random.default_rng(0).choice(values, (70, 101))
    packed = backend.pack_rows(labels, 2**n_bits)
    np.testing.assert_array_equal(backend.count([(packed, packed)]), naive.counts(labels))


@pytest.mark.parametrize(("n_concepts", "n_classes"), [(3, 1), (7, 2), (301, 10), (11, 300), (2, 2700)])
@pytest.mark.parametrize("device_memory", [None, 60_000])
def test_labels_are_the_first_argmax(backend, n_concepts, n_classes, device_memory):
    backend = backend._copy(_limit=device_memory)
    rng = np.random.default_rng(0)  # small integers: the arithmetic is exact and ties abound
    slopes = rng.integers(-3, 4, (n_concepts, n_classes - 1, 5)).astype(np.float32)
    offsets = rng.integers(-3, 4, (n_concepts, n_classes)).astype(np.float32)
    points = rng.integers(-3, 4, (53, 5)).astype(np.float32)
    scores = np.pad(slopes, ((0, 0), (1, 0), (0, 0))) @ points.T + offsets[:, :, None]
    found = backend.label(slopes, offsets, iter([backend.pack_points(points[:40]), points[40:40], points[40:]]))
    assert found.dtype == label_dtype(n_classes)
    np.testing.assert_array_equal(found, scores.argmax(axis=1))


def test_upper_tiles_multiply_as_the_whole_matrix(backend):
    counts = naive.counts(random_labels(0, (300, 20), 3)).astype(np.uint16)
    vectors = np.random.default_rng(0).normal(size=(300, 5)).astype(np.float32)
    tiles = [Tile(i, j, counts[i : i + 170, j : j + 170]) for i, j in [(0, 0), (0, 170), (170, 170)]]
    tiles[1] = tiles[1]._replace(values=backend.put(tiles[1].values))
    np.testing.assert_allclose(backend.multiply_tiles(tiles, vectors), counts @ vectors.astype(float), atol=1e-3)


@pytest.mark.parametrize("device_memory", [None, 400_000])
def test_gaussian_tiles_multiply_as_the_whole_kernel(backend, device_memory):
    check_gaussian_tiles(backend._copy(_limit=device_memory))


@pytest.mark.parametrize("n_classes", CLASSES)
@few_examples
@given(n=st.integers(1, 290), m=st.integers(1, 170), width=st.integers(1, 70), seed=st.integers(0, 99))
def test_implicit_product_equals_the_dense_one(backend, n_classes, n, m, width, seed):
    labels = random_labels(seed, (n, m), n_classes)
    vectors = np.random.default_rng(seed).normal(size=(n, width)).astype(np.float32)
    stripes = (
        backend.pack_stripe((stripe[r : r + 37] for r in range(0, n, 37)), stripe.shape, n_classes)
        for stripe in (labels[:, s : s + 141] for s in range(0, m, 141))
    )
    expected = naive.counts(labels) @ vectors.astype(float)
    np.testing.assert_allclose(backend.multiply_stripes(stripes, vectors), expected, atol=2e-6 * abs(expected).max())


@pytest.mark.parametrize("n_classes", CLASSES)
@few_examples
@given(n=st.integers(1, 90), m=st.integers(1, 170), width=st.integers(1, 70), seed=st.integers(0, 99))
def test_a_stripe_gives_back_its_labels_and_their_sums_by_class(backend, n_classes, n, m, width, seed):
    rng, labels = np.random.default_rng(seed), random_labels(seed, (n, m), n_classes)
    stripes = [backend.pack_stripe([part], part.shape, n_classes) for part in (labels, labels[:, :3])]
    rows, columns = (np.unique(rng.integers(size, size=size)) for size in (n, m))
    for stripe in stripes[0], backend.to_host(stripes[0]):
        np.testing.assert_array_equal(backend.unpack_stripe(stripe, rows, columns), labels[np.ix_(rows, columns)])
    with pytest.raises(ValueError, match="outside"):
        backend.unpack_stripe(stripes[0], rows + n, columns)

    vectors, weights = rng.normal(size=(n, width)).astype(np.float32), rng.random(width)
    expected = naive.sum_by_class(np.hstack([labels, labels[:, :3]]), vectors, weights)
    np.testing.assert_allclose(backend.sum_by_class(iter(stripes), vectors, weights), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("shape", [(200_000, 3), (3, 20_000)])
def test_long_sums_keep_their_precision(backend, shape):
    vectors = np.full((shape[0], 1), 0.1, np.float32)
    stripe = backend.pack_stripe([np.zeros(shape, np.uint8)], shape, 12)
    tolerance = 5e-5 if shape[0] > shape[1] else 2e-6
    np.testing.assert_allclose(backend.multiply_stripes([stripe], vectors), 0.1 * np.prod(shape), rtol=tolerance)


def test_threads_share_a_backend_and_get_the_same_bits(backend):
    labels = random_labels(0, (150, 90), 10)
    vectors = np.random.default_rng(0).normal(size=(150, 7)).astype(np.float32)

    def both(_):
        slabs = (backend.pack_rows(slab, 10) for slab in np.hsplit(labels, 3))
        stripes = (backend.pack_stripe([stripe], stripe.shape, 10) for stripe in np.hsplit(labels, 3))
        return backend.count((x, x) for x in slabs), backend.multiply_stripes(stripes, vectors)

    _, alone = both(None)
    with ThreadPoolExecutor(4) as pool:
        for counts, product in pool.map(both, range(8)):
            np.testing.assert_array_equal(counts, naive.counts(labels))
            np.testing.assert_array_equal(product, alone)


def test_input_that_a_kernel_would_misread_is_refused(backend):
    labels = np.full((2, 3), 9, np.uint8)
    packed, stripe = backend.pack_rows(labels, 10), backend.pack_stripe([labels], (2, 3), 10)
    slopes, offsets = np.zeros((2, 1, 3), np.float32), np.zeros((2, 2), np.float32)
    for message, call in {
        "label 9 among 9": lambda: backend.pack_rows(labels, 9),
        "label 9 among 5": lambda: backend.pack_stripe([labels], (2, 3), 5),
        "found int64": lambda: backend.pack_rows(labels.astype(np.int64), 10),
        "cannot count": lambda: backend.count([(packed, backend.pack_rows(labels[:, :2], 10))]),
        "at row 2 do not fit": lambda: backend.pack_stripe([labels, labels], (3, 3), 10),
        "expected 3 rows": lambda: backend.pack_stripe([labels], (3, 3), 10),
        "cannot multiply": lambda: backend.multiply_stripes([stripe], np.ones((3, 1), np.float32)),
        "offsets do not fit": lambda: backend.label(slopes, offsets[:1], []),
        "expected float32 points": lambda: backend.label(slopes, offsets, [np.zeros((4, 3))]),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("n_classes", [2, 10, 300])
def test_blocks_that_are_kept_on_the_host_give_the_same_bits(backend, n_classes):
    labels = random_labels(0, (50, 37), n_classes)
    vectors = np.random.default_rng(0).normal(size=(50, 3)).astype(np.float32)
    rows, stripe = backend.pack_rows(labels, n_classes), backend.pack_stripe([labels], labels.shape, n_classes)
    kept_rows, kept_stripe = backend.to_host(rows), backend.to_host(stripe)
    assert type(kept_stripe.data) is np.ndarray and kept_stripe.nbytes == stripe.nbytes
    np.testing.assert_array_equal(backend.count([(kept_rows, rows)]), naive.counts(labels))
    np.testing.assert_array_equal(*(backend.multiply_stripes([x], vectors) for x in (stripe, kept_stripe)))


@pytest.mark.parametrize("kind", ON_A_GPU, indirect=True)
def test_a_full_size_tile_is_exact_by_every_route(backend):
    """cuBLAS picks other kernels at this size than in the self-test."""
    a, b = random_labels(0, (4096, 8192), 10), random_labels(1, (4001, 8192), 10)
    slabs = [(backend.pack_rows(a, 10), backend.pack_rows(b, 10))] * 2
    counts = backend.count(slabs)
    np.testing.assert_array_equal(counts[::97], 2 * naive.counts(a[::97], b))
    for route in ROUTES:
        np.testing.assert_array_equal(count_by(route, backend, slabs), counts)


@pytest.mark.parametrize("kind", ON_A_GPU, indirect=True)
def test_a_stripe_of_more_than_2_to_the_32_codes(backend):
    if backend.usable_bytes() < 12 << 30:
        pytest.skip("needs 12 GiB on the device")
    piece, repeats = random_labels(0, (1024, 4100), 17), 1024
    stripe = backend.pack_stripe([piece] * repeats, (1024 * repeats, 4100), 17)
    product = backend.multiply_stripes([stripe], np.ones((stripe.n_rows, 1), np.float32))
    expected = np.tile(repeats * naive.counts(piece).sum(axis=1), repeats)
    np.testing.assert_allclose(product[:, 0], expected, rtol=1e-6)


@pytest.mark.gpu
def test_cupy_running_out_of_memory_shrinks_the_slab(monkeypatch):
    device = real_device()
    backend, pool = CudaBackend(device=device), device.xp.get_default_memory_pool()
    labels = random_labels(0, (512, 8192), 10)  # 40 MiB as one-hot
    packed = backend.pack_rows(labels, 10)
    backend.release()
    monkeypatch.setattr(device, "memory", lambda: (0, 1 << 40))
    limit = pool.get_limit()
    pool.set_limit(size=pool.total_bytes() + (8 << 20))
    try:
        np.testing.assert_array_equal(backend.count([(packed, packed)])[:9], naive.counts(labels[:9], labels))
    finally:
        pool.set_limit(size=limit)
