"""The runs that an analysis is given: opened for reading, named, and checked to be on the same points."""

import itertools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from concap_scale.analysis.history_index import as_in_its_history
from concap_scale.errors import Doubt, InputError
from concap_scale.remarks import doubt, require_accepted, warn
from concap_scale.runs.control import ControlRecord
from concap_scale.runs.result import Result
from concap_scale.runs.run import Run
from concap_scale.stages import open_store
from concap_scale.stages.stage3_solves import stored_influence
from concap_scale.store import Damaged, RunStore, spans
from concap_scale.store.layout import EVAL

RunLike = str | os.PathLike[str] | Run | Result


def store_of(run: RunLike) -> RunStore:
    if isinstance(run, Run | Result):
        if run.path is None:
            raise InputError("This result's run was not kept, and the analysis needs its labels. Measure with `out=`.")
        return open_store(run.path)
    if not isinstance(run, str | os.PathLike):
        raise InputError(f"Found a {type(run).__name__} where a run was expected. Give its folder, Run or Result.")
    return open_store(run)


def open_stores(runs: RunLike | Sequence[RunLike]) -> list[RunStore]:
    stores = [store_of(run) for run in ([runs] if isinstance(runs, str | os.PathLike | Run | Result) else runs)]
    if not stores:
        raise InputError("No run was given. Give the folder that was `--out` of `concap run`.")
    return stores


def finished_result(store: RunStore) -> Result:
    if (result := Run(store.path).result) is None:
        raise InputError(f"{store.path} has no result yet. Run `concap resume` on it first.")
    return as_in_its_history(result)


def readable_result(store: RunStore) -> Result | None:
    """Most analyses need only the labels, so a run may be unfinished, or its answer damaged."""
    try:
        result = Run(store.path).result
    except Damaged:
        return None
    return result and as_in_its_history(result)


def names_of(stores: Sequence[RunStore], names: Sequence[str] | None) -> tuple[str, ...]:
    """Return the given names of the runs, or else the ends of their paths."""
    if names is not None:
        given = (names,) if isinstance(names, str) else tuple(map(str, names))
        if len(given) != len(stores):
            raise InputError(f"Found {len(given)} of --name for {len(stores)} runs. Give one for each, in their order.")
        return given
    return short_names([store.path for store in stores])


def short_names(folders: Sequence[Path]) -> tuple[str, ...]:
    """Name each folder by as much of the end of its path as tells them apart."""
    paths = [Path(os.path.normpath(folder)) for folder in folders]
    for depth in range(1, max((len(path.parts) for path in paths), default=0) + 1):
        found = tuple(str(Path(*path.parts[-depth:])).removesuffix(".zarr") for path in paths)
        if len(set(found)) == len(set(paths)):
            return found
    return tuple(map(str, paths))


def are_embeddings(store: RunStore) -> bool:
    return store.manifest.problem.kind == "embeddings"


def refuse_embeddings(store: RunStore) -> None:
    if are_embeddings(store):
        raise InputError(
            f"{store.path} is a run of --embeddings, and this analysis needs labels or a stored matrix. "
            "A plain `report`, and `compare --against`, take such a run."
        )


def _has_points(store: RunStore) -> bool:
    return "points" in store.stages


def _inputs(store: RunStore, rows: slice, prefix: str) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The values that tangents are taken at, and the model's other inputs by name."""
    found = store.model_rows(rows, prefix)
    if not isinstance(found, dict):
        return found, {}
    return found.pop(store.manifest.problem.input_key or "", np.empty(0)), found


def _same_frozen_points(a: RunStore, b: RunStore, prefix: str = "") -> bool:
    """Compare the stored inputs value by value: those of the points, or with `EVAL` those of the evaluation data."""
    problem = a.manifest.problem
    size = problem.n_points if prefix else problem.n_concepts
    for rows in spans(size, min(a.manifest.blocks.points, b.manifest.blocks.points)):
        (first, named), (second, others) = _inputs(a, rows, prefix), _inputs(b, rows, prefix)
        pairs = [(first, second), *((values, others.get(name, ())) for name, values in named.items())]
        if named.keys() != others.keys() or not all(np.array_equal(np.ravel(x), np.ravel(y)) for x, y in pairs):
            return False
    return True


