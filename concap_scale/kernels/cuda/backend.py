"""The Backend protocol on one GPU."""

import threading
import warnings
from collections.abc import Iterable

import numpy as np

from concap_scale.errors import ConcapWarning
from concap_scale.kernels.backend import Array, Packed, Tile
from concap_scale.kernels.cuda import counting, implicit, labelling, selftest, tiled
from concap_scale.kernels.cuda.device import CupyDevice, Device
from concap_scale.kernels.cuda.workspace import Workspace, release

# Never offered for caching, unless it is more than half the device. It holds a slab, torch's model, and for
# each of two threads the vectors, the product and two stripes of a million rows.
RESERVE = 8 << 30


class CudaBackend:
    """Tests its kernels when it is made, and computes only by routes that gave exact answers.

    `device_memory` is the bytes that its arrays should stay within; None is whatever is free.
    """

    def __init__(self, device_memory: int | None = None, *, device: Device | None = None) -> None:
        self._device = device or CupyDevice()
        self._limit = device_memory
        self._lock = threading.RLock()
        self.checks = selftest.run(lambda: Workspace(self._device, self._lock))

        failed = {check.name: f"{check.name} ({check.detail})" for check in self.checks if not check.passed}
        exact = [name for name in counting.FOR_MANY if selftest.count_check(name) not in failed]
        for_few = [name for name in counting.FOR_FEW if name in exact]
        if not for_few or failed.keys() - map(selftest.count_check, counting.ROUTES):
            error = selftest.SelfTestError(
                f"{self._device.name} failed the self-test, with no exact route left: "
                f"{'; '.join(failed.values())}. Run `concap doctor` on this node, or use --device cpu."
            )
            error.checks = self.checks
            raise error
        self._few, self._many = for_few[0], exact[0]
        skipped = counting.FOR_FEW[: counting.FOR_FEW.index(self._few)]
        skipped += counting.FOR_MANY[: counting.FOR_MANY.index(self._many)]
        self._steps_down = [failed[selftest.count_check(name)] for name in dict.fromkeys(skipped)]
        if self._steps_down:
            warnings.warn(f"{self.describe()}. Counts stay exact, but take longer.", ConcapWarning, stacklevel=2)

    def describe(self) -> str:
        routes = f"counting by {self._few}, and by {self._many} above {counting.MANY_CLASSES} classes"
        steps = f"; stepped down from {' and '.join(self._steps_down)}" if self._steps_down else ""
        return f"{self._device.name}, {routes}{steps}"

    def cache_bytes(self, host_bytes: int) -> int:
        usable = sum(self._device.memory())  # what is already cached counts, so the answer does not drift
        if self._limit is not None:
            usable = min(usable, self._limit)
        return usable - min(usable // 2, max(RESERVE, usable // 8))

    def release(self) -> None:
        release(self._device)

    def put(self, array: np.ndarray) -> Array:
        return self._workspace().upload(f"a {array.shape} block", array)

    def pack_points(self, points: np.ndarray) -> Array:
        return self.put(points)

    def label(self, slopes: np.ndarray, offsets: np.ndarray, points: Iterable[Array]) -> np.ndarray:
        return labelling.label(self._workspace(), slopes, offsets, points)

    def pack_rows(self, labels: np.ndarray, n_classes: int) -> Packed:
        return counting.pack(self._workspace(), labels, n_classes)

    def count(self, slabs: Iterable[tuple[Packed, Packed]]) -> np.ndarray:
        return counting.count(self._workspace(), slabs, counting.ROUTES[self._few], counting.ROUTES[self._many])

    def multiply_tiles(self, tiles: Iterable[Tile], vectors: np.ndarray) -> np.ndarray:
        return tiled.multiply(self._workspace(), tiles, vectors)

    def pack_stripe(self, pieces: Iterable[np.ndarray], shape: tuple[int, int], n_classes: int) -> Packed:
        return implicit.pack(self._workspace(), pieces, shape, n_classes)

    def multiply_stripes(self, stripes: Iterable[Packed], vectors: np.ndarray) -> np.ndarray:
        return implicit.multiply(self._workspace(), stripes, vectors)

    def _workspace(self) -> Workspace:
        return Workspace(self._device, self._lock, self._limit)
