"""Everything in a finished run that casts doubt on its value, as sentences."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from concap_scale.errors import Doubt
from concap_scale.inputs.class_checks import faults_of_numbers
from concap_scale.options import Request
from concap_scale.runs.accuracy import doubts_of_targets, doubts_of_test
from concap_scale.runs.context import FEWEST_POINTS
from concap_scale.spectrum.quadrature import entropy_terms
from concap_scale.stages import stage1_guard as guard
from concap_scale.stages.stage1_labels import CONSTANT
from concap_scale.store import Problem, RunStore
from concap_scale.store.layout import CHECK_COLUMNS

MOSTLY = 0.9
NEAR_CEILING = 1.0  # bits: at least half as many effective concepts as concepts
NEAR_ATTAINABLE = 0.75  # bits; wholly random concepts of two classes come within about 0.5
NEAR_IDENTITY = 0.5  # bits below the ceiling, for an RBF kernel
NEAR_CONSTANT = 0.25  # bits; a bandwidth of five median distances gives about this
NEAR_PREDICTIONS = 0.25  # bits, and that share of the predictions' entropy where it is below one bit


def label_checks(store: RunStore) -> np.ndarray | None:
    """The guard's record for every concept, if the run has one."""
    has_them = "label_checks" in store.layout.stages.get("labels", ()) and not store.missing("labels")
    return store.array("label_checks").read() if has_them else None


def faults_of_labels(store: RunStore, request: Request) -> list[Doubt]:
    """Return what the guard has found against the labels. These faults show only once stage 1 is done."""
    checks = label_checks(store)
    if checks is None:
        return []
    return guard.faults(checks, store.array("indices").read(), store.manifest.problem.n_concepts, request.tol)


def predictions_of(store: RunStore) -> np.ndarray | None:
    """The model's class at each point, in its own numbers, if the run has them all."""
    problem = store.manifest.problem
    if problem.kind != "model" or store.missing("concepts" if problem.keep_concepts else "labels"):
        return None
    return problem.model_classes(store.array("predictions").read())


def entropy_of(predictions: np.ndarray) -> float:
    """The entropy of the predicted classes, in bits."""
    _, counts = np.unique(predictions, return_counts=True)
    return float(entropy_terms(counts / len(predictions)).sum())


def attainable_bits(problem: Problem) -> float | None:
    """The most that a model with U classes can show: concepts agree on 1 / U of the points, or more, on average."""
    if not problem.n_outputs or problem.n_concepts < problem.n_classes:
        return None
    top = 1 / problem.n_classes  # the least that the largest eigenvalue can be; the others are then equal
    return float(entropy_terms(np.array([top, 1 - top])).sum() + (1 - top) * math.log2(problem.n_concepts - 1))


def doubts_of(store: RunStore, request: Request, bits: float) -> Iterator[Doubt]:
    problem = store.manifest.problem
    yield from store.manifest.doubts
    yield from faults_of_labels(store, request)
    checks, predictions = label_checks(store), predictions_of(store)
    if predictions is not None and problem.has_targets:
        targets = store.array("targets").read()
        if not store.manifest.is_strict and problem.outputs is None:  # Such a run stored no faults of its targets.
            known = {doubt.code for doubt in store.manifest.doubts}
            yield from (fault for fault in faults_of_numbers(targets, problem.n_outputs) if fault.code not in known)
        yield from doubts_of_targets(problem, predictions, targets)
    if store.manifest.held_out is not None:
        yield from doubts_of_test(problem, store.manifest.held_out)
    if min(problem.n_concepts, problem.n_points) < FEWEST_POINTS:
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


def keep_unstored_checks(store: RunStore, bands: Sequence[tuple[int, np.ndarray]], request: Request) -> None:
    """A run of format 1 has no array for the guard's record, so only what the record says is kept."""
    n_concepts = store.manifest.problem.n_concepts
    checks = np.zeros((n_concepts, CHECK_COLUMNS), np.uint16)
    for block, found in bands:
        checks[store.layout.rows("labels", block)] = found
    store.add_doubts(guard.faults(checks, store.array("indices").read(), n_concepts, request.tol))
