"""Capacity during a training: from its checkpoints, or from inside its loop."""

import contextlib
import functools
import itertools
import math
import os
import random
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import SupportsFloat, Unpack

import numpy as np

from concap_scale.analysis.checkpoints import STEP, Checkpoints, timeline
from concap_scale.analysis.history import History, Measurement, open_history, write_index
from concap_scale.analysis.history_index import OF_A_LOOP, OF_CHECKPOINTS, expected_doubts, without_doubts
from concap_scale.analysis.series import named_progress, named_warnings, run_name
from concap_scale.analysis.work_folder import require_own_folder
from concap_scale.api import capacity
from concap_scale.errors import ConcapError, InputError, whole_number
from concap_scale.options import CapacityOptions, listing_options, split
from concap_scale.progress import OnProgress, Progress, ignore
from concap_scale.remarks import collecting_remarks
from concap_scale.runs.result import Result
from concap_scale.store.metadata import METADATA

# A Tracker meets its model only at the first step. Until then its options are checked as for a model that takes all.
LATER_MODEL = "hf:later"


def _checked_options(model: object, data: object, options: CapacityOptions) -> CapacityOptions:
    """Refuse a bad option now, not after the first epoch. Tangents are dropped unless asked for: they are large."""
    if options.get("weights") is not None:
        raise InputError("Each step brings its own weights. Leave out --weights.")
    for name, value in {"data": data, **options}.items():
        if isinstance(value, Iterator):
            raise InputError(f"{name} is an iterator, and every step reads it again. Give an array, file or Dataset.")
    given: CapacityOptions = {**options, "keep_concepts": bool(options.get("keep_concepts"))}
    split({**given, "model": model, "data": data})
    return given


def _checked_metrics(metrics: Mapping[str, SupportsFloat]) -> dict[str, float | None]:
    """Plain numbers, with None for one that is not finite, as the loss of a diverged training is."""
    checked = {}
    for name, value in metrics.items():
        try:
            number = float(value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError, RuntimeError):
            raise InputError(f"The metric {name!r} is {value!r:.60}. Give one number for each metric.") from None
        checked[str(name)] = number if math.isfinite(number) else None
    return checked


def _claim(out: str | os.PathLike[str] | None, marker: dict[str, int]) -> tuple[Path | None, Sequence[Measurement]]:
    """The folder, and what it holds already."""
    if out is None:
        return None, ()
    folder = require_own_folder(out, marker)
    if not (folder / METADATA).exists():
        write_index(folder, marker, History([]))
    return folder, open_history(folder).measurements


def _weights_in(model: object, options: CapacityOptions, file: Path) -> str | Path:
    """Hash the weights that would be measured, since two saves of the same weights differ in their bytes."""
    from concap_scale.models import open_model
    from concap_scale.models.info import weights_fingerprint

    network, weights = (file, None) if model is None else (model, file)
    inputs = split({**options, "model": network, "data": "unread"})[0]
    # Measuring the checkpoint will say what is wrong with it.
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(ConcapError), collecting_remarks():
        opened = open_model(network, weights, allow_pickle=inputs.allow_pickle, model_args=inputs.model_args)
        return weights_fingerprint(opened.build().module)
    return file


@listing_options
def track(
    model: object,
    checkpoints: Checkpoints,
    data: object,
    out: str | os.PathLike[str] | None = None,
    *,
    pattern: str | None = None,
    progress: OnProgress | None = None,
    **options: Unpack[CapacityOptions],
) -> History:
    """The capacity of a model at each checkpoint of its training, all on the same points.

    Args:
        model: The model or its factory, as for `capacity`. It is None if the checkpoints are whole models.
        checkpoints: A folder, which is taken in the order of the steps and without duplicates, or a list of files.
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
    given = _checked_options("whole models" if model is None else model, data, options)
    found = timeline(checkpoints, pattern, functools.partial(_weights_in, model, given))
    files = found.files
    (folder, earlier), report = _claim(out, OF_CHECKPOINTS), progress or ignore
    measurements: list[Measurement] = []
    for (name, file), step in zip(files.items(), found.steps, strict=True):
        on_progress = named_progress(report, Progress("checkpoints", len(measurements), len(files), name))
        network, given["weights"] = (file, None) if model is None else (model, file)
        expected = expected_doubts(step, found.axis)
        try:
            with named_warnings(name, expected):
                result = capacity(network, data, folder and folder / run_name(name), progress=on_progress, **given)
        except ConcapError as error:
            error.add_note(f"This was at the checkpoint {file}; --pattern can leave it out.")
            raise
        measurements.append(Measurement(name, step, without_doubts(result, expected)))
        if folder:
            # The later checkpoints stay in the index, so that a stop while resuming shortens nothing.
            ahead = dict(list(zip(files, found.steps, strict=True))[len(measurements) :])
            known = measurements + [replace(entry, step=ahead[entry.name]) for entry in earlier if entry.name in ahead]
            write_index(folder, OF_CHECKPOINTS, History(known, found.axis, found.notes))
    report(Progress("checkpoints", len(files), len(files)))
    return History(measurements, found.axis, found.notes)


@contextlib.contextmanager
def _random_states_kept() -> Iterator[None]:
    """Dask draws from Python's generator, and a model may draw from any, even in eval mode."""
    import torch

    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with contextlib.ExitStack() as restore, torch.random.fork_rng(list(gpus)):
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        yield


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
        out: str | os.PathLike[str] | None = None,
        *,
        progress: OnProgress | None = None,
        **options: Unpack[CapacityOptions],
    ) -> None:
        """Take the options of `capacity`. With `test_data`, each step has a test accuracy and a gap."""
        self._progress = progress
        self._data, self._options = data, _checked_options(LATER_MODEL, data, options)
        self._folder, earlier = _claim(out, OF_A_LOOP)
        self._by_step = {entry.step: entry for entry in earlier}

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
        step = max(self._by_step, default=-1) + 1 if step is None else whole_number(step, "step", 0)
        own, expected = _checked_metrics(metrics or {}), expected_doubts(step, STEP)
        with _random_states_kept(), named_warnings(f"step {step}", expected):
            result = capacity(model, self._data, self._new_run(step), progress=self._progress, **self._options)
        result = without_doubts(result, expected)
        self._by_step[step] = Measurement(f"step {step}", step, result, own)
        if self._folder:
            write_index(self._folder, OF_A_LOOP, self.history)
        return result

    def _new_run(self, step: int) -> Path | None:
        """A restarted training comes to a step again with other weights, and must not lose the earlier run."""
        if self._folder is None:
            return None
        names = itertools.chain([f"step{step}.zarr"], (f"step{step}-{again}.zarr" for again in itertools.count(2)))
        return next(self._folder / name for name in names if not (self._folder / name).exists())
