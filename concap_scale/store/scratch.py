"""Where a run goes when the caller wants only its result."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

from concap_scale.errors import InputError
from concap_scale.files import delete_folder
from concap_scale.options import Resources


def _in_ram(folder: Path) -> bool:
    mounts = [mount for mount in psutil.disk_partitions(all=True) if folder.resolve().is_relative_to(mount.mountpoint)]
    return bool(mounts) and max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype in ("tmpfs", "ramfs")


def scratch_root() -> Path:
    """The temporary folder, unless that is held in memory, as /tmp is on many systems."""
    folders = [Path(tempfile.gettempdir()), Path("/var/tmp"), Path.home(), Path.cwd()]
    return next((folder for folder in folders if os.access(folder, os.W_OK) and not _in_ram(folder)), folders[0])


@contextlib.contextmanager
def folder_or_scratch(out: str | os.PathLike[str] | None, resources: Resources) -> Iterator[str | os.PathLike[str]]:
    """Give `out`, or a private folder that is removed on success. After a failure the error says where it is."""
    if out is not None:
        yield out
        return
    if resources.external:
        raise InputError("A cluster needs --out: a folder on a file system that all its workers share.")
    path = Path(tempfile.mkdtemp(".zarr", "concap-", scratch_root()))
    try:
        yield path
    except BaseException as error:
        if any(path.glob("*")):
            error.add_note(f"The work so far is in {path}; give that as --out to continue, or delete it.")
        else:
            delete_folder(path)
        raise
    delete_folder(path)
