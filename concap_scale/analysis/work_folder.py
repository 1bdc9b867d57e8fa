"""The folder in which analyses keep their solvers' checkpoints and their answers."""

import contextlib
import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from concap_scale.cluster.pool import Pool
from concap_scale.errors import InputError
from concap_scale.files import remove_tree
from concap_scale.planning.plan import Planner
from concap_scale.runs.folders import folder_or_scratch, require_own_folder
from concap_scale.settings import split_solving
from concap_scale.spectrum import Estimate
from concap_scale.spectrum.estimate import OnStep
from concap_scale.stages.costs import Budget
from concap_scale.stages.stage3_costs import require_room
from concap_scale.stages.stage3_engine import Engine
from concap_scale.stages.stage3_records import Matrix, needs_repair
from concap_scale.store.lease import Lease, hold_folder
from concap_scale.store.metadata import Damaged, retry_mended, write_group
from concap_scale.store.run import RunStore

MARKER = {"analysis": 1}


def refuse_inside_runs(path: str | os.PathLike[str], stores: Sequence[RunStore]) -> None:
    for store in stores:
        if Path(path).expanduser().resolve().is_relative_to(store.path.resolve()):
            raise InputError(f"{path} is inside the run {store.path}, which is only read. Choose another place.")


class WorkFolder(contextlib.ExitStack):
    """The engine of an analysis. It reads `stores`, and writes only to `out` or to a scratch folder.

    Records are named by the content that they came from, so any analyses of any runs can share one folder.
    Nothing is created, and no lease is taken, until something has to be computed. If the analysis `has_out`,
    a scratch folder outlives a failure, since it can be given as that option.
    """

    def __init__(
        self,
        stores: Sequence[RunStore],
        out: str | os.PathLike[str] | None,
        options: Mapping[str, object],
        *,
        has_out: bool = True,
    ) -> None:
        super().__init__()
        request, resources = split_solving(options)
        if request.solver == "randomized":
            raise InputError("An analysis keeps no eigenvectors, so --solver is auto, exact or lanczos here.")
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(folder_or_scratch(out, resources, outlives_failure=has_out))
            refuse_inside_runs(folder, stores)
            self._path, pool = require_own_folder(folder, MARKER), stack.enter_context(Pool(resources))
            budget = Budget(pool.topology, resources.device_memory)
            self._engine = Engine(self._path, self._hold, pool, budget, request)
            plans = [Planner(store.manifest.problem, store.manifest.blocks, budget, request).plan() for store in stores]
            pool.expect(max((plan.stages["spectrum"].seconds for plan in plans), default=0))
            self.push(stack.pop_all())

    def require_room(self, *matrices: Matrix) -> None:
        require_room([matrix.view for matrix in matrices], self._engine.budget, self._engine.request)

    def entropy(self, matrix: Matrix, on_step: OnStep) -> Estimate:
        return retry_mended(lambda: self._engine.entropy(matrix, on_step), self._mend)

    def divergence(self, a: Matrix, b: Matrix, on_step: OnStep) -> Estimate:
        return retry_mended(lambda: self._engine.divergence(a, b, on_step), self._mend)

    def shares(self, matrix: Matrix, diagonal: np.ndarray, on_step: OnStep) -> np.ndarray:
        return retry_mended(lambda: self._engine.shares(matrix, diagonal, on_step), self._mend)

    @functools.cached_property
    def _held(self) -> tuple[Lease, Path]:
        return self.enter_context(hold_folder(self._path, lambda: write_group(self._path, MARKER, durable=True)))

    def _hold(self) -> Path:
        lease, staging = self._held
        lease.check()
        return staging

    def _mend(self, damage: Damaged) -> None:
        """Delete the damaged solve, if it is in this folder. Damage in a run is for its owner to repair."""
        if not damage.path.is_relative_to(self._path):
            raise needs_repair(damage) from None
        remove_tree(self._path / damage.path.relative_to(self._path).parts[0], self._hold())
