"""The part of a run that changes: what was last asked, where the inputs were, and what the stages cost."""

import contextlib
import functools
import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from concap_scale.cluster.peaks import Peak, highest
from concap_scale.settings import Inputs, Request, Resources, from_known
from concap_scale.stages import stages_on
from concap_scale.stages.stage import Store
from concap_scale.stages.stage3_records import RESULT
from concap_scale.stages.stage3_solves import HalfOfConcepts, SamplingError, Solve, solves_of, stored_solves
from concap_scale.store import older
from concap_scale.store.metadata import Damaged, read_document, write_group
from concap_scale.store.run import RunStore

_REMEMBERED = ("memory", "device_memory", "workers", "device", "kernels")
NOTABLE_SECONDS = 1.0  # A shorter stage is recorded with the next write, since each write is synced to the disk.


def read_control(folder: Path) -> dict[str, Any]:
    """Return the control document of a run or a series. Losing it loses no work, so a damaged one reads as empty."""
    with contextlib.suppress(Damaged):
        return read_document(folder / "control")
    return {}


def settings_document(inputs: Inputs | None, request: Request, resources: Resources) -> dict[str, Any]:
    """Return the entries by which a later call finds the same settings. A user's own cluster is not remembered."""
    remembered = {} if resources.external else {name: getattr(resources, name) for name in _REMEMBERED}
    document = {"request": asdict(request), "resources": remembered}
    return document if inputs is None else document | {"inputs": json.loads(json.dumps(inputs.to_document()))}


def inputs_to_record(inputs: Inputs | None, recorded: Inputs | None) -> Inputs | None:
    """Return the inputs if they should be recorded. Objects never displace files, which a resume can open."""
    if inputs is None or recorded is None:
        return inputs
    given = Inputs.from_document(json.loads(json.dumps(inputs.to_document())))
    is_same = replace(given, is_scale_given=recorded.is_scale_given) == recorded
    return None if is_same or set(given.in_memory()) > set(recorded.in_memory()) else inputs


def fitted_options(inputs: Inputs | None, request: Request) -> dict[str, Any]:
    """Return the values of the options that a time limit may choose."""
    of_inputs = inputs.pick("limit", "samples", "eval_points", "keep_concepts") if inputs else {}
    return of_inputs | {"tol": request.tol, "similarity": request.similarity}


def _stored_request(document: dict[str, Any]) -> Request:
    return from_known(Request, older.current_request(document))


def _last_solved(store: RunStore) -> Request:
    """Return the request behind the newest spectrum of the whole, for a run that has lost its control record."""
    found = []
    for key in store.spectrum_keys():
        with contextlib.suppress(Damaged):
            records = store.spectrum(key)
            if "request" in (document := records.document(RESULT) or {}):
                request = _stored_request(document["request"])
                if request.key(store.manifest.problem.n_concepts) == key:
                    found.append(((records.path / RESULT).stat().st_mtime, request))
    if not found:
        return Request()
    request = max(found, key=lambda entry: entry[0])[1]
    with_context = replace(request, context=True)  # A later call may have added it.
    solves = solves_of(store.manifest, with_context, {})
    with contextlib.suppress(Damaged):
        if all(solve.is_done(store) for solve in solves if isinstance(solve, SamplingError | HalfOfConcepts)):
            return with_context
    return request


