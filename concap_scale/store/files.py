"""Files that appear whole or not at all, and JSON documents that know when they are damaged."""

import dataclasses
import json
import os
import re
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import google_crc32c

from concap_scale.errors import ConcapError

METADATA = "zarr.json"
PARTIAL = ".partial"

T = TypeVar("T")


class Damaged(ConcapError):
    """A file that a finished block wrote is missing or fails its checksum."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(path, reason)
        self.path, self.reason = path, reason

    def __str__(self) -> str:
        return f"{self.path} {self.reason}"


def partial_name(folder: Path) -> Path:
    return folder / f"{uuid.uuid4().hex}{PARTIAL}"


def is_partial(path: Path) -> bool:
    """Whether this is one of our temporary names, and not a user's `download.partial`."""
    return path.suffix == PARTIAL and re.fullmatch("[0-9a-f]{32}", path.stem) is not None


def write_file(path: Path, *parts: Any, staging: Path | None = None, durable: bool = False) -> None:
    """Write the buffers `parts` under a temporary name in `staging`, then rename.

    Without `durable` a power cut can still leave a torn file, which is why every chunk has a checksum.
    `staging` is never created here: a writer whose staging folder is gone has lost the run, and must fail.
    """
    if staging is None:
        path.parent.mkdir(parents=True, exist_ok=True)
    partial = partial_name(staging or path.parent)
    try:
        with partial.open("wb") as file:
            file.writelines(parts)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.replace(path)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise


def remove_tree(path: Path, staging: Path) -> None:
    """Remove a folder in one step, as far as any reader can tell."""
    if path.exists():
        shutil.rmtree(path.rename(partial_name(staging)))


def _checksum(document: Any) -> int:
    return int(google_crc32c.value(json.dumps(document, sort_keys=True, separators=(",", ":")).encode()))


def write_group(
    folder: Path, document: dict[str, Any] | None = None, *, staging: Path | None = None, durable: bool = False
) -> None:
    """Make `folder` a zarr group, with `document` and its checksum as the attributes."""
    attributes = {} if document is None else {"concap": document, "crc32c": _checksum(document)}
    text = json.dumps({"zarr_format": 3, "node_type": "group", "attributes": attributes}, indent=1)
    write_file(folder / METADATA, text.encode(), staging=staging, durable=durable)


def read_metadata(folder: Path) -> dict[str, Any]:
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
    """Of a group."""
    metadata = read_metadata(folder)
    if metadata["node_type"] != "group" or not isinstance(metadata.get("attributes"), dict):
        raise Damaged(folder / METADATA, "is not a zarr group")
    return dict(metadata["attributes"])


def read_document(folder: Path) -> dict[str, Any]:
    attributes = read_attributes(folder)
    if "concap" not in attributes or attributes.get("crc32c") != _checksum(attributes["concap"]):
        raise Damaged(folder / METADATA, "fails its checksum")
    return dict(attributes["concap"])


def damage(check: Callable[..., object], *args: object) -> list[Damaged]:
    """What `check(*args)` finds: one thing or nothing."""
    try:
        check(*args)
    except Damaged as found:
        return [found]
    return []


def from_known(settings: type[T], document: dict[str, Any]) -> T:
    """A dataclass from JSON. Keys that a later version of the same format has added are ignored."""
    known = {field.name for field in dataclasses.fields(settings)}  # type: ignore[arg-type]
    return settings(**{key: value for key, value in document.items() if key in known})
