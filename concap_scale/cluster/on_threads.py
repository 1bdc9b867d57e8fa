"""A job on plain threads of this process, which is how all work on this machine's CPUs runs."""

import contextlib
import copy
import functools
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from concurrent import futures
from typing import Generic, TypeVar

from concap_scale.cluster.resident import Resident, Work
from concap_scale.errors import InputError

Item = TypeVar("Item")
Value = TypeVar("Value")


class OnThreads(contextlib.ExitStack, Generic[Item, Value]):
    """Runs a shallow copy of the job, so that the caller's own keeps no backend and no cache."""

    def __init__(self, job: Work[Item, Value], threads: futures.Executor) -> None:
        super().__init__()
        self._threads = threads
        self._resident: Resident[Item, Value] = Resident(lambda: copy.copy(job))
        self.callback(self._resident.close)

    def _submit(self, item: Item) -> futures.Future[Value]:
        return self._threads.submit(self._resident.run, item)

    def map(self, items: Iterable[Item], at_once: int) -> Iterator[tuple[Item, Value]]:
        waiting = iter(items)
        running = {self._submit(item): item for item in itertools.islice(waiting, at_once)}
        while running:
            future = next(futures.as_completed(running))
            if future.exception():
                futures.wait(running)
                # A bad row can leave a GPU failing every task, and only its own task knows the cause.
                future = next((one for one in running if isinstance(one.exception(), InputError)), future)
            finished = running.pop(future), future.result()
            running |= {self._submit(item): item for item in itertools.islice(waiting, 1)}
            yield finished

    def spread(self, items: Sequence[Item]) -> Iterator[Value]:
        running = [self._submit(item) for item in items]

        def collect() -> Iterator[Value]:
            futures.wait(running)
            yield functools.reduce(operator.iadd, (future.result() for future in running))

        return collect()

    def on_each_worker(self, item: Item) -> dict[str, Value | Exception]:
        future = self._submit(item)
        error = future.exception()
        return {"threads": error if isinstance(error, Exception) else future.result()}
