"""Reads the user's table of metrics and settings, and finds each run's row in it."""

import contextlib
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any
from urllib.parse import unquote

import numpy as np

from concap_scale.analysis.checkpoints import SUFFIXES
from concap_scale.data.formats import numerals
from concap_scale.data.formats.lines import TextTable
from concap_scale.errors import InputError
from concap_scale.option_checks import checked_encoding

Metrics = str | os.PathLike[str] | Mapping[str, Iterable[object]]
Entry = str | float | None
RUN = "run"


def _as_text(cell: object) -> str:
    """Return a cell as a CSV file would hold it. None is an empty cell, and so is the NA of pandas."""
    return "" if cell is None or str(cell) == "<NA>" else str(cell)


def _read_rows_in_memory(table: Any) -> list[list[str]]:
    """Return the header and the rows of a mapping of columns, or of a table of pandas, polars or Arrow."""
    names = table if isinstance(table, Mapping) else getattr(table, "column_names", getattr(table, "columns", None))
    if names is None or any(isinstance(table[name], str) or not isinstance(table[name], Iterable) for name in names):
        raise InputError(
            f"The metrics are a {type(table).__name__} that is not made of columns. Give a CSV file, a DataFrame, or a "
            f"mapping such as {{{RUN!r}: [...], 'loss': [...]}}."
        )
    columns = [[name, *table[name]] for name in names]
    if len(set(map(len, columns))) > 1:
        raise InputError("The columns of the metrics differ in length. Give each an entry for every row.")
    return [[_as_text(cell) for cell in row] for row in zip(*columns, strict=True)]


def _read_rows(metrics: Metrics, encoding: str | None) -> tuple[list[list[str]], str]:
    """Return all the rows of the table, and its delimiter."""
    if not isinstance(metrics, str | os.PathLike):
        return _read_rows_in_memory(metrics), ","
    path = Path(metrics).expanduser()
    if not path.is_file():
        raise InputError(f"--metrics {metrics} is not a file. Give a CSV or TSV file with a column called {RUN}.")
    table = TextTable(path, encoding and checked_encoding(encoding))
    return [cells for _, cells in table.rows()], table.delimiter


def _parse_numbers(cells: Sequence[str], others: Iterable[str], delimiter: str, place: str) -> list[float]:
    """Return the numbers in `cells`, with NaN for one that is empty or not finite.

    If these cells do not show the table's decimal mark, its `others` may.
    """
    texts = ["nan" if numerals.is_missing(cell) else cell.removesuffix("%") for cell in cells]
    for text in texts:
        if not numerals.marks(text):
            raise InputError(f"{place} has {text!r}, which is not a number. Correct it, or leave the cell empty.")
    mark = numerals.decimal_mark([*texts, *others], delimiter) if re.search("[.,]", "".join(texts)) else "."
    if mark is None or not all(mark in numerals.marks(text) for text in texts):
        raise InputError(
            f"{place} does not show whether its commas and points are decimal marks or group thousands. Write it "
            "comma-separated, with decimal points and no grouping."
        )
    values = np.array([numerals.parse(text, mark) for text in texts], float)
    values[[cell.endswith("%") for cell in cells]] /= 100
    return [value if math.isfinite(value) else math.nan for value in values]


def _split_path(name: str) -> tuple[str, ...]:
    """Split a path from any system, without the endings of a run and of the checkpoint that it measured."""
    name = name.rstrip("/\\").removesuffix(".zarr")
    name = next((name.removesuffix(suffix) for suffix in SUFFIXES if name.endswith(suffix)), name)
    return tuple(part for part in PureWindowsPath(name).parts if part not in ("..", "~"))


def _find_runs_called(cell: str, names: Sequence[str], paths: Sequence[Path]) -> list[int]:
    """Return the positions of the runs that have this name, or else of those whose path ends in it."""
    if cell in names:
        return [i for i, name in enumerate(names) if name == cell]
    ending = _split_path(cell)
    # `track` quotes the slashes in a name.
    forms = [(_split_path(str(path)), _split_path(unquote(str(path)))) for path in paths]
    return [i for i, own in enumerate(forms) if ending in (parts[-len(ending) :] for parts in own)]


