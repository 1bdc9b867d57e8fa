"""Each CuPy kernel beside its ceiling and beside the torch backend, on one GPU.

Our times are of whole backend calls on device-resident inputs, so they include fetching the result. The
ceilings leave theirs on the device.
"""

import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from concap_scale.errors import InputError
from concap_scale.kernels import label_dtype
from concap_scale.kernels.cuda import MANY_CLASSES, ROUTES, CudaBackend, add_int8_product
from concap_scale.kernels.cuda.device import CupyDevice, Device
from concap_scale.kernels.torch import TorchBackend

TILE_TARGET = 0.6  # of cuBLAS's int8 rate, on an H100


@dataclass(frozen=True)
class Sizes:
    """Those of a 60,000-point run on 28 x 28 images, in multiples of 16."""

    n_classes: int = 10
    n_features: int = 784
    n_concepts: int = 1024
    tile_rows: int = 4096
    slab_points: int = 8192
    n_slabs: int = 7
    stripe_rows: int = 60_000
    stripe_points: int = 1024
    n_stripes: int = 16
    width: int = 64
    eigen_rows: int = 8000
    repeats: int = 5


def measure(sizes: Sizes | None = None, device: Device | None = None, torch_device: str = "cuda") -> dict[str, Any]:
    """The figures, or `{"skipped": reason}` where there is no GPU."""
    try:
        bench = _Bench(sizes or Sizes(), device or CupyDevice(), TorchBackend(torch_device))
    except InputError as error:
        return {"skipped": str(error)}
    figures: dict[str, Any] = {"device": bench.cuda.describe(), "sizes": asdict(bench.sizes)}
    for part in bench.tiles, bench.routes, bench.labelling, bench.implicit, bench.against_torch, bench.eigvalsh:
        figures[part.__name__] = part()
        bench.cuda.release()
    return figures


