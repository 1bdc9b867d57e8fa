"""The capacities of many small classes, from one sweep over the labels, stored as one record."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from concap_scale import spectrum
from concap_scale.kernels import get_backend
from concap_scale.planning.solves import plan_solve
from concap_scale.solving.answers import RESULT
from concap_scale.solving.engine import Engine
from concap_scale.spectrum import Estimate
from concap_scale.stages.jobs import Allowance, Job
from concap_scale.stages.stage2_tiles import LabelView
from concap_scale.store import Records, RunStore

CLASSES = "exact-classes"
LEAST_ROOM = 64 << 20  # for the gathered labels, however tight the budget


class GatherClasses(Job):
    """Takes from each row of a band the labels of its own class's points."""

    def __init__(self, views: list[LabelView], allowance: Allowance) -> None:
        super().__init__(allowance)
        self._store, self._views = views[0].store, views

    def __call__(self, block: int) -> list[np.ndarray]:
        band = self._store.layout.rows("labels", block)
        labels = self._store.array("labels").read(band)
        return [labels[np.ix_(_within(view.rows, band) - band.start, view.columns)] for view in self._views]  # type: ignore[arg-type]


def _within(rows: np.ndarray | None, band: slice) -> np.ndarray:
    assert rows is not None
    return rows[slice(*np.searchsorted(rows, [band.start, band.stop]))]


@dataclass(frozen=True)
class _InMemory:
    """As much of an operator as the exact solver needs."""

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
    """The classes in as few groups as fit in `room` bytes. Each group costs one sweep."""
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


def solve_classes(engine: Engine, classes: Mapping[int, LabelView], on_class: Callable[[int], None]) -> None:
    """Store the capacity of each class, unless that has been done. `on_class` is told of each that is finished."""
    views = list(classes.values())
    store, found = views[0].store, []
    if Records(engine.folder / CLASSES, engine.folder).document(RESULT) is not None:
        return
    (allowance,) = plan_solve([LabelView(store)], engine.budget, engine.request).allowances
    for group in _groups(views, max(LEAST_ROOM, allowance.cache_bytes)):
        with engine.pool.install(GatherClasses(group, allowance), engine.hold()) as job:
            bands = dict(job.map(range(store.layout.n_blocks("labels")), allowance.at_once))
        with engine.lapack_threads():
            for pieces in zip(*(bands[block] for block in sorted(bands)), strict=True):
                entropy = spectrum.exact(_InMemory(np.concatenate(pieces), group[0].n_classes)).entropy  # type: ignore[arg-type]
                found.append((entropy.bits, *entropy.interval))
                on_class(1)
    arrays = {"targets": np.array(list(classes), np.int64), "bits": np.array(found)}
    Records(engine.folder / CLASSES, engine.hold()).save(RESULT, arrays)


def load_classes(store: RunStore) -> dict[int, Estimate] | None:
    if (arrays := store.spectrum(CLASSES).load(RESULT)) is None:
        return None
    rows = zip(arrays["targets"].tolist(), arrays["bits"].tolist(), strict=True)
    return {target: Estimate(bits, (low, high), converged=True) for target, (bits, low, high) in rows}
