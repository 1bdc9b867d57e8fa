"""N = M = 262,144 under a 4 GB budget, against two closed forms. Dense float64 would take 550 GB."""

import shutil

from bench import closed_forms
from bench.harness import WORK, concap, disk_bytes


def one_form(name):
    out = WORK / f"{name}.zarr"
    shutil.rmtree(out, ignore_errors=True)
    run = concap(
        "entropy", "--labels", f"{closed_forms.__file__}:{name}", "--memory", "4GB", "--device", "cpu", "--out", out
    )
    expected, disk = closed_forms.bits(name, closed_forms.SIZE), disk_bytes(out)
    shutil.rmtree(out)
    kept = {key: run[key] for key in ("n_concepts", "bits", "interval", "passes", "peak_bytes")}
    return kept | {"closed_form": expected, "error": run["bits"] - expected, "disk_bytes": disk}


def measure():
    return {name: one_form(name) for name in ("walsh", "half_window")}
