"""How often the 95% interval holds the exact value, on trained networks' labels at the default tolerance."""

import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from threadpoolctl import threadpool_limits

from bench import networks
from bench.harness import CORES
from bench.sizes import labels_of
from concap_scale import spectrum
from concap_scale.kernels import get_backend
from tests.naive import MemoryCheckpoint

N = 4000
cpu = get_backend("cpu")


class Labels:
    """The implicit product as a run computes it, without the store and Dask around it."""

    def __init__(self, labels):
        self.size, self._trace = len(labels), labels.size
        stripes = (labels[:, start : start + 1024] for start in range(0, labels.shape[1], 1024))
        self._stripes = [cpu.pack_stripe([stripe], stripe.shape, 10) for stripe in stripes]
        rows = cpu.pack_rows(labels, 10)
        self._counts = cpu.count([(rows, rows)])

    def multiply(self, vectors):
        return cpu.multiply_stripes(self._stripes, vectors) / self._trace

    def dense(self):
        return self._counts / self._trace

    def sum_of_squares(self):
        return float((self.dense() ** 2).sum())


def trial(operator, solve, exact, seeds):
    def one(seed):
        found = solve(operator, MemoryCheckpoint(), tol=1e-3, seed=seed, max_passes=200, cache_bytes=1 << 30)
        return found.entropy, found.bounds

    with threadpool_limits(1), ThreadPoolExecutor(CORES) as pool:
        estimates, bounds = zip(*pool.map(one, range(seeds)), strict=True)
    errors = np.array([estimate.bits - exact for estimate in estimates])
    return {
        "seeds": seeds,
        "covered": sum(estimate.interval[0] <= exact <= estimate.interval[1] for estimate in estimates),
        "converged": sum(estimate.converged for estimate in estimates),
        "rms_error": float(np.sqrt(np.mean(errors**2))),
        "mean_error": float(errors.mean()),
        "mean_passes": float(np.mean([estimate.passes for estimate in estimates])),
        **(
            {"within_bounds": sum(low <= exact <= high for low, high in bounds), "bounds": bounds[0]}
            if bounds[0]
            else {}
        ),
    }


def measure(network):
    found = {}
    for name, labels, seeds in (
        ("convolutional", labels_of(network, N), 200),
        ("perceptron", labels_of(networks.trained(networks.small), N, "small"), 50),
    ):
        operator = Labels(labels)
        exact = spectrum.exact(operator).entropy.bits
        found[name] = {
            "exact": exact,
            "lanczos": trial(operator, spectrum.lanczos, exact, seeds),
            "randomized": trial(operator, functools.partial(spectrum.randomized, rank=64), exact, seeds // 10),
        }
    return found
