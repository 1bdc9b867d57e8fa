"""Stage 3: the one list of the solves that a request needs.

The plan adds up their costs, the pipeline runs those that are not done, and the result is read from their answers.
"""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np

from concap_scale.progress import OnProgress, Progress, count_progress
from concap_scale.settings import EXACT_UP_TO, Request
from concap_scale.spectrum.extrapolation import FEWEST_TO_EXTRAPOLATE, PART_TOL, column_parts
from concap_scale.spectrum.interface import Estimate, Step
from concap_scale.stages.costs import Forecast, StagePlan
from concap_scale.stages.stage2_tiles import LabelView
from concap_scale.stages.stage3_classes import class_views, gathered_bytes, gathering_room, solve_classes
from concap_scale.stages.stage3_costs import (
    basis_block_bytes,
    decoding_seconds,
    expected_passes,
    fit_solver,
    project_solve,
)
from concap_scale.stages.stage3_engine import Engine, describe_value
from concap_scale.stages.stage3_records import RESULT, Matrix, SolverRecords, stored_answer, stored_entropy
from concap_scale.stages.stage3_sampling import SAMPLE, Influence, load_influence, solve_influence
from concap_scale.store.manifest import Manifest, Problem
from concap_scale.store.run import RunStore

FEWEST_FOR_CONTEXT = 16  # With fewer points, a spread or a finding can be chance.
CLASS_SECONDS = 0.0005  # of handling one small class
Shapes = Mapping[int, tuple[int, int]]  # These are the numbers of concepts and of points in each class.


