"""Files and folders that appear, and vanish, whole or not at all, on local and on network file systems.

A network file system differs in two ways. A file that is deleted while it is open lingers under a hidden name, and
its folder cannot be removed until it is closed. And a host that has once found a name absent may go on believing so
after another host has made it.
"""

import contextlib
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

import xxhash

from concap_scale.errors import InputError

Folder = str | os.PathLike[str]

PARTIAL = ".partial"
LINGERING = (".nfs", ".fuse_hidden")  # The names of deleted files that are still open begin like this.
CACHE_SECONDS = 75.0  # This is longer than NFS caches a name or a file's attributes by default.
PAGE_SUFFIXES = (".html", ".htm")
FIGURE_SUFFIXES = (".png", ".pdf", ".svg")
RECORD = ".concap-files"  # It lists the hashes of the files that we have written to its folder.


def partial_name(folder: Path) -> Path:
    return folder / f"{uuid.uuid4().hex}{PARTIAL}"


def is_partial(path: Path) -> bool:
    """Whether this is one of our temporary names, and not a user's `download.partial`."""
    return path.suffix == PARTIAL and re.fullmatch("[0-9a-f]{32}", path.stem) is not None


def is_debris(path: Path) -> bool:
    """Whether this is an unfinished write of ours, or a deleted file that something still has open."""
    return is_partial(path) or path.name.startswith(LINGERING)


def exists(path: Path) -> bool:
    """Whether `path` exists for any host. A name that its folder lists is waited for until it can be opened here."""
    deadline = time.monotonic() + CACHE_SECONDS
    while not os.path.lexists(path):
        unseen = next((part for part in (path, *path.parents) if os.path.lexists(part.parent)), path)
        try:
            if unseen.name not in os.listdir(unseen.parent) or time.monotonic() > deadline:  # noqa: PTH208
                return False
        except OSError:
            return False
        time.sleep(0.02)
    return True


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except FileExistsError:  # Another host has made a part of the path. Wait until this one sees it too.
        exists(path)
        path.mkdir(parents=True, exist_ok=True)


@contextlib.contextmanager
def replacing(path: Path, *, staging: Path | None = None, durable: bool = False) -> Iterator[BinaryIO]:
    """Open a file under a temporary name in `staging`, and rename it to `path` when the block ends.

    Without `durable` a power cut can still leave a torn file, which is why every chunk has a checksum.
    `staging` is never created here: a writer whose staging folder is gone has lost the run, and must fail.
    """
    if staging is None:
        make_folder(path.parent)
    partial = partial_name(staging or path.parent)
    try:
        with partial.open("wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        make_folder(path.parent)
        partial.replace(path)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise


def write_file(path: Path, *parts: bytes | memoryview, staging: Path | None = None, durable: bool = False) -> None:
    """Write the buffers `parts` as one file, whole or not at all."""
    with replacing(path, staging=staging, durable=durable) as file:
        file.writelines(parts)


def delete_folder(path: Path) -> None:
    """Delete a folder that nobody uses any more. Files that have only just been closed may linger for a moment."""
    for pause in (0.01, 0.1, 0.5, 0):
        shutil.rmtree(path, ignore_errors=True)
        if not path.exists():
            return
        time.sleep(pause)


def remove_tree(path: Path, staging: Path) -> None:
    """Remove a folder in one step, as far as any reader can tell. What cannot be deleted yet stays in `staging`."""
    if exists(path):
        delete_folder(path.rename(partial_name(staging)))


def check_output(path: str | os.PathLike[str], suffixes: Sequence[str] = ()) -> Path:
    """Refuse, before the work, a path that the file could not be written to."""
    file = Path(path).expanduser()
    if suffixes and file.suffix.lower() not in suffixes:
        raise InputError(f"Found the file name {os.fspath(path)!r}. End it in {' or '.join(suffixes)}.")
    folder = next(parent for parent in (*file.absolute().parents, Path("/")) if parent.exists())
    if file.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"Cannot write the file {os.fspath(path)!r}. Choose a file in a folder that is writable.")
    return file


def write_output(path: str | os.PathLike[str], content: bytes) -> None:
    """Write a file that the user named, whole or not at all, and make its folder if need be."""
    write_file(check_output(path), content)


def write_folder_of_files(folder: Path, files: Mapping[str, bytes], *, is_all_ours: bool = False) -> None:
    """Write files whose names are ours into a folder that the user named, or refuse to replace one of theirs.

    A file is ours if it is just as we wrote it. `is_all_ours` vouches for a folder that has no record of that yet.
    """
    record = folder / RECORD
    ours = {xxhash.xxh3_64_hexdigest(content) for content in files.values()}
    if record.exists():
        ours.update(record.read_text().split())
    present = [name for name in files if check_output(folder / name).exists()]
    theirs = [name for name in present if xxhash.xxh3_64_hexdigest((folder / name).read_bytes()) not in ours]
    if theirs and (record.exists() or not is_all_ours):
        raise InputError(
            f"{folder} holds {', '.join(theirs)}, which would be replaced, and concap-scale has no record of writing "
            "them as they are. Move them away, or choose another folder."
        )
    write_file(record, "\n".join(sorted(ours)).encode())
    for name, content in files.items():
        write_file(folder / name, content)


def check_default_page(path: Path) -> Path:
    """Refuse to replace a file that has the default name of a report, unless it is one."""
    if check_output(path).exists() and b"<footer>Written by concap-scale" not in path.read_bytes():
        raise InputError(f"{path} exists, and is not a report of concap-scale. Name the page with --out.")
    return path
