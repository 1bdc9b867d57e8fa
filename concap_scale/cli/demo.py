"""`concap demo`."""

import os
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from concap_scale.cli.flags import Json
from concap_scale.cli.output import complain, print_json, print_table, progress
from concap_scale.files import check_default_page, check_output

PAGE = "demo/report.html"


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
    print(
        f"\nOn {results['true'].n_concepts:,} digits, memorising takes {ratio:.1f} times as many concepts as learning."
    )
    print(where)
