"""The model and the data of a run, as the user named them."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any, TypedDict

from concap_scale.data import Preprocessing, Selection, reference
from concap_scale.errors import InputError, whole_number
from concap_scale.factories import Factory
from concap_scale.settings.documents import from_known
from concap_scale.settings.flag import Flag

IN_MEMORY = {"in_memory": True}
_SOURCES = ("model", "weights", "data", "targets", "labels", "matrix", "concepts")


class ModelOptions(TypedDict, total=False):
    weights: Annotated[Any, Flag(str, "FILE", "A state dict or safetensors for the factory.")]
    layer: Annotated[str | None, Flag(str, "NAME", "Take tangents at this module's output. Changes the quantity.")]
    keep_concepts: Annotated[bool | None, Flag(bool, "", "Store the tangents, or label and drop them.")]


class DataOptions(TypedDict, total=False):
    targets: Annotated[Any, Flag(str, "FILE", "The true classes. Adds accuracy, separation and complexity.")]
    label_column: Annotated[str | int | None, Flag(str, "NAME", "The table's column of classes, by name or number.")]
    limit: Annotated[int | None, Flag(int, "N", "Take the first N rows.")]
    samples: Annotated[int | None, Flag(int, "N", "Take N rows at random.")]
    sample_seed: Annotated[int | None, Flag(int, "S", "Seed of the random rows and evaluation points.")]
    eval_points: Annotated[int | None, Flag(int, "M", "Judge the concepts on M random points, which reads low.")]
    scale: Annotated[float | None, Flag(float, "A", "Multiply the inputs by this.")]
    shift: Annotated[float | None, Flag(float, "B", "Then add this.")]
    input_shape: Annotated[int | Sequence[int] | None, Flag(tuple[int], "C,H,W", "The shape of one sample.")]
    resize: Annotated[int | Sequence[int] | None, Flag(tuple[int], "H[,W]", "Resize images.")]
    mean: Annotated[float | Sequence[float] | None, Flag(tuple[float], "R,G,B", "Subtract this, after the shift.")]
    std: Annotated[float | Sequence[float] | None, Flag(tuple[float], "R,G,B", "Then divide by this, per channel.")]
    channels_last: Annotated[bool | None, Flag(bool, "", "Images are stored as H,W,C.")]
    allow_pickle: Annotated[bool | None, Flag(bool, "", "Load pickled objects, which runs their code.")]


@dataclass(frozen=True)
class Inputs:
    """One of `model`, `concepts`, `labels` and `matrix`, with what goes with it. Nothing is opened yet."""

    model: Any = None
    weights: Any = None
    data: Any = None
    targets: Any = None
    labels: Any = None
    matrix: Any = None
    concepts: Any = None
    selection: Selection = field(default_factory=Selection)
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    eval_points: int | None = None
    keep_concepts: bool = True
    layer: str | None = None
    label_column: str | int | None = None
    allow_pickle: bool = False

    def __post_init__(self) -> None:
        if sum(getattr(self, name) is not None for name in ("model", "concepts", "labels", "matrix")) != 1:
            raise InputError("Give exactly one of --labels, --matrix and --concepts, or a model.")
        if self.eval_points is not None:
            object.__setattr__(self, "eval_points", whole_number(self.eval_points, "--eval-points", 1))
        if self.kind in ("model", "concepts") and self.data is None:
            raise InputError(f"--{self.kind} needs --data: the points at which the tangents are taken.")
        unused = {
            "weights": self.weights is not None,
            "layer": self.layer is not None,
            "no-keep-concepts": not self.keep_concepts,
        }
        if self.kind in ("labels", "matrix"):
            unused |= {
                name.replace("_", "-"): getattr(self, name) is not None
                for name in ("data", "eval_points", "label_column")
            }
            unused["targets"] = self.kind == "matrix" and self.targets is not None
            for given in (self.selection, self.preprocessing):
                unused |= {f.name.replace("_", "-"): getattr(given, f.name) != f.default for f in fields(given)}
        if self.kind != "model" and (flags := [flag for flag, given in unused.items() if given]):
            raise InputError(f"--{flags[0]} has no meaning with --{self.kind}. Leave it out.")

    @property
    def kind(self) -> str:
        return next(name for name in ("model", "concepts", "labels", "matrix") if getattr(self, name) is not None)

    def in_memory(self, *names: str) -> list[str]:
        """Which of these inputs were objects in a process that has ended."""
        values = {name: getattr(self, name) for name in names or _SOURCES}
        return [name for name, value in values.items() if isinstance(value, Mapping) and value.get("in_memory") is True]

    def to_document(self) -> dict[str, Any]:
        """JSON from which a later process, in any folder, can open the same files."""
        document = {f.name: getattr(self, f.name) for f in fields(self)}
        document |= {name: _reference(name, document[name]) for name in _SOURCES if document[name] is not None}
        return document | {"selection": asdict(self.selection), "preprocessing": asdict(self.preprocessing)}

    @classmethod
    def from_document(cls, document: dict[str, Any]) -> "Inputs":
        settings: dict[str, Any] = {
            "selection": from_known(Selection, document["selection"]),
            "preprocessing": from_known(Preprocessing, document["preprocessing"]),
        }
        return from_known(cls, document | settings)


def _reference(name: str, source: Any) -> Any:
    if not isinstance(source, str | os.PathLike):
        return IN_MEMORY
    if name in ("model", "weights"):
        return str((name == "model" and Factory.parse(os.fspath(source))) or Path(source).expanduser().absolute())
    return reference(source)
