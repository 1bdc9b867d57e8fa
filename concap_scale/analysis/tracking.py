"""Measures capacity during a training: from its checkpoints, or from inside its loop."""

import contextlib
import itertools
import math
import re
import threading
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, SupportsFloat, Unpack

from concap_scale.analysis.checkpoints import (
    STEP,
    Checkpoints,
    find_checkpoints,
    place_checkpoints,
    split_off_key,
)
from concap_scale.analysis.history import History, Measurement, open_history
from concap_scale.analysis.history_index import Entry, HistoryIndex, expected_doubts, without_doubts
from concap_scale.errors import ConcapError, InputError, whole_number
from concap_scale.files import Folder, delete_folder
from concap_scale.options import CapacityOptions, Options, listing_options
from concap_scale.progress import OnProgress, Progress, ignore
from concap_scale.remarks import collecting_remarks, without_warnings
from concap_scale.runs.driver import Driver, resume_run
from concap_scale.runs.result import Result
from concap_scale.runs.run import Run
from concap_scale.runs.series import Series, named_progress, run_name
from concap_scale.settings import Inputs, Settings, settings_of, split_options
from concap_scale.stages import find_store
from concap_scale.store.lease import find_driver, is_vacant

# The threads of a process take turns at a tracker's folder, where its lease would refuse all but the first.
_TURNS: dict[Path, threading.RLock] = defaultdict(threading.RLock)


def without_tangents(options: Options) -> Options:
    """Return the options of every checkpoint. Its tangents are large, so they are dropped unless they are asked for."""
    if options.get("weights") is not None:
        raise InputError(
            "Each checkpoint brings its own weights. Leave out --weights. "
            "To pick one of several in each checkpoint, give FOLDER:KEY."
        )
    return {**options, "keep_concepts": bool(options.get("keep_concepts"))}


def _checked_metrics(metrics: Mapping[str, SupportsFloat]) -> dict[str, float | None]:
    """Return plain numbers, with None for one that is not finite, as the loss of a diverged training is."""
    checked = {}
    for name, value in metrics.items():
        try:
            number = float(value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError, RuntimeError):
            raise InputError(f"The metric {name!r} is {value!r:.60}. Give one number for each metric.") from None
        checked[str(name)] = number if math.isfinite(number) else None
    return checked


def hash_weights(inputs: Inputs) -> str | None:
    """Hash the weights that would be measured, since two saves of the same weights differ in their bytes."""
    from concap_scale.models import open_model
    from concap_scale.models.info import weights_fingerprint

    # Measuring the checkpoint will say what is wrong with it.
    with without_warnings(), contextlib.suppress(ConcapError), collecting_remarks():
        opened = open_model(inputs.model, inputs.weights, **inputs.pick("allow_pickle", "model_args"))
        return weights_fingerprint(opened.build().module)
    return None


@listing_options
def track(
    model: object,
    checkpoints: Checkpoints,
    data: object,
    out: Folder | None = None,
    *,
    pattern: str | None = None,
    progress: OnProgress | None = None,
    **options: Unpack[CapacityOptions],
) -> History:
    """The capacity of a model at each checkpoint of its training, all on the same points.

    Args:
        model: The model or its factory, as for `capacity`. It is None if the checkpoints are whole models.
        checkpoints: A folder, which is taken in the order of the steps and without duplicates, or a list of files.
            A folder that shows several trainings, or no order, is refused.
            `"FOLDER:KEY"` or `"FILE:KEY"` picks one of several state dicts in each file.
        data: The points, as for `capacity`.
        out: A folder that keeps a run for each checkpoint. The same call continues, and takes in new checkpoints.
        pattern: A glob that picks the folder's files, such as `"epoch*.pt"`.
        progress: A function that receives `Progress` events.

    Example:
        >>> import torch
        >>> import concap_scale as cs
        >>> model = torch.nn.Linear(4, 3)
        >>> torch.save(model.state_dict(), "epoch7.pt")
        >>> cs.analysis.track(model, ["epoch7.pt"], torch.randn(50, 4)).steps
        [7]
    """
    paths, key = split_off_key(checkpoints)
    first = next(iter(find_checkpoints(paths, pattern).values()))
    settings = settings_of({**without_tangents(options), "model": first if model is None else model, "data": data})
    varied = "model" if model is None else "weights"
    return measure_checkpoints(settings, out, progress or ignore, list(map(str, paths)), pattern, key, varied)


