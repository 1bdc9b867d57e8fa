"""An experiment's settings: a grid of trials, each of which trains one network and measures it.

The annotations are what pydantic checks when a file is read. `Trial` checks the settings against each other.
"""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, StrictBool

from concap_scale.errors import InputError

TOYS = ("spiral", "xor", "lin")

Whole = Annotated[int, Field(strict=True, ge=0)]
Count = Annotated[int, Field(strict=True, ge=1)]
Real = Annotated[float, Field(strict=True, ge=0, allow_inf_nan=False)]
Positive = Annotated[float, Field(strict=True, gt=0, allow_inf_nan=False)]
_SORTED = AfterValidator(lambda items: tuple(sorted(set(items))))
Wholes = Annotated[tuple[Whole, ...], _SORTED]
Reals = Annotated[tuple[Real, ...], _SORTED]


@dataclass(frozen=True)
class Data:
    name: Literal["fashion-mnist", "mnist", "cifar10", "spiral", "xor", "lin"] = "fashion-mnist"
    train: Annotated[int, Field(strict=True, ge=2)] = 1000  # Capacity is measured on these first rows of the file.
    validation: Whole = 0  # These are the last rows of the training file.
    test: Count = 10_000
    side: Count = 48  # Images are resized to side x side pixels.
    amplitude: Positive = 128.0  # Pixels run from -amplitude to amplitude.
    random_labels: StrictBool = False
    confusion: Whole = 0  # So many further images are trained on, with random labels.
    total: Whole = 0  # Further images with true labels fill the training set up to this size.
    label_noise: Annotated[Real, Field(le=1)] = 0.0  # This fraction of `train` gets a wrong class, at random.

    @property
    def n_extra(self) -> int:
        return max(self.confusion, self.total - self.train)


@dataclass(frozen=True)
class Architecture:
    kind: Literal["2conv", "vgg16", "resnet101", "mlp"] = "2conv"
    scale: Positive = 1.0  # This multiplies the width of every hidden layer in a convolutional network.
    activation: Literal["relu", "sigmoid"] = "relu"  # This applies to the fully connected hidden layers only.
    init: Literal["glorot", "he"] = "glorot"
    depth: Count = 3  # An MLP has so many hidden layers, each of `units` units.
    units: Count = 128
    parameters: Whole = 0  # If given, an MLP's units are chosen to come nearest to this size.


@dataclass(frozen=True)
class Training:
    optimiser: Literal["adam", "sgd"] = "adam"
    learning_rate: Positive = 1e-3
    decay: Positive = 1.0  # This multiplies the learning rate after each `decay_every` epochs.
    decay_every: Count = 1
    batch: Count = 128
    epochs: Whole = 200
    keep: Literal["last", "best-validation", "zero-error"] = "last"
    loss_under: Real = 0.0  # If given, "zero-error" trains on until the loss is under it too.
    attempts: Count = 1  # "zero-error" starts again from new weights if the epochs run out.
    snapshots: Wholes = ()  # These epochs are measured, in place of the kept weights.
    weight_decay: Real = 0.0  # The weights, times this, are added to their gradient.


@dataclass(frozen=True)
class Measure:
    points: Whole = 0  # A run is on so many random points of data.train, or on all of them if this is 0.
    samples: Count = 1  # Each sample of points gets a run, and every network gets the same samples.
    sizes: Wholes = ()  # Capacity is also found at these smaller N, by cutting each run's labels.
    repeats: Count = 5  # Each size is cut so many times.


@dataclass(frozen=True)
class Trial:
    """One network to train and measure. `value` and `grid` hold the settings that the experiment varies."""

    data: Data
    network: Architecture
    training: Training
    measure: Measure
    seed: int = 0
    panel: str = ""
    series: str = ""
    value: int | float | None = None
    grid: tuple[tuple[str, int | float], ...] = ()

    def __post_init__(self) -> None:
        data, network, training = self.data, self.network, self.training
        if 0 < data.total < data.train + data.confusion:
            raise InputError(
                f"data.total is {data.total:,}, under the {data.train + data.confusion:,} of data.train and "
                "data.confusion. Raise it or leave it out."
            )
        if network.kind == "resnet101" and network.activation == "sigmoid":
            raise InputError('resnet101 has no fully connected hidden layer to make "sigmoid". Use "relu".')
        if training.keep != "zero-error" and (training.loss_under or training.attempts > 1):
            raise InputError('training.loss_under and training.attempts need keep = "zero-error". Leave them out.')
        if training.snapshots and (training.keep != "last" or max(training.snapshots) > training.epochs):
            raise InputError(f'training.snapshots needs keep = "last", and no epoch past the last, {training.epochs}.')
        if self.measure.points > data.train:
            raise InputError(f"measure.points is {self.n_points:,}, over data.train, {data.train:,}. Lower it.")
        if not all(2 <= size <= self.n_points for size in self.measure.sizes):
            raise InputError(f"measure.sizes is {list(self.measure.sizes)}. Give sizes from 2 to {self.n_points:,}.")
        if training.keep == "best-validation" and not data.validation:
            raise InputError('keep = "best-validation" needs points to validate on. Set data.validation.')
        if data.name in TOYS and network.kind != "mlp":
            raise InputError(f'{network.kind} takes images, but {data.name} is 2-D. Use kind = "mlp".')
        if network.kind == "resnet101" and training.batch < 2:
            raise InputError("resnet101 normalises over the batch, so training.batch must be 2 or more.")

    @property
    def n_points(self) -> int:
        return self.measure.points or self.data.train

    @property
    def label(self) -> str:
        parts = [self.panel, self.series, "" if self.value is None else f"{self.value:g}"]
        parts += [f"{name.partition('.')[2]} {value:g}" for name, value in self.grid]
        return ", ".join(filter(None, [*parts, f"seed {self.seed}"]))


@dataclass(frozen=True)
class Experiment:
    """The trials of one file. `against` is "points", "epoch", "map", "gap" or the name of the varied setting."""

    name: str
    title: str
    against: str
    trials: tuple[Trial, ...]
