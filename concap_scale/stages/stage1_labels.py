"""Stage 1, second half: the label matrix H, which holds the class that each concept gives each evaluation point."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from concap_scale.kernels import Array, Block, Costs, costs_of, label_bits, label_dtype
from concap_scale.kernels.workspace import MAX_ROOM
from concap_scale.stages.costs import SCORE_FLOPS, Forecast, Need, is_light_model
from concap_scale.stages.jobs import Allowance
from concap_scale.stages.stage import Stage, Store
from concap_scale.stages.stage1_guard import EFFORT, LOST, Definition, Guard, score_in_float64, with_rival
from concap_scale.stages.stage1_in_place import TangentsInPlace
from concap_scale.stages.stage1_tangents import (
    FLOAT32_MAX,
    Concepts,
    ModelJob,
    batch_bytes,
    describe_points,
    join,
    logit_bytes,
    model_seconds,
    offsets_of,
    part_of,
    point_arrays,
    point_chunk_bytes,
    slope_bytes,
    with_model,
)
from concap_scale.store.arrays import ArraySpec
from concap_scale.store.layout import EVAL, StageLayout, blocks_over
from concap_scale.store.manifest import Problem, spans, spans_of

if TYPE_CHECKING:
    from concap_scale.models import Model, Rows

CONSTANT = LOST + 1  # the last column of a record of checks, after the guard's own
CHECK_COLUMNS = CONSTANT + 1
LEADER_BYTES = 10  # for each label that is made in place: its best score, its class, and that as it is stored
CENTRE_POINTS = 255  # enough for a median
GOLDEN = (5**0.5 - 1) / 2


def packed_label_bytes(problem: Problem) -> int:
    """Return the size of the labels with only the bits that they use, which is about what they take on disk."""
    return problem.n_concepts * problem.n_points * label_bits(problem.n_classes) // 8


class Labels(Stage):
    """The labels, a band of concepts at a time, with the guard's checks of them."""

    name = "labels"
    reads = ("points", "eval_points", "features", "eval_features", "concepts")
    sized_by = ("band", "batch", "model")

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
            arrays |= point_arrays(self.problem, blocks.band if self.manifest.has.sealed_shards else blocks.batch)
        if self.problem.has_tangents and self.manifest.has.label_checks:
            arrays["label_checks"] = ArraySpec((n, CHECK_COLUMNS), "uint16", (blocks.band,))
        return arrays

    def blocks_made_from(self, earlier: StageLayout, blocks: set[int]) -> set[int]:
        if isinstance(earlier, Concepts):
            return blocks_over(map(earlier.rows, blocks), self.block_rows)
        return super().blocks_made_from(earlier, blocks)

    def outdates_spectra(self, finished: set[int]) -> bool:
        return True  # A band that has only lost its marker may also come out otherwise, at a near-tie.

    def _is_in_place(self, costs: Costs) -> bool:
        """Say whether tangents are labelled where they are made. A run's blocks may have been sized for the host."""
        has_room = self.blocks.model == 1 or self._leader_bytes <= MAX_ROOM
        return self.uses_model and costs.labels_in_place and has_room

    @property
    def _leader_bytes(self) -> int:
        return LEADER_BYTES * self.blocks.model * self.problem.n_points

    def need(self, costs: Costs) -> Need:
        problem, blocks, band = self.problem, self.blocks, self.band_bytes
        n, m, points = problem.n_concepts, problem.n_points, point_chunk_bytes(problem, blocks)
        of_batch = 2 * min(n, blocks.batch) * m * label_dtype(problem.n_classes).itemsize
        # The labels of the batches are held beside the band that they are joined into.
        per_task = band + max(band, of_batch) + 3 * points
        per_task += costs.labelling_bytes(min(n, blocks.points), problem.n_outputs)
        if self._is_in_place(costs):
            per_task += 0 if costs.device_bytes else self._leader_bytes
            on_device = slope_bytes(problem, blocks) + self._leader_bytes
        else:
            per_task += 3 * batch_bytes(problem, blocks)
            on_device = min(MAX_ROOM, batch_bytes(problem, blocks)) + min(MAX_ROOM, of_batch)
        # The evaluation points are kept in float32, and on a CPU in 8 bits too.
        cacheable = (4 if costs.device_bytes else 5) * m * problem.n_features
        need = Need(per_task, cacheable=cacheable, disk=packed_label_bytes(problem), device_per_task=on_device + points)
        if not self.uses_model:
            return need
        per_task += 2 * logit_bytes(problem, min(n, blocks.band))
        need = replace(need, per_task=per_task, disk=need.disk + logit_bytes(problem, n))
        return with_model(need, problem, blocks, costs)

    def work_seconds(self, forecast: Forecast, allowance: Allowance) -> float:
        problem, blocks, rates, costs = self.problem, self.blocks, forecast.rates, forecast.budget.costs
        n, m, need = problem.n_concepts, problem.n_points, self.need(costs)
        scoring = n * m * (problem.n_classes - 1) * (2 * problem.n_features + SCORE_FLOPS) * rates.flop
        sweeps = n / blocks.batch
        if self._is_in_place(costs):
            sweeps = n / blocks.model * math.ceil(problem.n_outputs / blocks.outputs)
        # A sample of the points is read with all the chunks that it lies in.
        reading = need.cacheable * (1 if problem.has_eval_data else min(n / m, blocks.points)) * rates.disk
        each_sweep = forecast.uncached_share(need, allowance) * reading
        each_sweep += forecast.traffic_seconds(need, allowance, math.ceil(m / blocks.points))
        tangents = model_seconds(forecast) if self.uses_model else 0
        return scoring + sweeps * each_sweep + forecast.codec_seconds + tangents

    def job(self, store: Store, model: "Model | None", allowance: Allowance) -> "LabelBands":
        may_lack_torch_on_gpu = model is not None and model.needs_cpu and is_light_model(self.problem)
        if self._is_in_place(costs_of(allowance.device, allowance.kernels)) and not may_lack_torch_on_gpu:
            return LabelInPlace(store, model, replace(allowance, kernels="torch"))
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


