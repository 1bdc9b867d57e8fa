"""Image files are decoded once and on several threads, with the values and the errors of one thread."""

import errno
import io
import threading
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image, ImageFile, ImageOps
from torch import nn

import concap_scale as cs
from concap_scale.data.contents import Selection
from concap_scale.data.decoding import Decoder, KeptRows
from concap_scale.data.preprocessing import Preprocessing
from concap_scale.planning.advice import Disk
from concap_scale.planning.plan import Plan
from concap_scale.remarks import note
from concap_scale.runs import driver
from concap_scale.settings import settings_of
from concap_scale.stages import open_store
from concap_scale.store.run import RunStore
from tests.data.support import read

pytestmark = pytest.mark.filterwarnings("ignore::concap_scale.ConcapWarning")

N, SIDE = 70, 128  # Smaller images would not go to the threads.
OPTIONS = {"scale": 1 / 255, "device": "cpu", "workers": 3, "context": False}


def write_images(folder, seed=0, sizes=(SIDE,), **options):
    folder.mkdir()
    rng = np.random.default_rng(seed)
    for number in range(N):
        small = Image.fromarray(rng.integers(0, 256, (4, 4, 3), np.uint8))
        small.resize((sizes[number % len(sizes)], SIDE)).save(folder / f"{number:02}.jpg", **options)
    return folder


def as_parquet(folder):
    cells = [{"bytes": path.read_bytes(), "path": path.name} for path in sorted(folder.iterdir())]
    pq.write_table(pa.table({"image": cells}), folder.with_suffix(".parquet"))
    return folder.with_suffix(".parquet")


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, 8), nn.ReLU(), nn.Linear(8, 3))


def on_threads(room=0, folder=None):
    return Decoder(lambda: 4, folder=folder, room=room)


def open_nameless_files(folder):
    links = [link.readlink() for link in Path("/proc/self/fd").iterdir() if link.is_symlink()]
    return [link for link in links if link.is_relative_to(folder) and link.name.endswith("(deleted)")]


@pytest.fixture(autouse=True)
def a_disk_and_four_cores(monkeypatch):
    monkeypatch.setattr(driver, "available_cores", lambda: 4)
    monkeypatch.setattr(driver, "is_in_ram", lambda folder: False)


@pytest.fixture
def decodes(monkeypatch):
    """Lists the thread of each call that decodes a file."""
    calls, load = [], ImageFile.ImageFile.load

    def counted(image):
        if image.tile:
            calls.append(threading.current_thread().name)
        return load(image)

    monkeypatch.setattr(ImageFile.ImageFile, "load", counted)
    return calls


@pytest.fixture
def copying(tmp_path, decodes):
    """Opens a new run of images, and gives its driver and store. `decodes` starts after the scan."""
    options = OPTIONS | {"model": network(), "data": write_images(tmp_path / "images")}

    def open_run(stack):
        opened = stack.enter_context(driver.Driver(*settings_of(options)))
        store = opened.open(tmp_path / "run")
        decodes.clear()
        return opened, store

    with ExitStack() as stack:
        yield lambda: open_run(stack)


@pytest.mark.parametrize(
    ("container", "sizes", "options"),
    [
        (Path, (SIDE,), {}),
        (Path, (SIDE,), {"resize": 8}),
        (Path, (SIDE, 140), {"resize": 8}),
        (as_parquet, (SIDE,), {}),
    ],
)
def test_a_run_decodes_each_image_once(tmp_path, decodes, container, sizes, options):
    data, others, test = (container(write_images(tmp_path / f"set{k}", k, sizes)) for k in range(3))
    options = OPTIONS | options | {"eval_data": others, "test_data": test, "test_targets": np.arange(N) % 3}
    with driver.Driver(*settings_of(options | {"model": network(), "data": data})) as call:
        call.opened.problem()
        decodes.clear()  # The checks have sampled some rows.
        call.complete(call.open(tmp_path / "run"))
        assert open_nameless_files(tmp_path) == []
    assert len(decodes) == 3 * N
    assert all(name.startswith("concap-decode") for name in decodes) and len(set(decodes)) <= 3
    expected = read(data, preprocessing=Preprocessing(scale=1 / 255, resize=options.get("resize")))
    store = open_store(tmp_path / "run")
    assert store.manifest.fingerprints["data"] == expected.fingerprint
    np.testing.assert_array_equal(store.model_rows(slice(0, N)), expected.values)


def test_one_worker_decodes_on_no_other_thread(tmp_path, decodes):
    cs.capacity(network(), write_images(tmp_path / "images"), tmp_path / "run", resize=8, **OPTIONS | {"workers": 1})
    assert set(decodes) == {threading.current_thread().name}


