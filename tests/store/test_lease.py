import json
import os
import pickle
import shutil
import threading
import time

import numpy as np
import pytest

from concap_scale.errors import ConcapError, ConcapWarning, InputError
from concap_scale.stages import open_store, store_at
from concap_scale.store import lease
from concap_scale.store.lease import Lease, find_driver
from concap_scale.store.manifest import Manifest, Problem
from tests.store.runs import BLOCKS, contents


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(lease, "HEARTBEAT_SECONDS", 0.02)
    monkeypatch.setattr(lease, "SILENCE_SECONDS", 60.0)


def as_if_elsewhere(path, silent_for=0.0, **changes):
    """Leave the lease that a driver on another host would."""
    path.touch()
    holder = {"host": "node7", "machine": "another", "pid": 5, "started": 1.0, "inode": path.stat().st_ino}
    path.write_text(json.dumps(holder | changes))
    os.utime(path, (time.time() - silent_for,) * 2)


def new_store(path, fingerprint="a"):
    return store_at(path, Manifest(Problem("labels", 4, 4, 2), BLOCKS, {"labels": fingerprint, "targets": None}))


def test_one_holder_at_a_time(tmp_path):
    with Lease(tmp_path):
        assert f"process {os.getpid()} on" in find_driver(tmp_path)
        with pytest.raises(InputError, match=f"in use by process {os.getpid()}"), Lease(tmp_path):
            pass
        assert find_driver(tmp_path)
    assert find_driver(tmp_path) is None
    assert not list(tmp_path.iterdir())


def test_contenders_never_hold_it_together(tmp_path):
    inside, company = set(), []

    def contend():
        for _ in range(40):
            try:
                with Lease(tmp_path):
                    inside.add(me := threading.get_ident())
                    time.sleep(0.001)
                    company.append(len(inside))
                    inside.remove(me)
            except InputError:
                pass

    threads = [threading.Thread(target=contend) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert set(company) == {1}


def test_a_driver_that_came_during_the_wait_is_not_displaced(tmp_path, monkeypatch):
    as_if_elsewhere(tmp_path / "lease-3")
    newcomer = Lease(tmp_path)

    def meanwhile(_):
        (tmp_path / "lease-3").unlink()
        newcomer.__enter__()  # as lease-1

    monkeypatch.setattr(lease.time, "sleep", meanwhile)
    with pytest.raises(InputError, match="just started"), Lease(tmp_path):
        pass
    assert [path.name for path in tmp_path.iterdir()] == ["lease-1"]
    newcomer.__exit__()


@pytest.mark.parametrize("renumbered", [False, True])
def test_another_host_is_refused_while_its_heart_beats(tmp_path, monkeypatch, renumbered):
    path = tmp_path / "lease-1"
    as_if_elsewhere(path, 10, **({"inode": -1, "folder": str(tmp_path.resolve())} if renumbered else {}))
    assert find_driver(tmp_path) == "process 5 on node7"
    monkeypatch.setattr(lease.time, "sleep", lambda _: os.utime(path))
    with pytest.raises(InputError, match="process 5 on node7"), Lease(tmp_path):
        pass


def test_a_silent_host_is_waited_out_aloud(tmp_path, quick):
    as_if_elsewhere(tmp_path / "lease-1", silent_for=59.2)
    with pytest.warns(ConcapWarning, match="node7 last held .* Taking over"), Lease(tmp_path):
        assert [path.name for path in tmp_path.iterdir()] == ["lease-2"]


@pytest.mark.parametrize("left", ["long silent", "copied", "reused pid", "garbled"])
def test_a_lease_that_nobody_holds_costs_no_wait(tmp_path, monkeypatch, left):
    path = tmp_path / "lease-1"
    changes = {
        "copied": {"inode": -1},
        "reused pid": {"machine": lease._identify_machine(), "pid": os.getpid(), "started": -9},
    }
    as_if_elsewhere(path, 1000 * (left == "long silent"), **changes.get(left, {}))
    if left == "garbled":
        path.write_text("[")
    monkeypatch.setattr(lease.time, "sleep", lambda _: pytest.fail("it waited"))
    assert find_driver(tmp_path) is None
    with Lease(tmp_path):
        assert not path.exists()


def test_the_holder_beats_and_learns_of_a_takeover(tmp_path, quick):
    path = tmp_path / "lease-1"

    def soon(condition):
        return any(condition() or time.sleep(0.01) for _ in range(3000))

    with Lease(tmp_path) as held:
        os.utime(path, (0, 0))
        assert soon(lambda: path.stat().st_mtime > 0)
        path.unlink()
        as_if_elsewhere(path)  # the number has come round again
        assert soon(lambda: held._lost)
        with pytest.raises(ConcapError, match="taken over"):
            held.check()
    assert find_driver(tmp_path) == "process 5 on node7"


def test_ctrl_c_while_taking_it_leaves_it_free(tmp_path, monkeypatch):
    def pressed(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(threading.Thread, "start", pressed)
    with pytest.raises(KeyboardInterrupt), Lease(tmp_path):
        pass
    assert not list(tmp_path.iterdir())


def test_a_run_that_is_moved_while_held_is_free_once_its_driver_stops(tmp_path):
    store = new_store(tmp_path / "here")
    with pytest.raises(ConcapError, match="was moved"), store.writing():
        store.path.rename(tmp_path / "there")
        store.begin("labels")
    assert not store.path.exists()
    with open_store(tmp_path / "there").writing():
        assert find_driver(tmp_path / "there" / "control")


def test_a_task_that_outlives_its_driver_cannot_write_into_the_next_run(tmp_path):
    with (first := new_store(tmp_path / "run")).writing():
        task = pickle.loads(pickle.dumps(first))
        shutil.rmtree(first.path, ignore_errors=True)  # on NFS the open lease lingers
        with (second := new_store(tmp_path / "run", "b")).writing():
            before = contents(second.path)
            with pytest.raises(FileNotFoundError), task.block("labels", 0) as region:
                task.array("labels").write(np.ones((4, 4), np.uint8), *region)
            assert contents(second.path) == before


def test_of_two_drivers_that_make_different_runs_the_second_is_refused(tmp_path):
    first, second = new_store(tmp_path / "run"), new_store(tmp_path / "run")
    second.manifest.probe_logits.append([1.0])  # the same weights, and another activation
    with first.writing():
        pass
    with pytest.raises(InputError, match="just made a run"), second.writing():
        pass
    assert open_store(first.path).manifest == first.manifest
