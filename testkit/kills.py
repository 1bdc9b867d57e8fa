"""Kill runs over and over, resume them, and compare them with runs that were left alone.

A kill is set off by progress: it comes just before the n-th rename, or the n-th opening of a product's vectors,
in a stage. Every file of a run appears by a rename, so these are the moments between any two writes.
"""

import asyncio
import collections
import contextlib
import functools
import json
import logging
import os
import random
import signal
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import concap_scale as cs
from concap_scale.runs.verify import find_faults
from concap_scale.stages import open_store
from testkit import forks

MODEL = """import torch
def build():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(12, 24), torch.nn.ReLU(), torch.nn.Linear(24, 4))
"""
# For each stage in order: the kills in one run, and the most writes from one to the next at N = 1,100.
STAGES = {
    "start": (2, 12),
    "inputs": (2, 5),
    "concepts": (4, 22),
    "labels": (4, 32),
    "similarity": (4, 9),
    "spectrum": (4, 14),
    "subsets": (2, 14),
}
NAMES = list(STAGES)
# The signal, and the driver's exit status.
KINDS = {
    "driver SIGKILL": (signal.SIGKILL, -signal.SIGKILL),
    "driver SIGINT": (signal.SIGINT, 130),
    "driver SIGTERM": (signal.SIGTERM, 75),
    "worker SIGKILL": (signal.SIGKILL, None),
}


@dataclass(frozen=True)
class Case:
    route: str
    solver: str
    cluster: bool  # two worker processes, instead of threads of the driver
    keep_concepts: bool = True

    def has(self, stage):
        return {"concepts": self.keep_concepts, "similarity": self.route == "tiles"}.get(stage, True)


CASES = [Case(route, "lanczos", cluster) for route in ("tiles", "implicit") for cluster in (False, True)]
CASES += [Case("tiles", "randomized", True), Case("implicit", "randomized", False, keep_concepts=False)]


class Tripwire(logging.Handler):
    """In every process of a run: notes each block that begins, and sends the signal when its moment has come."""

    def __init__(self, cells, run, log, is_worker):
        super().__init__()
        self._cells, self._run, self._is_worker = cells, str(run), is_worker
        self._log = os.open(log, os.O_WRONLY | os.O_APPEND)
        self._counting = threading.Lock()

    def emit(self, record):
        verb, *what = record.getMessage().split()
        name = " ".join(what)
        os.write(self._log, f"{name},{_is_finished(self._run, name)}\n".encode())
        if verb == "saving":
            self._cells[NOW] = NAMES.index("subsets" if "-class" in what[0] else "spectrum")
        else:
            self._cells[NOW] = NAMES.index(what[0] if what[0] in NAMES else "inputs")

    def audit(self, event, args):
        cells = self._cells
        if event not in ("open", "os.rename") or not str(args[0]).startswith(self._run):
            return
        if event == "open":
            if not str(args[0]).endswith(".npy"):
                return
            cells[NOW] = max(cells[NOW], NAMES.index("spectrum"))
        kind = list(KINDS)[cells[KIND]]
        if cells[NOW] < cells[STAGE] or (kind.startswith("worker") and not self._is_worker):
            return
        with self._counting:
            cells[COUNTDOWN] -= 1
            if cells[COUNTDOWN] != 0:
                return
        cells[STRUCK] = cells[NOW]
        os.kill(os.getpid() if kind.startswith("worker") else cells[DRIVER], KINDS[kind][0])


NOW, STAGE, KIND, COUNTDOWN, STRUCK, DRIVER = range(6)  # the cells that a run's processes share


def _wired(cells, run, log, is_worker=False):
    tripwire, logger = Tripwire(cells, run, log, is_worker), logging.getLogger("concap_scale.store")
    logger.setLevel(logging.DEBUG)
    logger.addHandler(tripwire)
    sys.addaudithook(tripwire.audit)
    if not is_worker:
        cells[DRIVER] = os.getpid()
    return contextlib.nullcontext()