def measure_checkpoint(
    series: Series, driver: Driver, name: str, own: Options, report: OnProgress, expected: Sequence[str] = ()
) -> Result:
    """Measure the run of one checkpoint, whose `own` options name its file. An error says which one it was."""
    driver.opened.change_model(**own)
    try:
        return series.measure(driver, name, run_name(name), report, expected)
    except ConcapError as error:
        error.add_note(f"This was at the checkpoint {own.get('weights') or own['model']}; --pattern can leave it out.")
        if isinstance(error, InputError) and "several_state_dicts" in error.codes:
            error.add_note("Give the checkpoints as FOLDER:KEY to pick the same one in each.")
        raise


def measure_checkpoints(
    settings: Settings,
    out: Folder | None,
    report: OnProgress,
    paths: list[str],
    pattern: str | None,
    key: str | None,
    varied: str,
) -> History:
    """Measure a run for each checkpoint. `varied` is the option that takes its file: "weights" or "model"."""

    def option_for(file: Path) -> dict[str, object]:
        return {varied: file if key is None else f"{file}:{key}"}

    def identify(file: Path) -> Hashable:
        return hash_weights(replace(settings.inputs, **option_for(file))) or file

    found, series = place_checkpoints(list(map(Path, paths)), pattern, identify), Series("checkpoints", out)
    entries = [Entry(name, step, run_name(name)) for name, step in zip(found.files, found.steps, strict=True)]
    measurements: list[Measurement] = []
    with series.held(), Driver(*settings) as driver:
        series.record_call(settings, paths=paths, pattern=pattern, key=key, varied=varied)
        # A run keeps its earlier step until its file has been found unchanged, since `last.ckpt` moves on.
        earlier = {entry.name: entry for entry in (HistoryIndex.read(series.folder) or HistoryIndex()).entries}
        listed = {entry.name: earlier.get(entry.name, entry) for entry in entries}
        series.record_index(HistoryIndex(list(listed.values()), found.axis, found.notes).to_document())
        for entry in entries:
            own, expected = option_for(found.files[entry.name]), expected_doubts(entry.step, found.axis)
            on_progress = named_progress(report, Progress("checkpoints", len(measurements), len(entries), entry.name))
            result = measure_checkpoint(series, driver, entry.name, own, on_progress, expected)
            measurements.append(Measurement(entry.name, entry.step, without_doubts(result, expected)))
            if listed[entry.name] != entry:
                listed[entry.name] = entry
                series.record_index(HistoryIndex(list(listed.values()), found.axis, found.notes).to_document())
                series.save()
    report(Progress("checkpoints", len(entries), len(entries)))
    return History(measurements, found.axis, found.notes)


def finish_step(settings: Settings, out: Path, report: OnProgress, entry: dict[str, Any]) -> History:
    """Finish the step in which a Tracker was stopped, if it was, and bring the others to the same request."""
    series, stopped = Series("tracker", out), Entry(**entry)
    with series.held(), Driver(*settings, report) as driver:
        index, store = HistoryIndex.read(out) or HistoryIndex(), find_store(out / stopped.run)
        if store is not None and stopped not in index.entries:
            driver.complete(store)
            series.record_index(index.with_entry(stopped).to_document())
            series.save()
        for store in filter(None, (find_store(out / other.run) for other in index.entries)):
            with without_warnings():  # The history shows its doubts.
                resume_run(store, None, report, vars(settings.request) | vars(settings.resources))
    return open_history(out)


