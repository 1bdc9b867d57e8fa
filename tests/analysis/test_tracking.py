import contextlib
import io
import json
import os
import pickle
import random
import shutil
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import concap_scale as cs
from concap_scale import analysis
from concap_scale.analysis.checkpoints import place_checkpoints
from concap_scale.analysis.history import Measurement
from concap_scale.store.metadata import read_document, write_group
from testkit import naive
from tests.models.support import save_text_classifier, sentences
from tests.store.runs import work


@pytest.mark.parametrize(
    ("names", "steps", "axis"),
    [
        (["v3-epoch2.pt", "v3-epoch9.pt", "v3-Epoch10.pt"], [2, 9, 10], "epoch"),
        (["epoch=0-loss=0.9.ckpt", "epoch=11-loss=0.1.ckpt"], [0, 11], "epoch"),
        (["warmup.pt"], [0], "position among the checkpoints"),
        (["seed7-epoch1.pt", "seed7-epoch2.pt"], [1, 2], "epoch"),
        (["epoch=0-step=5.ckpt", "epoch=0-step=10.ckpt"], [5, 10], "step"),
        (["decay0.pt", "decay4.pt", "decay40.pt"], [0, 4, 40], "number in the file name"),
        (["epoch=0-step=100.ckpt", "epoch=1-step=200.ckpt"], [100, 200], "step"),
        (["epoch1-step900.pt", "epoch2-step100.pt"], [1, 2], "epoch"),
        (["model_5.pt", "model_10.pt"], [5, 10], "number in the file name"),
    ],
)
def test_checkpoints_are_in_natural_order(tmp_path, names, steps, axis):
    for name in [*names, "notes.txt", "._epoch1.pt"]:
        (tmp_path / name).write_text(name)
    found = place_checkpoints([tmp_path])
    assert (list(found.files), found.steps, found.axis) == (names, steps, axis)
    assert list(place_checkpoints([tmp_path / name for name in names[::-1]]).files) == names[::-1]


@pytest.mark.parametrize(
    ("saved", "kept"),
    [
        ({"epoch=0-step=100.ckpt": 100, "epoch=1-step=200.ckpt": 200, "last.ckpt": 250}, 3),
        ({"epoch=0.ckpt": 100, "epoch=1.ckpt": 200, "last-v1.ckpt": 200, "best.ckpt": 100}, 2),
        ({"loss=0.9-step=100.ckpt": 100, "best.ckpt": 150, "loss=0.1-step=200.ckpt": 200}, 3),
    ],
)
def test_steps_come_from_the_name_or_the_checkpoint(tmp_path, saved, kept):
    for name, step in saved.items():
        torch.save({"global_step": step, "state_dict": {}}, tmp_path / name)
    found = place_checkpoints([tmp_path])
    assert list(zip(found.files, found.steps, strict=True)) == list(saved.items())[:kept]
    assert (found.axis, sorted(note.split()[0] for note in found.notes)) == ("step", sorted(list(saved)[kept:]))


