"""All 60,000 points on a mount that behaves as NFS does, across a kill. It is not timed."""

import shutil
import subprocess
import sys
import time

import numpy as np
import zarr

import concap_scale as cs
from bench.harness import WORK, concap
from concap_scale.stages import open_store
from testkit.mounts import bindfs

KILL_AFTER_BANDS = 20


def unavailable():
    return None if shutil.which("bindfs") else "there is no bindfs"


def measure(network):
    disk = WORK / "shared-disk"
    shutil.rmtree(disk, ignore_errors=True)
    disk.mkdir(parents=True)
    with bindfs(disk, WORK / "shared-mount", absent_seconds=3) as mount:
        run = mount / "run.zarr"
        flags = [*network.flags(), "--memory", "3GB", "--device", "cpu", "--out", run]
        with subprocess.Popen([sys.executable, "-m", "concap_scale", "run", *map(str, flags)]) as driver:
            while driver.poll() is None and len(list(disk.glob("*/finished/labels/c/*"))) < KILL_AFTER_BANDS:
                time.sleep(0.5)
            driver.kill()
        bands = len(open_store(run).finished("labels"))
        result = concap("resume", run)
        damaged = subprocess.run([sys.executable, "-m", "concap_scale", "verify", run]).returncode
        ours, plain = cs.open_run(run).array("labels"), zarr.open(run, mode="r")["labels"]
        bands_alike = [np.array_equal(ours[row : row + 500], plain[row : row + 500]) for row in (0, 30_500, 59_500)]
        entries = list(run.rglob("*"))
        found = {
            "killed_with": driver.returncode,
            "bands_at_the_kill": bands,
            **{key: result[key] for key in ("bits", "interval", "passes", "labels_differing", "notes")},
            "files": sum(path.is_file() for path in entries),
            "folders": sum(path.is_dir() for path in entries),
            "verify_status": damaged,
            "plain_zarr_reads_the_same_labels": all(bands_alike),
        }
        shutil.rmtree(run)
    return found
