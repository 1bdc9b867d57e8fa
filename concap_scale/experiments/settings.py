"""What an experiment is: a grid of trials, each of which trains one network and measures it."""

from dataclasses import dataclass
from typing import Literal

from concap_scale.errors import InputError

TOYS = ("spiral", "xor", "lin")


def _at_least(least: int, section: str, settings: object, *names: str) -> None:
    for name in names:
        if (value := getattr(settings, name)) < least:
            raise InputError(f"{section}.{name} is {value}. Give {least} or more.")


def _positive(section: str, settings: object, *names: str) -> None:
    for name in names:
        if getattr(settings, name) <= 0:
            raise InputError(f"{section}.{name} is {getattr(settings, name)}. Give a number above 0.")


@dataclass(frozen=True)
class Data:
    name: Literal["fashion-mnist", "mnist", "cifar10", "spiral", "xor", "lin"] = "fashion-mnist"
    train: int = 1000  # the first rows of the training file; capacity is measured on these
    validation: int = 0  # its last rows
    test: int = 10_000
    side: int = 48  # images are resized to side x side
    amplitude: float = 128.0  # pixels span -amplitude to amplitude
    random_labels: bool = False
    confusion: int = 0  # further images, with random labels
    total: int = 0  # further images with true labels fill the training set up to this size

    def __post_init__(self) -> None:
        _at_least(2, "data", self, "train")
        _at_least(1, "data", self, "test", "side")
        _positive("data", self, "amplitude")
        if 0 < self.total < self.train + self.confusion:
            raise InputError(
                f"data.total is {self.total:,}, under the {self.train + self.confusion:,} of data.train and "
                "data.confusion. Raise it or leave it out."
            )

    @property
    def n_extra(self) -> int:
        return max(self.confusion, self.total - self.train)


@dataclass(frozen=True)
class Network:
    kind: Literal["2conv", "vgg16", "resnet101", "mlp"] = "2conv"
    scale: float = 1.0  # of every hidden layer's width in a convolutional network
    activation: Literal["relu", "sigmoid"] = "relu"  # of the fully connected hidden layers
    init: Literal["glorot", "he"] = "glorot"
    depth: int = 3  # an MLP's hidden layers
    units: int = 128
    parameters: int = 0  # if given, it decides an MLP's units

    def __post_init__(self) -> None:
        _at_least(1, "network", self, "depth", "units")
        _positive("network", self, "scale")
        if self.kind == "resnet101" and self.activation == "sigmoid":
            raise InputError('resnet101 has no fully connected hidden layer to make "sigmoid". Use "relu".')


@dataclass(frozen=True)
class Training:
    optimiser: Literal["adam", "sgd"] = "adam"
    learning_rate: float = 1e-3
    decay: float = 1.0  # multiplies the learning rate after each `decay_every` epochs
    decay_every: int = 1
    batch: int = 128
    epochs: int = 200
    keep: Literal["last", "best-validation", "zero-error"] = "last"
    loss_under: float = 0.0  # if given, "zero-error" trains on until the loss is under it too
    attempts: int = 1  # "zero-error" starts again from new weights if the epochs run out
    snapshots: tuple[int, ...] = ()  # epochs to measure, in place of the kept weights

    def __post_init__(self) -> None:
        _at_least(1, "training", self, "decay_every", "batch", "attempts")
        _positive("training", self, "learning_rate", "decay")
        if self.keep != "zero-error" and (self.loss_under or self.attempts > 1):
            raise InputError('training.loss_under and training.attempts need keep = "zero-error". Leave them out.')
        if self.snapshots and (self.keep != "last" or max(self.snapshots) > self.epochs):
            raise InputError(f'training.snapshots needs keep = "last", and no epoch past the last, {self.epochs}.')


@dataclass(frozen=True)
class Measure:
    points: int = 0  # of data.train, at random; 0 is all of them
    samples: int = 1  # runs, each on other points; every network gets the same ones
    sizes: tuple[int, ...] = ()  # smaller N, cut from each run's labels
    repeats: int = 5  # cuts of each size

    def __post_init__(self) -> None:
        _at_least(1, "measure", self, "samples", "repeats")


@dataclass(frozen=True)
class Trial:
    """One cell of the grid. `value` is that of the varied setting."""

    data: Data
    network: Network
    training: Training
    measure: Measure
    seed: int = 0
    panel: str = ""
    series: str = ""
    value: float | None = None

    def __post_init__(self) -> None:
        if self.measure.points > self.data.train:
            raise InputError(f"measure.points is {self.n_points:,}, over data.train, {self.data.train:,}. Lower it.")
        if not all(2 <= size <= self.n_points for size in self.measure.sizes):
            raise InputError(f"measure.sizes is {list(self.measure.sizes)}. Give sizes from 2 to {self.n_points:,}.")
        if self.training.keep == "best-validation" and not self.data.validation:
            raise InputError('keep = "best-validation" needs points to validate on. Set data.validation.')
        if self.data.name in TOYS and self.network.kind != "mlp":
            raise InputError(f'{self.network.kind} takes images, but {self.data.name} is 2-D. Use kind = "mlp".')
        if self.network.kind == "resnet101" and self.training.batch < 2:
            raise InputError("resnet101 normalises over the batch, so training.batch must be 2 or more.")

    @property
    def n_points(self) -> int:
        return self.measure.points or self.data.train

    @property
    def label(self) -> str:
        parts = [self.panel, self.series, "" if self.value is None else f"{self.value:g}", f"seed {self.seed}"]
        return ", ".join(filter(None, parts))


@dataclass(frozen=True)
class Experiment:
    """`against` is "points", "epoch", "map" or the name of the varied setting."""

    name: str
    title: str
    against: str
    trials: tuple[Trial, ...]
