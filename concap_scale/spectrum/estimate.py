"""Stochastic Lanczos quadrature to a tolerance: when to step, when to add probes and when to stop."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from concap_scale.spectrum.exact import exact
from concap_scale.spectrum.krylov import WIDTH, Deflation, Krylov, Reading
from concap_scale.spectrum.protocols import Checkpoint, Operator
from concap_scale.spectrum.quadrature import ROUNDING_BITS, sampling_error
from concap_scale.spectrum.results import Estimate, Spectrum, Step

MIN_TOL = 2 * ROUNDING_BITS
LONGEST_STRIDE = 3  # steps between readings, so a sudden convergence costs at most two passes more

OnStep = Callable[[Step], None]


def typical_depth(size: int, tol: float) -> float:
    """A rule of thumb from trained networks: 10 steps at N = 8,000 and 16 at 60,000, to 0.001 bits."""
    return max(6.0, 3 * math.log(size) - 17) * (1e-3 / max(tol, MIN_TOL)) ** 0.4


def max_depth(size: int, tol: float) -> int:
    """Beyond this the small eigenproblems cost more than fresh probes. The memory budget has no say in it."""
    return min(64, max(32, round(2 * typical_depth(size, tol))))


@dataclass(frozen=True, eq=False)
class Term:
    """`weight` times the entropy of `operator`."""

    operator: Operator
    checkpoint: Checkpoint
    weight: float = 1.0
    deflation: Deflation | None = None


class _BasisFull(Exception):
    """The basis would outgrow the matrix, which is therefore small enough to solve exactly."""


class _Sampler:
    """Runs every term on the same probes and combines them probe by probe, so that shared noise cancels."""

    def __init__(self, terms: Sequence[Term], seed: int, cache_bytes: int, on_step: OnStep, spent: int) -> None:
        self._terms, self._seed, self._on_step = terms, seed, on_step
        self._cache_bytes = cache_bytes // len(terms)
        self._weights = np.array([term.weight for term in terms])
        self._size = terms[0].operator.size
        self._room = min(t.operator.size - (len(t.deflation.values) if t.deflation else 0) for t in terms)
        self.passes = spent
        self.batches: list[list[Reading]] = []  # [batch][term]
        self.history: list[Step] = []

    def run(self, tol: float, max_passes: int) -> Estimate:
        depth = self._deepen(tol, max_passes)
        # More probes cannot close the gap between the two quadrature rules.
        while self.history[-1].half_width > tol > self._floor and self.passes + depth <= max_passes:
            self._add_batch(depth)
        _, bits, half_width = self.history[-1]
        return Estimate(bits, (bits - half_width, bits + half_width), half_width <= tol, tuple(self.history))

    def _deepen(self, tol: float, max_passes: int) -> int:
        """Step the first batch for as long as that pays, and return its depth."""
        noise: dict[int, float] = {}  # by the depths that were read
        spaces: list[Krylov] = []
        depth, fitting = 0, self._room // WIDTH - 1
        deepest = min(max_depth(self._size, tol), max(1, max_passes - self.passes))
        while depth < fitting:
            spaces = spaces or self._start(batch=0)
            steps = min(self._stride(depth, tol), deepest - depth, fitting - depth)
            self.batches = [self._read_after(steps, spaces)]
            self._record()
            depth += steps
            noise[depth] = self._noise
            before = [value for at, value in noise.items() if at <= depth - 3]
            stalled = bool(before) and self._noise > 0.9 * before[-1]
            # Fresh probes only help if the gap leaves them a fair part of the tolerance.
            if stalled and self._floor - ROUNDING_BITS < (tol - ROUNDING_BITS) / 4:
                return depth
            if self.history[-1].half_width <= tol or depth == deepest:
                return depth
        raise _BasisFull

    def _stride(self, depth: int, tol: float) -> int:
        """Steps to the next reading. Once readings cost a fair part of a pass, hopeless ones are left out."""
        if 4 * (WIDTH * depth) ** 3 < self._size**2:
            return 1
        earliest = depth * (self.history[-1].half_width / tol) ** (1 / 4)  # the error falls more slowly, as a rule
        return max(1, min(LONGEST_STRIDE, round(earliest) - depth))

    def _add_batch(self, depth: int) -> None:
        self.batches.append(self._read_after(depth, self._start(batch=len(self.batches))))
        self._record()

    def _start(self, batch: int) -> list[Krylov]:
        return [
            Krylov(term.operator, term.checkpoint, self._seed, batch, self._cache_bytes, term.deflation)
            for term in self._terms
        ]

    def _read_after(self, steps: int, spaces: list[Krylov]) -> list[Reading]:
        for step in range(1, steps + 1):
            for space in spaces:
                space.step()
            self.passes += 1
            if step < steps:
                self._on_step(self.history[-1]._replace(passes=self.passes))
        return [space.read() for space in spaces]

    def _record(self) -> None:
        samples = np.concatenate([self._weights @ [term.samples for term in batch] for batch in self.batches])
        gaps = np.mean([[term.gap for term in batch] for batch in self.batches], axis=0)
        self._noise = sampling_error(samples)
        rounding = np.mean([[term.rounding for term in batch] for batch in self.batches], axis=0)
        self._floor = float(np.abs(self._weights) @ (np.abs(gaps) / 2 + rounding) + ROUNDING_BITS)
        bits = float(samples.mean() - self._weights @ gaps / 2)
        self.history.append(Step(self.passes, bits, self._floor + self._noise))
        self._on_step(self.history[-1])


def lanczos(
    operator: Operator,
    checkpoint: Checkpoint,
    *,
    tol: float,
    seed: int,
    max_passes: int,
    cache_bytes: int,
    on_step: OnStep = lambda _: None,
    deflation: Deflation | None = None,
    spent: int = 0,
) -> Spectrum:
    """The spectrum of `operator`, with its entropy to `tol` bits if `max_passes - spent` passes allow.

    `cache_bytes` says how much of the basis stays in memory, and has no effect on the result.
    """
    sampler = _Sampler([Term(operator, checkpoint, 1.0, deflation)], seed, cache_bytes, on_step, spent)
    try:
        entropy = sampler.run(tol, max_passes).within(0.0, float(np.log2(operator.size)))
    except _BasisFull:
        spectrum = exact(operator)
        return replace(spectrum, entropy=replace(spectrum.entropy, history=tuple(sampler.history)))
    first = sampler.batches[0][0]
    eigenvalues = first.rule.known[len(first.rule.known) - len(first.residuals) :]
    rules = tuple(reading.rule for (reading,) in sampler.batches)
    return Spectrum("lanczos", operator.size, entropy, eigenvalues, first.residuals, rules)


def combination(
    terms: Sequence[Term],
    *,
    tol: float,
    seed: int,
    max_passes: int,
    cache_bytes: int,
    on_step: OnStep = lambda _: None,
) -> Estimate | None:
    """A weighted sum of entropies to `tol` bits, or None if the matrices are better solved exactly."""
    try:
        return _Sampler(terms, seed, cache_bytes, on_step, spent=0).run(tol, max_passes)
    except _BasisFull:
        return None
