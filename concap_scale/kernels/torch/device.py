"""Memory on a torch device, and copies to and from it. Only this file tells a GPU from the CPU."""

import collections
import contextlib
from typing import cast

import numpy as np
import psutil
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from concap_scale.errors import InputError, device_error
from concap_scale.kernels import Array
from concap_scale.kernels.workspace import PINNED_BYTES, UPLOADS_IN_FLIGHT, Workspace
from concap_scale.torch_settings import full_precision


class TorchDevice:
    """The CPU, or CUDA device 0 and its default stream."""

    def __init__(self, kind: str) -> None:
        self.where, self.is_gpu = torch.device(kind), kind == "cuda"
        self.name = "CPU, through torch"
        self._uploads: collections.deque[torch.Event] = collections.deque()
        if self.is_gpu:
            try:
                gpu = torch.cuda.get_device_properties(0)
            except (AssertionError, RuntimeError) as error:  # A CPU build asserts, and an old driver raises.
                raise device_error(InputError, f"PyTorch {torch.__version__} cannot use the GPU ({error})") from error
            self.name = f"{gpu.name} (sm_{gpu.major}{gpu.minor}), through torch"

    def _pinned_like(self, tensor: Tensor) -> Tensor | None:
        """Return pinned host memory for a copy, or None where it would not pay or has run out, as under WSL2."""
        if self.is_gpu and 0 < tensor.nbytes <= PINNED_BYTES:
            with contextlib.suppress(RuntimeError):
                return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
        return None

    def upload(self, array: Array) -> Tensor:
        if isinstance(array, Tensor):
            return array.contiguous().to(self.where)
        tensor = torch.from_numpy(np.require(np.asarray(array), requirements=["C", "W"]))
        staged = self._pinned_like(tensor)
        if staged is None:
            return tensor.to(self.where)
        copy = staged.copy_(tensor).to(self.where, non_blocking=True)
        # The call returns before the copy is done. A reader that outran the device would pin all that it read.
        self._uploads.append(torch.cuda.current_stream().record_event())
        if len(self._uploads) > UPLOADS_IN_FLIGHT:
            self._uploads.popleft().synchronize()
        return copy

    def download(self, array: Array) -> np.ndarray:
        tensor = cast(Tensor, array)
        pinned = self._pinned_like(tensor)
        return (tensor.cpu() if pinned is None else pinned.copy_(tensor)).numpy()

    def memory(self) -> tuple[int, int]:
        if not self.is_gpu:
            return 0, psutil.virtual_memory().available
        used = torch.cuda.memory_allocated()
        return used, torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - used

    def release(self) -> None:
        torch.cuda.empty_cache()


class TorchWorkspace(Workspace[TorchDevice]):
    out_of_memory = torch.OutOfMemoryError
    full_precision = full_precision
    xp = torch

    def upload(self, what: str, array: Array) -> Tensor:
        return cast(Tensor, super().upload(what, array))

    def zeros(self, what: str, shape: tuple[int, ...], dtype: DTypeLike) -> Tensor:
        kind = getattr(torch, np.dtype(dtype).name)
        return self.allocate(what, lambda: torch.zeros(shape, dtype=kind, device=self.device.where))
