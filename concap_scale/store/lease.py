"""Makes a driver the only writer of a folder, even on a file system that several hosts share.

The driver holds `control/lease-<n>` with the highest n, and touches it as a heartbeat. Taking over means creating n + 1
exclusively, so of two contenders only one wins. On the holder's own host its process is looked up, and nobody waits.
From another host, the lease is free once its heartbeat has been silent for a while.

`filelock.SoftFileLease` does not serve. It makes each contender sit out the whole silence, however old the last beat,
and takes the lease in a copied or moved folder for a live one.
"""

import contextlib
import io
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import psutil

from concap_scale.errors import ConcapError, InputError
from concap_scale.files import CACHE_SECONDS, LINGERING, exists, is_debris, make_folder, partial_name, remove_tree
from concap_scale.remarks import warn
from concap_scale.store.metadata import Damaged

HEARTBEAT_SECONDS = 2.0
SILENCE_SECONDS = CACHE_SECONDS
LOST = "was moved, deleted or taken over by another driver while this one was at work. Its finished blocks are kept."


def _identify_machine() -> str:
    """Return a name for the space in which this process's id is unique: its boot and namespace, or else its host."""
    with contextlib.suppress(OSError):
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {Path('/proc/self/ns/pid').readlink()}"
    return socket.gethostname()


def _find_start_time(pid: int) -> float | None:
    """Return the seconds from boot to the start of a living process. They tell it from a later one with its id."""
    try:
        process = psutil.Process(pid)
        return None if process.status() == psutil.STATUS_ZOMBIE else process.create_time() - psutil.boot_time()
    except psutil.NoSuchProcess:
        return None


def _list_leases(control: Path) -> dict[int, Path]:
    listed = control.glob("lease-*") if exists(control) else ()
    return {int(path.name[6:]): path for path in listed if path.name[6:].isdecimal() and exists(path)}


def _read_lease(path: Path) -> bytes:
    with contextlib.suppress(FileNotFoundError):
        return path.read_bytes()
    return b""


def _read_heartbeat(path: Path) -> float | None:
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:  # opening refreshes NFS's cache
        return os.fstat(file.fileno()).st_mtime
    return None


class _Holder(NamedTuple):
    name: str
    is_here: bool  # on this machine, where it is known to be alive


def _find_holder(path: Path) -> _Holder | None:
    """Return who holds the lease, or None if they are known to be dead or it is a copy of another folder's."""
    try:
        holder = json.loads(path.read_bytes())
        # Some file systems number their inodes anew on each host, or for each name of a file.
        original = holder["inode"] == path.stat().st_ino or holder.get("folder") == str(path.parent.resolve())
        is_here = holder["machine"] == _identify_machine()
        if is_here:
            started = _find_start_time(holder["pid"])
            if started is None or abs(started - holder["started"]) >= 2:
                return None
        return _Holder(f"process {holder.get('pid')} on {holder.get('host')}", is_here) if original else None
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None


def has_lease(control: Path) -> bool:
    """Say whether a driver has not given its lease back: it is at work, or it was killed."""
    return bool(_list_leases(control))


def find_driver(control: Path) -> str | None:
    """Name the driver that seems to be at work, if there is one, without waiting to be sure."""
    for path in _list_leases(control).values():
        holder = _find_holder(path)
        if holder and (holder.is_here or time.time() - (_read_heartbeat(path) or 0) < SILENCE_SECONDS):
            return holder.name
    return None


