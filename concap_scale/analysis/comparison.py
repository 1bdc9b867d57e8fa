"""Conceptual divergence between networks that were measured on the same points."""

import functools
import itertools
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Unpack

import numpy as np

from concap_scale.analysis.differences import Difference, between_groups, check_pairing, difference_table, members
from concap_scale.analysis.given_runs import (
    RunLike,
    names_of,
    one_each,
    open_stores,
    repeat_doubts,
    require_same_points,
)
from concap_scale.analysis.mds import embed, stress
from concap_scale.errors import InputError
from concap_scale.output.tables import HALF_WIDTH, Table, Tabular
from concap_scale.progress import OnProgress
from concap_scale.runs.result import INTERVAL
from concap_scale.settings.keywords import SolveOptions, listing_options
from concap_scale.solving.matrices import Matrix
from concap_scale.solving.reporting import following
from concap_scale.solving.work_folder import WorkFolder
from concap_scale.spectrum import Estimate


@dataclass(frozen=True)
class Spread:
    """Mean and sample standard deviation, in bits. One value has no deviation."""

    count: int
    mean: float
    std: float | None

    @classmethod
    def of(cls, values: Sequence[float] | np.ndarray) -> "Spread":
        return cls(len(values), float(np.mean(values)), float(np.std(values, ddof=1)) if len(values) > 1 else None)


@dataclass(frozen=True, eq=False)
class Comparison(Tabular):
    """R runs, pair by pair, in bits. Half-widths are those of 95% numerical intervals."""

    names: tuple[str, ...]
    divergence: np.ndarray  # (R, R), symmetric, with a diagonal of 0
    half_width: np.ndarray  # (R, R)
    capacity: np.ndarray  # (R,)
    capacity_half_width: np.ndarray  # (R,)
    converged: bool
    groups: tuple[str, ...] | None = None  # each run's; runs of one group are replicates
    paired: bool = False  # The k-th runs of all the groups belong together, as when they share a seed.
    notes: tuple[str, ...] = ()

    @functools.cached_property
    def coordinates(self) -> np.ndarray:
        """An (R, 2) map whose distances are as near the divergences as a plane allows."""
        return embed(self.divergence)

    @property
    def stress(self) -> float:
        """The map's error in distance, relative to the divergences: 0 is faithful."""
        return stress(self.divergence, self.coordinates)

    @property
    def group_capacity(self) -> dict[str, Spread]:
        return {group: Spread.of(self.capacity[members]) for group, members in self._members().items()}

    @property
    def within(self) -> dict[str, Spread]:
        """The divergences among the replicates of each group that has two or more."""
        pairs = {group: list(itertools.combinations(members, 2)) for group, members in self._members().items()}
        return {group: Spread.of([self.divergence[p] for p in found]) for group, found in pairs.items() if found}

    @property
    def between(self) -> dict[tuple[str, str], Spread]:
        """The divergences from each run of one group to each run of a later one."""
        return {
            (first, second): Spread.of(self.divergence[np.ix_(rows, columns)].ravel())
            for (first, rows), (second, columns) in itertools.combinations(self._members().items(), 2)
        }

    @property
    def differences(self) -> list[Difference]:
        """The mean capacity of each group less that of each later one, with a 95% interval over the replicates."""
        return between_groups(self.groups or (), self.capacity, self.capacity_half_width, self.paired)

    def _members(self) -> dict[str, list[int]]:
        return members(self.groups or ())

    def _shown(self) -> list[Table]:
        return self.tables() + ([difference_table(found)] if (found := self.differences) else [])

    def tables(self) -> list[Table]:
        names, pairs = self.names, itertools.combinations(range(len(self.names)), 2)
        found = [
            Table(
                "map",
                ("run", "group", "capacity", HALF_WIDTH, "map x", "map y"),
                [
                    (name, self.groups and self.groups[i], self.capacity[i], self.capacity_half_width[i], *point)
                    for i, (name, point) in enumerate(zip(names, self.coordinates, strict=True))
                ],
            ),
            Table(
                "divergence",
                ("run", "other run", "divergence", HALF_WIDTH),
                [(names[i], names[j], self.divergence[i, j], self.half_width[i, j]) for i, j in pairs],
            ),
        ]
        if self.groups:
            rows = [("capacity", group, None, spread) for group, spread in self.group_capacity.items()]
            rows += [("divergence within", group, None, spread) for group, spread in self.within.items()]
            across = [("divergence between", *pair, spread) for pair, spread in self.between.items()]
            header = ("quantity", "group", "other group", "count", "mean", "standard deviation")
            found.append(Table("groups", header, [(*row, s.count, s.mean, s.std) for *row, s in [*rows, *across]]))
        return found

    def to_dict(self) -> dict[str, Any]:
        """What `concap compare --json` prints."""
        arrays = ("divergence", "half_width", "capacity", "capacity_half_width", "coordinates")
        return {
            "names": self.names,
            **{name: getattr(self, name).tolist() for name in arrays},
            "stress": self.stress,
            "converged": self.converged,
            "interval_meaning": INTERVAL,
            "notes": self.notes,
            "groups": self.groups,
            "group_capacity": {group: asdict(spread) for group, spread in self.group_capacity.items()},
            "within": {group: asdict(spread) for group, spread in self.within.items()},
            "between": [{"groups": pair, **asdict(spread)} for pair, spread in self.between.items()],
            "differences": [found.to_dict() for found in self.differences],
        }


