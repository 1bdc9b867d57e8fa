"""Finds the concepts and points of each class, and solves many small classes in one sweep over the labels."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from concap_scale import spectrum
from concap_scale.data.targets import has_class
from concap_scale.kernels import get_backend, label_dtype
from concap_scale.stages.stage2_stripes import Stripes, within
from concap_scale.stages.stage2_tiles import LabelView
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


def _gather_classes(
    job: Stripes, numbers: range, classes: list[tuple[np.ndarray, np.ndarray]]
) -> list[tuple[int, np.ndarray]]:
    """Return the labels of each class's rows on its own columns, in pieces. Each comes after its class's place."""
    class_of_row, class_of_column = (np.full(size, -1) for size in job.store.array("labels").shape)
    for place, (rows, columns) in enumerate(classes):
        class_of_row[rows], class_of_column[columns] = place, place
    all_columns = np.flatnonzero(class_of_column >= 0)

    def gather(number: int) -> list[tuple[int, np.ndarray]]:
        members = _members(class_of_column[within(all_columns, job.spans[number])])
        wanted = np.zeros((len(classes), max(map(len, members.values()))), int)  # each class's columns, padded
        for place, columns in members.items():
            wanted[place, : len(columns)] = columns
        rows, picked, done = np.flatnonzero(np.isin(class_of_row, list(members))), [], 0
        for labels in job.read(number, rows, all_columns):
            picked.append(np.take_along_axis(labels, wanted[class_of_row[rows[done : done + len(labels)]]], axis=1))
            done += len(labels)
        own = np.concatenate(picked)
        return [(place, own[at, : len(members[place])]) for place, at in _members(class_of_row[rows]).items()]

    return [piece for pieces in job.load_ahead(gather, job.holding(all_columns, numbers)) for piece in pieces]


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


def gathering_room(basis_bytes: int) -> int:
    """Return the bytes for gathered labels. They take the place of the solver's basis, which is idle meanwhile."""
    return max(LEAST_ROOM, basis_bytes)


def gathered_bytes(shape: tuple[int, int], n_classes: int) -> int:
    """Return what a class's labels take while they arrive in pieces and are joined."""
    return 2 * shape[0] * shape[1] * label_dtype(n_classes).itemsize


def _groups(views: list[LabelView], room: int) -> Iterator[list[LabelView]]:
    """Put the classes in as few groups as fit in `room` bytes. Each group costs one sweep."""
    group: list[LabelView] = []
    used = 0
    for view in views:
        size = gathered_bytes(view.shape, view.n_classes)
        if group and used + size > room:
            yield group
            group, used = [], 0
        group.append(view)
        used += size
    yield group


def solve_classes(engine: Engine, views: list[LabelView], on_class: Callable[[int], None]) -> np.ndarray:
    """Return a row for each class: its capacity and the ends of its interval. `on_class` is told of each."""
    assert engine.shared is not None
    found = []
    for group in _groups(views, gathering_room(engine.shared[1].basis_cache_bytes)):
        classes = [(view.positions(0), view.positions(1)) for view in group]
        pieces: list[list[np.ndarray]] = [[] for _ in group]  # The order of the points changes no count.
        for of_worker in engine.labels.spread(functools.partial(_gather_classes, classes=classes)):
            for place, piece in of_worker:
                pieces[place].append(piece)
        with engine.lapack_threads():
            for of_class in pieces:
                entropy = spectrum.exact(_InMemory(np.hstack(of_class), group[0].n_classes)).entropy  # type: ignore[arg-type]
                found.append((entropy.bits, *entropy.interval))
                on_class(1)
    return np.array(found)
