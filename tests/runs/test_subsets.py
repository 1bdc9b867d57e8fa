"""Per-class values in one sweep, and the capacity on all points from a sample of them."""

import numpy as np
import pytest

import concap_scale as cs
from concap_scale.spectrum.extrapolation import column_parts, extrapolate
from concap_scale.stages import open_store, stage3_solves
from concap_scale.stages import stage3_classes as classes
from concap_scale.stages.jobs import Allowance
from concap_scale.stages.stage2_stripes import Stripes
from concap_scale.store.arrays import ChunkedArray
from testkit import naive
from tests.runs.test_inputs import network
from tests.store import runs

LABELS = naive.smooth_labels(120, 120)
TARGETS = np.random.default_rng(0).permutation(np.append(np.arange(80) % 30 * 7, [1] * 40))


def assert_per_class_is_right(result):
    expected = {c: naive.capacity(LABELS[np.ix_(*[c == TARGETS] * 2)]) for c in np.unique(TARGETS)}
    assert {entry.target: entry.bits for entry in result.per_class} == pytest.approx(expected, abs=1e-9)


def test_many_classes_cost_one_sweep_and_one_record(tmp_path, monkeypatch):
    run, read, reads = runs.finished(tmp_path / "run", labels=LABELS), ChunkedArray.read_chunk, []
    monkeypatch.setattr(ChunkedArray, "read_chunk", lambda self, at: reads.append(self.path.name) or read(self, at))
    assert_per_class_is_right(cs.entropy(labels=LABELS, targets=TARGETS, out=run, **runs.FAST))
    assert reads.count("labels") == 8 * 4  # its bands and stripes
    assert {path.name for path in (run / "spectrum").iterdir()} == {"exact", "exact-classes", "zarr.json"}


def test_small_classes_are_gathered_in_as_few_groups_as_the_budget_allows(tmp_path, monkeypatch):
    groups, rooms = classes._groups, []
    monkeypatch.setattr(classes, "LEAST_ROOM", 100)
    monkeypatch.setattr(classes, "_groups", lambda views, room: rooms.append(room) or groups(views, room))
    assert_per_class_is_right(cs.entropy(labels=LABELS, targets=TARGETS, solver="lanczos", **runs.FAST))
    assert rooms[0] >= LABELS.nbytes


def test_large_classes_are_solved_by_themselves_and_a_tight_budget_takes_more_sweeps(tmp_path, monkeypatch):
    groups = classes._groups
    monkeypatch.setattr(stage3_solves, "EXACT_UP_TO", 39)
    monkeypatch.setattr(classes, "_groups", lambda views, _: groups(views, 200))
    assert_per_class_is_right(cs.entropy(labels=LABELS, targets=TARGETS, out=tmp_path, **runs.FAST))
    assert (tmp_path / "spectrum/exact-class1").exists()


def test_a_sample_of_the_points_gives_an_extrapolation_apart_from_the_measured_value(tmp_path):
    x = np.random.default_rng(0).normal(size=(900, 4)).astype(np.float32)
    whole, result = (cs.capacity(network(), x, tmp_path / str(m), eval_points=m, **runs.FAST) for m in (900, 300))
    labels = cs.open_run(result.path).array("labels")[:]
    parts = {name: naive.capacity(labels[:, columns]) for name, columns in column_parts(300).items()}
    exact = {name: cs.Estimate(bits, (bits, bits), True) for name, bits in parts.items()}
    assert result.bits == pytest.approx(naive.capacity(labels), abs=1e-9)
    assert result.all_points_bits == pytest.approx(extrapolate(result.spectrum.entropy, exact, 900, 300).bits, abs=1e-6)
    assert result.all_points_interval[0] < whole.bits < result.all_points_interval[1]
    assert "extrapolated" in str(result)
    assert whole.all_points_bits is None

    few = cs.capacity(network(), x[:100], eval_points=30, **runs.FAST)
    assert (few.all_points_bits, few.all_points_interval) == (None, None)
    assert any("too few to extrapolate" in note for note in few.notes)


def test_a_product_with_scattered_rows_and_columns_decodes_each_chunk_once(tmp_path, monkeypatch):
    store, rng = open_store(runs.create(tmp_path / "run", labels=LABELS)), np.random.default_rng(0)
    rows, columns = (np.sort(rng.permutation(120)[:70]) for _ in range(2))
    vectors, read, reads = rng.random((70, 32), np.float32), ChunkedArray.read_chunk, []
    monkeypatch.setattr(ChunkedArray, "read_chunk", lambda self, at: reads.append(at) or read(self, at))
    files = [tmp_path / f"{name}.npy" for name in ("vectors", "rows", "columns")]
    for file, array in zip(files, (vectors, rows, columns), strict=True):
        np.save(file, array)
    job = Stripes(store, Allowance(cache_bytes=0))
    with job.running():
        product = job.multiply(range(job.n_blocks), files[0], tuple(files[1:]))
    np.testing.assert_allclose(product, naive.counts(LABELS[np.ix_(rows, columns)]) @ vectors, rtol=1e-5)
    assert len(reads) == len(set(reads)) == 8 * 4
