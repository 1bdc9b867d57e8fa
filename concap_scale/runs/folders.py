"""Chooses the folder that work is kept in, and keeps it from those who may not read its inputs."""

import contextlib
import errno
import itertools
import os
import stat
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import psutil

from concap_scale.errors import ConcapError, InputError
from concap_scale.files import Folder, delete_folder
from concap_scale.remarks import refuse
from concap_scale.settings import Resources
from concap_scale.store.lease import is_vacant
from concap_scale.store.metadata import Damaged, read_document


def is_in_ram(folder: Path) -> bool:
    mounts = [mount for mount in psutil.disk_partitions(all=True) if folder.resolve().is_relative_to(mount.mountpoint)]
    return bool(mounts) and max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype in ("tmpfs", "ramfs")


def scratch_root() -> Path:
    """Return the temporary folder, unless that is held in memory, as /tmp is on many systems."""
    folders = [Path(tempfile.gettempdir()), Path("/var/tmp"), Path.home(), Path.cwd()]
    return next((folder for folder in folders if os.access(folder, os.W_OK) and not is_in_ram(folder)), folders[0])


@contextlib.contextmanager
def folder_or_scratch(out: Folder | None, resources: Resources, *, outlives_failure: bool = False) -> Iterator[Folder]:
    """Give `out`, or a private folder that is removed afterwards. If it outlives a failure, the error names it."""
    if out is not None:
        yield out
        return
    if resources.external:
        raise InputError("A cluster needs --out: a folder on a file system that all its workers share.")
    path = Path(tempfile.mkdtemp(".zarr", "concap-", scratch_root()))
    try:
        yield path
    except BaseException as error:
        if outlives_failure and any(path.glob("*")):
            error.add_note(f"The work so far is in {path}; give that as --out (to `report`, as --work) or delete it.")
        else:
            delete_folder(path)
        raise
    delete_folder(path)


def require_own_folder(out: Folder, marker: Mapping[str, int]) -> Path:
    """Refuse a folder that is neither new, nor empty, nor one that was given `marker`."""
    if "://" in os.fspath(out):
        raise InputError(f"{out} is a URL, but an analysis needs a file system. Use a folder.")
    path = Path(out).expanduser().absolute()
    if not path.exists() or is_vacant(path):
        return path
    with contextlib.suppress(Damaged, NotADirectoryError):
        if marker.items() <= read_document(path).items():
            return path
    raise InputError(f"{path} holds something other than this kind of analysis. Choose a new or empty folder.")


@contextlib.contextmanager
def explaining_disk_errors(path: Path) -> Iterator[None]:
    """Turn a full or read-only disk into a message that says how to go on."""
    try:
        yield
    except OSError as error:
        if error.errno == errno.EROFS:
            raise InputError(f"Cannot write to {path}: {error.strerror}. Copy the run elsewhere.") from None
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise ConcapError(
            f"The disk that holds {path} is full ({error.strerror}). The finished blocks are kept: "
            "free some space or move the run, then resume it."
        ) from None


def _guards(source: Path, run: Path) -> Iterator[tuple[Path, int]]:
    """Yield each path that stands between a reader and `source`, with the permission that they need on it.

    The folders that also lie above the run guard both alike, and are left out.
    """
    for folder in source.parents:
        if folder not in run.parents:
            yield folder, stat.S_IXOTH
    for path in itertools.chain([source], source.rglob("*")):
        if path.exists():
            yield path, stat.S_IXOTH if path.is_dir() else stat.S_IROTH


def restrict_to_readers_of(sources: Iterable[Path], run: Path) -> None:
    """Close a run's folder to its group, and to others, unless they can read every one of `sources`."""
    own, closed = run.stat(), 0
    guards = (guard for source in sources for guard in _guards(source.resolve(), run.resolve()))
    for path, needed in guards:
        found = path.stat()
        if not found.st_mode & needed:
            closed |= stat.S_IRWXO
        if not found.st_mode & (needed << 3 if found.st_gid == own.st_gid else needed):
            closed |= stat.S_IRWXG
        if closed == stat.S_IRWXO | stat.S_IRWXG:
            break
    if own.st_mode & closed:
        with contextlib.suppress(OSError):  # The folder may be another user's, or its file system may have no modes.
            run.chmod(stat.S_IMODE(own.st_mode) & ~closed)
    if run.stat().st_mode & closed:
        refuse(
            "readable_copy",
            f"{run} can be read by users who cannot read the data that it would hold a copy of, and its mode cannot "
            "be changed. Choose a folder of your own.",
        )
