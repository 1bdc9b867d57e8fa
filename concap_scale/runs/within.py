"""Fitting a job to a time limit. A run that has begun keeps the settings that were chosen for it then."""

import os
from pathlib import Path

from concap_scale.cluster import Topology
from concap_scale.options import Inputs, Options, Request, TimeLimit, seconds_of, split
from concap_scale.planning import deadline
from concap_scale.planning.advice import Advice
from concap_scale.planning.plan import Plan
from concap_scale.remarks import without_warnings
from concap_scale.runs.control import ControlRecord
from concap_scale.runs.driver import Driver
from concap_scale.stages import find_store
from concap_scale.store import RunStore
from concap_scale.store.scratch import scratch_root


def planned_folder(out: str | os.PathLike[str] | None) -> Path:
    return scratch_root() / "concap-plan.zarr" if out is None else Path(out).expanduser().absolute()


def forecast(folder: Path, options: Options, node: Topology | None) -> Plan:
    """The plan of a job on this machine, or on another `node`."""
    with Driver(*split(options), topology=node) as driver:
        return driver.forecast(folder)


def plan_within(limit: TimeLimit, folder: Path, options: Options, node: Topology | None = None) -> Advice:
    """The most exact settings that fit the time limit, with their plan."""
    seconds, store = seconds_of(limit), find_store(folder)
    if store is None:
        given = {name for name, value in options.items() if value is not None}
        return deadline.within(forecast(folder, options, node), folder, seconds, given)
    changes = _as_begun(store, options)
    return Advice(forecast(folder, {**options, **changes}, node), exists=True, changes=changes)


def changes_within(limit: TimeLimit, folder: Path, options: Options, node: Topology | None = None) -> Options:
    """The settings of `plan_within`, for a caller that goes on to open the inputs, and hears their doubts then."""
    seconds_of(limit)
    store = find_store(folder)
    if store:
        return _as_begun(store, options)
    with without_warnings():
        return plan_within(limit, folder, options, node).changes


def _as_begun(store: RunStore, options: Options) -> Options:
    """The choices that a time limit may have made for a stored run."""
    control = ControlRecord(store)
    settings: list[tuple[object, type, str]] = [
        (control.request, Request, "tol"),
        (control.request, Request, "similarity"),
    ]
    changes: dict[str, object] = {}
    if control.inputs:
        settings += [(control.inputs, Inputs, "eval_points"), (control.inputs, Inputs, "keep_concepts")]
        option = "samples" if options.get("limit") is None else "limit"
        taken, asked = getattr(control.inputs.selection, option), options.get(option)
        if taken and (not isinstance(asked, int) or taken < asked):
            changes[option] = taken
    for stored, defaults, name in settings:
        if options.get(name) is None and getattr(stored, name) != getattr(defaults, name):
            changes[name] = getattr(stored, name)
    return changes