@pytest.mark.parametrize(
    ("saved", "steps", "notes"),
    [
        # Each file has the seed of its weights and its saved step. Those that are kept come first, in their order.
        ({"step100.pt": (0, None), "step200.pt": (1, None), "last.pt": (1, None)}, [100, 200], ["repeats step200"]),
        ({"step100.pt": (0, None), "step200.pt": (1, None), "last.pt": (2, None)}, [100, 200], ["has no step"]),
        ({"epoch1.pt": (0, None), "epoch2.pt": (0, None), "init.pt": (2, None)}, [1, 2], ["has no epoch"]),
        ({"loss=0.90.ckpt": (0, 100), "loss=0.50.ckpt": (1, 200)}, [100, 200], []),
        ({"error_9.pt": (0, 100), "error_5.pt": (1, 200)}, [100, 200], []),
        ({"error9-epoch1.pt": (0, None), "error5-epoch2.pt": (1, None)}, [1, 2], []),
        ({"model.pt": (0, None), "last.pt": (0, None)}, [0], ["repeats model.pt"]),
        (
            {"step=1.ckpt": (0, 1), "step=2.ckpt": (1, 2), "step=2-v1.ckpt": (1, 2), "last.ckpt": (1, 2)},
            [1, 2],
            ["repeats step=2.ckpt"] * 2,
        ),
    ],
)
def test_a_folder_gives_no_false_plateau_or_order(trained, tmp_path, saved, steps, notes):
    for name, (seed, step) in saved.items():
        torch.save({"state_dict": trained.models[seed].state_dict(), "global_step": step}, tmp_path / name)
    found = analysis.track(trained.factory, tmp_path, trained.x[:12], tmp_path / "out", workers=1)
    assert [(entry.name, entry.step) for entry in found.measurements] == list(zip(saved, steps, strict=False))
    assert all(words in note for words, note in zip(notes, found.notes, strict=True))
    assert analysis.open_history(tmp_path / "out").notes == found.notes


@pytest.mark.parametrize(
    ("names", "saved_step", "cause"),
    [
        (["warmup.pt", "main.pt", "finetune.pt"], None, "finetune.pt has no step"),
        (["loss=0.90.pt", "loss=0.50.pt", "last.pt"], None, "has no step"),
        (["epoch5.pth", "best.pth"], None, "best.pth has no step"),
        (["a_5.pt", "a_10.pt", "b_5.pt", "b_10.pt"], None, "no number rises"),
        (["width8-epoch5.pt", "width16-epoch5.pt"], None, "both at epoch 5"),
        (["adam-step1.pt", "adam-step2.pt", "sgd-step2.pt"], None, "adam-step2.pt and sgd-step2.pt are both at step 2"),
        (["step=2.ckpt", "step=2-v1.ckpt"], 2, "both at step 2"),
        (["width8.pt", "width16.pt"], 100, "both at step 100"),
        (["adam-final.pt", "sgd-final.pt"], 100, "both at step 100"),
        (["seed0-epoch5.pt", "seed1-epoch5.pt"], None, "different trainings"),
        (["run1-fold0-epoch5.pt", "run1-fold1-epoch9.pt"], None, "different trainings"),
    ],
)
def test_a_folder_of_no_known_order_is_refused_until_its_files_are_listed(tmp_path, names, saved_step, cause):
    for number, name in enumerate(names):
        torch.save({"global_step": saved_step, "state_dict": {"bias": torch.tensor(number)}}, tmp_path / name)
    with pytest.raises(cs.InputError, match=f"{cause}.*List the files.*--pattern.*concap study"):
        place_checkpoints([tmp_path])
    assert list(place_checkpoints([tmp_path / name for name in names]).files) == names


def test_the_batches_within_an_epoch_are_steps(tmp_path):
    names = ["epoch0_batch100.pt", "epoch0_batch200.pt", "epoch1_batch300.pt"]
    for number, name in enumerate(names):
        torch.save({"bias": torch.tensor(number)}, tmp_path / name)
    assert place_checkpoints([tmp_path]).steps == [100, 200, 300]


def test_a_history_stored_in_a_guessed_order_loses_nothing_and_takes_the_right_one(trained, tmp_path):
    names, out = ["warmup.pt", "main.pt", "finetune.pt"], tmp_path / "out"
    files = [shutil.copy(trained.folder / f"seed{seed}.pt", tmp_path / name) for seed, name in enumerate(names)]
    np.save(tmp_path / "x.npy", trained.x[:20])

    def track(checkpoints):
        return analysis.track(trained.factory, checkpoints, tmp_path / "x.npy", out, workers=1)

    def stored():
        return {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}

    # Earlier releases recorded the folder, and stored its files in alphabetical order with a note.
    guessed, control = track(sorted(files)), read_document(out / "control")
    control["arguments"]["paths"] = [str(tmp_path)]
    write_group(out / "control", control)
    write_group(out, read_document(out) | {"notes": ["Their order is a guess."]})
    before = stored()
    for call in (lambda: cs.resume(out), lambda: track(tmp_path)):
        with pytest.raises(cs.InputError, match="same --out keeps"):
            call()
    opened = analysis.open_history(out)
    assert (stored(), opened.bits, opened.notes) == (before, guessed.bits, ("Their order is a guess.",))

    with work() as done:
        assert track(files).bits == cs.resume(out).bits == guessed.bits[::-1] != guessed.bits
    assert (done, analysis.open_history(out).notes) == ([], ())


