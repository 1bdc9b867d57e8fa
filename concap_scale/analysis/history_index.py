"""The index of a history's folder, and what a step's place in the training says about its run."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from concap_scale.analysis.checkpoints import EPOCH, STEP, axis_of
from concap_scale.analysis.series import write_folder
from concap_scale.options import from_known
from concap_scale.runs.result import Result
from concap_scale.store import Damaged
from concap_scale.store.metadata import read_document

# Each writer keeps to its own kind of folder, or it would replace the other's index.
OF_CHECKPOINTS, OF_A_LOOP = {"checkpoints": 1}, {"tracker": 1}
UNTRAINED_CODES = (
    "chance_accuracy",
    "one_class",
    "constant_concepts",
    "near_predictions",
    "zero_gradient",
)


@dataclass(frozen=True)
class Entry:
    name: str
    step: int
    run: str  # This is the name of its folder.
    metrics: dict[str, float | None] = field(default_factory=dict)


@dataclass(frozen=True)
class Index:
    entries: Sequence[Entry] = ()
    axis: str = STEP
    notes: tuple[str, ...] = ()

    @classmethod
    def read(cls, folder: Path) -> "Index | None":
        """None if the folder holds no history."""
        try:
            document = read_document(folder)
        except (Damaged, OSError):
            return None
        if "measurements" not in document:
            return None
        entries = [from_known(Entry, entry) for entry in document["measurements"]]
        axis = document.get("axis") or axis_of({entry.name: entry.step for entry in entries})
        return cls(entries, axis, tuple(document.get("notes", ())))

    def write(self, folder: Path, marker: dict[str, int]) -> None:
        document = {"measurements": list(map(asdict, self.entries)), "axis": self.axis, "notes": list(self.notes)}
        write_folder(folder, {**marker, **document})


def expected_doubts(step: int, axis: str) -> tuple[str, ...]:
    """The codes of the doubts that are no cause for alarm here: at step 0, those that any untrained network raises."""
    return UNTRAINED_CODES if step == 0 and axis in (STEP, EPOCH) else ()


def without_doubts(result: Result, codes: Sequence[str]) -> Result:
    dropped = [doubt for doubt in result.doubts if doubt.code in codes]
    if not dropped:
        return result
    notes = [note for note in result.notes if note not in dropped]
    notes.append("At step 0 the network is taken to be untrained, so poor predictions cast no doubt.")
    return replace(result, notes=tuple(notes), doubts=tuple(doubt for doubt in result.doubts if doubt not in dropped))


def place_of(run: Path | None) -> tuple[Entry | None, str]:
    """The entry of a run that lies in a history's folder, and what the steps of that history count."""
    index = None if run is None else Index.read(run.parent)
    if run is None or index is None:
        return None, STEP
    return next((entry for entry in index.entries if entry.run == run.name), None), index.axis


def as_in_its_history(result: Result) -> Result:
    """The result as its history shows it, if its run lies in one."""
    entry, axis = place_of(result.path)
    return without_doubts(result, expected_doubts(entry.step, axis)) if entry else result