def _clear_stopped_steps(folder: Path, index: HistoryIndex) -> None:
    """Delete the runs of steps that were stopped halfway. The training has gone on, so their weights are lost."""
    ours = {path for path in folder.iterdir() if re.fullmatch(r"step[0-9]+(-[0-9]+)?\.zarr", path.name)}
    for path in ours - {folder / entry.run for entry in index.entries}:
        with contextlib.suppress(ConcapError):  # What cannot be read as a run is left alone.
            if is_vacant(path) or (find_driver(path / "control") is None and Run(path).result is None):
                delete_folder(path)


def _unused_run_name(folder: Path | None, step: int) -> str:
    """Name the run of a step. A restarted training comes to a step again, and must not replace its earlier run."""
    names = itertools.chain([f"step{step}.zarr"], (f"step{step}-{again}.zarr" for again in itertools.count(2)))
    return next(name for name in names if folder is None or not (folder / name).exists())


class Tracker:
    """Measures a copy of a model from inside its training loop, which then goes on as if nothing had happened.

    Args:
        data: The points, as for `capacity`. `samples=2000` keeps a measurement to seconds.
        out: A folder that keeps each step's run. A new Tracker on it takes up the history.
        progress: A function that receives the `Progress` events of each measurement.

    Example:
        >>> import torch
        >>> import concap_scale as cs
        >>> tracker = cs.Tracker(torch.randn(50, 4))
        >>> _ = tracker.measure(torch.nn.Linear(4, 3), step=100)
        >>> tracker.history.steps
        [100]
    """

    @listing_options
    def __init__(
        self,
        data: object,
        out: Folder | None = None,
        *,
        progress: OnProgress | None = None,
        **options: Unpack[CapacityOptions],
    ) -> None:
        """Take the options of `capacity`. With `test_data`, each step has a test accuracy and a gap."""
        self._options, self._progress = {**without_tangents(options), "data": data}, progress or ignore
        split_options(self._options)  # A bad option is refused now, and not after the first epoch.
        for name, value in self._options.items():
            if isinstance(value, Iterator):
                raise InputError(
                    f"{name} is an iterator, and every step reads it again. Give an array, file or Dataset."
                )
        self._series = Series("tracker", out)
        self._series.create()
        self._by_step: dict[int, Measurement] = {}
        self._take_up()

    def _take_up(self) -> HistoryIndex:
        """Read the folder's index, and the steps in it if another tracker has measured some."""
        folder = self._series.folder
        index = HistoryIndex.read(folder) or HistoryIndex()
        known = {entry.result.path for entry in self._by_step.values()}
        if folder and known != {folder / entry.run for entry in index.entries}:
            self._by_step = {entry.step: entry for entry in open_history(folder).measurements}
        return index

    @property
    def history(self) -> History:
        """Every step that has been measured, in order."""
        return History([self._by_step[step] for step in sorted(self._by_step)])

    def measure(
        self, model: object, step: int | None = None, *, metrics: Mapping[str, SupportsFloat] | None = None
    ) -> Result:
        """Measure `model` as it is now.

        Args:
            model: The model, as for `capacity`.
            step: Its place in the training, by default one past the last. A repeated step replaces the earlier.
                Step 0 is taken to be the untrained network, whose poor predictions raise no doubt.
            metrics: Numbers of your own to keep with this step, such as `{"loss": loss}`.
        """
        settings, own = settings_of({**self._options, "model": model}), _checked_metrics(metrics or {})
        series, folder = self._series, self._series.folder
        with _TURNS[folder] if folder else contextlib.nullcontext(), series.held(), Driver(*settings) as driver:
            index = self._take_up()
            if folder:
                _clear_stopped_steps(folder, index)
            step = max(self._by_step, default=-1) + 1 if step is None else whole_number(step, "step", 0)
            entry = Entry(f"step {step}", step, _unused_run_name(folder, step), own)
            expected = expected_doubts(step, STEP)
            series.record_call(settings, entry=asdict(entry))
            result = without_doubts(series.measure(driver, entry.name, entry.run, self._progress, expected), expected)
            series.record_index(index.with_entry(entry).to_document())
            series.save()
            self._by_step[step] = Measurement(entry.name, step, result, own)
        return result
