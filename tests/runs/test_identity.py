import functools
import json
import shutil

import numpy as np
import pytest
import torch

import concap_scale as cs
from concap_scale.store.metadata import read_document, write_group
from testkit import naive
from testkit.forks import Command
from tests.store import runs
from tests.store.runs import contents, faults, repair, work


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    files = runs.Files.make(tmp_path_factory.mktemp("inputs"))
    return files, runs.finished(tmp_path_factory.mktemp("runs") / "run", **files.options(targets=files.targets))


@pytest.fixture
def files(tmp_path):
    return runs.Files.make(tmp_path / "inputs")


def edit_weights(files):
    weights = torch.load(files.folder / "weights.pt")
    weights["0.weight"][3, 1] += 1e-6
    torch.save(weights, files.folder / "weights.pt")


def edit_activation(files):
    (files.folder / "model.py").write_text(runs.MODEL.replace("ReLU", "LeakyReLU"))


def edit_data(files):
    points = files.points
    points[-1, -1] = np.nextafter(points[-1, -1], np.float32(9))
    np.save(files.folder / "x.npy", points)


EDITS = {
    r"Changed: the weights\.": edit_weights,
    r"Changed: the model \(it has the same weights but gives other outputs\)": edit_activation,
    r"Changed: the data\.": edit_data,
    r"Changed: the targets\.": lambda files: np.save(files.targets, np.load(files.targets)[::-1]),
    r"Changed: the preprocessing \(scale was 1.0, is now 2.0\)": lambda _: {"scale": 2},
    r"Changed: the preprocessing \(mean was None, is now \[0.5\]\)": lambda _: {"mean": 0.5},
    r"the number of points \(N was 40, is now 39": lambda _: {"limit": 39},
    r"the number of points \(M was 40, is now 20": lambda _: {"eval_points": 20},
    r"the layer \(--layer was None, is now 0": lambda _: {"layer": "0"},
}


@pytest.mark.parametrize("message", EDITS)
def test_changed_inputs_are_refused_by_name(original, files, message):
    run, before = original[1], contents(original[1])
    changes = EDITS[message](files) or {}
    with pytest.raises(cs.InputError, match=message):
        cs.capacity(out=run, **files.options(targets=files.targets, **changes))
    assert contents(run) == before


@pytest.mark.parametrize("message", list(EDITS)[:3])
def test_a_resume_refuses_files_that_changed_meanwhile(files, tmp_path, message):
    run = runs.create(tmp_path / "run", **files.options())
    (run / "finished/points/c/1").unlink()
    EDITS[message](files)
    with pytest.raises(cs.InputError, match=message):
        cs.resume(run)
    assert not any(marker.startswith("concepts") for marker in runs.markers(run))


def test_a_masked_output_does_not_hide_a_changed_activation(files, tmp_path):
    weights = torch.load(files.folder / "weights.pt")
    weights["2.bias"][0] = -1e9
    torch.save(weights, files.folder / "weights.pt")
    run = runs.create(tmp_path / "run", **files.options())
    edit_activation(files)
    with pytest.raises(cs.InputError, match="gives other outputs"):
        cs.resume(run)


def test_other_labels_or_another_kind_of_input_are_refused(tmp_path):
    labels = naive.smooth_labels(20, 20)
    run = runs.create(tmp_path / "run", labels=labels)
    with pytest.raises(cs.InputError, match="Changed: the labels"):
        cs.entropy(labels=labels[::-1], out=run)
    with pytest.raises(cs.InputError, match=r"the kind of input \(it was --labels\)"):
        cs.entropy(matrix=np.eye(20), out=run)


def test_the_same_values_in_other_forms_are_the_same_run(original, tmp_path):
    files, run = original[0], shutil.copytree(original[1], tmp_path / "run")
    with work() as done:
        result = cs.capacity(files.module(), files.points.astype(">f8"), run, **runs.FAST)
    assert result.bits == cs.open_run(original[1]).result.bits
    assert not done
    runs.flip(run / "concepts/bias/c/0/0")  # the run still knows the files
    assert repair(run).bits == result.bits


def test_a_finished_run_learns_where_its_inputs_went(files, tmp_path):
    run = runs.finished(tmp_path / "run", **files.options())
    moved = runs.Files(files.folder.rename(tmp_path / "moved"))
    runs.flip(run / "points/c/1/0")
    cs.capacity(out=run, **moved.options())
    repair(run)
    assert faults(run) == []


def test_a_folder_of_other_things_is_left_alone(tmp_path):
    (tmp_path / "download.partial").write_text("mine")
    with pytest.raises(cs.InputError, match="not a run"):
        cs.entropy(matrix=np.eye(3), out=tmp_path)
    assert contents(tmp_path) == {"download.partial": b"mine"}


@pytest.mark.parametrize("with_checksum", [True, False])
def test_a_newer_format_is_refused_by_name(original, tmp_path, with_checksum):
    files, run = original[0], shutil.copytree(original[1], tmp_path / "run")
    if with_checksum:
        write_group(run, {"format": 4})
    else:
        (run / "zarr.json").write_text((run / "zarr.json").read_text().replace('"format": 3', '"format": 4'))
    for call in (cs.open_run, cs.resume, faults, lambda out: cs.capacity(out=out, **files.options())):
        with pytest.raises(cs.InputError, match=r"has run format 4.* reads up to format 3") as refusal:
            call(run)
        assert ("damaged" in str(refusal.value)) != with_checksum


def test_keys_that_a_later_version_adds_are_ignored(original, tmp_path):
    run = shutil.copytree(original[1], tmp_path / "run")
    for group, part in ((run, "problem"), (run / "control", "request")):
        document = read_document(group)
        write_group(group, document | {"later": 1, part: document[part] | {"later": 1}})
    assert cs.resume(run).bits == cs.open_run(original[1]).result.bits


@pytest.mark.parametrize("locked", [runs.mounted_read_only, runs.without_write_permission])
def test_a_finished_run_is_read_with_no_model_and_no_write_access(files, tmp_path, locked):
    run = runs.finished(tmp_path / "run", **files.options())
    bits, before = cs.open_run(run).result.bits, contents(run)
    shutil.rmtree(files.folder)

    def concap(command, *flags):
        outcome = Command(command, run, "--json", *flags, around=functools.partial(locked, run)).wait()
        if outcome.status == runs.NOT_PERMITTED:
            pytest.skip("not permitted here")
        return outcome

    assert json.loads(concap("status").stdout)["result"]["bits"] == bits
    assert json.loads(concap("resume", "--tol", 0.01).stdout)["bits"] == bits
    assert json.loads(concap("verify").stdout)["damaged"] == []
    refused = concap("resume", "--solver", "lanczos")
    assert refused.status == 2
    assert f"annot write to {run}" in refused.stderr
    assert contents(run) == before


def test_an_answer_that_the_run_has_needs_no_budget(original, tmp_path):
    run = shutil.copytree(original[1], tmp_path / "run")
    assert cs.resume(run, tol=0.01, memory="1MB").bits == cs.open_run(original[1]).result.bits
