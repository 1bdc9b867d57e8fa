"""Numbers as people and spreadsheets write them."""

import re
from collections.abc import Iterable

_GROUPING = re.compile(r"(?<=\d)[ '\u2019\u00a0\u202f\u2009](?=\d{3}(?!\d))")
_EXPONENT = r"(?:[eE][-+]?\d+)?"
_FORMS = {
    ".": re.compile(rf"[-+]?(?:(?:[1-9]\d{{0,2}}(?:,\d{{3}})+|\d+)(?:\.\d*)?|\.\d+){_EXPONENT}"),
    ",": re.compile(rf"[-+]?(?:(?:[1-9]\d{{0,2}}(?:\.\d{{3}})+|\d+)(?:,\d*)?|,\d+){_EXPONENT}"),
}
_WORDS = {"true": 1.0, "false": 0.0} | {
    sign + word: float(sign + word) for sign in ("", "+", "-") for word in ("nan", "inf", "infinity")
}
_ACCOUNTING = re.compile(r"\([$€£]?\d[\d.,]*\)|\d[\d.,]*-|-?[$€£]\d[\d.,]*")
_MISSING = re.compile(r"|[-?.]|n/?a|null|none|#(?:n/a|div/0!|value!|ref!|num!|name\?)", re.IGNORECASE)


def parse(cell: str, mark: str) -> float | None:
    """Return the value of `cell` if `mark` is the decimal mark and the other one groups thousands, or None."""
    text = _GROUPING.sub("", cell.strip().replace("\u2212", "-"))
    if _FORMS[mark].fullmatch(text):
        return float(text.replace("," if mark == "." else ".", "").replace(mark, "."))
    return _WORDS.get(text.lower())


def parse_either(cell: str, mark: str = ".") -> float | None:
    """Return the value of `cell` with `mark` as the decimal mark, or else with a decimal comma."""
    found = parse(cell, mark)
    return parse(cell, ",") if found is None else found


def is_number(cell: str) -> bool:
    return parse_either(cell) is not None


def is_text(cell: str) -> bool:
    return not is_number(cell) and not is_missing(cell)


def is_in_accounting_style(cell: str) -> bool:
    """Say whether a cell is a number in brackets, with a trailing minus or with a currency. Those are not read."""
    return _ACCOUNTING.fullmatch(cell.strip()) is not None


def is_missing(cell: str) -> bool:
    return _MISSING.fullmatch(cell.strip()) is not None


def marks(cell: str) -> list[str]:
    """Return the decimal marks under which `cell` is a number. For 1,234 and 1.234 that is both."""
    return [mark for mark in _FORMS if parse(cell, mark) is not None]


def decimal_mark(cells: Iterable[str], delimiter: str) -> str | None:
    """Return the mark of the first number that can be read in only one way, or None if it matters and none shows it."""
    is_doubtful = False
    for cell in cells:
        found = marks(cell) if "." in cell or "," in cell else []
        if len(found) == 1:
            return found[0]
        is_doubtful |= bool(found) and ("," in cell or delimiter == ";")
    return None if is_doubtful else "."
