"""Carries out the stages of a run, in order. Each does only the blocks that the run does not have yet."""

import contextlib
import functools
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from concap_scale.cluster.peaks import Peak, PeakMeter
from concap_scale.cluster.pool import Pool
from concap_scale.inputs.opened import OpenInputs
from concap_scale.kernels import get_backend
from concap_scale.planning.plan import Plan
from concap_scale.progress import OnProgress, Progress, count_progress
from concap_scale.runs.control import ControlRecord
from concap_scale.runs.doubts import judge_labels, score_test_data
from concap_scale.runs.preflight import check_workers
from concap_scale.stages import stages_on
from concap_scale.stages.stage import Stage, Store
from concap_scale.stages.stage1_labels import Labels
from concap_scale.stages.stage1_tangents import Predict
from concap_scale.stages.stage3_engine import Engine
from concap_scale.stages.stage3_solves import Solve, stored_solves

if TYPE_CHECKING:
    from concap_scale.models import Model

T = TypeVar("T")


@dataclass
class Pipeline:
    store: Store
    plan: Plan
    opened: OpenInputs
    pool: Pool
    control: ControlRecord
    meter: PeakMeter
    on_progress: OnProgress

    def run(self) -> list[Solve]:
        """Do all that the plan lists, and return the solves that answer its request."""
        store = self.store
        stages = stages_on(self.plan.route, store.stages.values())

        # Stage 0: copy the inputs into the run.
        self.copy_inputs()
        with_model = [stage for stage in stages if stage.uses_model]
        needs_model = store.manifest.awaited_test or any(store.missing(stage.name) for stage in with_model)
        model = self.opened.model(store) if needs_model else None
        model = check_workers(self.pool, store, model, self.plan, self.on_progress)
        self.meter.watch_workers(self.pool)
        if store.manifest.awaited_test:
            self._measure_test_data(model, with_model[-1])

        # Stages 1 and 2: the tangent at every point, the class that it gives every point, and the counts of agreement.
        for stage in stages:
            if not stage.is_copied:
                returned = self._compute(stage, model)
                if isinstance(stage, Labels):
                    judge_labels(store, returned, self.plan.request.tol)

        # Stage 3: the spectrum of the whole, and then of each part that the result reports.
        request = replace(self.plan.request, similarity=self.plan.route)
        engine = Engine(store.path / "spectrum", lambda: store.staging, self.pool, self.plan.budget, request)
        solves = stored_solves(store, request)
        with engine.sharing_labels(store) as sharing:
            for solve in solves:
                if not solve.is_done(store):
                    with self._timed(solve.timer):
                        solve.run(sharing, store, self.on_progress)
                solve.drop_spent_steps(store)
        return solves

    def copy_inputs(self) -> None:
        for stage in self.store.stages.values():
            blocks = self.store.missing(stage.name) if stage.is_copied else []
            if blocks:
                copy = functools.partial(self.opened.source(self.store, stage.name).copy_block, self.store, stage.name)
                threads = ThreadPoolExecutor(self.plan.stages[stage.name].allowance.at_once, "concap-copy")
                try:
                    self._collect(stage, blocks, threads.map(copy, blocks))
                finally:
                    threads.shutdown(cancel_futures=True)

    def _measure_test_data(self, model: "Model | None", like: Stage) -> None:
        """Stream the test data through the model. It comes first, since the run keeps no copy to resume it from."""
        store, manifest = self.store, self.store.manifest
        test_data, allowance = self.opened.test_data(store), self.plan.stages[like.name].allowance
        predictions = np.empty(len(test_data.targets), np.int64)
        with self._timed("test"), self.pool.install(Predict(store, model, allowance), store.staging) as job:
            advance = count_progress(self.on_progress, "test", len(predictions))
            for batch, classes in job.map(test_data.batches(manifest.blocks.model), allowance.at_once):
                predictions[batch.start : batch.start + len(classes)] = classes
                advance(len(classes))
        score = score_test_data(manifest.problem, manifest.problem.model_classes(predictions), test_data)
        store.extend(replace(manifest, held_out=score, awaited_test=None))

    def _compute(self, stage: Stage, model: "Model | None") -> dict[int, Any]:
        """Run the stage's job on each missing block, and return what the tasks returned, by block."""
        blocks = self.store.missing(stage.name)
        if not blocks:
            return {}
        self.store.discard(stage.name, blocks)  # If a block's marker was lost, what came from that block goes too.
        allowance = self.plan.stages[stage.name].allowance
        with self.pool.install(stage.job(self.store, model, allowance), self.store.staging) as job:
            return dict(self._collect(stage, blocks, job.map(blocks, allowance.at_once)))

    def _collect(self, stage: Stage, blocks: list[int], results: Iterator[T]) -> list[T]:
        """Wait for the result of each block, and report the progress."""
        done_before, collected = stage.n_blocks - len(blocks), []
        with self._timed(stage.name):
            self.on_progress(Progress(stage.name, done_before, stage.n_blocks))
            for result in results:
                collected.append(result)
                self.on_progress(Progress(stage.name, done_before + len(collected), stage.n_blocks))
        return collected

    @contextlib.contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        """Record the seconds and the peak memory of the block. After a failure the workers are not asked for theirs."""
        start, succeeded = time.perf_counter(), False
        try:
            yield
            succeeded = True
        finally:
            seconds, peak = time.perf_counter() - start, self.meter.take(with_workers=succeeded)
            get_backend("cpu").release()
            planned = self.plan.stages.get(name)
            limits = Peak(planned.peak_memory, planned.peak_device_memory) if planned else Peak()
            self.control.add_costs(name, seconds, peak, limits)
