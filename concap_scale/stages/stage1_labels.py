"""Stage 1, second half: the label matrix H, which holds the class that each concept gives each evaluation point."""

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from concap_scale.kernels import Block, Costs, label_bits, label_dtype
from concap_scale.stages.costs import SCORE_FLOPS, Forecast, Need
from concap_scale.stages.jobs import Allowance
from concap_scale.stages.stage import Stage, Store
from concap_scale.stages.stage1_guard import LOST, ONE_IN, ONE_IN_ON_A_GPU, Guard, with_rival
from concap_scale.stages.stage1_tangents import (
    Concepts,
    ModelJob,
    batch_bytes,
    model_seconds,
    model_task_bytes,
    point_chunk_bytes,
)
from concap_scale.store.arrays import ArraySpec
from concap_scale.store.layout import EVAL, StageLayout, blocks_over
from concap_scale.store.manifest import Problem, spans

if TYPE_CHECKING:
    from concap_scale.models import Model

FLOAT32_MAX = float(np.finfo(np.float32).max)
CONSTANT = LOST + 1  # the last column of a record of checks, after the guard's own
CHECK_COLUMNS = CONSTANT + 1
CENTRE_POINTS = 255  # enough for a median
GOLDEN = (5**0.5 - 1) / 2


def packed_label_bytes(problem: Problem) -> int:
    """Return the size of the labels with only the bits that they use, which is about what they take on disk."""
    return problem.n_concepts * problem.n_points * label_bits(problem.n_classes) // 8


class Labels(Stage):
    """The labels, a band of concepts at a time, with the guard's checks of them."""

    name = "labels"
    reads = ("points", "eval_points", "features", "eval_features", "concepts")

    @property
    def uses_model(self) -> bool:
        return self.problem.kind == "model" and not self.problem.keep_concepts

    @property
    def block_rows(self) -> int:
        return self.blocks.band

    @property
    def band_bytes(self) -> int:
        return min(self.n_rows, self.blocks.band) * self.problem.n_points * label_dtype(self.problem.n_classes).itemsize

    def arrays(self) -> dict[str, ArraySpec]:
        n, blocks, dtype = self.n_rows, self.blocks, label_dtype(self.problem.n_classes).name
        arrays = {"labels": ArraySpec((n, self.problem.n_points), dtype, (blocks.band, blocks.stripe), compressed=True)}
        if self.uses_model:
            arrays["predictions"] = ArraySpec(
                (n,), dtype, (blocks.band if self.manifest.has.sealed_shards else blocks.batch,)
            )
        if self.problem.has_tangents and self.manifest.has.label_checks:
            arrays["label_checks"] = ArraySpec((n, CHECK_COLUMNS), "uint16", (blocks.band,))
        return arrays

    def blocks_made_from(self, earlier: StageLayout, blocks: set[int]) -> set[int]:
        if isinstance(earlier, Concepts):
            return blocks_over(map(earlier.rows, blocks), self.block_rows)
        return super().blocks_made_from(earlier, blocks)

    def outdates_spectra(self, finished: set[int]) -> bool:
        return True  # A band that has only lost its marker may also come out otherwise, at a near-tie.

    def need(self, costs: Costs) -> Need:
        problem, blocks, band = self.problem, self.blocks, self.band_bytes
        n, m = problem.n_concepts, problem.n_points
        # The labels of the batches are held beside the band that they are joined into.
        joining = max(band, 2 * min(n, blocks.batch) * m * label_dtype(problem.n_classes).itemsize)
        per_task = 3 * batch_bytes(problem, blocks) + band + joining + 3 * point_chunk_bytes(problem, blocks)
        per_task += costs.labelling_bytes(min(n, blocks.points), problem.n_outputs)
        if self.uses_model:
            per_task += model_task_bytes(problem, blocks)
        # The evaluation points are kept in float32, and on a CPU in 8 bits too.
        return Need(per_task, cacheable=5 * m * problem.n_features, disk=packed_label_bytes(problem))

    def work_seconds(self, forecast: Forecast, allowance: Allowance) -> float:
        problem, rates, need = self.problem, forecast.rates, self.need(forecast.budget.costs)
        n_scores = problem.n_concepts * problem.n_points * (problem.n_classes - 1)
        scoring = n_scores * (2 * problem.n_features + SCORE_FLOPS) * rates.flop
        rereading = (
            self.n_rows / self.blocks.batch * forecast.uncached_share(need, allowance) * need.cacheable * rates.disk
        )
        return scoring + rereading + forecast.codec_seconds + (model_seconds(forecast) if self.uses_model else 0)

    def job(self, store: Store, model: "Model | None", allowance: Allowance) -> "LabelBands":
        return LabelBands(store, model if self.uses_model else None, allowance)


