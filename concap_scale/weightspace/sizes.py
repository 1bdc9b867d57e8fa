"""The replica-symmetric free energy at any r, and its Legendre transform: how many volumes have each size."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from concap_scale.errors import InputError
from concap_scale.weightspace import broken, symmetric
from concap_scale.weightspace.cavity import check_solvable
from concap_scale.weightspace.fields import Fields, fields
from concap_scale.weightspace.machine import Flag, Machine, bounded, flags, load
from concap_scale.weightspace.numerics import log_minimum_near, log_root
from concap_scale.weightspace.perceptron import inner_overlap, log_moment
from concap_scale.weightspace.symmetric import MAX_GAMMA, Saddle

MIN_R, MAX_R = 1e-3, 50.0
DEFAULT_ORDERS = (0, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1, 1.25, 1.5, 2, 2.5, 3, 4, 6, 8, 12, 20, 50)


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
    """One point for each r in `orders`, solved as it is asked for.

    By default r runs from 0 up to the largest volumes, where the entropy reaches 0.
    """
    alpha = load(alpha)
    check_solvable(machine)
    if orders is None:
        return _down_to_zero(machine, alpha)
    checked = [_order(r) for r in orders]
    return (_point(machine, alpha, r) for r in checked)


def _order(value: float) -> float:
    r = bounded("the order r", value, 0, MAX_R)
    if 0 < r < MIN_R:
        raise InputError(f"Found the order r = {r:g}; expected at least {MIN_R:g}. Give 0 for the limit.")
    return r


def _down_to_zero(machine: Machine, alpha: float) -> Iterator[VolumeClass]:
    last = 0.0
    for r in map(float, DEFAULT_ORDERS):
        point = _point(machine, alpha, r)
        if Flag.NEGATIVE_ENTROPY in point.flags and r > 0:
            end = log_root(lambda r: -(_point(machine, alpha, r).entropy or 0), r, max(last, MIN_R), r, 1e-4)
            yield _point(machine, alpha, end, slack=1e-3)
            return
        yield point
        if point.entropy is None or Flag.NEGATIVE_ENTROPY in point.flags:
            return
        last = r


def _point(machine: Machine, alpha: float, r: float, slack: float = 1e-9) -> VolumeClass:
    if r == 0:
        saddle = symmetric.numerous(machine, alpha)
    elif abs(r - 1) < 1e-5 or alpha == 0:  # G does not depend on t here, so t comes from dG/dr
        saddle = symmetric.dominant(machine, alpha)
    else:
        saddle = _saddle(machine, alpha, r)
    raised = {
        Flag.BEYOND_RSB: alpha > broken.onset(machine)[0],
        Flag.NEGATIVE_ENTROPY: saddle is not None and saddle.entropy < -slack,
        Flag.NO_SOLUTION: saddle is None,
    }
    if saddle is None:
        return VolumeClass(r, None, None, None, None, None, flags(machine, raised))
    return VolumeClass(r, saddle.g, saddle.w, saddle.entropy, saddle.q, saddle.q_star, flags(machine, raised))


def _saddle(machine: Machine, alpha: float, r: float) -> Saddle | None:
    """G is a minimum in q. In q* it is a minimum for r < 1 and a maximum for r > 1.

    It is q* that is held while q moves. At a fixed t and a large r, q = 0 is a spurious minimum.
    """
    if alpha >= symmetric.symmetric_capacity(machine):
        return None
    sign, branch_load = np.sign(1 - r), alpha * machine.hidden
    gamma = 0.0 if machine.has_zero_overlap else alpha / 2  # each search starts where the last one ended
    least_gamma = 1e-4 * min(alpha, 1)

    def minimum_in_q(inner: float) -> float:
        """At the q* whose odds are `inner`."""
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
    cases = fields(machine, gamma, lambda a: log_moment(a, odds, r)[0])
    d = (1 + r * odds) / (1 + odds)
    entropic = (np.log(d) + r * gamma / d - r * np.log1p(gamma) - (r - 1) * np.log1p(odds)) / 2
    return float(entropic + alpha * cases.log_trace()), cases
