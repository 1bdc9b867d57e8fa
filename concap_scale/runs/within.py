"""Fits a job to a time limit. A run that has begun keeps the settings that were chosen for it then."""

import os
from pathlib import Path

from concap_scale.cluster.node import Topology
from concap_scale.option_checks import check_seconds
from concap_scale.options import CapacityOptions, Options, TimeLimit, declared_in
from concap_scale.planning.advice import Advice, fit_to_time
from concap_scale.planning.plan import Plan
from concap_scale.remarks import without_warnings
from concap_scale.runs.control import ControlRecord, fitted_options
from concap_scale.runs.driver import Driver
from concap_scale.runs.folders import scratch_root
from concap_scale.settings import settings_of
from concap_scale.stages import find_store
from concap_scale.stages.stage import Store


def planned_folder(out: str | os.PathLike[str] | None) -> Path:
    return scratch_root() / "concap-plan.zarr" if out is None else Path(out).expanduser().absolute()


def plan_run(folder: Path, options: Options, node: Topology | None) -> Plan:
    """Plan a job on this machine, or on another `node`."""
    with Driver(*settings_of(options), topology=node) as driver:
        return driver.forecast(folder)


def plan_within(limit: TimeLimit, folder: Path, options: Options, node: Topology | None = None) -> Advice:
    """Return the most exact settings that fit the time limit, with their plan."""
    seconds, store = check_seconds(limit), find_store(folder)
    if store is None:
        given = {name for name, value in options.items() if value is not None}
        return fit_to_time(plan_run(folder, options, node), folder, seconds, given)
    changes = _as_begun(store, options)
    return Advice(plan_run(folder, {**options, **changes}, node), exists=True, changes=changes)


def changes_within(limit: TimeLimit, folder: Path, options: Options, node: Topology | None = None) -> Options:
    """Return only the settings, and give no warning. The caller hears the inputs' doubts when it opens them."""
    check_seconds(limit)
    store = find_store(folder)
    if store:
        return _as_begun(store, options)
    with without_warnings():
        return plan_within(limit, folder, options, node).changes


def _as_begun(store: Store, options: Options) -> Options:
    """Return the choices that a time limit may have made for a stored run, where `options` leave them open."""
    control, begun = ControlRecord(store), store.manifest.first_options
    if not control.is_lost:
        begun = begun | fitted_options(control.inputs, control.request)
    declared, changes = declared_in(CapacityOptions), {}
    for name, value in begun.items():
        if name not in ("limit", "samples") and options.get(name) is None and value != declared[name].default:
            changes[name] = value
    option = "samples" if options.get("limit") is None else "limit"
    taken, asked = begun.get(option), options.get(option)
    if taken and (not isinstance(asked, int) or taken < asked):
        changes[option] = taken
    return changes
