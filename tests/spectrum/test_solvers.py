import functools

import numpy as np
import pytest

from concap_scale import spectrum as sp
from concap_scale.errors import InputError
from concap_scale.spectrum import estimate
from concap_scale.spectrum.interface import is_step
from concap_scale.spectrum.randomized import bounds
from testkit import naive
from testkit.naive import MemoryCheckpoint as Memory
from testkit.operators import OPTIONS, Diagonal, Interrupted

SOLVERS = {"lanczos": sp.lanczos, "randomized": functools.partial(sp.randomized, rank=16)}
iterative = pytest.mark.parametrize("solve", SOLVERS.values(), ids=SOLVERS)


def padded(values, size=4096):
    return np.pad(np.asarray(values, float), (0, size - len(values)))


POWER_LAW = np.arange(1, 4097) ** -1.3
SPECTRA = {
    "power law": POWER_LAW,
    "half window": padded(naive.half_window(4096)[1]),
    "walsh": naive.walsh(4096)[1],
    "identity": np.ones(4096),
    "nearly flat": np.linspace(1, 1.2, 4096),
    "rare rows": padded([1, 1e-3, 5e-4, 2e-4, 2e-4]),
    **{f"{r} groups": padded(np.ones(r)) for r in (1, 3, 64, 65, 200)},
}


@iterative
@pytest.mark.parametrize("name", SPECTRA)
def test_known_spectra(solve, name):
    operator = Diagonal(SPECTRA[name])
    expected = naive.bits(operator.eigenvalues)
    found = solve(operator, Memory(), **OPTIONS)
    assert found.solver != "exact"
    assert found.entropy.converged
    assert found.entropy.half_width <= 1e-3
    assert found.entropy.bits == pytest.approx(expected, abs=1.5 * found.entropy.half_width + 1e-9)
    leading = np.sort(operator.eigenvalues)[::-1][: len(found.eigenvalues)]
    np.testing.assert_allclose(found.eigenvalues, leading, rtol=1e-3, atol=1e-7)
    nodes, counts = found.tail()
    assert len(found.eigenvalues) + counts.sum() == pytest.approx(4096, rel=0.01)
    assert found.eigenvalues.sum() + nodes @ counts == pytest.approx(1, abs=0.03)
    if found.bounds:
        assert found.bounds[0] - 1e-12 <= expected <= found.bounds[1] + 1e-12


@iterative
@pytest.mark.parametrize("size", [1, 2, 63, 64, 65, 129, 200, 300])
def test_a_basis_that_would_outgrow_the_matrix_is_solved_exactly(solve, size):
    operator = Diagonal(POWER_LAW[:size])
    found = solve(operator, Memory(), **OPTIONS | {"tol": 2e-4})
    assert found.solver == "exact"
    assert found.entropy.bits == pytest.approx(naive.bits(operator.eigenvalues), abs=1e-10)


@iterative
@pytest.mark.parametrize("after", [1, 3, 6])
def test_resuming_repeats_no_pass_and_changes_no_bit_whatever_the_cache(solve, after):
    whole, checkpoint = Diagonal(POWER_LAW[:2000]), Memory()
    expected = solve(whole, Memory(), **OPTIONS)
    with pytest.raises(Interrupted):
        solve(Diagonal(POWER_LAW[:2000], fail_after=after), checkpoint, **OPTIONS)
    rest = Diagonal(POWER_LAW[:2000])
    assert solve(rest, checkpoint, **OPTIONS | {"cache_bytes": 0}).entropy == expected.entropy
    assert after + rest.passes == whole.passes == expected.entropy.passes


@iterative
def test_running_out_of_passes_still_gives_an_interval_that_holds(solve):
    operator = Diagonal(POWER_LAW)
    entropy = solve(operator, Memory(), **OPTIONS | {"max_passes": 4}).entropy
    assert (entropy.converged, entropy.passes, operator.passes) == (False, 4, 4)
    assert entropy.interval[0] < naive.bits(operator.eigenvalues) < entropy.interval[1]


@pytest.mark.parametrize("max_passes", [5, 6, 200])
def test_every_pass_is_reported_and_the_last_is_read_though_some_are_not(max_passes):
    operator, steps = Diagonal(POWER_LAW), []
    found = sp.lanczos(operator, Memory(), **OPTIONS | {"max_passes": max_passes}, on_step=steps.append)
    assert [step.passes for step in steps] == list(range(1, operator.passes + 1))
    assert len(found.entropy.history) < found.entropy.passes == operator.passes <= max_passes


def test_threads_change_no_bit():
    serial = sp.lanczos(Diagonal(POWER_LAW), Memory(), **OPTIONS | {"max_passes": 4})
    with sp.threads(3):
        assert sp.lanczos(Diagonal(POWER_LAW), Memory(), **OPTIONS | {"max_passes": 4}).entropy == serial.entropy


