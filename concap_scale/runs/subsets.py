"""The parts of a run's label matrix that are solved beside the whole."""

import functools
from dataclasses import dataclass, replace

import numpy as np

from concap_scale.data.targets import has_class
from concap_scale.options import EXACT_UP_TO, Request
from concap_scale.solving.answers import RESULT, stored_answer
from concap_scale.solving.classes import CLASSES
from concap_scale.solving.matrices import Matrix
from concap_scale.spectrum.extrapolation import FEWEST_TO_EXTRAPOLATE, PART_TOL, column_parts
from concap_scale.stages.stage2_tiles import LabelView
from concap_scale.store import RunStore

HALF = "half"


def _members(targets: np.ndarray) -> dict[int, np.ndarray]:
    """The ascending positions of each class."""
    order = np.argsort(targets, kind="stable")
    classes, firsts = np.unique(targets[order], return_index=True)
    return dict(zip(classes.tolist(), np.split(order, firsts[1:]), strict=True))


@dataclass(frozen=True)
class Subsets:
    """What a request calls for in one run. It reads the run's targets, which must be frozen."""

    store: RunStore
    request: Request

    @functools.cached_property
    def classes(self) -> dict[int, LabelView]:
        """Each class's concepts on its own points, or nothing if some class has no evaluation point."""
        store, problem = self.store, self.store.manifest.problem
        if not problem.has_targets or problem.has_eval_data:
            return {}
        targets = store.array("targets").read()
        labelled = set(targets[has_class(targets)].tolist())
        rows = {c: members for c, members in _members(targets).items() if c in labelled}
        columns = _members(targets[store.array("eval_indices").read()]) if problem.n_outputs else rows
        return {c: LabelView(store, rows[c], columns[c]) for c in rows} if rows.keys() <= columns.keys() else {}

    @property
    def small_classes(self) -> dict[int, LabelView]:
        """The classes that are solved exactly and stored together. Format 1 stores every class by itself."""
        together = self.store.manifest.format > 1
        return {c: view for c, view in self.classes.items() if together and view.shape[0] <= EXACT_UP_TO}

    @functools.cached_property
    def separate(self) -> dict[str, tuple[Matrix, Request]]:
        """The parts that are solved one by one, by name, each with the request that it is solved to."""
        store, problem, request = self.store, self.store.manifest.problem, self.request
        views: dict[str, tuple[LabelView, Request]] = {}
        m = problem.n_points
        if problem.samples_its_points and store.manifest.format > 1 and m >= FEWEST_TO_EXTRAPOLATE:
            solver = request.solver_for(problem.n_concepts).replace("randomized", "lanczos")
            loose = replace(request, solver=solver, tol=max(request.tol, PART_TOL))
            views = {name: (LabelView(store, columns=columns), loose) for name, columns in column_parts(m).items()}
        elif problem.samples_its_points and m > 1:
            # Which half is immaterial, as long as it ignores the order of the data and the solver's seed.
            half = np.argsort(np.arange(m) * (np.sqrt(5) - 1) / 2 % 1)[: m // 2]
            views = {HALF: (LabelView(store, columns=np.sort(half)), request)}
        small = self.small_classes
        views |= {f"class{c}": (view, request) for c, view in self.classes.items() if c not in small}
        return {name: (Matrix(view, name), own) for name, (view, own) in views.items()}

    def keys(self) -> list[str]:
        """The key of every stored answer that the request calls for, the whole first."""
        parts = [matrix.key(request) for matrix, request in self.separate.values()]
        classes = [CLASSES] if self.small_classes else []
        return [self.request.key(self.store.manifest.problem.n_concepts), *parts, *classes]

    def are_solved(self) -> bool:
        store, wanted = self.store, [(Matrix(LabelView(self.store)), self.request), *self.separate.values()]
        if self.small_classes and store.spectrum(CLASSES).document(RESULT) is None:
            return False
        return all(stored_answer(store.spectrum(matrix.key(request)), request) for matrix, request in wanted)
