import shutil

import numpy as np
import pytest

from concap_scale.errors import InputError
from concap_scale.experiments.datasets import Library, draw_toy
from concap_scale.experiments.settings import Data

SMALL = {"train": 30, "validation": 10, "test": 20, "side": 28}


def test_splits_are_the_files_rows_in_the_papers_range(data):
    splits = Library(data).splits(Data("mnist", **SMALL), 0)
    stored = np.fromfile(data / "mnist/train-images-idx3-ubyte", np.uint8, offset=16).reshape(100, 1, 28, 28)
    np.testing.assert_allclose(splits.train.points, stored[:30] / 255 * 256 - 128, atol=1e-4)
    np.testing.assert_allclose(splits.validation.points, stored[90:] / 255 * 256 - 128, atol=1e-4)
    assert splits.train.classes.tolist() == list(range(10)) * 3


def test_cifar_is_read_across_its_batches_and_resized(data):
    splits = Library(data).splits(Data("cifar10", train=100, test=20, side=48), 0)
    assert (splits.train.points.shape, splits.test.points.shape) == ((100, 3, 48, 48), (20, 3, 48, 48))
    assert splits.train.classes.tolist() == list(range(10)) * 10


def test_a_confusion_set_keeps_the_base_and_avoids_the_validation_rows(data):
    library = Library(data)
    every = library.splits(Data("mnist", train=100, test=20, side=28), 0).train
    row_of = {point.tobytes(): row for row, point in enumerate(every.points)}
    drawn = []
    for seed in (0, 1):
        train = library.splits(Data("mnist", **SMALL, confusion=20, total=70), seed).train
        rows = np.array([row_of[point.tobytes()] for point in train.points])
        true = train.classes == every.classes[rows]
        assert rows[:30].tolist() == list(range(30))
        assert len(set(rows)) == 70
        assert rows.max() < 90
        assert true[:30].all() and true[50:].all() and true[30:50].mean() < 0.4
        drawn.append(set(rows[30:50]))
    assert drawn[0] != drawn[1]


def test_random_labels_change_only_the_training_labels(data):
    library = Library(data)
    true, random, again = (library.splits(Data(**SMALL, random_labels=flag), 0) for flag in (False, True, False))
    assert np.array_equal(true.train.points, random.train.points)
    assert np.array_equal(true.test.classes, random.test.classes)
    assert (true.train.classes == random.train.classes).mean() < 0.4
    assert true.fingerprint == again.fingerprint != random.fingerprint


def test_label_noise_makes_exactly_its_share_of_the_labels_wrong(data):
    library = Library(data)
    true = library.splits(Data(**SMALL), 0).train.classes
    wrong = [library.splits(Data(**SMALL, label_noise=0.3), seed).train.classes != true for seed in (0, 1)]
    assert [each.sum() for each in wrong] == [9, 9]
    assert not np.array_equal(*wrong)


def test_missing_data_names_the_file_and_the_remedy(data, tmp_path):
    with pytest.raises(InputError, match=r"no train-images-idx3-ubyte.*dataset-fashion-mnist.*--data"):
        Library(tmp_path).stored(Data())
    shutil.copytree(data / "mnist", tmp_path, dirs_exist_ok=True)
    assert len(Library(tmp_path).stored(Data("mnist", **SMALL))[0]) == 100
    with pytest.raises(InputError, match=r"has 100 training .* needs 1,000"):
        Library(tmp_path).stored(Data("mnist"))
    (tmp_path / "t10k-labels-idx1-ubyte").unlink()
    with pytest.raises(InputError, match="no t10k-labels-idx1-ubyte"):
        Library(tmp_path).stored(Data("mnist"))


@pytest.mark.parametrize(
    ("name", "rule"),
    [
        ("lin", lambda x, y: x > y),
        ("xor", lambda x, y: x * y > 0),
        ("spiral", lambda x, y: np.cos(np.arctan2(y, x) - 2.5 * np.pi * (np.hypot(x, y) - 0.08) / 0.42) > 0),
    ],
)
def test_toys_follow_their_rules(name, rule):
    toy = draw_toy(name, 121, 0)
    points, classes = toy.points, toy.classes
    assert np.array_equal(rule(*(points - 0.5).T), classes)
    assert points.min() >= 0 and points.max() <= 1
