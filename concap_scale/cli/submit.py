"""`concap submit`: a run as a SLURM job."""

import shlex
from typing import Annotated

import typer
from typer.models import OptionInfo

from concap_scale.cli.flags import (
    Data,
    Json,
    Model,
    Out,
    Within,
    with_flags,
)
from concap_scale.cli.output import print_json, progress
from concap_scale.cli.planning import fitting_to_time
from concap_scale.options import CapacityOptions
from concap_scale.settings import settings_of


def _option(metavar: str, text: str) -> OptionInfo:
    return typer.Option(metavar=metavar, help=text, rich_help_panel="SLURM", show_default=False)


@with_flags(CapacityOptions)
def submit(
    model: Model,
    data: Data,
    out: Out,
    partition: Annotated[str | None, _option("NAME", "The queue.")] = None,
    account: Annotated[str | None, _option("NAME", "The account to charge.")] = None,
    gpus: Annotated[int | None, _option("N", "GPUs on one node (1). With 0, --workers cores (8).")] = None,
    time: Annotated[str | None, _option("LIMIT", "For each attempt, as in 4:00:00 (the partition's).")] = None,
    max_requeues: Annotated[int | None, _option("N", "Requeues at the time limit, at most (20).")] = None,
    sbatch: Annotated[list[str] | None, _option("OPTION", "As in --sbatch=--qos=long. May be repeated.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check, print the script and write nothing.")] = False,
    within: Within = None,
    json: Json = False,
    **options: object,
) -> None:
    """Queue a run on a SLURM node. It requeues itself at the time limit until it is done."""
    from concap_scale import submit as submitting
    from concap_scale.cluster.slurm import SlurmOptions

    requeues = SlurmOptions.max_requeues if max_requeues is None else max_requeues
    slurm = SlurmOptions(partition, account, time, requeues, sbatch or ())
    given = {"model": model, "data": data, **options}
    own: dict[str, object] = {"out": out, "partition": partition, "account": account, "gpus": gpus, "time": time}
    own |= {"max_requeues": max_requeues, "sbatch": sbatch, "dry_run": dry_run, "json": json}
    node = submitting.target_node(gpus, settings_of(given).resources)
    with fitting_to_time("submit", given, own, within, node) as fitted, progress() as show:
        job = submitting.submit(out, slurm, gpus=gpus, dry_run=dry_run, progress=show, **fitted)
    if json:
        print_json(vars(job) | {"run": str(job.run)})
    elif dry_run:
        print(job.script, end="")
    else:
        print(f"Submitted job {job.job_id}." + (f" Its log is {job.log}" if job.log else ""))
        print(f"Follow it with: concap status {shlex.quote(str(job.run))}")
