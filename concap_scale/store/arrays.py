"""Reads and writes the chunks of zarr arrays on the calling thread, and checks each one that it reads.

The zarr library can read everything. Chunks go through the codecs here instead, for three reasons: zarr reads
a missing chunk as zeros, it skips writing a chunk of zeros, and it decodes on a thread pool of its own that
neither `--workers` nor the memory plan can see. The metadata is spelt out so that no zarr release can change it.
"""

import contextlib
import functools
import io
import itertools
import json
import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import google_crc32c
import numpy as np
import xxhash
from numcodecs import Blosc

from concap_scale.data.preprocessing import Preprocessing
from concap_scale.files import exists, replacing, write_file
from concap_scale.store.metadata import METADATA, Damaged, read_metadata

ChunkIndex = tuple[int, ...]
Positions = slice | np.ndarray  # an array of positions ascends

# Shuffling bits leaves a label only the ceil(log2 U) bits that it uses.
BLOSC = Blosc("lz4", 1, Blosc.BITSHUFFLE, blocksize=1 << 18)
ABSENT = 2**64 - 1  # in a shard's table, for a chunk beyond the edge of the array
MISPLACED = "was not written for this place in this run"


@dataclass(frozen=True)
class Scaling:
    """How points that are stored in 8 bits become float32: `(x * scale + shift - mean) / std`, by channel."""

    dtype: str
    scale: float
    shift: float
    mean: tuple[float, ...] | None
    std: tuple[float, ...] | None


@dataclass(frozen=True)
class ArraySpec:
    """The shape and type of an array, and how it is cut into chunks and files."""

    shape: tuple[int, ...]
    dtype: str
    leading_chunks: tuple[int, ...]  # the remaining axes are not split
    compressed: bool = False
    # These are left out of the repr, which names the array's content and not its files.
    shard: tuple[int, ...] = field(default=(), repr=False)  # of a file along those axes; none for a file per chunk
    seal: str = field(default="", repr=False)  # names the run and the array in each shard, unless it is empty
    scaling: Scaling | None = field(default=None, repr=False)

    @functools.cached_property
    def chunks(self) -> tuple[int, ...]:
        wanted = self.leading_chunks + self.shape[len(self.leading_chunks) :]
        return tuple(max(1, min(size, length)) for size, length in zip(wanted, self.shape, strict=True))

    @functools.cached_property
    def per_file(self) -> tuple[int, ...]:
        """The chunks that one file holds along each of the leading axes."""
        sizes = zip(self.shard or self.leading_chunks, self.shape, self.chunks, strict=False)
        return tuple(max(1, math.ceil(min(size, length) / chunk)) for size, length, chunk in sizes)

    @functools.cached_property
    def file_shape(self) -> tuple[int, ...]:
        leading = tuple(count * size for count, size in zip(self.per_file, self.chunks, strict=False))
        return leading + self.chunks[len(leading) :]


def _crc32c(body: bytes | np.ndarray) -> bytes:
    return int(google_crc32c.value(body)).to_bytes(4, "little")


def _verified(raw: np.ndarray, path: Path) -> np.ndarray:
    """Return `raw` without the checksum at its end, once it has passed it."""
    body = raw[:-4]
    if not body.size:
        raise Damaged(path, "is empty")
    if _crc32c(body) != raw[-4:].tobytes():
        raise Damaged(path, "fails its checksum")
    return body


