"""The matrices that the engine solves, and the keys that their records are kept under."""

from dataclasses import dataclass

import numpy as np
import xxhash

from concap_scale.errors import InputError
from concap_scale.options import Request
from concap_scale.solving.repair import needs_repair
from concap_scale.stages.stage2_tiles import LabelView
from concap_scale.store import Damaged, RunStore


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

    @classmethod
    def of(cls, store: RunStore) -> "Matrix":
        """Named by the checksums that end its chunks, since a manifest cannot tell every two models apart."""
        problem = store.manifest.problem
        stage = "labels" if problem.has_labels else problem.kind
        if store.missing(stage):
            raise InputError(f"The {stage} stage of {store.path} is not finished. Run `concap resume` on it first.")
        array, checksums = store.array(stage), xxhash.xxh3_128((problem.kernel or "").encode())
        for block in range(store.layout.n_blocks(stage)):
            for index in array.chunks_in(*store.layout.region(stage, block)):
                try:
                    checksums.update(array.checksum(index))
                except Damaged as damage:
                    raise needs_repair(damage) from None
        return cls(LabelView(store), identity=_digest(stage, array.spec, checksums.hexdigest()))

    def part(self, rows: np.ndarray, columns: np.ndarray) -> "Matrix":
        if (len(rows), len(columns)) == self.view.shape:
            return self
        chosen = (xxhash.xxh3_128_hexdigest(axis.astype("<i8").data) for axis in (rows, columns))
        return Matrix(LabelView(self.view.store, rows, columns), identity=_digest(self.identity, *chosen))

    @property
    def size(self) -> int:
        return self.view.shape[0]

    def key(self, request: Request, *mixed_with: "Matrix") -> str:
        """The name of the folder that holds the records of this matrix, or of its mixture with others."""
        key = request.key(self.size, self.subset)
        return f"{_digest(*(matrix.identity for matrix in (self, *mixed_with)))}-{key}" if self.identity else key
