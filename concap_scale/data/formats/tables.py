"""CSV and TSV as people save them, parsed once into a temporary file."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from concap_scale.data.arrays import SlicedArray
from concap_scale.data.blocks import blocks, mapped
from concap_scale.data.columns import is_row_names
from concap_scale.data.container import Contents, ReadOptions, account
from concap_scale.data.dataset import Dataset
from concap_scale.data.formats import numerals
from concap_scale.data.formats.lines import Row, TextTable, class_name
from concap_scale.data.formats.sentence_tables import open_sentences
from concap_scale.data.formats.table_layout import TableLayout, find_layout
from concap_scale.data.raw import Spool
from concap_scale.errors import InputError

SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".dat", ".data")

_FLUSH_VALUES = 1 << 17
_TOTALS = ("total", "totals", "sum", "grand total")


def open_table(path: Path, key: str | None, options: ReadOptions) -> Contents:
    """Parse the table into a temporary file. For targets, `key` names the one column to read."""
    if key is not None and not options.classes:
        raise InputError(f"{path}:{key} is one column, which only --targets takes. Leave the key out.")
    encoder = options.encoder_of("text")
    sentences = open_sentences(path, encoder, options) if encoder else None
    if sentences is not None:
        return sentences
    table = TextTable(path, options.encoding)
    label = key if options.classes else options.label_column
    one_column = key is not None or (options.classes and _has_one_column(table.sample))
    layout = find_layout(table.sample, label, path, options, only_label=one_column)
    mark = _decimal_mark(table, layout)

    spool, names = Spool(options.stack), []
    pending: list[list[float]] = []
    line = 0
    for line, cells in _data_rows(table, layout):
        if layout.label is not None:
            names.append(class_name(cells[layout.label], mark, line, path))
        if len(pending) * (1 + len(layout.values)) >= _FLUSH_VALUES:
            spool.append(np.array(pending, np.float64))
            pending.clear()
        pending.append(_numbers(cells, mark, line, layout, path))
    spool.append(np.array(pending, np.float64))
    if names and names[-1].lower().rstrip(":") in _TOTALS and names.count(names[-1]) == 1:
        raise InputError(f"Line {line} of {path} is a row of totals, not a point. Remove it.")
    table.account_for_lines(layout.header)
    targets = SlicedArray(np.array(names)) if names else None
    if one_column and targets is not None:
        return Contents(targets)
    used = {*layout.values, *layout.unused, layout.label}
    account((layout.name(c) for c in range(layout.width) if c not in used), (), "column", path)
    data: Dataset = spool.finish()
    if all(((rows == np.rint(rows)) & (np.abs(rows) <= 2**53)).all() for _, rows in blocks(data)):
        data = mapped(data, lambda rows: rows.astype(np.int64))
    return Contents(data, targets, columns=list(map(layout.name, layout.values)), has_columns=True, is_text_table=True)


def _has_one_column(rows: list[Row]) -> bool:
    """Whether the table has a single column, apart from the row names that pandas or R write."""
    widths = {len(cells) for _, cells in rows[len(rows) // 2 :]}
    return widths == {1} or (widths == {2} and (is_row_names(rows[0][1][0].strip()) or rows[0][1] == ["x"]))


def _data_rows(table: TextTable, layout: TableLayout) -> Iterator[Row]:
    for line, cells in table.data_rows(layout.first_line, layout.header, layout.is_remark):
        if len(cells) > layout.width or any(cells[c].strip() for c in layout.unused if c < len(cells)):
            raise InputError(
                f"Line {line} of {table.path} has more values than the {layout.width - len(layout.unused)} of the "
                "other lines. Remove the extra ones; a decimal comma in a comma-separated file needs quotes."
            )
        yield line, cells + [""] * (layout.width - len(cells))


def _decimal_mark(table: TextTable, layout: TableLayout) -> str:
    def marked_cells() -> Iterator[tuple[int, str]]:
        for line, cells in _data_rows(table, layout):
            joined = "".join(cells)
            if "." in joined or "," in joined:
                yield from ((line, cells[c].strip()) for c in layout.values if "." in cells[c] or "," in cells[c])

    mark = numerals.decimal_mark((cell for _, cell in marked_cells()), table.delimiter)
    if mark is None:
        line, cell = next((line, cell) for line, cell in marked_cells() if numerals.is_number(cell))
        raise InputError(
            f"Line {line} of {table.path} has {cell!r}, and nothing in the file shows whether that mark is a decimal "
            "one or groups thousands. Save it comma-separated, with decimal points and no grouping."
        )
    return mark


def _numbers(cells: list[str], mark: str, line: int, layout: TableLayout, path: Path) -> list[float]:
    texts = [cells[c] for c in layout.values]
    joined = "".join(texts)
    if "_" not in joined and (mark == "." or "." not in joined):
        with suppress(ValueError):
            return list(map(float, texts if mark == "." else [text.replace(",", ".") for text in texts]))
    values = []
    for c, text in zip(layout.values, texts, strict=True):
        if (value := numerals.parse(text, mark)) is None:
            if numerals.is_missing(text):
                problem = "has no value. Fill it in, or remove the line"
            elif numerals.is_number(text):
                problem = f"has {text!r}, but earlier numbers have the decimal mark {mark!r}. Use one mark"
            else:
                problem = f"has {text[:40]!r}, which is not a number. Correct it, or remove the line"
            may_be_header = line == layout.first_line and not layout.header
            hint = " If the line is a header, add --header." if may_be_header else ""
            raise InputError(f"Line {line} of {path}, {layout.column(c)}, {problem}.{hint}")
        values.append(value)
    return values