class ControlRecord:
    """The document in a run's `control/`."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._document = read_control(store.path)

    @property
    def is_lost(self) -> bool:
        return "request" not in self._document

    @property
    def request(self) -> Request:
        """The last request that was made."""
        return self._guessed_request if self.is_lost else _stored_request(self._document["request"])

    @functools.cached_property
    def _guessed_request(self) -> Request:
        return _last_solved(self._store)

    @property
    def was_answered(self) -> bool:
        """Whether some request has been carried through, as far as the record can tell."""
        return self.is_lost or "answered" in self._document

    @property
    def answered(self) -> Request:
        """The last request that was carried through."""
        return _stored_request(self._document["answered"]) if "answered" in self._document else self.request

    @property
    def complete(self) -> dict[str, list[str]]:
        """The `stages` and `spectra` that answer the last request. It is empty while that is unanswered."""
        return self._document.get("complete") or {}

    @property
    def awaits_repair(self) -> bool:
        """Whether a repair was refused for want of an input. The next call that has the input makes it."""
        return bool(self._document.get("awaits_repair"))

    @property
    def resources(self) -> Resources:
        return from_known(Resources, self._document.get("resources", {}))

    @property
    def inputs(self) -> Inputs | None:
        stored = self._document.get("inputs")
        return None if stored is None else Inputs.from_document(older.current_inputs(stored))

    @property
    def route(self) -> str | None:
        return self._document.get("route")

    @property
    def seconds(self) -> dict[str, float]:
        return dict(self._document.get("seconds", {}))

    @property
    def peaks(self) -> dict[str, Peak]:
        """The most memory that each stage has held, in any call."""
        return {stage: Peak(*peak) for stage, peak in self._document.get("peaks", {}).items()}

    @property
    def planned_peaks(self) -> dict[str, Peak]:
        """The most that the plans of those calls allowed it."""
        return {stage: Peak(*peak) for stage, peak in self._document.get("planned_peaks", {}).items()}

    def describe_peaks(self) -> dict[str, Any]:
        """Return the run's peaks over all its stages, as a result and a status name them. What is unknown is None."""
        peak, planned = highest(self.peaks.values()), highest(self.planned_peaks.values())
        return {
            "peak_bytes": peak.host or None,
            "peak_device_bytes": peak.device or None,
            "planned_peak_bytes": planned.host or None,
            "planned_peak_device_bytes": planned.device or None,
        }

    def with_its_route(self, request: Request) -> Request:
        """Give a request that is made again the route that it had, and so the same digits."""
        is_repeated = replace(self.request, context=request.context) == request
        return replace(request, similarity=self.route) if self.route and is_repeated else request

    def is_settled(self, request: Request, inputs: Inputs | None) -> bool:
        """Say whether this very request was carried through, and there is nothing to add about the inputs."""
        return bool(self.complete) and self.answered == request and inputs_to_record(inputs, self.inputs) is None

    def begin(self, request: Request, resources: Resources, inputs: Inputs | None, route: str) -> None:
        """Record a request that is about to be worked on. `inputs` is None when they are the recorded ones."""
        settings = settings_document(inputs_to_record(inputs, self.inputs), request, resources)
        self._update(**settings, route=route, complete=None)

    def set_awaits_repair(self, awaits: bool) -> None:
        if awaits != self.awaits_repair:
            self._update(awaits_repair=awaits)

    def add_costs(self, stage: str, seconds: float, peak: Peak, planned: Peak) -> None:
        self._document["peaks"] = self.peaks | {stage: highest([peak, self.peaks.get(stage, peak)])}
        self._document["planned_peaks"] = self.planned_peaks | {
            stage: highest([planned, self.planned_peaks.get(stage, planned)])
        }
        self._document["seconds"] = self.seconds | {stage: self.seconds.get(stage, 0.0) + seconds}
        if seconds > NOTABLE_SECONDS:
            with contextlib.suppress(OSError):  # On a full disk, the error that stopped the stage says more.
                self._update()

    def finish(self, request: Request, solves: Sequence[Solve]) -> None:
        stages = [stage.name for stage in stages_on(self.route, self._store.stages.values())]
        self._update(answered=asdict(request), complete={"stages": stages, "spectra": [solve.key for solve in solves]})

    def _update(self, **entries: object) -> None:
        self._document |= entries
        write_group(self._store.control, self._document, staging=self._store.staging, durable=True)


def is_answered(store: Store, request: Request) -> bool:
    """Say whether a run holds all that a request needs, on the route that the request names."""
    stages = stages_on(request.similarity, store.stages.values())
    if store.manifest.awaited_test or any(store.missing(stage.name) for stage in stages):
        return False
    return all(solve.is_done(store) for solve in stored_solves(store, request))
