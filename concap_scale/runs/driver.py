"""Starting, resuming and repairing a run: check, plan, take the lease, then hand over to the pipeline."""

import contextlib
import copy
import errno
import functools
import math
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from concap_scale.cluster import Pool, Resources, Topology
from concap_scale.errors import ConcapError, Doubt, InputError
from concap_scale.files import make_folder
from concap_scale.inputs.opened import PROBE_ROWS, OpenInputs
from concap_scale.kernels import LARGE_MODEL_BYTES
from concap_scale.options import Inputs, Request
from concap_scale.planning.advice import refuse_unless_it_fits
from concap_scale.planning.blocks import choose_blocks
from concap_scale.planning.budget import Budget
from concap_scale.planning.plan import Plan, Planner
from concap_scale.planning.rates import Calibrate, Rates
from concap_scale.planning.routes import stored_route
from concap_scale.progress import OnProgress, Progress, ignore
from concap_scale.remarks import REFUSALS, collecting_remarks, warn, without_paths
from concap_scale.runs.context import Context
from concap_scale.runs.control import ControlRecord
from concap_scale.runs.load_result import load_result
from concap_scale.runs.pipeline import Pipeline
from concap_scale.runs.result import Result
from concap_scale.runs.subsets import Subsets
from concap_scale.runs.verify import Fault, find_faults, forget
from concap_scale.solving.repair import repairing
from concap_scale.stages import find_store
from concap_scale.stages.stage2_tiles import LabelView
from concap_scale.store import Blocks, Damaged, Manifest, Problem, RunStore
from concap_scale.store.metadata import damage
from concap_scale.store.permissions import restrict_to_readers_of

if TYPE_CHECKING:
    from concap_scale.models import Model, Rows

QUICKLY_SCANNED_VALUES = 10**9  # A larger input is refused without the pass that would find its other faults.
CALIBRATE_FROM_SECONDS = 120  # of stages 2 and 3; in a shorter job no choice of route repays measuring


