"""The parts that a report is made of, and how they are written as a page and as files."""

import base64
import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import jinja2
from matplotlib.figure import Figure

from concap_scale.analysis.given_runs import GivenRun
from concap_scale.figures import COLOURS, render
from concap_scale.files import write_folder_of_files, write_output
from concap_scale.remarks import without_paths
from concap_scale.runs.control import ControlRecord
from concap_scale.tables import Table, printable

LARGEST_DOWNLOAD = 300_000  # A table of more bytes than this is only exported, so that the page stays small.
UNFINISHED = "The tolerance was not reached, so some intervals are wider than was asked for."
SAMPLING_LIMITS = (
    "The sampling error is one standard error over samples of N points. It tells nothing of the capacity's rise with "
    "N, nor of another training seed."
)


@dataclass(eq=False)
class Subject(GivenRun):
    """One run of a report. The runs of a `group` share a `colour`, and without groups each run is its own."""

    group: str
    colour: int


def make_subjects(runs: Sequence[GivenRun], groups: Sequence[str] | None) -> list[Subject]:
    if groups is None:
        return [Subject(run.store, run.name, run.name, colour) for colour, run in enumerate(runs)]
    order = list(dict.fromkeys(groups))
    return [Subject(run.store, run.name, group, order.index(group)) for run, group in zip(runs, groups, strict=True)]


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


@dataclass(frozen=True)
class Finding:
    """What the page opens with. If it has a table, that and the picture take the page's whole width."""

    headline: str
    sentences: Sequence[str]
    notes: Sequence[str]
    picture: Picture
    table: Table | None = None


def _make_data_url(content: bytes, kind: str) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def _list_private_files(runs: Sequence[Subject]) -> list[Path]:
    """List the runs' folders and input files. A page is made to be shared, so its notes do not say where they lie."""
    files = [run.store.path for run in runs]
    for run in runs:
        if inputs := ControlRecord(run.store).inputs:
            files += inputs.files().values()
    return files


def write_page(
    runs: Sequence[Subject],
    title: str,
    finding: Finding,
    sections: Sequence[Section],
    out: Path,
    export: str | os.PathLike[str] | None,
    figure_format: str,
) -> None:
    """Write the page to `out`, with its figures and tables inside it. Write those as files too, to `export`."""
    pictures = [finding.picture, *(picture for section in sections for picture in section.pictures)]
    images = {picture.name: render(picture.figure) for picture in pictures}
    listed = [finding.table, *(table for section in sections for table in (*section.tables, *section.downloads))]
    tables = {table.name: table.csv().encode() for table in listed if table}
    small = {name: text for name, text in tables.items() if len(text) <= LARGEST_DOWNLOAD}

    loader = jinja2.PackageLoader("concap_scale.analysis.reporting", ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"data_url": _make_data_url, "printable": printable}
    environment.filters["without_paths"] = functools.partial(without_paths, files=_list_private_files(runs))
    environment.globals |= {"images": images, "csv": small, "colours": COLOURS, "version": version("concap-scale")}
    page = environment.get_template("report.html.jinja").render(title=title, finding=finding, sections=sections)
    if export is not None:
        files = {f"{name}.csv": text for name, text in tables.items()}
        for picture in pictures:
            drawn = images[picture.name] if figure_format == "png" else render(picture.figure, figure_format)
            files[f"{picture.name}.{figure_format}"] = drawn
        write_folder_of_files(Path(export).expanduser(), files)
    write_output(out, page.lstrip().encode())
