"""All that a solver knows of the world."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np


class Operator(Protocol):
    """A density matrix rho: symmetric, positive semi-definite, with trace 1.

    It may also have `prefetch(vectors)`, to hear early of an array that `multiply` will probably be given next.
    """

    @property
    def size(self) -> int: ...

    def multiply(self, vectors: np.ndarray) -> np.ndarray:
        """One pass: `rho @ vectors` in float64, for (N, b) float32 `vectors`."""

    def dense(self) -> np.ndarray:
        """rho itself, (N, N) float64, for the caller to overwrite."""

    def sum_of_squares(self) -> float | None:
        """`sum(rho ** 2)`, or None where only forming rho would tell."""


class Checkpoint(Protocol):
    """Named records of arrays. A record is there whole or not at all."""

    def load(self, name: str) -> dict[str, np.ndarray] | None: ...

    def save(self, name: str, arrays: Mapping[str, np.ndarray]) -> None: ...

    def drop(self, name: str) -> None: ...
