"""Capacity over a training, and the folder that keeps it: one run per step, and an index of them."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from concap_scale.analysis.checkpoints import STEP
from concap_scale.analysis.given_runs import have_other_test_data, name_doubts
from concap_scale.analysis.history_index import HistoryIndex, expected_doubts, without_doubts
from concap_scale.errors import Doubt, InputError
from concap_scale.runs.result import INTERVAL, Result
from concap_scale.runs.run import Run
from concap_scale.store.run import read_manifest
from concap_scale.tables import LOW_HIGH, SAMPLING_ERROR, Table, Tabular, as_cell

COLUMNS = {
    "accuracy": "accuracy",
    "separation": "separation",
    "complexity": "complexity",
    "sampling_error": SAMPLING_ERROR,
    "test_accuracy": "test accuracy",
    "gap": "gap",
}


@dataclass(frozen=True, eq=False)
class Measurement:
    name: str
    step: int
    result: Result
    metrics: dict[str, float | None] = field(default_factory=dict)  # These are the user's own.


@dataclass(frozen=True, eq=False)
class History(Tabular):
    """One network at several steps of its training, in order. Kept runs can be given to `compare`.

    Attributes:
        measurements: Each one's `name`, `step`, `result` and `metrics`.
        axis: What the steps count, such as epochs.
        notes: What to know about the history, such as which checkpoints were left out.
    """

    measurements: Sequence[Measurement]
    axis: str = STEP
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
    def metrics(self) -> dict[str, list[float | None]]:
        """The user's own metrics by name, with None at a step that lacks one."""
        names = dict.fromkeys(name for entry in self.measurements for name in entry.metrics)
        return {name: [entry.metrics.get(name) for entry in self.measurements] for name in names}

    @property
    def converged(self) -> bool:
        return all(result.converged for result in self.results)

    @property
    def doubts(self) -> tuple[Doubt, ...]:
        """What casts doubt on the values, each after the names of the measurements that it concerns."""
        return name_doubts((entry.name, entry.result.doubts) for entry in self.measurements)

    def tables(self) -> list[Table]:
        rows, own = [], list(self.metrics)
        for entry in self.measurements:
            found = entry.result
            further = [*(as_cell(name, getattr(found, name)) for name in COLUMNS), *map(entry.metrics.get, own)]
            rows.append((entry.name, entry.step, found.bits, *found.interval, *further))
        header = ("checkpoint", "step", "capacity", *LOW_HIGH, *COLUMNS.values(), *own)
        return [Table("training", header, rows)]

    def _shown(self) -> list[Table]:
        """Name the axis, and move the sampling error from its place in the CSV to beside the capacity."""
        (table,) = self.tables()
        header = [table.header[0], self.axis, *table.header[2:]]
        order = list(range(len(header)))
        order.insert(3, order.pop(header.index(SAMPLING_ERROR)))
        return [replace(table, header=[header[i] for i in order], rows=[[row[i] for i in order] for row in table.rows])]

    def to_dict(self) -> dict[str, Any]:
        """Return what `concap track --json` prints."""
        return {
            "names": [entry.name for entry in self.measurements],
            **{name: getattr(self, name) for name in ("steps", "axis", "bits", "metrics", "converged")},
            "notes": self.notes + self.doubts,
            "interval_meaning": INTERVAL,
            "results": [result.to_dict() for result in self.results],
        }


Histories = History | Sequence[History] | Mapping[str, History | Sequence[History]]


def group_histories(histories: Histories) -> dict[str, list[History]]:
    """Name the groups of replicates: a history or a sequence of them is one group. Empty histories are left out."""
    named = histories if isinstance(histories, Mapping) else {"": histories}
    groups: dict[str, list[History]] = {}
    for name, own in named.items():
        for one in [own] if isinstance(own, History) else own:
            if one.measurements:
                groups.setdefault(name, []).append(one)
    axes = {one.axis for own in groups.values() for one in own}
    if len(axes) > 1:
        raise InputError(f"The histories count different things: {' and '.join(sorted(axes))}. Draw them apart.")
    return groups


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
    if (index := HistoryIndex.read(folder)) is None:
        raise InputError(f"{path} holds no training history. Give the `--out` of `concap track` or of a Tracker.")
    measurements = []
    for entry in index.entries:
        result = Run(folder / entry.run).result if (folder / entry.run).exists() else None
        if result is not None:
            result = without_doubts(result, expected_doubts(entry.step, index.axis))
            measurements.append(Measurement(entry.name, entry.step, result, entry.metrics))
    notes = index.notes
    if len({(entry.result.n_concepts, entry.result.n_points) for entry in measurements}) > 1:
        notes += ("The steps were measured on different numbers of points, so their capacities cannot be compared.",)
    manifests = filter(None, (read_manifest(entry.result.path) for entry in measurements if entry.result.path))
    if have_other_test_data(manifests):
        notes += ("The steps were tested on different data, so their gaps cannot be compared.",)
    return History(measurements, index.axis, notes)