def solves_of(manifest: Manifest, request: Request, classes: Shapes) -> list["Solve"]:
    """List the solves that answer a request, in running order. The whole matrix comes first."""
    problem = manifest.problem
    n, m = problem.n_concepts, problem.n_points
    solves: list[Solve] = [WholeMatrix(request, (n, m))]

    small = {c: shape for c, shape in classes.items() if manifest.has.joint_classes and shape[0] <= EXACT_UP_TO}
    if small:
        solves.append(SmallClasses(request, max(small.values()), targets=tuple(small)))
    if problem.samples_its_points and manifest.has.extrapolation and m >= FEWEST_TO_EXTRAPOLATE:
        solver = "exact" if request.solver_for(n) == "exact" else "lanczos"
        loose = replace(request, solver=solver, tol=max(request.tol, PART_TOL))
        solves += [SomePoints(loose, (n, m // 2), f"half{k}", (k, 6)) for k in range(2)]
        solves += [SomePoints(loose, (n, m // 4), f"quarter{k}", (2 + k, 6)) for k in range(4)]
    elif problem.samples_its_points and m > 1:
        solves.append(SomePoints(request, (n, m // 2), "half"))
    large = [c for c in classes if c not in small]
    solves += [LargeClass(request, classes[c], f"class{c}", (k, len(large)), target=c) for k, c in enumerate(large)]

    if why_no_context(problem, request) is None:
        is_exact = request.solver_for(n) == "exact" and n <= EXACT_UP_TO
        loose = replace(request, solver="exact" if is_exact else "lanczos", tol=PART_TOL)
        shape = n // 2, m if problem.has_eval_data else m // 2
        solves.append(SamplingError(request, (n, m), "influence"))
        solves += [HalfOfConcepts(loose, shape, f"split{side}", (side, 2)) for side in range(2)]
    return solves


def stored_solves(store: RunStore, request: Request) -> list["Solve"]:
    """List the solves of a run whose targets have been copied."""
    return solves_of(store.manifest, request, {c: view.shape for c, view in class_views(store).items()})


def why_no_context(problem: Problem, request: Request) -> str | None:
    """Say why a run has no sampling error and no halves, or return None if it has them."""
    if not problem.has_tangents:
        return f"It needs the tangents and their points, which --{problem.kind} does not give."
    if min(problem.n_concepts, problem.n_points) < FEWEST_FOR_CONTEXT:
        return f"It needs at least {FEWEST_FOR_CONTEXT} points."
    if not request.context:
        return "The run was made without it, as by --no-context. `concap resume RUN --context` adds it."
    return None


def plan_solves(manifest: Manifest, forecast: Forecast, request: Request, route: str) -> StagePlan:
    """Plan all of stage 3. The targets are not read for this, so each label is taken to be a class of one size."""
    problem = manifest.problem
    n, n_classes = problem.n_concepts, min(problem.n_concepts, problem.n_classes)
    has_classes = problem.has_targets and not problem.has_eval_data
    classes = dict.fromkeys(range(n_classes), (n // n_classes, problem.n_points // n_classes)) if has_classes else {}
    solves = Counter(solves_of(manifest, request, classes))  # Solves that cost the same are equal.
    seconds = sum(count * solve.seconds(forecast, route) for solve, count in solves.items())

    if route == "tiles" and len(solves) > 1:  # The first part has to decode the labels.
        seconds += forecast.codec_seconds / forecast.budget.topology.workers
    need, fit, _ = fit_solver(problem, manifest.blocks, forecast.budget, request, route)
    disk, files = need.disk, 10 + 25 * solves.total()
    if request.solver_for(n) != "exact":
        with_steps = sum(count for solve, count in solves.items() if solve.keeps_steps)
        files += 12 * (expected_passes(problem, request) + 4) * with_steps
        if with_steps < solves.total():  # The steps of the others are on the disk for a while.
            disk += 5 * basis_block_bytes(n)
    interval = project_solve(forecast, request, route).longest_step
    return StagePlan(**vars(fit), remaining=1.0, disk=disk, files=files, seconds=seconds, checkpoint_seconds=interval)


@dataclass(frozen=True)
class Solve(ABC):
    """One answer that a run stores under `spectrum/`.

    Attributes:
        request: What it is solved to.
        shape: Its numbers of concepts and of points.
        name: The end of its key.
        place: Its number among those that are reported together, and how many they are.
        timer: The name under which the run records its seconds.
        keeps_steps: Whether its checkpoints stay beside the answer, to serve a tighter tolerance later.
    """

    request: Request
    shape: tuple[int, int]
    name: str = field(default="", compare=False)
    place: tuple[int, int] = field(default=(0, 1), compare=False)
    timer: ClassVar[str] = "subsets"
    keeps_steps: ClassVar[bool] = False

    @abstractmethod
    def run(self, engine: Engine, store: RunStore, on_progress: OnProgress) -> None:
        """Find the answer and store it."""

    @abstractmethod
    def seconds(self, forecast: Forecast, route: str) -> float:
        """Project its time, if the whole matrix takes this route."""

    @property
    def key(self) -> str:
        return self.request.key(self.shape[0], self.name)

    def is_done(self, store: RunStore) -> bool:
        return store.spectrum(self.key).document(RESULT) is not None

    def is_final(self, store: RunStore) -> bool:
        """Say whether a done solve has no more use for its checkpoints at this tolerance."""
        return True

    def drop_spent_steps(self, store: RunStore) -> None:
        """Delete the checkpoints that a stop has left beside the answer. Call it inside `store.writing()`."""
        if not self.keeps_steps and self.is_final(store):
            SolverRecords.of(store, self.key).drop_checkpoints()


class EntropySolve(Solve):
    """The entropy of the labels, or of a part of them."""

    def is_done(self, store: RunStore) -> bool:
        return stored_answer(store.spectrum(self.key), self.request) is not None

    def is_final(self, store: RunStore) -> bool:
        found = self.answer(store)
        return found is not None and found.converged

    def answer(self, store: RunStore) -> Estimate | None:
        return stored_entropy(store.spectrum(self.key), self.request)


class WholeMatrix(EntropySolve):
    """The capacity itself."""

    timer = "spectrum"
    keeps_steps = True

    def run(self, engine: Engine, store: RunStore, on_progress: OnProgress) -> None:
        request, size = self.request, self.shape[0]
        expected = 1 if request.solver_for(size) == "exact" else request.expected_passes(size)

        def report(step: Step) -> None:
            # The error falls about as passes ** -3, which gives a guess at their number.
            guess = step.passes * (step.half_width / request.tol) ** (1 / 3) if step.passes > 2 else expected
            total = max(step.passes + 1, min(math.ceil(guess), request.max_passes))
            on_progress(Progress("spectrum", step.passes, total, describe_value(step)))

        on_progress(Progress("spectrum", 0, expected))
        found = engine.entropy(Matrix(LabelView(store)), report)
        on_progress(Progress("spectrum", max(1, found.passes), max(1, found.passes), describe_value(found)))

    def seconds(self, forecast: Forecast, route: str) -> float:
        return project_solve(forecast, self.request, route).seconds


class Part(EntropySolve):
    """Some rows and columns of the labels. They are always multiplied straight from the labels."""

    event = "subsets"

    @abstractmethod
    def view(self, store: RunStore) -> LabelView: ...

    def run(self, engine: Engine, store: RunStore, on_progress: OnProgress) -> None:
        done, total = self.place

        def report(step: Step) -> None:
            on_progress(Progress(self.event, done, total, f"pass {step.passes}: {describe_value(step)}"))

        on_progress(Progress(self.event, done, total))
        matrix = Matrix(self.view(store), self.name, keeps_steps=self.keeps_steps)
        replace(engine, request=replace(self.request, similarity="implicit")).entropy(matrix, report)
        on_progress(Progress(self.event, done + 1, total))

    def seconds(self, forecast: Forecast, route: str) -> float:
        decoding = decoding_seconds(forecast, self.request)
        return project_solve(forecast.resized(*self.shape), self.request, "implicit", decoding).seconds


class SomePoints(Part):
    """Every concept on a part of a sample of the points, from which the value on all of them is extrapolated."""

    def view(self, store: RunStore) -> LabelView:
        m = store.manifest.problem.n_points
        if self.name != "half":
            return LabelView(store, columns=column_parts(m)[self.name])
        # Which half is immaterial, as long as it ignores the order of the data and the solver's seed.
        return LabelView(store, columns=np.sort(np.argsort(np.arange(m) * (np.sqrt(5) - 1) / 2 % 1)[: m // 2]))


@dataclass(frozen=True)
class LargeClass(Part):
    """The concepts of one class, on its own points."""

    target: int = field(default=0, compare=False)
    keeps_steps = True

    def view(self, store: RunStore) -> LabelView:
        return class_views(store)[self.target]


class HalfOfConcepts(Part):
    """One of two disjoint halves of the concepts, on its own points or on all the separate ones."""

    event = "halves"
    timer = "context"

    def view(self, store: RunStore) -> LabelView:
        problem, side = store.manifest.problem, self.place[0]
        order = np.random.default_rng(0).permutation(problem.n_concepts)
        if problem.has_eval_data:
            return LabelView(store, np.sort(order[side::2]))
        evaluated = store.array("eval_indices").read()
        order = order[np.argsort(~np.isin(order, evaluated), kind="stable")]  # so that these are halved too
        rows = np.sort(order[side::2])
        return LabelView(store, rows, np.flatnonzero(np.isin(evaluated, rows)))


@dataclass(frozen=True)
class SmallClasses(Solve):
    """The classes that are solved exactly and stored together. `shape` is that of the largest."""

    targets: tuple[int, ...] = ()

    @property
    def key(self) -> str:
        return "exact-classes"

    def run(self, engine: Engine, store: RunStore, on_progress: OnProgress) -> None:
        views = class_views(store)
        bits = solve_classes(
            engine, [views[c] for c in self.targets], count_progress(on_progress, "subsets", len(self.targets))
        )
        store.spectrum(self.key).save(RESULT, {"targets": np.array(self.targets, np.int64), "bits": bits})

    def seconds(self, forecast: Forecast, route: str) -> float:
        each = project_solve(forecast.resized(*self.shape), replace(self.request, solver="exact"), "implicit").seconds
        *_, basis_bytes = fit_solver(forecast.problem, forecast.blocks, forecast.budget, self.request, "implicit")
        in_all = len(self.targets) * gathered_bytes(self.shape, forecast.problem.n_classes)
        sweeps = math.ceil(in_all / gathering_room(basis_bytes))
        gathering = forecast.codec_seconds + (sweeps - 1) * decoding_seconds(forecast, self.request)
        return gathering / forecast.budget.topology.workers + len(self.targets) * (each + CLASS_SECONDS)

    def answers(self, store: RunStore) -> dict[int, Estimate]:
        arrays = store.spectrum(self.key).load(RESULT)
        rows = zip(arrays["targets"].tolist(), arrays["bits"].tolist(), strict=True) if arrays else ()
        return {target: Estimate(bits, (low, high), converged=True) for target, (bits, low, high) in rows}


class SamplingError(Solve):
    """The influence of each point on the capacity."""

    timer = "context"

    def run(self, engine: Engine, store: RunStore, on_progress: OnProgress) -> None:
        solve_influence(engine, store, self.key, on_progress)

    def seconds(self, forecast: Forecast, route: str) -> float:
        n, m = self.shape
        # The sums of 96 vectors by class take about as long as a pass, which sums 64 and hands them back.
        sums = n * min(m, SAMPLE) * forecast.rates.implicit
        return (decoding_seconds(forecast, self.request) + sums) / forecast.budget.topology.workers

    def answer(self, store: RunStore) -> Influence | None:
        return load_influence(store.spectrum(self.key))


def stored_influence(store: RunStore) -> Influence | None:
    """Return the influences from any solve of the run."""
    keys = [key for key in store.spectrum_keys() if key.endswith("-influence")]
    return next(filter(None, (load_influence(store.spectrum(key)) for key in keys)), None)
