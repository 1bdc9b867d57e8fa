"""Compiles Numba kernels, with a cache that loads quickly and that cannot end a run by being damaged or full.

Numba has no public way to change its cache. Where a private attribute is missing, kernels load slowly or are compiled.
"""

import functools
import hashlib
import pickle
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import ParamSpec, TypeVar

import numba
from numba.core.base import BaseContext
from numba.core.runtime import rtsys
from numba.core.serialize import dumps

from concap_scale.files import write_file
from concap_scale.remarks import warn

P = ParamSpec("P")
T = TypeVar("T")


def kernel(function: Callable[P, T], **options: object) -> Callable[P, T]:
    """Compile a serial kernel that releases the GIL: Dask's threads supply the parallelism."""
    compiled = functools.partial(numba.njit, function, nogil=True, error_model="numpy", **options)
    try:
        dispatcher = compiled(cache=True)
    except RuntimeError:  # There is no writable folder for the cache.
        return compiled()
    cache = getattr(dispatcher, "_cache", None)
    if cache is None or not hasattr(cache, "_cache_file"):
        return compiled()
    cache._cache_file = _CheckedFiles(Path(cache.cache_path), function)
    if hasattr(cache, "_load_overload"):
        cache.load_overload = functools.partial(_load_without_compiler, cache._load_overload)
    return dispatcher


def _load_without_compiler(load: Callable[[object, BaseContext], T], signature: object, context: BaseContext) -> T:
    """Load machine code with only Numba's run-time. The rest of its compiler takes half a second to import."""
    rtsys.initialize(context)
    return load(signature, context)


class _CheckedFiles:
    """Keeps each compiled form of a kernel in a file that begins with a checksum of its contents and their sources.

    Numba's own files have no checksum, so a damaged one raises or crashes. And it watches only a kernel's own source,
    although helpers and constants from the files beside it are compiled in.
    """

    def __init__(self, folder: Path, function: Callable[..., object]) -> None:
        self._folder, self._name = folder, f"{function.__module__}.{function.__name__}"
        self._sources = _checksum(Path(function.__code__.co_filename).parent)

    def load(self, key: object) -> object:
        """Return None for a file that is missing, stale or damaged. Numba then compiles the kernel and saves it."""
        try:
            stored = self._path(key).read_bytes()
        except OSError:
            return None
        seal, contents = stored[:4], stored[4:]
        return pickle.loads(contents) if seal == self._seal(contents) else None

    def save(self, key: object, code: object) -> None:
        contents = dumps(code)
        try:
            write_file(self._path(key), self._seal(contents), contents)
        except OSError as error:
            _warn_once(self._folder, error.strerror)

    def _path(self, key: object) -> Path:
        form = hashlib.sha256(repr((key, numba.__version__, sys.version_info[:2])).encode())
        return self._folder / f"{self._name}-{form.hexdigest()[:16]}.nbc"

    def _seal(self, contents: bytes) -> bytes:
        return zlib.crc32(contents, self._sources).to_bytes(4)


@functools.cache
def _checksum(folder: Path) -> int:
    return zlib.crc32(b"".join(file.read_bytes() for file in sorted(folder.glob("*.py"))))


@functools.cache
def _warn_once(folder: Path, reason: str) -> None:
    warn(
        f"Numba cannot save its compiled kernels in {folder} ({reason}), so each run compiles them again. "
        "Free some space there, or set NUMBA_CACHE_DIR to another folder."
    )
