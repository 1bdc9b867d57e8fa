"""Tables as aligned text, HTML and CSV. In each, a user's name stays text."""

import csv
import html
import io
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

HALF_WIDTH = "numerical half-width"
LOW_HIGH = ("numerical low", "numerical high")
SAMPLING_ERROR = "sampling error"
Cell = str | float | np.generic | None
_FORMULA_STARTS = ("=", "+", "-", "@")


def printable(text: str) -> str:
    """With control characters, and the bytes of a file name that is not UTF-8, written as escapes."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def human_bytes(size: float) -> str:
    power = min(6, max(0, int(math.log10(max(1, size)) // 3)))
    return f"{size / 1000**power:.3g} {('B', 'kB', 'MB', 'GB', 'TB', 'PB', 'EB')[power]}".replace("1e+03", "1000")


def duration(seconds: float) -> str:
    for unit, size, least in (("days", 86_400, 2), ("h", 3600, 1.5), ("min", 60, 1.5)):
        if seconds >= least * size:
            return f"{seconds / size:,.1f} {unit}"
    return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"


def with_nulls(values: np.ndarray) -> list:
    """The array as nested lists, with None in place of NaN, which neither JSON nor a table should show."""
    return list(np.where(np.isnan(values), np.array(None), values).tolist())


def _spreadsheet_cell(cell: Cell) -> str | float | None:
    value = cell.item() if isinstance(cell, np.generic) else cell
    if value is None or isinstance(value, int | float):
        return value
    text = printable(str(value))
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


def csv_text(header: Sequence[str], rows: Iterable[Sequence[Cell]], quote_all_text: bool = True) -> str:
    """Numbers at full precision. Text is quoted, after an apostrophe if a spreadsheet would take it for a formula."""
    text = io.StringIO()
    writer = csv.writer(
        text, quoting=csv.QUOTE_NONNUMERIC if quote_all_text else csv.QUOTE_MINIMAL, lineterminator="\n"
    )
    writer.writerows([_spreadsheet_cell(value) for value in row] for row in (header, *rows))
    return text.getvalue()


def _shown(value: Cell, style: str) -> str:
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, int | np.integer):
        return f"{value:,}"
    if isinstance(value, float | np.floating):
        return format(value, style)
    return "" if value is None else printable(str(value))


def _is_text(value: Cell) -> bool:
    """A quantity that is already formatted, such as "1.5 GB", is aligned as a number."""
    return isinstance(value, str) and not re.fullmatch(r"-?|[\d,.]+(%| \w+)?", value)


@dataclass(frozen=True)
class Table:
    """Rows of numbers and text. Columns that hold nothing are left out, and so is a header of empty titles."""

    name: str  # of its CSV file
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    style: str = "z,.4f"  # of floats, for people; a CSV has every digit

    def csv(self) -> str:
        return csv_text(self.header, self.rows)

    def _columns(self) -> list[tuple[list[str], bool]]:
        """For people: each column that holds anything, header first, and whether it is text."""
        return [
            ([printable(title), *(_shown(v, self.style) for v in values)], any(map(_is_text, values)))
            for title, *values in zip(self.header, *self.rows, strict=True)
            if any(value is not None for value in values)
        ]

    def __str__(self) -> str:
        padded = [
            [(cell.ljust if is_text else cell.rjust)(max(map(len, cells))) for cell in cells]
            for cells, is_text in self._columns()
        ]
        return "\n".join("  ".join(line).rstrip() for line in list(zip(*padded, strict=True))[not any(self.header) :])

    def html(self) -> str:
        columns = self._columns()

        def row(index: int, tag: str) -> str:
            cells = (
                f'<{tag} style="text-align:{"left" if is_text else "right"}">{html.escape(cells[index])}</{tag}>'
                for cells, is_text in columns
            )
            return f"<tr>{''.join(cells)}</tr>"

        body = "\n".join(row(index + 1, "td") for index in range(len(self.rows)))
        head = f"<thead>{row(0, 'th')}</thead>" if any(self.header) else ""
        return f"<table>{head}<tbody>{body}</tbody></table>"


class Tabular(ABC):
    """A result that prints as its tables, and shows them in a notebook."""

    @abstractmethod
    def tables(self) -> list[Table]: ...

    def _shown(self) -> list[Table]:
        return self.tables()

    def __str__(self) -> str:
        return "\n\n".join(map(str, self._shown()))

    def _repr_html_(self) -> str:
        return "".join(table.html() for table in self._shown())
