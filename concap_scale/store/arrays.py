"""Zarr arrays whose chunks are read and written on the calling thread, strictly.

The zarr library can read everything. Chunks go through the codecs here instead, for three reasons: zarr reads
a missing chunk as zeros, it skips writing a chunk of zeros, and it decodes on a thread pool of its own that
neither `--workers` nor the memory plan can see. The metadata is spelt out so that no zarr release can change it.
"""

import contextlib
import functools
import itertools
import json
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import google_crc32c
import numpy as np
from numcodecs import Blosc

from concap_scale.atomic import exists, write_file
from concap_scale.store.files import METADATA, Damaged, read_metadata

Index = tuple[int, ...]
Selection = slice | np.ndarray  # an array of positions ascends

# Shuffling bits leaves a label only the ceil(log2 U) bits that it uses.
BLOSC = Blosc("lz4", 1, Blosc.BITSHUFFLE, blocksize=1 << 18)


@dataclass(frozen=True)
class ArraySpec:
    shape: tuple[int, ...]
    dtype: str
    leading_chunks: tuple[int, ...]  # the remaining axes are not split
    compressed: bool = False
    # Whether each row of chunks of a matrix is one file. It is left out of the repr, which names the array's content.
    sharded: bool = field(default=False, repr=False)

    @functools.cached_property
    def chunks(self) -> tuple[int, ...]:
        wanted = self.leading_chunks + self.shape[len(self.leading_chunks) :]
        return tuple(max(1, min(size, length)) for size, length in zip(wanted, self.shape, strict=True))

    @property
    def chunks_across(self) -> int:
        return math.ceil(self.shape[1] / self.chunks[1])

    @property
    def files_per_row(self) -> int:
        """The files that hold one row of chunks."""
        return 1 if self.sharded or len(self.shape) < 2 else self.chunks_across


def _with_checksum(body: Any) -> tuple[Any, bytes]:
    return body, google_crc32c.value(body).to_bytes(4, "little")


def _verified(raw: np.ndarray, path: Path) -> np.ndarray:
    """`raw` without the checksum at its end, once it has passed it."""
    body = raw[:-4]
    if not body.size:
        raise Damaged(path, "is empty")
    if _with_checksum(body)[1] != raw[-4:].tobytes():
        raise Damaged(path, "fails its checksum")
    return body


def metadata_of(spec: ArraySpec) -> dict[str, Any]:
    dtype = np.dtype(spec.dtype)
    plain = {"name": "bytes", **({"configuration": {"endian": "little"}} if dtype.itemsize > 1 else {})}
    blosc = {"cname": BLOSC.cname, "clevel": BLOSC.clevel, "shuffle": "bitshuffle", "blocksize": BLOSC.blocksize}
    compressor = {"name": "blosc", "configuration": {"typesize": dtype.itemsize, **blosc}}
    codecs, grid = [plain, *[compressor] * spec.compressed, {"name": "crc32c"}], list(map(int, spec.chunks))
    if spec.sharded:
        index = [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}]
        shard = {"chunk_shape": grid, "codecs": codecs, "index_codecs": index, "index_location": "end"}
        codecs, grid = [{"name": "sharding_indexed", "configuration": shard}], [grid[0], spec.chunks_across * grid[1]]
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": list(map(int, spec.shape)),
        "data_type": dtype.name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": grid}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
        "fill_value": dtype.type(0).item(),
        "codecs": codecs,
        "storage_transformers": [],
        "attributes": {},
    }


