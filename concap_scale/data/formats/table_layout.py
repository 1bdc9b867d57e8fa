"""Finds the table of numbers in a text file's first rows: where its data begin, its header, and each column's role."""

from collections import Counter
from dataclasses import dataclass
from itertools import takewhile

import numpy as np

from concap_scale.data.columns import LABEL_LIKE_NAMES, find_column, find_dropped_columns, is_row_names
from concap_scale.data.contents import ReadOptions, require_input
from concap_scale.data.formats import numerals
from concap_scale.data.formats.lines import Row, is_comment, is_dashes
from concap_scale.errors import InputError
from concap_scale.remarks import refuse

_CLASS_HEADINGS = (*LABEL_LIKE_NAMES, "y")


@dataclass(frozen=True)
class TableLayout:
    """Which lines and columns of a text file hold what. Columns count from 0."""

    first_line: int  # the line on which the data begin
    header: list[str]
    width: int
    values: list[int]  # columns of numbers
    numbers: list[int]  # the columns of numbers that are not the label or dropped, whether or not they are read
    label: int | None
    unused: list[int]  # columns that are empty in the first lines, and must stay so

    def is_remark(self, cells: list[str]) -> bool:
        """Whether the row is a comment. A full row is data if its `#` only begins a name or a class."""
        if not is_comment(cells):
            return False
        return len(cells) != self.width or any(numerals.is_text(cells[c]) for c in self.numbers)

    def name_column(self, index: int) -> str:
        """Return the column as a flag names it: by its heading, or else by its number."""
        return self.header[index] if index < len(self.header) and self.header[index] else str(index)

    def describe_column(self, index: int) -> str:
        named = index < len(self.header) and self.header[index]
        return f"column {self.header[index]!r}" if named else f"column {index} (counting from 0)"


def find_layout(
    rows: list[Row], label: str | int | None, name: object, options: ReadOptions, *, only_label: bool
) -> TableLayout:
    """Work out the layout from the first rows of the file. With `only_label`, no other column is read."""
    if not rows:
        raise InputError(f"{name} has no rows. Save or copy it again.")
    rows = [(line, [cell.strip() for cell in cells]) for line, cells in rows]
    numeric = [cells for _, cells in rows if any(map(numerals.is_number, cells))] or [c for _, c in rows]
    widths = Counter(map(len, numeric))
    width = max(widths, key=lambda w: (widths[w], w))
    full = [cells for cells in numeric if len(cells) == width]
    unused = [c for c in range(width) if not any(cells[c] for cells in full)]
    text = [c for c in range(width) if 2 * sum(numerals.is_text(cells[c]) for cells in full) > len(full)]
    numbers = [c for c in range(width) if c not in unused and c not in text]

    first = _find_first_data_row(rows, width, numbers, label, name, options)
    body = [(line, cells) for line, cells in rows[first:] if len(cells) == width]
    if not body:
        raise InputError(f"{name} has a header but no rows of data under it. Save or copy it again.")
    has_row_names = _are_row_names([cells[0] for _, cells in body])
    headers = [] if options.header is False else _find_headers(rows[:first], width, len(unused), has_row_names)
    n_columns = max([width, *map(len, headers[-1:])])
    where = name if headers else f"{name}, which has no header above line {rows[first][0]} ({rows[first][1][0]!r:.30})"
    index = None if label is None else find_column(label, headers, n_columns, where)
    dropped = find_dropped_columns(options, headers, n_columns, where)
    header = headers[-1] if headers else []
    if header and not (has_row_names and is_row_names(header[0])):
        # The last may be a row of units. Those repeat or leave gaps, so the row with the most names is the header.
        alike = [h for h in reversed(headers) if len(h) == len(header)]
        header = max(alike, key=lambda h: len(set(filter(numerals.is_text, h))))
    header = next((h for h in headers if index is not None and h[index : index + 1] == [label]), header)
    unused = [c for c in unused if c not in dropped and not (header and header[c])]
    row_names = list(takewhile(lambda c: header and is_row_names(header[c]), range(width)))

    values = [c for c in range(max(width, len(header))) if c not in (index, *unused, *dropped, *row_names)]
    if index is None or not only_label:
        require_input(values, name)
    if only_label:
        index, values = (values[0] if index is None else index), []
    numbers = [c for c in numbers if c != index and c not in dropped]
    layout = TableLayout(rows[first][0], header, max(width, len(header)), values, numbers, index, unused)
    if options.for_targets and set(text) & set(values):
        example = f"{name}:{layout.name_column(values[-1])}"
        raise InputError(f"{name} has several columns. Name the one with the classes, as in {example}.")
    _require_numbers(layout, body, text, name)
    return layout


