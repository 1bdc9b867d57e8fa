"""DataFrames, Parquet and Arrow files and `datasets.Dataset`, and what an encoder makes of texts and images."""

import sys

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from torch.utils.data import DataLoader

from concap_scale.data import blocks
from concap_scale.data.contents import ModelTraits, Selection
from concap_scale.data.points import open_points
from concap_scale.data.preprocessing import Preprocessing
from concap_scale.data.sources import open_array
from concap_scale.errors import InputError
from tests.data.support import read

pytestmark = pytest.mark.filterwarnings("error::concap_scale.errors.ConcapWarning")

FRAME = pd.DataFrame(
    {
        "Sepal.Length": [0.5, 1.5, 2.5, 3.5, 4.5],
        "wild": [True, False, True, True, False],
        "count": pd.array([7, 3, 9, 1, 2], "Int64"),
        "size": pd.Categorical(["S", "L", "M", "L", "S"], ["S", "M", "L"], ordered=True),
        "kind": pd.Categorical(["ox", "ant", "ox", "bee", "ant"], ["ox", "yak", "bee", "ant"]),
    },
    index=[10, 3, 8, 1, 4],
)
VALUES = np.array([[0.5, 1, 7, 0], [1.5, 0, 3, 2], [2.5, 1, 9, 1], [3.5, 1, 1, 2], [4.5, 0, 2, 0]], np.float32)
KINDS = np.array([0, 3, 0, 2, 3])
TEXTS = ["Good, very good", 'A "fine" film', "Bad; dull", "It is so so bad", "ok then"]
MOODS = ["positive", "positive", "negative", "negative", "positive"]
IMAGES = np.random.default_rng(0).integers(0, 256, (3, 4, 4, 3), dtype=np.uint8)


class WordLengths:
    """An encoder whose tokens are the lengths of the words."""

    takes, classes = "text", ["POSITIVE", "NEGATIVE"]

    def longest(self, texts):
        return max(len(text.split()) for text in texts)

    def encode_texts(self, texts, length):
        ids = np.array([[*map(len, text.split()), *[0] * length][:length] for text in texts])
        return {"input_ids": ids, "attention_mask": ids > 0}


class Halved:
    takes, classes = "image", ["tench, Tinca tinca", "crane", "tabby, tabby cat", "crane", "Great Dane"]

    def encode_images(self, images):
        return {"pixel_values": np.stack(images).astype(np.float32) / 2}


def load(data, targets=None, **options):
    if encoder := options.get("encoder"):
        options["model"] = lambda: ModelTraits(class_names=dict(enumerate(encoder.classes)))
    with open_points(data, targets, **options) as points:
        points.scan()
        points.values, points.arrays = points.read(0, 99), points.read_named(0, 99)
        return points


@pytest.mark.parametrize("selection", [Selection(), Selection(limit=3), Selection(samples=2, sample_seed=1)])
def test_a_table_is_the_same_in_every_container(tmp_path, monkeypatch, selection):
    monkeypatch.setattr(blocks, "BLOCK_VALUES", 8)
    monkeypatch.setattr("concap_scale.data.formats.arrow._PARQUET_COLUMNS_AT_ONCE", 3)
    FRAME.to_parquet(tmp_path / "a.parquet", row_group_size=3)
    FRAME.to_feather(tmp_path / "a.feather", chunksize=3)
    table = pa.Table.from_pandas(FRAME)
    with pa.ipc.new_stream(tmp_path / "a.arrow", table.schema) as writer:
        writer.write(table)
    (tmp_path / "parts").mkdir()
    FRAME[:2].to_parquet(tmp_path / "parts/part-0.parquet")
    FRAME[2:].to_parquet(tmp_path / "parts/part-1.parquet")
    rows = selection.indices(5)
    for source in (FRAME, table, *tmp_path.iterdir()):
        points = load(source, label_column="kind", selection=selection)
        np.testing.assert_array_equal(points.values, VALUES[rows])
        assert (points.targets.tolist(), points.indices.tolist()) == (KINDS[rows].tolist(), rows.tolist())
        assert points.class_names == {0: "ox", 1: "yak", 2: "bee", 3: "ant"}
    for targets in (f"{tmp_path}/a.parquet:kind", FRAME["kind"], FRAME[["kind"]]):
        assert load(VALUES, targets, selection=selection).targets.tolist() == KINDS[rows].tolist()
    assert load((FRAME.drop(columns="kind"), FRAME["kind"]), selection=selection).targets.tolist() == list(KINDS[rows])


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (list("abcde"), "'new' holds text.*--drop-column new"),
        (pd.date_range("2024", periods=5), "'new' holds timestamp"),
        ([1, "a", {}, 2, 3], "'new' holds no plain values"),
        (pd.array([1, 2, None, 4, 5], "Int8"), "'new' has no value in row 2"),
        ([0, 1, 2, np.inf, 4], "row 3 .*column 'new'"),
        ([[1], [2], [3, 4], [5], [6]], "'new' has a list of 1 values in row 0 and of 2 in row 2"),
    ],
)
def test_a_column_that_cannot_be_a_feature_is_named(column, message):
    frame = FRAME.assign(new=column)
    with pytest.raises(InputError, match=message):
        load(frame, label_column="kind")
    np.testing.assert_array_equal(load(frame, label_column="kind", drop_column=["new"]).values, VALUES)


