"""One self-contained HTML page about some runs, and its figures and tables as files."""

import base64
import os
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from concap_scale.analysis.comparison import Comparison
from concap_scale.analysis.given_runs import RunLike, names_of, open_stores
from concap_scale.analysis.history import History
from concap_scale.analysis.patterns import Patterns
from concap_scale.analysis.sweeps import Sweep
from concap_scale.errors import InputError
from concap_scale.output.files import FIGURE_SUFFIXES, check_output, write_output
from concap_scale.output.tables import printable
from concap_scale.runs.result import Result
from concap_scale.runs.run import Run
from concap_scale.settings.analyses import FIGURE_FORMAT, REPORT_FILE, REPORT_TITLE
from concap_scale.solving.work_folder import refuse_inside_runs
from concap_scale.store import RunStore

Folder = str | os.PathLike[str]


def check_report(runs: RunLike | Sequence[RunLike], out: Folder, export: Folder | None, figure_format: str) -> None:
    """Refuse, before any analysis is made for it, a report that could not be written."""
    stores = open_stores(runs)
    for store in stores:
        _result(store)
    if f".{figure_format}" not in FIGURE_SUFFIXES:
        raise InputError(f"--format is png, pdf or svg, not {figure_format!r}.")
    refuse_inside_runs(check_output(out, (".html", ".htm")), stores)
    if export is not None:
        refuse_inside_runs(check_output(Path(export, "capacity.csv")), stores)


def _result(store: RunStore) -> Result:
    if (result := Run(store.path).result) is None:
        raise InputError(f"{store.path} has no result yet. Run `concap resume` on it first.")
    return result


def _data_url(content: bytes, kind: str) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def report(
    runs: RunLike | Sequence[RunLike],
    out: Folder = REPORT_FILE,
    *,
    names: Sequence[str] | None = None,
    title: str = REPORT_TITLE,
    comparison: Comparison | None = None,
    sweep: Sweep | None = None,
    history: History | None = None,
    patterns: Sequence[Patterns] = (),
    notes: Sequence[str] = (),
    export: Folder | None = None,
    figure_format: str = FIGURE_FORMAT,
) -> Path:
    """Write one self-contained HTML page about some runs, and return its path. It computes no analysis itself.

    Args:
        runs: One finished run or several.
        out: The file to write.
        names: A name for each run. By default they are named after their folders.
        title: The heading of the page.
        comparison: What `compare` returned, for a section on divergences.
        sweep: What `sweep` returned, for a section on capacity against N.
        history: What `track` returned, or a `Tracker`'s history, for a section on training.
        patterns: What `activation_patterns` returned for each run.
        notes: Remarks to show at the top.
        export: A folder that also receives every figure, and every table as CSV.
        figure_format: The format of the exported figures: png, pdf or svg.

    Example:
        >>> import concap_scale as cs
        >>> run = cs.entropy(labels=[[0, 0], [0, 1]], out="pair.zarr")
        >>> cs.analysis.report(run, "pair.html").name
        'pair.html'
    """
    import jinja2

    from concap_scale.analysis.reporting import sections
    from concap_scale.output.figures import render

    check_report(runs, out, export, figure_format)
    stores = open_stores(runs)
    named_stores = list(zip(names_of(stores, names), stores, strict=True))
    results = [(name, _result(store)) for name, store in named_stores]
    content = [
        sections.results(results),
        sections.spectra(results),
        sections.convergence(results),
        *sections.classes(results),
        sections.renyi(results),
        *([sections.comparison(comparison)] if comparison else []),
        *([sections.sweep(sweep)] if sweep else []),
        *([sections.training(history)] if history and history.measurements else []),
        *([sections.patterns(patterns)] if patterns else []),
        sections.provenance(named_stores),
        sections.timings(named_stores),
    ]
    pictures = [picture for section in content for picture in section.pictures]
    images = {picture.name: render(picture.figure) for picture in pictures}
    tables = {table.name: table.csv().encode() for s in content for table in (*s.tables, *s.downloads)}

    loader = jinja2.PackageLoader("concap_scale.analysis.reporting", ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"data_url": _data_url, "printable": printable}
    page = environment.get_template("report.html.jinja").render(
        title=title, notes=notes, sections=content, images=images, csv=tables, version=version("concap-scale")
    )
    write_output(out, page.encode())
    if export is not None:
        for picture in pictures:
            drawn = images[picture.name] if figure_format == "png" else render(picture.figure, figure_format)
            write_output(Path(export, f"{picture.name}.{figure_format}"), drawn)
        for name, text in tables.items():
            write_output(Path(export, f"{name}.csv"), text)
    return Path(out).expanduser()
