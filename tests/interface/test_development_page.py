"""The examples of docs/development.md work as that page says."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

import concap_scale as cs
from concap_scale import stages
from concap_scale.stages.costs import Need
from concap_scale.stages.jobs import Job
from concap_scale.stages.stage import Stage
from concap_scale.store.arrays import ArraySpec
from testkit.plans import plan
from tests.store.runs import FAST, faults, repair, work

PAGE = Path(__file__).parents[2] / "docs/development.md"
OPTION, STAGE = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
USING_THE_OPTION = """
import concap_scale as cs, pytest, typer
from concap_scale.cli import app
from concap_scale.settings import Inputs, settings_of
assert "crop: Cut P pixels off each edge." in cs.capacity.__doc__
assert ["--crop"] in [p.opts for p in typer.main.get_command(app).commands["run"].params]
assert Inputs.from_document(settings_of(dict(model="m.pt", data="x.npy", crop=2)).inputs.to_document()).crop == 2
for options, words in (({"crop": 0}, "1 or more"), ({"crop": 2}, "no meaning with --labels")):
    with pytest.raises(cs.InputError, match=words):
        cs.entropy(labels=[[0]], **options)
"""


def test_an_option_is_added_in_one_place(tmp_path):
    package = shutil.copytree(
        Path(cs.__file__).parent, tmp_path / "concap_scale", ignore=shutil.ignore_patterns("*.nbc")
    )
    declared = (package / "options.py").read_text()
    (package / "options.py").write_text(declared.replace(OPTION.splitlines(keepends=True)[0], OPTION))
    (tmp_path / "x.npy").touch()
    assert subprocess.run([sys.executable, "-c", USING_THE_OPTION], cwd=tmp_path).returncode == 0


def test_a_stage_is_added_in_one_place(tmp_path, monkeypatch):
    names = {"Stage": Stage, "ArraySpec": ArraySpec, "Need": Need, "Job": Job}
    exec(STAGE, names)
    listed = stages.stages_of
    for module in ("stages", "planning.plan"):
        monkeypatch.setattr(f"concap_scale.{module}.stages_of", lambda run: [*listed(run), names["RowSums"](run)])
    labels = np.random.default_rng(0).integers(0, 3, (30, 20))
    assert plan(labels=labels, **FAST).stages["row_sums"].disk == 8 * 30
    run = cs.open_run(cs.entropy(labels=labels, out=tmp_path, **FAST).path)
    np.testing.assert_array_equal(run.array("row_sums")[:], labels.sum(axis=1))
    assert ("row_sums", 1, 1) in [(stage.name, stage.done, stage.total) for stage in run.stages()]
    (tmp_path / "row_sums/c/0").write_bytes(b"cut short")
    assert faults(tmp_path) == ["row_sums/c/0"]
    with work() as done:
        repair(tmp_path)
    assert (done, faults(tmp_path)) == (["row_sums 0"], [])