def test_categories_in_no_order_are_refused():
    with pytest.raises(InputError, match="'kind' has categories in no order"):
        load(FRAME)
    np.testing.assert_array_equal(read(FRAME).values, np.c_[VALUES, KINDS])


def test_only_tables_that_need_pyarrow_ask_for_it(tmp_path, monkeypatch):
    FRAME.to_parquet(tmp_path / "a.parquet")
    numbers = pd.DataFrame(VALUES)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with open_array(numbers) as array:
        np.testing.assert_array_equal(array.read(0, 5), VALUES)
    for source in (FRAME, tmp_path / "a.parquet"):
        with pytest.raises(InputError, match="pip install pyarrow"):
            load(source)


def test_a_parquet_file_cut_short_is_refused(tmp_path):
    FRAME.to_parquet(path := tmp_path / "a.parquet")
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match=r"a\.parquet"):
        load(path)


def test_columns_of_arrays(tmp_path):
    cubes = VALUES.reshape(5, 2, 2)
    for column in (cubes.tolist(), pa.FixedShapeTensorArray.from_numpy_ndarray(cubes)):
        pq.write_table(pa.table({"id": range(5), "text": TEXTS, "x": column, "label": KINDS}), tmp_path / "a.parquet")
        points = load(tmp_path / "a.parquet")
        assert (points.values.tolist(), points.targets.tolist(), points.named) == (cubes.tolist(), list(KINDS), {})


def test_a_tokenized_data_set_in_its_shuffled_order(tmp_path):
    tokens = WordLengths().encode_texts(TEXTS, 5)
    dataset = datasets.Dataset.from_dict({"idx": range(5), "text": TEXTS, "label": [1, 1, 0, 0, 1]} | tokens)
    dataset = dataset.cast_column("label", datasets.ClassLabel(names=["negative", "positive"])).select([4, 0, 2])
    dataset.save_to_disk(tmp_path)
    for source in (dataset, dataset.with_format("numpy"), tmp_path):
        points = load(source)
        assert {name: rows.tolist() for name, rows in points.arrays.items()} == {
            name: rows[[4, 0, 2]].tolist() for name, rows in tokens.items()
        }
        assert (points.targets.tolist(), points.class_names) == ([1, 1, 0], {0: "negative", 1: "positive"})
    assert load(dataset, encoder=WordLengths()).targets.tolist() == [0, 0, 1]
    transformed = dataset.with_transform(lambda rows: {"x": [[len(text)] for text in rows["text"]]})
    assert load(transformed).values.tolist() == [[7], [15], [9]]
    with pytest.raises(InputError, match="splits"):
        load(datasets.DatasetDict(train=dataset, test=dataset))


