"""Stage 1 with --no-keep-concepts on a GPU: a batch's tangents are labelled where they are made.

Only the labels and a few numbers for each output come back to the host, and the slopes of the few concepts that the
guard takes. A concept that is too large for the device is made a group of outputs at a time.
"""

from collections.abc import Callable, Iterable
from functools import partial
from operator import methodcaller
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from concap_scale.kernels import Array
from concap_scale.stages.stage1_guard import score_in_float64, with_rival
from concap_scale.stages.stage1_tangents import ModelJob, bias_of, offsets_of
from concap_scale.store.manifest import spans

if TYPE_CHECKING:
    from torch import Tensor

    from concap_scale.kernels.torch import TorchBackend
    from concap_scale.models import Rows, Tangents


class TangentsInPlace:
    """The tangents at the `points` of some `rows`, on the device. They are relative to class 0, which has no slope.

    Only the latest group of classes is kept. If there are several, the guard has them made again.
    """

    def __init__(self, job: ModelJob, rows: slice, points: "Rows") -> None:
        problem, blocks = job.store.manifest.problem, job.store.manifest.blocks
        self._job, self._backend, self._rows = job, cast("TorchBackend", job.backend), rows
        self._points = points
        self._groups = [slice(some.start + 1, some.stop + 1) for some in spans(problem.n_classes - 1, blocks.outputs)]
        self._latest: dict[int, Tangents[Tensor]] = {}
        self.logits = self._take(self._groups[0]).logits
        job.require_finite(self.logits, rows, "output")
        self._at_own = with_rival(self.logits).astype(float)
        for row, _, later in job.find_repeats(self._points, self.logits):
            self._at_own[row, later] = -np.inf  # Rounding would let it win some of its ties with the earlier one.

    def _take(self, classes: slice) -> "Tangents[Tensor]":
        if classes.start not in self._latest:
            job, manifest = self._job, self._job.store.manifest
            outputs = classes if manifest.problem.n_outputs > 1 else slice(1)
            name_row = partial(job.name_row, self._rows.start, "")
            self._latest.clear()
            work = methodcaller("tangents_in_place", self._points, name_row, manifest.blocks.copies, outputs)
            self._latest[classes.start] = job.compute(work)
        return self._latest[classes.start]

    def label(self, centre: Array, blocks: Callable[[], Iterable[Any]]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the (B, M) labels, each class's gain from the centre to its own point, and the Jacobians' norms.

        Each call of `blocks` gives all the evaluation points, less `centre`.
        """
        backend, problem, heights = self._backend, self._job.store.manifest.problem, offsets_of(self._at_own)
        leaders = backend.start_labels(heights[:, 0], problem.n_points, problem.n_classes)
        climb = np.zeros_like(heights)
        squares: Any = 0
        total: Any = 0
        for classes in self._groups:
            _, slopes, own_points = self._take(classes)
            climb[:, classes] = backend.climb(slopes, own_points, centre)
            self._job.require_finite(climb, self._rows, "gradient")
            with np.errstate(over="ignore"):
                offsets = heights[:, classes] - climb[:, classes]
            leaders.challenge(classes.start, slopes, offsets, blocks())
            squares += slopes.norm(dim=2).square().sum(dim=1)
            total += slopes.sum(dim=1)
            del slopes  # so that two groups are never on the device together
        if problem.n_outputs > 1:  # The sum of |J_u - mean|^2 is that of |J_u|^2, less |sum of J_u|^2 / U.
            squares -= total.norm(dim=1).square() / problem.n_outputs
        return leaders.download(), climb, squares.sqrt().cpu().numpy()

    def definition(self, chosen: np.ndarray, points: np.ndarray) -> np.ndarray:
        """Fetch the slopes of the chosen rows, and return their (rows, classes, m) scores in float64."""
        scores = np.repeat(self._at_own[chosen, :, None], len(points), axis=2)
        for classes in reversed(self._groups):
            for place, row in enumerate(chosen.tolist()):
                weights, own_point = (values[row : row + 1].cpu().numpy() for values in self._take(classes)[1:])
                bias = bias_of(self._at_own[row : row + 1, classes], weights, own_point)
                scores[place, classes] = score_in_float64(weights, bias, points)[0]
        return scores
