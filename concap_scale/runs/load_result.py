"""Puts the result of a run together from the answers of its solves and from its checks."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from concap_scale.errors import Doubt
from concap_scale.runs.control import ControlRecord
from concap_scale.runs.doubts import (
    accuracy_of,
    attainable_bits,
    doubts_of,
    entropy_of,
    estimate_gap_error,
    predictions_of,
)
from concap_scale.runs.result import ClassCapacity, Result
from concap_scale.settings import Request
from concap_scale.spectrum import Estimate
from concap_scale.spectrum.extrapolation import extrapolate
from concap_scale.stages import store_at
from concap_scale.stages.stage import Store
from concap_scale.stages.stage1_baselines import read_baselines
from concap_scale.stages.stage1_guard import share_differing
from concap_scale.stages.stage3_classes import class_views
from concap_scale.stages.stage3_records import RESULT, load_spectrum
from concap_scale.stages.stage3_solves import (
    HalfOfConcepts,
    LargeClass,
    Part,
    SamplingError,
    SmallClasses,
    Solve,
    SomePoints,
    stored_solves,
    why_no_context,
)
from concap_scale.store.manifest import Problem

NO_GAP = "There is no gap, because the data has no targets. Give them with --targets."
ONE_CONCEPT = 1e-6  # bits; below this, every concept gives the same labels


def _why_zero(problem: Problem) -> str:
    part = "network" if problem.layer is None else "network after this layer"
    return (
        f"Every concept gives the same labels, so the {part} is one linear classifier on these points, and that is 0 "
        "bits. To measure a linear head or probe, include the nonlinear layers before it."
    )


def _separation(whole: Estimate, classes: tuple[ClassCapacity, ...]) -> dict[str, Any]:
    """Return the fields on the classes. Their intervals are added, since their probes share a seed."""
    weights = [entry.size for entry in classes]
    bits, low, high = np.average([(entry.bits, *entry.interval) for entry in classes], 0, weights).tolist()
    found: dict[str, Any] = {"per_class": classes, "separation": bits, "separation_interval": (low, high)}
    if whole.interval[0] > 0 and not whole.interval[0] - high <= 0 <= whole.interval[1] - low:
        corners = [k / (k - s) for k in whole.interval for s in (low, high)]
        found |= {"complexity": whole.bits / (whole.bits - bits), "complexity_interval": (min(corners), max(corners))}
    return found


def _decision_rule(problem: Problem) -> str | None:
    if problem.n_outputs == 1:
        return "class 1 where the single output is above 0"
    return f"the largest of {problem.n_outputs:,} outputs" if problem.n_outputs else None


def _changes_of_quantity(problem: Problem) -> Iterator[str]:
    if problem.layer is not None:
        yield f"Concepts are tangents at layer {problem.layer!r}, not at the input: a different quantity."
    if problem.outputs is not None:
        note = f"Only {problem.n_outputs:,} of the model's outputs were measured: a different quantity."
        if problem.has_targets and problem.n_outputs > 1:
            note += " Accuracy is over the points whose target is among them."
        yield note
    if problem.has_eval_data:
        note = f"Concepts were judged on {problem.n_points:,} other points: a different quantity."
        if problem.has_targets:
            note += (
                " There is no separation, which judges a class on its own points. The accuracy is that on --data,"
                " not on those points: for theirs, give them as --test-data too."
            )
        yield note


def _of_a_sample(problem: Problem, whole: Estimate, parts: dict[str, Estimate], extrapolates: bool) -> dict[str, Any]:
    """Return the fields and notes of a run whose concepts were judged on some of their points."""
    note = f"Concepts were judged on {problem.n_points:,} of the points, which reads lower than on all."
    found: dict[str, Any] = {}
    if halves := [estimate.bits for name, estimate in parts.items() if name.startswith("half")]:
        found["half_points_bits"] = half = sum(halves) / len(halves)
        note += f" On half as many the capacity is {half:.4f} bits."
    if not extrapolates:
        return found | {"notes": [note, "A run of format 1 has no extrapolation to all the points. A new one would."]}
    beyond = extrapolate(whole, parts, problem.n_concepts, problem.n_points)
    return found | {
        "all_points_bits": beyond.bits,
        "all_points_interval": beyond.interval,
        "notes": [note, beyond.note],
    }


def _solved(store: Store, request: Request) -> list[Solve] | None:
    """Return the solves of a request, if the run has an answer to each."""
    if any(store.missing(stage) for stage in ("indices", "targets") if stage in store.stages):
        return None
    solves = stored_solves(store, request)
    return solves if all(store.spectrum(solve.key).document(RESULT) is not None for solve in solves) else None


def _per_class(store: Store, solves: list[Solve]) -> tuple[ClassCapacity, ...]:
    found: dict[int, Estimate | None] = {}
    for solve in solves:
        if isinstance(solve, SmallClasses):
            found |= solve.answers(store)
        elif isinstance(solve, LargeClass):
            found[solve.target] = solve.answer(store)
    names = store.manifest.class_names
    parts = ((target, view.shape[0], found[target]) for target, view in class_views(store).items())
    return tuple(ClassCapacity(c, size, part.bits, part.interval, names.get(c)) for c, size, part in parts if part)


def load_earlier_result(store: Store, request: Request) -> Result | None:
    """Return the result that a run had before it was given targets, for as long as their classes are unsolved."""
    manifest = replace(store.manifest, problem=replace(store.manifest.problem, has_targets=False))
    result = load_result(store_at(store.path, manifest), request)
    note = "The run was given targets that it has not measured yet. Resume it for that."
    return result and replace(result, notes=(note, *(text for text in result.notes if text != NO_GAP)))


def load_result(store: Store, request: Request) -> Result | None:
    """Return the answer to a request, or None unless all of its solves have been made."""
    manifest, problem, solves = store.manifest, store.manifest.problem, _solved(store, request)
    whole = load_spectrum(store.spectrum(solves[0].key), request) if solves else None
    if solves is None or whole is None:
        return None
    answers = [(solve, solve.answer(store)) for solve in solves if isinstance(solve, Part)]
    parts = [(solve, found) for solve, found in answers if found is not None]
    notes = list(_changes_of_quantity(problem))
    extras: dict[str, Any] = {}

    if problem.samples_its_points:
        of_points = {solve.name: found for solve, found in parts if isinstance(solve, SomePoints)}
        extras = _of_a_sample(problem, whole.entropy, of_points, manifest.has.extrapolation)
        notes += extras.pop("notes")
    notes += [*manifest.notes, *manifest.on_test_data.notes]
    if halves := [found.bits for solve, found in parts if isinstance(solve, HalfOfConcepts)]:
        extras["gain_per_doubling"] = whole.entropy.bits - sum(halves) / 2
    for solve in solves:
        if isinstance(solve, SamplingError) and (influence := solve.answer(store)):
            extras["sampling_error"] = influence.standard_error

    if per_class := _per_class(store, solves):
        extras |= _separation(whole.entropy, per_class)
    elif problem.has_targets and not problem.has_eval_data:
        notes.append("There is no separation, which needs every class to have an evaluation point.")
    predictions = predictions_of(store)
    if problem.has_targets and predictions is not None:
        targets = store.array("targets").read()
        extras["accuracy"] = accuracy_of(problem, predictions, targets)
        if manifest.held_out:
            extras["gap_error"] = estimate_gap_error(problem, predictions, targets, manifest.held_out)
    if problem.wants_sharpness and not problem.has_baselines:
        notes.append("There is no sharpness, since the release that made this run kept no baselines. A new run would.")
    if manifest.awaited_test:
        notes.append("The run was given test data that it has not measured yet. Resume it for that.")
    if manifest.held_out and not problem.has_targets:
        notes.append(NO_GAP)
    if problem.layer is not None and not manifest.is_strict:
        notes.append("The release that made this run did not check that all of the signal passes through its layer.")
    has_one_class = predictions is not None and not np.ptp(predictions)  # A doubt says so.
    if problem.n_outputs and problem.n_concepts > 1 and whole.entropy.bits < ONE_CONCEPT and not has_one_class:
        notes.append(_why_zero(problem))
    checks = store.read_finished("label_checks")
    doubts = tuple(doubts_of(store, request.tol, whole.entropy.bits, checks, predictions))
    if problem.kind != "embeddings":  # their rounding is our own, and the interval allows for it
        doubts += tuple(Doubt("rounded_matrix", text) for text in whole.notes)
    return Result(
        whole.entropy.bits,
        whole.entropy.interval,
        problem.n_concepts,
        problem.n_points,
        whole.solver,
        whole.entropy.converged
        and all(found.converged for solve, found in parts if not isinstance(solve, HalfOfConcepts)),
        whole.entropy.passes,
        whole,
        store.path,
        problem.layer,
        notes=(*dict.fromkeys(notes), *doubts),
        doubts=doubts,
        accepted=manifest.accepted,
        decision_rule=_decision_rule(problem),
        labels_differing=None if checks is None else share_differing(checks),
        outputs=problem.outputs,
        class_names=manifest.class_names,
        attainable_bits=attainable_bits(problem),
        kernel=problem.kernel,
        bandwidth=problem.bandwidth,
        sampling_error_reason=why_no_context(problem, request),
        prediction_bits=None if predictions is None else entropy_of(predictions),
        test_accuracy=manifest.held_out.accuracy if manifest.held_out else None,
        **ControlRecord(store).describe_peaks(),
        baselines=read_baselines(store),
        **extras,
    )
