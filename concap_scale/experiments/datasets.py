"""The points of a trial: read from files or drawn for a toy problem, and split for training, validation and tests."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import xxhash

from concap_scale.data.points import open_points
from concap_scale.data.preprocessing import Preprocessing
from concap_scale.data.sources import open_array
from concap_scale.errors import InputError
from concap_scale.experiments.settings import TOYS, Data

DEBIAN = Path("/usr/share/datasets")
N_CLASSES = 10
SPIRAL_TURNS = 1.25
MARGIN = 0.05  # No point of XOR or LIN is nearer than this to the boundary.

_IDX = [f"{part}-{kind}-ubyte" for part in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")]
_CIFAR = [*(f"data_batch_{n}.bin" for n in range(1, 6)), "test_batch.bin"]
# Each data set has the subfolders that it is looked for in, and advice for when it is not there.
_SOURCES = {
    "fashion-mnist": (
        ("fashion-mnist", "FashionMNIST/raw"),
        "Install Debian's or Ubuntu's dataset-fashion-mnist, or download its four IDX files",
    ),
    "mnist": (("mnist", "MNIST/raw"), "Download its four IDX files"),
    "cifar10": (("cifar10", "cifar-10-batches-bin"), "Download and unpack its binary version"),
}


@dataclass(frozen=True, eq=False)
class Examples:
    points: np.ndarray
    classes: np.ndarray

    def __getitem__(self, rows: slice | np.ndarray) -> "Examples":
        return Examples(self.points[rows], self.classes[rows])

    def __len__(self) -> int:
        return len(self.classes)


@dataclass(frozen=True, eq=False)
class Splits:
    """A trial's preprocessed points. The training set begins with those that capacity is measured on."""

    train: Examples
    validation: Examples
    test: Examples
    n_outputs: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.train.points.shape[1:]

    @cached_property
    def fingerprint(self) -> str:
        digest = xxhash.xxh3_64()
        for part in (self.train, self.validation, self.test):
            digest.update(repr(part.points.shape).encode())
            digest.update(part.points.data)
            digest.update(part.classes.data)
        return digest.hexdigest()


def draw_toy(name: str, n_points: int, seed: int) -> Examples:
    """Draw (N, 2) float32 points in the unit square, in two classes that alternate.

    The formulas are ours. The paper shows its three problems, but gives none.
    """
    rng, classes = np.random.default_rng(seed), np.arange(n_points) % 2
    sign = 2 * classes - 1
    if name == "spiral":
        along = np.empty(n_points)
        for arm in (along[0::2], along[1::2]):  # Each equal part of an arm gets one point, so that it has no gaps.
            arm[:] = (rng.permutation(len(arm)) + rng.random(len(arm))) / len(arm)
        angle, radius = 2 * np.pi * SPIRAL_TURNS * along, sign * (0.08 + 0.42 * along)
        x, y = radius * np.cos(angle), radius * np.sin(angle)
    elif name == "xor":
        side = rng.choice([-1, 1], n_points)
        x, y = rng.uniform(MARGIN, 0.5, (2, n_points)) * [side, side * sign]
    else:
        across, along = sign * rng.uniform(MARGIN, 0.3, n_points), rng.uniform(-0.4, 0.4, n_points)
        x, y = (along + across) / np.sqrt(2), (along - across) / np.sqrt(2)
    return Examples((np.column_stack([x, y]) + 0.5).astype(np.float32), classes)


def _find_files(name: str, folder: Path | None) -> list[Path]:
    """Return the files of a data set, from the first of its subfolders or `folder` itself that holds them all."""
    root = DEBIAN if folder is None else folder.expanduser()
    wanted, endings = (_CIFAR, [""]) if name == "cifar10" else (_IDX, ["", ".gz"])
    subfolders, advice = _SOURCES[name]
    places, missing = [*(root / subfolder for subfolder in subfolders), root], wanted
    for place in places:
        found = {file: place / (file + end) for file in wanted for end in endings if (place / (file + end)).is_file()}
        if len(found) == len(wanted):
            return list(found.values())
        missing = min(missing, [file for file in wanted if file not in found], key=len)
    raise InputError(
        f"{name} was not found: there is no {missing[0]} in {places[0]}, {places[1]} or {root}. "
        f"{advice} and give the folder as --data."
    )


