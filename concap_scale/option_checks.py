"""Checks the value of one option, and converts it to the form that the settings keep.

Each check takes the value and the name of its flag, and raises `InputError` for a value that it cannot use.
"""

import contextlib
import csv
import functools
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from datetime import timedelta
from numbers import Real
from typing import Any

import numpy as np

from concap_scale import factories
from concap_scale.errors import InputError, whole_number
from concap_scale.remarks import DOUBTS, REFUSALS

Checker = Callable[[Any, str], object]


def at_least(least: int) -> Checker:
    """Return a check for a whole number of `least` or more."""
    return functools.partial(whole_number, least=least)


def one_of(*choices: str) -> Checker:
    """Return a check for one of these names."""

    def check_choice(given: str, flag: str) -> str:
        if given not in choices:
            raise InputError(f"{flag} is one of {', '.join(choices)}, not {given!r}.")
        return given

    return check_choice


def above_zero(meaning: str) -> Checker:
    """Return a check for a finite number above 0, which a refusal calls `meaning`."""

    def check_number(given: object, flag: str) -> float:
        if not isinstance(given, Real) or not 0 < float(given) < math.inf:
            raise InputError(f"{flag} takes {meaning} above 0, not {given!r}.")
        return float(given)

    return check_number


def check_size(given: str | float, flag: str) -> int:
    """Return the bytes in a size such as 4GB."""
    from dask.utils import parse_bytes

    with contextlib.suppress(ValueError, TypeError, AttributeError, OverflowError):
        size = parse_bytes(given)
        if size > 0 and any(map(str.isdigit, str(given))):
            return size
    raise InputError(f"{flag} takes a size such as 4GB or 512MiB, not {given!r}.")


def check_seconds(limit: str | float | timedelta) -> float:
    """Return the seconds in a time limit. Text must name its unit, since `--within 6` could mean any."""
    from dask.utils import parse_timedelta

    has_unit = not isinstance(limit, str) or (limit[-1:].isalpha() and any(map(str.isdigit, limit)))
    with contextlib.suppress(ValueError, KeyError, TypeError):
        seconds = float(parse_timedelta(limit)) if has_unit else 0
        if 0 < seconds < math.inf:
            return seconds
    raise InputError(f"--within takes one number and a unit, such as 90m, 6h or 1.5d, not {limit!r}.")


def literal_texts(arguments: Mapping[str, object]) -> list[str]:
    """Return a factory's arguments as the texts that --model-arg takes."""
    return [f"{name}={value!r}" for name, value in arguments.items()]


def check_model_args(given: Mapping[str, object] | Sequence[str], _: str) -> dict[str, object]:
    """Return the arguments in a mapping or in the flags' texts. They must be literals, since the run records them."""
    if not isinstance(given, Mapping):
        return factories.parse_model_args([given] if isinstance(given, str) else given)
    plain = {name: value.item() if isinstance(value, np.generic) else value for name, value in given.items()}
    for name, value in factories.parse_model_args(literal_texts(plain)).items():
        if type(value) is not type(plain[name]) or value != plain[name]:
            raise InputError(
                f"model_args has a {type(plain[name]).__name__} for {name}, and a run can record only literals: "
                "numbers, text, and lists, tuples or dicts of them. Make the object inside the factory."
            )
    return plain


def check_outputs_chosen(given: Sequence[int], flag: str) -> tuple[int, ...]:
    """Return the outputs in ascending order, so that a tie goes to the same class as it does in the whole model."""
    plain = given.tolist() if hasattr(given, "tolist") else given  # NumPy cannot read a tensor on a GPU
    chosen = np.atleast_1d(plain)
    if chosen.dtype == bool and len(chosen) > 1:  # a mask over the outputs
        chosen = np.flatnonzero(chosen)
    outputs = [whole_number(output, flag, 0) for output in chosen.tolist()]
    if not outputs or len(set(outputs)) < len(outputs):
        raise InputError(f"{flag} takes one or more different numbers, not {outputs}.")
    return tuple(sorted(outputs))


def check_one_layer(given: str | Sequence[str], _: str) -> str:
    names = [given] if isinstance(given, str) else list(dict.fromkeys(given))
    if len(names) != 1:
        raise InputError(
            f"A run measures at one layer, and --layer names {len(names)}: {', '.join(map(str, names))}. "
            "Use `concap layers` for a profile over several."
        )
    return names[0]


def check_class_names(given: str | Sequence[str | int], _: str) -> tuple[str, ...]:
    """Return the names in a list, or in a text that is written as a line of CSV."""
    listed = next(csv.reader([given], skipinitialspace=True), []) if isinstance(given, str) else given
    if isinstance(listed, Mapping | Set):
        raise InputError(f"`classes` is a {type(listed).__name__}. Give a list of the names, in the model's order.")
    names = tuple(re.sub(r"^(-?\d+)\.0$", r"\1", str(name).strip()) for name in listed)  # Targets 1.0 and 1 are alike.
    if len(set(names)) < max(2, len(names)) or not all(names):
        raise InputError(f"--classes takes two or more different names, separated by commas, not {given!r}.")
    return names


def checked_encoding(name: str, flag: str = "--encoding") -> str:
    try:
        "".encode(name)
    except (LookupError, TypeError):
        raise InputError(f"{flag} takes the name of an encoding, such as utf-8 or cp1251, not {name!r}.") from None
    return name


def check_columns(given: str | int | Sequence[str | int], _: str) -> tuple[str | int, ...]:
    return (given,) if isinstance(given, str | int) else tuple(given)


def check_codes(given: str | Iterable[str], flag: str) -> tuple[str, ...]:
    codes = (given,) if isinstance(given, str) or not isinstance(given, Iterable) else tuple(given)
    for code in codes:
        if code not in (*REFUSALS, *DOUBTS):
            raise InputError(f"{flag} takes the code of a refusal, not {code!r}. They are: {', '.join(REFUSALS)}.")
    return codes
