"""How an option appears on the command line and in help texts."""

import functools
from typing import Any, NamedTuple, get_type_hints


class Flag(NamedTuple):
    """`kind` is the type that the text of the flag becomes, or None for an option that only Python has.

    A tuple type stands for values separated by commas, and a list type for a flag that may be repeated.
    """

    kind: Any
    metavar: str
    help: str
    singular: str = ""  # the name of a repeated flag, where it differs from the keyword


@functools.cache
def flags_of(options: type) -> dict[str, Flag]:
    """The flag of each key of a TypedDict of options."""
    return {name: hint.__metadata__[0] for name, hint in get_type_hints(options, include_extras=True).items()}
