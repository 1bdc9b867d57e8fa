"""Storing random labels: the entropies at one load, the loads at which they vanish, and the volumes by size."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from concap_scale.errors import InputError
from concap_scale.weightspace import saddles
from concap_scale.weightspace.fields import Fields, check_solvable, make_fields
from concap_scale.weightspace.machine import MAX_LOAD, Flag, Machine, check_load, check_number, collect_flags
from concap_scale.weightspace.numerics import LN2, log_minimum_2d, log_minimum_near, log_root
from concap_scale.weightspace.perceptron import MAX_ODDS, cell_entropy, inner_overlap, log_moment
from concap_scale.weightspace.saddles import MAX_GAMMA, Saddle

MIN_R, MAX_R = 1e-3, 50.0
DEFAULT_ORDERS = (0, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1, 1.25, 1.5, 2, 2.5, 3, 4, 6, 8, 12, 20, 50)


@dataclass(frozen=True)
class Storage:
    """The weight space after alpha N random labels. Entropies are nats per weight; None is "does not exist".

    The fields up to `q_r` are replica symmetric. The next four are the parity machine's one-step solution,
    between alpha_RSB and the capacity.
    """

    alpha: float
    n_d: float | None  # the entropy of the volumes that make up Gardner's volume
    n_r: float | None  # the logarithm of the number of volumes that are not empty
    mitchison_durbin: float  # an upper bound on n_r
    g: float | None  # the logarithm of Gardner's volume
    q: float | None  # the overlap between two dominant volumes
    q_star: float | None  # the overlap within one
    q_r: float | None  # the overlap between two of the most numerous volumes
    n_d_1rsb: float | None
    q1: float | None
    m: float | None
    q_star_1rsb: float | None
    flags: tuple[Flag, ...]


@dataclass(frozen=True)
class Thresholds:
    """The loads at which the weight space changes."""

    alpha_d: float  # the replica-symmetric N_D vanishes
    alpha_r: float  # the replica-symmetric N_R vanishes
    alpha_rsb: float  # replica symmetry breaks
    alpha_c: float | None  # the storage capacity, with one step of breaking
    alpha_d_1rsb: float | None  # the one-step N_D vanishes (parity)
    alpha_c_rs: float | None  # the replica-symmetric capacity; None if q stays 0
    alpha_md: float  # the Mitchison-Durbin bound vanishes
    q_rsb: float  # at alpha_rsb: q of a committee, q1 of a parity machine
    q0_c: float | None  # q0 at alpha_c
    flags: tuple[Flag, ...]


def storage(machine: Machine, alpha: float) -> Storage:
    """Solve the storage problem at one load."""
    alpha = check_load(alpha)
    one, zero = saddles.solve_dominant(machine, alpha), saddles.solve_numerous(machine, alpha)
    step = saddles.solve_broken(machine, alpha) if machine.is_parity else None
    beyond = alpha > saddles.find_onset(machine)[0]
    raised = {
        Flag.BEYOND_RSB: beyond,
        Flag.NOT_COMPUTED: machine.is_parity and beyond and step is None,
        Flag.NEGATIVE_ENTROPY: any(saddle.entropy < -1e-9 for saddle in (one, zero) if saddle),
        Flag.NO_SOLUTION: one is None or zero is None,
    }
    return Storage(
        alpha=alpha,
        n_d=one.entropy if one else None,
        n_r=zero.entropy if zero else None,
        mitchison_durbin=saddles.mitchison_durbin(machine, alpha),
        g=one.g if one else None,
        q=one.q if one else None,
        q_star=one.q_star if one else None,
        q_r=zero.q if zero else None,
        n_d_1rsb=step.n_d if step else None,
        q1=step.q1 if step else None,
        m=step.m if step else None,
        q_star_1rsb=step.q_star if step else None,
        flags=collect_flags(machine, raised),
    )


def thresholds(machine: Machine) -> Thresholds:
    """Solve for every threshold of one machine."""
    alpha_rsb, gamma_rsb = saddles.find_onset(machine)
    alpha_md = log_root(lambda alpha: -saddles.mitchison_durbin(machine, alpha), 4, 1, MAX_LOAD)
    has_capacity = machine.is_parity or machine.hidden <= saddles.MAX_CAPACITY_COMMITTEE
    alpha_c, q0 = saddles.find_capacity(machine) if has_capacity else (None, None)
    alpha_d = _find_alpha_d(machine)
    return Thresholds(
        alpha_d=alpha_d,
        alpha_r=alpha_md if machine.has_zero_overlap else _find_alpha_r(machine, alpha_d),
        alpha_rsb=alpha_rsb,
        alpha_c=alpha_c,
        alpha_d_1rsb=_find_alpha_d_1rsb(machine) if machine.is_parity else None,
        alpha_c_rs=None if machine.has_zero_overlap else saddles.symmetric_capacity(machine),
        alpha_md=alpha_md,
        q_rsb=gamma_rsb / (1 + gamma_rsb),
        q0_c=q0,
        flags=collect_flags(machine, {Flag.NOT_COMPUTED: not machine.is_parity}),
    )


def _find_alpha_d(machine: Machine) -> float:
    if machine.has_zero_overlap:
        return log_root(lambda alpha: alpha * LN2 - cell_entropy(alpha * machine.hidden)[0], 4, 1, MAX_LOAD)

    def deficit(gamma: float) -> float:
        return -saddles.dominant_at(machine, saddles.load_at(machine, gamma), gamma).entropy

    return saddles.load_at(machine, log_root(deficit, 6, 0.1, MAX_GAMMA))


def _find_alpha_r(machine: Machine, alpha_d: float) -> float:
    """Return the zero of N_R. That is a minimum of functions linear in alpha, so it is the least of their zeros."""

    def inverse_zero(gamma: float, mu: float) -> float:
        entropic, energetic = saddles.counting_terms(machine, gamma, mu)
        return alpha_d * energetic / entropic

    start = (5, (alpha_d * machine.hidden) ** 2)
    return -alpha_d / log_minimum_2d(inverse_zero, start, (MAX_GAMMA, MAX_ODDS))[2]


def _find_alpha_d_1rsb(machine: Machine) -> float:
    low, high = saddles.parity_gammas(machine)
    gamma = log_root(lambda g: -saddles.broken_at(machine, g).n_d, 10 * max(low, 1), low, high)
    return saddles.broken_at(machine, gamma).alpha


@dataclass(frozen=True)
class VolumeClass:
    """The volumes that dominate sum_T V_T^r: there are exp(N entropy) of them, each of size exp(N w)."""

    r: float
    g: float | None  # G(r) = (1/N) E ln sum_T V_T^r, which is -r times the paper's g(r)
    w: float | None  # not given at r = 0, where it is minus infinity once alpha K > 2
    entropy: float | None
    q: float | None
    q_star: float | None
    flags: tuple[Flag, ...]


def spectrum(machine: Machine, alpha: float, orders: Iterable[float] | None = None) -> Iterator[VolumeClass]:
    """Solve for the volumes behind each r in `orders`, one at a time as they are asked for.

    By default r runs from 0 up to the largest volumes, where the entropy reaches 0.
    """
    alpha = check_load(alpha)
    check_solvable(machine)
    if orders is None:
        return _follow_spectrum(machine, alpha)
    checked = [_check_order(r) for r in orders]
    return (_solve_class(machine, alpha, r) for r in checked)


def _check_order(value: float) -> float:
    r = check_number("the order r", value, 0, MAX_R)
    if 0 < r < MIN_R:
        raise InputError(f"Found the order r = {r:g}; expected at least {MIN_R:g}. Give 0 for the limit.")
    return r


def _follow_spectrum(machine: Machine, alpha: float) -> Iterator[VolumeClass]:
    last = 0.0
    for r in map(float, DEFAULT_ORDERS):
        point = _solve_class(machine, alpha, r)
        if Flag.NEGATIVE_ENTROPY in point.flags and r > 0:
            end = log_root(lambda r: -(_solve_class(machine, alpha, r).entropy or 0), r, max(last, MIN_R), r, 1e-4)
            yield _solve_class(machine, alpha, end, slack=1e-3)
            return
        yield point
        if point.entropy is None or Flag.NEGATIVE_ENTROPY in point.flags:
            return
        last = r


def _solve_class(machine: Machine, alpha: float, r: float, slack: float = 1e-9) -> VolumeClass:
    if r == 0:
        saddle = saddles.solve_numerous(machine, alpha)
    elif abs(r - 1) < 1e-5 or alpha == 0:  # G does not depend on t here, so t comes from dG/dr
        saddle = saddles.solve_dominant(machine, alpha)
    else:
        saddle = _solve_at_order(machine, alpha, r)
    raised = {
        Flag.BEYOND_RSB: alpha > saddles.find_onset(machine)[0],
        Flag.NEGATIVE_ENTROPY: saddle is not None and saddle.entropy < -slack,
        Flag.NO_SOLUTION: saddle is None,
    }
    if saddle is None:
        return VolumeClass(r, None, None, None, None, None, collect_flags(machine, raised))
    return VolumeClass(r, saddle.g, saddle.w, saddle.entropy, saddle.q, saddle.q_star, collect_flags(machine, raised))


def _solve_at_order(machine: Machine, alpha: float, r: float) -> Saddle | None:
    """Return the replica-symmetric saddle at any r, or None where there is none.

    G is a minimum in q. In q* it is a minimum for r < 1 and a maximum for r > 1. It is q* that is held while q moves,
    since at a fixed t and a large r, q = 0 is a spurious minimum.
    """
    if alpha >= saddles.symmetric_capacity(machine):
        return None
    sign, branch_load = np.sign(1 - r), alpha * machine.hidden
    gamma = 0.0 if machine.has_zero_overlap else alpha / 2  # each search starts where the last one ended
    least_gamma = 1e-4 * min(alpha, 1)

    def minimum_in_q(inner: float) -> float:
        """Return the least G at the q* whose odds are `inner`, and leave its place in `gamma`."""
        nonlocal gamma

        def g(gamma: float) -> float:
            return _free_energy(machine, alpha, r, gamma, (inner - gamma) / (1 + gamma))[0]

        if machine.has_zero_overlap:
            return g(0)
        gamma, value = log_minimum_near(g, gamma, least_gamma, min(inner * (1 - 1e-9), MAX_GAMMA))
        return value

    start = branch_load * (1 + branch_load / 4) / (1.5 * min(r, 1))
    inner = log_minimum_near(lambda x: sign * minimum_in_q(x), start, 10 * least_gamma, start * 1e8)[0]
    minimum_in_q(inner)
    if gamma > MAX_GAMMA / 2:
        return None
    if machine.is_parity and gamma < 10 * least_gamma:
        gamma = 0.0
    odds = (inner - gamma) / (1 + gamma)
    g, cases = _free_energy(machine, alpha, r, gamma, odds)
    t, d = odds / (1 + odds), (1 + r * odds) / (1 + odds)
    entropic = (t / d + gamma * (1 - t) / d**2 - np.log1p(gamma) - np.log1p(odds)) / 2
    w = float(entropic + branch_load * cases.aligned_mass() @ log_moment(cases.a, odds, r)[1])  # dG/dr
    return Saddle(g, w, g - r * w, gamma / (1 + gamma), inner_overlap(gamma, odds))


def _free_energy(machine: Machine, alpha: float, r: float, gamma: float, odds: float) -> tuple[float, Fields]:
    cases = make_fields(machine, gamma, lambda a: log_moment(a, odds, r)[0])
    d = (1 + r * odds) / (1 + odds)
    entropic = (np.log(d) + r * gamma / d - r * np.log1p(gamma) - (r - 1) * np.log1p(odds)) / 2
    return float(entropic + alpha * cases.log_trace()), cases
