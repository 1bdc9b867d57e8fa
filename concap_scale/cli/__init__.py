"""The `concap` command: argument parsing and printing, nothing else."""

import contextlib
import io
import os
import signal
import sys
import warnings
from collections.abc import Callable
from typing import Annotated, Any, NoReturn

import typer

from concap_scale.cli import analysis, bench, doctor, experiments, planning, runs, submit, weightspace
from concap_scale.cli.output import INTERRUPTED, STOPPED, complain
from concap_scale.cli.watchdog import killed_if_slow_to_stop
from concap_scale.errors import ConcapError, ConcapWarning, InputError, Stopped

app = typer.Typer(
    help="The conceptual capacity of a neural network, measured on its whole training set.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
# `concap --help` lists the commands under these titles, in this order.
_MANAGING, _PAPERS = "Plan and manage runs", "Reproduce the papers"
_JOBS: dict[str, list[Callable[..., None]]] = {
    "Get started": [experiments.demo, doctor.doctor],
    "Measure": [runs.run, runs.entropy, analysis.study, analysis.layers, analysis.track],
    _MANAGING: [planning.plan, runs.status, runs.resume, runs.verify, bench.bench],
    "Analyse finished runs": [analysis.compare, analysis.sweep, analysis.examples, analysis.patterns, analysis.report],
    _PAPERS: [experiments.experiment],
}
for job, commands in _JOBS.items():
    for command in commands:
        app.command(rich_help_panel=job)(command)
app.add_typer(submit.app, name="submit", rich_help_panel=_MANAGING)
app.add_typer(weightspace.app, name="weightspace", rich_help_panel=_PAPERS)


def _print_version(asked: bool) -> None:
    if asked:
        import concap_scale

        print(f"concap-scale {concap_scale.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def _without_types_on_switches(command: Any) -> Any:
    """Keep `--help` from showing `<bool>` after a switch, which takes no value."""
    for parameter in command.get_params(typer.Context(command)):
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
    for inner in getattr(command, "commands", {}).values():
        _without_types_on_switches(inner)
    return command


def _stop(number: int, _: object) -> NoReturn:
    """Unwind, so that the lease is released. A second signal ends the process at once, which is safe too."""
    signal.signal(number, signal.SIG_DFL)
    raise Stopped(number)


def _report(error: BaseException, message: str) -> None:
    complain(" ".join([message, *getattr(error, "__notes__", [])]))


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A terminal may take only ASCII.
    stops = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]
    for number in stops:
        signal.signal(number, _stop)
    show = warnings.showwarning
    warnings.showwarning = lambda message, category, *rest, **more: (
        complain(str(message), "warning") if category is ConcapWarning else show(message, category, *rest, **more)
    )
    try:
        with killed_if_slow_to_stop(*stops) if os.name == "posix" else contextlib.nullcontext():
            _without_types_on_switches(typer.main.get_command(app))(prog_name="concap")
    except Stopped as stop:
        _report(stop, "Stopped. Work that is kept in a folder goes on with the same command.")
        # A worker thread may be deep in torch, and the interpreter would wait for it or crash under it.
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        os._exit(INTERRUPTED if stop.args == (signal.SIGINT,) else STOPPED)
    except (ConcapError, OSError, MemoryError) as error:
        _report(error, str(error) or "Out of memory. Resume with a lower --memory or fewer --workers.")
        sys.exit(2 if isinstance(error, InputError) else 1)
