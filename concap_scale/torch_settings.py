"""Changes torch's process-wide settings for a while, then restores them. Scopes may nest and overlap in threads."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from concap_scale.borrowed import Loan


class _HeldAttributes(Loan):
    """Holds attributes at the given values, from the first entry into the context until the last exit."""

    def __init__(self, *settings: tuple[object, str, object]) -> None:
        super().__init__(self._restoring)
        self._settings = settings
        self._corrections = 0

    @contextmanager
    def _restoring(self) -> Iterator[None]:
        saved = [(owner, name, getattr(owner, name)) for owner, name, _ in self._settings]
        yield
        for setting in saved:
            setattr(*setting)

    def __enter__(self) -> None:
        super().__enter__()
        self.enforce()

    def __exit__(self, *_: object) -> None:
        self.enforce()
        super().__exit__()

    def enforce(self) -> int:
        """Inside the context, set again what the user's code has changed. Return the number of corrections so far."""
        with self.lock:
            for owner, attribute, value in self._settings if self.borrowers else ():
                if getattr(owner, attribute) != value:
                    setattr(owner, attribute, value)
                    self._corrections += 1
            return self._corrections


class _OlderFlags:
    """Torch's older switches for TF32. Reading one raises unless it agrees with the newer ones."""

    @property
    def cudnn(self) -> bool:
        try:
            return bool(torch.backends.cudnn.allow_tf32)
        except RuntimeError:
            return True

    @cudnn.setter
    def cudnn(self, value: bool) -> None:
        torch.backends.cudnn.allow_tf32 = value

    @property
    def matmul(self) -> str:
        try:
            return torch.get_float32_matmul_precision()
        except RuntimeError:
            return "highest"

    @matmul.setter
    def matmul(self, value: str) -> None:
        torch.set_float32_matmul_precision(value)


_backends: Any = torch.backends
_cudnn, _mkldnn = _backends.cudnn, _backends.mkldnn
_PRECISIONS = (_backends.cuda.matmul, _cudnn.conv, _cudnn.rnn, _mkldnn.matmul, _mkldnn.conv, _mkldnn.rnn)
# This turns off TF32, and any convolution algorithm that is chosen by timing or that sums in a varying order.
full_precision = _HeldAttributes(
    (_OlderFlags(), "cudnn", False),  # These come first, because setting them changes the newer ones.
    (_OlderFlags(), "matmul", "highest"),
    *((owner, "fp32_precision", "ieee") for owner in _PRECISIONS),
    (_cudnn, "benchmark", False),
    (_cudnn, "deterministic", True),
)
without_cudnn = _HeldAttributes((_cudnn, "enabled", False))

_threads_before = 1


@contextmanager
def _remembering_threads() -> Iterator[None]:
    global _threads_before
    _threads_before = torch.get_num_threads()
    yield


_thread_limit = Loan(_remembering_threads)


@contextmanager
def single_threaded() -> Iterator[None]:
    """Limit torch to one thread, here and in every `Network` call in the process, and turn TF32 off."""
    with _thread_limit, full_precision:
        try:
            follow_thread_limit()
            yield
        finally:
            with _thread_limit.lock:
                torch.set_num_threads(_threads_before)


def follow_thread_limit() -> None:
    """Apply the limit of `single_threaded` to the calling thread, since OpenMP and MKL keep a count per thread."""
    with _thread_limit.lock:
        if _thread_limit.borrowers and torch.get_num_threads() != 1:
            torch.set_num_threads(1)
