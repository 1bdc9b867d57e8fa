"""Tables as training and evaluation data: the run must equal that of the plain numbers."""

from contextlib import ExitStack

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import concap_scale as cs
from concap_scale.data.contents import ModelTraits
from concap_scale.data.points import open_points
from concap_scale.data.sources import open_array
from concap_scale.inputs.points import PointsSource
from concap_scale.settings import Inputs
from tests.runs.test_inputs import OTHERS, X, judged_on, labels_of, network

pytestmark = pytest.mark.filterwarnings("error::concap_scale.errors.ConcapWarning")

LEVELS = ["low", "middle", "high"]
POINTS, TEST_POINTS = X.copy(), OTHERS.copy()
POINTS[:, 3], TEST_POINTS[:, 3] = np.arange(40) % 3, 1 + np.arange(50) % 2


def frame(values, levels=LEVELS):
    level = pd.Categorical(np.array(LEVELS)[values[:, 3].astype(int)], levels, ordered=True)
    return pd.DataFrame(values, columns=list("abcd")).assign(d=level)


def predictions(model, points):
    return model(torch.tensor(points)).argmax(dim=1).numpy()


TRAIN = frame(POINTS).assign(note="x", kind=predictions(network(), POINTS))
TEST = frame(TEST_POINTS)
OPTIONS = {"label_column": "kind", "drop_column": "note", "workers": 1}


@pytest.mark.parametrize(
    "test",
    [
        TEST[list("dcba")],
        frame(TEST_POINTS, LEVELS[1:]),
        frame(TEST_POINTS, [*LEVELS[::-1], "unused"]),
        TEST.assign(kind=np.nan, note="y"),
        TEST.assign(label=None),
        TEST.assign(extra=2.5)[["extra", *"abcd"]],
        TEST_POINTS,
        "kind,d,c,b,a\n" + "".join(f",{d},{c},{b},{a}\n" for a, b, c, d in TEST_POINTS.tolist()),
    ],
    ids=["order", "fewer levels", "other levels", "blank classes", "blank label", "extra", "array", "csv"],
)
def test_evaluation_data_is_matched_by_column_and_category(test, tmp_path):
    if isinstance(test, str):
        (tmp_path / "test.csv").write_text(test)
        test = tmp_path / "test.csv"
    elif "label" in getattr(test, "columns", ()):
        test.to_parquet(test := tmp_path / "test.parquet")
    cs.capacity(network(), TRAIN, tmp_path / "run", eval_data=test, **OPTIONS)
    model = network().double()
    assert np.array_equal(labels_of(tmp_path / "run"), judged_on(lambda _, x: model(x), POINTS, TEST_POINTS))


def test_plain_frames_are_matched_by_name_too():
    train, test = (pd.DataFrame(values, columns=list("abcd")) for values in (X, OTHERS))
    expected = cs.capacity(network(), X, eval_data=OTHERS, workers=1).bits
    assert cs.capacity(network(), train, eval_data=test[list("badc")], workers=1).bits == expected


def test_evaluation_data_that_cannot_be_matched_is_named():
    with pytest.raises(cs.InputError, match=r"--eval-data: The columns are b, c, e, d, and those of --data are a, b"):
        cs.capacity(network(), TRAIN, eval_data=TEST.set_axis(list("bced"), axis=1), **OPTIONS)
    with pytest.raises(cs.InputError, match="category 'huge', which the training data lacks"):
        cs.capacity(network(), TRAIN, eval_data=TEST.assign(d=pd.Categorical(["huge"] * 50)), **OPTIONS)
    with pytest.raises(cs.InputError, match="would be read so: first as a"):
        cs.capacity(network(), TRAIN, eval_data=TEST.rename(columns={"a": "first"}), **OPTIONS)
    capitals = TEST[list("dcba")].rename(columns=str.upper)
    assert len({cs.capacity(network(), TRAIN, eval_data=table, **OPTIONS).bits for table in (TEST, capitals)}) == 1


