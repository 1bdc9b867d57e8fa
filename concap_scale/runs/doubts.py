"""Judges a finished run: its accuracy, and everything that casts doubt on its value."""

import math
from collections.abc import Iterator

import numpy as np

from concap_scale.data.targets import UNLABELLED, has_class
from concap_scale.errors import Doubt, InputError
from concap_scale.inputs.checks import faults_of_numbers
from concap_scale.inputs.points import TestData
from concap_scale.remarks import require_accepted
from concap_scale.spectrum.quadrature import entropy_terms
from concap_scale.stages.stage1_baselines import without_signs
from concap_scale.stages.stage1_guard import faults_of_checks
from concap_scale.stages.stage1_labels import CHECK_COLUMNS, CONSTANT
from concap_scale.stages.stage3_solves import FEWEST_FOR_CONTEXT
from concap_scale.store.manifest import HeldOut, Problem
from concap_scale.store.run import RunStore

ABOVE_CHANCE = 0.15  # of the way from chance to perfect: below this, an accuracy suggests a mistake
MOSTLY = 0.9
NEAR_CEILING = 1.0  # bits: at least half as many effective concepts as concepts
NEAR_ATTAINABLE = 0.75  # bits; wholly random concepts of two classes come within about 0.5
NEAR_IDENTITY = 0.5  # bits below the ceiling, for an RBF kernel
NEAR_CONSTANT = 0.25  # bits; a bandwidth of five median distances gives about this
NEAR_PREDICTIONS = 0.25  # bits, and that share of the predictions' entropy where it is below one bit


def _faults_of_labels(store: RunStore, checks: np.ndarray | None, tol: float) -> list[Doubt]:
    if checks is None:
        return []
    return faults_of_checks(checks, store.array("indices").read(), store.manifest.problem.n_concepts, tol)


def judge_labels(store: RunStore, new_checks: dict[int, np.ndarray], tol: float) -> None:
    """Refuse finished labels that have failed the guard's checks. The run of an earlier release only doubts them."""
    manifest = store.manifest
    if manifest.is_strict:
        require_accepted(_faults_of_labels(store, store.read_finished("label_checks"), tol), manifest.accepted)
    elif new_checks and not manifest.has.label_checks:
        checks = np.zeros((manifest.problem.n_concepts, CHECK_COLUMNS), np.uint16)
        for block, found in new_checks.items():
            checks[store.stages["labels"].rows(block)] = found
        store.extend(manifest.with_remarks(_faults_of_labels(store, checks, tol)))


def predictions_of(store: RunStore) -> np.ndarray | None:
    """Return the model's class at each point, in its own numbers, if the run has them all."""
    stored = store.read_finished("predictions")
    return None if stored is None else store.manifest.problem.model_classes(stored)


def entropy_of(predictions: np.ndarray) -> float:
    """Return the entropy of the predicted classes, in bits."""
    _, counts = np.unique(predictions, return_counts=True)
    return float(entropy_terms(counts / len(predictions)).sum())


def attainable_bits(problem: Problem) -> float | None:
    """Return the most that a model with U classes can show. On average, concepts agree on 1 / U of the points."""
    if not problem.n_outputs or problem.n_concepts < problem.n_classes:
        return None
    top = 1 / problem.n_classes  # the least that the largest eigenvalue can be; the others are then equal
    return float(entropy_terms(np.array([top, 1 - top])).sum() + (1 - top) * math.log2(problem.n_concepts - 1))


def doubts_of(
    store: RunStore, tol: float, bits: float, checks: np.ndarray | None, predictions: np.ndarray | None
) -> Iterator[Doubt]:
    """Yield all that casts doubt on a run whose capacity is `bits`."""
    problem, test = store.manifest.problem, store.manifest.held_out
    yield from store.manifest.doubts
    yield from _faults_of_labels(store, checks, tol)
    if predictions is not None and problem.has_targets:
        targets = store.array("targets").read()
        if not store.manifest.is_strict and problem.outputs is None:  # Such a run stored no faults of its targets.
            known = {doubt.code for doubt in store.manifest.doubts}
            yield from (fault for fault in faults_of_numbers(targets, problem.n_outputs) if fault.code not in known)
        yield from _doubts_of_targets(problem, predictions, targets)
    yield from store.manifest.on_test_data.doubts
    if test is not None and _is_near(test.chance, test.accuracy):
        yield Doubt(
            "chance_accuracy",
            f"The test accuracy is {test.accuracy:.1%}, and chance is {test.chance:.1%}. Unless the model has only "
            "memorised, check that the test data is prepared, and its classes numbered, as the data's are.",
        )
    if min(problem.n_concepts, problem.n_points) < FEWEST_FOR_CONTEXT:
        return
    ceiling, attainable = math.log2(problem.n_concepts), attainable_bits(problem)
    if problem.bandwidth is not None:
        yield from _of_bandwidth(problem.bandwidth, bits, ceiling)
    elif ceiling - bits <= NEAR_CEILING and problem.kind != "matrix":
        yield _near_ceiling(problem, bits, f"a possible {ceiling:.3f} bits")
    elif attainable is not None and attainable - bits <= NEAR_ATTAINABLE:
        yield _near_ceiling(problem, bits, f"the {attainable:.3f} bits that {problem.n_classes:,} classes allow")
    regression = (
        " A single output is judged by its sign, so the value for a regression model depends on its bias."
        if problem.n_outputs == 1
        else ""
    )
    if predictions is not None and (predictions == predictions[0]).all():
        yield Doubt(
            "one_class",
            f"The model gives every point the same class, {predictions[0]}, so the capacity describes no decision "
            f"that it makes on this data. Check the weights and the preprocessing.{regression}",
        )
    elif checks is not None and (share := checks[:, CONSTANT].mean()) >= MOSTLY:
        yield Doubt(
            "constant_concepts",
            f"{share:.0%} of the concepts are constant classifiers, which give every point one class. The capacity "
            f"is then only the entropy of the predictions. Look for saturated units or a step function.{regression}",
        )
    elif predictions is not None:
        reference = entropy_of(predictions)
        if abs(bits - reference) <= NEAR_PREDICTIONS * min(1, reference):
            yield Doubt(
                "near_predictions",
                f"The capacity is {bits:.2f} bits, and the predicted classes alone hold {reference:.2f}. The concepts "
                "add little to the predictions, so the value may say more of the class balance than of the network.",
            )


