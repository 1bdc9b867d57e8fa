"""One run's folder: its manifest, its arrays, and which blocks are finished."""

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from concap_scale.errors import Doubt, InputError
from concap_scale.files import exists, is_partial, remove_tree
from concap_scale.store.arrays import ChunkedArray
from concap_scale.store.layout import Layout, Region
from concap_scale.store.lease import Lease, holding, is_vacant
from concap_scale.store.manifest import FORMAT, Manifest
from concap_scale.store.metadata import METADATA, Damaged, damage, read_attributes, read_document, write_group
from concap_scale.store.records import Records
from concap_scale.store.scaled import ScaledArray

SPARE = "finished"  # the group that holds a second copy of the manifest

log = logging.getLogger(__name__)


def _refuse_newer(group: Path, name: object) -> None:
    """Before the checksum is looked at, since a later format may define it otherwise."""
    with contextlib.suppress(Damaged, KeyError, TypeError):
        if (number := read_attributes(group)["concap"]["format"]) > FORMAT:
            doubt = f" If no later version wrote it, {group / METADATA} is damaged: delete it, and a spare is used."
            raise InputError(
                f"{name} has run format {number}, and this version of concap-scale reads up to format {FORMAT}. "
                f"Upgrade concap-scale.{doubt if damage(read_document, group) else ''}"
            )


