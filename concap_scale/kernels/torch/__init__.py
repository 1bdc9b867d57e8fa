"""The torch backend: the same device-neutral lines run on a GPU and on the CPU, and need no compiler."""

from concap_scale.kernels.torch.backend import TorchBackend

__all__ = ["TorchBackend"]
