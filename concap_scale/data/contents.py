"""What every reader shares: the options that it takes, the contents that it returns, and its messages."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, Protocol

import numpy as np

from concap_scale.data.blocks import Dataset
from concap_scale.data.decoding import Decoder
from concap_scale.errors import ConcapError, InputError, whole_number
from concap_scale.remarks import note, refuse

if TYPE_CHECKING:
    from PIL.Image import Image

Text = str | tuple[str, str]  # one text, or a sentence pair

_MAX_LISTED = 20
_SAVE_AGAIN = "Check that it is complete and readable, and save or copy it again if not."


class Encoder(Protocol):
    """A model's tokenizer or image processor. It gives the model's inputs by keyword, with a row for each sample."""

    @property
    def takes(self) -> Literal["text", "image"]: ...

    def longest(self, texts: list[Text]) -> int:
        """Return the number of tokens to pad these texts to."""

    def encode_texts(self, texts: list[Text], length: int) -> dict[str, np.ndarray]:
        """Return the inputs for `texts`, padded or cut to `length` tokens."""

    def encode_images(self, images: list["Image"]) -> dict[str, np.ndarray]:
        """Return the inputs for `images`, which are RGB."""


@dataclass(frozen=True)
class ModelTraits:
    """What a model says of the data that it takes."""

    keywords: Sequence[str] = ()  # of its `forward`, in their order
    takes_any_keyword: bool = False
    padding_id: int | None = None
    class_names: Mapping[int, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Selection:
    """The rows that are measured: all, the first `limit`, or `samples` of them drawn without replacement."""

    limit: int | None = None
    samples: int | None = None
    sample_seed: int = 0

    def __post_init__(self) -> None:
        for name in ("limit", "samples"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, whole_number(getattr(self, name), f"--{name}", 1))
        object.__setattr__(self, "sample_seed", whole_number(self.sample_seed, "--sample-seed", 0))
        if self.limit is not None and self.samples is not None:
            raise InputError("--limit takes the first rows and --samples random ones. Give only one of them.")

    def count(self, n_rows: int) -> int:
        """Return how many of `n_rows` are chosen."""
        if self.samples is None:
            return min(self.limit or n_rows, n_rows)
        if self.samples > n_rows:
            raise InputError(
                f"--samples is {self.samples:,}, but the data has {n_rows:,} rows. Ask for at most that many."
            )
        return self.samples

    def indices(self, n_rows: int) -> np.ndarray:
        """Return the rows that are chosen out of `n_rows`, increasing, as int64."""
        if self.samples is None:
            return np.arange(self.count(n_rows), dtype=np.int64)
        drawn = np.random.default_rng(self.sample_seed).choice(n_rows, self.count(n_rows), replace=False)
        return np.sort(drawn).astype(np.int64)


@dataclass(frozen=True)
class ReadOptions:
    """How to open a source, as `open_points` describes it. Whatever must be closed afterwards goes on `stack`."""

    stack: ExitStack
    allow_pickle: bool = False
    for_points: bool = False  # the source holds points, which may be several named inputs
    for_targets: bool = False  # the source holds targets, which may be names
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
    decoder: Decoder = field(default_factory=Decoder)

    @property
    def skips_targets(self) -> bool:
        """Whether this is evaluation or test data whose own label column is not needed, and so may have gaps."""
        return self.like is not None and self.separate_targets

    @property
    def tokenizer(self) -> Encoder | None:
        return self.encoder if self.encoder is not None and self.encoder.takes == "text" else None

    @property
    def image_processor(self) -> Encoder | None:
        return self.encoder if self.encoder is not None and self.encoder.takes == "image" else None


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


def account_for(found: Iterable[str], used: Container[str | None], kind: str, where: object, advice: str = "") -> None:
    """Count and name every file, line, column or array that was found but not used, in a note for the run's result.

    With `advice` it is a refusal instead, which is for things that may have been meant as data.
    """
    left_out = [name for name in found if name not in used]
    count = f"1 {kind} is" if len(left_out) == 1 else f"{len(left_out):,} {kind}s are"
    text = f"In {where}, {count} left out: {list_names(left_out)}."
    if left_out and advice:
        refuse("left_out", f"{text} {advice}")
    elif left_out:
        note(text)


def list_names(names: Iterable[str]) -> str:
    """Join the first names with commas, and count the rest."""
    names = list(names)
    n_more = len(names) - _MAX_LISTED
    return ", ".join(names[:_MAX_LISTED]) + (f" and {n_more:,} more" if n_more > 0 else "")


def require_input(inputs: Sized, where: object) -> None:
    if not inputs:
        raise InputError(f"There is no input in {where}, apart from the targets and dropped columns. Add one.")


@contextmanager
def reading(name: object, advice: str = _SAVE_AGAIN) -> Iterator[None]:
    """Turn whatever a library raises over a damaged source into one message."""
    try:
        yield
    except (ConcapError, MemoryError, Warning):
        raise
    except Exception as error:
        raise InputError(f"Could not read {name} ({type(error).__name__}: {error}). {advice}") from error
