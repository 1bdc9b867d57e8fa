"""The parts that a report is made of."""

from collections.abc import Sequence
from dataclasses import dataclass

from matplotlib.figure import Figure

from concap_scale.runs.result import Result
from concap_scale.store import RunStore
from concap_scale.tables import Table

UNFINISHED = "The tolerance was not reached, so some intervals are wider than was asked for."
SAMPLING_LIMITS = (
    "The sampling error is one standard error over samples of N points. It tells nothing of the capacity's rise with "
    "N, nor of another training seed."
)


@dataclass(frozen=True, eq=False)
class Subject:
    """One run of a report. The runs of a `group` share a `colour`, and without groups each run is its own."""

    name: str
    group: str
    colour: int
    store: RunStore
    result: Result


@dataclass(frozen=True)
class Picture:
    name: str  # This names its exported file.
    figure: Figure
    caption: str


@dataclass(frozen=True)
class Thumbnail:
    content: bytes
    media_type: str
    title: str
    lines: Sequence[str]


@dataclass(frozen=True)
class Gallery:
    """The points at one extreme: as thumbnails if they are images, and otherwise as a table."""

    title: str
    table: Table
    thumbnails: Sequence[Thumbnail]


@dataclass(frozen=True)
class Panel:
    """What a section shows of one run."""

    subject: Subject
    galleries: Sequence[Gallery]
    notes: Sequence[str]


@dataclass(frozen=True)
class Section:
    title: str
    text: str
    pictures: Sequence[Picture] = ()
    tables: Sequence[Table] = ()
    downloads: Sequence[Table] = ()  # These are too long to show.
    panels: Sequence[Panel] = ()
    notes: Sequence[str] = ()
    folded: bool = False
