"""Stage 3: the entropy of a density matrix. Solvers know an `Operator` and a `Checkpoint`, nothing else."""

from concap_scale.spectrum.estimate import MIN_TOL, Term, best_width, combination, lanczos, max_depth, typical_depth
from concap_scale.spectrum.exact import exact
from concap_scale.spectrum.extrapolation import PART_TOL, Extrapolation, column_parts, extrapolate
from concap_scale.spectrum.interface import Checkpoint, Estimate, Operator, Spectrum, Step
from concap_scale.spectrum.krylov import WIDTH
from concap_scale.spectrum.per_point import exact_shares, shares
from concap_scale.spectrum.quadrature import Quadrature
from concap_scale.spectrum.randomized import randomized, subspace_width
from concap_scale.spectrum.tall import threads

__all__ = [
    "MIN_TOL",
    "PART_TOL",
    "WIDTH",
    "Checkpoint",
    "Estimate",
    "Extrapolation",
    "Operator",
    "Quadrature",
    "Spectrum",
    "Step",
    "Term",
    "best_width",
    "column_parts",
    "combination",
    "exact",
    "exact_shares",
    "extrapolate",
    "lanczos",
    "max_depth",
    "randomized",
    "shares",
    "subspace_width",
    "threads",
    "typical_depth",
]