def _find_headers(above: list[Row], width: int, n_unused: int, has_row_names: bool) -> list[list[str]]:
    """Return the rows above the data that are full enough to name its columns."""
    headers = [_strip_comment_mark(cells) for _, cells in above]
    headers = [cells for cells in headers if sum(map(bool, cells)) >= max(1, width - n_unused - 1)]
    # R writes no heading above its row names, and heads a lone vector "x".
    if headers and has_row_names and len(headers[-1]) == width - 1 and (width != 2 or headers[-1] == ["x"]):
        headers[-1] = ["", *headers[-1]]
    return [cells for cells in headers if len(cells) >= width]


def _are_row_names(first_column: list[str]) -> bool:
    """Whether R or pandas could have written the column as row names, which are texts or distinct whole numbers."""
    names = 2 * sum(map(numerals.is_text, first_column)) > len(first_column)
    numbers = all(map(str.isdecimal, first_column)) and len(set(first_column)) == len(first_column) > 1
    return names or numbers or _counts_up(first_column)


def _require_numbers(layout: TableLayout, body: list[Row], text: list[int], name: object) -> None:
    """Refuse a column of values that the full rows in `body` lack, or that is among those of mostly `text`."""
    width = len(body[0][1])
    for c in layout.values:
        column, flag = layout.describe_column(c), layout.name_column(c)
        if c >= width:
            raise InputError(
                f"The header of {name} has {len(layout.header)} columns, but most lines have {width} values. "
                f"Fill in {column}, or add --drop-column {flag}."
            )
        if c in text:
            line, cells = next((row for row in body if numerals.is_text(row[1][c])), body[0])
            raise InputError(
                f"In {name}, {column} holds text, such as {cells[c][:40]!r} on line {line}. If it is the class, add "
                f"--label-column {flag}; otherwise write it as plain numbers, or add --drop-column {flag}."
            )


def _strip_comment_mark(cells: list[str]) -> list[str]:
    """Remove a leading `#` from the cells, since NumPy's savetxt writes the header as a comment."""
    if cells[0] == "#" and len(cells) > 1:
        return cells[1:]
    return [cells[0].removeprefix("#").strip(), *cells[1:]]


def _find_first_data_row(
    rows: list[Row], width: int, numbers: list[int], label: str | int | None, name: object, options: ReadOptions
) -> int:
    """Return the position in `rows` at which the data begin. `numbers` are the columns that mostly hold numbers.

    A row with a fault in it counts as data, so that it is reported and not passed over as a title.
    """
    if options.header is False:
        return next((at for at, (_, cells) in enumerate(rows) if not _is_title(cells, width, numbers)), 0)
    if not numbers:  # The table holds nothing but class names.
        named = any(cell.lower() in (*_CLASS_HEADINGS, str(label).lower()) for cell in rows[0][1])
        return int(named or options.header is True)
    # Go down to the first row with a number in every such column, and note the last row of words above it.
    last_header, has_header = -1, False
    for at, (_, cells) in enumerate(rows):
        found = [cells[c] if c < len(cells) else "" for c in numbers]
        n_numbers = sum(map(numerals.is_number, found))
        if is_comment(cells) and (0 in numbers or n_numbers < len(found)):
            continue
        if n_numbers == len(found):
            break
        if all(map(numerals.is_in_accounting_style, found)) and (has_header or not options.header):
            return at
        is_words = not n_numbers and (any(map(numerals.is_text, found)) or (at > 0 and is_dashes(cells)))
        if is_words or (not has_header and _names_a_column(cells, rows[at + 1 :], label, numbers)):
            last_header, has_header = at, has_header or len(cells) >= min(width, max(2, width - 1))
    else:
        return min(last_header + 1, len(rows))
    if not has_header:  # That row may itself be the header.
        if options.header:
            return 1 + next(i for i in range(at + 1) if i == at or not _is_title(rows[i][1], width - 1, numbers))
        if _names_a_column(cells, rows[at + 1 :], label, numbers):
            return at + 1
        # Targets have no flag for a header, and their number shows whether a row was misread.
        if (width > 2 or last_header < 0) and not options.for_targets and _is_numeric_header(rows[at:], numbers, name):
            return at + 1
    for earlier in range(last_header + 1, at):  # Between the header and that row, tell titles from faulty data.
        cells = rows[earlier][1]
        found = [cells[c] for c in numbers if c < len(cells)]
        faulty = 2 * sum(map(numerals.is_number, found)) >= len(numbers) or not any(map(numerals.is_text, cells))
        if faulty and not is_comment(cells):
            return earlier
    return at


