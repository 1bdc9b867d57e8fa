"""The solved theory against independently computed values, and against identities that it must obey."""

from itertools import pairwise

import numpy as np
import pytest
from pytest import approx

from concap_scale.weightspace import (
    Flag,
    Machine,
    gamma_constant,
    large_k_laws,
    learning,
    saddles,
    spectrum,
    storage,
    thresholds,
)
from concap_scale.weightspace.fields import make_fields

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
PARITY, COMMITTEE, PAIR = Machine("parity", 3), Machine("committee", 3), Machine("parity", 2)
LN2 = np.log(2)


def test_parity_thresholds():
    t = thresholds(PARITY)
    assert (t.alpha_d, t.alpha_r, t.alpha_rsb, t.alpha_c) == approx((3.751, 5.421, 3.189, 4.998), abs=1e-3)
    assert (t.q_rsb, t.alpha_d_1rsb) == (approx(0.929, abs=1e-3), approx(4.80, abs=5e-3))


def test_committee_thresholds():
    t = thresholds(COMMITTEE)
    assert (t.alpha_d, t.alpha_r, t.alpha_rsb, t.alpha_c) == approx((2.906, 3.492, 1.730, 3.146), abs=1e-3)
    assert (t.q_rsb, t.q0_c, t.alpha_c_rs) == approx((0.600, 0.640, 4.025), abs=1e-3)


@pytest.mark.parametrize("machine", [PAIR, Machine("parity", 10), Machine("committee", 5)])
def test_thresholds_are_ordered_and_are_the_zeros_of_the_entropies(machine):
    t = thresholds(machine)
    assert t.alpha_rsb < t.alpha_d < t.alpha_c < t.alpha_r <= t.alpha_md
    assert storage(machine, t.alpha_d).n_d == approx(0, abs=1e-5)
    assert storage(machine, t.alpha_r).n_r == approx(0, abs=1e-5)


@pytest.mark.parametrize(
    ("alpha", "parity", "committee", "q_r"),
    [
        (0.5, (0.4840, 0.6931, 0.6300), (0.4893, 0.6931, 0.2127, 0.6382), None),
        (1, (0.6627, 1.2164, 0.8426), (0.6619, 1.2064, 0.3885, 0.8562), 0.269),
        (2, (0.6016, 1.3171, 0.9511), (0.5061, 1.1793, 0.6673, 0.9657), 0.540),
        (3, (0.3010, 1.0600, 0.9772), (-0.073, 0.5659, 0.869, 0.9919), 0.770),
    ],
)
def test_entropies_and_overlaps(alpha, parity, committee, q_r):
    p, c = storage(PARITY, alpha), storage(COMMITTEE, alpha)
    assert (p.n_d, p.n_r, p.q_star) == approx(parity, abs=1e-4)
    assert (c.n_d, c.n_r, c.q, c.q_star) == approx(committee, abs=3e-4)
    assert c.q_r == approx(q_r, abs=1e-3)
    assert c.n_r <= c.mitchison_durbin == p.n_r


def test_results_outside_their_range_are_flagged():
    assert storage(COMMITTEE, 1.7).flags == storage(PARITY, 3.1).flags == ()
    assert storage(COMMITTEE, 1.8).flags == storage(PARITY, 3.3).flags == (Flag.BEYOND_RSB,)
    assert storage(PARITY, 4).flags == (Flag.BEYOND_RSB, Flag.NEGATIVE_ENTROPY)
    assert Flag.NOT_COMPUTED in storage(PARITY, 5.1).flags
    assert storage(Machine("committee", 5), 0.1).flags == (Flag.SAMPLED,)
    full = storage(COMMITTEE, 4.1)
    assert (full.n_d, full.n_r, full.flags) == (None, None, (Flag.BEYOND_RSB, Flag.NO_SOLUTION))
    assert all(Flag.NO_SOLUTION in point.flags for point in spectrum(COMMITTEE, 4.1, [0, 0.5, 1, 2]))


@pytest.mark.parametrize("machine", [PAIR, PARITY, COMMITTEE, Machine("committee", 7)])
@pytest.mark.parametrize("alpha", [0, 1e-6])
def test_few_patterns_split_the_space_evenly(machine, alpha):
    stored, learnt = storage(machine, alpha), learning(machine, alpha)
    expected = approx((machine.hidden - 1) * alpha * LN2, rel=1e-3)
    assert [stored.n_d, stored.n_r, learnt.m_d] == [expected] * 3
    assert learnt.eps_g == approx(0.5, abs=1e-5)


@pytest.mark.parametrize(("machine", "alpha"), [(PAIR, 3), (PAIR, 5), (PAIR, 5.4), (COMMITTEE, 0.7)])
def test_n_r_is_no_higher_than_anywhere_on_a_grid(machine, alpha):
    grid = [(g, mu) for g in np.geomspace(0.1, 100, 10) for mu in np.geomspace(0.1, 300, 10)]
    lowest = min(np.dot(saddles.counting_terms(machine, *point), (1, alpha)) for point in grid)
    assert lowest - 0.05 < storage(machine, alpha).n_r <= lowest


def test_one_step_solution():
    s = storage(PARITY, 4)
    assert (s.q1, s.q_star_1rsb, s.n_d_1rsb) == approx((0.981, 0.9926, 0.125), abs=5e-4)
    assert s.m == approx(0.50, abs=5e-3)
    onset = storage(PARITY, saddles.find_onset(PARITY)[0] + 1e-4)
    assert (onset.n_d_1rsb, onset.q_star_1rsb, onset.m) == approx((onset.n_d, onset.q_star, 1), abs=1e-4)


