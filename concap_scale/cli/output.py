"""Results to stdout; progress and messages to stderr. Users' text is never read as markup."""

import contextlib
import json
import sys
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import typer
from rich import progress as bars
from rich.console import Console

if TYPE_CHECKING:
    from concap_scale.pipeline.events import OnProgress, Progress
    from concap_scale.pipeline.result import Result

NOT_CONVERGED, STOPPED, INTERRUPTED = 3, 75, 130
LOG_SECONDS = 30  # between lines of progress in a log file


def complain(message: str, kind: str = "concap") -> None:
    with contextlib.suppress(OSError):
        print(f"{kind}: {message}", file=sys.stderr, flush=True)


def print_json(document: Any) -> None:
    print(json.dumps(document, allow_nan=False))


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """The first column to the left, the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for first, *rest in rows:
        print("  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]).rstrip())


def print_result(result: "Result", as_json: bool) -> None:
    if as_json:
        print_json(result.to_dict())
    else:
        print(result)
    if not result.converged:
        complain("The tolerance was not reached. Resume with a higher --max-passes, or use --solver exact.")
        raise typer.Exit(NOT_CONVERGED)


def duration(seconds: float) -> str:
    for unit, size, least in (("days", 86_400, 2), ("h", 3600, 1.5), ("min", 60, 1.5)):
        if seconds >= least * size:
            return f"{seconds / size:,.1f} {unit}"
    return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"


@contextlib.contextmanager
def progress() -> Iterator["OnProgress"]:
    """A bar per stage on a terminal; in a log, a line now and then. Both give the time remaining.

    Whatever the user's model or loader prints meanwhile goes to stderr, so that stdout stays parseable.
    """
    console = Console(stderr=True)
    display = bars.Progress(
        bars.TextColumn("{task.description:<12}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(elapsed_when_finished=True),
        bars.TextColumn("{task.fields[detail]}", markup=False),
        console=console,
        speed_estimate_period=600,
        refresh_per_second=2,
        redirect_stdout=False,
    )
    tasks: dict[str, bars.TaskID] = {}
    logged = time.monotonic()

    def show(event: "Progress") -> None:
        nonlocal logged
        if event.stage in tasks and event.done < display.tasks[tasks[event.stage]].completed:
            del tasks[event.stage]  # the stage has begun again, for another run
        if event.stage not in tasks:
            tasks[event.stage] = display.add_task(event.stage, total=event.total, completed=event.done, detail="")
        display.update(tasks[event.stage], completed=event.done, total=event.total, detail=event.detail)
        task, over = display.tasks[tasks[event.stage]], event.done == event.total
        if not console.is_terminal and (over or time.monotonic() - logged > LOG_SECONDS):
            logged = time.monotonic()
            left = "" if task.time_remaining is None else f", {duration(task.time_remaining)} remaining"
            timing = f" in {duration(task.elapsed or 0)}" if over else left
            complain(f"{event.done:,}/{event.total:,}{timing}  {event.detail}".rstrip(), event.stage)

    with display if console.is_terminal else contextlib.nullcontext(), contextlib.redirect_stdout(sys.stderr):
        yield show
