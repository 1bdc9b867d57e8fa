"""The same numbers in any container, and one message for a file that is not what it claims."""

import gzip
import io
import struct
import subprocess
import sys
import zipfile
import zlib
from pathlib import Path

import dask.array as da
import h5py
import numpy as np
import pytest
import safetensors.torch
import scipy.io
import scipy.sparse
import torch
import zarr
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from PIL import Image

from concap_scale.data import arrays
from concap_scale.data.contents import Selection
from concap_scale.data.points import open_points
from concap_scale.data.preprocessing import Preprocessing
from concap_scale.data.sources import open_array, reference
from concap_scale.errors import InputError
from tests.data.support import read

X = np.random.default_rng(0).integers(0, 256, (11, 3, 4), dtype=np.uint8)
IDX_CODES = {"u1": 8, "i1": 9, "i2": 11, "i4": 12, "f4": 13, "f8": 14}


def idx_bytes(x):
    header = struct.pack(f">HBB{x.ndim}I", 0, IDX_CODES[x.dtype.str[1:]], x.ndim, *x.shape)
    return header + x.astype(x.dtype.newbyteorder(">")).tobytes()


def npy_bytes(x):
    buffer = io.BytesIO()
    np.save(buffer, x)
    return buffer.getvalue()


def write_hdf5(path, x):
    with h5py.File(path, "w") as file:
        file["train/x"] = x


def tensor(x):
    return torch.from_numpy(x.astype(x.dtype.newbyteorder("=")))


WRITERS = {
    "x.npy": np.save,
    "x.npy.gz": lambda path, x: path.write_bytes(gzip.compress(npy_bytes(x))),
    "x.npz": np.savez,
    "deflated.npz": np.savez_compressed,
    "x-idx": lambda path, x: path.write_bytes(idx_bytes(x)),
    "x-idx.gz": lambda path, x: path.write_bytes(gzip.compress(idx_bytes(x))),
    "x.h5": write_hdf5,
    "x.zarr": lambda path, x: zarr.create_array(path, data=x, chunks=(4, *x.shape[1:])),
    "v2.zarr": lambda path, x: zarr.create_array(path, data=x, zarr_format=2),
    "x.pt": lambda path, x: torch.save(tensor(x), path),
    "legacy.pt": lambda path, x: torch.save(tensor(x), path, _use_new_zipfile_serialization=False),
    "x.safetensors": lambda path, x: safetensors.torch.save_file({"x": tensor(x).contiguous()}, path),
}


def read_all(source, **options):
    with open_array(source, **options) as dataset:
        return dataset.read(0, dataset.shape[0])


def fingerprint(source):
    with open_points(source) as points:
        return points.scan()


@pytest.mark.parametrize("name", WRITERS)
@given(data=st.data())
def test_any_rows_of_any_array_read_back(name, tmp_path_factory, data):
    dtype = data.draw(st.sampled_from("<>")) + data.draw(st.sampled_from(list(IDX_CODES)))
    shape = data.draw(hnp.array_shapes(max_dims=4, max_side=5))
    x = np.random.default_rng(0).uniform(0, 127, shape).astype(dtype, order=data.draw(st.sampled_from("CF")))
    path = tmp_path_factory.mktemp("array") / name
    WRITERS[name](path, x)
    with open_array(path) as dataset:
        assert dataset.shape == x.shape
        for start, stop in data.draw(st.lists(st.tuples(st.integers(0, 6), st.integers(0, 6)), min_size=1, max_size=3)):
            rows = dataset.read(start, stop)
            assert rows.flags.c_contiguous and rows.dtype == dataset.dtype == x.dtype.newbyteorder("=")
            np.testing.assert_array_equal(rows, x[start:stop], strict=False)


def test_the_fingerprint_is_of_the_values_alone(tmp_path):
    sources = [X.tolist(), torch.from_numpy(X), torch.from_numpy(X).bfloat16().requires_grad_(), da.from_array(X, 4)]
    sources += [X.astype(">f8", order="F"), list(X), iter(X), scipy.sparse.coo_matrix(X.reshape(11, -1))]
    for name, write in WRITERS.items():
        write(tmp_path / name, X)
        sources.append(tmp_path / name)
    np.savetxt(tmp_path / "x.csv", X.reshape(11, -1), delimiter=",")
    (tmp_path / "make data.py").write_text(f"def build():\n    return {X.tolist()}\n")
    sources += [tmp_path / "x.csv", f"{tmp_path}/make data.py:build", np.load(tmp_path / "x.npy", mmap_mode="r")]
    assert {fingerprint(source) for source in sources} == {fingerprint(X)}
    assert len({fingerprint(x) for x in (X, X[::-1], X ^ (np.arange(4) == 3), X.reshape(33, 4))}) == 4
    assert fingerprint([[0.0]]) == fingerprint([[-0.0]])


