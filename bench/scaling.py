"""Time per implicit pass against N. Needs the `whole` part's run."""

import tempfile
from pathlib import Path

import numpy as np

import concap_scale as cs
from bench.harness import CORES, WORK, best_seconds
from bench.whole import RUN
from concap_scale import spectrum
from concap_scale.cluster.pool import Pool
from concap_scale.settings import Resources
from concap_scale.stages import open_store
from concap_scale.stages.jobs import Allowance
from concap_scale.stages.stage2_operators import Crew
from concap_scale.stages.stage2_stripes import Implicit, Stripes
from concap_scale.stages.stage2_tiles import LabelView
from testkit.naive import MemoryCheckpoint


def one_size(store, pool, n):
    """Time a pass with the labels cached, beside NumPy's product with as many float32 entries."""
    view, vectors = LabelView(store, np.arange(n), np.arange(n)), np.ones((n, 64), np.float32)
    band = np.ones((n // 10, n), np.float32)  # a tenth of the rows: the whole matrix would not fit
    (tenth,) = best_seconds(lambda: band @ vectors)  # first: while an operator is open, BLAS has one thread
    allowance = Allowance(at_once=CORES, cache_bytes=4 << 30)
    with (
        tempfile.TemporaryDirectory(dir=WORK) as folder,
        Crew(Stripes(store, allowance), pool, Path(folder)) as crew,
        Implicit(view, crew) as operator,
    ):
        (ours,) = best_seconds(lambda: operator.multiply(vectors), repeats=2)
        found = cs.open_run(RUN).result.spectrum
        if n < found.size:
            options = {"tol": 1e-3, "seed": 0, "max_passes": 200, "cache_bytes": 1 << 30}
            found = spectrum.lanczos(operator, MemoryCheckpoint(), **options)
    return {
        "n": n,
        "seconds_per_pass": ours,
        "over_dense": ours / tenth / 10,
        "passes": found.entropy.passes,
        "bits": found.entropy.bits,
    }


def measure():
    with Pool(Resources(device="cpu")) as pool:
        sizes = [one_size(open_store(RUN), pool, n) for n in (15_000, 30_000, 60_000)]
    exponent = np.polyfit(*np.log([[size["n"], size["seconds_per_pass"]] for size in sizes]).T, 1)[0]
    return {"passes": sizes, "exponent": float(exponent)}
