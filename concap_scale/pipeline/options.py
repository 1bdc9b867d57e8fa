"""Keyword options, named as the flags, sorted into the settings that they belong to."""

from dataclasses import fields, replace
from typing import Any, TypeVar

from concap_scale.cluster import Resources
from concap_scale.data import Preprocessing, Selection
from concap_scale.pipeline.inputs import Inputs
from concap_scale.pipeline.request import Request

T = TypeVar("T", Request, Resources, Selection, Preprocessing)


def take(base: T, options: dict[str, Any]) -> T:
    """`base` with the options that are its fields, which are removed. None means "not given"."""
    given = {field.name: options.pop(field.name) for field in fields(base) if field.name in options}
    return replace(base, **{name: value for name, value in given.items() if value is not None})


def refuse_leftovers(options: dict[str, Any]) -> None:
    if options:
        raise TypeError(f"unexpected option {next(iter(options))!r}")


def split(options: dict[str, Any]) -> tuple[Inputs, Request, Resources]:
    options = dict(options)
    request, resources = take(Request(), options), take(Resources(), options)
    nested: dict[str, Any] = {"selection": take(Selection(), options), "preprocessing": take(Preprocessing(), options)}
    given = {f.name: options.pop(f.name) for f in fields(Inputs) if f.name in options and f.name not in nested}
    refuse_leftovers(options)
    return Inputs(**nested | {name: value for name, value in given.items() if value is not None}), request, resources
