"""`concap plan`, the flag `--within`, and advice in the form of a whole command."""

import contextlib
import shlex
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, cast

from concap_scale.cli.flags import (
    Json,
    OptionalOut,
    Within,
    with_flags,
)
from concap_scale.cli.output import complain, print_json, progress
from concap_scale.options import (
    ArraySources,
    DataSource,
    EntropyOptions,
    ModelOptions,
    ModelSource,
    Options,
    as_arguments,
)
from concap_scale.tables import Table, duration, human_bytes

if TYPE_CHECKING:
    from concap_scale.cluster.node import Topology
    from concap_scale.planning.plan import Plan
    from concap_scale.stages.costs import StagePlan


def _command_line(words: Sequence[str], options: Options) -> str:
    switched_off = [name for name in ("json", "dry_run") if not options.get(name)]
    return shlex.join(["concap", *words, *as_arguments({**options, **dict.fromkeys(switched_off)})])


@contextlib.contextmanager
def advising_commands(words: Sequence[str], options: Options) -> Iterator[None]:
    """End the refusal of a plan with the command that fits. `words` are those between `concap` and the flags."""
    from concap_scale.planning.advice import DoesNotFit

    try:
        yield
    except DoesNotFit as error:
        if error.changes:
            error.add_note(f"The command that fits:\n  {_command_line(words, {**options, **error.changes})}")
        raise


@contextlib.contextmanager
def fitting_to_time(
    command: str, job: Options, own: Options, within: str | None, node: "Topology | None" = None
) -> Iterator[Any]:
    """Give the options of a job as `--within` changes them, and end the refusal of its plan with a whole command.

    `own` are the command's other flags, among them --out.
    """
    from concap_scale.runs.within import changes_within, planned_folder

    if within is not None:
        with advising_commands([command], {**own, **job, "within": within}), progress():
            job = {**job, **changes_within(within, planned_folder(cast(str | None, own["out"])), job, node)}
        complain(_command_line([command], {**own, **job}), f"within {within}")
    with advising_commands([command], {**own, **job}):
        yield job


@with_flags(ModelSource, DataSource, ArraySources, ModelOptions, EntropyOptions)
def plan(out: OptionalOut = None, within: Within = None, json: Json = False, **job: object) -> None:
    """Show the memory, disk and time that `run` or `entropy` would take. Exit status 2 if it does not fit."""
    from concap_scale.planning.advice import Advice, find_refusal, find_shortcut
    from concap_scale.runs.within import plan_run, plan_within, planned_folder
    from concap_scale.submit import planned_node

    folder, words = planned_folder(out), ["run" if "model" in job else "entropy"]
    where = {"out": out or folder}
    with progress(), advising_commands(words, job | where | {"within": within}):
        node = planned_node(job)
        chosen = plan_within(within, folder, job, node) if within is not None else Advice(plan_run(folder, job, node))
    found, whole = chosen.plan, {**job, **chosen.changes, **where}
    error = find_refusal(found, folder)
    quicker = None if within else find_shortcut(found, folder)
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
        with advising_commands(words, whole):
            raise error


def _print_plan(found: "Plan") -> None:
    problem, topology = found.problem, found.topology
    size = f"{problem.n_concepts:,} concepts x {problem.n_points:,} points"
    print(f"{size}; {found.route} route, {found.solver} solver")
    print(f"{topology.workers} {topology.device} worker(s), {human_bytes(topology.memory)} of memory\n")
    parts: dict[str, Plan | StagePlan] = {**found.stages, "with start-up": found}
    rows = [
        (name, human_bytes(part.peak_memory), human_bytes(part.disk), part.files, duration(part.seconds))
        for name, part in parts.items()
    ]
    print(Table("plan", ("stage", "memory", "disk", "files", "time"), rows))
    rates = "rates measured on this machine" if found.calibrated else "assumed rates"
    print(f"\nTimes are a projection from {rates}.", *found.notes)
