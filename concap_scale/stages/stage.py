"""The record of one stage: what it reads and writes, what it costs, and the job that does its work."""

import math
from abc import abstractmethod
from typing import TYPE_CHECKING

import numpy as np

from concap_scale.kernels import Costs
from concap_scale.stages.costs import TASK_SECONDS, Forecast, Need, StagePlan, count_tiles
from concap_scale.stages.jobs import Allowance, Job
from concap_scale.store.arrays import ArraySpec
from concap_scale.store.layout import EVAL, StageLayout
from concap_scale.store.run import RunStore

if TYPE_CHECKING:
    from concap_scale.models import Model

COPYING_THREADS = 4


class Stage(StageLayout):
    """One stage of one run. The store, the plan, the pipeline and `status` all read this record.

    Attributes:
        route: The value of --similarity on which alone it runs, if there is one.
        sized_by: The fields of `Blocks` that are lowered when one of its blocks would take too long.
    """

    route: str | None = None
    sized_by: tuple[str, ...] = ()

    @abstractmethod
    def need(self, costs: Costs) -> Need:
        """Return the memory and the disk that it needs. `bench/` holds these figures to the measured peaks."""

    def work_seconds(self, forecast: Forecast, allowance: Allowance) -> float:
        """Return the time that one worker would take for all the blocks, apart from writing them to the disk."""
        return 0.0

    def job(self, store: "Store", model: "Model | None", allowance: Allowance) -> Job:
        """Return the job that the workers call with the number of each block. A stage that is copied has none."""
        raise NotImplementedError

    @property
    def uses_model(self) -> bool:
        """Whether its tasks run the model."""
        return False

    def plan(self, forecast: Forecast, remaining: float) -> StagePlan:
        """Fit the stage into the budget, and say what the `remaining` share of its blocks will cost."""
        need, tasks = self.need(forecast.budget.costs), self.n_blocks
        if self.is_copied:  # Threads that took turns at the parts of their shards would read the input out of order.
            tasks = min(tasks, COPYING_THREADS) if len(self.parts(0)) == 1 else 1
        fit = forecast.budget.fit(self.problem, need, tasks, uses_model=self.uses_model)
        seconds = need.disk * forecast.rates.disk + self.work_seconds(forecast, fit.allowance)
        if self.is_copied:  # The input is read twice, on one thread: to check it and to copy it.
            seconds *= 2
        else:
            seconds = (seconds + self.n_blocks * TASK_SECONDS) / forecast.parallel(fit.allowance)
        disk, files = int(remaining * need.disk), int(remaining * self.count_files())
        # The last block may be nearly empty, and the tasks that run together end together.
        interval = seconds * min(1, fit.allowance.at_once / max(1, self.n_blocks - 1))
        return StagePlan(
            **vars(fit),
            remaining=remaining,
            disk=disk,
            files=files,
            seconds=remaining * seconds,
            checkpoint_seconds=interval,
        )


class PointStage(Stage):
    """A stage that writes a row for each point, or with a `prefix` for each point of the evaluation data."""

    @property
    def prefix(self) -> str:
        return EVAL if self.name.startswith(EVAL) else ""

    @property
    def block_rows(self) -> int:
        return self.blocks.point_shard or self.blocks.points

    @property
    def part_rows(self) -> int:
        return self.blocks.points


class TiledStage(Stage):
    """A stage that writes the tiles of a symmetric matrix that lie on and above its diagonal, each as one file."""

    @property
    def block_rows(self) -> int:
        return self.blocks.tile

    def shard(self, spec: ArraySpec) -> tuple[int, ...]:
        return spec.leading_chunks

    def count_shards(self, grid: list[int]) -> int:
        return math.comb(grid[0] + 1, 2)

    def square(self, dtype: str) -> ArraySpec:
        return ArraySpec((self.n_rows, self.n_rows), dtype, (self.block_rows, self.block_rows))

    def stored_bytes(self, dtype: str) -> int:
        tile_bytes = min(self.n_rows, self.block_rows) ** 2 * np.dtype(dtype).itemsize
        return count_tiles(self.n_rows, self.block_rows) * tile_bytes


Store = RunStore[Stage]
