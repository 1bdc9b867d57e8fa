"""Calls a function in a new Python process, and passes on its progress, its warnings and its errors.

`multiprocessing` would run the caller's script again in that process, and would not send a model of the script's own.
"""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable
from typing import IO, Any, NoReturn

import cloudpickle

from concap_scale.errors import ConcapError, InputError, Stopped
from concap_scale.progress import OnProgress, ignore
from concap_scale.remarks import rewording_warnings, warn

STOP_SECONDS = 20  # that a process gets to record its times, before it is killed
_START = "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); import {0}; {0}.serve()"


def call_afresh(function: Callable[..., Any], *arguments: object, on_progress: OnProgress = ignore) -> Any:
    """Return `function(*arguments, on_progress)`."""
    try:
        call = pickle.dumps(sys.path) + cloudpickle.dumps((function, arguments))
    except (TypeError, pickle.PicklingError) as error:
        raise InputError(f"The inputs cannot go to a fresh process ({error}). Give them as files.") from None
    command = [sys.executable, "-c", _START.format(__name__)]
    # In a session of its own the process misses Ctrl-C, and is stopped once, from here.
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True) as child:
        assert child.stdin is not None and child.stdout is not None
        try:
            with child.stdin:
                child.stdin.write(call)
            return _listen(child.stdout, on_progress)
        except (EOFError, BrokenPipeError):
            raise ConcapError(
                f"A benchmark's process ended with status {child.wait()} before it had an answer. If the system killed "
                "it, give a lower --memory or smaller --sizes."
            ) from None
        finally:
            child.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(STOP_SECONDS)
            child.kill()


def _listen(messages: IO[bytes], on_progress: OnProgress) -> Any:
    while True:
        kind, value = pickle.load(messages)
        if kind == "progress":
            on_progress(value)
        elif kind == "warning":
            warn(value)
        elif kind == "error":
            raise value
        else:
            return value


def _stop(*_: object) -> NoReturn:
    raise Stopped


def serve() -> NoReturn:
    """Make the call that arrives on standard input. What the user's code prints goes to standard error."""
    messages = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)

    def send(kind: str, value: object) -> None:
        messages.write(pickle.dumps((kind, value)))
        messages.flush()

    signal.signal(signal.SIGTERM, _stop)
    with contextlib.suppress(Stopped, BrokenPipeError):
        function, arguments = pickle.load(sys.stdin.buffer)
        try:
            with rewording_warnings(lambda text: send("warning", text)):
                send("answer", function(*arguments, lambda event: send("progress", event)))
        except (ConcapError, OSError, MemoryError) as error:
            send("error", error)
    sys.stdout.flush()
    os._exit(0)  # A worker thread may be deep in torch, and the interpreter would wait for it.
