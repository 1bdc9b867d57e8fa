"""Whether a plan fits, and if it does not, one set of options with which it would."""

import math
import os
import shlex
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from concap_scale.errors import InputError
from concap_scale.options import Options, as_arguments
from concap_scale.planning.blocks import choose_blocks
from concap_scale.planning.plan import Plan, Planner
from concap_scale.settings import Request
from concap_scale.spectrum import MIN_TOL
from concap_scale.spectrum.extrapolation import FEWEST_TO_EXTRAPOLATE
from concap_scale.store.manifest import Problem
from concap_scale.store.metadata import METADATA
from concap_scale.tables import duration, human_bytes

SAMPLE_POINTS = 8000  # evaluation points from which the capacity on all of them extrapolates well
SAMPLE_TOL = 0.01  # bits: about a tenth of the half-width of that extrapolation
LONG_SECONDS = 600
DAY_SECONDS = 86_400


@dataclass(frozen=True)
class Disk:
    """The room that is left on the file system of a run's folder."""

    folder: Path
    free_bytes: int
    free_inodes: float

    @classmethod
    def of(cls, out: Path) -> "Disk":
        folder = next(parent for parent in (out, *out.parents) if parent.exists())
        # Windows reports no inodes, and neither does a file system that makes them as it needs them.
        inodes = os.statvfs(folder) if hasattr(os, "statvfs") else None
        return cls(folder, shutil.disk_usage(folder).free, inodes.f_favail if inodes and inodes.f_files else math.inf)

    def holds(self, plan: Plan) -> bool:
        return plan.disk <= self.free_bytes and plan.files <= self.free_inodes


def in_memory(plan: Plan) -> bool:
    return plan.least_memory <= plan.topology.memory


def _shortfalls(plan: Plan, disk: Disk) -> Iterator[str]:
    if not in_memory(plan):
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


class DoesNotFit(InputError):
    """A refused plan. `changes` are the options with which the job would fit, if there are any."""

    changes: Options | None = None


