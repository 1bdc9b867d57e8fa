"""What a run computes to put its value in context: the sampling error, and the capacities of two halves."""

import functools
from dataclasses import dataclass, replace

import numpy as np

from concap_scale.options import EXACT_UP_TO, Request
from concap_scale.solving.answers import RESULT, stored_answer
from concap_scale.solving.matrices import Matrix
from concap_scale.solving.sampling import Influence, load_influence
from concap_scale.spectrum import PART_TOL
from concap_scale.stages.stage2_tiles import LabelView
from concap_scale.store import RunStore

FEWEST_POINTS = 16  # with fewer, a spread or a finding can be chance
INFLUENCE = "influence"


@dataclass(frozen=True)
class Context:
    """What a request calls for in one run, beside its spectrum. It reads the run's indices, which must be frozen."""

    store: RunStore
    request: Request

    @property
    def reason(self) -> str | None:
        """Why the run has no sampling error and no halves, or None if it has them."""
        problem = self.store.manifest.problem
        if problem.kind not in ("model", "concepts"):
            return f"It needs the tangents and their points, which --{problem.kind} does not give."
        if min(problem.n_concepts, problem.n_points) < FEWEST_POINTS:
            return f"It needs at least {FEWEST_POINTS} points."
        if not self.request.context:
            return "The run had --no-context, or is from release 0.1.0. `concap resume RUN --context` adds it."
        return None

    @property
    def loose(self) -> Request:
        """The request that the halves are solved to."""
        size = self.store.manifest.problem.n_concepts
        exact = self.request.solver_for(size) == "exact" and size <= EXACT_UP_TO
        return replace(self.request, solver="exact" if exact else "lanczos", tol=PART_TOL)

    @property
    def influence_key(self) -> str:
        return self.request.key(self.store.manifest.problem.n_concepts, INFLUENCE)

    @functools.cached_property
    def halves(self) -> list[Matrix]:
        """Two disjoint halves of the concepts, each on its own evaluation points, or both on all separate ones."""
        store, problem = self.store, self.store.manifest.problem
        order = np.random.default_rng(0).permutation(problem.n_concepts)
        if problem.has_eval_data:
            views = [LabelView(store, np.sort(order[side::2])) for side in (0, 1)]
        else:
            evaluated = store.array("eval_indices").read()
            order = order[np.argsort(~np.isin(order, evaluated), kind="stable")]  # so that these are halved too
            sides = [np.sort(order[side::2]) for side in (0, 1)]
            views = [LabelView(store, rows, np.flatnonzero(np.isin(evaluated, rows))) for rows in sides]
        return [Matrix(view, f"split{side}") for side, view in enumerate(views)]

    def keys(self) -> list[str]:
        return [] if self.reason else [self.influence_key, *(half.key(self.loose) for half in self.halves)]

    def is_solved(self) -> bool:
        return all(self.store.spectrum(key).document(RESULT) is not None for key in self.keys())

    def influence(self) -> Influence | None:
        return None if self.reason else load_influence(self.store.spectrum(self.influence_key))

    def halves_bits(self) -> float | None:
        """The mean capacity of the two halves."""
        if self.reason:
            return None
        found = [stored_answer(self.store.spectrum(half.key(self.loose)), self.loose) for half in self.halves]
        bits = [estimate.bits for estimate in found if estimate is not None]
        return sum(bits) / 2 if len(bits) == 2 else None


def stored_influence(store: RunStore) -> Influence | None:
    """That of any solve of the run."""
    keys = [key for key in store.spectrum_keys() if key.endswith(INFLUENCE)]
    return next(filter(None, (load_influence(store.spectrum(key)) for key in keys)), None)
