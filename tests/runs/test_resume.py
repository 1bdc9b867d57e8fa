import functools
import itertools
import json
import os
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import concap_scale as cs
from concap_scale.runs import driver
from concap_scale.stages import open_store
from concap_scale.stages.jobs import Allowance
from concap_scale.stages.stage1_labels import LabelBands
from concap_scale.stages.stage1_tangents import WriteConcepts, WriteFeatures
from concap_scale.stages.stage2_tiles import LabelView, WriteTiles
from concap_scale.store import lease
from concap_scale.store.manifest import Blocks
from testkit import kills, naive
from testkit.forks import Command
from testkit.plans import plan as launch_plan
from tests.store import runs
from tests.store.runs import chunks, contents, faults, markers, repair, work

FEW = Blocks(points=64, model=32, batch=32, band=32, stripe=64, tile=32)  # 2 of concepts, 2 of labels, 3 tiles
WIDE = Blocks(points=1, model=1, batch=1, band=256, stripe=256, tile=256)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return runs.Files.make(tmp_path_factory.mktemp("inputs"))


@pytest.fixture(scope="module")
def calm(tmp_path_factory, files):
    """A run that nothing happened to."""
    return runs.finished(tmp_path_factory.mktemp("calm") / "run", **files.options())


def assert_resumes_like(calm, run, **options):
    """Doing exactly the blocks that it lacks."""
    lacking = markers(calm) - markers(run)
    with work() as done:
        assert cs.resume(run, **options).bits == cs.open_run(calm).result.bits
    assert sorted(done) == sorted([*lacking, "exact/result", *runs.CONTEXT])
    assert chunks(run) == chunks(calm)
    assert [path.name for path in (run / "control").iterdir()] == ["zarr.json"]


def test_the_calm_run_is_right(calm, files):
    labels = naive.labels(files.module(), files.points)
    np.testing.assert_array_equal(cs.open_run(calm).array("labels")[:], labels)
    np.testing.assert_array_equal(cs.open_run(calm).array("similarity")[:], naive.counts(labels))
    assert cs.open_run(calm).result.bits == pytest.approx(naive.capacity(labels), abs=1e-9)


@pytest.mark.parametrize(("stage", "done"), [("concepts", 2), ("labels", 1), ("similarity", 3), ("spectrum", 0)])
def test_a_moved_run_resumes_with_other_resources(calm, files, tmp_path, stage, done):
    run = runs.interrupt(runs.create(tmp_path / "run", **files.options()), stage, done)
    assert sum(marker.startswith(stage) for marker in markers(run)) >= done
    assert cs.open_run(run).status()["state"] == "stopped"
    assert_resumes_like(calm, run.rename(tmp_path / "moved"), workers=3, memory="3GB")


@pytest.mark.parametrize(("solver", "route"), [("lanczos", "implicit"), ("randomized", "tiles")])
def test_a_solver_resumes_at_its_step(tmp_path, solver, route):
    np.save(labels := tmp_path / "labels.npy", naive.smooth_labels(600, 300))
    options = {"labels": labels, "solver": solver, "similarity": route, "rank": 4, "tol": 0.01}
    with work() as whole:
        expected = cs.open_run(runs.finished(tmp_path / "calm", WIDE, **options)).result
    with work() as pieces:
        run = runs.interrupt(runs.create(tmp_path / "run", WIDE, **options), "spectrum", 2)
        assert len(pieces) < len(whole)
        assert cs.resume(run, workers=2).bits == pytest.approx(expected.bits, abs=1e-9)
    assert pieces == whole


def test_checkpoints_on_disk_count_towards_the_room_that_a_resume_needs(tmp_path, monkeypatch):
    run = runs.create(tmp_path / "run", WIDE, labels=naive.smooth_labels(600, 60), solver="lanczos", tol=0.01)
    usage, free = shutil.disk_usage(run), launch_plan(labels=np.eye(600, 60), solver="lanczos", tol=0.01).stages
    runs.interrupt(run, "spectrum", 2)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=free["spectrum"].disk - 100_000))
    assert cs.resume(run).converged


