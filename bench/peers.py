"""From a label matrix to its capacity at N = 8,000: time against vendi-score, and error against two other peers."""

import functools

import imate
import numpy as np
import scipy.sparse
from primate.operators import MatrixFunction
from primate.trace import xtrace
from scipy.sparse.linalg import LinearOperator
from vendi_score import vendi

import concap_scale as cs
from bench.harness import CORES, WORK, concap, timed
from bench.sizes import labels_of, run_of
from concap_scale.kernels import dense
from concap_scale.spectrum import WIDTH
from concap_scale.spectrum.quadrature import entropy_terms

N, ROUNDS, RUNS_A_TURN = 8000, 1, 4
IMATE_DEGREE = 12
DEGREES = (4, 6, 8, 12, 16, 24, 32)


def count_densely(labels):
    """One float32 product, which counts exactly."""
    one_hot = dense.one_hot(np, labels, 10, np.float32)
    return one_hot @ one_hot.T


def vendi_bits(counts, dtype):
    return float(np.log2(vendi.score_K(counts.astype(dtype) / counts[0, 0])))


def race(labels):
    """Our runs go between the peer's steps, since the machine's speed drifts. Returns ours, theirs and the counts."""
    ours, theirs = [], {"float32": [], "float64": []}

    def our_turn():
        for _ in range(RUNS_A_TURN):
            ours.append(timed(lambda: cs.entropy(labels=labels, seed=len(ours), device="cpu")))

    for _ in range(ROUNDS):
        our_turn()
        counting, counts = timed(lambda: count_densely(labels))
        for dtype, runs in theirs.items():
            our_turn()
            seconds, bits = timed(functools.partial(vendi_bits, counts, dtype))
            runs.append((counting + seconds, bits))
    return ours, theirs, counts


def primate(matrix, degree, products, seed):
    """XTrace applies the matrix function twice per sample, at `degree` products each."""
    calls = []
    counted = LinearOperator(matrix.shape, lambda x: calls.append(1) or matrix @ x, dtype=float)
    samples = -(-products // (2 * degree))
    function = MatrixFunction(counted, fun=entropy_terms, deg=degree, orth=0)

    def stop(result):  # xtrace overwrites its `converge` argument, and would go on to N samples
        raise StopIteration(float(result.estimate))

    try:
        xtrace(function, batch=samples, seed=seed, callback=stop)
    except StopIteration as first_batch:
        assert products <= len(calls) < 1.2 * products, len(calls)
        return first_batch.value


def imate_bits(matrix, samples, seed):
    """imate has no entropy, but the entropy is minus the slope of `trace(rho ** p)` at p = 1, on the same probes.

    Only one of the two calls is charged to it, since they repeat the same Lanczos steps.
    """
    options = {"method": "slq", "lanczos_degree": IMATE_DEGREE, "orthogonalize": -1, "seed": seed, "num_threads": 1}
    options |= {"min_num_samples": samples, "max_num_samples": samples, "outlier_significance_level": 1e-9}
    (seconds, above), (_, below) = (timed(functools.partial(imate.trace, matrix, p=p, **options)) for p in (1.01, 0.99))
    return seconds, float((below - above) / 0.02 / np.log(2))


def imate_at_equal_time(matrix, core_seconds, exact):
    """It is given the dense matrix for nothing, and one core for as long as we had all of ours together."""
    samples = max(2, round(2 * core_seconds / imate_bits(matrix, 2, 0)[0]))
    seconds, bits = zip(*(imate_bits(matrix, samples, seed) for seed in range(4)), strict=True)
    return {"samples": samples, "core_seconds": float(np.median(seconds)), "rms_error": rms(bits, exact)}


def rms(values, exact):
    return float(np.sqrt(np.mean((np.array(values) - exact) ** 2)))


def measure(network):
    labels, exact = labels_of(network, N), run_of(network, N, solver="exact")
    np.save(WORK / "labels.npy", labels)
    cs.entropy(labels=labels, device="cpu"), vendi_bits(count_densely(labels[:1000, :1000]), "float32")  # warm
    colds = [concap("entropy", "--labels", WORK / "labels.npy", "--device", "cpu") for _ in range(3)]
    cold = sorted(colds, key=lambda run: run["seconds"])[1]
    runs, theirs, counts = race(labels)
    seconds, results = zip(*runs, strict=True)
    routes = {dtype: {"seconds": float(np.median([t for t, _ in r])), "bits": r[0][1]} for dtype, r in theirs.items()}

    # XTrace's probes are spherical, so its best degree can be found cheaply on the diagonalised matrix.
    products, diagonal = (
        int(np.mean([result.passes for result in results]) * WIDTH),
        scipy.sparse.diags(exact.eigenvalues),
    )
    by_degree = {d: rms([primate(diagonal, d, products, seed) for seed in range(12)], exact.bits) for d in DEGREES}
    degree, rho = min(by_degree, key=by_degree.get), counts.astype(float) / labels.size
    on_matrix = rms([primate(rho, degree, products, 0)], exact.bits)
    ours = rms([result.bits for result in results], exact.bits)
    return {
        "exact_bits": exact.bits,
        "vendi": routes,
        "seconds": {"ours": seconds, "ours_median": float(np.median(seconds)), "ours_cold": cold["seconds"]},
        "times_faster": {dtype: route["seconds"] / float(np.median(seconds)) for dtype, route in routes.items()},
        "times_faster_cold": routes["float32"]["seconds"] / cold["seconds"],
        "imate": imate_at_equal_time(rho.astype(np.float32), CORES * float(np.median(seconds)), exact.bits),
        "products": products,
        "rms_error": {"ours": ours, "primate_by_degree": by_degree, "primate_once_on_the_matrix_itself": on_matrix},
        "times_less_error": by_degree[degree] / ours,
    }
