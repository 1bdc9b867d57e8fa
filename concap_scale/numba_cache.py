"""Numba's cache only saves time, so it should load quickly, and a run must not end because it cannot be written."""

import functools
import warnings
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core.runtime import rtsys

from concap_scale.errors import ConcapWarning


def kernel(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Compile a serial kernel that releases the GIL: Dask's threads supply the parallelism."""
    try:
        dispatcher = numba.njit(nogil=True, cache=True, error_model="numpy", **options)(function)
    except RuntimeError:  # no writable folder for the cache
        return numba.njit(nogil=True, error_model="numpy", **options)(function)
    if index := getattr(getattr(dispatcher, "_cache", None), "_cache_file", None):
        # Numba watches only a kernel's own file, but helpers and constants from the files beside it are compiled in.
        index._source_stamp = index._source_stamp, _checksum(Path(function.__code__.co_filename).parent)
    return quick_to_load(forgiving(dispatcher))


@functools.cache
def _checksum(folder: Path) -> int:
    return zlib.crc32(b"".join(file.read_bytes() for file in sorted(folder.glob("*.py"))))


def forgiving(dispatcher: Any) -> Any:
    """Have a function that was compiled with `cache=True` warn, instead of raising, when it cannot be saved."""
    if (cache := getattr(dispatcher, "_cache", None)) is None:  # NUMBA_DISABLE_JIT leaves the plain function
        return dispatcher
    save = cache.save_overload

    def save_or_warn(*arguments: Any) -> None:
        try:
            save(*arguments)
        except OSError as error:
            _warn_once(cache.cache_path, error.strerror)

    cache.save_overload = save_or_warn
    return dispatcher


def quick_to_load(dispatcher: Any) -> Any:
    """Have a cached function load without the rest of Numba's compiler, which imports SciPy's linear algebra too.

    That takes half a second, and machine code needs only Numba's run-time. A function that is not in the cache is
    compiled as usual.
    """
    cache: Any = getattr(dispatcher, "_cache", None)
    if (load := getattr(cache, "_load_overload", None)) is None:
        return dispatcher

    def load_alone(signature: Any, context: Any) -> Any:
        rtsys.initialize(context)
        try:
            return load(signature, context)
        except OSError:  # a cache that cannot be read is an empty one
            return None

    cache.load_overload = load_alone
    return dispatcher


@functools.cache
def _warn_once(folder: str, reason: str) -> None:
    warnings.warn(
        f"Numba cannot save its compiled kernels in {folder} ({reason}), so each run compiles them again. "
        "Free some space there, or set NUMBA_CACHE_DIR to another folder.",
        ConcapWarning,
        stacklevel=2,
    )
