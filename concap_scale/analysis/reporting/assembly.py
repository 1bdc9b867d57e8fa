"""Putting a report's sections in order, and writing them as a page and as files."""

import base64
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import TypeVar

import jinja2
import numpy as np

from concap_scale.analysis.comparison import Comparison
from concap_scale.analysis.differences import between_groups, separations
from concap_scale.analysis.given_runs import are_embeddings, cautions, finished_result, mismatch, why_unlike
from concap_scale.analysis.history import History
from concap_scale.analysis.patterns import Patterns
from concap_scale.analysis.reporting import points, sections
from concap_scale.analysis.reporting.content import UNFINISHED, Panel, Section, Subject
from concap_scale.analysis.reporting.finding import Finding, finding
from concap_scale.analysis.scores import ExampleScores
from concap_scale.analysis.sweeps import Sweep
from concap_scale.errors import ConcapError
from concap_scale.figures import COLOURS, render
from concap_scale.files import write_folder_of_files, write_output
from concap_scale.remarks import without_paths
from concap_scale.runs.control import ControlRecord
from concap_scale.store import Damaged, RunStore
from concap_scale.tables import printable

Noted = TypeVar("Noted", Finding, Section, Panel)
LARGEST_DOWNLOAD = 300_000  # A table of more bytes than this is only exported, so that the page stays small.


@dataclass(frozen=True)
class Analyses:
    """What a report shows beside the runs' own results. `scoring` is `examples` with its options, if wanted."""

    groups: Sequence[str] | None
    paired: bool
    comparison: Comparison | None
    sweep: Sweep | None
    histories: dict[str, list[History]]
    patterns: Sequence[Patterns]
    scoring: Callable[[Path], ExampleScores] | None


def subjects(stores: Sequence[RunStore], names: Sequence[str], groups: Sequence[str] | None) -> list[Subject]:
    colours = range(len(stores)) if groups is None else map(list(dict.fromkeys(groups)).index, groups)
    rows = zip(names, groups or names, colours, stores, strict=True)
    return [Subject(name, group, colour, store, finished_result(store)) for name, group, colour, store in rows]


def _doubts(runs: Sequence[Subject], analyses: Analyses) -> Iterator[str]:
    """Yield what casts doubt on the page, apart from the notes of the runs themselves."""
    if unlike := why_unlike([run.store for run in runs]):
        yield f"{unlike} So this page does not rank them."
    elif reason := mismatch([run.store for run in runs], [run.name for run in runs]):
        yield f"{reason} A difference in capacity may come from that, and not from the networks."
    else:
        yield from cautions([run.store for run in runs])
    histories = [one for own in analyses.histories.values() for one in own]
    for title, found in (("Comparison", analyses.comparison), ("Capacity against N", analyses.sweep)):
        if found and not found.converged:
            yield f"{title}: {UNFINISHED}"
    # What the options change is said once, by the last step. Doubts may belong to any step.
    notes = [note for one in histories for last in one.results[-1:] for note in last.notes if note not in last.doubts]
    notes += [note for one in histories for note in (*one.notes, *one.doubts)]
    notes += [UNFINISHED for one in histories if not one.converged]
    yield from (f"Training: {note}" for note in dict.fromkeys(notes))


def assemble(runs: Sequence[Subject], analyses: Analyses, given_notes: Sequence[str]) -> tuple[Finding, list[Section]]:
    comparison, sweep, notes = analyses.comparison, analyses.sweep, [*given_notes, *_doubts(runs, analyses)]
    bits, half_width = np.array([(run.result.bits, run.result.spectrum.entropy.half_width) for run in runs]).T
    separation = separations([run.result for run in runs])
    are_alike = why_unlike([run.store for run in runs]) is None
    differences = between_groups(
        (analyses.groups or ()) if are_alike else (), bits, half_width, analyses.paired, separation
    )
    content = [sections.results(runs, differences)]
    if analyses.scoring is not None and not any(are_embeddings(run.store) for run in runs):
        try:
            scored = [(run, analyses.scoring(run.store.path)) for run in points.representatives(runs)]
            content = [points.agreement(runs), points.standing_out(scored, runs), *content]
        except (ConcapError, Damaged) as error:
            notes.append(f"The page shows no single concepts or points. {error}")
    content += [
        *([sections.comparison(comparison)] if comparison else []),
        *sections.classes(runs),
        *([sections.sweep(sweep, analyses.groups if len(sweep.names) == len(runs) else None)] if sweep else []),
        *([sections.training(analyses.histories)] if analyses.histories else []),
        *([sections.patterns(analyses.patterns)] if analyses.patterns else []),
        sections.spectra(runs),
        sections.renyi(runs),
        *sections.convergence(runs),
        sections.provenance(runs),
        sections.timings(runs),
    ]
    recorded = filter(None, (ControlRecord(run.store).inputs for run in runs))
    files = [*(run.store.path for run in runs), *(file for inputs in recorded for file in inputs.files().values())]

    def shareable(part: Noted) -> Noted:
        return replace(part, notes=[without_paths(note, files) for note in part.notes])

    content = [replace(shareable(section), panels=list(map(shareable, section.panels))) for section in content]
    return shareable(finding(runs, differences, comparison, notes, are_alike=are_alike)), content


def _data_url(content: bytes, kind: str) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def write(
    title: str,
    lead: Finding,
    content: Sequence[Section],
    out: str | os.PathLike[str],
    export: str | os.PathLike[str] | None,
    figure_format: str,
) -> None:
    pictures = [lead.picture, *(picture for section in content for picture in section.pictures)]
    images = {picture.name: render(picture.figure) for picture in pictures}
    tables = {table.name: table.csv().encode() for s in content for table in (*s.tables, *s.downloads)}
    small = {name: text for name, text in tables.items() if len(text) <= LARGEST_DOWNLOAD}

    loader = jinja2.PackageLoader("concap_scale.analysis.reporting", ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"data_url": _data_url, "printable": printable}
    environment.globals |= {"images": images, "csv": small, "colours": COLOURS, "version": version("concap-scale")}
    page = environment.get_template("report.html.jinja").render(title=title, finding=lead, sections=content)
    if export is not None:
        files = {f"{name}.csv": text for name, text in tables.items()}
        for picture in pictures:
            drawn = images[picture.name] if figure_format == "png" else render(picture.figure, figure_format)
            files[f"{picture.name}.{figure_format}"] = drawn
        write_folder_of_files(Path(export).expanduser(), files)
    write_output(out, page.lstrip().encode())
