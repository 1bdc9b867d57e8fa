"""The commands that start, continue and inspect one run."""

from dataclasses import asdict
from typing import Annotated, Any

import typer

from concap_scale.cli.flags import (
    ACCEPT,
    CONTEXT,
    DATA,
    EMBEDDINGS,
    MODEL,
    RESOURCES,
    SOLVER,
    Data,
    Json,
    Model,
    RunFolder,
    with_flags,
)
from concap_scale.cli.output import complain, print_json, print_result, print_table, progress
from concap_scale.cli.planning import advising, planned
from concap_scale.tables import duration

Out = Annotated[str, typer.Option(metavar="RUN", help="The run's folder. The same command again continues it.")]
OptionalOut = Annotated[str | None, typer.Option(metavar="RUN", help="The run's folder.")]
Labels = Annotated[str | None, typer.Option(metavar="FILE", help="N x M integer class ids.")]
Matrix = Annotated[str | None, typer.Option(metavar="FILE", help="A positive semi-definite N x N matrix.")]
Concepts = Annotated[str | None, typer.Option(metavar="FILE", help="Tangents: `weights`, and `bias` or `logits`.")]
Embeddings = Annotated[str | None, typer.Option(metavar="FILE", help="A table with one row per sample.")]
OptionalData = Annotated[str | None, typer.Option(metavar="SPEC", help="The points of the tangents.")]


@with_flags(MODEL, DATA, ACCEPT, SOLVER, CONTEXT, RESOURCES)
@planned
def run(model: Model, data: Data, out: Out, json: Json = False, **options: Any) -> None:
    """Measure a network's conceptual capacity on a data set."""
    from concap_scale import api

    with progress() as show:
        result = api.capacity(model, data, out, progress=show, **options)
    print_result(result, json)


@with_flags(EMBEDDINGS, DATA, ACCEPT, SOLVER, CONTEXT, RESOURCES)
@planned
def entropy(
    labels: Labels = None,
    matrix: Matrix = None,
    concepts: Concepts = None,
    embeddings: Embeddings = None,
    data: OptionalData = None,
    out: OptionalOut = None,
    json: Json = False,
    **options: Any,
) -> None:
    """Measure a label matrix, a similarity matrix, tangents from any framework, or embeddings (the Vendi score)."""
    from concap_scale import api

    with progress() as show:
        options |= {"labels": labels, "matrix": matrix, "concepts": concepts, "embeddings": embeddings}
        result = api.entropy(data=data, out=out, progress=show, **options)
    print_result(result, json)


@with_flags(ACCEPT, SOLVER, CONTEXT, RESOURCES)
def resume(run: RunFolder, json: Json = False, **options: Any) -> None:
    """Continue a run, or solve it again with other options."""
    from concap_scale import api

    with progress() as show, advising(["resume", run], options):
        result = api.resume(run, progress=show, **options)
    print_result(result, json)


def status(run: RunFolder, json: Json = False) -> None:
    """Show how far a run has come, and its result."""
    from concap_scale.runs.run import Run

    opened = Run(run)
    found = opened.status()
    if json:
        print_json(found)
        return
    print(f"{found['run']}: {found['state']}" + (f" ({found['driver']})" if found["driver"] else "") + "\n")
    rows = [(s["name"], f"{s['done']:,} of {s['total'] or '?'}", duration(s["seconds"])) for s in found["stages"]]
    print_table([("stage", "done", "time"), *rows])
    if found["result"]:
        print(f"\n{opened.result}")


@with_flags(RESOURCES)
def verify(
    run: RunFolder,
    repair: Annotated[
        bool, typer.Option("--repair", help="Compute again what is damaged, and finish the run.")
    ] = False,
    json: Json = False,
    **options: Any,
) -> None:
    """Check every stored chunk against its checksum. Exit status 1 if damage remains."""
    from concap_scale import api

    with progress() as show:
        faults = api.verify(run, show)
    if not json:
        print("\n".join(f"{fault.file} {fault.reason}" for fault in faults) or "No damage found.", flush=True)
    result = None
    if faults and repair:
        with progress() as show:
            result = api.repair(run, faults, show, **options)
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
