"""Files that a user asks for: a page, a figure, a table."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import xxhash

from concap_scale.atomic import write_file
from concap_scale.errors import InputError

FIGURE_SUFFIXES = (".png", ".pdf", ".svg")
RECORD = ".concap-files"  # lists the hashes of the files that we have written to its folder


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
    """The file appears whole or not at all, and its folder is made if need be."""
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
