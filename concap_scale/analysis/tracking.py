"""Capacity during a training: from its checkpoints, or from inside its loop."""

import contextlib
import functools
import itertools
import os
import random
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from concap_scale.analysis.checkpoints import Checkpoints, timeline
from concap_scale.analysis.history import OF_A_LOOP, OF_CHECKPOINTS, History, Measurement, open_history, write_index
from concap_scale.api import capacity
from concap_scale.errors import ConcapError, ConcapWarning, InputError, whole_number
from concap_scale.progress import OnProgress, Progress, ignore
from concap_scale.runs.result import Result
from concap_scale.settings.keywords import CapacityOptions, listing_options, split
from concap_scale.solving.work_folder import require_own_folder
from concap_scale.store.files import METADATA


def _checked_options(data: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """Refuse a bad option now, not after the first epoch. Tangents are dropped unless asked for: they are large."""
    if options.get("weights") is not None:
        raise InputError("Each step brings its own weights. Leave out --weights.")
    if isinstance(data, Iterator):
        raise InputError("The data is an iterator, and every step reads it again. Give an array, a file or a Dataset.")
    if isinstance(options.get("eval_data"), Iterator):
        raise InputError("eval_data is an iterator, and every step reads it again. Give an array, a file or a Dataset.")
    given = {"keep_concepts": False} | {name: value for name, value in options.items() if value is not None}
    split(given | {"model": "any", "data": data})
    return given


def _claim(out: str | os.PathLike[str] | None, marker: dict[str, int]) -> tuple[Path | None, Sequence[Measurement]]:
    """The folder, and what it holds already."""
    if out is None:
        return None, ()
    folder = require_own_folder(out, marker)
    if not (folder / METADATA).exists():
        write_index(folder, marker, [])
    return folder, open_history(folder).measurements


def _weights_in(model: Any, options: Mapping[str, Any], file: Path) -> str | Path:
    """Hash the weights that would be measured, since two saves of the same weights differ in their bytes."""
    from concap_scale.models import open_model
    from concap_scale.models.footprint import weights_fingerprint

    network, weights = (file, None) if model is None else (model, file)
    opening = {name: options[name] for name in ("allow_pickle", "model_args") if name in options}
    # Measuring the checkpoint will say what is wrong with it.
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(ConcapError):
        return weights_fingerprint(open_model(network, weights, **opening).build().module)
    return file


@contextlib.contextmanager
def _warnings_named(name: str) -> Iterator[None]:
    """Put `name` before each of this package's warnings that is shown inside the block."""
    show = warnings.showwarning

    def named(message: Warning | str, category: type[Warning], *rest: Any, **more: Any) -> None:
        show(ConcapWarning(f"{name}: {message}") if category is ConcapWarning else message, category, *rest, **more)

    with warnings.catch_warnings():
        warnings.showwarning = named
        yield


@listing_options
def track(
    model: Any,
    checkpoints: Checkpoints,
    data: Any,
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
    given = _checked_options(data, options)
    found = timeline(checkpoints, pattern, functools.partial(_weights_in, model, given))
    files = found.files
    (folder, earlier), report = _claim(out, OF_CHECKPOINTS), progress or ignore
    measurements: list[Measurement] = []
    for (name, file), step in zip(files.items(), found.steps, strict=True):

        def on_progress(event: Progress, name: str = name) -> None:
            detail = f"{name}: {event.stage} {event.done:,}/{event.total:,}"
            report(Progress("checkpoints", len(measurements), len(files), detail))

        run = folder and folder / f"{name.replace('%', '%25').replace(os.sep, '%2F')}.zarr"
        network, weights = (file, None) if model is None else (model, file)
        try:
            with _warnings_named(name):
                result = capacity(network, data, run, progress=on_progress, weights=weights, **given)
        except ConcapError as error:
            error.add_note(f"This was at the checkpoint {file}; --pattern can leave it out.")
            raise
        measurements.append(Measurement(name, step, result))
        if folder:
            # The later checkpoints stay in the index, so that a stop while resuming shortens nothing.
            ahead = dict(list(zip(files, found.steps, strict=True))[len(measurements) :])
            known = measurements + [replace(entry, step=ahead[entry.name]) for entry in earlier if entry.name in ahead]
            write_index(folder, OF_CHECKPOINTS, known, found.axis, found.notes)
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
        data: Any,
        out: str | os.PathLike[str] | None = None,
        *,
        progress: OnProgress | None = None,
        **options: Unpack[CapacityOptions],
    ) -> None:
        """`progress` receives the events of each measurement."""
        self._progress = progress
        self._data, self._options = data, _checked_options(data, options)
        self._folder, earlier = _claim(out, OF_A_LOOP)
        self._by_step = {entry.step: entry for entry in earlier}

    @property
    def history(self) -> History:
        return History([self._by_step[step] for step in sorted(self._by_step)])

    def measure(self, model: Any, step: int | None = None) -> Result:
        """Measure `model` as it is at `step`, by default one past the last. A repeated step replaces the earlier."""
        step = max(self._by_step, default=-1) + 1 if step is None else whole_number(step, "step", 0)
        with _random_states_kept(), _warnings_named(f"step {step}"):
            result = capacity(model, self._data, self._new_run(step), progress=self._progress, **self._options)
        self._by_step[step] = Measurement(f"step {step}", step, result)
        if self._folder:
            write_index(self._folder, OF_A_LOOP, self.history.measurements)
        return result

    def _new_run(self, step: int) -> Path | None:
        """A restarted training comes to a step again with other weights, and must not lose the earlier run."""
        if self._folder is None:
            return None
        paths = (self._folder / f"step{step}{f'-{again}' * (again > 1)}.zarr" for again in itertools.count(1))
        return next(path for path in paths if not path.exists())
