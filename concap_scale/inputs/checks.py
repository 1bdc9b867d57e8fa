"""Checks that the data is what the model was trained on: its classes by their numbers, its images by their range."""

import math
from collections.abc import Iterator

import numpy as np

from concap_scale.data.points import Points
from concap_scale.data.targets import GIVE_CLASSES, UNLABELLED, Classes, has_class
from concap_scale.errors import Doubt
from concap_scale.remarks import refuse

_REGRESSION_SHARE = 0.75  # of the rows, if that many targets are all different
_LEAST_REGRESSION_ROWS = 20
_LEAST_CLASS_ROWS = 8  # in the sample, for a class's predictions to say anything
_GIVE_NUMBERS = "Give the model's class numbers, or list the targets' values in the model's order with --classes."


def faults_of_numbers(targets: np.ndarray, n_outputs: int) -> Iterator[Doubt]:
    """Yield what shows that these targets are not class numbers of a model with `n_outputs` outputs."""
    classes, last = np.unique(targets[has_class(targets)]).tolist(), max(1, n_outputs - 1)
    if classes == [-1, 1]:
        if n_outputs > 1:
            text = f"The targets are -1 and 1, and -1 may be a class or mark the unlabelled points. {_GIVE_NUMBERS}"
            yield Doubt("signed_targets", text)
    elif n_outputs == 1 and len(classes) > 2:
        yield Doubt(
            "regression_targets",
            f"The model has one output and the targets have {len(classes):,} values, as in a regression. Capacity is "
            "defined for classifiers: subtract a threshold in the model, and give the targets as 0 and 1.",
        )
    elif classes and not 0 <= classes[0] <= classes[-1] <= last:
        text = f"The targets run from {classes[0]} to {classes[-1]}, but the model's classes from 0 to {last}."
        yield Doubt("class_numbers", f"{text} {_GIVE_NUMBERS}")


def faults_without_a_model(classes: Classes) -> Iterator[Doubt]:
    """Yield what is wrong with targets that only group the points, whatever their numbers."""
    yield from (fault for fault in classes.suspicions if fault.code == "class_spelling")
    n_rows, n_distinct = len(classes.values), len(np.unique(classes.values))
    if n_rows >= _LEAST_REGRESSION_ROWS and n_distinct >= _REGRESSION_SHARE * n_rows:
        yield Doubt(
            "regression_targets",
            f"The {n_rows:,} targets have {n_distinct:,} different values, so they look like a regression's or like "
            "row numbers. Leave the targets out if they are not classes.",
        )


def suspicions_of(classes: Classes, n_outputs: int, outputs: tuple[int, ...] | None) -> Iterator[Doubt]:
    """Yield the reasons to think that the model numbers these classes otherwise."""
    targets, n_classes = classes.values, max(2, n_outputs)
    has_every_name = len(classes.names) == n_classes
    yield from (fault for fault in classes.suspicions if not (fault.code == "class_spelling" and has_every_name))
    if classes.is_assumed and not has_every_name and classes.names:
        text = f"The data names {len(classes.names):,} classes, and the model has {n_classes:,}."
        yield Doubt("class_order", f"{text} {GIVE_CLASSES}")
    if n_outputs > 1 and np.array_equal(np.unique(targets), np.arange(-1, n_classes - 1)):
        text = (
            f"The targets run from -1 to {n_classes - 2}, so -1 may be the first class or mark the unlabelled points."
        )
        yield Doubt("class_numbers", f"{text} {_GIVE_NUMBERS}")
    if outputs and len(outputs) > 1 and targets.max() < min(len(outputs), max(outputs)):
        text = f"No target is above {targets.max()}, as if they counted the --outputs and not the model's classes."
        yield Doubt("class_numbers", f"{text} {_GIVE_NUMBERS}")


