"""The answer of a run, as a value, a table and JSON."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from concap_scale.errors import Doubt
from concap_scale.spectrum import Estimate, Spectrum
from concap_scale.spectrum.renyi import renyi
from concap_scale.tables import LOW_HIGH, SAMPLING_ERROR, Table, Tabular

JSON_EIGENVALUES = 100
INTERVAL = "95% numerical interval"
SAMPLING = "one standard error over samples of N points, not over seeds or sizes"
ORDERS: tuple[int | str, ...] = (2, "inf")  # the Renyi orders that are shown for embeddings
LEVEL = 0.05  # bits per doubling of N, below which a capacity is said to have levelled off


def span(interval: tuple[float, float]) -> str:
    return "{:.4f} to {:.4f}".format(*interval)


@dataclass(frozen=True)
class ClassCapacity:
    """The capacity of one class by itself: its `size` concepts, judged on its own points."""

    target: int
    size: int
    bits: float
    interval: tuple[float, float]
    name: str | None = None


@dataclass(frozen=True, eq=False)
class Result(Tabular):
    """A conceptual capacity.

    Every interval is the 95% *numerical* error of the solver. The spread over samples of the data is far larger, and
    `sampling_error` gives it. Neither says anything of the rise with N, nor of another training seed.

    Attributes:
        bits: The capacity K.
        interval: Its 95% numerical interval, as (low, high).
        n_concepts, n_points: N and M.
        solver, passes, converged: What found the value, and whether every interval is within the tolerance.
        spectrum: The `Spectrum` behind it.
        sampling_error: The standard error of K over samples of N points, in bits.
        sampling_error_reason: Why `sampling_error` is None, if it is.
        attainable_bits: The most that a model with this many classes can show on N points.
        prediction_bits: The entropy of the model's predicted classes on the N points.
        gain_per_doubling: K less the mean K of two disjoint halves of the points.
        accuracy: The share of the N points that the model classifies as their targets say.
        test_accuracy: The same on the test data.
        gap_error: The standard error of `gap` over samples of the points and of the test data.
        baselines: By name, the cheap measures that a study sets beside the capacity. One that the run lacks is None.
        per_class, separation, complexity: With targets. The last two have an `_interval`, and complexity is None
            where it is undefined.
        class_names: By class number, if the data or the model names them.
        decision_rule: How a concept's outputs become a class.
        labels_differing: The share of a sample of the labels that differ from the definition in float64.
        layer, outputs: Set when that option changed the quantity.
        half_points_bits, all_points_bits, all_points_interval: With `eval_points`, the value on half of them, and
            the extrapolation to all the points.
        kernel, bandwidth: Those of a run on embeddings.
        peak_bytes, peak_device_bytes: The most memory that the run has held on one node, workers included, and on one
            GPU. Each has a `planned_` twin. They are None if the run has no record of them.
        path: The run's folder, if it is kept.
        notes: How options changed the quantity, what was left out of the inputs, and then every doubt.
        doubts: The notes that cast doubt on the value. Each is a text with a `code`.
        accepted: The codes of the refusals that the user accepted. Those that applied are among the doubts.
    """

    bits: float
    interval: tuple[float, float]
    n_concepts: int
    n_points: int
    solver: str
    converged: bool
    passes: int
    spectrum: Spectrum = field(repr=False)
    path: Path | None = None
    layer: str | None = None
    half_points_bits: float | None = None
    accuracy: float | None = None
    per_class: tuple[ClassCapacity, ...] = field(default=(), repr=False)
    separation: float | None = None
    separation_interval: tuple[float, float] | None = None
    complexity: float | None = None
    complexity_interval: tuple[float, float] | None = None
    notes: tuple[str, ...] = ()
    doubts: tuple[Doubt, ...] = field(default=(), repr=False)
    decision_rule: str | None = None
    labels_differing: float | None = None
    outputs: tuple[int, ...] | None = None
    class_names: dict[int, str] = field(default_factory=dict, repr=False)
    all_points_bits: float | None = None
    all_points_interval: tuple[float, float] | None = None
    sampling_error: float | None = None
    sampling_error_reason: str | None = field(default=None, repr=False)
    prediction_bits: float | None = None
    gain_per_doubling: float | None = None
    test_accuracy: float | None = None
    attainable_bits: float | None = None
    kernel: str | None = None
    bandwidth: float | None = None
    accepted: tuple[str, ...] = ()
    gap_error: float | None = None
    baselines: dict[str, float | None] = field(default_factory=dict, repr=False)
    peak_bytes: int | None = None
    peak_device_bytes: int | None = None
    planned_peak_bytes: int | None = None
    planned_peak_device_bytes: int | None = None

    @property
    def effective_concepts(self) -> float:
        """2 to the power of K: how many equally common, wholly different concepts would have this capacity."""
        return float(2**self.bits)

    @property
    def vendi_score(self) -> float:
        """The name that `effective_concepts` has for a kernel on embeddings."""
        return self.effective_concepts

    @property
    def ceiling_bits(self) -> float:
        """log2 N, which no capacity on N points can exceed."""
        return math.log2(self.n_concepts)

    @property
    def gap(self) -> float | None:
        """The generalisation gap: `accuracy` less `test_accuracy`."""
        if self.accuracy is None or self.test_accuracy is None:
            return None
        return self.accuracy - self.test_accuracy

    @property
    def reading(self) -> str:
        """One sentence that sets the value beside its ceiling, the predictions and its growth with N."""
        if self.kernel is not None:
            return f"Under the kernel ({self._kernel}), the {self.n_concepts:,} rows count as {self.vendi_score:,.1f}."
        sentence = f"K is {self.ceiling_bits - self.bits:z.2f} bits below its ceiling of {self.ceiling_bits:.2f}"
        if self.attainable_bits is not None:
            sentence += f" (its classes allow {self.attainable_bits:.2f})"
        if self.prediction_bits is not None:
            side = "above" if self.bits >= self.prediction_bits else "below"
            excess = abs(self.bits - self.prediction_bits)
            sentence += f" and {excess:.2f} {side} the {self.prediction_bits:.2f} that the predictions alone hold"
        if self.gain_per_doubling is None:
            return f"{sentence}."
        if self.gain_per_doubling < LEVEL:
            return f"{sentence}; it has levelled off, with {self.gain_per_doubling:+z.2f} from the last doubling of N."
        return f"{sentence}; the last doubling of N added {self.gain_per_doubling:.2f}, so compare it only at equal N."

    @property
    def doubt_codes(self) -> tuple[str, ...]:
        """The code of each of `doubts`, which stays the same when the wording changes."""
        return tuple(doubt.code for doubt in self.doubts)

    @property
    def eigenvalues(self) -> np.ndarray:
        """Of rho, descending: the converged leading ones, or all of them from the exact solver."""
        return self.spectrum.eigenvalues

    def renyi(self, order: float | str) -> Estimate:
        """The Renyi entropy, without another pass. Orders run from 1 to "inf", and from 0 after an exact solve."""
        return renyi(self.spectrum, order)

    def to_dict(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        names = ["bits", "interval", "effective_concepts", "n_concepts", "n_points", "solver", "converged", "passes"]
        names += ["layer", "half_points_bits", "notes", "doubts", "decision_rule", "labels_differing", "outputs"]
        names += ["all_points_bits", "all_points_interval", "doubt_codes", "sampling_error", "sampling_error_reason"]
        names += ["ceiling_bits", "attainable_bits", "prediction_bits", "gain_per_doubling", "reading"]
        names += ["test_accuracy", "gap", "gap_error", "baselines", "accepted"]
        names += ["peak_bytes", "peak_device_bytes", "planned_peak_bytes", "planned_peak_device_bytes"]
        if self.per_class or self.accuracy is not None:
            names += ["accuracy", "separation", "separation_interval", "complexity", "complexity_interval"]
        document = {name: getattr(self, name) for name in names}
        if self.per_class:
            document["per_class"] = [vars(entry) for entry in self.per_class]
        if self.kernel is not None:
            document |= {"kernel": self.kernel, "bandwidth": self.bandwidth, "vendi_score": self.vendi_score}
            orders = {str(order): self.renyi(order) for order in ORDERS}
            document["renyi"] = {name: {"bits": e.bits, "interval": e.interval} for name, e in orders.items()}
        return document | {
            "class_names": {str(target): name for target, name in self.class_names.items()},
            "interval_meaning": INTERVAL,
            "bounds": self.spectrum.bounds,
            "eigenvalues": self.eigenvalues[:JSON_EIGENVALUES].tolist(),
            "residuals": self.spectrum.residuals[:JSON_EIGENVALUES].tolist(),
            "run": None if self.path is None else str(self.path),
        }

    def summary(self) -> list[tuple[str, str]]:
        """Return the result as rows of a name and a formatted value."""
        solver = self.solver + (f", {self.passes} passes" if self.solver != "exact" else "")
        rows = [
            ("capacity" if self.kernel is None else "entropy", f"{self.bits:.4f} bits"),
            (INTERVAL, span(self.interval) + ("" if self.converged else "  (tolerance not reached)")),
            *(self._concept_rows() if self.kernel is None else self._embedding_rows()),
            ("solver", solver),
        ]
        if despite := [code for code in self.accepted if code in self.doubt_codes]:
            rows.insert(1, ("measured as it is, despite", ", ".join(despite)))
        if self.all_points_interval is not None:
            extrapolated = f"{self.all_points_bits:.2f} bits  ({'{:.2f} to {:.2f}'.format(*self.all_points_interval)})"
            rows.append(("on all points, extrapolated", extrapolated))
        if self.decision_rule is not None:
            rows.append(("decision rule", self.decision_rule))
        if self.labels_differing is not None:
            rows.append(("labels unlike float64", f"{100 * self.labels_differing:.2g}% of a sample"))
        if self.spectrum.bounds is not None:
            rows.append(("proven bounds", span(self.spectrum.bounds)))
        if self.accuracy is not None:
            rows.append(("accuracy", f"{self.accuracy:.2%}"))
        if self.test_accuracy is not None:
            rows.append(("test accuracy", f"{self.test_accuracy:.2%}"))
        if self.gap is not None and self.gap_error is not None:
            rows.append(
                ("gap", f"{100 * self.gap:z.2f} percentage points  (standard error {100 * self.gap_error:.2f})")
            )
        if self.separation_interval is not None:
            rows.append(("separation", f"{self.separation:.4f} bits  ({span(self.separation_interval)})"))
            limits = self.complexity_interval
            rows.append(("complexity", f"{self.complexity:.4f}  ({span(limits)})" if limits else "undefined"))
        return rows + [("note", note) for note in self.notes] + ([("run", str(self.path))] if self.path else [])

    def _concept_rows(self) -> Iterator[tuple[str, str]]:
        if self.sampling_error is not None:
            yield "sampling error", f"{self.sampling_error:.4f} bits  ({SAMPLING})"
        elif self.sampling_error_reason is not None:
            yield "sampling error", f"None. {self.sampling_error_reason}"
        allowed = "" if self.attainable_bits is None else f"  (its classes allow {self.attainable_bits:.2f})"
        yield "ceiling, log2 N", f"{self.ceiling_bits:.2f} bits{allowed}"
        if self.prediction_bits is not None:
            yield "predictions alone", f"{self.prediction_bits:.2f} bits"
        if self.gain_per_doubling is not None:
            advice = "it has levelled off" if self.gain_per_doubling < LEVEL else "so compare it only at equal N"
            yield "gain per doubling of N", f"{self.gain_per_doubling:+z.2f} bits  ({advice})"
        yield "effective concepts", f"{self.effective_concepts:,.1f}"
        yield "concepts x points", f"{self.n_concepts:,} x {self.n_points:,}"

    def _embedding_rows(self) -> Iterator[tuple[str, str]]:
        yield "Vendi score", f"{self.vendi_score:,.4f} of {self.n_concepts:,} rows"
        for order in ORDERS:
            found = self.renyi(order)
            yield f"order {order}", f"{found.bits:.4f} bits  ({span(found.interval)}), a score of {2**found.bits:,.4f}"
        yield "kernel", self._kernel

    @property
    def _kernel(self) -> str:
        return "cosine" if self.bandwidth is None else f"rbf, bandwidth {self.bandwidth:.6g}"

    def tables(self) -> list[Table]:
        return [Table("result", ("", ""), self.summary())]

    def main_table(self) -> Table:
        """Return one row, with the same columns for every run, so that the frames of several can be joined."""
        further = ["gain_per_doubling", "accuracy", "test_accuracy", "gap", "gap_error"]
        further += ["separation", "complexity", "converged"]
        header = ["run", "concepts", "points", "capacity", *LOW_HIGH, SAMPLING_ERROR]
        header += [name.replace("_", " ") for name in further] + list(self.baselines)
        run = None if self.path is None else str(self.path)
        row = [run, self.n_concepts, self.n_points, self.bits, *self.interval, self.sampling_error]
        return Table("result", header, [[*row, *(getattr(self, name) for name in further), *self.baselines.values()]])
