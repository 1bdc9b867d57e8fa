"""Flags that several commands share. Each is named as the keyword option that it becomes."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from concap_scale.errors import InputError

Flag = inspect.Parameter


def _group(panel: str, *flags: tuple[str, Any, str, str]) -> list[Flag]:
    """Defaults live in the settings alone: a flag that is left out arrives as None."""
    made = []
    for name, kind, metavar, text in flags:
        names = f"--{name.replace('_', '-')}" + ("/--no-keep-concepts" if name == "keep_concepts" else "")
        option = typer.Option(names, help=text, metavar=metavar or None, rich_help_panel=panel, show_default=False)
        made.append(Flag(name, Flag.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, option]))
    return made


MODEL = _group(
    "Model",
    ("weights", str, "FILE", "A state dict or safetensors for the factory."),
    ("layer", str, "NAME", "Take tangents at this module's output. Changes the quantity."),
    ("keep_concepts", bool, "", "Store the tangents (the default), or label and drop them."),
)
DATA = _group(
    "Data",
    ("targets", str, "FILE", "The true classes. Adds separation and complexity."),
    ("label_column", str, "NAME", "The table's column of classes, by name or number."),
    ("limit", int, "N", "Take the first N rows."),
    ("samples", int, "N", "Take N rows at random."),
    ("sample_seed", int, "S", "Seed of --samples and --eval-points (0)."),
    ("eval_points", int, "M", "Judge concepts on M random points. Reads low."),
    ("scale", float, "A", "Inputs become x * A + B."),
    ("shift", float, "B", "See --scale."),
    ("input_shape", str, "C,H,W", "The shape of one sample."),
    ("resize", str, "H[,W]", "Resize images."),
    ("mean", str, "R,G,B", "Subtract per channel, after --scale and --shift."),
    ("std", str, "R,G,B", "Then divide per channel."),
    ("channels_last", bool, "", "Images are stored as H,W,C."),
    ("allow_pickle", bool, "", "Load pickled objects, which runs their code."),
)
SOLVER = _group(
    "Solver",
    ("solver", str, "NAME", "auto, exact, lanczos or randomized."),
    ("similarity", str, "ROUTE", "auto, tiles or implicit."),
    ("tol", float, "BITS", "Half-width of the 95% numerical interval (0.001)."),
    ("seed", int, "S", "Seed of the solver's probes (0)."),
    ("rank", int, "K", "Eigenpairs that the randomized solver finds (64)."),
    ("max_passes", int, "P", "Products with the matrix, at most (200)."),
)
RESOURCES = _group(
    "Resources",
    ("memory", str, "SIZE", "Host memory of all our processes on a node, as in 4GB."),
    ("device_memory", str, "SIZE", "Memory to use on each GPU."),
    ("workers", int, "K", "Cores or GPUs to use (all)."),
    ("device", str, "NAME", "auto, cpu or cuda."),
    ("scheduler", str, "ADDRESS", "A running Dask cluster: its address or scheduler file."),
)

Model = Annotated[str, typer.Option(metavar="SPEC", help="file.py:factory, package.module:factory or a model file.")]
Data = Annotated[str, typer.Option(metavar="SPEC", help="An array file, file:key, image folder or file.py:factory.")]
RunFolder = Annotated[str, typer.Argument(metavar="RUN", help="A run's folder.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]

_LISTS = {"input_shape": int, "resize": int, "mean": float, "std": float}


def numbers(text: str, kind: Callable[[str], Any], flag: str) -> tuple[Any, ...]:
    try:
        return tuple(kind(part) for part in text.strip("()[] ").replace("x", ",").replace(",", " ").split())
    except ValueError:
        raise InputError(f"{flag} takes numbers separated by commas, not {text!r}.") from None


def with_flags(*groups: list[Flag]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Adds flags to a command, whose `**options` receive those that were given."""
    flags = [flag for group in groups for flag in group]

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def parsed(**values: Any) -> None:
            for name in (flag.name for flag in flags):
                if values[name] is None:
                    del values[name]
                elif name in _LISTS:
                    values[name] = numbers(values[name], _LISTS[name], f"--{name.replace('_', '-')}")
            command(**values)

        own = [p for p in inspect.signature(command).parameters.values() if p.kind != p.VAR_KEYWORD]
        parsed.__signature__ = inspect.Signature([*own, *flags])  # type: ignore[attr-defined]
        parsed.__annotations__ = {parameter.name: parameter.annotation for parameter in [*own, *flags]}
        return parsed

    return decorate
