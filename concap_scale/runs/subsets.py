"""The parts of a run's label matrix that are solved beside the whole."""

import numpy as np

from concap_scale.settings.request import Request
from concap_scale.similarity import LabelView
from concap_scale.store import RunStore

HALF = "half"


def class_subset(target: int) -> str:
    return f"class{target}"


def subsets(store: RunStore) -> dict[str, LabelView]:
    """The parts of the label matrix that are solved beside the whole, by name."""
    problem, views = store.manifest.problem, {}
    if problem.n_outputs and 1 < problem.n_points < problem.n_concepts:
        # Which half is immaterial, as long as it ignores the order of the data and the solver's seed.
        half = np.argsort(np.arange(problem.n_points) * (np.sqrt(5) - 1) / 2 % 1)[: problem.n_points // 2]
        views[HALF] = LabelView(store, columns=np.sort(half))
    if problem.has_targets:
        targets = store.array("targets").read()
        evaluated = targets[store.array("eval_indices").read()] if problem.n_outputs else targets
        classes = np.unique(targets)
        if np.isin(classes, evaluated).all():
            for target in classes.tolist():
                rows, columns = np.flatnonzero(targets == target), np.flatnonzero(evaluated == target)
                views[class_subset(target)] = LabelView(store, rows, columns)
    return views


def keys_of(store: RunStore, request: Request) -> list[str]:
    """Every spectrum that the request calls for, the whole first."""
    parts = [request.key(view.shape[0], name) for name, view in subsets(store).items()]
    return [request.key(store.manifest.problem.n_concepts), *parts]
