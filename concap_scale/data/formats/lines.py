"""The lines and cells of a text file."""

import csv
import io
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO

from concap_scale.data.container import ReadOptions
from concap_scale.data.formats import numerals
from concap_scale.data.formats.binary import open_stream
from concap_scale.errors import InputError

Row = tuple[int, list[str]]  # a line number, counting from 1, and its cells

_SAMPLE_LINES = 100
_SAMPLE_CHARACTERS = 1 << 18
_LEAST_SAMPLE_LINES = 8
_MAX_LINE_CHARACTERS = 1 << 26
_SAMPLE_BYTES = 1 << 14
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "utf_16_le", "utf_16_be", "cp1252", "latin_1"]


def read_lines(path: Path, errors: str = "backslashreplace") -> Iterator[str]:
    """The file's lines. Among numbers only names can fail to decode, and escaping keeps different names different."""
    with ExitStack() as stack:
        stream = open_stream(path, ReadOptions(stack))[0]
        encoding = _encoding(stream)
        stream.seek(0)
        text = stack.enter_context(io.TextIOWrapper(stream, encoding, errors))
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


def first_lines(path: Path) -> list[str]:
    sample: list[str] = []
    n_lines = size = 0
    for line in read_lines(path):
        sample.append(line)
        n_lines, size = n_lines + any(map(str.isalnum, line)), size + len(line)
        if n_lines >= _SAMPLE_LINES or (size > _SAMPLE_CHARACTERS and n_lines >= _LEAST_SAMPLE_LINES):
            break
    return sample


def declared_delimiter(lines: list[str]) -> str | None:
    """The delimiter that Excel's own hint on the first line names."""
    declared = re.match(r'"?sep=(.)"?\s*$', lines[0]) if lines else None
    return declared[1] if declared else None


def split(lines: Iterable[str], delimiter: str) -> Iterator[Row]:
    """The rows that are not blank, without empty cells at their end."""
    if delimiter == " ":
        lines = (line.replace("\t", " ").strip() for line in lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        while cells and not cells[-1].strip():
            cells.pop()
        if cells:
            yield reader.line_num, cells


def is_comment(cells: list[str]) -> bool:
    return cells[0].lstrip().startswith("#") and not numerals.is_missing(cells[0])


def class_name(cell: str, mark: str, line: int, path: Path) -> str:
    if not cell.strip() or (numerals.is_missing(cell) and cell.strip().lower() not in ("none", "-", ".")):
        raise InputError(f"Line {line} of {path} has no class. Fill it in, or remove the line.")
    value = numerals.parse(cell, mark)
    value = numerals.parse(cell, ",") if value is None else value
    return cell.strip() if value is None else repr(value)
