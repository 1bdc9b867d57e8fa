"""Finds a training's checkpoint files, and where each stands in the training."""

import functools
import itertools
import os
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from concap_scale.errors import InputError

SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".bin", ".pt2", ".pth.tar")

# A batch after an epoch is a step. Hugging Face's Trainer names its folders checkpoint-500, by the step.
_STEP_WORD = r"(?:steps?|iter(?:ation)?|ep(?:och)?[=_-]?[0-9]+[_-]?batch)[=_-]?|checkpoint-(?=[0-9]+[/\\])"
_STEP = re.compile(rf"(?<![a-z])(?:{_STEP_WORD})([0-9]+)", re.IGNORECASE)
_EPOCH = re.compile(r"(?<![a-z])ep(?:och)?[=_-]?([0-9]+)", re.IGNORECASE)
_ALIAS = re.compile(r"last|latest|best|final", re.IGNORECASE)
_REPLICATE = re.compile(r"(?<![a-z])(?:seed|fold|trial|run)[=_-]?([0-9]+)", re.IGNORECASE)
# Lightning adds -v1 to a name that is taken, which counts nothing.
_ENDING = re.compile(r"\.pt2$|-v[0-9]+\.ckpt$")
_SCORE = re.compile(r"[0-9]+\.[0-9]+(?:e-?[0-9]+)?")
STEP, EPOCH, NUMBER, POSITION = "step", "epoch", "number in the file name", "position among the checkpoints"

Checkpoints = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def _natural(name: str) -> list[int | str]:
    """Split a name into text and numbers by turns, so that epoch10 follows epoch9."""
    return [int(part) if index % 2 else part.casefold() for index, part in enumerate(re.split(r"([0-9]+)", name))]


def split_off_key(given: Checkpoints) -> tuple[list[Path], str | None]:
    """Return the absolute paths, and the key in `FOLDER:KEY` or `FILE:KEY` that picks a state dict in each file."""
    paths, keys = [], set()
    for spec in [given] if isinstance(given, str | os.PathLike) else given:
        if not isinstance(spec, str | os.PathLike):
            raise InputError(f"The checkpoints are files, and one is a {type(spec).__name__}. Save each to a file.")
        whole = Path(spec).expanduser().absolute()
        name, _, key = whole.name.rpartition(":")
        has_key = bool(name) and not whole.exists() and whole.with_name(name).exists()
        paths.append(whole.with_name(name) if has_key else whole)
        keys.add(key if has_key else None)
    if len(keys) > 1:
        raise InputError("The checkpoints are given with different keys. End each in the same :KEY, or none.")
    return paths, keys.pop() if keys else None


def find_checkpoints(paths: Sequence[Path], pattern: str | None = None) -> dict[str, Path]:
    """Return by name the files of a folder in natural order, or listed files in the order given."""
    if len(paths) == 1 and paths[0].is_dir():
        return _in_folder(paths[0], pattern)
    if pattern is not None:
        raise InputError("--pattern picks files in one folder of checkpoints. Give that folder, or leave it out.")
    strays = [str(path) for path in paths if not path.is_file()] if paths else ["An empty list"]
    if strays:
        raise InputError(f"{strays[0]} is not a checkpoint file. Give one folder of them, or the files themselves.")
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
    notes: tuple[str, ...]  # These say which files were left out.


def _numbered(pattern: re.Pattern[str], names: Iterable[str]) -> dict[str, int]:
    """Return the number that the pattern finds in each name that has one."""
    matches = {name: pattern.search(name) for name in names}
    return {name: int(found[1]) for name, found in matches.items() if found}


def _numbers(name: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"[0-9]+", _ENDING.sub("", name))]


def _is_alias(name: str) -> bool:
    return bool(_ALIAS.search(name)) and not (_STEP.search(name) or _EPOCH.search(name))


def _moment(name: str) -> list[int]:
    """Return what a name says of when its file was saved."""
    found = _STEP.search(name) or _EPOCH.search(name)
    return [int(found[1])] if found else _numbers(name)


def _copies(files: dict[str, Path], weights_of: Callable[[Path], Hashable]) -> dict[str, str]:
    """Name the file that each copy repeats. Equal weights at two different steps are a plateau, and not a copy."""
    weights = functools.cache(lambda name: weights_of(files[name]))
    copies: dict[str, str] = {}
    for first, name in itertools.combinations(sorted(files, key=lambda name: (_is_alias(name), len(name))), 2):
        may_repeat = _is_alias(name) or _moment(name) == _moment(first)
        if may_repeat and copies.keys().isdisjoint((first, name)) and weights(name) == weights(first):
            copies[name] = first
    return copies


def _steps(files: dict[str, Path]) -> dict[str, int]:
    """Read each step from the name, or else from the file."""
    from concap_scale.models import saved_step

    named = _numbered(_STEP, files)
    found = {name: named[name] if name in named else saved_step(path) for name, path in files.items()}
    return {name: step for name, step in found.items() if step is not None}


