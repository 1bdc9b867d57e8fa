"""Finds the concepts and points of each class, and solves many small classes in one sweep over the labels."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from concap_scale import spectrum
from concap_scale.data.targets import has_class
from concap_scale.kernels import get_backend
from concap_scale.stages.jobs import Allowance, Job
from concap_scale.stages.stage2_tiles import LabelView
from concap_scale.stages.stage3_costs import plan_solve
from concap_scale.stages.stage3_engine import Engine
from concap_scale.store.run import RunStore

LEAST_ROOM = 64 << 20  # for the gathered labels, however tight the budget


def _members(targets: np.ndarray) -> dict[int, np.ndarray]:
    """Return the ascending positions of each class."""
    order = np.argsort(targets, kind="stable")
    classes, firsts = np.unique(targets[order], return_index=True)
    return dict(zip(classes.tolist(), np.split(order, firsts[1:]), strict=True))


def class_views(store: RunStore) -> dict[int, LabelView]:
    """Return each class's concepts on its own points, or nothing if some class has no evaluation point."""
    problem = store.manifest.problem
    if not problem.has_targets or problem.has_eval_data:
        return {}
    targets = store.array("targets").read()
    labelled = set(targets[has_class(targets)].tolist())
    rows = {c: members for c, members in _members(targets).items() if c in labelled}
    columns = _members(targets[store.array("eval_indices").read()]) if problem.has_tangents else rows
    return {c: LabelView(store, rows[c], columns[c]) for c in rows} if rows.keys() <= columns.keys() else {}


class GatherClasses(Job):
    """Takes from each row of a band the labels of its own class's points."""

    def __init__(self, views: list[LabelView], allowance: Allowance) -> None:
        super().__init__(allowance)
        self._store, self._views = views[0].store, views

    def __call__(self, block: int) -> list[np.ndarray]:
        band = self._store.stages["labels"].rows(block)
        labels = self._store.array("labels").read(band)
        return [labels[np.ix_(_within(view.rows, band) - band.start, view.columns)] for view in self._views]  # type: ignore[arg-type]


def _within(rows: np.ndarray | None, band: slice) -> np.ndarray:
    assert rows is not None
    return rows[slice(*np.searchsorted(rows, [band.start, band.stop]))]


@dataclass(frozen=True)
class _InMemory:
    """Some labels in memory, with as much of an operator as the exact solver needs."""

    labels: np.ndarray
    n_classes: int

    @property
    def size(self) -> int:
        return len(self.labels)

    def dense(self) -> np.ndarray:
        backend = get_backend("cpu")
        packed = backend.pack_rows(self.labels, self.n_classes)
        return backend.count([(packed, packed)]) / self.labels.size


def _groups(views: list[LabelView], room: int) -> Iterator[list[LabelView]]:
    """Put the classes in as few groups as fit in `room` bytes. Each group costs one sweep."""
    group: list[LabelView] = []
    used = 0
    for view in views:
        size = 2 * view.shape[0] * view.shape[1]
        if group and used + size > room:
            yield group
            group, used = [], 0
        group.append(view)
        used += size
    yield group


def solve_classes(engine: Engine, views: list[LabelView], on_class: Callable[[int], None]) -> np.ndarray:
    """Return a row for each class: its capacity and the ends of its interval. `on_class` is told of each."""
    store, found = views[0].store, []
    (allowance,) = plan_solve([LabelView(store)], engine.budget, engine.request).allowances
    for group in _groups(views, max(LEAST_ROOM, allowance.cache_bytes)):
        with engine.pool.install(GatherClasses(group, allowance), engine.hold()) as job:
            bands = dict(job.map(range(store.stages["labels"].n_blocks), allowance.at_once))
        with engine.lapack_threads():
            for pieces in zip(*(bands[block] for block in sorted(bands)), strict=True):
                entropy = spectrum.exact(_InMemory(np.concatenate(pieces), group[0].n_classes)).entropy  # type: ignore[arg-type]
                found.append((entropy.bits, *entropy.interval))
                on_class(1)
    return np.array(found)
