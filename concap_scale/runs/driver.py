"""Does the work of one call on a run: it opens the inputs, plans, takes the lease and hands over to the pipeline."""

import contextlib
import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from concap_scale.cluster.node import Topology, available_cores, memory_limit
from concap_scale.cluster.peaks import PeakMeter
from concap_scale.cluster.pool import Pool
from concap_scale.errors import ConcapError, InputError
from concap_scale.files import Folder, make_folder
from concap_scale.inputs.opened import OpenInputs
from concap_scale.kernels import LARGE_MODEL_BYTES
from concap_scale.options import Options
from concap_scale.planning.advice import Disk, refuse_unless_it_fits
from concap_scale.planning.calibration import Calibrate
from concap_scale.planning.plan import Plan, Planner, choose_blocks
from concap_scale.progress import OnProgress, Progress, ignore
from concap_scale.remarks import Topic, warn
from concap_scale.runs.control import ControlRecord, fitted_options, is_answered
from concap_scale.runs.folders import explaining_disk_errors, is_in_ram, restrict_to_readers_of
from concap_scale.runs.load_result import load_result
from concap_scale.runs.pipeline import Pipeline
from concap_scale.runs.result import Result
from concap_scale.runs.verify import Fault, forget_damaged, repairable_faults, require_repairable
from concap_scale.settings import Inputs, Request, Resources, split_solving
from concap_scale.stages import find_store, store_at
from concap_scale.stages.costs import Budget, Rates
from concap_scale.stages.stage import Store
from concap_scale.stages.stage2_tiles import LabelView
from concap_scale.stages.stage3_costs import request_for, stored_route
from concap_scale.stages.stage3_solves import stored_solves
from concap_scale.store.manifest import Blocks, Problem, TestRemarks
from concap_scale.store.metadata import Damaged, retry_mended
from concap_scale.store.run import read_manifest

QUICKLY_SCANNED_VALUES = 10**9  # A larger input is refused without the pass that would find its other faults.
CALIBRATE_FROM_SECONDS = 120  # of stages 2 and 3; in a shorter job no choice of route repays measuring
OF_THE_RUN: set[Topic] = {"data", "weights", "run"}  # What is said of the test data is kept with its accuracy.


