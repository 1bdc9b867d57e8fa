"""Reading the points' true classes as integers, however they are written."""

import unicodedata
import warnings

import numpy as np

from concap_scale.data.blocks import blocks
from concap_scale.data.dataset import Dataset
from concap_scale.errors import ConcapWarning, InputError

_SUM_TOLERANCE = 1e-2


def read_targets(dataset: Dataset) -> np.ndarray:
    """The (N,) int64 classes given by class numbers, one-hot rows or names. Names are numbered in sorted order."""
    if len(dataset.shape) > 2:
        raise InputError(f"The targets have shape {dataset.shape}. Expected one class or one-hot row per point.")
    parts = [_one_per_row(block, start) for start, block in blocks(dataset)]
    values = np.concatenate(parts)
    if values.dtype.kind not in "biuf":
        values = _from_text(values)
    with np.errstate(invalid="ignore"):
        classes = values.astype(np.int64)
    if (wrong := np.flatnonzero(classes != values)).size:
        raise InputError(
            f"The target of row {wrong[0]:,} is {values[wrong[0]]}. Expected whole class numbers, class names "
            "or one-hot rows; leave the targets out if the task has no classes."
        )
    return classes


def _one_per_row(block: np.ndarray, start: int) -> np.ndarray:
    if block.size == len(block):
        return block.reshape(-1)
    fits = np.zeros(len(block), bool)
    if block.dtype.kind in "biuf":
        fits = (block >= 0).all(axis=1) & (np.abs(block.sum(axis=1, dtype=float) - 1) <= _SUM_TOLERANCE)
    if not fits.all():
        raise InputError(
            f"The targets have {block.shape[1]:,} columns, but row {start + int(fits.argmin()):,} is not "
            "one-hot. Give one class per point."
        )
    return block.argmax(axis=1)


def _from_text(values: np.ndarray) -> np.ndarray:
    names = [v.decode(errors="replace") if isinstance(v, bytes) else v for v in values.tolist()]
    for row, name in enumerate(names):
        if name is None or str(name).strip().lower() in ("", "nan", "<na>", "n/a", "#n/a"):
            raise InputError(f"Row {row:,} has no target. Give every point a class, or remove that row.")
    text = np.array([unicodedata.normalize("NFKC", str(name)).strip() for name in names])
    try:
        return text.astype(np.float64)
    except ValueError:
        classes, numbers = np.unique(text, return_inverse=True)
    _warn_of_respellings(classes.tolist())
    return numbers


def _warn_of_respellings(classes: list[str]) -> None:
    """Warn of names that differ only in spelling. They are not merged, since 'a' and 'A' may be two classes."""
    spellings: dict[str, str] = {}
    for name in classes:
        first = spellings.setdefault(" ".join(name.casefold().rstrip(".,;").split()), name)
        if first != name:
            message = f"The classes {first!r} and {name!r} count as two. Spell them alike if they are one."
            warnings.warn(message, ConcapWarning, stacklevel=3)
            return
