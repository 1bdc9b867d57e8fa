"""Groups of replicates: which runs belong to each, and whether two groups differ by more than chance."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from concap_scale.errors import InputError
from concap_scale.runs.result import Result
from concap_scale.tables import Cell, Table

Groups = Sequence[str] | Mapping[str, str]
CONFIDENCE, Z_95 = 0.95, 1.959964
DIFFERENCE_COLUMNS = ("difference", "95% low", "95% high", "verdict", "p, Holm")


def list_members(groups: Sequence[str] | None) -> dict[str, list[int]]:
    """List the positions that each group holds, with the groups in the order of their first appearance."""
    members: dict[str, list[int]] = {}
    for position, group in enumerate(groups or ()):
        members.setdefault(group, []).append(position)
    return members


def _match_glob(glob: str, names: Sequence[str], paths: Sequence[Path]) -> list[int]:
    """Return the positions of the runs whose name, or the end of whose path, matches."""
    glob = Path(glob).as_posix().removesuffix(".zarr")
    depth = len(Path(glob).parts)
    endings = [Path(*path.parts[-depth:]).as_posix().removesuffix(".zarr") for path in paths]
    return [i for i, name in enumerate(names) if fnmatchcase(name, glob) or fnmatchcase(endings[i], glob)]


def _read_named_glob(text: str, names: Sequence[str], paths: Sequence[Path]) -> tuple[str, str]:
    """Read `NAME=GLOB`, or a bare glob, which names its group. A run's own name may hold an equals sign."""
    name, equals, glob = text.partition("=")
    if equals and not _match_glob(text, names, paths):
        return name, glob
    return (Path(text).name if Path(text).is_absolute() else text), text


def assign_groups(
    given: Groups | None, names: Sequence[str], paths: Sequence[Path], flag: str = "--group"
) -> tuple[str, ...] | None:
    """Return each run's group, from globs that match every run once, or else from a name for each run."""
    if given is None:
        return None
    texts = (given,) if isinstance(given, str) else tuple(map(str, given))
    one_each = len(texts) == len(names) and not isinstance(given, Mapping)
    if one_each and set("*?[").isdisjoint("".join(texts)):
        return texts
    globs = given.items() if isinstance(given, Mapping) else [_read_named_glob(text, names, paths) for text in texts]
    found: list[set[str]] = [set() for _ in names]
    problems = []
    for group, glob in globs:
        matches = _match_glob(glob, names, paths)
        if not matches:
            problems.append(f"{glob!r} matches no run")
        for position in matches:
            found[position].add(group)
    problems += [f"{name} is in {len(own)} groups" for name, own in zip(names, found, strict=True) if len(own) != 1]
    if not problems:
        return tuple(own.pop() for own in found)
    if one_each:
        return texts
    raise InputError(
        f"Found {len(texts)} of {flag} for {len(names)} runs, and as globs they do not fit: {'; '.join(problems[:4])}. "
        f"Give one for each run, in their order, or globs that match each run once, as in {flag} 'wide=wide*'."
    )


def check_pairing(groups: Sequence[str] | None) -> None:
    sizes = {group: len(rows) for group, rows in list_members(groups).items()}
    if len(sizes) < 2:
        raise InputError("--paired needs two groups or more. Give --group once for each run.")
    if len(set(sizes.values())) > 1:
        raise InputError(
            "--paired matches each group's first run with the others' first, and so on, but the groups have "
            f"{', '.join(f'{size} ({group})' for group, size in sizes.items())} runs. Make them equal, or leave it out."
        )


@dataclass(frozen=True)
class Spread:
    """Mean and sample standard deviation, in bits. One value has no deviation."""

    count: int
    mean: float
    std: float | None

    @classmethod
    def of(cls, values: Sequence[float] | np.ndarray) -> "Spread":
        return cls(len(values), float(np.mean(values)), float(np.std(values, ddof=1)) if len(values) > 1 else None)