def _pieces(selection: Selection, length: int, size: int) -> Iterator[tuple[int, Selection, slice]]:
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
    def __init__(self, path: Path, spec: ArraySpec, staging: Path) -> None:
        self.path, self.spec, self._staging = path, spec, staging
        self.shape, self.dtype = spec.shape, np.dtype(spec.dtype).newbyteorder("<")

    def create(self) -> None:
        write_file(self.path / METADATA, json.dumps(metadata_of(self.spec), indent=1).encode(), staging=self._staging)

    def check_metadata(self) -> None:
        if read_metadata(self.path) | {"attributes": {}} != metadata_of(self.spec):
            raise Damaged(self.path / METADATA, "disagrees with the manifest")

    def chunk_path(self, index: Index) -> Path:
        """The file that holds a chunk."""
        index = index[:1] if self.spec.sharded else index
        return self.path.joinpath("c", *map(str, index), *"0" * (len(self.shape) - len(index)))

    def chunks_in(self, *selection: Selection) -> Iterator[Index]:
        for parts in self._parts(selection):
            yield tuple(part[0] for part in parts)

    def _parts(self, selection: tuple[Selection, ...]) -> Iterator[tuple[tuple[int, Selection, slice], ...]]:
        if 0 in self.shape:
            return iter(())
        whole = selection + (slice(None),) * (len(self.spec.leading_chunks) - len(selection))
        return itertools.product(*map(_pieces, whole, self.shape, self.spec.chunks))

    @contextlib.contextmanager
    def _opened(self, index: Index) -> Iterator[tuple[BinaryIO, int]]:
        """A chunk's file, positioned at the chunk, and the number of bytes that the chunk takes there."""
        path = self.chunk_path(index)
        try:
            exists(path)  # waits for a file that another host has made
            file = path.open("rb")
        except (FileNotFoundError, NotADirectoryError):
            raise Damaged(path, "is missing") from None
        with file:
            start, size = 0, os.fstat(file.fileno()).st_size
            if self.spec.sharded:  # the file ends in a table of each chunk's offset and size
                table_bytes = 16 * self.spec.chunks_across + 4
                if size and size < table_bytes:
                    raise Damaged(path, "has the wrong size")
                file.seek(max(0, size - table_bytes))
                table = _verified(np.frombuffer(file.read(), np.uint8), path)
                start, size = table.view("<u8").reshape(-1, 2)[index[1]].tolist()
            file.seek(start)
            yield file, size

    def checksum(self, index: Index) -> bytes:
        """The checksum that is stored with a chunk. The chunk itself is not read."""
        with self._opened(index) as (file, size):
            file.seek(max(0, size - 4), os.SEEK_CUR)
            return file.read(4)

    def payload(self, index: Index) -> np.ndarray:
        """A chunk's bytes before decompression, once they have passed the checksum."""
        with self._opened(index) as (file, size):
            raw = np.empty(size, np.uint8)
            body = _verified(raw[: file.readinto(raw.data)], path := self.chunk_path(index))  # type: ignore[attr-defined]
        size = int.from_bytes(body[4:8].tobytes(), "little") if self.spec.compressed else body.size
        if size != math.prod(self.spec.chunks) * self.dtype.itemsize:
            raise Damaged(path, "has the wrong size")
        return body

    def read_chunk(self, index: Index) -> np.ndarray:
        body = self.payload(index)
        if self.spec.compressed:
            return np.asarray(BLOSC.decode(body, out=np.empty(self.spec.chunks, self.dtype)))
        return body.view(self.dtype).reshape(self.spec.chunks)

    def encode(self, chunk: np.ndarray) -> tuple[Any, bytes]:
        """The two parts of a stored chunk: the payload and its checksum."""
        chunk = np.ascontiguousarray(chunk, self.dtype)
        return _with_checksum(BLOSC.encode(chunk) if self.spec.compressed else chunk.reshape(-1).view(np.uint8))

    def read(self, *selection: Selection) -> np.ndarray:
        """The outer product of the selections along the first axes. Raises `Damaged`, never returns filler."""
        shape = tuple(
            len(range(length)[chosen] if isinstance(chosen, slice) else chosen)
            for chosen, length in zip(selection, self.shape, strict=False)
        )
        out = np.empty(shape + self.shape[len(shape) :], self.dtype)
        for parts in self._parts(selection):
            piece = self.read_chunk(tuple(part[0] for part in parts))
            for axis, (_, taken, _) in enumerate(parts):
                piece = piece[(slice(None),) * axis + (taken,)]
            if piece.shape == out.shape == self.spec.chunks:
                return piece
            out[tuple(part[2] for part in parts)] = piece
        return out

    def write(self, values: np.ndarray, *region: slice) -> None:
        """Fill a region made of whole chunks. Chunks of zeros are written like any other."""
        region += (slice(None),) * (len(self.shape) - len(region))
        edges = [chosen.indices(length)[:2] for chosen, length in zip(region, self.shape, strict=True)]
        if values.shape != tuple(stop - start for start, stop in edges) or any(
            start % size or (stop % size and stop != length)
            for (start, stop), size, length in zip(edges, self.spec.chunks, self.shape, strict=True)
        ):
            raise ValueError(f"{values.shape} values at {region} are not whole chunks of {self.path}")
        if self.spec.sharded and values.shape[1] != self.shape[1]:
            raise ValueError(f"{values.shape} values at {region} are not whole shards of {self.path}")
        for path, chunks in itertools.groupby(self._chunks_of(values, region), key=lambda entry: entry[0]):
            encoded = [self.encode(chunk) for _, chunk in chunks]
            if self.spec.sharded:
                sizes = np.array([len(body) + 4 for body, _ in encoded], "<u8")
                encoded.append(_with_checksum(np.column_stack([sizes.cumsum() - sizes, sizes]).tobytes()))
            write_file(path, *itertools.chain(*encoded), staging=self._staging)

    def _chunks_of(self, values: np.ndarray, region: tuple[slice, ...]) -> Iterator[tuple[Path, np.ndarray]]:
        """Each chunk's file and its values, padded with zeros. Chunks that will be compressed share one buffer."""
        buffer = None
        for parts in self._parts(region):
            chunk = piece = values[tuple(part[2] for part in parts)]
            if piece.shape != self.spec.chunks or not piece.flags.c_contiguous:
                if buffer is None or not self.spec.compressed or piece.shape != self.spec.chunks:
                    buffer = np.zeros(self.spec.chunks, self.dtype)
                chunk = buffer
                chunk[tuple(map(slice, piece.shape))] = piece
            yield self.chunk_path(tuple(part[0] for part in parts)), chunk
