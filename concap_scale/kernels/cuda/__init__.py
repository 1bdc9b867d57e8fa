"""The CUDA backend: cuBLAS for matrix products, small NVRTC kernels for the rest. It imports without CuPy."""

from concap_scale.kernels.cuda.backend import CudaBackend
from concap_scale.kernels.cuda.selftest import Check, SelfTestError

__all__ = ["Check", "CudaBackend", "SelfTestError"]
