import functools

import numpy as np
import pytest

from concap_scale import spectrum as sp
from concap_scale.errors import ConcapError
from concap_scale.spectrum import estimate, per_point
from concap_scale.spectrum.per_point import shares_with_errors
from testkit import naive
from testkit.naive import MemoryCheckpoint as Memory
from testkit.operators import OPTIONS, Dense, Diagonal


def by_definition(operator):
    p, vectors = np.linalg.eigh(operator.dense())
    p = p.clip(1e-300)
    return np.diag(vectors * (-p * np.log2(p)) @ vectors.T)


@pytest.fixture(scope="module")
def uneven():
    """Agreement counts, scaled so that the diagonal is not constant."""
    scales = np.linspace(1, 2, 800)
    operator = Dense(naive.counts(naive.smooth_labels(800, 400)) * scales * scales[:, None])
    return operator, np.diag(operator.dense()), by_definition(operator)


def test_exact_shares_are_the_diagonal_of_the_matrix_function(uneven):
    operator, _, expected = uneven
    np.testing.assert_allclose(sp.exact_shares(operator), expected, rtol=1e-8)


@pytest.mark.parametrize("narrow", [False, True])
@pytest.mark.parametrize("solve", [sp.lanczos, functools.partial(sp.randomized, rank=16)], ids=["lanczos", "random"])
def test_shares_from_checkpoints_match_and_sum_to_the_entropy(uneven, solve, narrow, monkeypatch):
    operator, diagonal, expected = uneven
    checkpoint = Memory()
    monkeypatch.setattr(estimate, "NARROW_SIZE", 0 if narrow else 10_000)
    found = solve(operator, checkpoint, **OPTIONS | {"tol": 0.01})
    shares = sp.shares(found, checkpoint, diagonal)
    assert found.rules[0].weights.shape[1] == (32 if narrow else 64)
    assert shares.sum() == pytest.approx(found.entropy.bits, abs=2e-5)
    assert np.median(abs(shares / expected - 1)) < 0.01


@pytest.mark.parametrize("tol", [0.1, 0.003])
def test_the_errors_of_the_shares_are_their_true_size(uneven, tol):
    operator, diagonal, expected = uneven
    checkpoint = Memory()
    shares, errors = shares_with_errors(
        sp.lanczos(operator, checkpoint, **OPTIONS | {"tol": tol}), checkpoint, diagonal
    )
    assert 0.3 < np.sqrt(np.mean(((shares - expected) / errors) ** 2)) < 1.5


def test_neither_later_steps_nor_the_memory_allowed_change_the_shares(uneven, monkeypatch):
    operator, diagonal, _ = uneven
    checkpoint = Memory()
    found = sp.lanczos(operator, checkpoint, **OPTIONS | {"max_passes": 7})
    expected = sp.shares(found, checkpoint, diagonal)
    sp.lanczos(operator, checkpoint, **OPTIONS | {"max_passes": 8, "tol": 2e-4})
    monkeypatch.setattr(per_point, "VECTOR_BYTES", 0)
    assert len(found.eigenvalues) > 64
    np.testing.assert_allclose(sp.shares(found, checkpoint, diagonal), expected, rtol=1e-5)
    checkpoint.drop("batch0-step2")
    with pytest.raises(ConcapError, match="batch0-step2 is gone"):
        sp.shares(found, checkpoint, diagonal)


def test_every_batch_of_probes_counts():
    operator, checkpoint = Diagonal(np.linspace(0.2, 1, 600)), Memory()
    found = sp.lanczos(operator, checkpoint, **OPTIONS | {"max_passes": 12})
    shares = sp.shares(found, checkpoint, np.diag(operator.dense()))
    assert len(found.rules) > 1
    assert shares.sum() == pytest.approx(found.entropy.bits, abs=2e-5)
    assert np.median(abs(shares / by_definition(operator) - 1)) < 0.01
