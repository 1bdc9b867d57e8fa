"""The model's accuracy on the data and on the test data, and the doubts that it raises."""

from collections.abc import Iterator

import numpy as np

from concap_scale.data.targets import UNLABELLED, has_class
from concap_scale.errors import Doubt, InputError
from concap_scale.inputs.held_out import TestData
from concap_scale.store import Problem
from concap_scale.store.manifest import HeldOut

ABOVE_CHANCE = 0.15  # of the way from chance to perfect: below this, an accuracy suggests a mistake


def without_signs(problem: Problem, targets: np.ndarray) -> np.ndarray:
    """The two sides of a single output may be written -1 and 1. Elsewhere, -1 marks a point without a class."""
    are_signs = problem.n_outputs == 1 and problem.outputs is None and (abs(targets) == 1).all()
    return targets.clip(0) if are_signs else targets


def judged(problem: Problem, predictions: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The predictions and targets that accuracy is taken over: those whose target is among the measured outputs."""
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
    hits = np.equal(*judged(problem, predictions, targets))
    return float(hits.mean()) if hits.size else None


def _chance(predictions: np.ndarray, targets: np.ndarray) -> float | None:
    """The accuracy of these predictions in a random order, or None for targets of one class, which show nothing."""
    if len(np.unique(targets)) < 2:
        return None
    return float(sum((targets == c).mean() * (predictions == c).mean() for c in np.unique(predictions)))


def _is_near(chance: float | None, accuracy: float) -> bool:
    return chance is not None and accuracy - chance < ABOVE_CHANCE * (1 - chance)


def scored(problem: Problem, predictions: np.ndarray, test_data: TestData) -> HeldOut:
    predictions, targets = judged(problem, predictions, test_data.targets)
    if not len(targets):
        raise InputError("No target of the test data is among --outputs. Give them in the model's class numbers.")
    accuracy, chance = float((predictions == targets).mean()), _chance(predictions, targets)
    return HeldOut(test_data.fingerprint, len(targets), accuracy, chance)


def doubts_of_test(problem: Problem, test: HeldOut) -> Iterator[Doubt]:
    if test.n_beyond:
        yield Doubt(
            "class_numbers",
            f"{test.n_beyond:,} of the {test.n_points:,} test targets are above {problem.n_classes - 1}, the model's "
            "last class, and count as errors. Give them in the model's class numbers.",
        )
    if test.other_depth:
        yield Doubt(
            "ranges_differ",
            "Only one of the data and the test data is stored as bytes, yet both get the same --scale. Check that "
            "their values have the same range, or the gap is wrong.",
        )
    if _is_near(test.chance, test.accuracy):
        yield Doubt(
            "chance_accuracy",
            f"The test accuracy is {test.accuracy:.1%}, and chance is {test.chance:.1%}. Unless the model has only "
            "memorised, check that the test data is prepared, and its classes numbered, as the data's are.",
        )


def doubts_of_targets(problem: Problem, predictions: np.ndarray, targets: np.ndarray) -> Iterator[Doubt]:
    predictions, targets = judged(problem, predictions, targets)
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
