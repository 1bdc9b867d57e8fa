"""The guarantees of a series of runs. Each is tested once, through the call that shows it best."""

import json
import pickle
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

import concap_scale as cs
from concap_scale import analysis
from concap_scale.data.points import Points
from testkit import naive
from tests.store.runs import FAST, Files, work

QUICK = {"context": False, **FAST}
pytestmark = pytest.mark.filterwarnings("ignore::concap_scale.ConcapWarning")


@pytest.fixture
def files(tmp_path, monkeypatch):
    """A model and its points, and in `saved/` two checkpoints that each hold a student and a teacher."""
    monkeypatch.chdir(tmp_path)
    files = Files.make(tmp_path)
    Path("saved").mkdir()
    for epoch in (1, 2):
        student = {name: value + epoch for name, value in files.module().state_dict().items()}
        torch.save({"student": student, "teacher": files.module().state_dict()}, f"saved/epoch{epoch}.pt")
    return files


def profile(out="out", **options):
    return analysis.layers("model.py:build", "x.npy", "[01]", out, weights="weights.pt", **QUICK | options)


def history(checkpoints="saved:teacher", **options):
    return analysis.track("model.py:build", checkpoints, "x.npy", "out", **QUICK | options)


def at(stage, action, done=1):
    """A progress callback that acts once, when a stage has come so far."""
    waiting = [action]
    return lambda event: waiting.pop()() if waiting and (event.stage, event.done) == (stage, done) else None


def stop():
    raise KeyboardInterrupt


def test_it_plans_before_it_reads(files, monkeypatch):
    np.lib.format.open_memmap("x.npy", "w+", np.float32, (10**8, 4))  # This is a sparse file.
    monkeypatch.setattr(Points, "scan", lambda *_: pytest.fail("The data was read."))
    with pytest.raises(cs.InputError, match="of memory"):
        profile(memory="1GB")


def test_points_that_change_under_it_are_refused_and_nothing_wrong_is_kept(files):
    points = files.points

    def measure(out, **options):
        return analysis.layers(files.module(), points, "[01]", out, **QUICK, **options).bits

    right = measure(None)
    with pytest.raises(cs.InputError, match=r"Row 7 of the data .* has changed"):
        measure("out", progress=at("layers", lambda: np.negative(points[7], out=points[7])))
    points[7] *= -1
    assert measure("out") == right


@pytest.mark.parametrize(
    ("change", "named"),
    [({"samples": 20}, "number of points"), ({"scale": 2}, "preprocessing"), ({"layer": "0"}, "layer")],
)
def test_a_later_call_must_be_on_the_same_points(files, change, named):
    cs.Tracker("x.npy", "out", **QUICK).measure(files.module())
    with pytest.raises(cs.InputError, match=f"Changed: the {named}"):
        cs.Tracker("x.npy", "out", **QUICK | change).measure(files.module())
    assert [path.name for path in Path("out").glob("*.zarr")] == ["step0.zarr"]


def test_it_holds_its_points_without_a_folder_too(files):
    points = files.points
    tracker = cs.Tracker(points, **QUICK)
    tracker.measure(files.module())
    points[3] += 1
    with pytest.raises(cs.InputError, match="Changed: the data"):
        tracker.measure(files.module())


def test_it_has_one_driver_at_a_time_and_writers_in_turn_lose_no_step(files):
    one, other = (cs.Tracker("x.npy", "out", **QUICK) for _ in range(2))

    def intrude():
        with pytest.raises(cs.InputError, match="in use by"):
            other.measure(files.module(), 9)

    cs.Tracker("x.npy", "out", progress=at("labels", intrude), **QUICK).measure(files.module(), 0)
    one.measure(files.module(), 1)
    other.measure(files.module())
    assert other.history.steps == analysis.open_history("out").steps == [0, 1, 2]


@pytest.mark.parametrize(("call", "stage"), [(profile, "layers"), (history, "checkpoints")])
def test_resume_continues_it_from_any_folder_without_repeating_a_run(files, call, stage, concap, tmp_path, monkeypatch):
    right = call().bits
    shutil.rmtree("out")
    with pytest.raises(KeyboardInterrupt):
        call(progress=at(stage, stop))
    with pytest.raises(cs.InputError, match="Changed"):
        call(samples=20)  # A refused call does not replace the recorded one.
    monkeypatch.chdir("saved")
    with work() as done:
        assert cs.resume(tmp_path / "out").bits == right
    assert done.count("exact/result") == 1
    status, printed, _ = concap("resume", tmp_path / "out", "--json")
    assert (status, json.loads(printed)["bits"]) == (0, right)


