"""The runs that an analysis is given: opened for reading, named, and checked to measure the same thing."""

import itertools
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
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
from concap_scale.store.layout import EVAL
from concap_scale.store.manifest import Manifest, Problem, spans
from concap_scale.store.metadata import Damaged
from concap_scale.store.run import RunStore

RunLike = str | os.PathLike[str] | Run | Result


@dataclass(eq=False)
class GivenRun:
    """A run that an analysis reads, and the name that it has in the analysis's tables and messages."""

    store: RunStore
    name: str

    @property
    def problem(self) -> Problem:
        return self.store.manifest.problem

    @cached_property
    def result(self) -> Result:
        """The run's result. A run that has none is refused."""
        found = Run(self.store.path).result
        if found is None:
            raise InputError(f"{self.store.path} has no result yet. Run `concap resume` on it first.")
        return as_in_its_history(found)

    @property
    def readable_result(self) -> Result | None:
        """The result, or None if it is missing or damaged. Most analyses need only the labels."""
        try:
            return self.result
        except (InputError, Damaged):
            return None


def _open_store(run: RunLike) -> RunStore:
    if isinstance(run, Run | Result):
        if run.path is None:
            raise InputError("This result's run was not kept, and the analysis needs its labels. Measure with `out=`.")
        return open_store(run.path)
    if not isinstance(run, str | os.PathLike):
        raise InputError(f"Found a {type(run).__name__} where a run was expected. Give its folder, Run or Result.")
    return open_store(run)


def open_runs(runs: RunLike | Sequence[RunLike], names: Sequence[str] | None = None) -> list[GivenRun]:
    """Open one run or several. Without `names`, they are named after their folders."""
    if isinstance(runs, str | os.PathLike | Run | Result):
        runs = [runs]
    stores = [_open_store(run) for run in runs]
    if not stores:
        raise InputError("No run was given. Give the folder that was `--out` of `concap run`.")
    if names is None:
        names = name_folders([store.path for store in stores])
    elif isinstance(names, str):
        names = [names]
    given = [str(name) for name in names]
    if len(given) != len(stores):
        raise InputError(f"Found {len(given)} of --name for {len(stores)} runs. Give one for each, in their order.")
    return list(map(GivenRun, stores, given))


def name_folders(folders: Sequence[Path]) -> tuple[str, ...]:
    """Name each folder by as much of the end of its path as tells them apart."""
    paths = [Path(os.path.normpath(folder)) for folder in folders]
    for depth in range(1, max((len(path.parts) for path in paths), default=0) + 1):
        found = tuple(str(Path(*path.parts[-depth:])).removesuffix(".zarr") for path in paths)
        if len(set(found)) == len(set(paths)):
            return found
    return tuple(map(str, paths))


def name_doubts(runs: Iterable[tuple[str, Sequence[Doubt]]]) -> tuple[Doubt, ...]:
    """Return each distinct doubt once, after the names of the runs that have it."""
    holders: dict[Doubt, dict[str, None]] = {}
    for name, doubts in runs:
        for message in doubts:
            holders.setdefault(message, {})[name] = None
    return tuple(Doubt(message.code, f"{', '.join(names)}: {message}") for message, names in holders.items())


def repeat_doubts(runs: Sequence[GivenRun]) -> tuple[Doubt, ...]:
    """Warn of the doubts that the runs keep, and return them as notes."""
    notes = name_doubts((run.name, (run.readable_result or run.store.manifest).doubts) for run in runs)
    for note in notes:
        warn(note)
    return notes


def holds_points(store: RunStore) -> bool:
    """Whether the run keeps a copy of its points, as one of a model or of tangents does."""
    return "points" in store.stages


def _read_inputs(store: RunStore, rows: slice, prefix: str) -> dict[str | None, np.ndarray]:
    """Return the model's inputs by name. The one that tangents are taken at is under None, whatever it is called."""
    found = store.model_rows(rows, prefix)
    if not isinstance(found, dict):
        return {None: found}
    points = found.pop(store.manifest.problem.input_key or "", np.empty(0))
    return {None: points} | found


