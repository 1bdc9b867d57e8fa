"""The roles of a table's columns or a mapping's entries: label, text, row names, dropped or input."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from concap_scale.data.blocks import map_rows
from concap_scale.data.contents import Contents, ReadOptions, account_for, list_names
from concap_scale.errors import Doubt, InputError
from concap_scale.remarks import refuse

Columns = str | int | Sequence[str | int] | None  # one or several, by name or number

TARGET_NAMES = ("label", "labels", "target", "targets")
LABEL_LIKE_NAMES = (*TARGET_NAMES, "class", "classes", "category", "species")
TEXT_NAMES = ("text", "sentence", "review", "content")
ID_NAMES = ("id", "idx", "index")
PAIRS_ADVICE = "For sentence pairs, give a table and --text-column twice, once for each half."
_ROW_NAMES = re.compile(r"|unnamed: 0(\.\d+)?|row[._ ]?names?|\.\.\.1|__index_level_\d+__", re.IGNORECASE)
_ID_NAME = re.compile(r"(?i:(.*[_ .-])?(id|idx|index|uid|no)|id[_ .-].*)|.*[a-z](Id|ID)")
_SPELLINGS: tuple[Callable[[str], str], ...] = (str, str.casefold)  # A name matches exactly, or else in any case.
_LEAST_COUNTED_ROWS = 5
_LEAST_SAMPLE_ROWS = 16
_LEAST_WIDE_COLUMNS = 32


def as_tuple(columns: Columns) -> tuple[str | int, ...]:
    if columns is None:
        return ()
    return (columns,) if isinstance(columns, str | int) else tuple(columns)


def find_column(column: str | int, headers: Sequence[Sequence[str]], width: int, table: object) -> int:
    """Return the position of the column that is given by its name in any of `headers`, or by its number."""
    if not isinstance(column, int):
        for fold, header in itertools.product(_SPELLINGS, headers):
            matches = [c for c, cell in enumerate(header) if fold(cell) == fold(str(column).strip())]
            if len(matches) > 1:
                raise InputError(f"There are {len(matches)} columns named {column!r} in {table}. Give a number.")
            if matches:
                return matches[0]
    if str(column).removeprefix("-").isdecimal() and -width <= int(column) < width:
        return int(column) % width
    names = f"one of {list_names(filter(None, headers[-1]))}, or " if headers else ""
    raise InputError(
        f"There is no column {column!r} in {table}. Give {names}a number from 0 to {width - 1} (-1 is the last)."
    )


def find_column_name(column: str | int, names: Sequence[str], table: object) -> str:
    return names[find_column(column, [names], len(names), table)]


def find_dropped_columns(options: ReadOptions, headers: Sequence[Sequence[str]], width: int, table: object) -> set[int]:
    """Return the positions of the columns to leave out. Evaluation data need not have them."""
    dropped = set()
    for column in options.drop_column:
        try:
            dropped.add(find_column(column, headers, width, table))
        except InputError:
            if options.like is None:
                raise
    return dropped


def split_columns(
    names: Sequence[str], options: ReadOptions, table: object, label_names: Sequence[str] = TARGET_NAMES
) -> tuple[list[str], str | None]:
    """Return the columns that may be inputs, and the label column: the one asked for, or else one of `label_names`.

    A number is first tried as a name, as pandas does.
    """
    by_name = replace(options, drop_column=list(map(str, options.drop_column)))
    dropped = find_dropped_columns(by_name, [names], len(names), table)
    kept = [name for c, name in enumerate(names) if c not in dropped]
    if options.label_column is not None:
        label: str | None = find_column_name(str(options.label_column), names, table)
    else:
        found = (name for wanted in label_names for name in kept if name.lower() == wanted)
        label = next((name for name in found if name != options.input_key), None)
    return [name for name in kept if name != label], label


def find_text_columns(names: Sequence[str], texts: Sequence[str], options: ReadOptions, table: object) -> list[str]:
    """Return the columns to tokenize: the one or two that are asked for, or else the only one of `texts`."""
    if options.text_column:
        return [find_column_name(column, names, table) for column in options.text_column]
    if "input_ids" in names:
        return []
    texts = [name for name in texts if name.lower() not in ID_NAMES and not is_row_names(name)]
    if len(texts) > 1:
        raise InputError(
            f"There are {len(texts)} columns of text in {table}: {list_names(texts)}. Name the model's input with "
            f"--text-column, and the classes with --label-column. {PAIRS_ADVICE}"
        )
    return texts


def is_row_names(name: str) -> bool:
    """Whether pandas or R gives this name to the column of row names."""
    return _ROW_NAMES.fullmatch(name) is not None


def find_suspect_columns(
    names: Sequence[str] | None, sample: np.ndarray, rows: np.ndarray, table: str
) -> Iterator[tuple[Doubt, bool]]:
    """Yield a fault for each column that looks like an id or a class, and whether both its name and its values say so.

    `sample` holds the (n, D) values at the table's `rows`.
    """
    if sample.ndim != 2 or sample.shape[1] < 2:
        return
    n_rows, width = sample.shape
    has_decimals = (sample % 1 != 0).any(axis=0) if sample.dtype.kind == "f" else np.zeros(width, bool)
    is_whole = ~has_decimals & (sample != sample[0]).any(axis=0)
    decimal = np.flatnonzero(has_decimals)
    # A few whole columns stand out beside many decimal ones. A table of measurements has a larger share of them.
    are_few = n_rows >= _LEAST_SAMPLE_ROWS and len(decimal) >= 4 * np.count_nonzero(is_whole)
    is_wide = len(decimal) >= _LEAST_WIDE_COLUMNS
    candidates = range(width) if names or are_few else (0, width - 1)  # Otherwise only a count of the rows can show.
    for c in candidates:
        name, values = names[c] if names else str(c), sample[:, c]
        n_distinct = len(np.unique(values)) if is_whole[c] else 0
        stands_out = are_few and is_whole[c] and (is_wide or not decimal[0] < c < decimal[-1])
        counts_rows = n_distinct >= _LEAST_COUNTED_ROWS and c in (0, width - 1) and np.ptp(values - rows) == 0
        is_named_id = name.lower() in ID_NAMES or bool(is_whole[c] and _ID_NAME.fullmatch(name))
        is_lone_y = name.lower() == "y" and is_whole[c] and "x" not in map(str.lower, names or ())
        may_be_classes = stands_out and (is_wide or np.ptp(values) < 4 * n_distinct)
        if is_named_id or counts_rows or (stands_out and n_distinct == n_rows):
            way_on = f"add --drop-column {name}" if names else "remove it"
            text = f"Column {name!r} of {table} seems to be an id. If it is not a feature, {way_on}."
            yield Doubt("id_as_feature", text), is_named_id and n_distinct == n_rows
        elif name.lower() in LABEL_LIKE_NAMES or is_lone_y or may_be_classes:
            way_on = f"add --label-column {name} or --drop-column {name}" if names else "remove it"
            text = f"Column {name!r} of {table} seems to hold the classes. If it is not a feature, {way_on}."
            yield Doubt("label_as_feature", text), name.lower() in TARGET_NAMES


def match_columns(training: Contents, others: Contents, name: str) -> Contents:
    """Give `others` the columns of `training`, by name. If either has only numbers for names, position decides."""
    wanted, found = list(training.columns or ()), list(others.columns or ())
    if wanted == found or any(all(map(str.isdecimal, names)) for names in (wanted, found)):
        return others
    in_any_case = {column.casefold(): column for column in wanted}
    if len(in_any_case) == len(wanted):
        found = [in_any_case.get(column.casefold(), column) for column in found]
    positions = {column: position for position, column in enumerate(found)}
    if len(positions) == len(found) and len(set(wanted)) == len(wanted) and positions.keys() >= set(wanted):
        account_for(found, set(wanted), "column", name)
        order = [positions[column] for column in wanted]
        return replace(others, data=map_rows(others.data, lambda rows: rows[:, order]), columns=wanted)
    if len(wanted) != len(found) or any(positions.get(column, at) != at for at, column in enumerate(wanted)):
        raise InputError(
            f"The columns are {list_names(found)}, and those of --data are {list_names(wanted)}. "
            "Give both the same names."
        )
    renamed = list_names(f"{theirs} as {ours}" for theirs, ours in zip(found, wanted, strict=True) if theirs != ours)
    refuse(
        "columns_by_position",
        f"Columns of {name} have other names than those of --data. By position they would be read so: {renamed}. "
        "Give both the same names.",
    )
    return others
