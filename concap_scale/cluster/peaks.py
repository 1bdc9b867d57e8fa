"""Measures the peak memory of a call: that of its own process, and that of its workers."""

import contextlib
import os
import socket
import sys
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import psutil

from concap_scale.cluster.pool import Installed, Pool

SAMPLE_SECONDS = 0.05


class Peak(NamedTuple):
    """The most memory that was held, in bytes: resident on one node, and in the memory pools of one GPU."""

    host: int = 0
    device: int = 0


def highest(peaks: Iterable[Peak]) -> Peak:
    return Peak(*map(max, zip(Peak(), *peaks, strict=True)))


def _pooled_device_bytes() -> int:
    """Return what torch and CuPy hold on this process's GPU. Neither is imported or started for this."""
    total = 0
    with contextlib.suppress(KeyError, AttributeError):  # It is absent, or another thread is importing it.
        total += sys.modules["torch"].cuda.memory_reserved()
    with contextlib.suppress(KeyError, AttributeError, RuntimeError):
        total += sys.modules["cupy"].get_default_memory_pool().total_bytes()
    return total


class Gauge:
    """Samples the memory of one process while it is `running`. It is also the job by which a worker does so."""

    def __init__(self, *, on_gpu: bool = False) -> None:
        self.on_gpu, self._peak = on_gpu, Peak()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        ended = threading.Event()

        def watch() -> None:
            while not ended.wait(SAMPLE_SECONDS):
                self._sample()

        thread = threading.Thread(target=watch, name="concap-gauge", daemon=True)
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()

    def _sample(self) -> None:
        host, device = psutil.Process().memory_info().rss, _pooled_device_bytes() if self.on_gpu else 0
        self._peak = highest([self._peak, Peak(host, device)])

    def __call__(self, _: object = None, /) -> tuple[str, int, Peak]:
        """Return the process's node, its number, and its peak since the last call."""
        self._sample()
        peak, self._peak = self._peak, Peak()
        return socket.gethostname(), os.getpid(), peak


class PeakMeter(contextlib.ExitStack):
    """Watches this process from the start, and the workers from `watch_workers` on. It must end before their pool."""

    def __init__(self) -> None:
        super().__init__()
        self._own = Gauge()
        self._workers: Installed | None = None
        self.enter_context(self._own.running())

    def watch_workers(self, pool: Pool) -> None:
        on_gpu = pool.topology.device != "cpu"
        if pool.in_this_process:
            self._own.on_gpu = on_gpu
        elif self._workers is None:
            self._workers = self.enter_context(pool.install(Gauge(on_gpu=on_gpu)))
            self._workers.on_each_worker(None)  # A job starts with its first task.

    def take(self, *, with_workers: bool) -> Peak:
        """Return the peak since the last call. A node's processes are added, and the fullest node counts."""
        readings = [self._own()]
        if with_workers and self._workers is not None:
            answers = self._workers.on_each_worker(None).values()
            readings += [answer for answer in answers if not isinstance(answer, Exception)]
        by_node: Counter[str] = Counter()
        counted = set()
        for node, process, peak in sorted(readings, reverse=True):  # Workers may share a process.
            if (node, process) not in counted:
                by_node[node] += peak.host
            counted.add((node, process))
        return Peak(max(by_node.values()), max(peak.device for _, _, peak in readings))
