"""CSV and TSV as people save them: tables of numbers, and tables with a column of text for a tokenizer."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from concap_scale.data.arrays import SlicedArray, Spool
from concap_scale.data.blocks import Dataset, map_rows, read_blocks
from concap_scale.data.columns import TEXT_NAMES, find_text_columns, is_row_names, split_columns
from concap_scale.data.contents import Contents, ReadOptions, account_for
from concap_scale.data.formats import numerals
from concap_scale.data.formats.lines import MOST_TITLE_ROWS, USUAL_NAMES, Row, TextTable, is_dashes
from concap_scale.data.formats.table_layout import TableLayout, find_layout
from concap_scale.data.tokens import open_texts
from concap_scale.errors import InputError
from concap_scale.remarks import refuse

SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".dat", ".data")

_FLUSH_VALUES = 1 << 17
_TOTALS = ("total", "totals", "sum", "grand total")


def open_table(path: Path, key: str | None, options: ReadOptions) -> Contents:
    """Parse the table into a temporary file. For targets, `key` names the one column to read."""
    if key is not None and not options.for_targets:
        raise InputError(f"{path}:{key} is one column, which only --targets takes. Leave the key out.")
    sentences = _open_sentences(path, options) if options.tokenizer else None
    if sentences is not None:
        return sentences
    table = TextTable(path, options.encoding)
    label = key if options.for_targets else options.label_column
    one_column = key is not None or (options.for_targets and _has_one_column(table.sample))
    layout = find_layout(table.sample, label, path, options, only_label=one_column)
    mark = _find_decimal_mark(table, layout)

    spool, names = Spool(options.stack), []
    pending: list[list[float]] = []
    line = 0
    for line, cells in _read_full_rows(table, layout):
        if layout.label is not None:
            names.append(_read_class(cells[layout.label], mark, line, path))
        if len(pending) * (1 + len(layout.values)) >= _FLUSH_VALUES:
            spool.append(np.array(pending, np.float64))
            pending.clear()
        pending.append(_parse_numbers(cells, mark, line, layout, path))
    spool.append(np.array(pending, np.float64))
    if names and names[-1].lower().rstrip(":") in _TOTALS and names.count(names[-1]) == 1:
        raise InputError(f"Line {line} of {path} is a row of totals, not a point. Remove it.")
    table.account_for_lines(layout.header)
    targets = SlicedArray(np.array(names)) if names else None
    if one_column and targets is not None:
        return Contents(targets)
    used = {*layout.values, *layout.unused, layout.label}
    account_for((layout.name_column(c) for c in range(layout.width) if c not in used), (), "column", path)
    data: Dataset = spool.finish()
    if all(((rows == np.rint(rows)) & (np.abs(rows) <= 2**53)).all() for _, rows in read_blocks(data)):
        data = map_rows(data, lambda rows: rows.astype(np.int64))
    columns = list(map(layout.name_column, layout.values))
    return Contents(data, targets, columns=columns, has_columns=True, is_text_table=True)


def _has_one_column(rows: list[Row]) -> bool:
    """Whether the table has a single column, apart from the row names that pandas or R write."""
    widths = {len(cells) for _, cells in rows[len(rows) // 2 :]}
    return widths == {1} or (widths == {2} and (is_row_names(rows[0][1][0].strip()) or rows[0][1] == ["x"]))


def _read_full_rows(table: TextTable, layout: TableLayout) -> Iterator[Row]:
    """Yield the rows of data, each filled up to the table's width with empty cells."""
    for line, cells in table.data_rows(layout.first_line, layout.header, layout.is_remark):
        if len(cells) > layout.width or any(cells[c].strip() for c in layout.unused if c < len(cells)):
            raise InputError(
                f"Line {line} of {table.path} has more values than the {layout.width - len(layout.unused)} of the "
                "other lines. Remove the extra ones; a decimal comma in a comma-separated file needs quotes."
            )
        yield line, cells + [""] * (layout.width - len(cells))


def _find_decimal_mark(table: TextTable, layout: TableLayout) -> str:
    def find_marked_cells() -> Iterator[tuple[int, str]]:
        for line, cells in _read_full_rows(table, layout):
            joined = "".join(cells)
            if "." in joined or "," in joined:
                yield from ((line, cells[c].strip()) for c in layout.values if "." in cells[c] or "," in cells[c])

    mark = numerals.decimal_mark((cell for _, cell in find_marked_cells()), table.delimiter)
    if mark is None:
        line, cell = next((line, cell) for line, cell in find_marked_cells() if numerals.is_number(cell))
        raise InputError(
            f"Line {line} of {table.path} has {cell!r}, and nothing in the file shows whether that mark is a decimal "
            "one or groups thousands. Save it comma-separated, with decimal points and no grouping."
        )
    return mark


def _parse_numbers(cells: list[str], mark: str, line: int, layout: TableLayout, path: Path) -> list[float]:
    texts = [cells[c] for c in layout.values]
    joined = "".join(texts)
    if "_" not in joined and (mark == "." or "." not in joined):  # Python's own parser is faster, and mostly enough.
        with suppress(ValueError):
            return list(map(float, texts if mark == "." else [text.replace(",", ".") for text in texts]))
    values = []
    for c, text in zip(layout.values, texts, strict=True):
        value = numerals.parse(text, mark)
        if value is None:
            if numerals.is_missing(text):
                problem = "has no value. Fill it in, or remove the line"
            elif numerals.is_number(text):
                problem = f"has {text!r}, but earlier numbers have the decimal mark {mark!r}. Use one mark"
            else:
                problem = f"has {text[:40]!r}, which is not a number. Correct it, or remove the line"
            may_be_header = line == layout.first_line and not layout.header
            hint = " If the line is a header, add --header." if may_be_header else ""
            raise InputError(f"Line {line} of {path}, {layout.describe_column(c)}, {problem}.{hint}")
        values.append(value)
    return values