class Driver(contextlib.ExitStack):
    """Does the work of one call on one run. `topology` describes the workers of a job that will run elsewhere."""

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
        self._remarks = self.enter_context(collecting_remarks(request.accept))
        self._opened = self.enter_context(OpenInputs(inputs, self._on_progress))
        self._pool = self.enter_context(Pool(resources, topology))
        self._elsewhere = topology is not None
        self._new_inputs: Inputs | None = None

    @functools.cached_property
    def _budget(self) -> Budget:
        return Budget(self._pool.topology, self._resources.device_memory)

    def open_for_layers(self) -> tuple["Model", "Rows"]:
        """Open the data and the model once, for runs that differ only in their layer. `at_layer` begins each."""
        found = self._opened.open_for_layers()
        self._shared_remarks = copy.deepcopy(self._remarks)
        return found

    def at_layer(self, layer: str, on_progress: OnProgress) -> None:
        """Make the next `open` that of a run at `layer`, without what was said of an earlier layer."""
        self._opened.at_layer(layer)
        self._on_progress = on_progress
        vars(self._remarks).update(vars(copy.deepcopy(self._shared_remarks)))

    def open(self, out: str | os.PathLike[str]) -> RunStore:
        """The run at `out` if it was made from these inputs, or else a new one. Nothing is written yet."""
        opened = self._opened
        self._new_inputs = opened.inputs
        if existing := find_store(out):
            self._accept_as(existing.manifest)
            return self._with_remarks(opened.joined(existing))
        path, problem = Path(out).expanduser().absolute(), opened.problem()
        # Refuse on the headers alone, before spending a pass over the values.
        refuse_unless_it_fits(self._planner(problem, choose_blocks(problem, self._budget)).plan(), path)
        if problem.n_concepts * math.prod(problem.sample_shape) > QUICKLY_SCANNED_VALUES:
            self._remarks.settle()
        blocks = choose_blocks(opened.scanned_problem(), self._budget)
        return self._with_remarks(RunStore(path, opened.new_manifest(blocks)))

    def _accept_as(self, manifest: Manifest) -> None:
        """Accept what a run was made with: the user's codes, and the faults that an earlier release only doubted."""
        self._remarks.accepted.update(manifest.accepted, (doubt.code for doubt in manifest.doubts))

    def _with_remarks(self, store: RunStore) -> RunStore:
        """Return the run with its test data, class names and remarks, or refuse the faults that its inputs have."""
        manifest = store.manifest.with_test_data(self._opened.test_fingerprint())
        self._remarks.settle()
        # The weights have just been found to be the run's, so a choice among them that is still open was found again.
        if all(doubt.code != "several_state_dicts" for doubt in self._remarks.doubts):
            manifest = replace(
                manifest, doubts=tuple(old for old in manifest.doubts if old.code != "several_state_dicts")
            )
        manifest = manifest.with_remarks(self._opened.class_names(), *self._shareable_remarks())
        return RunStore(store.path, manifest.accepting(self._request.accept))

    def _shareable_remarks(self) -> tuple[list[Doubt], list[str]]:
        files = self._opened.inputs.files().values() if self._opened.inputs else ()
        doubts = [Doubt(doubt.code, without_paths(doubt, files)) for doubt in self._remarks.doubts]
        return doubts, [without_paths(text, files) for text in self._remarks.notes]

    def forecast(self, out: Path) -> Plan:
        """The plan for a run at `out`, which may exist already. It is calibrated if it fits in memory here."""
        existing = find_store(out)
        if existing:
            self._accept_as(existing.manifest)
        problem = existing.manifest.problem if existing else self._opened.problem()
        blocks = existing.manifest.blocks if existing else choose_blocks(problem, self._budget)
        planner = self._planner(replace(problem, n_test_points=self._opened.n_test_points), blocks)
        remaining = _remaining(self._opened.joined(existing)) if existing else {}
        self._warn_of_refusals()
        if (plan := planner.plan(remaining)).least_memory > plan.topology.memory:
            return plan
        self._pool.expect(0)  # measuring one worker's rates needs no cluster
        return replace(planner, rates=self._calibrate(planner, with_model=True)).plan(remaining)

    def _warn_of_refusals(self) -> None:
        """A plan gives no value, so it goes on and says what a run would refuse."""
        try:
            self._remarks.settle()
        except InputError as refusal:
            warn(f"A run would be refused. {refusal}")

    def prepare(self, store: RunStore) -> None:
        """Create the run and freeze its inputs, so that another machine can resume it."""
        with self._running(store) as pipeline:
            pipeline.freeze_inputs()

    def complete(self, store: RunStore, faults: list[Fault] | None = None) -> Result:
        """Do whatever the run still lacks. Damage found on the way is computed again."""
        if self._new_inputs is None:
            self._opened.resumed = store.manifest
            self._accept_as(store.manifest)
            if not store.manifest.is_strict:  # Its inputs are read as they are, as its release read them.
                self._remarks.accepted.update(REFUSALS)
            store = RunStore(store.path, store.manifest.accepting(self._request.accept))
        if faults:
            self._require_inputs(store, faults)
        elif ControlRecord(store).awaits_repair and _writable(store):
            faults = self._repairable(store)

        def mend(found: Damaged) -> None:
            nonlocal faults
            warn(f"{found}. Checking the run, and computing again what is damaged.")
            faults = self._repairable(store, found.path)
            self._require_inputs(store, faults)

        result = repairing(lambda: self._finish(store, faults), mend)
        said = {doubt.code for doubt in self._remarks.doubts}
        for message in result.doubts:
            if message.code not in said:
                warn(message)
        return result

    def _finish(self, store: RunStore, faults: list[Fault] | None) -> Result:
        if store.path.exists() and not _writable(store) and not Context(store, self._request).is_solved():
            self._request = replace(self._request, context=False)  # the capacity is there to be read without it
        if faults or not self._is_answered(store):
            with self._running(store, faults) as pipeline:
                pipeline.run()
                if not store.manifest.is_strict:  # Its inputs have met today's checks only now.
                    self._remarks.settle()
                store.add_doubts(*self._shareable_remarks())
                ControlRecord(store).finish(self._request)
        else:
            self._record_answer(store)
        if (result := load_result(store, self._request)) is None:
            raise ConcapError(f"{store.path} changed while it was being read. Try again.")
        return result

    def _is_answered(self, store: RunStore) -> bool:
        """Tiles that the user did not ask for are no reason to refuse a run that cannot be written to."""
        request = ControlRecord(store).keeping_route(self._request) if _writable(store) else self._request
        if store.manifest.awaited_test or any(map(store.missing, store.layout.stages_on(request.similarity))):
            return False
        return Subsets(store, request).are_solved() and Context(store, request).is_solved()

    def _record_answer(self, store: RunStore) -> None:
        """An answer that the run has already needs no plan, no workers and no write access."""
        is_recorded = store.is_written and ControlRecord(store).is_settled(self._request, self._new_inputs)
        if is_recorded or not _writable(store):
            return
        route = stored_route(LabelView(store), ControlRecord(store).keeping_route(self._request))
        with contextlib.suppress(OSError), store.writing():  # a full disk must not keep the answer from the user
            control = ControlRecord(store)
            control.begin(self._request, self._resources, self._new_inputs, route)
            control.finish(self._request)

    @contextlib.contextmanager
    def _running(self, store: RunStore, faults: list[Fault] | None = None) -> Iterator[Pipeline]:
        plan = self._plan(store)
        self._restrict(store)
        with _explaining_disk_errors(store), store.writing() as lease:

            def on_progress(event: Progress) -> None:
                lease.check()
                self._on_progress(event)

            if self._new_inputs is None and ControlRecord(store).is_lost:
                warn(f"The run has lost its control record, so it continues with {self._request}.")
            for fault in faults or []:
                forget(store, fault)
            plan = self._plan(store) if faults else plan
            control = ControlRecord(store)
            control.begin(self._request, self._resources, self._new_inputs, plan.similarity)
            if faults:
                control.set_awaits_repair(False)
            for stage in plan.stages.keys() & store.layout.stages.keys():
                store.begin(stage)
            self._pool.expect(plan.working_seconds)
            yield Pipeline(store, plan, self._opened, self._pool, on_progress, control.add_seconds)

    def _restrict(self, store: RunStore) -> None:
        """Close the run to those who cannot read its inputs, before any of those is copied into it."""
        if self._new_inputs is not None and not store.is_written:
            files = self._new_inputs.files()
            files.pop("model", None)
            with contextlib.suppress(OSError):  # Taking the lease will say why the folder cannot be made.
                make_folder(store.path)
            if store.path.is_dir():
                restrict_to_readers_of(files.values(), store.path)

    def _check_inputs(self, store: RunStore, faults: list[Fault]) -> None:
        """Raises unless what is needed to write these blocks again is at hand."""
        stages = {fault.stage for fault in faults if fault.block is not None}
        for stage in stages.intersection(store.layout.frozen):
            self._opened.source(store, str(stage))
        if stages.intersection(store.layout.using_model):
            if store.missing("points") or damage(store.model_rows, slice(0, PROBE_ROWS)):
                self._opened.problem()  # checks the model on the user's rows
            self._opened.model(store)

    def _require_inputs(self, store: RunStore, faults: list[Fault]) -> None:
        """Refuse a repair whose inputs are not at hand, since it would give up work that could not be done again."""
        try:
            self._check_inputs(store, faults)
        except InputError:
            with contextlib.suppress(InputError, OSError), store.writing():
                ControlRecord(store).set_awaits_repair(True)
            raise

    def _repairable(self, store: RunStore, needed: Path | None = None) -> list[Fault]:
        """Damage that cannot be repaired is left alone, unless it is in the way."""
        faults, hopeless = list(find_faults(store)), set()
        for stage in {fault.stage for fault in faults}:
            try:
                self._check_inputs(store, [fault for fault in faults if fault.stage == stage])
            except InputError:
                hopeless.add(stage)
        return [fault for fault in faults if fault.stage not in hopeless or store.path / fault.file == needed]

    def _planner(self, problem: Problem, blocks: Blocks) -> Planner:
        return Planner(problem, blocks, self._budget, self._request)

    def _plan(self, store: RunStore) -> Plan:
        planner, remaining = self._planner(store.manifest.problem, store.manifest.blocks), _remaining(store)
        planner = replace(planner, request=ControlRecord(store).keeping_route(self._request))
        plan = planner.plan(remaining)
        at_stake = sum(stage.seconds for name, stage in plan.stages.items() if name in ("similarity", "spectrum"))
        if planner.request.similarity == "auto" and at_stake > CALIBRATE_FROM_SECONDS:
            plan = replace(planner, rates=self._calibrate(planner, with_model=False)).plan(remaining)
        solving = plan.stages["spectrum"]
        saved = store.spectrum(self._request.key(planner.problem.n_concepts)).stored_bytes()
        plan = replace(plan, stages=plan.stages | {"spectrum": replace(solving, disk=max(0, solving.disk - saved))})
        refuse_unless_it_fits(plan, store.path)
        return plan

    def _calibrate(self, planner: Planner, *, with_model: bool) -> Rates | None:
        # Before the run has a folder, the weights could reach another process only in a message.
        is_sent = with_model and not self._pool.in_this_process
        if self._elsewhere or (is_sent and planner.problem.parameter_bytes > 10 * LARGE_MODEL_BYTES):
            return None
        sample = self._opened.sample(planner.blocks.model) if with_model else None
        with self._pool.install(Calibrate(planner.problem, sample, self._budget)) as job:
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
