"""Keeps a run, which holds a copy of the user's data, from anyone who cannot read that data."""

import itertools
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

from concap_scale.remarks import warn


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
    """Close the run's folder to its group, and to others, unless they can read every one of `sources`."""
    own, closed = run.stat(), 0
    for source in sources:
        for path, needed in _guards(source.resolve(), run.resolve()):
            found = path.stat()
            if not found.st_mode & needed:
                closed |= stat.S_IRWXO
            if not found.st_mode & (needed << 3 if found.st_gid == own.st_gid else needed):
                closed |= stat.S_IRWXG
    if own.st_mode & closed:
        try:
            run.chmod(stat.S_IMODE(own.st_mode) & ~closed)
        except OSError as error:  # The folder is another user's, or its file system has no modes.
            message = f"{run} is more readable than its data, and its mode cannot be changed ({error.strerror})."
            warn(message)
