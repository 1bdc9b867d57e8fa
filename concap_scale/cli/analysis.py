"""The commands that analyse runs, and those that measure a series of them."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Unpack, cast

import typer

import concap_scale as cs  # It imports `cs.analysis` on first use, which keeps `--help` quick.
from concap_scale.cli.flags import Csv, Data, Json, Model, Plot, RunFolder, numbers, with_flags
from concap_scale.cli.output import check_outputs, complain, exit_unless, present, progress
from concap_scale.data.contents import Selection
from concap_scale.errors import InputError
from concap_scale.files import Folder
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
# These two are lists so that a second one is refused, where the command line would keep only the last.
Metric = Annotated[list[str] | None, typer.Option(metavar="FIELD", help="Such as gap, or a column of --metrics.")]
MetricsFile = Annotated[list[str] | None, typer.Option(metavar="FILE", help="A CSV table with a column called run.")]
Vary = Annotated[
    list[str] | None, typer.Option(metavar="COLUMN", help="A setting of the grid, in --metrics. It may be repeated.")
]
Networks = Annotated[list[str], typer.Argument(metavar="CHECKPOINTS...", help="A folder, or files: one network each.")]
Page = Annotated[str | None, typer.Option("--report", metavar="FILE", help="Also write an HTML report.")]
Globs = Annotated[
    list[str] | None,
    typer.Option("--layer", metavar="GLOB", help="The modules to measure at. It may be repeated. Default: all."),
]


def only_one(given: list[str] | None, flag: str) -> str | None:
    if given and len(set(given)) > 1:
        raise InputError(f"{flag} is given {len(given)} times ({', '.join(given)}), and a table has one. Choose one.")
    return given[0] if given else None


@with_flags(SolveOptions, without="rank")
def compare(
    runs: Runs,
    name: Names = None,
    group: Groups = None,
    paired: Paired = False,
    against: Metric = None,
    metrics: MetricsFile = None,
    vary: Vary = None,
    encoding: Annotated[str | None, typer.Option(metavar="NAME", help="That of --metrics, such as cp1251.")] = None,
    out: Work = None,
    plot: Plot = None,
    json: Json = False,
    csv: Csv = False,
    **options: Unpack[SolveOptions],
) -> None:
    """Measure the conceptual divergence of every pair of runs, or rank them --against a metric as `study` does."""
    check_outputs(json, csv, plot)
    with progress() as show:
        found = cs.analysis.compare(
            runs,
            names=name or None,
            groups=group or None,
            paired=paired,
            against=only_one(against, "--against"),
            metrics=only_one(metrics, "--metrics"),
            vary=vary or (),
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


@with_flags(CapacityOptions, without="weights")
def study(
    checkpoints: Networks,
    data: Data,
    model: Factory = None,
    pattern: Pattern = None,
    against: Metric = None,
    metrics: MetricsFile = None,
    vary: Vary = None,
    out: Work = None,
    plot: Plot = None,
    page: Page = None,
    json: Json = False,
    csv: Csv = False,
    **options: Unpack[CapacityOptions],
) -> None:
    """Measure independent networks, and rank capacity and its baselines against their gap or --against a metric."""
    from concap_scale.runs.folders import folder_or_scratch
    from concap_scale.settings import split_options

    check_outputs(json, csv, plot, page)
    metric, table = only_one(against, "--against") or "gap", only_one(metrics, "--metrics")
    with contextlib.ExitStack() as stack:
        folder: Folder | None = out
        if page is not None:  # A report reads the runs.
            folder = stack.enter_context(folder_or_scratch(out, split_options(options).resources))
        with progress() as show:
            found = cs.analysis.study(
                model,
                checkpoints,
                data,
                folder,
                pattern=pattern,
                against=metric,
                metrics=table,
                vary=vary or (),
                progress=show,
                **options,
            )
            if page is not None:
                cs.analysis.report(found, page, progress=show, **_pick_resources(options))
    if out is None:
        found = replace(found, results=tuple(replace(result, path=None) for result in found.results))
    present(found, json, csv, plot)


def _pick_resources(options: Mapping[str, object]) -> ResourceOptions:
    return cast(ResourceOptions, {key: options.get(key) for key in ResourceOptions.__annotations__})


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
    """Write one self-contained HTML page about some runs, or about the --out of a study."""
    from concap_scale.analysis.given_runs import open_runs
    from concap_scale.analysis.reporting import check_report, decide_on_comparison, open_histories
    from concap_scale.analysis.studies import find_study

    study = find_study(runs[0]) if len(runs) == 1 else None
    if study:  # Its networks are ranked. Their divergences would be too many.
        runs, name, compare = [str(result.path) for result in study.results], name or list(study.names), False
    given = open_runs(runs, name or None)
    check_report(given, out, export, figure_format)
    names, history = [run.name for run in given], open_histories(track or [], track_group or None)
    chosen = None if sizes is None else numbers(sizes, int, "--sizes")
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
            study or runs,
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
            **_pick_resources(options),
        )
    if reason:
        complain(f"There is no comparison. {reason}", "warning")
    print(page)
    exit_unless(all(found.converged for found in (compared, swept) if found))
