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


def _decode(codes: Tensor, n_classes: int) -> Tensor:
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


class TorchBackend(DeviceBackend[TorchWorkspace]):
    """The `Backend` on `device`, which is "cpu" or "cuda"."""

    workspace_type = TorchWorkspace
    routes = ROUTES
    many_classes = MANY_CLASSES
    slab_multiples = ROW_MULTIPLE, POINT_MULTIPLE
    _points_per_code = staticmethod(points_per_code)

    def __init__(self, device: str = "cpu", device_memory: int | None = None) -> None:
        memory = TorchDevice(device)
        self._on_cpu = not memory.is_gpu
        if self._on_cpu:  # Most processors are many times slower at int8 and float16 products.
            self.one_hot_routes, self.max_room, device_memory = ("float32",), CPU_ROOM, None
        super().__init__(memory, device_memory)

    def cache_bytes(self, host_bytes: int) -> int:
        return host_bytes if self._on_cpu else super().cache_bytes(host_bytes)

    def _workspace(self) -> TorchWorkspace:
        follow_thread_limit()
        return super()._workspace()

    @staticmethod
    def _label_block(work: TorchWorkspace, rows: Array, offsets: Array, points: Array) -> Tensor:
        (n_concepts, n_classes), (n_points, n_features) = offsets.shape, points.shape
        n_slopes = n_classes - 1
        labels = work.zeros("a block of labels", (n_concepts, n_points), label_dtype(n_classes))

        def step(start: int, stop: int) -> None:
            with work.full_precision:
                scores = work.device.upload(rows[start * n_slopes : stop * n_slopes]) @ cast(Tensor, points).T
            scores = scores.reshape(stop - start, n_slopes, n_points).add_(offsets[start:stop, 1:, None])
            best, winner = scores.max(dim=1)  # It takes the first of equals, and the next line does too.
            labels[start:stop] = (winner + 1) * (best > offsets[start:stop, :1])

        if n_points and n_slopes:
            work.in_slabs(step, n_concepts, bytes_each=4 * n_slopes * (n_points + n_features) + 32 * n_points)
        return labels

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
    def _multiply_codes(work: TorchWorkspace, stripes: Iterable[Packed], vectors: np.ndarray) -> Tensor:
        n_runs = _n_runs(len(vectors))
        resident = work.upload("the vectors", pad_to_multiples(vectors, (n_runs, 1)))  # Padding adds zeros to class 0.
        product = work.zeros("the product", resident.shape, np.float64)

        def step(stripe: Packed, start: int, stop: int) -> None:
            labels = _decode(work.device.upload(stripe.data[start:stop]), stripe.n_classes)
            labels = labels[: stripe.n_points - start * points_per_code(stripe.n_classes)]
            table = _sum_by_label(labels, resident, stripe.n_classes, n_runs)
            firsts = torch.arange(0, len(table), stripe.n_classes, device=labels.device)
            product.add_(embedding_bag((labels.T + firsts).contiguous(), table, mode="sum"))

        for stripe in stripes:
            size = points_per_code(stripe.n_classes)
            bytes_per_point = 40 * len(resident) + 12 * (n_runs + 1) * stripe.n_classes * vectors.shape[1]
            most = FLUSH_POINTS // size
            work.in_slabs(functools.partial(step, stripe), len(stripe.data), size * bytes_per_point, most=most)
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
    )