def _serve(scheduler_file, wires=None):
    """A scheduler or, with `wires`, a worker of one thread. Both listen on loopback only."""
    import dask
    from distributed import Scheduler, Worker

    from concap_scale.cluster.clients import SETTINGS

    async def serve():
        where = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_file": scheduler_file}
        own = {"nthreads": 1, "memory_limit": 0, "local_directory": Path(scheduler_file).parent}
        async with Worker(**own, **where) if wires else Scheduler(port=0, dashboard=False, **where) as server:
            await server.finished()

    if wires:
        _wired(*wires, is_worker=True)
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    with dask.config.set(SETTINGS):
        asyncio.run(serve())


def _is_finished(run, name):
    """Of a block ("labels 2") or a solver's record ("exact/result")."""
    return Path(run, f"finished/{name.replace(' ', '/c/')}" if " " in name else f"spectrum/{name}").exists()


class Ordeal(contextlib.ExitStack):
    """One run, and all that happens to it."""

    def __init__(self, case, command, folder, rng):
        super().__init__()
        self.case, self.command, self.rng, self.run = case, command, rng, folder / "killed"
        self.log, self.scheduler_file = folder / "log", str(folder / "scheduler.json")
        self.log.touch()
        self.cells = forks.CONTEXT.RawArray("l", 6)
        self.wires = (self.cells, self.run, self.log)
        self.driver, self.workers, self.kills = None, [], []
        if case.cluster:
            self._serve()
            while not Path(self.scheduler_file).exists() or not Path(self.scheduler_file).stat().st_size:
                time.sleep(0.01)
            self.workers = [self._serve(self.wires) for _ in range(2)]

    def _serve(self, wires=None):
        process = forks.start(_serve, self.scheduler_file, wires)
        self.callback(process.kill)
        return process

    def began(self):
        """Each block, and whether it was finished already."""
        return [line.split(",") for line in self.log.read_text().splitlines()]

    def _start_driver(self):
        """By either command, with another number of workers and another budget."""
        self.slots = self.rng.choice([1, 2] if self.case.cluster else [1, 2, 3])
        memory = self.rng.choice(["3GB", "8GB"] if self.case.cluster else ["1GB", "2GB", "8GB"])
        flags = ["--json", "--device", "cpu", "--workers", self.slots, "--memory", memory]
        flags += ["--scheduler", self.scheduler_file] * self.case.cluster
        resume = self.rng.random() < 0.5 and (self.run / "control" / "zarr.json").exists()
        command = ["resume", self.run] if resume else [*self.command, "--out", self.run]
        self.cells[NOW], self.earlier_lines = 0, len(self.began())
        self.driver = forks.Command(*command, *flags, around=functools.partial(_wired, *self.wires))
        self.callback(self.driver.process.kill)

    def kill(self, stage, kind, countdown):
        """False if the run finished first."""
        cells = self.cells
        cells[STAGE], cells[KIND], cells[STRUCK] = NAMES.index(stage), list(KINDS).index(kind), -1
        cells[COUNTDOWN] = countdown
        if self.driver is None:
            self._start_driver()
        ended = forks.first_to_end([self.driver.process, *self.workers])
        if ended in self.workers:
            self.workers[self.workers.index(ended)] = self._serve(self.wires)
            in_flight = int(cells[STRUCK] < NAMES.index("spectrum"))  # it has one thread, and dies inside a task
        else:
            outcome, self.driver = self.driver.wait(), None
            if outcome.status == 0:
                return False
            if outcome.status != KINDS[kind][1] or cells[STRUCK] < 0:
                raise RuntimeError(f"{self.case} ended with {outcome.status} for {kind} in {stage}: {outcome.stderr}")
            names = [name for name, _ in self.began()[self.earlier_lines :]]
            blocks = {name for name in names if " " in name}.union(names[-1:])  # records are saved one at a time
            in_flight = sum(not _is_finished(self.run, name) for name in blocks)
        self.kills.append(Kill(kind, NAMES[cells[STRUCK]], in_flight, self.slots))
        return True

    def finish(self):
        self.cells[COUNTDOWN] = 0
        if self.driver is None:
            self._start_driver()
        return _result(self.driver.wait())