def test_looking_for_copies_unpickles_only_when_allowed(trained, tmp_path):
    class Marker:
        def __reduce__(self):
            return os.makedirs, (str(tmp_path / "unpickled"), 0o777, True)

    for name in ("step1.pt", "step2.pt", "last.pt"):
        torch.save({"state_dict": trained.models[0].state_dict(), "other": Marker()}, tmp_path / name)
    with pytest.raises(cs.InputError, match="--allow-pickle"):
        analysis.track(trained.factory, tmp_path, trained.x[:20], workers=1)
    assert not (tmp_path / "unpickled").exists()
    found = analysis.track(trained.factory, tmp_path, trained.x[:20], allow_pickle=True, workers=1)
    assert (found.steps, found.notes) == ([1, 2], ("last.pt was left out, since it repeats step1.pt.",))


def test_a_copy_is_left_out_and_the_axis_is_named(trained, tmp_path):
    for name in ("epoch3.pt", "last.pt"):
        shutil.copy(trained.folder / "seed0.pt", tmp_path / name)
    found = analysis.track(trained.factory, tmp_path, trained.x[:20], tmp_path / "out", workers=1)
    assert (found.steps, found.notes) == ([3], ("last.pt was left out, since it repeats epoch3.pt.",))
    assert str(found).split()[:2] == ["checkpoint", "epoch"]
    assert analysis.plots.training_curves(analysis.open_history(tmp_path / "out")).axes[-1].get_xlabel() == "epoch"


def test_the_histories_of_a_group_are_a_band(trained):
    def history(*runs):
        return analysis.History([Measurement("", step, trained.results[run]) for step, run in enumerate(runs)])

    bits = np.array([result.bits for result in trained.results])
    axes = analysis.plots.training_curves({"two": [history(0, 1), history(1, 2, 0)], "one": history(2)}).axes[0]
    mean, alone = (line for line in axes.lines if line.get_marker() in ("o", "s"))
    assert (*mean.get_ydata(), *alone.get_ydata()) == pytest.approx((bits[:2].mean(), bits[1:].mean(), bits[2]))
    corners = {tuple(vertex) for vertex in axes.collections[0].get_paths()[0].vertices}
    assert corners == {(0, bits[0]), (0, bits[1]), (1, bits[1]), (1, bits[2])}
    with pytest.raises(cs.InputError, match="epoch and step"):
        analysis.plots.training_curves([history(0), replace(history(1), axis="epoch")])


def test_track_continues_and_takes_in_new_checkpoints(trained, tmp_path, concap):
    def add(step, seed):
        (tmp_path / f"in/step-{step}").mkdir(parents=True)
        shutil.copy(trained.folder / f"seed{seed}.pt", tmp_path / f"in/step-{step}/model.pt")

    add(100, 1)
    add(20, 0)
    first = analysis.track(trained.factory, tmp_path / "in", trained.x, tmp_path / "out", pattern="*/*.pt", workers=1)
    assert first.steps == [20, 100]
    written = {path: path.stat().st_mtime_ns for path in tmp_path.glob("out/*/labels/c/*/*")}

    add(300, 2)
    np.save(tmp_path / "x.npy", trained.x)
    flags = ["--model", trained.factory, "--data", tmp_path / "x.npy", "--out", tmp_path / "out", "--workers", 1]
    status, out, _ = concap("track", tmp_path / "in", *flags, "--pattern", "*/*.pt", "--json")
    assert status == 0
    assert json.loads(out)["bits"] == pytest.approx([naive.capacity(labels) for labels in trained.labels])
    assert written
    assert {path: path.stat().st_mtime_ns for path in written} == written

    (tmp_path / "in/step-100/model.pt").write_bytes(b"cut short")
    assert concap("track", tmp_path / "in", *flags, "--pattern", "*/*.pt")[0] == 2
    assert analysis.open_history(tmp_path / "out").steps == [20, 100, 300]
    with pytest.raises(cs.InputError, match="holds something other"):
        cs.Tracker(trained.x, out=tmp_path / "out")


