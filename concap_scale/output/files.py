"""Files that a user asks for: a page, a figure, a table."""

import os
from collections.abc import Sequence
from pathlib import Path

from concap_scale.atomic import write_file
from concap_scale.errors import InputError

FIGURE_SUFFIXES = (".png", ".pdf", ".svg")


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
