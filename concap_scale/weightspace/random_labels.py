"""Storing random labels: the entropies at one load, and the loads at which they vanish."""

from dataclasses import dataclass

from concap_scale.weightspace import broken, symmetric
from concap_scale.weightspace.cavity import check_solvable
from concap_scale.weightspace.machine import MAX_LOAD, Flag, Machine, flags, load
from concap_scale.weightspace.numerics import LN2, log_minimum_2d, log_root
from concap_scale.weightspace.perceptron import MAX_ODDS, cell_entropy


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
    alpha = load(alpha)
    check_solvable(machine)
    one, zero = symmetric.dominant(machine, alpha), symmetric.numerous(machine, alpha)
    step = broken.parity_broken(machine, alpha) if machine.is_parity else None
    beyond = alpha > broken.onset(machine)[0]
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
        mitchison_durbin=symmetric.mitchison_durbin(machine, alpha),
        g=one.g if one else None,
        q=one.q if one else None,
        q_star=one.q_star if one else None,
        q_r=zero.q if zero else None,
        n_d_1rsb=step.n_d if step else None,
        q1=step.q1 if step else None,
        m=step.m if step else None,
        q_star_1rsb=step.q_star if step else None,
        flags=flags(machine, raised),
    )


def thresholds(machine: Machine) -> Thresholds:
    """Solve for every threshold of one machine."""
    check_solvable(machine)
    alpha_rsb, gamma_rsb = broken.onset(machine)
    alpha_md = log_root(lambda alpha: -symmetric.mitchison_durbin(machine, alpha), 4, 1, MAX_LOAD)
    has_capacity = machine.is_parity or machine.hidden <= broken.MAX_CAPACITY_COMMITTEE
    alpha_c, q0 = broken.capacity(machine) if has_capacity else (None, None)
    alpha_d = _alpha_d(machine)
    return Thresholds(
        alpha_d=alpha_d,
        alpha_r=alpha_md if machine.has_zero_overlap else _alpha_r(machine, alpha_d),
        alpha_rsb=alpha_rsb,
        alpha_c=alpha_c,
        alpha_d_1rsb=_alpha_d_1rsb(machine) if machine.is_parity else None,
        alpha_c_rs=None if machine.has_zero_overlap else symmetric.symmetric_capacity(machine),
        alpha_md=alpha_md,
        q_rsb=gamma_rsb / (1 + gamma_rsb),
        q0_c=q0,
        flags=flags(machine, {Flag.NOT_COMPUTED: not machine.is_parity}),
    )


def _alpha_d(machine: Machine) -> float:
    if machine.has_zero_overlap:
        return log_root(lambda alpha: alpha * LN2 - cell_entropy(alpha * machine.hidden)[0], 4, 1, MAX_LOAD)

    def deficit(gamma: float) -> float:
        return -symmetric.dominant_at(machine, symmetric.load_at(machine, gamma), gamma).entropy

    return symmetric.load_at(machine, log_root(deficit, 6, 0.1, symmetric.MAX_GAMMA))


def _alpha_r(machine: Machine, alpha_d: float) -> float:
    """N_R is a minimum of functions linear in alpha, so its zero is the least of their zeros."""

    def inverse_zero(gamma: float, mu: float) -> float:
        entropic, energetic = symmetric.counting_terms(machine, gamma, mu)
        return alpha_d * energetic / entropic

    start = (5, (alpha_d * machine.hidden) ** 2)
    return -alpha_d / log_minimum_2d(inverse_zero, start, (symmetric.MAX_GAMMA, MAX_ODDS))[2]


def _alpha_d_1rsb(machine: Machine) -> float:
    low, high = broken.parity_gammas(machine)
    gamma = log_root(lambda g: -broken.parity_broken_at(machine, g).n_d, 10 * max(low, 1), low, high)
    return broken.parity_broken_at(machine, gamma).alpha