class _Bench:
    def __init__(self, sizes: Sizes, device: Device, torch: TorchBackend) -> None:
        self.torch = torch
        self.sizes, self.device, self.cuda = sizes, device, CudaBackend(device=device)
        self.rng = np.random.default_rng(0)
        self.exact = {check.name for check in self.cuda.checks if check.passed}

    def seconds(self, work: Callable[[], object]) -> float:
        """The best of several runs, after one that warms up."""
        marker, times = self.device.xp.zeros((1,), np.int32), []
        for _ in range(1 + self.sizes.repeats):
            start = time.perf_counter()
            work()
            self.device.download(marker)  # waits for the queue
            times.append(time.perf_counter() - start)
        return min(times[1:])

    def labels(self, shape: tuple[int, int], n_classes: int) -> np.ndarray:
        return self.rng.integers(0, n_classes, shape, label_dtype(n_classes))

    def normal(self, *shape: int) -> np.ndarray:
        return self.rng.standard_normal(shape, np.float32)

    def slabs(self, n_classes: int) -> list[Any]:
        shape = self.sizes.tile_rows, self.sizes.slab_points
        pair = tuple(self.cuda.pack_rows(self.labels(shape, n_classes), n_classes) for _ in range(2))
        return [pair] * self.sizes.n_slabs

    def tiles(self) -> dict[str, Any]:
        """An off-diagonal tile, beside bare int8 products of one-hot operands that are already made."""
        s, slabs = self.sizes, self.slabs(self.sizes.n_classes)
        tera_ops = 2e-12 * s.tile_rows**2 * s.slab_points * s.n_classes * s.n_slabs
        ours, plain = tera_ops / self.seconds(lambda: self.cuda.count(slabs)), None
        if "count int8" in self.exact:
            rows = np.eye(s.n_classes, dtype=np.int8)
            hot = (rows[self.labels((s.tile_rows, s.slab_points), s.n_classes)] for _ in range(2))
            left, right = (self.cuda.put(side.reshape(s.tile_rows, -1)) for side in hot)
            work, counts = self.cuda._workspace(), self.device.xp.zeros((s.tile_rows, s.tile_rows), np.int32)

            def multiply() -> None:
                for _ in slabs:
                    add_int8_product(work, counts, left, right)

            plain = tera_ops / self.seconds(multiply)
        share = plain and ours / plain
        return {"tera_ops": ours, "cublas_tera_ops": plain, "share_of_cublas": share, "target": TILE_TARGET}

    def routes(self) -> dict[str, Any]:
        """Seconds per tile by each exact route, also at the number of classes where `compare` takes over."""

        def by(name: str, slabs: list[Any]) -> float:
            return self.seconds(lambda: self.cuda.counting_by(name).count(slabs))

        names = [name for name in ROUTES if f"count {name}" in self.exact]
        slabs = {n_classes: self.slabs(n_classes) for n_classes in (self.sizes.n_classes, MANY_CLASSES)}
        return {f"{n} classes": {name: by(name, slabs[n]) for name in names} for n in slabs}

    def labelling(self) -> dict[str, Any]:
        """Beside torch's float32 matmul of the same operands, with no argmax."""
        import torch

        s = self.sizes
        slopes = self.normal(s.n_concepts, s.n_classes - 1, s.n_features)
        offsets, points = self.normal(s.n_concepts, s.n_classes), self.normal(s.slab_points, s.n_features)
        blocks = [self.cuda.put(points)] * s.n_slabs
        tera_flops = 2e-12 * slopes.size * s.slab_points * s.n_slabs
        ours, theirs = tera_flops / self.seconds(lambda: self.cuda.label(slopes, offsets, blocks)), None
        if torch.cuda.is_available():
            left, right = (torch.from_numpy(x).cuda() for x in (slopes.reshape(-1, s.n_features), points))

            def multiply() -> None:
                for _ in blocks:
                    torch.matmul(left, right.T)  # TF32 is off for matmul by default
                torch.cuda.synchronize()

            theirs = tera_flops / self.seconds(multiply)
        return {"tera_flops": ours, "torch_tera_flops": theirs, "share_of_torch": theirs and ours / theirs}

    def implicit(self) -> dict[str, Any]:
        """Beside a float32 product with a matrix of as many entries as there are labels."""
        s = self.sizes
        shape, n_points = (s.stripe_rows, s.stripe_points), s.stripe_points * s.n_stripes
        stripes = [
            self.cuda.pack_stripe([self.labels(shape, s.n_classes)], shape, s.n_classes) for _ in range(s.n_stripes)
        ]
        vectors = self.normal(s.stripe_rows, s.width)
        ours = self.seconds(lambda: self.cuda.multiply_stripes(stripes, vectors))
        matrix, block = self.cuda.put(self.normal(*shape)), self.cuda.put(self.normal(shape[1], s.width))
        dense = self.seconds(lambda: [matrix @ block for _ in stripes])
        rate = s.stripe_rows * n_points / ours
        return {"seconds": ours, "dense_seconds": dense, "times_dense": ours / dense, "labels_per_second": rate}

    def against_torch(self) -> dict[str, Any]:
        """Seconds for the same call on both backends. The inputs are small integers, so the answers must be equal."""
        s, n_classes = self.sizes, self.sizes.n_classes
        shapes = (s.n_concepts, n_classes - 1, s.n_features), (s.n_concepts, n_classes), (s.slab_points, s.n_features)
        slopes, offsets, points, vectors = (
            self.rng.integers(-1, 2, shape).astype(np.float32) for shape in (*shapes, (s.stripe_rows, s.width))
        )
        slab, stripe = (
            self.labels(x, n_classes) for x in [(s.tile_rows, s.slab_points), (s.stripe_rows, s.stripe_points)]
        )

        def calls(backend: Any) -> dict[str, Callable[[], np.ndarray]]:
            block, rows = backend.pack_points(points), backend.pack_rows(slab, n_classes)
            packed = backend.pack_stripe([stripe], stripe.shape, n_classes)
            return {
                "label": lambda: backend.label(slopes, offsets, [block]),
                "count": lambda: backend.count([(rows, rows)]),
                "implicit": lambda: backend.multiply_stripes([packed], vectors),
            }

        cupy, torch = calls(self.cuda), calls(self.torch)
        for name in cupy:
            np.testing.assert_array_equal(cupy[name](), torch[name](), f"CuPy and torch disagree at {name}")
        return {name: {"cupy": self.seconds(cupy[name]), "torch": self.seconds(torch[name])} for name in cupy}

    def eigvalsh(self) -> dict[str, Any]:
        """cuSOLVER on a float64 similarity matrix: what the exact solver would cost on the device."""
        packed = self.cuda.pack_rows(self.labels((self.sizes.eigen_rows, self.sizes.slab_points), 10), 10)
        counts = self.cuda.count([(packed, packed)])
        matrix = self.cuda.put(counts / np.trace(counts))
        return {"seconds": self.seconds(lambda: self.device.xp.linalg.eigvalsh(matrix))}
