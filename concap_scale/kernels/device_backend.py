"""What the CuPy and the torch backends share: the self-test, the choice of routes, and the traffic to the device."""

import abc
import copy
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import ClassVar, Generic, Self, TypeVar, cast

import numpy as np

from concap_scale.errors import device_error
from concap_scale.kernels import (
    Array,
    Block,
    Packed,
    ScaledRows,
    Tile,
    ceil_div,
    check_labels,
    dense,
    label_dtype,
    place_pieces,
    selftest,
    trim_host_memory,
)
from concap_scale.kernels.workspace import MAX_ROOM, DeviceMemory, Workspace, pad_to_multiples, release_pools
from concap_scale.remarks import warn

W = TypeVar("W", bound=Workspace)
A = TypeVar("A", bound=Array)
B = TypeVar("B", bound=Block)

# A route adds to `counts` the agreements of two padded slabs of labels, given a workspace and the number of classes.
CountingRoute = Callable[[W, A, A, A, int], None]

STRIP_ROWS = 4096  # the longest float32 sum down a tile
CRAMPED_ROOM = 1 << 15  # In this little, the self-test's labelling is split even in the middle of a concept.


class DeviceBackend(abc.ABC, Generic[W]):
    """Tests its kernels when it is made, and counts only by routes that gave exact answers.

    `device_memory` is the bytes that its arrays should stay within; None is whatever is free.
    """

    workspace_type: type[W]
    routes: ClassVar[Mapping[str, CountingRoute]]
    one_hot_routes: tuple[str, ...] = "int8", "float16", "float32"  # in order of preference
    many_classes: ClassVar[int]  # Above this many, the route "compare" comes first.
    slab_multiples: ClassVar[tuple[int, int]]  # The rows and the points of a packed slab are padded to these.
    max_room = MAX_ROOM

    def __init__(self, device: DeviceMemory, device_memory: int | None) -> None:
        self._device, self._lock = device, threading.RLock()
        self._limit: int | None = None  # The user's limit may be too tight for the self-test, so it is set last.
        self.checks = selftest.check_products(self, self._copy(max_room=CRAMPED_ROOM))
        counting = {name: selftest.check_counts(self.counting_by(name), f"count {name}") for name in self.routes}
        trusted = all(check.passed for check in self.checks)
        self.checks += counting.values()

        orders = self.one_hot_routes, ("compare", *self.one_hot_routes)
        few, many = (next((name for name in order if counting[name].passed), None) for order in orders)
        if not (trusted and few and many):
            failures = "; ".join(_list_failures(self.checks))
            diagnosis = f"{device.name} failed the self-test, with no exact route left: {failures}"
            error = device_error(selftest.SelfTestError, diagnosis)
            error.checks = self.checks
            raise error
        self._few, self._many, self._limit = few, many, device_memory
        skipped = dict.fromkeys(orders[0][: orders[0].index(few)] + orders[1][: orders[1].index(many)])
        self.steps_down: list[str] = []
        self.report_steps_down(_list_failures(counting[name] for name in skipped))

    def _copy(self, **attributes: object) -> Self:
        changed = copy.copy(self)
        vars(changed).update(attributes)
        return changed

    def counting_by(self, route: str) -> Self:
        """Return a copy of this backend that keeps to one counting route for any number of classes."""
        return self._copy(_few=route, _many=route)

    def report_steps_down(self, reasons: list[str]) -> None:
        """Warn that something faster was passed over, and keep the reasons for `describe`."""
        if reasons:
            self.steps_down += reasons
            warn(f"{self.describe()}. Counts stay exact, but take longer.")

    def describe(self) -> str:
        routes = f"counting by {self._few}, and by {self._many} above {self.many_classes} classes"
        steps = f"; stepped down from {' and '.join(self.steps_down)}" if self.steps_down else ""
        return f"{self._device.name}, {routes}{steps}"

    def usable_bytes(self) -> int:
        """Return the memory that our arrays may take. What they hold already counts, so that it does not drift."""
        usable = sum(self._device.memory())
        return usable if self._limit is None else min(usable, self._limit)

    def free_bytes(self) -> int:
        return self._device.memory()[1]

    def release(self) -> None:
        release_pools(self._device)
        trim_host_memory()

    def put(self, array: np.ndarray) -> Array:
        return self._workspace().upload(f"a {array.shape} block", array)

    def pack_points(self, points: np.ndarray) -> Array:
        return self.put(points)

    def to_host(self, block: B) -> B:
        """Copy to host memory what `put` or `pack_*` made. Every method takes the copy in the original's place."""
        if isinstance(block, Packed):
            return dataclasses.replace(block, data=self.to_host(block.data))
        array = self._device.download(cast(Array, block))
        return cast(B, array if array.flags.owndata else array.copy())  # Pinned memory is too scarce to keep.

    def label(self, slopes: np.ndarray, offsets: np.ndarray, points: Iterable[Array]) -> np.ndarray:
        n_concepts, n_slopes, n_features = slopes.shape
        if offsets.shape != (n_concepts, n_slopes + 1) or not slopes.dtype == offsets.dtype == np.float32:
            raise ValueError(f"{offsets.shape} {offsets.dtype} offsets do not fit {slopes.shape} {slopes.dtype} slopes")
        work = self._workspace()
        resident = work.upload("the offsets", offsets)
        rows: Array = slopes.reshape(n_concepts * n_slopes, n_features)
        if rows.nbytes <= work.room:  # Otherwise they go up a slab at a time, for each block of points.
            rows = work.upload("the slopes", rows)

        def fetch(blocks: list[Array]) -> np.ndarray:
            """Download the blocks side by side. They are joined on the device, so that the host has nothing to copy."""
            joined = work.zeros("the labels", (n_concepts, sum(x.shape[1] for x in blocks)), label_dtype(n_slopes + 1))
            start = 0
            while blocks:
                block = blocks.pop(0)
                joined[:, start : start + block.shape[1]] = block
                start += block.shape[1]
            return work.device.download(joined)

        done: list[np.ndarray] = []
        queued: list[Array] = []  # Fetching labels waits for the device, so it is put off while there is room.
        for block in points:
            if tuple(block.shape[1:]) != (n_features,) or not str(block.dtype).endswith("float32"):
                raise ValueError(f"expected float32 points of {n_features}, found {block.shape} {block.dtype}")
            if sum(labels.nbytes for labels in queued) > work.free // 32:  # Every thread has a queue of its own.
                done.append(fetch(queued))
            queued.append(self._label_block(work, rows, resident, work.upload("a block of points", block)))
        return np.hstack([*done, fetch(queued)]) if done else fetch(queued)

    def pack_rows(self, labels: np.ndarray, n_classes: int) -> Packed:
        """Upload the plain labels, padded with zeros."""
        check_labels(labels, n_classes)
        data = self._workspace().upload("a slab of labels", pad_to_multiples(labels, self.slab_multiples))
        return Packed(data, len(labels), labels.shape[1], n_classes)

    def count(self, slabs: Iterable[tuple[Packed, Packed]]) -> np.ndarray:
        """Count the padding too, as every route does. All rows agree on it, so it is subtracted once, at the end."""
        work, counts, shape, padding = self._workspace(), None, (0, 0), 0
        for a, b in slabs:
            if counts is None:
                shape = a.n_rows, b.n_rows
                counts = work.zeros("a tile of counts", (len(a.data), len(b.data)), np.int32)
            if (a.n_rows, b.n_rows) != shape or (a.n_points, a.n_classes) != (b.n_points, b.n_classes):
                left, right = (f"{x.n_rows} x {x.n_points} labels of {x.n_classes} classes" for x in (a, b))
                raise ValueError(f"cannot count {left} against {right} into {shape}")
            if all(shape):
                rows = work.upload("a slab of labels", a.data)
                columns = rows if b is a else work.upload("a slab of labels", b.data)
                route = self.routes[self._many if a.n_classes > self.many_classes else self._few]
                route(work, counts, rows, columns, a.n_classes)
            padding += a.data.shape[1] - a.n_points
        if counts is None:
            return np.zeros(shape, np.int32)
        work.xp.add(counts, -padding, out=counts)
        return np.ascontiguousarray(work.device.download(counts)[: shape[0], : shape[1]])

    def multiply_tiles(self, tiles: Iterable[Tile], vectors: np.ndarray) -> np.ndarray:
        work = self._workspace()
        resident = work.upload("the vectors", vectors)
        product = work.zeros("the product", vectors.shape, np.float64)

        def step(tile: Tile, start: int, stop: int) -> None:
            strip = Tile(tile.row + start, tile.column, work.device.upload(tile.values[start:stop]))
            with work.full_precision:
                dense.add_strip(work.xp, product, strip, resident, mirror=tile.row != tile.column)

        for tile in tiles:
            bytes_each = tile.values.shape[1] * (tile.values.itemsize + 4) + 4 * vectors.shape[1]
            work.in_slabs(functools.partial(step, tile), len(tile.values), bytes_each, most=STRIP_ROWS)
        return work.device.download(product)

    def multiply_gaussian(self, pairs: Iterable[tuple[ScaledRows, ScaledRows]], vectors: np.ndarray) -> np.ndarray:
        work = self._workspace()
        resident = work.upload("the vectors", vectors)
        product = work.zeros("the product", vectors.shape, np.float64)

        def extend(rows: Array, left: bool) -> Array:
            return dense.extend_rows(work.xp, work.device.upload(rows), left)

        def step(a: ScaledRows, right: ScaledRows, start: int, stop: int) -> None:
            left = ScaledRows(a.first + start, extend(a.values[start:stop], left=True))
            with work.full_precision:
                dense.add_gaussian_strip(work.xp, product, left, right, resident)

        for a, b in pairs:
            right = ScaledRows(
                b.first, work.allocate("a block of rows", functools.partial(extend, b.values, left=False))
            )
            bytes_each = (len(b.values) + 2 * b.values.shape[1]) * (b.values.itemsize + 4) + 12 * vectors.shape[1]
            work.in_slabs(functools.partial(step, a, right), len(a.values), bytes_each, most=STRIP_ROWS)
        return work.device.download(product)

    def pack_stripe(self, pieces: Iterable[np.ndarray], shape: tuple[int, int], n_classes: int) -> Packed:
        """Pack the labels as a (codes, rows) array, in which one code stands for the labels of several points."""
        work, (n_rows, n_points) = self._workspace(), shape
        layout = ceil_div(n_points, self._points_per_code(n_classes)), self._padded_rows(n_rows)
        codes = work.zeros("a stripe of labels", layout, label_dtype(n_classes))

        def step(row: int, piece: np.ndarray, start: int, stop: int) -> None:
            self._encode(work, work.device.upload(piece[start:stop]), n_classes, codes, row + start)

        for row, piece in place_pieces(pieces, shape, n_classes):
            if piece.size:
                work.in_slabs(functools.partial(step, row, piece), len(piece), bytes_each=4 * piece[0].nbytes)
        return Packed(codes, n_rows, n_points, n_classes)

    def unpack_stripe(self, stripe: Packed, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        if rows.max() >= stripe.n_rows or columns.max() >= stripe.n_points or min(rows.min(), columns.min()) < 0:
            raise ValueError(f"some of the labels lie outside a stripe of {stripe.n_rows} x {stripe.n_points}")
        work, codes = self._workspace(), stripe.data
        if type(codes) is np.ndarray:  # The stripe is kept on the host, so only these rows go up.
            codes, rows = work.upload("a part of a stripe", codes.take(rows, axis=1)), np.arange(len(rows))
        places = [work.upload("some positions", at.astype(np.int32)) for at in (rows, columns)]
        labels = work.allocate("a block of labels", lambda: self._decode(work, codes, stripe.n_classes, *places))
        return work.device.download(labels)

    def multiply_stripes(self, stripes: Iterable[Packed], vectors: np.ndarray) -> np.ndarray:
        product = self._multiply_codes(self._workspace(), _fitting(stripes, vectors), np.asarray(vectors, np.float32))
        return self._device.download(product)[: len(vectors), : vectors.shape[1]]

    def sum_by_class(self, stripes: Iterable[Packed], vectors: np.ndarray, weights: np.ndarray) -> np.ndarray:
        work, found = self._workspace(), []
        resident = self._upload_vectors(work, np.asarray(vectors, np.float32))
        for stripe in _fitting(stripes, vectors):
            squares = work.device.download(self._square_sums(work, stripe, resident))
            found.append(squares[: stripe.n_points, : len(weights)] @ weights)
        return np.concatenate(found)

    def _workspace(self) -> W:
        return self.workspace_type(self._device, self._lock, self._limit, self.max_room)

    @staticmethod
    @abc.abstractmethod
    def _label_block(work: W, rows: Array, offsets: Array, points: Array) -> Array:
        """Return the (B, m) labels of a block of points. `rows` has the (B (U - 1), D) slopes, on either side."""

    @staticmethod
    @abc.abstractmethod
    def _points_per_code(n_classes: int) -> int: ...

    @staticmethod
    @abc.abstractmethod
    def _padded_rows(n_rows: int) -> int: ...

    @staticmethod
    @abc.abstractmethod
    def _encode(work: W, labels: Array, n_classes: int, codes: Array, first_row: int) -> None:
        """Write the codes of some rows of labels into a stripe."""

    @staticmethod
    @abc.abstractmethod
    def _decode(work: W, codes: Array, n_classes: int, rows: Array, columns: Array) -> Array:
        """Return the labels at some rows and columns of a stripe."""

    @staticmethod
    @abc.abstractmethod
    def _upload_vectors(work: W, vectors: np.ndarray) -> Array:
        """Upload vectors, padded with zeros to the rows of a stripe and to the width that the kernels take."""

    @staticmethod
    @abc.abstractmethod
    def _square_sums(work: W, stripe: Packed, vectors: Array) -> Array:
        """Return the (points, width) float64 sums of `(E^T vectors)^2` over the classes, perhaps padded."""

    @staticmethod
    @abc.abstractmethod
    def _multiply_codes(work: W, stripes: Iterable[Packed], vectors: np.ndarray) -> Array:
        """Return `E (E^T vectors)` in float64 on the device, perhaps padded. The codes may be on either side."""


def _fitting(stripes: Iterable[Packed], vectors: np.ndarray) -> Iterator[Packed]:
    """Yield the stripes, and raise for one that has other rows than the vectors."""
    for stripe in stripes:
        if stripe.n_rows != len(vectors):
            raise ValueError(f"cannot multiply {stripe.n_rows} rows of labels by {len(vectors)} rows")
        if vectors.size:
            yield stripe


def _list_failures(checks: Iterable[selftest.Check]) -> list[str]:
    return [f"{check.name} ({check.detail})" for check in checks if not check.passed]
