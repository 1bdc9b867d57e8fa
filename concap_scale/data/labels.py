"""A user's label matrix: any integer ids, renumbered from 0."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import xxhash

from concap_scale.data.blocks import blocks
from concap_scale.data.dataset import Dataset
from concap_scale.errors import InputError

MAX_CLASSES = 65_536
_TABLE_SPAN = 1 << 20  # ids closer together than this are renumbered through a table


@dataclass(frozen=True)
class LabelScan:
    ids: list[int]  # ascending
    fingerprint: str


def _integers(block: np.ndarray, first_row: int) -> tuple[np.ndarray, int, int]:
    """The block in the smallest type that holds it, whatever the container's, with its least and greatest id."""
    if block.dtype.kind == "f":
        whole = np.isfinite(block) & (block == np.round(block)) & (np.abs(block) <= np.float64(2**53))
        if not whole.all():
            row, column = divmod(int(whole.argmin()), block.shape[1])
            value = "NaN" if np.isnan(block[row, column]) else block[row, column]
            raise InputError(
                f"Label [{first_row + row}, {column}] is {value}, but labels are integer class ids. "
                "For a matrix of similarities use --matrix."
            )
    low, high = int(block.min()), int(block.max())
    candidates = ("u1", "i1", "<u2", "<i2", "<i4", "<i8", "<u8")
    dtype = next(kind for kind in candidates if np.iinfo(kind).min <= low and high <= np.iinfo(kind).max)
    return block.astype(dtype, copy=False), low, high


def scan_labels(
    dataset: Dataset, on_rows: Callable[[int], None] | None = None, *, first_block_only: bool = False
) -> LabelScan:
    """One pass that finds the ids in use, and fingerprints the values."""
    if len(dataset.shape) != 2 or 0 in dataset.shape:
        raise InputError(
            f"The labels have shape {dataset.shape}. Expected N x M: a row per concept, a column per point."
        )
    ids: set[int] = set()
    digest = xxhash.xxh3_128("{}x{}".format(*dataset.shape).encode())
    for start, stored in blocks(dataset):
        block, low, high = _integers(stored, start)
        digest.update(block.dtype.str.encode())
        digest.update(block.data)
        for sample in (block[0], block):  # usually the first row has them all, and the block needs no sorting
            if high - low >= len(ids) or not ids.issuperset(range(low, high + 1)):
                ids.update(np.unique(sample).tolist())
        if len(ids) > MAX_CLASSES:
            raise InputError(
                f"The labels use more than {MAX_CLASSES:,} different ids, which is the limit. "
                "Only equality within a column matters, so number each column's classes from 0."
            )
        if first_block_only:
            break
        if on_rows is not None:
            on_rows(len(block))
    return LabelScan(sorted(ids), digest.hexdigest())


def renumber(block: np.ndarray, ids: list[int], out: np.ndarray) -> None:
    """Write into `out` the position in `ids` of each label."""
    if ids[0] == 0 and ids[-1] == len(ids) - 1:
        out[:] = block
    elif ids[-1] - ids[0] < _TABLE_SPAN and ids[-1] < 1 << 63:
        table = np.zeros(ids[-1] - ids[0] + 1, out.dtype)
        table[np.array(ids) - ids[0]] = np.arange(len(ids))
        out[:] = table[block.astype(np.int64) - ids[0]]
    else:
        out[:] = np.searchsorted(np.array(ids, block.dtype), block)
