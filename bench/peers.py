"""From a label matrix to its capacity at N = 8,000: time against vendi-score, and error against scikit-primate."""

import functools

import numpy as np
import scipy.sparse
from primate.operators import MatrixFunction
from primate.trace import xtrace
from scipy.sparse.linalg import LinearOperator
from vendi_score import vendi

import concap_scale as cs
from bench.harness import WORK, concap, timed
from bench.sizes import labels_of, run_of
from concap_scale.kernels import dense
from concap_scale.spectrum import WIDTH
from concap_scale.spectrum.quadrature import entropy_terms

N, ROUNDS, RUNS_A_TURN = 8000, 2, 4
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


def rms(values, exact):
    return float(np.sqrt(np.mean((np.array(values) - exact) ** 2)))


def measure(network):
    labels, exact = labels_of(network, N), run_of(network, N, solver="exact")
    np.save(WORK / "labels.npy", labels)
    cold = concap("entropy", "--labels", WORK / "labels.npy", "--device", "cpu")
    cs.entropy(labels=labels, device="cpu"), vendi_bits(count_densely(labels[:1000, :1000]), "float32")  # warm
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
        "products": products,
        "rms_error": {"ours": ours, "primate_by_degree": by_degree, "primate_once_on_the_matrix_itself": on_matrix},
        "times_less_error": by_degree[degree] / ours,
    }
