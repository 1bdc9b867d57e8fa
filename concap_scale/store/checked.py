"""A run's array as a `zarr.Array` that never shows filler."""

import asyncio
import json
from dataclasses import replace

import zarr
from zarr.abc.store import ByteRequest
from zarr.core.buffer import Buffer, BufferPrototype
from zarr.storage import LocalStore, WrapperStore

from concap_scale.store.arrays import ChunkedArray, ScaledArray, metadata_of
from concap_scale.store.metadata import METADATA


class _Checked(WrapperStore):
    """Shows zarr an array of plain chunks, each of which has been read and checked by our own reader."""

    def __init__(self, array: ChunkedArray, symmetric: bool) -> None:
        super().__init__(LocalStore(array.path, read_only=True))
        self._array, self._symmetric = array, symmetric
        dtype = "float32" if isinstance(array, ScaledArray) else array.spec.dtype
        self._shown = ChunkedArray(array.path, replace(array.spec, dtype=dtype, compressed=False, shard=()), array.path)

    async def get(self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None) -> Buffer | None:
        if key == METADATA:
            return prototype.buffer.from_bytes(json.dumps(metadata_of(self._shown.spec)).encode())
        if not key.startswith("c/"):
            return None
        return prototype.buffer.from_bytes(await asyncio.to_thread(self._file, tuple(map(int, key.split("/")[1:]))))

    def _file(self, index: tuple[int, ...]) -> bytes:
        index = index[: len(self._array.spec.leading_chunks)]
        mirrored = self._symmetric and index[0] > index[1]
        chunk = self._array.read_chunk(index[::-1]).T if mirrored else self._array.read_chunk(index)
        return b"".join(
            self._shown.encode(self._array.scaled(chunk) if isinstance(self._array, ScaledArray) else chunk)
        )


def open_checked(array: ChunkedArray, *, symmetric: bool) -> zarr.Array:
    """Reading a damaged chunk raises `Damaged`. With `symmetric`, tiles below the diagonal mirror those above."""
    array.check_metadata()
    return zarr.open_array(_Checked(array, symmetric), mode="r", zarr_format=3)
