"""Declares every option, once: its keyword and type, its flag and help, its default and its check.

The flags of the commands, the docstrings of the calls and the fields of the settings are all made from these classes.
An option's class also says which kinds of input it has a meaning for.
"""

import functools
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Annotated, Any, Literal, NamedTuple, TypedDict, TypeVar, get_args, get_type_hints

from concap_scale.option_checks import (
    Checker,
    above_zero,
    at_least,
    check_class_names,
    check_codes,
    check_columns,
    check_model_args,
    check_one_layer,
    check_outputs_chosen,
    check_size,
    checked_encoding,
    one_of,
)

Options = Mapping[str, object]  # These are by keyword, and None stands for an option that is not given.
TimeLimit = str | float | timedelta
Call = TypeVar("Call", bound=Callable[..., Any])
Solver = Literal["auto", "exact", "lanczos", "randomized"]
Route = Literal["auto", "tiles", "implicit"]
Device = Literal["auto", "cpu", "cuda"]
Kernels = Literal["auto", "numba", "cupy", "torch"]
ColumnNames = str | int | Sequence[str | int] | None

# The analyses share these defaults with their commands.
REPEATS = 5
TOP = 10
REPORT_FILE = "report.html"
REPORT_TITLE = "Conceptual capacity"
FIGURE_FORMAT = "png"


class Option(NamedTuple):
    """All that there is to know about one option, beside its keyword and its type in Python.

    Attributes:
        text_type: What the text of its flag becomes. A tuple type stands for values separated by commas, a list type
            for a flag that may be repeated, and None for an option that only Python has.
        metavar, help: What `--help` shows.
        default: Its value when it is not given.
        check: Checks and converts a value that is given.
        singular: The name of a repeated flag, where that differs from the keyword.
        is_source: Whether it names a file or an object that the run reads.
        is_negatable: Whether a switch also has a `--no-` form.
    """

    text_type: Any
    metavar: str
    help: str
    default: object = None
    check: Checker | None = None
    singular: str = ""
    is_source: bool = False
    is_negatable: bool = False


def source(metavar: str, text: str) -> Option:
    return Option(str, metavar, text, is_source=True)


class ModelSource(TypedDict, total=False):
    model: Annotated[object, source("SPEC", "file.py:factory, package.module:factory, a model file or hf:NAME.")]


class ArraySources(TypedDict, total=False):
    labels: Annotated[object, source("FILE", "N x M integer class ids.")]
    matrix: Annotated[object, source("FILE", "A positive semi-definite N x N matrix.")]
    concepts: Annotated[object, source("FILE", "Tangents: `weights`, and `bias` or `logits`.")]
    embeddings: Annotated[object, source("FILE", "A table with one row per sample.")]


class DataSource(TypedDict, total=False):
    data: Annotated[object, source("SPEC", "The points: an array or table file, file:key, image folder or factory.")]


class ModelOptions(TypedDict, total=False):
    weights: Annotated[object, source("FILE", "A state dict or safetensors; FILE:KEY picks one of several.")]
    model_args: Annotated[
        Mapping[str, object] | None,
        Option(
            list[str],
            "NAME=VALUE",
            "Literal arguments for the factory. The flag may be repeated.",
            check=check_model_args,
            singular="model_arg",
        ),
    ]
    outputs: Annotated[
        Sequence[int] | None,
        Option(tuple[int], "U,U,...", "Measure only these outputs. Changes the quantity.", check=check_outputs_chosen),
    ]
    output_key: Annotated[
        str | int | None,
        Option(
            str,
            "KEY",
            "The index or key of the logits, among several things that the model returns.",
            check=lambda key, _: str(key),
        ),
    ]
    input_key: Annotated[str | None, Option(str, "NAME", "Which of several inputs the tangents are taken at.")]
    text_column: Annotated[
        ColumnNames,
        Option(list[str], "NAME", "The column that an hf: model's tokenizer reads. Give it twice for sentence pairs."),
    ]
    max_length: Annotated[
        int | None, Option(int, "T", "Pad or cut texts to T tokens. By default, pad to the longest.", check=at_least(1))
    ]
    # The flag is a list so that a second one is refused, where the command line would keep only the last.
    layer: Annotated[
        str | None,
        Option(list[str], "NAME", "Take tangents at this module's output: another quantity.", check=check_one_layer),
    ]
    keep_concepts: Annotated[
        bool | None, Option(bool, "", "Store the tangents, or label and drop them.", default=True, is_negatable=True)
    ]
    sharpness: Annotated[
        bool | None, Option(bool, "", "Also measure this baseline, as `study` does.", default=False, is_negatable=True)
    ]
    test_data: Annotated[object, source("SPEC", "Held-out points, read like --data. Adds the test accuracy and gap.")]
    test_targets: Annotated[object, source("FILE", "The true classes of the test data, unless it holds them.")]


