"""Starting, resuming and repairing a run: check, plan, take the lease, then hand over to the runner."""

import contextlib
import errno
import os
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from concap_scale.cluster import Pool, Resources, Topology
from concap_scale.errors import ConcapError, ConcapWarning, InputError
from concap_scale.jobs import Allowance
from concap_scale.pipeline.blocks import choose_blocks
from concap_scale.pipeline.events import OnProgress, Progress, ignore
from concap_scale.pipeline.inputs import Inputs
from concap_scale.pipeline.journal import Journal
from concap_scale.pipeline.plan import Plan, Planner, refuse_unless_it_fits
from concap_scale.pipeline.rates import Calibrate, Rates, assumed_rates
from concap_scale.pipeline.request import Request
from concap_scale.pipeline.result import Result, load_result
from concap_scale.pipeline.runner import Runner
from concap_scale.pipeline.spectra import is_solved, keys_of
from concap_scale.pipeline.supplies import PROBE_ROWS, Supplies
from concap_scale.store import Blocks, Damaged, Problem, RunStore
from concap_scale.store.files import damage
from concap_scale.store.verify import Fault, find_faults, forget

CALIBRATE_FROM_SECONDS = 120  # of stages 2 and 3; in a shorter job no choice of route repays measuring


class Driver(contextlib.ExitStack):
    """One call's worth of work on one run. `topology` stands in for workers that are not here yet."""

    def __init__(
        self,
        inputs: Inputs | None,
        request: Request,
        resources: Resources,
        on_progress: OnProgress | None = None,
        topology: Topology | None = None,
    ) -> None:
        super().__init__()
        self._request, self._resources, self._on_progress = request, resources, on_progress or ignore
        self._supplies = self.enter_context(Supplies(inputs, self._on_progress))
        self._pool = self.enter_context(Pool(resources, topology))
        self._imagined = topology is not None
        self._new_inputs: Inputs | None = None

    def open(self, out: str | os.PathLike[str]) -> RunStore:
        """The run at `out` if it is of these inputs, or else a new one. Nothing is written yet."""
        topology, supplies = self._pool.topology, self._supplies
        self._new_inputs = supplies.inputs
        if existing := RunStore.find(out):
            return supplies.joined(existing)
        path, problem = Path(out).expanduser().absolute(), supplies.problem()
        # Refuse on the headers alone, before spending a pass over the values.
        refuse_unless_it_fits(self._planner(problem, choose_blocks(problem, topology)).plan(), path)
        return RunStore(path, supplies.new_manifest(choose_blocks(supplies.scanned_problem(), topology)))

    def forecast(self, out: Path) -> Plan:
        """The plan, calibrated, for a run at `out` that may exist already."""
        existing = RunStore.find(out)
        problem = existing.manifest.problem if existing else self._supplies.problem()
        blocks = existing.manifest.blocks if existing else choose_blocks(problem, self._pool.topology)
        planner, remaining = (
            self._planner(problem, blocks),
            _remaining(self._supplies.joined(existing)) if existing else {},
        )
        refuse_unless_it_fits(planner.plan(remaining), out)
        return replace(planner, rates=self._calibrate(planner, with_model=True)).plan(remaining)

    def prepare(self, store: RunStore) -> None:
        """Create the run and freeze its inputs, so that another machine can resume it."""
        with self._running(store) as runner:
            runner.freeze_inputs()

    def complete(self, store: RunStore, faults: list[Fault] | None = None) -> Result:
        """Do whatever the run still lacks. Damage found on the way is computed again."""
        if faults:
            self._insist_on_supplies(store, faults)
        elif Journal(store).awaits_repair and _writable(store):
            faults = self._repairable(store)
        for last_try in (False, False, True):
            try:
                if faults or not self._is_answered(store):
                    with self._running(store, faults) as runner:
                        runner.run()
                        Journal(store).finish(self._request)
                else:
                    self._record_answer(store)
                result = load_result(store, self._request)
                if result is None:
                    raise ConcapError(f"{store.path} changed while it was being read. Try again.")
                return result
            except Damaged as error:
                if last_try:
                    raise ConcapError(f"{error}, even after it was written again. Check the disk.") from None
                warnings.warn(f"{error}. Checking the run, and computing again what is damaged.", ConcapWarning, 2)
                faults = self._repairable(store, error.path)
                self._insist_on_supplies(store, faults)
        raise AssertionError

    def _is_answered(self, store: RunStore) -> bool:
        request = self._request
        tiles = self._route(store) == "tiles" and (request.similarity == "tiles" or _writable(store))
        if any(store.missing(stage) for stage in store.layout.stages if stage != "similarity" or tiles):
            return False
        return all(is_solved(store, key, request) for key in keys_of(store, request))

    def _route(self, store: RunStore) -> str:
        """A resumed run keeps its route, and so its digits."""
        journal = Journal(store)
        return journal.route if journal.route and journal.request == self._request else self._request.similarity

    def _record_answer(self, store: RunStore) -> None:
        """An answer that the run has already needs no plan, no workers and no write access."""
        if Journal(store).is_settled(self._request, self._new_inputs) or not _writable(store):
            return
        route = self._route(store)
        if route == "auto":
            route = "implicit" if "similarity" in store.layout.stages and store.missing("similarity") else "tiles"
        with contextlib.suppress(OSError), store.writing():  # nor any room on the disk
            journal = Journal(store)
            journal.begin(self._request, self._resources, self._new_inputs, route)
            journal.finish(self._request)

    @contextlib.contextmanager
    def _running(self, store: RunStore, faults: list[Fault] | None = None) -> Iterator[Runner]:
        plan = self._plan(store)
        with _explaining_disk_errors(store), store.writing() as lease:

            def on_progress(event: Progress) -> None:
                lease.check()
                self._on_progress(event)

            if self._new_inputs is None and Journal(store).is_lost:
                warnings.warn(f"The run has lost its journal, so it continues with {self._request}.", ConcapWarning, 2)
            for fault in faults or []:
                forget(store, fault)
            plan = self._plan(store) if faults else plan
            journal = Journal(store)
            journal.begin(self._request, self._resources, self._new_inputs, plan.similarity)
            if faults:
                journal.set_awaits_repair(False)
            for stage in plan.stages.keys() & store.layout.stages.keys():
                store.begin(stage)
            yield Runner(store, plan, self._supplies, self._pool, on_progress, journal.add_seconds)

    def _check_supplies(self, store: RunStore, faults: list[Fault]) -> None:
        """Raises unless what is needed to write these blocks again is at hand."""
        stages = {fault.stage for fault in faults if fault.block is not None}
        for stage in stages.intersection(store.layout.frozen):
            self._supplies.source(store, str(stage))
        if stages.intersection(store.layout.using_model):
            if store.missing("points") or damage(store.array("points").read, slice(0, PROBE_ROWS)):
                self._supplies.problem()  # checks the model on the user's rows
            self._supplies.model(store)

    def _insist_on_supplies(self, store: RunStore, faults: list[Fault]) -> None:
        """Give up no finished work unless it can be done again."""
        try:
            self._check_supplies(store, faults)
        except InputError:
            with contextlib.suppress(InputError, OSError), store.writing():
                Journal(store).set_awaits_repair(True)
            raise

    def _repairable(self, store: RunStore, needed: Path | None = None) -> list[Fault]:
        """Damage that cannot be repaired is left alone, unless it is in the way."""
        faults, hopeless = list(find_faults(store)), set()
        for stage in {fault.stage for fault in faults}:
            try:
                self._check_supplies(store, [fault for fault in faults if fault.stage == stage])
            except InputError:
                hopeless.add(stage)
        return [fault for fault in faults if fault.stage not in hopeless or store.path / fault.file == needed]

    def _planner(self, problem: Problem, blocks: Blocks) -> Planner:
        topology = self._pool.topology
        rates = assumed_rates(problem, topology.device)
        return Planner(problem, blocks, topology, self._request, rates, self._resources.device_memory)

    def _plan(self, store: RunStore) -> Plan:
        planner, remaining = self._planner(store.manifest.problem, store.manifest.blocks), _remaining(store)
        planner = replace(planner, request=replace(self._request, similarity=self._route(store)))
        plan = planner.plan(remaining)
        at_stake = sum(stage.seconds for name, stage in plan.stages.items() if name in ("similarity", "spectrum"))
        if planner.request.similarity == "auto" and at_stake > CALIBRATE_FROM_SECONDS:
            plan = replace(planner, rates=self._calibrate(planner, with_model=False)).plan(remaining)
        solving = plan.stages["spectrum"]
        saved = store.spectrum(self._request.key(planner.problem.n_concepts)).stored_bytes()
        plan = replace(plan, stages=plan.stages | {"spectrum": replace(solving, disk=max(0, solving.disk - saved))})
        refuse_unless_it_fits(plan, store.path)
        return plan

    def _calibrate(self, planner: Planner, *, with_model: bool) -> Rates:
        if self._imagined:
            return planner.rates
        sample = self._supplies.sample(planner.blocks.model) if with_model else None
        allowance = Allowance(planner.topology.device, planner.device_memory)
        with self._pool.install(Calibrate(planner.problem, sample, allowance)) as job:
            return next(job.map([None], at_once=1))[1]


def _remaining(store: RunStore) -> dict[str, float]:
    return {stage: len(store.missing(stage)) / store.layout.n_blocks(stage) for stage in store.layout.stages}


def _writable(store: RunStore) -> bool:
    return os.access(store.control if store.control.exists() else store.path, os.W_OK)


@contextlib.contextmanager
def _explaining_disk_errors(store: RunStore) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno == errno.EROFS:
            raise InputError(f"Cannot write to {store.path}: {error.strerror}. Copy the run elsewhere.") from None
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise ConcapError(
            f"The disk that holds {store.path} is full ({error.strerror}). The finished blocks are kept: "
            "free some space or move the run, then resume it."
        ) from None
