"""The commands that start, continue and inspect one run."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from concap_scale.cli.flags import (
    Data,
    Json,
    Model,
    OptionalOut,
    Out,
    RunFolder,
    Within,
    with_flags,
)
from concap_scale.cli.output import complain, present, print_json, print_table, progress
from concap_scale.cli.planning import advising_commands, fitting_to_time
from concap_scale.options import (
    ArraySources,
    CapacityOptions,
    DataSource,
    EntropyOptions,
    ResourceOptions,
    ResumeOptions,
)
from concap_scale.tables import duration, human_bytes


@with_flags(CapacityOptions)
def run(model: Model, data: Data, out: Out, within: Within = None, json: Json = False, **options: object) -> None:
    """Measure a network's conceptual capacity on a data set."""
    from concap_scale import api

    with (
        fitting_to_time("run", {"model": model, "data": data, **options}, {"out": out, "json": json}, within) as job,
        progress() as show,
    ):
        result = api.capacity(out=out, progress=show, **job)
    present(result, json, with_notes=False)


@with_flags(ArraySources, DataSource, EntropyOptions)
def entropy(out: OptionalOut = None, within: Within = None, json: Json = False, **options: object) -> None:
    """Measure a label matrix, a similarity matrix, tangents from any framework, or embeddings (the Vendi score)."""
    from concap_scale import api

    with fitting_to_time("entropy", options, {"out": out, "json": json}, within) as job, progress() as show:
        result = api.entropy(out=out, progress=show, **job)
    present(result, json, with_notes=False)


@with_flags(ResumeOptions)
def resume(run: RunFolder, json: Json = False, **options: Any) -> None:
    """Continue a run, a profile, a history or an experiment. A run can be solved again with other options."""
    from concap_scale import Result, api

    with progress() as show, advising_commands(["resume", run], options):
        result = api.resume(run, progress=show, **options)
    present(result, json, with_notes=not isinstance(result, Result))


def status(run: RunFolder, json: Json = False) -> None:
    """Show how far a run, a history or a profile has come, with its SLURM job and its result."""
    from concap_scale.runs.run import Run, read_status

    found = read_status(run)
    if json:
        print_json(found)
        return
    print(f"{found['run']}: {found['state']}" + (f" ({found['driver']})" if found["driver"] else ""))
    if found["job"]:
        _print_job(found["job"])
    if found.get("runs"):
        print()
        print_table([("run", "state"), *((Path(one["run"]).name, one["state"]) for one in found["runs"])])
    if not found["stages"]:
        return
    print()
    rows = [(s["name"], f"{s['done']:,} of {s['total'] or '?'}", duration(s["seconds"])) for s in found["stages"]]
    print_table([("stage", "done", "time"), *rows])
    for title, key in ("peak memory", "peak_bytes"), ("peak GPU memory", "peak_device_bytes"):
        if found[key] and found[f"planned_{key}"]:
            measured, planned = (human_bytes(found[name]) for name in (key, f"planned_{key}"))
            print(f"\n{title}: {measured}, where the plan had {planned}")
    if found["result"]:
        print(f"\n{Run(run).result}")


def _print_job(job: dict[str, Any]) -> None:
    from concap_scale.cluster.queued import FORGOTTEN, UNKNOWN

    ours = {FORGOTTEN: "no longer in SLURM's queue", UNKNOWN: "state unknown, since squeue gave no answer"}
    reason = f" ({job['reason']})" if job["reason"] else ""
    print(f"job {job['id']}: {ours.get(job['state'], job['state'])}{reason}; attempts so far: {job['attempts']}")
    if job["log"]:
        print(f"log: {job['log']}")
    if job["seconds_left"]:
        print(f"time left, by the plan's assumed rates: {duration(job['seconds_left'])}")


@with_flags(ResourceOptions)
def verify(
    run: RunFolder,
    repair: Annotated[
        bool, typer.Option("--repair", help="Compute again what is damaged, and finish the run.")
    ] = False,
    json: Json = False,
    **options: Any,
) -> None:
    """Check every stored chunk against its checksum. Exit status 1 if damage remains."""
    from concap_scale.runs.driver import resume_run
    from concap_scale.runs.verify import find_faults
    from concap_scale.stages import open_store

    with progress() as show:
        faults = list(find_faults(open_store(run), show))
    if not json:
        print("\n".join(f"{fault.file} {fault.reason}" for fault in faults) or "No damage found.", flush=True)
    result = None
    if faults and repair:
        with progress() as show:
            result = resume_run(open_store(run), None, show, options, faults)
    if json:
        print_json(
            {
                "damaged": [asdict(fault) for fault in faults],
                "repaired": bool(result),
                "result": result and result.to_dict(),
            }
        )
    elif result:
        print(f"\nRepaired.\n{result}")
    if faults and not repair:
        complain("The run is damaged. `concap verify --repair` computes those parts again.")
        raise typer.Exit(1)