@dataclass(frozen=True)
class Advice:
    """Some changes to a job's options, and the plan that they give. A run that `exists` keeps its blocks and points."""

    plan: Plan
    exists: bool = False
    changes: Options = field(default_factory=dict)

    def changed(
        self, changes: Options, problem: Problem | None = None, request: Request | None = None, memory: int = 0
    ) -> "Advice":
        plan = self.plan
        budget = replace(plan.budget, topology=replace(plan.topology, memory=memory or plan.topology.memory))
        blocks = plan.blocks if self.exists else choose_blocks(problem or plan.problem, budget)
        planner = Planner(problem or plan.problem, blocks, budget, request or plan.request, plan.rates)
        remaining = {name: stage.remaining for name, stage in plan.stages.items()}
        return Advice(planner.plan(remaining), self.exists, {**self.changes, **changes})

    def until(self, fits: Callable[[Plan], bool], step: Callable[["Advice"], "Advice | None"]) -> "Advice":
        """Repeat `step` until the plan fits, or the step has nothing more to give."""
        advice = self
        while not fits(advice.plan):
            further = step(advice)
            if further is None:
                break
            advice = further
        return advice

    def with_points(self, count: int) -> "Advice":
        problem = self.plan.problem
        if count >= problem.n_points:
            return self
        return self.changed({"eval_points": count}, replace(problem, n_points=count))

    def with_samples(self, count: int, option: str = "samples") -> "Advice":
        """`option` is `samples` or `limit`, and the other one is taken away."""
        problem = self.plan.problem
        n_points = problem.n_points if problem.has_eval_data else min(count, problem.n_points)
        changes: Options = {"limit": None, "samples": None, option: count}
        return self.changed(changes, replace(problem, n_concepts=count, n_points=n_points))

    def with_tolerance(self, tol: float) -> "Advice":
        request = self.plan.request
        return self if tol <= request.tol else self.changed({"tol": tol}, request=replace(request, tol=tol))

    def with_lanczos(self) -> "Advice | None":
        plan = self.plan
        if plan.hungriest != "spectrum" or plan.solver == "lanczos" or plan.problem.kernel == "cosine":
            return None
        loose = self.with_tolerance(Request.tol) if plan.request.tol < MIN_TOL else self
        found = loose.changed({"solver": "lanczos"}, request=replace(loose.plan.request, solver="lanczos"))
        return found if found.plan.least_memory < 0.9 * plan.least_memory else None

    def with_more_memory(self) -> "Advice":
        """Rounded up to two digits. More memory means larger blocks, so this may have to be repeated."""
        unit = 10 ** max(0, int(math.log10(self.plan.least_memory)) - 1)
        memory = math.ceil(1.03 * self.plan.least_memory / unit) * unit
        return self.changed({"memory": human_bytes(memory).replace(" ", "")}, memory=memory)

    def without_tiles(self) -> "Advice | None":
        if self.plan.similarity != "tiles" or self.plan.problem.kind == "matrix":
            return None
        return self.changed({"similarity": "implicit"}, request=replace(self.plan.request, similarity="implicit"))

    def without_concepts(self) -> "Advice | None":
        problem = self.plan.problem
        if self.exists or problem.kind != "model" or not problem.keep_concepts:
            return None
        return self.changed({"keep_concepts": False}, replace(problem, keep_concepts=False))

    def with_fewer_points(self) -> "Advice | None":
        problem = self.plan.problem
        if self.exists or not problem.n_outputs or problem.n_points <= SAMPLE_POINTS:
            return None
        return self.with_points(max(SAMPLE_POINTS, problem.n_points // 2000 * 1000))

    def with_fewer_samples(self) -> "Advice | None":
        problem = self.plan.problem
        if self.exists or not problem.n_outputs or problem.n_concepts < 2:
            return None
        return self.with_samples(problem.n_concepts // 2)

    def fitted(self, disk: Disk) -> "Advice":
        """With whatever more it takes to fit. The options that leave the quantity as it is are tried first."""
        advice = self.until(in_memory, Advice.with_lanczos).until(in_memory, Advice.with_more_memory)
        for step in (
            Advice.without_tiles,
            Advice.without_concepts,
            Advice.with_fewer_points,
            Advice.with_fewer_samples,
        ):
            advice = advice.until(disk.holds, step)
        # The job may have shrunk since its memory was raised.
        others = {name: value for name, value in advice.changes.items() if name != "memory"}
        modest = replace(advice, changes=others).changed({}, memory=self.plan.topology.memory)
        modest = modest.until(in_memory, Advice.with_more_memory)
        return modest if disk.holds(modest.plan) else advice.until(in_memory, Advice.with_more_memory)

    def __str__(self) -> str:
        return shlex.join(as_arguments(self.changes))


def refusal(plan: Plan, out: Path) -> DoesNotFit | None:
    """Why the plan does not fit in memory or on the disk of `out`, with options that together make it fit."""
    on_gpu = plan.budget.device_bytes
    if on_gpu and plan.least_device_memory > on_gpu:
        return DoesNotFit(
            f"The model needs {human_bytes(plan.least_device_memory)} on each GPU, and {human_bytes(on_gpu)} may be "
            "used there. Use a larger GPU or a higher --device-memory, or --device cpu."
        )
    disk = Disk.of(out)
    sentences = list(_shortfalls(plan, disk))
    if not sentences:
        return None
    start = Advice(plan, exists=(out / METADATA).exists())
    advice = start.fitted(disk)
    if disk.holds(advice.plan):
        sentences.append(f"It fits with {advice}, and would then take about {duration(advice.plan.seconds)}.")
        sentences += advice.plan.notes
        if advice.plan.seconds > DAY_SECONDS and plan.problem.n_outputs and not start.exists:
            sentences.append("With --within TIME, the plan finds the most exact settings that are quicker.")
    if not in_memory(plan) and "solver" in advice.changes:
        same_solver = start.until(in_memory, Advice.with_more_memory)
        if disk.holds(same_solver.plan):
            sentences.append(f"The same solver needs {same_solver}.")
    if not disk.holds(plan):
        sentences.append("To keep the job as it is, give an --out on a larger file system.")
    error = DoesNotFit(" ".join(sentences))
    error.changes = advice.changes if disk.holds(advice.plan) else None
    return error


def refuse_unless_it_fits(plan: Plan, out: Path) -> None:
    error = refusal(plan, out)
    if error:
        raise error


def shortcut(plan: Plan, out: Path) -> Advice | None:
    """For a long new job, one that fits and judges the concepts on a sample of the points, to extrapolate from."""
    problem, count = plan.problem, min(SAMPLE_POINTS, plan.problem.n_concepts // 4)
    applies = problem.n_outputs and not problem.has_eval_data and FEWEST_TO_EXTRAPOLATE <= count < problem.n_points
    if plan.seconds <= LONG_SECONDS or not applies or (out / METADATA).exists():
        return None
    advice = Advice(plan).with_points(count).with_tolerance(SAMPLE_TOL).fitted(Disk.of(out))
    return advice if advice.plan.problem.samples_its_points and not refusal(advice.plan, out) else None
