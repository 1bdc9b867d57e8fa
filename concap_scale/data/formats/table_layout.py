"""Finding the table in a text file from its first lines: delimiter, header, columns."""

import csv
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from concap_scale.data.container import listing
from concap_scale.data.formats import numerals
from concap_scale.errors import ConcapWarning, InputError

Row = tuple[int, list[str]]  # a line number, counting from 1, and its cells

_DELIMITERS = "\t;|, "  # earlier ones win, since a comma may be a decimal mark and a space mere padding
_LABEL_NAMES = ("label", "labels", "class", "classes", "target", "targets", "category", "species")
_ID_NAMES = ("id", "index")


@dataclass(frozen=True)
class TableLayout:
    """Which lines and columns of a text file hold what. Columns count from 0."""

    first_line: int  # the line on which the data begin
    header: list[str]
    width: int
    values: list[int]  # columns of numbers
    label: int | None
    unused: list[int]  # columns that are empty in the first lines, and must stay so

    def column(self, index: int) -> str:
        named = index < len(self.header) and self.header[index]
        return f"column {self.header[index]!r}" if named else f"column {index} (counting from 0)"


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


def find_delimiter(lines: list[str]) -> str:
    def n_rows(delimiter: str) -> int:
        least = 2 if delimiter == " " else 1
        rows = (cells[:20] for _, cells in split(lines, delimiter) if len(cells) > 1)
        return sum(sum(map(numerals.is_number, cells)) >= least for cells in rows)

    counts = {delimiter: n_rows(delimiter) for delimiter in _DELIMITERS}
    enough = max(max(counts.values()), sum(any(map(str.isdigit, line)) for line in lines)) / 2
    if found := [d for d, count in counts.items() if count and count >= enough]:
        return found[0]
    # One column, or nothing but text: split only at what most lines have.
    return next((d for d in "\t;," if 2 * sum(d in line for line in lines) > len(lines)), "\t")


def find_layout(rows: list[Row], label: str | int | None, name: object, *, only_label: bool) -> TableLayout:
    """Work out the layout from the first rows of the file. With `only_label`, no other column is read."""
    if not rows:
        raise InputError(f"{name} has no rows. Save or copy it again.")
    rows = [(line, [cell.strip() for cell in cells]) for line, cells in rows]
    numeric = [cells for _, cells in rows if any(map(numerals.is_number, cells))] or [c for _, c in rows]
    widths = Counter(map(len, numeric))
    width = max(widths, key=lambda w: (widths[w], w))
    full = [cells for cells in numeric if len(cells) == width]
    unused = [c for c in range(width) if not any(cells[c] for cells in full)]
    text = [c for c in range(width) if c not in unused and 2 * sum(_is_text(r[c]) for r in full) > len(full)]
    numbers = [c for c in range(width) if c not in unused and c not in text]

    first = _first_data_row(rows, numbers, label, name)
    headers = [_uncommented(cells) for _, cells in rows[:first]]
    body = [cells for _, cells in rows[first:] if len(cells) == width]
    if not body:
        raise InputError(f"{name} has a header but no rows of data under it. Save or copy it again.")
    headers = [h for h in headers if sum(map(bool, h)) >= max(1, width - len(unused) - 1)]
    row_names = bool(headers) and width > 1 and (0 in text or _counts_up([cells[0] for cells in body]))
    if row_names and width > 2 and len(headers[-1]) == width - 1:  # R leaves the row names' header out
        headers[-1] = ["", *headers[-1]]
    headers = [h for h in headers if len(h) >= width]
    index = None if label is None else _label_index(label, headers, width, name)
    header = next((h for h in headers if index is not None and h[index] == label), headers[-1] if headers else [])
    unused = [c for c in unused if not (header and header[c])]
    unnamed = {0} if header and header[0] in ("", "Unnamed: 0") else set()  # pandas' index

    values = [c for c in range(width) if c != index and c not in unused and c not in unnamed]
    if only_label:
        index, values = (values[0] if index is None else index), []
    layout = TableLayout(rows[first][0], header, max(width, len(header)), values, index, unused)
    if len(header) > width and not only_label:
        raise InputError(
            f"The header of {name} has {len(header)} columns, but line {layout.first_line} has {width} values. "
            f"Fill in {layout.column(width)}, or remove it."
        )
    for c in values:
        if c in text:
            raise InputError(
                f"In {name}, {layout.column(c)} holds text, such as {body[0][c][:40]!r} on line "
                f"{layout.first_line}. If it is the class, add --label-column {header[c] if header else c}; "
                "otherwise write it as plain numbers or remove it."
            )
        if header and len(values) > 1 and header[c].lower() in _LABEL_NAMES + _ID_NAMES:
            _warn(f"In {name}, {layout.column(c)} is read as values. If it is not, see --label-column or remove it.")
    return layout


