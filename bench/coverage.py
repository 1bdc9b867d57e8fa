"""How often the 95% interval holds the exact value, on trained networks' labels at the default tolerance.

It also compares each point's share with a dense solve.
"""

import functools
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
from threadpoolctl import threadpool_limits

from bench import networks
from bench.harness import CORES
from bench.sizes import labels_of
from concap_scale import spectrum
from concap_scale.kernels import get_backend
from concap_scale.spectrum import estimate
from testkit.naive import MemoryCheckpoint
from testkit.operators import OPTIONS

N = 4000
cpu = get_backend("cpu")


class Labels:
    """The implicit product as a run computes it, without the store and the pool around it."""

    def __init__(self, labels):
        self.size, self._trace, self._labels = len(labels), labels.size, labels
        stripes = (labels[:, start : start + 1024] for start in range(0, labels.shape[1], 1024))
        self._stripes = [cpu.pack_stripe([stripe], stripe.shape, 10) for stripe in stripes]

    @functools.cached_property
    def _counts(self):
        rows = cpu.pack_rows(self._labels, 10)
        return cpu.count([(rows, rows)])

    def multiply(self, vectors):
        return cpu.multiply_stripes(self._stripes, vectors) / self._trace

    def dense(self):
        return self._counts / self._trace

    def sum_of_squares(self):
        return float((self.dense() ** 2).sum())


def trial(operator, solve, exact, seeds, tol=1e-3):
    def one(seed):
        found = solve(operator, MemoryCheckpoint(), **OPTIONS | {"seed": seed, "tol": tol})
        return found.entropy, found.bounds

    with threadpool_limits(1), ThreadPoolExecutor(CORES) as pool:
        estimates, bounds = zip(*pool.map(one, range(seeds)), strict=True)
    errors = np.array([each.bits - exact for each in estimates])
    return {
        "seeds": seeds,
        "covered": sum(each.interval[0] <= exact <= each.interval[1] for each in estimates),
        "converged": sum(each.converged for each in estimates),
        "rms_error": float(np.sqrt(np.mean(errors**2))),
        "mean_error": float(errors.mean()),
        "mean_passes": float(np.mean([each.passes for each in estimates])),
        **(
            {"within_bounds": sum(low <= exact <= high for low, high in bounds), "bounds": bounds[0]}
            if bounds[0]
            else {}
        ),
    }


def share_errors(operator, solve, expected):
    """Each point's share from the checkpoints of one solve, against a dense eigendecomposition."""
    checkpoint = MemoryCheckpoint()
    solved = solve(operator, checkpoint, **OPTIONS)
    shares = spectrum.shares(solved, checkpoint, 1 / operator.size)
    errors = abs(shares / expected - 1)
    return {
        "median_relative_error": float(np.median(errors)),
        "worst_relative_error": float(errors.max()),
        "sum": float(shares.sum()),
        "interval": solved.entropy.interval,
    }


def measure(network):
    found = {}
    for name, labels, seeds in (
        ("convolutional", labels_of(network, N), 200),
        ("perceptron", labels_of(networks.trained(networks.small), N, "small"), 50),
    ):
        operator = Labels(labels)
        shares = spectrum.exact_shares(operator)
        exact, randomized = float(shares.sum()), functools.partial(spectrum.randomized, rank=64)
        found[name] = {"exact": exact}
        for solver, solve, count in (("lanczos", spectrum.lanczos, seeds), ("randomized", randomized, seeds // 10)):
            found[name][solver] = trial(operator, solve, exact, count)
            found[name][solver]["shares"] = share_errors(operator, solve, shares)
        # Only larger matrices get 32 probes, and there the exact value would take too long.
        with mock.patch.object(estimate, "NARROW_SIZE", 0):
            found[name]["lanczos with 32 probes"] = trial(operator, spectrum.lanczos, exact, seeds // 2, tol=2e-3)
    return found
