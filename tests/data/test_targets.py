"""Which points have a class, and which number each class gets."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset

from concap_scale.data.targets import has_class
from concap_scale.errors import InputError
from tests.data.support import read

X = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)
Y = [2, 0, 1, 2]
SIZES = ["small", "medium", "large"]
NAMES = [SIZES[k] for k in Y]


@pytest.mark.parametrize(
    ("targets", "expected", "labelled"),
    [
        ([0, -1, 1, -100], [0, -1, 1, -100], [True, False, True, False]),
        (["dog", "-1", "cat", "-100"], [1, -1, 0, -1], [True, False, True, False]),
        ([1, -1, 1, -1], [1, -1, 1, -1], [True] * 4),
        (np.array([True, False, False, True]), [1, 0, 0, 1], [True] * 4),
    ],
)
def test_unlabelled_points_are_counted(targets, expected, labelled):
    points = read(X, targets)
    assert (points.targets.tolist(), has_class(points.targets).tolist()) == (expected, labelled)
    assert ("2 of the 4 points" in points.said) == (not all(labelled))


def test_masked_targets_are_not_read_through_their_mask():
    with pytest.raises(InputError, match="masked"):
        read(X, np.ma.masked_equal(Y, 2))


def test_targets_in_a_list_or_an_arrow_column():
    for points in (read((X, Y)), read(X, pa.array(Y)), read(X, pa.chunked_array([["c", "a"], ["b", "c"]]))):
        assert points.targets.tolist() == Y


@pytest.mark.parametrize("dtype", [bool, np.float32])
def test_one_hot_targets_may_have_the_shape_of_the_data(tmp_path, dtype):
    one_hot = np.eye(3, dtype=dtype)[Y]
    torch.save((torch.tensor(X), torch.tensor(one_hot)), tmp_path / "pair.pt")
    batches = [(X[:2], one_hot[:2]), (X[2:], one_hot[2:])]
    for source in ((X, one_hot), list(zip(X, one_hot, strict=True)), batches, iter(batches), tmp_path / "pair.pt"):
        points = read(source)
        assert (points.values.tolist(), points.targets.tolist()) == (X.tolist(), Y)
    assert read((X, X)).codes == ["pair_as_rows"]


def test_an_input_that_is_only_named_like_a_mask_is_refused():
    assert read({"masked_image": X, "meta": X}).codes == ["input_guessed"]
    assert read({"mask": (X > 0) * 1.0, "x": X}).codes == []


def test_a_polars_frame_is_a_table():
    pl = pytest.importorskip("polars")
    frame = pl.DataFrame(X, list("abc")).with_columns(
        size=pl.Series(NAMES, dtype=pl.Enum(SIZES)), name=pl.Series(NAMES)
    )
    for source in (frame, pa.RecordBatchReader.from_stream(frame)):
        points = read(source, label_column="size", drop_column="name")
        assert (points.values.tolist(), points.targets.tolist(), points.codes) == (X.tolist(), Y, [])
    assert read(X, frame["size"]).targets.tolist() == Y
    assert read(frame.drop("size"), label_column="name").targets.tolist() == [0, 2, 1, 0]
    vectors = pl.DataFrame({"e": X})["e"]
    assert read(vectors).values.tolist() == read(vectors.arr.to_list()).values.tolist() == X.tolist()


def test_an_order_of_categories_that_is_lost_or_never_chosen_is_refused(tmp_path):
    frame = pd.DataFrame({"a": X[:, 0], "size": pd.Categorical(NAMES, SIZES, ordered=True)})
    frame.to_parquet(path := tmp_path / "a.parquet", row_group_size=2)
    points = read(path)
    assert (points.values[:, 1].tolist(), points.codes) == (Y, [])
    frame.to_parquet(path, use_dictionary=False)
    assert (read(path).codes, read(path, label_column="size").codes) == (["unordered_categories"], ["class_order"])
    pq.write_table(pa.table({"a": X[:, 0], "label": pa.array(NAMES).dictionary_encode()}), path)
    assert read(path).codes == ["class_order"]
    (folder := tmp_path / "parts").mkdir()
    frame[:1].assign(size=frame["size"][:1].cat.remove_unused_categories()).to_parquet(folder / "0.parquet")
    frame[1:].to_parquet(folder / "1.parquet")
    assert read(folder).codes == ["unordered_categories"]


def test_a_data_set_names_its_classes_as_torchvision_does():
    dataset = TensorDataset(torch.tensor(X), torch.tensor(Y))
    dataset.class_to_idx = {"large": 2, "small": 0, "medium": 1}
    points = read(DataLoader(Subset(dataset, [0, 2]), batch_size=2))
    assert (points.targets.tolist(), points.class_names) == ([2, 1], dict(enumerate(SIZES)))


def test_test_data_gets_the_class_numbers_of_the_training_data():
    training = read(X, pd.Categorical(NAMES, SIZES, ordered=True))
    for names in (["large", "medium"], pd.Categorical(["large", "medium"], ["medium", "other", "large"])):
        assert read(X[:2], names, like=training, is_test=True).targets.tolist() == [2, 1]
    with pytest.raises(InputError, match="no class huge"):
        read(X[:2], ["huge", "small"], like=training, is_test=True)
    assert read(X[:2], ["large", "medium"], like=read(X, Y), is_test=True).codes == ["class_order"]
