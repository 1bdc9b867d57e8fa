"""Borrows state that belongs to the whole process, and gives it back. Calls may overlap in threads, or follow a fork.

Each change would restore what it found. Two that overlap would then leave the first one's value behind, so borrowers
are counted here, and the last to leave restores the state.
"""

import contextlib
import math
import os
import random
import sys
import threading
import time
from collections.abc import Callable, Iterator

import numpy as np
from threadpoolctl import LibController, ThreadpoolController


class Loan:
    """Keeps a change to the process in force while any thread is inside a `with` block on this object."""

    def __init__(self, change: Callable[[], contextlib.AbstractContextManager[object]]) -> None:
        self._change = change
        self._forget_borrowers()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_borrowers)

    def _forget_borrowers(self) -> None:
        self.lock = threading.RLock()
        self.borrowers = 0
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> None:
        with self.lock:
            if not self.borrowers:
                self._undo.enter_context(self._change())
            self.borrowers += 1

    def __exit__(self, *_: object) -> None:
        with self.lock:
            if self.borrowers == 1:
                self._undo.close()
            self.borrowers = max(0, self.borrowers - 1)  # A forked child leaves a block that its parent entered.


_blas_limits: list[int] = []
_own_blas_threads: dict[str, int] = {}  # These are the caller's settings, by the file of each library.


@contextlib.contextmanager
def _remembering_blas() -> Iterator[None]:
    try:
        yield
    finally:
        _own_blas_threads.clear()


_blas = Loan(_remembering_blas)


def _is_per_thread(library: LibController) -> bool:
    return library.internal_api == "mkl" or getattr(library, "threading_layer", None) == "openmp"


def per_thread_blas() -> ThreadpoolController:
    """Return the loaded BLAS libraries that have a setting for each thread, which a task must limit for itself."""
    return ThreadpoolController().select(user_api="blas").select(internal_api="mkl", threading_layer="openmp")


def _apply_blas_limits() -> None:
    for library in ThreadpoolController().select(user_api="blas").lib_controllers:
        if _is_per_thread(library):
            continue
        own = _own_blas_threads.setdefault(library.filepath, library.num_threads)
        # Newer versions of threadpoolctl ignore every thread but the one that last set a limit.
        release = getattr(library, "clear_controlling_thread", lambda force: None)
        release(force=True)
        library.set_num_threads(min([own, *_blas_limits]))
        release(force=True)


@contextlib.contextmanager
def blas_threads(limit: int) -> Iterator[None]:
    """Hold BLAS to at most `limit` threads. While several limits overlap, the lowest applies, the caller's included."""
    per_thread = per_thread_blas()
    with _blas, per_thread.limit(limits=min([limit, *(library["num_threads"] for library in per_thread.info())])):
        try:
            with _blas.lock:
                _blas_limits.append(limit)
                _apply_blas_limits()
            yield
        finally:
            with _blas.lock:
                _blas_limits.remove(limit)
                _apply_blas_limits()


# These begin the names of the threads that work for us, and of those that Python did not start.
_NOT_THE_PROGRAMS = ("concap", "Dask", "IO loop", "Profile", "zarr", "Dummy")
_TICK_SECONDS = 0.002  # A daemon thread that uses less, as that of a progress bar does, has done no work.


def _saving_generators() -> contextlib.ExitStack:
    """Return a stack that puts back the global generators of Python and NumPy, and those of torch if it is loaded."""
    restore, torch = contextlib.ExitStack(), sys.modules.get("torch")
    restore.callback(random.setstate, random.getstate())
    restore.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
    if torch is not None:
        restore.callback(torch.set_rng_state, torch.get_rng_state())
        if torch.cuda.is_initialized():
            restore.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
    return restore


def _time_used(thread: threading.Thread) -> float:
    """Return the processor time of a thread. If that cannot be known it is NaN, which passes no comparison."""
    if hasattr(time, "pthread_getcpuclockid") and thread.is_alive() and thread.ident:
        with contextlib.suppress(OSError):
            return time.clock_gettime(time.pthread_getcpuclockid(thread.ident))
    return math.nan


@contextlib.contextmanager
def generators_kept() -> Iterator[None]:
    """Undo the block's draws from the global generators, unless another thread of the program has run meanwhile.

    Dask draws from them, and so do some models in eval mode. But a training on another thread must not be rewound,
    or it would repeat its shuffles and its dropout.
    """
    others = [thread for thread in threading.enumerate() if thread is not threading.current_thread()]
    before = {thread: _time_used(thread) for thread in others if not thread.name.startswith(_NOT_THE_PROGRAMS)}
    restore = _saving_generators()
    try:
        yield
    finally:
        if all(_time_used(one) - used <= (_TICK_SECONDS if one.daemon else 0) for one, used in before.items()):
            restore.close()


running_users_code = threading.RLock()  # It is held while a factory runs, since that may seed the generators.


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Run a user's factory or loader on seeded global generators, one thread at a time, and put their states back."""
    with running_users_code, _saving_generators():
        random.seed(seed)
        np.random.seed(seed)  # noqa: NPY002
        if "torch" in sys.modules:
            sys.modules["torch"].default_generator.manual_seed(seed)
        yield