@pytest.mark.parametrize("window", [1, 64, 1 << 24])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16, torch.bfloat16, torch.float64])
def test_saved_views_are_read_in_place(tmp_path, monkeypatch, window, dtype):
    monkeypatch.setattr(arrays, "_WINDOW_BYTES", window)
    x = torch.from_numpy(X).to(dtype)
    views = {"other": x + 1, "t": x.permute(2, 0, 1), "step": x[3::2, 1:], "wide": x[:, :1].expand(11, 5, 4)}
    torch.save({"views": views}, tmp_path / "x.pt")
    for key, view in views.items():
        with open_array(f"{tmp_path}/x.pt:views/{key}") as dataset:
            assert isinstance(dataset, arrays.RawArray)
            np.testing.assert_array_equal(dataset.read(1, 4), view[1:4].double().numpy())


def test_a_torch_file_that_was_zipped_again_reads_right(tmp_path):
    torch.save({"a": torch.zeros(50), "b": torch.from_numpy(X)}, tmp_path / "x.pt")
    with zipfile.ZipFile(tmp_path / "x.pt") as old, zipfile.ZipFile(tmp_path / "again.pt", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    np.testing.assert_array_equal(read_all(f"{tmp_path}/again.pt:b"), X)


def test_a_saved_pair_brings_its_targets(tmp_path):
    torch.save((torch.from_numpy(X), torch.arange(11) % 3), tmp_path / "pair.pt")
    with open_points(tmp_path / "pair.pt", selection=Selection(limit=4)) as points:
        assert points.targets.tolist() == [0, 1, 2, 0]
        np.testing.assert_array_equal(points.read(0, 4), X[:4])


def test_pickles_need_the_flag(tmp_path):
    torch.save(torch.utils.data.TensorDataset(torch.from_numpy(X)), tmp_path / "set.pt")
    np.save(tmp_path / "objects.npy", X.astype(object))
    for name in ("set.pt", "objects.npy"):
        with pytest.raises(InputError, match="--allow-pickle"):
            read_all(tmp_path / name)
        np.testing.assert_array_equal(read_all(tmp_path / name, allow_pickle=True), X)


@pytest.mark.parametrize("name", ["a:b.npz", "two.h5", "two.zarr", "two.pt", "two.safetensors"])
def test_keys_are_listed_and_chosen(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    members = {"train/x": X, "y": X[:, 0, 0].copy()}
    tensors = {key: torch.from_numpy(x) for key, x in members.items()}
    if name.endswith("h5"):
        with h5py.File(name, "w") as file:
            file.update(members)
    elif name.endswith("zarr"):
        for key, x in members.items():
            zarr.open_group(name).create_array(key, data=x)
    elif name.endswith("npz"):
        np.savez(name, **members)
    else:
        (torch.save if name.endswith("pt") else safetensors.torch.save_file)(tensors, name)
    for spec in (name, f"{name}:z"):
        with pytest.raises(InputError, match=r"train/x \(11, 3, 4\), y \(11,\)"):
            read_all(spec)
    spec = reference(f"{name}:/train/x")
    monkeypatch.chdir("/")
    np.testing.assert_array_equal(read_all(spec), X)
    assert reference(X) is None


@pytest.mark.parametrize("name", [name for name in WRITERS if "zarr" not in name])
@pytest.mark.parametrize("kept", [0, 0.02, 0.5, 0.9])
def test_a_file_cut_short_is_refused(tmp_path, name, kept):
    path = tmp_path / name
    WRITERS[name](path, X)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(InputError, match=name):
        read_all(path)


def test_a_flipped_bit_under_gzip_is_refused(tmp_path):
    packed = bytearray(gzip.compress(idx_bytes(np.tile(X, (99, 1, 1))), compresslevel=0))
    packed[-100] ^= 1
    (tmp_path / "x.gz").write_bytes(packed)
    with pytest.raises(InputError, match="CRC"):
        read_all(tmp_path / "x.gz")


def test_a_small_file_that_claims_a_huge_array_is_refused_on_opening(tmp_path):
    shape, npy = (10**6, 10**5), io.BytesIO()
    np.lib.format.write_array_header_1_0(npy, {"descr": "<f4", "fortran_order": True, "shape": shape})
    idx = struct.pack(">HBBII", 0, 8, 2, *shape)
    header = b'{"x":{"dtype":"F32","shape":[1000000,100000],"data_offsets":[0,400000000000]}}'
    files = {"x.npy": npy.getvalue(), "idx": idx, "idx.gz": gzip.compress(idx)}
    for name, content in (files | {"x.safetensors": struct.pack("<Q", len(header)) + header}).items():
        (tmp_path / name).write_bytes(content)
    with zipfile.ZipFile(tmp_path / "x.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", npy.getvalue())
    for name, chunks in (("x.h5", None), ("chunked.h5", (100, 100))):
        with h5py.File(tmp_path / name, "w") as file:
            file.create_dataset("x", shape, "f4", chunks=chunks)
    zarr.create_array(tmp_path / "x.zarr", shape=shape, dtype="f4")
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match=r"header of .*\(1000000, 100000\)"), open_array(path):
            pass


def test_a_pass_over_gzip_unpacks_it_once(tmp_path, monkeypatch):
    x = np.random.default_rng(0).integers(0, 256, (200, 1000), dtype=np.uint8)
    WRITERS["x-idx.gz"](tmp_path / "x.gz", x)
    rewinds = []
    rewind = gzip._GzipReader._rewind
    monkeypatch.setattr(gzip._GzipReader, "_rewind", lambda self: (rewinds.append(1), rewind(self)))
    with open_array(tmp_path / "x.gz") as dataset:
        np.testing.assert_array_equal(np.concatenate([dataset.read(i, i + 7) for i in range(0, 200, 7)]), x)
        assert not rewinds
        np.testing.assert_array_equal(dataset.read(0, 2), x[:2])
        assert rewinds


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("nowhere.npy", "does not exist"),
        ("nowhere.h5:x", "does not exist"),
        ("data.py", "Name the function"),
        (np.zeros((0, 3)), "at least one row"),
        (np.float32(1), "at least one row"),
        (np.ones((2, 2), complex), "complex128"),
        ([[1, 2], [3]], "differ in length"),
        ({"x": X}, "keys x"),
        (None, "NoneType"),
        (np.broadcast_to(0, (2**31, 1)), "past the limit"),
    ],
)
def test_what_is_no_array_is_refused(source, message):
    with pytest.raises(InputError, match=message), open_array(source):
        pass