def _global_steps(files: dict[str, Path]) -> dict[str, int]:
    """Return the steps if they count through one training, and otherwise none."""
    steps = _steps(files)
    own = sorted((name for name in steps if not _is_alias(name)), key=steps.__getitem__)
    epochs = list(_numbered(_EPOCH, own).values())
    return steps if len({steps[name] for name in own}) == len(own) and epochs == sorted(epochs) else {}


def _epochs(files: dict[str, Path]) -> dict[str, int]:
    epochs = _numbered(_EPOCH, files)
    return epochs if len(set(epochs.values())) == len(epochs) else {}


def axis_of(steps: dict[str, int]) -> str:
    """Say what the steps of these names count, for a history that does not record it."""
    return EPOCH if steps and _numbered(_EPOCH, steps) == steps else STEP


def _rising_numbers(files: dict[str, Path]) -> dict[str, int]:
    """Find the first whole number in the names that rises from each to the next. A score such as 0.90 is none."""
    every = {name: _numbers(_SCORE.sub("", name)) for name in files}
    numbers = {name: found for name, found in every.items() if found}
    columns = zip(*numbers.values(), strict=False)
    rising = (column for column in columns if all(a < b for a, b in itertools.pairwise(column)))
    return dict(zip(numbers, next(rising, ()), strict=False))


def _places(files: dict[str, Path]) -> tuple[dict[str, int], str]:
    """Choose the axis that places the most files."""
    readers = {STEP: _global_steps, EPOCH: _epochs, NUMBER: _rising_numbers}
    found = []
    for axis in (STEP, EPOCH, NUMBER) if any(map(_STEP.search, files)) else (EPOCH, STEP, NUMBER):
        found.append((readers[axis](files), axis))
        if len(found[-1][0]) == len(files):
            break
    return max(found, key=lambda entry: len(entry[0]))


def _unknown_order(cause: str) -> InputError:
    return InputError(
        f"{cause} List the files in the order of the training, or pick those of one training with --pattern. "
        "The same --out keeps what it has measured. For independent networks, use `concap study`."
    )


def _require_one_training(names: Iterable[str]) -> None:
    """Refuse names that give different seeds, folds, trials or runs."""
    numbered = [name for name in names if _REPLICATE.search(name)]
    for name, other in itertools.pairwise(numbered):
        if _REPLICATE.findall(name) != _REPLICATE.findall(other):
            raise _unknown_order(f"{name} and {other} are named as different trainings, which have no order.")


def _one_file_at_each(places: dict[str, int], axis: str) -> dict[int, str]:
    """Return the file at each place, in order. A `last` or `best` gives way to another, and other ties are refused."""
    at_place: dict[int, str] = {}
    for name in sorted(places, key=lambda name: (places[name], _is_alias(name))):
        first = at_place.setdefault(places[name], name)
        if first != name and _is_alias(first) == _is_alias(name):
            raise _unknown_order(
                f"{first} and {name} are both at {axis} {places[name]}, so the folder may hold several trainings."
            )
    return at_place


def place_checkpoints(
    paths: Sequence[Path], pattern: str | None = None, weights_of: Callable[[Path], Hashable] = Path.read_bytes
) -> Timeline:
    """Place the checkpoints. Listed files stay as they are; a folder's are sorted by step, without copies.

    A folder is refused if it shows several trainings, or no order. `weights_of` gives equal values for files that hold
    the same weights.
    """
    files = find_checkpoints(paths, pattern)
    if not paths[0].is_dir():
        places, axis = _places(files)
        if len(places) < len(files):
            return Timeline(files, list(range(len(files))), POSITION, ())
        return Timeline(files, list(places.values()), axis, ())
    _require_one_training(files)
    copies = _copies(files, weights_of)
    files = {name: path for name, path in files.items() if name not in copies}
    places, axis = _places(files)
    if axis == NUMBER or not places:  # Another number that rises does not undo a tie of steps or epochs.
        _one_file_at_each(_steps(files), STEP)
        _one_file_at_each(_numbered(_EPOCH, files), EPOCH)
    if len(files) == 1 and not places:
        places, axis = dict.fromkeys(files, 0), POSITION
    unplaced = [name for name in files if name not in places]
    # A few files without a place must not cost the others theirs.
    if unplaced and len(places) <= max(1, sum(not _is_alias(name) for name in unplaced)):
        raise _unknown_order(
            f"The order of the checkpoints is unknown: {unplaced[0]} has no step or epoch that places it, and no "
            "number rises through all the names. A step inside a file that needs --allow-pickle is not read."
        )
    at_step = _one_file_at_each(places, axis)
    copies |= {name: at_step[step] for name, step in places.items() if at_step[step] != name}
    notes = [f"{name} was left out, since it repeats {other}." for name, other in copies.items()]
    notes += [
        f"{name} was left out, since it has no {axis}. List the files in order to measure it." for name in unplaced
    ]
    return Timeline({name: files[name] for name in at_step.values()}, list(at_step), axis, tuple(notes))
