"""Results as aligned text or CSV."""

from collections.abc import Sequence
from dataclasses import asdict

from concap_scale.tables import Cell, Table, csv_text
from concap_scale.weightspace.bayes import Learning
from concap_scale.weightspace.finite_size import Estimate
from concap_scale.weightspace.large_k import Law
from concap_scale.weightspace.machine import Flag
from concap_scale.weightspace.random_labels import Storage, Thresholds
from concap_scale.weightspace.sizes import VolumeClass

Row = Estimate | Law | Learning | Storage | Thresholds | VolumeClass


def _cells(row: Row) -> dict[str, Cell]:
    return asdict(row) | {"flags": " ".join(row.flags) or None}


def as_csv(rows: Sequence[Row]) -> str:
    """Every column at full precision. A missing value is an empty cell."""
    return csv_text(list(_cells(rows[0])), [list(_cells(row).values()) for row in rows], False).rstrip("\n")


def as_text(rows: Sequence[Row], transpose: bool = False) -> str:
    """The columns that hold anything, to five digits, and what each flag among them means."""
    header, body = list(_cells(rows[0])), [list(_cells(row).values()) for row in rows]
    if transpose:
        header, body = [""] * (1 + len(body)), [list(line) for line in zip(header, *body, strict=True)]
    legend = "".join(f"\n{flag}: {flag.meaning}" for flag in Flag if any(flag in row.flags for row in rows))
    return f"{Table('', header, body, '.5g')}\n{legend}".rstrip()
