"""Each CPU kernel against its ceiling, warm, on one thread."""

import contextlib
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import zarr
from threadpoolctl import threadpool_limits

from bench.harness import IMAGES, best_seconds
from concap_scale.concepts import LabelBands, WriteConcepts
from concap_scale.concepts.labels import centre_of, relative_to_first_output
from concap_scale.jobs import Allowance
from concap_scale.kernels import Tile, dense, get_backend
from concap_scale.kernels.cpu import screen
from concap_scale.models import open_model
from concap_scale.runs.driver import Driver
from concap_scale.settings.keywords import split
from concap_scale.store import spans
from concap_scale.store.arrays import ArraySpec, ChunkedArray

CLASSES = 10
cpu, rng = get_backend("cpu"), np.random.default_rng(0)


def random_labels(*shape):
    return rng.integers(0, CLASSES, shape, np.uint8)


def tile():
    """Our time includes packing; NumPy's does not include making the one-hot matrices."""
    a, b = random_labels(2, 2048, 4096)
    left, right = (dense.one_hot(np, side, CLASSES, np.float32) for side in (a, b))
    ours, numpy = best_seconds(
        lambda: cpu.count([(cpu.pack_rows(a, CLASSES), cpu.pack_rows(b, CLASSES))]), lambda: left @ right.T, repeats=2
    )
    return {"seconds": ours, "times_faster_than_one_hot_sgemm": numpy / ours}


def against_sgemm(work, flops, repeats=5):
    """Only the products that are really computed count as `flops`: nine of ten outputs."""
    a, b = np.ones((2, 3072, 3072), np.float32)
    ours, numpy = best_seconds(work, lambda: a @ b.T, repeats=repeats)
    return {"gflops": flops / ours / 1e9, "share_of_sgemm": flops / ours / (2 * 3072**3 / numpy)}


def packed(points, centre):
    return [cpu.pack_points(points[part] - centre) for part in spans(len(points), 1024)]


def kernel_rate(weights, bias, points):
    """The time includes rounding the slopes, but not the points, which a run rounds once for all its batches."""
    centre = centre_of(points[:255])
    blocks, flops = packed(points, centre), 2 * weights[:, 1:].size * len(points)
    return against_sgemm(lambda: cpu.label(*relative_to_first_output(weights, bias, centre), blocks), flops)


def unlike_float32(weights, bias, points):
    """The screen is held to its own route here, however many scores are in doubt."""
    centre = centre_of(points[:255])
    problem = *relative_to_first_output(weights, bias, centre), packed(points, centre)
    with mock.patch.object(screen, "MAX_DOUBT", np.inf):
        screened = cpu.label(*problem)
    with mock.patch.object(screen, "pays", lambda *_: False):
        return {"labels": screened.size, "differ": int((screened != cpu.label(*problem)).sum())}


def ties(weights, points):
    """The concepts' signs on black and white images: float32 is exact, and the best two classes often tie."""
    weights, points = np.sign(weights) * (abs(weights) > 2 * weights.std()), (points > 0).astype(np.float32)
    best = np.sort(weights @ points.T, axis=1)[:, -2:]
    return unlike_float32(weights, np.zeros(weights.shape[:2]), points) | {
        "tied": int((np.diff(best, axis=1) == 0).sum())
    }


@contextlib.contextmanager
def first_band(network, n):
    """A run on n images, with the concepts of its first band of labels."""
    options = {"model": network.model, "data": IMAGES, "limit": n, "device": "cpu", "workers": 1} | network.options()
    with tempfile.TemporaryDirectory() as folder, Driver(*split(options)) as driver:
        driver.prepare(store := driver.open(Path(folder, "run")))
        blocks = store.manifest.blocks
        job = WriteConcepts(store, open_model(network.model, network.weights), Allowance())
        with store.writing():
            store.begin("concepts")
            store.begin("labels")
            with job.running():
                for block in range(blocks.band // blocks.batch):
                    job(block)
            yield store


def stage_rate(store):
    """One band with its points in the cache: reading the concepts, the kernel, the guard and writing the labels."""
    job, problem = LabelBands(store, None, Allowance(cache_bytes=1 << 30)), store.manifest.problem
    check, seconds = job._check, {}

    def timed_check(*batch):
        start = time.perf_counter()
        checks = check(*batch)
        seconds["guard"] += time.perf_counter() - start
        return checks

    def band():
        store.discard("labels", [0])
        seconds["guard"], start = 0, time.perf_counter()
        job(0)
        seconds["band"] = time.perf_counter() - start

    flops = 2 * store.manifest.blocks.band * (problem.n_outputs - 1) * problem.n_features * problem.n_points
    with job.running(), mock.patch.object(job, "_check", timed_check):
        return against_sgemm(band, flops, repeats=2) | {"share_in_guard": seconds["guard"] / seconds["band"]}


def labelling(network, n=60_000):
    with first_band(network, n) as store:
        some = slice(0, min(256, store.manifest.blocks.band))
        weights, bias = (store.array(f"concepts/{name}").read(some) for name in ("weights", "bias"))
        points = store.array("points").read(slice(0, 16_384))
        points, stage = points.reshape(len(points), -1), stage_rate(store)
    wide = rng.standard_normal((256, CLASSES, 8192), np.float32), rng.standard_normal((min(n, 4096), 8192), np.float32)
    return {
        "in_integers": kernel_rate(weights, bias, points),
        "stage": stage,
        "unlike_float32": unlike_float32(weights, bias, points),
        "unlike_float32_with_ties": ties(weights, points[:4096]),
        "by_sgemm": kernel_rate(wide[0], np.zeros((256, CLASSES)), wide[1]),
    }


def passes(n=8192):
    """Uniformly random labels are the implicit product's worst case."""
    labels, vectors = random_labels(n, n), rng.random((n, 64), np.float32)
    stripes = [cpu.pack_stripe([part], part.shape, CLASSES) for part in np.hsplit(labels, n // 1024)]
    matrix, starts = labels.astype(np.float32), range(0, n, 2048)
    tiles = [Tile(i, j, labels[i : i + 2048, j : j + 2048].astype(np.uint16)) for i in starts for j in starts if i <= j]
    implicit, narrow, tiled, numpy = best_seconds(
        lambda: cpu.multiply_stripes(stripes, vectors),
        lambda: cpu.multiply_stripes(stripes, vectors[:, :32]),
        lambda: cpu.multiply_tiles(tiles, vectors),
        lambda: matrix @ vectors,
    )
    return {
        "implicit_over_dense": implicit / numpy,
        "tiled_over_dense": tiled / numpy,
        "narrow_over_wide": narrow / implicit,
    }


def reading():
    """zarr decodes on its own threads, so it has every core here."""
    with tempfile.TemporaryDirectory() as folder:
        array = ChunkedArray(
            Path(folder, "labels"), ArraySpec((32768, 1024), "uint8", (1024, 1024), True), Path(folder)
        )
        array.create()
        array.write(random_labels(*array.shape))
        plain = zarr.open_array(array.path)
        bands = [slice(start, start + 1024) for start in range(0, 32768, 1024)]
        ours, theirs = best_seconds(lambda: [array.read(b).size for b in bands], lambda: [plain[b].size for b in bands])
    return {"gb_per_second": 32768 * 1024 / ours / 1e9, "times_faster_than_zarr": theirs / ours}


def measure(network):
    with threadpool_limits(1):
        return {"labelling": labelling(network)} | {part.__name__: part() for part in (tile, passes, reading)}
