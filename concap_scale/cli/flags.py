"""Flags that several commands share, derived from the keyword options that they become."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, get_args, get_origin

import typer

from concap_scale.errors import InputError
from concap_scale.options import (
    ContextOptions,
    DataOptions,
    DataSource,
    EmbeddingOptions,
    ModelOptions,
    ModelSource,
    Option,
    ResourceOptions,
    SolverOptions,
    declared_in,
    flag_of,
    help_of,
)

_PANELS = {
    "Model": (ModelOptions,),
    "Data": (DataOptions, EmbeddingOptions),
    "Solver": (SolverOptions, ContextOptions),
    "Resources": (ResourceOptions,),
}

Model = Annotated[str, typer.Option(metavar="SPEC", help=declared_in(ModelSource)["model"].help)]
Data = Annotated[str, typer.Option(metavar="SPEC", help=declared_in(DataSource)["data"].help)]
Out = Annotated[str, typer.Option(metavar="RUN", help="The run's folder. The same command again continues it.")]
OptionalOut = Annotated[str | None, typer.Option(metavar="RUN", help="The run's folder.")]
Within = Annotated[
    str | None,
    typer.Option(
        metavar="TIME", help="Take the most exact settings that fit this time, as in 6h.", rich_help_panel="Resources"
    ),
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


def _parameter(name: str, option: Option) -> inspect.Parameter:
    """Make the parameter of a flag. If the flag is left out it is None, so that defaults live in `options.py` alone."""
    names = flag_of(option.singular or name)
    if option.is_negatable:
        names += "/" + flag_of(f"no_{name}")
    panel = next((title for title, groups in _PANELS.items() if name in declared_in(*groups)), None)
    declared = typer.Option(names, help=help_of(option), metavar=option.metavar or None, rich_help_panel=panel)
    text = str if get_origin(option.text_type) is tuple else option.text_type
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[text | None, declared]
    )


def with_flags(*groups: type, without: str = "") -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Add the flags of groups of options to a command, whose `**options` receive those that were given."""
    flags = {name: option for name, option in declared_in(*groups).items() if option.text_type and name != without}

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def parsed(**values: Any) -> None:
            for name, option in flags.items():
                if values[name] in (None, []):
                    del values[name]
                elif get_origin(option.text_type) is tuple:
                    values[name] = numbers(values[name], get_args(option.text_type)[0], flag_of(name))
            command(**values)

        parameters = [p for p in inspect.signature(command).parameters.values() if p.kind != p.VAR_KEYWORD]
        parameters += [_parameter(name, option) for name, option in flags.items()]
        parsed.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        parsed.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return parsed

    return decorate
