"""Changes torch's process-wide settings for a while, then restores them. Scopes may nest and overlap in threads."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


class _Borrowed:
    """Sets an attribute of each owner to `value`, from the first entry into the context until the last exit."""

    def __init__(self, owners: list[Any], attribute: str, value: object) -> None:
        self._owners, self._attribute, self._value = owners, attribute, value
        self._lock = threading.Lock()
        self._depth = 0
        self._saved: list[object] = []

    def __enter__(self) -> None:
        with self._lock:
            if self._depth == 0:
                self._saved = [getattr(owner, self._attribute) for owner in self._owners]
                for owner in self._owners:
                    setattr(owner, self._attribute, self._value)
            self._depth += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._depth -= 1
            if self._depth == 0:
                for owner, value in zip(self._owners, self._saved, strict=True):
                    setattr(owner, self._attribute, value)


_backends: Any = torch.backends
_cudnn, _mkldnn = _backends.cudnn, _backends.mkldnn
full_precision = _Borrowed(
    [_backends.cuda.matmul, _cudnn.conv, _cudnn.rnn, _mkldnn.matmul, _mkldnn.conv, _mkldnn.rnn],
    "fp32_precision",
    "ieee",
)
without_cudnn = _Borrowed([_cudnn], "enabled", False)

_lock = threading.Lock()
_scopes = 0
_threads_before = 1


@contextmanager
def single_threaded() -> Iterator[None]:
    """Limits torch to one thread, here and in every `Network` call in the process, and turns TF32 off."""
    global _scopes, _threads_before
    with _lock:
        first = _scopes == 0
        if first:
            _threads_before = torch.get_num_threads()
        _scopes += 1
    try:
        follow_thread_limit()
        with full_precision:
            yield
    finally:
        with _lock:
            _scopes -= 1
            if first or _scopes == 0:
                torch.set_num_threads(_threads_before)


def follow_thread_limit() -> None:
    """Applies the limit of `single_threaded` to the calling thread, since OpenMP and MKL keep a count per thread."""
    with _lock:
        if _scopes and torch.get_num_threads() != 1:
            torch.set_num_threads(1)
