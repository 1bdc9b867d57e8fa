"""The engine of stage 3. It plans a solve, gives the solver its operator and checkpoints, and stores the answer."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypedDict, TypeVar

import numpy as np

from concap_scale import spectrum
from concap_scale.borrowed import blas_threads
from concap_scale.cluster.node import available_cores
from concap_scale.cluster.pool import Pool
from concap_scale.files import partial_name
from concap_scale.progress import OnProgress, Progress, ignore
from concap_scale.settings import Request
from concap_scale.spectrum import Estimate, Operator, Spectrum, Step, Term
from concap_scale.spectrum.estimate import OnStep, first_batch
from concap_scale.spectrum.interface import is_plain_lanczos
from concap_scale.spectrum.per_point import DENSE_UP_TO, Logarithm, exact_influence, probed_influence, shares_of_space
from concap_scale.stages.costs import Budget
from concap_scale.stages.stage2_kernels import Cosines, Embedded
from concap_scale.stages.stage2_operators import Crew, Distributed, Mixture, Tiled
from concap_scale.stages.stage2_stripes import Implicit, Stripes
from concap_scale.stages.stage2_tiles import LabelView
from concap_scale.stages.stage3_costs import SolvePlan, plan_solve
from concap_scale.stages.stage3_records import Matrix, SolverRecords, save_spectrum, stored_answer
from concap_scale.store.metadata import Damaged
from concap_scale.store.run import RunStore

ALGEBRA_THREADS = 8  # the solver's own work is bound by memory beyond this


class Limits(TypedDict):
    """The keyword arguments of an iterative solver."""

    tol: float
    seed: int
    max_passes: int
    cache_bytes: int
    on_step: OnStep


@dataclass(frozen=True)
class Engine:
    """Solves matrices, and keeps their records in `folder`: a run's `spectrum` group, or an analysis's work folder.

    `hold` makes the caller the folder's only writer, or checks that it still is, and returns the staging folder.
    It is not called while every answer is stored already.
    """

    folder: Path
    hold: Callable[[], Path]
    pool: Pool
    budget: Budget
    request: Request
    shared: tuple[Crew, SolvePlan] | None = None  # the workers that keep a run's labels for all its solves

    @contextlib.contextmanager
    def sharing_labels(self, store: RunStore) -> Iterator["Engine"]:
        """Yield an engine for the solves of one run, whose workers keep its labels from each solve to the next."""
        if not store.manifest.problem.has_labels:
            yield self
            return
        plan = plan_solve([LabelView(store)], self.budget, replace(self.request, similarity="implicit"))
        with Crew(Stripes(store, plan.allowances[0], keeps_whole=True), self.pool, self.hold()) as crew:
            yield replace(self, shared=(crew, plan))

    @property
    def labels(self) -> Crew:
        """The workers of `sharing_labels`, whose job is `Stripes`."""
        assert self.shared is not None
        return self.shared[0]

    def entropy(self, matrix: Matrix, on_step: OnStep) -> Estimate:
        """Return the entropy of a matrix, from its stored answer if there is one."""
        request, key = self.request, matrix.key(self.request)
        if known := self._known_to_its_run(matrix) or self._stored(key, keeps_steps=matrix.keeps_steps):
            return known
        solver = request.solver_for(matrix.size)
        with self._operators([matrix], on_step) as ((operator,), limits):
            if solver == "exact":
                found = self._exact(operator)
            else:
                with self._algebra_threads():
                    if solver == "randomized":
                        found = spectrum.randomized(operator, self._checkpoints(matrix), rank=request.rank, **limits)
                    else:
                        found = spectrum.lanczos(operator, self._checkpoints(matrix), **limits)
        return self._keep(key, found, keeps_steps=matrix.keeps_steps)

    def divergence(self, a: Matrix, b: Matrix, on_step: OnStep) -> Estimate:
        """Return `K((a + b) / 2) - (K(a) + K(b)) / 2`, which lies between 0 and 1 bit."""
        if a.identity == b.identity:
            return Estimate(0.0, (0.0, 0.0), converged=True)
        a, b = sorted((a, b), key=lambda matrix: matrix.identity)  # so that the order changes no digit
        key = a.key(self.request, b)
        return (self._stored(key, keeps_steps=False) or self._solve_divergence(a, b, key, on_step)).within(0.0, 1.0)

    def shares(self, matrix: Matrix, diagonal: np.ndarray, on_step: OnStep) -> np.ndarray:
        """Solve again for each row's part of the entropy, in bits. `diagonal` is that of the density matrix."""
        with self._operators([matrix], on_step) as ((operator,), limits), self._algebra_threads():
            if self.request.solver_for(matrix.size) == "exact":
                return spectrum.exact_shares(operator)
            steps = self._records(matrix.key(self.request))
            return spectrum.shares(spectrum.lanczos(operator, steps, **limits), steps, diagonal)

    def influence(
        self, matrix: Matrix, choose_rows: Callable[[np.ndarray], np.ndarray], own_key: str
    ) -> tuple[np.ndarray, np.ndarray, Logarithm]:
        """Return the rows that `choose_rows` picks by their shares, their influence, and the logarithm of the matrix.

        A Lanczos solve has left the steps that this needs. After another solver they are taken under `own_key`.
        """
        request = replace(self.request, similarity="implicit")  # Tiles would be cached beside the labels.
        with replace(self, request=request)._operators([matrix], lambda _: None) as ((operator,), _):
            if matrix.size <= DENSE_UP_TO:
                rows = np.arange(matrix.size)
                with self.lapack_threads():
                    return rows, *exact_influence(operator, rows)
            steps = self._records(matrix.key(request) if request.solver_for(matrix.size) == "lanczos" else own_key)
            with self._algebra_threads():
                space = first_batch(operator, steps, request.tol, request.seed)
                rows = choose_rows(shares_of_space(space, matrix.size))
                return rows, *probed_influence(space, matrix.size, rows)

    def _solve_divergence(self, a: Matrix, b: Matrix, key: str, on_step: OnStep) -> Estimate:
        found, solver = None, "lanczos"
        with self._operators([a, b], on_step) as (parts, limits):
            if self.request.solver_for(a.size) != "exact":
                terms = [Term(part, self._checkpoints(m), -0.5) for part, m in zip(parts, (a, b), strict=True)]
                with self._algebra_threads():
                    found = spectrum.combination([Term(Mixture(parts), self._records(key)), *terms], **limits)
            mixed = found or self._exact(Mixture(parts)).entropy
        if found is None:
            solver = "exact"
            exactly = replace(self, request=replace(self.request, solver=solver))
            first, second = (exactly.entropy(matrix, on_step) for matrix in (a, b))
            bits = mixed.bits - (first.bits + second.bits) / 2
            error = mixed.half_width + (first.half_width + second.half_width) / 2
            found = Estimate(bits, (bits - error, bits + error), converged=True)
        return self._keep(key, Spectrum(solver, a.size, found, np.empty(0), np.empty(0)), keeps_steps=False)

    def _stored(self, key: str, *, keeps_steps: bool) -> Estimate | None:
        """Return a stored answer, and delete any spent steps that a stop has left beside it."""
        records = SolverRecords(self.folder / key, self.folder)
        found = stored_answer(records, self.request)
        if found and found.converged and not keeps_steps and records.checkpoints():
            self._records(key).drop_checkpoints()
        return found

    def _records(self, key: str) -> SolverRecords:
        return SolverRecords(self.folder / key, self.hold())

    def _keep(self, key: str, found: Spectrum, *, keeps_steps: bool) -> Estimate:
        save_spectrum(self._records(key), found, self.request)
        if found.entropy.converged and not keeps_steps:
            self._records(key).drop_checkpoints()
        return found.entropy

    def _known_to_its_run(self, matrix: Matrix) -> Estimate | None:
        """For an analysis, return the capacity that a whole run has stored, if it is within the tolerance."""
        if not (matrix.identity and matrix.view.is_whole):
            return None
        with contextlib.suppress(Damaged):
            for key in ("exact", self.request.key(matrix.size)):
                stored = stored_answer(matrix.view.store.spectrum(key), self.request)
                if stored and stored.converged:
                    return stored
        return None

    def _checkpoints(self, matrix: Matrix) -> SolverRecords:
        """Return a matrix's records. An analysis starts from a copy of all the steps that its run has taken."""
        records = self._records(matrix.key(self.request))
        if matrix.identity and matrix.view.is_whole and not records.path.exists():
            source = matrix.view.store.spectrum(self.request.key(matrix.size))
            draft = SolverRecords(partial_name(self.hold()), self.hold())
            with contextlib.suppress(Damaged, FileNotFoundError):
                for name in filter(is_plain_lanczos, source.names()):
                    draft.save(name, {key: array.read() for key, array in source.arrays(name)})
                draft.path.rename(records.path)
        return records

    @contextlib.contextmanager
    def _operators(self, matrices: Sequence[Matrix], on_step: OnStep) -> Iterator[tuple[list[Operator], Limits]]:
        """Open the matrices as operators, and give the limits of a solver on them."""
        request, views = self.request, [matrix.view for matrix in matrices]
        plan, staging = plan_solve(views, self.budget, request), self.hold()

        def step(event: Step) -> None:
            self.hold()
            on_step(event)

        with contextlib.ExitStack() as stack:
            operators: list[Operator] = []
            basis_bytes = plan.basis_cache_bytes
            for matrix, route, allowance in zip(matrices, plan.routes, plan.allowances, strict=True):
                store = matrix.view.store
                operator: Distributed
                if store.manifest.problem.kind == "embeddings":
                    is_exact = request.solver_for(matrix.size) == "exact"
                    kind = Cosines if store.manifest.problem.kernel == "cosine" else Embedded
                    operator = kind(store, self.pool, allowance, staging, is_exact=is_exact)
                elif route == "tiles":
                    operator = Tiled(store, self.pool, allowance, staging)
                elif self.shared:
                    operator = Implicit(matrix.view, self.labels)
                    basis_bytes = min(basis_bytes, self.shared[1].basis_cache_bytes)
                else:
                    crew = stack.enter_context(Crew(Stripes(store, allowance), self.pool, staging))
                    operator = Implicit(matrix.view, crew)
                if plan.rounds > 1:
                    operator.take_rounds(plan.rounds, self._records(matrix.key(request)))
                operators.append(stack.enter_context(operator))
            tol, seed, max_passes = request.tol, request.seed, request.max_passes
            yield operators, Limits(tol=tol, seed=seed, max_passes=max_passes, cache_bytes=basis_bytes, on_step=step)

    @property
    def _cores(self) -> int:
        """The cores for the solver's algebra. Workers that are threads of the driver lend theirs between passes."""
        return available_cores() if self.budget.topology.processes else self.budget.topology.workers

    def _algebra_threads(self) -> contextlib.AbstractContextManager[None]:
        return spectrum.threads(min(self._cores, ALGEBRA_THREADS))

    def _exact(self, operator: Operator) -> Spectrum:
        with self.lapack_threads():
            return spectrum.exact(operator)

    def lapack_threads(self) -> contextlib.AbstractContextManager[object]:
        """Give LAPACK our cores, but never more than the caller's own limit."""
        return blas_threads(self._cores)


T = TypeVar("T")


def describe_value(found: Step | Estimate) -> str:
    return f"{found.bits:.4f} ± {found.half_width:.4f} bits"


def report_each(items: Sequence[T], stage: str, progress: OnProgress | None) -> Iterator[tuple[T, OnStep]]:
    """Report many solves as one stage. Yield each item, with a callback that shows its solver's steps."""

    def report(done: int, step: Step | None = None) -> None:
        detail = f"pass {step.passes}: {describe_value(step)}" if step else ""
        (progress or ignore)(Progress(stage, done, len(items), detail))

    for done, item in enumerate(items):
        report(done)
        yield item, functools.partial(report, done)
    report(len(items))