def faults_of_numbering(
    classes: Classes, n_outputs: int, outputs: tuple[int, ...] | None, sample: np.ndarray, predictions: np.ndarray
) -> Iterator[Doubt]:
    """Yield every fault of the classes' numbers. `predictions` are the model's at the positions `sample`.

    The predictions dispel a suspicion if no other numbering fits them better. They raise one if another is far better.
    """
    faults = list(faults_of_numbers(classes.values, n_outputs))
    suspicions = list(suspicions_of(classes, n_outputs, outputs))
    targets = classes.values[sample]
    is_labelled = ~np.isin(targets, UNLABELLED)
    targets, predictions = targets[is_labelled], predictions[is_labelled]
    if faults or (suspicions and not _is_confirmed(targets, predictions)):
        yield from faults + suspicions
    elif (classes.is_assumed or classes.values.min() != 0) and (moves := _better_numbering(targets, predictions)):
        found = ", ".join(f"{classes.names.get(ours, ours)} as {theirs}, not {ours}" for ours, theirs in moves[:3])
        advice = GIVE_CLASSES if classes.names else _GIVE_NUMBERS
        yield Doubt(
            "class_order", f"The model numbers the classes otherwise than the targets: it has {found}. {advice}"
        )


def _confusion(targets: np.ndarray, predictions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the classes that occur on either side, and the count of each target with each prediction."""
    classes, places = np.unique(np.concatenate([targets, predictions]), return_inverse=True)
    counts = np.zeros((len(classes), len(classes)))
    np.add.at(counts, tuple(places.reshape(2, -1)), 1)
    return classes, counts


def _is_confirmed(targets: np.ndarray, predictions: np.ndarray) -> bool:
    from scipy.optimize import linear_sum_assignment

    _, counts = _confusion(targets, predictions)
    best = counts[linear_sum_assignment(counts, maximize=True)].sum()
    return bool(counts.trace() >= best and counts.trace() > 2 / 3 * len(targets))


def _better_numbering(targets: np.ndarray, predictions: np.ndarray) -> list[tuple[int, int]]:
    """Return the classes that would have to move, each with its new number, if the model is then mostly right."""
    from scipy.optimize import linear_sum_assignment

    classes, counts = _confusion(targets, predictions)
    judged = np.flatnonzero(counts.sum(axis=1) >= _LEAST_CLASS_ROWS)
    recall = counts[judged] / counts[judged].sum(axis=1, keepdims=True)
    rows, columns = linear_sum_assignment(recall, maximize=True)
    gains = recall[rows, columns] - recall[rows, judged]
    if len(judged) < 2 or recall[rows, columns].mean() < 0.8 or np.count_nonzero(gains > 0.6) < 2:
        return []
    return [(int(classes[judged[row]]), int(classes[columns[row]])) for row in np.flatnonzero(gains > 0.6)]


_LEAST_PIXELS = 64
_RANGE_RATIO = 16


def _are_stored_pixels(points: Points, *, may_be_tokens: bool) -> bool:
    """Whether the rows hold images in the whole numbers of their files. Masks, counts and codes are smaller."""
    values = points.sample[0] + 0  # Booleans become numbers.
    is_flat = values.ndim <= 2
    if points.contents.are_pixels:
        return bool(values.max() > 1)
    if (is_flat and may_be_tokens) or values.min() < 0 or values.max() > 255 or (values % 1).any():
        return False
    if values.dtype == np.uint8:
        return bool(values.max() > (127 if is_flat else 32))
    return bool(values.max() > (254 if is_flat else 127) and math.prod(values.shape[1:]) >= _LEAST_PIXELS)


def check_scaled(points: Points, *, may_be_tokens: bool) -> None:
    """Refuse images for which the user has given no scale."""
    is_the_input = points.key is not None or not points.named
    if is_the_input and _are_stored_pixels(points, may_be_tokens=may_be_tokens):
        refuse(
            "unscaled_images",
            f"The data holds images with values up to {points.sample[0].max():g}, and few models take those. Give "
            "the --scale, --shift, --mean and --std of the training, such as --scale 0.00392156862745098 for 0 to 1, "
            "or --scale 1 if the model does take them so.",
        )


def check_same_range(points: Points, others: Points, flag: str) -> None:
    """Refuse images beside the same kind of data that has been scaled already, since both get one preprocessing."""
    for images, scaled in ((points, others), (others, points)):
        largest, other_largest = (float(np.abs(one.sample[0].astype(float)).max()) for one in (images, scaled))
        is_scaled = scaled.source_dtype.kind == "f" and largest > _RANGE_RATIO * other_largest
        if is_scaled and _are_stored_pixels(images, may_be_tokens=False):
            refuse(
                "ranges_differ",
                f"Of --data and {flag}, one holds pixels up to {largest:g} and the other floats up to "
                f"{other_largest:.3g}, yet both get the same --scale. Store both in the same range.",
            )
