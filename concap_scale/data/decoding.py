"""Decodes image files on several threads, and keeps the rows on disk from their scan until they are used."""

import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, TypeVar

import numpy as np

T = TypeVar("T")

_LEAST_AT_ONCE = 40 << 20  # bytes of the items that are under way, however small the budget
_SHARE_AT_ONCE = 1 / 40  # of a larger budget
_ITEMS_PER_THREAD = 4
_LEAST_BYTES = 1 << 18  # A smaller item is mostly work for Python itself, which threads would only slow down.


class KeptRows:
    """Rows in a temporary file that has no name. They only save time, so a file that fails is dropped in silence."""

    def __init__(self, file: IO[bytes] | None = None) -> None:
        self.n_unread = 0
        self._file, self._lock = file, threading.Lock()

    def append(self, row: np.ndarray) -> None:
        with suppress(OSError):
            if self._file and self._file.write(row.data) == row.nbytes:
                self.n_unread += 1
                return
        self.drop()

    def take(self, at: int, out: np.ndarray) -> bool:
        """Read row `at` into `out`, and say whether it was there. The last row to be taken frees the file."""
        with self._lock, suppress(OSError):
            if self._file and self.n_unread:
                self._file.seek(at * out.nbytes)
                n_read = self._file.readinto(out.data)  # type: ignore[attr-defined]
                self.n_unread -= 1
                if not self.n_unread:
                    self.drop()
                return n_read == out.nbytes
        return False

    def drop(self) -> None:
        file, self._file, self.n_unread = self._file, None, 0
        if file:
            with suppress(OSError):
                file.close()


@dataclass
class Decoder:
    """The threads that a call may decode images on, and the `room` in bytes that it may keep them in, in `folder`."""

    count_threads: Callable[[], int] = lambda: 1
    memory: float = 0  # the call's budget
    folder: Path | None = None
    room: int = 0
    kept: list[KeptRows] = field(default_factory=list)

    def map(self, work: Callable[[int], T], work_bytes: np.ndarray) -> Iterator[T]:
        """Yield `work(0)`, `work(1)` and so on, in order, so that the first error is that of the first bad item.

        Item k takes `work_bytes[k]` of memory. Items start ahead of their turn only while they fit in their bound.
        """
        n_threads = min(self.count_threads(), len(work_bytes))
        if n_threads < 2 or work_bytes.mean() < _LEAST_BYTES:
            yield from map(work, range(len(work_bytes)))
            return
        bound = max(_LEAST_AT_ONCE, _SHARE_AT_ONCE * self.memory)
        sizes = work_bytes.clip(bound / (_ITEMS_PER_THREAD * n_threads))
        started: deque[Future[T]] = deque()
        with ThreadPoolExecutor(n_threads, "concap-decode") as threads:
            for at in range(len(work_bytes)):
                while started and sizes[at - len(started) : at + 1].sum() > bound:
                    yield started.popleft().result()
                started.append(threads.submit(copy_context().run, work, at))  # Remarks are found by the context.
            while started:
                yield started.popleft().result()

    def start_keeping(self, n_bytes: int) -> KeptRows:
        """Return a place for rows that take `n_bytes` in all. It keeps nothing unless there is room for them."""
        if n_bytes <= self.room:
            with suppress(OSError):
                self.kept.append(KeptRows(tempfile.TemporaryFile(buffering=0, dir=self.folder)))  # noqa: SIM115
                self.room -= n_bytes
                return self.kept[-1]
        return KeptRows()

    def drop_kept(self) -> None:
        while self.kept:
            self.kept.pop().drop()
