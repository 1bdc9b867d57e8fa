"""How every command shows its work: results on stdout, and progress and messages on stderr.

A user's text is never read as markup.
"""

import contextlib
import json
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import typer
from rich import progress as bars
from rich.console import Console

from concap_scale.errors import InputError
from concap_scale.files import FIGURE_SUFFIXES, PAGE_SUFFIXES, check_output
from concap_scale.progress import OnProgress, Progress
from concap_scale.tables import Table, duration

if TYPE_CHECKING:
    from concap_scale.analysis import Comparison, ExampleScores, History, LayerProfile, Patterns, Study, Sweep
    from concap_scale.benchmark.results import Benchmark
    from concap_scale.experiments.results import ExperimentResult
    from concap_scale.runs.result import Result

    Series = History | LayerProfile | Study | ExperimentResult | Benchmark
    Found = Result | Series | Comparison | Sweep | Patterns | ExampleScores

NOT_CONVERGED, STOPPED, INTERRUPTED = 3, 75, 130
LOG_SECONDS = 30  # A log file gets a line of progress this often.

# These are the titles that people see. The events' own names are part of the interface, so they cannot change.
STAGES = {
    "features": "stage 1, activations",
    "eval_features": "stage 1, activations",
    "concepts": "stage 1, tangents",
    "labels": "stage 1, labels",
    "similarity": "stage 2, similarity",
    "spectrum": "stage 3, spectrum",
}
# These appear only once they have taken a noticeable time.
CHORES = {
    "check": "checking the data",
    **dict.fromkeys(("indices", "points", "eval_points", "targets", "matrix", "embeddings"), "copying the data"),
    "subsets": "stage 3, classes and samples",
    "test": "test accuracy",
    "influence": "sampling error",
    "halves": "gain per doubling",
}
NOTICEABLE_SECONDS = 2


def complain(message: str, kind: str = "concap") -> None:
    with contextlib.suppress(OSError):
        print(f"{kind}: {message}", file=sys.stderr, flush=True)


def print_json(document: Mapping[str, object]) -> None:
    print(json.dumps(document, allow_nan=False))


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """Print rows as aligned text. The first is the header."""
    print(Table("", rows[0], rows[1:]))


def check_outputs(json: bool, csv: bool, plot: str | None, page: str | None = None) -> None:
    """Refuse, before the work, outputs that `present` could not give."""
    if json and csv:
        raise InputError("Found both --json and --csv, which both write to standard output. Give only one of them.")
    if plot is not None:
        check_output(plot, FIGURE_SUFFIXES)
    if page is not None:
        check_output(page, PAGE_SUFFIXES)


def exit_unless(converged: bool) -> None:
    if not converged:
        complain("The tolerance was not reached. Go on with a higher --max-passes, or use --solver exact.")
        raise typer.Exit(NOT_CONVERGED)


def present(
    found: "Found",
    json: bool,
    csv: bool = False,
    plot: str | None = None,
    *,
    text: str | None = None,
    with_notes: bool = True,
) -> None:
    """Print a command's result as text, JSON or CSV, and draw it. Exit with status 3 if it has not converged.

    Args:
        text: What to print in place of the result's own text.
        with_notes: Whether its notes go to stderr. They need not, if they were warned of or the output holds them.
    """
    if json:
        print_json(found.to_dict())
    elif csv:
        print(found.main_table().csv(), end="")
    else:
        print(text or found)
    if plot is not None:
        from concap_scale.analysis import plots

        plots.save_figure(plots.draw_result(found), plot)
    if with_notes:
        for note in getattr(found, "notes", ()):
            complain(note, "note")
    exit_unless(getattr(found, "converged", True))
    if not getattr(found, "passed", True):
        complain("The GPU does not give the CPU's answer by every route. Run `concap doctor`.")
        raise typer.Exit(1)


@contextlib.contextmanager
def progress() -> Iterator[OnProgress]:
    """Show progress with the time remaining: a bar for each stage on a terminal, and a line now and then in a log.

    Whatever the user's model or loader prints meanwhile goes to stderr, so that stdout stays parseable.
    """
    console = Console(stderr=True)
    display = bars.Progress(
        bars.TextColumn("{task.description:<20}", markup=False),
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

    def show(event: Progress) -> None:
        nonlocal logged
        if event.stage in tasks and event.done < display.tasks[tasks[event.stage]].completed:
            del tasks[event.stage]  # The stage has begun again, for another run.
        if event.stage not in tasks:
            title, visible = (STAGES | CHORES).get(event.stage, event.stage), event.stage not in CHORES
            tasks[event.stage] = display.add_task(title, True, event.total, event.done, visible, detail="")
        display.update(tasks[event.stage], completed=event.done, total=event.total, detail=event.detail)
        task, over = display.tasks[tasks[event.stage]], event.done == event.total
        task.visible |= (task.elapsed or 0) > NOTICEABLE_SECONDS
        if task.visible and not console.is_terminal and (over or time.monotonic() - logged > LOG_SECONDS):
            logged = time.monotonic()
            left = "" if task.time_remaining is None else f", {duration(task.time_remaining)} remaining"
            timing = f" in {duration(task.elapsed or 0)}" if over else left
            complain(f"{event.done:,}/{event.total:,}{timing}  {event.detail}".rstrip(), task.description)

    with display if console.is_terminal else contextlib.nullcontext(), contextlib.redirect_stdout(sys.stderr):
        yield show
