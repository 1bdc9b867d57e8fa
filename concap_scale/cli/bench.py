"""`concap bench`: how a job's memory, disk and time grow on this machine."""

from typing import Annotated, Any

import typer

from concap_scale.cli.flags import Csv, Json, Plot, numbers, with_flags
from concap_scale.cli.output import check_outputs, present, progress
from concap_scale.options import CapacityOptions, DataSource, ModelSource

Sizes = Annotated[str | None, typer.Option(metavar="N,N,...", help="The numbers of points (4,000 to 24,000).")]
Workers = Annotated[
    str | None,
    typer.Option(metavar="K,K,...", help="Cores or GPUs. Several give the speed-up.", rich_help_panel="Resources"),
]


@with_flags(ModelSource, DataSource, CapacityOptions, without="workers")
def bench(
    sizes: Sizes = None,
    workers: Workers = None,
    out: Annotated[str | None, typer.Option(metavar="FOLDER", help="Keep the finished sizes, to continue.")] = None,
    plot: Plot = None,
    json: Json = False,
    csv: Csv = False,
    **options: Any,
) -> None:
    """Measure memory, disk and time at several sizes, by default of a built-in job. On a GPU, also test the node."""
    from concap_scale import benchmark

    check_outputs(json, csv, plot)
    lists = {"sizes": numbers(sizes or "", int, "--sizes"), "workers": numbers(workers or "", int, "--workers")}
    with progress() as show:
        found = benchmark.bench(out=out, progress=show, **lists, **options)
    present(found, json, csv, plot)
