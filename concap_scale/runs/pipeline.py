"""The three stages, in order. Each does only the blocks that the run does not have yet."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from concap_scale.cluster import Pool
from concap_scale.cluster.in_process import Work
from concap_scale.inputs.opened import OpenInputs
from concap_scale.kernels import get_backend
from concap_scale.planning.plan import Plan
from concap_scale.progress import OnProgress, Progress, counter
from concap_scale.remarks import require_accepted
from concap_scale.runs.accuracy import scored
from concap_scale.runs.context import Context
from concap_scale.runs.doubts import faults_of_labels, keep_unstored_checks
from concap_scale.runs.preflight import check_workers
from concap_scale.runs.subsets import Subsets
from concap_scale.solving.answers import SolverRecords, stored_answer
from concap_scale.solving.classes import solve_classes
from concap_scale.solving.engine import Engine
from concap_scale.solving.matrices import Matrix
from concap_scale.solving.reporting import following, passes_of_one, value_of
from concap_scale.solving.sampling import solve_influence
from concap_scale.stages.jobs import Allowance
from concap_scale.stages.stage1_labels import LabelBands
from concap_scale.stages.stage1_tangents import Predict, WriteConcepts, WriteFeatures
from concap_scale.stages.stage2_tiles import LabelView, WriteTiles
from concap_scale.store import EVAL, RunStore

if TYPE_CHECKING:
    from concap_scale.models import Model

T = TypeVar("T")


@dataclass
class Pipeline:
    store: RunStore
    plan: Plan
    opened: OpenInputs
    pool: Pool
    on_progress: OnProgress
    on_seconds: Callable[[str, float], None]

    def run(self) -> None:
        store, problem = self.store, self.store.manifest.problem
        self.freeze_inputs()
        needs_model = store.manifest.awaited_test or any(store.missing(stage) for stage in store.layout.using_model)
        model = self.opened.model(store) if needs_model else None
        model = check_workers(self.pool, store, model, self.plan, self.on_progress)
        if store.manifest.awaited_test:
            self._test(model)

        # Stage 1: the tangent at every point, and the class that it gives every point.
        self._compute("features", functools.partial(WriteFeatures, store, model))
        self._compute("eval_features", functools.partial(WriteFeatures, store, model, prefix=EVAL))
        self._compute("concepts", functools.partial(WriteConcepts, store, model))
        checks = self._compute("labels", functools.partial(LabelBands, store, None if problem.keep_concepts else model))
        if checks and "label_checks" not in store.layout.stages["labels"]:
            keep_unstored_checks(store, checks, self.plan.request)
        if store.manifest.is_strict:
            require_accepted(faults_of_labels(store, self.plan.request), store.manifest.accepted)

        # Stage 2: agreement counts. The implicit route has no such stage.
        self._compute("similarity", functools.partial(WriteTiles, LabelView(store)))

        # Stage 3: the spectrum of the whole, then of each part that the result reports.
        request = replace(self.plan.request, similarity=self.plan.similarity)
        engine = Engine(store.path / "spectrum", lambda: store.staging, self.pool, self.plan.budget, request)
        self._solve(engine)
        self._add_context(engine)

    def freeze_inputs(self) -> None:
        """Copy the user's arrays into the run. After this no task needs them, or their loader."""
        for stage in self.store.layout.frozen:
            if blocks := self.store.missing(stage):
                freeze = functools.partial(self.opened.source(self.store, stage).freeze, self.store, stage)
                threads = ThreadPoolExecutor(self.plan.stages[stage].allowance.at_once)
                try:
                    self._follow(stage, blocks, threads.map(freeze, blocks))
                finally:
                    threads.shutdown(cancel_futures=True)

    def _test(self, model: "Model | None") -> None:
        """Stream the test data through the model. It comes first, since the run keeps no copy to resume it from."""
        store, manifest = self.store, self.store.manifest
        test_data, allowance = self.opened.test_data(store), self.plan.stages[store.layout.using_model[-1]].allowance
        predictions = np.empty(len(test_data.targets), np.int64)
        with self._timed("test"), self.pool.install(Predict(store, model, allowance), store.staging) as job:
            advance = counter(self.on_progress, "test", len(predictions))
            for batch, classes in job.map(test_data.batches(manifest.blocks.model), allowance.at_once):
                predictions[batch.start : batch.start + len(classes)] = classes
                advance(len(classes))
        held_out = scored(manifest.problem, manifest.problem.model_classes(predictions), test_data)
        store.extend(replace(manifest, held_out=held_out, awaited_test=None))

    def _compute(self, stage: str, make_job: Callable[[Allowance], Work[int, T]]) -> list[tuple[int, T]]:
        blocks = self.store.missing(stage) if stage in self.plan.stages else []
        if not blocks:
            return []
        self.store.discard(stage, blocks)  # if a record was lost, what came from that block goes too
        allowance = self.plan.stages[stage].allowance
        with self.pool.install(make_job(allowance), self.store.staging) as job:
            return self._follow(stage, blocks, job.map(blocks, allowance.at_once))

    def _follow(self, stage: str, blocks: list[int], results: Iterator[T]) -> list[T]:
        total, collected = self.store.layout.n_blocks(stage), []
        with self._timed(stage):
            self.on_progress(Progress(stage, total - len(blocks), total))
            for result in results:
                collected.append(result)
                self.on_progress(Progress(stage, total - len(blocks) + len(collected), total))
        return collected

    def _solve(self, engine: Engine) -> None:
        store, request = self.store, engine.request
        whole = Matrix(LabelView(store))
        if not stored_answer(store.spectrum(whole.key(request)), request):
            with self._timed("spectrum"):
                found = engine.entropy(whole, passes_of_one("spectrum", request, whole.size, self.on_progress))
            self.on_progress(Progress("spectrum", max(1, found.passes), max(1, found.passes), value_of(found)))
        subsets = Subsets(store, request)
        with self._timed("subsets") if len(subsets.keys()) > 1 else contextlib.nullcontext():
            if small := subsets.small_classes:
                solve_classes(engine, small, counter(self.on_progress, "subsets", len(small)))
            if parts := list(subsets.separate.values()):
                for (part, own), on_step in following(parts, "subsets", self.on_progress):
                    replace(engine, request=replace(own, similarity="implicit")).entropy(part, on_step)

    def _add_context(self, engine: Engine) -> None:
        """The sampling error, and the two halves that show how the capacity grows with N."""
        context = Context(self.store, engine.request)
        if context.is_solved():
            return
        with self._timed("context"):
            if context.influence() is None:
                solve_influence(engine, self.store, context.influence_key, self.on_progress)
            SolverRecords.of(self.store, context.influence_key).drop_checkpoints()  # also those that a kill left
            for half, on_step in following(context.halves, "halves", self.on_progress):
                replace(engine, request=replace(context.loose, similarity="implicit")).entropy(half, on_step)

    @contextlib.contextmanager
    def _timed(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            get_backend("cpu").release()
            self.on_seconds(stage, time.perf_counter() - start)
