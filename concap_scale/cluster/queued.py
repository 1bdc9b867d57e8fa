"""The record that a folder keeps of its last SLURM job, and what SLURM says of that job now."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

from concap_scale.cluster.slurm import ask_slurm, log_path
from concap_scale.files import exists, write_file
from concap_scale.settings import from_known

# These are files in a folder's `control/`.
SCRIPT, RECORD, ATTEMPTS = "job.sbatch", "job.json", "job.attempts"
# These two states are ours: SLURM does not list the job, or it could not be asked.
FORGOTTEN, UNKNOWN = "FORGOTTEN", "UNKNOWN"
ENDED = (
    "COMPLETED",
    "FAILED",
    "CANCELLED",
    "TIMEOUT",
    "OUT_OF_MEMORY",
    "NODE_FAIL",
    "BOOT_FAIL",
    "DEADLINE",
    "PREEMPTED",
)


@dataclass(frozen=True)
class JobRecord:
    """What `submit` knew of a job when it queued it."""

    id: str
    cluster: str | None
    script: str  # Its path tells the job from a later one with its number, and the folder from a copy.
    log: str | None  # This is a pattern of sbatch.
    asked: dict[str, str]  # These are the options of the call.
    n_runs: int
    seconds: dict[str, float]  # The plan gives these to the whole of each stage of one run.

    def write(self, control: Path) -> None:
        write_file(control / RECORD, json.dumps(asdict(self), indent=1).encode(), durable=True)


@dataclass(frozen=True)
class QueuedJob:
    """A folder's last job. `attempts` counts the times that it has started."""

    id: str
    state: str
    reason: str | None
    attempts: int
    log: str | None
    record: JobRecord

    @property
    def is_live(self) -> bool:
        return self.state not in (*ENDED, FORGOTTEN, UNKNOWN)


def _is_same_file(path: str, other: Path) -> bool:
    return os.path.realpath(path) == os.path.realpath(other)


def _ask_state(job_id: str, record: JobRecord) -> tuple[str, str | None]:
    """Return the job's state, and SLURM's reason for it if there is one."""
    # For a single number that it has forgotten, squeue fails as it does when SLURM is down. For a list it does not.
    arguments = ["--states=all", f"--jobs={job_id},{job_id}", "--format=%T|%r|%o"]
    if record.cluster:
        arguments.append(f"--clusters={record.cluster}")
    answer = ask_slurm("squeue", *arguments)
    if answer is None:
        return UNKNOWN, None
    state, _, rest = answer.removeprefix(f"CLUSTER: {record.cluster}\n").removesuffix("\n").partition("|")
    reason, _, script = rest.partition("|")
    if not state or (script and not _is_same_file(script, Path(record.script))):
        return FORGOTTEN, None
    return state, None if reason in ("", "None") else reason


def find_job(control: Path) -> QueuedJob | None:
    """Return the last job of the folder that holds `control`. A copied or moved folder has none."""
    try:
        record = from_known(JobRecord, json.loads((control / RECORD).read_bytes()))
    except (OSError, ValueError, TypeError, AttributeError):  # There is no record, or it is damaged.
        return None
    if not _is_same_file(record.script, control / SCRIPT):
        return None
    started = (control / ATTEMPTS).read_text(errors="replace").split() if exists(control / ATTEMPTS) else []
    job_id = started[-1] if started else record.id  # The user may have given the script to sbatch again.
    return QueuedJob(job_id, *_ask_state(job_id, record), started.count(job_id), log_path(record.log, job_id), record)
