"""Targets get the model's class numbers, or are refused."""

import copy

import numpy as np
import pytest

import concap_scale as cs
from testkit import naive
from tests.refusals.support import UNSCALE, X, Y, clear, image_folder, measure, perceptron, refused, trained

SIZES = ["low", "medium", "high"]  # in the model's order, which is not that of the alphabet
NAMES = np.array(SIZES)[Y]


@pytest.mark.parametrize(
    ("targets", "classes", "code"),
    [
        (NAMES, SIZES, "class_order"),
        (Y + 1, "1,2,3", "class_numbers"),
        (Y + 1.0, np.array([1.0, 2, 3]), "class_numbers"),
        (Y - 1, [-1, 0, 1], "class_numbers"),
        (np.where((Y == 2) & (np.arange(96) < 20), "High", NAMES), SIZES, "class_spelling"),
    ],
)
def test_targets_in_other_numbers_are_refused_until_the_classes_are_listed(targets, classes, code):
    assert code in refused(trained(), targets=targets).codes
    assert clear(trained(), targets=targets, classes=classes).accuracy == 1


def test_names_in_sorted_order_are_clear():
    assert clear(trained(), targets=np.array(["ant", "bee", "cat"])[Y]).accuracy == 1


def test_the_models_own_names_number_the_targets():
    model = copy.deepcopy(trained())
    model.class_names = [name.upper() for name in SIZES]
    result = clear(model, targets=NAMES, test_data=X[Y > 0], test_targets=NAMES[Y > 0])
    assert (result.accuracy, result.gap) == (1, 0)
    assert "class_names_unmatched" in refused(model, targets=np.char.replace(NAMES, "low", "lo")).codes


def test_the_predictions_settle_the_numbers_of_too_few_names(tmp_path):
    assert clear(trained(), image_folder(tmp_path / "first", "abc", Y < 2), **UNSCALE).accuracy > 0.95
    last = image_folder(tmp_path / "last", "abc", Y > 0)
    for outputs in (None, [1, 2]):
        assert "class_order" in refused(trained(), last, outputs=outputs, **UNSCALE).codes
        assert measure(trained(), last, outputs=outputs, classes="a,b,c", **UNSCALE).accuracy > 0.95


def test_numbers_from_1_are_found_although_the_last_class_is_absent():
    assert refused(trained(), X[Y < 2], targets=Y[Y < 2] + 1).codes == ("class_order",)


def test_numbers_that_the_model_has_are_clear_however_wrong_it_is():
    assert measure(trained(), targets=(Y + 1) % 3).doubt_codes == ("chance_accuracy",)
    assert measure(perceptron(6, 200), targets=np.arange(96)).accuracy is not None
    assert clear(trained(), targets=np.where(np.arange(96) % 4, Y, -1)).accuracy == 1


def test_signs_regressions_and_test_targets():
    assert refused(perceptron(6, 2), targets=2 * (Y == 0) - 1).codes == ("signed_targets",)
    assert refused(perceptron(6, 1), targets=Y).codes == ("regression_targets",)
    assert "In --test-data" in str(refused(trained(), targets=Y, test_data=X, test_targets=Y + 1))
    with pytest.raises(cs.InputError, match="regression_targets"):
        cs.entropy(labels=naive.smooth_labels(40, 40), targets=np.arange(40))


def test_the_listed_classes_must_be_the_models_and_the_datas():
    assert "Give a list" in str(refused(trained(), targets=NAMES, classes={"high": 2, "low": 0, "medium": 1}))
    assert "has 2 names, and the model has 3" in str(refused(trained(), targets=Y, classes="a,b"))
    assert "high, which --classes lacks" in str(refused(trained(), targets=NAMES, classes="low,medium,tall"))
    assert clear(trained(), targets=Y, classes='a,"b, c",d').class_names == {0: "a", 1: "b, c", 2: "d"}
