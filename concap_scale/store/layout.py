"""Which arrays a run has, which block of which stage writes each chunk, and what depends on what."""

import math
from collections.abc import Iterable

from concap_scale.store.arrays import ArraySpec
from concap_scale.store.manifest import Manifest

Region = tuple[slice, ...]


class Layout:
    def __init__(self, manifest: Manifest) -> None:
        self._problem, self._blocks = problem, blocks = manifest.problem, manifest.blocks
        n, kind = problem.n_concepts, problem.kind

        # For each stage in running order: the arrays that it writes, and the rows in one of its blocks.
        stages: dict[str, tuple[list[str], int]] = {}
        predictions = ["predictions"] if kind == "model" else []
        if kind in ("model", "concepts"):
            stages["indices"] = (["indices", "eval_indices"], n)
            stages["points"] = (["points"], blocks.points)
        if problem.has_targets:
            stages["targets"] = (["targets"], n)
        if problem.layer is not None:
            stages["features"] = (["features"], blocks.points)
        if kind in ("model", "concepts") and problem.keep_concepts:
            stages["concepts"] = (["concepts/weights", "concepts/bias", *predictions], blocks.batch)
            predictions = []
        if kind == "matrix":
            stages["matrix"] = (["matrix"], blocks.tile)
        else:
            stages["labels"] = (["labels", *predictions], blocks.band)
            stages["similarity"] = (["similarity"], blocks.tile)
        self.stages = {stage: names for stage, (names, _) in stages.items()}
        # Frozen stages copy the user's arrays; the others compute.
        self.frozen = [stage for stage in stages if stage in ("indices", "points", "targets", kind)]
        with_model = ("features", "concepts" if problem.keep_concepts else "labels") if kind == "model" else ()
        self.using_model = [stage for stage in stages if stage in with_model]
        self._rows = {stage: rows for stage, (_, rows) in stages.items()}

    def stages_on(self, route: str | None) -> list[str]:
        """The stages that a run on this route goes through: only the tiles route stores the similarity matrix."""
        return [stage for stage in self.stages if stage != "similarity" or route == "tiles"]

    def n_blocks(self, stage: str) -> int:
        count = math.ceil(self._problem.n_concepts / self._rows[stage])
        return math.comb(count + 1, 2) if stage == "similarity" else count

    def rows(self, stage: str, block: int) -> slice:
        size = self._rows[stage]
        return slice(block * size, min((block + 1) * size, self._problem.n_concepts))

    def region(self, stage: str, block: int) -> Region:
        """The part of each of the stage's arrays that a block writes."""
        if stage == "similarity":
            # Column by column: tile (i, j), i <= j, is block j (j + 1) / 2 + i.
            j = (math.isqrt(8 * block + 1) - 1) // 2
            return self.rows(stage, block - math.comb(j + 1, 2)), self.rows(stage, j)
        rows = self.rows(stage, block)
        return (rows, slice(rows.start, None)) if stage == "matrix" else (rows,)

    def dependents(self, stage: str, blocks: Iterable[int]) -> tuple[str, set[int]] | None:
        """The next stage's blocks that were computed from these.

        Frozen inputs have none: they are restored bit for bit, from a source with the same fingerprint.
        """
        if stage in self.frozen:
            return None
        if stage == "features":
            return "labels", set(range(self.n_blocks("labels")))
        if stage == "concepts":
            return "labels", {block * self._blocks.batch // self._blocks.band for block in blocks}
        if stage == "labels":
            bands, size = [self.rows(stage, block) for block in blocks], self._blocks.tile
            sides = {side for rows in bands for side in range(rows.start // size, math.ceil(rows.stop / size))}
            pairs = ((i, j) for i in sides for j in range(math.ceil(self._problem.n_concepts / size)))
            return "similarity", {math.comb(max(pair) + 1, 2) + min(pair) for pair in pairs}
        return None

    def spec(self, name: str) -> ArraySpec:
        problem, blocks = self._problem, self._blocks
        n, m, u, d = problem.n_concepts, problem.n_points, problem.n_outputs, problem.n_features
        if name.startswith("finished/"):
            return ArraySpec((self.n_blocks(name.removeprefix("finished/")),), "bool", (1,))
        label_type = "uint8" if problem.n_classes <= 256 else "uint16"
        tile = (blocks.tile, blocks.tile)
        return {
            "indices": ArraySpec((n,), "int64", (n,)),
            "eval_indices": ArraySpec((m,), "int64", (m,)),
            "targets": ArraySpec((n,), "int64", (n,)),
            "points": ArraySpec((n, *problem.sample_shape), "float32", (blocks.points,)),
            "features": ArraySpec((n, d), "float32", (blocks.points,)),
            "predictions": ArraySpec((n,), label_type, (blocks.batch,)),
            "concepts/weights": ArraySpec((n, u, d), "float32", (blocks.batch,)),
            "concepts/bias": ArraySpec((n, u), "float64", (blocks.batch,)),
            "labels": ArraySpec((n, m), label_type, (blocks.band, blocks.stripe), compressed=True),
            "similarity": ArraySpec((n, n), "uint16" if m <= 65_535 else "uint32", tile),
            "matrix": ArraySpec((n, n), problem.matrix_dtype or "float64", tile),
        }[name]
