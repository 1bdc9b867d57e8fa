"""The records of one solve: its checkpoints and its answer. Runs and analyses keep them in the same form."""

from dataclasses import asdict, replace
from typing import Any

from concap_scale.options import Request
from concap_scale.spectrum import Estimate, Quadrature, Spectrum, Step
from concap_scale.spectrum.interface import rests_on
from concap_scale.store import Records, RunStore

RESULT = "result"  # the record that holds the answer; the others are checkpoints
FORMER_RESULT = "answer"  # release 0.1.0 gave an analysis's answer this name, and stored only its estimate


class SolverRecords(Records):
    @classmethod
    def of(cls, store: RunStore, key: str) -> "SolverRecords":
        return cls(store.spectrum(key).path, store.staging)

    def discard(self, name: str) -> None:
        """Drop a record and the checkpoints that rest on it, since a step computed again may round differently."""
        for later in self.names():
            if rests_on(later, name):
                self.drop(later)
        self.drop(name)

    def drop_checkpoints(self) -> None:
        """Free their disk from the last step back, so that what a kill leaves can still be continued."""
        for name in reversed(self.names()):
            if name != RESULT:
                self.drop(name)


def save_spectrum(records: Records, spectrum: Spectrum, request: Request) -> None:
    arrays = {"eigenvalues": spectrum.eigenvalues, "residuals": spectrum.residuals}
    if spectrum.vectors is not None:
        arrays["vectors"] = spectrum.vectors
    for batch, rule in enumerate(spectrum.rules):
        arrays |= {f"known{batch}": rule.known, f"nodes{batch}": rule.nodes, f"weights{batch}": rule.weights}
    records.save(
        RESULT,
        arrays,
        solver=spectrum.solver,
        size=spectrum.size,
        entropy=asdict(spectrum.entropy),
        bounds=spectrum.bounds,
        notes=spectrum.notes,
        batches=len(spectrum.rules),
        tol=request.tol,
        max_passes=request.max_passes,
        request=asdict(replace(request, similarity="auto")),
    )


def stored_answer(records: Records, request: Request) -> Estimate | None:
    """The stored entropy, unless solving again could do better."""
    document = records.document(RESULT)
    if document is None and (former := records.document(FORMER_RESULT)):
        document = former | {"entropy": former, "solver": "exact" if former["exact"] else "lanczos"}
    if document is None:
        return None
    entropy = _entropy(document, request)
    same = (document["tol"], document["max_passes"]) == (request.tol, request.max_passes)
    return entropy if same or entropy.converged else None


def _entropy(document: dict[str, Any], request: Request) -> Estimate:
    stored = document["entropy"]
    low, high = stored["interval"]
    entropy = Estimate(stored["bits"], (low, high), True, tuple(Step(*step) for step in stored["history"]))
    return replace(entropy, converged=document["solver"] == "exact" or entropy.half_width <= request.tol)


def load_spectrum(records: Records, request: Request) -> Spectrum | None:
    document, arrays = records.document(RESULT), records.load(RESULT)
    if document is None or arrays is None:
        return None
    size = document["size"]
    return Spectrum(
        document["solver"],
        size,
        _entropy(document, request),
        arrays["eigenvalues"],
        arrays["residuals"],
        tuple(
            Quadrature(size, *(arrays[f"{name}{batch}"] for name in ("known", "nodes", "weights")))
            for batch in range(document["batches"])
        ),
        arrays.get("vectors"),
        tuple(document["bounds"]) if document["bounds"] else None,
        tuple(document.get("notes", ())),
    )
