"""Entropies of matrices that derive from stored runs: subsets of one run, and mixtures of two."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xxhash

from concap_scale import spectrum
from concap_scale.analysis.workspace import Workspace
from concap_scale.cluster import Pool, Resources
from concap_scale.errors import ConcapError, InputError
from concap_scale.jobs import Allowance
from concap_scale.pipeline.needs import basis_block_bytes
from concap_scale.pipeline.options import refuse_leftovers, take
from concap_scale.pipeline.plan import USABLE, Planner, human_bytes
from concap_scale.pipeline.rates import assumed_rates
from concap_scale.pipeline.request import Request
from concap_scale.pipeline.scratch import folder_or_scratch
from concap_scale.pipeline.solve import algebra_threads, lapack_threads
from concap_scale.pipeline.spectra import load_spectrum
from concap_scale.similarity import Implicit, LabelView, Mixture, Tiled
from concap_scale.spectrum import WIDTH, Estimate, Operator, Step, Term, max_depth
from concap_scale.store import Damaged, Problem, RunStore

OnStep = Callable[[Step], None]
ZERO = Estimate(0.0, (0.0, 0.0), converged=True)


def _digest(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(repr(parts).encode())


@dataclass(frozen=True, eq=False)
class Matrix:
    """The similarity matrix of a run or of a part of it. Equal identities mean equal matrices."""

    view: LabelView
    identity: str

    @classmethod
    def of(cls, store: RunStore) -> "Matrix":
        """Named by the checksums that end its chunks: a manifest cannot tell every two models apart."""
        stage = "matrix" if store.manifest.problem.kind == "matrix" else "labels"
        if store.missing(stage):
            raise InputError(f"The {stage} stage of {store.path} is not finished. Run `concap resume` on it first.")
        array, checksums = store.array(stage), xxhash.xxh3_128()
        for block in range(store.layout.n_blocks(stage)):
            for index in array.chunks_in(*store.layout.region(stage, block)):
                try:
                    with array.chunk_path(index).open("rb") as file:
                        file.seek(max(0, os.fstat(file.fileno()).st_size - 4))
                        checksums.update(file.read())
                except FileNotFoundError:
                    raise _needs_repair(Damaged(array.chunk_path(index), "is missing")) from None
        return cls(LabelView(store), _digest(stage, array.spec, checksums.hexdigest()))

    def part(self, rows: np.ndarray, columns: np.ndarray) -> "Matrix":
        if (len(rows), len(columns)) == self.view.shape:
            return self
        chosen = (xxhash.xxh3_128_hexdigest(axis.astype("<i8").data) for axis in (rows, columns))
        return Matrix(LabelView(self.view.store, rows, columns), _digest(self.identity, *chosen))

    @property
    def size(self) -> int:
        return self.view.shape[0]

    @property
    def is_whole(self) -> bool:
        return self.view.rows is None


def _needs_repair(damage: Damaged) -> ConcapError:
    return ConcapError(f"{damage}. Run `concap verify --repair` on that run, then repeat this.")


class Solver(contextlib.ExitStack):
    """Reads its runs and writes only to `out`, or to a scratch folder. `options` are solver and resource flags."""

    def __init__(self, stores: Sequence[RunStore], out: str | os.PathLike[str] | None, options: dict[str, Any]) -> None:
        super().__init__()
        options = dict(options)
        self.request, resources = take(Request(), options), take(Resources(), options)
        refuse_leftovers(options)
        if self.request.solver == "randomized":
            raise InputError("An analysis keeps no eigenvectors, so --solver is auto, exact or lanczos here.")
        self._workspace = Workspace(self.enter_context(folder_or_scratch(out, resources)), stores)
        self.enter_context(self._workspace)
        self._pool = self.enter_context(Pool(resources))

    def capacity(self, matrix: Matrix, on_step: OnStep) -> Estimate:
        return self._mending(lambda: self._capacity(matrix, self.request, on_step))

    def divergence(self, a: Matrix, b: Matrix, on_step: OnStep) -> Estimate:
        """`K((a + b) / 2) - (K(a) + K(b)) / 2`, which lies between 0 and 1 bit."""
        if a.identity == b.identity:
            return ZERO
        a, b = sorted((a, b), key=lambda matrix: matrix.identity)  # so that the order changes no digit
        return self._mending(lambda: self._divergence(a, b, on_step)).within(0.0, 1.0)

    def require_room(self, *matrices: Matrix) -> None:
        """Refuse, before any work, matrices that could not be solved together within the memory budget."""
        self._budget(matrices, self.request)

    def _capacity(self, matrix: Matrix, request: Request, on_step: OnStep) -> Estimate:
        key, workspace = self._key(request, matrix), self._workspace
        if found := self._known_to_run(matrix, request) or workspace.answer(key, request):
            return found
        with self._operators([matrix], request, on_step) as ((operator,), options):
            if request.solver_for(matrix.size) == "exact":
                found = self._exact(operator)
            else:
                with algebra_threads(self._pool.topology):
                    found = spectrum.lanczos(operator, self._checkpoint(matrix, request), **options).entropy
        workspace.keep(key, found, request)
        if found.converged and not matrix.is_whole:  # a whole run's steps serve each of its divergences
            workspace.drop_steps(key)
        return found

    def _divergence(self, a: Matrix, b: Matrix, on_step: OnStep) -> Estimate:
        request, workspace = self.request, self._workspace
        key = self._key(request, a, b)
        if found := workspace.answer(key, request):
            return found
        with self._operators([a, b], request, on_step) as (parts, options):
            if request.solver_for(a.size) != "exact":
                terms = [Term(part, self._checkpoint(m, request), -0.5) for part, m in zip(parts, (a, b), strict=True)]
                with algebra_threads(self._pool.topology):
                    found = spectrum.combination([Term(Mixture(parts), workspace.records(key)), *terms], **options)
            mixed = found or self._exact(Mixture(parts))
        if found is None:
            own = [self._capacity(matrix, replace(request, solver="exact"), on_step) for matrix in (a, b)]
            bits = mixed.bits - (own[0].bits + own[1].bits) / 2
            error = mixed.half_width + (own[0].half_width + own[1].half_width) / 2
            found = Estimate(bits, (bits - error, bits + error), converged=True)
        workspace.keep(key, found, request)
        if found.converged:
            workspace.drop_steps(key)
        return found

    def _exact(self, operator: Operator) -> Estimate:
        with lapack_threads(self._pool.topology):
            return spectrum.exact(operator).entropy

    def _key(self, request: Request, *matrices: Matrix) -> str:
        return f"{_digest(*(matrix.identity for matrix in matrices))}-{request.key(matrices[0].size)}"

    def _known_to_run(self, matrix: Matrix, request: Request) -> Estimate | None:
        with contextlib.suppress(Damaged):
            for key in ("exact", request.key(matrix.size)) if matrix.is_whole else ():
                if (stored := load_spectrum(matrix.view.store, key, request)) and stored.entropy.converged:
                    return stored.entropy
        return None

    def _checkpoint(self, matrix: Matrix, request: Request) -> spectrum.Checkpoint:
        key = self._key(request, matrix)
        if matrix.is_whole:
            self._workspace.borrow(key, matrix.view.store.spectrum(request.key(matrix.size)))
        return self._workspace.records(key)

    def _mending(self, compute: Callable[[], Estimate]) -> Estimate:
        """Damage in the workspace is computed again. Damage in a run is for its owner to repair."""
        discarded: set[str] = set()
        while True:
            try:
                return compute()
            except Damaged as damage:
                if not damage.path.is_relative_to(self._workspace.path):
                    raise _needs_repair(damage) from None
                key = damage.path.relative_to(self._workspace.path).parts[0]
                if key in discarded:
                    raise ConcapError(f"{damage}, even after it was written again. Check the disk.") from None
                discarded.add(key)
                self._workspace.discard(key)

    def _route(self, matrix: Matrix) -> str:
        store, asked = matrix.view.store, self.request.similarity
        if store.manifest.problem.kind == "matrix":
            return "tiles"
        has_tiles = matrix.is_whole and not store.missing("similarity")
        if asked == "tiles" and matrix.is_whole and not has_tiles:
            raise InputError(
                f"{store.path} has no stored tiles, and an analysis adds none. Leave out --similarity, "
                "or first run `concap resume --similarity tiles` on it."
            )
        return "tiles" if has_tiles and asked != "implicit" else "implicit"

    def _budget(self, matrices: Sequence[Matrix], request: Request) -> tuple[list[Allowance], int]:
        """Each operator's allowance and the bytes of basis to keep: the planner's, less what a mixture adds."""
        topology, size, count = self._pool.topology, matrices[0].size, len(matrices)
        exact = request.solver_for(size) == "exact"
        depth = min(size, (min(max_depth(size, request.tol), request.max_passes) + 1) * WIDTH)
        # A second dense matrix; or the newest block and the coefficients of two more bases, and a second product.
        added = (count - 1) * (8 * size**2 if exact else 4 * basis_block_bytes(size) + 8 * depth**2) / USABLE
        left = replace(topology, memory=max(1, int(topology.memory - added)))
        plans = []
        for matrix in matrices:
            manifest = matrix.view.store.manifest
            problem = manifest.problem
            if problem.kind != "matrix":
                problem = Problem("labels", *matrix.view.shape, problem.n_classes)
            routed, rates = replace(request, similarity=self._route(matrix)), assumed_rates(problem, topology.device)
            plans.append(
                Planner(problem, manifest.blocks, left, routed, rates, self._pool.resources.device_memory).plan()
            )
        least = max(plan.stages["spectrum"].least_memory for plan in plans) + added
        if least > topology.memory:
            raise InputError(
                f"This analysis of {size:,} concepts needs {human_bytes(least)} of memory, and the budget is "
                f"{human_bytes(topology.memory)}. Raise --memory{' or use --solver lanczos' * exact}."
            )
        allowances = [plan.stages["spectrum"].allowance for plan in plans]
        cache = min(allowance.cache_bytes for allowance in allowances) // count
        shares = [replace(allowance, cache_bytes=cache, device_share=1 / count) for allowance in allowances]
        return shares, min(plan.basis_cache_bytes for plan in plans)

    @contextlib.contextmanager
    def _operators(
        self, matrices: Sequence[Matrix], request: Request, on_step: OnStep
    ) -> Iterator[tuple[list[Operator], dict[str, Any]]]:
        """The matrices as operators, and the keyword arguments of an iterative solver."""
        allowances, basis_bytes = self._budget(matrices, request)
        workspace = self._workspace
        workspace.hold()

        def step(event: Step) -> None:
            workspace.hold()
            on_step(event)

        with contextlib.ExitStack() as stack:
            operators: list[Any] = [
                Tiled(matrix.view.store, self._pool, allowance, workspace.staging)
                if self._route(matrix) == "tiles"
                else Implicit(matrix.view, self._pool, allowance, workspace.staging)
                for matrix, allowance in zip(matrices, allowances, strict=True)
            ]
            limits = {"tol": request.tol, "seed": request.seed, "max_passes": request.max_passes}
            yield list(map(stack.enter_context, operators)), limits | {"cache_bytes": basis_bytes, "on_step": step}
