"""Stage 3 for one operator: the solver that was asked for, with progress."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager

from threadpoolctl import ThreadpoolController

from concap_scale import spectrum
from concap_scale.cluster import Topology
from concap_scale.cluster.resources import available_cores
from concap_scale.pipeline.events import OnProgress, Progress
from concap_scale.pipeline.plan import Plan
from concap_scale.pipeline.request import Request
from concap_scale.spectrum import Checkpoint, Operator, Spectrum, Step

ALGEBRA_THREADS = 8  # the solver's own work is bound by memory beyond this


def _driver_cores(topology: Topology) -> int:
    """Workers that are threads of the driver lend it their cores between passes."""
    return available_cores() if topology.processes else topology.workers


def algebra_threads(topology: Topology) -> AbstractContextManager[None]:
    return spectrum.threads(min(_driver_cores(topology), ALGEBRA_THREADS))


def lapack_threads(topology: Topology) -> AbstractContextManager[object]:
    """Never more than the caller's own limit."""
    blas = ThreadpoolController().select(user_api="blas")
    return blas.limit(limits=min([_driver_cores(topology), *(library["num_threads"] for library in blas.info())]))


def step_reporter(stage: str, request: Request, size: int, on_progress: OnProgress) -> Callable[[Step], None]:
    """Reports a solver's steps against a guess at their number: the error falls about as passes ** -3."""
    expected = request.expected_passes(size)
    on_progress(Progress(stage, 0, expected))

    def report(step: Step) -> None:
        guess = step.passes * (step.half_width / request.tol) ** (1 / 3) if step.passes > 2 else expected
        total = max(step.passes + 1, min(math.ceil(guess), request.max_passes))
        on_progress(Progress(stage, step.passes, total, f"{step.bits:.4f} ± {step.half_width:.4f} bits"))

    return report


def solve(operator: Operator, checkpoint: Checkpoint, plan: Plan, on_progress: OnProgress) -> Spectrum:
    request, stage = plan.request, "spectrum"
    solver = request.solver_for(operator.size)
    if solver == "exact":
        on_progress(Progress(stage, 0, 1))
        with lapack_threads(plan.topology):
            found = spectrum.exact(operator)
    else:
        options = {"tol": request.tol, "seed": request.seed, "max_passes": request.max_passes}
        iterate: Callable[..., Spectrum] = spectrum.lanczos
        if solver == "randomized":
            iterate, options["rank"] = spectrum.randomized, request.rank
        on_step = step_reporter(stage, request, operator.size, on_progress)
        with algebra_threads(plan.topology):
            found = iterate(operator, checkpoint, cache_bytes=plan.basis_cache_bytes, on_step=on_step, **options)
    passes = max(1, found.entropy.passes)
    on_progress(Progress(stage, passes, passes, f"{found.entropy.bits:.4f} ± {found.entropy.half_width:.4f} bits"))
    return found