def _read_class(cell: str, mark: str, line: int, path: Path) -> str:
    """Return the class in a cell: its name, or its number as Python spells it."""
    if not cell.strip() or (numerals.is_missing(cell) and cell.strip().lower() not in ("none", "-", ".")):
        raise InputError(f"Line {line} of {path} has no class. Fill it in, or remove the line.")
    value = numerals.parse_either(cell, mark)
    return cell.strip() if value is None else repr(value)


def _open_sentences(path: Path, options: ReadOptions) -> Contents | None:
    """Tokenize the table's text. Return None if it has none, since it is then a table of numbers."""
    table = TextTable(path, options.encoding, prose=True)
    rows = table.sample
    if not rows:
        return None
    named_at = _find_named_row(rows, options) if options.header is not False else None
    if named_at is not None:
        rows = rows[named_at:]
    elif 2 * sum(len(cells) > 1 for _, cells in rows) > len(rows):  # A title fills only one cell.
        rows = rows[next((at for at, (_, cells) in enumerate(rows) if sum(map(bool, cells)) > 1), 0) :]
    first_line, first = rows[0][0], [cell.strip() for cell in rows[0][1]]
    if named_at is not None and len(rows) == 1:
        raise InputError(f"{path} has a header but no rows of data under it. Save or copy it again.")
    columns = [[cells[c] for _, cells in rows[1:] or rows if c < len(cells) and cells[c]] for c in range(len(first))]
    # An empty column with a text's name counts as text, so that no other is blamed or read for it.
    is_text = [
        2 * sum(map(numerals.is_text, cells)) > len(cells) or (not cells and name.lower() in TEXT_NAMES)
        for name, cells in zip(first, columns, strict=True)
    ]
    if not any(is_text) and not options.text_column:
        return None
    header = options.header
    if header is None:
        header = named_at is not None or _looks_like_header(first_line, first, columns, is_text, path)
    names = first if header else list(map(str, range(len(first))))
    kept, label = split_columns(names, options, path)
    texts = [name for name, text in zip(names, is_text, strict=True) if text and name in kept]
    empty = [name for name, cells in zip(names, columns, strict=True) if not cells and name in kept]
    chosen = find_text_columns(names, texts or empty, options, path)
    if not chosen and label is not None and len(kept) < 2:
        raise InputError(
            f"{path} has no column of text for the tokenizer, apart from the classes in {label!r}. Add one."
        )
    if not chosen:
        return None
    if header:
        first_line = 1 + (rows[1][0] if len(rows) > 2 and is_dashes(rows[1][1]) else first_line)

    def read_cells(column: str) -> Iterator[tuple[int, str]]:
        index = names.index(column)
        for line, cells in table.data_rows(first_line, names if header else [], lambda _: False):
            if len(cells) > len(names):
                raise InputError(
                    f"Line {line} of {path} has more cells than the {len(names)} of line {rows[0][0]}. Put texts "
                    f"that hold {table.delimiter!r} in double quotes."
                )
            cell = cells[index] if index < len(cells) else ""
            if column in chosen and not cell.strip():
                raise InputError(
                    f"Line {line} of {path} has no text in column {column!r}. Fill it in, or remove the line."
                )
            yield line, cell

    n_rows = sum(1 for _ in read_cells(chosen[0]))
    contents = open_texts(lambda: [(text for _, text in read_cells(c)) for c in chosen], n_rows, options, path)
    targets = None
    if label is not None and not options.skips_targets:
        targets = SlicedArray(np.array([_read_class(cell, ".", line, path) for line, cell in read_cells(label)]))
    table.account_for_lines(names if header else [])
    account_for([name or str(c) for c, name in enumerate(names)], [*chosen, label], "column", path)
    return replace(contents, targets=targets, is_text_table=True)


def _find_named_row(rows: list[Row], options: ReadOptions) -> int | None:
    """Return which of the first rows holds a usual column name, or one that an option gives, below any titles."""
    asked = (str(column) for column in (*options.text_column, options.label_column) if column is not None)
    names = {name.lower() for name in (*USUAL_NAMES, *filter(numerals.is_text, asked))}
    for at, (_, cells) in enumerate(rows[:MOST_TITLE_ROWS]):
        for c, cell in enumerate(cells):
            # A name that recurs in a row of another kind is a class.
            recurs = any(row != cells and row[c : c + 1] == [cell] for _, row in rows)
            if cell.strip().lower() in names and not recurs and not any(map(numerals.is_number, cells)):
                return at
    return None


def _looks_like_header(line: int, cells: list[str], columns: list[list[str]], is_text: list[bool], path: Path) -> bool:
    """Whether the first row has words above a column of numbers. Refuse one that could be names or texts."""
    above_numbers = [cell for cell, below, text in zip(cells, columns, is_text, strict=True) if not text and any(below)]
    if any(map(numerals.is_text, above_numbers)):
        return True
    recurs = any(cell in below for cell, below in zip(cells, columns, strict=True))  # as a class does
    if not (recurs or any(map(numerals.is_number, cells)) or any(" " in cell for cell in cells)):
        refuse(
            "header_guessed",
            f"Line {line} of {path} could be a header or a first text. Say which it is with --header or --no-header.",
        )
    return False
