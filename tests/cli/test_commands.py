"""The command as users run it: a process, its two streams and its exit status."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

from testkit import naive

FACTORY = """
import torch

def build():
    print("building")
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Tanh(), torch.nn.Linear(16, 3))
"""


def process(folder, line, *python):
    command = [sys.executable, *python, "-m", "concap_scale", *line.split()]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=600)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a folder")
    x = np.random.default_rng(0).integers(0, 256, (200, 2, 2), np.uint8)
    (folder / "net.py").write_text(FACTORY)
    np.save(folder / "x.npy", x)
    np.save(folder / "nan.npy", np.where(np.arange(200)[:, None] == 150, np.nan, x.reshape(200, 4)))
    np.save(folder / "labels.npy", naive.smooth_labels(900, 300))
    np.save(folder / "skew.npy", np.array([[1, 0.5], [0.1, 1]]))
    np.save(folder / "indefinite.npy", np.array([[1, 0.9, -0.9], [0.9, 1, 0.9], [-0.9, 0.9, 1]]))
    return folder


def test_run_prints_one_json_object_and_status_reads_it_back(folder):
    run = process(
        folder, "run --model net.py:build --data x.npy --input-shape 4 --scale 0.0625 --shift -8 --out run --json"
    )
    assert run.returncode == 0, run.stderr
    result, scope = json.loads(run.stdout), {}
    exec(FACTORY, scope)
    x = np.load(folder / "x.npy").reshape(200, 4) / 16 - 8
    assert result["bits"] == pytest.approx(naive.capacity(naive.labels(scope["build"](), x)), abs=1e-4)
    assert (len(result["eigenvalues"]), result["solver"], result["converged"]) == (100, "exact", True)
    assert "labels: 4/4" in run.stderr

    status = process(folder, "status run", "-X", "importtime")
    assert "finished" in status.stdout
    assert f"{result['bits']:.4f} bits" in status.stdout
    assert " torch\n" not in status.stderr


def test_missing_the_tolerance_is_status_3_with_the_result_and_a_resume_reaches_it(folder):
    short = process(
        folder, "entropy --labels labels.npy --solver lanczos --max-passes 2 --out short", "-X", "importtime"
    )
    assert short.returncode == 3
    assert "tolerance not reached" in short.stdout
    assert " torch\n" not in short.stderr
    assert " numba\n" in short.stderr
    resumed = process(folder, "resume short --max-passes 40 --json")
    assert (resumed.returncode, json.loads(resumed.stdout)["solver"]) == (0, "lanczos")


def test_help_imports_nothing_heavy(folder):
    shown = process(folder, "--help", "-X", "importtime")
    assert "entropy" in shown.stdout
    assert not [name for name in ("torch", "numba", "distributed", "matplotlib") if f" {name}\n" in shown.stderr]


def test_help_groups_the_commands_by_job(concap):
    status, shown, _ = concap("--help")
    panels = {
        panel.partition(" ─")[0]: " ".join(re.findall(r"^│ (\w+) ", panel, re.MULTILINE))
        for panel in re.sub(r"\x1b\[[\d;]*m", "", shown).split("╭─ ")[1:]
    }
    assert status == 0
    assert list(panels.items()) == [
        ("Options", ""),
        ("Get started", "demo doctor"),
        ("Measure", "run entropy study layers track"),
        ("Plan and manage runs", "plan status resume verify bench submit"),
        ("Analyse finished runs", "compare sweep examples patterns report"),
        ("Reproduce the papers", "experiment weightspace"),
    ]


def test_plan_shows_each_stage_and_marks_its_times_as_a_projection(folder):
    shown = process(folder, "plan --labels labels.npy --solver lanczos --similarity tiles").stdout
    assert [line.split()[0] for line in shown.splitlines()[4:7]] == ["labels", "similarity", "spectrum"]
    assert "projection" in shown


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("run --model net.py:build --data absent.npy --out bad", "absent.npy does not exist"),
        ("run --model net.py:build --data x.npy --out bad", "--input-shape"),
        ("run --model net.py:build --data nan.npy --out bad", "NaN in row 150"),
        ("run --model net.py:build --data x.npy --input-shape four --out bad", "--input-shape takes numbers"),
        ("entropy --matrix skew.npy --out bad", "not symmetric"),
        ("entropy --matrix indefinite.npy --out bad", "not positive semi-definite"),
        ("entropy --labels labels.npy --out .", "not a run"),
        ("entropy --labels labels.npy --memory 50MB --out bad", "the budget is 50 MB"),
        ("status bad", "no run at bad"),
    ],
)
def test_bad_input_is_one_message_and_status_2(concap, folder, monkeypatch, line, cause):
    monkeypatch.chdir(folder)
    status, stdout, stderr = concap(*line.split())
    assert (status, stdout) == (2, "")
    assert "Traceback" not in stderr
    assert cause in stderr
    assert not (folder / "bad").exists()


def test_a_refused_process_shows_no_traceback(folder):
    done = process(folder, "status bad")
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)


def test_the_demo_runs_from_a_wheel_and_random_labels_need_more_concepts(tmp_path):
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-m", "build", "-wn", "-o", tmp_path, root], check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path)  # the working directory comes first on the path of `python -m`
        shipped = set(wheel.namelist())
    files = [path for path in root.glob("concap_scale/**/*") if path.is_file() and "__pycache__" not in path.parts]
    assert {path.relative_to(root).as_posix() for path in files} <= shipped
    # Compiling every kernel would take longer than the demo, so only those of one file are left for it to compile.
    for compiled in root.glob("concap_scale/**/*.nbc"):
        if ".bitplanes." not in compiled.name:
            copy = tmp_path / compiled.relative_to(root)
            copy.parent.mkdir(exist_ok=True)
            shutil.copy(compiled, copy)
    demo = process(tmp_path, "demo --json")
    true, random = json.loads(demo.stdout).values()
    assert list((tmp_path / "concap_scale").rglob("*.bitplanes.*.nbc")) or "NUMBA_CACHE_DIR" in os.environ
    assert min(true["accuracy"], random["accuracy"]) > 0.99
    assert random["interval"][0] > true["interval"][1] + 3


@pytest.mark.parametrize("command", ["", "run", "report", "weightspace storage"])
def test_help_shows_no_type_after_a_switch(concap, command):
    status, shown, _ = concap(*command.split(), "--help")
    assert (status, "--help" in shown, "<bool>" in shown) == (0, True, False)