def test_reading_files_does_not_import_torch(tmp_path):
    WRITERS["x.safetensors"](tmp_path / "x.safetensors", X)
    code = (
        "import sys; from concap_scale.data.sources import open_array\n"
        "with open_array(sys.argv[1]) as x: print(x.read(0, 11).sum(), 'torch' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", code, tmp_path / "x.safetensors"], text=True)
    assert output.split() == [str(X.sum()), "False"]


def test_cifar_batches(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (5, 3, 32, 32), dtype=np.uint8)
    labels = np.array([[3], [9], [0], [1], [1]], np.uint8)
    records = np.hstack([labels, images.reshape(5, -1)])
    records[:2].tofile(tmp_path / "data_batch_1.bin")
    records[2:].tofile(tmp_path / "data_batch_2.bin")
    np.hstack([labels, labels + 90, records[:, 1:]]).tofile(tmp_path / "test.bin")
    for source, expected in ((tmp_path, labels), (tmp_path / "test.bin", labels + 90)):
        points = read(source)
        np.testing.assert_array_equal(points.values, images)
        np.testing.assert_array_equal(points.targets, expected[:, 0])
    assert read(tmp_path).codes == ["missing_parts"]
    records.ravel()[:-1].tofile(tmp_path / "test.bin")
    with pytest.raises(InputError, match="not a CIFAR batch"):
        read_all(tmp_path / "test.bin")


def save_image(path: Path, values):
    path.parent.mkdir(exist_ok=True, parents=True)
    Image.fromarray(values).save(path)


def test_an_image_folder_equals_its_array(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (4, 6, 5, 3), dtype=np.uint8)
    images[1] = images[1, :, :, :1]
    save_image(tmp_path / "cat/a.png", images[0])
    save_image(tmp_path / "cat/b.PNG", images[1, :, :, 0])
    save_image(tmp_path / "cat/more/a.bmp", images[2])
    save_image(tmp_path / "dog/a.png", np.dstack([images[3], images[3, :, :, 0]]))
    save_image(tmp_path / "cat/.ipynb_checkpoints/a.png", images[0])
    (tmp_path / "dog/._a.png").write_text("resource fork")
    (tmp_path / "notes.txt").write_text("notes")
    with open_points(tmp_path) as points:
        assert points.targets.tolist() == [0, 0, 0, 1]
        assert points.scan() == fingerprint(images.transpose(0, 3, 1, 2))
    (tmp_path / "cow").mkdir()
    with open_points(tmp_path) as points:
        assert points.targets.tolist() == [0, 0, 0, 2]