def test_a_bad_checkpoint_is_named_and_loses_nothing(trained, tmp_path):
    torch.jit.save(torch.jit.script(trained.models[0]), tmp_path / "1.pt")
    (tmp_path / "2.pt").write_bytes(b"cut short")
    with pytest.raises(cs.InputError, match=r"at the checkpoint .*2\.pt"):
        analysis.track(None, tmp_path, trained.x, tmp_path / "out", workers=1, allow_pickle=True)
    assert analysis.open_history(tmp_path / "out").bits == pytest.approx([trained.results[0].bits])


def test_a_tracker_keeps_the_gap_and_the_users_metrics_and_is_calm_at_step_0(trained, tmp_path):
    x, y, untrained = trained.x, trained.y, nn.Linear(2, 3)
    untrained.load_state_dict({"weight": torch.zeros(3, 2), "bias": torch.tensor([0.0, 1, 0])})
    tracker = cs.Tracker(x[:40], tmp_path, targets=y[:40], test_data=x[40:], test_targets=y[40:], workers=1)
    with warnings.catch_warnings(action="error", category=cs.ConcapWarning):
        start = tracker.measure(untrained, metrics={"loss": torch.tensor(1.5, requires_grad=True), "lr": np.nan})
    with pytest.warns(cs.ConcapWarning, match="step 1: "):
        assert "chance_accuracy" in tracker.measure(untrained).doubt_codes
    tracker.measure(trained.models[0], metrics={"loss": 0.5})
    with pytest.raises(cs.InputError, match="one number"):
        tracker.measure(untrained, metrics={"loss": torch.ones(2)})
    history, hits = analysis.open_history(tmp_path), trained.labels[0].diagonal() == y
    assert start.doubts == history.results[0].doubts == ()
    assert history.metrics == {"loss": [1.5, None, 0.5], "lr": [None] * 3}
    last = dict(zip(history.tables()[0].header, history.tables()[0].rows[-1], strict=True))
    assert (last["gap"], last["loss"]) == (pytest.approx(hits[:40].mean() - hits[40:].mean()), 0.5)
    assert last["sampling error"] > 0
    compared = analysis.compare([result.path for result in history.results[::2]], against="loss")
    assert compared.against.tau == -1
    assert not any("step0" in note for note in compared.notes)


def test_track_takes_a_text_model_and_examples_shows_its_texts(concap, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module, _ = save_text_classifier("model")
    torch.save(module.state_dict(), "epoch1.pt")
    texts = [*sentences(5), "=1 <b>Caf\xe9</b>\x1b[0m"]
    Path("t.csv").write_text("".join(f"{text},web\n" for text in ["words", *texts]), "utf-8")
    flags = ["--model", "hf:model", "--data", "t.csv", "--text-column", "words", "--max-length", 9, "--out", "out"]
    assert concap("track", "epoch1.pt", *flags, "--workers", 1)[0] == 0
    found = analysis.examples("out/epoch1.pt.zarr", workers=1)
    assert (found.to_dict()["text"], found.file) == (texts, None)
    assert "&lt;b&gt;Caf" in found._repr_html_()
    assert "\"'=1 <b>" in found.tables()[0].csv()
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)) as terminal:
        assert concap("examples", "out/epoch1.pt.zarr", "--workers", 1)[0] == 0
    assert rb"=1 <b>Caf\xe9</b>\x1b[0m" in terminal.buffer.getvalue()


