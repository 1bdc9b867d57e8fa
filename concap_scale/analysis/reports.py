"""One self-contained HTML page about some runs, and its figures and tables as files."""

import base64
import os
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from concap_scale.analysis.comparison import Comparison
from concap_scale.analysis.files import FIGURE_SUFFIXES, check_output, write_output
from concap_scale.analysis.history import History
from concap_scale.analysis.patterns import Patterns
from concap_scale.analysis.subjects import RunLike, names_of, open_stores
from concap_scale.analysis.sweeps import Sweep
from concap_scale.analysis.tables import printable
from concap_scale.analysis.workspace import refuse_inside_runs
from concap_scale.errors import InputError
from concap_scale.pipeline.result import Result
from concap_scale.pipeline.run import Run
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
    out: Folder = "report.html",
    *,
    names: Sequence[str] | None = None,
    title: str = "Conceptual capacity",
    comparison: Comparison | None = None,
    sweep: Sweep | None = None,
    history: History | None = None,
    patterns: Sequence[Patterns] = (),
    notes: Sequence[str] = (),
    export: Folder | None = None,
    figure_format: str = "png",
) -> Path:
    """Write the page to `out`, with a section for each analysis that is given. It computes none itself.

    The folder `export` receives every figure, in `figure_format`, and every table as CSV.
    """
    import jinja2

    from concap_scale.analysis import plots, sections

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
    images = {picture.name: plots.render(picture.figure) for picture in pictures}
    tables = {table.name: table.csv().encode() for s in content for table in (*s.tables, *s.downloads)}

    loader = jinja2.PackageLoader("concap_scale.analysis", ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"data_url": _data_url, "printable": printable}
    page = environment.get_template("report.html.jinja").render(
        title=title, notes=notes, sections=content, images=images, csv=tables, version=version("concap-scale")
    )
    write_output(out, page.encode())
    if export is not None:
        for picture in pictures:
            drawn = images[picture.name] if figure_format == "png" else plots.render(picture.figure, figure_format)
            write_output(Path(export, f"{picture.name}.{figure_format}"), drawn)
        for name, text in tables.items():
            write_output(Path(export, f"{name}.csv"), text)
    return Path(out).expanduser()
