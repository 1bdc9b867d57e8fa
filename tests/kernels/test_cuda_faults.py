"""What the CUDA backend does when memory runs out, a kernel is wrong, or there is no GPU."""

import os
import pickle
import subprocess
import sys
import types

import numpy as np
import pytest

from concap_scale.errors import ConcapError, ConcapWarning, InputError
from concap_scale.kernels import ScaledRows, Tile
from concap_scale.kernels.cuda import CudaBackend
from concap_scale.kernels.cuda.device import CupyDevice
from concap_scale.kernels.selftest import SelfTestError
from concap_scale.stages.jobs import device_cache_bytes
from testkit import naive
from testkit.cuda_emulator import EmulatedDevice, kernels, plain

GIB = 1 << 30
rng = np.random.default_rng(0)  # small integers throughout, so that every answer is exact
LABELS = rng.integers(0, 10, (45, 402)).astype(np.uint8)
COUNTS = naive.counts(LABELS)
VECTORS = rng.integers(-3, 4, (45, 3)).astype(np.float32)
SLOPES, OFFSETS, POINTS = (rng.integers(-3, 4, s).astype(np.float32) for s in [(40, 9, 5), (40, 10), (300, 5)])
MATRIX = naive.counts(rng.integers(0, 3, (400, 9))).astype(np.uint16)
TALL = rng.integers(-3, 4, (400, 3)).astype(np.float32)


# Each job hands over iterators, which cannot be drawn on twice, and returns its answer and the right one.
def count(cuda):
    slabs = ((cuda.pack_rows(x, 10), cuda.pack_rows(x[:20], 10)) for x in np.hsplit(LABELS, 2))
    return cuda.count(slabs), COUNTS[:, :20]


def label(cuda):
    scores = np.pad(SLOPES, ((0, 0), (1, 0), (0, 0))) @ POINTS.T + OFFSETS[:, :, None]
    return cuda.label(SLOPES, OFFSETS, iter(np.split(POINTS, 2))), scores.argmax(axis=1)


def tiles(cuda):
    blocks = (Tile(i, j, MATRIX[i : i + 200, j : j + 200]) for i, j in [(0, 0), (0, 200), (200, 200)])
    return cuda.multiply_tiles(blocks, TALL), MATRIX @ TALL


def stripes(cuda):
    packed = (cuda.pack_stripe(iter(np.split(x, 3)), x.shape, 10) for x in np.hsplit(LABELS[:, :42], 2))
    return cuda.multiply_stripes(packed, VECTORS), naive.counts(LABELS[:, :42]) @ VECTORS


def gaussian(cuda):
    """Rows are equal or far apart, so the kernel is 1 or 0."""
    rows = 16 * TALL[:, :2]
    first, second = ScaledRows(0, rows[:200]), ScaledRows(200, rows[200:])
    product = cuda.multiply_gaussian(iter([(first, first), (first, second), (second, second)]), TALL)
    return product.round(9), naive.gaussian_kernel(rows).round(9) @ TALL


JOBS = [count, label, tiles, stripes, gaussian]


class NoInt8(EmulatedDevice):
    def gemm_ex(self, *args):
        raise RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED")


class Overwriting(EmulatedDevice):
    """Its int8 product takes beta for 0."""

    def gemm_ex(self, *args):
        zero = np.zeros(1, np.int32)
        super().gemm_ex(*args[:12], zero.ctypes.data, *args[13:])


class CoarseHalves(NoInt8):
    def matmul(self, a, b):
        product = super().matmul(a, b)
        return (product.view(np.uint16) & 0xFFFE).view(np.float16) if a.dtype == np.float16 else product


class Tf32(EmulatedDevice):
    def matmul(self, a, b):
        if a.dtype == np.float32:
            a, b = ((x.view(np.uint32) & 0xFFFFE000).view(np.float32) for x in (a, b))
        return super().matmul(a, b)


class WrongKernel(EmulatedDevice):
    """One kernel, for one type of label, leaves the start of its result unwritten."""

    def __init__(self, kernel, label_type):
        super().__init__()
        self.broken = kernel, label_type

    def launch(self, kernel, label_type, grid, block, *args):
        before = [(plain(x), plain(x).copy()) for x in args if isinstance(x, np.ndarray)]
        super().launch(kernel, label_type, grid, block, *args)
        for array, old in before if (kernel, label_type) == self.broken else []:
            array.reshape(-1)[:256] = old.reshape(-1)[:256]


def stepped_down(device):
    with pytest.warns(ConcapWarning, match="stepped down"):
        return CudaBackend(device=device)


@pytest.mark.parametrize(
    ("kind", "route", "reason"),
    [
        (NoInt8, "float16", "count int8 (RuntimeError: CUBLAS_STATUS_NOT_SUPPORTED)"),
        (Overwriting, "float16", "count int8 (95 of 95 wrong at 3 classes"),
        (CoarseHalves, "float32", "and count float16 ("),
    ],
)
def test_a_failed_route_steps_down_and_says_why(kind, route, reason):
    cuda = stepped_down(kind())
    assert f"counting by {route}" in cuda.describe() and reason in cuda.describe()
    np.testing.assert_array_equal(*count(cuda))


