"""Finds the damage in a run, and forgets the work that it touches, so that a resume does that work again."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from concap_scale.errors import InputError
from concap_scale.files import exists
from concap_scale.inputs.opened import PROBE_ROWS, OpenInputs
from concap_scale.progress import OnProgress, Progress, ignore
from concap_scale.runs.control import ControlRecord
from concap_scale.stages.stage import Store
from concap_scale.stages.stage3_records import RESULT, SolverRecords
from concap_scale.store.arrays import ChunkedArray
from concap_scale.store.layout import Region
from concap_scale.store.metadata import METADATA, Damaged, find_damage, read_attributes, read_document, write_group
from concap_scale.store.records import Records
from concap_scale.store.run import SPARE, RunStore


@dataclass(frozen=True)
class Fault:
    """One damaged file, with the work that wrote it."""

    file: str  # relative to the run
    reason: str
    stage: str | None = None  # with `block`, the finished block that wrote the file
    block: int | None = None
    spectrum: str | None = None  # or the key of the spectrum that holds it


def _chunk_damage(array: ChunkedArray, region: Region = ()) -> Iterator[Damaged]:
    """Yield the first damage in each file, which may hold many chunks."""
    for _, indices in itertools.groupby(array.chunks_in(*region), array.chunk_path):
        yield from itertools.islice((found for index in indices for found in find_damage(array.payload, index)), 1)


def _group_damage(store: RunStore) -> Iterator[Damaged]:
    yield from find_damage(read_document, store.path)
    if exists(store.control / METADATA):
        yield from find_damage(read_document, store.control)
    for group in store.groups():
        if any(group.glob("*")):
            broken = find_damage(read_attributes, group)
            has_spare = not broken and group.name == SPARE and read_attributes(group)
            yield from find_damage(read_document, group) if has_spare else broken


def find_faults(store: RunStore, on_progress: OnProgress = ignore) -> Iterator[Fault]:
    """Read every file that finished work has written. Needs no write access."""

    def name(found: Damaged) -> tuple[str, str]:
        return found.path.relative_to(store.path).as_posix(), found.reason

    yield from (Fault(*name(found)) for found in _group_damage(store))
    # Only the control record can tell a lost marker or result from work that was never done.
    complete = ControlRecord(store).complete
    for stage, layout in store.stages.items():
        whole = stage in complete.get("stages", [])
        finished = range(layout.n_blocks) if whole else sorted(store.finished(stage))
        *arrays, markers = store.arrays_of(stage)
        for array in [*arrays, markers] if finished else []:
            yield from (Fault(*name(found), stage) for found in find_damage(array.check_metadata))
        for count, block in enumerate(finished, 1):
            regions = [(array, layout.region(block)) for array in arrays]
            for array, region in [*regions, (markers, (slice(block, block + 1),))]:
                yield from (Fault(*name(found), stage, block) for found in _chunk_damage(array, region))
            on_progress(Progress(stage, count, len(finished)))
    answers = complete.get("spectra", [])
    for key in sorted({*store.spectrum_keys(), *answers}):
        yield from (Fault(*name(found), spectrum=key) for found in _record_damage(store.spectrum(key), key in answers))


def _record_damage(records: Records, answered: bool) -> Iterator[Damaged]:
    names = records.names()
    if names:
        yield from find_damage(read_attributes, records.path)
    if answered and RESULT not in names:
        yield Damaged(records.path / RESULT / METADATA, "is missing")
    for record in names:
        found = []
        try:
            for _, array in records.arrays(record):
                found += [*find_damage(array.check_metadata), *_chunk_damage(array)]
        except Damaged as error:
            found.append(error)
        if (records.path / record).exists():  # a solver at work drops the checkpoints that it has outgrown
            yield from found


def forget_damaged(store: RunStore, fault: Fault) -> None:
    """Mark the work behind a fault as undone. Call it inside `store.writing()`, which restores the top groups."""
    file = Path(fault.file)
    if fault.spectrum is not None:
        records, member = SolverRecords.of(store, fault.spectrum), file.parts[2]
        if member == METADATA:
            write_group(records.path, staging=store.staging)
        else:
            records.discard(member)  # a result outlives its checkpoints: it was computed when they were sound
    elif fault.stage is not None and fault.block is not None:
        store.discard(fault.stage, [fault.block])
    elif fault.stage is not None:
        store.array(file.parent.as_posix()).create()
    elif store.path / file.parent == store.control:
        (store.path / file).unlink(missing_ok=True)


def _check_repairable(store: Store, opened: OpenInputs, faults: Iterable[Fault]) -> None:
    """Raise `InputError` unless what is needed to write these blocks again is at hand."""
    stages = [store.stages[name] for name in {str(fault.stage) for fault in faults if fault.block is not None}]
    for stage in stages:
        if stage.is_copied:
            opened.source(store, stage.name)
    if any(stage.uses_model for stage in stages):
        if store.missing("points") or find_damage(store.model_rows, slice(0, PROBE_ROWS)):
            opened.problem()  # This checks the model on the user's rows.
        opened.model(store)


def require_repairable(store: Store, opened: OpenInputs, faults: list[Fault]) -> None:
    """Refuse a repair whose inputs are not at hand, since it would give up work that could not be done again."""
    try:
        _check_repairable(store, opened, faults)
    except InputError:
        with contextlib.suppress(InputError, OSError), store.writing():
            ControlRecord(store).set_awaits_repair(True)
        raise


def repairable_faults(store: Store, opened: OpenInputs, needed: Path | None = None) -> list[Fault]:
    """List the faults that can be repaired, and that of the file which is `needed` whether or not it can."""
    faults, hopeless = list(find_faults(store)), set()
    for stage in {fault.stage for fault in faults}:
        try:
            _check_repairable(store, opened, [fault for fault in faults if fault.stage == stage])
        except InputError:
            hopeless.add(stage)
    return [fault for fault in faults if fault.stage not in hopeless or store.path / fault.file == needed]
