"""Says whether a plan fits the memory, the disk and a time limit, and finds options with which it would."""

import math
import os
import shlex
import shutil
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from concap_scale.errors import InputError
from concap_scale.options import Options, as_arguments
from concap_scale.planning.plan import Plan, Planner, choose_blocks
from concap_scale.settings import Request
from concap_scale.spectrum import MIN_TOL
from concap_scale.spectrum.extrapolation import CHECKED_UP_TO, FEWEST_TO_EXTRAPOLATE
from concap_scale.stages.stage3_costs import request_for
from concap_scale.store.manifest import Problem
from concap_scale.store.metadata import METADATA
from concap_scale.tables import duration, human_bytes

SAMPLE_POINTS = 8000  # evaluation points from which the capacity on all of them extrapolates well
SAMPLE_TOL = 0.01  # bits: about a tenth of the half-width of that extrapolation
HEADROOM = 0.9  # of the time and the disk, since the rates are measured anew each time, and the disk is shared
ENOUGH_POINTS = 2000  # for a useful extrapolation; rather than go below it, the job takes fewer concepts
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


def fits_memory(plan: Plan) -> bool:
    return plan.least_memory <= plan.topology.memory


def fits_device(plan: Plan) -> bool:
    return plan.least_device_memory <= (plan.budget.device_bytes or math.inf)


def _shortfalls(plan: Plan, disk: Disk) -> Iterator[str]:
    if not fits_memory(plan):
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
        """Take only `count` points, by `option`, which is `samples` or `limit`. The other of the two is taken away."""
        problem = self.plan.problem
        n_points = problem.n_points if problem.has_eval_data else min(count, problem.n_points)
        changes: Options = {"limit": None, "samples": None, option: count}
        return self.changed(changes, replace(problem, n_concepts=count, n_points=n_points))

    def with_tolerance(self, tol: float) -> "Advice":
        request = self.plan.request
        return self if tol <= request.tol else self.changed({"tol": tol}, request=replace(request, tol=tol))

    def with_lanczos(self) -> "Advice | None":
        plan = self.plan
        if plan.hungriest != "spectrum" or plan.solver == "lanczos":
            return None
        loose = self.with_tolerance(Request.tol) if plan.request.tol < MIN_TOL else self
        request = request_for(plan.problem, replace(loose.plan.request, solver="lanczos"))
        found = loose.changed({"solver": "lanczos"}, request=request)
        return found if found.plan.least_memory < 0.9 * plan.least_memory else None

    def with_more_memory(self) -> "Advice":
        """Raise the memory to what the plan needs, in two digits. That enlarges the blocks, so it may be repeated."""
        unit = 10 ** max(0, int(math.log10(self.plan.least_memory)) - 1)
        memory = math.ceil(1.03 * self.plan.least_memory / unit) * unit
        return self.changed({"memory": human_bytes(memory).replace(" ", "")}, memory=memory)

    def without_tiles(self) -> "Advice | None":
        if self.plan.route != "tiles" or self.plan.problem.kind == "matrix":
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
        """Add whatever changes it takes to fit. Those that leave the quantity as it is are tried first."""
        advice = self.until(fits_memory, Advice.with_lanczos).until(fits_memory, Advice.with_more_memory)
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
        modest = modest.until(fits_memory, Advice.with_more_memory)
        return modest if disk.holds(modest.plan) else advice.until(fits_memory, Advice.with_more_memory)

    def __str__(self) -> str:
        return shlex.join(as_arguments(self.changes))


