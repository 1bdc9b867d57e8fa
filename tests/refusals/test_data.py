"""Data that is open to two readings is refused, and data that is clear gives the value of its points."""

import itertools
import random

import dask.array
import h5py
import numpy as np
import pandas as pd
import pytest
import torch
import zarr
from PIL import Image
from torch import nn
from torch.utils import data

import concap_scale as cs
from testkit import naive
from tests.data.support import read
from tests.refusals.support import (
    PIXELS,
    UNSCALE,
    X,
    Y,
    clear,
    definition,
    image_folder,
    measure,
    perceptron,
    refused,
    trained,
)

PAIRS = data.TensorDataset(torch.tensor(X), torch.tensor(Y))
UNIT = X / np.linalg.norm(X, axis=1, keepdims=True)
COSINE_BITS = pytest.approx(naive.bits(naive.spectrum(UNIT @ UNIT.T)), abs=1e-4)


def codes_of_embeddings(rows, **options):
    with pytest.raises(cs.InputError) as error:
        cs.entropy(embeddings=rows, workers=1, **options)
    return error.value.codes


def test_images_need_a_scale(tmp_path):
    folder = image_folder(tmp_path, "abc")
    for images in (folder, PIXELS, PIXELS.reshape(-1, 1, 2, 3) // 3):
        assert refused(trained(), images).codes == ("unscaled_images",)
    assert clear(trained(), folder, **UNSCALE).bits == definition(trained(), (PIXELS - 128.0) / 30)
    assert measure(trained(), PIXELS, scale=1).bits == definition(trained(), PIXELS)
    flat = np.tile(PIXELS, 12).astype(np.int64)
    flat[0, 0] = 255
    for images in (flat, flat.astype(np.float32)):
        assert refused(perceptron(72), images).codes == ("unscaled_images",)
    assert refused(trained(), PIXELS, mean=0.5, std=0.2).codes == ("unscaled_images",)
    clear(trained(), PIXELS, mean=128, std=30)


def test_small_counts_in_bytes_are_no_images():
    assert measure(trained(), PIXELS // 16).bits == definition(trained(), PIXELS // 16)


@pytest.mark.parametrize("flag", ["eval_data", "test_data"])
def test_bytes_beside_scaled_floats_are_refused(flag):
    def others(points):
        return {flag: (points, Y)}

    assert refused(trained(), PIXELS, **others(PIXELS / 255), **UNSCALE).codes == ("ranges_differ",)
    assert refused(trained(), X, **others(PIXELS)).codes == ("ranges_differ",)
    clear(trained(), PIXELS, **others(PIXELS.astype(np.float32)), **UNSCALE)


def test_a_column_that_float32_blurs_is_refused():
    assert refused(trained(), X + np.array([1e5, 0, 0, 0, 0, 0])).codes[-1:] == ("float32_resolution",)
    assert read(X + np.array([300.0, 0, 0, 0, 0, 0])).codes == []


@pytest.mark.parametrize(
    ("name", "values", "code"),
    [
        ("id", np.arange(96), "id_as_feature"),
        ("patientId", 7 * np.random.default_rng(0).permutation(96), "id_as_feature"),
        ("key", 1000 + np.random.default_rng(0).permutation(96), "id_as_feature"),
        ("patient_id", 1000 + 17 * (np.arange(96) // 8) % 12, "id_as_feature"),
        ("y", Y, "label_as_feature"),
        ("cluster", Y, "label_as_feature"),
    ],
)
def test_an_id_or_a_class_among_the_features_is_refused(tmp_path, name, values, code):
    table = pd.DataFrame(X).add_prefix("e").assign(**{name: values})
    table.to_csv(tmp_path / "x.csv", index=False)
    any_length = nn.Sequential(nn.Unflatten(1, (1, -1)), nn.AdaptiveMaxPool1d(6), trained())
    assert codes_of_embeddings(table) == (code,) and codes_of_embeddings(table.to_numpy(float))
    assert refused(any_length, tmp_path / "x.csv").codes == refused(trained(), table).codes == (code,)
    assert cs.entropy(embeddings=tmp_path / "x.csv", drop_column=name).bits == COSINE_BITS


def test_a_model_that_takes_exactly_the_columns_was_trained_on_them():
    table = pd.DataFrame(X[:, :5]).add_prefix("e").assign(**{"class": Y})
    assert clear(trained(), table).bits == definition(trained(), table.to_numpy())
    assert refused(trained(), table.rename(columns={"class": "label"})).codes == ("label_as_feature",)


def test_the_vectors_of_a_table_are_its_embeddings():
    table = pd.DataFrame({"score": X[:, 0], "vector": list(X)})
    assert cs.entropy(embeddings=table).bits == cs.entropy(embeddings={"n": Y, "rows": X}).bits == COSINE_BITS
    with pytest.raises(cs.InputError, match="2 hold vectors"):
        cs.entropy(embeddings=table.assign(other=list(X)))


def test_embeddings_may_be_lazy_or_sparse_but_have_no_fill_value():
    lazy = dask.array.from_array(np.r_[X, np.full((4, 6), np.nan)], chunks=(40, 6))
    for rows in (lazy[lazy[:, 0] < 99], torch.tensor(X).to_sparse(), torch.tensor(X).to_sparse_csr()):
        assert cs.entropy(embeddings=rows).bits == COSINE_BITS
    assert codes_of_embeddings(np.where(X > 2.5, -9999, X)) == ("fill_value",)


class Stream(data.IterableDataset):
    def __init__(self, items, shuffles=False):
        self.items, self.own = list(items), random.Random(0) if shuffles else None

    def __iter__(self):
        return iter(self.own.sample(self.items, len(self.items)) if self.own else self.items)


def test_a_stream_of_batches_is_its_rows_or_is_refused():
    batches = Stream(data.DataLoader(PAIRS, 16))
    assert (result := clear(trained(), batches)).bits == definition(trained()) and result.accuracy == 1
    for bare in (np.split(X, 6), Stream(np.split(X, 6))):
        assert codes_of_embeddings(bare) == ("batches_as_rows",)
        assert "batch" in str(refused(trained(), bare))


@pytest.mark.parametrize(
    "make",
    [
        lambda: data.DataLoader(PAIRS, 20, shuffle=True, drop_last=True),
        lambda: data.DataLoader(PAIRS, 20, shuffle=True, generator=torch.Generator()),
        lambda: data.DataLoader(data.ConcatDataset([PAIRS, PAIRS]), 20, sampler=data.SubsetRandomSampler(range(96))),
        lambda: data.DataLoader(PAIRS, 20, sampler=data.DistributedSampler(PAIRS, 1, 0)),
        lambda: data.DataLoader(Stream(PAIRS), 20, drop_last=True),
        lambda: iter(data.DataLoader(PAIRS, 20)),
        lambda: itertools.chain(*(data.DataLoader(data.Subset(PAIRS, range(at, at + 48)), 20) for at in (0, 48))),
    ],
)
def test_a_loader_of_every_row_once_gives_the_rows_in_their_order(make):
    loader, state = make(), torch.get_rng_state()
    points = read(loader)
    assert (points.values.tolist(), points.targets.tolist(), points.codes) == (X.tolist(), Y.tolist(), [])
    assert torch.equal(state, torch.get_rng_state())


class SeldomNoisy(data.Dataset):
    """It draws from a generator of its own, and only at some rows."""

    def __init__(self):
        self.own = np.random.default_rng(0)

    def __len__(self):
        return len(X)

    def __getitem__(self, row):
        return X[row] + (row % 40 == 39) * self.own.standard_normal(6, np.float32)


@pytest.mark.parametrize(
    "make",
    [
        SeldomNoisy,
        lambda: data.DataLoader(SeldomNoisy(), 20, shuffle=True),
        lambda: data.DataLoader(
            PAIRS, 20, collate_fn=lambda rows: torch.dropout(data.default_collate(rows)[0], 0.1, True)
        ),
        lambda: data.DataLoader(PAIRS, 20, sampler=data.WeightedRandomSampler(np.ones(96), 96)),
        lambda: data.DataLoader(PAIRS, 20, sampler=data.RandomSampler(PAIRS, num_samples=50)),
        lambda: data.DataLoader(PAIRS, 20, sampler=data.DistributedSampler(PAIRS, 4, 0)),
        lambda: data.DataLoader(Stream(PAIRS), 20, num_workers=2),
        lambda: (x + torch.randn(6) for x, _ in PAIRS),
        lambda: iter(data.DataLoader(PAIRS, 20, drop_last=True)),
    ],
)
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_loader_that_gives_other_rows_each_time_is_refused(make):
    assert refused(trained(), make()).codes == ("random_loader",)


def test_a_stream_that_shuffles_is_clear_unless_its_order_matters():
    assert clear(trained(), Stream(PAIRS, shuffles=True)).bits == definition(trained())
    assert "line up" in str(refused(trained(), Stream(X, shuffles=True), targets=Y))
    assert refused(trained(), Stream(PAIRS, shuffles=True), limit=40).codes == ("random_loader",)


def test_a_limit_that_cuts_classes_off_is_doubted():
    order = np.argsort(Y)
    assert "limit_cuts_classes" in measure(trained(), X[order], targets=Y[order], limit=40).doubt_codes
    clear(trained(), X, targets=Y, limit=40)


@pytest.mark.parametrize("layout", [{}, {"shards": (96, 6)}])
def test_rows_that_were_never_written_are_refused_unless_a_limit_avoids_them(tmp_path, layout):
    array = zarr.create_array(tmp_path / "x.zarr", shape=(128, 6), chunks=(32, 6), dtype="f4", **layout)
    array[:64] = X[:64]
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("x", (128, 6), "f4", chunks=(32, 6))[:64] = X[:64]
        for source in (tmp_path / "x.zarr", array, file["x"]):
            assert "missing_parts" in refused(trained(), source).codes
            assert measure(trained(), source, limit=64).bits == definition(trained(), X[:64])


@pytest.mark.filterwarnings("ignore:Consolidated")
def test_a_zarr_group_is_read_as_it_is_now_and_its_targets_may_have_chunks_of_zeros(tmp_path):
    order, group = np.argsort(Y), zarr.open_group(tmp_path, mode="w")
    for name, values in (("x", X[order]), ("y", Y[order])):
        group.create_array(name, data=values[:48], chunks=(8, *values.shape[1:]))
    zarr.consolidate_metadata(tmp_path)
    for name, values in (("x", X[order]), ("y", Y[order])):
        zarr.open_array(tmp_path / name).append(values[48:])
    for source in (tmp_path, zarr.open_group(tmp_path, mode="r")):
        assert clear(trained(), source).bits == definition(trained())


def test_an_uncompressed_tiff_is_turned_upright(tmp_path):
    (exif := Image.Exif())[274] = 6
    Image.fromarray(PIXELS[:4]).save(tmp_path / "a.tif", exif=exif)
    assert read(tmp_path).values[0, 0].tolist() == np.rot90(PIXELS[:4], -1).tolist()


def test_the_encoding_goes_to_every_table(tmp_path):
    names = np.array(["кот", "лиса", "пёс"])
    pd.DataFrame(X).add_prefix("длина").assign(вид=names[Y]).to_csv(tmp_path / "x.csv", index=False, encoding="cp1251")
    for options in ({"label_column": "вид"}, {"drop_column": "вид", "targets": f"{tmp_path}/x.csv:вид"}):
        result = clear(trained(), tmp_path / "x.csv", encoding="cp1251", **options)
        assert (result.accuracy, result.class_names) == (1, dict(enumerate(names)))
    assert "--encoding" in str(refused(trained(), tmp_path / "x.csv", encoding="utf-8"))
    assert "--encoding takes" in str(refused(trained(), tmp_path / "x.csv", encoding="russian"))


def test_several_whole_columns_stand_out_among_embeddings():
    wide, numbers = np.tile(X, 6), np.random.default_rng(0).integers(0, 10**6, 20)[np.arange(96) % 20]
    assert codes_of_embeddings(np.c_[wide[:, :8], Y, Y[::-1]]) == ("label_as_feature",)
    assert codes_of_embeddings(np.c_[wide[:, :9], numbers, wide[:, 9:]])
