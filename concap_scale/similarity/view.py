"""A run's label matrix, or some rows and columns of it."""

from dataclasses import dataclass

import numpy as np

from concap_scale.store import RunStore


@dataclass(frozen=True, eq=False)
class LabelView:
    """`rows` picks concepts and `columns` evaluation points, each ascending; None takes them all."""

    store: RunStore
    rows: np.ndarray | None = None
    columns: np.ndarray | None = None

    @property
    def shape(self) -> tuple[int, int]:
        problem = self.store.manifest.problem
        return (
            problem.n_concepts if self.rows is None else len(self.rows),
            problem.n_points if self.columns is None else len(self.columns),
        )

    @property
    def is_whole(self) -> bool:
        return self.rows is None and self.columns is None

    @property
    def n_classes(self) -> int:
        return self.store.manifest.problem.n_classes

    def read(self, rows: slice, columns: slice) -> np.ndarray:
        return self.store.array("labels").read(
            rows if self.rows is None else self.rows[rows],
            columns if self.columns is None else self.columns[columns],
        )