def metadata_of(spec: ArraySpec) -> dict[str, object]:
    dtype = np.dtype(spec.dtype)
    plain = {"name": "bytes", **({"configuration": {"endian": "little"}} if dtype.itemsize > 1 else {})}
    blosc = {"cname": BLOSC.cname, "clevel": BLOSC.clevel, "shuffle": "bitshuffle", "blocksize": BLOSC.blocksize}
    compressor = {"name": "blosc", "configuration": {"typesize": dtype.itemsize, **blosc}}
    compressors = [compressor] if spec.compressed else []
    codecs: list[object] = [plain, *compressors, {"name": "crc32c"}]
    if spec.shard:
        index = [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}]
        inner = list(map(int, spec.chunks))
        shard = {"chunk_shape": inner, "codecs": codecs, "index_codecs": index, "index_location": "end"}
        codecs = [{"name": "sharding_indexed", "configuration": shard}]
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": list(map(int, spec.shape)),
        "data_type": dtype.name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": list(map(int, spec.file_shape))}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
        "fill_value": dtype.type(0).item(),
        "codecs": codecs,
        "storage_transformers": [],
        "attributes": {},
    }


def _pieces(selection: Positions, length: int, size: int) -> Iterator[tuple[int, Positions, slice]]:
    """Along one axis: each chunk that is touched, what to take from it, and where that goes."""
    if isinstance(selection, slice):
        start, stop, step = selection.indices(length)
        if step != 1:
            raise ValueError(f"{selection} has a step")
        for chunk in range(start // size, math.ceil(stop / size)):
            low, high = max(start, chunk * size), min(stop, (chunk + 1) * size)
            yield chunk, slice(low - chunk * size, high - chunk * size), slice(low - start, high - start)
    else:
        if (np.diff(selection.astype(np.int64), prepend=0, append=length - 1) < 0).any():
            raise ValueError(f"positions must ascend from 0 to at most {length - 1}")
        chunks, firsts, counts = np.unique(selection // size, return_index=True, return_counts=True)
        for chunk, first, count in zip(chunks.tolist(), firsts.tolist(), counts.tolist(), strict=True):
            yield chunk, selection[first : first + count] - chunk * size, slice(first, first + count)


class ChunkedArray:
    """One array of a run. `checksums`, if given, are those that its chunks along the first axis were written with."""

    def __init__(self, path: Path, spec: ArraySpec, staging: Path, checksums: Sequence[str] = ()) -> None:
        self.path, self.spec, self._staging, self._checksums = path, spec, staging, checksums
        self.shape, self.dtype = spec.shape, np.dtype(spec.dtype).newbyteorder("<")

    def create(self) -> None:
        write_file(self.path / METADATA, json.dumps(metadata_of(self.spec), indent=1).encode(), staging=self._staging)

    def check_metadata(self) -> None:
        if read_metadata(self.path) | {"attributes": {}} != metadata_of(self.spec):
            raise Damaged(self.path / METADATA, "disagrees with the manifest")

    def chunk_path(self, index: ChunkIndex) -> Path:
        """Return the file that holds a chunk."""
        return self._path_at(self._place(index))

    def _place(self, index: ChunkIndex) -> ChunkIndex:
        """Return the position of a chunk's file among the array's files, along every axis."""
        leading = tuple(at // count for at, count in zip(index, self.spec.per_file, strict=False))
        return leading + (0,) * (len(self.shape) - len(leading))

    def _within(self, index: ChunkIndex) -> ChunkIndex:
        return tuple(at % count for at, count in zip(index, self.spec.per_file, strict=False))

    def _path_at(self, place: ChunkIndex) -> Path:
        return self.path.joinpath("c", *map(str, place))

    def _seal(self, place: ChunkIndex) -> bytes:
        """Return a hash of the shard's run and place. It tells the shard from another whose checksums are as sound."""
        name = "/".join([self.spec.seal, "c", *map(str, place)])
        return xxhash.xxh3_128_digest(name.encode()) if self.spec.seal else b""

    def chunks_in(self, *selection: Positions) -> Iterator[ChunkIndex]:
        for parts in self._parts(selection):
            yield tuple(part[0] for part in parts)

    def _parts(self, selection: tuple[Positions, ...]) -> Iterator[tuple[tuple[int, Positions, slice], ...]]:
        if 0 in self.shape:
            return iter(())
        whole = selection + (slice(None),) * (len(self.spec.leading_chunks) - len(selection))
        return itertools.product(*map(_pieces, whole, self.shape, self.spec.chunks))

    @contextlib.contextmanager
    def _opened(self, index: ChunkIndex) -> Iterator[tuple[io.BufferedReader, int]]:
        """Open a chunk's file at the chunk, and give it with the number of bytes that the chunk takes there."""
        path = self.chunk_path(index)
        try:
            exists(path)  # waits for a file that another host has made
            file = path.open("rb")
        except (FileNotFoundError, NotADirectoryError):
            raise Damaged(path, "is missing") from None
        with file:
            start, size = 0, os.fstat(file.fileno()).st_size
            if self.spec.shard and size:  # the file ends in its seal, and a table of each chunk's offset and size
                seal = self._seal(self._place(index))
                end_bytes = len(seal) + 16 * math.prod(self.spec.per_file) + 4
                if size < end_bytes:
                    raise Damaged(path, "has the wrong size")
                file.seek(size - end_bytes)
                found, table = file.read(len(seal)), _verified(np.frombuffer(file.read(), np.uint8), path)
                if found != seal:
                    raise Damaged(path, MISPLACED)
                start, size = table.view("<u8").reshape(*self.spec.per_file, 2)[self._within(index)].tolist()
                if start == ABSENT:
                    raise Damaged(path, "lacks a chunk")
            file.seek(start)
            yield file, size

    def checksum(self, index: ChunkIndex) -> bytes:
        """Return the checksum that is stored with a chunk. The chunk itself is not read."""
        with self._opened(index) as (file, size):
            file.seek(max(0, size - 4), os.SEEK_CUR)
            return file.read(4)

    def payload(self, index: ChunkIndex) -> np.ndarray:
        """Return a chunk's bytes before decompression, once they have passed the checksum."""
        with self._opened(index) as (file, size):
            raw = np.empty(size, np.uint8)
            raw = raw[: file.readinto(raw.data)]
        path = self.chunk_path(index)
        body = _verified(raw, path)
        if self._checksums and raw[-4:].tobytes().hex() != self._checksums[index[0]]:
            raise Damaged(path, MISPLACED)
        size = int.from_bytes(body[4:8].tobytes(), "little") if self.spec.compressed else body.size
        if size != math.prod(self.spec.chunks) * self.dtype.itemsize:
            raise Damaged(path, "has the wrong size")
        return body

    def read_chunk(self, index: ChunkIndex) -> np.ndarray:
        body = self.payload(index)
        if self.spec.compressed:
            return np.asarray(BLOSC.decode(body, out=np.empty(self.spec.chunks, self.dtype)))
        return body.view(self.dtype).reshape(self.spec.chunks)

    def encode(self, chunk: np.ndarray) -> tuple[bytes, bytes]:
        """Return the two parts of a stored chunk: the payload and its checksum."""
        chunk = np.ascontiguousarray(chunk, self.dtype)
        body = BLOSC.encode(chunk) if self.spec.compressed else chunk.reshape(-1).view(np.uint8)
        return body, _crc32c(body)  # type: ignore[return-value]  # an array of bytes serves as bytes do

    def _shape_of(self, selection: tuple[Positions, ...]) -> tuple[int, ...]:
        leading = tuple(
            len(range(length)[chosen] if isinstance(chosen, slice) else chosen)
            for chosen, length in zip(selection, self.shape, strict=False)
        )
        return leading + self.shape[len(leading) :]

    def read(self, *selection: Positions) -> np.ndarray:
        """Read the outer product of the selections along the first axes. A lost chunk raises `Damaged`."""
        out = np.empty(self._shape_of(selection), self.dtype)
        for parts in self._parts(selection):
            piece = self.read_chunk(tuple(part[0] for part in parts))
            for axis, (_, taken, _) in enumerate(parts):
                # `take` keeps the rows contiguous, where indexing by columns would not.
                piece = piece[(slice(None),) * axis + (taken,)] if isinstance(taken, slice) else piece.take(taken, axis)
            if piece.shape == out.shape == self.spec.chunks:
                return piece
            out[tuple(part[2] for part in parts)] = piece
        return out

    def write(self, values: np.ndarray, *region: slice) -> None:
        """Fill a region made of whole files. Chunks of zeros are written like any other."""
        self._require_whole(region, self.spec.file_shape, "shards" if self.spec.shard else "chunks")
        for place, chunks in itertools.groupby(self._chunks_of(values, region), lambda entry: self._place(entry[0])):
            with self._new_file(place) as put:
                for index, chunk in chunks:
                    put(index, chunk)

    @contextlib.contextmanager
    def filling(self, rows: slice) -> Iterator[Callable[[np.ndarray, slice], None]]:
        """Write the one shard that holds `rows`, a few chunks at a time. It appears when the `with` block ends."""
        self._require_whole((rows,), self.spec.file_shape, "shards")
        with self._new_file(self._place(next(self.chunks_in(rows)))) as put:

            def add(values: np.ndarray, part: slice) -> None:
                self._require_whole((part,), self.spec.chunks, "chunks")
                for index, chunk in self._chunks_of(values, (part,)):
                    put(index, chunk)

            yield add

    def _require_whole(self, region: tuple[slice, ...], sizes: tuple[int, ...], what: str) -> None:
        """Refuse a region that covers part of a file, since two writers of one file would undo each other's work."""
        for chosen, size, length in zip(region, sizes, self.shape, strict=False):
            start, stop, _ = chosen.indices(length)
            if start % size or (stop % size and stop != length):
                raise ValueError(f"{region} is not whole {what} of {self.path}")

    @contextlib.contextmanager
    def _new_file(self, place: ChunkIndex) -> Iterator[Callable[[ChunkIndex, np.ndarray], None]]:
        table = np.full((*self.spec.per_file, 2), ABSENT, "<u8")
        with replacing(self._path_at(place), staging=self._staging) as file:

            def put(index: ChunkIndex, chunk: np.ndarray) -> None:
                body, checksum = self.encode(chunk)
                table[self._within(index)] = file.tell(), len(body) + len(checksum)
                file.writelines((body, checksum))

            yield put
            if self.spec.shard:
                file.writelines((self._seal(place), table.tobytes(), _crc32c(table.tobytes())))

    def _chunks_of(self, values: np.ndarray, region: tuple[slice, ...]) -> Iterator[tuple[ChunkIndex, np.ndarray]]:
        """Yield each chunk's index and its values, padded with zeros. A chunk is valid until the next is asked for."""
        if values.shape != self._shape_of(region):
            raise ValueError(f"{values.shape} values do not fill {region} of {self.path}")
        buffer = None
        for parts in self._parts(region):
            chunk = piece = values[tuple(part[2] for part in parts)]
            if piece.shape != self.spec.chunks or not piece.flags.c_contiguous:
                if buffer is None or piece.shape != self.spec.chunks:
                    buffer = np.zeros(self.spec.chunks, self.dtype)
                chunk = buffer
                chunk[tuple(map(slice, piece.shape))] = piece
            yield tuple(part[0] for part in parts), chunk


class ScaledArray(ChunkedArray):
    """Points that are written in their own 8 bits, and read in float32 as the run's preprocessing makes them."""

    def __init__(self, path: Path, spec: ArraySpec, staging: Path, scaling: Scaling) -> None:
        super().__init__(path, spec, staging)
        self._steps = Preprocessing(scaling.scale, scaling.shift, mean=scaling.mean, std=scaling.std)
        self._channels = max(len(values or [0]) for values in (scaling.mean, scaling.std))

    def read(self, *selection: Positions) -> np.ndarray:
        return self.scaled(super().read(*selection))

    def scaled(self, stored: np.ndarray) -> np.ndarray:
        by_channel = stored.reshape(len(stored), self._channels, np.prod(stored.shape[1:]) // self._channels)
        return self._steps.apply(by_channel).reshape(stored.shape)
