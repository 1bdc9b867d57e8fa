"""Results as aligned text, CSV or JSON. A row is a dataclass with a `flags` field."""

import csv
import io
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from concap_scale.weightspace.machine import Flag


def as_json(header: Mapping[str, object], rows: Sequence[Any] = ()) -> str:
    """One strict JSON object: the header's keys, and `rows` if there are any."""
    body = {"rows": [asdict(row) for row in rows]} if rows else {}
    return json.dumps({**header, **body}, allow_nan=False)


def as_csv(rows: Sequence[Any]) -> str:
    """Every column at full precision. A missing value is an empty cell."""
    records = [asdict(row) for row in rows]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(records[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows({**record, "flags": " ".join(record["flags"])} for record in records)
    return text.getvalue().removesuffix("\n")


def as_text(rows: Sequence[Any], transpose: bool = False) -> str:
    """The columns that hold anything, to five digits, and what each flag among them means."""
    records = [asdict(row) for row in rows]
    names = [name for name in records[0] if transpose or any(r[name] not in (None, ()) for r in records)]
    lines = [names, *([_cell(record[name]) for name in names] for record in records)]
    if transpose:
        lines = [list(line) for line in zip(*lines, strict=True)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    table = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
    raised = {flag for record in records for flag in record["flags"]}
    legend = [f"{flag}: {flag.meaning}" for flag in Flag if flag in raised]
    return "\n".join([*table, "", *legend] if legend else table)


def _cell(value: object) -> str:
    if value is None or value == ():
        return "-"
    if isinstance(value, tuple):
        return " ".join(value)
    return f"{value:.5g}" if isinstance(value, float) else str(value)
