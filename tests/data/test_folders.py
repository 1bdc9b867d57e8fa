"""Folders of table parts and of images, and images in columns and loaders."""

import io

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from PIL import Image

from concap_scale.data.preprocessing import Preprocessing
from concap_scale.errors import InputError
from tests.data.support import read

RGB = np.random.default_rng(0).integers(0, 256, (4, 6, 3), dtype=np.uint8)
UUID = "3f2a9c1e-77b0-4e1d-9a55-0c6de2b41f08"


def parts(folder, names):
    for row, name in enumerate(names):
        pd.DataFrame({"a": [row]}).to_parquet(folder / f"{name}.parquet")
    return folder


def images(folder, names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        Image.fromarray(RGB).save(folder / name, "PNG")
    return folder


@pytest.mark.parametrize(
    ("names", "codes"),
    [
        (["train-00000-of-00002-a09b74b3ef9c3b56", "train-00001-of-00002-12ab74b3ef9c3b50"], []),
        (["data-1-of-2", "data-2-of-2"], []),
        ([f"part-00000-{UUID}-c000.snappy", f"part-00001-{UUID}-c000.snappy"], []),
        (["train", "val"], ["splits_joined"]),
        (["data", "test"], ["splits_joined"]),
        (["feb", "jan"], []),
        (["testData", "trainData"], ["splits_joined"]),
        (["resnet50_0", "resnet50_2"], ["missing_parts"]),
        (["train_feb", "train_jan"], []),
        (["day-202412", "day-202501"], []),
        (["part-2", "part-3"], ["missing_parts"]),
        (["digits-test", "digits-train"], ["splits_joined"]),
        (["validation_matched-00000-of-00001", "validation_mismatched-00000-of-00001"], ["splits_joined"]),
        (["part-0", "part-2"], ["missing_parts"]),
    ],
)
def test_parts_are_joined_in_order_and_splits_are_named(tmp_path, names, codes):
    points = read(parts(tmp_path, names))
    assert (points.values.ravel().tolist(), points.codes) == ([0, 1], codes)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train-00000-of-00003", "train-00002-of-00003"], "3 shards, but has 2"),
        (["train-00000-of-00002"], "2 shards, but has 1"),
        (["x-00000-of-00001", "x-00000-of-00002", "x-00001-of-00002"], "stale"),
    ],
)
def test_a_table_that_is_not_whole_is_refused(tmp_path, names, message):
    with pytest.raises(InputError, match=message):
        read(parts(tmp_path, names))


def test_a_saved_data_set_is_the_shards_that_its_state_lists(tmp_path):
    data = datasets.Dataset.from_dict({"x": [[0.5], [1.5], [2.5]]})
    data.save_to_disk(tmp_path / "train", num_shards=3)
    data.select([2]).save_to_disk(tmp_path / "train")
    points = read(tmp_path / "train")
    assert points.values.tolist() == [[2.5]] and "data-00001-of-00003.arrow" in points.said
    with pytest.raises(InputError, match="splits train"):
        read(tmp_path)
    (tmp_path / "train/data-00000-of-00001.arrow").unlink()
    with pytest.raises(InputError, match=r"lacks data-00000-of-00001\.arrow"):
        read(tmp_path / "train")


@pytest.mark.parametrize(
    ("names", "targets", "codes"),
    [
        (["a b/0.png", "a/0.jfif", "a/z/0.avif", "B/0.tga"], [0, 1, 1, 2], []),
        (["bus/0.png", "train/0.png", "tram/0.png"], [0, 1, 2], []),
        (["test/cat/0.png", "train/cat/0.png"], [0, 1], ["splits_joined"]),
        (["train/cat/0.png", "train/dog/0.png"], [0, 0], ["splits_joined"]),
        (["cat/val/0.png", "cat/train/0.png"], [0, 0], ["splits_joined"]),
        (["cat/0.png", "cat/1.heic", "dog/0.png"], [0, 1], ["left_out"]),
        (["cat/0.png", "dog/0.png", "cover.png"], [0, 1], ["left_out"]),
        (["cat/0.png", ".ipynb_checkpoints/0.png"], [0], []),
        (["cat/0.png", "cat/0.xml", "dog/0.png", "metadata.csv", "images.zip", "readme.rst", "license"], [0, 1], []),
    ],
)
def test_which_files_are_images_and_which_folders_classes(tmp_path, names, targets, codes):
    points = read(images(tmp_path, names))
    assert (points.targets.tolist(), points.codes) == (targets, codes)


def encoded(image, **options):
    image.save(file := io.BytesIO(), "PNG", **options)
    return file.getvalue()


def containers(folder, files):
    for row, content in enumerate(files):
        (folder / f"{row}.png").write_bytes(content)
    return [folder, pa.table({"image": [{"bytes": content, "path": "a.png"} for content in files]})]


def test_images_are_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    files = [encoded(Image.fromarray(np.rot90(RGB)), exif=exif), encoded(Image.fromarray(RGB))]
    for source in containers(tmp_path, files):
        points = read(source)
        np.testing.assert_array_equal(points.values, [RGB.transpose(2, 0, 1)] * 2)
        assert "1 of the images are turned" in points.said


def test_grey_images_are_rgb_beside_colour_or_on_request(tmp_path):
    grey, colour = Image.fromarray(RGB[..., 0]), Image.fromarray(RGB)
    thrice = np.stack([RGB[..., 0]] * 3)
    for source in [*containers(tmp_path, [encoded(grey), encoded(colour)]), [grey, colour]]:
        np.testing.assert_array_equal(read(source).values, [thrice, RGB.transpose(2, 0, 1)])
    for source in [*containers(tmp_path, [encoded(grey)] * 2), [grey, grey]]:
        np.testing.assert_array_equal(read(source).values, [thrice[:1]] * 2)
        for steps in (Preprocessing(input_shape=(3, 4, 6)), Preprocessing(std=(1, 1, 1))):
            np.testing.assert_array_equal(read(source, preprocessing=steps).values, [thrice] * 2)
    data = datasets.Dataset.from_dict({"image": [grey]}).cast_column("image", datasets.Image(mode="RGB"))
    np.testing.assert_array_equal(read(data).values, [thrice])


def test_later_frames_are_named(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "stack.tif", save_all=True, append_images=[Image.fromarray(255 - RGB)])
    points = read(tmp_path)
    assert points.shape[0] == 1 and points.codes == ["left_out"] and "stack.tif" in points.said