def scattered(length: int, count: int) -> np.ndarray:
    """Return about `count` ascending positions that cover `range(length)` evenly, with no period."""
    if length <= count:
        return np.arange(length)
    return np.unique((np.arange(count) * GOLDEN % 1 * length).astype(np.int64))


def centre_of(points: np.ndarray) -> np.ndarray:
    """Return a float32 point inside the cloud of (n, D) points. Far from the origin, scores would cancel badly.

    It is a median, so that a huge cell cannot drag it away. Each coordinate is a value of its column, rounded to a
    power of two near the column's spread. Subtracting it is then exact for integers, whose ties must stay ties, and a
    column around 0 is left alone.
    """
    middle = (len(points) - 1) // 2
    columns = np.ascontiguousarray(points.T, float)
    median = np.partition(columns, middle)[:, middle]
    spread = np.partition(abs(columns - median[:, None]), middle)[:, middle]
    step = np.ldexp(0.5, np.frexp(spread)[1])
    rounded = np.where(spread > 0, np.rint(median / step) * step, median)
    return np.clip(rounded, -FLOAT32_MAX, FLOAT32_MAX).astype(np.float32)


def _repeats(weights: np.ndarray, bias: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find the concepts and outputs that copy an earlier output, with which they tie at every point."""
    rows = np.flatnonzero((np.diff(np.sort(bias)) == 0).any(axis=1))
    sums = (weights[rows] + np.float32(0)).view(np.uint32).sum(axis=2)  # of the bits, so that no order matters
    order = np.lexsort((sums, bias[rows]))
    at, place = np.nonzero(np.diff(np.take_along_axis(sums, order, 1)) == 0)
    rows, earlier, later = rows[at], order[at, place], order[at, place + 1]
    same = (bias[rows, earlier] == bias[rows, later]) & (weights[rows, earlier] == weights[rows, later]).all(axis=1)
    return rows[same], later[same]


def relative_to_first_output(
    weights: np.ndarray, bias: np.ndarray, centre: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the same classifiers, as slopes and offsets for `Backend.label` on points less `centre`.

    An argmax ignores what all outputs share, so output 0 needs no slope, which saves 1/U of the work. Offsets
    are taken from the largest instead: output 0 may be masked with a bias of -1e9. A copy of an earlier output is
    masked here, because BLAS rounds equal rows differently, and would let it win some of the ties.
    """
    offsets = with_rival(bias + np.einsum("bud,d->bu", weights, centre, dtype=float))
    offsets[_repeats(weights, bias)] = -np.inf
    slopes = weights if weights.shape[1] == 1 else weights[:, 1:] - weights[:, :1]
    return slopes, np.maximum(offsets - offsets.max(axis=1, keepdims=True), -FLOAT32_MAX).astype(np.float32)


def _are_constant(labels: np.ndarray) -> np.ndarray:
    """Say which rows give every point one class. A few scattered columns rule out nearly all of them."""
    constant = (labels[:, scattered(labels.shape[1], 64)] == labels[:, :1]).all(axis=1)
    for row in np.flatnonzero(constant):
        constant[row] = labels[row].min() == labels[row].max()
    return constant


class LabelBands(ModelJob):
    """Labels stored concepts or, given a model, concepts that are made and dropped."""

    def __call__(self, block: int) -> np.ndarray:
        """Label one band. Return the band's record of checks, which is all zeros if the band was finished already."""
        store = self.store
        band = store.stages["labels"].rows(block)
        checks = np.zeros((band.stop - band.start, CHECK_COLUMNS), np.uint16)
        if store.is_finished("labels", block):
            return checks
        with store.block("labels", block):
            batches, predictions = [], []
            for part in spans(len(checks), store.manifest.blocks.batch):
                rows = slice(band.start + part.start, band.start + part.stop)
                weights, bias, predicted = self._concepts(rows)
                predictions.append(predicted)
                slopes, offsets = relative_to_first_output(weights, bias, self._centre)
                labels = self.backend.label(slopes, offsets, self._evaluation_points())
                batches.append(labels)
                checks[part, :CONSTANT] = self._check(weights, bias, predicted, labels, rows)
                checks[part, CONSTANT] = _are_constant(labels)
            store.array("labels").write(batches[0] if len(batches) == 1 else np.concatenate(batches), band)
            if self.model is not None:
                store.array("predictions").write(np.concatenate(predictions), band)
            if store.manifest.has.label_checks:
                store.array("label_checks").write(checks, band)
        return checks

    def _concepts(self, rows: slice) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the concepts' weights and bias, and the predictions, which are empty if the run has no model."""
        if self.model is not None:
            return self.concepts(rows)
        store = self.store
        predicted = store.array("predictions").read(rows) if store.manifest.problem.kind == "model" else np.empty(0)
        return store.array("concepts/weights").read(rows), store.array("concepts/bias").read(rows), predicted

    def _read_points(self, rows: slice | np.ndarray, prefix: str = "") -> np.ndarray:
        name = "points" if self.store.manifest.problem.layer is None else "features"
        points = self.store.array(prefix + name).read(rows)
        return points.reshape(len(points), -1)

    def _read_columns(self, columns: slice | np.ndarray) -> np.ndarray:
        """Read the evaluation points of some columns of the label matrix."""
        if self.store.manifest.problem.has_eval_data:
            return self._read_points(columns, EVAL)
        return self._read_points(self._chosen[columns])

    @functools.cached_property
    def _chosen(self) -> np.ndarray:
        """The rows whose points are evaluation points too."""
        separate = self.store.manifest.problem.has_eval_data
        return np.empty(0, np.int64) if separate else self.store.array("eval_indices").read()

    @functools.cached_property
    def _guard(self) -> Guard:
        columns = scattered(self.store.manifest.problem.n_points, self.store.manifest.blocks.points)
        one_in = ONE_IN if self.allowance.device == "cpu" else ONE_IN_ON_A_GPU
        return Guard(columns, self._read_columns(columns), one_in)

    @functools.cached_property
    def _centre(self) -> np.ndarray:
        sample = self._guard.points
        return centre_of(sample[scattered(len(sample), CENTRE_POINTS)])

    def _evaluation_points(self) -> Iterator[Block]:
        for part in spans(self.store.manifest.problem.n_points, self.store.manifest.blocks.points):
            yield self.cached(part.start, functools.partial(self._load_points, part))

    def _load_points(self, part: slice) -> Block:
        return self.backend.pack_points(self._read_columns(part) - self._centre)

    def _check(
        self, weights: np.ndarray, bias: np.ndarray, predicted: np.ndarray, labels: np.ndarray, rows: slice
    ) -> np.ndarray:
        checks = self._guard.compare(weights, bias, labels, seed=rows.start)
        if self.store.manifest.problem.kind == "model":
            # A tangent touches the network at its own point, so H[i, i] is the prediction, near-ties aside.
            columns = np.arange(*np.searchsorted(self._chosen, [rows.start, rows.stop]))
            labelled, evaluated = predicted.copy(), self._chosen[columns] - rows.start
            labelled[evaluated] = labels[evaluated, columns]
            checks[:, LOST] = self._guard.lost(weights, bias, self._read_points(rows), predicted, labelled)
        return checks