@dataclass(frozen=True)
class Difference:
    """The mean capacity or separation of `first` less that of `second`, in bits.

    Attributes:
        first, second: The names of the two groups, or in a sweep those of the two runs.
        bits: The difference of their means.
        interval: Its 95% interval by Student's t, or None if the replicates are too few to show any spread.
        counts: The number of replicates on each side.
        paired: Whether the replicates were taken in pairs. If not, the interval is Welch's.
        numerical_half_width: How far the solver's own error could move `bits`.
        quantity: "capacity" or "separation".
        p_value: The two-sided p-value of the test that goes with `interval`.
        holm_p_value: That value with Holm's correction for all the tests that were made with this one.
    """

    first: str
    second: str
    bits: float
    interval: tuple[float, float] | None
    counts: tuple[int, int]
    paired: bool
    numerical_half_width: float
    quantity: str = "capacity"
    p_value: float | None = None
    holm_p_value: float | None = None

    @property
    def is_clear(self) -> bool:
        """Whether neither chance, over all the tests, nor the solver's error can account for the difference."""
        if self.interval is None or abs(self.bits) <= self.numerical_half_width:
            return False
        if self.holm_p_value is not None:
            return self.holm_p_value < 1 - CONFIDENCE
        return not self.interval[0] <= 0 <= self.interval[1]

    @property
    def verdict(self) -> str:
        """The conclusion in a few words."""
        if self.interval is None:
            return "too few to tell" if min(self.counts) < 2 else "no spread to judge by"
        return ("higher" if self.bits > 0 else "lower") if self.is_clear else "no clear difference"

    def cells(self) -> tuple[Cell, ...]:
        """Return a row of a table: the two names, and then the `DIFFERENCE_COLUMNS`."""
        return self.first, self.second, self.bits, *(self.interval or (None, None)), self.verdict, self.holm_p_value

    def to_dict(self) -> dict[str, Any]:
        """Return the fields and the verdict, for JSON."""
        return asdict(self) | {"verdict": self.verdict}


class ErrorOfMean(NamedTuple):
    standard: float
    freedom: float
    half_width: float  # This is of the 95% interval.


def estimate_error(*samples: np.ndarray) -> ErrorOfMean | None:
    """Return the error of one sample's mean, or of the difference of two independent means. It needs some spread."""
    from scipy.special import stdtrit

    if min(map(len, samples)) < 2 or not any(np.ptp(sample) for sample in samples):
        return None
    variances = [np.var(sample, ddof=1) / len(sample) for sample in samples]
    # These are Welch and Satterthwaite's degrees of freedom, which for one sample are its size less one.
    freedom = sum(variances) ** 2 / sum(v**2 / (len(s) - 1) for v, s in zip(variances, samples, strict=True))
    error = math.sqrt(sum(variances))
    return ErrorOfMean(error, freedom, float(stdtrit(freedom, (1 + CONFIDENCE) / 2)) * error)


def compare_means(names: tuple[str, str], a: np.ndarray, b: np.ndarray, numerical: float, paired: bool) -> Difference:
    """Test the mean of `a` against that of `b`. The solver's error could move their difference by `numerical`."""
    from scipy.special import stdtr

    bits = float(a.mean() - b.mean())
    interval = p_value = None
    error = estimate_error(a - b) if paired else estimate_error(a, b)
    if error is not None:
        interval = (bits - error.half_width, bits + error.half_width)
        p_value = float(2 * stdtr(error.freedom, -abs(bits) / error.standard))
    return Difference(*names, bits, interval, (len(a), len(b)), paired, float(numerical), p_value=p_value)


def correct_by_holm(family: Sequence[Difference]) -> list[Difference]:
    """Correct the p-values, so that the chance of any false verdict in the family is at most one in twenty."""
    tested = sorted((one.p_value, position) for position, one in enumerate(family) if one.p_value is not None)
    corrected, highest = list(family), 0.0
    for rank, (p_value, position) in enumerate(tested):
        highest = max(highest, (len(tested) - rank) * p_value)
        corrected[position] = replace(family[position], holm_p_value=min(1.0, highest))
    return corrected


def gather_separations(results: Sequence[Result | None]) -> np.ndarray | None:
    """Return a (2, R) array of each run's separation and its numerical half-width, if every run has one."""
    found = [(r.separation, np.ptp(r.separation_interval) / 2) for r in results if r and r.separation_interval]
    return np.array(found).T if len(found) == len(results) else None


def compare_groups(
    groups: Sequence[str] | None,
    bits: np.ndarray,
    half_width: np.ndarray,
    paired: bool,
    separation: np.ndarray | None = None,
) -> list[Difference]:
    """Test each group against every later one, in capacity and then in separation. The arrays have an entry per run."""
    quantities = {"capacity": (bits, half_width)}
    if separation is not None:
        quantities["separation"] = (separation[0], separation[1])
    family = []
    for quantity, (values, numerical) in quantities.items():
        for (first, a), (second, b) in itertools.combinations(list_members(groups).items(), 2):
            solver_error = numerical[a].mean() + numerical[b].mean()
            found = compare_means((first, second), values[a], values[b], solver_error, paired)
            family.append(replace(found, quantity=quantity))
    return correct_by_holm(family)


def compare_results(groups: Sequence[str] | None, results: Sequence[Result], paired: bool) -> list[Difference]:
    """Test each group against every later one, by the values that their runs have stored."""
    bits, half_width = np.array([(result.bits, result.spectrum.entropy.half_width) for result in results]).T
    return compare_groups(groups, bits, half_width, paired, gather_separations(results))


def tabulate_differences(found: Sequence[Difference]) -> Table:
    rows = [(*one.cells(), one.quantity) for one in found]
    return Table("differences", ("group", "less group", *DIFFERENCE_COLUMNS, "quantity"), rows)