def _first_data_row(rows: list[Row], numbers: list[int], label: str | int | None, name: object) -> int:
    """The position in `rows` at which the data begin, below any titles and headers.

    A row with a fault in it counts as data, so that it is reported and not passed over as a title.
    """
    if not numbers:  # nothing but class names
        return int(any(cell.lower() in (*_LABEL_NAMES, "y", str(label).lower()) for cell in rows[0][1]))
    last_header = -1
    for at, (_, cells) in enumerate(rows):
        found = [cells[c] if c < len(cells) else "" for c in numbers]
        n_numbers = sum(map(numerals.is_number, found))
        if is_comment(cells) and (0 in numbers or n_numbers < len(found)):
            continue
        if n_numbers == len(found):
            break
        if (not n_numbers and any(map(_is_text, found))) or _is_numbered_header(cells, rows[at + 1 :]):
            last_header = at
    else:
        return min(last_header + 1, len(rows))
    if _is_numbered_header(cells, rows[at + 1 :], label) or (last_header < 0 and _is_bare_numbering(rows[at:], name)):
        return at + 1
    for earlier in range(last_header + 1, at):
        cells = rows[earlier][1]
        found = [cells[c] for c in numbers if c < len(cells)]
        faulty = 2 * sum(map(numerals.is_number, found)) >= len(numbers) or not any(map(_is_text, cells))
        if faulty and not is_comment(cells):
            return earlier
    return at


def _is_numbered_header(cells: list[str], below: list[Row], label: str | int | None = None) -> bool:
    """Whether `cells` is a header in which pandas has numbered the columns, such as `,0,1,2` or `0,1,2,label`."""
    numbers = [cell for cell in cells if numerals.is_number(cell)]
    others = [(c, cell) for c, cell in enumerate(cells) if not numerals.is_number(cell)]

    def names_column(c: int, cell: str) -> bool:
        recurs = any(row[c : c + 1] == [cell] for _, row in below)
        return not recurs and ((c == 0 and not cell) or cell == label or cell.lower() in (*_LABEL_NAMES, "y"))

    return bool(others) and _counts_up(numbers) and all(names_column(c, cell) for c, cell in others)


def _is_bare_numbering(rows: list[Row], name: object) -> bool:
    """A first row of `0,1,2,...` is pandas' header, or data. Either way the user is told."""
    (line, cells), below = rows[0], [cell for _, row in rows[1:] for cell in row]
    if len(cells) < 2 or cells[0] != "0" or not _counts_up(cells) or not below:
        return False
    whole = all(cell.lstrip("-").isdecimal() for cell in below)
    header = not whole or (len(cells) >= 8 and max(map(int, below)) < len(cells) - 1)
    if header or len(cells) > 3:
        _warn(
            f"Line {line} of {name} counts 0, 1, ... and is read as {'column names' if header else 'data'}. "
            f"If that is wrong, {'put a row of column names above it' if header else 'remove it'}."
        )
    return header


def _label_index(label: str | int, headers: list[list[str]], width: int, name: object) -> int:
    for fold in (str, str.casefold):
        for header in headers:
            matches = [c for c, cell in enumerate(header) if fold(cell) == fold(str(label).strip())]
            if len(matches) > 1:
                raise InputError(f"{name} has {len(matches)} columns named {label!r}. Give the number of one.")
            if matches and not isinstance(label, int):
                return matches[0]
    if str(label).removeprefix("-").isdecimal() and -width <= int(label) < width:
        return int(label) % width
    names = f"one of {listing(filter(None, headers[-1]))}, or " if headers else ""
    raise InputError(f"{name} has no column {label!r}. Give {names}a number from 0 to {width - 1} (-1 is the last).")


def is_comment(cells: list[str]) -> bool:
    return cells[0].lstrip().startswith("#") and not numerals.is_missing(cells[0])


def _uncommented(cells: list[str]) -> list[str]:
    """The cells without a leading `#`, since NumPy's savetxt writes the header as a comment."""
    if cells[0] == "#" and len(cells) > 1:
        return cells[1:]
    return [cells[0].removeprefix("#").strip(), *cells[1:]]


def _is_text(cell: str) -> bool:
    return not numerals.is_number(cell) and not numerals.is_missing(cell)


def _counts_up(cells: list[str]) -> bool:
    return bool(cells) and any(cells == [str(i + start) for i in range(len(cells))] for start in (0, 1))


def _warn(message: str) -> None:
    warnings.warn(message, ConcapWarning, stacklevel=3)