def score_at(weights: np.ndarray, bias: np.ndarray, point: np.ndarray) -> np.ndarray:
    """Return the (B, classes) float64 scores of some concepts at one point."""
    return with_rival(bias + np.einsum("bud,d->bu", weights, point, dtype=float))


def relative_to_first_output(
    weights: np.ndarray, bias: np.ndarray, at_centre: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the same classifiers, as slopes and offsets for `Backend.label` on points less a centre.

    An argmax ignores what all outputs share, so output 0 needs no slope, which saves 1/U of the work. A copy of an
    earlier output is masked here, because BLAS rounds equal rows differently, and would let it win some of the ties.
    """
    offsets = at_centre.copy()
    offsets[_repeats(weights, bias)] = -np.inf
    slopes = weights if weights.shape[1] == 1 else weights[:, 1:] - weights[:, :1]
    return slopes, offsets_of(offsets)


def _are_constant(labels: np.ndarray) -> np.ndarray:
    """Say which rows give every point one class. A few scattered columns rule out nearly all of them."""
    constant = (labels[:, scattered(labels.shape[1], 64)] == labels[:, :1]).all(axis=1)
    for row in np.flatnonzero(constant):
        constant[row] = labels[row].min() == labels[row].max()
    return constant


class Batch(NamedTuple):
    """The labels of some concepts, with what the guard needs to check them."""

    labels: np.ndarray
    at_points: dict[str, np.ndarray]  # the `point_arrays`, of which stored concepts have at most the predictions
    at_centre: np.ndarray
    climb: np.ndarray
    definition: Definition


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
            labels, at_points = [], []
            for rows, label in self._cut(band):
                batch, part = label(), slice(rows.start - band.start, rows.stop - band.start)
                labels.append(batch.labels)
                at_points.append(batch.at_points)
                checks[part, :CONSTANT] = self._check(batch, rows)
                checks[part, CONSTANT] = _are_constant(batch.labels)
                del batch  # It holds the slopes.
            store.array("labels").write(join(labels), band)
            for name in at_points[0].keys() & store.stages["labels"].arrays().keys():
                store.array(name).write(join([found[name] for found in at_points]), band)
            if store.manifest.has.label_checks:
                store.array("label_checks").write(checks, band)
        return checks

    def _cut(self, band: slice) -> Iterator[tuple[slice, Callable[[], Batch]]]:
        """Yield the rows of each batch of a band, with the call that labels them."""
        for rows in spans_of(band, self.store.manifest.blocks.batch):
            yield rows, functools.partial(self._label, rows)

    def _label(self, rows: slice) -> Batch:
        weights, bias, at_points = self._concepts(rows)
        at_centre = score_at(weights, bias, self._centre)
        labels = self.backend.label(*relative_to_first_output(weights, bias, at_centre), self._evaluation_points())
        with np.errstate(over="ignore", invalid="ignore"):
            climb = with_rival((weights @ (self._read_points(rows) - self._centre)[:, :, None])[:, :, 0])

        def definition(chosen: np.ndarray, points: np.ndarray) -> np.ndarray:
            return with_rival(score_in_float64(weights[chosen], bias[chosen], points))

        return Batch(labels, at_points, at_centre, climb, definition)

    def _concepts(self, rows: slice) -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]:
        if self.model is not None:
            return self.concepts(rows)
        store, at_points = self.store, {}
        if store.manifest.problem.kind == "model":
            at_points["predictions"] = store.array("predictions").read(rows)
        return store.array("concepts/weights").read(rows), store.array("concepts/bias").read(rows), at_points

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
        labels = self.store.array("labels")
        columns = scattered(labels.shape[1], self.store.manifest.blocks.points)
        shape = labels.shape[0], labels.shape[1]
        return Guard(columns, self._read_columns(columns), shape, EFFORT[self.allowance.device])

    @functools.cached_property
    def _centre(self) -> np.ndarray:
        sample = self._guard.points
        return centre_of(sample[scattered(len(sample), CENTRE_POINTS)])

    def _evaluation_points(self) -> Iterator[Block]:
        for part in spans(self.store.manifest.problem.n_points, self.store.manifest.blocks.points):
            yield self.cached(part.start, functools.partial(self._load_points, part))

    def _load_points(self, part: slice) -> Block:
        return self.backend.pack_points(self._read_columns(part) - self._centre)

    def _check(self, batch: Batch, rows: slice) -> np.ndarray:
        checks = self._guard.compare(rows, batch.labels, batch.definition)
        if self.store.manifest.problem.kind == "model":
            # A tangent touches the network at its own point, so H[i, i] is the prediction, near-ties aside.
            columns = np.arange(*np.searchsorted(self._chosen, [rows.start, rows.stop]))
            predicted = batch.at_points["predictions"]
            labelled, evaluated = predicted.copy(), self._chosen[columns] - rows.start
            labelled[evaluated] = batch.labels[evaluated, columns]
            checks[:, LOST] = self._guard.lost(batch.at_centre, batch.climb, predicted, labelled, batch.definition)
        return checks


class LabelInPlace(LabelBands):
    """Labels tangents on the device that made them, by the torch backend. See `TangentsInPlace`."""

    def _cut(self, band: slice) -> Iterator[tuple[slice, Callable[[], Batch]]]:
        blocks = self.store.manifest.blocks
        for read in spans_of(band, max(blocks.points, blocks.model)):  # A chunk may hold the points of many batches.
            points = self.store.model_rows(read)
            for rows in spans_of(read, blocks.model):
                own = part_of(points, slice(rows.start - read.start, rows.stop - read.start))
                yield rows, functools.partial(self._label_in_place, rows, own)

    @functools.cached_property
    def _centre_on_device(self) -> Array:
        return self.backend.put(self._centre)

    def _label_in_place(self, rows: slice, points: "Rows") -> Batch:
        tangents = TangentsInPlace(self, rows, points)
        labels, climb, norms = tangents.label(self._centre_on_device, self._evaluation_points)
        at_centre = with_rival(tangents.logits).astype(float) - climb
        return Batch(labels, describe_points(tangents.logits, norms), at_centre, climb, tangents.definition)
