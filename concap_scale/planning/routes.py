"""The choice between stored tiles and products straight from the labels. It is made nowhere else."""

from concap_scale.errors import InputError
from concap_scale.options import Request
from concap_scale.stages.stage2_tiles import LabelView
from concap_scale.store import Problem


def candidate_routes(problem: Problem, request: Request) -> list[str]:
    """The routes that a run may take. The planner takes the quickest of those that fit."""
    if problem.kind == "matrix" and request.similarity == "implicit":
        raise InputError("--similarity implicit multiplies straight from labels, and --matrix has none.")
    if problem.kind == "embeddings":
        if request.similarity == "tiles":
            raise InputError("The tiles of --embeddings are computed on the fly. Leave out --similarity tiles.")
        return ["implicit"]
    if request.similarity != "auto":
        return [request.similarity]
    # The exact solver needs the counts either way, and stored ones survive an interruption.
    needs_counts = problem.kind == "matrix" or request.solver_for(problem.n_concepts) == "exact"
    return ["tiles"] if needs_counts else ["implicit", "tiles"]


def stored_route(view: LabelView, request: Request) -> str:
    """The route to a matrix from what its run holds already."""
    store = view.store
    if store.manifest.problem.kind == "matrix":
        return "tiles"
    if store.manifest.problem.kind == "embeddings" or not view.is_whole or request.similarity == "implicit":
        return "implicit"
    if request.similarity == "tiles" and store.missing("similarity"):
        raise InputError(
            f"{store.path} has no stored tiles, and an analysis adds none. Leave out --similarity, "
            "or first run `concap resume --similarity tiles` on it."
        )
    return "implicit" if store.missing("similarity") else "tiles"
