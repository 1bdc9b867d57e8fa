"""Jobs in a real SLURM. It looks at time limits every 30 s, so the first test waits that long for its warning."""

import json
import os
import runpy
import shlex
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import concap_scale as cs
from concap_scale.cluster.slurm import SlurmJob, SlurmOptions, sbatch
from concap_scale.runs.run import read_status
from tests.cluster.private_slurm import PATH, private_slurm
from tests.cluster.support import NETWORK, ODD_NAME, OPTIONS, assert_same_run, wait_for
from tests.models.support import publish, sentences

READY_JOB = Path(__file__).parents[2] / "pipelines" / "tiles-cuda.sbatch"
SLOW_AT_FIRST = """
import os, time

def slow_at_first():
    def dawdle(*_):
        first_attempt = "SLURM_JOB_ID" in os.environ and "SLURM_RESTART_COUNT" not in os.environ
        if first_attempt and os.path.exists(os.environ["RUN"] + "/finished/concepts/c/1"):
            time.sleep(3)

    network = build()
    network.register_forward_pre_hook(dawdle)
    return network
"""


@pytest.fixture(scope="module")
def slurm():
    with private_slurm() as slurm:
        yield slurm


@pytest.fixture
def on_the_login_node(slurm, tmp_path, monkeypatch):
    """Lets this process reach the private SLURM, which saves starting Python for each command."""
    (folder := tmp_path / "bin").mkdir()
    for name in ("sbatch", "squeue", "sinfo"):
        (folder / name).write_text(f'#!/bin/sh\nexec {shlex.join(slurm.enter)} {shutil.which(name)} "$@"')
        (folder / name).chmod(0o755)
    for name in [name for name in os.environ if name.startswith(("SLURM", "SBATCH"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("SLURM_CONF", slurm.env["SLURM_CONF"])
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)


def follow_a_history(slurm, problem, files, concap, monkeypatch):
    """Its first attempt is slow at the second checkpoint, and is then warned as it would be at the time limit."""
    out = files[0].with_name("history")
    monkeypatch.setenv("RUN", str(out / "step2.pt.zarr"))
    command = ["submit", "track", *files, *problem.arguments(out), "--model=slow.py:slow_at_first", "--keep-concepts"]
    command += ["--gpus=0", "--workers=1", "--partition=short", "--sbatch=--hold", "--no-context", "--json"]
    status, printed, said = concap(*command)
    assert status == 0, said
    job = json.loads(printed)
    assert slurm.job(job["job_id"])["TimeLimit"] == "00:10:00"
    assert f"queued\njob {job['job_id']}: PENDING (JobHeld" in concap("status", out)[1]
    at_first = read_status(out)["job"]
    assert (at_first["attempts"], at_first["log"]) == (0, job["log"])
    assert json.loads(concap(*command)[1]) == job | {"already_queued": True}
    assert slurm.run("squeue", "-h", "--name=history", "-o", "%i").stdout.split() == [job["job_id"]]

    slurm.run("scontrol", "release", job["job_id"])
    wait_for((out / "step2.pt.zarr/finished/concepts/c/1").exists)
    found = read_status(out)
    assert (found["state"], found["job"]["state"], found["job"]["attempts"]) == ("running", "RUNNING", 1)
    assert found["runs"][0]["state"] == "finished" and 0 < found["job"]["seconds_left"] < at_first["seconds_left"]
    slurm.run("scancel", "--batch", "--signal=USR1", job["job_id"])
    wait_for(lambda: read_status(out)["job"]["state"] == "PENDING")
    assert read_status(out)["state"] == "queued"
    return out, job


def queue_a_hub_model(slurm, folder):
    """The Hub is switched off, and the name moves on to other weights while the job is held."""
    hub, texts = folder / "hub", folder / "texts.csv"
    texts.write_text("\n".join(["text", *sentences(12)]))
    submitted = publish(hub, 1)
    command = [sys.executable, "-m", "concap_scale", "submit", "--model=hf:lab/tiny", "--data", texts, "--out=text"]
    env = {"HF_HUB_CACHE": str(hub), "HF_HUB_OFFLINE": "1"}
    done = slurm.run(*command, "--gpus=0", "--workers=1", "--json", "--sbatch=--hold", cwd=folder, env=env)
    assert done.returncode == 0, done.stderr
    job = json.loads(done.stdout)
    publish(hub, 2)
    slurm.run("scontrol", "release", job["job_id"])
    return job, f"hf:{submitted}", texts


def test_submitted_runs_finish_across_a_requeue_and_offline(
    problem, alone, slurm, tmp_path, on_the_login_node, concap, monkeypatch
):
    run = tmp_path / ODD_NAME
    (tmp_path / "slow.py").write_text(NETWORK + SLOW_AT_FIRST)
    arguments = [*problem.arguments(run), "--model", "slow.py:slow_at_first", "--similarity", "tiles"]
    arguments += [f"--{name}={value}" for name, value in OPTIONS.items()]
    queue = ["--gpus", "0", "--workers", "1", "--partition", "main", "--time", "1", "--json"]
    done = slurm.run(sys.executable, "-m", "concap_scale", "submit", *arguments, *queue, cwd=tmp_path, env={"RUN": run})
    assert done.returncode == 0, done.stderr
    job = json.loads(done.stdout)

    def finished_blocks():
        return {path: path.stat().st_mtime_ns for path in run.glob("finished/*/c/*")}

    checkpoints = [tmp_path / f"step{step}.pt" for step in (1, 2)]
    for file in checkpoints:  # They are made first, since the other thread also draws from torch's generator.
        torch.save(runpy.run_path("slow.py")["build"]().state_dict(), file)
    with ThreadPoolExecutor(1) as pool:  # Two more jobs run while the first waits for its time limit.
        queued = pool.submit(queue_a_hub_model, slurm, tmp_path)
        history, history_job = follow_a_history(slurm, problem, checkpoints, concap, monkeypatch)
        log = Path(job["log"])
        wait_for(lambda: log.exists() and "Requeue 1 of at most 20" in log.read_text())
        early = finished_blocks()

    state, status, requeues = slurm.ended(job["job_id"])
    assert (state, status) == ("COMPLETED", 0) and requeues >= 1, log.read_text()
    assert early.items() < finished_blocks().items()
    assert_same_run(cs.open_run(run).result, alone["tiles"])
    assert "Stopped. Work that is kept" in log.read_text()
    assert slurm.run("squeue", "-h", "-t", "all", "-j", job["job_id"], "-o", "%j").stdout == f"{ODD_NAME}\n"

    assert read_status(run)["job"]["attempts"] == requeues + 1

    assert slurm.ended(history_job["job_id"]) == ("COMPLETED", 0, 1), Path(history_job["log"]).read_text()
    found = read_status(history)
    assert [found["state"], *map(found["job"].get, ("state", "attempts", "seconds_left"))] == [
        "finished",
        "COMPLETED",
        2,
        0,
    ]
    assert cs.analysis.open_history(history).bits == pytest.approx([alone["tiles"].bits] * 2, abs=0.02)
    for number in (job["job_id"], "999"):  # The number is now that of another job, or of none.
        (history / "control/job.attempts").write_text(number)
        assert read_status(history)["job"]["state"] == "FORGOTTEN"

    text_job, submitted, texts = queued.result()
    expected_bits = cs.capacity(submitted, texts, workers=1).bits
    assert slurm.ended(text_job["job_id"]) == ("COMPLETED", 0, 0), Path(text_job["log"]).read_text()
    assert cs.open_run(tmp_path / "text").result.bits == pytest.approx(expected_bits)


@pytest.mark.parametrize("name", [ODD_NAME, "new\r\nline \\ %j"])
def test_a_job_asks_for_its_gpus_finds_its_log_and_a_failure_is_final(slurm, tmp_path, name):
    (folder := tmp_path / name).mkdir()
    command = ["bash", "-c", "echo failing; exit 1"]
    job = SlurmJob(name, command, folder, folder, 2, 6, 1 << 30, SlurmOptions(sbatch=[f"--comment={ODD_NAME}"]))
    (folder / "job").write_text(job.script())
    job_id = slurm.run("sbatch", "--parsable", folder / "job", cwd=tmp_path).stdout.strip()
    assert slurm.ended(job_id) == ("FAILED", 1, 0)
    assert (tmp_path / job.log(job_id)).read_text() == "failing\n"
    assert slurm.job(job_id)["TresPerNode"].endswith("gpu:2")
    assert f"Comment={ODD_NAME}" in slurm.run("scontrol", "show", "job", job_id).stdout


def test_the_users_flags_outrank_the_sites_variables(slurm, tmp_path, on_the_login_node, monkeypatch):
    site = {"PARTITION": "none", "ACCOUNT": "site", "TIMELIMIT": "9", "GRES": "gpu:7", "GPUS": "5", "NO_REQUEUE": "1"}
    site |= {"MEM_PER_CPU": "7", "JOB_NAME": "site", "ARRAY_INX": "1-2", "SIGNAL": "TERM@5"}
    for name, value in site.items():
        monkeypatch.setenv(f"SBATCH_{name}", value)

    options = SlurmOptions("main", "lab", "30", sbatch=["-J mine", "--hold"])
    job = SlurmJob("run", ["true"], tmp_path, tmp_path, 2, 6, 1 << 30, options)
    (tmp_path / "job").write_text(job.script())
    found = slurm.job(sbatch(tmp_path / "job", job.arguments())[0])
    wanted = {"Partition": "main", "Account": "lab", "TimeLimit": "00:30:00", "JobName": "mine", "Requeue": "1"}
    assert (wanted | {"MinMemoryNode": "1G"}).items() <= found.items() and found["TresPerNode"].endswith("gpu:2")
    assert not {"TresPerJob", "ArrayJobId"} & found.keys()


def test_the_ready_job_reaches_concap(slurm, tmp_path):
    arguments = ["--model", "none.py:f", "--data", "none.npy", "--out", "run"]
    env = {"PATH": f"{Path(sys.executable).parent}:{PATH}"}
    job_id = slurm.run("sbatch", "--parsable", READY_JOB, *arguments, cwd=tmp_path, env=env).stdout.strip()
    assert slurm.ended(job_id) == ("FAILED", 2, 0)
    assert (tmp_path / f"concap-{job_id}.log").read_text().startswith("concap: ")
