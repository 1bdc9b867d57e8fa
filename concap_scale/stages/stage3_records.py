"""Names, stores and loads the checkpoints and the answer of a solve. Runs and analyses keep them in the same form."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import xxhash

from concap_scale.errors import ConcapError, InputError
from concap_scale.settings import Request
from concap_scale.spectrum import Estimate, Quadrature, Spectrum, Step
from concap_scale.spectrum.interface import rests_on
from concap_scale.stages.stage2_tiles import LabelView
from concap_scale.store import older
from concap_scale.store.metadata import Damaged
from concap_scale.store.records import Records
from concap_scale.store.run import RunStore

RESULT = "result"  # the record that holds the answer; the others are checkpoints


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
        """Delete the checkpoints from the last step back, so that what a kill leaves can still be continued."""
        for name in reversed(self.checkpoints()):
            self.drop(name)

    def checkpoints(self) -> list[str]:
        return [name for name in self.names() if name not in (RESULT, older.ANSWER)]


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


def _answer_document(records: Records) -> dict[str, Any] | None:
    return records.document(RESULT) or older.former_answer(records)


def stored_entropy(records: Records, request: Request) -> Estimate | None:
    """Return the stored entropy, whatever tolerance it was solved to."""
    document = _answer_document(records)
    return None if document is None else _entropy(document, request)


def stored_answer(records: Records, request: Request) -> Estimate | None:
    """Return the stored entropy, unless solving again could do better."""
    document = _answer_document(records)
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


def _digest(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(repr(parts).encode())


@dataclass(frozen=True, eq=False)
class Matrix:
    """The similarity matrix of a run or of a part of it.

    Inside its own run, a part is named by `subset`. Anywhere else a matrix is named by `identity`, a digest of its
    content, so that equal identities mean equal matrices.
    """

    view: LabelView
    subset: str = ""
    identity: str = ""
    keeps_steps: bool = True  # They serve a tighter tolerance later. Those of a random sample would only take disk.

    @classmethod
    def of(cls, store: RunStore) -> "Matrix":
        """Return a run's whole matrix, named by its chunks' checksums. A manifest cannot tell all models apart."""
        problem = store.manifest.problem
        stage = "labels" if problem.has_labels else problem.kind
        if store.missing(stage):
            raise InputError(f"The {stage} stage of {store.path} is not finished. Run `concap resume` on it first.")
        array, checksums = store.array(stage), xxhash.xxh3_128((problem.kernel or "").encode())
        for block in range(store.stages[stage].n_blocks):
            for index in array.chunks_in(*store.stages[stage].region(block)):
                try:
                    checksums.update(array.checksum(index))
                except Damaged as damage:
                    raise needs_repair(damage) from None
        return cls(LabelView(store), identity=_digest(stage, array.spec, checksums.hexdigest()))

    def part(self, rows: np.ndarray, columns: np.ndarray) -> "Matrix":
        if (len(rows), len(columns)) == self.view.shape:
            return self
        chosen = (xxhash.xxh3_128_hexdigest(axis.astype("<i8").data) for axis in (rows, columns))
        return Matrix(
            LabelView(self.view.store, rows, columns), identity=_digest(self.identity, *chosen), keeps_steps=False
        )

    @property
    def size(self) -> int:
        return self.view.shape[0]

    def key(self, request: Request, *mixed_with: "Matrix") -> str:
        """Return the name of the folder that holds the records of this matrix, or of its mixture with others."""
        key = request.key(self.size, self.subset)
        return f"{_digest(*(matrix.identity for matrix in (self, *mixed_with)))}-{key}" if self.identity else key


def needs_repair(damage: Damaged) -> ConcapError:
    """Return the error for damage in a run that the caller may only read."""
    return ConcapError(f"{damage}. Run `concap verify --repair` on that run, then repeat this.")
