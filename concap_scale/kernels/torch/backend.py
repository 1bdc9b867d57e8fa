"""The Backend protocol in plain torch."""

from typing import cast

from torch import Tensor

from concap_scale.kernels.backend import Array, label_dtype
from concap_scale.kernels.device_backend import DeviceBackend
from concap_scale.kernels.torch import counting, implicit
from concap_scale.kernels.torch.device import TorchDevice, TorchWorkspace
from concap_scale.torch_settings import follow_thread_limit

CPU_ROOM = 32 << 20  # for a slab's temporary arrays on the CPU, where a larger slab is no faster


class TorchBackend(DeviceBackend[TorchWorkspace]):
    """On `device`, "cpu" or "cuda". It tests itself when it is made, as `CudaBackend` does."""

    workspace_type = TorchWorkspace
    routes = counting.ROUTES
    one_hot_routes: tuple[str, ...] = "int8", "float16", "float32"
    many_classes = counting.MANY_CLASSES
    slab_multiples = counting.ROW_MULTIPLE, counting.POINT_MULTIPLE

    _points_per_code = staticmethod(implicit.points_per_code)
    _padded_rows = staticmethod(implicit.padded_rows)
    _encode = staticmethod(implicit.encode)
    _multiply_codes = staticmethod(implicit.multiply)

    def __init__(self, device: str = "cpu", device_memory: int | None = None) -> None:
        memory = TorchDevice(device)
        self._on_cpu = not memory.is_gpu
        if self._on_cpu:  # most processors are many times slower at int8 and float16 products
            self.one_hot_routes, self.max_room, device_memory = ("float32",), CPU_ROOM, None
        super().__init__(memory, device_memory)

    def cache_bytes(self, host_bytes: int) -> int:
        return host_bytes if self._on_cpu else super().cache_bytes(host_bytes)

    def _workspace(self) -> TorchWorkspace:
        follow_thread_limit()
        return super()._workspace()

    @staticmethod
    def _label_block(work: TorchWorkspace, rows: Array, offsets: Array, points: Array) -> Tensor:
        (n_concepts, n_classes), (n_points, n_features) = offsets.shape, points.shape
        n_slopes = n_classes - 1
        labels = work.zeros("a block of labels", (n_concepts, n_points), label_dtype(n_classes))

        def step(start: int, stop: int) -> None:
            with work.full_precision:
                scores = work.device.upload(rows[start * n_slopes : stop * n_slopes]) @ cast(Tensor, points).T
            scores = scores.reshape(stop - start, n_slopes, n_points).add_(offsets[start:stop, 1:, None])
            best, winner = scores.max(dim=1)  # the first of equals, as class 0 is below
            labels[start:stop] = (winner + 1) * (best > offsets[start:stop, :1])

        if n_points and n_slopes:
            work.in_slabs(step, n_concepts, bytes_each=4 * n_slopes * (n_points + n_features) + 32 * n_points)
        return labels
