"""Data with several inputs, from every container that can hold them."""

import h5py
import numpy as np
import pytest
import safetensors.numpy
import torch
import zarr
from torch.utils.data import DataLoader

from concap_scale.data import blocks
from concap_scale.data.contents import ModelTraits, Selection
from concap_scale.data.points import open_points
from concap_scale.data.preprocessing import Preprocessing
from concap_scale.errors import InputError

pytestmark = pytest.mark.filterwarnings("error::concap_scale.errors.ConcapWarning")

RNG = np.random.default_rng(0)
IDS = RNG.integers(1, 2**40, (9, 4))
MASK = np.arange(4) < RNG.integers(1, 5, (9, 1))
X = RNG.standard_normal((9, 4, 2)).astype(np.float32)
Y = np.arange(9) % 3
TOKENS = {"attention_mask": MASK, "input_ids": IDS, "labels": Y}


def samples(arrays):
    return [{name: array[i] for name, array in arrays.items()} for i in range(9)]


def fingerprint(data, **options):
    with open_points(data, **options) as points:
        return points.scan()


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("named")
    np.savez(folder / "a.npz", **TOKENS)
    with h5py.File(folder / "a.h5", "w") as file:
        file.update({f"train/{name}": array for name, array in TOKENS.items()} | {"test/input_ids": IDS[:2]})
    group = zarr.open_group(folder / "a.zarr")
    for name, array in TOKENS.items():
        group.create_array(name, data=array)
    torch.save({"train": {name: torch.from_numpy(array) for name, array in TOKENS.items()}}, folder / "a.pt")
    safetensors.numpy.save_file(TOKENS, folder / "a.safetensors")
    lists = {name: array.tolist() for name, array in TOKENS.items()}
    inputs = {"input_ids": IDS, "attention_mask": MASK}
    return [
        *(f"{folder}/{name}" for name in ("a.npz", "a.h5:train", "a.zarr", "a.pt:/train/", "a.safetensors")),
        *(TOKENS, lists, group, (inputs, Y), samples(TOKENS), list(zip(samples(inputs), Y, strict=True))),
        DataLoader(samples(TOKENS | {"idx": np.arange(9)}), batch_size=4),
        DataLoader(samples(lists), batch_size=4),
        list(DataLoader(samples(TOKENS), batch_size=4)),
    ]


@pytest.mark.parametrize("selection", [Selection(), Selection(limit=6), Selection(samples=5)])
def test_token_ids_and_their_mask_from_any_container(sources, selection):
    rows = selection.indices(9)
    expected = fingerprint({name: array[rows] for name, array in TOKENS.items()})
    for source in sources:
        with open_points(source, selection=selection) as points:
            assert points.key is None
            assert points.named == {"input_ids": ((4,), "int64"), "attention_mask": ((4,), "bool")}
            for name, found in points.read_named(1, 4).items():
                np.testing.assert_array_equal(found, TOKENS[name][rows[1:4]], strict=True)
            np.testing.assert_array_equal(points.read(0, 9), IDS[rows].astype(np.float32), strict=True)
            np.testing.assert_array_equal(points.targets, Y[rows])
            assert points.scan() == expected


def test_tangents_are_taken_at_the_floating_input():
    with open_points({"mask": MASK * 1.0, "x": X, "ids": IDS}, preprocessing=Preprocessing(scale=2)) as points:
        assert points.key == "x" and points.named == {"mask": ((4,), "float64"), "ids": ((4,), "int64")}
        np.testing.assert_array_equal(points.read(0, 9), 2 * X)
    two = {"a": X, "b": X[:, 0]}
    with open_points(two, input_key="b") as points:
        assert (points.key, list(points.named), points.shape) == ("b", ["a"], (9, 2))
    with open_points(two, at_layer=True) as points:
        assert (points.key, list(points.named), points.shape) == (None, ["a", "b"], X.shape)


