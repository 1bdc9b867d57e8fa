"""CSV and TSV as people save them, parsed once into a temporary file."""

import io
import math
import re
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

import numpy as np

from concap_scale.data.arrays import SlicedArray
from concap_scale.data.container import Contents, ReadOptions
from concap_scale.data.dataset import Dataset
from concap_scale.data.formats import numerals
from concap_scale.data.formats.binary import open_stream
from concap_scale.data.formats.raw import Spool
from concap_scale.data.formats.table_layout import Row, TableLayout, find_delimiter, find_layout, is_comment, split
from concap_scale.errors import InputError

SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".dat", ".data")

_SAMPLE_LINES = 100
_SAMPLE_CHARACTERS = 1 << 18
_LEAST_SAMPLE_LINES = 8
_MAX_LINE_CHARACTERS = 1 << 26
_FLUSH_VALUES = 1 << 17
_TOTALS = ("total", "totals", "sum", "grand total")
_SAMPLE_BYTES = 1 << 14
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "utf_16_le", "utf_16_be", "cp1252", "latin_1"]


def open_table(path: Path, key: str | None, options: ReadOptions) -> Contents:
    """Parse the table into a temporary file. For targets, `key` names the one column to read."""
    if key is not None and not options.classes:
        raise InputError(f"{path}:{key} is one column, which only --targets takes. Leave the key out.")
    sample = _first_lines(path)
    declared = re.match(r'"?sep=(.)"?\s*$', sample[0]) if sample else None  # Excel's own hint
    delimiter = declared[1] if declared else find_delimiter(sample)
    rows = list(split(sample, delimiter))[bool(declared) :]
    label = key if options.classes else options.label_column
    one_column = key is not None or (options.classes and _has_one_column(rows))
    layout = find_layout(rows, label, path, only_label=one_column)
    mark = _decimal_mark(path, delimiter, layout)

    spool, pending, names = Spool(options.stack), [], []
    whole, line = True, 0
    for line, cells in _data_rows(path, delimiter, layout):
        if layout.label is not None:
            names.append(_class_name(cells[layout.label], mark, line, path))
        pending.append(_numbers(cells, mark, line, layout, path))
        if len(pending) * (1 + len(layout.values)) >= _FLUSH_VALUES:
            whole &= _flush(pending, spool)
    whole &= _flush(pending, spool)
    if names and names[-1].lower().rstrip(":") in _TOTALS and names.count(names[-1]) == 1:
        raise InputError(f"Line {line} of {path} is a row of totals, not a point. Remove it.")
    targets = SlicedArray(np.array(names)) if names else None
    if one_column and targets is not None:
        return Contents(targets)
    return Contents(_Integers(spool.finish()) if whole else spool.finish(), targets, has_columns=True)


