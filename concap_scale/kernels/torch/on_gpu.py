"""The torch backend on a GPU, and its costs. The assumed speeds are projected from the memory traffic on an H100."""

import dataclasses
import functools

from concap_scale.kernels import cuda
from concap_scale.kernels.torch import implicit
from concap_scale.kernels.torch.backend import TorchBackend

create = functools.partial(TorchBackend, "cuda")

COSTS = dataclasses.replace(
    cuda.COSTS,
    flop=1 / 30e12,
    count=lambda n_classes: 2 * min(n_classes, 512) / 500e12,
    implicit=lambda n_concepts, n_classes: 3e-10,
    labels_per_code=implicit.points_per_code,
)
