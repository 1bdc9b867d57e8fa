"""Finding the table in a text file from its first lines: delimiter, header, columns."""

from collections import Counter
from dataclasses import dataclass
from itertools import takewhile

from concap_scale.data.columns import column_index, dropped_columns, is_row_names
from concap_scale.data.container import ReadOptions
from concap_scale.data.formats import numerals
from concap_scale.data.formats.lines import Row, is_comment
from concap_scale.data.formats.table_header import counts_up, first_data_row
from concap_scale.errors import InputError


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

    def name(self, index: int) -> str:
        """The column as a flag names it: by its heading, or else its number."""
        return self.header[index] if index < len(self.header) and self.header[index] else str(index)

    def column(self, index: int) -> str:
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

    first = first_data_row(rows, width, numbers, label, name, options)
    body = [cells for _, cells in rows[first:] if len(cells) == width]
    if not body:
        raise InputError(f"{name} has a header but no rows of data under it. Save or copy it again.")
    headers = [_uncommented(cells) for _, cells in rows[:first]] if options.header is not False else []
    headers = [h for h in headers if sum(map(bool, h)) >= max(1, width - len(unused) - 1)]
    names_rows = _are_row_names([cells[0] for cells in body])
    # R writes no heading above its row names, and heads a lone vector "x".
    if headers and names_rows and len(headers[-1]) == width - 1 and (width != 2 or headers[-1] == ["x"]):
        headers[-1] = ["", *headers[-1]]
    headers = [h for h in headers if len(h) >= width]
    n_columns = max([width, *map(len, headers[-1:])])
    where = name if headers else f"{name}, which has no header above line {rows[first][0]} ({rows[first][1][0]!r:.30})"
    index = None if label is None else column_index(label, headers, n_columns, where)
    dropped = dropped_columns(options, headers, n_columns, where)
    header = headers[-1] if headers else []
    if header and not (names_rows and is_row_names(header[0])):  # It may be a row of units, which repeat or leave gaps.
        alike = [h for h in reversed(headers) if len(h) == len(header)]
        header = max(alike, key=lambda h: len(set(filter(numerals.is_text, h))))
    header = next((h for h in headers if index is not None and h[index : index + 1] == [label]), header)
    unused = [c for c in unused if c not in dropped and not (header and header[c])]
    row_names = list(takewhile(lambda c: header and is_row_names(header[c]), range(width)))

    values = [c for c in range(max(width, len(header))) if c not in (index, *unused, *dropped, *row_names)]
    if not values and (index is None or not only_label):
        raise InputError(f"There is no input in {name}, apart from the targets and dropped columns. Add one.")
    if only_label:
        index, values = (values[0] if index is None else index), []
    numbers = [c for c in numbers if c != index and c not in dropped]
    layout = TableLayout(rows[first][0], header, max(width, len(header)), values, numbers, index, unused)
    if options.classes and set(text) & set(values):
        raise InputError(
            f"{name} has several columns. Name the one with the classes, as in {name}:{layout.name(values[-1])}."
        )
    _check_values(layout, body, text, name)
    return layout


def _are_row_names(first_column: list[str]) -> bool:
    """Whether R or pandas could have written the column as row names, which are texts or distinct whole numbers."""
    names = 2 * sum(map(numerals.is_text, first_column)) > len(first_column)
    numbers = all(map(str.isdecimal, first_column)) and len(set(first_column)) == len(first_column) > 1
    return names or numbers or counts_up(first_column)


def _check_values(layout: TableLayout, body: list[list[str]], text: list[int], name: object) -> None:
    for c in layout.values:
        if c >= len(body[0]):
            raise InputError(
                f"The header of {name} has {len(layout.header)} columns, but most lines have {len(body[0])} values. "
                f"Fill in {layout.column(c)}, or add --drop-column {layout.name(c)}."
            )
        if c in text:
            raise InputError(
                f"In {name}, {layout.column(c)} holds text, such as {body[0][c][:40]!r} on line "
                f"{layout.first_line}. If it is the class, add --label-column {layout.name(c)}; otherwise write it "
                f"as plain numbers, or add --drop-column {layout.name(c)}."
            )


def _uncommented(cells: list[str]) -> list[str]:
    """The cells without a leading `#`, since NumPy's savetxt writes the header as a comment."""
    if cells[0] == "#" and len(cells) > 1:
        return cells[1:]
    return [cells[0].removeprefix("#").strip(), *cells[1:]]
