"""One driver at a time, on a file system that several hosts share.

The driver holds `control/lease-<n>` with the highest n, and touches it as a heartbeat. Taking over means
creating n + 1 exclusively, so of two contenders only one wins. On the holder's own host its process is looked
up and nobody waits. From another host, the lease is free once its heartbeat has been silent for a while.
"""

import contextlib
import io
import json
import os
import socket
import threading
import time
import uuid
from pathlib import Path
from typing import BinaryIO, NamedTuple

import psutil

from concap_scale.errors import ConcapError, InputError
from concap_scale.files import CACHE_SECONDS, exists, make_folder, partial_name
from concap_scale.remarks import warn

HEARTBEAT_SECONDS = 2.0
SILENCE_SECONDS = CACHE_SECONDS
LOST = "was moved, deleted or taken over by another driver while this one was at work. Its finished blocks are kept."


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


def _leases(control: Path) -> dict[int, Path]:
    listed = control.glob("lease-*") if exists(control) else ()
    return {int(path.name[6:]): path for path in listed if path.name[6:].isdecimal() and exists(path)}


def _contents(path: Path) -> bytes:
    with contextlib.suppress(FileNotFoundError):
        return path.read_bytes()
    return b""


def _beat(path: Path) -> float | None:
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:  # opening refreshes NFS's cache
        return os.fstat(file.fileno()).st_mtime
    return None


class _Holder(NamedTuple):
    name: str
    is_here: bool  # on this machine, where it is known to be alive


def _holder(path: Path) -> _Holder | None:
    """Who holds `path`, unless they are known to be dead or it is a copy of another folder's lease."""
    try:
        holder = json.loads(path.read_bytes())
        # Some file systems number their inodes anew on each host, or for each name of a file.
        original = holder["inode"] == path.stat().st_ino or holder.get("folder") == str(path.parent.resolve())
        is_here = holder["machine"] == _machine()
        if is_here:
            started = _started(holder["pid"])
            if started is None or abs(started - holder["started"]) >= 2:
                return None
        return _Holder(f"process {holder.get('pid')} on {holder.get('host')}", is_here) if original else None
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None


def driver_of(control: Path) -> str | None:
    """The driver that seems to be at work, without waiting to be sure."""
    for path in _leases(control).values():
        holder = _holder(path)
        if holder and (holder.is_here or time.time() - (_beat(path) or 0) < SILENCE_SECONDS):
            return holder.name
    return None


class Lease:
    def __init__(self, control: Path) -> None:
        self._control = control
        self._stop = threading.Event()
        self._lost = False
        self._text = b""
        self._file: BinaryIO = io.BytesIO()

    def __enter__(self) -> "Lease":
        make_folder(self._control)
        earlier = _leases(self._control)
        self._path = self._control / f"lease-{max(earlier, default=0) + 1}"
        draft = partial_name(self._control)
        try:
            draft.touch()
            self._take(draft, {path: _contents(path) for path in earlier.values()})
            draft.unlink(missing_ok=True)
            self._file = self._path.open("r+b", buffering=0)  # only now, or the draft would linger on NFS
            threading.Thread(target=self._keep, name="concap-lease", daemon=True).start()
        except BaseException:
            self.__exit__()
            draft.unlink(missing_ok=True)
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        with contextlib.suppress(OSError):
            with self._file:
                held = self._is_held()
                if not held:
                    self._file.truncate(0)  # frees a run that was moved, and the lease with it
            if held:
                self._path.unlink()

    def check(self) -> None:
        if self._lost:
            raise ConcapError(f"{self._control.parent} {LOST}")

    def _is_held(self) -> bool:
        return bool(self._text) and _contents(self._path) == self._text

    def _take(self, draft: Path, earlier: dict[Path, bytes]) -> None:
        now = draft.stat()  # the file system's clock is the one that all hosts share
        for path in earlier:
            self._wait_until_free(path, now.st_mtime)
        me = {"host": socket.gethostname(), "machine": _machine(), "pid": os.getpid(), "started": _started(os.getpid())}
        where = {"inode": now.st_ino, "folder": str(self._control.resolve()), "token": uuid.uuid4().hex}
        self._text = json.dumps(me | where).encode()
        draft.write_bytes(self._text)
        self._claim(draft)
        # Numbers start again once a lease is released, so a driver that came meanwhile may hold a lower one.
        others = [path for path in _leases(self._control).values() if path != self._path]
        if any(_contents(path) not in (b"", earlier.get(path)) for path in others):
            raise self._refusal("a driver that has just started")
        for path in others:
            path.unlink(missing_ok=True)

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
        if not holder.is_here:
            start, patience, told = time.monotonic(), SILENCE_SECONDS - max(0, now - beat), False
            while _beat(path) == beat:
                waited = time.monotonic() - start
                if waited >= patience:
                    return
                if waited > 2 * HEARTBEAT_SECONDS and not told:
                    message = f"{holder.name} last held {self._control.parent}, and has gone silent."
                    warn(f"{message} Taking over in {patience - waited:.0f} s.")
                    told = True
                time.sleep(0.1)
            if not path.exists():
                return
        raise self._refusal(holder.name)

    def _refusal(self, holder: str) -> InputError:
        return InputError(
            f"{self._control.parent} is in use by {holder}. Wait for it or stop it; `concap status` shows its progress."
        )

    def _keep(self) -> None:
        while not self._lost and not self._stop.wait(HEARTBEAT_SECONDS):
            with contextlib.suppress(OSError):  # a hiccup of the file system is not a loss
                self._lost = not self._is_held()
                if not self._lost:
                    os.utime(self._path)
