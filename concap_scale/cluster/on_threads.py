"""A job on plain threads of this process, for work that would take less time than starting Dask."""

import contextlib
import functools
import itertools
import operator
import pickle
from collections.abc import Iterable, Iterator, Sequence
from concurrent import futures
from typing import Any

from concap_scale.cluster.resident import Resident
from concap_scale.cluster.resources import own_version


class OnThreads(contextlib.ExitStack):
    """The job is pickled as it would be for Dask, so it behaves the same in both."""

    def __init__(self, job: Any, threads: futures.Executor) -> None:
        super().__init__()
        self._threads, self._resident = threads, Resident(pickle.dumps(job), own_version())
        self.callback(self._resident.close)

    def _submit(self, item: Any) -> futures.Future[Any]:
        return self._threads.submit(self._resident.run, item)

    def map(self, items: Iterable[Any], at_once: int) -> Iterator[tuple[Any, Any]]:
        waiting = iter(items)
        running = {self._submit(item): item for item in itertools.islice(waiting, at_once)}
        while running:
            future = next(futures.as_completed(running))
            if future.exception():
                futures.wait(running)
            finished = running.pop(future), future.result()
            running |= {self._submit(item): item for item in itertools.islice(waiting, 1)}
            yield finished

    def spread(self, items: Sequence[Any]) -> Iterator[Any]:
        running = [self._submit(item) for item in items]
        futures.wait(running)
        return iter([functools.reduce(operator.iadd, (future.result() for future in running))])

    def on_each_worker(self, item: Any) -> dict[str, Any]:
        future = self._submit(item)
        return {"threads": future.exception() or future.result()}
