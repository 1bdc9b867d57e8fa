"""The folders that each release wrote. They are kept in storage/, one archive for each, and unpacked once."""

import functools
import tarfile
import tempfile
from pathlib import Path

STORAGE = Path(__file__).parents[1] / "storage"


@functools.cache
def _unpacked():
    folder = tempfile.TemporaryDirectory(prefix="concap-frozen-")
    for path in STORAGE.glob("format-*.tar.gz"):
        with tarfile.open(path) as archive:
            archive.extractall(folder.name, filter="data")
    return folder


def frozen_folder(name):
    """Return a folder at the top of an archive, such as `format-2`. Copy it to write to it."""
    return Path(_unpacked().name, name)
