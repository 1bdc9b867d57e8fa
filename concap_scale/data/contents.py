"""What the readers need to know of the model: its inputs, its classes, and its tokenizer or image processor."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, Protocol

import numpy as np

from concap_scale.data.blocks import Dataset
from concap_scale.errors import ConcapError, InputError, whole_number
from concap_scale.remarks import note, refuse

if TYPE_CHECKING:
    from PIL.Image import Image

Text = str | tuple[str, str]  # one text, or a sentence pair


class Encoder(Protocol):
    """A model's own way from raw samples to its inputs, which are arrays by keyword with a row per sample."""

    @property
    def takes(self) -> Literal["text", "image"]: ...

    def longest(self, texts: list[Text]) -> int:
        """The number of tokens to pad these texts to."""

    def encode_texts(self, texts: list[Text], length: int) -> dict[str, np.ndarray]:
        """The inputs for `texts`, padded or cut to `length` tokens."""

    def encode_images(self, images: list["Image"]) -> dict[str, np.ndarray]:
        """The inputs for `images`, which are RGB."""


@dataclass(frozen=True)
class ModelTraits:
    """What a model says of the data that it takes."""

    keywords: Sequence[str] = ()  # of its `forward`, in their order
    takes_any_keyword: bool = False
    padding_id: int | None = None
    class_names: Mapping[int, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Selection:
    """All rows, the first `limit`, or `samples` of them drawn without replacement."""

    limit: int | None = None
    samples: int | None = None
    sample_seed: int = 0

    def __post_init__(self) -> None:
        for name in ("limit", "samples"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, whole_number(value, f"--{name}", 1))
        object.__setattr__(self, "sample_seed", whole_number(self.sample_seed, "--sample-seed", 0))
        if self.limit is not None and self.samples is not None:
            raise InputError("--limit takes the first rows and --samples random ones. Give only one of them.")

    def count(self, n_rows: int) -> int:
        """How many of `n_rows` are chosen."""
        if self.samples is None:
            return min(self.limit or n_rows, n_rows)
        if self.samples > n_rows:
            raise InputError(
                f"--samples is {self.samples:,}, but the data has {n_rows:,} rows. Ask for at most that many."
            )
        return self.samples

    def indices(self, n_rows: int) -> np.ndarray:
        """The chosen rows out of `n_rows`, increasing, as int64."""
        if self.samples is None:
            return np.arange(self.count(n_rows), dtype=np.int64)
        drawn = np.random.default_rng(self.sample_seed).choice(n_rows, self.count(n_rows), replace=False)
        return np.sort(drawn).astype(np.int64)


Columns = str | int | Sequence[str | int] | None  # one or several, by name or number

_MAX_LISTED = 20
_SAVE_AGAIN = "Check that it is complete and readable, and save or copy it again if not."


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
    text_column: Sequence[str | int] = ()  # two for sentence pairs
    encoding: str | None = None
    model: Callable[[], ModelTraits] = ModelTraits  # This may load the model, so it is called only when needed.
    resize: tuple[int, ...] | None = None  # the common size for images that differ in size
    rgb: bool = False  # grey images get three channels
    selection: Selection = field(default_factory=Selection)  # applied by readers for which every row costs work
    separate_targets: bool = False  # the classes come from elsewhere, or are not needed
    like: "Contents | None" = None  # for evaluation and test data: the training data, whose columns it must have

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
    files: Sequence[str] | None = None  # each row's file, relative to the folder, or the start of its text
    shuffled: bool = False
    encoded: bool = False  # the inputs came from the encoder
    has_columns: bool = False  # the reader has applied the label column and the dropped columns
    is_text_table: bool = False
    are_pixels: bool = False  # the rows are image files, whose values are whole numbers
    may_be_batches: bool = False  # each row was one item of a list or a stream


def as_tuple(columns: Columns) -> tuple[str | int, ...]:
    if columns is None:
        return ()
    return (columns,) if isinstance(columns, str | int) else tuple(columns)


def account(found: Iterable[str], used: Container[str | None], kind: str, where: object, advice: str = "") -> None:
    """Count and name, for the run's result, every file, line, column or array that was found but not used.

    This is a note. It is a refusal if there is `advice`, which is for things that may have been meant as data.
    """
    if left_out := [name for name in found if name not in used]:
        count = f"1 {kind} is" if len(left_out) == 1 else f"{len(left_out):,} {kind}s are"
        text = f"In {where}, {count} left out: {listing(left_out)}."
        if advice:
            refuse("left_out", f"{text} {advice}")
        else:
            note(text)


def listing(names: Iterable[str]) -> str:
    names = list(names)
    rest = len(names) - _MAX_LISTED
    return ", ".join(names[:_MAX_LISTED]) + (f" and {rest:,} more" if rest > 0 else "")


@contextmanager
def reading(name: object, advice: str = _SAVE_AGAIN) -> Iterator[None]:
    """Turns whatever a library raises over a damaged source into one message."""
    try:
        yield
    except (ConcapError, MemoryError, Warning):
        raise
    except Exception as error:
        raise InputError(f"Could not read {name} ({type(error).__name__}: {error}). {advice}") from error