def test_unselected_files_are_not_decoded_even_if_they_are_turned(tmp_path, decodes):
    exif = Image.Exif()
    exif[274] = 6
    points = read(write_images(tmp_path / "images", exif=exif), selection=Selection(samples=5), decoder=on_threads(1e9))
    assert len(decodes) == 1 + 5  # The first file gives the shape.
    assert f"{N} of the images are turned" in points.said


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
def test_the_header_gives_the_size_of_a_turned_image(tmp_path, suffix):
    upright = Image.fromarray(np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8))
    expected = []
    for orientation in range(1, 9):
        exif, path = Image.Exif(), tmp_path / f"{orientation}.{suffix}"
        exif[274] = orientation
        (upright if orientation < 5 else upright.transpose(Image.Transpose.ROTATE_90)).save(path, exif=exif)
        expected.append(ImageOps.exif_transpose(Image.open(io.BytesIO(path.read_bytes()))))
    np.testing.assert_array_equal(read(tmp_path).values, np.stack(expected).transpose(0, 3, 1, 2))


@pytest.mark.parametrize("container", [Path, as_parquet])
@pytest.mark.parametrize("room", [0, 10**9])
def test_threads_give_the_values_and_the_fingerprint_of_the_plain_pixels(tmp_path, container, room):
    folder = write_images(tmp_path / "images")
    plain = read(np.stack([Image.open(path) for path in sorted(folder.iterdir())]).transpose(0, 3, 1, 2))
    points = read(container(folder), decoder=on_threads(room, tmp_path))
    assert points.fingerprint == plain.fingerprint
    np.testing.assert_array_equal(points.values, plain.values)


@pytest.mark.parametrize(("container", "name"), [(Path, "63.jpg"), (as_parquet, "row 63 ")])
@pytest.mark.parametrize("n_bytes", [10, -200])
def test_the_first_bad_file_is_named(tmp_path, container, name, n_bytes):
    folder = write_images(tmp_path / "images")
    for path in sorted(folder.iterdir())[63:]:  # The header, or only the pixels, are cut short.
        path.write_bytes(path.read_bytes()[:n_bytes])
    with pytest.raises(cs.InputError, match=f"Could not read .*{name}"):
        read(container(folder), decoder=on_threads())
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("concap-decode")]


def test_a_processor_takes_one_image_at_a_time_and_its_remarks_arrive(tmp_path, decodes):
    class Processor:
        takes, busy = "image", threading.Lock()

        def encode_images(self, images):
            assert self.busy.acquire(blocking=False)
            time.sleep(0.001)
            self.busy.release()
            note(f"Encoded on {threading.current_thread().name}.")
            return {"pixel_values": np.stack(images).astype(np.float32)}

    points = read(write_images(tmp_path / "images"), encoder=Processor(), decoder=on_threads(10**9, tmp_path))
    assert "Encoded on concap-decode" in points.said and len(decodes) == 2 + N


def test_items_start_early_only_within_the_memory_bound():
    started = []
    for at in on_threads().map(lambda at: started.append(at) or at, np.array([20 << 20] * 6 + [1 << 30] * 3)):
        time.sleep(0.005)
        assert max(started) <= (at + 1 if at < 5 else at)


def test_a_larger_budget_keeps_every_thread_busy_with_large_images():
    together = threading.Barrier(4, timeout=30)
    decoder = Decoder(lambda: 4, memory=10**10)
    assert sorted(decoder.map(lambda _: together.wait(), np.array([50 << 20] * 4))) == [0, 1, 2, 3]


def test_the_kept_pixels_are_private_and_gone_after_the_copy(tmp_path, copying, decodes):
    call, store = copying()
    (link,) = [link for link in Path("/proc/self/fd").iterdir() if link.resolve() in open_nameless_files(tmp_path)]
    assert link.stat().st_mode & 0o077 == 0 and [path.name for path in tmp_path.iterdir()] == ["images"]
    call.prepare(store)
    assert decodes == [] == open_nameless_files(tmp_path)
    copying()  # This only joins the run.
    assert open_nameless_files(tmp_path) == []


@pytest.mark.parametrize("cause", ["ram", "little room", "room lost", "quota"])
def test_without_a_disk_to_spare_the_images_are_decoded_again(tmp_path, monkeypatch, copying, decodes, cause):
    disk_of, write_block = Disk.of, RunStore.write_block

    def write_within_quota(store, stage, *arguments):
        if stage == "points" and open_nameless_files(tmp_path):
            raise OSError(errno.EDQUOT, "Disk quota exceeded")
        return write_block(store, stage, *arguments)

    if cause == "ram":
        monkeypatch.setattr(driver, "is_in_ram", lambda folder: True)
    elif cause == "little room":
        monkeypatch.setattr(Plan, "disk", 10**9)
        monkeypatch.setattr(Disk, "of", lambda out: replace(disk_of(out), free_bytes=10**9 + 2 * N * 3 * SIDE**2 - 1))
    elif cause == "room lost":
        monkeypatch.setattr(
            Disk, "of", lambda out: Disk(tmp_path, 0, 0) if open_nameless_files(out.parent) else disk_of(out)
        )
    else:
        monkeypatch.setattr(RunStore, "write_block", write_within_quota)
    call, store = copying()
    call.prepare(store)
    assert len(decodes) == N and not store.missing("points")


def test_a_full_disk_only_ends_the_keeping():
    with Path("/dev/full").open("r+b", buffering=0) as file:
        kept, row = KeptRows(file), np.ones((1, 4))
        kept.append(row)
        assert file.closed and not kept.take(0, row)