def _near_ceiling(problem: Problem, bits: float, limit: str) -> Doubt:
    return Doubt(
        "near_ceiling",
        f"The capacity is {bits:.3f} of {limit}. So near the ceiling, it says only that {problem.n_concepts:,} "
        "points are too few to tell how many concepts there are. Measure on more.",
    )


def _of_bandwidth(bandwidth: float, bits: float, ceiling: float) -> Iterator[Doubt]:
    if ceiling - bits <= NEAR_IDENTITY:
        yield Doubt(
            "kernel_near_identity",
            f"At a bandwidth of {bandwidth:.4g} the kernel is almost the identity, so the value, {bits:.3f} of a "
            f"possible {ceiling:.3f} bits, only counts the rows. Try a wider --bandwidth.",
        )
    elif bits <= NEAR_CONSTANT:
        yield Doubt(
            "kernel_near_constant",
            f"At a bandwidth of {bandwidth:.4g} the kernel is almost constant, so every row looks like every other. "
            "Try a narrower --bandwidth.",
        )


def _comparable(problem: Problem, predictions: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the predictions and the targets of the points whose target is among the measured outputs."""
    if problem.outputs is None:
        targets = without_signs(problem, targets)
        known = ~np.isin(targets, UNLABELLED)
        return predictions[known], targets[known]
    among = np.isin(targets, problem.outputs)
    if len(problem.outputs) == 1:  # one output tells its class from all the others
        known = has_class(targets)
        return predictions[known], np.where(among, targets, -1)[known]
    return predictions[among], targets[among]


def accuracy_of(problem: Problem, predictions: np.ndarray, targets: np.ndarray) -> float | None:
    hits = np.equal(*_comparable(problem, predictions, targets))
    return float(hits.mean()) if hits.size else None


def estimate_gap_error(problem: Problem, predictions: np.ndarray, targets: np.ndarray, test: HeldOut) -> float | None:
    """Return the standard error of the gap, which is the difference of two independent proportions."""
    hits = np.equal(*_comparable(problem, predictions, targets))
    if not hits.size:
        return None
    return math.sqrt(hits.var() / hits.size + test.accuracy * (1 - test.accuracy) / test.n_points)


def _chance(predictions: np.ndarray, targets: np.ndarray) -> float | None:
    """Return the accuracy of these predictions in a random order, or None if the targets are all one class."""
    if len(np.unique(targets)) < 2:
        return None
    return float(sum((targets == c).mean() * (predictions == c).mean() for c in np.unique(predictions)))


def _is_near(chance: float | None, accuracy: float) -> bool:
    return chance is not None and accuracy - chance < ABOVE_CHANCE * (1 - chance)


def score_test_data(problem: Problem, predictions: np.ndarray, test_data: TestData) -> HeldOut:
    predictions, targets = _comparable(problem, predictions, test_data.targets)
    if not len(targets):
        raise InputError("No target of the test data is among --outputs. Give them in the model's class numbers.")
    accuracy, chance = float((predictions == targets).mean()), _chance(predictions, targets)
    return HeldOut(test_data.fingerprint, len(targets), accuracy, chance)


def _doubts_of_targets(problem: Problem, predictions: np.ndarray, targets: np.ndarray) -> Iterator[Doubt]:
    predictions, targets = _comparable(problem, predictions, targets)
    if not len(targets):
        among = "among --outputs" if problem.outputs else "a class"
        yield Doubt(
            "no_targets",
            f"No target is {among}, so there is no accuracy. Give the targets in the model's class numbers.",
        )
        return
    accuracy, chance = (targets == predictions).mean(), _chance(predictions, targets)
    if _is_near(chance, accuracy):
        yield Doubt(
            "chance_accuracy",
            f"The model's accuracy on these targets is {accuracy:.1%}, and chance is {chance:.1%}. That usually "
            "means the wrong preprocessing (--scale, --shift, --mean, --std) or other class numbers.",
        )
