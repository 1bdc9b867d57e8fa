"""The part of a run that changes: what was last asked, where the inputs were, and how long stages took."""

import contextlib
import functools
import json
from dataclasses import asdict, replace
from typing import Any

from concap_scale.options import Inputs, Request, Resources, from_known
from concap_scale.runs.context import Context
from concap_scale.runs.subsets import Subsets
from concap_scale.solving.answers import RESULT
from concap_scale.store import Damaged, RunStore

_REMEMBERED = ("memory", "device_memory", "workers", "device", "kernels")


def _stored_request(document: dict[str, Any]) -> Request:
    """A request that release 0.1.0 stored did not ask for the context."""
    return from_known(Request, {"context": False} | document)


def _last_solved(store: RunStore) -> Request | None:
    """The request behind the newest spectrum of the whole, for a run that has lost its control record."""
    found = []
    for key in store.spectrum_keys():
        with contextlib.suppress(Damaged):
            records = store.spectrum(key)
            if "request" in (document := records.document(RESULT) or {}):
                request = _stored_request(document["request"])
                if request.key(store.manifest.problem.n_concepts) == key:
                    found.append(((records.path / RESULT).stat().st_mtime, request))
    return max(found, key=lambda entry: entry[0])[1] if found else None


class ControlRecord:
    """The document in `control/`. Losing it loses no work, so a damaged one reads as empty."""

    def __init__(self, store: RunStore) -> None:
        self._store = store
        try:
            self._document = store.read_control()
        except Damaged:
            self._document = {}

    @property
    def request(self) -> Request:
        return _stored_request(self._document["request"]) if "request" in self._document else self._guess

    @functools.cached_property
    def _guess(self) -> Request:
        return _last_solved(self._store) or Request()

    @property
    def is_lost(self) -> bool:
        return "request" not in self._document

    @property
    def awaits_repair(self) -> bool:
        """A repair was refused for want of an input, so the next call that has it should make the repair."""
        return bool(self._document.get("awaits_repair"))

    @property
    def answered(self) -> Request:
        """The last request that was carried through."""
        return _stored_request(self._document["answered"]) if "answered" in self._document else self.request

    @property
    def resources(self) -> Resources:
        return from_known(Resources, self._document.get("resources", {}))

    @property
    def inputs(self) -> Inputs | None:
        return Inputs.from_document(self._document["inputs"]) if "inputs" in self._document else None

    @property
    def route(self) -> str | None:
        return self._document.get("route")

    @property
    def seconds(self) -> dict[str, float]:
        return dict(self._document.get("seconds", {}))

    def keeping_route(self, request: Request) -> Request:
        """A request that is made again keeps the route that it had, and so its digits."""
        again = replace(self.request, context=request.context) == request
        return replace(request, similarity=self.route) if self.route and again else request

    def is_settled(self, request: Request, inputs: Inputs | None) -> bool:
        """Whether this very request was carried through, and there is nothing to add about the inputs."""
        return bool(self._document.get("complete")) and self.answered == request and not self._whereabouts(inputs)

    def _whereabouts(self, inputs: Inputs | None) -> dict[str, Any]:
        """The entry for inputs that have moved. Objects in memory never displace files, which a resume can open."""
        if inputs is None:
            return {}
        document, recorded = json.loads(json.dumps(inputs.to_document())), self.inputs
        if recorded and set(Inputs.from_document(document).in_memory()) > set(recorded.in_memory()):
            return {}
        # A key that an earlier release did not record stands for its default.
        stored = {"drop_column": []} | self._document.get("inputs", {})
        return {} if all(stored.get(key) == value for key, value in document.items()) else {"inputs": document}

    def begin(self, request: Request, resources: Resources, inputs: Inputs | None, route: str) -> None:
        """`inputs` is None when they are the recorded ones."""
        remembered = {} if resources.external else {name: getattr(resources, name) for name in _REMEMBERED}
        entries = {"request": asdict(request), "resources": remembered, "route": route, "complete": None}
        self._update(**entries | self._whereabouts(inputs))

    def set_awaits_repair(self, awaits: bool) -> None:
        if awaits != self.awaits_repair:
            self._update(awaits_repair=awaits)

    def add_seconds(self, stage: str, seconds: float) -> None:
        with contextlib.suppress(OSError):  # on a full disk, the error that stopped the stage says more
            self._update(seconds=self.seconds | {stage: self.seconds.get(stage, 0.0) + seconds})

    def finish(self, request: Request) -> None:
        stages = self._store.layout.stages_on(self.route)
        spectra = Subsets(self._store, request).keys() + Context(self._store, request).keys()
        self._update(answered=asdict(request), complete={"stages": stages, "spectra": spectra})

    def _update(self, **entries: object) -> None:
        self._document |= entries
        self._store.write_control(self._document, durable=True)
