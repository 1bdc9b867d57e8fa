"""A cluster on separate hosts, which are network namespaces joined by a bridge."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import concap_scale as cs
from tests.cluster import hosts
from tests.cluster.private_slurm import PATH, UNSHARE


def test_a_run_outlasts_a_cut_cable_and_stops_cleanly_at_a_frozen_scheduler(tmp_path):
    env = os.environ | {"PATH": PATH}
    if not all(shutil.which(name, path=PATH) for name in ("unshare", "ip")):
        pytest.skip("needs util-linux and iproute2")
    probe = subprocess.run([*UNSHARE, "bash", "-ec", hosts.NETWORK], env=env, capture_output=True, text=True)
    if probe.returncode:
        pytest.skip(f"cannot make the hosts, which needs root: {probe.stderr.strip()}")

    command = [*UNSHARE, sys.executable, "-P", hosts.__file__]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=400)
    assert (done.returncode, done.stderr) == (0, ""), (tmp_path / "dask.log").read_text()
    report = json.loads(done.stdout)
    assert (report["hosts at first"], report["hosts after the cut"]) == (["192.0.2.2", "192.0.2.3"], ["192.0.2.2"])
    assert report["error"].startswith("The Dask scheduler has not answered for 1 s. The finished blocks are kept")
    assert report["seconds to stop"] < 30

    alone = cs.entropy(**hosts.inputs(), out=tmp_path / "alone", workers=1, **hosts.OPTIONS)
    resumed = cs.resume(tmp_path / "frozen", device="cpu", workers=1)
    assert [report["bits"], resumed.bits] == pytest.approx([alone.bits] * 2, abs=1e-6)
    for name in "cut", "frozen":
        np.testing.assert_array_equal(*(cs.open_run(tmp_path / run).array("labels")[:] for run in (name, "alone")))
