"""Targets, test data and the context can join a finished run, and a stop on the way costs it nothing."""

import shutil

import numpy as np
import pytest

import concap_scale as cs
from concap_scale.stages.stage3_records import SolverRecords
from concap_scale.store.arrays import ChunkedArray
from concap_scale.store.records import Records
from testkit.plans import plan
from tests.store.runs import Files, contents

pytestmark = pytest.mark.filterwarnings("ignore::concap_scale.ConcapWarning")


@pytest.fixture
def files(tmp_path):
    return Files.make(tmp_path / "inputs")


def stopping(monkeypatch, owner, method, when):
    """Press Ctrl-C at the first call of a method for which `when(self)` holds."""
    original = getattr(owner, method)

    def stop_or_call(self, *arguments, **keywords):
        if when(self):
            monkeypatch.setattr(owner, method, original)
            raise KeyboardInterrupt
        return original(self, *arguments, **keywords)

    monkeypatch.setattr(owner, method, stop_or_call)
    return pytest.raises(KeyboardInterrupt)


@pytest.mark.parametrize(
    ("owner", "method", "name", "are_kept"),
    [(ChunkedArray, "write", "targets", False), (Records, "save", "exact-classes", True)],
)
def test_a_stop_while_targets_join_hides_no_result(files, tmp_path, monkeypatch, owner, method, name, are_kept):
    run, targets = tmp_path / "run", np.load(files.targets)
    before = cs.capacity(out=run, **files.options())
    with stopping(monkeypatch, owner, method, lambda self: self.path.name == name):
        cs.capacity(out=run, **files.options(targets=targets))
    kept = cs.open_run(run).result
    assert (kept.bits, kept.sampling_error, kept.separation) == (before.bits, before.sampling_error, None)
    assert any("Resume it" in note for note in kept.notes) == are_kept
    assert (cs.capacity(out=run, **files.options()).separation is not None) == are_kept
    whole = cs.capacity(**files.options(targets=targets))
    assert cs.capacity(out=run, **files.options(targets=targets)).separation == whole.separation


def test_replaced_test_data_takes_its_doubts_with_it(files, tmp_path):
    holed = files.points
    holed[::7, 3] = -9999
    options = files.options(out=tmp_path / "run", targets=files.targets, test_targets=files.targets)
    assert "fill_value" in cs.capacity(test_data=holed, accept="fill_value", **options).doubt_codes
    assert "fill_value" in cs.open_run(tmp_path / "run").result.doubt_codes
    mended = cs.capacity(test_data=files.points, **options)
    assert "fill_value" not in mended.doubt_codes
    assert "fill_value" not in str(mended)


def test_test_data_counts_towards_the_memory(files, tmp_path):

    def with_test_rows(count):
        np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (count, 4))  # These are sparse files.
        np.lib.format.open_memmap(tmp_path / "y.npy", "w+", np.uint8, (count,))
        return files.options(test_data=tmp_path / "x.npy", test_targets=tmp_path / "y.npy", memory="2GB")

    assert plan(**with_test_rows(4 * 10**6)).peak_memory - plan(**with_test_rows(10)).peak_memory > 120e6
    with pytest.raises(cs.InputError, match="targets of the test data need 48 GB"):
        cs.capacity(**with_test_rows(10**9))


def test_a_run_without_its_control_folder_keeps_its_context_and_what_a_time_limit_chose(files, tmp_path):
    cs.capacity(out=tmp_path / "run", **files.options(context=False, samples=30, eval_points=20))
    before = cs.resume(tmp_path / "run", context=True)
    shutil.rmtree(tmp_path / "run/control")
    assert cs.open_run(tmp_path / "run").result.sampling_error == before.sampling_error > 0
    again = cs.capacity(out=tmp_path / "run", within="1h", **files.options())
    assert (again.n_concepts, again.n_points, again.bits) == (30, 20, before.bits)


@pytest.mark.parametrize("key", ["split0", "split1"])
def test_a_stop_after_an_answer_leaves_no_spent_steps(files, tmp_path, monkeypatch, key):
    points = np.random.default_rng(0).standard_normal((700, 4), np.float32)
    options = files.options(data=points, solver="lanczos", tol=0.01)
    cs.capacity(out=tmp_path / "unbroken", **options)
    with stopping(
        monkeypatch, SolverRecords, "drop", lambda self: self.path.name.endswith(key) and self.document("result")
    ):
        cs.capacity(out=tmp_path / "stopped", **options)
    cs.resume(tmp_path / "stopped")
    assert contents(tmp_path / "stopped").keys() == contents(tmp_path / "unbroken").keys()
