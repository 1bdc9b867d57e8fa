"""Capacity against a metric, such as the generalisation gap: reading each run's value, and ranking the runs by both."""

import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from numbers import Real
from pathlib import Path, PureWindowsPath
from typing import Any
from urllib.parse import unquote

import numpy as np

from concap_scale.analysis.checkpoints import SUFFIXES
from concap_scale.analysis.groups import Z_95, list_members
from concap_scale.analysis.history_index import place_of
from concap_scale.data.formats import numerals
from concap_scale.data.formats.lines import TextTable
from concap_scale.errors import InputError
from concap_scale.option_checks import checked_encoding
from concap_scale.runs.result import Result
from concap_scale.tables import Cell, Table, with_nulls

Metrics = str | os.PathLike[str] | Mapping[str, Iterable[object]]
RUN = "run"
TAU_COLUMNS = ("Kendall's tau", "95% low", "95% high", "p")


def read_from_results(field: str, results: Sequence[Result]) -> np.ndarray:
    """Return a numeric field of each result, or a metric that a Tracker recorded with it. A run without it has NaN."""
    measured = [{name: value for name, value in r.to_dict().items() if isinstance(value, Real)} for r in results]
    places = [place_of(result.path) for result in results]
    recorded = [entry.metrics if entry else {} for entry, _ in places]
    for source in (recorded, measured):  # All the runs use one source, in case the user's metric has a field's name.
        if any(field in own for own in source):
            return np.array([own.get(field) for own in source], float)
    remedy = "Measure them with --targets and --test-data" if field in ("gap", "test_accuracy") else "Choose one"
    raise InputError(
        f"No run has a number called {field!r}. They have: {', '.join(sorted(set().union(*measured, *recorded)))}. "
        f"{remedy}, or give a table of your own as --metrics."
    )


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
    return [[str(cell).replace("<NA>", "") for cell in row] for row in zip(*columns, strict=True)]


def _read_rows(metrics: Metrics, encoding: str | None) -> tuple[list[list[str]], str]:
    """Return all the rows of the table, and its delimiter."""
    if not isinstance(metrics, str | os.PathLike):
        return _read_rows_in_memory(metrics), ","
    path = Path(metrics).expanduser()
    if not path.is_file():
        raise InputError(f"--metrics {metrics} is not a file. Give a CSV or TSV file with a column called {RUN}.")
    table = TextTable(path, encoding and checked_encoding(encoding))
    return [cells for _, cells in table.rows()], table.delimiter


def _pick_two_columns(rows: list[list[str]], column: str, where: str) -> list[tuple[str, str]]:
    """Return the run and the value in each row under the header, which is the first row with a cell called `run`."""
    start = next((i for i, cells in enumerate(rows) if RUN in (cell.strip().casefold() for cell in cells)), 0)
    header, *body = [[cell.strip() for cell in cells] for cells in rows[start:]] or [[]]
    places = []
    for wanted in (RUN, column):
        exact = [i for i, title in enumerate(header) if title == wanted]
        found = exact or [i for i, title in enumerate(header) if title.casefold() == wanted.casefold()]
        if len(found) != 1:
            raise InputError(
                f"Expected one column called {wanted!r} in {where}, and found {len(found)}. Its columns are: "
                f"{', '.join(header) or 'none'}. Head the runs' names with {RUN!r}, and give another as --against."
            )
        places += found
    for cells in body:
        if len(cells) > len(header):
            raise InputError(
                f"The row that begins {cells[0]!r} in {where} has more cells than the header. Remove the extra ones; "
                "a decimal comma in a comma-separated file needs quotes."
            )
        cells.extend([""] * (len(header) - len(cells)))
    return [(cells[places[0]], cells[places[1]]) for cells in body]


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
    forms = [
        (_split_path(str(path)), _split_path(unquote(str(path)))) for path in paths
    ]  # `track` quotes a name's slashes.
    return [i for i, own in enumerate(forms) if ending in (parts[-len(ending) :] for parts in own)]


