"""Whether a plan fits, and if it does not, one set of options with which it would."""

import math
import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from concap_scale.errors import InputError
from concap_scale.output.tables import duration, human_bytes
from concap_scale.planning.blocks import choose_blocks
from concap_scale.planning.plan import Plan, Planner
from concap_scale.settings.request import Request
from concap_scale.spectrum import MIN_TOL
from concap_scale.spectrum.extrapolation import FEWEST_POINTS
from concap_scale.store import Problem
from concap_scale.store.files import METADATA

SAMPLE_POINTS = 8000  # evaluation points from which the capacity on all of them extrapolates well
SAMPLE_TOL = 0.01  # bits: about a tenth of the half-width of that extrapolation
LONG_SECONDS = 600


@dataclass(frozen=True)
class Disk:
    """The room that is left on the file system of a run's folder."""

    folder: Path
    free_bytes: int
    free_inodes: float

    @classmethod
    def of(cls, out: Path) -> "Disk":
        folder = next(parent for parent in (out, *out.parents) if parent.exists())
        inodes = os.statvfs(folder)
        # A file system that makes inodes as it needs them reports none.
        return cls(folder, shutil.disk_usage(folder).free, inodes.f_favail if inodes.f_files else math.inf)

    def holds(self, plan: Plan) -> bool:
        return plan.disk <= self.free_bytes and plan.files <= self.free_inodes


def _in_memory(plan: Plan) -> bool:
    return plan.least_memory <= plan.topology.memory


def _shortfalls(plan: Plan, disk: Disk) -> Iterator[str]:
    if not _in_memory(plan):
        yield (
            f"The {plan.hungriest} stage needs {human_bytes(plan.least_memory)} of memory, and the budget is "
            f"{human_bytes(plan.topology.memory)}."
        )
    if plan.disk > disk.free_bytes:
        largest = sorted(plan.stages.items(), key=lambda entry: -entry[1].disk)
        shares = ", ".join(
            f"{name} {human_bytes(stage.disk)}" for name, stage in largest if stage.disk > plan.disk / 1000
        )
        yield (
            f"The run needs {human_bytes(plan.disk)} of disk, and {disk.folder} has {human_bytes(disk.free_bytes)} "
            f"free. The space goes to: {shares}."
        )
    if plan.files > disk.free_inodes:
        yield f"The run makes {plan.files:,} files and folders, and {disk.folder} has {disk.free_inodes:,} inodes free."


