"""A ReLU network's activation patterns on a run's points, beside its capacity.

Points with one pattern share one concept, so by the mixing bound on von Neumann entropy

    capacity <= pattern entropy <= log2(distinct patterns) <= min(units, log2 N).
"""

import math
from dataclasses import asdict, astuple, dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from concap_scale.analysis.given_runs import RunLike, open_runs
from concap_scale.errors import InputError
from concap_scale.inputs.opened import OpenInputs
from concap_scale.progress import OnProgress, count_progress, ignore
from concap_scale.remarks import REFUSALS
from concap_scale.runs.control import ControlRecord
from concap_scale.store.manifest import spans
from concap_scale.store.run import RunStore
from concap_scale.tables import Table, Tabular

if TYPE_CHECKING:
    from concap_scale.analysis.relu_states import ReluStates
    from concap_scale.models import Network

CEILING_BITS = 0.1  # When the entropy is this near log2 N, nine points in ten or more have a pattern to themselves.
OVERALL = "all layers"


@dataclass(frozen=True)
class PatternCount:
    """The patterns of one layer, or of all layers together."""

    name: str
    units: int
    distinct: int
    bits: float
    bits_given_target: float | None
    at_ceiling: bool  # If so, `bits` tells the number of points, and nothing of the network.


@dataclass(frozen=True)
class Patterns(Tabular):
    """The activation patterns of one run's network. Entropies are in bits.

    Attributes:
        name: The name of the run.
        n_points: The number of its points.
        capacity: Its capacity, within the numerical `capacity_interval`.
        layers: For each layer of ReLUs, its `units`, its `distinct` patterns and their entropy, `bits`.
        overall: The same for all the layers together.
        other_nonlinearities: What else bends, by its name in autograd, and any further inputs.
    """

    name: str
    n_points: int
    capacity: float
    capacity_interval: tuple[float, float]
    layers: tuple[PatternCount, ...]
    overall: PatternCount
    other_nonlinearities: tuple[str, ...]

    @property
    def ceiling(self) -> float:
        return math.log2(self.n_points)

    @property
    def bounds_capacity(self) -> bool:
        """Whether a pattern fixes the concept, so that `overall.bits` is an upper bound on the capacity."""
        return not self.other_nonlinearities

    @property
    def notes(self) -> list[str]:
        notes = []
        if any(count.at_ceiling for count in (*self.layers, self.overall)):
            notes.append("A value at the ceiling is uninformative: nearly every point has a pattern of its own.")
        if self.other_nonlinearities:
            notes.append(
                f"The network also has {', '.join(self.other_nonlinearities)}, which no pattern records, "
                "so the pattern entropy need not bound the capacity."
            )
        return notes

    def tables(self) -> list[Table]:
        header = ("layer", "units", "distinct patterns", "entropy", "given the target", "at ceiling")
        rows = [astuple(count) for count in (*self.layers, self.overall)]
        return [Table("patterns", (*header, "log2 N", "capacity"), [(*r, self.ceiling, self.capacity) for r in rows])]

    def to_dict(self) -> dict[str, Any]:
        """Return what `concap patterns --json` prints."""
        return asdict(self) | {name: getattr(self, name) for name in ("ceiling", "bounds_capacity", "notes")}

    def _shown(self) -> list[Table | str]:
        return [*self.tables(), *self.notes]


def _measure_entropy(codes: np.ndarray) -> float:
    counts = np.unique_counts(codes).counts
    return float(counts @ np.log2(len(codes) / counts) / len(codes))


def _count_patterns(name: str, units: int, codes: np.ndarray, targets: np.ndarray | None) -> PatternCount:
    distinct, patterns = np.unique(codes, return_inverse=True)
    bits, given = _measure_entropy(patterns), None
    if targets is not None:
        classes = np.unique(targets, return_inverse=True)[1]
        given = max(0.0, _measure_entropy(classes * len(distinct) + patterns) - _measure_entropy(classes))
    return PatternCount(name, units, len(distinct), bits, given, bits > math.log2(len(codes)) - CEILING_BITS)


def _build_network(store: RunStore, model: object) -> "Network":
    """Build the run's model, and check it against the run's fingerprints."""
    inputs = ControlRecord(store).inputs
    inputs = inputs and inputs.with_model(model)
    if inputs is not None and inputs.in_memory("model", "weights"):
        raise InputError(f"{store.path} was measured from a model in memory. Give it again, as `model=` in Python.")
    with OpenInputs(inputs, ignore, accepted=REFUSALS) as opened:  # The run has been judged already.
        return opened.model(store).build()


def _hash_patterns(store: RunStore, network: "Network", progress: OnProgress) -> tuple["ReluStates", np.ndarray]:
    """Return the network's ReLUs and a hash of each point's pattern: a row for each layer, and one for all together.

    The points go through on one thread and in the run's own batches, so that a unit near its kink falls on the same
    side as it did in the run.
    """
    from concap_scale.analysis.relu_states import ReluStates
    from concap_scale.models import single_threaded
    from concap_scale.models.network import take

    n_points, blocks = store.manifest.problem.n_concepts, store.manifest.blocks
    with single_threaded():
        gates = ReluStates(network, store.model_rows(slice(0, 1)))
        codes = np.empty((len(gates.names) + 1, n_points), np.uint64)
        advance = count_progress(progress, "patterns", n_points)
        for rows in spans(n_points, max(blocks.points, blocks.model)):
            points, size = store.model_rows(rows), rows.stop - rows.start
            for part in spans(size, blocks.model):
                layers = gates.read(take(points, part))
                hashes = [[xxhash.xxh3_64_intdigest(row) for row in bits] for bits in (*layers, np.hstack(layers))]
                codes[:, rows][:, part] = np.array(hashes, np.uint64)
            advance(size)
    return gates, codes


def activation_patterns(run: RunLike, *, model: object = None, progress: OnProgress | None = None) -> Patterns:
    """Count the sets of ReLUs that a run's points turn on, whose entropy bounds the capacity from above.

    Args:
        run: A finished run of a ReLU network.
        model: The run's model again, if it was given as an object in memory or has moved.
        progress: A function that receives `Progress` events.

    Example:
        >>> import torch
        >>> import concap_scale as cs
        >>> run = cs.capacity(torch.nn.ReLU(), [[1.0, 2.0], [3.0, 1.0], [-1.0, 2.0]], out="relu.zarr")
        >>> cs.analysis.activation_patterns(run, model=torch.nn.ReLU()).overall.distinct
        2
    """
    (given,) = open_runs([run])
    store, problem = given.store, given.problem
    if problem.kind != "model":
        raise InputError(f"{store.path} is a run of --{problem.kind}. Activation patterns need a run of a model.")
    result = given.result
    gates, codes = _hash_patterns(store, _build_network(store, model), progress or ignore)
    targets = store.array("targets").read() if problem.has_targets else None
    names, units = [*gates.names, OVERALL], [*gates.units, sum(gates.units)]
    *each, overall = (_count_patterns(*layer, targets) for layer in zip(names, units, codes, strict=True))
    # Two points with one pattern still have different concepts if another of their inputs differs.
    others = (*gates.other_nonlinearities, *(f"the input {entry.name}" for entry in problem.named))
    return Patterns(given.name, problem.n_concepts, result.bits, result.interval, tuple(each), overall, others)