def _counts_up(cells: list[str]) -> bool:
    return bool(cells) and any(cells == [str(i + start) for i in range(len(cells))] for start in (0, 1))


def _is_monotonic(values: np.ndarray) -> bool:
    return bool((np.diff(values) > 0).all() or (np.diff(values) < 0).all())


def _is_title(cells: list[str], width: int, numbers: list[int]) -> bool:
    if is_comment(cells):
        return len(cells) < width or not all(numerals.is_number(cells[c]) for c in numbers if c < len(cells))
    return len(cells) < width and not any(map(numerals.is_number, cells))


def _names_a_column(cells: list[str], below: list[Row], label: str | int | None, numbers: list[int]) -> bool:
    """Whether a row of numbers is a header, as its other cells show: `,3,8,15` or `900,902,label`."""
    values = [cell for cell in cells if numerals.is_number(cell)]
    others = [(c, cell) for c, cell in enumerate(cells) if not numerals.is_number(cell)]
    label_at = int(str(label)) % len(cells) if str(label).removeprefix("-").isdecimal() else None

    def is_heading(c: int, cell: str) -> bool:
        column = [row[c] for _, row in below if c < len(row)]
        if cell in column:
            return False
        if not cell:  # pandas leaves the corner above its index empty.
            mirrored = len(column) > 1 and column == cells[1 : len(column) + 1]
            is_index = mirrored or (len(column) > 2 and _counts_up(column)) or (c not in numbers and c != label_at)
            return c == 0 and (is_index or _counts_up(values))
        if cell == label or (cell.lower() in _CLASS_HEADINGS and (c in numbers or _counts_up(values))):
            return True
        if c in numbers:
            return c == label_at and numerals.is_text(cell)
        # Among class names, a word such as "target" could be a rare class.
        return cell.lower() in LABEL_LIKE_NAMES and _is_monotonic(np.array(list(map(numerals.parse_either, values))))

    return bool(values and others) and all(is_heading(c, cell) for c, cell in others)


def _is_numeric_header(rows: list[Row], numbers: list[int], name: object) -> bool:
    """Whether a first row of numbers is pandas' header 0, 1, 2 above decimals. Any other odd first row is refused."""
    line, cells = rows[0]
    full = [row for _, row in rows if len(row) == len(cells) and all(numerals.is_number(row[c]) for c in numbers)]
    if len(full) < 2:
        return False
    table = np.array([[numerals.parse_either(row[c]) for c in numbers] for row in full])
    is_whole = np.array([[row[c].lstrip("-").isdecimal() for c in numbers] for row in full])
    counts_columns = _counts_up([cells[c] for c in numbers]) and table[0, 0] == 0
    if counts_columns and len(numbers) > 1 and (~is_whole[1:]).mean(axis=0).max() > 0.9:
        return True
    if len(numbers) == 1:
        could_be_names = counts_columns and not is_whole[1:].any()
    else:
        could_be_names = counts_columns or (np.isfinite(table).all() and _is_unlike_the_rest(table, is_whole))
    if could_be_names:
        refuse(
            "header_guessed",
            f"Line {line} of {name} runs {', '.join(cells[c] for c in numbers[:3])}, ... and could be a header or "
            "data. Say which it is with --header or --no-header.",
        )
    return False


def _is_unlike_the_rest(table: np.ndarray, is_whole: np.ndarray) -> bool:
    """Whether the first row could name the columns, as wavelengths, years or the ids of genes do."""
    first, below = table[0], table[1:]
    if len(below) < 3 or len(set(first)) < len(first):
        return False
    if is_whole[0].all() and is_whole[1:].mean() < 0.1 and not is_whole[1:].all(axis=1).any():
        return True
    if len(first) < 3 or not _is_monotonic(first):
        return False
    low, high = below.min(axis=0), below.max(axis=0)
    is_far_outside = (high > low).any() and (np.maximum(first - high, low - first) > 3 * (high - low)).all()
    steps = np.diff(table)
    is_even = np.isclose(steps, steps[:, :1], rtol=1e-2, atol=0).all(axis=1) & (steps[:, 0] != 0)
    is_alone_even = len(first) > 4 and is_even[0] and not is_even[1:].any()
    is_alone_monotonic = len(first) > 7 and not any(map(_is_monotonic, below))
    return bool(is_far_outside or is_alone_even or is_alone_monotonic)
