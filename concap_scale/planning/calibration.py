"""Measures, in about a second, how fast one worker does each kind of work."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from concap_scale.kernels import Tile, label_dtype
from concap_scale.spectrum import WIDTH
from concap_scale.stages.costs import SCORE_FLOPS, Budget, ModelTimes, Rates
from concap_scale.stages.jobs import Job
from concap_scale.store.arrays import BLOSC
from concap_scale.store.manifest import Blocks, Problem

if TYPE_CHECKING:
    from concap_scale.models import Model, Rows

WIDEST_TRIAL = 4097  # points with more features than this are labelled at the same rate
TRIAL_PASSES = 10  # of the model, backward
TRIAL_BLOCKS = 3  # of points: a run prepares its slopes once for many


def quickest_seconds(work: Callable[[], object]) -> float:
    """Return the time of the quickest of a few calls. The first may only compile and allocate."""
    times: list[float] = []
    while len(times) < 2 or (sum(times) < 0.3 and len(times) < 4):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


class Calibrate(Job):
    """Runs the real kernels on made-up blocks, and the real model on real points, on a worker."""

    def __init__(self, problem: Problem, blocks: Blocks, sample: tuple["Model", "Rows"] | None, budget: Budget) -> None:
        super().__init__(budget.allowance())
        self._problem, self._blocks, self._sample, self._budget = problem, blocks, sample, budget

    def __call__(self, _: object) -> Rates:
        backend, classes, rng = self.backend, max(2, self._problem.n_classes), np.random.default_rng(0)
        side = self._budget.costs.trial_rows
        n_rows = min(self._problem.n_concepts, 8 * side)
        labels = rng.integers(0, classes, (8 * side, side), label_dtype(classes))
        vectors = rng.random((8 * side, WIDTH), np.float32)

        square = rng.random((2 * side, 2 * side), np.float32)
        rows = backend.pack_rows(labels.reshape(side, -1), classes)
        stripe = backend.pack_stripe([labels[:n_rows]], (n_rows, side), classes)
        tile = Tile(0, 2 * side, backend.put(np.ones((2 * side, 2 * side), np.uint16)))
        encoded = BLOSC.encode(labels)

        def decode_and_pack() -> None:
            backend.pack_rows(np.frombuffer(BLOSC.decode(encoded), labels.dtype).reshape(side, -1), classes)

        return Rates(
            flop=self._flop_seconds(2 * side, rng),
            count=quickest_seconds(lambda: backend.count([(rows, rows)])) / (side * labels.size),
            implicit=quickest_seconds(lambda: backend.multiply_stripes([stripe], vectors[:n_rows])) / (n_rows * side),
            tiled=quickest_seconds(lambda: backend.multiply_tiles([tile], vectors)) / (2 * square.size),
            codec=quickest_seconds(decode_and_pack) / labels.nbytes,
            host_flop=quickest_seconds(lambda: square[:1024] @ square[:, :1024]) / (2 * 1024**2 * len(square)),
            **self._model_rates(),
        )

    def _flop_seconds(self, size: int, rng: np.random.Generator) -> float:
        """Times about `size` slopes and points of the problem's own width, since the width picks the kernel."""
        if not self._problem.n_outputs:
            return 0.0
        n_slopes, width = min(size, self._problem.n_classes - 1), min(self._problem.n_features, WIDEST_TRIAL)
        slopes = rng.standard_normal((size // n_slopes, n_slopes, width), np.float32)
        offsets = np.zeros((len(slopes), n_slopes + 1), np.float32)
        blocks = TRIAL_BLOCKS * [self.backend.pack_points(rng.standard_normal((size, width), np.float32))]
        flops = len(slopes) * n_slopes * TRIAL_BLOCKS * size * (2 * width + SCORE_FLOPS)
        return quickest_seconds(lambda: self.backend.label(slopes, offsets, blocks)) / flops

    def _model_rates(self) -> dict[str, float]:
        """Time the first few backward passes, and take the rest to be as much slower or quicker than is assumed."""
        if self._sample is None:
            return {"tangent": 0.0}
        from concap_scale.models import single_threaded

        (model, points), blocks, n_outputs = self._sample, self._blocks, self._problem.n_outputs
        n_timed = min(n_outputs, blocks.outputs, TRIAL_PASSES * blocks.copies)
        with single_threaded():
            network = model.build(self.allowance.device)
            n_rows = len(network.forward(points)[0])
            take = network.tangents_in_place if self._budget.costs.labels_in_place else network.tangents
            seconds = quickest_seconds(lambda: take(points, copies=blocks.copies, outputs=slice(n_timed))) / n_rows
        times = ModelTimes.of(self._problem, self._budget.costs)
        return times.rates(blocks, n_outputs, seconds / times.tangent(blocks, n_timed))
