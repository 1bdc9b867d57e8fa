"""Calls to a Dask scheduler that cannot hang the driver.

Dask waits for ever on a scheduler that is stopped or cut off. So every blocking call runs on a thread of its own, which
the driver can leave behind.
"""

import contextlib
import functools
import math
import threading
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import CancelledError
from typing import Any, Generic, TypedDict, TypeVar

from distributed import Client

from concap_scale.errors import ConcapError
from concap_scale.remarks import warn

T = TypeVar("T")

LOOK_SECONDS = 5.0  # while the driver waits, it checks this often that the cluster is still there
SILENCE_SECONDS = 60.0  # a scheduler that does not answer for this long is lost
PATIENCE_SECONDS = 600.0  # how long a run waits for a worker while none is at work
NOTICE_SECONDS = 60.0  # how long it waits before it says so
PARTING_SECONDS = 5.0  # for each step of cleaning up that needs the scheduler
TICK_SECONDS = 0.1
ATTEMPTS = 3  # at a call to all the workers of a user's cluster, from which any may leave at any time
STAYING = ("running", "paused")  # the states of a worker that is not on its way out
RESUME = "The finished blocks are kept: resume the run"


class LostScheduler(ConcapError):
    def __init__(self, how: str = "The connection to the Dask scheduler was lost") -> None:
        super().__init__(f"{how}. {RESUME} when it is back.")


class NoWorkers(ConcapError):
    """No worker has been at work for `PATIENCE_SECONDS`."""


class WorkerFacts(TypedDict):
    """What the scheduler knows of a worker."""

    name: str | int
    host: str
    nthreads: int
    memory_limit: int | None
    status: str


class _BackgroundCall(Generic[T]):
    """A call on a daemon thread, which starts at once."""

    def __init__(self, call: Callable[[], T]) -> None:
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._run, args=[call], name="concap-dask-call", daemon=True)
        self._thread.start()

    def _run(self, call: Callable[[], T]) -> None:
        try:
            self._value = call()
        except BaseException as error:
            self._error = error

    def ends_within(self, seconds: float, client: Client | None = None) -> bool:
        """Wait for the call, and return whether it has ended. The wait is cut short if `client` stops running.

        Time is counted in ticks, so that a driver that was suspended does not find it all used up.
        """
        for _ in range(math.ceil(seconds / TICK_SECONDS)):
            self._thread.join(TICK_SECONDS)
            if not self._thread.is_alive() or (client is not None and client.status != "running"):
                break
        return not self._thread.is_alive()

    def result(self) -> T:
        if self._error is not None:
            raise self._error
        return self._value


def clean_up_within(seconds: float, call: Callable[[], object]) -> None:
    """Make a call that cleans up, ignoring its errors, and leave it behind if it takes longer than `seconds`."""
    _BackgroundCall(call).ends_within(seconds)


def list_workers(client: Client) -> dict[str, WorkerFacts]:
    """Return every worker's facts by its address. `Client.scheduler_info` would list only the first five."""
    answer = _BackgroundCall(lambda: client.sync(client.scheduler.identity, n_workers=-1))
    answered = answer.ends_within(SILENCE_SECONDS, client)
    if client.status != "running":
        raise LostScheduler
    if not answered:
        raise LostScheduler(f"The Dask scheduler has not answered for {SILENCE_SECONDS:.0f} s")
    try:
        return dict(answer.result()["workers"])
    except OSError:
        raise LostScheduler from None


def call_while_alive(client: Client, call: Callable[[], T], look: Callable[[], None] | None = None) -> T:
    """Make a blocking call of the client's, and wait for as long as the scheduler shows that it is alive.

    `look` is called each time that it has shown so.
    """
    answer = _BackgroundCall(call)
    while not answer.ends_within(LOOK_SECONDS):
        list_workers(client)
        if look is not None:
            look()
    try:
        return answer.result()
    except CancelledError:
        raise LostScheduler from None
    except Exception:
        list_workers(client)  # if the scheduler is gone, that is the cause to report
        raise


@contextlib.contextmanager
def _asking_for_a_worker(client: Client) -> Iterator[None]:
    """Make an adaptive cluster start a worker and keep it, by a task that waits for a resource that none has."""
    demand = client.submit(int, pure=False, resources={"concap-demand": 1})
    try:
        yield
    finally:
        demand.release()


def wait_for_workers(client: Client, left_out: Collection[str] = ()) -> dict[str, WorkerFacts]:
    """Wait until a worker that is not `left_out` is running, and return all such workers by their addresses.

    Dask itself would wait for ever when all have gone or are paused.
    """
    start, has_warned = time.monotonic(), False
    with _asking_for_a_worker(client):
        while True:
            usable = {address: facts for address, facts in list_workers(client).items() if address not in left_out}
            running = {address: facts for address, facts in usable.items() if facts["status"] == "running"}
            if running:
                return running
            waited = time.monotonic() - start
            if waited > NOTICE_SECONDS and not has_warned:
                warn(f"The cluster has no worker at work. The run waits up to {PATIENCE_SECONDS:.0f} s for one.")
                has_warned = True
            if waited > PATIENCE_SECONDS:
                raise NoWorkers(
                    f"No worker has been at work for {PATIENCE_SECONDS:.0f} s: all have gone, or Dask has "
                    f"paused them at their --memory-limit. {RESUME} when some are back."
                )
            time.sleep(TICK_SECONDS)


def run_on_workers(
    client: Client, *call: object, left_out: Collection[str] = (), attempts: int = ATTEMPTS
) -> tuple[dict[str, WorkerFacts], dict[str, Any]]:
    """Call a function, with the arguments that follow it, on every running worker. Start again if one leaves meanwhile.

    Return the workers, and each one's result or exception, both by address.
    """
    with _asking_for_a_worker(client):  # `Client.run` is no task, so an adaptive cluster takes its workers for idle
        for _ in range(attempts):
            workers = wait_for_workers(client, left_out)
            run = functools.partial(client.run, *call, workers=list(workers), on_error="return")
            answers = call_while_alive(client, run)
            cut_off = any(isinstance(answer, OSError) for answer in answers.values())
            staying = {address for address, facts in list_workers(client).items() if facts["status"] in STAYING}
            if not cut_off and workers.keys() <= staying:
                break
    return workers, answers


def name_worker(address: str, worker: WorkerFacts | None) -> str:
    """Return what messages call a worker. Dask-CUDA names a local one after its GPU; others have only an address."""
    return address if worker is None or worker["name"] == address else f"{worker['name']} at {address}"
