"""From a label matrix to its capacity at N = 8,000: time against vendi-score, and error against scikit-primate."""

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

N, SEEDS = 8000, 12
DEGREES = (3, 4, 6, 8, 10, 16, 20, 32)


def dense_route(labels):
    one_hot = dense.one_hot(np, labels, 10, np.float32)
    similarity = one_hot @ one_hot.T / np.float32(labels.shape[1])
    return float(np.log2(vendi.score_K(similarity))), similarity


def primate(matrix, degree, products, seed):
    """XTrace applies the matrix function twice per sample, at `degree` products each."""
    calls = []
    counted = LinearOperator(matrix.shape, lambda x: calls.append(1) or matrix @ x, dtype=float)
    samples = -(-products // (2 * degree))
    function = MatrixFunction(counted, fun=entropy_terms, deg=degree, orth=0)
    bits = xtrace(function, batch=samples, converge="count", count=samples, seed=seed)
    assert products <= len(calls) < 1.2 * products, len(calls)
    return float(bits)


def rms(values, exact):
    return float(np.sqrt(np.mean((np.array(values) - exact) ** 2)))


def measure(network):
    labels, exact = labels_of(network, N), run_of(network, N, solver="exact")
    np.save(WORK / "labels.npy", labels)
    cold = concap("entropy", "--labels", WORK / "labels.npy", "--device", "cpu")
    cs.entropy(labels=labels, device="cpu"), dense_route(labels[:1000, :1000])  # warm
    seconds, results = zip(
        *(timed(lambda s=s: cs.entropy(labels=labels, seed=s, device="cpu")) for s in range(SEEDS)), strict=True
    )
    dense_seconds, (vendi_bits, similarity) = timed(lambda: dense_route(labels))

    # XTrace's probes are spherical, so its best degree can be found cheaply on the diagonalised matrix.
    products, diagonal = (
        int(np.mean([result.passes for result in results]) * WIDTH),
        scipy.sparse.diags(exact.eigenvalues),
    )
    by_degree = {d: rms([primate(diagonal, d, products, seed) for seed in range(20)], exact.bits) for d in DEGREES}
    degree, rho = min(by_degree, key=by_degree.get), similarity.astype(float) / N
    on_matrix = rms([primate(rho, degree, products, seed) for seed in range(3)], exact.bits)
    ours = rms([result.bits for result in results], exact.bits)
    return {
        "exact_bits": exact.bits,
        "vendi_bits": vendi_bits,
        "seconds": {"ours_median": float(np.median(seconds)), "ours_cold": cold["seconds"], "vendi": dense_seconds},
        "times_faster": dense_seconds / float(np.median(seconds)),
        "products": products,
        "rms_error": {"ours": ours, "primate_by_degree": by_degree, "primate_on_the_matrix_itself": on_matrix},
        "times_less_error": by_degree[degree] / ours,
    }
