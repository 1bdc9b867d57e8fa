"""Reads the points' true classes as integers, however they are written."""

import unicodedata
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from concap_scale.data.arrays import SlicedArray, are_one_hot
from concap_scale.data.blocks import Dataset, read_blocks
from concap_scale.data.contents import ModelTraits, list_names
from concap_scale.errors import Doubt, InputError

UNLABELLED = (-1, -100)  # as scikit-learn and torch mark a point without a class
GIVE_CLASSES = "Give the names in the model's order with --classes."
_NO_TARGET = "Row {:,} has no target. Give every point a class, or remove that row."


class NamedClasses(SlicedArray):
    """Targets that are positions in a list of names. `stored` says that the data's author chose those numbers."""

    def __init__(self, numbers: np.ndarray, names: Sequence[str], *, stored: bool = False) -> None:
        super().__init__(numbers)
        self.names, self.stored = list(names), stored


def read_categories(codes: np.ndarray, categories: Sequence[object], *, ordered: bool) -> Dataset:
    """Return the targets in a categorical column: its values if they are numbers, and otherwise its codes."""
    if (codes < 0).any():
        raise InputError(_NO_TARGET.format(codes.argmin()))
    try:
        return SlicedArray(np.array(categories, np.float64)[codes])
    except (TypeError, ValueError):
        return NamedClasses(codes, list(map(str, categories)), stored=ordered)


@dataclass(frozen=True, eq=False)
class Classes:
    """The points' (N,) int64 classes, and the name of each number.

    `is_assumed` says that the names were numbered without the model. `suspicions` are reasons to think that it numbers
    them otherwise, which only its predictions can dispel.
    """

    values: np.ndarray
    names: dict[int, str] = field(default_factory=dict)
    is_assumed: bool = False
    suspicions: tuple[Doubt, ...] = ()


def read_targets(
    dataset: Dataset,
    given: Sequence[str] | None,
    model: Callable[[], ModelTraits],
    training: Mapping[int, str] | None,
    *,
    keeps_numerals: bool,
) -> Classes:
    """Read classes that are written as numbers, one-hot rows or names.

    Names get their positions in `given`, or else the numbers that they have in `training` or in the model. Without
    those they keep the data's order, or are sorted. With `keeps_numerals`, a name such as "7" is class 7.
    """
    if len(dataset.shape) > 2:
        raise InputError(f"The targets have shape {dataset.shape}. Expected one class or one-hot row per point.")
    values = np.concatenate([_collapse_one_hot(block, start) for start, block in read_blocks(dataset)])
    names, stored = (dataset.names, dataset.stored) if isinstance(dataset, NamedClasses) else ([], False)
    if values.dtype.kind not in "biuf":
        values, names = _number_texts(values)
    classes = _require_whole(values)
    codes, first_rows = np.unique(classes, return_index=True)
    used = {n: names[n] for n in codes.tolist() if 0 <= n < len(names)}
    if given is not None:
        return _number_as_given(classes, used, given)
    if not names:
        return Classes(classes)
    model_names = model().class_names
    numbers = _match_names(used, training or {})
    if len(numbers) < len(used):
        numbers = _match_names(used, model_names)
    are_numerals = all(map(str.isdecimal, names))
    follows_numbers = training == {}  # The training data has classes that are only numbers, or none.
    if len(numbers) < len(used) and are_numerals and not stored and (keeps_numerals or follows_numbers):
        numbers = {n: int(name) for n, name in used.items()}
    if len(numbers) == len(used):
        return Classes(_renumber(classes, numbers), _sort_names({number: used[n] for n, number in numbers.items()}))
    if training:
        unknown = list_names(name for name in used.values() if name not in training.values())
        raise InputError(
            f"The training data has no class {unknown}, only {list_names(training.values())}. Name the classes alike, "
            "or list them all with --classes."
        )
    suspicions = _find_respelling(names)
    advice = f"They would be numbered {list_names(f'{n} = {name}' for n, name in used.items())}. {GIVE_CLASSES}"
    is_by_appearance = names != sorted(names) and (np.diff(first_rows) > 0).all()
    is_sorted_as_text = are_numerals and names != sorted(names, key=int)
    if model_names:
        unknown = list_names(name for n, name in used.items() if n not in numbers)
        cause = f"The classes {unknown} match none of the model's, {list_names(model_names.values())}."
        suspicions.append(Doubt("class_names_unmatched", f"{cause} {advice}"))
    elif not stored and (is_by_appearance or is_sorted_as_text or follows_numbers):
        suspicions.append(Doubt("class_order", f"The names of the classes could be in several orders. {advice}"))
    return Classes(classes, _sort_names(dict(enumerate(names))), True, tuple(suspicions))


