"""A run's array as a `zarr.Array` that never shows filler."""

import asyncio
from typing import Any

import zarr
from zarr.storage import LocalStore, WrapperStore

from concap_scale.store.arrays import ChunkedArray


class _Checked(WrapperStore):
    def __init__(self, array: ChunkedArray, symmetric: bool) -> None:
        super().__init__(LocalStore(array.path, read_only=True))
        self._array, self._symmetric = array, symmetric

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        if not key.startswith("c/"):
            return await super().get(key, prototype, byte_range)
        return prototype.buffer.from_bytes(await asyncio.to_thread(self._file, tuple(map(int, key.split("/")[1:]))))

    def _file(self, index: tuple[int, ...]) -> bytes:
        if self._symmetric and index[0] > index[1]:
            return b"".join(self._array.encode(self._array.read_chunk(index[::-1]).T))
        self._array.payload(index)
        return self._array.chunk_path(index).read_bytes()


def open_checked(array: ChunkedArray, *, symmetric: bool) -> Any:
    """Reading a damaged chunk raises `Damaged`. With `symmetric`, tiles below the diagonal mirror those above."""
    array.check_metadata()
    return zarr.open_array(_Checked(array, symmetric), mode="r", zarr_format=3)
