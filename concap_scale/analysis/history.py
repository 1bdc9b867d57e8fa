"""Capacity over a training, and the folder that keeps it: one run per step, and an index of them."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from concap_scale.analysis.checkpoints import STEP, axis_of
from concap_scale.analysis.given_runs import named_doubts
from concap_scale.errors import InputError
from concap_scale.output.tables import LOW_HIGH, Table, Tabular
from concap_scale.runs.result import INTERVAL, Result
from concap_scale.runs.run import Run
from concap_scale.store import Damaged
from concap_scale.store.files import read_document, write_group

# Each writer keeps to its own kind of folder, or it would replace the other's index.
OF_CHECKPOINTS, OF_A_LOOP = {"checkpoints": 1}, {"tracker": 1}


@dataclass(frozen=True, eq=False)
class Measurement:
    name: str
    step: int
    result: Result


@dataclass(frozen=True, eq=False)
class History(Tabular):
    """One network at several steps of its training, in order. Kept runs can be given to `compare`."""

    measurements: Sequence[Measurement]
    axis: str = STEP  # This says what `steps` count, such as epochs.
    notes: tuple[str, ...] = ()

    @property
    def steps(self) -> list[int]:
        return [entry.step for entry in self.measurements]

    @property
    def results(self) -> list[Result]:
        return [entry.result for entry in self.measurements]

    @property
    def bits(self) -> list[float]:
        return [result.bits for result in self.results]

    @property
    def converged(self) -> bool:
        return all(result.converged for result in self.results)

    @property
    def doubts(self) -> tuple[str, ...]:
        """What casts doubt on the values, each after the names of the measurements that it concerns."""
        return named_doubts((entry.name, entry.result.doubts) for entry in self.measurements)

    def tables(self) -> list[Table]:
        header = ("checkpoint", "step", "capacity", *LOW_HIGH, "accuracy", "separation", "complexity")
        rows = [
            (entry.name, entry.step, found.bits, *found.interval, found.accuracy, found.separation, found.complexity)
            for entry, found in zip(self.measurements, self.results, strict=True)
        ]
        return [Table("training", header, rows)]

    def _shown(self) -> list[Table]:
        (table,) = self.tables()
        return [replace(table, header=(table.header[0], self.axis, *table.header[2:]))]

    def to_dict(self) -> dict[str, Any]:
        """What `concap track --json` prints."""
        return {
            "names": [entry.name for entry in self.measurements],
            **{name: getattr(self, name) for name in ("steps", "axis", "bits", "converged")},
            "notes": self.notes + self.doubts,
            "interval_meaning": INTERVAL,
            "results": [result.to_dict() for result in self.results],
        }


Histories = History | Sequence[History] | Mapping[str, History | Sequence[History]]


def grouped(histories: Histories) -> dict[str, list[History]]:
    """Name the groups of replicates: a history or a sequence of them is one group. Empty histories are left out."""
    named = histories if isinstance(histories, Mapping) else {"": histories}
    listed = {name: [own] if isinstance(own, History) else own for name, own in named.items()}
    groups = {name: kept for name, own in listed.items() if (kept := [one for one in own if one.measurements])}
    if len(axes := {one.axis for own in groups.values() for one in own}) > 1:
        raise InputError(f"The histories count different things: {' and '.join(sorted(axes))}. Draw them apart.")
    return groups


def write_index(
    folder: Path,
    marker: dict[str, int],
    measurements: Sequence[Measurement],
    axis: str = STEP,
    notes: Sequence[str] = (),
) -> None:
    entries = [{"name": m.name, "step": m.step, "run": m.result.path.name} for m in measurements if m.result.path]
    try:
        write_group(folder, marker | {"measurements": entries, "axis": axis, "notes": list(notes)}, durable=True)
    except (PermissionError, NotADirectoryError, FileExistsError) as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Choose another folder.") from None


def open_history(path: str | os.PathLike[str]) -> History:
    """Read what `track` or a `Tracker` has finished so far.

    Args:
        path: The folder that was their `out`.

    Example:
        >>> import concap_scale as cs
        >>> _ = cs.Tracker([[0.0], [1.0]], out="history")
        >>> cs.analysis.open_history("history").steps
        []
    """
    folder = Path(path).expanduser().absolute()
    try:
        entries = (index := read_document(folder))["measurements"]
    except (Damaged, NotADirectoryError, KeyError):
        raise InputError(
            f"{path} holds no training history. Give the `--out` of `concap track` or of a Tracker."
        ) from None
    kept = [(entry, Run(folder / entry["run"]).result) for entry in entries if (folder / entry["run"]).exists()]
    measurements = [Measurement(entry["name"], entry["step"], result) for entry, result in kept if result]
    axis = index.get("axis") or axis_of({entry["name"]: entry["step"] for entry in entries})
    return History(measurements, axis, tuple(index.get("notes", ())))
