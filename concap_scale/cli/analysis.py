"""The commands that analyse runs, and those that measure a series of them."""

from dataclasses import replace
from typing import Annotated, Unpack, cast

import typer

import concap_scale as cs  # It imports `cs.analysis` on first use, which keeps `--help` quick.
from concap_scale.cli.flags import Csv, Data, Json, Model, Plot, RunFolder, numbers, with_flags
from concap_scale.cli.output import check_outputs, complain, exit_unless, present, progress
from concap_scale.data.contents import Selection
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
Checkpoints = Annotated[list[str], typer.Argument(help="A folder, taken by step; or files, as given.")]
Factory = Annotated[str | None, typer.Option(metavar="SPEC", help="The factory, unless they are whole models.")]
Pattern = Annotated[str | None, typer.Option(metavar="GLOB", help="Which files of the folder to take.")]
Globs = Annotated[
    list[str] | None,
    typer.Option("--layer", metavar="GLOB", help="The modules to measure at. It may be repeated. Default: all."),
]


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
    check_outputs(json, csv, plot)
    with progress() as show:
        found = cs.analysis.compare(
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
    present(found, json, csv, plot, with_notes=False)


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
    check_outputs(json, csv, plot)
    chosen = None if sizes is None else numbers(sizes, int, "--sizes")
    with progress() as show:
        found = cs.analysis.sweep(
            runs,
            chosen,
            repeats=repeats,
            sample_seed=sample_seed,
            names=name or None,
            out=out,
            progress=show,
            **options,
        )
    present(found, json, csv, plot, with_notes=False)


@with_flags(CapacityOptions, without="weights")
def track(
    checkpoints: Checkpoints,
    data: Data,
    model: Factory = None,
    pattern: Pattern = None,
    out: Work = None,
    plot: Plot = None,
    json: Json = False,
    csv: Csv = False,
    **options: Unpack[CapacityOptions],
) -> None:
    """Measure capacity at each checkpoint of a training. Tangents are dropped, unless --keep-concepts."""
    check_outputs(json, csv, plot)
    with progress() as show:
        found = cs.analysis.track(model, checkpoints, data, out, pattern=pattern, progress=show, **options)
    present(found, json, csv, plot)


@with_flags(CapacityOptions, without="layer")
def layers(
    model: Model,
    data: Data,
    globs: Globs = None,
    out: Work = None,
    plot: Plot = None,
    json: Json = False,
    csv: Csv = False,
    **options: Unpack[CapacityOptions],
) -> None:
    """Measure capacity at each of several layers. Tangents are dropped, unless --keep-concepts."""
    check_outputs(json, csv, plot)
    with progress() as show:
        found = cs.analysis.layers(model, data, globs or "*", out, progress=show, **options)
    present(found, json, csv, plot)


def patterns(
    run: RunFolder,
    model: Annotated[str | None, typer.Option(metavar="SPEC", help="The run's model, if it has moved.")] = None,
    plot: Plot = None,
    json: Json = False,
    csv: Csv = False,
) -> None:
    """Count a ReLU network's activation patterns on a run's points, beside its capacity."""
    check_outputs(json, csv, plot)
    with progress() as show:
        found = cs.analysis.activation_patterns(run, model=model, progress=show)
    present(found, json, csv, plot, with_notes=csv)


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
    check_outputs(json, csv, None)
    with progress() as show:
        found = cs.analysis.examples(run, like=like, progress=show, **options)
    present(found, json, csv, text=found.text(top), with_notes=csv)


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
    from concap_scale.analysis.given_runs import open_runs
    from concap_scale.analysis.reporting import check_report, decide_on_comparison, open_histories

    given = open_runs(runs, name or None)
    check_report(given, out, export, figure_format)
    names, history = [run.name for run in given], open_histories(track or [], track_group or None)
    chosen = None if sizes is None else numbers(sizes, int, "--sizes")
    resources = cast(ResourceOptions, {key: options.get(key) for key in ResourceOptions.__annotations__})
    compared = swept = reason = None
    if compare:
        compare, reason = decide_on_comparison(given)
    with progress() as show:
        counted = [cs.analysis.activation_patterns(run, progress=show) for run in runs] if patterns else []
        if sweep or sizes:
            swept = cs.analysis.sweep(runs, chosen, repeats=repeats, names=names, out=work, progress=show, **options)
        if compare:
            compared = cs.analysis.compare(
                runs, names=names, groups=group or None, paired=paired, out=work, progress=show, **options
            )
        page = cs.analysis.report(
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
