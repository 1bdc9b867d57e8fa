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
    """One of `format-1`, `format-1-analyses`, `format-2`, `format-3` and `format-3-doubted`. Copy it to write to it."""
    return Path(_unpacked().name, name)
