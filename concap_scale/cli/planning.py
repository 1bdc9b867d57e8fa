"""`concap plan`, the flag `--within`, and advice in the form of a whole command."""

import contextlib
import functools
import inspect
import shlex
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from concap_scale.cli.flags import ACCEPT, CONTEXT, DATA, EMBEDDINGS, MODEL, RESOURCES, SOLVER, Json, with_flags
from concap_scale.cli.output import complain, print_json, progress
from concap_scale.options import CapacityOptions, EntropyOptions, Options, as_arguments, flags_of, split
from concap_scale.tables import Table, duration, human_bytes

if TYPE_CHECKING:
    from concap_scale.planning.plan import Plan, StagePlan

SOURCES = ("model", "data", "labels", "matrix", "concepts", "embeddings")
Within = Annotated[
    str | None,
    typer.Option(
        metavar="TIME", help="Take the most exact settings that fit this time, as in 6h.", rich_help_panel="Resources"
    ),
]
AsForRun = Annotated[str | None, typer.Option(metavar="SPEC", help="As for `run`.")]
AsForEntropy = Annotated[str | None, typer.Option(metavar="FILE", help="As for `entropy`.")]


def _command_line(words: Sequence[str], options: Options) -> str:
    switched_off = [name for name in ("json", "dry_run") if not options.get(name)]
    return shlex.join(["concap", *words, *as_arguments({**options, **dict.fromkeys(switched_off)})])


@contextlib.contextmanager
def advising(words: Sequence[str], options: Options) -> Iterator[None]:
    """Ends the refusal of a plan with the command that fits. `words` are those between `concap` and the flags."""
    from concap_scale.planning.advice import DoesNotFit

    try:
        yield
    except DoesNotFit as error:
        if error.changes:
            error.add_note(f"The command that fits:\n  {_command_line(words, {**options, **error.changes})}")
        raise


def planned(command: Callable[..., None]) -> Callable[..., None]:
    """Gives `--within` to a command that starts a run, and a whole command to its advice."""

    @functools.wraps(command)
    def fitted(within: str | None, **values: object) -> None:
        name = command.__name__
        if within is not None:
            with advising([name], values | {"within": within}):
                values |= _changes(name, within, values)
            complain(_command_line([name], values), f"within {within}")
        with advising([name], values):
            command(**values)

    *named, options = inspect.signature(command).parameters.values()
    flag = inspect.Parameter("within", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Within)
    fitted.__signature__ = inspect.Signature([*named, flag, options])  # type: ignore[attr-defined]
    return fitted


def _changes(command: str, within: str, values: Options) -> Options:
    from concap_scale.runs.within import changes_within, planned_folder
    from concap_scale.submit import target_node

    of_the_job = {*SOURCES, *flags_of(CapacityOptions), *flags_of(EntropyOptions)}
    job, gpus, out = {name: values[name] for name in of_the_job & values.keys()}, values.get("gpus"), values["out"]
    assert isinstance(gpus, int | None)
    assert isinstance(out, str | None)
    with progress():
        node = target_node(gpus, split(job)[2]) if command == "submit" else None
        return changes_within(within, planned_folder(out), job, node)


@with_flags(MODEL, EMBEDDINGS, DATA, ACCEPT, SOLVER, CONTEXT, RESOURCES)
def plan(
    model: AsForRun = None,
    data: AsForRun = None,
    labels: AsForEntropy = None,
    matrix: AsForEntropy = None,
    concepts: AsForEntropy = None,
    embeddings: AsForEntropy = None,
    out: Annotated[str | None, typer.Option(metavar="RUN", help="The run's folder.")] = None,
    within: Within = None,
    json: Json = False,
    **options: object,
) -> None:
    """Show the memory, disk and time that `run` or `entropy` would take. Exit status 2 if it does not fit."""
    from concap_scale import submit as planning
    from concap_scale.planning.advice import Advice, refusal, shortcut
    from concap_scale.runs.within import plan_within, planned_folder

    job = dict(zip(SOURCES, (model, data, labels, matrix, concepts, embeddings), strict=True)) | options
    folder, words = planned_folder(out), ["run" if model else "entropy"]
    where = {"out": out or folder}
    with progress(), advising(words, job | where | {"within": within}):
        if within is None:
            chosen = Advice(planning.plan(out, **job))
        else:
            chosen = plan_within(within, folder, job, planning.planned_node(job))
    found, whole = chosen.plan, {**job, **chosen.changes, **where}
    error = refusal(found, folder)
    quicker = None if within else shortcut(found, folder)
    quicker_command = _command_line(words, {**whole, **quicker.changes}) if quicker else None
    if json:
        changes = error.changes if error else {}
        extrapolated = quicker.plan.to_dict() | {"command": quicker_command} if quicker else None
        command = None if changes is None else _command_line(words, {**whole, **changes})
        print_json(found.to_dict() | {"fits": error is None, "command": command, "extrapolated": extrapolated})
    else:
        _print_plan(found)
        if within and not error:
            print(f"\nThe most exact command within {within}:\n  {_command_line(words, whole)}")
        if quicker:
            print(
                f"\nWith {quicker} it would take {duration(quicker.plan.seconds)} and "
                f"{human_bytes(quicker.plan.disk)} of disk. The capacity on all points is then extrapolated, not "
                "measured.",
                *quicker.plan.notes,
            )
            print(f"  {quicker_command}")
    if error:
        with advising(words, whole):
            raise error


def _print_plan(found: "Plan") -> None:
    problem, topology = found.problem, found.topology
    size = f"{problem.n_concepts:,} concepts x {problem.n_points:,} points"
    print(f"{size}; {found.similarity} route, {found.solver} solver")
    print(f"{topology.workers} {topology.device} worker(s), {human_bytes(topology.memory)} of memory\n")
    parts: dict[str, Plan | StagePlan] = {**found.stages, "with start-up": found}
    rows = [
        (name, human_bytes(part.peak_memory), human_bytes(part.disk), part.files, duration(part.seconds))
        for name, part in parts.items()
    ]
    print(Table("plan", ("stage", "memory", "disk", "files", "time"), rows))
    rates = "rates measured on this machine" if found.calibrated else "assumed rates"
    print(f"\nTimes are a projection from {rates}.", *found.notes)