class Driver(contextlib.ExitStack):
    """Holds the inputs and the workers of a call. `topology` describes the workers of a job that will run elsewhere.

    A new call first gets its run from `open`. A resumed one has the recorded inputs, or None if they are lost.
    """

    def __init__(
        self,
        inputs: Inputs | None,
        request: Request,
        resources: Resources,
        on_progress: OnProgress | None = None,
        topology: Topology | None = None,
    ) -> None:
        super().__init__()
        self._request, self.resources = request, resources
        memory = resources.memory or memory_limit()
        self.opened = self.enter_context(OpenInputs(inputs, on_progress or ignore, memory, request.accept))
        self._pool = self.enter_context(Pool(resources, topology))
        self.opened.decoder.count_threads, self.opened.decoder.memory = self._count_cores, memory
        self._meter = self.enter_context(PeakMeter())
        self._is_elsewhere = topology is not None
        self._is_resumed = True  # until `open` or `forecast` is called

    @property
    def _new_inputs(self) -> Inputs | None:
        """The inputs for the run to record, or None if they came from its record."""
        return None if self._is_resumed else self.opened.inputs

    @functools.cached_property
    def _budget(self) -> Budget:
        return Budget(self._pool.topology, self.resources.device_memory)

    def use_every_worker(self) -> None:
        """Start the cluster of GPUs however little work there is, as a benchmark of them must."""
        self._pool.may_skip_cluster = False

    def _count_cores(self) -> int:
        """Count the cores that this process may use. On a GPU or a cluster, --workers counts something else."""
        if self.resources.external or self._pool.topology.device != "cpu":
            return available_cores()
        return min(self._pool.topology.workers, available_cores())

    def open(self, out: Folder) -> Store:
        """Return the run at `out` if it was made from these inputs, or else a new one. Nothing is written yet."""
        opened, existing = self.opened, find_store(out)
        self._is_resumed = False
        self._accept_as(existing)
        if existing:
            return self._with_remarks(opened.join_run(existing))
        path, problem = Path(out).expanduser().absolute(), opened.problem()
        # Refuse on the headers alone, before spending a pass over the values.
        planner = self._planner(problem, choose_blocks(problem, self._budget), opened.n_test_points)
        plan, disk = planner.plan(), Disk.of(path)
        refuse_unless_it_fits(plan, path)
        # Decoded images may wait for stage 0 in half of the space that the run leaves, since others use the disk too.
        opened.decoder.folder = disk.folder
        opened.decoder.room = 0 if is_in_ram(disk.folder) else (disk.free_bytes - plan.disk) // 2
        if problem.n_concepts * math.prod(problem.sample_shape) > QUICKLY_SCANNED_VALUES:
            opened.remarks.settle()
        problem = opened.scanned_problem()
        manifest = opened.new_manifest(problem, choose_blocks(problem, self._budget))
        manifest = replace(manifest, first_options=fitted_options(opened.inputs, self._request))
        return self._with_remarks(store_at(path, manifest))

    def _accept_as(self, store: Store | None) -> None:
        """Accept the refusals that the user names, and those that an existing run was made despite."""
        earlier = store.manifest.accepted_codes(is_resumed=self._is_resumed) if store else set()
        self.opened.remarks.accepted = earlier | set(self._request.accept)

    def _with_remarks(self, store: Store) -> Store:
        """Return the run with its test data, class names and remarks, or refuse the faults that its inputs have."""
        opened = self.opened
        test_fingerprint = opened.test_fingerprint()
        opened.remarks.settle()
        manifest = store.manifest.with_test_data(test_fingerprint, TestRemarks(*opened.remarks_on({"test data"})))
        if all(doubt.code != "several_state_dicts" for doubt in opened.remarks.doubts):  # A key has now named them.
            others = tuple(doubt for doubt in manifest.doubts if doubt.code != "several_state_dicts")
            manifest = replace(manifest, doubts=others)
        manifest = replace(manifest, class_names=manifest.class_names or opened.class_names())
        manifest = manifest.with_remarks(*opened.remarks_on(OF_THE_RUN)).with_accepted(self._request.accept)
        return store_at(store.path, manifest)

    def forecast(self, out: Path) -> Plan:
        """Return the plan for a run at `out`, which may exist already. It is calibrated if it fits in memory here."""
        existing, self._is_resumed = find_store(out), False
        self._accept_as(existing)
        problem = existing.manifest.problem if existing else self.opened.problem()
        blocks = existing.manifest.blocks if existing else choose_blocks(problem, self._budget)
        planner = self._planner(problem, blocks, self.opened.n_test_points)
        remaining = _remaining(self.opened.join_run(existing)) if existing else {}
        try:
            self.opened.remarks.settle()
        except InputError as refusal:  # A plan gives no value, so it goes on.
            warn(f"A run would be refused. {refusal}")
        if (plan := planner.plan(remaining)).least_memory > plan.topology.memory:
            return plan
        self._pool.expect(0)  # Measuring one worker's rates needs no cluster.
        return replace(planner, rates=self._calibrate(planner, with_model=True)).plan(remaining)

    def preview(self, existing: Store | None) -> Plan:
        """Plan a new run, or the rest of an `existing` one, from the inputs' headers and assumed rates."""
        self._is_resumed = False
        self._accept_as(existing)
        problem, n_test_points = self.opened.problem(), self.opened.n_test_points
        if existing is None:
            return self._planner(problem, choose_blocks(problem, self._budget), n_test_points).plan()
        manifest = existing.manifest
        return self._planner(manifest.problem, manifest.blocks, n_test_points).plan(_remaining(existing))

    def prepare(self, store: Store) -> None:
        """Create the run and copy its inputs, so that another machine can resume it."""
        self._request = request_for(store.manifest.problem, self._request)
        with self._running(store) as pipeline:
            pipeline.copy_inputs()

    def complete(self, store: Store, faults: list[Fault] | None = None) -> Result:
        """Do whatever the run still lacks, and return its result. Damage that is met on the way is computed again."""
        opened, self._request = self.opened, request_for(store.manifest.problem, self._request)
        if self._is_resumed:
            opened.resumed = store.manifest
            self._accept_as(store)
            store = store_at(store.path, store.manifest.with_accepted(self._request.accept))
        if faults:
            require_repairable(store, opened, faults)
        elif ControlRecord(store).awaits_repair and store.is_writable:
            faults = repairable_faults(store, opened)

        def mend(found: Damaged) -> None:
            nonlocal faults
            warn(f"{found}. Checking the run, and computing again what is damaged.")
            faults = repairable_faults(store, opened, found.path)
            require_repairable(store, opened, faults)

        result = retry_mended(lambda: self._finish(store, faults), mend)
        said = {doubt.code for doubt in opened.remarks.doubts}
        for doubt in result.doubts:
            if doubt.code not in said:
                warn(doubt)
        return result

    def _finish(self, store: Store, faults: list[Fault] | None) -> Result:
        request = self._request
        if store.is_writable:
            on_its_route = ControlRecord(store).with_its_route(request)
        else:  # It may lack the context, and tiles that were not asked for. The capacity is there to be read.
            if store.path.exists() and not is_answered(store, request):
                request = replace(request, context=False)
            on_its_route = request
        if faults or not is_answered(store, on_its_route):
            with self._running(store, faults) as pipeline:
                solves = pipeline.run()
                if not store.manifest.is_strict:  # Its inputs have met today's checks only now.
                    self.opened.remarks.settle()
                store.extend(store.manifest.with_remarks(*self.opened.remarks_on(OF_THE_RUN)))
                pipeline.control.finish(request, solves)
        elif store.is_writable:
            self._record_answer(store, on_its_route)
        result = load_result(store, request)
        if result is None:
            raise ConcapError(f"{store.path} changed while it was being read. Try again.")
        return result

    def _record_answer(self, store: Store, on_its_route: Request) -> None:
        """Record a request that the run has answered already. That needs no plan and no workers."""
        if store.is_written and ControlRecord(store).is_settled(self._request, self._new_inputs):
            return
        route, solves = stored_route(LabelView(store), on_its_route), stored_solves(store, self._request)
        with contextlib.suppress(OSError), store.writing():  # A full disk must not keep the answer from the user.
            control = ControlRecord(store)
            control.begin(self._request, self.resources, self._new_inputs, route)
            for solve in solves:
                solve.drop_spent_steps(store)
            control.finish(self._request, solves)

    @contextlib.contextmanager
    def _running(self, store: Store, faults: list[Fault] | None = None) -> Iterator[Pipeline]:
        """Plan what is left, take the run's lease, and give the pipeline that does the work."""
        plan = self._plan(store)
        self._restrict(store)
        with explaining_disk_errors(store.path), store.writing(lambda: self._copy_late_targets(store)) as lease:

            def on_progress(event: Progress) -> None:
                lease.check()
                self.opened.on_progress(event)

            if self._is_resumed and ControlRecord(store).is_lost:
                warn(f"The run has lost its control record, so it continues with {self._request}.")
            for fault in faults or []:
                forget_damaged(store, fault)
            plan = self._plan(store) if faults else plan
            control = ControlRecord(store)
            control.begin(self._request, self.resources, self._new_inputs, plan.route)
            if faults:
                control.set_awaits_repair(False)
            for stage in plan.stages.keys() & store.stages.keys():
                store.begin(stage)
            self._pool.expect(plan.working_seconds)
            pipeline = Pipeline(store, plan, self.opened, self._pool, control, self._meter, on_progress)
            if self.opened.decoder.kept:
                try:
                    pipeline.copy_inputs()
                except OSError:  # A quota may not hold the images twice. The blocks that are left decode them again.
                    self.opened.decoder.drop_kept()
            yield pipeline

    def _copy_late_targets(self, store: Store) -> None:
        """Copy targets that join a run before its manifest names them, so that a stop leaves it needing no input."""
        stored = read_manifest(store.path)
        if stored and store.manifest.problem.has_targets and not stored.problem.has_targets:
            store.discard("targets", [0])  # A stopped call may have left others.
            store.begin("targets")
            self.opened.source(store, "targets").copy_block(store, "targets", 0)

    def _restrict(self, store: Store) -> None:
        """Close the run to those who cannot read its inputs, before any of those is copied into it."""
        if self._new_inputs is not None and not store.is_written:
            files = self._new_inputs.files()
            files.pop("model", None)
            with contextlib.suppress(OSError):  # Taking the lease will say why the folder cannot be made.
                make_folder(store.path)
            if store.is_writable:
                restrict_to_readers_of(files.values(), store.path)
                self.opened.remarks.settle()

    def _planner(self, problem: Problem, blocks: Blocks, n_test_points: int) -> Planner:
        request = request_for(problem, self._request)
        return Planner(replace(problem, n_test_points=n_test_points), blocks, self._budget, request)

    def _plan(self, store: Store) -> Plan:
        """Plan what a run still lacks, or refuse it if that does not fit."""
        manifest, remaining = store.manifest, _remaining(store)
        n_test_points = self.opened.n_test_points if manifest.awaited_test else 0
        planner = self._planner(manifest.problem, manifest.blocks, n_test_points)
        planner = replace(planner, request=ControlRecord(store).with_its_route(self._request))
        plan = planner.plan(remaining)
        at_stake = sum(stage.seconds for name, stage in plan.stages.items() if name in ("similarity", "spectrum"))
        if planner.request.similarity == "auto" and at_stake > CALIBRATE_FROM_SECONDS:
            plan = replace(planner, rates=self._calibrate(planner, with_model=False)).plan(remaining)
        solving = plan.stages["spectrum"]
        saved = store.spectrum(self._request.key(planner.problem.n_concepts)).stored_bytes()
        plan = replace(plan, stages=plan.stages | {"spectrum": replace(solving, disk=max(0, solving.disk - saved))})
        if not Disk.of(store.path).holds(plan):
            self.opened.decoder.drop_kept()
        refuse_unless_it_fits(plan, store.path)
        return plan

    def _calibrate(self, planner: Planner, *, with_model: bool) -> Rates | None:
        # Before the run has a folder, the weights could reach another process only in a message.
        is_sent = with_model and not self._pool.in_this_process
        if self._is_elsewhere or (is_sent and planner.problem.parameter_bytes > 10 * LARGE_MODEL_BYTES):
            return None
        sample = self.opened.sample(planner.blocks.model) if with_model else None
        with self._pool.install(Calibrate(planner.problem, planner.blocks, sample, self._budget)) as job:
            return next(job.map([None], at_once=1))[1]


def _remaining(store: Store) -> dict[str, float]:
    return {name: len(store.missing(name)) / stage.n_blocks for name, stage in store.stages.items()}


def resume_run(
    store: Store, model: object, on_progress: OnProgress | None, options: Options, faults: list[Fault] | None = None
) -> Result:
    """Continue a run with the settings that it last had, as `options` change them, and repair any `faults`."""
    control = ControlRecord(store)
    request, resources = split_solving(options, control.request, control.resources)
    inputs = control.inputs
    with Driver(inputs and inputs.with_model(model), request, resources, on_progress) as driver:
        return driver.complete(store, faults)
