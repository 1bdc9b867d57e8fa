"""What can go wrong, by what the caller should do about it."""

import contextlib
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from numbers import Integral

_doubts: ContextVar[list[str]] = ContextVar("doubts")


class ConcapError(Exception):
    """A failure with a message written for the user. Finished work is kept."""


class InputError(ConcapError, ValueError):
    """Bad input or a refused plan: the same call will fail again until something is changed."""


class Stopped(BaseException):
    """The run was asked to stop, and can be resumed. Like Ctrl-C, it passes through `except Exception`."""


class ConcapWarning(UserWarning):
    """The run goes on, but its result may not mean what the user thinks."""


def doubt(message: str) -> None:
    """Warn of something that casts doubt on a value. A run that is being opened keeps the message as a note."""
    _doubts.get([]).append(message)
    warnings.warn(message, ConcapWarning, stacklevel=3)


@contextlib.contextmanager
def collecting_doubts(messages: list[str]) -> Iterator[None]:
    """Append to `messages` every doubt that this thread raises inside the block."""
    token = _doubts.set(messages)
    try:
        yield
    finally:
        _doubts.reset(token)


def whole_number(value: object, flag: str, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{flag} takes whole numbers of {least} or more, not {value!r}.")
    return int(value)
