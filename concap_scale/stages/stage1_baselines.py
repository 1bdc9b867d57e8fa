"""The cheap measures that capacity is judged against: the margin, the loss, two norms and the sharpness.

Stage 1 keeps each point's logits and the norm of its Jacobian, and the norm of the weights is in the manifest. Only
the sharpness runs the model again, so it is a stage of its own.
"""

import math
from dataclasses import replace
from operator import methodcaller
from typing import TYPE_CHECKING

import numpy as np

from concap_scale.data.targets import has_class
from concap_scale.kernels import Costs
from concap_scale.stages.costs import Forecast, Need
from concap_scale.stages.jobs import Allowance
from concap_scale.stages.stage import Stage, Store
from concap_scale.stages.stage1_guard import with_rival
from concap_scale.stages.stage1_tangents import ModelJob, point_chunk_bytes, with_model
from concap_scale.store.arrays import ArraySpec
from concap_scale.store.manifest import Problem, spans

if TYPE_CHECKING:
    from concap_scale.models import Model

BASELINES = ("inverse_margin", "loss", "log_weight_norm", "jacobian_norm", "sharpness")
MARGIN_PERCENTILE = 10
NOISE = 0.05  # the standard deviation of each weight's noise, as a share of that weight
DRAWS, POINTS_PER_DRAW = 16, 32
SECONDS_PER_NOISY_BYTE = 3e-9
LOGITS_AT_ONCE = 1 << 22


def without_signs(problem: Problem, targets: np.ndarray) -> np.ndarray:
    """Turn the targets -1 and 1 of a single output into 0 and 1. Elsewhere, -1 marks a point without a class."""
    are_signs = problem.n_outputs == 1 and problem.outputs is None and (abs(targets) == 1).all()
    return targets.clip(0) if are_signs else targets


def label_targets(problem: Problem, targets: np.ndarray) -> np.ndarray:
    """Return each target as the label that a concept would give it, or -1 if it has none among the measured outputs."""
    if problem.outputs is None:
        labels = without_signs(problem, targets)
        return np.where((labels >= 0) & (labels < problem.n_classes), labels, -1)
    if len(problem.outputs) == 1:
        return np.where(has_class(targets), targets == problem.outputs[0], -1)
    return np.where(np.isin(targets, problem.outputs), np.searchsorted(problem.outputs, targets), -1)


def find_leads_and_losses(logits: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each point's own logit less the highest other, and its cross-entropy in nats."""
    others, rows = with_rival(logits).astype(float), np.arange(len(labels))
    own = others[rows, labels]
    others[rows, labels] = -np.inf
    highest = others.max(axis=1)
    leads = own - highest
    # The loss is log(1 + the odds against the own class). In this form a tiny one keeps its digits.
    return leads, np.logaddexp(0, np.log(np.exp(others - highest[:, None]).sum(axis=1)) - leads)


def choose_noisy_points(labels: np.ndarray, draw: int) -> np.ndarray:
    """Return the ascending rows on which one draw of the noise is judged. They are the same for every network."""
    order = np.random.default_rng(0).permutation(np.flatnonzero(labels >= 0))
    return np.sort(order[: DRAWS * POINTS_PER_DRAW][draw::DRAWS])


class Sharpness(Stage):
    """For each draw of noise on the weights, the rise in the summed loss of a few points, and their number."""

    name = "sharpness"
    reads = ("points", "targets")
    uses_model = True
    n_rows = DRAWS
    block_rows = 4

    def arrays(self) -> dict[str, ArraySpec]:
        return {self.name: ArraySpec((DRAWS, 2), "float64", (self.block_rows,))}

    def need(self, costs: Costs) -> Need:
        problem = self.problem
        points = point_chunk_bytes(problem, replace(self.blocks, points=POINTS_PER_DRAW))
        noisy_weights = 2 * problem.parameter_bytes  # They are held beside the noise of the largest.
        need = Need(noisy_weights + points + 32 * problem.n_concepts, device_shared=noisy_weights)
        return with_model(need, problem, self.blocks, costs)

    def work_seconds(self, forecast: Forecast, allowance: Allowance) -> float:
        passes = 2 * min(self.problem.n_concepts, DRAWS * POINTS_PER_DRAW)
        return passes * forecast.rates.forward + DRAWS * self.problem.parameter_bytes * SECONDS_PER_NOISY_BYTE

    def job(self, store: Store, model: "Model | None", allowance: Allowance) -> "DrawNoise":
        return DrawNoise(store, model, allowance)


class DrawNoise(ModelJob):
    def __call__(self, block: int) -> None:
        self.store.write_block("sharpness", block, self._measure_draws)

    def _measure_draws(self, draws: slice) -> list[np.ndarray]:
        labels = label_targets(self.store.manifest.problem, self.store.array("targets").read())
        return [np.array([self._measure_rise(labels, draw) for draw in range(draws.start, draws.stop)], float)]

    def _measure_rise(self, labels: np.ndarray, draw: int) -> tuple[float, int]:
        """Add a draw of noise and then subtract it. The mean of the two has no first-order term to blur it."""
        rows = choose_noisy_points(labels, draw)
        if not len(rows):
            return 0.0, 0
        points, batch = self.store.model_rows(rows), self.store.manifest.blocks.model
        logits = [self.store.array("logits").read(rows)]
        logits += self.compute(methodcaller("forward_with_noise", points, NOISE, draw, batch))
        with np.errstate(invalid="ignore"):  # The noise may drive a model out of its domain.
            plain, added, subtracted = (find_leads_and_losses(one, labels[rows])[1].sum() for one in logits)
            return (added + subtracted) / 2 - plain, len(rows)


def _measure_fit(store: Store) -> dict[str, float]:
    """Return the loss and the inverse margin of the points that have a target. A margin must be positive for that."""
    labels, logits = label_targets(store.manifest.problem, store.array("targets").read()), store.array("logits")
    known = np.flatnonzero(labels >= 0)
    if not len(known):
        return {}
    parts = [known[some] for some in spans(len(known), max(1, LOGITS_AT_ONCE // logits.shape[1]))]
    leads, losses = np.hstack([find_leads_and_losses(logits.read(rows), labels[rows]) for rows in parts])
    margin = np.percentile(leads, MARGIN_PERCENTILE)
    return {"loss": losses.mean(), "inverse_margin": 1 / margin if margin > 0 else math.nan}


def read_baselines(store: Store) -> dict[str, float | None]:
    """Return every baseline by name, with None for one that is undefined or that the run lacks."""
    manifest, found = store.manifest, {}
    norms, rises = store.read_finished("jacobian_norms"), store.read_finished("sharpness")
    if norms is not None:
        found = {"jacobian_norm": norms.mean(dtype=float), "log_weight_norm": manifest.log_weight_norm}
        found |= _measure_fit(store) if manifest.problem.has_targets else {}
    if rises is not None and rises[:, 1].any():
        found["sharpness"] = rises[:, 0].sum() / rises[:, 1].sum()
    values = np.array([found.get(name) for name in BASELINES], float)
    return {name: float(value) if np.isfinite(value) else None for name, value in zip(BASELINES, values, strict=True)}
