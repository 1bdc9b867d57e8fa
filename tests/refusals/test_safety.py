"""By default nothing private is given away, and no file of the user's is replaced."""

import os
import shutil
import stat
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import concap_scale as cs
from tests.refusals.support import X, Y, measure, perceptron, refused, trained


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.mark.parametrize(
    ("folder_mode", "file_mode", "run_mode"),
    [(0o755, 0o644, 0o755), (0o755, 0o640, 0o750), (0o755, 0o600, 0o700), (0o700, 0o644, 0o700)],
)
@pytest.mark.parametrize("source", ["data/x.parquet", "data"])
def test_a_run_is_no_more_readable_than_its_data(tmp_path, source, folder_mode, file_mode, run_mode):
    (tmp_path / "data").mkdir(folder_mode)
    pd.DataFrame(X).add_prefix("x").to_parquet(tmp_path / "data/x.parquet")
    (tmp_path / "data/x.parquet").chmod(file_mode)
    result = measure(trained(), tmp_path / source, tmp_path / "run")
    assert stat.S_IMODE(result.path.stat().st_mode) == run_mode


def test_private_targets_close_the_run_that_they_join(tmp_path):
    np.save(tmp_path / "y.npy", Y)
    (tmp_path / "y.npy").chmod(0o600)
    for options, mode in (({}, 0o755), ({"targets": tmp_path / "y.npy"}, 0o700)):
        assert stat.S_IMODE(measure(trained(), X, tmp_path / "run", **options).path.stat().st_mode) == mode


def test_private_data_is_not_copied_into_a_folder_that_cannot_be_closed(tmp_path, monkeypatch):
    np.save(tmp_path / "x.npy", X)
    (tmp_path / "x.npy").chmod(0o600)
    monkeypatch.setattr(type(tmp_path), "chmod", lambda *_: None)  # Some file systems take any mode, and keep none.
    assert refused(trained(), tmp_path / "x.npy", out=tmp_path / "run").codes == ("readable_copy",)
    assert list((tmp_path / "run").iterdir()) == []
    accepted = measure(trained(), tmp_path / "x.npy", tmp_path / "run", accept="readable_copy")
    assert "readable_copy" in accepted.doubt_codes


def test_a_scratch_run_is_private(tmp_path, monkeypatch):
    def interrupt(event):
        if event.stage == "labels":
            raise KeyboardInterrupt

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(KeyboardInterrupt) as stop:
        measure(trained(), progress=interrupt)
    kept = Path(stop.value.__notes__[0].split(" is in ")[1].partition(";")[0])
    assert stat.S_IMODE(kept.stat().st_mode) == 0o700
    shutil.rmtree(kept)


def test_a_report_and_a_manifest_hold_no_path_and_no_model_argument(tmp_path):
    (home := tmp_path / "secret project").mkdir()
    torch.save({"model": trained().state_dict(), "ema": perceptron().state_dict()}, home / "w.pt")
    pd.DataFrame(X).add_prefix("x").assign(kind=Y).to_csv(home / "x.csv")
    options = {"weights": home / "w.pt", "label_column": "kind", "model_args": {"token": "hunter2"}}
    with pytest.warns(cs.ConcapWarning):
        result = cs.capacity(
            lambda token: perceptron(), home / "x.csv", home / "run", accept="several_state_dicts", **options
        )
    page = cs.analysis.report(result, tmp_path / "page.html", export=tmp_path / "tables")
    shutil.rmtree(home / "run/control")
    for file in (page, *tmp_path.glob("tables/*.csv"), *home.rglob("zarr.json")):
        assert not any(word in file.read_text() for word in (tmp_path.name, "secret", "project", "hunter2")), file
    assert "x.csv" in page.read_text()


def test_only_a_report_is_replaced_by_the_default_report(tmp_path, monkeypatch, concap):
    monkeypatch.chdir(tmp_path)
    run = measure(trained(), out="run")
    for _ in range(2):
        page = cs.analysis.report(run, examples=False)
    Path("demo").mkdir()
    for command, file in ((["report", "run"], page), (["demo"], Path("demo/report.html"))):
        file.write_text("mine")
        assert concap(*command)[0] == 2 and file.read_text() == "mine"
    assert cs.analysis.report(run, "report.html", examples=False).read_text() != "mine"


def test_an_export_replaces_only_what_an_export_wrote(tmp_path):
    for seed in (0, 1):
        run = measure(perceptron(seed=seed), out=tmp_path / str(seed))
        cs.analysis.report(run, tmp_path / "page.html", examples=False, export=tmp_path / "paper")
    (tmp_path / "paper/capacity.png").write_text("mine")
    with pytest.raises(cs.InputError, match=r"capacity\.png"):
        cs.analysis.report(run, tmp_path / "page.html", examples=False, export=tmp_path / "paper")
    assert (tmp_path / "paper/capacity.png").read_text() == "mine"
