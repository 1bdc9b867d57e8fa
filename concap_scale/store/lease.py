"""One driver at a time, on a file system that several hosts share.

The driver holds `control/lease-<n>` with the highest n, and touches it as a heartbeat. Taking over means
creating n + 1 exclusively, so of two contenders only one wins. On the holder's own host its process is looked
up and nobody waits. From another host, the lease is free once its heartbeat has been silent for a while.
"""

import contextlib
import json
import os
import socket
import threading
import time
from pathlib import Path
from typing import Any

import psutil

from concap_scale.errors import ConcapError, InputError
from concap_scale.store.files import partial_name

HEARTBEAT_SECONDS = 2.0
SILENCE_SECONDS = 75.0  # longer than NFS caches a file's attributes by default


def _machine() -> str:
    """Names the space in which a process id means something."""
    with contextlib.suppress(OSError):
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {Path('/proc/self/ns/pid').readlink()}"
    return socket.gethostname()


def _started(pid: int) -> float | None:
    """Seconds from boot to the start of a living process, which tell it from a later one with its id."""
    try:
        process = psutil.Process(pid)
        return None if process.status() == psutil.STATUS_ZOMBIE else process.create_time() - psutil.boot_time()
    except psutil.NoSuchProcess:
        return None


def _newest(control: Path) -> int:
    return max((int(path.name[6:]) for path in control.glob("lease-*") if path.name[6:].isdigit()), default=0)


def _beat(path: Path) -> float | None:
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:  # opening refreshes NFS's cache
        return os.fstat(file.fileno()).st_mtime
    return None


def _holder(path: Path) -> dict[str, Any] | None:
    """Who holds `path`, unless they are known to be dead or it is a copy of another folder's lease."""
    try:
        holder = json.loads(path.read_bytes())
        if holder["inode"] != path.stat().st_ino:
            return None
        if holder["machine"] == _machine():
            started = _started(holder["pid"])
            return holder if started is not None and abs(started - holder["started"]) < 2 else None
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None
    return dict(holder)


def driver_of(control: Path) -> str | None:
    """The driver that seems to be at work, without waiting to be sure."""
    path = control / f"lease-{_newest(control)}"
    holder = _holder(path)
    if holder and (holder["machine"] == _machine() or time.time() - (_beat(path) or 0) < SILENCE_SECONDS):
        return f"process {holder['pid']} on {holder['host']}"
    return None


class Lease:
    def __init__(self, control: Path) -> None:
        self._control = control
        self._stop = threading.Event()
        self._lost = False

    def __enter__(self) -> "Lease":
        self._control.mkdir(exist_ok=True)
        previous = _newest(self._control)
        self._number = previous + 1
        self._path = self._control / f"lease-{self._number}"
        draft = partial_name(self._control)
        try:
            draft.touch()
            now = draft.stat()  # the file system's clock is the one that all hosts share
            self._wait_until_free(self._control / f"lease-{previous}", now.st_mtime)
            me = {"host": socket.gethostname(), "machine": _machine(), "pid": os.getpid()}
            draft.write_text(json.dumps(me | {"started": _started(os.getpid()), "inode": now.st_ino}))
            self._claim(draft)
        finally:
            draft.unlink(missing_ok=True)
        (self._control / f"lease-{previous}").unlink(missing_ok=True)
        self._thread = threading.Thread(target=self._keep, name="concap-lease", daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()
        if not self._lost:
            self._path.unlink(missing_ok=True)

    def check(self) -> None:
        if self._lost:
            raise ConcapError(f"another driver took over {self._control.parent} while this one was silent")

    def _claim(self, draft: Path) -> None:
        try:
            try:
                os.link(draft, self._path)
            except FileExistsError:
                raise
            except OSError:  # a file system without hard links
                self._path.touch(exist_ok=False)
                draft.replace(self._path)
        except FileExistsError:
            raise self._refusal("a driver that has just started") from None

    def _wait_until_free(self, path: Path, now: float) -> None:
        holder, beat = _holder(path), _beat(path)
        if holder is None or beat is None:
            return
        if holder["machine"] != _machine():
            deadline = time.monotonic() + SILENCE_SECONDS - max(0, now - beat)
            while _beat(path) == beat:
                if time.monotonic() >= deadline:
                    return
                time.sleep(0.1)
            if not path.exists():
                return
        raise self._refusal(f"process {holder['pid']} on {holder['host']}")

    def _refusal(self, holder: str) -> InputError:
        return InputError(
            f"{self._control.parent} is in use by {holder}. Wait for it or stop it; `concap status` shows its progress."
        )

    def _keep(self) -> None:
        while not self._lost and not self._stop.wait(HEARTBEAT_SECONDS):
            with contextlib.suppress(OSError):  # a hiccup of the file system is not a loss
                self._lost = _newest(self._control) != self._number
                os.utime(self._path)