class Lease:
    """Holds the lease in `control` during a `with` block, and refuses to enter while another driver has it."""

    def __init__(self, control: Path) -> None:
        self._control = control
        self._stop = threading.Event()
        self._lost = False
        self._text = b""
        self._file: BinaryIO = io.BytesIO()

    def __enter__(self) -> "Lease":
        make_folder(self._control)
        earlier = _list_leases(self._control)
        self._path = self._control / f"lease-{max(earlier, default=0) + 1}"
        draft = partial_name(self._control)
        try:
            draft.touch()
            self._take(draft, {path: _read_lease(path) for path in earlier.values()})
            draft.unlink(missing_ok=True)
            self._file = self._path.open("r+b", buffering=0)  # only now, or the draft would linger on NFS
            threading.Thread(target=self._keep_beating, name="concap-lease", daemon=True).start()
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
        """Raise if the heartbeat has found the lease gone or taken over."""
        if self._lost:
            raise ConcapError(f"{self._control.parent} {LOST}")

    def _is_held(self) -> bool:
        return bool(self._text) and _read_lease(self._path) == self._text

    def _take(self, draft: Path, earlier: dict[Path, bytes]) -> None:
        """Wait out the `earlier` leases, given with their contents, and then make `draft` the only one."""
        now = draft.stat()  # the file system's clock is the one that all hosts share
        for path in earlier:
            self._wait_until_free(path, now.st_mtime)
        me = {
            "host": socket.gethostname(),
            "machine": _identify_machine(),
            "pid": os.getpid(),
            "started": _find_start_time(os.getpid()),
        }
        where = {"inode": now.st_ino, "folder": str(self._control.resolve()), "token": uuid.uuid4().hex}
        self._text = json.dumps(me | where).encode()
        draft.write_bytes(self._text)
        self._link_draft(draft)
        # Numbers start again once a lease is released, so a driver that came meanwhile may hold a lower one.
        others = [path for path in _list_leases(self._control).values() if path != self._path]
        if any(_read_lease(path) not in (b"", earlier.get(path)) for path in others):
            raise self._refusal("a driver that has just started")
        for path in others:
            path.unlink(missing_ok=True)

    def _link_draft(self, draft: Path) -> None:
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
        """Return once nobody holds `path`, or refuse if its holder is alive. `now` is on the file system's clock."""
        holder, beat = _find_holder(path), _read_heartbeat(path)
        if holder is None or beat is None:
            return
        if not holder.is_here:
            start, patience, told = time.monotonic(), SILENCE_SECONDS - max(0, now - beat), False
            while _read_heartbeat(path) == beat:
                waited = time.monotonic() - start
                if waited >= patience:
                    return
                if waited > 2 * HEARTBEAT_SECONDS and not told:
                    silent = f"{holder.name} last held {self._control.parent}, and has gone silent."
                    warn(f"{silent} Taking over in {patience - waited:.0f} s.")
                    told = True
                time.sleep(0.1)
            if not path.exists():
                return
        raise self._refusal(holder.name)

    def _refusal(self, holder: str) -> InputError:
        return InputError(
            f"{self._control.parent} is in use by {holder}. Wait for it or stop it; `concap status` shows its progress."
        )

    def _keep_beating(self) -> None:
        while not self._lost and not self._stop.wait(HEARTBEAT_SECONDS):
            with contextlib.suppress(OSError):  # a hiccup of the file system is not a loss
                self._lost = not self._is_held()
                if not self._lost:
                    os.utime(self._path)


def is_vacant(folder: Path) -> bool:
    """Return whether the folder is empty, apart from a job's files and those of a driver that has not claimed it."""
    return (
        folder.is_dir()
        and all(child.name == "control" or is_debris(child) for child in folder.iterdir())
        and all(
            child.name.startswith(("lease-", "job.", "job-")) or is_debris(child) for child in folder.glob("control/*")
        )
    )


def _delete_staged(path: Path) -> None:
    """Delete a file or a folder. A folder is renamed first, so that nobody can add to it while it is emptied."""
    with contextlib.suppress(FileNotFoundError):
        if exists(path) and path.is_dir():
            remove_tree(path, path.parent)
        elif not path.name.startswith(LINGERING):
            path.unlink()


@contextlib.contextmanager
def refusing_unwritable(folder: Path) -> Iterator[None]:
    """Refuse, with its cause, a folder that the block cannot make or write to."""
    try:
        yield
    except (PermissionError, NotADirectoryError, FileExistsError) as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Choose another folder.") from None


@contextlib.contextmanager
def hold_folder(folder: Path, claim: Callable[[], None]) -> Iterator[tuple[Lease, Path]]:
    """Take the folder's lease, call `claim` to mark the folder as ours, and give the lease with a staging folder.

    Every write passes through the staging folder, which lives only as long as the hold. Tasks can outlive their
    driver, and without it they can write nothing: not under a later driver, nor into a new run at the same path.
    """
    shared = folder / "control" / "staging"
    own = shared / uuid.uuid4().hex
    with contextlib.ExitStack() as stack:
        with refusing_unwritable(folder):
            make_folder(folder)
            lease = stack.enter_context(Lease(shared.parent))
        claim()
        make_folder(shared)
        for earlier in list(shared.iterdir()):
            _delete_staged(earlier)
        try:
            own.mkdir()
            yield lease, own
        except Exception as error:
            if isinstance(error, FileNotFoundError | Damaged) and not own.exists():
                raise ConcapError(f"{folder} {LOST}") from None
            raise
        finally:
            with contextlib.suppress(OSError):
                _delete_staged(own)
                shared.rmdir()