def _hold_equal_values(a: RunStore, b: RunStore, prefix: str = "") -> bool:
    """Compare the stored inputs value by value: those of the points, or with `EVAL` those of the evaluation data."""
    problem = a.manifest.problem
    size = problem.n_points if prefix else problem.n_concepts
    for rows in spans(size, min(a.manifest.blocks.points, b.manifest.blocks.points)):
        first, second = _read_inputs(a, rows, prefix), _read_inputs(b, rows, prefix)
        if first.keys() != second.keys():
            return False
        if not all(np.array_equal(np.ravel(first[name]), np.ravel(second[name])) for name in first):
            return False
    return True


def _compare_points(a: RunStore, b: RunStore) -> str | None:
    """Say how the points of two runs differ, if they do. Of labels or a matrix, only the shape can be checked."""
    first, second = a.manifest, b.manifest
    shapes = [(m.problem.n_concepts, m.problem.n_points) for m in (first, second)]
    axes = 2 if first.problem.has_labels and second.problem.has_labels else 1
    if shapes[0][:axes] != shapes[1][:axes]:
        return "they have {:,} x {:,} and {:,} x {:,} concepts x points".format(*shapes[0], *shapes[1])
    if not (holds_points(a) and holds_points(b)):
        return None
    if first.fingerprints["data"] != second.fingerprints["data"] and not _hold_equal_values(a, b):
        return "their data has other values, or the same in another order"
    if first.problem.has_eval_data != second.problem.has_eval_data:
        return "only one of them was judged on --eval-data"
    if first.fingerprints["evaluation points"] != second.fingerprints["evaluation points"]:
        if not first.problem.has_eval_data:
            return "they drew other evaluation points"
        if not _hold_equal_values(a, b, EVAL):
            return "their --eval-data has other values, or the same in another order"
    return None


def find_paired_errors(stores: Sequence[RunStore]) -> np.ndarray:
    """Return the (R, R) standard errors of the differences of capacities.

    An entry is NaN unless both runs have a sampling error and are on the same points.
    """
    errors = np.where(np.eye(len(stores)), 0, np.nan)
    for (i, a), (j, b) in itertools.combinations(enumerate(map(stored_influence, stores)), 2):
        if a is not None and b is not None and _compare_points(stores[i], stores[j]) is None:
            errors[i, j] = errors[j, i] = (a - b).standard_error
    return errors


def paired_error(first: RunStore, second: RunStore) -> float | None:
    error = float(find_paired_errors([first, second])[0, 1])
    return None if np.isnan(error) else error


def find_mismatch(runs: Sequence[GivenRun], *, any_size: bool = False) -> str | None:
    """Say why the concepts of these runs cannot be set side by side, if they cannot.

    With `any_size`, a run need share its points only with the runs that have as many.
    """
    for run in runs:
        peers = [peer for peer in runs if not any_size or peer.problem.n_concepts == run.problem.n_concepts]
        best_known = max(peers, key=lambda peer: (holds_points(peer.store), peer.problem.has_labels))
        if difference := _compare_points(best_known.store, run.store):
            return f"{best_known.name} and {run.name} are on different points: {difference}."
    return _compare_quantities(runs)


def _compare_quantities(runs: Sequence[GivenRun]) -> str | None:
    """Say how the runs differ in their use of --eval-data or in their number of --outputs, if they do."""
    with_points = [run for run in runs if holds_points(run.store)]
    if len({run.problem.has_eval_data for run in with_points}) > 1:
        return "Only some of the runs were judged on --eval-data: different quantities."
    counts = {run.problem.n_outputs: run.name for run in with_points}
    if len(counts) > 1 and any(run.problem.outputs for run in runs):
        (few, first), (many, second) = min(counts.items()), max(counts.items())
        return f"The number of measured outputs is {few:,} in {first} and {many:,} in {second}: different quantities."
    return None


