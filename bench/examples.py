"""The time and memory of `concap examples` and of the report, on the run that the part `whole` leaves."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import concap_scale as cs
from bench.harness import CLASSES, WORK, concap
from bench.whole import RUN


def unavailable():
    return None if RUN.exists() else "it reads the run that the part `whole` leaves"


def command(*arguments):
    """Run the command, and return its output with its seconds and its peak resident bytes.

    The peak is the kernel's high-water mark. That of `getrusage` would begin at this process's own.
    """
    start, peak, printed = time.perf_counter(), 0, WORK / "printed"
    line = [sys.executable, "-m", "concap_scale", *map(str, arguments)]
    with printed.open("wb") as output, subprocess.Popen(line, stdout=output) as child:
        while child.poll() is None:
            time.sleep(0.05)
            if found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{child.pid}/status").read_text()):
                peak = 1024 * int(found[1])
    if child.returncode:
        raise RuntimeError(f"concap {arguments[0]} ended with exit status {child.returncode}")
    return printed.read_bytes(), {"seconds": time.perf_counter() - start, "peak_bytes": peak}


def with_targets(network):
    """A copy of the run, by hard links, that has the targets which support needs."""
    shutil.rmtree(copy := WORK / "whole-with-targets.zarr", ignore_errors=True)
    shutil.copytree(RUN, copy, copy_function=os.link)
    concap("run", *network.flags(), "--targets", CLASSES, "--memory", "3GB", "--device", "cpu", "--out", copy)
    return copy


def measure(network):
    run, copy, page = cs.open_run(RUN), with_targets(network), WORK / "whole.html"
    run_seconds = sum(stage.seconds for stage in run.stages())
    printed, examples = command("examples", copy, "--json")
    like, report = command("examples", copy, "--like", 0)[1], command("report", copy, "--out", page)[1]
    found = json.loads(printed)
    return {
        "n_points": len(found["row"]),
        "with_support": found["support"] is not None,
        "sum_of_shares": sum(found["share"]),
        "interval": run.result.interval,
        "run_seconds": run_seconds,
        "examples": examples | {"ratio_to_run": examples["seconds"] / run_seconds},
        "like": like | {"ratio_to_run": like["seconds"] / run_seconds},
        "report": report | {"page_bytes": page.stat().st_size},
    }
