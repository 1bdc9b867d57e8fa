"""The options that every reader takes, the contents that it returns, and the messages that readers share."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import numpy as np

from concap_scale.data.dataset import Dataset
from concap_scale.data.encoders import Encoder
from concap_scale.data.selection import Selection
from concap_scale.errors import ConcapError, InputError

_MAX_LISTED = 20


@dataclass(frozen=True)
class ReadOptions:
    """How to open a source, as `open_points` describes it. Whatever must be closed afterwards goes on `stack`."""

    stack: ExitStack
    allow_pickle: bool = False
    points: bool = False  # the source holds points, which may be several named inputs
    classes: bool = False  # the source holds targets, which may be names
    label_column: str | int | None = None
    drop_column: Sequence[str | int] = ()
    header: bool | None = None
    input_key: str | None = None
    encoder: Encoder | None = None
    text_column: str | int | None = None
    resize: tuple[int, ...] | None = None  # the common size for images that differ in size
    selection: Selection = field(default_factory=Selection)  # applied by readers for which every row costs work
    separate_targets: bool = False  # the classes come from elsewhere
    like: "Contents | None" = None  # set for evaluation data: the training data, whose columns and codes it must have

    def __post_init__(self) -> None:
        columns = (self.drop_column,) if isinstance(self.drop_column, str | int) else self.drop_column
        object.__setattr__(self, "drop_column", () if columns is None else tuple(columns))

    def encoder_of(self, kind: str) -> Encoder | None:
        """The encoder, if it takes this kind of sample: "text" or "image"."""
        return self.encoder if self.encoder is not None and self.encoder.takes == kind else None


@dataclass(frozen=True)
class Contents:
    """An opened source, with the targets that it holds itself."""

    data: Dataset  # with `inputs`, the token ids or else the first of them
    targets: Dataset | None = None
    indices: np.ndarray | None = None  # set if the reader has applied the selection: each row's source row
    n_source_rows: int | None = None  # the rows before that selection, if their number is known
    inputs: Mapping[str, Dataset] = field(default_factory=dict)  # all the arrays, if the model takes them by keyword
    columns: Sequence[str] | None = None  # the names of the columns of `data`
    categories: Mapping[str, Sequence[object]] = field(default_factory=dict)  # by column, in the order of their codes
    files: Sequence[str] | None = None  # each row's file, relative to the folder
    shuffled: bool = False
    encoded: bool = False  # the inputs came from the encoder
    has_columns: bool = False  # the reader has applied the label column and the dropped columns
    is_text_table: bool = False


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