def test_the_fingerprint_covers_every_input_in_any_blocks(monkeypatch):
    data = {"x": X, "ids": IDS, "mask": MASK}
    changed = [
        data | {"ids": IDS + np.eye(9, 4, dtype=int)},
        data | {"mask": MASK * 1},
        {"x": X, "ids": IDS, "m": MASK},
    ]
    expected = fingerprint(data)
    assert len({expected, fingerprint(X), *map(fingerprint, changed)}) == 5
    monkeypatch.setattr(blocks, "BLOCK_VALUES", 5)
    assert fingerprint(data) == expected


def test_plain_data_keeps_the_fingerprint_that_stored_runs_hold():
    assert fingerprint(np.arange(12).reshape(3, 4)) == "b2c1726a9eaa99aa7e520d465ac80eaa"


def test_a_lone_input_is_plain_data(tmp_path):
    np.savez(tmp_path / "a.npz", x=X, y=Y)
    for source in ({"x": X, "label": Y}, tmp_path / "a.npz", samples({"input_ids": X, "y": Y, "path": ["a"] * 9})):
        with open_points(source) as points:
            assert (points.key, points.named, points.targets.tolist()) == (None, {}, Y.tolist())
            assert points.scan() == fingerprint(X)


def test_entries_are_passed_if_the_model_takes_them():
    data = samples({"image": X, "mask": MASK, "label": Y})
    assert fingerprint(data) == fingerprint(X)
    assert fingerprint(data, model=lambda: ModelTraits(["image", "mask"])) == fingerprint({"image": X, "mask": MASK})
    assert fingerprint(data, drop_column=["mask"]) == fingerprint(X)
    assert fingerprint(data, input_key="image") == fingerprint({"image": X, "mask": MASK})


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ({"x": X, "mask": MASK[:8]}, {}, r"differ in length: x \(9, 4, 2\), mask \(8, 4\)"),
        ({"x": X, "label": Y[:8]}, {}, r"label \(8,\)"),
        ({"x": [[1, 2], [3]]}, {}, "'x' differ in length. Pad"),
        ({"a": X, "b": X}, {}, "2 floating inputs: a, b.*--input-key"),
        ({"x": X, "mask": MASK}, {"input_key": "z"}, "'z'.*x, mask"),
        (X, {"input_key": "x"}, "one array"),
        (TOKENS, {"input_key": "input_ids"}, "--layer"),
        (TOKENS, {"preprocessing": Preprocessing(scale=2)}, "--scale"),
        ({"x": X, "name": ["a"] * 9}, {}, "--drop-column name"),
        ({"label": Y}, {}, "no input"),
        ({"train": {"x": X}}, {}, "'train' is a dict"),
        ({"x": X, "mask": np.where(Y == 2, np.nan, -np.inf)}, {}, "'mask' has NaN in row 2"),
        ([{"x": X[0], "mask": MASK[0]}, {"x": X[1], "mask": MASK[1, :2]}], {}, "Sample 1 of 'mask'"),
        (X, {"drop_column": [0]}, "--drop-column"),
        (X, {"header": True}, "--header"),
        (X, {"text_column": "text"}, "--text-column"),
    ],
)
def test_refusals(data, options, message):
    with pytest.raises(InputError, match=message):
        fingerprint(data, **options)


def test_splits_in_one_file_are_not_inputs(tmp_path):
    np.savez(tmp_path / "a.npz", x_train=X, y_train=Y)
    with pytest.raises(InputError, match="Name one as"):
        fingerprint(tmp_path / "a.npz")


def test_rows_as_stored():
    images = RNG.integers(0, 256, (9, 5, 5, 3), dtype=np.uint8)
    steps = Preprocessing(scale=1 / 255, channels_last=True, resize=7)
    with open_points(images, selection=Selection(samples=4), preprocessing=steps) as points:
        assert points.source_shape == (4, 5, 5, 3)
        np.testing.assert_array_equal(points.read_source(1, 9), images[points.indices[1:]], strict=True)
        np.testing.assert_array_equal(steps.apply(points.read_source(0, 4)), points.read(0, 4))
