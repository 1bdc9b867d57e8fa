"""Writes a SLURM job script that stops before its time limit and requeues itself, and hands it to sbatch."""

import math
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import NamedTuple

from concap_scale.errors import ConcapError, InputError, whole_number

WARNING_SECONDS = 180  # before the time limit, or half of a shorter one
SBATCH_SECONDS = 300
QUESTION_SECONDS = 30

# Options that the script must set itself, each with the flag of ours to use in its place, if there is one.
_RESERVED = {"wrap": "", "array": "", "a": "", "signal": "", "no-requeue": "", "time": "--time", "t": "--time"}
# Each of these options of the user's replaces the one of ours that means the same, or that sbatch would refuse with it.
_RIVALS = {"mem-per-cpu": "mem", "mem-per-gpu": "mem", "cpus-per-gpu": "cpus-per-task", "c": "cpus-per-task"}
_RIVALS |= dict.fromkeys(("gpus", "G", "gpus-per-node", "gpus-per-task"), "gres") | {"o": "output", "J": "job-name"}
# sbatch does not get these variables. Each asks for a rival of one of our options, and it would take or refuse both.
_RIVAL_VARIABLES = {
    f"SBATCH_{name}"
    for name in (
        "GRES",
        "GPUS",
        "GPUS_PER_NODE",
        "GPUS_PER_TASK",
        "CPUS_PER_GPU",
        "MEM_PER_CPU",
        "MEM_PER_GPU",
        "MEM_PER_NODE",
        "ARRAY_INX",
        "NO_REQUEUE",
    )
}


class JobRefused(InputError):
    """sbatch has answered, and has not queued the job."""


def _parse_time_limit(time: str) -> int:
    """Return the seconds of a time limit in one of SLURM's forms: M, M:S, H:M:S, D-H, D-H:M or D-H:M:S."""
    if match := re.fullmatch(r"(?:([0-9]+)-)?([0-9]+(?::[0-9]+){0,2})", time):
        parts = [int(part) for part in match[2].split(":")]
        units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
        seconds = 86_400 * int(match[1] or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False))
        if seconds >= 60:
            return seconds
    raise InputError(f"--time takes a minute or more, as in 90, 4:00:00 or 2-12, not {time!r}.")


def _parse_option(text: str) -> tuple[str, str | None]:
    """Return the name and value of `--name=value`, `--name value`, `-n value` or `--flag`."""
    match = re.fullmatch(r"--([a-z][a-z-]+)(?:(?:=| +)(.*))?|-([A-Za-z]) *(.+)?", text)
    if not match or not text.isprintable():
        raise InputError(f"--sbatch takes one option of sbatch on one line, as in --sbatch=--qos=long, not {text!r}.")
    name, value = (match[1], match[2]) if match[1] else (match[3], match[4])
    if name in _RESERVED:
        advice = f"Use {_RESERVED[name]}" if _RESERVED[name] else "Leave it out"
        raise InputError(f"With --sbatch={text} the job could not stop in time and requeue itself. {advice}.")
    return name, value


