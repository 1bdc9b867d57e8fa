"""What the driver asks of a Dask scheduler. Dask waits for ever on one that is stopped or cut off, so every
blocking call runs on a thread that the driver can leave behind."""

import asyncio
import contextlib
import math
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Generic, TypedDict, TypeVar

import distributed.utils
from distributed import Client

from concap_scale.borrowed import Loan
from concap_scale.errors import ConcapError

T = TypeVar("T")

LOOK_SECONDS = 5.0  # while the driver waits, it checks this often that the cluster is still there
SILENCE_SECONDS = 60.0  # a scheduler that does not answer for this long is lost
PATIENCE_SECONDS = 600.0  # how long a run waits for a worker to come back while none is at work
PARTING_SECONDS = 5.0  # for each step of cleaning up that needs the scheduler
TICK_SECONDS = 0.1
RESUME = "The finished blocks are kept: resume the run"


class LostScheduler(ConcapError):
    def __init__(self, how: str = "The connection to the Dask scheduler was lost") -> None:
        super().__init__(f"{how}. {RESUME} when it is back.")


class WorkerFacts(TypedDict):
    """What the scheduler knows of a worker."""

    name: str | int
    host: str
    nthreads: int
    memory_limit: int | None
    status: str


class Background(Generic[T]):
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

    def ends_within(self, seconds: float, hopeless: Callable[[], bool] = bool) -> bool:
        """Time is counted in ticks, so that a driver that was suspended does not find it all used up."""
        for _ in range(math.ceil(seconds / TICK_SECONDS)):
            self._thread.join(TICK_SECONDS)
            if not self._thread.is_alive() or hopeless():
                break
        return not self._thread.is_alive()

    def result(self) -> T:
        if self._error is not None:
            raise self._error
        return self._value


def workers_of(client: Client) -> dict[str, WorkerFacts]:
    """Every worker's facts, by its address. `Client.scheduler_info` would list only the first five."""
    answer = Background(lambda: client.sync(client.scheduler.identity, n_workers=-1))
    answered = answer.ends_within(SILENCE_SECONDS, hopeless=lambda: client.status != "running")
    if client.status != "running":
        raise LostScheduler
    if not answered:
        raise LostScheduler(f"The Dask scheduler has not answered for {SILENCE_SECONDS:.0f} s")
    try:
        return dict(answer.result()["workers"])
    except OSError:
        raise LostScheduler from None


def ask(client: Client, call: Callable[[], T]) -> T:
    """Make a blocking call of the client's, and wait for as long as the scheduler shows that it is alive."""
    answer = Background(call)
    while not answer.ends_within(LOOK_SECONDS):
        workers_of(client)
    try:
        return answer.result()
    except CancelledError:
        raise LostScheduler from None
    except Exception:
        workers_of(client)  # if the scheduler is gone, that is the cause to report
        raise


def ignore_unread_timers(client: Client) -> None:
    """For a client of our own, whose event loop ends with it.

    A stream that closes just as its timer expires leaves a future that nobody reads, which asyncio would log whenever
    the garbage is collected.
    """

    def report(loop: asyncio.AbstractEventLoop, context: dict[str, object]) -> None:
        if not ("future" in context and isinstance(context.get("exception"), TimeoutError)):
            loop.default_exception_handler(context)

    async def install() -> None:
        asyncio.get_running_loop().set_exception_handler(report)

    client.sync(install)


def worker_name(address: str, worker: WorkerFacts | None) -> str:
    """How messages name a worker. Dask-CUDA names a local one after its GPU, and others go by their address."""
    return address if worker is None or worker["name"] == address else f"{worker['name']} at {address}"


@contextlib.contextmanager
def _replacing_offload_thread() -> Iterator[None]:
    """Give Dask a new executor. After a fork, its own believes that it still has its thread, and runs no call."""
    before = getattr(distributed.utils, "_offload_executor", None)
    if before is None:
        yield
        return
    fresh = ThreadPoolExecutor(1, thread_name_prefix="Dask-Offload")
    distributed.utils._offload_executor = fresh
    try:
        yield
    finally:
        distributed.utils._offload_executor = before
        fresh.shutdown(wait=False)


fresh_offload_thread = Loan(_replacing_offload_thread)