def test_bad_requests_are_refused_at_once(trained, tmp_path):
    for call, message in [
        (lambda: analysis.track(trained.factory, tmp_path, trained.x), "No file in"),
        (lambda: analysis.track(trained.factory, tmp_path / "absent", trained.x), "not a checkpoint file"),
        (lambda: analysis.track(trained.factory, tmp_path, trained.x, pattern="/*.pt"), "relative to the folder"),
        (lambda: analysis.open_history(trained.paths[0]), "no training history"),
        (lambda: cs.Tracker(trained.x, out=trained.paths[0]), "holds something other"),
        (lambda: cs.Tracker(iter(trained.x)), "iterator"),
        (lambda: cs.Tracker(trained.x, test_data=iter(trained.x)), "test_data is an iterator"),
        (lambda: cs.Tracker(trained.x, samples=0), "--samples"),
    ]:
        with pytest.raises(cs.InputError, match=message):
            call()


class Noisy(nn.Module):
    """Draws from every global generator, in eval mode too."""

    def forward(self, x):
        return x + 0 * (torch.rand(()) + random.random() + np.random.rand())  # noqa: NPY002


def train(x, y, measure):
    """Returns all that the loop leaves behind. `measure` is called between the backward pass and the update."""
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)  # noqa: NPY002
    model = nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(), Noisy(), nn.Linear(8, 3))
    model[0].bias.requires_grad_(False)
    model[2].eval()
    optimiser = torch.optim.Adam(model.parameters(), 0.05)
    for step in range(2):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        measure(model, step)
        optimiser.step()
    tensors = [*model.state_dict().values(), *(p.grad for p in model.parameters() if p.requires_grad)]
    flags = [part.training for part in model.modules()], [p.requires_grad for p in model.parameters()]
    states = random.getstate(), pickle.dumps(np.random.get_state()), torch.get_rng_state().tolist()  # noqa: NPY002
    return [tensor.tolist() for tensor in tensors], flags, states, torch.get_num_threads(), torch.is_grad_enabled()


def test_a_tracked_training_is_the_untracked_one_bit_for_bit(trained, tmp_path, only_own_threads):
    x, y, expected = torch.from_numpy(trained.x[:50]), torch.from_numpy(trained.y[:50]), []

    def reference(model, step):
        plain = nn.Sequential(*(part for part in model if not isinstance(part, Noisy)))
        expected.append(naive.capacity(naive.labels(plain, x)))

    tracker = cs.Tracker(x, out=tmp_path, workers=1)
    assert train(x, y, tracker.measure) == train(x, y, lambda *_: None)
    train(x, y, reference)
    assert tracker.history.bits == pytest.approx(expected)

    restarted = cs.Tracker(x, out=tmp_path, workers=1)
    again = restarted.measure(trained.models[0], step=1)
    restarted.measure(trained.models[1])
    history = analysis.open_history(tmp_path)
    assert history.steps == [0, 1, 2]
    assert history.bits[:2] == [tracker.history.bits[0], again.bits]
    assert cs.open_run(tracker.history.results[1].path).result.bits == tracker.history.bits[1] != again.bits


@pytest.mark.parametrize(("name", "axis"), [("epoch10.pt", "epoch"), ("epoch=1-step=10.ckpt", "step")])
def test_a_history_without_an_axis_gets_the_one_that_its_names_show(name, axis, trained, tmp_path):
    shutil.copytree(trained.paths[0], tmp_path / "run")
    write_group(tmp_path, {"checkpoints": 1, "measurements": [{"name": name, "step": 10, "run": "run"}]})
    assert analysis.open_history(tmp_path).axis == axis
