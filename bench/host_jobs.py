"""The real jobs in a real Dask-CUDA worker whose GPU is idle_gpu.py. host.py runs this file on two versions of the
package, so it uses only what both have. Its arguments are N and a folder, and it prints its figures as JSON."""

import contextlib
import json
import sys
import warnings
from pathlib import Path

import numpy as np
import psutil

import concap_scale as cs
from concap_scale.cluster import Pool, Resources, local, resources
from concap_scale.jobs import Allowance
from concap_scale.similarity import Implicit, LabelView
from concap_scale.store import RunStore

CLASSES, FEATURES, PASSES = 10, 784, 2
NODE = {"device": "cuda", "memory": "64GB"}  # the budget sets the block sizes; a tenth of it is used


class Labelled(BaseException):
    pass


def cpu_seconds():
    """Of the threads that run the worker's tasks. Dask's event loops are left out: they tick with the wall clock."""
    children = psutil.Process().children(recursive=True)
    return sum(t.user_time + t.system_time for child in children for t in child.threads() if t.id != child.pid)


def label(n, out):
    """CPU seconds per band, leaving out the first and the last eighth of the bands."""
    rng, used = np.random.default_rng(0), []
    weights = np.broadcast_to(rng.standard_normal((CLASSES, FEATURES), np.float32), (n, CLASSES, FEATURES))
    concepts = {"weights": weights, "bias": rng.standard_normal((n, CLASSES))}

    def progress(event):
        if event.stage == "labels":
            used.append(cpu_seconds())
        if event.stage == "spectrum":
            raise Labelled

    with contextlib.suppress(Labelled):
        data = rng.random((n, FEATURES), np.float32)
        cs.entropy(
            concepts=concepts, data=data, out=out, similarity="implicit", solver="lanczos", progress=progress, **NODE
        )
    steady = used[len(used) // 8 : -(len(used) // 8)]
    return (steady[-1] - steady[0]) / (len(steady) - 1)


def multiply(store, folder):
    """Each pass's chunk reads and CPU seconds, with half as much device memory as the packed labels take."""
    n = store.manifest.problem.n_concepts
    packed, vectors, passes = n * n // 2, np.ones((n, 64), np.float32), []
    with Pool(Resources(**NODE)) as pool:
        allowance = Allowance("cuda", packed // 2, pool.topology.slots, cache_bytes=2 * packed)

        def so_far():
            (reads,) = pool.client.run(lambda dask_worker: dask_worker.chunk_reads["labels"]).values()
            return np.array([reads, cpu_seconds()])

        with Implicit(LabelView(store), pool, allowance, folder) as rho:
            for _ in range(PASSES):
                before = so_far()
                rho.multiply(vectors)
                passes.append(so_far() - before)
    return {"chunk_reads_by_pass": [int(reads) for reads, _ in passes], "seconds_by_pass": [t for _, t in passes]}


def main(n, folder):
    warnings.simplefilter("ignore")  # the labels are not those of the concepts, and there is no NVML
    resources.visible_gpus = local.visible_gpus = lambda: ["0"]
    local.LOOPBACK["preload"] = [str(Path(__file__).with_name("idle_gpu.py"))]
    band_seconds = label(n, folder / "run")
    store = RunStore.open(folder / "run")
    figures = {"band_rows": store.manifest.blocks.band, "seconds_per_band": band_seconds}
    print(json.dumps(figures | multiply(store, folder)))


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
