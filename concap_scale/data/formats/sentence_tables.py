"""CSV and TSV files with a column of text for a tokenizer, or two for sentence pairs."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from concap_scale.data.arrays import SlicedArray
from concap_scale.data.columns import TEXT_NAMES, split_columns, text_columns
from concap_scale.data.container import Contents, ReadOptions, account
from concap_scale.data.encoders import Encoder
from concap_scale.data.formats import numerals
from concap_scale.data.formats.lines import MOST_TITLE_ROWS, USUAL_NAMES, Row, TextTable, class_name, is_dashes
from concap_scale.data.formats.texts import open_texts
from concap_scale.errors import InputError
from concap_scale.remarks import refuse


def open_sentences(path: Path, encoder: Encoder, options: ReadOptions) -> Contents | None:
    """Tokenize the table's text. If it has none, give None: it is then a table of numbers."""
    table = TextTable(path, options.encoding, prose=True)
    rows = table.sample
    if not rows:
        return None
    named_at = _named_row(rows, options) if options.header is not False else None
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
    chosen = text_columns(names, texts or empty, options, path)
    if not chosen and label is not None and len(kept) < 2:
        raise InputError(
            f"{path} has no column of text for the tokenizer, apart from the classes in {label!r}. Add one."
        )
    if not chosen:
        return None
    if header:
        first_line = 1 + (rows[1][0] if len(rows) > 2 and is_dashes(rows[1][1]) else first_line)

    def cells_of(column: str) -> Iterator[tuple[int, str]]:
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

    n_rows = sum(1 for _ in cells_of(chosen[0]))
    contents = open_texts(lambda: [(text for _, text in cells_of(c)) for c in chosen], n_rows, encoder, options, path)
    targets = None
    if label is not None and not (options.like and options.separate_targets):
        targets = SlicedArray(np.array([class_name(cell, ".", line, path) for line, cell in cells_of(label)]))
    table.account_for_lines(names if header else [])
    account([name or str(c) for c, name in enumerate(names)], [*chosen, label], "column", path)
    return replace(contents, targets=targets, is_text_table=True)


def _named_row(rows: list[Row], options: ReadOptions) -> int | None:
    """Which of the first rows holds a usual column name, or one that an option gives, below any titles."""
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
