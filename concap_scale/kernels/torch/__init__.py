"""The torch backend: the same device-neutral lines run on a GPU and on the CPU, and need no compiler.

Agreements are counted by one of four exact routes.

The implicit product `E (E^T V)` is taken straight from the labels. Both halves are sums of chosen rows of a matrix,
which is what `embedding_bag` computes. `E^T V` sums the rows of V that have each label at a point, found by sorting
that point's labels, and `E` sums for each row the entries of that table which its labels name. No one-hot form is made,
so the cost hardly grows with the classes, and there are no atomic additions, so the same call gives the same bits.
A stripe is kept as (codes, N) bit fields: field k of code c is the label of point `c * points_per_code + k`.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from concap_scale.kernels import Array, Costs, Packed, ceil_div, costs_of, label_dtype, round_up
from concap_scale.kernels.device_backend import CountingRoute, DeviceBackend
from concap_scale.kernels.torch.device import TorchDevice, TorchWorkspace
from concap_scale.kernels.workspace import pad_to_multiples
from concap_scale.torch_settings import follow_thread_limit

# On a GPU, torch's int8 product takes more than 16 rows, and other dimensions in multiples of 8.
ROW_MULTIPLE, POINT_MULTIPLE = 32, 16

# One-hot products cost in proportion to the classes, and `compare` does not. Its kernel in torch is bound by
# memory, so by an H100's rates they should break even near here.
MANY_CLASSES = 512

# A float32 sum takes at most this many terms before it moves into float64.
FLUSH_ROWS = 4096
FLUSH_POINTS = 128
CPU_ROOM = 32 << 20  # A slab's temporary arrays may take this much on the CPU, where a larger slab is no faster.


def _widen(labels: Tensor) -> Tensor:
    """Return the labels in a type that torch computes with. It can only store and convert uint16."""
    return labels if labels.dtype == torch.uint8 else labels.to(torch.int32)


def _one_hot(labels: Tensor, n_classes: int, dtype: torch.dtype) -> Tensor:
    """Return (n, m) labels as the (n, n_classes * m) matrix E, whose `E @ E.T` is the agreement counts."""
    labels = _widen(labels)
    classes = torch.arange(n_classes, device=labels.device).to(labels.dtype)
    hot = (labels[:, None, :] == classes[:, None]).view(torch.int8)
    return hot.reshape(len(labels), -1).to(dtype)


def _count_by_products(
    multiply: Callable[[Tensor, Tensor], Tensor],
    dtype: torch.dtype,
    most: int,
    work: TorchWorkspace,
    counts: Tensor,
    a: Tensor,
    b: Tensor,
    n_classes: int,
) -> None:
    """Add one-hot products over at most `most` points, up to which the type of the product holds every integer."""

    def step(start: int, stop: int) -> None:
        left = _one_hot(a[:, start:stop], n_classes, dtype)
        right = left if b is a else _one_hot(b[:, start:stop], n_classes, dtype)
        counts.add_(multiply(left, right.T).to(torch.int32))

    bytes_each = (len(a) + len(b)) * n_classes * (1 + dtype.itemsize)  # as booleans, then as numbers
    work.in_slabs(step, a.shape[1], bytes_each, unit=POINT_MULTIPLE, most=most)


def _count_by_comparing(work: TorchWorkspace, counts: Tensor, a: Tensor, b: Tensor, n_classes: int) -> None:
    def step(start: int, stop: int) -> None:
        disagreements = torch.cdist(a[:, start:stop].float(), b[:, start:stop].float(), p=0)
        counts.add_((stop - start) - disagreements.to(torch.int32))

    work.in_slabs(step, a.shape[1], bytes_each=4 * (len(a) + len(b)), unit=POINT_MULTIPLE, most=2**24)


def _multiply_int8(left: Tensor, right: Tensor) -> Tensor:
    return torch._int_mm(left, right)  # This is undocumented. If it goes, the self-test steps down.


ROUTES: dict[str, CountingRoute[TorchWorkspace, Tensor]] = {
    "int8": functools.partial(_count_by_products, _multiply_int8, torch.int8, 2**30),
    "float16": functools.partial(_count_by_products, torch.mm, torch.float16, 2**11),
    "float32": functools.partial(_count_by_products, torch.mm, torch.float32, 2**24),
    "compare": _count_by_comparing,
}


def _field_bits(n_classes: int) -> int:
    return next(bits for bits in (1, 2, 4, 8, 16) if n_classes <= 1 << bits)


def points_per_code(n_classes: int) -> int:
    return max(1, 8 // _field_bits(n_classes))


def _n_runs(n_rows: int) -> int:
    return max(1, ceil_div(n_rows, FLUSH_ROWS))


def _field_shifts(n_classes: int, like: Tensor) -> Tensor:
    return torch.arange(0, 8, _field_bits(n_classes), device=like.device).to(like.dtype)


def _split_codes(codes: Tensor, n_classes: int) -> Tensor:
    """Return the (points, N) labels of some codes."""
    codes = _widen(codes)
    fields = (codes[:, None, :] >> _field_shifts(n_classes, codes)[:, None]) & ((1 << _field_bits(n_classes)) - 1)
    return fields.reshape(-1, codes.shape[1])


def _sum_by_label(labels: Tensor, vectors: Tensor, n_classes: int, n_runs: int) -> Tensor:
    """Return `E^T V` as a float32 (points * n_classes, width) table, given (points, N) labels."""
    n_points, n_rows = labels.shape
    run, arange = n_rows // n_runs, functools.partial(torch.arange, device=labels.device)
    ordered, rows = labels.reshape(n_points, n_runs, run).sort(stable=True)
    rows += arange(0, n_rows, run)[:, None]
    # One bag holds the rows of one run that have one label at one point.
    classes = arange(n_classes).to(labels.dtype).expand(n_points, n_runs, -1).contiguous()
    starts = torch.searchsorted(ordered, classes) + arange(0, labels.numel(), run).reshape(n_points, n_runs, 1)
    sums = embedding_bag(rows.flatten(), vectors, starts.flatten(), mode="sum")
    by_run = sums.reshape(n_points, n_runs, n_classes, -1)
    return by_run.sum(dim=1, dtype=torch.float64).flatten(end_dim=1).float()


def _sum_slabs(
    work: TorchWorkspace, stripe: Packed, vectors: Tensor, use: Callable[[int, Tensor, Tensor], None]
) -> None:
    """Call `use` for each slab of a stripe, with its first point, its (points, N) labels and their `E^T V`."""
    size, n_runs = points_per_code(stripe.n_classes), _n_runs(stripe.n_rows)

    def step(start: int, stop: int) -> None:
        labels = _split_codes(work.device.upload(stripe.data[start:stop]), stripe.n_classes)
        labels = labels[: stripe.n_points - start * size]
        use(start * size, labels, _sum_by_label(labels, vectors, stripe.n_classes, n_runs))

    bytes_per_point = 40 * len(vectors) + 12 * (n_runs + 1) * stripe.n_classes * vectors.shape[1]
    work.in_slabs(step, len(stripe.data), size * bytes_per_point, most=FLUSH_POINTS // size)


class Leaders:
    """A running first argmax for B concepts at M points. Class 0, with its (B,) `offsets`, leads at the start."""

    def __init__(self, work: TorchWorkspace, offsets: Array, n_points: int, n_classes: int) -> None:
        self._work, self._n_classes = work, n_classes
        self._scores = work.zeros("the best scores", (len(offsets), n_points), np.float32)
        self._scores += work.upload("the offsets", offsets)[:, None]
        self._classes = work.zeros("the labels", self._scores.shape, np.uint8 if n_classes <= 256 else np.int32)

    def challenge(self, first_class: int, slopes: Array, offsets: Array, blocks: Iterable[Array]) -> None:
        """Score more classes, with (B, k, D) `slopes` and (B, k) `offsets`, on consecutive blocks of all the points."""
        work, (n_concepts, n_slopes, n_features) = self._work, slopes.shape
        constants, first = work.upload("the offsets", offsets), 0

        def step(points: Tensor, columns: slice, start: int, stop: int) -> None:
            with work.full_precision:
                scores = work.device.upload(slopes[start:stop]) @ points.T
            top, winner = scores.add_(constants[start:stop, :, None]).max(dim=1)  # It takes the first of equals.
            best, classes = self._scores[start:stop, columns], self._classes[start:stop, columns]
            is_ahead = top > best
            leaders = torch.where(is_ahead, winner.add_(first_class), classes), torch.where(is_ahead, top, best)
            classes[:], best[:] = leaders

        for block in blocks:
            columns = slice(first, first + len(block))
            each = functools.partial(step, work.upload("a block of points", block), columns)
            work.in_slabs(each, n_concepts, bytes_each=4 * n_slopes * (len(block) + n_features) + 32 * len(block))
            first = columns.stop

    def download(self) -> np.ndarray:
        return self._work.device.download(self.labels())

    def labels(self) -> Tensor:
        dtype = getattr(torch, label_dtype(self._n_classes).name)
        return self._work.allocate("the labels", lambda: self._classes.to(dtype))


class TorchBackend(DeviceBackend[TorchWorkspace]):
    """The `Backend` on `device`, which is "cpu" or "cuda"."""

    workspace_type = TorchWorkspace
    routes = ROUTES
    many_classes = MANY_CLASSES
    slab_multiples = ROW_MULTIPLE, POINT_MULTIPLE
    _points_per_code = staticmethod(points_per_code)

    def __init__(self, device: str = "cpu", device_memory: int | None = None) -> None:
        memory = TorchDevice(device)
        if not memory.is_gpu:  # Most processors are many times slower at int8 and float16 products.
            self.one_hot_routes, self.max_room, device_memory = ("float32",), CPU_ROOM, None
        super().__init__(memory, device_memory)

    def _workspace(self) -> TorchWorkspace:
        follow_thread_limit()
        return super()._workspace()

    def climb(self, slopes: Tensor, points: Tensor, centre: Array) -> np.ndarray:
        """Return the (B, k) products of each concept's (k, D) slopes with its own point less `centre`."""
        work = self._workspace()
        resident, steps = work.upload("the slopes", slopes), work.upload("some points", points) - cast(Tensor, centre)
        with work.full_precision:
            return work.device.download(torch.bmm(resident, steps[:, :, None]))[:, :, 0]

    def start_labels(self, offsets: np.ndarray, n_points: int, n_classes: int) -> Leaders:
        """Begin to label concepts whose slopes come a few classes at a time, and may be on the device already."""
        return Leaders(self._workspace(), offsets, n_points, n_classes)

    @staticmethod
    def _label_block(work: TorchWorkspace, rows: Array, offsets: Array, points: Array) -> Tensor:
        (n_concepts, n_classes), (n_points, n_features) = offsets.shape, points.shape
        leaders = Leaders(work, offsets[:, 0], n_points, n_classes)
        if n_points and n_classes > 1:
            slopes = cast(Tensor, rows).reshape(n_concepts, n_classes - 1, n_features)
            leaders.challenge(1, slopes, offsets[:, 1:], [points])
        return leaders.labels()

    @staticmethod
    def _padded_rows(n_rows: int) -> int:
        """Round the rows up, since they are summed in runs of equal length."""
        return round_up(n_rows, _n_runs(n_rows))

    @staticmethod
    def _encode(work: TorchWorkspace, labels: Array, n_classes: int, codes: Array, first_row: int) -> None:
        rows, size = cast(Tensor, labels), points_per_code(n_classes)
        if size > 1:
            fields = pad(rows, (0, -rows.shape[1] % size)).reshape(len(rows), -1, size)
            rows = (fields << _field_shifts(n_classes, rows)).sum(dim=2, dtype=torch.uint8)
        codes[:, first_row : first_row + len(rows)] = rows.T

    @staticmethod
    def _decode(work: TorchWorkspace, codes: Array, n_classes: int, rows: Array, columns: Array) -> Tensor:
        indexable = cast(Tensor, codes).view(torch.int16 if codes.itemsize > 1 else torch.uint8)
        of_rows = indexable.index_select(1, cast(Tensor, rows)).view(codes.dtype)
        return _split_codes(of_rows, n_classes).index_select(0, cast(Tensor, columns)).T.contiguous().to(codes.dtype)

    @staticmethod
    def _upload_vectors(work: TorchWorkspace, vectors: np.ndarray) -> Tensor:
        # Padding adds zeros to class 0.
        return work.upload("the vectors", pad_to_multiples(vectors, (_n_runs(len(vectors)), 1)))

    @staticmethod
    def _square_sums(work: TorchWorkspace, stripe: Packed, vectors: Array) -> Tensor:
        squares = work.zeros("the sums", (stripe.n_points, vectors.shape[1]), np.float64)

        def square(first: int, labels: Tensor, table: Tensor) -> None:
            by_class = table.double().square_().unflatten(0, (len(labels), -1))
            squares[first : first + len(labels)] = by_class.sum(dim=1)

        _sum_slabs(work, stripe, cast(Tensor, vectors), square)
        return squares

    @staticmethod
    def _multiply_codes(work: TorchWorkspace, stripes: Iterable[Packed], vectors: np.ndarray) -> Tensor:
        resident = TorchBackend._upload_vectors(work, vectors)
        product = work.zeros("the product", resident.shape, np.float64)

        def gather(first: int, labels: Tensor, table: Tensor) -> None:
            firsts = torch.arange(0, len(table), len(table) // len(labels), device=labels.device)
            product.add_(embedding_bag((labels.T + firsts).contiguous(), table, mode="sum"))

        for stripe in stripes:
            _sum_slabs(work, stripe, resident, gather)
        return product


create = TorchBackend


def costs(device: str) -> Costs:
    """Return the costs. The speeds were measured on one AVX2 core, or projected from an H100's memory traffic."""
    if device == "cuda":
        return dataclasses.replace(
            costs_of("cuda", "cupy"),
            flop=1 / 30e12,
            count=lambda n_classes: 2 * min(n_classes, 512) / 500e12,
            implicit=lambda n_concepts, n_classes: 3e-10,
            labels_per_code=points_per_code,
        )
    return dataclasses.replace(
        costs_of("cpu", "numba"),
        tile_rows=1024,
        flop=1 / 40e9,
        count=lambda n_classes: 2 * n_classes / 50e9,
        implicit=lambda n_concepts, n_classes: 8e-8,
        start_seconds=2,
        labelling_bytes=lambda n_points, n_outputs: CPU_ROOM,
        table_bytes=lambda n_concepts, n_classes: CPU_ROOM,
        labels_per_code=points_per_code,
        labels_with_torch=True,
        labels_in_place=True,
    )
