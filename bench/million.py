"""A perceptron on up to 1,000,000 shifted and mirrored images, judged on 8,000 of them, under an 8 GB budget."""

import shutil

import numpy as np
import xxhash

import concap_scale as cs
from bench import networks
from bench.harness import IMAGES, WORK, as_flags, concap, disk_bytes
from concap_scale.data.sources import open_array
from concap_scale.planning.advice import SAMPLE_POINTS, SAMPLE_TOL
from concap_scale.runs.control import read_control

SIZES = (32_000, 1_000_000)
OFFERED = {"eval_points": SAMPLE_POINTS, "tol": SAMPLE_TOL}
DISTINCT = WORK / "distinct.npy"
SHIFTS = [(down, right) for down in (0, -1, 1) for right in (0, -1, 1)]


class Moved:
    """Variant v is image `v % 60,000`, shifted by up to a pixel and perhaps mirrored. It is made when it is read."""

    dtype = np.dtype(np.uint8)

    def __init__(self, variants=None):
        self._variants = np.load(DISTINCT) if variants is None else variants
        self.shape = (len(self._variants), 28, 28)
        with open_array(IMAGES) as images:
            self._padded = np.pad(images.read(0, images.shape[0]), ((0, 0), (1, 1), (1, 1)))

    def __getitem__(self, rows):
        ways, images = np.divmod(self._variants[rows], len(self._padded))
        made = np.empty((len(images), 28, 28), np.uint8)
        for way in np.unique(ways):
            down, right = SHIFTS[way // 2]
            shifted = self._padded[images[ways == way], 1 + down : 29 + down, 1 + right : 29 + right]
            made[ways == way] = shifted[:, :, ::-1] if way % 2 else shifted
        return made


def choose_distinct_variants():
    every = Moved(np.arange(2 * len(SHIFTS) * 60_000))
    starts = range(0, every.shape[0], 60_000)
    hashes = [xxhash.xxh3_64_intdigest(image) for start in starts for image in every[start : start + 60_000]]
    np.save(DISTINCT, np.sort(np.unique(np.array(hashes, np.uint64), return_index=True)[1])[: SIZES[-1]])


def one_size(network, n):
    out = WORK / "million.zarr"
    shutil.rmtree(out, ignore_errors=True)
    options = {"model": network.model, "data": f"{__file__}:Moved", **network.options(), "samples": n}
    flags = [*as_flags(**options, **OFFERED, memory="8GB", device="cpu", out=out), "--no-keep-concepts"]
    plan, run = concap("plan", *flags), concap("run", *flags)
    kept = ("bits", "interval", "passes", "all_points_bits", "all_points_interval", "notes", "seconds", "peak_bytes")
    seconds = read_control(out)["seconds"]
    found = {
        "n": n,
        **{key: run[key] for key in (*kept, "peak_bytes_by_stage")},
        "stage_seconds": {stage.name: stage.seconds for stage in cs.open_run(out).stages()},
        "stage_3_seconds": {name: seconds[name] for name in ("spectrum", "subsets", "context")},
        "disk_bytes": disk_bytes(out),
        "files": len(list(out.rglob("*"))),
        "plan": {key: plan[key] for key in ("peak_memory", "seconds", "disk", "files", "stages")},
    }
    shutil.rmtree(out)
    solving = found["stage_seconds"]["spectrum"]
    return found | {
        "time_over_plan": run["seconds"] / plan["seconds"],
        "stage_3_over_the_others": solving / (sum(found["stage_seconds"].values()) - solving),
    }


def measure():
    network = networks.trained(networks.perceptron)
    choose_distinct_variants()
    return {"cases": [one_size(network, n) for n in SIZES]}
