"""`concap experiment`."""

from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Annotated, Unpack

import typer

from concap_scale.cli.flags import Json, with_flags
from concap_scale.cli.output import complain, print_json, print_table, progress
from concap_scale.options import AcceptOptions, ResourceOptions, SolveOptions

if TYPE_CHECKING:
    from concap_scale.experiments.results import ExperimentResult

Name = Annotated[str | None, typer.Argument(metavar="NAME_OR_FILE", help="A preset or a TOML file. None lists them.")]
Out = Annotated[Path, typer.Option(metavar="FOLDER", help="Experiments in one folder share networks and runs.")]
DataFolder = Annotated[
    Path | None, typer.Option(metavar="FOLDER", help="Holds the data sets' files (/usr/share/datasets).")
]
Check = Annotated[bool, typer.Option("--check", help="Only read the data and take one step with each network.")]


@with_flags(AcceptOptions, ResourceOptions)
def experiment(
    name: Name = None,
    out: Out = Path("experiments"),
    data: DataFolder = None,
    check: Check = False,
    json: Json = False,
    **resources: Unpack[SolveOptions],
) -> None:
    """Run one of the capacity paper's experiments. The same command continues it."""
    from concap_scale.experiments.grids import load, presets

    if name is None:
        titles = {preset: load(preset).title for preset in presets()}
        if json:
            print_json(titles)
        else:
            print_table([("", ""), *titles.items()])
        return
    loaded = load(name)
    from concap_scale.experiments import runner

    if check:
        steps = [(s.trial.label, s.parameters, s.loss) for s in runner.check(loaded, data, **resources)]
        if json:
            keys = ("trial", "parameters", "loss")
            print_json({"trials": len(loaded.trials), "steps": [dict(zip(keys, s, strict=True)) for s in steps]})
            return
        print_table([("trial", "parameters", "first loss"), *((a, f"{b:,}", f"{c:.4g}") for a, b, c in steps)])
        print(f"\nThe settings of all {len(loaded.trials):,} trials are valid.")
        return
    with progress() as show:
        outcome = runner.run_experiment(loaded, out, data, show, **resources)
    if json:
        print_json(outcome.to_dict())
    else:
        _print_cells(outcome)
    complain(f"The tables and figures are in {outcome.folder}.")


def _print_cells(outcome: "ExperimentResult") -> None:
    if outcome.zoo:
        print(outcome.zoo.tables()[0])
        return
    against = outcome.experiment.against
    header = ("", "epoch" if against == "map" else against, "bits", "sd over seeds", "training error", "test error")
    rows = [
        (
            ", ".join(filter(None, [cell.panel, cell.series])),
            "" if cell.x is None else f"{cell.x:,g}",
            f"{cell.mean_bits:.3f}",
            "" if cell.sd_bits is None else f"{cell.sd_bits:.3f}",
            f"{fmean(cell.train_error):.2%}",
            f"{fmean(cell.test_error):.2%}",
        )
        for cell in outcome.cells
    ]
    print_table([header, *rows])