def states_during(call, run, monkeypatch):
    """A copy of `run` from just before each change that `call` makes to it: all that a kill can leave."""
    states, seen, numbers = [], [], itertools.count()

    def copying(change):
        def changed(*paths, **options):
            inside = [Path(path) for path in paths if Path(path).is_relative_to(run)]
            if any("staging" not in path.parts for path in inside):
                # The journal's timings and the drafts of files make no state of their own.
                state = contents(run, journal=False), journal_of(run) | {"seconds": None}
                if state not in seen:
                    seen.append(state)
                    states.append(shutil.copytree(run, run.with_name(f"state{next(numbers)}")))
            return change(*paths, **options)

        return changed

    with monkeypatch.context() as patch:
        for name in ("replace", "rename", "unlink"):
            patch.setattr(os, name, copying(getattr(os, name)))
        call()
    return states


def journal_of(run):
    file = run / "control" / "zarr.json"
    return json.loads(file.read_text())["attributes"]["concap"] if file.exists() else {}


def test_a_kill_between_any_two_writes_of_a_new_run(files, tmp_path, monkeypatch):
    monkeypatch.setattr(driver, "choose_blocks", lambda *_: FEW)
    run, command = tmp_path / "run", functools.partial(cs.capacity, **files.options())
    states = states_during(lambda: command(out=run), run, monkeypatch)
    assert len(states) > 40
    for state in states:
        lacking = markers(run) - markers(state)
        assert not (state / "zarr.json").exists() or faults(state) == []
        with work() as done:
            result = cs.resume(state) if journal_of(state) else command(out=state)
        assert sorted(set(done) - {"exact/result", *runs.CONTEXT}) == sorted(lacking)
        assert result.bits == cs.open_run(run).result.bits
        assert contents(state, journal=False) == contents(run, journal=False)
        assert cs.open_run(state).status()["state"] == "finished"


def test_a_kill_between_any_two_writes_of_a_repair(files, tmp_path, monkeypatch):
    run = runs.finished(tmp_path / "run", FEW, **files.options())
    sound, bits = chunks(run), cs.open_run(run).result.bits
    for file in ("points/c/0/0", "concepts/weights/c/1/0/0"):
        runs.flip(run / file)
    states = states_during(lambda: repair(run), run, monkeypatch)
    assert len(states) > 15
    for state in states:
        if "labels 1" not in markers(state):  # nothing that came from a block outlives it
            assert not markers(state) & {"similarity 1", "similarity 2"}
            assert not (state / "spectrum/exact").exists()
        assert repair(state).bits == bits
        assert chunks(state) == sound


def test_a_kill_between_any_two_writes_while_targets_join(files, calm, tmp_path, monkeypatch):
    run, options = shutil.copytree(calm, tmp_path / "run"), files.options(targets=files.targets)
    with work() as done:
        states = states_during(lambda: cs.capacity(out=run, **options), run, monkeypatch)
    assert done == ["targets 0", "exact-classes/result"]
    labels, targets = cs.open_run(run).array("labels")[:], np.load(files.targets)
    separation = sum((targets == c).mean() * naive.capacity(labels[targets == c][:, targets == c]) for c in range(3))
    assert len(states) > 8
    for state in states:
        assert markers(state) >= markers(calm)
        assert cs.capacity(out=state, **options).separation == pytest.approx(separation, abs=1e-9)


def test_a_task_that_dask_runs_again_leaves_its_finished_block_alone(files, tmp_path):
    store = open_store(runs.finished(tmp_path / "run", **files.options(layer="0")))
    jobs = [job(store, None, Allowance()) for job in (WriteFeatures, WriteConcepts, LabelBands)]
    with work() as done:
        for job in [*jobs, WriteTiles(LabelView(store), Allowance())]:
            job(1)
    assert not done


