"""Reads and writes JSON documents with a checksum, and names the damage that a checksum finds."""

import json
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import google_crc32c

from concap_scale.errors import ConcapError
from concap_scale.files import exists, write_file

T = TypeVar("T")

METADATA = "zarr.json"
MENDS_PER_FILE = 2


class Damaged(ConcapError):
    """A file that a finished block wrote is missing or fails its checksum."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(path, reason)
        self.path, self.reason = path, reason

    def __str__(self) -> str:
        return f"{self.path} {self.reason}"


def _checksum(document: Mapping[str, object]) -> int:
    return int(google_crc32c.value(json.dumps(document, sort_keys=True, separators=(",", ":")).encode()))


def write_group(
    folder: Path, document: Mapping[str, object] | None = None, *, staging: Path | None = None, durable: bool = False
) -> None:
    """Make `folder` a zarr group, with `document` and its checksum as the attributes."""
    attributes = {} if document is None else {"concap": document, "crc32c": _checksum(document)}
    text = json.dumps({"zarr_format": 3, "node_type": "group", "attributes": attributes}, indent=1)
    write_file(folder / METADATA, text.encode(), staging=staging, durable=durable)


def read_metadata(folder: Path) -> dict[str, Any]:
    exists(folder / METADATA)  # waits for a file that another host has made
    try:
        metadata = json.loads((folder / METADATA).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        raise Damaged(folder / METADATA, "is missing") from None
    except ValueError:
        metadata = None
    if not isinstance(metadata, dict) or metadata.get("zarr_format") != 3 or "node_type" not in metadata:
        raise Damaged(folder / METADATA, "is not zarr metadata")
    return metadata


def read_attributes(folder: Path) -> dict[str, Any]:
    """Read the attributes of the zarr group in `folder`."""
    metadata = read_metadata(folder)
    if metadata["node_type"] != "group" or not isinstance(metadata.get("attributes"), dict):
        raise Damaged(folder / METADATA, "is not a zarr group")
    return dict(metadata["attributes"])


def read_document(folder: Path) -> dict[str, Any]:
    attributes = read_attributes(folder)
    if "concap" not in attributes or attributes.get("crc32c") != _checksum(attributes["concap"]):
        raise Damaged(folder / METADATA, "fails its checksum")
    return dict(attributes["concap"])


def find_damage(check: Callable[..., object], *args: object) -> list[Damaged]:
    """Return the damage that `check(*args)` raises, as a list that is empty if there is none."""
    try:
        check(*args)
    except Damaged as found:
        return [found]
    return []


def retry_mended(attempt: Callable[[], T], mend: Callable[[Damaged], None]) -> T:
    """Call `attempt` until it meets no damage. `mend` sees to it that the next attempt writes a damaged file again."""
    mended: Counter[Path] = Counter()
    while True:
        try:
            return attempt()
        except Damaged as damage:
            if mended[damage.path] == MENDS_PER_FILE:
                raise ConcapError(f"{damage}, even after it was written again. Check the disk.") from None
            mended[damage.path] += 1
            mend(damage)