@dataclass(frozen=True)
class _Advice:
    """Some flags, and the plan that they give. A run that `exists` keeps its blocks and its points."""

    plan: Plan
    exists: bool
    flags: dict[str, object]

    def changed(
        self, flags: dict[str, object], problem: Problem | None = None, request: Request | None = None, memory: int = 0
    ) -> "_Advice":
        plan = self.plan
        budget = replace(plan.budget, topology=replace(plan.topology, memory=memory or plan.topology.memory))
        blocks = plan.blocks if self.exists else choose_blocks(problem or plan.problem, budget)
        planner = Planner(problem or plan.problem, blocks, budget, request or plan.request, plan.rates)
        remaining = {name: stage.remaining for name, stage in plan.stages.items()}
        return _Advice(planner.plan(remaining), self.exists, self.flags | flags)

    def until(self, fits: Callable[[Plan], bool], step: Callable[["_Advice"], "_Advice | None"]) -> "_Advice":
        """Repeat `step` until the plan fits, or the step has nothing more to give."""
        advice = self
        while not fits(advice.plan) and (further := step(advice)):
            advice = further
        return advice

    def with_lanczos(self) -> "_Advice | None":
        plan = self.plan
        if plan.hungriest != "spectrum" or plan.solver == "lanczos":
            return None
        tol = plan.request.tol if plan.request.tol >= MIN_TOL else Request.tol
        flags = {"--solver": "lanczos", **({} if tol == plan.request.tol else {"--tol": tol})}
        found = self.changed(flags, request=replace(plan.request, solver="lanczos", tol=tol))
        return found if found.plan.least_memory < 0.9 * plan.least_memory else None

    def with_more_memory(self) -> "_Advice":
        """Rounded up to two digits. More memory means larger blocks, so this may have to be repeated."""
        unit = 10 ** max(0, int(math.log10(self.plan.least_memory)) - 1)
        memory = math.ceil(1.03 * self.plan.least_memory / unit) * unit
        return self.changed({"--memory": human_bytes(memory).replace(" ", "")}, memory=memory)

    def without_tiles(self) -> "_Advice | None":
        if self.plan.similarity != "tiles" or self.plan.problem.kind == "matrix":
            return None
        return self.changed({"--similarity": "implicit"}, request=replace(self.plan.request, similarity="implicit"))

    def without_concepts(self) -> "_Advice | None":
        problem = self.plan.problem
        if self.exists or problem.kind != "model" or not problem.keep_concepts:
            return None
        return self.changed({"--no-keep-concepts": ""}, replace(problem, keep_concepts=False))

    def with_fewer_evaluation_points(self) -> "_Advice | None":
        problem = self.plan.problem
        if self.exists or not problem.n_outputs or problem.n_points <= SAMPLE_POINTS:
            return None
        count = max(SAMPLE_POINTS, problem.n_points // 2000 * 1000)
        return self.changed({"--eval-points": count}, replace(problem, n_points=count))

    def with_fewer_samples(self) -> "_Advice | None":
        problem = self.plan.problem
        if self.exists or not problem.n_outputs or problem.n_concepts < 2:
            return None
        count = problem.n_concepts // 2
        n_points = problem.n_points if problem.has_eval_data else min(count, problem.n_points)
        return self.changed({"--samples": count}, replace(problem, n_concepts=count, n_points=n_points))

    def __str__(self) -> str:
        flags = " ".join(f"{flag} {value}".strip() for flag, value in self.flags.items())
        return flags + " (and no --limit)" * ("--samples" in self.flags)


def _advice(start: _Advice, disk: Disk) -> _Advice:
    """The options that leave the quantity as it is are tried first."""
    advice = start.until(_in_memory, _Advice.with_lanczos).until(_in_memory, _Advice.with_more_memory)
    for step in (
        _Advice.without_tiles,
        _Advice.without_concepts,
        _Advice.with_fewer_evaluation_points,
        _Advice.with_fewer_samples,
    ):
        advice = advice.until(disk.holds, step)
    return advice.until(_in_memory, _Advice.with_more_memory)


def refusal(plan: Plan, out: Path) -> InputError | None:
    """Why the plan does not fit in memory or on the disk of `out`, with options that together make it fit."""
    disk = Disk.of(out)
    if not (sentences := list(_shortfalls(plan, disk))):
        return None
    start = _Advice(plan, (out / METADATA).exists(), {})
    advice = _advice(start, disk)
    if disk.holds(advice.plan):
        sentences.append(f"It fits with {advice}, and would then take about {duration(advice.plan.seconds)}.")
    if not _in_memory(plan) and "--solver" in advice.flags:
        sentences.append(f"The same solver needs {start.until(_in_memory, _Advice.with_more_memory)}.")
    if not disk.holds(plan):
        sentences.append("To keep the job as it is, give an --out on a larger file system.")
    return InputError(" ".join(sentences))


def refuse_unless_it_fits(plan: Plan, out: Path) -> None:
    if error := refusal(plan, out):
        raise error


def shortcut(plan: Plan, out: Path) -> Plan | None:
    """For a long new job, the plan of the same concepts on a sample of the points, from which it is extrapolated."""
    problem, count = plan.problem, min(SAMPLE_POINTS, plan.problem.n_concepts // 4)
    applies = problem.n_outputs and not problem.has_eval_data and FEWEST_POINTS <= count < problem.n_points
    if plan.seconds <= LONG_SECONDS or not applies or (out / METADATA).exists():
        return None
    loose = replace(plan.request, tol=max(plan.request.tol, SAMPLE_TOL))
    return _Advice(plan, False, {}).changed({}, replace(problem, n_points=count), loose).plan