def test_images_of_several_sizes_need_resize(tmp_path):
    images = [np.random.default_rng(n).integers(0, 256, (n, 9), dtype=np.uint8) for n in (6, 8)]
    for image in images:
        save_image(tmp_path / f"{len(image)}.png", image)
    with pytest.raises(InputError, match="--resize"):
        read_all(tmp_path)
    steps = Preprocessing(scale=0.5, resize=4)
    with open_points(tmp_path, preprocessing=steps) as points:
        assert points.targets is None
        np.testing.assert_array_equal(points.read(0, 2), [steps.apply(x[None, None])[0] for x in images])
    (tmp_path / "broken.png").write_text("not an image")
    with pytest.raises(InputError, match=r"broken\.png"):
        read_all(tmp_path)


def write_matlab_hdf5(path, variables):
    """As MATLAB's `save -v7.3` lays arrays out."""
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, x in variables.items():
            if scipy.sparse.issparse(x):
                node = file.create_group(name)
                node.update({"data": x.data, "ir": x.indices.astype("u8"), "jc": x.indptr.astype("u8")})
                node.attrs["MATLAB_sparse"] = x.shape[0]
            else:
                node = file.create_dataset(name, data=np.atleast_2d(x).T)
            node.attrs["MATLAB_class"] = np.bytes_("double")
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


@pytest.mark.parametrize("write", [write_matlab_hdf5, scipy.io.savemat])
def test_matlab_files_are_read_as_matlab_shows_them(tmp_path, write):
    path, flat, y = tmp_path / "x.mat", X.reshape(11, -1) * 1.0, np.arange(11) % 3
    write(path, {"X": X * 1.0, "S": scipy.sparse.csc_array(flat), "y": y * 1.0})
    np.testing.assert_array_equal(read_all(f"{path}:S"), flat)
    for points in (open_points(f"{path}:X", f"{path}:y"), open_points(path, drop_column=["S"])):
        with points as found:
            np.testing.assert_array_equal(found.read(2, 7), X[2:7])
            np.testing.assert_array_equal(found.targets, y)


def test_matlab_structs_and_version_4(tmp_path):
    scipy.io.savemat(tmp_path / "struct.mat", {"set": {"x": X, "name": "digits"}})
    np.testing.assert_array_equal(read_all(f"{tmp_path}/struct.mat:set/x"), X)
    scipy.io.savemat(tmp_path / "old.mat", {"x": X[0] * 1.0}, format="4")
    np.testing.assert_array_equal(read_all(tmp_path / "old.mat"), X[0])


@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "dia"])
def test_a_sparse_npz_is_a_matrix(tmp_path, layout):
    scipy.sparse.save_npz(tmp_path / "x.npz", scipy.sparse.coo_array(X[0]).asformat(layout))
    np.testing.assert_array_equal(read_all(tmp_path / "x.npz"), X[0])


def png_16_bits(colour_type, n_channels):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 1, 1, 16, colour_type, 0, 0, 0))
    values = chunk(b"IDAT", zlib.compress(b"\0" + struct.pack(">H", 4000) * n_channels))
    return b"\x89PNG\r\n\x1a\n" + header + values + chunk(b"IEND", b"")


@pytest.mark.filterwarnings("error::concap_scale.errors.ConcapWarning")
def test_deep_images_keep_their_depth_or_are_refused(tmp_path):
    (tmp_path / "a.png").write_bytes(png_16_bits(0, 1))
    assert read_all(tmp_path).ravel().tolist() == [4000]
    for content in (png_16_bits(2, 3), png_16_bits(4, 2), png_16_bits(6, 4), b"P6 1 1 65535 " + b"\x0f\x0f" * 3):
        (tmp_path / "a.png").write_bytes(content)
        with pytest.raises(InputError, match=r"a\.png has 16 bits"):
            read_all(tmp_path)
        assert read(tmp_path).values.ravel().tolist() == [4000 >> 8] * 3


def test_a_chunk_that_is_not_there_is_refused(tmp_path):
    zarr.create_array(tmp_path / "x.zarr", data=X, chunks=(4, 3, 4))
    write_hdf5(tmp_path / "x.h5", X)
    assert read(tmp_path / "x.zarr").codes == read(tmp_path / "x.h5").codes == []
    (tmp_path / "x.zarr/c/1/0/0").unlink()
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("x", X.shape, X.dtype, chunks=(4, 3, 4))[:8] = X[:8]
    for name in ("x.zarr", "x.h5"):
        assert "2 of its 3 chunks" in read(tmp_path / name).said