def _read_images(images: Path, labels: Path | None = None) -> Examples:
    """Read a whole file of images without scaling them, and give grey images a channel axis."""
    with open_array(images) as array:
        pixels = array.read(0, array.shape[0])
    with open_points(images, targets=labels) as opened:
        classes = np.asarray(opened.targets, np.int64)
    if pixels.ndim not in (3, 4) or pixels.dtype != np.uint8 or classes.min() < 0 or classes.max() >= N_CLASSES:
        raise InputError(f"{images} does not hold 8-bit images of classes 0 to 9. Download the data set again.")
    return Examples(pixels[:, None] if pixels.ndim == 3 else pixels, classes)


class Library:
    """The data sets under `folder`. Each is read once and kept in memory."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        self._files: dict[str, tuple[Examples, Examples]] = {}
        self._latest: tuple[object, Splits] | None = None

    def stored(self, data: Data) -> tuple[Examples, Examples]:
        """Return the whole training and test files, and refuse them if they are too small for `data`."""
        needed = data.train + data.n_extra + data.validation
        if data.name in TOYS:
            return draw_toy(data.name, needed, 0), draw_toy(data.name, data.test, 1)
        if data.name not in self._files:
            paths = _find_files(data.name, self._folder)
            if data.name == "cifar10":  # Its folder reads as the five training batches.
                self._files[data.name] = _read_images(paths[0].parent), _read_images(paths[-1])
            else:
                self._files[data.name] = _read_images(*paths[:2]), _read_images(*paths[2:])
        train, test = self._files[data.name]
        if needed > len(train) or data.test > len(test):
            raise InputError(
                f"{data.name} has {len(train):,} training and {len(test):,} test images here, but the experiment "
                f"needs {needed:,} and {data.test:,}. Lower the sizes in [data], or check --data."
            )
        return train, test

    def splits(self, data: Data, seed: int) -> Splits:
        """Split the data for one trial. The seed draws only the random or wrong labels and the confusion set."""
        key = (data, seed if data.random_labels or data.n_extra or data.label_noise else None)
        if self._latest is None or self._latest[0] != key:
            self._latest = None  # Free the last split first: at the paper's scale it takes gigabytes.
            self._latest = key, self._split(data, seed)
        return self._latest[1]

    def _split(self, data: Data, seed: int) -> Splits:
        (stored, test), rng = self.stored(data), np.random.default_rng(seed)
        end, n_classes = len(stored) - data.validation, 2 if data.name in TOYS else N_CLASSES
        extra = data.train + rng.permutation(end - data.train)[: data.n_extra]
        train = stored[np.concatenate([np.arange(data.train), extra])]
        if data.random_labels:
            train.classes[:] = rng.integers(n_classes, size=len(train))
        train.classes[data.train : data.train + data.confusion] = rng.integers(n_classes, size=data.confusion)
        noisy = rng.permutation(data.train)[: round(data.label_noise * data.train)]
        train.classes[noisy] = (train.classes[noisy] + rng.integers(1, n_classes, len(noisy))) % n_classes
        parts = [train, stored[end:], test[: data.test]]
        if data.name in TOYS:
            return Splits(parts[0], parts[1], parts[2], n_outputs=1)
        steps = Preprocessing(2 * data.amplitude / 255, -data.amplitude, resize=(data.side,))
        train, validation, test = (Examples(steps.apply(part.points), part.classes) for part in parts)
        return Splits(train, validation, test, N_CLASSES)
