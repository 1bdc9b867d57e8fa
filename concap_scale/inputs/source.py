"""What every kind of input does: it is sized, fingerprinted, and copied into the run a block at a time."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xxhash

from concap_scale.data.targets import Classes
from concap_scale.store.manifest import Problem
from concap_scale.store.run import RunStore

OnRows = Callable[[int], None]


@dataclass(frozen=True)
class Scan:
    """The facts about an input that take a pass over all its values."""

    fingerprints: dict[str, Any]
    class_ids: list[int] = field(default_factory=list)
    trace: float = 0.0


def fingerprint(values: np.ndarray | None) -> str | None:
    return None if values is None else xxhash.xxh3_128_hexdigest(np.ascontiguousarray(values, "<i8").data)


class Source(ABC):
    problem: Problem  # as far as the arrays know it: a model adds its outputs
    classes: Classes | None = None

    def __init__(self) -> None:
        self._reading = threading.Lock()  # users' lazy arrays need not be thread-safe; compression overlaps

    @property
    def targets(self) -> np.ndarray | None:
        return None if self.classes is None else self.classes.values

    @abstractmethod
    def scan(self, on_rows: OnRows) -> Scan: ...

    @abstractmethod
    def _values(self, store: RunStore, stage: str, rows: slice) -> list[np.ndarray]:
        """Return one block of each of the stage's arrays."""

    def copy_block(self, store: RunStore, stage: str, block: int) -> None:
        def values_of(rows: slice) -> list[np.ndarray]:
            if stage == "targets" and self.targets is not None:
                return [self.targets]
            with self._reading:
                return self._values(store, stage, rows)

        store.write_block(stage, block, values_of)
