import json
from dataclasses import asdict

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

from concap_scale.data import blocks
from concap_scale.data.contents import Selection
from concap_scale.data.points import open_points
from concap_scale.data.preprocessing import Preprocessing
from concap_scale.errors import InputError

pytestmark = pytest.mark.filterwarnings("error::concap_scale.errors.ConcapWarning")

X = np.random.default_rng(0).integers(0, 256, (23, 3, 6, 8), dtype=np.uint8)
Y = np.arange(23) % 4
PAIRS = TensorDataset(torch.from_numpy(X), torch.from_numpy(Y))


def load(data, targets=None, **options):
    with open_points(data, targets, **options) as points:
        points.scan()
        return points.read(0, points.shape[0]), points.targets, points.indices


@given(block=st.integers(1, 4000), samples=st.integers(1, 23), seed=st.integers(0, 99))
def test_samples_do_not_depend_on_the_block_size(block, samples, seed):
    selection, counts = Selection(samples=samples, sample_seed=seed), []
    chosen = selection.indices(23)
    assert len(chosen) == samples and (np.diff(chosen) > 0).all()
    with open_points(X[chosen]) as points:
        expected = points.scan()
    with pytest.MonkeyPatch.context() as patch, open_points(X, Y, selection=selection) as points:
        patch.setattr(blocks, "BLOCK_VALUES", block)
        assert points.scan(counts.append) == expected and sum(counts) == samples
        np.testing.assert_array_equal(points.read(1, 30), X[chosen[1:]].astype(np.float32), strict=True)
        np.testing.assert_array_equal(points.targets, Y[chosen], strict=True)
        assert points.source_dtype == np.uint8


def test_selection_limits():
    assert Selection(limit=99).indices(3).tolist() == [0, 1, 2]
    assert Selection(samples=5).indices(99).tolist() != Selection(samples=5, sample_seed=1).indices(99).tolist()
    with pytest.raises(InputError, match="3 rows"):
        Selection(samples=4).indices(3)


def test_options_survive_json():
    for options in (Selection(samples=np.int64(3)), Preprocessing(2, -1, [3, 4, 4], 4, np.ones(3), 0.5, True)):
        assert type(options)(**json.loads(json.dumps(asdict(options)))) == options


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (Selection, {"limit": 0}, "--limit"),
        (Selection, {"samples": 1.5}, "--samples"),
        (Selection, {"limit": 1, "samples": 1}, "only one"),
        (Preprocessing, {"scale": float("nan")}, "--scale"),
        (Preprocessing, {"std": [1, 0]}, "--std"),
        (Preprocessing, {"input_shape": [-1, 4]}, "--input-shape"),
        (Preprocessing, {"resize": [1, 2, 3]}, "--resize"),
    ],
)
def test_bad_options(kind, options, message):
    with pytest.raises(InputError, match=message):
        kind(**options)


@pytest.mark.parametrize("size", [(3, 5), (9, 11)])
def test_preprocessing_equals_torch_from_any_layout(size):
    mean, std = torch.tensor([0.4, 0.5, 0.6]), torch.tensor([0.2, 0.3, 0.1])
    resized = torch.nn.functional.interpolate(torch.from_numpy(X).double(), size, mode="bilinear", antialias=True)
    expected = ((resized / 255 + 0.1 - mean[:, None, None]) / std[:, None, None]).numpy()
    last = X.transpose(0, 2, 3, 1)
    for data, layout in [
        (X, {}),
        (X, {"input_shape": (3, *size)}),
        (X, {"input_shape": 3 * size[0] * size[1]}),
        (last, {"channels_last": True}),
        (X.reshape(23, -1), {"input_shape": (3, 6, 8)}),
        (last.reshape(23, -1), {"input_shape": (3, 6, 8), "channels_last": True}),
    ]:
        steps = Preprocessing(1 / 255, 0.1, resize=size, mean=mean, std=std, **layout)
        found = load(data, preprocessing=steps)[0]
        flat = isinstance(layout.get("input_shape"), int)
        np.testing.assert_allclose(found, expected.reshape(23, -1) if flat else expected, atol=1e-5)


