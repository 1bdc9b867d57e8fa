import csv
import io
import json
import subprocess
import sys

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image
from pytest import approx
from typer.testing import CliRunner

from concap_scale.cli.weightspace import app
from concap_scale.errors import InputError
from concap_scale.weightspace import Machine, plots, storage


def run(command):
    return CliRunner().invoke(app, command.split(), catch_exceptions=False).stdout


def run_json(command):
    return json.loads(run(f"{command} --json"), parse_constant=pytest.fail)


@pytest.mark.parametrize(
    ("kind", "expected"), [("parity", [3.751, 5.421, 3.189, 4.998]), ("committee", [2.906, 3.492, 1.730, 3.146])]
)
def test_thresholds(kind, expected):
    found = run_json(f"thresholds --machine {kind} --hidden 3")
    assert [found[f"alpha_{name}"] for name in ("d", "r", "rsb", "c")] == approx(expected, abs=1e-3)
    assert f"{found['alpha_d']:.5g}" in run(f"thresholds --machine {kind}")


def test_three_formats_tell_the_same_story():
    command = "storage --machine committee --alpha 1,5"
    rows, cells = run_json(command)["rows"], list(csv.DictReader(io.StringIO(run(f"{command} --csv"))))
    assert float(cells[0]["n_d"]) == rows[0]["n_d"] == approx(0.6619, abs=1e-4)
    assert (cells[1]["n_d"], rows[1]["n_d"]) == ("", None)
    assert cells[1]["flags"].split() == rows[1]["flags"] == ["beyond-rsb", "no-solution"]
    text = run(command)
    assert "0.66192" in text and "no-solution: no saddle point" in text


def test_a_range_includes_its_end():
    rows = run_json("learning --machine parity --alpha 0:0.3:0.1")["rows"]
    assert [row["alpha"] for row in rows] == [0, 0.1, 0.2, 0.3]


def test_large_k_prints_gamma():
    assert run_json("large-k --machine parity")["gamma"] == approx(0.6247, abs=1e-4)


@pytest.mark.parametrize(
    "command",
    [
        "storage --machine parity --alpha 0:6:1",
        "spectrum --machine parity",
        "spectrum --machine committee --alpha 5",
        "learning --machine parity --alpha 1,4",
        "experiment --machine parity --alpha 0.5 --sizes 2,4 --instances 2 --samples 1000",
    ],
)
def test_a_plot_leaves_the_json_clean(command, tmp_path):
    assert run_json(f"{command} --plot {tmp_path / 'plot.png'}")["rows"]
    with Image.open(tmp_path / "plot.png") as image:
        assert np.asarray(image.convert("L")).std() > 5


def test_the_papers_figure():
    axes = Figure().add_subplot()
    assert plots.paper_figure(ax=axes).axes == [axes]
    curves = [line.get_xydata()[np.isfinite(line.get_ydata())] for line in axes.lines]
    zeros = sorted(x for curve in curves for x, y in curve if abs(y) < 1e-5 and x > 0)
    assert zeros == approx([2.906, 3.492, 3.751, 4.80, 5.421], abs=5e-3)
    assert axes.child_axes[0].get_legend_handles_labels()[1] == ["$q_*'$", "$q_*$", "$q_1$"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("thresholds --machine committee --hidden 4", "can tie.*Use 3 or 5"),
        ("thresholds --machine committee --hidden 2", "can tie.*odd"),
        ("thresholds --machine parity --hidden 1", "from 2"),
        ("thresholds --machine committee --hidden 5001", "large-k"),
        ("thresholds --machine xor", "'parity' or 'committee'"),
        ("thresholds --machine parity --json --csv", "one of them"),
        ("thresholds --machine parity --seed -1", "seed"),
        ("storage --machine parity --alpha 1,-1", "Found -1.0 for the load"),
        ("storage --machine parity --alpha nan", "--alpha"),
        ("storage --machine parity --alpha 3:1:1", "rising"),
        ("storage --machine parity --alpha 0:1:1e-9", "up to 1,000"),
        ("storage --machine parity --plot figure.txt", ".png"),
        ("learning --machine parity --alpha -2", "load"),
        ("large-k --machine parity --alpha 0", "large loads"),
        ("spectrum --machine parity --alpha inf", "load"),
        ("spectrum --machine parity --r 1,-0.5", "order r"),
        ("experiment --machine parity --alpha -1", "load"),
        ("experiment --machine parity --sizes 2,30", "n = 30 cannot be enumerated.*are 2, 3, 4, 5, 6, 7"),
        ("experiment --machine committee --hidden 5 --sizes 4", "combine the branches"),
        ("experiment --machine parity --hidden 2 --sizes 11", "one branch's cells"),
        ("experiment --machine parity --alpha 0.5 --sizes 3", "4.5 patterns"),
        ("experiment --machine parity --alpha 9", "No size"),
        ("experiment --machine parity --sizes 2.5", "whole number"),
        ("experiment --machine parity --instances 1", "instances"),
        ("figure --out /dev/null/figure.png", "folder that is writable"),
    ],
)
def test_refusals(command, message):
    with pytest.raises(InputError, match=message):
        run(command)


@pytest.mark.parametrize("bad", ["3", None, True, float("nan")])
def test_refusals_from_python(bad):
    with pytest.raises(InputError):
        Machine("parity", bad)
    with pytest.raises(InputError):
        storage(Machine("parity"), bad)


def test_the_commands_load_no_heavy_library_until_they_run():
    code = "import sys, concap_scale.cli.weightspace; print({'scipy', 'matplotlib', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
