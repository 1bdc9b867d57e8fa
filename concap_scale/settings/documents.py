"""Settings read back from the JSON that a run stores."""

import dataclasses
from typing import Any, TypeVar

T = TypeVar("T")


def from_known(settings: type[T], document: dict[str, Any]) -> T:
    """A dataclass from JSON. Keys that a later version of the same format has added are ignored."""
    known = {field.name for field in dataclasses.fields(settings)}  # type: ignore[arg-type]
    return settings(**{key: value for key, value in document.items() if key in known})