def test_the_parts_of_a_table_follow_their_numbers(tmp_path):
    for part, rows in enumerate(np.split(X, 20)):
        pd.DataFrame(rows, columns=list("abcd")).to_parquet(tmp_path / f"part.{part}.parquet")
    with open_array(tmp_path) as table:
        assert np.array_equal(table.read(0, 40), X)
    TRAIN.to_parquet(tmp_path / "by_kind", partition_cols=["kind"])
    with pytest.raises(cs.InputError, match="partitioned by 'kind'"), open_array(tmp_path / "by_kind"):
        pass


def test_bins_periods_numbered_columns_and_counts_from_any_start():
    table = pd.DataFrame(X, columns=[1, 2, 3, 4])
    bins = pd.cut(table[1], 3)
    with open_points(
        table.assign(bin=bins).set_axis([1, 2, 3, 4, 0], axis=1), drop_column=[1], label_column=0
    ) as points:
        assert np.array_equal(points.read(0, 40), X[:, 1:])
        assert np.array_equal(points.targets, bins.cat.codes)
    with pytest.raises(cs.InputError, match="column 'year'"):
        cs.capacity(network(), table.assign(year=pd.period_range("2000", periods=40, freq="Y")))
    counted = TEST.assign(a=range(101, 151))
    with pytest.raises(cs.InputError, match=r"'a' of the embeddings seems to be an id"):
        cs.entropy(embeddings=counted)


class Shifted(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = network()

    def forward(self, x, y=0):
        return self.body(x + y)


def test_beside_separate_targets_y_is_an_input(tmp_path):
    shift = np.arange(40)[:, None] % 3
    targets = predictions(network(), X + shift.astype(np.float32))
    assert cs.capacity(Shifted(), {"x": X, "y": shift}, tmp_path, targets=targets, workers=1).accuracy == 1


def test_a_fill_value_is_named_with_its_input():
    filled = X.copy()
    filled[7, 2] = 9.97e36
    for options, name in (
        ({"data": X, "eval_data": filled}, "evaluation data"),
        ({"data": {"x": X, "y": filled}, "input_key": "x", "targets": np.arange(40) % 5}, "input 'y' of the data"),
    ):
        with pytest.raises(cs.InputError, match=rf"The {name} has 9.97e\+36 in row 7"):
            cs.capacity(Shifted(), **options, workers=1)


def test_a_target_of_minus_one_is_the_other_side_or_no_class():
    single = network(outputs=1)
    single[-1].weight.data -= single[-1].weight.data.mean()
    signs = single(torch.tensor(X)).detach().sign().numpy().ravel()
    assert set(signs) == {-1, 1}
    assert cs.capacity(single, X, targets=signs, workers=1).accuracy == 1
    partly = np.where(np.arange(40) % 2, predictions(network(), X), -1)
    assert cs.capacity(network(), X, targets=partly, workers=1).accuracy == 1


@pytest.mark.parametrize("swap", [False, True])
def test_tokens_of_the_data_and_the_evaluation_data_get_one_length(swap):
    model = nn.Sequential(nn.Embedding(9, 2, padding_idx=1))
    sets = [{"input_ids": [[5, 6], [7]]}, {"input_ids": [[2, 3, 4]]}]
    data, eval_data = reversed(sets) if swap else sets
    with ExitStack() as stack:
        source = PointsSource(Inputs(model, data=data, eval_data=eval_data), stack, lambda: ModelTraits(padding_id=1))
        short, long = (source.others, source.points) if swap else (source.points, source.others)
        expected = {"input_ids": [[5, 6, 1], [7, 1, 1]], "attention_mask": [[1, 1, 0], [1, 0, 0]]}
        np.testing.assert_equal(short.model_rows(0, 2), expected)
        np.testing.assert_equal(long.model_rows(0, 1), {"input_ids": [[2, 3, 4]], "attention_mask": [[1, 1, 1]]})
