"""The solvers' steps as progress events."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import TypeVar

from concap_scale.options import Request
from concap_scale.progress import OnProgress, Progress, ignore
from concap_scale.spectrum import Estimate, Step
from concap_scale.spectrum.estimate import OnStep

T = TypeVar("T")


def value_of(found: Step | Estimate) -> str:
    return f"{found.bits:.4f} ± {found.half_width:.4f} bits"


def passes_of_one(stage: str, request: Request, size: int, progress: OnProgress) -> OnStep:
    """Reports a solver's steps against a guess at their number: the error falls about as passes ** -3."""
    expected = 1 if request.solver_for(size) == "exact" else request.expected_passes(size)
    progress(Progress(stage, 0, expected))

    def report(step: Step) -> None:
        guess = step.passes * (step.half_width / request.tol) ** (1 / 3) if step.passes > 2 else expected
        total = max(step.passes + 1, min(math.ceil(guess), request.max_passes))
        progress(Progress(stage, step.passes, total, value_of(step)))

    return report


def following(items: Sequence[T], stage: str, progress: OnProgress | None) -> Iterator[tuple[T, OnStep]]:
    """Many solves as one stage: each item, with a callback that shows its solver's steps."""

    def report(done: int, step: Step | None = None) -> None:
        detail = f"pass {step.passes}: {value_of(step)}" if step else ""
        (progress or ignore)(Progress(stage, done, len(items), detail))

    for done, item in enumerate(items):
        report(done)
        yield item, functools.partial(report, done)
    report(len(items))
