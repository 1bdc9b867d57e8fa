"""`concap submit` up to the queue, and its script under plain bash. test_slurm.py has the real queue."""

import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
from importlib import resources
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import concap_scale as cs
from concap_scale.cli import app
from concap_scale.cluster import node
from concap_scale.cluster.slurm import SlurmJob, SlurmOptions
from concap_scale.runs.run import read_status
from tests.cluster.support import ODD_NAME, wait_for

READY_JOB = Path(__file__).parents[2] / "pipelines" / "tiles-cuda.sbatch"
ODDER_NAME = f"{ODD_NAME} \\ $(touch x)\r\n#SBATCH --wrap=x \udcff é"


def submit(*arguments):
    return CliRunner().invoke(app, ["submit", *arguments], catch_exceptions=False).stdout


def directives(script):
    return [line.removeprefix("#SBATCH ") for line in script.splitlines() if line.startswith("#SBATCH")]


@pytest.fixture(autouse=True)
def ready_for_gpus(monkeypatch):
    """Makes this Python look like one with everything that GPUs need."""
    monkeypatch.setattr("concap_scale.doctor._find_torch_cuda", lambda: 13)
    monkeypatch.setattr(node, "is_installed", lambda _: True)


@pytest.fixture
def programs(tmp_path, monkeypatch):
    """Puts a shell script first on the PATH."""
    (folder := tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)

    def add(name, text):
        (folder / name).write_text(f"#!/bin/sh\n{text}\n")
        (folder / name).chmod(0o755)

    return add


def test_a_dry_run_prints_the_script_and_writes_nothing(problem, tmp_path):
    queue = ["--partition", "big gpu", "--account", "lab", "--gpus", "4", "--time", "2-12", "--sbatch=--qos=long"]
    script = submit(*problem.arguments(tmp_path / "run"), *queue, "--tol", "0.002", "--kernels", "torch", "--dry-run")
    wanted = ['--partition="big gpu"', "--account=lab", "--gres=gpu:4", "--time=2-12", "--qos=long"]
    assert {*wanted, "--signal=B:USR1@180", "--requeue"} <= set(directives(script))
    assert f"-m concap_scale resume {tmp_path / 'run'} " in script
    assert "--cpus-per-task=18" in directives(script)  # So few blocks would not keep 26 cores at work.
    memory = int(next(line[6:-1] for line in directives(script) if line.startswith("--mem=")))
    assert 4096 < memory < 32768 and f" --memory {memory << 20} " in script
    assert all(f" {flag}" in script for flag in ("--tol 0.002", "--device cuda", "--workers 4", "--kernels torch"))
    assert not list(tmp_path.iterdir())


def test_no_gpus_is_a_cpu_job(problem, tmp_path):
    script = submit(
        *problem.arguments(tmp_path / "run"),
        "--gpus",
        "0",
        "--workers",
        "3",
        "--no-context",
        "--memory",
        "50GiB",
        "--dry-run",
    )
    assert "--mem=51200M" in directives(script)
    assert " --no-context" in script
    assert "--cpus-per-task=3" in directives(script) and "gres" not in script and " --device cpu" in script


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--data", "missing.npy"], "missing.npy"),
        (["--input-shape", "2,3"], "model"),
        (["--gpus", "8", "--memory", "4GB"], "of memory, and the budget is 4 GB"),
        (["--gpus", "-1"], "--gpus"),
        (["--gpus", "0", "--device", "cuda"], "contradicts"),
        (["--gpus", "1", "--device", "cpu"], "contradicts"),
        (["--gpus", "1", "--kernels", "numba"], "contradicts --kernels numba"),
        (["--gpus", "2", "--workers", "3"], "contradicts"),
        (["--scheduler", "scheduler.json"], "starts its own workers"),
        (["--time", "4h"], "--time takes"),
        (["--time", "0:30"], "--time takes"),
        (["--max-requeues", "-1"], "--max-requeues"),
        (["--partition", "a\nb"], "on one line"),
        (["--sbatch=--qos=a\nb"], "on one line"),
        (["--sbatch=qos"], "one option of sbatch"),
        (["--sbatch=--no-requeue"], "Leave it out"),
        (["--sbatch=-t 5"], "Use --time"),
    ],
)
def test_bad_input_is_refused_before_it_queues(problem, tmp_path, programs, arguments, message):
    programs("sbatch", f"touch '{tmp_path}/queued'")
    with pytest.raises(cs.InputError, match=message):
        submit(*problem.arguments(tmp_path / "run"), *arguments)
    assert [path.name for path in tmp_path.iterdir()] == ["bin"]