def difference_in_points(a: RunStore, b: RunStore) -> str | None:
    """How the points of two runs differ, in words. Of labels or a matrix, only the shape can be checked."""
    first, second = a.manifest, b.manifest
    shapes = [(m.problem.n_concepts, m.problem.n_points) for m in (first, second)]
    axes = 2 if first.problem.has_labels and second.problem.has_labels else 1
    if shapes[0][:axes] != shapes[1][:axes]:
        return "they have {:,} x {:,} and {:,} x {:,} concepts x points".format(*shapes[0], *shapes[1])
    if not (_has_points(a) and _has_points(b)):
        return None
    if first.fingerprints["data"] != second.fingerprints["data"] and not _same_frozen_points(a, b):
        return "their data has other values, or the same in another order"
    if first.problem.has_eval_data != second.problem.has_eval_data:
        return "only one of them was judged on --eval-data"
    if first.fingerprints["evaluation points"] != second.fingerprints["evaluation points"]:
        if not first.problem.has_eval_data:
            return "they drew other evaluation points"
        if not _same_frozen_points(a, b, EVAL):
            return "their --eval-data has other values, or the same in another order"
    return None


def paired_errors(stores: Sequence[RunStore]) -> np.ndarray:
    """(R, R): the standard error of each difference of capacities, or NaN unless both have one on the same points."""
    errors = np.where(np.eye(len(stores)), 0, np.nan)
    for (i, a), (j, b) in itertools.combinations(enumerate(map(stored_influence, stores)), 2):
        if a is not None and b is not None and difference_in_points(stores[i], stores[j]) is None:
            errors[i, j] = errors[j, i] = (a - b).standard_error
    return errors


def paired_error(first: RunStore, second: RunStore) -> float | None:
    error = float(paired_errors([first, second])[0, 1])
    return None if np.isnan(error) else error


def mismatch(stores: Sequence[RunStore], names: Sequence[str] | None = None, *, any_size: bool = False) -> str | None:
    """Say why these runs cannot be set side by side, if they cannot. They are called by `names`, or by their paths.

    With `any_size`, a run need share its points only with the runs that have as many.
    """
    named = list(zip(names or [str(store.path) for store in stores], stores, strict=True))
    for name, store in named:
        size = store.manifest.problem.n_concepts
        peers = [run for run in named if not any_size or run[1].manifest.problem.n_concepts == size]
        first, known = max(peers, key=lambda run: (_has_points(run[1]), run[1].manifest.problem.has_labels))
        if difference := difference_in_points(known, store):
            return f"{first} and {name} are on different points: {difference}."
    return _other_quantities(stores, [name for name, _ in named])


def _other_quantities(stores: Sequence[RunStore], names: Sequence[str]) -> str | None:
    if len({store.manifest.problem.has_eval_data for store in stores if _has_points(store)}) > 1:
        return "Only some of the runs were judged on --eval-data: different quantities."
    counts = {
        store.manifest.problem.n_outputs: name for name, store in zip(names, stores, strict=True) if _has_points(store)
    }
    if len(counts) > 1 and any(store.manifest.problem.outputs for store in stores):
        (few, first), (many, name) = min(counts.items()), max(counts.items())
        return f"The number of measured outputs is {few:,} in {first} and {many:,} in {name}: different quantities."
    return None