def find_refusal(plan: Plan, out: Path) -> DoesNotFit | None:
    """Say why a plan does not fit in memory or on the disk of `out`, with options that together make it fit."""
    if not fits_device(plan):
        on_gpu = plan.budget.device_bytes or 0
        return DoesNotFit(
            f"The {plan.hungriest_on_device} stage needs {human_bytes(plan.least_device_memory)} on each GPU, and "
            f"{human_bytes(on_gpu)} may be used there. Use a larger GPU or a higher --device-memory, or --device cpu."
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
    if not fits_memory(plan) and "solver" in advice.changes:
        same_solver = start.until(fits_memory, Advice.with_more_memory)
        if disk.holds(same_solver.plan):
            sentences.append(f"The same solver needs {same_solver}.")
    if not disk.holds(plan):
        sentences.append("To keep the job as it is, give an --out on a larger file system.")
    error = DoesNotFit(" ".join(sentences))
    error.changes = advice.changes if disk.holds(advice.plan) else None
    return error


def refuse_unless_it_fits(plan: Plan, out: Path) -> None:
    error = find_refusal(plan, out)
    if error:
        raise error


def find_shortcut(plan: Plan, out: Path) -> Advice | None:
    """For a long new job, return one that judges the concepts on a sample of the points, and extrapolates."""
    problem, count = plan.problem, min(SAMPLE_POINTS, plan.problem.n_concepts // 4)
    applies = problem.n_outputs and not problem.has_eval_data and FEWEST_TO_EXTRAPOLATE <= count < problem.n_points
    if plan.seconds <= LONG_SECONDS or not applies or (out / METADATA).exists():
        return None
    advice = Advice(plan).with_points(count).with_tolerance(SAMPLE_TOL).fitted(Disk.of(out))
    return advice if advice.plan.problem.samples_its_points and not find_refusal(advice.plan, out) else None


def _descending(start: int, least: int) -> Iterator[int]:
    """Yield `start`, then round numbers that fall by a tenth or less each, down to `least`."""
    count = start
    while count > least:
        yield count
        unit = 10 ** max(0, int(math.log10(count)) - 1)
        count = int(0.95 * count) // unit * unit
    yield min(start, least)


def _cheaper_forms(advice: Advice, given: Container[str]) -> Iterator[Advice]:
    """Yield the job, and then the same quantity with less on the disk."""
    yield advice
    for option, step in (("similarity", Advice.without_tiles), ("keep_concepts", Advice.without_concepts)):
        lighter = None if option in given else step(advice)
        if lighter:
            advice = lighter
            yield advice


def _sizes(advice: Advice, given: Container[str]) -> list[int]:
    """List the numbers of evaluation points that may be tried, the largest first.

    Once concepts are given up, a few more go so that the rest keep a sample that extrapolates well.
    """
    problem = advice.plan.problem
    if "eval_points" in given or not problem.n_outputs:
        return [problem.n_points]
    least = min(ENOUGH_POINTS, max(FEWEST_TO_EXTRAPOLATE, problem.n_concepts // 4))
    if "samples" in advice.changes:
        least = max(least, min(SAMPLE_POINTS, problem.n_concepts // CHECKED_UP_TO))
    return list(_descending(problem.n_points, least))


def fit_to_time(plan: Plan, out: Path, seconds: float, given: Container[str]) -> Advice:
    """Return the most exact settings with which a job fits `seconds`, as well as the memory and the disk.

    Exactness is given up in this order: the solver's tolerance, the evaluation points, and then the concepts.
    The options that the user has `given` stay as they are, but for `limit` and `samples`, which may be lowered.
    """
    disk = Disk.of(out)

    def fitting(advice: Advice, share: float = HEADROOM) -> Advice | None:
        room = Disk(disk.folder, int(share * disk.free_bytes), disk.free_inodes)
        for form in _cheaper_forms(advice, given):
            has_room = room.holds(form.plan) and fits_memory(form.plan) and fits_device(form.plan)
            if has_room and form.plan.seconds <= share * seconds:
                return form
        return None

    start = Advice(plan)
    found = fitting(start, share=1)
    if found:
        return found
    loose = start if "tol" in given or plan.solver == "exact" else start.with_tolerance(SAMPLE_TOL)
    n = plan.problem.n_concepts
    for count in _descending(n, FEWEST_TO_EXTRAPOLATE if plan.problem.n_outputs else n):
        fewer = loose if count == n else loose.with_samples(count, "limit" if "limit" in given else "samples")
        sizes = _sizes(fewer, given)
        # Sampling has a cost of its own, so a small job may fit on all its points and on no fewer.
        if fitting(fewer) or fitting(fewer.with_points(sizes[-1])):
            return next(filter(None, (fitting(fewer.with_points(size)) for size in sizes)))
    smallest = fewer.with_points(sizes[-1]).plan
    if find_refusal(smallest, out):
        refuse_unless_it_fits(plan, out)
    raise InputError(
        f"No settings bring the job within {duration(seconds)}. As it is, it takes about {duration(plan.seconds)}, and "
        f"at its smallest {duration(smallest.seconds)}. Allow more time, or more workers."
    )