def _has_chosen_layer(run: GivenRun) -> bool:
    """Whether the user chose a layer. A text model has one anyway, since its embedding stands for its input."""
    inputs = ControlRecord(run.store).inputs
    return bool(run.problem.layer if inputs is None else inputs.layer)


def compare_layers(runs: Sequence[GivenRun]) -> str | None:
    """Say how the layers of the runs differ, if they do."""
    with_points = [run for run in runs if holds_points(run.store)]
    layers = dict.fromkeys(run.problem.layer for run in with_points)
    if len(layers) < 2 or not any(map(_has_chosen_layer, with_points)):
        return None
    listed = ", ".join("the input" if layer is None else repr(layer) for layer in layers)
    return f"The runs take their tangents at different layers ({listed}): different quantities."


def explain_unlike(runs: Sequence[GivenRun]) -> str | None:
    """Say why the capacities of these runs would differ even for one network, so that they must not be ranked."""
    sizes = sorted({(run.problem.n_concepts, run.problem.n_points) for run in runs})
    if len(sizes) > 1:
        found = "{:,} x {:,} and {:,} x {:,}".format(*sizes[0], *sizes[-1])
        return f"The runs differ in their numbers of concepts and points ({found}), and capacity grows with both."
    if len({(run.problem.kernel, run.problem.bandwidth) for run in runs}) > 1:
        return "The runs have different kernels or bandwidths: different quantities."
    return _compare_quantities(runs) or compare_layers(runs)


def list_lesser_differences(runs: Sequence[GivenRun]) -> list[str]:
    """List what differs between runs on the same points, apart from their networks."""
    manifests = [run.store.manifest for run in runs if holds_points(run.store)]
    found = []
    prepared = {(m.fingerprints["data"], str(m.fingerprints["preprocessing"] | {"input_shape": 0})) for m in manifests}
    if len(prepared) > len({data for data, _ in prepared}):
        found.append("The runs preprocess the same data in different ways. That is counted as a part of each network.")
    chosen = {m.problem.outputs or tuple(range(m.problem.n_outputs)) for m in manifests}
    if len(chosen) > 1 and any(m.problem.outputs for m in manifests):
        found.append("The runs measure different --outputs. Check that they stand for the same classes.")
    if have_other_test_data(run.store.manifest for run in runs):
        found.append("The runs have different test data. A difference in their gaps may come from that.")
    return found


def have_other_test_data(manifests: Iterable[Manifest]) -> bool:
    """Say whether two of the runs were tested on different data."""
    return len({manifest.held_out.fingerprint for manifest in manifests if manifest.held_out}) > 1


def warn_of_differences(notes: Sequence[str]) -> tuple[str, ...]:
    for note in notes:
        doubt("runs_differ", note)
    return tuple(notes)


def refuse_unlike(runs: Sequence[GivenRun], accepted: Sequence[str]) -> tuple[str, ...]:
    """Refuse runs that measure different quantities. If the user accepts that, warn of it and return it as a note."""
    reason = explain_unlike(runs)
    if reason is None:
        return ()
    fault = Doubt("unlike_runs", f"{reason} Measure them alike, or use `concap sweep` or `concap layers`.")
    require_accepted([fault], accepted)
    warn(fault)
    return (fault,)


def refuse_embeddings(runs: Sequence[GivenRun]) -> None:
    for run in runs:
        if run.problem.kind == "embeddings":
            raise InputError(
                f"{run.store.path} is a run of --embeddings, and this analysis needs labels or a stored matrix. "
                "A plain `report`, and `compare --against`, take such a run."
            )


def require_same_points(runs: Sequence[GivenRun], *, any_size: bool = False) -> tuple[str, ...]:
    """Refuse runs that cannot be set side by side. Warn of their lesser differences, and return those as notes."""
    refuse_embeddings(runs)
    if reason := find_mismatch(runs, any_size=any_size):
        flags = "--data, --limit, --samples, --sample-seed, --eval-points, --eval-data and --outputs"
        raise InputError(f"{reason} Measure both with the same {flags}.")
    return warn_of_differences(list_lesser_differences(runs))