def _has_one_column(rows: list[Row]) -> bool:
    """Whether the table has a single column, apart from the index that pandas writes under an empty name."""
    widths = {len(cells) for _, cells in rows[len(rows) // 2 :]}
    return widths == {1} or (widths == {2} and not rows[0][1][0].strip())


def _lines(path: Path) -> Iterator[str]:
    with ExitStack() as stack:
        stream = open_stream(path, ReadOptions(stack))[0]
        encoding = _encoding(stream)
        stream.seek(0)
        # Only names can hold bytes that do not decode, and escaping those keeps different names different.
        text = stack.enter_context(io.TextIOWrapper(stream, encoding, errors="backslashreplace"))
        while line := text.readline(_MAX_LINE_CHARACTERS):
            if len(line) == _MAX_LINE_CHARACTERS or "\0" in line:
                raise InputError(f"{path} is not a text table. Export it as CSV, or give it its right suffix.")
            yield line.lstrip("\ufeff").rstrip("\x1a")


def _encoding(stream: IO[bytes]) -> str:
    from charset_normalizer import from_bytes

    # The sample ends with a line, so that it cuts no character in two. In UTF-16 a line end takes two bytes.
    sample = stream.read(_SAMPLE_BYTES) + stream.readline(_SAMPLE_BYTES)
    sample = sample.removesuffix(b"\n") if len(sample) % 2 else sample
    # The library ranks by likeness to prose, which a table lacks, so nothing is rejected and UTF-8 comes first.
    matches = from_bytes(sample, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
    return min(matches, key=lambda match: match.encoding != "utf_8" or "\0" in str(match)).encoding


def _first_lines(path: Path) -> list[str]:
    sample: list[str] = []
    n_lines = size = 0
    for line in _lines(path):
        sample.append(line)
        n_lines, size = n_lines + any(map(str.isalnum, line)), size + len(line)
        if n_lines >= _SAMPLE_LINES or (size > _SAMPLE_CHARACTERS and n_lines >= _LEAST_SAMPLE_LINES):
            break
    return sample


def _data_rows(path: Path, delimiter: str, layout: TableLayout) -> Iterator[Row]:
    for line, cells in split(_lines(path), delimiter):
        if line < layout.first_line:
            continue
        if is_comment(cells) and (layout.label != 0 or len(cells) != layout.width):
            continue
        named = layout.header[-1:] == [cells[-1].strip()] and not numerals.is_number(cells[-1])
        if named and [cell.strip() for cell in cells] == layout.header:
            continue  # Files that were joined end to end repeat their header.
        if len(cells) > layout.width or any(cells[c].strip() for c in layout.unused if c < len(cells)):
            raise InputError(
                f"Line {line} of {path} has more values than the {layout.width - len(layout.unused)} of the "
                "other lines. Remove the extra ones; a decimal comma in a comma-separated file needs quotes."
            )
        yield line, cells + [""] * (layout.width - len(cells))


def _decimal_mark(path: Path, delimiter: str, layout: TableLayout) -> str:
    """The file's decimal mark, as shown by the first number that can be read in only one way."""
    doubtful = None
    for line, cells in _data_rows(path, delimiter, layout):
        joined = "".join(cells)
        if "." not in joined and "," not in joined:
            continue
        for cell in (cells[c] for c in layout.values if "." in cells[c] or "," in cells[c]):
            marks = numerals.marks(cell)
            if len(marks) == 1:
                return marks[0]
            if marks and ("," in cell or delimiter == ";"):
                doubtful = doubtful or (line, cell.strip())
    if doubtful:
        raise InputError(
            f"Line {doubtful[0]} of {path} has {doubtful[1]!r}, and nothing in the file shows whether that mark "
            "is a decimal one or groups thousands. Save it comma-separated, with decimal points and no grouping."
        )
    return "."


def _numbers(cells: list[str], mark: str, line: int, layout: TableLayout, path: Path) -> list[float]:
    texts = [cells[c] for c in layout.values]
    joined = "".join(texts)
    if "_" not in joined and (mark == "." or "." not in joined):
        with suppress(ValueError):
            return list(map(float, texts if mark == "." else [text.replace(",", ".") for text in texts]))
    values = []
    for c, text in zip(layout.values, texts, strict=True):
        if (value := numerals.parse(text, mark)) is None:
            if numerals.is_missing(text):
                problem = "has no value. Fill it in, or remove the line"
            elif numerals.is_number(text):
                problem = f"has {text!r}, but earlier numbers have the decimal mark {mark!r}. Use one mark"
            else:
                problem = f"has {text[:40]!r}, which is not a number. Correct it, or remove the line"
            raise InputError(f"Line {line} of {path}, {layout.column(c)}, {problem}.")
        values.append(value)
    return values


def _class_name(cell: str, mark: str, line: int, path: Path) -> str:
    if not cell.strip() or (numerals.is_missing(cell) and cell.strip().lower() not in ("none", "-", ".")):
        raise InputError(f"Line {line} of {path} has no class. Fill it in, or remove the line.")
    value = numerals.parse(cell, mark)
    value = numerals.parse(cell, ",") if value is None else value
    return cell.strip() if value is None else repr(value)


def _flush(pending: list[list[float]], spool: Spool) -> bool:
    """Moves rows to the spool, and says whether all their values are whole."""
    if not pending:
        return True
    rows = np.array(pending, np.float64)
    pending.clear()
    spool.append(rows)
    return bool(((rows == np.rint(rows)) & (np.abs(rows) <= 2**53)).all())


class _Integers:
    """A table whose values are all whole, read as integers."""

    dtype = np.dtype(np.int64)

    def __init__(self, floats: Dataset) -> None:
        self._floats, self.shape = floats, floats.shape

    def read(self, start: int, stop: int) -> np.ndarray:
        return self._floats.read(start, stop).astype(np.int64)
