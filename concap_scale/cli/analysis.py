"""The commands that analyse runs."""

from dataclasses import replace
from typing import Annotated, Any

import typer

from concap_scale.cli.flags import DATA, MODEL, RESOURCES, SOLVER, Csv, Data, Json, Plot, RunFolder, numbers, with_flags
from concap_scale.cli.output import check_outputs, complain, exit_unless, print_json, progress
from concap_scale.data import Selection
from concap_scale.settings.analyses import FIGURE_FORMAT, REPEATS, REPORT_FILE, REPORT_TITLE

Runs = Annotated[list[str], typer.Argument(metavar="RUN...", help="The runs' folders. They are only read.")]
Names = Annotated[list[str] | None, typer.Option("--name", metavar="TEXT", help="A name, once for each run.")]
Groups = Annotated[
    list[str] | None, typer.Option("--group", metavar="TEXT", help="A group of replicates, once for each run.")
]
Work = Annotated[str | None, typer.Option(metavar="FOLDER", help="Keep the work here, so that it can be continued.")]
Sizes = Annotated[str | None, typer.Option(metavar="N,N,...", help="Sample sizes (all the points, halved five times).")]
Repeats = Annotated[int, typer.Option(metavar="K", help="Samples of each size.")]


def _present(found: Any, json: bool, csv_table: int | None, plot: str | None, figure: str) -> None:
    """Print an analysis as JSON, as its table number `csv_table` or as text, and draw it by `plots.<figure>`."""
    if json:
        print_json(found.to_dict())
    elif csv_table is not None:
        print(found.tables()[csv_table].csv(), end="")
    else:
        print(found)
    if plot is not None:
        from concap_scale.analysis import plots

        plots.save_figure(getattr(plots, figure)(found), plot)


@with_flags(SOLVER, RESOURCES, without="rank")
def compare(
    runs: Runs,
    name: Names = None,
    group: Groups = None,
    out: Work = None,
    plot: Plot = None,
    json: Json = False,
    csv: Csv = False,
    **options: Any,
) -> None:
    """Measure the conceptual divergence of every pair of runs, and map them."""
    from concap_scale import analysis

    check_outputs(json, csv, plot)
    with progress() as show:
        found = analysis.compare(runs, names=name or None, groups=group or None, out=out, progress=show, **options)
    _present(found, json, 1 if csv else None, plot, "mds_map")
    exit_unless(found.converged)


@with_flags(SOLVER, RESOURCES, without="rank")
def sweep(
    runs: Runs,
    sizes: Sizes = None,
    repeats: Repeats = REPEATS,
    sample_seed: Annotated[int, typer.Option(metavar="S", help="Seed of the samples.")] = Selection.sample_seed,
    name: Names = None,
    out: Work = None,
    plot: Plot = None,
    json: Json = False,
    csv: Csv = False,
    **options: Any,
) -> None:
    """Measure capacity against the number of points, from the stored labels."""
    from concap_scale import analysis

    check_outputs(json, csv, plot)
    chosen = None if sizes is None else numbers(sizes, int, "--sizes")
    with progress() as show:
        found = analysis.sweep(
            runs,
            chosen,
            repeats=repeats,
            sample_seed=sample_seed,
            names=name or None,
            out=out,
            progress=show,
            **options,
        )
    _present(found, json, 1 if csv else None, plot, "sweep_curves")
    exit_unless(found.converged)


@with_flags(MODEL, DATA, SOLVER, RESOURCES, without="weights")
def track(
    checkpoints: Annotated[list[str], typer.Argument(help="A folder, taken in natural order; or files, as given.")],
    data: Data,
    model: Annotated[
        str | None, typer.Option(metavar="SPEC", help="The factory, unless they are whole models.")
    ] = None,
    pattern: Annotated[str | None, typer.Option(metavar="GLOB", help="Which files of the folder to take.")] = None,
    out: Work = None,
    plot: Plot = None,
    json: Json = False,
    csv: Csv = False,
    **options: Any,
) -> None:
    """Measure capacity at each checkpoint of a training. Tangents are dropped, unless --keep-concepts."""
    from concap_scale import analysis

    check_outputs(json, csv, plot)
    with progress() as show:
        found = analysis.track(model, checkpoints, data, out, pattern=pattern, progress=show, **options)
    _present(found, json, 0 if csv else None, plot, "training_curves")
    exit_unless(found.converged)


