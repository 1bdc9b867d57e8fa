"""What the user wants of stages 2 and 3. Unlike the inputs, it may change from one resume to the next."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Annotated, Literal, TypedDict, get_args

from concap_scale.errors import InputError, whole_number
from concap_scale.remarks import checked_codes
from concap_scale.settings.flag import Flag
from concap_scale.spectrum import MIN_TOL, WIDTH, subspace_width, typical_depth

Solver = Literal["auto", "exact", "lanczos", "randomized"]
Route = Literal["auto", "tiles", "implicit"]
SOLVERS, ROUTES = get_args(Solver), get_args(Route)
EXACT_UP_TO = 3000  # LAPACK is about as quick as Lanczos here, and gives every eigenvalue


class SolverOptions(TypedDict, total=False):
    solver: Annotated[Solver | None, Flag(str, "NAME", "auto, exact, lanczos or randomized.")]
    similarity: Annotated[
        Route | None, Flag(str, "ROUTE", "auto, tiles (stored counts) or implicit (from the labels).")
    ]
    tol: Annotated[float | None, Flag(float, "BITS", "Half-width of the 95% numerical interval.")]
    seed: Annotated[int | None, Flag(int, "S", "Seed of the solver's probes.")]
    rank: Annotated[int | None, Flag(int, "K", "Eigenpairs that the randomized solver looks for.")]
    max_passes: Annotated[int | None, Flag(int, "P", "The most products with the matrix, of 64 columns each.")]


class ContextOptions(TypedDict, total=False):
    context: Annotated[bool | None, Flag(bool, "", "Also find the sampling error and the gain per doubling of N.")]


class AcceptOptions(TypedDict, total=False):
    accept: Annotated[
        str | Sequence[str] | None,
        Flag(list[str], "CODE", "Measure an input that is refused with this code as it is. The flag may be repeated."),
    ]


@dataclass(frozen=True)
class Request:
    solver: str = "auto"
    similarity: str = "auto"
    tol: float = 1e-3
    seed: int = 0
    rank: int = 64
    max_passes: int = 200
    context: bool = True
    accept: tuple[str, ...] = field(default=(), compare=False)

    def __post_init__(self) -> None:
        for flag, value, choices in (("solver", self.solver, SOLVERS), ("similarity", self.similarity, ROUTES)):
            if value not in choices:
                raise InputError(f"--{flag} is one of {', '.join(choices)}, not {value!r}.")
        object.__setattr__(self, "accept", checked_codes(self.accept))
        for name, least in (("seed", 0), ("rank", 1), ("max_passes", 1)):
            object.__setattr__(self, name, whole_number(getattr(self, name), f"--{name.replace('_', '-')}", least))
        if not isinstance(self.tol, Real) or not 0 < float(self.tol) < math.inf:
            raise InputError(f"--tol takes a number of bits above 0, not {self.tol!r}.")
        object.__setattr__(self, "tol", float(self.tol))
        if self.tol < MIN_TOL and self.solver in ("lanczos", "randomized"):
            raise InputError(
                f"--tol {self.tol:g} is below the {MIN_TOL:g} bits that float32 products can promise. "
                "Use --solver exact, or a wider tolerance."
            )
        least_passes = subspace_width(self.rank) // WIDTH + 1
        if self.solver == "randomized" and self.max_passes < least_passes:
            raise InputError(f"--rank {self.rank} needs --max-passes {least_passes} or more, not {self.max_passes}.")

    def solver_for(self, size: int) -> str:
        if self.solver != "auto":
            return self.solver
        return "exact" if size <= EXACT_UP_TO or self.tol < MIN_TOL else "lanczos"

    def key(self, size: int, subset: str = "") -> str:
        """Where a spectrum is stored. Tolerance and route are not part of it: they share their Lanczos steps."""
        solver = self.solver_for(size)
        parts = [solver]
        if solver == "randomized":
            parts.append(f"rank{self.rank}")
        if solver != "exact":
            parts.append(f"seed{self.seed}")
        if subset:
            parts.append(subset)
        return "-".join(parts)

    def expected_passes(self, size: int) -> int:
        passes = typical_depth(size, self.tol)
        if self.solver == "randomized":
            passes += 10 * subspace_width(self.rank) / WIDTH
        return min(self.max_passes, max(2, round(passes)))