def _number_as_given(classes: np.ndarray, used: dict[int, str], given: Sequence[str]) -> Classes:
    """Number the classes as --classes does. Numbers count as names too, if it lists them all."""
    order, spelt = dict(enumerate(given)), used
    if not used:
        spelt = {n: str(n) for n in np.unique(classes).tolist() if n not in UNLABELLED or str(n) in given}
    numbers = _match_names(spelt, order)
    if len(numbers) == len(spelt):
        return Classes(_renumber(classes, numbers), _sort_names(order))
    if used or all(name.removeprefix("-").isdecimal() for name in given):
        unknown = list_names(name for n, name in spelt.items() if n not in numbers)
        raise InputError(f"The targets have the classes {unknown}, which --classes lacks. It has {list_names(given)}.")
    return Classes(classes, order)


def _renumber(classes: np.ndarray, numbers: Mapping[int, int]) -> np.ndarray:
    codes, places = np.unique(classes, return_inverse=True)
    return np.array([numbers.get(code, code) for code in codes.tolist()], np.int64)[places]


def has_class(targets: np.ndarray) -> np.ndarray:
    """Flag the labelled points. Where the targets are -1 and 1 and nothing else, both are classes."""
    are_signs = set(np.unique(targets).tolist()) == {-1, 1}
    return ~np.isin(targets, () if are_signs else UNLABELLED)


def _sort_names(names: dict[int, str]) -> dict[int, str]:
    """Order the names by number. Return none if each only spells its own number."""
    return {} if all(name.isdecimal() and int(name) == n for n, name in names.items()) else dict(sorted(names.items()))


def _require_whole(values: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        classes = values.astype(np.int64)
    if (classes != values).any():
        row = (classes != values).argmax()
        cause = ", so the targets look like a regression's" if np.isfinite(values[row]) else ""
        raise InputError(
            f"The target of row {row:,} is {values[row]}{cause}. Expected whole class numbers, class names or one-hot "
            "rows. If the task has no classes, leave the targets out (a column of the data with --drop-column)."
        )
    return classes


def _collapse_one_hot(block: np.ndarray, start: int) -> np.ndarray:
    if block.size == len(block):
        return block.reshape(-1)
    fits = are_one_hot(block)
    if not fits.all():
        raise InputError(
            f"The targets have {block.shape[1]:,} columns, but row {start + int(fits.argmin()):,} is not one-hot, as "
            "in a multi-label task or a regression. Give one class per point, or leave the targets out."
        )
    return block.argmax(axis=1)


def _number_texts(values: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Return the numbers that the texts spell, or else each text's position among the sorted names, and the names."""
    names = [v.decode(errors="replace") if isinstance(v, bytes) else v for v in values.tolist()]
    for row, name in enumerate(names):
        if name is None or str(name).strip().lower() in ("", "nan", "<na>", "n/a", "#n/a"):
            raise InputError(_NO_TARGET.format(row))
    text = np.array([unicodedata.normalize("NFKC", str(name)).strip() for name in names])
    try:
        return text.astype(np.float64), []
    except ValueError:
        labelled = ~np.isin(text, [str(form(mark)) for mark in UNLABELLED for form in (int, float)])
    classes = np.unique(text[labelled])
    return np.where(labelled, np.searchsorted(classes, text), -1), classes.tolist()


def _find_respelling(names: list[str]) -> list[Doubt]:
    """Return a fault if two names differ only in spelling. They are not merged: 'a' and 'A' may be two classes."""
    spellings: dict[str, str] = {}
    for name in names:
        first = spellings.setdefault(" ".join(name.casefold().rstrip(".,;").split()), name)
        if first != name:
            text = f"The classes {first!r} and {name!r} would count as two."
            return [Doubt("class_spelling", f"{text} Spell them alike, or list them with --classes.")]
    return []


def _match_names(names: Mapping[int, str], order: Mapping[int, str]) -> dict[int, int]:
    """Map each name to the one class of `order` that is spelt so: exactly, else in any case, else as a synonym."""
    exact, loose, synonyms = (defaultdict[str, set[int]](set) for _ in range(3))
    for number, name in order.items():
        exact[name].add(number)
        loose[_fold_name(name)].add(number)
        for synonym in name.split(","):
            synonyms[_fold_name(synonym)].add(number)
    matches = {n: exact[name] or loose[_fold_name(name)] or synonyms[_fold_name(name)] for n, name in names.items()}
    return {n: min(found) for n, found in matches.items() if len(found) == 1}


def _fold_name(name: str) -> str:
    return " ".join(name.replace("_", " ").casefold().split())
