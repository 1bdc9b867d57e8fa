"""The host's CPU time beside a GPU that computes nothing, against that of the first release in the same run."""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from bench.harness import BENCH, WORK

RELEASE = "9b137be"
TARGET = 0.5  # of the release's CPU time per band
TURNS = 3  # the quickest of each counts, since the cost of a fresh page varies severalfold on a virtual machine


def _git(*arguments):
    return subprocess.run(["git", "-C", BENCH.parent, *arguments], capture_output=True)


def unavailable():
    if not all(map(importlib.util.find_spec, ["cupy", "dask_cuda"])):
        return "it needs CuPy and Dask-CUDA to be installed, though no GPU"
    return f"it needs a clone that has commit {RELEASE}" if _git("cat-file", "-e", RELEASE).returncode else None


def _figures(tree, n):
    with tempfile.TemporaryDirectory(dir=WORK) as folder:
        command = [sys.executable, "-P", BENCH / "host_jobs.py", str(n), folder]
        done = subprocess.run(command, cwd=folder, env=os.environ | {"PYTHONPATH": str(tree)}, capture_output=True)
    if done.returncode:  # otherwise its log holds only Dask-CUDA's complaint that there is no driver
        raise RuntimeError(done.stderr.decode())
    return json.loads(done.stdout)


def measure(n=60_000):
    WORK.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=WORK) as tree:
        subprocess.run(["tar", "-x", "-C", tree], input=_git("archive", RELEASE, "concap_scale").stdout, check=True)
        turns = [[_figures(folder.absolute(), n) for folder in (Path(tree), BENCH.parent)] for _ in range(TURNS)]
    release, ours = (min(side, key=lambda figures: figures["seconds_per_band"]) for side in zip(*turns, strict=True))
    per_label = [figures["seconds_per_band"] / (figures["band_rows"] * n) for figures in (release, ours)]
    return {
        "n": n,
        "release": release,
        "now": ours,
        "ratio_per_band": per_label[1] / per_label[0],
        "seconds_per_band_by_turn": [[figures["seconds_per_band"] for figures in turn] for turn in turns],
        "target": TARGET,
        "seconds_per_label": {
            "written": per_label[1],
            "decoded": ours["seconds_by_pass"][0] / n**2,
            "kept_on_the_host": ours["seconds_by_pass"][-1] / n**2,
        },
    }
