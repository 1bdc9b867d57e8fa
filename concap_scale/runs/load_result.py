"""The answer of a run, put together from its stored spectra and checks."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from concap_scale.errors import Doubt
from concap_scale.options import Request
from concap_scale.runs.accuracy import accuracy_of
from concap_scale.runs.context import Context
from concap_scale.runs.doubts import attainable_bits, doubts_of, entropy_of, label_checks, predictions_of
from concap_scale.runs.result import ClassCapacity, Result
from concap_scale.runs.subsets import HALF, Subsets
from concap_scale.solving.answers import load_spectrum
from concap_scale.solving.classes import load_classes
from concap_scale.spectrum import Estimate
from concap_scale.spectrum.extrapolation import extrapolate
from concap_scale.stages.stage1_guard import share_differing
from concap_scale.store import Problem, RunStore

ONE_CONCEPT = 1e-6  # bits; below this, every concept gives the same labels


def _why_zero(problem: Problem) -> str:
    part = "network" if problem.layer is None else "network after this layer"
    return (
        f"Every concept gives the same labels, so the {part} is one linear classifier on these points, and that is 0 "
        "bits. To measure a linear head or probe, include the nonlinear layers before it."
    )


def _separation(whole: Estimate, classes: tuple[ClassCapacity, ...]) -> dict[str, Any]:
    """The classes' intervals are added, not combined in quadrature, since their probes share a seed."""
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
    """The fields and notes of a run whose concepts were judged on some of their points."""
    note = f"Concepts were judged on {problem.n_points:,} of the points, which reads lower than on all."
    found: dict[str, Any] = {}
    if halves := [estimate.bits for name, estimate in parts.items() if name.startswith(HALF)]:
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


def load_result(store: RunStore, request: Request) -> Result | None:
    """None unless every spectrum that the request calls for is there."""
    manifest, problem = store.manifest, store.manifest.problem
    whole = load_spectrum(store.spectrum(request.key(problem.n_concepts)), request)
    if whole is None or any(store.missing(stage) for stage in ("indices", "targets") if stage in store.layout.stages):
        return None
    subsets, context, parts = Subsets(store, request), Context(store, request), {}
    influence, halves_bits = context.influence(), context.halves_bits()
    if context.reason is None and (influence is None or halves_bits is None):
        return None
    if (classes := load_classes(store) if subsets.small_classes else {}) is None:
        return None
    for name, (matrix, own) in subsets.separate.items():
        if (found := load_spectrum(store.spectrum(matrix.key(own)), own)) is None:
            return None
        parts[name] = found.entropy

    extras = _of_a_sample(problem, whole.entropy, parts, manifest.format > 1) if problem.samples_its_points else {}
    notes = [*_changes_of_quantity(problem), *extras.pop("notes", []), *manifest.notes]
    per_class = []
    for target, view in subsets.classes.items():
        part = classes.get(target) or parts[f"class{target}"]
        class_name = manifest.class_names.get(target)
        per_class.append(ClassCapacity(target, view.shape[0], part.bits, part.interval, class_name))
    if per_class:
        extras |= _separation(whole.entropy, tuple(per_class))
    elif problem.has_targets and not problem.has_eval_data:
        notes.append("There is no separation, which needs every class to have an evaluation point.")
    predictions = predictions_of(store)
    if problem.has_targets and predictions is not None:
        extras["accuracy"] = accuracy_of(problem, predictions, store.array("targets").read())
    if manifest.awaited_test:
        notes.append("The run was given test data that it has not measured yet. Resume it for that.")
    if manifest.held_out and not problem.has_targets:
        notes.append("There is no gap, because the data has no targets. Give them with --targets.")
    if problem.layer is not None and not manifest.is_strict:
        notes.append("The release that made this run did not check that all of the signal passes through its layer.")
    has_one_class = predictions is not None and not np.ptp(predictions)  # A doubt says so.
    if problem.n_outputs and problem.n_concepts > 1 and whole.entropy.bits < ONE_CONCEPT and not has_one_class:
        notes.append(_why_zero(problem))
    checks = label_checks(store)
    doubts = tuple(doubts_of(store, request, whole.entropy.bits))
    if problem.kind != "embeddings":  # their rounding is our own, and the interval allows for it
        doubts += tuple(Doubt("rounded_matrix", text) for text in whole.notes)
    return Result(
        whole.entropy.bits,
        whole.entropy.interval,
        problem.n_concepts,
        problem.n_points,
        whole.solver,
        whole.entropy.converged and all(part.converged for part in parts.values()),
        whole.entropy.passes,
        whole,
        store.path,
        problem.layer,
        notes=(*notes, *doubts),
        doubts=doubts,
        accepted=manifest.accepted,
        decision_rule=_decision_rule(problem),
        labels_differing=None if checks is None else share_differing(checks),
        outputs=problem.outputs,
        class_names=manifest.class_names,
        attainable_bits=attainable_bits(problem),
        kernel=problem.kernel,
        bandwidth=problem.bandwidth,
        sampling_error=None if influence is None else influence.standard_error,
        sampling_error_reason=context.reason,
        prediction_bits=None if predictions is None else entropy_of(predictions),
        gain_per_doubling=None if halves_bits is None else whole.entropy.bits - halves_bits,
        test_accuracy=manifest.held_out.accuracy if manifest.held_out else None,
        **extras,
    )
