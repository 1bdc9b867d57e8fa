"""Intervals where they are hardest to keep: rounded matrices, one pass, and Renyi orders."""

import functools

import numpy as np
import pytest
from scipy.special import stdtrit

from concap_scale import spectrum as sp
from concap_scale.errors import InputError
from concap_scale.spectrum.krylov import Krylov, Ritz
from concap_scale.spectrum.quadrature import entropy_terms, student
from concap_scale.spectrum.renyi import renyi
from testkit import naive
from testkit.naive import MemoryCheckpoint as Memory
from testkit.operators import OPTIONS, Dense, Diagonal, renyi_bits

SOLVERS = {
    "exact": lambda operator, *_, **__: sp.exact(operator),
    "lanczos": sp.lanczos,
    "randomized": functools.partial(sp.randomized, rank=16),
}
every_solver = pytest.mark.parametrize("solver", SOLVERS)
SIZE = 700


def holds(estimate, bits):
    return estimate.interval[0] - 1e-12 <= bits <= estimate.interval[1] + 1e-12


@pytest.fixture(scope="module")
def kernel():
    points = np.random.default_rng(0).random((SIZE, 20))
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    matrix = points @ points.T
    return matrix, naive.spectrum(matrix)[:20]


@every_solver
@pytest.mark.parametrize("digits", ["float16", 5])
def test_a_rounded_kernel_widens_the_interval_and_its_precision_is_named(kernel, solver, digits):
    matrix, eigenvalues = kernel
    if digits == "float16":
        rounded, words = (0.6 * matrix).astype(np.float16), "about 3 digits, like float16"
    else:
        rounded, words = matrix.round(digits), f"about {digits} digits"
    found = SOLVERS[solver](Dense(rounded), Memory(), **OPTIONS)
    error = abs(found.entropy.bits - naive.bits(eigenvalues))
    assert found.solver == solver
    assert 2e-4 < error < found.entropy.half_width < 3 * error + 1e-3
    assert words in found.notes[0]
    assert found.entropy.passes < 16  # no pass can narrow it
    for order in (0.5, 0.99, 1.01, 2, 50, np.inf)[2 * (solver != "exact") :]:
        assert holds(renyi(found, order), renyi_bits(eigenvalues, order))


def test_a_matrix_with_too_few_digits_is_refused_with_its_precision(kernel):
    with pytest.raises(InputError, match=r"not positive semi-definite.*about 2 digits"):
        sp.exact(Dense(kernel[0].round(2)))


@every_solver
@pytest.mark.parametrize("n_points", [1, 3, 40])
def test_exact_counts_and_float32_kernels_raise_no_note(kernel, solver, n_points):
    matrix = naive.counts(naive.smooth_labels(SIZE, n_points)) if n_points != 3 else kernel[0].astype(np.float32)
    found = SOLVERS[solver](Dense(matrix), Memory(), **OPTIONS)
    assert found.notes == ()
    assert found.entropy.converged


@pytest.mark.parametrize("largest", [0.999, 0.9, 0.3])
def test_the_interval_after_one_pass_holds(largest):
    operator = Diagonal(np.append(largest, np.full(SIZE - 1, (1 - largest) / (SIZE - 1))))
    for seed in range(15):
        entropy = sp.lanczos(operator, Memory(), **OPTIONS | {"max_passes": 1, "seed": seed}).entropy
        assert holds(entropy, naive.bits(operator.eigenvalues))


def test_the_gap_is_that_of_the_radau_rule_itself():
    checkpoint = Memory()
    space = Krylov(Diagonal(np.arange(1, SIZE) ** -1.3), checkpoint, seed=0, batch=0, width=64, cache_bytes=0)
    space.take_pass()
    space.take_pass()
    probes, first, second = columns = [checkpoint[f"batch0-step{k}"]["coefficients"] for k in range(3)]
    t, coupling = np.hstack([first, second[:128]]), np.hstack([np.zeros((64, 64)), second[128:]])
    extended = np.block([[t, coupling.T], [coupling, coupling @ np.linalg.solve(t, coupling.T)]])
    gauss, radau = (entropy_terms(p) @ (y[:64].T @ probes) ** 2 for p, y in map(np.linalg.eigh, (t, extended)))
    np.testing.assert_allclose(Ritz.of(columns).gaps(), gauss - radau, rtol=1e-3)


def test_students_t_is_scipys():
    assert student(3) == pytest.approx(stdtrit(3, 0.975), abs=4e-3)
    for degrees in (31, 63, 1000):
        assert student(degrees) == pytest.approx(stdtrit(degrees, 0.975), abs=1e-6)


SHAPES = {
    "a spike over a flat band": np.append(2.4, np.linspace(0.93, 1.07, SIZE - 1)),
    "clusters": np.repeat([1, 0.8, 0.05, 1e-5], [3, 100, 200, SIZE - 303]),
    "slow power law": np.arange(1, SIZE + 1) ** -0.4,
    "groups": np.repeat([1.0, 0], [100, SIZE - 100]),
}


@pytest.mark.parametrize(("solver", "max_passes"), [("lanczos", 1), ("lanczos", 2), ("lanczos", 5), ("randomized", 6)])
@pytest.mark.parametrize("shape", SHAPES)
def test_each_renyi_order_has_bounds_that_hold_however_shallow_the_rule(shape, solver, max_passes):
    operator = Diagonal(SHAPES[shape])
    found = SOLVERS[solver](operator, Memory(), **OPTIONS | {"max_passes": max_passes})
    for order in (1.01, 2, 5, 50, np.inf):
        estimate = renyi(found, order)
        assert holds(estimate, renyi_bits(operator.eigenvalues, order))
        assert not (estimate.converged and estimate.half_width > 0.01)
    assert renyi(found, 2).half_width < 0.1 or max_passes == 1


def test_an_exact_solve_gives_every_order_from_0_and_counts_no_zero():
    p = np.array([0.5, 0.3, 0.2])
    found = sp.exact(Dense(Diagonal(np.pad(p, (0, 40))).dense()))
    for order in (0, 0.1, 0.5, 0.99, 1 + 1e-5, 2, 1e6, np.inf):
        estimate = renyi(found, order)
        assert estimate.bits == pytest.approx(renyi_bits(p, order), abs=1e-8)
        assert holds(estimate, estimate.bits)
        assert (estimate.half_width < 1e-4) == (order >= 0.5)  # no arithmetic tells 1e-20 from 0
    assert renyi(found, "inf") == renyi(found, np.inf)
    for order in (-1, np.nan, "two", None):
        with pytest.raises(InputError, match="a number from 0 up"):
            renyi(found, order)
