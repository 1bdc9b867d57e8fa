"""The index of a history's folder, and what a step's place in the training says about its run."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from concap_scale.analysis.checkpoints import EPOCH, STEP, axis_of
from concap_scale.runs.result import Result
from concap_scale.runs.series import kind_of_series
from concap_scale.settings import from_known
from concap_scale.store.metadata import read_document

UNTRAINED_CODES = ("chance_accuracy", "one_class", "constant_concepts", "near_predictions", "zero_gradient")


@dataclass(frozen=True)
class Entry:
    name: str
    step: int
    run: str  # This is the name of its folder.
    metrics: dict[str, float | None] = field(default_factory=dict)


@dataclass(frozen=True)
class HistoryIndex:
    entries: Sequence[Entry] = ()
    axis: str = STEP
    notes: tuple[str, ...] = ()

    @classmethod
    def read(cls, folder: Path | None) -> "HistoryIndex | None":
        """Read a folder's index, or return None if it holds no history."""
        if folder is None or kind_of_series(folder) not in ("checkpoints", "tracker"):
            return None
        document = read_document(folder)
        entries = [from_known(Entry, entry) for entry in document.get("measurements", ())]
        axis = document.get("axis") or axis_of({entry.name: entry.step for entry in entries})
        return cls(entries, axis, tuple(document.get("notes", ())))

    def to_document(self) -> dict[str, Any]:
        return {"measurements": list(map(asdict, self.entries)), "axis": self.axis, "notes": list(self.notes)}

    def with_entry(self, entry: Entry) -> "HistoryIndex":
        """Return the index with an entry in its place, instead of any other at that step."""
        others = [other for other in self.entries if other.step != entry.step]
        return replace(self, entries=sorted([*others, entry], key=lambda one: one.step))


def expected_doubts(step: int, axis: str) -> tuple[str, ...]:
    """Return the codes of the doubts to leave out at a step. At step 0, any untrained network would raise some."""
    return UNTRAINED_CODES if step == 0 and axis in (STEP, EPOCH) else ()


def without_doubts(result: Result, codes: Sequence[str]) -> Result:
    dropped = [doubt for doubt in result.doubts if doubt.code in codes]
    if not dropped:
        return result
    notes = [note for note in result.notes if note not in dropped]
    notes.append("At step 0 the network is taken to be untrained, so poor predictions cast no doubt.")
    return replace(result, notes=tuple(notes), doubts=tuple(doubt for doubt in result.doubts if doubt not in dropped))


def place_of(run: Path | None) -> tuple[Entry | None, str]:
    """Return the entry of a run that lies in a history's folder, and what the steps of that history count."""
    index = None if run is None else HistoryIndex.read(run.parent)
    if run is None or index is None:
        return None, STEP
    return next((entry for entry in index.entries if entry.run == run.name), None), index.axis


def as_in_its_history(result: Result) -> Result:
    """Return the result as its history shows it, if its run lies in one."""
    entry, axis = place_of(result.path)
    return without_doubts(result, expected_doubts(entry.step, axis)) if entry else result
