"""Shards of several chunks, and shards that turn up in the wrong place."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import xxhash
import zarr

import concap_scale as cs
from testkit import naive
from tests.frozen import frozen_folder
from tests.store import runs
from tests.store.runs import repair

TALL = replace(runs.BLOCKS, points=4, batch=4, point_shard=16, concept_shard=32)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return runs.Files.make(tmp_path_factory.mktemp("inputs"))


@pytest.fixture(scope="module")
def original(tmp_path_factory, files):
    return runs.finished(tmp_path_factory.mktemp("run"), TALL, **files.options(layer="0", context=False))


def test_shards_hold_what_single_chunks_would_in_fewer_files(tmp_path_factory, files, original):
    blocks = replace(TALL, point_shard=0, concept_shard=0)
    single = runs.finished(tmp_path_factory.mktemp("run"), blocks, **files.options(layer="0", context=False))
    for name, count in {"points": 3, "features": 3, "concepts/weights": 2, "predictions": 2, "labels": 3}.items():
        np.testing.assert_array_equal(zarr.open(original / name, mode="r")[:], cs.open_run(single).array(name)[:])
        assert len(list((original / name / "c").iterdir())) == count


def test_swapped_shards_fail_verify_and_are_repaired(tmp_path_factory, original):
    run = shutil.copytree(original, tmp_path_factory.mktemp("copy") / "run")
    pairs = [("labels/c/0/0", "labels/c/1/0"), ("points/c/0/0", "points/c/1/0"), ("indices/c/0", "eval_indices/c/0")]
    pairs += [("concepts/bias/c/0/0", "concepts/bias/c/1/0"), ("similarity/c/0/1", "similarity/c/1/1")]
    sound = runs.chunks(run)
    for first, second in pairs:
        (run / first).write_bytes(sound[second])
        (run / second).write_bytes(sound[first])
    assert runs.faults(run) == sorted(name for pair in pairs for name in pair)
    repair(run)
    assert runs.chunks(run) == sound


def test_a_shard_of_another_run_is_never_read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for name, labels in (("a", np.eye(8, dtype=int)), ("b", 1 - np.eye(8, dtype=int))):
        cs.entropy(labels=labels, out=folder / name, **runs.FAST)
    shutil.copy(folder / "a/labels/c/0/0", folder / "b/labels/c/0/0")
    with pytest.raises(cs.ConcapError, match="labels/c/0/0 was not written for this place"):
        cs.open_run(folder / "b").array("labels")[:]


def test_a_frozen_shard_has_the_seal_that_the_format_describes():
    run = frozen_folder("format-3") / "half"
    fingerprints = zarr.open(run, mode="r").attrs["concap"]["fingerprints"]
    names = ["concepts", "data", "embeddings", "evaluation points", "labels", "layer", "matrix", "outputs"]
    values = [fingerprints.get(name) for name in [*names, "preprocessing", "weights"]]
    identity = xxhash.xxh3_128_hexdigest(json.dumps(values, sort_keys=True).encode())
    before_index = (run / "points/c/1/0").read_bytes()[: -(4 * 16 + 4)]
    assert before_index[-16:] == xxhash.xxh3_128_digest(f"{identity}/points/c/1/0".encode())


def test_the_frozen_run_of_format_3_is_sound_and_goes_on(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(shutil.copytree(frozen_folder("format-3"), tmp_path_factory.mktemp("frozen") / "copy"))
    files = runs.Files(Path("inputs"))
    assert runs.faults("half") == []
    assert cs.resume("half").bits == pytest.approx(naive.capacity(naive.labels(files.module(), files.points)), abs=1e-9)