@pytest.mark.parametrize(("machine", "alpha"), [(PAIR, 2), (PARITY, 4.5), (Machine("parity", 6), 5.5)])
def test_one_step_solution_minimises_its_free_energy(machine, alpha):
    def g(gamma, m):
        cases = make_fields(machine, gamma)
        energy = np.log(cases.mean(np.exp(m * cases.log_z)))
        return (np.log1p(m * gamma) / 2 + alpha * energy) / m - np.log1p(gamma) / 2

    s = saddles.solve_broken(machine, alpha)
    gamma = s.q1 / (1 - s.q1)
    assert s.g == approx(g(gamma, s.m)) and s.g < storage(machine, alpha).g
    for x, y in [(1.03, 1), (0.97, 1), (1, 1.03), (1, 0.97), (1.03, 0.97), (0.97, 1.03)]:
        assert g(x * gamma, y * s.m) > s.g


@pytest.mark.parametrize(
    ("machine", "expected"),
    [(PARITY, [-1.6885, 0.9004, -1.0758, 0.2628]), (COMMITTEE, [-1.7388, 0.8905, -1.1801, 0.3272])],
)
def test_spectrum(machine, expected):
    half, two = spectrum(machine, 1, [0.5, 2])
    assert [half.w, half.entropy, two.w, two.entropy] == approx(expected, abs=2e-4)


def test_spectrum_runs_from_n_r_to_zero():
    points = list(spectrum(PARITY, 1))
    assert (points[0].entropy, points[-1].r, points[-1].entropy) == approx((1.2164, 2.746, 0), abs=1e-3)
    assert np.all(np.diff([p.entropy for p in points]) < 0) and np.all(np.diff([p.w for p in points[1:]]) > 0)


@pytest.mark.parametrize(("machine", "alpha"), [(PAIR, 2), (PARITY, 1), (COMMITTEE, 0.8)])
def test_spectrum_joins_its_two_limits(machine, alpha):
    zero, near_zero, one, near_one = spectrum(machine, alpha, [0, 1e-3, 1, 1.001])
    assert near_zero.entropy == approx(zero.entropy, abs=3e-3)
    assert (near_one.w, near_one.q, near_one.q_star) == approx((one.w, one.q, one.q_star), abs=1e-3)


def test_spectrum_stays_on_one_branch_at_large_r():
    points = list(spectrum(COMMITTEE, 0.3, [3, 5, 8, 20, 50]))
    for low, high in pairwise(points):
        assert low.w < (high.g - low.g) / (high.r - low.r) < high.w
        assert low.q < high.q < high.q_star


@pytest.mark.parametrize(
    ("machine", "alpha", "expected"),
    [
        (COMMITTEE, 1, (0.638, 0.399, 0.400, 0.718)),
        (COMMITTEE, 10, (2.839, 0.990, 0.065, 0.735)),
        (PARITY, 4, (2.498, 0.971, 0.196, 0.166)),
        (PARITY, 10, (3.518, 0.997, 0.067, 0.056)),
    ],
)
def test_learning(machine, alpha, expected):
    s = learning(machine, alpha)
    assert (s.s_g, s.q, s.eps_g, s.m_d) == approx(expected, abs=6e-4)


def test_parity_generalises_by_a_jump():
    before, after = learning(PARITY, 3.188), learning(PARITY, 3.190)
    assert (before.eps_g, before.q, before.s_g) == (0.5, 0, 3.188 * LN2)
    assert (after.eps_g, after.s_g) == approx((0.281, 3.190 * LN2), abs=1e-3)


def test_two_units_generalise_continuously():
    assert learning(PAIR, 1.233).q == 0
    assert 0 < learning(PAIR, 1.235).q < 0.002


def test_learning_at_large_load():
    assert gamma_constant() == approx(0.62466, abs=1e-5)
    parity, committee = learning(PARITY, 100), learning(COMMITTEE, 100)
    assert (100 * parity.eps_g, 100 * committee.eps_g) == approx((0.63, 0.63), abs=5e-3)
    assert committee.m_d == approx(0.697, abs=1e-3)
    assert learning(Machine("committee", 25), 50).m_d == approx(1.86, abs=0.01)


def test_m_d_of_a_sampled_committee_levels_off_at_the_largest_load():
    assert learning(Machine("committee", 5), 1e4).m_d == approx(-np.log(6 / 16), abs=2e-3)


def laws(kind, hidden, alpha):
    return {law.quantity: law for law in large_k_laws(Machine(kind, hidden), alpha)}


def test_large_k_parity():
    found = laws("parity", 100, 0.3)
    assert found["1 - q*"].solved / found["1 - q*"].law == approx(0.996, abs=1e-3)
    assert found["h"].law == approx(np.log(30) + 0.1724, abs=1e-4)
    assert (found["alpha_D"].solved, found["alpha_D"].law) == approx((10.25, 6.64), abs=5e-3)


def test_large_k_committee():
    found = laws("committee", 1001, 100)
    ratios = [found[name].solved / found[name].law for name in ("1 - q", "G(1)", "1 - q, teacher", "eps_g")]
    assert ratios == approx([0.95, 1.24, 1, 1], abs=5e-3)
    assert found["S_G"].solved - found["S_G"].law == approx(-0.647, abs=1e-3)
    assert (found["alpha_D"].solved, found["alpha_D"].law) == approx((8.8, 13.4), abs=0.05)
    assert found["N_D"].flags == (Flag.LEADING_ORDER, Flag.NEGATIVE_ENTROPY)


def test_a_large_sampled_committee_approaches_the_infinite_one():
    finite, infinite = saddles.solve_dominant(Machine("committee", 301), 2), laws("committee", 301, 2)
    assert (finite.g, finite.entropy) == approx((infinite["G(1)"].solved, infinite["N_D"].solved), abs=5e-3)
