"""The CUDA backend: cuBLAS for matrix products, small NVRTC kernels for the rest. It imports without CuPy."""

from concap_scale.kernels.costs import MIB, Costs
from concap_scale.kernels.cuda.backend import CudaBackend
from concap_scale.kernels.cuda.implicit import points_per_code
from concap_scale.kernels.selftest import Check, SelfTestError

__all__ = ["Check", "CudaBackend", "SelfTestError"]

create = CudaBackend

# The assumed speeds are those of an H100, at 40 TFLOP/s in float32 and 900 TOP/s in int8.
COSTS = Costs(
    chunk_bytes=128 * MIB,
    activation_bytes=2048 * MIB,
    model_rows=1024,
    batch_rows=1024,
    tile_rows=4096,
    trial_rows=2048,
    flop=1 / 40e12,
    model_flop=1 / 5e12,
    tiled=5e-12,
    codec=1.7e-9,  # measured on a host thread, by the benchmark part `host`
    count=lambda n_classes: 2 * min(n_classes, 128) / 900e12,
    implicit=lambda n_concepts, n_classes: 1e-10,
    start_seconds=10,
    process_bytes=1500 * 10**6,
    device_cache_bytes=40 * 10**9,
    labels_per_code=points_per_code,
)