@pytest.mark.parametrize("selection", [Selection(), Selection(limit=3), Selection(samples=2)])
def test_texts_from_any_source_are_padded_to_the_longest(tmp_path, monkeypatch, selection):
    monkeypatch.setattr("concap_scale.data.tokens.TEXTS_PER_BLOCK", 2)
    frame = pd.DataFrame({"stars": [5, 4, 1, 1, 3], "sentence": TEXTS, "label": MOODS})
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_csv(tmp_path / "a.csv")
    frame.to_csv(tmp_path / "b.csv", sep=";", index=False, encoding="utf-16")
    (tmp_path / "a.tsv").write_text("sentence\tlabel\n" + "".join(map("{}\t{}\n".format, TEXTS, MOODS)))
    (tmp_path / "titled.csv").write_text("Reviews\n,Film,,Mood\n" + frame.to_csv())
    (tmp_path / "b.tsv").write_text((tmp_path / "a.tsv").read_text().replace("Bad; dull", '"Bad dull'))
    labelled = [frame, datasets.Dataset.from_pandas(frame), {"text": TEXTS, "label": MOODS}, *tmp_path.iterdir()]
    (tmp_path / "a.txt").write_text("\n".join(TEXTS))
    rows, encoder = selection.indices(5), WordLengths()
    texts = [TEXTS[row] for row in rows]
    expected = encoder.encode_texts(texts, encoder.longest(texts))
    bare = [(source, MOODS) for source in (TEXTS, frame["sentence"], tmp_path / "a.txt")]
    for source, targets in [(source, None) for source in labelled] + bare:
        points = load(source, targets, encoder=encoder, selection=selection)
        np.testing.assert_equal(points.arrays, expected)
        assert points.targets.tolist() == np.array([0, 0, 1, 1, 0])[rows].tolist()
        assert points.class_names == {0: "positive", 1: "negative"}


def test_choosing_the_text_column(tmp_path):
    frame = pd.DataFrame({"title": list("abcde"), "body": TEXTS})
    frame.to_csv(tmp_path / "a.csv", index=False)
    for source in (frame, tmp_path / "a.csv"):
        with pytest.raises(InputError, match=r"title, body.*--text-column"):
            load(source, encoder=WordLengths(), **({} if source is frame else {"header": True}))
        points = read(source, encoder=WordLengths(), text_column="body")
        assert (points.shape, points.codes) == ((5, 5), []) and "left out: title" in points.said
    with pytest.raises(InputError, match=r"Row 1 .* None"):
        load(pd.DataFrame({"text": ["a b", None]}), encoder=WordLengths())
    (tmp_path / "a.csv").write_text("text,label\nGood, very good,1\nBad,0\nDull,0\n")
    with pytest.raises(InputError, match=r"Line 2 .* quotes"):
        load(tmp_path / "a.csv", encoder=WordLengths())
    (tmp_path / "a.csv").write_text("text\n" + "plain words\n" * 4000 + "café\n", "cp1252")
    assert load(tmp_path / "a.csv", encoder=WordLengths()).files[-1] == "café"
    np.savetxt(tmp_path / "a.csv", VALUES, delimiter=",")
    np.testing.assert_array_equal(load(tmp_path / "a.csv", encoder=WordLengths()).values, VALUES)


def folder_of(tmp_path, names):
    for name, image in zip(names, IMAGES, strict=True):
        (tmp_path / name).mkdir()
        Image.fromarray(image).save(tmp_path / name / "a.png")
    return tmp_path


@pytest.mark.parametrize(
    ("names", "targets"), [(["Tabby_cat", "great dane", "tinca tinca"], [2, 4, 0]), (["0", "10", "2"], [0, 10, 2])]
)
def test_subfolders_get_the_models_class_numbers(tmp_path, names, targets):
    points = load(folder_of(tmp_path, names), encoder=Halved())
    assert (points.key, points.targets.tolist()) == ("pixel_values", targets)
    assert points.class_names == ({} if names[0] == "0" else dict(zip(targets, names, strict=True)))
    np.testing.assert_array_equal(points.values, IMAGES / 2)
    plain = load(tmp_path, selection=Selection(limit=2))
    assert (plain.files, plain.class_names) == ([f"{name}/a.png" for name in names[:2]], dict(enumerate(names)))