def _find_column(header: Sequence[str], wanted: str, where: str) -> int:
    exact = [i for i, title in enumerate(header) if title == wanted]
    found = exact or [i for i, title in enumerate(header) if title.casefold() == wanted.casefold()]
    if len(found) != 1:
        way_on = f"Head the runs' names with {RUN!r}." if wanted == RUN else "Name one of those."
        raise InputError(
            f"Expected one column called {wanted!r} in {where}, and found {len(found)}. Its columns are: "
            f"{', '.join(header) or 'none'}. {'Give no two columns one name.' if found else way_on}"
        )
    return found[0]


@dataclass(frozen=True)
class JoinedTable:
    """The cells of the user's table that belong to some runs. A run without a row has None in `rows`."""

    where: str
    header: Sequence[str]  # It lacks the column of the runs' names, as the rows do.
    rows: Sequence[Sequence[str] | None]
    unused: Sequence[Sequence[str]]  # These rows name none of the runs, and begin with the name that they have.
    delimiter: str

    @property
    def notes(self) -> list[str]:
        if not self.unused:
            return []
        names = ", ".join(repr(row[0]) for row in self.unused)
        return [f"Left out {len(self.unused):,} row(s) of {self.where} that name none of the runs: {names}."]

    def has(self, column: str) -> bool:
        return column.casefold() in (title.casefold() for title in self.header)

    def _read_cells(self, column: str) -> list[str]:
        place = _find_column(self.header, column, self.where)
        return ["" if row is None else row[place] for row in self.rows]

    def read_numbers(self, column: str) -> np.ndarray:
        """Return each run's number in a column, or NaN."""
        rows = [*filter(None, self.rows), *(row[1:] for row in self.unused)]
        others = (cell.removesuffix("%") for row in rows for cell in row)
        place = f"The column {column} of {self.where}"
        return np.array(_parse_numbers(self._read_cells(column), others, self.delimiter, place))

    def read_entries(self, column: str) -> list[Entry]:
        """Return each run's entry: a number if the column holds numbers, None for an empty cell, and otherwise text."""
        cells = self._read_cells(column)
        entries: list[Entry] = [None if cell in ("", "nan") else cell for cell in cells]
        with contextlib.suppress(InputError):
            numbers = self.read_numbers(column)
            are_whole = not np.nan_to_num(numbers % 1).any()  # They may still be written as 16.0, or as 1,024.
            for row, number in enumerate(numbers.tolist()):
                if math.isfinite(number) and re.search("[0-9]", cells[row]):
                    entries[row] = int(number) if are_whole or cells[row].isdecimal() else number
        return entries

    def read_columns(self) -> dict[str, list[Entry]]:
        """Return the entries of every column that has a name."""
        return {column: self.read_entries(column) for column in self.header if column}


def join_table(
    metrics: Metrics, names: Sequence[str], paths: Sequence[Path], encoding: str | None = None
) -> JoinedTable:
    """Read the table, and find each run's row. The header is the first row with a cell called `run`."""
    where = os.fspath(metrics) if isinstance(metrics, str | os.PathLike) else "the metrics"
    rows, delimiter = _read_rows(metrics, encoding)
    start = next((i for i, cells in enumerate(rows) if RUN in (cell.strip().casefold() for cell in cells)), 0)
    header, *body = [[cell.strip() for cell in cells] for cells in rows[start:]] or [[]]
    place = _find_column(header, RUN, where)
    by_run: dict[int, list[str]] = {}
    unused = []
    for cells in body:
        if len(cells) > len(header):
            raise InputError(
                f"The row that begins {cells[0]!r} in {where} has more cells than the header. Remove the extra ones; "
                "a decimal comma in a comma-separated file needs quotes."
            )
        cells.extend([""] * (len(header) - len(cells)))
        run = cells.pop(place)
        matches = _find_runs_called(run, names, paths)
        if len(matches) > 1:
            called = " and ".join(names[i] for i in matches)
            raise InputError(f"The row {run!r} of {where} could mean {called}. Write more of the run's path.")
        if not matches:
            unused.append([run, *cells])
        elif matches[0] in by_run:
            raise InputError(f"{where} has several rows for the run {names[matches[0]]}. Keep one.")
        else:
            by_run[matches[0]] = cells
    if not by_run:
        found = ", ".join(repr(row[0]) for row in unused[:3]) or "no rows"
        raise InputError(
            f"No row of {where} names one of the runs. It has {found}, and the runs are "
            f"called {', '.join(names[:3])}. Write their names or paths in the column {RUN}."
        )
    del header[place]
    return JoinedTable(where, header, [by_run.get(row) for row in range(len(names))], unused, delimiter)
