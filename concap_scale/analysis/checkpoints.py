"""A training's checkpoint files, in natural order."""

import itertools
import os
import re
from collections.abc import Sequence
from pathlib import Path

from concap_scale.errors import InputError

SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".bin", ".pt2", ".pth.tar")

Checkpoints = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def _natural(name: str) -> list[int | str]:
    """Text and numbers by turns, so that epoch10 follows epoch9."""
    return [int(part) if index % 2 else part.casefold() for index, part in enumerate(re.split(r"([0-9]+)", name))]


def find_checkpoints(given: Checkpoints, pattern: str | None = None) -> dict[str, Path]:
    """By name: the files of a folder in natural order, or listed files in the order given."""
    paths = [Path(p).expanduser().absolute() for p in ([given] if isinstance(given, str | os.PathLike) else given)]
    if len(paths) == 1 and paths[0].is_dir():
        return _in_folder(paths[0], pattern)
    if pattern is not None:
        raise InputError("--pattern picks files in one folder of checkpoints. Give that folder, or leave it out.")
    if stray := next((path for path in paths if not path.is_file()), None if paths else "An empty list"):
        raise InputError(f"{stray} is not a checkpoint file. Give one folder of checkpoints, or the files themselves.")
    root = os.path.commonpath([path.parent for path in paths])
    return {str(path.relative_to(root)): path for path in paths}


def _in_folder(folder: Path, pattern: str | None) -> dict[str, Path]:
    try:
        files = [path for path in folder.glob(pattern or "*") if path.is_file() and not path.name.startswith(".")]
    except (ValueError, NotImplementedError):
        raise InputError(f"--pattern is relative to the folder, as in 'epoch*.pt', not {pattern!r}.") from None
    found = {str(path.relative_to(folder)): path for path in files if pattern or path.name.lower().endswith(SUFFIXES)}
    if not found:
        wanted = f"matches {pattern!r}" if pattern else f"ends in {', '.join(SUFFIXES)}"
        raise InputError(f"No file in {folder} {wanted}. Name the checkpoints with --pattern, as in '*/model.pt'.")
    return {name: found[name] for name in sorted(found, key=lambda name: (_natural(name), name))}


def steps_of(names: Sequence[str]) -> list[int]:
    """The first number in the names that rises from each to the next. Failing that, their positions."""
    numbers = ([int(digits) for digits in re.findall(r"[0-9]+", name.removesuffix(".pt2"))] for name in names)
    rising = (column for column in zip(*numbers, strict=False) if all(a < b for a, b in itertools.pairwise(column)))
    return list(next(rising, range(len(names))))
