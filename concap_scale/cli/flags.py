"""Flags that several commands share, derived from the keyword options that they become."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, get_args, get_origin

import typer

from concap_scale.errors import InputError
from concap_scale.options import (
    AcceptOptions,
    ContextOptions,
    DataOptions,
    EmbeddingOptions,
    Flag,
    ModelOptions,
    ResourceOptions,
    SolverOptions,
    flags_of,
    help_of,
)

MODEL, DATA, SOLVER, CONTEXT, RESOURCES = ModelOptions, DataOptions, SolverOptions, ContextOptions, ResourceOptions
EMBEDDINGS, ACCEPT = EmbeddingOptions, AcceptOptions
_PANELS = {
    MODEL: "Model",
    DATA: "Data",
    EMBEDDINGS: "Data",
    ACCEPT: "Options",
    SOLVER: "Solver",
    CONTEXT: "Solver",
    RESOURCES: "Resources",
}
_NEGATABLE = {"keep_concepts", "header", "context"}

Model = Annotated[
    str, typer.Option(metavar="SPEC", help="file.py:factory, package.module:factory, a model file or hf:NAME.")
]
Data = Annotated[
    str, typer.Option(metavar="SPEC", help="An array or table file, file:key, image folder or file.py:factory.")
]
RunFolder = Annotated[str, typer.Argument(metavar="RUN", help="A run's folder.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]

Plot = Annotated[str | None, typer.Option(metavar="FILE", help="Also draw it, as .png, .pdf or .svg.")]
Csv = Annotated[bool, typer.Option("--csv", help="Print a table as CSV.")]


def numbers(text: str, kind: Callable[[str], Any], flag: str) -> tuple[Any, ...]:
    try:
        return tuple(kind(part) for part in text.strip("()[] ").replace("x", ",").replace(",", " ").split())
    except ValueError:
        raise InputError(f"{flag} takes numbers separated by commas, not {text!r}.") from None


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _parameter(group: type, name: str, flag: Flag) -> inspect.Parameter:
    """A flag that is left out arrives as None, so that defaults live in the settings alone."""
    names = _flag(flag.singular or name)
    if name in _NEGATABLE:
        names += "/" + _flag(f"no_{name}")
    option = typer.Option(
        names, help=help_of(group)[name], metavar=flag.metavar or None, rich_help_panel=_PANELS[group]
    )
    text = str if get_origin(flag.kind) is tuple else flag.kind
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[text | None, option]
    )


def with_flags(*groups: type, without: str = "") -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Adds the flags of groups of options to a command, whose `**options` receive those that were given."""
    flags = {n: (group, flag) for group in groups for n, flag in flags_of(group).items() if flag.kind and n != without}

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def parsed(**values: Any) -> None:
            for name, (_, flag) in flags.items():
                if values[name] in (None, []):
                    del values[name]
                elif get_origin(flag.kind) is tuple:
                    values[name] = numbers(values[name], get_args(flag.kind)[0], _flag(name))
            command(**values)

        parameters = [p for p in inspect.signature(command).parameters.values() if p.kind != p.VAR_KEYWORD]
        parameters += [_parameter(group, name, flag) for name, (group, flag) in flags.items()]
        parsed.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        parsed.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return parsed

    return decorate
