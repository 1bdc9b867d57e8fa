"""Files that appear whole or not at all, and JSON documents that know when they are damaged."""

import json
import os
import shutil
import uuid
from pathlib import Path
from typing import Any

import google_crc32c

from concap_scale.errors import ConcapError

METADATA = "zarr.json"
PARTIAL = ".partial"


class Damaged(ConcapError):
    """A file that a finished block wrote is missing or fails its checksum."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(path, reason)
        self.path, self.reason = path, reason

    def __str__(self) -> str:
        return f"{self.path} {self.reason}"


def partial_name(folder: Path) -> Path:
    return folder / f"{uuid.uuid4().hex}{PARTIAL}"


def write_file(path: Path, *parts: Any, staging: Path | None = None, durable: bool = False) -> None:
    """Write the buffers `parts` under a temporary name in `staging`, then rename.

    Without `durable` a power cut can still leave a torn file, which is why every chunk has a checksum.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = partial_name(staging or path.parent)
    try:
        with partial.open("wb") as file:
            file.writelines(parts)
            if durable:
                file.flush()
                os.fsync(file.fileno())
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
    except FileNotFoundError:
        raise Damaged(folder / METADATA, "is missing") from None
    except ValueError:
        metadata = None
    if not isinstance(metadata, dict) or metadata.get("zarr_format") != 3 or "node_type" not in metadata:
        raise Damaged(folder / METADATA, "is not zarr metadata")
    return metadata


def read_document(folder: Path) -> dict[str, Any]:
    attributes = read_metadata(folder).get("attributes", {})
    if "concap" not in attributes or attributes.get("crc32c") != _checksum(attributes["concap"]):
        raise Damaged(folder / METADATA, "fails its checksum")
    return dict(attributes["concap"])
