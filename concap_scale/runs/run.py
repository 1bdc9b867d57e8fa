"""A stored run, for reading. It needs no model and no write access."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from concap_scale.cluster.queued import QueuedJob, find_job
from concap_scale.errors import InputError
from concap_scale.files import exists
from concap_scale.runs.control import ControlRecord, is_answered
from concap_scale.runs.load_result import load_earlier_result, load_result
from concap_scale.runs.result import Result
from concap_scale.runs.series import kind_of_series, list_runs
from concap_scale.spectrum.interface import is_step
from concap_scale.stages import find_store, open_store
from concap_scale.stages.stage import TiledStage
from concap_scale.stages.stage3_records import RESULT
from concap_scale.stages.stage3_solves import Part, SamplingError, WholeMatrix
from concap_scale.store.lease import find_driver
from concap_scale.store.metadata import Damaged, read_document


@dataclass(frozen=True)
class StageStatus:
    """How many of a stage's blocks are done, and the seconds that they took."""

    name: str
    done: int
    total: int | None  # a solver does not know its total
    seconds: float


@contextlib.contextmanager
def _pointing_to_repair() -> Iterator[None]:
    try:
        yield
    except Damaged as error:
        raise Damaged(error.path, f"{error.reason}. Run `concap verify --repair`.") from None


class Run:
    """A stored run, finished or not. `concap_scale.open_run` makes one."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._store = open_store(path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def path(self) -> Path:
        return self._store.path

    @property
    @_pointing_to_repair()
    def result(self) -> Result | None:
        """The answer to the last request that was carried through, if one has been."""
        control = ControlRecord(self._store)
        result = load_result(self._store, control.answered)
        if result is None and control.was_answered and self._store.manifest.problem.has_targets:
            return load_earlier_result(self._store, control.answered)
        return result

    @_pointing_to_repair()
    def array(self, name: str) -> Any:
        """One of the run's arrays, such as "labels" or "concepts/weights", as a read-only `zarr.Array`.

        Where plain zarr would give zeros, this does not: an unfinished array is refused, a lost chunk is an error,
        and "similarity" and "matrix" are whole, though only their upper tiles are stored.
        """
        from concap_scale.store.checked import open_checked

        store, stage = self._store, self._store.writer_of(name)
        if stage is None or name.endswith("_8bit"):
            names = (array.removesuffix("_8bit") for other in store.stages.values() for array in other.arrays())
            raise InputError(f"The run has no array {name!r}. It has: {', '.join(names)}.")
        if store.missing(stage.name):
            raise InputError(f"{name} is not finished in {self.path}; see `concap status`.")
        array = store.array(name)
        for block in range(stage.n_blocks):
            for index in array.chunks_in(*stage.region(block)):
                if not exists(array.chunk_path(index)):
                    raise InputError(f"{array.chunk_path(index)} is missing. Run `concap verify --repair`.")
        return open_checked(array, symmetric=isinstance(stage, TiledStage))

    @_pointing_to_repair()
    def stages(self) -> list[StageStatus]:
        """The progress of each stage, in running order."""
        store, control = self._store, ControlRecord(self._store)
        seconds = control.seconds
        stages = [
            StageStatus(name, len(store.finished(name)), stage.n_blocks, seconds.get(name, 0.0))
            for name, stage in store.stages.items()
            if stage.route in (None, control.route) or store.finished(name)
        ]
        records = store.spectrum(control.request.key(store.manifest.problem.n_concepts))
        answer = records.document(RESULT) if control.answered == control.request else None
        steps = sum(map(is_step, records.names()))
        done = max(1, steps) if answer else steps
        spent = sum(seconds.get(solve.timer, 0.0) for solve in (WholeMatrix, Part, SamplingError))
        return [*stages, StageStatus("spectrum", done, done if answer else None, spent)]

    def status(self) -> dict[str, Any]:
        """What `concap status --json` prints."""
        own = self._describe()
        return _with_job(own, find_job(self._store.control), [own])

    def _describe(self) -> dict[str, Any]:
        problem, control = self._store.manifest.problem, ControlRecord(self._store)
        result, stages, driver = self.result, self.stages(), find_driver(self._store.control)
        is_done = control.answered == control.request and is_answered(
            self._store, control.with_its_route(control.request)
        )
        return {
            "run": str(self.path),
            "format": self._store.manifest.format,
            "state": "running" if driver else "finished" if result and is_done else "stopped",
            "driver": driver,
            "n_concepts": problem.n_concepts,
            "n_points": problem.n_points,
            "similarity": control.route,
            "stages": [vars(stage) for stage in stages],
            **control.describe_peaks(),
            "result": None if result is None else result.to_dict(),
        }


def _count_seconds_left(job: QueuedJob, runs: Sequence[dict[str, Any]]) -> float:
    """Return the time that the job's plan gives to what the runs lack. A solver's progress is not counted."""
    planned = job.record.seconds
    unfinished = [run for run in runs if run["state"] != "finished"]
    left = sum(planned.values()) * (len(unfinished) if runs else job.record.n_runs)
    for run in unfinished:
        for stage in run["stages"]:
            if stage["total"]:
                left -= planned.get(stage["name"], 0.0) * stage["done"] / stage["total"]
    return max(0.0, left)


def _with_job(status: dict[str, Any], job: QueuedJob | None, runs: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Add the folder's last job to its status. `runs` are the statuses of its runs, as far as they are known."""
    if job is None:
        return status | {"job": None}
    state = status["state"]
    if job.is_live and not status["driver"]:
        state = "running" if job.state in ("RUNNING", "COMPLETING") else "queued"
    shown = {name: getattr(job, name) for name in ("id", "state", "reason", "attempts", "log")}
    left = _count_seconds_left(job, runs) if job.record.seconds else None
    return status | {"state": state, "job": shown | {"seconds_left": left}}


def read_status(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return the status of a run or a series, or of a submitted folder that holds neither yet."""
    folder = Path(path).expanduser().absolute()
    kind = kind_of_series(folder)
    is_series = kind not in (None, "experiment")
    if not is_series and exists(folder / "finished"):
        return Run(path).status()
    job = find_job(folder / "control")
    if not is_series and job is None:
        return Run(path).status()
    runs = []
    for run in list_runs(folder) if is_series else []:
        runs.append(Run(run)._describe() if find_store(run) else {"run": str(run), "state": "not begun", "stages": []})
    driver = find_driver(folder / "control")
    is_done = bool(runs) and all(run["state"] == "finished" for run in runs)
    if kind == "bench":  # It deletes its runs.
        is_done = read_document(folder).get("is_finished", False)
    state = "running" if driver else "finished" if is_done else "stopped"
    status = {"run": str(folder), "state": state, "driver": driver, "stages": [], "result": None, "runs": runs}
    return _with_job(status, job, runs)
