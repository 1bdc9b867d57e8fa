"""What an experiment measured, summarised over seeds, as JSON and CSV."""

import contextlib
import json
from collections import defaultdict
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import combinations
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from concap_scale.analysis import Comparison
from concap_scale.experiments.settings import Experiment, Trial
from concap_scale.experiments.training import Snapshot
from concap_scale.experiments.zoo import Zoo
from concap_scale.files import write_folder_of_files
from concap_scale.tables import Table


@dataclass(frozen=True)
class TrialCapacity:
    """The capacity of one set of weights on one sample of points."""

    trial: Trial
    snapshot: Snapshot
    run: Path
    n_points: int
    sample: int
    bits: float

    def position(self, against: str) -> float | None:
        if against == "points":
            return self.n_points
        return self.snapshot.epoch if self.trial.training.snapshots else self.trial.value


@dataclass(frozen=True)
class Cell:
    """One point of one curve. Each tuple has an entry per seed, and a seed's bits are its mean over samples."""

    panel: str
    series: str
    x: float | None
    parameters: int
    seeds: tuple[int, ...]
    bits: tuple[float, ...]
    train_error: tuple[float, ...]
    test_error: tuple[float, ...]
    epochs: tuple[int, ...]

    @property
    def mean_bits(self) -> float:
        return fmean(self.bits)

    @property
    def sd_bits(self) -> float | None:
        return stdev(self.bits) if len(self.bits) > 1 else None


def _cell(panel: str, series: str, x: float | None, by_seed: dict[int, list[TrialCapacity]]) -> Cell:
    snapshots = [readings[0].snapshot for readings in by_seed.values()]
    return Cell(
        panel,
        series,
        x,
        snapshots[0].parameters,
        seeds=tuple(by_seed),
        bits=tuple(fmean(reading.bits for reading in readings) for readings in by_seed.values()),
        train_error=tuple(snapshot.train_error for snapshot in snapshots),
        test_error=tuple(snapshot.test_error for snapshot in snapshots),
        epochs=tuple(snapshot.epoch for snapshot in snapshots),
    )


@dataclass(frozen=True, eq=False)
class ExperimentResult:
    experiment: Experiment
    readings: tuple[TrialCapacity, ...]
    maps: dict[str, Comparison]  # Each panel's map lists its networks in the order of `readings`.
    folder: Path
    zoo: Zoo | None = None

    @cached_property
    def cells(self) -> list[Cell]:
        groups: dict[tuple, dict[int, list[TrialCapacity]]] = defaultdict(lambda: defaultdict(list))
        for reading in self.readings:
            trial = reading.trial
            groups[trial.panel, trial.series, reading.position(self.experiment.against)][trial.seed].append(reading)
        return [_cell(panel, series, x, by_seed) for (panel, series, x), by_seed in groups.items()]

    def to_dict(self) -> dict[str, Any]:
        """Return what `summary.json` holds and `--json` prints. It has no path in it."""
        maps = {
            panel: {"names": list(found.names)}
            | {key: getattr(found, key).tolist() for key in ("divergence", "half_width", "coordinates")}
            for panel, found in self.maps.items()
        }
        about = {key: getattr(self.experiment, key) for key in ("name", "title", "against")}
        if self.zoo:
            return about | self.zoo.to_dict()
        cells = [asdict(cell) | {"mean_bits": cell.mean_bits, "sd_bits": cell.sd_bits} for cell in self.cells]
        return about | {"cells": cells} | ({"maps": maps} if maps else {})


def _has_our_summary(folder: Path) -> bool:
    """Whether an experiment has written here. Releases before 0.3.0 kept no record of their files."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        return {"name", "title", "against"} <= set(json.loads((folder / "summary.json").read_bytes()))
    return False


def write_results(outcome: ExperimentResult, figures: dict[str, bytes]) -> None:
    """Write the summary, the tables and the rendered `figures` to the experiment's folder."""
    folder = outcome.folder
    files = {"summary.json": json.dumps(outcome.to_dict(), indent=1, allow_nan=False).encode() + b"\n"}
    rows = [
        {key: getattr(reading.trial, key) for key in ("panel", "series", "value", "seed")}
        | {key: getattr(reading.snapshot, key) for key in ("epoch", "attempt", "parameters")}
        | {key: getattr(reading.snapshot, key) for key in ("train_error", "test_error")}
        | {key: getattr(reading, key) for key in ("n_points", "sample", "bits")}
        | {"run": reading.run.relative_to(folder.parent).as_posix()}
        for reading in outcome.readings
    ]
    tables = [Table("readings", list(rows[0]), [list(row.values()) for row in rows])]
    if outcome.zoo:
        tables += outcome.zoo.tables()
    if outcome.maps:
        pairs = [
            (panel, first, second, float(found.divergence[i, j]), float(found.half_width[i, j]))
            for panel, found in outcome.maps.items()
            for (i, first), (j, second) in combinations(enumerate(found.names), 2)
        ]
        tables.append(Table("divergences", ["panel", "first", "second", "bits", "half_width"], pairs))
    files |= {f"{table.name}.csv": table.csv().encode() for table in tables}
    write_folder_of_files(folder, files | figures, is_all_ours=_has_our_summary(folder))
