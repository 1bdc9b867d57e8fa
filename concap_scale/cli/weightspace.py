"""`concap weightspace`. SciPy and Matplotlib are imported inside the commands, to keep `--help` quick."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from concap_scale.cli.flags import Csv, Json, Plot
from concap_scale.cli.output import check_outputs, print_json
from concap_scale.cli.output import progress as showing_progress
from concap_scale.errors import InputError
from concap_scale.files import FIGURE_SUFFIXES, check_output
from concap_scale.progress import Progress
from concap_scale.tables import Table, csv_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from concap_scale.weightspace import FiniteSizeMean, Law, Learning, Machine, Storage, Thresholds, VolumeClass

    Row = FiniteSizeMean | Law | Learning | Storage | Thresholds | VolumeClass

T = TypeVar("T")
MAX_VALUES = 1000

app = typer.Typer(
    help="Count and weigh the internal representations of tree parity and committee machines.",
    no_args_is_help=True,
)

Kind = Annotated[str, typer.Option("--machine", metavar="parity|committee", help="The decoder.")]
Hidden = Annotated[int, typer.Option(metavar="K", help="Hidden units; odd for a committee.")]
Load = Annotated[float, typer.Option(help="Patterns per weight.")]
Loads = Annotated[str, typer.Option(metavar="LIST", help="Patterns per weight: 1, or 1,2,3, or 0:5:0.25.")]
Seed = Annotated[int, typer.Option(help="Seeds the sampled fields of a committee of more than three.")]


@app.command()
def thresholds(machine: Kind, hidden: Hidden = 3, seed: Seed = 0, json: Json = False, csv: Csv = False) -> None:
    """The loads at which symmetry breaks, the entropies vanish and storage ends."""
    from concap_scale import weightspace as ws

    output = _Output(ws.Machine(machine, hidden, seed), json, csv)
    output.print_rows([ws.thresholds(output.machine)], is_single=True)


@app.command()
def storage(
    machine: Kind,
    hidden: Hidden = 3,
    alpha: Loads = "0.5:3:0.5",
    seed: Seed = 0,
    json: Json = False,
    csv: Csv = False,
    plot: Plot = None,
) -> None:
    """N_D, N_R and the overlaps after storing random labels."""
    from concap_scale import weightspace as ws

    output = _Output(ws.Machine(machine, hidden, seed), json, csv, plot)
    loads = _parse_loads(alpha)
    rows = _collect_rows((ws.storage(output.machine, load) for load in loads), len(loads))
    output.print_rows(rows)
    output.draw(lambda plots: plots.storage_figure(output.machine, rows))


@app.command()
def spectrum(
    machine: Kind,
    hidden: Hidden = 3,
    alpha: Load = 1.0,
    r: Annotated[str | None, typer.Option(metavar="LIST", help="Orders; by default the whole curve.")] = None,
    seed: Seed = 0,
    json: Json = False,
    csv: Csv = False,
    plot: Plot = None,
) -> None:
    """The free energy G(r), and how many volumes there are of each size."""
    from concap_scale import weightspace as ws

    output = _Output(ws.Machine(machine, hidden, seed), json, csv, plot)
    orders = None if r is None else _parse_numbers("--r", r)
    rows = _collect_rows(ws.spectrum(output.machine, alpha, orders), len(orders) if orders else None)
    output.print_rows(rows, alpha=alpha)
    output.draw(lambda plots: plots.spectrum_figure(output.machine, alpha, rows))


@app.command()
def learning(
    machine: Kind,
    hidden: Hidden = 3,
    alpha: Loads = "0.5:10:0.5",
    seed: Seed = 0,
    json: Json = False,
    csv: Csv = False,
    plot: Plot = None,
) -> None:
    """The generalisation error, the Bayesian entropy and M_D when a teacher gives the labels."""
    from concap_scale import weightspace as ws

    output = _Output(ws.Machine(machine, hidden, seed), json, csv, plot)
    loads = _parse_loads(alpha)
    rows = _collect_rows((ws.learning(output.machine, load) for load in loads), len(loads))
    output.print_rows(rows)
    output.draw(lambda plots: plots.learning_figure(output.machine, rows))


@app.command()
def large_k(machine: Kind, hidden: Hidden = 1001, alpha: Load = 10.0, json: Json = False, csv: Csv = False) -> None:
    """The laws for many hidden units, each beside the solved value."""
    from concap_scale import weightspace as ws

    output = _Output(ws.Machine(machine, hidden), json, csv)
    output.print_rows(ws.large_k_laws(output.machine, alpha), alpha=alpha, gamma=ws.gamma_constant())


@app.command()
def experiment(
    machine: Kind,
    hidden: Hidden = 3,
    alpha: Load = 1.0,
    sizes: Annotated[
        str | None, typer.Option(metavar="LIST", help="Weights per branch; by default the four smallest.")
    ] = None,
    instances: Annotated[int, typer.Option(help="Training sets at each size.")] = 20,
    samples: Annotated[int, typer.Option(help="Random weight vectors per branch.")] = 200_000,
    r: Annotated[float, typer.Option(help="The order of g_r, from 1 to 4.")] = 2.0,
    seed: Annotated[int, typer.Option(help="Seeds the training sets and all sampling.")] = 0,
    json: Json = False,
    csv: Csv = False,
    plot: Plot = None,
) -> None:
    """Exact counts and sampled volumes of small machines, beside the theory."""
    from concap_scale import weightspace as ws

    output = _Output(ws.Machine(machine, hidden, seed), json, csv, plot)
    chosen: Any = None if sizes is None else [int(n) if n % 1 == 0 else n for n in _parse_numbers("--sizes", sizes)]
    with _counting() as progress:
        rows = ws.experiment(
            output.machine, alpha, chosen, instances=instances, samples=samples, r=r, seed=seed, progress=progress
        )
    output.print_rows(rows, alpha=alpha, instances=instances, samples=samples, r=r)
    output.draw(lambda plots: plots.experiment_figure(output.machine, alpha, rows))


@app.command()
def figure(
    out: Annotated[Path, typer.Option(metavar="FILE", help="A .png, .svg or .pdf.")],
    hidden: Hidden = 3,
    seed: Seed = 0,
) -> None:
    """Draw the paper's figure 1: N_R and N_D of both machines, with the overlaps as an inset."""
    from concap_scale.figures import save_figure
    from concap_scale.weightspace import plots

    check_output(out, FIGURE_SUFFIXES)
    with _counting() as progress:
        drawn = plots.paper_figure(hidden, seed, progress)
    save_figure(drawn, out)


