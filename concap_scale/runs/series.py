"""Several runs in one folder: a profile over layers, the history of a training, or an experiment.

A series has the guarantees of a plain run. Each of its runs is planned before the data is read, and all are on the same
points. One driver at a time holds its lease. It records its call, so that `resume` continues it after a stop.
"""

import contextlib
import functools
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, get_args

from concap_scale.errors import Doubt, InputError
from concap_scale.files import Folder
from concap_scale.options import Options
from concap_scale.progress import OnProgress, Progress
from concap_scale.remarks import rewording_warnings
from concap_scale.runs.control import read_control, settings_document
from concap_scale.runs.driver import Driver
from concap_scale.runs.folders import explaining_disk_errors, folder_or_scratch, require_own_folder
from concap_scale.runs.result import Result
from concap_scale.settings import Inputs, Request, Resources, Settings, from_known, split_solving
from concap_scale.stages.stage import Store
from concap_scale.store.lease import Lease, hold_folder
from concap_scale.store.manifest import Manifest
from concap_scale.store.metadata import METADATA, Damaged, read_document, write_group
from concap_scale.store.run import read_manifest

# A folder is marked with its kind, since the writer of one kind would replace another's index.
SeriesKind = Literal["layers", "checkpoints", "tracker", "experiment"]


def run_name(name: str) -> str:
    """Return the name of the folder for a layer or a checkpoint, whose own name may hold slashes."""
    return f"{name.replace('%', '%25').replace(os.sep, '%2F')}.zarr"


def named_progress(report: OnProgress, outer: Progress) -> OnProgress:
    """Show one run's events as the detail of the series' own event, after its name."""
    return lambda event: report(replace(outer, detail=f"{outer.detail}: {event.stage} {event.done:,}/{event.total:,}"))


def kind_of_series(folder: Path) -> SeriesKind | None:
    """Say which kind of series a folder holds, if it holds one."""
    with contextlib.suppress(Damaged, OSError):
        document = read_document(folder)
        return next((kind for kind in get_args(SeriesKind) if kind in document), None)
    return None


def recorded_call(folder: Path, model: object, options: Options) -> tuple[Settings, dict[str, Any]]:
    """Return the settings and the arguments of a series' last call, with the options and the model given now."""
    document = read_control(folder)
    if "arguments" not in document:
        raise InputError(f"{folder} has no record of the call that made it. Repeat that call to continue it.")
    request, resources = from_known(Request, document["request"]), from_known(Resources, document["resources"])
    inputs = Inputs.from_document(document["inputs"]).with_model(model)
    return Settings(inputs, *split_solving(options, request, resources)), document["arguments"]


class Series:
    """Measures runs one after another, in the folder `out`. Without one, each run is deleted once it has its result."""

    def __init__(self, kind: SeriesKind, out: Folder | None) -> None:
        self._kind = kind
        if kind == "experiment" and out is not None and not Path(out, METADATA).exists():
            self.folder: Path | None = Path(out)  # Its figures and tables are there, and may be older than its marker.
        else:
            self.folder = None if out is None else require_own_folder(out, {kind: 1})
        self._last: Manifest | None = None
        self._said: set[str] = set()
        self._lease: Lease | None = None
        self._unwritten: dict[Path, dict[str, Any]] = {}

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Become the folder's only writer. One that cannot be written to is only read."""
        folder = self.folder
        if folder is None or (folder.exists() and not os.access(folder, os.W_OK)):
            yield
            return

        def claim() -> None:
            if not (folder / METADATA).exists():
                write_group(folder, {self._kind: 1}, durable=True)

        with explaining_disk_errors(folder), hold_folder(folder, claim) as (self._lease, self._staging):
            self._last, self._unwritten = None, {}  # Another driver may have been here since.
            try:
                yield
            finally:
                self._lease = None

    def record_call(self, settings: Settings, **arguments: object) -> None:
        """Keep the call for `resume`. Like the index, it is written by `save`, so a refused call replaces nothing."""
        if self.folder is not None:
            self._unwritten[self.folder / "control"] = settings_document(*settings) | {"arguments": arguments}

    def record_index(self, index: dict[str, Any]) -> None:
        if self.folder is not None:
            self._unwritten[self.folder] = {self._kind: 1, **index}

    def save(self) -> None:
        """Write what has been recorded. `measure` does so once its inputs have passed their checks."""
        while self._unwritten and self._lease is not None:
            write_group(*self._unwritten.popitem(), staging=self._staging, durable=True)

    def measure(
        self, driver: Driver, name: str, run: str | Path, report: OnProgress, expected: Sequence[str] = ()
    ) -> Result:
        """Make or continue the run of the driver's inputs at the path `run` within the series' folder.

        Its warnings are given after `name`, except those whose codes are `expected`.
        """

        def on_progress(event: Progress) -> None:
            if self._lease is not None:
                self._lease.check()
            report(event)

        driver.opened.on_progress = on_progress
        rewording = rewording_warnings(functools.partial(self._reword, name, expected))
        with rewording, folder_or_scratch(self.folder and self.folder / run, driver.resources) as path:
            store = driver.open(path)
            if self._kind != "experiment" and not store.is_written:  # An experiment chooses each run's points itself.
                self._require_same_points(store)
            self.save()
            result = driver.complete(store)
        self._last = store.manifest
        return result if self.folder else replace(result, path=None)

    def _reword(self, name: str, expected: Sequence[str], text: str) -> str | None:
        """Put the run's name before a warning, or drop one that is expected or has been given for another run."""
        key = text.code if isinstance(text, Doubt) else text
        if key in expected or key in self._said:
            return None
        self._said.add(key)
        return Doubt(key, f"{name}: {text}") if isinstance(text, Doubt) else f"{name}: {text}"

    def _newest_other(self, store: Store) -> Manifest | None:
        runs = [path for path in self.folder.glob("*.zarr") if path != store.path] if self.folder else []
        for path in sorted(runs, key=lambda path: path.stat().st_mtime, reverse=True):
            with contextlib.suppress(InputError):
                if manifest := read_manifest(path):
                    return manifest
        return None

    def _require_same_points(self, store: Store) -> None:
        """Refuse a run that differs from the others in more than the weights, or in a profile the layer."""
        other, own = self._last or self._newest_other(store), store.manifest
        if other is None:
            return
        varied = "layer" if self._kind == "layers" else "weights"
        # Targets may join a series, as they may join a run.
        shared = {name: value for name, value in own.fingerprints.items() if value and other.fingerprints.get(name)}
        differences = other.differences({name: value for name, value in shared.items() if name != varied}, [])
        if self._kind == "tracker" and other.held_out and own.awaited_test not in (None, other.held_out.fingerprint):
            differences.append("the test data")
        if differences:
            raise InputError(
                f"{self.folder or 'The series'} has runs of other inputs, and all must be alike to be compared. "
                f"Changed: {', '.join(differences)}. Restore them to continue it, or choose another --out."
            )
