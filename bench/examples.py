"""The time and memory of `concap examples` and of the report, on the run that the part `whole` leaves."""

import json
import os
import subprocess
import sys
import time

import concap_scale as cs
from bench.harness import WORK
from bench.whole import RUN


def unavailable():
    return None if RUN.exists() else "it reads the run that the part `whole` leaves"


def command(*arguments):
    """Run the command, and return its output with its seconds and its peak resident bytes."""
    start = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-m", "concap_scale", *map(str, arguments)], stdout=subprocess.PIPE
    ) as child:
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode:
        raise RuntimeError(f"concap {arguments[0]} ended with exit status {child.returncode}")
    return output, {"seconds": time.perf_counter() - start, "peak_bytes": 1024 * usage.ru_maxrss}


def measure():
    run, page = cs.open_run(RUN), WORK / "whole.html"
    run_seconds = sum(stage.seconds for stage in run.stages())
    printed, examples = command("examples", RUN, "--json")
    like, report = command("examples", RUN, "--like", 0)[1], command("report", RUN, "--out", page)[1]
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