def test_without_sbatch_nothing_is_written(problem, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(cs.InputError, match="There is no sbatch here"):
        submit(*problem.arguments(tmp_path / "run"))
    assert not list(tmp_path.iterdir())


def test_a_refused_job_keeps_its_run_and_can_be_submitted_again(problem, tmp_path, programs):
    run = tmp_path / "100%"
    programs("sbatch", "echo 'sbatch: error: invalid partition' >&2; exit 1")
    with pytest.raises(cs.InputError, match=r"refused the job \(sbatch: error: invalid partition\)"):
        submit(*problem.arguments(run))
    programs("sbatch", "echo 'Welcome to our site'; echo '42;cluster'")
    job = json.loads(submit(*problem.arguments(run), "--json"))
    assert (job["job_id"], job["log"]) == ("42", f"{run}/control/job-42.log")
    assert job["script"] == (run / "control" / "job.sbatch").read_text()
    assert cs.open_run(run).array("points").shape == (1024, 6)


@pytest.mark.parametrize(
    ("torch_cuda", "installed", "arguments", "message"),
    [
        (13, "cupy", ["--gpus", "4"], "needs Dask-CUDA, .* Give --gpus 1"),
        (None, "cupy dask_cuda", [], "needs a CUDA build of PyTorch, .* Give --gpus 0"),
        (None, "", [], "needs a CUDA build of PyTorch, .* Give --gpus 0"),
        (12, "", ["--kernels", "cupy"], "needs CuPy, .* Give --gpus 0 --kernels auto"),
    ],
)
def test_gpus_that_this_python_cannot_use_are_refused(
    problem, tmp_path, programs, monkeypatch, torch_cuda, installed, arguments, message
):
    programs("sbatch", "echo 1")
    monkeypatch.setattr("concap_scale.doctor._find_torch_cuda", lambda: torch_cuda)
    monkeypatch.setattr("concap_scale.doctor.find_versions", dict)
    monkeypatch.setattr(node, "is_installed", installed.split().__contains__)
    if (torch_cuda, installed) == (None, "cupy dask_cuda"):  # CuPy can use the GPU, and a light model need not.
        assert "--gres=gpu:1" in directives(submit(*problem.arguments(tmp_path / "run"), "--dry-run"))
        monkeypatch.setattr("concap_scale.stages.costs.LIGHT_MODEL_SECONDS", 0)
    with pytest.raises(cs.InputError, match=f"(?s){message}.* -m pip install"):
        submit(*problem.arguments(tmp_path / "run"), *arguments)
    with pytest.warns(cs.ConcapWarning, match=message):
        submit(*problem.arguments(tmp_path / "run"), *arguments, "--dry-run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("arguments", "minutes"),
    [([], 20), (["--partition", "long"], 31), (["--sbatch=-p long,day"], 31), (["--partition", "long,short"], 20),
     (["--partition", "other"], None), (["--time", "90"], 90)],
)  # fmt: skip
def test_the_time_is_the_plans_within_the_partitions(problem, tmp_path, programs, arguments, minutes):
    programs("sinfo", "echo 'short*|20:00'; echo 'long|infinite'; echo 'day|1-00:00:00'")
    found = directives(submit(*problem.arguments(tmp_path / "run"), "--gpus=0", *arguments, "--dry-run"))
    assert [line for line in found if line.startswith("--time")] == ([f"--time={minutes}"] if minutes else [])


def test_a_time_of_ours_never_gets_a_job_refused(problem, tmp_path, programs):
    programs("sinfo", "echo 'main*|infinite'")
    programs("sbatch", 'case "$*" in *--time=*) exit 1;; esac; echo 7')
    assert "Submitted job 7." in submit(*problem.arguments(tmp_path / "run"))
    with pytest.raises(cs.InputError, match="refused the job"):
        submit(*problem.arguments(tmp_path / "other"), "--time", "5")


def test_only_a_live_job_of_this_very_folder_keeps_another_from_queueing(problem, tmp_path, programs):
    run, arguments = tmp_path / "run", problem.arguments(tmp_path / "run")
    programs("sbatch", f"echo x >>'{tmp_path}/queued'; wc -l <'{tmp_path}/queued'")
    programs("squeue", f"echo 'PENDING|Priority|{run}/control/job.sbatch'")
    submit(*arguments)
    assert "Job 1 is in the queue already" in submit(*arguments)
    with pytest.raises(cs.InputError, match=r"other options.*`scancel 1`"):
        submit(*arguments, "--tol", "0.1")
    found = cs.open_run(run).status()
    assert (found["state"], found["job"]["reason"]) == ("queued", "Priority") and found["job"]["seconds_left"] > 0
    assert read_status(shutil.copytree(run, tmp_path / "copy"))["job"] is None
    if not node.visible_gpus():
        with pytest.raises(cs.InputError, match="Give --device cpu"):
            cs.resume(run)

    programs("squeue", "exit 1")
    assert (read_status(run)["state"], read_status(run)["job"]["state"]) == ("stopped", "UNKNOWN")
    with pytest.raises(cs.ConcapError, match="squeue did not say"):
        submit(*arguments)
    for number, answer in enumerate(["", "RUNNING|None|/another/job", f"TIMEOUT|None|{run}/control/job.sbatch"], 2):
        programs("squeue", f"echo '{answer}'")
        assert f"Submitted job {number}." in submit(*arguments)


def command_of(script):
    """The arguments of concap in an attempt that would start now."""
    header = script.partition("# SLURM sends")[0]
    shown = subprocess.run(["bash", "-c", header + 'printf "%s\\n" "${command[@]}"'], capture_output=True, text=True)
    return shown.stdout.splitlines()[3:]


def test_a_large_input_is_left_to_the_job(problem, tmp_path, programs, monkeypatch, concap):
    monkeypatch.setattr("concap_scale.submit.QUICKLY_SCANNED_VALUES", 100)
    monkeypatch.setattr("concap_scale.submit.CHECKED_VALUES_PER_SECOND", 1)
    programs("sbatch", "echo 7")
    programs("squeue", "echo PENDING")
    run, flags = tmp_path / "run", ["--gpus=0", "--workers=1", "--limit=200", "--input-shape=6", "--time=9", "--json"]
    with pytest.warns(cs.ConcapWarning, match="may end before it has saved any work"):
        script = json.loads(submit(*problem.arguments(run), *flags))["script"]
    assert [path.name for path in run.iterdir()] == ["control"]
    assert "queued\njob 7: PENDING; attempts so far: 0" in concap("status", run)[1]
    first = command_of(script)
    assert first[0] == "run" and concap(*first)[0] == 0
    later = command_of(script)
    assert later[0] == "resume" and concap(*later)[0] == 0
    assert cs.open_run(run).result.n_concepts == 200


@pytest.mark.parametrize("command", ["layers", "track", "study"])
def test_a_series_is_queued_with_its_own_flags(problem, tmp_path, programs, concap, command):
    programs("sbatch", "echo 7")
    programs("squeue", "true")
    state = runpy.run_path(problem.model.removesuffix(":build"))["build"]().state_dict()
    for step in (1, 2):
        torch.save({"net": state}, tmp_path / f"step{step}.pt")
    own = ["--layer", "0", "--layer", "1"] if command == "layers" else [f"{tmp_path}:net", "--pattern", "step*"]
    if command == "study":
        (tmp_path / "m.csv").write_text("run,score\nstep1,1\nstep2,2\n")
        own += ["--metrics", str(tmp_path / "m.csv"), "--against", "score"]
    out = tmp_path / "series"
    arguments = [command, *own, *problem.arguments(out), "--limit=50", "--csv", "--json"]
    with pytest.raises(cs.InputError, match="Give them all after it"):
        submit("--gpus=0", *arguments)
    script = json.loads(submit(*arguments, "--gpus=0"))["script"]
    assert "no longer in SLURM's queue" in concap("status", out)[1]
    status, table, said = concap(*command_of(script))
    assert (status, len(table.splitlines())) == (0, 3), said
    assert concap("status", out)[1].count("finished") == 3
    shutil.rmtree(read_status(out)["runs"][1]["run"])
    found = read_status(out)
    assert [found["state"], *(run["state"] for run in found["runs"])] == ["stopped", "finished", "not begun"]


def test_a_benchmark_is_queued_with_its_sizes_and_worker_counts(problem, tmp_path, programs, concap, monkeypatch):
    programs("sbatch", "echo 7")
    programs("squeue", "echo COMPLETED")
    monkeypatch.setattr(
        "concap_scale.benchmark.call_afresh", lambda step, *given, on_progress: step(*given, on_progress)
    )
    out = tmp_path / "bench"
    assert "--gres=gpu:4" in directives(submit("bench", "--out", str(out), "--workers=1,4", "--dry-run"))
    flags = [*problem.arguments(out), "--sizes=40,20", "--workers=1,2", "--gpus=0", "--json"]
    script = json.loads(submit("bench", *flags))["script"]
    assert "--cpus-per-task=2" in directives(script)
    assert concap(*command_of(script))[0] == 0
    found = json.loads(concap("resume", out, "--json")[1])
    assert [[row["n"] for row in found["rows"]], [row["workers"] for row in found["workers"]]] == [[20, 40], [1, 2]]
    assert read_status(out)["state"] == "finished"


@pytest.mark.parametrize(
    ("time", "seconds"), [("1", 30), ("2:30", 75), ("0:03:00", 90), ("0-0:4", 120), ("1-0", 180), (None, 180)]
)
def test_the_warning_comes_within_the_limit(time, seconds):
    assert SlurmOptions(time=time).warning_seconds == seconds


def job(command, folder, **options):
    return SlurmJob(folder.name, command, folder, folder, 1, 4, 1 << 30, SlurmOptions(**options))


def test_the_users_options_replace_ours(tmp_path):
    extra = ["--gpus=h100:1", "--mem=", "-c 6", "--exclusive", "--comment a # b"]
    found = directives(job(["true"], tmp_path, sbatch=extra).script())
    assert found[-4:] == ["--gpus=h100:1", "-c 6", "--exclusive", '--comment="a # b"']
    assert not [line for line in found if line.startswith(("--gres", "--mem", "--cpus"))]


def test_paths_and_arguments_stay_text(tmp_path):
    (folder := tmp_path / ODDER_NAME).mkdir()
    show = "import json, os, sys; print(json.dumps([os.getcwd(), *sys.argv[1:]]))"
    script = job([sys.executable, "-c", show, ODD_NAME, ODDER_NAME, ""], folder).script()
    done = subprocess.run(["bash", "-c", script], cwd=tmp_path, capture_output=True, check=True)
    assert json.loads(done.stdout) == [str(folder), ODD_NAME, ODDER_NAME, ""]
    assert "\r" not in script and not any(line.startswith("--wrap") for line in directives(script))
    assert list(tmp_path.rglob("*")) == [folder]


@pytest.mark.parametrize(
    ("on_term", "sent", "restarts", "status", "requeued"),
    [
        ("exit 75", "warning", "", 75, True),
        ("exit 75", "warning", "1", 75, True),
        ("exit 75", "warning", "2", 75, False),  # the bound
        ("-", "warning", "", 75, True),  # Python has not set its handlers yet
        ("", "warning", "", 75, True),  # it is deaf, and must be killed
        ("exit 0", "warning", "", 0, False),  # it finished just then
        ("exit 1", "warning", "", 1, False),
        ("exit 75", "cancel", "", 75, False),
        ("kill -KILL $$", "cancel", "", 137, False),  # as when memory runs out
    ],
)
def test_only_a_stop_for_the_time_limit_is_requeued(tmp_path, programs, on_term, sent, restarts, status, requeued):
    programs("scontrol", 'echo "$@" > scontrol')
    driver = ["bash", "-c", f"trap '{on_term}' TERM; touch began; while :; do sleep 0.05; done"]
    script = job(driver, tmp_path, max_requeues=2).script()
    script = script if on_term else script.replace("stop_seconds=120", "stop_seconds=0")
    env = os.environ | {"SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": restarts}
    with subprocess.Popen(["bash", "-c", script], env=env, start_new_session=True) as shell:
        wait_for((tmp_path / "began").exists)
        os.kill(shell.pid, signal.SIGUSR1) if sent == "warning" else os.killpg(shell.pid, signal.SIGTERM)
        assert shell.wait(timeout=60) == status
    assert [path.read_text() for path in tmp_path.glob("scontrol")] == ["requeue 7\n"] * requeued


def test_the_ready_job_is_the_same_script_around_concap_run(programs):
    assert READY_JOB.read_text().endswith(resources.files("concap_scale.cluster").joinpath("requeue.sh").read_text())
    programs("concap", "printf '%s\\n' \"$@\"; exit 3")
    done = subprocess.run(["bash", READY_JOB, "--out", ODD_NAME], capture_output=True, text=True)
    assert done.stdout.splitlines() == ["run", "--similarity", "tiles", "--device", "cuda", "--out", ODD_NAME]
    assert done.returncode == 3