def patterns(
    run: RunFolder,
    model: Annotated[str | None, typer.Option(metavar="SPEC", help="The run's model, if it has moved.")] = None,
    plot: Plot = None,
    json: Json = False,
    csv: Csv = False,
) -> None:
    """Count a ReLU network's activation patterns on a run's points, beside its capacity."""
    from concap_scale import analysis

    check_outputs(json, csv, plot)
    with progress() as show:
        found = analysis.activation_patterns(run, model=model, progress=show)
    _present(found, json, 0 if csv else None, plot, "pattern_entropies")
    for note in found.notes if csv else ():
        complain(note, "note")


@with_flags(SOLVER, RESOURCES, without="rank")
def report(
    runs: Runs,
    out: Annotated[str, typer.Option(metavar="FILE", help="The page.")] = REPORT_FILE,
    title: Annotated[str, typer.Option(metavar="TEXT", help="Its heading.")] = REPORT_TITLE,
    name: Names = None,
    group: Groups = None,
    compare: Annotated[bool, typer.Option(help="Compare the runs, if they are on the same points.")] = True,
    sweep: Annotated[bool, typer.Option("--sweep", help="Add capacity against N.")] = False,
    sizes: Sizes = None,
    repeats: Repeats = REPEATS,
    patterns: Annotated[bool, typer.Option("--patterns", help="Add activation patterns.")] = False,
    track: Annotated[str | None, typer.Option(metavar="FOLDER", help="Add the history in this --out of track.")] = None,
    work: Annotated[str | None, typer.Option(metavar="FOLDER", help="The --out of compare and sweep.")] = None,
    export: Annotated[str | None, typer.Option(metavar="FOLDER", help="Also write each figure and table.")] = None,
    figure_format: Annotated[
        str, typer.Option("--format", metavar="KIND", help="Of those: png, pdf or svg.")
    ] = FIGURE_FORMAT,
    **options: Any,
) -> None:
    """Write one self-contained HTML page about some runs."""
    from concap_scale import analysis
    from concap_scale.analysis.given_runs import mismatch, names_of, open_stores
    from concap_scale.analysis.reporting.page import check_report

    check_report(runs, out, export, figure_format)
    stores, chosen = open_stores(runs), None if sizes is None else numbers(sizes, int, "--sizes")
    names, history = names_of(stores, name or None), None if track is None else analysis.open_history(track)
    compare = compare and len(runs) > 1
    notes = [f"There is no comparison. {reason}"] if compare and (reason := mismatch(stores)) else []
    with progress() as show:
        shared: dict[str, Any] = {"names": names, "out": work, "progress": show} | options
        counted = [analysis.activation_patterns(run, progress=show) for run in runs if patterns]
        swept = analysis.sweep(runs, chosen, repeats=repeats, **shared) if sweep or sizes else None
        compared = analysis.compare(runs, groups=group or None, **shared) if compare and not notes else None
    for note in notes:
        complain(note, "warning")
    page = analysis.report(
        runs,
        out,
        names=names,
        title=title,
        comparison=compared,
        sweep=swept,
        history=history,
        patterns=[replace(found, name=label) for found, label in zip(counted, names, strict=False)],
        notes=notes,
        export=export,
        figure_format=figure_format,
    )
    print(page)
    exit_unless(all(found.converged for found in (compared, swept) if found))


COMMANDS = (compare, sweep, track, patterns, report)
