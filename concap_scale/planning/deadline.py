"""The most exact settings with which a job fits a time limit, as well as the memory and the disk."""

import math
from collections.abc import Container, Iterator
from pathlib import Path

from concap_scale.errors import InputError
from concap_scale.planning.advice import (
    SAMPLE_POINTS,
    SAMPLE_TOL,
    Advice,
    Disk,
    in_memory,
    refusal,
    refuse_unless_it_fits,
)
from concap_scale.planning.plan import Plan
from concap_scale.spectrum.extrapolation import CHECKED_UP_TO, FEWEST_TO_EXTRAPOLATE
from concap_scale.tables import duration

HEADROOM = 0.9  # of the time and the disk, since the rates are measured anew each time, and the disk is shared
ENOUGH_POINTS = 2000  # for a useful extrapolation; rather than go below it, the job takes fewer concepts


def _descending(start: int, least: int) -> Iterator[int]:
    """`start`, then round numbers that fall by a tenth or less each, down to `least`."""
    count = start
    while count > least:
        yield count
        unit = 10 ** max(0, int(math.log10(count)) - 1)
        count = int(0.95 * count) // unit * unit
    yield min(start, least)


def _cheaper_forms(advice: Advice, given: Container[str]) -> Iterator[Advice]:
    """The job, and then the same quantity with less on the disk."""
    yield advice
    for option, step in (("similarity", Advice.without_tiles), ("keep_concepts", Advice.without_concepts)):
        lighter = None if option in given else step(advice)
        if lighter:
            advice = lighter
            yield advice


def _sizes(advice: Advice, given: Container[str]) -> list[int]:
    """The numbers of evaluation points that may be tried, the largest first.

    Once concepts are given up, a few more go so that the rest keep a sample that extrapolates well.
    """
    problem = advice.plan.problem
    if "eval_points" in given or not problem.n_outputs:
        return [problem.n_points]
    least = min(ENOUGH_POINTS, max(FEWEST_TO_EXTRAPOLATE, problem.n_concepts // 4))
    if "samples" in advice.changes:
        least = max(least, min(SAMPLE_POINTS, problem.n_concepts // CHECKED_UP_TO))
    return list(_descending(problem.n_points, least))


def within(plan: Plan, out: Path, seconds: float, given: Container[str]) -> Advice:
    """Exactness is given up in this order: the solver's tolerance, the evaluation points, and then the concepts.

    The options that the user has `given` stay as they are, but for `limit` and `samples`, which may be lowered.
    """
    disk = Disk.of(out)

    def fitting(advice: Advice, share: float = HEADROOM) -> Advice | None:
        room = Disk(disk.folder, int(share * disk.free_bytes), disk.free_inodes)
        for form in _cheaper_forms(advice, given):
            if form.plan.seconds <= share * seconds and room.holds(form.plan) and in_memory(form.plan):
                return form
        return None

    start = Advice(plan)
    found = fitting(start, share=1)
    if found:
        return found
    loose = start if "tol" in given or plan.solver == "exact" else start.with_tolerance(SAMPLE_TOL)
    n = plan.problem.n_concepts
    for count in _descending(n, FEWEST_TO_EXTRAPOLATE if plan.problem.n_outputs else n):
        fewer = loose if count == n else loose.with_samples(count, "limit" if "limit" in given else "samples")
        sizes = _sizes(fewer, given)
        # Sampling has a cost of its own, so a small job may fit on all its points and on no fewer.
        if fitting(fewer) or fitting(fewer.with_points(sizes[-1])):
            return next(filter(None, (fitting(fewer.with_points(size)) for size in sizes)))
    smallest = fewer.with_points(sizes[-1]).plan
    if refusal(smallest, out):
        refuse_unless_it_fits(plan, out)
    raise InputError(
        f"No settings bring the job within {duration(seconds)}. As it is, it takes about {duration(plan.seconds)}, and "
        f"at its smallest {duration(smallest.seconds)}. Allow more time, or more workers."
    )