def test_a_stopped_step_is_finished_by_resume_or_cleared_by_the_next(files):
    stopping = cs.Tracker(
        "x.npy", "out", progress=lambda event: (event.stage, event.done) == ("labels", 0) and stop(), **QUICK
    )
    with pytest.raises(KeyboardInterrupt):
        stopping.measure(files.module(), 3, metrics={"loss": 0.5})
    with pytest.raises(cs.InputError, match="model="):
        cs.resume("out")
    assert cs.resume("out", model=files.module()).metrics == {"loss": [0.5]}
    with pytest.raises(KeyboardInterrupt):
        stopping.measure(files.module(), 4)
    cs.Tracker("x.npy", "out", **QUICK).measure(files.module(), 5)
    assert sorted(path.name for path in Path("out").glob("*.zarr")) == ["step3.zarr", "step5.zarr"]


def test_without_a_folder_a_stop_leaves_only_what_its_advice_can_continue(files, tmp_path, monkeypatch):
    monkeypatch.setattr("concap_scale.runs.folders.scratch_root", lambda: tmp_path)
    with pytest.raises(KeyboardInterrupt) as stopped:
        analysis.track("model.py:build", "saved:teacher", "x.npy", progress=at("checkpoints", stop), **QUICK)
    assert (hasattr(stopped.value, "__notes__"), list(tmp_path.glob("concap-*"))) == (False, [])
    with pytest.raises(KeyboardInterrupt) as stopped:
        profile(None, progress=at("layers", stop))
    (scratch,) = tmp_path.glob("concap-*")
    assert str(scratch) in stopped.value.__notes__[0]
    assert profile(scratch).bits == profile().bits


def test_a_key_picks_one_state_dict_in_each_checkpoint(files):
    with pytest.raises(cs.InputError, match="FOLDER:KEY"):
        history("saved")
    right = naive.capacity(naive.labels(files.module(), files.points))
    assert history().bits == history(["saved/epoch1.pt:teacher", "saved/epoch2.pt:teacher"]).bits
    assert (history().steps, history().bits) == ([1, 2], pytest.approx([right, right]))
    with pytest.raises(cs.InputError, match="different keys"):
        history(["saved/epoch1.pt:teacher", "saved/epoch2.pt:student"])


def test_a_warning_is_given_once_and_every_run_keeps_its_doubt(files):
    wrong = (np.load("y.npy") + np.arange(40)) % 3
    with warnings.catch_warnings(record=True, action="always") as seen:
        found = history(targets=wrong)
    said = [str(one.message) for one in seen if "accuracy on these targets" in str(one.message)]
    assert [text.partition(":")[0] for text in said] == ["epoch1.pt"]
    assert ["chance_accuracy" in result.doubt_codes for result in found.results] == [True, True]


def test_a_step_without_targets_does_not_let_other_targets_in(files):
    targets = np.load("y.npy")
    for options in ({"targets": targets}, {}):
        cs.Tracker("x.npy", "out", **QUICK, **options).measure(files.module())
    with pytest.raises(cs.InputError, match="Changed: the targets"):
        cs.Tracker("x.npy", "out", targets=targets[::-1], **QUICK).measure(files.module())


def test_a_tracker_is_made_and_copied_without_the_lease_and_resume_adds_to_every_step(files):
    made = []
    progress = at("labels", lambda: made.append(pickle.dumps(cs.Tracker("x.npy", "out", **QUICK))))
    cs.Tracker("x.npy", "out", progress=progress, **QUICK).measure(files.module())
    pickle.loads(made[0]).measure(files.module())
    assert [result.sampling_error > 0 for result in cs.resume("out", context=True).results] == [True, True]


def test_an_overwritten_checkpoint_does_not_move_its_old_value_to_a_new_step(files):
    def save(name, step):
        weights = {key: value + step / 100 for key, value in files.module().state_dict().items()}
        torch.save({"state_dict": weights, "global_step": step}, f"saved/{name}.ckpt")

    save("step=100", 100)
    save("last", 150)
    history("saved", pattern="*.ckpt")
    save("step=200", 200)
    save("last", 250)
    with pytest.raises(cs.InputError, match="other inputs"):
        history("saved", pattern="*.ckpt")
    assert sorted(analysis.open_history("out").steps) == [100, 150, 200]


def test_points_in_memory_do_not_displace_the_file_that_resume_opens(files):
    right = profile().bits
    analysis.layers("model.py:build", files.points, "[01]", "out", weights="weights.pt", **QUICK)
    assert cs.resume("out").bits == right
