"""`concap submit`: a run, a study, a history, a profile or a benchmark as a SLURM job."""

import functools
import inspect
import shlex
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.models import OptionInfo

from concap_scale.cli.analysis import (
    Checkpoints,
    Factory,
    Globs,
    Metric,
    MetricsFile,
    Networks,
    Page,
    Pattern,
    Vary,
    only_one,
)
from concap_scale.cli.bench import Sizes, Workers
from concap_scale.cli.flags import Csv, Data, Json, Model, OptionalOut, Out, Plot, Within, numbers, with_flags
from concap_scale.cli.output import check_outputs, print_json, progress
from concap_scale.cli.planning import fitting_to_time
from concap_scale.errors import InputError
from concap_scale.options import CapacityOptions, DataSource, ModelSource
from concap_scale.settings import settings_of

if TYPE_CHECKING:
    from concap_scale.submit import Queue, Submission

app = typer.Typer()


def _option(metavar: str, text: str) -> OptionInfo:
    return typer.Option(metavar=metavar, help=text, rich_help_panel="SLURM", show_default=False)


def _read_queue(
    *,
    partition: Annotated[str | None, _option("NAME", "The queue.")] = None,
    account: Annotated[str | None, _option("NAME", "The account to charge.")] = None,
    gpus: Annotated[int | None, _option("N", "GPUs on one node (1). With 0, --workers cores (up to 8).")] = None,
    time: Annotated[str | None, _option("LIMIT", "For each attempt, as in 4:00:00 (from the plan).")] = None,
    max_requeues: Annotated[int | None, _option("N", "Requeues at the time limit, at most (20).")] = None,
    sbatch: Annotated[list[str] | None, _option("OPTION", "As in --sbatch=--qos=long. May be repeated.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check, print the script and write nothing.")] = False,
) -> "Queue":
    from concap_scale.cluster.slurm import SlurmOptions
    from concap_scale.submit import Queue

    requeues = SlurmOptions.max_requeues if max_requeues is None else max_requeues
    return Queue(SlurmOptions(partition, account, time, requeues, sbatch or ()), gpus, dry_run)


def _with_queue_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Add the flags of `_read_queue` to a command, whose parameter `flags` receives their values."""
    added = inspect.signature(_read_queue).parameters

    @functools.wraps(command)
    def parsed(**values: Any) -> None:
        flags = {name: values.pop(name) for name in added}
        command(flags=flags, **values)

    parameters = [p for p in inspect.signature(command).parameters.values() if p.name != "flags"]
    parameters += added.values()
    parsed.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    parsed.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return parsed


def _present(job: "Submission", json: bool) -> None:
    if json:
        print_json(vars(job) | {"run": str(job.run)})
    elif job.job_id is None:
        print(job.script, end="")
    else:
        said = f"Job {job.job_id} is in the queue already." if job.already_queued else f"Submitted job {job.job_id}."
        print(said + (f" Its log is {job.log}" if job.log else ""))
        print(f"Follow it with: concap status {shlex.quote(str(job.run))}")


@app.callback(invoke_without_command=True, subcommand_metavar="[COMMAND ...]")
@_with_queue_flags
@with_flags(ModelSource, DataSource, CapacityOptions)
def submit(
    invocation: typer.Context,
    flags: dict[str, Any],
    out: OptionalOut = None,
    within: Within = None,
    json: Json = False,
    **options: object,
) -> None:
    """Queue a run on a SLURM node. It requeues itself at the time limit until it is done."""
    from concap_scale import submit as submitting

    if invocation.invoked_subcommand:
        if options or flags["gpus"] is not None or any([out, within, json, *flags.values()]):
            raise InputError(f"Found flags before `{invocation.invoked_subcommand}`. Give them all after it.")
        return
    if out is None or not {"model", "data"} <= options.keys():
        raise InputError("`concap submit` needs --model, --data and --out, or a command such as `track`.")
    queue = _read_queue(**flags)
    node = submitting.target_node(queue.gpus, settings_of(options).resources)
    own = {"out": out, **flags, "json": json}
    with fitting_to_time("submit", options, own, within, node) as fitted, progress() as show:
        job = submitting.submit(out, queue, fitted, show)
    _present(job, json)


@app.command()
@_with_queue_flags
@with_flags(CapacityOptions, without="weights")
def track(
    flags: dict[str, Any],
    checkpoints: Checkpoints,
    data: Data,
    out: Out,
    model: Factory = None,
    pattern: Pattern = None,
    plot: Plot = None,
    json: Json = False,
    csv: Csv = False,
    **options: object,
) -> None:
    """Queue `concap track`. Its table goes to the job's log."""
    from concap_scale.submit import submit_track

    check_outputs(False, csv, plot)
    given, own = {"model": model, "data": data, **options}, {"plot": plot, "csv": csv or None}
    with progress():
        job = submit_track(out, _read_queue(**flags), given, checkpoints, pattern, own)
    _present(job, json)


@app.command()
@_with_queue_flags
@with_flags(CapacityOptions, without="weights")
def study(
    flags: dict[str, Any],
    checkpoints: Networks,
    data: Data,
    out: Out,
    model: Factory = None,
    pattern: Pattern = None,
    against: Metric = None,
    metrics: MetricsFile = None,
    vary: Vary = None,
    plot: Plot = None,
    page: Page = None,
    json: Json = False,
    csv: Csv = False,
    **options: object,
) -> None:
    """Queue `concap study`. Its tables go to the job's log."""
    from concap_scale.submit import submit_study

    check_outputs(False, csv, plot, page)
    given, own = {"model": model, "data": data, **options}, {"plot": plot, "report": page, "csv": csv or None}
    asked = {"pattern": pattern, "against": only_one(against, "--against") or "gap"}
    asked |= {"metrics": only_one(metrics, "--metrics")}
    with progress():
        job = submit_study(out, _read_queue(**flags), given, checkpoints, {**asked, "vary": vary or []}, own)
    _present(job, json)


@app.command()
@_with_queue_flags
@with_flags(CapacityOptions, without="layer")
def layers(
    flags: dict[str, Any],
    model: Model,
    data: Data,
    out: Out,
    globs: Globs = None,
    plot: Plot = None,
    json: Json = False,
    csv: Csv = False,
    **options: object,
) -> None:
    """Queue `concap layers`. Its table goes to the job's log."""
    from concap_scale.submit import submit_layers

    check_outputs(False, csv, plot)
    given, own = {"model": model, "data": data, **options}, {"plot": plot, "csv": csv or None}
    with progress():
        job = submit_layers(out, _read_queue(**flags), given, globs or ["*"], own)
    _present(job, json)


@app.command()
@_with_queue_flags
@with_flags(ModelSource, DataSource, CapacityOptions, without="workers")
def bench(
    flags: dict[str, Any],
    out: Out,
    sizes: Sizes = None,
    workers: Workers = None,
    plot: Plot = None,
    json: Json = False,
    csv: Csv = False,
    **options: object,
) -> None:
    """Queue `concap bench`. Its tables go to the job's log, and `concap resume OUT --json` then prints its file."""
    from concap_scale.benchmark import whole_numbers
    from concap_scale.submit import submit_bench

    check_outputs(False, csv, plot)
    counts = whole_numbers(numbers(workers or "", int, "--workers"), "--workers")
    chosen = tuple(whole_numbers(numbers(sizes or "", int, "--sizes"), "--sizes"))
    own = {"sizes": chosen or None, "plot": plot, "csv": csv or None}
    with progress():
        job = submit_bench(out, _read_queue(**flags), options, counts, own)
    _present(job, json)