@dataclass(frozen=True)
class _Output:
    """Where a command's results go. It is checked when made, before any work."""

    machine: "Machine"
    json: bool
    csv: bool
    plot: str | None = None

    def __post_init__(self) -> None:
        check_outputs(self.json, self.csv, self.plot)

    def print_rows(self, rows: Sequence["Row"], *, is_single: bool = False, **settings: float) -> None:
        """Print JSON, a CSV at full precision, or text to five digits. The text of a single row runs downwards."""
        machine, records = self.machine, [asdict(row) for row in rows]
        if self.json:
            about = {"machine": machine.kind, "hidden": machine.hidden, "seed": machine.seed} | settings
            print_json(about | (records[0] if is_single else {"rows": records}))
            return
        header = list(records[0])
        body = [list((record | {"flags": " ".join(record["flags"]) or None}).values()) for record in records]
        if self.csv:
            typer.echo(csv_text(header, body, quote_all_text=False), nl=False)
            return
        if is_single:
            header, body = ["", ""], [list(pair) for pair in zip(header, body[0], strict=True)]
        else:
            title = [f"{machine.kind} machine", f"K = {machine.hidden}"]
            typer.echo(", ".join(title + [f"{name} = {value:g}" for name, value in settings.items()]))
        typer.echo(f"{Table('', header, body, '.5g')}\n{_explain_flags(rows)}".rstrip())

    def draw(self, make: Callable[[ModuleType], "Figure"]) -> None:
        if self.plot is not None:
            from concap_scale.figures import save_figure
            from concap_scale.weightspace import plots

            save_figure(make(plots), self.plot)


def _explain_flags(rows: Sequence["Row"]) -> str:
    from concap_scale.weightspace import Flag

    return "".join(f"\n{flag}: {flag.meaning}" for flag in Flag if any(flag in row.flags for row in rows))


def _parse_numbers(option: str, text: str) -> list[float]:
    """Parse "1,2,3" or "START:STOP:STEP", which includes STOP."""
    refusal = InputError(
        f"Found {text!r} for {option}; give up to {MAX_VALUES:,} numbers, as 1,2,3 or as a rising START:STOP:STEP."
    )
    try:
        values = [float(part) for part in text.split(":" if ":" in text else ",")]
    except ValueError:
        raise refusal from None
    if len(values) > MAX_VALUES or not all(map(math.isfinite, values)):
        raise refusal
    if ":" not in text:
        return values
    if len(values) != 3 or values[2] <= 0 or not 0 <= (values[1] - values[0]) / values[2] < MAX_VALUES:
        raise refusal
    start, stop, step = values
    return [float(f"{start + i * step:.12g}") for i in range(int((stop - start) / step + 1e-9) + 1)]


def _parse_loads(text: str) -> list[float]:
    from concap_scale.weightspace.machine import check_load

    return [check_load(value) for value in _parse_numbers("--alpha", text)]


@contextmanager
def _counting() -> Iterator[Callable[[int, int], None]]:
    with showing_progress() as show:
        yield lambda done, total: show(Progress("solving", done, total))


def _collect_rows(rows: Iterable[T], total: int | None) -> list[T]:
    collected = []
    with _counting() as progress:
        for row in rows:
            collected.append(row)
            progress(len(collected), total or len(collected) + 1)
    return collected
