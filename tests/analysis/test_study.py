"""`concap study`: independent networks, and one table of capacity and its baselines."""

import itertools
import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from torch import nn

import concap_scale as cs
from concap_scale import analysis
from concap_scale.analysis.metrics import join_table
from concap_scale.analysis.ranking import rank_results, read_metric
from concap_scale.analysis.studies import design_study
from testkit import naive

MEASURES = ["capacity", "complexity", "inverse_margin", "loss", "log_weight_norm", "jacobian_norm", "sharpness"]
GRID = list(itertools.product((8, 24), ("ReLU", "Tanh"), (0, 1)))
NAMES = [f"w{width}-{activation}-s{seed}.pt" for width, activation, seed in GRID]
MODEL = f"{__file__}:build"
DATA = {"data": "d.npz:x", "targets": "d.npz:y", "test_data": "d.npz:test", "test_targets": "d.npz:truth"}
OPTIONS = DATA | {"workers": 1, "context": False}
FLAGS = ["--model", MODEL, *(f"--{name.replace('_', '-')}={value}" for name, value in DATA.items()), "--no-context"]
FIRST = {"model_args": {"width": 8, "activation": "ReLU"}}
pytestmark = pytest.mark.filterwarnings("ignore::concap_scale.ConcapWarning")


def build(width=8, activation="ReLU", bias=True):
    return nn.Sequential(nn.Linear(4, width, bias), getattr(nn, activation)(), nn.Linear(width, 3))


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A folder of trained networks, with their table and a finished study of them."""
    folder = tmp_path_factory.mktemp("study")
    torch.manual_seed(0)
    x = torch.randn(440, 4)
    y = (x[:, :3] * x[:, 3:]).argmax(1)
    np.savez(folder / "d.npz", x=x[:40], y=y[:40], test=x[40:], truth=y[40:])
    (folder / "nets").mkdir()
    for name, (width, activation, _) in zip(NAMES, GRID, strict=True):
        model = build(width, activation)
        optimiser = torch.optim.Adam(model.parameters(), 0.1)
        for _ in range(120):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(x[:40]), y[:40]).backward()
            optimiser.step()
        torch.save(model.state_dict(), folder / "nets" / name)
    table = pd.DataFrame(GRID, columns=["width", "activation", "seed"]).assign(run=NAMES, loss=np.arange(8) % 3 / 2)
    table[::-1].to_csv(folder / "grid.csv")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        found = analysis.study(MODEL, "nets", out="out", metrics="grid.csv", vary=["width", "activation"], **OPTIONS)
    return folder, found


@pytest.fixture
def study(made, monkeypatch):
    monkeypatch.chdir(made[0])
    return made[1]


def test_each_network_is_built_from_its_own_row(study):
    x = np.load("d.npz")["x"]
    for name, (width, activation, _), result in zip(NAMES, GRID, study.results, strict=True):
        model = build(width, activation)
        model.load_state_dict(torch.load(f"nets/{name}"))
        assert result.bits == pytest.approx(naive.capacity(naive.labels(model, x)), abs=1e-3)
    assert study.notes == ("These columns went to the factory: width, activation.",)
    frame = study.to_frame()
    assert frame["run"].tolist() == NAMES and frame["width"].tolist() == [width for width, _, _ in GRID]
    assert frame["gap"].tolist() == [result.gap for result in study.results]
    assert frame["loss"].tolist() == [result.baselines["loss"] for result in study.results]
    assert frame["given loss"].tolist() == (np.arange(8) % 3 / 2).tolist()


def test_each_tau_is_scipys(study):
    frame = study.to_frame()
    assert list(study.measures) == MEASURES
    for name, found in study.measures.items():
        expected = stats.kendalltau(frame[name], frame["gap"])
        assert (found.count, found.tau, found.p_value) == (8, *map(pytest.approx, expected))
        along = {
            axis: np.mean([stats.kendalltau(part[name], part["gap"]).statistic for _, part in frame.groupby(other)])
            for axis, other in itertools.permutations(["width", "activation"])
        }
        assert (found.axes, found.mean_of_axes) == (pytest.approx(along), pytest.approx(np.mean([*along.values()])))
        if name != "capacity":
            assert found.difference == pytest.approx(found.tau - study.measures["capacity"].tau)
            assert found.difference_interval[0] <= found.difference <= found.difference_interval[1]


def test_the_command_resume_and_compare_give_one_table(study, concap, tmp_path):
    own = ["--metrics", "grid.csv", "--vary", "width", "--vary", "activation"]
    files = ["--plot", tmp_path / "study.pdf", "--report", tmp_path / "study.html"]
    status, text, _ = concap("study", "nets", *FLAGS, *own, "--out", "out", *files)
    assert (status, str(study.against) in text, f"{100 * study.results[0].gap:.2f} pp" in text) == (0, True, True)
    assert (tmp_path / "study.pdf").read_bytes().startswith(b"%PDF")
    page = (tmp_path / "study.html").read_text()
    assert study.against.table().html() in page.partition("</header>")[0]
    assert concap("report", "out", "--out", tmp_path / "again.html", "--no-examples")[0] == 0
    assert study.against.table().html() in (tmp_path / "again.html").read_text()

    expected = json.loads(json.dumps(study.to_dict()))["measures"]
    assert json.loads(concap("resume", "out", "--json")[1])["measures"] == expected
    runs = [result.path for result in study.results]
    assert json.loads(concap("compare", *runs, "--against", "gap", *own, "--json")[1])["measures"] == expected
    assert str(study.against) in concap("compare", *runs, "--against", "gap", *own)[1]
    status, _, said = concap("compare", *runs, "--against", "gap", "--against", "loss")
    assert (status, "--against is given 2 times" in said) == (2, True)


def test_a_stopped_study_goes_on_and_one_without_a_folder_leaves_none(study, tmp_path, concap, monkeypatch):
    def stop(event):
        if event.done == 1:
            raise KeyboardInterrupt

    files, table = [f"nets/{name}" for name in NAMES[3:5]], pd.read_csv("grid.csv")
    with pytest.raises(KeyboardInterrupt):
        analysis.study(MODEL, files, out=tmp_path / "out", metrics=table, progress=stop, **OPTIONS)
    with pytest.raises(cs.InputError, match="not finished"):
        analysis.report(tmp_path / "out", tmp_path / "page.html")
    assert [result.bits for result in cs.resume(tmp_path / "out").results] == [r.bits for r in study.results[3:5]]

    shutil.rmtree(tmp_path / "out")
    monkeypatch.setattr("concap_scale.runs.folders.scratch_root", lambda: tmp_path)
    out = concap("study", *files, *FLAGS, "--metrics", "grid.csv", "--report", tmp_path / "page.html", "--json")[1]
    assert [result["run"] for result in json.loads(out)["results"]] == [None, None]
    assert [path.name for path in tmp_path.iterdir()] == ["page.html"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"test_data": None, "test_targets": None}, "needs --test-data"),
        ({"metrics": None, "vary": "width"}, "columns of --metrics"),
        ({"vary": "depth"}, "called 'depth'"),
        ({"vary": ["width", "activation", "loss"], "pattern": "*s0.pt"}, "differ in width alone"),
        ({"against": "activation"}, "not a number"),
        ({"against": "los"}, "No run has a number called 'los'"),
        ({"model_args": {"width": 8}}, "width is given by --model-arg, and as a column"),
        ({"metrics": {"run": NAMES[1:], "width": [8] * 7}}, "no row for w8-ReLU-s0.pt"),
        ({"pattern": "w8-ReLU-s0*"}, "two networks or more"),
    ],
)
def test_a_study_that_could_give_no_table_is_refused_early(study, options, message):
    events = []
    with pytest.raises(cs.InputError, match=message):
        analysis.study(MODEL, "nets", progress=events.append, **OPTIONS | {"metrics": "grid.csv"} | options)
    assert not any(event.done for event in events)


def test_a_mistyped_metric_leaves_a_finished_study_as_it_was(study, tmp_path):
    out = shutil.copytree("out", tmp_path / "out")
    with pytest.raises(cs.InputError, match=r"called 'los'.*columns are: , width"):
        analysis.study(MODEL, "nets", out=out, against="los", metrics="grid.csv", **OPTIONS)
    assert cs.resume(out).measures == study.measures


def test_gaps_on_different_test_data_are_not_ranked_in_silence(study, tmp_path):
    out = shutil.copytree("out", tmp_path / "out")
    other = OPTIONS | {"test_data": "d.npz:x", "test_targets": "d.npz:y"}
    cs.capacity(MODEL, out=out / f"{NAMES[0]}.zarr", weights=f"nets/{NAMES[0]}", keep_concepts=False, **other | FIRST)
    with pytest.raises(cs.InputError, match="tested on different data"):
        analysis.report(out, tmp_path / "report.html")
    assert "different test data" in " ".join(analysis.compare(sorted(out.glob("*.zarr")), against="gap").notes)
    assert cs.resume(out).measures == study.measures


def test_a_metric_with_the_name_of_a_baseline_has_a_column_of_its_own(study):
    table = join_table({"run": NAMES, "loss": range(8)}, NAMES, NAMES)
    frame = replace(study, against=rank_results(NAMES, study.results, "loss", table)).to_frame()
    assert frame["given loss"].tolist() == list(range(8))
    assert frame["loss"].tolist() == [result.baselines["loss"] for result in study.results]


@pytest.mark.parametrize("kind", [dict, pd.DataFrame])
def test_a_blank_in_memory_is_an_empty_cell_among_whole_numbers(kind):
    table = join_table(kind({"run": NAMES[:2], "width": [None, 16]}), NAMES[:2], NAMES[:2])
    assert repr(table.read_entries("width")) == "[None, 16]"


def test_arguments_are_read_as_a_spreadsheet_writes_them(study, tmp_path):
    rows = ["run;width;bias;activation", "w8-ReLU-s0;8;FALSE;", "w8-ReLU-s1;0,5;true;None"]
    (tmp_path / "m.csv").write_text("\n".join(rows))
    design = design_study("nets", {"model": MODEL, **DATA}, "w8-R*", metrics=tmp_path / "m.csv")
    first, second = (own["model_args"] for own in design.list_options({"other": 1}))
    assert (first, first["bias"] is False) == ({"other": 1, "width": 8, "bias": False}, True)
    assert second == {"other": 1, "width": 0.5, "bias": True, "activation": None}


@pytest.mark.parametrize("rows", ['a,"1,024",0.5\nb,8,1.0', "a;1.024;0,5\nb;8;1,0", "a;1 024;0,5\nb;8;1,0"])
def test_a_width_with_grouped_thousands_is_a_whole_number(rows, tmp_path):
    (tmp_path / "m.csv").write_text(f"{rows[1].join(['run', 'width', 'rate'])}\n{rows}")
    columns = join_table(tmp_path / "m.csv", ["a", "b"], [tmp_path / "a", tmp_path / "b"]).read_columns()
    assert repr(columns) == "{'width': [1024, 8], 'rate': [0.5, 1.0]}"


def test_a_runs_own_gap_is_never_ignored(study):
    gaps = np.array([result.gap for result in study.results])

    def read(metric, **columns):
        return read_metric(metric, study.results, join_table({"run": NAMES, **columns}, NAMES, NAMES)).tolist()

    assert read("gap", width=range(8)) == read("gap", gap=(100 * gaps).round()) == gaps.tolist()
    assert read("loss", loss=range(8)) == list(range(8))
    with pytest.raises(cs.InputError, match="another order than their own gaps"):
        read("gap", gap=-gaps)


def test_accuracies_that_explain_the_gap_and_a_copy_are_doubted(study):
    def codes(accuracies, results=study.results):
        changed = [replace(r, accuracy=a) for r, a in zip(results, accuracies, strict=True)]
        return [doubt.code for doubt in rank_results(NAMES, changed, "gap").doubts]

    assert codes(np.linspace(0.995, 1, 8)) == []
    assert codes(np.linspace(0.6, 1, 8)) == ["accuracy_explains_gap"]
    assert codes([1] * 8, [study.results[1], *study.results[1:]]) == ["same_network"]


def test_a_measure_that_some_runs_lack_is_counted(study):
    first, *rest = study.results
    found = rank_results(NAMES, [replace(first, baselines=first.baselines | {"inverse_margin": None}), *rest], "gap")
    frame = study.to_frame()[1:]
    margin, capacity = (
        stats.kendalltau(frame[name], frame["gap"]).statistic for name in ("inverse_margin", "capacity")
    )
    assert found.measures["inverse_margin"].difference == pytest.approx(margin - capacity)
    assert str(found).endswith("1 of 8 runs have no inverse_margin, which needs targets, and an accuracy above 90%.")
    (sentence,) = rank_results(NAMES, [replace(first, baselines={}), *rest], "gap").lacking
    assert sentence.startswith("1 of 8 runs have no baselines")
