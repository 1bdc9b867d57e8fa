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

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from concap_scale.weightspace import Machine
    from concap_scale.weightspace.tables import Row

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
    output.one(ws.thresholds(output.machine))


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
    loads = _loads(alpha)
    rows = _collect((ws.storage(output.machine, load) for load in loads), len(loads))
    output.table(rows)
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
    orders = None if r is None else _numbers("--r", r)
    rows = _collect(ws.spectrum(output.machine, alpha, orders), len(orders) if orders else None)
    output.table(rows, alpha=alpha)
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
    loads = _loads(alpha)
    rows = _collect((ws.learning(output.machine, load) for load in loads), len(loads))
    output.table(rows)
    output.draw(lambda plots: plots.learning_figure(output.machine, rows))


@app.command()
def large_k(machine: Kind, hidden: Hidden = 1001, alpha: Load = 10.0, json: Json = False, csv: Csv = False) -> None:
    """The laws for many hidden units, each beside the solved value."""
    from concap_scale import weightspace as ws

    output = _Output(ws.Machine(machine, hidden), json, csv)
    output.table(ws.large_k_laws(output.machine, alpha), alpha=alpha, gamma=ws.gamma_constant())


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
    chosen: Any = None if sizes is None else [int(n) if n % 1 == 0 else n for n in _numbers("--sizes", sizes)]
    with _progress() as progress:
        rows = ws.experiment(
            output.machine, alpha, chosen, instances=instances, samples=samples, r=r, seed=seed, progress=progress
        )
    output.table(rows, alpha=alpha, instances=instances, samples=samples, r=r)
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
    with _progress() as progress:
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

    @property
    def header(self) -> dict[str, object]:
        return {"machine": self.machine.kind, "hidden": self.machine.hidden, "seed": self.machine.seed}

    def one(self, row: "Row") -> None:
        from concap_scale.weightspace import tables

        if self.json:
            print_json(self.header | asdict(row))
        else:
            typer.echo(tables.as_csv([row]) if self.csv else tables.as_text([row], transpose=True))

    def table(self, rows: Sequence["Row"], **settings: float) -> None:
        from concap_scale.weightspace import tables

        if self.json:
            print_json(self.header | settings | {"rows": [asdict(row) for row in rows]})
        elif self.csv:
            typer.echo(tables.as_csv(rows))
        else:
            title = [f"{self.machine.kind} machine", f"K = {self.machine.hidden}"]
            typer.echo(", ".join(title + [f"{name} = {value:g}" for name, value in settings.items()]))
            typer.echo(tables.as_text(rows))

    def draw(self, make: Callable[[ModuleType], "Figure"]) -> None:
        if self.plot is not None:
            from concap_scale.figures import save_figure
            from concap_scale.weightspace import plots

            save_figure(make(plots), self.plot)


def _numbers(option: str, text: str) -> list[float]:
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


def _loads(text: str) -> list[float]:
    from concap_scale.weightspace.machine import load

    return [load(value) for value in _numbers("--alpha", text)]


@contextmanager
def _progress() -> Iterator[Callable[[int, int], None]]:
    with showing_progress() as show:
        yield lambda done, total: show(Progress("solving", done, total))


def _collect(rows: Iterable[T], total: int | None) -> list[T]:
    collected = []
    with _progress() as progress:
        for row in rows:
            collected.append(row)
            progress(len(collected), total or len(collected) + 1)
    return collected