@pytest.mark.parametrize("label_type", [np.dtype(np.uint8), np.dtype(np.uint16)])
@pytest.mark.parametrize("kernel", kernels(np.dtype(np.uint8)))
def test_the_self_test_notices_any_wrong_kernel(kernel, label_type):
    device = WrongKernel(kernel, label_type)
    if kernel in ("one_hot", "compare"):
        cuda = stepped_down(device)
        checks = cuda.checks
        device.launched.clear()
        for n_classes in 10, 200:
            packed = cuda.pack_rows(LABELS, n_classes)
            np.testing.assert_array_equal(cuda.count([(packed, packed)]), COUNTS)
        assert kernel not in device.launched
    else:
        with pytest.raises(SelfTestError, match="no exact route left") as caught:
            CudaBackend(device=device)
        checks = pickle.loads(pickle.dumps(caught.value)).checks  # as it comes back from a worker
    name = {"one_hot": "count int8", "compare": "count compare", "keep_best": "label"}.get(kernel, "stripes")
    assert [check.name for check in checks if not check.passed] == [name]


def test_tf32_is_refused():
    with pytest.raises(SelfTestError) as caught:
        CudaBackend(device=Tf32())
    assert [check.name for check in caught.value.checks if not check.passed] == ["label", "tiles"]


def test_no_exact_count_is_an_error():
    class NoCounts(CoarseHalves):
        def __init__(self):
            super().__init__()
            self.xp.arange = lambda n: self.copy(np.arange(n) + 1)

    with pytest.raises(SelfTestError, match=r"no exact route left: count int8 .* count float16 .* count float32"):
        CudaBackend(device=NoCounts())


@pytest.mark.filterwarnings("ignore::concap_scale.errors.ConcapWarning")
@pytest.mark.parametrize(("kind", "job"), [*((EmulatedDevice, job) for job in JOBS), (NoInt8, count)])
def test_any_one_allocation_may_fail(kind, job):
    device = kind()
    cuda = CudaBackend(device=device)
    start = device.allocations
    job(cuda)
    n_allocations = device.allocations - start
    for number in range(1, n_allocations + 1):
        device.fail_at = device.allocations + number
        np.testing.assert_array_equal(*job(cuda))
    assert device.refusals == n_allocations > 5 and device.used == 0


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("limit", ["device_memory", "free", "taken unseen"])
def test_slabs_fit_the_memory(job, limit):
    device, size = EmulatedDevice(), 500_000 if job is stripes else 160_000
    cuda = CudaBackend(size if limit == "device_memory" else None, device=device)
    if limit == "free":
        device.capacity = size
    elif limit == "taken unseen":
        device.hidden = device.capacity - size
    device.peak = 0
    np.testing.assert_array_equal(*job(cuda))
    assert device.peak <= size and device.used == 0
    assert (device.refusals > 0) == (limit == "taken unseen")


@pytest.mark.parametrize("job", JOBS)
def test_a_full_device_is_one_clear_error(job):
    device = EmulatedDevice()
    cuda = CudaBackend(device=device)
    device.capacity = 20_000 if job in (count, stripes) else 1000
    with pytest.raises(ConcapError, match=r"no room for .*--device-memory"):
        job(cuda)
    assert device.releases == 1


@pytest.mark.parametrize("job", JOBS)
def test_only_the_result_waits_for_the_device(job):
    class Logging(EmulatedDevice):
        def upload(self, array):
            self.launched.append("upload")
            return super().upload(array)

        def download(self, array):
            self.launched.append("download")
            return super().download(array)

    device = Logging()
    cuda = CudaBackend(device=device)
    device.launched.clear()
    job(cuda)
    assert device.launched[device.launched.index("download") :] == ["download"]


@pytest.mark.parametrize(("capacity", "limit", "cache"), [(80, None, 62), (80, 40, 28), (20, 40, 11), (4, None, 0)])
def test_the_cache_leaves_working_room(capacity, limit, cache):
    cuda = CudaBackend(limit and limit * GIB, device=EmulatedDevice(capacity * GIB))
    kept = cuda.put(LABELS)
    assert kept.nbytes and device_cache_bytes(cuda.usable_bytes(), held=4 * GIB) == cache * GIB


def test_slabs_keep_their_size_when_other_tasks_have_taken_the_limit():
    device = EmulatedDevice(16 * GIB)
    cuda, labels, launches = CudaBackend(4 << 20, device=device), np.zeros((2048, 64), np.uint8), []
    for of_others in 0, 5 << 20:
        held = device.empty((of_others,), np.uint8)
        device.launched.clear()
        cuda.pack_stripe([labels], labels.shape, 10)
        launches.append(len(device.launched))
    assert held.nbytes and launches == [1, 1]


def test_a_download_goes_on_without_pinned_memory(monkeypatch):
    cupyx = pytest.importorskip("cupyx")

    def refuse(*_):
        raise RuntimeError("cudaErrorMemoryAllocation: out of memory")

    monkeypatch.setattr(cupyx, "empty_pinned", refuse)
    on_device = types.SimpleNamespace(nbytes=8, shape=(2,), dtype=np.int32, get=lambda out: out or "pageable")
    assert CupyDevice.download(None, on_device) == "pageable"


def test_without_cupy_it_imports_and_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(InputError, match="`concap doctor` for the command that installs it"):
        CudaBackend()


def test_without_a_device_cupy_is_refused_and_tf32_is_off():
    pytest.importorskip("cupy")
    script = """
import sys
from concap_scale.errors import ConcapError
from concap_scale.kernels import cuda, get_backend
assert "cupy" not in sys.modules
try:
    get_backend("cuda")
except ConcapError as error:
    print(type(error).__name__, error)
from cupy._core import _routines_linalg as linalg
assert linalg.get_compute_type("float32") == linalg.COMPUTE_TYPE_DEFAULT
"""
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "CUPY_TF32": "1"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output.startswith("InputError CuPy found no usable CUDA device")
