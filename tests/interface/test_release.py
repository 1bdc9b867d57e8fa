"""The names, calls, flags and JSON that the last release's manual showed still work, and so do older folders."""

import importlib
import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest

import concap_scale as cs
from concap_scale import analysis
from testkit import naive
from tests.interface import surface
from tests.store.runs import work

RELEASES = sorted(Path(__file__).with_name("released").glob("*.json"))


@pytest.fixture(scope="module", params=RELEASES, ids=lambda path: path.stem)
def released(request):
    return json.loads(request.param.read_text())


@pytest.fixture(scope="module")
def today(tmp_path_factory):
    return surface.describe(tmp_path_factory.mktemp("surface"))


@pytest.fixture
def frozen(tmp_path, monkeypatch):
    for name in ("format-1", "format-1-analyses"):
        shutil.copytree(surface.FROZEN.with_name(name), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def test_every_call_takes_the_same_arguments(today, released):
    for name, then in released["parameters"].items():
        now = today["parameters"][name]
        by_position = [parameter[0] for parameter in then if parameter[1]]
        assert [parameter[0] for parameter in now if parameter[1]][: len(by_position)] == by_position, name
        assert {p[0] for p in then} <= {p[0] for p in now}, name
        assert {p[0] for p in now if p[2]} <= {p[0] for p in then if p[2]}, name


@pytest.mark.parametrize("part", ["names", "keywords", "attributes", "flags"])
def test_nothing_has_gone(today, released, part):
    gone = {owner: set(names) - set(today[part].get(owner, [])) for owner, names in released[part].items()}
    assert {owner: names for owner, names in gone.items() if names} == {}


def test_commands_keep_their_exit_statuses_and_json_keys(today, released):
    for line, (status, keys) in released["outcomes"].items():
        assert today["outcomes"][line][0] == status, line
        assert set(keys) <= set(today["outcomes"][line][1]), line


def test_none_means_the_default_for_every_keyword(released):
    keywords = dict.fromkeys(released["keywords"]["concap_scale.capacity"])
    network = runpy.run_path(str(surface.FROZEN / "inputs/model.py"))["build"]()
    points, events = np.load(surface.FROZEN / "inputs/points.npy")[:32], []
    result = cs.capacity(network, points, progress=events.append, **keywords)
    assert result.bits == pytest.approx(naive.capacity(naive.labels(network, points)), abs=1e-9)
    stages = {event.stage for event in events if event.done == event.total and isinstance(event.detail, str)}
    assert stages >= {"check", "indices", "points", "concepts", "labels", "similarity", "spectrum"}
    with pytest.raises(TypeError, match="tolerance"):
        cs.capacity(network, points, tolerance=0.1)


def test_a_released_comparison_is_answered_from_its_folder_and_continued(frozen):
    a, b = (naive.counts(cs.open_run(run).array("labels")[:]) for run in ("finished", "other"))
    expected = naive.bits(naive.spectrum(a + b)) - (naive.bits(naive.spectrum(a)) + naive.bits(naive.spectrum(b))) / 2
    with work() as done:
        found = analysis.compare(["finished", "other"], out="work", workers=1)
    assert (done, found.divergence[0, 1]) == ([], pytest.approx(expected, abs=1e-9))

    kept = {f"{step.parent.name}/{step.name}" for step in Path("work").glob("*/batch0-step*")}
    with work() as done:
        found = analysis.compare(["finished", "other"], out="work", solver="lanczos", seed=1, workers=1)
    assert len(kept) == 2
    assert kept.isdisjoint(done)
    assert any(line.startswith(min(kept).removesuffix("0")) for line in done)
    assert found.divergence[0, 1] == pytest.approx(expected, abs=1e-3)


def test_released_histories_open_and_continue(frozen):
    network = runpy.run_path("inputs/model.py")["build"]()
    bits = pytest.approx(naive.capacity(naive.labels(network, np.load("inputs/points.npy")[:32])), abs=1e-9)
    assert analysis.open_history("tracked").bits == analysis.open_history("tracker").bits == [bits]

    tracker = cs.Tracker("inputs/points.npy", "tracker", limit=32, workers=1)
    tracker.measure(network)
    assert (tracker.history.steps, tracker.history.bits) == ([5, 6], [bits, bits])
    with work() as done:
        again = analysis.track("inputs/model.py:build", "checkpoints", "inputs/points.npy", "tracked", limit=32)
    assert (again.steps, again.bits) == ([1], [bits])
    assert {line.partition("/")[0] for line in done} == {"exact-influence", "exact-split0", "exact-split1"}
    assert again.results[0].sampling_error > 0


def test_the_cuda_backend_is_where_the_manual_says():
    assert importlib.import_module("concap_scale.kernels.cuda").CudaBackend
