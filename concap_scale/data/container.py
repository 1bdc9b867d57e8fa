"""The options that every reader takes, the contents that it returns, and the messages that readers share."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import numpy as np

from concap_scale.data.dataset import Dataset
from concap_scale.data.selection import Selection
from concap_scale.errors import ConcapError, InputError

_MAX_LISTED = 20


@dataclass(frozen=True)
class ReadOptions:
    """How to open a source. Whatever must be closed afterwards goes on `stack`."""

    stack: ExitStack
    allow_pickle: bool = False
    label_column: str | int | None = None
    resize: tuple[int, ...] | None = None  # the common size for images that differ in size
    selection: Selection = field(default_factory=Selection)  # loaders apply it, since every row costs them work
    classes: bool = False  # the source holds targets, which may be names


@dataclass(frozen=True)
class Contents:
    """An opened source, with the targets that it holds itself."""

    data: Dataset
    targets: Dataset | None = None
    indices: np.ndarray | None = None  # set if the reader has applied the selection: each row's source row
    n_source_rows: int | None = None  # the rows before that selection, if their number is known
    shuffled: bool = False
    has_columns: bool = False  # the source is a table, and its reader has applied the column options


def choose_key(file: object, key: str | None, shapes: dict[str, tuple[int, ...]]) -> str:
    """The array that `key` names among those of a file, or its only array."""
    if key is not None and key.strip("/") in shapes:
        return key.strip("/")
    if key is not None and key in shapes:
        return key
    if not shapes:
        raise InputError(f"{file} holds no arrays. Check that it is the right file.")
    if key is None and len(shapes) == 1:
        return next(iter(shapes))
    problem = f"holds {len(shapes)} arrays" if key is None else f"has no array {key!r}"
    candidates = listing(f"{name} {shape}" for name, shape in sorted(shapes.items()))
    raise InputError(f"{file} {problem}. Name one as {file}:KEY, out of: {candidates}.")


def listing(names: Iterable[str]) -> str:
    names = list(names)
    rest = len(names) - _MAX_LISTED
    return ", ".join(names[:_MAX_LISTED]) + (f" and {rest:,} more" if rest > 0 else "")


@contextmanager
def reading(name: object) -> Iterator[None]:
    """Turns whatever a library raises over a damaged source into one message."""
    try:
        yield
    except (ConcapError, MemoryError, Warning):
        raise
    except Exception as error:
        raise InputError(
            f"Could not read {name} ({type(error).__name__}: {error}). "
            "Check that it is complete and readable, and save or copy it again if not."
        ) from error