@listing_options
def compare(
    runs: Sequence[RunLike],
    *,
    names: Sequence[str] | None = None,
    groups: Sequence[str] | None = None,
    paired: bool = False,
    out: str | os.PathLike[str] | None = None,
    progress: OnProgress | None = None,
    **options: Unpack[SolveOptions],
) -> Comparison:
    """The conceptual divergence of every pair of `runs`, with their capacities and a map.

    Args:
        runs: Folders, `Run`s, or `Result`s that were measured with `out=`, all on the same points. They are only read.
        names: A name for each run. By default they are named after their folders.
        groups: A group for each run. The runs of one group are replicates, such as training seeds.
        paired: Whether the k-th runs of all the groups belong together. The `differences` are then paired, not Welch's.
        out: A folder that keeps the work. The same call continues it, and more runs add only the new pairs.
        progress: A function that receives `Progress` events.

    Example:
        >>> import concap_scale as cs
        >>> a = cs.entropy(labels=[[0, 0], [0, 0]], out="a.zarr")
        >>> b = cs.entropy(labels=[[0, 0], [1, 1]], out="b.zarr")
        >>> cs.analysis.compare([a, b]).divergence.round(4).tolist()
        [[0.0, 0.3113], [0.3113, 0.0]]
    """
    stores = open_stores(runs)
    if len(stores) < 2:
        raise InputError("A comparison needs two runs or more, and one was given.")
    names, count = names_of(stores, names), len(stores)
    groups = None if groups is None else one_each(groups, count, "--group")
    if paired:
        check_pairing(groups)
    matrices = [Matrix.of(store) for store in stores]
    notes = require_same_points(stores) + repeat_doubts(stores, names)
    pairs = list(itertools.combinations(range(count), 2))
    with WorkFolder(stores, out, options) as solver:
        for i, j in pairs:
            solver.require_room(matrices[i], matrices[j])
        own = [solver.entropy(matrix, on_step) for matrix, on_step in following(matrices, "capacities", progress)]
        apart = [
            solver.divergence(matrices[i], matrices[j], on_step)
            for (i, j), on_step in following(pairs, "pairs", progress)
        ]
    bits, half_width = np.zeros((2, count, count))
    for (i, j), estimate in zip(pairs, apart, strict=True):
        bits[i, j] = bits[j, i] = estimate.bits
        half_width[i, j] = half_width[j, i] = estimate.half_width
    capacity, capacity_half_width = np.array([(estimate.bits, estimate.half_width) for estimate in own]).T
    converged = all(estimate.converged for estimate in own + apart)
    return Comparison(names, bits, half_width, capacity, capacity_half_width, converged, groups, paired, notes)


@listing_options
def divergence(
    a: RunLike,
    b: RunLike,
    *,
    out: str | os.PathLike[str] | None = None,
    progress: OnProgress | None = None,
    **options: Unpack[SolveOptions],
) -> Estimate:
    """The conceptual divergence of two networks, `K((S_a + S_b) / 2) - (K(S_a) + K(S_b)) / 2`, from 0 to 1 bit.

    Args:
        a: A run's folder, a `Run`, or a `Result` that was measured with `out=`.
        b: Another run on the same points.
        out: A folder that keeps the work, so that the same call continues it.
        progress: A function that receives `Progress` events.

    Example:
        >>> import concap_scale as cs
        >>> a = cs.entropy(labels=[[0, 0], [0, 0]], out="a.zarr")
        >>> b = cs.entropy(labels=[[0, 0], [1, 1]], out="b.zarr")
        >>> round(cs.divergence(a, b).bits, 4)
        0.3113
    """
    stores = open_stores([a, b])
    first, second = (Matrix.of(store) for store in stores)
    require_same_points(stores)
    repeat_doubts(stores, names_of(stores, None))
    with WorkFolder(stores, out, options) as solver:
        (found,) = [solver.divergence(first, second, on_step) for _, on_step in following([None], "pairs", progress)]
    return found