class TargetOptions(TypedDict, total=False):
    targets: Annotated[object, source("FILE", "The true classes. Adds accuracy, separation and complexity.")]
    classes: Annotated[
        str | Sequence[str | int] | None,
        Option(str, "NAME,NAME,...", "The names of the classes, in the model's order.", check=check_class_names),
    ]


class FileOptions(TypedDict, total=False):
    drop_column: Annotated[
        ColumnNames, Option(list[str], "NAME", "Columns to leave out. The flag may be repeated.", (), check_columns)
    ]
    header: Annotated[
        bool | None,
        Option(bool, "", "Whether a text table begins with names, if the file cannot tell.", is_negatable=True),
    ]
    encoding: Annotated[
        str | None,
        Option(str, "NAME", "The encoding of text tables, such as cp1251 or shift_jis.", check=checked_encoding),
    ]
    allow_pickle: Annotated[bool | None, Option(bool, "", "Load pickled objects, which runs their code.", False)]


class RowOptions(TypedDict, total=False):
    label_column: Annotated[str | int | None, Option(str, "NAME", "The table's column of classes, by name or number.")]
    limit: Annotated[int | None, Option(int, "N", "Take the first N rows.")]
    samples: Annotated[int | None, Option(int, "N", "Take N rows at random.")]
    sample_seed: Annotated[int | None, Option(int, "S", "Seed of the random rows and evaluation points.", 0)]


class PointOptions(TypedDict, total=False):
    eval_points: Annotated[
        int | None, Option(int, "M", "Judge the concepts on M random points, which reads low.", check=at_least(1))
    ]
    eval_data: Annotated[object, source("SPEC", "Judge the concepts on these other points, such as the test set.")]
    scale: Annotated[float | None, Option(float, "A", "Multiply the inputs by this.", 1.0)]
    shift: Annotated[float | None, Option(float, "B", "Then add this.", 0.0)]
    input_shape: Annotated[int | Sequence[int] | None, Option(tuple[int], "C,H,W", "The shape of one sample.")]
    resize: Annotated[int | Sequence[int] | None, Option(tuple[int], "H[,W]", "Resize images.")]
    mean: Annotated[float | Sequence[float] | None, Option(tuple[float], "R,G,B", "Subtract this, after the shift.")]
    std: Annotated[float | Sequence[float] | None, Option(tuple[float], "R,G,B", "Then divide by this, per channel.")]
    channels_last: Annotated[bool | None, Option(bool, "", "Images are stored as H,W,C.", False)]


class EmbeddingOptions(TypedDict, total=False):
    kernel: Annotated[str | None, Option(str, "NAME", "cosine or rbf. It is rbf with a bandwidth, and else cosine.")]
    bandwidth: Annotated[
        float | None,
        Option(float, "S", "Of exp(-d^2 / 2 S^2). By default, the median distance.", check=above_zero("a distance")),
    ]


class SolverOptions(TypedDict, total=False):
    solver: Annotated[
        Solver | None, Option(str, "NAME", "auto, exact, lanczos or randomized.", "auto", one_of(*get_args(Solver)))
    ]
    similarity: Annotated[
        Route | None,
        Option(
            str, "ROUTE", "auto, tiles (stored counts) or implicit (from the labels).", "auto", one_of(*get_args(Route))
        ),
    ]
    tol: Annotated[
        float | None,
        Option(float, "BITS", "Half-width of the 95% numerical interval.", 1e-3, above_zero("a number of bits")),
    ]
    seed: Annotated[int | None, Option(int, "S", "Seed of the solver's probes.", 0, at_least(0))]
    rank: Annotated[int | None, Option(int, "K", "Eigenpairs that the randomized solver looks for.", 64, at_least(1))]
    max_passes: Annotated[
        int | None, Option(int, "P", "The most products with the matrix, of 64 columns each.", 200, at_least(1))
    ]


