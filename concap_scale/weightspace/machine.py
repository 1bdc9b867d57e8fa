"""The two machines, the checks on a user's numbers, and the flags that a result can carry."""

from dataclasses import dataclass
from enum import StrEnum
from numbers import Integral, Real

from concap_scale.errors import InputError

MAX_LOAD = 1e4
MAX_HIDDEN = 10**9


class Flag(StrEnum):
    """Why a number should not be taken at face value."""

    BEYOND_RSB = "beyond-rsb"
    NEGATIVE_ENTROPY = "negative-entropy"
    NO_SOLUTION = "no-solution"
    SAMPLED = "sampled"
    NOT_COMPUTED = "not-computed"
    LEADING_ORDER = "leading-order"
    EMPTY_INSTANCES = "empty-instances"

    @property
    def meaning(self) -> str:
        return _MEANINGS[self]


_MEANINGS = {
    Flag.BEYOND_RSB: "the load is above alpha_rsb, where the replica-symmetric values are not exact",
    Flag.NEGATIVE_ENTROPY: "a count cannot have a negative logarithm: the solution has left its range",
    Flag.NO_SOLUTION: "no saddle point: the load is at, above or too near the replica-symmetric capacity",
    Flag.SAMPLED: "the average over the fields is quasi-Monte Carlo; change the seed to see its error",
    Flag.NOT_COMPUTED: "a missing one-step value is not available for this machine or load",
    Flag.LEADING_ORDER: "the law is a limit, and can be far off at this size and load",
    Flag.EMPTY_INSTANCES: "instances with no solution, or none among the samples, are left out of the mean",
}


@dataclass(frozen=True)
class Machine:
    """A tree of `hidden` perceptrons whose signs are multiplied ("parity") or put to a vote ("committee").

    `seed` scrambles the quasi-random fields of a committee of more than three, and moves nothing else.
    """

    kind: str
    hidden: int = 3
    seed: int = 0

    def __post_init__(self) -> None:
        if self.kind not in ("parity", "committee"):
            raise InputError(f"Found the machine {self.kind!r}; expected 'parity' or 'committee'.")
        hidden = check_whole("the number of hidden units", self.hidden, 2, MAX_HIDDEN)
        if not self.is_parity and hidden % 2 == 0:
            raise InputError(
                f"Found a committee of {hidden}, whose vote can tie; expected an odd number of hidden "
                f"units. Use {f'{hidden - 1} or ' if hidden > 2 else ''}{hidden + 1}."
            )
        object.__setattr__(self, "hidden", hidden)
        object.__setattr__(self, "seed", check_whole("the seed", self.seed, 0, 2**63))

    @property
    def is_parity(self) -> bool:
        return self.kind == "parity"

    @property
    def majority(self) -> int:
        return self.hidden // 2 + 1

    @property
    def has_zero_overlap(self) -> bool:
        """Whether the replica-symmetric storage solution has q = 0 at every load."""
        return self.is_parity and self.hidden >= 3

    @property
    def is_sampled(self) -> bool:
        return not self.is_parity and self.hidden > 3


def check_whole(name: str, value: object, low: int, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise InputError(f"Found {value!r} for {name}; give a whole number from {low:,} to {high:,}.")
    return int(value)


def check_number(name: str, value: object, low: float, high: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not low <= float(value) <= high:
        raise InputError(f"Found {value!r} for {name}; give a number from {low:,g} to {high:,g}.")
    return float(value)


def check_load(alpha: object) -> float:
    return check_number("the load alpha (patterns per weight)", alpha, 0, MAX_LOAD)


def collect_flags(machine: Machine, raised: dict[Flag, bool] | None = None) -> tuple[Flag, ...]:
    """Return the flags that are true in `raised`, and SAMPLED if the machine's fields are sampled."""
    state = {Flag.SAMPLED: machine.is_sampled, **(raised or {})}
    return tuple(flag for flag in Flag if state.get(flag))
