"""One run's folder: its manifest, its arrays, and which blocks are finished."""

import contextlib
import functools
import logging
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from concap_scale.errors import InputError
from concap_scale.store.arrays import ChunkedArray
from concap_scale.store.files import METADATA, PARTIAL, Damaged, read_document, read_metadata, remove_tree, write_group
from concap_scale.store.layout import Layout, Region
from concap_scale.store.lease import Lease
from concap_scale.store.manifest import FORMAT, Manifest
from concap_scale.store.records import Records

log = logging.getLogger(__name__)


class RunStore:
    """Cheap to pickle, so that a task can be given its run."""

    def __init__(self, path: Path, manifest: Manifest) -> None:
        self.path, self.manifest = path, manifest
        self.control = path / "control"
        self.staging = self.control / "staging"

    def __reduce__(self) -> tuple[Any, ...]:
        return RunStore, (self.path, self.manifest)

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
        if not folder.exists():
            return None
        if folder.is_dir() and all(child.name == "control" or child.suffix == PARTIAL for child in folder.iterdir()):
            leftovers = (
                child.name.startswith("lease-") or child.suffix == PARTIAL for child in folder.glob("control/*")
            )
            if all(leftovers):
                return None
        try:
            document = read_metadata(folder).get("attributes", {}).get("concap", {})
            if isinstance(document.get("format"), int) and document["format"] > FORMAT:
                raise InputError(
                    f"{path} has run format {document['format']}, and this version of concap-scale reads up to "
                    f"format {FORMAT}. Upgrade concap-scale."
                )
            return cls(folder, Manifest.from_document(read_document(folder)))
        except (Damaged, NotADirectoryError, KeyError) as error:
            if (folder / "finished").is_dir():
                raise InputError(f"the run's manifest is damaged: {error}. Restore that file from a copy.") from None
            raise InputError(f"{path} holds something that is not a run. Choose a new or empty folder.") from None

    @contextlib.contextmanager
    def writing(self) -> Iterator[Lease]:
        """Become the run's only driver, creating the run if it is new."""
        with contextlib.ExitStack() as stack:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                lease = stack.enter_context(Lease(self.control))
            except (PermissionError, NotADirectoryError, FileExistsError) as error:
                raise InputError(f"cannot write to {self.path}: {error.strerror}. Choose another folder.") from None
            self._write_manifest()
            shutil.rmtree(self.staging, ignore_errors=True)
            self.staging.mkdir(exist_ok=True)
            for leftover in self.path.glob(f"*{PARTIAL}"):
                leftover.unlink()
            for group in self.groups():
                if not (group / METADATA).exists():
                    write_group(group, staging=self.staging)
            yield lease

    def _write_manifest(self) -> None:
        stored = RunStore.find(self.path)
        if stored and stored.manifest == self.manifest:
            return
        # Targets may join a run later. Any other difference means that a driver made it since we looked.
        if stored and (
            stored.manifest.blocks != self.manifest.blocks
            or stored.manifest.problem.has_targets
            or stored.manifest.fingerprints | {"targets": None} != self.manifest.fingerprints | {"targets": None}
        ):
            raise InputError(f"another driver has just made a run at {self.path}. Try again, or choose another folder.")
        write_group(self.path, self.manifest.to_document(), durable=True)

    def groups(self) -> list[Path]:
        names = ["finished", "spectrum"] + (["concepts"] if "concepts" in self.layout.stages else [])
        return [self.path / name for name in names]

    def array(self, name: str) -> ChunkedArray:
        return ChunkedArray(self.path / name, self.layout.spec(name), self.staging)

    def arrays_of(self, stage: str) -> list[ChunkedArray]:
        """What the stage writes, its record of finished blocks last."""
        return [self.array(name) for name in [*self.layout.stages[stage], f"finished/{stage}"]]

    def begin(self, stage: str) -> None:
        for array in self.arrays_of(stage):
            if not (array.path / METADATA).exists():
                array.create()

    def finished(self, stage: str) -> set[int]:
        try:
            names = os.listdir(self.path / "finished" / stage / "c")  # noqa: PTH208
        except FileNotFoundError:
            return set()
        return {int(name) for name in names if name.isdigit()}

    def missing(self, stage: str) -> list[int]:
        return sorted(set(range(self.layout.n_blocks(stage))) - self.finished(stage))

    @contextlib.contextmanager
    def block(self, stage: str, block: int) -> Iterator[Region]:
        """Write the block's region inside this; it is recorded as finished on the way out."""
        log.debug("began %s %d", stage, block)
        yield self.layout.region(stage, block)
        self.array(f"finished/{stage}").write(np.ones(1, bool), slice(block, block + 1))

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
            markers.chunk_path((block,)).unlink()

    def spectrum_keys(self) -> list[str]:
        return Records(self.path / "spectrum", self.staging).names()

    def spectrum(self, key: str) -> Records:
        """A solver's checkpoints and, as the record "result", its answer."""
        return Records(self.path / "spectrum" / key, self.staging)

    def discard_spectrum(self, key: str) -> None:
        remove_tree(self.path / "spectrum" / key, self.staging)

    def read_control(self) -> dict[str, Any]:
        """What the last driver was asked for, where its inputs were and how long the stages took."""
        return read_document(self.control) if (self.control / METADATA).exists() else {}

    def write_control(self, document: dict[str, Any]) -> None:
        write_group(self.control, document, staging=self.staging)