@dataclass(frozen=True)
class Kill:
    kind: str
    stage: str
    in_flight: int
    slots: int


def _result(outcome):
    if outcome.status != 0:
        raise RuntimeError(f"exit status {outcome.status}: {outcome.stderr}")
    return json.loads(outcome.stdout)


def _command(case, folder, n):
    points = np.random.default_rng(0).normal(size=(n, 12)).astype(np.float32)
    np.savez(folder / "data.npz", x=points, y=(points[:, 0] > 0).astype(int))
    (folder / "model.py").write_text(MODEL)
    command = ["run", "--model", f"{folder}/model.py:build", "--data", f"{folder}/data.npz:x"]
    command += ["--targets", f"{folder}/data.npz:y", "--similarity", case.route, "--solver", case.solver]
    return [*command, "--rank", 8, "--tol", 0.003] + ["--no-keep-concepts"] * (not case.keep_concepts)


def _measure_case(case, seed, n, most):
    rng = random.Random(seed)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        command = _command(case, folder, n)
        calm = [*command, "--out", folder / "calm", "--json", "--device", "cpu", "--workers", 1]
        expected = _result(forks.Command(*calm).wait())
        with Ordeal(case, command, folder, rng) as ordeal:
            schedule = [stage for stage, (count, _) in STAGES.items() if case.has(stage) for _ in range(count)[:most]]
            for turn, stage in enumerate(schedule, seed):
                on_worker = case.cluster and stage not in ("start", "inputs") and turn % 2
                kind = "worker SIGKILL" if on_worker else rng.choice([*list(KINDS)[:3], "driver SIGKILL"])
                if not ordeal.kill(stage, kind, rng.randint(1, STAGES[stage][1] // (1 + bool(on_worker)))):
                    break
            found = ordeal.finish()
        began = [name for name, _ in ordeal.began()]
        runs = [cs.open_run(path) for path in (folder / "calm", ordeal.run)]

        def identical(array):
            return bool(np.array_equal(*(run.array(array)[:] for run in runs)))

        return ordeal.kills, {
            **vars(case),
            "kills": len(ordeal.kills),
            "blocks": len(set(began)),
            "blocks_in_flight": sum(kill.in_flight for kill in ordeal.kills),
            "blocks_run_twice": len(began) - len(set(began)),
            "finished_blocks_run_again": sum(finished == "True" for _, finished in ordeal.began()),
            "labels_identical": identical("labels"),
            "counts_identical": identical("similarity") if case.route == "tiles" else None,
            "bits_apart": max(abs(found[key] - expected[key]) for key in ("bits", "separation")),
            "faults": len(list(find_faults(open_store(ordeal.run)))),
        }


def measure(cases=CASES, n=1100, most=None, seed=0) -> dict:
    """`most` limits the kills in each stage of a run."""
    measured = [_measure_case(case, seed + k, n, most) for k, case in enumerate(cases)]
    kills, runs = [kill for found, _ in measured for kill in found], [row for _, row in measured]
    sums = ("kills", "blocks", "blocks_in_flight", "blocks_run_twice", "finished_blocks_run_again", "faults")
    return {
        "n": n,
        **{key: sum(row[key] for row in runs) for key in sums},
        "by_kind": dict(collections.Counter(kill.kind for kill in kills)),
        "by_stage": {stage: sum(kill.stage == stage for kill in kills) for stage in STAGES},
        "most_in_flight_per_worker": max(kill.in_flight / kill.slots for kill in kills),
        "labels_identical": all(row["labels_identical"] for row in runs),
        "counts_identical": all(row["counts_identical"] for row in runs if row["route"] == "tiles"),
        "bits_apart": max(row["bits_apart"] for row in runs),
        "runs": runs,
    }