def test_classes_that_the_model_does_not_name_once_are_suspect(tmp_path):
    points = load(folder_of(tmp_path, ["cow", "crane", "tench"]), encoder=Halved())
    (suspicion,) = points.classes.suspicions
    assert suspicion.code == "class_names_unmatched" and "cow, crane match none" in suspicion


def test_a_column_or_list_of_images():
    images = list(map(Image.fromarray, IMAGES))
    dataset = datasets.Dataset.from_dict({"img": images, "label": [2, 0, 1], "photographer": list("abc")})
    for source in (dataset, list(zip(images, [2, 0, 1], strict=True))):
        points = load(source, encoder=Halved())
        assert (points.key, points.targets.tolist()) == ("pixel_values", [2, 0, 1])
        np.testing.assert_array_equal(points.values, IMAGES / 2)
    steps = Preprocessing(resize=3)
    np.testing.assert_array_equal(load(dataset, preprocessing=steps).values, steps.apply(IMAGES.transpose(0, 3, 1, 2)))


class Pairs(WordLengths):
    def longest(self, texts):
        return super().longest(["{} separator {}".format(*pair) for pair in texts])

    def encode_texts(self, texts, length):
        return super().encode_texts(["{} separator {}".format(*pair) for pair in texts], length)


def test_sentence_pairs_from_any_source(tmp_path):
    frame = pd.DataFrame({"second": TEXTS[::-1], "first": TEXTS, "label": MOODS})
    frame.to_csv(tmp_path / "a.csv", index=False)
    pairs, rows = list(zip(TEXTS, TEXTS[::-1], strict=True)), frame.to_dict("records")
    labelled = list(zip(pairs, MOODS, strict=True))
    named = [frame, tmp_path / "a.csv", frame.to_dict("list"), rows, DataLoader(rows, 2)]
    for source, columns in [
        *((source, ["first", "second"]) for source in named),
        (labelled, None),
        (DataLoader(labelled, 2), None),
    ]:
        points = load(source, encoder=Pairs(), text_column=columns)
        np.testing.assert_equal(points.arrays, Pairs().encode_texts(pairs, Pairs().longest(pairs)))
        assert (points.targets.tolist(), points.files[2]) == ([0, 0, 1, 1, 0], "Bad; dull | Bad; dull")
    assert "pairs" in read(pairs, MOODS, encoder=WordLengths()).said


@pytest.mark.parametrize("name", ["text", "body"])
def test_an_empty_text_column_is_blamed_and_not_the_label(tmp_path, name):
    (tmp_path / "a.csv").write_text(f"{name},label\n,positive\n,negative\n,positive\n")
    with pytest.raises(InputError, match=f"Line 2 .* no text in column '{name}'"):
        load(tmp_path / "a.csv", encoder=WordLengths())


def test_tokens_without_padding_are_padded_with_the_models_id():
    ids = [[5, 6], [7, 8, 9], [4]]
    tokens = {"input_ids": ids, "token_type_ids": [[0, 1], [0, 1, 1], [0]], "label": [0, 1, 0]}
    dataset = datasets.Dataset.from_dict(tokens)
    expected = {
        "input_ids": [[5, 6, 1], [7, 8, 9], [4, 1, 1]],
        "token_type_ids": [[0, 1, 0], [0, 1, 1], [0, 0, 0]],
        "attention_mask": [[1, 1, 0], [1, 1, 1], [1, 0, 0]],
    }
    for source in (tokens, dataset, pd.DataFrame(tokens), list(dataset), DataLoader(list(dataset), 1)):
        points = load(source, model=lambda: ModelTraits(padding_id=1))
        assert {name: rows.tolist() for name, rows in points.arrays.items()} == expected
        assert points.targets.tolist() == [0, 1, 0]
    assert "padded with 0" in read(tokens).said
    with open_points({"input_ids": [[5, 6]]}) as points:
        points.pad_tokens(3, 1)
        np.testing.assert_equal(points.model_rows(0, 1), {"input_ids": [[5, 6, 1]], "attention_mask": [[1, 1, 0]]})
