"""Files and folders that appear, and vanish, whole or not at all."""

import os
import re
import shutil
import uuid
from pathlib import Path
from typing import Any

PARTIAL = ".partial"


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
