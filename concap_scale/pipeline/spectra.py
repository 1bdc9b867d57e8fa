"""Which spectra a run has, and how they are stored."""

import contextlib
from dataclasses import asdict, replace

import numpy as np

from concap_scale.pipeline.request import Request
from concap_scale.similarity import LabelView
from concap_scale.spectrum import Estimate, Quadrature, Spectrum, Step
from concap_scale.store import Damaged, RunStore
from concap_scale.store.files import from_known
from concap_scale.store.records import RESULT

HALF = "half"


def class_subset(target: int) -> str:
    return f"class{target}"


def subsets(store: RunStore) -> dict[str, LabelView]:
    """The parts of the label matrix that are solved beside the whole, by name."""
    problem, views = store.manifest.problem, {}
    if problem.n_outputs and 1 < problem.n_points < problem.n_concepts:
        # Which half is immaterial, as long as it ignores the order of the data and the solver's seed.
        half = np.argsort(np.arange(problem.n_points) * (np.sqrt(5) - 1) / 2 % 1)[: problem.n_points // 2]
        views[HALF] = LabelView(store, columns=np.sort(half))
    if problem.has_targets:
        targets = store.array("targets").read()
        evaluated = targets[store.array("eval_indices").read()] if problem.n_outputs else targets
        classes = np.unique(targets)
        if np.isin(classes, evaluated).all():
            for target in classes.tolist():
                rows, columns = np.flatnonzero(targets == target), np.flatnonzero(evaluated == target)
                views[class_subset(target)] = LabelView(store, rows, columns)
    return views


def keys_of(store: RunStore, request: Request) -> list[str]:
    """Every spectrum that the request calls for, the whole first."""
    parts = [request.key(view.shape[0], name) for name, view in subsets(store).items()]
    return [request.key(store.manifest.problem.n_concepts), *parts]


def last_solved(store: RunStore) -> Request | None:
    """The request behind the newest spectrum of the whole, for a run that has lost its journal."""
    found = []
    for key in store.spectrum_keys():
        with contextlib.suppress(Damaged):
            records = store.spectrum(key)
            if "request" in (document := records.document(RESULT) or {}):
                request = from_known(Request, document["request"])
                if request.key(store.manifest.problem.n_concepts) == key:
                    found.append(((records.path / RESULT).stat().st_mtime, request))
    return max(found, key=lambda entry: entry[0])[1] if found else None


def save_spectrum(store: RunStore, key: str, spectrum: Spectrum, request: Request) -> None:
    arrays = {"eigenvalues": spectrum.eigenvalues, "residuals": spectrum.residuals}
    if spectrum.vectors is not None:
        arrays["vectors"] = spectrum.vectors
    for batch, rule in enumerate(spectrum.rules):
        arrays |= {f"known{batch}": rule.known, f"nodes{batch}": rule.nodes, f"weights{batch}": rule.weights}
    store.spectrum(key).save(
        RESULT,
        arrays,
        solver=spectrum.solver,
        size=spectrum.size,
        entropy=asdict(spectrum.entropy),
        bounds=spectrum.bounds,
        batches=len(spectrum.rules),
        tol=request.tol,
        max_passes=request.max_passes,
        request=asdict(replace(request, similarity="auto")),
    )


def is_solved(store: RunStore, key: str, request: Request) -> bool:
    """Whether solving again could not do better than the stored answer."""
    document = store.spectrum(key).document(RESULT)
    if document is None:
        return False
    same = (document["tol"], document["max_passes"]) == (request.tol, request.max_passes)
    return same or _entropy(document, request).converged


def _entropy(document: dict, request: Request) -> Estimate:
    stored = document["entropy"]
    low, high = stored["interval"]
    entropy = Estimate(stored["bits"], (low, high), True, tuple(Step(*step) for step in stored["history"]))
    return replace(entropy, converged=document["solver"] == "exact" or entropy.half_width <= request.tol)


def load_spectrum(store: RunStore, key: str, request: Request) -> Spectrum | None:
    document, arrays = store.spectrum(key).document(RESULT), store.spectrum(key).load(RESULT)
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
    )
