"""Finding damage, and forgetting the work that it touches so that a resume does that work again."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from concap_scale.store.arrays import ChunkedArray
from concap_scale.store.files import METADATA, Damaged, read_metadata, write_group
from concap_scale.store.layout import Region
from concap_scale.store.run import RunStore


@dataclass(frozen=True)
class Fault:
    file: str  # relative to the run
    reason: str
    stage: str | None = None  # with `block`, the finished block that wrote the file
    block: int | None = None
    spectrum: str | None = None  # or the key of the spectrum that holds it


def _damage(check: Callable[..., object], *args: object) -> Iterator[Damaged]:
    try:
        check(*args)
    except Damaged as damage:
        yield damage


def _chunk_damage(array: ChunkedArray, region: Region = ()) -> Iterator[Damaged]:
    for index in array.chunks_in(*region):
        yield from _damage(array.payload, index)


def find_faults(store: RunStore, on_block: Callable[[str, int, int], None] = lambda *_: None) -> Iterator[Fault]:
    """Read every file that finished work has written. Needs no write access."""

    def name(damage: Damaged) -> tuple[str, str]:
        return damage.path.relative_to(store.path).as_posix(), damage.reason

    yield from (Fault(*name(damage)) for damage in _damage(store.read_control))
    for group in filter(Path.exists, store.groups()):
        yield from (Fault(*name(damage)) for damage in _damage(read_metadata, group) if any(group.iterdir()))
    for stage in store.layout.stages:
        finished = sorted(store.finished(stage))
        *arrays, markers = store.arrays_of(stage)
        for array in [*arrays, markers] if finished else []:
            yield from (Fault(*name(damage), stage) for damage in _damage(array.check_metadata))
        for count, block in enumerate(finished, 1):
            regions = [(array, store.layout.region(stage, block)) for array in arrays]
            for array, region in [*regions, (markers, (slice(block, block + 1),))]:
                yield from (Fault(*name(damage), stage, block) for damage in _chunk_damage(array, region))
            on_block(stage, count, len(finished))
    for key in store.spectrum_keys():
        yield from (Fault(*name(damage), spectrum=key) for damage in _spectrum_damage(store, key))


def _spectrum_damage(store: RunStore, key: str) -> Iterator[Damaged]:
    records = store.spectrum(key)
    if records.names():
        yield from _damage(read_metadata, records.path)
    for record in records.names():
        try:
            for _, array in records.arrays(record):
                yield from _damage(array.check_metadata)
                yield from _chunk_damage(array)
        except Damaged as damage:
            yield damage


def forget(store: RunStore, fault: Fault) -> None:
    """Call while holding the lease."""
    folder = (store.path / fault.file).parent
    if fault.spectrum is not None:
        store.discard_spectrum(fault.spectrum)
    elif fault.stage is not None and fault.block is not None:
        store.discard(fault.stage, [fault.block])
    elif fault.stage is not None:
        store.array(folder.relative_to(store.path).as_posix()).create()
    elif folder == store.control:
        (folder / METADATA).unlink(missing_ok=True)
    else:
        write_group(folder, staging=store.staging)