class RunStore:
    """Cheap to pickle, so that a task can be given its run."""

    def __init__(self, path: Path, manifest: Manifest, staging: Path | None = None) -> None:
        self.path, self.manifest = path, manifest
        self.control = path / "control"
        self.staging = staging or self.control / "staging"

    def __reduce__(self) -> tuple[Any, ...]:
        return RunStore, (self.path, self.manifest, self.staging)

    @functools.cached_property
    def layout(self) -> Layout:
        return Layout(self.manifest)

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "RunStore":
        store = cls.find(path)
        if store is None:
            raise InputError(f"there is no run at {path}. Give the folder that was `--out` when it was started.")
        return store

    @classmethod
    def find(cls, path: str | os.PathLike[str]) -> "RunStore | None":
        """The run at `path`, or None if one could be made there. Anything else there is refused."""
        if "://" in os.fspath(path):
            raise InputError(f"{path} is a URL, but a run needs a file system that renames atomically. Use a folder.")
        folder = Path(path).expanduser().absolute()
        if not exists(folder) or is_vacant(folder):
            return None
        for copy in (folder, folder / SPARE):
            _refuse_newer(copy, path)
            with contextlib.suppress(Damaged, KeyError):
                return cls(folder, Manifest.from_document(read_document(copy)))
        if (folder / SPARE).is_dir():
            raise InputError(
                f"the run's manifest {folder / METADATA} is damaged, and so is its spare in {SPARE}/. "
                "Restore either file from a copy."
            )
        raise InputError(f"{path} holds something that is not a run. Choose a new or empty folder.")

    @contextlib.contextmanager
    def writing(self) -> Iterator[Lease]:
        """Become the run's only driver, creating the run if it is new."""
        with holding(self.path, self._write_manifest) as (lease, self.staging), contextlib.ExitStack() as stack:
            stack.callback(setattr, self, "staging", self.control / "staging")
            for leftover in filter(is_partial, self.path.iterdir()):
                leftover.unlink()
            self._write_spare()
            for group in self.groups():
                if damage(read_attributes, group):
                    write_group(group, staging=self.staging)
            yield lease

    def add_doubts(self, doubts: Iterable[Doubt], notes: Iterable[str] = ()) -> None:
        """Keep these, and any notes, with the run's result. Call it inside `writing`."""
        self.extend(self.manifest.with_remarks({}, doubts, notes))

    def extend(self, manifest: Manifest) -> None:
        """Store a manifest that extends the run's own. Call it inside `writing`."""
        self.manifest = manifest
        self._write_manifest()
        self._write_spare()

    @property
    def is_written(self) -> bool:
        """Whether the folder holds this very manifest, with its targets and remarks."""
        return self._holds_manifest(self.path)

    def _write_spare(self) -> None:
        if not self._holds_manifest(self.path / SPARE):
            write_group(self.path / SPARE, self.manifest.to_document(), staging=self.staging, durable=True)

    def _holds_manifest(self, folder: Path) -> bool:
        with contextlib.suppress(Damaged):
            return Manifest.from_document(read_document(folder)) == self.manifest
        return False

    def _write_manifest(self) -> None:
        if self.is_written:
            return
        if (found := RunStore.find(self.path)) and not self.manifest.extends(found.manifest):
            raise InputError(f"another driver has just made a run at {self.path}. Try again, or choose another folder.")
        write_group(self.path, self.manifest.to_document(), durable=True)

    def groups(self) -> list[Path]:
        names = ["finished", "spectrum"] + (["concepts"] if "concepts" in self.layout.stages else [])
        return [self.path / name for name in names]

    def array(self, name: str) -> ChunkedArray:
        path, spec = self.path / self.layout.stored_as(name), self.layout.spec(name)
        scaling = self.layout.scaling(name)
        return ScaledArray(path, spec, self.staging, scaling) if scaling else ChunkedArray(path, spec, self.staging)

    def model_rows(self, rows: slice, prefix: str = "") -> np.ndarray | dict[str, np.ndarray]:
        """Some points as the model takes them: an array, or its keywords. With `EVAL`, the evaluation data's."""
        problem = self.manifest.problem
        if problem.input_key is None and not problem.named:
            return self.array(f"{prefix}points").read(rows)
        names = {entry.name: f"input{number}" for number, entry in enumerate(problem.named)}
        names |= {problem.input_key: "points"} if problem.input_key else {}
        return {keyword: self.array(prefix + name).read(rows) for keyword, name in names.items()}

    def file_names(self) -> list[str] | None:
        """The name of each point's file within the data's folder, if the points are files."""
        if not self.manifest.problem.file_name_bytes:
            return None
        return [os.fsdecode(row.tobytes().rstrip(b"\0")) for row in self.array("file_names").read()]

    def arrays_of(self, stage: str) -> list[ChunkedArray]:
        """What the stage writes, its record of finished blocks last."""
        return [self.array(name) for name in [*self.layout.stages[stage], f"finished/{stage}"]]

    def begin(self, stage: str) -> None:
        for array in self.arrays_of(stage):
            if damage(array.check_metadata):
                array.create()

    def finished(self, stage: str) -> set[int]:
        markers = self.path / "finished" / stage / "c"
        try:
            names = os.listdir(markers) if exists(markers) else []  # noqa: PTH208
        except (FileNotFoundError, NotADirectoryError):
            return set()
        return {int(name) for name in names if name.isdecimal()}.intersection(range(self.layout.n_blocks(stage)))

    def is_finished(self, stage: str, block: int) -> bool:
        """A task checks this first, because Dask runs it again when the worker that held its result dies."""
        return self.array(f"finished/{stage}").chunk_path((block,)).exists()

    def missing(self, stage: str) -> list[int]:
        return sorted(set(range(self.layout.n_blocks(stage))) - self.finished(stage))

    @contextlib.contextmanager
    def block(self, stage: str, block: int) -> Iterator[Region]:
        """Write the block's region inside this; it is recorded as finished on the way out."""
        log.debug("began %s %d", stage, block)
        yield self.layout.region(stage, block)
        self.array(f"finished/{stage}").write(np.ones(1, bool), slice(block, block + 1))

    def write_block(self, stage: str, block: int, values_of: Callable[[slice], Sequence[np.ndarray]]) -> None:
        """Write and finish a block, a part at a time. `values_of` gives some rows of each of the stage's arrays."""
        arrays, parts = self.arrays_of(stage)[:-1], self.layout.parts(stage, block)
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
        blocks = set(blocks)
        dependents = self.layout.dependents(stage, blocks) if blocks else None
        if dependents:
            self.discard(*dependents)
        finished = blocks & self.finished(stage)
        if (stage == "labels" and dependents) or (stage == "similarity" and finished):
            for key in self.spectrum_keys():
                self.discard_spectrum(key)
        markers = self.array(f"finished/{stage}")
        for block in finished:
            if exists(marker := markers.chunk_path((block,))):
                marker.unlink()

    def spectrum_keys(self) -> list[str]:
        return Records(self.path / "spectrum", self.staging).names()

    def spectrum(self, key: str) -> Records:
        """The records that a solver keeps under one key."""
        return Records(self.path / "spectrum" / key, self.staging)

    def discard_spectrum(self, key: str) -> None:
        remove_tree(self.path / "spectrum" / key, self.staging)

    def read_control(self) -> dict[str, Any]:
        """What the last driver was asked for, where its inputs were and how long the stages took."""
        return read_document(self.control) if exists(self.control / METADATA) else {}

    def write_control(self, document: dict[str, Any], *, durable: bool = False) -> None:
        write_group(self.control, document, staging=self.staging, durable=durable)