def test_the_callers_array_is_not_written_to():
    x = np.full((2, 2), -0.0, np.float32)
    assert load(x, preprocessing=Preprocessing(shift=1))[0].sum() == 4
    assert np.signbit(x).all()


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (X, {"input_shape": (1, 28, 28)}, "784 values"),
        (X, {"channels_last": True}, "Leave it out"),
        (X, {"mean": (1, 2)}, "2 values"),
        (X.transpose(0, 2, 3, 1), {"input_shape": (3, 6, 8)}, "scramble"),
        (X.transpose(0, 2, 3, 1), {"resize": 4}, "--channels-last"),
        (X.reshape(23, -1), {"resize": 4}, "--input-shape"),
    ],
)
def test_preprocessing_that_does_not_fit(data, options, message):
    with pytest.raises(InputError, match=message):
        load(data, preprocessing=Preprocessing(**options))


@pytest.mark.parametrize(
    ("value", "message"), [(np.nan, "NaN"), (-np.inf, "infinite"), (1e300, "in float32"), (1e38, "after preprocessing")]
)
def test_a_value_that_is_not_finite_is_named_by_source_row(value, message):
    selection, x = Selection(samples=5), X.astype(float)
    row = selection.indices(23)[3]
    x[row, 1, 2, 3] = value
    with pytest.raises(InputError, match=message) as refusal:
        load(x, selection=selection, preprocessing=Preprocessing(scale=10))
    assert f"row {row} " in str(refusal.value)


@pytest.mark.parametrize(
    "targets", [Y[:, None], Y.astype(">f4"), np.eye(4)[Y], np.array(list("abcd"))[Y].tolist(), Y.astype("S1")]
)
def test_targets_in_any_form(targets):
    assert load(X, targets, selection=Selection(limit=6))[1].tolist() == [0, 1, 2, 3, 0, 1]


@pytest.mark.parametrize(
    ("targets", "message"),
    [(Y[:-1], "22 targets for 23"), (Y / 2, "row 1 is 0.5"), (np.ones((23, 2)), "one-hot"), (Y * np.nan, "nan")],
)
def test_bad_targets(targets, message):
    with pytest.raises(InputError, match=message):
        load(X, targets)


def test_a_label_column_needs_a_table():
    with pytest.raises(InputError, match="--label-column"):
        load(X, label_column="y")


@pytest.mark.parametrize("selection", [Selection(), Selection(limit=7), Selection(limit=99), Selection(samples=9)])
@pytest.mark.parametrize(
    "make",
    [
        lambda: PAIRS,
        lambda: (X, Y),
        lambda: list(PAIRS),
        lambda: DataLoader(PAIRS, batch_size=5),
        lambda: DataLoader(PAIRS, batch_size=None),
        lambda: list(DataLoader(PAIRS, batch_size=5)),
        lambda: iter(DataLoader(PAIRS, batch_size=5)),
        lambda: ({"image": x, "label": y, "id": 0} for x, y in zip(X, Y, strict=True)),
        lambda: [(Image.fromarray(x.transpose(1, 2, 0)), y) for x, y in zip(X, Y, strict=True)],
    ],
)
def test_loaders_give_the_arrays_result(make, selection):
    for found, expected in zip(load(make(), selection=selection), load(X, Y, selection=selection), strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)


def test_bad_loaders():
    with pytest.raises(InputError, match="line up"):
        load(DataLoader(PAIRS, shuffle=True), Y)
    with pytest.raises(InputError, match="no samples"):
        load(iter([]))
    with pytest.raises(InputError, match=r"Sample 1 .* \(3,\)"):
        load(np.zeros(n) for n in (2, 3))
    with pytest.raises(InputError, match="ZeroDivisionError"):
        load([1 / n] for n in (1, 0))
