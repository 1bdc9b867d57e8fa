"""Finished runs, a profile and two histories that release 0.2.0 wrote open and go on, with the same values."""

import json
import runpy
import shutil
from pathlib import Path

import pytest
import torch

import concap_scale as cs
from tests.frozen import frozen_folder
from tests.store.runs import faults, work

FROZEN = frozen_folder("format-3-series")
THEN = json.loads((FROZEN / "values.json").read_text())
NUMBERS = ("bits", "sampling_error", "gain_per_doubling", "separation", "accuracy", "gap", "half_points_bits")
DATA = {"targets": "y.npy", "test_data": "test_x.npy", "test_targets": "test_y.npy", "workers": 1}
LAST = {"weights": "checkpoints/epoch2.pt", **DATA}
pytestmark = pytest.mark.filterwarnings("ignore::concap_scale.ConcapWarning")


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FROZEN, tmp_path / "copy"))


def assert_as_then(results, documents):
    for result, document in zip(results, documents, strict=True):
        now = {name: getattr(result, name) for name in NUMBERS}
        then = {name: document[name] for name in NUMBERS}
        # A sampling error that is found again rests on float32 sums, whose order is the kernel's own.
        assert now.pop("sampling_error") == pytest.approx(then.pop("sampling_error"), rel=1e-6)
        assert now == pytest.approx(then, abs=1e-9)


@pytest.mark.parametrize("name", ["finished", "sampled"])
def test_a_finished_run_opens_and_resumes_without_any_work(name):
    with work() as done:
        assert_as_then([cs.open_run(name).result, cs.resume(name)], [THEN[name]] * 2)
    assert (done, faults(name), cs.open_run(name).status()["state"]) == ([], [], "finished")


def test_a_finished_run_is_repaired_to_its_value():
    Path("finished/labels/c/0/0").unlink()
    shutil.rmtree("finished/spectrum/exact")
    assert_as_then([cs.resume("finished", similarity="implicit")], [THEN["finished"]])


def test_a_profile_keeps_its_layers_and_takes_another():
    with work() as done:
        profile = cs.analysis.layers("model.py:build", "x.npy", ["0", "2"], "profile", **LAST)
    assert done == []
    assert_as_then(profile.results, THEN["profile"]["results"])
    wider = cs.analysis.layers("model.py:build", "x.npy", "[012]", "profile", **LAST)
    assert_as_then(wider.results[::2], THEN["profile"]["results"])


def test_a_history_opens_and_takes_another_checkpoint():
    assert_as_then(cs.analysis.open_history("history").results, THEN["history"]["results"])
    shutil.copy("checkpoints/epoch1.pt", "checkpoints/epoch3.pt")
    history = cs.analysis.track("model.py:build", "checkpoints", "x.npy", "history", **DATA)
    assert_as_then(history.results, [*THEN["history"]["results"], THEN["history"]["results"][0]])


def test_a_tracker_takes_up_its_history():
    network = runpy.run_path("model.py")["build"]()
    network.load_state_dict(torch.load("checkpoints/epoch1.pt"))
    tracker = cs.Tracker("x.npy", "tracker", **DATA)
    tracker.measure(network)
    assert_as_then(tracker.history.results, [*THEN["tracker"]["results"], THEN["tracker"]["results"][0]])
    assert tracker.history.metrics == {"loss": [*THEN["tracker"]["metrics"]["loss"], None]}
