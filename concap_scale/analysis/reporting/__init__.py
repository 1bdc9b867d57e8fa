"""One self-contained HTML page about some runs. `report` puts its sections in order.

The other modules of this package import Matplotlib, so they are imported only when a page is written.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Unpack, cast

from concap_scale.analysis.comparison import Comparison
from concap_scale.analysis.given_runs import GivenRun, RunLike, explain_unlike, find_mismatch, name_folders, open_runs
from concap_scale.analysis.groups import Groups, assign_groups, check_pairing, compare_results, list_members
from concap_scale.analysis.history import Histories, History, group_histories, open_history
from concap_scale.analysis.patterns import Patterns
from concap_scale.analysis.studies import Study, find_study
from concap_scale.analysis.sweeps import Sweep
from concap_scale.analysis.work_folder import refuse_inside_runs
from concap_scale.errors import ConcapError, InputError
from concap_scale.files import FIGURE_SUFFIXES, PAGE_SUFFIXES, Folder, check_default_page, check_output
from concap_scale.options import FIGURE_FORMAT, REPORT_FILE, REPORT_TITLE, ResourceOptions, listing_options
from concap_scale.progress import OnProgress
from concap_scale.settings import split_solving


def check_report(runs: Sequence[GivenRun], out: Folder | None, export: Folder | None, figure_format: str) -> Path:
    """Return the page's path. Refuse, before any analysis is made for it, a report that could not be written."""
    for run in runs:
        _ = run.result  # This refuses an unfinished run.
    if f".{figure_format}" not in FIGURE_SUFFIXES:
        raise InputError(f"--format is png, pdf or svg, not {figure_format!r}.")
    page = check_default_page(Path(REPORT_FILE)) if out is None else check_output(out, PAGE_SUFFIXES)
    stores = [run.store for run in runs]
    refuse_inside_runs(page, stores)
    if export is not None:
        refuse_inside_runs(check_output(Path(export, "capacity.csv")), stores)
    return page


def open_histories(folders: Sequence[str], groups: Groups | None) -> dict[str, list[History]]:
    """Open the histories by group. Without groups, each of several is named after its folder."""
    paths = [Path(folder).absolute() for folder in folders]
    names = assign_groups(groups, folders, paths, "--track-group")
    if names is None:
        names = ("",) if len(paths) == 1 else name_folders(paths)
    return {name: [open_history(folders[i]) for i in own] for name, own in list_members(names).items()}


def decide_on_comparison(runs: Sequence[GivenRun]) -> tuple[bool, str | None]:
    """Return whether these runs have divergences to report, and why not if the reader would expect them."""
    if len(runs) < 2 or any(run.problem.kind == "embeddings" for run in runs):
        return False, None
    reason = find_mismatch(runs) or explain_unlike(runs)
    return reason is None, reason


@listing_options
def report(
    runs: RunLike | Sequence[RunLike] | Study,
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
        runs: One finished run or several. It may also be a study that was measured with `out=`, or its folder.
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
    from concap_scale.analysis.reporting import finding, page, sections

    split_solving(options)
    study = find_study(runs)
    given = open_runs(study.results, names or study.names) if study else open_runs(cast(Sequence[RunLike], runs), names)
    path = check_report(given, out, export, figure_format)
    if groups is None and comparison and len(comparison.names) == len(given):
        groups, paired = comparison.groups, paired or comparison.paired
    else:
        groups = assign_groups(groups, [run.name for run in given], [run.store.path for run in given])
    if paired:
        check_pairing(groups)
    subjects, histories = page.make_subjects(given, groups), group_histories(history or ())
    differences = [] if explain_unlike(given) else compare_results(groups, [run.result for run in given], paired)
    doubts = [*notes, *finding.list_doubts(subjects, comparison, sweep, histories)]

    content = [sections.describe_networks(study)] if study else []
    if examples and not any(run.problem.kind == "embeddings" for run in given):
        try:
            content += sections.describe_points(subjects, progress, options)
        except ConcapError as error:
            doubts.append(f"The page shows no single concepts or points. {error}")
    content.append(sections.describe_results(subjects, differences))
    if comparison:
        content.append(sections.describe_comparison(comparison))
    if with_targets := [run for run in subjects if run.result.per_class]:
        content.append(sections.describe_classes(with_targets))
    if sweep:
        content.append(sections.describe_sweep(sweep, groups if len(sweep.names) == len(given) else None))
    if histories:
        content.append(sections.describe_training(histories))
    if patterns:
        content.append(sections.describe_patterns(patterns))
    content += [sections.describe_spectra(subjects), sections.describe_renyi(subjects)]
    if iterated := [run for run in subjects if run.result.spectrum.entropy.history]:
        content.append(sections.describe_convergence(iterated))
    content += [sections.describe_provenance(subjects), sections.describe_timings(subjects)]

    if study:
        lead = finding.state_ranking(subjects, study, doubts)
    else:
        lead = finding.state_finding(subjects, differences, comparison, doubts)
    page.write_page(subjects, title, lead, content, path, export, figure_format)
    return path