class ContextOptions(TypedDict, total=False):
    context: Annotated[
        bool | None,
        Option(
            bool, "", "Also find the sampling error and the gain per doubling of N.", default=True, is_negatable=True
        ),
    ]


class AcceptOptions(TypedDict, total=False):
    accept: Annotated[
        str | Sequence[str] | None,
        Option(
            list[str],
            "CODE",
            "Measure an input that is refused with this code as it is. The flag may be repeated.",
            (),
            check_codes,
        ),
    ]


class ResourceOptions(TypedDict, total=False):
    memory: Annotated[
        str | float | None,
        Option(str, "SIZE", "Host memory of all our processes on a node, as in 4GB.", check=check_size),
    ]
    device_memory: Annotated[str | float | None, Option(str, "SIZE", "Memory to use on each GPU.", check=check_size)]
    workers: Annotated[
        int | None, Option(int, "K", "Cores or GPUs to use. By default, all of them.", check=at_least(1))
    ]
    device: Annotated[Device | None, Option(str, "NAME", "auto, cpu or cuda.", "auto", one_of(*get_args(Device)))]
    kernels: Annotated[
        Kernels | None,
        Option(str, "NAME", "auto, numba (CPU), cupy (GPU) or torch (either).", "auto", one_of(*get_args(Kernels))),
    ]
    scheduler: Annotated[
        str | os.PathLike[str] | None, Option(str, "ADDRESS", "A running Dask cluster: its address or scheduler file.")
    ]
    client: Annotated[Any, Option(None, "", "A `distributed.Client` of your own, which is left open.")]


class DataOptions(TargetOptions, RowOptions, PointOptions, FileOptions, total=False):
    """The options that say how the data is read."""


class SolveOptions(AcceptOptions, SolverOptions, ResourceOptions, total=False):
    """The options of a call that starts from stored runs."""


class ResumeOptions(SolveOptions, ContextOptions, total=False):
    """The options of a call that continues one run."""


class EntropyOptions(EmbeddingOptions, DataOptions, ResumeOptions, total=False):
    """The options of a call that starts from arrays."""


class CapacityOptions(ModelOptions, DataOptions, ResumeOptions, total=False):
    """The options of a call that starts from a model."""


# These are the kinds of input, each with the options that have a meaning for it.
INPUT_KINDS: dict[str, tuple[type, ...]] = {
    "model": (DataSource, ModelOptions, DataOptions),
    "concepts": (DataSource, DataOptions),
    "labels": (TargetOptions, FileOptions),
    "matrix": (FileOptions,),
    "embeddings": (EmbeddingOptions, RowOptions, FileOptions),
}


@functools.cache
def declared_in(*groups: type) -> dict[str, Option]:
    """Return the options of these classes, by keyword."""
    hints = (get_type_hints(group, include_extras=True) for group in groups)
    return {name: hint.__metadata__[0] for found in hints for name, hint in found.items()}


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def help_of(option: Option) -> str:
    return option.help if option.default in (None, ()) else f"{option.help} Default: {option.default}."


def listing_options(call: Call) -> Call:
    """Append to the docstring of `call` every keyword that its `**options` takes."""
    (group,) = get_args(call.__annotations__["options"])
    lines = "".join(f"\n    {name}: {help_of(option)}" for name, option in declared_in(group).items())
    call.__doc__ = f"{inspect.cleandoc(call.__doc__ or '')}\n\nKeyword Args:{lines}"
    return call


def as_arguments(options: Options) -> list[str]:
    """Return keyword options as the words of a command. A list repeats its flag, and a tuple is joined by commas."""
    arguments, declared = [], declared_in(CapacityOptions)
    for name, value in options.items():
        flag = flag_of(declared[name].singular or name) if name in declared else flag_of(name)
        if isinstance(value, bool):
            arguments.append(flag if value else flag_of(f"no_{name}"))
        elif isinstance(value, tuple):
            arguments += [flag, ",".join(map(str, value))]
        elif value is not None:
            for each in value if isinstance(value, list) else [value]:
                arguments += [flag, str(each)]
    return arguments
