"""The part of a run that changes: what was last asked, where the inputs were, and how long stages took."""

import contextlib
from dataclasses import asdict

from concap_scale.cluster import Resources
from concap_scale.pipeline.inputs import Inputs
from concap_scale.pipeline.request import Request
from concap_scale.store import Damaged, RunStore

_REMEMBERED = ("memory", "device_memory", "workers", "device")


class Journal:
    """Losing it loses no work, so a damaged one reads as empty."""

    def __init__(self, store: RunStore) -> None:
        self._store = store
        try:
            self._document = store.read_control()
        except Damaged:
            self._document = {}

    @property
    def request(self) -> Request:
        return Request(**self._document.get("request", {}))

    @property
    def answered(self) -> Request:
        """The last request that was carried through."""
        return Request(**self._document["answered"]) if "answered" in self._document else self.request

    @property
    def resources(self) -> Resources:
        return Resources(**self._document.get("resources", {}))

    @property
    def inputs(self) -> Inputs | None:
        return Inputs.from_document(self._document["inputs"]) if "inputs" in self._document else None

    @property
    def route(self) -> str | None:
        return self._document.get("route")

    @property
    def seconds(self) -> dict[str, float]:
        return dict(self._document.get("seconds", {}))

    def begin(self, request: Request, resources: Resources, inputs: Inputs | None, route: str) -> None:
        """`inputs` is None when they are the recorded ones."""
        remembered = {} if resources.external else {name: getattr(resources, name) for name in _REMEMBERED}
        where = {} if inputs is None else {"inputs": inputs.to_document()}
        self._update(request=asdict(request), resources=remembered, route=route, **where)

    def add_seconds(self, stage: str, seconds: float) -> None:
        with contextlib.suppress(OSError):  # on a full disk, the error that stopped the stage says more
            self._update(seconds=self.seconds | {stage: self.seconds.get(stage, 0.0) + seconds})

    def finish(self, request: Request) -> None:
        self._update(answered=asdict(request))

    def _update(self, **entries: object) -> None:
        self._document |= entries
        self._store.write_control(self._document)
