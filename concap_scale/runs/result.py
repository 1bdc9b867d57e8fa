"""The answer of a run, put together from its stored spectra."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from concap_scale.output.tables import Table, Tabular
from concap_scale.runs.subsets import HALF, class_subset, subsets
from concap_scale.settings.request import Request
from concap_scale.solving.answers import load_spectrum
from concap_scale.spectrum import Estimate, Spectrum
from concap_scale.spectrum.renyi import renyi
from concap_scale.store import RunStore

JSON_EIGENVALUES = 100
INTERVAL = "95% numerical interval"


@dataclass(frozen=True)
class ClassCapacity:
    """The capacity of one class by itself: its `size` concepts, judged on its own points."""

    target: int
    size: int
    bits: float
    interval: tuple[float, float]


@dataclass(frozen=True, eq=False)
class Result(Tabular):
    """A conceptual capacity.

    Every interval is the 95% *numerical* error of the solver. It says nothing of the spread over samples of the
    data or over training seeds, which is far larger.
    """

    bits: float
    interval: tuple[float, float]
    n_concepts: int
    n_points: int
    solver: str
    converged: bool  # every interval here is within the tolerance
    passes: int
    spectrum: Spectrum = field(repr=False)
    path: Path | None = None
    layer: str | None = None
    half_points_bits: float | None = None  # on half the evaluation points, when they are a sample
    accuracy: float | None = None
    per_class: tuple[ClassCapacity, ...] = field(default=(), repr=False)
    separation: float | None = None
    separation_interval: tuple[float, float] | None = None
    complexity: float | None = None  # None also where it is undefined
    complexity_interval: tuple[float, float] | None = None
    notes: tuple[str, ...] = ()

    @property
    def effective_concepts(self) -> float:
        return float(2**self.bits)

    @property
    def eigenvalues(self) -> np.ndarray:
        """Of rho, descending: the converged leading ones, or all of them from the exact solver."""
        return self.spectrum.eigenvalues

    def renyi(self, order: float) -> Estimate:
        """The Renyi entropy of an order from 1 (the capacity itself) to infinity, without another pass."""
        return renyi(self.spectrum, order)

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        names = ["bits", "interval", "effective_concepts", "n_concepts", "n_points", "solver", "converged", "passes"]
        names += ["layer", "half_points_bits", "notes"]
        if self.per_class:
            names += ["accuracy", "separation", "separation_interval", "complexity", "complexity_interval"]
        return {name: getattr(self, name) for name in names} | {
            **({"per_class": [vars(entry) for entry in self.per_class]} if self.per_class else {}),
            "interval_meaning": INTERVAL,
            "bounds": self.spectrum.bounds,
            "eigenvalues": self.eigenvalues[:JSON_EIGENVALUES].tolist(),
            "residuals": self.spectrum.residuals[:JSON_EIGENVALUES].tolist(),
            "run": None if self.path is None else str(self.path),
        }

    def summary(self) -> list[tuple[str, str]]:
        """The result as rows of a name and a formatted value."""

        def span(interval: tuple[float, float]) -> str:
            return "{:.4f} to {:.4f}".format(*interval)

        solver = self.solver + (f", {self.passes} passes" if self.solver != "exact" else "")
        rows = [
            ("capacity", f"{self.bits:.4f} bits"),
            (INTERVAL, span(self.interval) + ("" if self.converged else "  (tolerance not reached)")),
            ("effective concepts", f"{self.effective_concepts:,.1f}"),
            ("concepts x points", f"{self.n_concepts:,} x {self.n_points:,}"),
            ("solver", solver),
        ]
        if self.spectrum.bounds is not None:
            rows.append(("proven bounds", span(self.spectrum.bounds)))
        if self.accuracy is not None:
            rows.append(("accuracy", f"{self.accuracy:.2%}"))
        if self.separation_interval is not None:
            rows.append(("separation", f"{self.separation:.4f} bits  ({span(self.separation_interval)})"))
            limits = self.complexity_interval
            rows.append(("complexity", f"{self.complexity:.4f}  ({span(limits)})" if limits else "undefined"))
        return rows + [("note", note) for note in self.notes] + ([("run", str(self.path))] if self.path else [])

    def tables(self) -> list[Table]:
        return [Table("result", ("", ""), self.summary())]


def _separation(whole: Estimate, classes: tuple[ClassCapacity, ...]) -> dict[str, Any]:
    """The classes' intervals are added, not combined in quadrature, since their probes share a seed."""
    weights = [entry.size for entry in classes]
    bits, low, high = np.average([(entry.bits, *entry.interval) for entry in classes], 0, weights).tolist()
    found: dict[str, Any] = {"per_class": classes, "separation": bits, "separation_interval": (low, high)}
    if whole.interval[0] > 0 and not whole.interval[0] - high <= 0 <= whole.interval[1] - low:
        corners = [k / (k - s) for k in whole.interval for s in (low, high)]
        found |= {"complexity": whole.bits / (whole.bits - bits), "complexity_interval": (min(corners), max(corners))}
    return found


def load_result(store: RunStore, request: Request) -> Result | None:
    """None unless every spectrum that the request calls for is there."""
    problem = store.manifest.problem
    whole = load_spectrum(store.spectrum(request.key(problem.n_concepts)), request)
    if whole is None or any(store.missing(stage) for stage in ("indices", "targets") if stage in store.layout.stages):
        return None
    parts: dict[str, Estimate] = {}
    for name, view in subsets(store).items():
        if (found := load_spectrum(store.spectrum(request.key(view.shape[0], name)), request)) is None:
            return None
        parts[name] = found.entropy

    extras: dict[str, Any] = {}
    notes = []
    if problem.layer is not None:
        notes.append(f"Concepts are tangents at layer {problem.layer!r}, not at the input: a different quantity.")
    if problem.n_outputs and problem.n_points < problem.n_concepts:
        notes.append(f"Concepts were judged on {problem.n_points:,} of the points, which reads lower than on all.")
    if HALF in parts:
        extras["half_points_bits"] = half = parts[HALF].bits
        notes[-1] += f" On half as many the capacity is {half:.4f} bits."
    if problem.has_targets:
        targets = store.array("targets").read()
        per_class = tuple(
            ClassCapacity(int(target), int(size), part.bits, part.interval)
            for target, size in zip(*np.unique(targets, return_counts=True), strict=True)
            if (part := parts.get(class_subset(target))) is not None
        )
        if per_class:
            extras |= _separation(whole.entropy, per_class)
        else:
            notes.append("There is no separation, because some class has no evaluation point.")
        if problem.kind == "model" and not store.missing("concepts" if problem.keep_concepts else "labels"):
            extras["accuracy"] = float((store.array("predictions").read() == targets).mean())
    entropy = whole.entropy
    return Result(
        entropy.bits,
        entropy.interval,
        problem.n_concepts,
        problem.n_points,
        whole.solver,
        entropy.converged and all(part.converged for part in parts.values()),
        entropy.passes,
        whole,
        store.path,
        problem.layer,
        notes=tuple(notes),
        **extras,
    )
