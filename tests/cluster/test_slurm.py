"""Jobs in a real SLURM. It looks at time limits every 30 s, so the first test waits that long for its warning."""

import json
import os
import shlex
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import concap_scale as cs
from concap_scale.cluster.slurm import SlurmJob, SlurmOptions, sbatch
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
    return job, cs.capacity(f"hf:{submitted}", texts, workers=1).bits


def test_submitted_runs_finish_across_a_requeue_and_offline(problem, alone, slurm, tmp_path):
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

    with ThreadPoolExecutor(1) as pool:  # A second job runs while the first waits for its time limit.
        queued = pool.submit(queue_a_hub_model, slurm, tmp_path)
        log = Path(job["log"])
        wait_for(lambda: log.exists() and "Requeue 1 of at most 20" in log.read_text())
        early = finished_blocks()

    state, status, requeues = slurm.ended(job["job_id"])
    assert (state, status) == ("COMPLETED", 0) and requeues >= 1, log.read_text()
    assert early.items() < finished_blocks().items()
    assert_same_run(cs.open_run(run).result, alone["tiles"])
    assert "Stopped. Work that is kept" in log.read_text()
    assert slurm.run("squeue", "-h", "-t", "all", "-j", job["job_id"], "-o", "%j").stdout == f"{ODD_NAME}\n"

    text_job, expected_bits = queued.result()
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


def test_the_users_flags_outrank_the_sites_variables(slurm, tmp_path, monkeypatch):
    site = {"PARTITION": "none", "ACCOUNT": "site", "TIMELIMIT": "9", "GRES": "gpu:7", "GPUS": "5", "NO_REQUEUE": "1"}
    site |= {"MEM_PER_CPU": "7", "JOB_NAME": "site", "ARRAY_INX": "1-2", "SIGNAL": "TERM@5"}
    (wrapper := tmp_path / "sbatch").write_text(
        f'#!/bin/sh\nexec {shlex.join(slurm.enter)} {shutil.which("sbatch")} "$@"'
    )
    wrapper.chmod(0o755)
    for name, value in (slurm.env | {f"SBATCH_{name}": value for name, value in site.items()}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)

    options = SlurmOptions("main", "lab", "30", sbatch=["-J mine", "--hold"])
    job = SlurmJob("run", ["true"], tmp_path, tmp_path, 2, 6, 1 << 30, options)
    (tmp_path / "job").write_text(job.script())
    found = slurm.job(sbatch(tmp_path / "job", job.arguments()))
    wanted = {"Partition": "main", "Account": "lab", "TimeLimit": "00:30:00", "JobName": "mine", "Requeue": "1"}
    assert (wanted | {"MinMemoryNode": "1G"}).items() <= found.items() and found["TresPerNode"].endswith("gpu:2")
    assert not {"TresPerJob", "ArrayJobId"} & found.keys()


def test_the_ready_job_reaches_concap(slurm, tmp_path):
    arguments = ["--model", "none.py:f", "--data", "none.npy", "--out", "run"]
    env = {"PATH": f"{Path(sys.executable).parent}:{PATH}"}
    job_id = slurm.run("sbatch", "--parsable", READY_JOB, *arguments, cwd=tmp_path, env=env).stdout.strip()
    assert slurm.ended(job_id) == ("FAILED", 2, 0)
    assert (tmp_path / f"concap-{job_id}.log").read_text().startswith("concap: ")
