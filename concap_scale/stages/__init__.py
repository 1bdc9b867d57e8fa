"""The stages of a run, in order: its inputs are copied, and then come concepts, similarity and the spectrum.

A stage that writes blocks is one `Stage` class, and `stages_of` lists those that a run has. Stage 3 writes no blocks:
it is the list that `stage3_solves.solves_of` gives.
"""

import os
from collections.abc import Iterable
from pathlib import Path

from concap_scale.errors import InputError
from concap_scale.stages.stage import Stage, Store
from concap_scale.stages.stage0_copies import (
    EvalPoints,
    GivenConcepts,
    GivenEmbeddings,
    GivenLabels,
    GivenMatrix,
    Indices,
    InputPoints,
    Targets,
)
from concap_scale.stages.stage1_baselines import Sharpness
from concap_scale.stages.stage1_labels import Labels
from concap_scale.stages.stage1_tangents import Concepts, EvalFeatures, Features
from concap_scale.stages.stage2_tiles import Similarity
from concap_scale.store.manifest import Manifest
from concap_scale.store.run import RunStore, read_manifest


def stages_of(manifest: Manifest) -> list[Stage]:
    """List the stages that a run has, in running order."""
    problem = manifest.problem
    is_needed: dict[type[Stage], bool] = {
        # Stage 0: the inputs are copied into the run.
        Indices: problem.has_tangents,
        InputPoints: problem.has_tangents,
        EvalPoints: problem.has_eval_data,
        Targets: problem.has_targets,
        GivenConcepts: problem.kind == "concepts",
        GivenLabels: problem.kind == "labels",
        GivenMatrix: problem.kind == "matrix",
        GivenEmbeddings: problem.kind == "embeddings",
        # Stage 1: the tangent at every point, and the class that it gives every point.
        Features: problem.layer is not None,
        EvalFeatures: problem.layer is not None and problem.has_eval_data,
        Concepts: problem.kind == "model" and problem.keep_concepts,
        Labels: problem.has_tangents,
        Sharpness: problem.wants_sharpness and problem.has_baselines and problem.has_targets,
        # Stage 2: the counts of agreement. The implicit route leaves them out.
        Similarity: problem.has_labels,
    }
    return [stage(manifest) for stage, needed in is_needed.items() if needed]


def store_at(path: Path, manifest: Manifest) -> Store:
    """Return the run that has this manifest at `path`. Nothing is read or written."""
    return RunStore(path, manifest, stages_of(manifest))


def find_store(path: str | os.PathLike[str]) -> Store | None:
    """Open the run at `path`, or return None if one could be made there."""
    manifest = read_manifest(path)
    return None if manifest is None else store_at(Path(path).expanduser().absolute(), manifest)


def open_store(path: str | os.PathLike[str]) -> Store:
    store = find_store(path)
    if store is None:
        raise InputError(f"there is no run at {path}. Give the folder that was `--out` when it was started.")
    return store


def stages_on(route: str | None, stages: Iterable[Stage]) -> list[Stage]:
    """List those of the stages that run on a route, which is a value of --similarity."""
    return [stage for stage in stages if stage.route in (None, route)]
