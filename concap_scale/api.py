"""The entry points, for Python and for the command line alike."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from concap_scale.files import Folder
from concap_scale.options import CapacityOptions, EntropyOptions, ResumeOptions, TimeLimit, listing_options
from concap_scale.progress import OnProgress, ignore
from concap_scale.remarks import note
from concap_scale.runs.driver import Driver, resume_run
from concap_scale.runs.folders import folder_or_scratch
from concap_scale.runs.result import Result
from concap_scale.runs.run import Run
from concap_scale.runs.series import SeriesKind, kind_of_series, recorded_call
from concap_scale.runs.within import changes_within, planned_folder
from concap_scale.settings import settings_of
from concap_scale.stages import find_store, open_store


@listing_options
def capacity(
    model: object,
    data: object,
    out: Folder | None = None,
    *,
    within: TimeLimit | None = None,
    progress: OnProgress | None = None,
    **options: Unpack[CapacityOptions],
) -> Result:
    """The conceptual capacity of `model` on `data`, in bits.

    The model's tangent map at each point is a linear classifier, or concept. With `S[i, j]` the share of the points
    on which concepts i and j agree, the capacity is the entropy of the eigenvalues of `S / trace(S)`
    (Szymanski, McCane and Atkinson, 2021).

    Args:
        model: A torch module that returns logits, a function that builds one, `"file.py:factory"` or a model file.
        data: The points: an array, a file, a folder of images, a Dataset or a DataLoader.
        out: The folder in which the run is kept, so that the same call continues it. Without it, nothing is kept.
        within: A time such as `"6h"`, or seconds. The most exact settings that fit it are taken, and a note names them.
        progress: A function that receives a `Progress` event whenever a block of work finishes.

    Example:
        A linear model has the same tangent everywhere, so it is made of one concept.

        >>> import torch
        >>> import concap_scale as cs
        >>> result = cs.capacity(torch.nn.Linear(4, 3), torch.randn(50, 4))
        >>> round(result.effective_concepts, 6)
        1.0
    """
    return _measure(out, within, progress, {**options, "model": model, "data": data})


@listing_options
def entropy(
    *,
    labels: object = None,
    matrix: object = None,
    concepts: object = None,
    embeddings: object = None,
    data: object = None,
    out: Folder | None = None,
    within: TimeLimit | None = None,
    progress: OnProgress | None = None,
    **options: Unpack[EntropyOptions],
) -> Result:
    """The capacity of labels, of a similarity matrix, of tangents from any framework, or of embeddings. Give one.

    Args:
        labels: An N x M array or file of integers, in which row i holds the class that concept i gives each point.
        matrix: A positive semi-definite N x N array or file. It is divided by its trace.
        concepts: A mapping or file with the Jacobians as `weights`, (N, U, D), and `logits` or `bias`, (N, U).
        embeddings: A table with one row per sample. 2 to the power of its kernel's entropy is the Vendi score.
        data: With `concepts`, the points at which they were taken.
        out: The folder in which the run is kept, so that the same call continues it. Without it, nothing is kept.
        within: A time such as `"6h"`, or seconds. The most exact settings that fit it are taken, and a note names them.
        progress: A function that receives a `Progress` event whenever a block of work finishes.

    Example:
        Two concepts that disagree at every point carry one bit.

        >>> import concap_scale as cs
        >>> round(cs.entropy(labels=[[0, 0, 1], [1, 2, 2]]).bits, 6)
        1.0
    """
    given = {"labels": labels, "matrix": matrix, "concepts": concepts, "embeddings": embeddings, "data": data}
    return _measure(out, within, progress, {**options, **given})


def _measure(
    out: Folder | None, within: TimeLimit | None, progress: OnProgress | None, options: Mapping[str, object]
) -> Result:
    changes = {} if within is None else changes_within(within, planned_folder(out), options)
    inputs, request, resources = settings_of({**options, **changes})
    with (
        folder_or_scratch(out, resources, outlives_failure=True) as folder,
        Driver(inputs, request, resources, progress) as driver,
    ):
        if changes and find_store(folder) is None:
            chosen = ", ".join(f"{name}={value!r}" for name, value in changes.items() if value is not None)
            note(f"To fit its time limit, the run was made with {chosen}.")
        result = driver.complete(driver.open(folder))
    return replace(result, path=None) if out is None else result


@listing_options
def resume(
    run: Folder, *, model: object = None, progress: OnProgress | None = None, **options: Unpack[ResumeOptions]
) -> Result | Any:
    """Continue a run, or solve it again. Options that are left out keep the values that the run last had.

    It also continues a profile, a history, a study, an experiment or a benchmark, and returns what their own call does.

    Args:
        run: The folder that was `out` when the run was started. An experiment's is the one with its tables.
        model: The model again, if it was given as an object in memory and stage 1 is unfinished.
        progress: A function that receives a `Progress` event whenever a block of work finishes.

    Example:
        >>> import concap_scale as cs
        >>> first = cs.entropy(labels=[[0, 0], [0, 1]], out="pair.zarr")
        >>> cs.resume("pair.zarr", workers=1).bits == first.bits
        True
    """
    folder = Path(run).expanduser().absolute()
    kind = kind_of_series(folder)
    if kind is None:
        return resume_run(open_store(run), model, progress, options)
    settings, arguments = recorded_call(folder, model, options)
    return _continuation(kind)(settings, folder, progress or ignore, **arguments)


def _continuation(kind: SeriesKind) -> Callable[..., object]:
    """Return the function that continues a kind of series. It is imported only now, since an experiment needs torch."""
    if kind == "experiment":
        from concap_scale.experiments.runner import continue_experiment

        return continue_experiment
    from concap_scale.analysis.profiles import measure_layers
    from concap_scale.analysis.studies import measure_study
    from concap_scale.analysis.tracking import finish_step, measure_checkpoints
    from concap_scale.benchmark import measure_sizes

    functions: dict[str, Callable[..., object]] = {
        "layers": measure_layers,
        "checkpoints": measure_checkpoints,
        "tracker": finish_step,
        "study": measure_study,
        "bench": measure_sizes,
    }
    return functions[kind]


def open_run(path: Folder) -> Run:
    """Open a stored run, finished or not, for reading. It needs no model and no write access.

    Args:
        path: The folder that was `out` when the run was started.

    Example:
        >>> import concap_scale as cs
        >>> _ = cs.entropy(labels=[[0, 0], [0, 1]], out="pair.zarr")
        >>> cs.open_run("pair.zarr").array("similarity")[:].tolist()
        [[2, 1], [1, 2]]
    """
    return Run(path)
