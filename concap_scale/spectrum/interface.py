"""What a solver is given, what it returns, and what it calls its checkpoints."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from concap_scale.spectrum.quadrature import Quadrature


class Operator(Protocol):
    """A density matrix rho: symmetric, positive semi-definite, with trace 1.

    It may also have `prefetch(vectors)`, to hear early of an array that `multiply` will probably be given next.
    """

    @property
    def size(self) -> int: ...

    def multiply(self, vectors: np.ndarray) -> np.ndarray:
        """Take one pass: return `rho @ vectors` in float64, for (N, b) float32 `vectors`."""

    def dense(self) -> np.ndarray:
        """Return rho itself, (N, N) float64, which the caller may overwrite."""

    def sum_of_squares(self) -> float | None:
        """Return `sum(rho ** 2)`, or None if it could be found only by forming rho."""


class Checkpoint(Protocol):
    """Named records of arrays. A record is there whole or not at all."""

    def load(self, name: str) -> dict[str, np.ndarray] | None: ...

    def save(self, name: str, arrays: Mapping[str, np.ndarray]) -> None: ...

    def drop(self, name: str) -> None: ...


class Step(NamedTuple):
    """The estimate after some passes."""

    passes: int
    bits: float
    half_width: float


@dataclass(frozen=True)
class Estimate:
    """A number of `bits` with its 95% numerical `interval`, and whether that has `converged` to the tolerance."""

    bits: float
    interval: tuple[float, float]
    converged: bool
    history: tuple[Step, ...] = ()

    @property
    def half_width(self) -> float:
        return max(self.bits - self.interval[0], self.interval[1] - self.bits)

    @property
    def passes(self) -> int:
        return self.history[-1].passes if self.history else 0

    def within(self, low: float, high: float) -> "Estimate":
        """Return the same estimate, clipped to limits that are certain."""
        bits, start, end = (min(max(value, low), high) for value in (self.bits, *self.interval))
        return Estimate(bits, (start, end), self.converged, self.history)


@dataclass(frozen=True, eq=False)
class Spectrum:
    """The leading eigenvalues one by one, and the rest as quadrature rules: one per batch of probes.

    Attributes:
        eigenvalues: The converged leading ones, descending, or all of them after an exact solve.
        residuals: `|rho v - eigenvalue v|` for each.
        vectors, bounds: From the randomised solver, the (N, k) leading eigenvectors and proven limits on K.
    """

    solver: str
    size: int
    entropy: Estimate
    eigenvalues: np.ndarray
    residuals: np.ndarray
    rules: tuple[Quadrature, ...] = ()
    vectors: np.ndarray | None = None
    bounds: tuple[float, float] | None = None
    notes: tuple[str, ...] = ()  # sentences on what casts doubt on the entropy

    def tail(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the density of the eigenvalues after `eigenvalues`: descending nodes, and how many each stands for."""
        if not self.rules:
            return np.empty(0), np.empty(0)
        rule = self.rules[0]
        known = rule.known[len(self.eigenvalues) :]
        nodes = np.concatenate([known, rule.nodes])
        order = np.argsort(-nodes)
        return nodes[order], np.concatenate([np.ones(len(known)), rule.counts])[order]


def step_name(prefix: str, batch: int, index: int, *, narrow: bool) -> str:
    """Return a Lanczos step's name. `narrow` is for a batch of 32 probes, and `prefix` for a deflation."""
    width = "-narrow" if narrow else ""
    return f"{prefix}batch{batch}{width}-step{index}"


def deflation_prefix(spent: int) -> str:
    """Return the prefix of the Lanczos steps that follow `spent` passes of subspace iteration."""
    return f"after{spent}-"


def rests_on(later: str, earlier: str) -> bool:
    """Return whether `later` was computed from `earlier`, and so fits no other version of it."""
    if earlier.startswith("subspace"):
        return later.startswith("after")
    new, old = (re.fullmatch(r"(?P<batch>.*)-step(?P<index>\d+)", name) for name in (later, earlier))
    return bool(new and old and new["batch"] == old["batch"] and int(new["index"]) > int(old["index"]))


def is_step(name: str) -> bool:
    """Return whether a checkpoint ends a pass. A batch's first holds only probes, and a narrow step is half a pass."""
    start, _, index = name.partition("-step")
    return index not in ("", "0") and not (start.endswith("-narrow") and int(index) % 2)


def is_plain_lanczos(name: str) -> bool:
    return name.startswith("batch")
