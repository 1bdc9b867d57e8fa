"""A run's whole life on a file system that behaves as NFS does."""

import functools
import signal
import tempfile

import numpy as np
import pytest

import concap_scale as cs
from concap_scale.stages import open_store
from concap_scale.store.lease import Lease
from testkit import naive
from testkit.forks import Command
from testkit.mounts import bindfs
from tests.store import runs
from tests.store.runs import faults, repair

LABELS = naive.smooth_labels(runs.N, 60)
BITS = pytest.approx(naive.capacity(LABELS), abs=1e-9)


@pytest.fixture
def disk(tmp_path):
    np.save(tmp_path / "labels.npy", LABELS)
    (tmp_path / "disk").mkdir()
    return tmp_path / "disk"


def leftovers(folder):
    return [path.name for path in folder.rglob("*") if path.name.startswith((".", "lease", "staging"))]


def test_create_kill_resume_repair_compare_and_clean_up(disk, tmp_path, monkeypatch):
    with bindfs(disk, tmp_path / "mount") as mount:
        run = runs.create(mount / "run", labels=tmp_path / "labels.npy")
        killed = Command("resume", run, around=functools.partial(runs.signalled, run, "similarity 3", signal.SIGKILL))
        assert killed.wait().status == -signal.SIGKILL
        assert 0 < len(open_store(run).missing("similarity")) < 6
        assert cs.resume(run).bits == BITS

        runs.flip(run / "labels/c/1/0")
        with (run / "spectrum/exact/result/zarr.json").open():  # a reader, whose file lingers when it is taken back
            assert repair(run).bits == BITS
        other = cs.entropy(labels=LABELS[::-1], out=mount / "other", **runs.FAST)
        assert cs.divergence(run, other, out=mount / "work", **runs.FAST).bits > 0
        assert cs.resume(run, solver="lanczos").bits == BITS
        assert faults(run) == leftovers(disk) == []

        monkeypatch.setattr(tempfile, "tempdir", str(mount))
        assert cs.entropy(labels=LABELS, **runs.FAST).bits == BITS
        assert {path.name for path in disk.iterdir()} - {"dask-scratch-space"} == {"run", "other", "work"}


def test_a_host_that_has_cached_names_as_absent_still_finds_the_other_hosts_work(disk, tmp_path):
    with bindfs(disk, tmp_path / "a") as first, bindfs(disk, tmp_path / "b", absent_seconds=1) as second:
        runs.create(first / "run", labels=tmp_path / "labels.npy")

        def made_unseen(name, make):
            assert not (second / "run" / name).exists()
            made = make()
            assert (first / "run" / name).exists()
            return made

        lease = made_unseen("control/lease-1", Lease(first / "run/control").__enter__)
        assert not (second / "run/control/lease-1").exists(), "the mount has not cached the absence"
        with pytest.raises(cs.InputError, match="in use by"):
            cs.resume(second / "run")
        lease.__exit__()

        def looking_from_the_second(_):
            for name in ("finished/similarity/c", "similarity/c", "spectrum/exact"):
                (second / "run" / name).exists()

        cs.resume(first / "run", progress=looking_from_the_second)
        with runs.work() as done:
            assert cs.resume(second / "run").bits == BITS
        assert done == faults(second / "run") == []
