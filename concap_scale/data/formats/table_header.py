"""Telling a text table's titles and header from its first row of data."""

import numpy as np

from concap_scale.data.columns import LABEL_LIKE_NAMES
from concap_scale.data.container import ReadOptions
from concap_scale.data.formats import numerals
from concap_scale.data.formats.lines import Row, is_comment, is_dashes
from concap_scale.remarks import refuse

_CLASS_HEADINGS = (*LABEL_LIKE_NAMES, "y")


def first_data_row(
    rows: list[Row], width: int, numbers: list[int], label: str | int | None, name: object, options: ReadOptions
) -> int:
    """The position in `rows` at which the data begin. `numbers` are the columns that mostly hold numbers.

    A row with a fault in it counts as data, so that it is reported and not passed over as a title.
    """
    if options.header is False:
        return next((at for at, (_, cells) in enumerate(rows) if not _is_title(cells, width, numbers)), 0)
    if not numbers:  # The table holds nothing but class names.
        named = any(cell.lower() in (*_CLASS_HEADINGS, str(label).lower()) for cell in rows[0][1])
        return int(named or options.header is True)
    last_header, has_header = -1, False
    for at, (_, cells) in enumerate(rows):
        found = [cells[c] if c < len(cells) else "" for c in numbers]
        n_numbers = sum(map(numerals.is_number, found))
        if is_comment(cells) and (0 in numbers or n_numbers < len(found)):
            continue
        if n_numbers == len(found):
            break
        is_words = not n_numbers and (any(map(numerals.is_text, found)) or (at > 0 and is_dashes(cells)))
        if is_words or (not has_header and _names_a_column(cells, rows[at + 1 :], label, numbers)):
            last_header, has_header = at, has_header or len(cells) >= min(width, max(2, width - 1))
    else:
        return min(last_header + 1, len(rows))
    if not has_header:
        if options.header:
            return 1 + next(i for i in range(at + 1) if i == at or not _is_title(rows[i][1], width - 1, numbers))
        if _names_a_column(cells, rows[at + 1 :], label, numbers):
            return at + 1
        # Targets have no flag for a header, and their number shows whether a row was misread.
        if (width > 2 or last_header < 0) and not options.classes and _is_numeric_header(rows[at:], numbers, name):
            return at + 1
    for earlier in range(last_header + 1, at):
        cells = rows[earlier][1]
        found = [cells[c] for c in numbers if c < len(cells)]
        faulty = 2 * sum(map(numerals.is_number, found)) >= len(numbers) or not any(map(numerals.is_text, cells))
        if faulty and not is_comment(cells):
            return earlier
    return at


def counts_up(cells: list[str]) -> bool:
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
            is_index = mirrored or (len(column) > 2 and counts_up(column)) or (c not in numbers and c != label_at)
            return c == 0 and (is_index or counts_up(values))
        if cell == label or (cell.lower() in _CLASS_HEADINGS and (c in numbers or counts_up(values))):
            return True
        if c in numbers:
            return c == label_at and numerals.is_text(cell)
        # Among class names, a word such as "target" could be a rare class.
        return cell.lower() in LABEL_LIKE_NAMES and _is_monotonic(np.array(list(map(numerals.value, values))))

    return bool(values and others) and all(is_heading(c, cell) for c, cell in others)


def _is_numeric_header(rows: list[Row], numbers: list[int], name: object) -> bool:
    """Whether a first row of numbers is pandas' header 0, 1, 2 above decimals. Any other odd first row is refused."""
    line, cells = rows[0]
    full = [row for _, row in rows if len(row) == len(cells) and all(numerals.is_number(row[c]) for c in numbers)]
    if len(full) < 2:
        return False
    table = np.array([[numerals.value(row[c]) for c in numbers] for row in full])
    is_whole = np.array([[row[c].lstrip("-").isdecimal() for c in numbers] for row in full])
    counts_columns = counts_up([cells[c] for c in numbers]) and table[0, 0] == 0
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
