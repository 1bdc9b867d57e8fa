"""Each quadrature and recursion against a naive version."""

from itertools import product

import numpy as np
import pytest
from pytest import approx
from scipy.special import log_expit, log_ndtr, logsumexp, ndtr

from concap_scale.weightspace import Machine
from concap_scale.weightspace.bayes import gibbs_error
from concap_scale.weightspace.fields import log_tails, make_fields
from concap_scale.weightspace.numerics import log_minimum_near
from concap_scale.weightspace.perceptron import log_moment, log_moment_at_zero
from concap_scale.weightspace.saddles import committee_instability, symmetric_capacity, vote_kernel

MACHINES = [Machine("parity", k) for k in (2, 3, 6)] + [Machine("committee", k) for k in (3, 5, 7)]


def output(machine, signs):
    return signs.prod(axis=-1) if machine.is_parity else np.sign(signs.sum(axis=-1))


def naive_z(machine, a):
    signs = np.array(list(product((1, -1), repeat=machine.hidden)))
    plus, minus = ndtr(a), ndtr(-a)
    return sum(np.where(tau > 0, plus, minus).prod(axis=-1) for tau in signs[output(machine, signs) > 0])


def within_error(samples):
    return approx(samples.mean(), abs=4 * samples.std() / np.sqrt(len(samples)))


@pytest.mark.parametrize(("odds", "r"), list(product([1e-4, 0.5, 30, 3000], [0.01, 1, 3, 50])))
def test_moment_against_a_fine_grid(odds, r):
    a, y = np.array([-12, -3, 0, 0.7, 6]), np.linspace(-40, 40, 40_001)
    log_phi = log_ndtr(a[:, None] * np.sqrt(1 + odds) + y * np.sqrt(odds))
    terms = r * log_phi - y * y / 2
    log_u, slope = log_moment(a, odds, r)
    keep = np.abs(y[terms.argmax(axis=1)]) < 30  # the naive grid must hold the peak
    assert log_u[keep] == approx((logsumexp(terms, axis=1) - logsumexp(-y * y / 2))[keep], abs=1e-6)
    naive_slope = (np.exp(terms - logsumexp(terms, axis=1)[:, None]) * log_phi).sum(axis=1)
    assert slope[keep] == approx(naive_slope[keep], rel=1e-5, abs=1e-8)


def test_moment_limits():
    a = np.linspace(-200, 30, 24)
    assert log_moment(a, 7, 1)[0] == approx(log_ndtr(a), rel=1e-9, abs=1e-12)
    assert log_moment(a / 40, 5e8, 1e-8)[0] == approx(log_moment_at_zero(a / 40, 5), abs=1e-5)


@pytest.mark.parametrize("scale", [1, 30, 3000, 1e17])
@pytest.mark.parametrize("n_units", [2, 4, 8])
def test_tails_against_every_vote(n_units, scale):
    logits = scale * np.random.default_rng(0).standard_normal((n_units, 50))
    signs = np.array(list(product((1, -1), repeat=n_units)))
    log_p = log_expit(signs[:, :, None] * logits).sum(axis=1)
    needed = n_units // 2 + 1
    naive = [logsumexp(log_p[(signs > 0).sum(axis=1) >= needed - j], axis=0) for j in (0, 1)]
    assert log_tails(logits, needed, 1) == approx(np.array(naive), rel=1e-10, abs=1e-10)


@pytest.mark.parametrize("machine", MACHINES, ids=str)
def test_averages_against_plain_sampling(machine):
    rng, gamma = np.random.default_rng(1), 3.0
    a, x, y = rng.standard_normal((3, 50_000, machine.hidden))
    cases = make_fields(machine, gamma)
    assert cases.mean(cases.log_z) == within_error(np.log(naive_z(machine, np.sqrt(gamma) * a)))
    assert cases.mean(np.exp(cases.log_z)) == approx(0.5, abs=2e-3 if machine.is_sampled else 1e-7)
    student, teacher = (output(machine, np.sign(np.sqrt(gamma) * a + noise)) for noise in (x, y))
    assert gibbs_error(machine, gamma) == within_error(student != teacher)


@pytest.mark.parametrize("hidden", [4, 37, 1000])
def test_parity_second_moment_is_exact(hidden):
    gamma = 2.0 * hidden**2
    cases, c = make_fields(Machine("parity", hidden), gamma), 2 / np.pi * np.arcsin(gamma / (1 + gamma))
    assert cases.mean(np.exp(2 * cases.log_z)) == approx((1 + c**hidden) / 4, abs=1e-5)


@pytest.mark.parametrize("hidden", [3, 5, 9])
def test_distance_to_a_majority_against_plain_sampling(hidden):
    rng = np.random.default_rng(2)
    a, x = rng.standard_normal(hidden) - 0.4, rng.standard_normal((100_000, hidden))

    def squared_distance(points):
        return (np.minimum(np.sort(points)[:, hidden // 2 :], 0) ** 2).sum(axis=1)

    assert vote_kernel(a[:, None], 6)[0] == within_error(np.exp(-3 * squared_distance(a + x)))
    assert 1 / symmetric_capacity(Machine("committee", hidden)) == within_error(squared_distance(x))


def test_gradient_stays_accurate_as_q_tends_to_one():
    cases = make_fields(Machine("parity", 3), 1e19)
    assert np.all(cases.gradient() <= 1.001 * (np.abs(cases.a) + 1))
    assert cases.gradient().max() > 1e9


def test_instability_against_finite_differences():
    machine, h = Machine("committee", 5), 1e-3
    a = np.sqrt(1.5) * np.random.default_rng(3).standard_normal((20_000, 5))

    def second(i, j):
        steps = h * np.eye(5)
        corners = product((1, -1), repeat=2)
        return sum(s * t * np.log(naive_z(machine, a + s * steps[i] + t * steps[j])) for s, t in corners)

    samples = (5 * second(0, 0) ** 2 + 20 * second(0, 1) ** 2) / (4 * h * h) ** 2
    assert committee_instability(machine, 1.5) == within_error(samples)


def test_the_search_ends_when_every_window_has_its_minimum_at_an_edge():
    calls = []

    def fickle(x):
        calls.append(x)
        assert len(calls) < 2000
        return np.log(x) * (-1) ** (len(calls) // 25) - len(calls)

    assert 1e-6 <= log_minimum_near(fickle, 1, 1e-6, 1e6)[0] <= 1e6
    assert log_minimum_near(lambda x: np.log(x / 5e3) ** 2, 1, 1e-6, 1e6)[0] == approx(5e3, rel=1e-3)
