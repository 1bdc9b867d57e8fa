"""A real one-node SLURM that shares nothing with the machine's.

slurmctld and slurmd listen on every interface, so they get a network namespace that has only loopback. They
also get a process namespace, which takes every job with it when it ends.
"""

import contextlib
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.cluster.support import wait_for

PATH = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin", "/sbin"])
PROGRAMS = ("slurmctld", "slurmd", "sbatch", "scontrol", "munged", "unshare", "nsenter", "ip")
UNSHARE = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]

CONFIGURATION = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthType=auth/munge
# A requeued job is held until its credential has expired: 120 s by default.
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
PropagatePrioProcess=1
SelectType=select/cons_tres
SchedulerType=sched/builtin
SchedulerParameters=sched_interval=1,batch_sched_delay=0
# The node claims more than it has, so that all the jobs start at once.
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=node NodeHostname=localhost NodeAddr=127.0.0.1 CPUs=32 RealMemory=500000 Gres=gpu:8
PartitionName=main Nodes=node Default=YES State=UP
PartitionName=short Nodes=node MaxTime=10 State=UP
EnforcePartLimits=ALL
"""
# getaddrinfo counts 127.0.0.1 as no address at all, and SLURM then resolves nothing.
DAEMONS = """
ip link set lo up && ip address add 127.0.0.2/8 dev lo && ip -o address && echo && read go || exit 1
exec >daemons.log 2>&1
munged --foreground --socket=$PWD/munge.socket --key-file=$PWD/munge.key --pid-file=$PWD/munge.pid \\
    --seed-file=$PWD/munge.seed &
until [ -S munge.socket ]; do sleep 0.05; done
slurmctld -D &
slurmd -D -N node &
read stop
"""


class Slurm:
    def __init__(self, folder, pid):
        self.folder, self.enter = folder, ["nsenter", f"--net=/proc/{pid}/ns/net"]
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM", "SBATCH"))}
        self.env |= {"PATH": PATH, "SLURM_CONF": str(folder / "slurm.conf")}

    def run(self, *command, cwd=None, env=None):
        command = [*self.enter, *map(str, command)]
        return subprocess.run(command, cwd=cwd, env=self.env | (env or {}), capture_output=True, text=True, timeout=120)

    def job(self, job_id):
        return dict(re.findall(r"(\w+)=(\S*)", self.run("scontrol", "show", "job", job_id).stdout))

    def ended(self, job_id):
        """Its last state, exit status and requeues."""
        final = ("COMPLETED", "FAILED", "TIMEOUT", "CANCELLED", "NODE_FAIL")
        job = wait_for(lambda: (job := self.job(job_id))["JobState"] in final and job, seconds=180)
        return job["JobState"], int(job["ExitCode"].split(":")[0]), int(job["Restarts"])


@contextlib.contextmanager
def private_slurm():
    if missing := [name for name in PROGRAMS if not shutil.which(name, path=PATH)]:
        pytest.skip(f"needs {', '.join(missing)}: install slurmctld, slurmd, slurm-client, munge and iproute2")
    if os.geteuid():
        pytest.skip("slurmd and its namespaces need root")
    if (probe := subprocess.run([*UNSHARE, "true"], capture_output=True, text=True)).returncode:
        pytest.skip(f"cannot make the namespaces that keep SLURM on loopback: {probe.stderr.strip()}")

    with tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp") as name:  # a socket's path must be short
        (folder := Path(name)).chmod(0o711)
        for part in ("state", "spool"):
            (folder / part).mkdir()
        for index in range(8):
            (folder / f"gpu{index}").touch()
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-7]\n")
        (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder))
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))

        options = {"cwd": folder, "stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([*UNSHARE, "bash", "-c", DAEMONS], env=Slurm(folder, 0).env, **options) as holder:
            addresses = list(iter(lambda: holder.stdout.readline().strip(), ""))
            assert {line.split()[1] for line in addresses} == {"lo"}, addresses
            print("go", file=holder.stdin, flush=True)
            slurm = Slurm(folder, holder.pid)
            try:
                wait_for(lambda: "State=IDLE" in slurm.run("scontrol", "show", "node").stdout, seconds=60)
                yield slurm
            finally:
                print((folder / "daemons.log").read_text(errors="replace"))  # shown if a test fails
