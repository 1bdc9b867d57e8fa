"""A deadline for stopping. LAPACK holds the GIL for minutes, so only another process can keep it."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Iterator

STOP_SECONDS = 25

# Python writes the number of each signal to the pipe as it arrives. The pipe closes when the driver ends.
_SCRIPT = """
import os, select, signal, sys, time
driver, seconds, *stops = map(int, sys.argv[1:])
for number in stops:
    signal.signal(number, signal.SIG_IGN)
while (heard := os.read(0, 1)) and heard[0] not in stops:
    pass
deadline = time.monotonic() + seconds
while heard and select.select([0], [], [], max(0, deadline - time.monotonic()))[0]:
    heard = os.read(0, 1)
if heard and os.getppid() == driver:
    os.kill(driver, signal.SIGKILL)
"""


@contextlib.contextmanager
def killed_if_slow_to_stop(*stops: int) -> Iterator[None]:
    """Kill this process if it is still in the block `STOP_SECONDS` after one of these signals, which have handlers."""
    command = [sys.executable, "-ISc", _SCRIPT, *map(str, [os.getpid(), STOP_SECONDS, *map(int, stops)])]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True) as dog:
        assert dog.stdin is not None
        os.set_blocking(dog.stdin.fileno(), False)
        before = signal.set_wakeup_fd(dog.stdin.fileno())
        os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))  # A child's signals are its own.
        try:
            yield
        finally:
            signal.set_wakeup_fd(before)
            dog.kill()
