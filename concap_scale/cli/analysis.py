"""The commands that analyse runs."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Unpack, cast

import typer

from concap_scale.cli.flags import Csv, Data, Json, Model, Plot, RunFolder, numbers, with_flags
from concap_scale.cli.output import check_outputs, complain, exit_unless, print_json, progress
from concap_scale.data import Selection
from concap_scale.options import (
    FIGURE_FORMAT,
    REPEATS,
    REPORT_FILE,
    REPORT_TITLE,
    TOP,
    CapacityOptions,
    ResourceOptions,
    SolveOptions,
    SolverOptions,
)

if TYPE_CHECKING:
    from concap_scale.analysis import Comparison, History, LayerProfile, Patterns, Sweep

    Analysis = Comparison | History | LayerProfile | Patterns | Sweep


Runs = Annotated[list[str], typer.Argument(metavar="RUN...", help="The runs' folders. They are only read.")]
Names = Annotated[list[str] | None, typer.Option("--name", metavar="TEXT", help="A name, once for each run.")]
Groups = Annotated[
    list[str] | None,
    typer.Option("--group", metavar="NAME=GLOB", help="A group of replicates; or a plain name, once for each run."),
]
Paired = Annotated[bool, typer.Option("--paired", help="Pair the k-th runs of the groups, as when they share a seed.")]
Work = Annotated[str | None, typer.Option(metavar="FOLDER", help="Keep the work here, so that it can be continued.")]
Sizes = Annotated[str | None, typer.Option(metavar="N,N,...", help="Sample sizes (all the points, halved five times).")]
Repeats = Annotated[int, typer.Option(metavar="K", help="Samples of each size.")]


def _present(found: "Analysis", json: bool, csv_table: int | None, plot: str | None, figure: str) -> None:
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


@with_flags(SolveOptions, without="rank")
def compare(
    runs: Runs,
    name: Names = None,
    group: Groups = None,
    paired: Paired = False,
    against: Annotated[str | None, typer.Option(metavar="FIELD", help="Such as gap, or a column of --metrics.")] = None,
    metrics: Annotated[str | None, typer.Option(metavar="FILE", help="A CSV table with a column called run.")] = None,
    encoding: Annotated[str | None, typer.Option(metavar="NAME", help="That of --metrics, such as cp1251.")] = None,
    out: Work = None,
    plot: Plot = None,
    json: Json = False,
    csv: Csv = False,
    **options: Unpack[SolveOptions],
) -> None:
    """Measure the conceptual divergence of every pair of runs, or rank their capacities --against a metric."""
    from concap_scale import analysis

    check_outputs(json, csv, plot)
    with progress() as show:
        found = analysis.compare(
            runs,
            names=name or None,
            groups=group or None,
            paired=paired,
            against=against,
            metrics=metrics,
            encoding=encoding,
            out=out,
            progress=show,
            **options,
        )
    table, figure = (0, "against_scatter") if found.against else (1, "mds_map")
    _present(found, json, table if csv else None, plot, figure)
    exit_unless(found.converged)


@with_flags(SolverOptions, ResourceOptions, without="rank")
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
    **options: Unpack[SolveOptions],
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


@with_flags(CapacityOptions, without="weights")
def track(
    checkpoints: Annotated[list[str], typer.Argument(help="A folder, taken by step; or files, as given.")],
    data: Data,
    model: Annotated[
        str | None, typer.Option(metavar="SPEC", help="The factory, unless they are whole models.")
    ] = None,
    pattern: Annotated[str | None, typer.Option(metavar="GLOB", help="Which files of the folder to take.")] = None,
    out: Work = None,
    plot: Plot = None,
    json: Json = False,
    csv: Csv = False,
    **options: Unpack[CapacityOptions],
) -> None:
    """Measure capacity at each checkpoint of a training. Tangents are dropped, unless --keep-concepts."""
    from concap_scale import analysis

    check_outputs(json, csv, plot)
    with progress() as show:
        found = analysis.track(model, checkpoints, data, out, pattern=pattern, progress=show, **options)
    _present(found, json, 0 if csv else None, plot, "training_curves")
    for note in found.notes:
        complain(note, "note")
    exit_unless(found.converged)


@with_flags(CapacityOptions, without="layer")
def layers(
    model: Model,
    data: Data,
    globs: Annotated[
        list[str] | None,
        typer.Option("--layer", metavar="GLOB", help="The modules to measure at. It may be repeated. Default: all."),
    ] = None,
    out: Work = None,
    plot: Plot = None,
    json: Json = False,
    csv: Csv = False,
    **options: Unpack[CapacityOptions],
) -> None:
    """Measure capacity at each of several layers. Tangents are dropped, unless --keep-concepts."""
    from concap_scale import analysis

    check_outputs(json, csv, plot)
    with progress() as show:
        found = analysis.layers(model, data, globs or "*", out, progress=show, **options)
    _present(found, json, 0 if csv else None, plot, "layer_profile")
    for note in found.notes:
        complain(note, "note")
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


@with_flags(ResourceOptions)
def examples(
    run: RunFolder,
    like: Annotated[int | None, typer.Option(metavar="ROW", help="List the concepts most like this row's.")] = None,
    top: Annotated[int, typer.Option(metavar="K", min=1, help="Points in each list. CSV and JSON have all.")] = TOP,
    json: Json = False,
    csv: Csv = False,
    **options: Unpack[ResourceOptions],
) -> None:
    """List the points that carry the capacity, and those whose target has the least support."""
    from concap_scale import analysis

    check_outputs(json, csv, None)
    with progress() as show:
        found = analysis.examples(run, like=like, progress=show, **options)
    if json:
        print_json(found.to_dict())
    else:
        print(found.tables()[0].csv() if csv else f"{found.text(top)}\n", end="")
    for note in found.notes if csv else ():
        complain(note, "note")


def _histories(folders: list[str], groups: list[str] | None) -> dict[str, list["History"]]:
    """Open the histories by group. Without groups, each of several is named after its folder."""
    from concap_scale.analysis import open_history
    from concap_scale.analysis.given_runs import short_names
    from concap_scale.analysis.groups import groups_of, members

    given = groups_of(groups or None, folders, [Path(folder).absolute() for folder in folders], "--track-group")
    names = given or ([""] if len(folders) == 1 else short_names([Path(folder).absolute() for folder in folders]))
    return {name: [open_history(folders[i]) for i in own] for name, own in members(names).items()}


@with_flags(SolverOptions, ResourceOptions, without="rank")
def report(
    runs: Runs,
    out: Annotated[str | None, typer.Option(metavar="FILE", help=f"The page. Default: {REPORT_FILE}.")] = None,
    title: Annotated[str, typer.Option(metavar="TEXT", help="Its heading.")] = REPORT_TITLE,
    name: Names = None,
    group: Groups = None,
    paired: Paired = False,
    compare: Annotated[bool, typer.Option(help="Compare the runs, if they are on the same points.")] = True,
    sweep: Annotated[bool, typer.Option("--sweep", help="Add capacity against N.")] = False,
    sizes: Sizes = None,
    repeats: Repeats = REPEATS,
    patterns: Annotated[bool, typer.Option("--patterns", help="Add activation patterns.")] = False,
    examples: Annotated[bool, typer.Option(help="Show the agreement matrix and the points that stand out.")] = True,
    track: Annotated[
        list[str] | None, typer.Option(metavar="FOLDER", help="Add the history in this --out of track.")
    ] = None,
    track_group: Annotated[
        list[str] | None, typer.Option(metavar="NAME=GLOB", help="Groups of the histories, as for --group.")
    ] = None,
    work: Annotated[str | None, typer.Option(metavar="FOLDER", help="The --out of compare and sweep.")] = None,
    export: Annotated[str | None, typer.Option(metavar="FOLDER", help="Also write each figure and table.")] = None,
    figure_format: Annotated[
        str, typer.Option("--format", metavar="KIND", help="Of those: png, pdf or svg.")
    ] = FIGURE_FORMAT,
    **options: Unpack[SolveOptions],
) -> None:
    """Write one self-contained HTML page about some runs."""
    from concap_scale import analysis
    from concap_scale.analysis.given_runs import are_embeddings, mismatch, names_of, open_stores, why_unlike
    from concap_scale.analysis.reporting.page import check_report

    check_report(runs, out, export, figure_format)
    stores, chosen = open_stores(runs), None if sizes is None else numbers(sizes, int, "--sizes")
    names, history = names_of(stores, name or None), _histories(track or [], track_group)
    compare = compare and len(runs) > 1 and not any(map(are_embeddings, stores))
    reason = (mismatch(stores) or why_unlike(stores)) if compare else None
    resources = cast(ResourceOptions, {key: options.get(key) for key in ResourceOptions.__annotations__})
    compared = swept = None
    with progress() as show:
        counted = [analysis.activation_patterns(run, progress=show) for run in runs if patterns]
        if sweep or sizes:
            swept = analysis.sweep(runs, chosen, repeats=repeats, names=names, out=work, progress=show, **options)
        if compare and not reason:
            compared = analysis.compare(
                runs, names=names, groups=group or None, paired=paired, out=work, progress=show, **options
            )
        page = analysis.report(
            runs,
            out,
            names=names,
            title=title,
            examples=examples,
            comparison=compared,
            sweep=swept,
            history=history,
            patterns=[replace(found, name=label) for found, label in zip(counted, names, strict=False)],
            notes=["There is no comparison of the runs' concepts."] if reason else [],
            export=export,
            figure_format=figure_format,
            progress=show,
            groups=group or None,
            paired=paired,
            **resources,
        )
    if reason:
        complain(f"There is no comparison. {reason}", "warning")
    print(page)
    exit_unless(all(found.converged for found in (compared, swept) if found))


COMMANDS = (examples, compare, sweep, track, layers, patterns, report)