def read_from_table(
    metrics: Metrics, column: str, names: Sequence[str], paths: Sequence[Path], encoding: str | None = None
) -> tuple[np.ndarray, list[str]]:
    """Return each run's value in `column`, or NaN, and a note on the rows that belong to none of the runs."""
    where = os.fspath(metrics) if isinstance(metrics, str | os.PathLike) else "the metrics"
    cells: dict[int, str] = {}
    unused = []
    rows, delimiter = _read_rows(metrics, encoding)
    pairs = _pick_two_columns(rows, column, where)
    for run, cell in pairs:
        matches = _find_runs_called(run, names, paths)
        if len(matches) > 1:
            called = " and ".join(names[i] for i in matches)
            raise InputError(f"The row {run!r} of {where} could mean {called}. Write more of the run's path.")
        if not matches:
            unused.append(repr(run))
        elif matches[0] in cells:
            raise InputError(f"{where} has several rows for the run {names[matches[0]]}. Keep one.")
        else:
            cells[matches[0]] = cell
    if not cells:
        raise InputError(
            f"No row of {where} names one of the runs. It has {', '.join(unused[:3]) or 'no rows'}, and the runs are "
            f"called {', '.join(names[:3])}. Write their names or paths in the column {RUN}."
        )
    values = np.full(len(names), np.nan)
    runs = {run for run, _ in pairs}
    others = (cell.removesuffix("%") for row in rows for cell in row if cell.strip() not in runs)
    values[list(cells)] = _parse_numbers(list(cells.values()), others, delimiter, f"The column {column} of {where}")
    if not unused:
        return values, []
    return values, [f"Left out {len(unused):,} row(s) of {where} that name none of the runs: {', '.join(unused)}."]


@dataclass(frozen=True)
class RankCorrelation:
    """Kendall's tau-b. It is None where either side has fewer than two different values.

    Attributes:
        count: The number of networks that have both values.
        tau: From -1, for opposite orders, to 1, for the same order.
        interval: Its 95% interval, if the networks are independent draws.
        p_value: The two-sided p-value of no association.
    """

    count: int
    tau: float | None = None
    interval: tuple[float, float] | None = None
    p_value: float | None = None

    def __str__(self) -> str:
        if self.interval is None:
            return "undefined"
        return f"{self.tau:z.2f} (95%: {self.interval[0]:z.2f} to {self.interval[1]:z.2f})"

    def cells(self) -> tuple[Cell, ...]:
        """Return a row of a table: the count, and then the `TAU_COLUMNS`."""
        return self.count, self.tau, *(self.interval or (None, None)), self.p_value


def _find_interval(tau: float, count: int) -> tuple[float, float]:
    """Return the range of the t with |tau - t| <= z sqrt(v (1 - t^2)), where v is tau's variance under independence.

    As with Wilson's interval for a proportion, a few networks in perfect order still leave a wide interval.
    """
    k = Z_95**2 * 2 * (2 * count + 5) / (9 * count * (count - 1))
    continuity = 1 / math.comb(count, 2)

    def lowest(observed: float) -> float:
        corrected = max(-1.0, observed - continuity)
        return max(-1.0, (corrected - math.sqrt(k * (1 + k - corrected**2))) / (1 + k))

    return min(tau, lowest(tau)), max(tau, -lowest(-tau))


def kendall(first: Sequence[float] | np.ndarray, second: Sequence[float] | np.ndarray) -> RankCorrelation:
    """Return the rank correlation of two numbers for each network. A network with a NaN is left out."""
    from scipy.stats import kendalltau

    pairs = np.array([first, second], float)
    x, y = pairs[:, ~np.isnan(pairs).any(axis=0)]
    if min(len(set(x)), len(set(y))) < 2:
        return RankCorrelation(len(x))
    tau, p_value = map(float, kendalltau(x, y))
    return RankCorrelation(len(x), tau, _find_interval(tau, len(x)), p_value)


@dataclass(frozen=True, eq=False)
class Against:
    """The capacities of R runs, set against one other number.

    Attributes:
        metric: The name of that number.
        values: Its value for each run, or NaN where a run has none.
        capacity: Each run's capacity in bits.
        groups: Each run's group, if there are groups.
    """

    metric: str
    values: np.ndarray
    capacity: np.ndarray
    groups: tuple[str, ...] | None = None

    @cached_property
    def overall(self) -> RankCorrelation:
        """The correlation among all the runs."""
        return kendall(self.capacity, self.values)

    @property
    def tau(self) -> float | None:
        """Kendall's tau-b among all the runs."""
        return self.overall.tau

    @property
    def within(self) -> dict[str, RankCorrelation]:
        """The correlation within each group. Where it is well below `tau`, the groups explain much of that."""
        groups = list_members(self.groups)
        return {group: kendall(self.capacity[rows], self.values[rows]) for group, rows in groups.items()}

    def table(self) -> Table:
        """Return a table with a row for all the runs, and one for each group."""
        rows = [(among, *found.cells()) for among, found in [("all runs", self.overall), *self.within.items()]]
        return Table("against", (f"capacity against {self.metric}", "runs", *TAU_COLUMNS), rows, "z.3f")

    def to_dict(self) -> dict[str, Any]:
        """Return what `concap compare --json` prints under `against`."""
        within = {group: asdict(found) for group, found in self.within.items()}
        return {"metric": self.metric, "values": with_nulls(self.values), **asdict(self.overall), "within": within}
