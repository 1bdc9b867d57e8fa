"""The frozen runs of storage/, read as storage/FORMAT.md says and by the package."""

import json
import math
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import zarr

import concap_scale as cs
from concap_scale.stages import open_store
from testkit import naive
from tests.frozen import frozen_folder
from tests.store import runs
from tests.store.runs import contents, faults, markers, repair, work

FROZEN = frozen_folder("format-1")


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FROZEN, tmp_path / "format-1"))
    return Path.cwd()


@pytest.fixture(scope="module")
def labels():
    network = runpy.run_path(str(FROZEN / "inputs" / "model.py"))["build"]()
    return naive.labels(network, np.load(FROZEN / "inputs" / "points.npy"))


def crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc ^ 0xFFFFFFFF


def document(group):
    found = group.attrs["concap"]
    assert group.attrs["crc32c"] == crc32c(json.dumps(found, sort_keys=True, separators=(",", ":")).encode())
    return found


def test_another_reader_finds_every_stage(labels):
    root = zarr.open(FROZEN / "finished", mode="r")
    manifest = document(root)
    assert manifest["format"] == 1
    assert document(root["finished"]) == manifest
    n, tile = manifest["problem"]["n_concepts"], manifest["blocks"]["tile"]
    assert all(root["finished"][stage][:].all() for stage in document(root["control"])["complete"]["stages"])

    points = root["points"][:].reshape(n, -1)[root["eval_indices"][:]]
    scores = root["concepts/weights"][:] @ points.T + root["concepts/bias"][:][:, :, None]
    np.testing.assert_array_equal(scores.argmax(axis=1), labels)
    np.testing.assert_array_equal(root["labels"][:], labels)
    np.testing.assert_array_equal(root["predictions"][:], labels.diagonal())

    sides = math.ceil(n / tile)
    assert root["finished/similarity"].shape == (sides * (sides + 1) // 2,)
    upper = np.triu(root["similarity"][:])
    np.testing.assert_array_equal(upper + np.triu(upper, 1).T, naive.counts(labels))


def test_another_reader_finds_the_answer(labels):
    root = zarr.open(FROZEN / "finished", mode="r")
    whole, *classes = (root["spectrum"][key] for key in document(root["control"])["complete"]["spectra"])
    answer = document(whole["result"])
    assert (answer["solver"], answer["size"], answer["batches"]) == ("lanczos", 192, 1)
    assert answer["entropy"]["bits"] == cs.open_run(FROZEN / "finished").result.bits
    assert answer["entropy"]["interval"][0] < naive.capacity(labels) < answer["entropy"]["interval"][1]

    known, nodes, weights = (whole["result"][f"{name}0"][:] for name in ("known", "nodes", "weights"))
    assert len(known) + weights.sum(axis=0).mean() == pytest.approx(192, rel=0.05)
    assert known.sum() + (nodes @ weights).mean() == pytest.approx(1, rel=0.3)

    rho = naive.counts(labels) / labels.size
    first, second = (whole[f"batch0-step{k}/basis"][:] for k in (0, 1))
    np.testing.assert_allclose(
        np.hstack([first, second]) @ whole["batch0-step1/coefficients"][:], rho @ first, atol=1e-6
    )

    targets, bits = root["targets"][:], [document(group["result"])["entropy"]["bits"] for group in classes]
    expected = [naive.capacity(labels[targets == c][:, targets == c]) for c in np.unique(targets)]
    assert bits == pytest.approx(expected, abs=1e-9)


def test_another_reader_knows_what_is_finished(labels):
    root = zarr.open(FROZEN / "half", mode="r")
    rows = np.repeat(root["finished/labels"][:], document(root)["blocks"]["band"])[: len(labels)]
    assert 0 < rows.sum() < len(rows)
    np.testing.assert_array_equal(root["labels"][:][rows], labels[rows])


def test_the_half_finished_run_resumes_without_its_inputs(here, labels):
    shutil.rmtree("inputs")
    lacking = markers(here / "finished") - markers(here / "half")
    with pytest.raises(cs.InputError, match="labels is not finished"):
        cs.open_run("half").array("labels")
    with work() as done:
        result = cs.resume("half")
    assert {line for line in done if "/" not in line} == lacking
    np.testing.assert_array_equal(cs.open_run("half").array("labels")[:], labels)
    assert result.bits == pytest.approx(cs.open_run("finished").result.bits, abs=1e-5)


def test_the_finished_run_knows_its_inputs_and_goes_on_from_its_steps(here):
    inputs = {"model": "inputs/model.py:build", "data": "inputs/points.npy", "targets": "inputs/targets.npy"}
    bits, dropped = cs.open_run("finished").result.bits, ["lanczos-seed0/batch0-step2", "lanczos-seed0/result"]
    for record in dropped:
        shutil.rmtree(here / "finished" / "spectrum" / record)
    with work() as done:
        result = cs.capacity(**inputs, out="finished", solver="lanczos", context=False, **runs.FAST)
    assert done == dropped
    assert result.bits == pytest.approx(bits, abs=1e-5)


def test_the_finished_run_is_repaired_from_its_recorded_inputs(here, labels):
    runs.flip(here / "finished/concepts/bias/c/1/0")
    runs.flip(here / "finished/points/c/0/0")
    repair("finished")
    np.testing.assert_array_equal(cs.open_run("finished").array("labels")[:], labels)


def test_the_frozen_runs_are_sound_small_and_portable():
    assert faults(FROZEN / "half") == faults(FROZEN / "finished") == []
    assert sum(map(len, contents(FROZEN).values())) < 600_000
    for run in (FROZEN / "half", FROZEN / "finished"):
        assert all(any(folder.iterdir()) for folder in run.rglob("*") if folder.is_dir())
        assert not any('"/' in path.read_text().replace('"/"', "") for path in run.rglob("zarr.json"))


@pytest.mark.filterwarnings("error::zarr.errors.ZarrUserWarning")
@pytest.mark.parametrize("kind", ["model", "labels", "matrix"])
def test_plain_zarr_reads_every_array_of_a_new_run(tmp_path, kind):
    files = runs.Files.make(tmp_path / "inputs")
    options = {
        "model": files.options(targets=files.targets, layer="0", eval_points=30),
        "labels": {"labels": np.arange(40 * 300).reshape(40, 300) % 301, "solver": "randomized", "rank": 4},
        "matrix": {"matrix": naive.counts(naive.smooth_labels(40, 30)).astype(np.float32)},
    }[kind]
    store = open_store(runs.finished(tmp_path / "run", similarity="tiles", **options))
    ours = {name: store.array(name) for stage in store.stages.values() for name in stage.arrays()}
    ours |= {f"finished/{stage}": store.array(f"finished/{stage}") for stage in store.stages}
    for key in store.spectrum_keys():
        ours |= {f"spectrum/{key}/result/{name}": array for name, array in store.spectrum(key).arrays("result")}
    members = zarr.open(store.path, mode="r").members(max_depth=None)
    theirs = {name: node[:] for name, node in members if isinstance(node, zarr.Array)}
    assert theirs.keys() == ours.keys()
    for name, values in theirs.items():
        if name in ("similarity", "matrix"):
            np.testing.assert_array_equal(np.triu(values), np.triu(cs.open_run(store.path).array(name)[:]), strict=True)
        else:
            np.testing.assert_array_equal(values, ours[name].read(), strict=True)