def test_plateaus_wider_than_the_block_converge_slowly_and_say_so():
    operator = Diagonal(padded([5] * 100 + [1] * 300))
    entropy = sp.lanczos(operator, Memory(), **OPTIONS | {"max_passes": 20}).entropy
    assert not entropy.converged
    assert entropy.interval[0] < naive.bits(operator.eigenvalues) < entropy.interval[1]


def test_fresh_probes_are_pooled_when_stepping_stops_paying():
    operator = Diagonal(np.linspace(0.01, 1, 4096))
    found = sp.lanczos(operator, Memory(), **OPTIONS | {"tol": 5e-4})
    assert len(found.rules) > 1
    assert found.entropy.converged
    assert found.entropy.bits == pytest.approx(naive.bits(operator.eigenvalues), abs=7e-4)


def test_randomised_vectors_are_eigenvectors_with_the_residuals_given():
    operator = Diagonal(POWER_LAW[:1500])
    found = sp.randomized(operator, Memory(), rank=20, **OPTIONS)
    assert found.vectors.shape == (1500, 20)
    errors = operator.multiply(found.vectors.astype(float)) - found.vectors * found.eigenvalues
    np.testing.assert_allclose(np.linalg.norm(errors, axis=0), found.residuals, atol=2e-7)


@pytest.mark.parametrize("seed", range(40))
def test_bounds_hold_for_any_subspace(seed):
    rng = np.random.default_rng(seed)
    eigenvalues = rng.dirichlet(np.full(40, 10 ** rng.uniform(-2, 1)))
    start = rng.normal(size=(40, rng.integers(1, 39))) * eigenvalues[:, None] ** (seed % 3)
    basis = np.linalg.qr(start)[0]
    theta = np.linalg.eigvalsh(basis.T * eigenvalues @ basis)[::-1]
    for squares in (None, (eigenvalues**2).sum()):
        low, high = bounds(theta, 40, squares)
        assert low <= naive.bits(eigenvalues) <= high


@pytest.mark.parametrize("solve", [*SOLVERS.values(), lambda operator, *_, **__: sp.exact(operator)])
def test_an_indefinite_matrix_is_refused(solve):
    with pytest.raises(InputError, match="not positive semi-definite"):
        solve(Diagonal(np.append(POWER_LAW[:999], -0.05)), Memory(), **OPTIONS)


def test_shared_probes_resolve_a_small_difference():
    a, b = Diagonal(POWER_LAW), Diagonal(POWER_LAW**1.002)
    found = sp.combination([sp.Term(a, Memory()), sp.Term(b, Memory(), -1)], **OPTIONS | {"tol": 3e-4})
    assert found.converged
    assert found.bits == pytest.approx(naive.bits(a.eigenvalues) - naive.bits(b.eigenvalues), abs=3e-4)


class Prefetching(Diagonal):
    """Notes each announced block with the number of steps saved by then, and each product."""

    def __init__(self, eigenvalues, checkpoint):
        super().__init__(eigenvalues)
        self.checkpoint, self.announced, self.multiplied = checkpoint, [], []

    def prefetch(self, vectors):
        self.announced.append((vectors, len(self.checkpoint)))

    def multiply(self, vectors):
        self.multiplied.append(vectors)
        return super().multiply(vectors)


def test_each_product_is_announced_before_its_block_is_saved_and_none_in_vain():
    checkpoint, options = Memory(), OPTIONS | {"max_passes": 3}
    operator = Prefetching(POWER_LAW[:600], checkpoint)
    expected = sp.lanczos(Diagonal(POWER_LAW[:600]), Memory(), **options).entropy
    assert sp.lanczos(operator, checkpoint, **options).entropy == expected
    checkpoint.drop("batch0-step0")
    sp.lanczos(operator, checkpoint, **options)
    assert [saved for _, saved in operator.announced] == [0, 1, 2]
    assert all(block is used for (block, _), used in zip(operator.announced, operator.multiplied, strict=True))


def test_narrow_blocks_reach_a_loose_tolerance_in_fewer_products_and_begun_steps_are_continued(monkeypatch):
    values, loose, wide, narrow = POWER_LAW[:2000], OPTIONS | {"tol": 0.01}, Memory(), Memory()
    begun = sp.lanczos(Diagonal(values), wide, **loose).entropy
    monkeypatch.setattr(estimate, "NARROW_SIZE", 0)
    assert sp.lanczos(Diagonal(values, fail_after=0), wide, **loose).entropy == begun
    operator = Diagonal(values)
    for options in (loose, OPTIONS | {"max_passes": 5}):
        entropy = sp.lanczos(operator, narrow, **options).entropy
        assert entropy.interval[0] < naive.bits(operator.eigenvalues) < entropy.interval[1]
        assert operator.passes == 2 * entropy.passes == 2 * sum(map(is_step, narrow))  # a pass is 64 columns
        assert entropy.passes < begun.passes if options is loose else entropy.passes == 5
