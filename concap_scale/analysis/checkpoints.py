"""A training's checkpoint files, and where each stands in the training."""

import filecmp
import itertools
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from concap_scale.errors import InputError

SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".bin", ".pt2", ".pth.tar")

# Hugging Face's Trainer names its folders checkpoint-500, by the step.
_STEP = re.compile(r"(?<![a-z])(?:steps?[=_-]?|iter(?:ation)?[=_-]?|checkpoint-(?=[0-9]+[/\\]))([0-9]+)", re.IGNORECASE)
_EPOCH = re.compile(r"(?<![a-z])ep(?:och)?[=_-]?([0-9]+)", re.IGNORECASE)
_ALIAS = re.compile(r"last|latest|best|final", re.IGNORECASE)
STEP, EPOCH, NUMBER, POSITION = "step", "epoch", "number in the file name", "position among the checkpoints"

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


@dataclass(frozen=True)
class Timeline:
    """The checkpoints to measure, by name and in order, with the place of each along `axis`."""

    files: dict[str, Path]
    steps: list[int]
    axis: str
    duplicates: dict[str, str]  # Each file that was left out has the name of the one that it repeats.


def _number(pattern: re.Pattern[str], name: str) -> int | None:
    return int(found[1]) if (found := pattern.search(name)) else None


def _rising_number(names: Sequence[str]) -> list[int] | None:
    """Find the first number in the names that rises from each to the next. Lightning's -v1 counts nothing."""
    numbers = ([int(n) for n in re.findall(r"[0-9]+", re.sub(r"\.pt2$|-v[0-9]+\.ckpt$", "", name))] for name in names)
    rising = (column for column in zip(*numbers, strict=False) if all(a < b for a, b in itertools.pairwise(column)))
    return list(next(rising, ())) or None


def _global_steps(files: dict[str, Path], aliases: list[str]) -> dict[str, int] | None:
    """Read each step from the name, or else from the file. Return None unless they count through one training."""
    from concap_scale.models import saved_step

    steps = {}
    for name, path in files.items():
        if (step := _number(_STEP, name)) is None and (step := saved_step(path)) is None:
            return None
        steps[name] = step
    own = sorted((name for name in files if name not in aliases), key=steps.__getitem__)
    epochs = [epoch for name in own if (epoch := _number(_EPOCH, name)) is not None]
    return steps if len({steps[name] for name in own}) == len(own) and epochs == sorted(epochs) else None


def _places(files: dict[str, Path], aliases: list[str]) -> tuple[list[int], str]:
    names, rising = list(files), _rising_number(list(files))
    if (any(map(_STEP.search, names)) or not rising) and (steps := _global_steps(files, aliases)):
        return list(steps.values()), STEP
    if rising:
        return rising, EPOCH if rising == [_number(_EPOCH, name) for name in names] else NUMBER
    return list(range(len(names))), POSITION


def timeline(given: Checkpoints, pattern: str | None = None) -> Timeline:
    """Place the checkpoints. Listed files stay as they are; a folder's are sorted by step, without duplicates."""
    files, paths = find_checkpoints(given, pattern), [given] if isinstance(given, str | os.PathLike) else given
    aliases = [name for name in files if _ALIAS.search(name) and not (_STEP.search(name) or _EPOCH.search(name))]
    if not Path(paths[0]).expanduser().is_dir():
        return Timeline(files, *_places(files, aliases), {})
    duplicates = {
        alias: name
        for alias, name in itertools.product(aliases, files)
        if name not in aliases and filecmp.cmp(files[alias], files[name], shallow=False)
    }
    files = {name: path for name, path in files.items() if name not in duplicates}
    steps, axis = _places(files, aliases)
    at_step: dict[int, str] = {}
    for step, name in sorted(zip(steps, files, strict=True), key=lambda entry: (entry[0], entry[1] in aliases)):
        if at_step.setdefault(step, name) != name:
            duplicates[name] = at_step[step]
    return Timeline({name: files[name] for name in at_step.values()}, list(at_step), axis, duplicates)
