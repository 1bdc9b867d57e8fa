"""The three stages, in order. Each does only the blocks that the run does not have yet."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from concap_scale.cluster import Pool
from concap_scale.concepts import LabelBands, WriteConcepts, WriteFeatures
from concap_scale.inputs.opened import OpenInputs
from concap_scale.jobs import Allowance, Job
from concap_scale.kernels import get_backend
from concap_scale.planning.plan import Plan
from concap_scale.progress import OnProgress, Progress, counter
from concap_scale.runs.doubts import keep_unstored_checks
from concap_scale.runs.preflight import check_workers
from concap_scale.runs.subsets import Subsets
from concap_scale.similarity import LabelView, WriteTiles
from concap_scale.solving.answers import stored_answer
from concap_scale.solving.classes import solve_classes
from concap_scale.solving.engine import Engine
from concap_scale.solving.matrices import Matrix
from concap_scale.solving.reporting import following, passes_of_one, value_of
from concap_scale.store import EVAL, RunStore


@dataclass
class Runner:
    store: RunStore
    plan: Plan
    opened: OpenInputs
    pool: Pool
    on_progress: OnProgress
    on_seconds: Callable[[str, float], None]

    def run(self) -> None:
        store, problem = self.store, self.store.manifest.problem
        self.freeze_inputs()
        needs_model = any(store.missing(stage) for stage in store.layout.using_model)
        model = self.opened.model(store) if needs_model else None
        check_workers(self.pool, store, model, self.plan, self.on_progress)

        # Stage 1: the tangent at every point, and the class that it gives every point.
        self._compute("features", functools.partial(WriteFeatures, store, model))
        self._compute("eval_features", functools.partial(WriteFeatures, store, model, prefix=EVAL))
        self._compute("concepts", functools.partial(WriteConcepts, store, model))
        checks = self._compute("labels", functools.partial(LabelBands, store, None if problem.keep_concepts else model))
        if checks and "label_checks" not in store.layout.stages["labels"]:
            keep_unstored_checks(store, checks, self.plan.request)

        # Stage 2: agreement counts. The implicit route has no such stage.
        self._compute("similarity", functools.partial(WriteTiles, LabelView(store)))

        # Stage 3: the spectrum of the whole, then of each part that the result reports.
        self._solve()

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

    def _compute(self, stage: str, make_job: Callable[[Allowance], Job]) -> list[Any]:
        blocks = self.store.missing(stage) if stage in self.plan.stages else []
        if not blocks:
            return []
        self.store.discard(stage, blocks)  # if a record was lost, what came from that block goes too
        allowance = self.plan.stages[stage].allowance
        with self.pool.install(make_job(allowance), self.store.staging) as job:
            return self._follow(stage, blocks, job.map(blocks, allowance.at_once))

    def _follow(self, stage: str, blocks: list[int], results: Iterator[Any]) -> list[Any]:
        total, collected = self.store.layout.n_blocks(stage), []
        with self._timed(stage):
            self.on_progress(Progress(stage, total - len(blocks), total))
            for result in results:
                collected.append(result)
                self.on_progress(Progress(stage, total - len(blocks) + len(collected), total))
        return collected

    def _solve(self) -> None:
        store, request = self.store, replace(self.plan.request, similarity=self.plan.similarity)
        engine = Engine(store.path / "spectrum", lambda: store.staging, self.pool, self.plan.budget, request)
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

    @contextlib.contextmanager
    def _timed(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            get_backend("cpu").release()
            self.on_seconds(stage, time.perf_counter() - start)
