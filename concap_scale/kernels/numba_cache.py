"""Numba's cache only saves time, so a run must not end because it cannot be written."""

import functools
import warnings
from typing import Any

from concap_scale.errors import ConcapWarning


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


@functools.cache
def _warn_once(folder: str, reason: str) -> None:
    warnings.warn(
        f"Numba cannot save its compiled kernels in {folder} ({reason}), so each run compiles them again. "
        "Free some space there, or set NUMBA_CACHE_DIR to another folder.",
        ConcapWarning,
        stacklevel=2,
    )
