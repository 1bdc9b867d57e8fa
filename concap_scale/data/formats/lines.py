"""Splits a text file into rows and cells, after finding its encoding and its delimiter."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

from concap_scale.data.columns import ID_NAMES, LABEL_LIKE_NAMES, TEXT_NAMES
from concap_scale.data.contents import account_for, list_names, reading
from concap_scale.data.formats import numerals
from concap_scale.data.formats.binary import open_stream
from concap_scale.errors import InputError
from concap_scale.remarks import note

Row = tuple[int, list[str]]  # the number of its last line, counting from 1, and its cells

USUAL_NAMES = (*LABEL_LIKE_NAMES, *ID_NAMES, *TEXT_NAMES)
MOST_TITLE_ROWS = 5
_SAMPLE_LINES = 100
_SAMPLE_CHARACTERS = 1 << 18
_LEAST_SAMPLE_LINES = 8
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
_DELIMITERS = "\t;|,"  # earlier ones win, since a comma may be a decimal mark
_ONE_COLUMN = "\0"  # a delimiter that no line holds


class TextTable:
    """A text file that is read as rows, any number of times. `prose` says that its cells may be sentences.

    Attributes:
        sample: The first rows, from which a reader works out the layout.
    """

    def __init__(self, path: Path, encoding: str | None = None, *, prose: bool = False) -> None:
        self.path, self._encoding = path, encoding or _find_encoding(path)
        self._skipped: dict[int, str] = {}
        self._broken: set[int] = set()  # the rows that have a line break within quotes
        lines = _take_sample(self._read_lines())
        self._declared = re.match(r'"?sep=(.)"?\s*$', lines[0]) if lines else None  # Excel's own hint
        self.delimiter = self._declared[1] if self._declared else _find_delimiter(lines, prose=prose)
        self._strict, self._quoted = prose, True
        if prose and self.delimiter in ("\t", _ONE_COLUMN):  # In such corpora, quotation marks are often just text.
            try:
                for _ in self.rows():
                    pass
            except InputError:
                self._quoted = False
                self._broken.clear()
        self.sample = list(takewhile(lambda row: row[0] <= len(lines), self.rows())) or list(islice(self.rows(), 2))

    def _read_lines(self) -> Iterator[str]:
        with ExitStack() as stack, reading(self.path, "Give its own encoding with --encoding."):
            for line in io.TextIOWrapper(open_stream(self.path, stack)[0], self._encoding):
                yield line.lstrip("\ufeff").rstrip("\x1a")

    def rows(self) -> Iterator[Row]:
        """Yield the rows that are not blank, without empty cells at their end."""
        reader, previous = _split_lines(self._read_lines(), self.delimiter, quoted=self._quoted, strict=self._strict), 0
        try:
            for cells in reader:
                if reader.line_num > previous + 1:
                    self._broken.add(reader.line_num)
                previous = reader.line_num
                while cells and not cells[-1].strip():
                    cells.pop()
                if cells and not (self._declared and reader.line_num == 1):
                    yield reader.line_num, cells
        except csv.Error as error:
            raise InputError(
                f"Line {reader.line_num} of {self.path} cannot be read ({error}). Put each text in double quotes and "
                "double the quotes inside it, or save the table as Parquet."
            ) from error

    def data_rows(self, first_line: int, header: list[str], is_remark: Callable[[list[str]], bool]) -> Iterator[Row]:
        """Yield the rows from `first_line` on, without remarks or the header, which files joined end to end repeat."""
        last_name = header[-1] if header and not numerals.is_number(header[-1]) else None
        for line, cells in self.rows():
            is_header = cells[-1].strip() == last_name and [cell.strip() for cell in cells] == header
            if line >= first_line and not is_header and not is_remark(cells):
                yield line, cells
            elif line >= first_line or not is_header:
                self._skipped[line] = f"{line} ({' '.join(cells).strip()[:30]!r})"

    def account_for_lines(self, header: list[str]) -> None:
        """Name the lines that `data_rows` has passed over, apart from the header, and those that it has joined."""
        account_for(
            self._skipped.values(), (), "line", f"{self.path} (headed {list_names(header)})" if header else self.path
        )
        if self._encoding.lower() in ("cp1252", "windows-1252"):
            note(f"{self.path} is read as Windows-1252. If it has another encoding, give --encoding.")
        if self._broken:
            lines = list_names(map(str, sorted(self._broken)))
            note(f"In {self.path}, quotes join several lines into each of the rows that end on these lines: {lines}.")


def _find_encoding(path: Path) -> str:
    import chardet

    with ExitStack() as stack:
        content = open_stream(path, stack)[0].read().rstrip(b"\x1a")  # without the mark that ends a DOS file
    encoding = chardet.detect(content, max_bytes=len(content) or 1, include_encodings=_ENCODINGS)["encoding"]
    if encoding is None:
        raise InputError(
            f"{path} is not a text table in UTF-8, UTF-16 or Windows-1252. Give --encoding, or save it in UTF-8."
        )
    return encoding


def _take_sample(lines: Iterable[str]) -> list[str]:
    sample: list[str] = []
    n_lines = size = 0
    for line in lines:
        sample.append(line)
        n_lines, size = n_lines + any(map(str.isalnum, line)), size + len(line)
        if n_lines >= _SAMPLE_LINES or (size > _SAMPLE_CHARACTERS and n_lines >= _LEAST_SAMPLE_LINES):
            break
    return sample


def _split_lines(lines: Iterable[str], delimiter: str, *, quoted: bool = True, strict: bool = False) -> Any:
    """Return a `csv.reader` of the lines. A space as the delimiter stands for any run of spaces and tabs."""
    if delimiter == " ":
        lines = (line.replace("\t", " ").strip() for line in lines)
    quote = '"' if quoted else None
    return csv.reader(lines, delimiter=delimiter, quotechar=quote, skipinitialspace=True, strict=strict)


def _find_delimiter(lines: list[str], *, prose: bool) -> str:
    """Return the first delimiter that sets numbers apart on most lines or, failing that, splits most lines."""
    if not prose:
        counts = {delimiter: _count_numeric_lines(lines, delimiter) for delimiter in f"{_DELIMITERS} "}
        enough = max(sum(any(map(str.isdigit, line)) for line in lines), *counts.values(), 1) / 2
        for delimiter, count in counts.items():
            if count >= enough:
                return delimiter
    for delimiter in _DELIMITERS:
        rows = [cells for cells in _split_lines(lines, delimiter) if any(cells)]
        top, body = rows[:MOST_TITLE_ROWS], rows[min(len(rows) // 2, MOST_TITLE_ROWS) :]
        share = sum(len(cells) > 1 for cells in body) / max(1, len(body))
        named = any(len(cells) > 1 and cell.lower() in USUAL_NAMES for cells in top for cell in cells)
        # Prose has commas too, but seldom on every line, and they are followed by a space.
        tight = any(line.count(delimiter) > line.count(f"{delimiter} ") for line in lines)
        if (named and share >= 0.5) or (not prose and share > 0.5) or (tight and share >= 0.9):
            return delimiter
    return _ONE_COLUMN


def _count_numeric_lines(lines: list[str], delimiter: str) -> int:
    least = 2 if delimiter == " " else 1  # A name may hold a space and a number.
    rows = (cells[:20] for cells in _split_lines(lines, delimiter) if len(cells) > 1)
    return sum(sum(map(numerals.is_number, cells)) >= least for cells in rows)


def is_comment(cells: list[str]) -> bool:
    return cells[0].lstrip().startswith("#") and not numerals.is_missing(cells[0])


def is_dashes(cells: list[str]) -> bool:
    """Whether the row only rules off the header, or gives a dash for every unit."""
    return re.fullmatch(r"[-\u2010-\u2015\u2212\s]+", "".join(cells)) is not None
