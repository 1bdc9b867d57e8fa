"""Times a backend's three main kernels, each beside a bare matrix product of torch's on the same device.

Our times are of whole calls on inputs that the device holds, so they include fetching the result. A ceiling leaves its
result on the device.
"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from concap_scale.kernels import Backend
from concap_scale.planning.calibration import quickest_seconds
from concap_scale.spectrum.krylov import WIDTH
from concap_scale.torch_settings import full_precision

CLASSES, FEATURES = 10, 784


class Sizes(NamedTuple):
    """The blocks of a run on 60,000 images."""

    concepts: int = 1024
    tile: int = 4096
    slab: int = 8192
    stripe: tuple[int, int] = (60_000, 1024)
    blocks: int = 7  # in one call


def measure_backend(backend: Backend, device: str, sizes: Sizes | None = None) -> list[dict[str, Any]]:
    """Return for each kernel its seconds, and those of its ceiling, which are None if the device lacks that product."""
    n_concepts, tile, slab, stripe, n_blocks = sizes or Sizes()
    rng = np.random.default_rng(0)

    def ceiling(multiply: Callable[..., torch.Tensor], dtype: torch.dtype, n: int, k: int, m: int) -> float | None:
        left, right = (torch.randint(2, (rows, k), device=device).to(dtype) for rows in (n, m))

        def work() -> None:
            for _ in range(n_blocks):
                product = multiply(left, right.T)
            product[0, 0].item()  # This waits for the device.

        with full_precision, contextlib.suppress(RuntimeError):
            return quickest_seconds(work)
        return None

    slopes = rng.standard_normal((n_concepts, CLASSES - 1, FEATURES), np.float32)
    offsets = rng.standard_normal((n_concepts, CLASSES), np.float32)
    points = [backend.pack_points(rng.standard_normal((slab, FEATURES), np.float32))] * n_blocks
    left, right = (backend.pack_rows(rng.integers(CLASSES, size=(tile, slab), dtype=np.uint8), CLASSES) for _ in "ab")
    stripes = [backend.pack_stripe([rng.integers(CLASSES, size=stripe, dtype=np.uint8)], stripe, CLASSES)] * n_blocks
    vectors = rng.standard_normal((stripe[0], WIDTH), np.float32)
    found = {
        "labels": (
            quickest_seconds(lambda: backend.label(slopes, offsets, points)),
            ceiling(torch.mm, torch.float32, n_concepts * (CLASSES - 1), FEATURES, slab),
        ),
        "tiles": (
            quickest_seconds(lambda: backend.count([(left, right)] * n_blocks)),
            ceiling(torch._int_mm, torch.int8, tile, slab * CLASSES, tile),
        ),
        "implicit": (
            quickest_seconds(lambda: backend.multiply_stripes(stripes, vectors)),
            ceiling(torch.mm, torch.float32, *stripe, WIDTH),
        ),
    }
    return [
        {"kernel": name, "seconds": ours, "ceiling_seconds": bare, "share_of_ceiling": bare and bare / ours}
        for name, (ours, bare) in found.items()
    ]