def cautions(stores: Sequence[RunStore]) -> list[str]:
    """List what differs between runs on the same points, apart from their networks."""
    manifests, found = [store.manifest for store in stores if _has_points(store)], []
    prepared = {(m.fingerprints["data"], str(m.fingerprints["preprocessing"] | {"input_shape": 0})) for m in manifests}
    if len(prepared) > len({data for data, _ in prepared}):
        found.append("The runs preprocess the same data in different ways. That is counted as a part of each network.")
    chosen = {m.problem.outputs or tuple(range(m.problem.n_outputs)) for m in manifests}
    if len(chosen) > 1 and any(m.problem.outputs for m in manifests):
        found.append("The runs measure different --outputs. Check that they stand for the same classes.")
    return found


def _named_layer(store: RunStore) -> str | None:
    """Return the layer that the user chose. A text model's own embedding stands for its input."""
    inputs = ControlRecord(store).inputs
    return store.manifest.problem.layer if inputs is None else inputs.layer


def other_layers(stores: Sequence[RunStore]) -> str | None:
    """Say how the layers of the runs differ, if they do."""
    of_models = [store for store in stores if _has_points(store)]
    layers = dict.fromkeys(store.manifest.problem.layer for store in of_models)
    if len(layers) < 2 or not any(map(_named_layer, of_models)):
        return None
    listed = ", ".join("the input" if layer is None else repr(layer) for layer in layers)
    return f"The runs take their tangents at different layers ({listed}): different quantities."


def why_unlike(stores: Sequence[RunStore]) -> str | None:
    """Say why the capacities of these runs would differ even for one network, so that they must not be ranked."""
    problems = [store.manifest.problem for store in stores]
    sizes = sorted({(problem.n_concepts, problem.n_points) for problem in problems})
    if len(sizes) > 1:
        found = "{:,} x {:,} and {:,} x {:,}".format(*sizes[0], *sizes[-1])
        return f"The runs differ in their numbers of concepts and points ({found}), and capacity grows with both."
    if len({(problem.kernel, problem.bandwidth) for problem in problems}) > 1:
        return "The runs have different kernels or bandwidths: different quantities."
    return _other_quantities(stores, [store.path.name for store in stores]) or other_layers(stores)


def refuse_unlike(stores: Sequence[RunStore], accepted: Sequence[str]) -> tuple[str, ...]:
    """Refuse runs that measure different quantities. If the user accepts that, warn of it and return it as a note."""
    reason = why_unlike(stores)
    if reason is None:
        return ()
    fault = Doubt("unlike_runs", f"{reason} Measure them alike, or use `concap sweep` or `concap layers`.")
    require_accepted([fault], accepted)
    warn(fault)
    return (fault,)


def named_doubts(runs: Iterable[tuple[str, Sequence[Doubt]]]) -> tuple[Doubt, ...]:
    """Give each distinct doubt once, after the names of the runs that have it."""
    holders: dict[Doubt, dict[str, None]] = {}
    for name, doubts in runs:
        for message in doubts:
            holders.setdefault(message, {})[name] = None
    return tuple(Doubt(message.code, f"{', '.join(names)}: {message}") for message, names in holders.items())


def repeat_doubts(stores: Sequence[RunStore], names: Sequence[str]) -> tuple[Doubt, ...]:
    """Warn of the doubts that the runs keep, and return them as notes."""
    kept = [(readable_result(store) or store.manifest).doubts for store in stores]
    notes = named_doubts(zip(names, kept, strict=True))
    for note in notes:
        warn(note)
    return notes


def warn_of_differences(notes: Sequence[str]) -> tuple[str, ...]:
    for note in notes:
        doubt("runs_differ", note)
    return tuple(notes)


def require_same_points(stores: Sequence[RunStore], *, any_size: bool = False) -> tuple[str, ...]:
    """Refuse runs that cannot be set side by side. Warn of their lesser differences, and return those as notes."""
    for store in stores:
        refuse_embeddings(store)
    if reason := mismatch(stores, any_size=any_size):
        flags = "--data, --limit, --samples, --sample-seed, --eval-points, --eval-data and --outputs"
        raise InputError(f"{reason} Measure both with the same {flags}.")
    return warn_of_differences(cautions(stores))
