"""What can go wrong, by what the caller should do about it."""

from numbers import Integral
from typing import TypeVar

E = TypeVar("E", bound=Exception)

SEE_DOCTOR = "Run `concap doctor` on this node, or use --device cpu."


class ConcapError(Exception):
    """A failure with a message written for the user. Finished work is kept."""


class InputError(ConcapError, ValueError):
    """Bad input or a refused plan: the same call will fail again until something is changed.

    Attributes:
        codes: The codes of the refusals in the message, which `accept=` takes. Other bad input has none.
    """

    codes: tuple[str, ...] = ()


class Stopped(BaseException):
    """The run was asked to stop, and can be resumed. Like Ctrl-C, it passes through `except Exception`."""


class ConcapWarning(UserWarning):
    """The run goes on, and there is something to know about it or about its value."""


def device_error(kind: type[E], diagnosis: str, advice: str = SEE_DOCTOR) -> E:
    """Make the error for a device that cannot be used. It keeps its `diagnosis` apart, for use with other advice."""
    error = kind(f"{diagnosis}. {advice}")
    vars(error)["diagnosis"] = diagnosis
    return error


class Doubt(str):
    """A sentence that casts doubt on a value. Its wording may change, so a program should choose by its `code`."""

    code: str

    def __new__(cls, code: str, text: str) -> "Doubt":
        self = super().__new__(cls, text)
        self.code = code
        return self

    def __reduce__(self) -> tuple[type["Doubt"], tuple[str, str]]:
        return Doubt, (self.code, str(self))


def whole_number(value: object, flag: str, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{flag} takes whole numbers of {least} or more, not {value!r}.")
    return int(value)
