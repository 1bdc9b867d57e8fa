"""Stage 3: the entropy of a density matrix. Solvers know an `Operator` and a `Checkpoint`, nothing else."""

from .estimate import MAX_DEPTH, MIN_TOL, Term, combination, lanczos
from .exact import exact
from .krylov import WIDTH
from .protocols import Checkpoint, Operator
from .quadrature import Quadrature
from .randomized import randomized, subspace_width
from .results import Estimate, Spectrum, Step

__all__ = [
    "MAX_DEPTH",
    "MIN_TOL",
    "WIDTH",
    "Checkpoint",
    "Estimate",
    "Operator",
    "Quadrature",
    "Spectrum",
    "Step",
    "Term",
    "combination",
    "exact",
    "lanczos",
    "randomized",
    "subspace_width",
]