def test_a_run_that_changed_its_route_midway_is_finished(files, tmp_path):
    run = runs.interrupt(runs.create(tmp_path / "run", **files.options()), "similarity", 1)
    cs.resume(run, similarity="implicit")
    assert cs.open_run(run).status()["state"] == "finished"
    assert faults(run) == []


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 75), (signal.SIGKILL, -9)])
def test_a_signal_loses_only_the_block_in_flight(calm, files, tmp_path, monkeypatch, number, status):
    run = runs.create(tmp_path / "run", **files.options())
    outcome = Command("resume", run, around=functools.partial(runs.signalled, run, "labels 2", number)).wait()
    assert outcome.status == status
    assert ("goes on with the same command" in outcome.stderr) == (status > 0)
    assert "Traceback" not in outcome.stderr
    assert {"labels 0", "labels 1"} == {marker for marker in markers(run) if marker.startswith("labels")}
    monkeypatch.setattr(lease, "SILENCE_SECONDS", float("inf"))  # a dead driver on this host costs no wait
    assert cs.open_run(run).status()["state"] == "stopped"
    assert_resumes_like(calm, run)


def test_a_live_run_refuses_a_second_driver_and_its_copy_does_not(calm, files, tmp_path):
    run = runs.create(tmp_path / "run", **files.options())
    first = Command("resume", run, around=functools.partial(runs.suspended, "labels 1"))
    try:
        while psutil.Process(first.process.pid).status() != psutil.STATUS_STOPPED:
            time.sleep(0.01)
        before = contents(run)
        assert cs.open_run(run).status()["state"] == "running"
        with pytest.raises(cs.InputError, match=f"in use by process {first.process.pid}"):
            cs.capacity(out=run, **files.options())
        assert contents(run) == before
        assert_resumes_like(calm, shutil.copytree(run, tmp_path / "copy"))
    finally:
        os.kill(first.process.pid, signal.SIGCONT)
    assert first.wait().status == 0
    assert chunks(run) == chunks(calm)


def test_a_run_that_is_moved_while_live_stops_and_resumes_there(calm, files, tmp_path):
    run = runs.create(tmp_path / "run", **files.options())
    moving = runs.listening(lambda line: line == "labels 1" and run.rename(tmp_path / "moved"))
    with moving, pytest.raises(cs.ConcapError, match="was moved"):
        cs.resume(run)
    assert not run.exists()
    assert_resumes_like(calm, tmp_path / "moved")


@pytest.mark.parametrize("line", ["concepts 3", "similarity 2", "exact/result"])
def test_a_full_disk_keeps_the_finished_blocks(calm, files, tmp_path, line):
    run = runs.create(tmp_path / "disk" / "run", **files.options())
    outcome = Command("resume", run, around=functools.partial(runs.on_a_disk_that_fills, run, line)).wait()
    if outcome.status == runs.NOT_PERMITTED:
        run = runs.create(tmp_path / "limited", **files.options())
        outcome = Command("resume", run, around=functools.partial(runs.with_files_limited, run, line)).wait()
    else:
        run = tmp_path / "outside"
    assert outcome.status == 1
    assert "is full" in outcome.stderr
    assert "Traceback" not in outcome.stderr
    assert line not in markers(run)
    assert "concepts 2" in markers(run)
    assert faults(run) == []
    assert_resumes_like(calm, run)


def test_seeded_kills():
    cases = [kills.Case("tiles", "lanczos", cluster=True), kills.Case("implicit", "lanczos", cluster=False)]
    found = kills.measure(cases, n=700, most=1)
    assert found["kills"] >= 10
    assert {"driver SIGKILL", "worker SIGKILL"} <= found["by_kind"].keys()
    assert found["labels_identical"]
    assert found["counts_identical"]
    assert found["bits_apart"] < 1e-6
    assert found["most_in_flight_per_worker"] <= 1
    assert found["faults"] == 0
    assert found["finished_blocks_run_again"] == 0
