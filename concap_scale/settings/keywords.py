"""Keyword options: which ones each call takes, their help, and the settings that they become."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from typing import Any, TypeVar, get_args

from concap_scale.data import Preprocessing, Selection
from concap_scale.settings.flag import flags_of
from concap_scale.settings.inputs import DataOptions, EmbeddingOptions, Inputs, ModelOptions
from concap_scale.settings.request import AcceptOptions, ContextOptions, Request, SolverOptions
from concap_scale.settings.resources import ResourceOptions, Resources

T = TypeVar("T", Request, Resources, Selection, Preprocessing)
Call = TypeVar("Call", bound=Callable[..., Any])

_DEFAULTS = {f.name: f.default for kind in (Inputs, Selection, Preprocessing, Request, Resources) for f in fields(kind)}


class SolveOptions(AcceptOptions, SolverOptions, ResourceOptions, total=False):
    """The options of a call that starts from stored runs."""


class ResumeOptions(SolveOptions, ContextOptions, total=False):
    """The options of a call that continues one run."""


class EntropyOptions(EmbeddingOptions, DataOptions, ResumeOptions, total=False):
    """The options of a call that starts from arrays."""


class CapacityOptions(ModelOptions, DataOptions, ResumeOptions, total=False):
    """The options of a call that starts from a model."""


def help_of(options: type) -> dict[str, str]:
    """The help of each option, ending in the default that its settings class states."""
    shown = {name: f" Default: {value}." for name, value in _DEFAULTS.items() if value not in (None, ())}
    return {name: flag.help + shown.get(name, "") for name, flag in flags_of(options).items()}


def listing_options(call: Call) -> Call:
    """Append to the docstring of `call` every keyword that its `**options` takes."""
    (options,) = get_args(call.__annotations__["options"])
    lines = "".join(f"\n    {name}: {text}" for name, text in help_of(options).items())
    call.__doc__ = f"{inspect.cleandoc(call.__doc__ or '')}\n\nKeyword Args:{lines}"
    return call


def _take(base: T, options: dict[str, Any]) -> T:
    """`base` with the options that are its fields, which are removed. None means "not given"."""
    given = {field.name: options.pop(field.name) for field in fields(base) if field.name in options}
    return replace(base, **{name: value for name, value in given.items() if value is not None})


def split_solving(
    options: Mapping[str, Any], request: Request | None = None, resources: Resources | None = None
) -> tuple[Request, Resources]:
    """The solver's and the resources' settings: the given ones, or the defaults, changed by `options`."""
    left = dict(options)
    settings = _take(request or Request(), left), _take(resources or Resources(), left)
    if left:
        raise TypeError(f"unexpected option {next(iter(left))!r}")
    return settings


def split(options: Mapping[str, Any]) -> tuple[Inputs, Request, Resources]:
    """All the settings of a new run."""
    left = dict(options)
    nested: dict[str, Any] = {"selection": _take(Selection(), left), "preprocessing": _take(Preprocessing(), left)}
    given = {f.name: left.pop(f.name) for f in fields(Inputs) if f.name in left and f.name not in nested}
    steps = nested["preprocessing"]
    given["is_scale_given"] = options.get("scale") is not None or max((0, *(steps.mean or ()), *(steps.std or ()))) > 1
    request, resources = split_solving(left)
    inputs = Inputs(**nested | {name: value for name, value in given.items() if value is not None})
    if inputs.kernel == "cosine":  # one pass gives every eigenvalue, so no other solver could do better
        request = replace(request, solver="exact")
    return inputs, request, resources
