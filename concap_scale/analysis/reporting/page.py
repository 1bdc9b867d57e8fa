"""One self-contained HTML page about some runs, and its figures and tables as files."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

from concap_scale.analysis import scores
from concap_scale.analysis.comparison import Comparison
from concap_scale.analysis.given_runs import RunLike, finished_result, names_of, open_stores
from concap_scale.analysis.groups import Groups, check_pairing, groups_of
from concap_scale.analysis.history import Histories, grouped
from concap_scale.analysis.patterns import Patterns
from concap_scale.analysis.sweeps import Sweep
from concap_scale.analysis.work_folder import refuse_inside_runs
from concap_scale.errors import InputError
from concap_scale.files import FIGURE_SUFFIXES, Folder, check_default_page, check_output
from concap_scale.options import FIGURE_FORMAT, REPORT_FILE, REPORT_TITLE, ResourceOptions, listing_options
from concap_scale.progress import OnProgress
from concap_scale.settings import split_solving


def check_report(
    runs: RunLike | Sequence[RunLike], out: Folder | None, export: Folder | None, figure_format: str
) -> Path:
    """Return the page's path. Refuse, before any analysis is made for it, a report that could not be written."""
    stores = open_stores(runs)
    for store in stores:
        finished_result(store)
    if f".{figure_format}" not in FIGURE_SUFFIXES:
        raise InputError(f"--format is png, pdf or svg, not {figure_format!r}.")
    page = check_default_page(Path(REPORT_FILE)) if out is None else check_output(out, (".html", ".htm"))
    refuse_inside_runs(page, stores)
    if export is not None:
        refuse_inside_runs(check_output(Path(export, "capacity.csv")), stores)
    return page


@listing_options
def report(
    runs: RunLike | Sequence[RunLike],
    out: Folder | None = None,
    *,
    names: Sequence[str] | None = None,
    groups: Groups | None = None,
    paired: bool = False,
    title: str = REPORT_TITLE,
    examples: bool = True,
    comparison: Comparison | None = None,
    sweep: Sweep | None = None,
    history: Histories | None = None,
    patterns: Sequence[Patterns] = (),
    notes: Sequence[str] = (),
    export: Folder | None = None,
    figure_format: str = FIGURE_FORMAT,
    progress: OnProgress | None = None,
    **options: Unpack[ResourceOptions],
) -> Path:
    """Write one self-contained HTML page about some runs, and return its path.

    The page opens with its finding and every note of doubt. Of the analyses, it computes only `examples` itself.

    Args:
        runs: One finished run or several.
        out: The file to write. By default it is `report.html`, unless that exists and is not a report.
        names: A name for each run. By default they are named after their folders.
        groups: The groups of replicates, as in `compare`. By default they are those of `comparison`.
        paired: Whether differences between the groups are paired, as in `compare`.
        title: The heading of the page.
        examples: Whether to read the labels for the agreement matrix and the points that stand out.
        comparison: What `compare` returned, for a section on divergences or on its metric.
        sweep: What `sweep` returned, for a section on capacity against N.
        history: What `track` returned, or a `Tracker`'s history, for a section on training. It may also be
            several replicates, or a mapping from the name of each group to its replicates.
        patterns: What `activation_patterns` returned for each run.
        notes: Remarks to show at the top.
        export: A folder that also receives every figure, and every table as CSV.
        figure_format: The format of the exported figures: png, pdf or svg.
        progress: A function that receives `Progress` events.

    Example:
        >>> import concap_scale as cs
        >>> run = cs.entropy(labels=[[0, 0], [0, 1]], out="pair.zarr")
        >>> cs.analysis.report(run, "pair.html").name
        'pair.html'
    """
    from concap_scale.analysis.reporting.assembly import Analyses, assemble, subjects, write

    split_solving(options)
    page = check_report(runs, out, export, figure_format)
    stores = open_stores(runs)
    names = names_of(stores, names)
    if groups is None and comparison and len(comparison.names) == len(stores):
        groups, paired = comparison.groups, paired or comparison.paired
    else:
        groups = groups_of(groups, names, [store.path for store in stores])
    if paired:
        check_pairing(groups)
    scoring = functools.partial(scores.examples, progress=progress, **options) if examples else None
    analyses = Analyses(groups, paired, comparison, sweep, grouped(history or ()), patterns, scoring)
    write(title, *assemble(subjects(stores, names, groups), analyses, notes), page, export, figure_format)
    return page
