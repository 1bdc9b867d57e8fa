import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st

from concap_scale.stages.stage3_records import SolverRecords
from concap_scale.store.arrays import ArraySpec, ChunkedArray
from concap_scale.store.checked import open_checked
from concap_scale.store.metadata import Damaged
from concap_scale.store.records import Records
from tests.store.runs import HARMS, flip


def written(folder, values, chunks, compressed=False, sharded=False):
    """`sharded` is the number of rows of chunks in a file."""
    shard = (sharded * chunks[0], values.shape[1]) if sharded else ()
    spec = ArraySpec(values.shape, values.dtype.name, chunks, compressed, shard, "seal")
    array = ChunkedArray(folder / "array", spec, folder)
    array.create()
    array.write(values)
    return array


sizes = st.integers(1, 12)


@given(
    shape=st.lists(sizes, min_size=2, max_size=3),
    chunks=st.tuples(sizes, sizes),
    dtype=st.sampled_from(["bool", "uint8", "uint16", "uint32", "int64", "float32", "float64"]),
    compressed=st.booleans(),
    sharded=st.integers(0, 3),
    seed=st.integers(0, 99),
)
def test_zarr_and_we_read_what_was_written(tmp_path_factory, shape, chunks, dtype, compressed, sharded, seed):
    rng = np.random.default_rng(seed)
    values = rng.integers(0, 3, shape).astype(dtype)
    array = written(tmp_path_factory.mktemp("array"), values, chunks, compressed, sharded)
    np.testing.assert_array_equal(zarr.open(array.path, mode="r")[:], values, strict=True)
    rows, columns = np.flatnonzero(rng.random(shape[0]) < 0.5), slice(*sorted(rng.integers(0, shape[1] + 1, 2)))
    np.testing.assert_array_equal(array.read(rows, columns), values[rows][:, columns], strict=True)


@pytest.mark.parametrize("selection", [np.array([5, 1]), np.array([-1]), np.array([7]), slice(0, 6, 2)])
def test_a_selection_that_would_read_wrong_is_an_error(tmp_path, selection):
    with pytest.raises(ValueError, match=r"ascend|step"):
        written(tmp_path, np.arange(7), (4,)).read(selection)


def test_part_of_a_chunk_cannot_be_written(tmp_path):
    with pytest.raises(ValueError, match="whole chunks"):
        written(tmp_path, np.arange(7), (4,)).write(np.arange(3), slice(0, 3))


@pytest.mark.parametrize(("compressed", "sharded"), [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize("harm", HARMS)
def test_a_harmed_chunk_of_zeros_is_never_read(tmp_path, harm, compressed, sharded):
    array = written(tmp_path, np.zeros((8, 8), np.uint8), (4, 4), compressed, sharded)
    view = open_checked(array, symmetric=False)
    HARMS[harm](array.chunk_path((1, 0)))
    for read in (array.read, lambda: view[:]):
        with pytest.raises(Damaged, match="c/1/0"):
            read()


def test_every_flipped_bit_of_a_chunk_or_of_its_metadata_is_noticed(tmp_path):
    array = written(tmp_path, np.arange(6, dtype=np.uint16).reshape(2, 3), (2, 3), compressed=True)
    for path, check in ((array.chunk_path((0, 0)), array.read), (array.path / "zarr.json", array.check_metadata)):
        for at in range(path.stat().st_size):
            flip(path, at, 1 << at % 8)
            with pytest.raises(Damaged):
                check()
            flip(path, at, 1 << at % 8)
        check()


def test_every_flipped_bit_of_a_shard_is_noticed_and_half_a_shard_cannot_be_written(tmp_path):
    array = written(tmp_path, np.arange(10, dtype=np.uint8).reshape(2, 5), (2, 3), compressed=True, sharded=True)
    for at in range((path := array.chunk_path((0, 0))).stat().st_size):
        flip(path, at, 1 << at % 8)
        with pytest.raises(Damaged):
            array.read()
        flip(path, at, 1 << at % 8)
    with pytest.raises(ValueError, match="whole shards"):
        array.write(np.zeros((2, 3), np.uint8), slice(0, 2), slice(0, 3))


def test_a_shard_that_is_filled_in_parts_appears_only_when_it_is_whole(tmp_path):
    values = np.arange(22).reshape(11, 2)
    array = written(tmp_path, np.zeros_like(values), (2, 2), sharded=3)
    with array.filling(slice(6, 11)) as add:
        for rows in (slice(6, 8), slice(8, 11)):
            add(values[rows], rows)
            assert not array.read().any()
    np.testing.assert_array_equal(array.read()[6:], values[6:])
    with pytest.raises(ValueError, match="whole shards"), array.filling(slice(2, 6)):
        pass


def test_the_arrays_of_two_records_cannot_change_places(tmp_path):
    records = Records(tmp_path / "a" / "b", tmp_path)
    for step in range(2):
        records.save(f"step{step}", {"basis": np.full(3, step)})
    (records.path / "step0/basis/c/0").replace(records.path / "step1/basis/c/0")
    with pytest.raises(Damaged, match="not written for this place"):
        records.load("step1")


def test_a_sound_chunk_of_another_size_is_refused(tmp_path):
    array = written(tmp_path, np.arange(8), (4,))
    array.chunk_path((0,)).write_bytes(b"".join(array.encode(np.arange(3))))
    with pytest.raises(Damaged, match="wrong size"):
        array.read()


def test_records_with_empty_arrays_round_trip(tmp_path):
    records, arrays = Records(tmp_path / "a" / "b", tmp_path), {"none": np.empty(0), "thin": np.empty((5, 0), "f4")}
    records.save("record", arrays, note=1)
    assert records.document("record")["note"] == 1
    for name, values in records.load("record").items():
        np.testing.assert_array_equal(values, arrays[name], strict=True)
        assert zarr.open(tmp_path / "a", mode="r")[f"b/record/{name}"].shape == values.shape


def test_a_checkpoint_written_again_takes_those_that_rest_on_it(tmp_path):
    records, one = SolverRecords(tmp_path / "a" / "b", tmp_path), {"x": np.ones(1)}
    names = ["subspace3", "after3-batch0-step0", *(f"batch0-step{k}" for k in (1, 2, 10)), "batch1-step5", "result"]
    for name in names:
        records.save(name, one)
    assert records.names()[1:4] == names[2:5]
    records.save("batch0-step2", one)
    records.save("subspace3", one)
    assert set(names) - set(records.names()) == {"batch0-step10", "after3-batch0-step0"}
