"""The commands that train their own networks: `concap experiment` and `concap demo`."""

import os
import tempfile
from pathlib import Path
from typing import Annotated, Unpack

import typer

from concap_scale.cli.flags import Json, with_flags
from concap_scale.cli.output import complain, present, print_json, print_table, progress
from concap_scale.files import check_default_page, check_output
from concap_scale.options import AcceptOptions, ResourceOptions, SolveOptions
from concap_scale.tables import Table

PAGE = "demo/report.html"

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
    from concap_scale.experiments.settings import list_presets, load

    if name is None:
        titles = {preset: load(preset).title for preset in list_presets()}
        if json:
            print_json(titles)
        else:
            print_table([("", ""), *titles.items()])
        return
    loaded = load(name)
    from concap_scale.experiments import runner

    if not check:
        with progress() as show:
            outcome = runner.run_experiment(loaded, out, data, show, **resources)
        present(outcome, json)
        return
    steps = [(step.trial.label, step.parameters, step.loss) for step in runner.check(loaded, data, **resources)]
    if json:
        keys = ("trial", "parameters", "loss")
        print_json({"trials": len(loaded.trials), "steps": [dict(zip(keys, step, strict=True)) for step in steps]})
    else:
        print(Table("check", ("trial", "parameters", "first loss"), steps, ".4g"))
        print(f"\nThe settings of all {len(loaded.trials):,} trials are valid.")


def demo(
    out: Annotated[Path | None, typer.Option(metavar="FILE", help=f"The report. Default: {PAGE}.")] = None,
    json: Json = False,
) -> None:
    """Train two small networks on 8 x 8 digits, with true and with random labels, and report on both."""
    from concap_scale.experiments.demo import run_demo

    out = out or check_default_page(Path("." if os.access(".", os.W_OK) else tempfile.mkdtemp(), PAGE))
    page = check_output(out, (".html", ".htm"))
    with progress() as show:
        results = run_demo(page, show)
    where = f"The report is in {page.absolute()}. Open it in a browser."
    if json:
        print_json({name: result.to_dict() for name, result in results.items()})
        complain(where)
        return
    rows = [
        (
            name,
            f"{r.accuracy:.1%}",
            f"{r.bits:.4f}",
            f"± {r.sampling_error:.4f}",
            f"± {r.spectrum.entropy.half_width:.4f}",
            f"{r.effective_concepts:.0f}",
        )
        for name, r in results.items()
    ]
    header = ("labels", "training accuracy", "capacity, bits", "sampling error", "95% numerical", "effective concepts")
    print_table([header, *rows])
    ratio = results["random"].effective_concepts / results["true"].effective_concepts
    n_digits = results["true"].n_concepts
    print(f"\nOn {n_digits:,} digits, memorising takes {ratio:.1f} times as many concepts as learning.")
    print(where)
