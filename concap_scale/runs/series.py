"""Several runs in one folder: a profile over layers, a training's history, a study, an experiment or a benchmark.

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
from concap_scale.runs.control import inputs_to_record, read_control, settings_document
from concap_scale.runs.driver import Driver
from concap_scale.runs.folders import explaining_disk_errors, folder_or_scratch, require_own_folder
from concap_scale.runs.result import Result
from concap_scale.settings import Inputs, Request, Resources, Settings, from_known, split_solving
from concap_scale.stages.stage import Store
from concap_scale.store.lease import Lease, hold_folder, refusing_unwritable
from concap_scale.store.manifest import Manifest
from concap_scale.store.metadata import METADATA, Damaged, read_document, write_group
from concap_scale.store.run import read_manifest

# A folder is marked with its kind, since the writer of one kind would replace another's index.
SeriesKind = Literal["layers", "checkpoints", "tracker", "study", "experiment", "bench"]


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


def list_runs(folder: Path) -> list[Path]:
    """List the runs of a series, made or not. An older profile has no index, so it gives those it has."""
    document = read_document(folder)
    names = document.get("runs") or [entry["run"] for entry in document.get("measurements", ())]
    return [folder / name for name in names] or sorted(folder.glob("*.zarr"))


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
        self._shared: dict[str, Any] = {}  # These are the fingerprints that every run must have.
        self._seen: set[Path] = set()
        self._said: set[str] = set()
        self._lease: Lease | None = None
        self._unwritten: dict[Path, dict[str, Any]] = {}

    def create(self) -> None:
        """Mark the folder as a series of this kind, unless it is marked."""
        if self.folder is None or (self.folder / METADATA).exists():
            return
        with refusing_unwritable(self.folder):
            write_group(self.folder, {self._kind: 1}, durable=True)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Become the folder's only writer. One that cannot be written to is only read."""
        folder = self.folder
        if folder is None or (folder.exists() and not os.access(folder, os.W_OK)):
            yield
            return
        with explaining_disk_errors(folder), hold_folder(folder, self.create) as (self._lease, self._staging):
            self._unwritten = {}
            try:
                yield
            finally:
                self._lease = None

    def record_call(self, settings: Settings, **arguments: object) -> None:
        """Keep the call for `resume`. Like the index, it is written by `save`, so a refused call replaces nothing."""
        if self.folder is None:
            return
        earlier, inputs = read_control(self.folder), settings.inputs
        recorded = Inputs.from_document(earlier["inputs"]) if "inputs" in earlier and self._kind != "tracker" else None
        document = settings_document(inputs_to_record(inputs, recorded), settings.request, settings.resources)
        self._unwritten[self.folder / "control"] = earlier | document | {"arguments": arguments}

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
        self._shared |= self._fingerprints_of(store.manifest)
        return result if self.folder else replace(result, path=None)

    def _reword(self, name: str, expected: Sequence[str], text: str) -> str | None:
        """Put the run's name before a warning, or drop one that is expected or has been given for another run."""
        key = text.code if isinstance(text, Doubt) else text
        if key in expected or key in self._said:
            return None
        self._said.add(key)
        return Doubt(key, f"{name}: {text}") if isinstance(text, Doubt) else f"{name}: {text}"

    def _fingerprints_of(self, manifest: Manifest) -> dict[str, Any]:
        """Return what a run must share with the others. Targets and test data count only where a run has them."""
        varied = "layer" if self._kind == "layers" else "weights"
        found = {name: value for name, value in manifest.fingerprints.items() if value and name != varied}
        test_data = manifest.awaited_test or (manifest.held_out and manifest.held_out.fingerprint)
        # Other series measure new test data in every run, which a tracker cannot do for its earlier steps.
        return found | {"test data": test_data} if test_data and self._kind == "tracker" else found

    def _require_same_points(self, store: Store) -> None:
        """Refuse a run that differs from the others in more than the weights, or in a profile the layer."""
        unseen = set(self.folder.glob("*.zarr")) - self._seen - {store.path} if self.folder else set()
        for path in sorted(unseen, key=lambda path: path.stat().st_mtime):
            with contextlib.suppress(InputError):  # It is not a run.
                if manifest := read_manifest(path):
                    self._shared |= self._fingerprints_of(manifest)
        self._seen |= unseen
        own = {name: value for name, value in self._fingerprints_of(store.manifest).items() if name in self._shared}
        differences = replace(store.manifest, fingerprints=self._shared).differences(own, [])
        if differences:
            raise InputError(
                f"{self.folder or 'The series'} has runs of other inputs, and all must be alike to be compared. "
                f"Changed: {', '.join(differences)}. Restore them to continue it, or choose another --out."
            )
