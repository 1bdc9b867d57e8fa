"""Groups of small arrays that are written in one step: a solver's checkpoints and its result."""

import contextlib
import logging
import math
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from concap_scale.files import exists, partial_name, remove_tree
from concap_scale.store.arrays import ArraySpec, ChunkedArray
from concap_scale.store.metadata import METADATA, read_document, write_group

CHUNK_BYTES = 1 << 28

log = logging.getLogger(__name__)


def _by_number(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)


class Records:
    """A group whose members are records: named arrays, and a JSON document beside them."""

    def __init__(self, path: Path, staging: Path) -> None:
        self.path, self._staging = path, staging

    def names(self) -> list[str]:
        """List the records, with step 2 before step 10, so that saving them elsewhere in this order keeps them all."""
        children = self.path.glob("*") if exists(self.path) else ()
        return sorted((child.name for child in children if exists(child) and child.is_dir()), key=_by_number)

    def document(self, name: str) -> dict[str, Any] | None:
        return read_document(self.path / name) if exists(self.path / name) else None

    def arrays(self, name: str) -> Iterator[tuple[str, ChunkedArray]]:
        document = read_document(self.path / name)
        for key, (shape, dtype, rows) in document["arrays"].items():
            spec, checksums = ArraySpec(tuple(shape), dtype, (rows,)), document.get("checksums", {}).get(key, ())
            yield key, ChunkedArray(self.path / name / key, spec, self._staging, checksums)

    def load(self, name: str) -> dict[str, np.ndarray] | None:
        return {key: array.read() for key, array in self.arrays(name)} if exists(self.path / name) else None

    def save(self, name: str, arrays: Mapping[str, np.ndarray], **document: object) -> None:
        log.debug("saving %s/%s", self.path.name, name)
        draft = partial_name(self._staging)
        try:
            specs, checksums = {}, {}
            for key, values in arrays.items():
                rows = max(1, CHUNK_BYTES // max(1, math.prod(values.shape[1:]) * values.itemsize))
                array = ChunkedArray(draft / key, ArraySpec(values.shape, values.dtype.name, (rows,)), self._staging)
                array.create()
                array.write(values)
                specs[key] = (values.shape, values.dtype.name, array.spec.chunks[0])
                checksums[key] = [array.checksum(index).hex() for index in array.chunks_in()]
            write_group(draft, {"arrays": specs, "checksums": checksums, **document}, staging=self._staging)
            for group in (self.path.parent, self.path):
                if not exists(group / METADATA):
                    write_group(group, staging=self._staging)
            self.discard(name)
            draft.rename(self.path / name)
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def drop(self, name: str) -> None:
        remove_tree(self.path / name, self._staging)

    def discard(self, name: str) -> None:
        """Drop a record before it is written again. A subclass also drops those that were computed from it."""
        self.drop(name)

    def stored_bytes(self) -> int:
        with contextlib.suppress(FileNotFoundError):  # a solver is at work, and this caller will be refused
            return sum(path.stat().st_size for path in self.path.rglob("*") if path.is_file())
        return 0
