"""Stochastic Lanczos quadrature to a tolerance: when to step, when to add probes and when to stop."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from concap_scale.spectrum.exact import exact
from concap_scale.spectrum.interface import Checkpoint, Estimate, Operator, Spectrum, Step, step_name
from concap_scale.spectrum.krylov import NARROW, WIDTH, Deflation, Krylov, Reading
from concap_scale.spectrum.quadrature import ROUNDING_BITS, rounding_bits, rounding_notes, sampling_error

MIN_TOL = 2 * ROUNDING_BITS
NARROW_SIZE = 10_000  # rows; below this a solve is too quick for narrow blocks to save much
INFLUENCE_PASSES = 6, 12  # the fewest and the most of a batch that influences are read from
LONGEST_STRIDE = 3  # passes between readings, so a sudden convergence costs at most two passes more

OnStep = Callable[[Step], None]


def typical_depth(size: int, tol: float) -> float:
    """Return how many passes a solve is likely to take."""
    return _wide_depth(size, tol) * (0.8 if best_width(size, tol) == NARROW else 1)


def best_width(size: int, tol: float, n_points: int | None = None) -> int:
    """Return how many probes a batch should have.

    32 go twice as deep in each pass as 64, which pays if their noise is within the tolerance. For trained networks
    that is so from 0.002 bits at N = 10,000, and from 0.001 bits at 40,000. Labels on few `n_points` have the noise
    of a smaller matrix.
    """
    as_noisy = min(size, 2 * (n_points or size))
    return NARROW if size >= NARROW_SIZE and tol >= 2e-3 * math.sqrt(NARROW_SIZE / as_noisy) else WIDTH


def _wide_depth(size: int, tol: float) -> float:
    """Return the usual depth of 64 probes. Trained networks reach 0.001 bits in 10 at N = 8,000, and 16 at 60,000."""
    return max(6.0, 3 * math.log(size) - 17) * (1e-3 / max(tol, MIN_TOL)) ** 0.4


def max_depth(size: int, tol: float) -> int:
    """Return the most passes of one batch. Beyond them, the small eigenproblems cost more than fresh probes.

    It does not depend on the memory budget, which therefore cannot change a result.
    """
    return min(64, max(32, round(2 * _wide_depth(size, tol))))


@dataclass(frozen=True, eq=False)
class Term:
    """`weight` times the entropy of `operator`."""

    operator: Operator
    checkpoint: Checkpoint
    weight: float = 1.0
    deflation: Deflation | None = None


def _choose_width(terms: Sequence[Term], tol: float) -> int:
    """Return how many probes a batch has. A solve that was begun with the other number keeps it, and its steps."""

    def begun(width: int) -> bool:
        prefix = terms[0].deflation.name if terms[0].deflation else ""
        return any(term.checkpoint.load(step_name(prefix, 0, 0, narrow=width == NARROW)) for term in terms)

    if (size := terms[0].operator.size) < NARROW_SIZE:
        return WIDTH
    best = best_width(size, tol, getattr(terms[0].operator, "n_points", None))
    other = WIDTH if best == NARROW else NARROW
    return other if begun(other) and not begun(best) else best


def first_batch(operator: Operator, checkpoint: Checkpoint, tol: float, seed: int) -> Krylov:
    """Return the first batch of a solve to `tol`, from its stored steps. If those are too few, take more."""
    width = _choose_width([Term(operator, checkpoint)], tol)
    space = Krylov(operator, checkpoint, seed=seed, batch=0, width=width, cache_bytes=0)
    fewest, most = INFLUENCE_PASSES
    for done in range(most):
        last_step = step_name("", 0, (done + 1) * WIDTH // width, narrow=width == NARROW)
        if done >= fewest and checkpoint.load(last_step) is None:
            break
        space.take_pass()
    return space


class _BasisFull(Exception):
    """The basis would outgrow the matrix, which is therefore small enough to solve exactly."""


class _Sampler:
    """Runs every term on the same probes and combines them probe by probe, so that shared noise cancels."""

    def __init__(
        self, terms: Sequence[Term], tol: float, seed: int, cache_bytes: int, on_step: OnStep, spent: int
    ) -> None:
        self._terms, self._tol, self._seed, self._on_step = terms, tol, seed, on_step
        self._cache_bytes = cache_bytes // len(terms)
        self._weights = np.array([term.weight for term in terms])
        self._size = terms[0].operator.size
        self._room = min(t.operator.size - (len(t.deflation.values) if t.deflation else 0) for t in terms)
        self._width = _choose_width(terms, tol)
        self.passes = spent
        self.batches: list[list[Reading]] = []  # [batch][term]
        self.history: list[Step] = []

    def run(self, max_passes: int) -> Estimate:
        tol, depth = self._tol, self._deepen(max_passes)
        # More probes cannot close the gap between the two quadrature rules.
        while self.history[-1].half_width > tol > self._floor and self.passes + depth <= max_passes:
            self.batches.append(self._read_after(depth, self._start(len(self.batches), depth)))
            self._record()
        _, bits, half_width = self.history[-1]
        return Estimate(bits, (bits - half_width, bits + half_width), half_width <= tol, tuple(self.history))

    def _deepen(self, max_passes: int) -> int:
        """Step the first batch for as long as that pays, and return its depth."""
        seen: dict[int, tuple[float, int]] = {}  # the noise and the converged values, by the depths that were read
        spaces: list[Krylov] = []
        tol, depth, fitting = self._tol, 0, self._room // WIDTH - 1
        deepest = min(max_depth(self._size, tol), max(1, max_passes - self.passes))
        while depth < fitting:
            spaces = spaces or self._start(0, min(deepest, fitting))
            steps = min(self._choose_stride(depth), deepest - depth, fitting - depth)
            self.batches = [self._read_after(steps, spaces)]
            self._record()
            depth += steps
            seen[depth] = self._noise, min(len(term.residuals) for term in self.batches[0])
            before = [state for at, state in seen.items() if at <= depth - 3]
            if before and self._fresh_probes_pay(before[-1], seen[depth]):
                return depth
            # Stop if most of the interval is due to a rounded matrix, since no pass can narrow that part.
            hopeless = self._rounding > max(tol, 0.9 * self.history[-1].half_width - tol)
            if self.history[-1].half_width <= tol or hopeless or depth == deepest:
                return depth
        raise _BasisFull

    def _fresh_probes_pay(self, before: tuple[float, int], now: tuple[float, int]) -> bool:
        """Return whether the noise has stopped falling, and the gap leaves it a fair part of the tolerance.

        The noise is itself noisy. While eigenvalues keep converging and the end is near, a few more steps are cheaper
        than a second batch, which would double the passes.
        """
        (noise_before, head_before), (noise, head) = before, now
        nearly_there = head > 1.1 * head_before and noise < 1.3 * (self._tol - self._floor)
        room = self._floor - ROUNDING_BITS < (self._tol - ROUNDING_BITS) / 4
        return noise > 0.9 * noise_before and room and not nearly_there

    def _choose_stride(self, depth: int) -> int:
        """Return the passes to the next reading. Once readings are costly, those that cannot succeed are skipped."""
        if 4 * (WIDTH * depth) ** 3 < self._size**2:
            return 1
        earliest = depth * (self.history[-1].half_width / self._tol) ** (1 / 4)  # as a rule, the error falls slower
        return max(1, min(LONGEST_STRIDE, round(earliest) - depth))

    def _start(self, batch: int, deepest: int) -> list[Krylov]:
        return [
            Krylov(
                term.operator,
                term.checkpoint,
                seed=self._seed,
                batch=batch,
                width=self._width,
                cache_bytes=self._cache_bytes,
                deflation=term.deflation,
                prefetch_until=deepest if len(self._terms) == 1 else 0,  # a mixture shares its parts' workers
            )
            for term in self._terms
        ]

    def _read_after(self, steps: int, spaces: list[Krylov]) -> list[Reading]:
        """Take `steps` more passes in every space, and return what each then says."""
        for step in range(1, steps + 1):
            for space in spaces:
                space.take_pass()
            self.passes += 1
            if step < steps:
                self._on_step(self.history[-1]._replace(passes=self.passes))
        return [space.read() for space in spaces]

    def _record(self) -> None:
        """Combine the batches' readings into an estimate and its half-width, and add them to the history."""
        gauss = np.hstack([[term.samples for term in batch] for batch in self.batches])  # (terms, probes)
        gaps = np.hstack([[term.gaps for term in batch] for batch in self.batches])
        middle, reach = self._weights @ (gauss - gaps / 2), np.abs(self._weights) @ gaps / 2
        # Each end of the interval is a mean over the probes, and in a shallow rule their errors are far from equal.
        self._noise = max(sampling_error(middle - reach), sampling_error(middle + reach))
        rounding = [[rounding_bits(term.rule.nodes, term.rule.counts) for term in batch] for batch in self.batches]
        allowed = float(np.abs(self._weights) @ np.mean(rounding, axis=0))
        self._rounding = max(allowed, allowed / 2 + ROUNDING_BITS)  # half of `allowed` is a margin already
        self._floor = abs(float(reach.mean())) + self._rounding
        self.history.append(Step(self.passes, float(middle.mean()), self._floor + self._noise))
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
    """Return the spectrum of `operator`, with its entropy to `tol` bits if `max_passes - spent` passes allow.

    `cache_bytes` says how much of the basis stays in memory, and has no effect on the result.
    """
    sampler = _Sampler([Term(operator, checkpoint, 1.0, deflation)], tol, seed, cache_bytes, on_step, spent)
    try:
        entropy = sampler.run(max_passes).within(0.0, float(np.log2(operator.size)))
    except _BasisFull:
        spectrum = exact(operator)
        return replace(spectrum, entropy=replace(spectrum.entropy, history=tuple(sampler.history)))
    first = sampler.batches[0][0]
    eigenvalues = first.rule.known[len(first.rule.known) - len(first.residuals) :]
    rules = tuple(reading.rule for (reading,) in sampler.batches)
    notes = rounding_notes(first.rule.nodes, first.rule.counts)
    return Spectrum("lanczos", operator.size, entropy, eigenvalues, first.residuals, rules, notes=notes)


def combination(
    terms: Sequence[Term],
    *,
    tol: float,
    seed: int,
    max_passes: int,
    cache_bytes: int,
    on_step: OnStep = lambda _: None,
) -> Estimate | None:
    """Return a weighted sum of entropies to `tol` bits, or None if the matrices are better solved exactly."""
    try:
        return _Sampler(terms, tol, seed, cache_bytes, on_step, spent=0).run(max_passes)
    except _BasisFull:
        return None
