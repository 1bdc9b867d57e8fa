"""One run's folder: its manifest, its arrays, and which blocks are finished."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np

from concap_scale.errors import InputError
from concap_scale.files import exists, is_partial, remove_tree
from concap_scale.store.arrays import ChunkedArray, ScaledArray
from concap_scale.store.layout import Region, StageLayout
from concap_scale.store.lease import Lease, hold_folder, is_vacant
from concap_scale.store.manifest import FORMAT, Manifest
from concap_scale.store.metadata import METADATA, Damaged, find_damage, read_attributes, read_document, write_group
from concap_scale.store.records import Records

SPARE = "finished"  # the group that holds a second copy of the manifest

AnyStage = TypeVar("AnyStage", bound=StageLayout)
log = logging.getLogger(__name__)


def _refuse_newer(group: Path, name: object) -> None:
    """Refuse a run of a later format. This comes before the checksum, which that format may define otherwise."""
    with contextlib.suppress(Damaged, KeyError, TypeError):
        if (number := read_attributes(group)["concap"]["format"]) > FORMAT:
            doubt = f" If no later version wrote it, {group / METADATA} is damaged: delete it, and a spare is used."
            raise InputError(
                f"{name} has run format {number}, and this version of concap-scale reads up to format {FORMAT}. "
                f"Upgrade concap-scale.{doubt if find_damage(read_document, group) else ''}"
            )


def read_manifest(path: str | os.PathLike[str]) -> Manifest | None:
    """Return the manifest of the run at `path`, or None if a run could be made there. Refuse anything else."""
    if "://" in os.fspath(path):
        raise InputError(f"{path} is a URL, but a run needs a file system that renames atomically. Use a folder.")
    folder = Path(path).expanduser().absolute()
    if not exists(folder) or is_vacant(folder):
        return None
    for copy in (folder, folder / SPARE):
        _refuse_newer(copy, path)
        with contextlib.suppress(Damaged, KeyError):
            return Manifest.from_document(read_document(copy))
    if (folder / SPARE).is_dir():
        raise InputError(
            f"the run's manifest {folder / METADATA} is damaged, and so is its spare in {SPARE}/. "
            "Restore either file from a copy."
        )
    inner = next(folder.glob("*.zarr"), None)
    if inner and (folder / METADATA).exists():  # It is a series, and not just a folder with a user's zarr data.
        raise InputError(f"{path} is not a run, but holds some. Name one, such as {inner}, or choose a new folder.")
    raise InputError(f"{path} holds something that is not a run. Choose a new or empty folder.")


class RunStore(Generic[AnyStage]):
    """A run's folder, with the stages that it has in running order. It is cheap to pickle, so a task can have it."""

    def __init__(self, path: Path, manifest: Manifest, stages: Iterable[AnyStage]) -> None:
        self.path, self.manifest = path, manifest
        self.stages = {stage.name: stage for stage in stages}
        self.control = path / "control"
        self.staging = self.control / "staging"
        self._specs = {name: spec for stage in self.stages.values() for name, spec in stage.specs().items()}

    @property
    def is_writable(self) -> bool:
        return os.access(self.control if self.control.exists() else self.path, os.W_OK)

    @contextlib.contextmanager
    def writing(self, before_extending: Callable[[], None] = lambda: None) -> Iterator[Lease]:
        """Become the run's only driver, create the run if it is new, and store this object's manifest.

        `before_extending` is called while an existing run still has the manifest that it had.
        """
        with hold_folder(self.path, self._claim) as (lease, self.staging), contextlib.ExitStack() as stack:
            stack.callback(setattr, self, "staging", self.control / "staging")
            for leftover in filter(is_partial, self.path.iterdir()):
                leftover.unlink()
            before_extending()
            self.extend(self.manifest)
            for group in self.groups():
                if find_damage(read_attributes, group):
                    write_group(group, staging=self.staging)
            yield lease

    def _claim(self) -> None:
        found = read_manifest(self.path)
        if found is None:
            write_group(self.path, self.manifest.to_document(), durable=True)
        elif not self.manifest.extends(found):
            raise InputError(f"another driver has just made a run at {self.path}. Try again, or choose another folder.")

    def extend(self, manifest: Manifest) -> None:
        """Store a manifest that extends the run's own, and its spare. Call it inside `writing`."""
        self.manifest = manifest
        for folder in (self.path, self.path / SPARE):
            if not self._holds_manifest(folder):
                write_group(folder, manifest.to_document(), staging=self.staging, durable=True)

    @property
    def is_written(self) -> bool:
        """Whether the folder holds this very manifest, with its targets and remarks."""
        return self._holds_manifest(self.path)

    def _holds_manifest(self, folder: Path) -> bool:
        with contextlib.suppress(Damaged):
            return Manifest.from_document(read_document(folder)) == self.manifest
        return False

    def groups(self) -> list[Path]:
        of_arrays = (name.partition("/")[0] for name in self._specs if "/" in name)
        return [self.path / name for name in dict.fromkeys(["finished", "spectrum", *of_arrays])]

    def stored_name(self, name: str) -> str:
        """Return an array's name on disk. Points in 8 bits have another, so that no reader takes them as scaled."""
        return f"{name}_8bit" if f"{name}_8bit" in self._specs else name

    def array(self, name: str) -> ChunkedArray:
        path, spec = self.path / self.stored_name(name), self._specs[self.stored_name(name)]
        return (
            ScaledArray(path, spec, self.staging, spec.scaling)
            if spec.scaling
            else ChunkedArray(path, spec, self.staging)
        )

    def writer_of(self, name: str) -> AnyStage | None:
        """Return the stage that writes an array, if the run has such an array."""
        return next((stage for stage in self.stages.values() if self.stored_name(name) in stage.arrays()), None)

    def read_finished(self, name: str) -> np.ndarray | None:
        """Return the whole of an array, or None if the run has no such array or has not finished it."""
        stage = self.writer_of(name)
        return None if stage is None or self.missing(stage.name) else self.array(name).read()

    def model_rows(self, rows: slice | np.ndarray, prefix: str = "") -> np.ndarray | dict[str, np.ndarray]:
        """Read points as the model takes them: an array, or its keywords. `EVAL` reads the evaluation data."""
        problem = self.manifest.problem
        if problem.input_key is None and not problem.named:
            return self.array(f"{prefix}points").read(rows)
        names = {entry.name: f"input{number}" for number, entry in enumerate(problem.named)}
        names |= {problem.input_key: "points"} if problem.input_key else {}
        return {keyword: self.array(prefix + name).read(rows) for keyword, name in names.items()}

    def file_names(self) -> list[str] | None:
        """Return the name of each point's file within the data's folder, if the points are files."""
        if not self.manifest.problem.file_name_bytes:
            return None
        return [os.fsdecode(row.tobytes().rstrip(b"\0")) for row in self.array("file_names").read()]

    def arrays_of(self, stage: str) -> list[ChunkedArray]:
        """Return the arrays that the stage writes, and last its markers of finished blocks."""
        return [self.array(name) for name in self.stages[stage].specs()]

    def begin(self, stage: str) -> None:
        for array in self.arrays_of(stage):
            if find_damage(array.check_metadata):
                array.create()

    def finished(self, stage: str) -> set[int]:
        markers = self.path / "finished" / stage / "c"
        try:
            names = os.listdir(markers) if exists(markers) else []  # noqa: PTH208
        except (FileNotFoundError, NotADirectoryError):
            return set()
        return {int(name) for name in names if name.isdecimal()}.intersection(range(self.stages[stage].n_blocks))

    def is_finished(self, stage: str, block: int) -> bool:
        """Say whether a block is marked finished. Dask runs a task again if the worker that held its result dies."""
        return self.array(f"finished/{stage}").chunk_path((block,)).exists()

    def missing(self, stage: str) -> list[int]:
        return sorted(set(range(self.stages[stage].n_blocks)) - self.finished(stage))

    @contextlib.contextmanager
    def block(self, stage: str, block: int) -> Iterator[Region]:
        """Write the block's region inside this; it is recorded as finished on the way out."""
        log.debug("began %s %d", stage, block)
        yield self.stages[stage].region(block)
        self.array(f"finished/{stage}").write(np.ones(1, bool), slice(block, block + 1))

    def write_block(self, stage: str, block: int, values_of: Callable[[slice], Sequence[np.ndarray]]) -> None:
        """Write a block unless it is finished, a part at a time. `values_of` gives some rows of each of its arrays."""
        if self.is_finished(stage, block):
            return
        arrays, parts = self.arrays_of(stage)[:-1], self.stages[stage].parts(block)
        with self.block(stage, block) as region, contextlib.ExitStack() as files:
            if len(parts) == 1:
                for array, values in zip(arrays, values_of(region[0]), strict=True):
                    array.write(values, *region)
                return
            shards = [files.enter_context(array.filling(region[0])) for array in arrays]
            for rows in parts:
                for add, values in zip(shards, values_of(rows), strict=True):
                    add(values, rows)

    def discard(self, stage: str, blocks: Iterable[int]) -> None:
        """Mark blocks unfinished, after all that was computed from them: a kill in between leaves nothing stale."""
        blocks, layout = set(blocks), self.stages[stage]
        finished = blocks & self.finished(stage)
        if blocks and not layout.is_copied:
            for later in self.stages.values():
                if stage in later.reads:
                    self.discard(later.name, later.blocks_made_from(layout, blocks))
            if layout.outdates_spectra(finished):
                for key in self.spectrum_keys():
                    remove_tree(self.path / "spectrum" / key, self.staging)
        markers = self.array(f"finished/{stage}")
        for block in finished:
            if exists(marker := markers.chunk_path((block,))):
                marker.unlink()

    def spectrum_keys(self) -> list[str]:
        return Records(self.path / "spectrum", self.staging).names()

    def spectrum(self, key: str) -> Records:
        """Return the records that a solver keeps under one key."""
        return Records(self.path / "spectrum" / key, self.staging)
