"""Tables as aligned text, HTML and CSV. In each, a user's name stays text and is never read as markup or a formula."""

import csv
import html
import io
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from concap_scale.errors import InputError

if TYPE_CHECKING:
    from pandas import DataFrame

HALF_WIDTH = "numerical half-width"
LOW_HIGH = ("numerical low", "numerical high")
SAMPLING_ERROR = "sampling error"
Cell = str | float | np.generic | None
_FORMULA_STARTS = ("=", "+", "-", "@")


class Percent(float):
    """A fraction that people are shown as a percentage. A CSV keeps the fraction."""

    unit = "%"


class PercentagePoints(Percent):
    """A difference of two fractions, such as the generalisation gap."""

    unit = " pp"


def printable(text: str) -> str:
    """Return the text with its control characters, and the bytes of a file name that is not UTF-8, as escapes."""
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
    """Return the array as nested lists, with None in place of NaN, which neither JSON nor a table should show."""
    return list(np.where(np.isnan(values), np.array(None), values).tolist())


def as_cell(field: str, value: float | None) -> float | None:
    """Return a field of a result, with the unit that it is shown in if it has one."""
    units = {"accuracy": Percent, "test_accuracy": Percent, "gap": PercentagePoints, "gap_error": PercentagePoints}
    return value if value is None or field not in units else units[field](value)


def _escape_for_spreadsheet(cell: Cell) -> str | float | None:
    value = cell.item() if isinstance(cell, np.generic) else cell
    if value is None or isinstance(value, int | float):
        return value
    text = printable(str(value))
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


def csv_text(header: Sequence[str], rows: Iterable[Sequence[Cell]], quote_all_text: bool = True) -> str:
    """Write numbers at full precision, and text after an apostrophe if a spreadsheet would take it for a formula."""
    text = io.StringIO()
    writer = csv.writer(
        text, quoting=csv.QUOTE_NONNUMERIC if quote_all_text else csv.QUOTE_MINIMAL, lineterminator="\n"
    )
    writer.writerows([_escape_for_spreadsheet(value) for value in row] for row in (header, *rows))
    return text.getvalue()


def _convert_for_pandas(cell: Cell) -> Cell:
    if isinstance(cell, str):  # pandas refuses a file name that is not UTF-8.
        return cell.encode(errors="backslashreplace").decode()
    return math.nan if cell is None else cell


def _format_cell(value: Cell, style: str) -> str:
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, int | np.integer):
        return f"{value:,}"
    if isinstance(value, Percent):
        return f"{100 * value:z.2f}{value.unit}"
    if isinstance(value, float | np.floating):
        return format(value, style)
    return "" if value is None else printable(str(value))


def _is_text(value: Cell) -> bool:
    """Whether a cell is aligned as text. A quantity that is already formatted, such as "1.5 GB", is not."""
    return isinstance(value, str) and not re.fullmatch(r"-?|[\d,.]+(%| \w+)?", value)


@dataclass(frozen=True)
class Table:
    """Rows of numbers and text. Columns that hold nothing are left out, and so is a header of empty titles."""

    name: str  # This names its CSV file.
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    style: str = "z,.4f"  # Floats are shown to people in this format. A CSV has every digit.

    def csv(self) -> str:
        return csv_text(self.header, self.rows)

    def _format_columns(self) -> list[tuple[list[str], bool]]:
        """Return the cells of each column that holds anything, header first, and whether the column is text."""
        return [
            ([printable(title), *(_format_cell(v, self.style) for v in values)], any(map(_is_text, values)))
            for title, *values in zip(self.header, *self.rows, strict=True)
            if any(value is not None for value in values)
        ]

    def __str__(self) -> str:
        padded = []
        for cells, is_text in self._format_columns():
            width = max(map(len, cells))
            padded.append([cell.ljust(width) if is_text else cell.rjust(width) for cell in cells])
        lines = ["  ".join(cells).rstrip() for cells in zip(*padded, strict=True)]
        return "\n".join(lines if any(self.header) else lines[1:])

    def html(self) -> str:
        columns = self._format_columns()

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

    def main_table(self) -> Table:
        """Return the table that `--csv` prints."""
        return self.tables()[0]

    def to_frame(self) -> "DataFrame":
        """Return the main table as a pandas DataFrame. Accuracies and gaps are fractions, and NaN is a blank."""
        try:
            import pandas
        except ImportError as error:
            raise InputError("to_frame() needs pandas, which is not installed. Run `pip install pandas`.") from error
        table = self.main_table()
        return pandas.DataFrame([list(map(_convert_for_pandas, row)) for row in table.rows], columns=list(table.header))

    def _shown(self) -> Sequence[Table | str]:
        """Return the tables and the paragraphs that people are shown."""
        return self.tables()

    def __str__(self) -> str:
        return "\n\n".join(map(str, self._shown()))

    def _repr_html_(self) -> str:
        parts = [part.html() if isinstance(part, Table) else f"<p>{html.escape(part)}</p>" for part in self._shown()]
        return "".join(parts)