@dataclass(frozen=True)
class SlurmOptions:
    """What the user asks of the queue. A field that is None is left to the site's default."""

    partition: str | None = None
    account: str | None = None
    time: str | None = None
    max_requeues: int = 20
    sbatch: Sequence[str] = ()

    def __post_init__(self) -> None:
        for flag, value in (("partition", self.partition), ("account", self.account)):
            if value is not None and not (value and value.isprintable()):
                raise InputError(f"--{flag} takes a name on one line, not {value!r}.")
        object.__setattr__(self, "max_requeues", whole_number(self.max_requeues, "--max-requeues", 0))
        if self.time is not None:
            _parse_time_limit(self.time)
        for text in self.sbatch:
            _parse_option(text)

    @property
    def time_seconds(self) -> int | None:
        return None if self.time is None else _parse_time_limit(self.time)

    @property
    def warning_seconds(self) -> int:
        return WARNING_SECONDS if self.time is None else min(WARNING_SECONDS, _parse_time_limit(self.time) // 2)

    def find_partition_limit(self) -> float | None:
        """Return the seconds that every partition of the job allows, which may be infinite, or None if not known."""
        theirs = dict(map(_parse_option, self.sbatch))
        if theirs.keys() & {"clusters", "M"} or "SBATCH_CLUSTERS" in os.environ:
            return None
        named = theirs.get("partition") or theirs.get("p") or self.partition or os.environ.get("SBATCH_PARTITION")
        limits = []
        for line in (ask_slurm("sinfo", "--format=%P|%l") or "").splitlines():
            name, _, limit = line.partition("|")  # A star follows the name of the default partition.
            if name.removesuffix("*") in named.split(",") if named else name.endswith("*"):
                try:
                    limits.append(math.inf if limit == "infinite" else _parse_time_limit(limit))
                except InputError:
                    return None
        return min(limits, default=None)


class Later(NamedTuple):
    """The command of those attempts that find the file `sign` newer than the file `since`."""

    sign: Path
    since: Path
    command: Sequence[str]


@dataclass(frozen=True)
class SlurmJob:
    """One task on one node. `command` must exit with 75 when TERM stops it, and continue when it is run again."""

    name: str
    command: Sequence[str]
    folder: Path  # the job's working directory
    logs: Path
    gpus: int
    cores: int
    memory: int
    options: SlurmOptions
    attempts: Path | None = None  # Each attempt adds a line with the job's number to this file.
    later: Later | None = None

    def _merge_options(self) -> dict[str, str | None]:
        """Return our options and the user's, by name. A switch has the value None, and an empty value drops one."""
        options, logs = self.options, str(self.logs)
        # A directive cannot hold a newline, and a backslash turns off %j. Such a run logs where it was submitted.
        plain = logs.isprintable() and "\\" not in logs
        ours = {
            "job-name": "".join(c if c.isprintable() else " " for c in self.name),
            "output": f"{logs.replace('%', '%%')}/job-%j.log" if plain else "concap-%j.log",
            "open-mode": "append",
            "partition": options.partition or "",
            "account": options.account or "",
            "time": options.time or "",
            "nodes": "1",
            "ntasks": "1",
            "cpus-per-task": str(self.cores),
            "gres": f"gpu:{self.gpus}" if self.gpus else "",
            "mem": f"{math.ceil(self.memory / 2**20)}M",
            "requeue": None,
            "signal": f"B:USR1@{options.warning_seconds}",
        }
        theirs = dict(map(_parse_option, options.sbatch))
        replaced = {_RIVALS.get(name, name) for name in theirs}
        merged = {name: value for name, value in ours.items() if name not in replaced} | theirs
        return {name: value for name, value in merged.items() if value != ""}

    def arguments(self) -> list[str]:
        """Return the script's options as arguments of sbatch, since only there do they outrank SBATCH_* variables."""
        words = []
        for name, value in self._merge_options().items():
            if len(name) == 1:
                words += [f"-{name}", *filter(None, [value])]
            else:
                words.append(f"--{name}" if value is None else f"--{name}={value}")
        return words

    @property
    def log_pattern(self) -> str | None:
        """The job's output as sbatch is told it, or None if the user has left it to SLURM."""
        options = self._merge_options()
        return options.get("output") or options.get("o")

    def log(self, job_id: str) -> str | None:
        return log_path(self.log_pattern, job_id)

    def script(self) -> str:
        lines = [
            "#!/bin/bash",
            *(_format_directive(name, value) for name, value in self._merge_options().items()),
            "",
            f"cd {_quote(str(self.folder))} || exit 1",
            f"command=({' '.join(map(_quote, self.command))})",
            f"max_requeues={self.options.max_requeues}",
            f"stop_seconds={self.options.warning_seconds * 2 // 3}",
        ]
        if self.later:
            is_later = f"[[ {_quote(str(self.later.sign))} -nt {_quote(str(self.later.since))} ]]"
            lines.append(f"{is_later} && command=({' '.join(map(_quote, self.later.command))})")
        if self.attempts:
            lines.append(f'echo "$SLURM_JOB_ID" >>{_quote(str(self.attempts))}')
        return "\n".join([*lines, "", resources.files(__package__).joinpath("requeue.sh").read_text()])


def log_path(pattern: str | None, job_id: str) -> str | None:
    return pattern and re.sub("%[%j]", lambda match: "%" if match[0] == "%%" else job_id, pattern)


def _format_directive(name: str, value: str | None) -> str:
    """Return one #SBATCH line. sbatch reads these itself: it knows quotes and backslashes, and expands nothing."""
    flag, joint = (f"-{name}", " ") if len(name) == 1 else (f"--{name}", "=")
    if value is None:
        return f"#SBATCH {flag}"
    if not re.fullmatch(r"[\w@%+=:,./-]+", value, re.ASCII):
        value = '"' + re.sub(r'["\\]', r"\\\g<0>", value) + '"'
    return f"#SBATCH {flag}{joint}{value}"


def _quote(word: str) -> str:
    """Quote a word for bash on one line, since sbatch refuses a script with a carriage return before a newline."""
    if word.isprintable():
        return shlex.quote(word)
    plain = set(range(32, 127)) - set(b"'\\")
    return "$'" + "".join(chr(byte) if byte in plain else f"\\x{byte:02x}" for byte in os.fsencode(word)) + "'"


def find_sbatch() -> str:
    if (program := shutil.which("sbatch")) is None:
        raise InputError("There is no sbatch here. Submit from a login node, or see the script with --dry-run.")
    return program


def ask_slurm(program: str, *arguments: str) -> str | None:
    """Return what squeue or sinfo prints of all partitions, or None if it is not here, fails or does not answer."""
    # The user's own defaults for these programs would hide jobs and partitions.
    env = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SINFO_"))}
    command = [program, "--noheader", "--all", *arguments]
    try:
        done = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=QUESTION_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return None if done.returncode else os.fsdecode(done.stdout)


def sbatch(script: Path, arguments: Sequence[str]) -> tuple[str, str | None]:
    """Submit the script. Return the job's id, and its cluster if SLURM names one."""
    kept = f"Its script is {script}"
    try:
        done = subprocess.run(
            [find_sbatch(), "--parsable", *arguments, script],
            env={name: value for name, value in os.environ.items() if name not in _RIVAL_VARIABLES},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=SBATCH_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise ConcapError(f"sbatch did not answer. {kept}; look at `squeue` before you submit again.") from None
    # A site's wrapper may print more, and a federation appends its cluster's name.
    ids = re.findall(r"^([0-9]+)(?:;(.*))?$", done.stdout, re.MULTILINE)
    if done.returncode:
        reason = " ".join(done.stderr.split())
        raise JobRefused(f"SLURM refused the job ({reason}). {kept}; correct the options and submit again.")
    if not ids:
        raise ConcapError(f"sbatch gave no job id, but {done.stdout!r}. {kept}; look at `squeue`.")
    job_id, cluster = ids[-1]
    return job_id, cluster or None
