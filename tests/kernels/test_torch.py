"""What the torch backend does when memory runs out or precision is lowered. test_device_backends.py has its answers."""

import functools

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from concap_scale.errors import ConcapError, InputError
from concap_scale.kernels.torch import TorchBackend
from concap_scale.kernels.torch.device import TorchDevice
from tests.kernels.test_cuda_faults import JOBS


@pytest.fixture(scope="module")
def backend():
    return TorchBackend("cpu")


class RunningOut(TorchDispatchMode):
    """The operations that allocate fail, as on a full GPU, when their number is among `failing`."""

    def __init__(self, failing=()):
        super().__init__()
        self.failing, self.allocations = failing, 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if not any(result.alias_info for result in operation._schema.returns):
            self.allocations += 1
            if self.allocations in self.failing:
                raise torch.OutOfMemoryError("CUDA out of memory")
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize("job", JOBS)
def test_any_one_allocation_may_fail_and_a_full_device_is_one_clear_error(backend, job):
    with RunningOut() as counted:
        job(backend)
    assert counted.allocations > 5
    for number in range(1, counted.allocations + 1):
        with RunningOut({number}):
            np.testing.assert_array_equal(*job(backend))
    with RunningOut(range(2, 10**6)), pytest.raises(ConcapError, match=r"no room for .*--device-memory"):
        job(backend)


def test_products_are_in_full_precision_whatever_the_caller_set(backend, request):
    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            if operation is torch.ops.aten.mm.default:
                seen.add(torch.backends.cuda.matmul.fp32_precision)
            return operation(*args, **kwargs or {})

    seen = set()
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(functools.partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    with Watching():
        for job in JOBS[1:]:  # counts are of zeros and ones, which any precision holds
            job(backend)
    assert seen == {"ieee"} and torch.backends.cuda.matmul.fp32_precision == "tf32"


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_without_a_gpu_it_is_refused_and_copies_do_without_pinned_memory():
    with pytest.raises(InputError, match=r"PyTorch .* cannot use the GPU"):
        TorchBackend("cuda")
    device = TorchDevice("cpu")
    device.is_gpu = True  # so it asks for pinned memory, and there is none
    assert device.download(device.upload(np.arange(3))).tolist() == [0, 1, 2]
