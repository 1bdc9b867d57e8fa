"""Turns stored rows into the input that the model takes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from numbers import Real

import numpy as np

from concap_scale.errors import InputError, whole_number

Shape = tuple[int, ...]
_MAX_COLOUR_CHANNELS = 4


@dataclass(frozen=True)
class Preprocessing:
    """The steps applied to each row, in float32.

    In order, they move the channels first, resize, take `x * scale + shift` and then `(x - mean) / std`.
    `input_shape` is channels first. An image shape with as many values as a stored row is applied before
    resizing, so that flat rows can be images. Any other shape is applied last.
    """

    scale: float = 1.0
    shift: float = 0.0
    input_shape: Shape | None = None
    resize: Shape | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    channels_last: bool = False

    def __post_init__(self) -> None:
        def put(name: str, value: object) -> None:
            object.__setattr__(self, name, value)

        put("scale", _check_finite(self.scale, "--scale"))
        put("shift", _check_finite(self.shift, "--shift"))
        put("channels_last", bool(self.channels_last))
        put("input_shape", _check_each(self.input_shape, "--input-shape", partial(whole_number, least=1)))
        put("resize", _check_each(self.resize, "--resize", partial(whole_number, least=1)))
        put("mean", _check_each(self.mean, "--mean", _check_finite))
        put("std", _check_each(self.std, "--std", _check_finite))
        if self.resize is not None:
            if len(self.resize) > 2:
                raise InputError(f"--resize takes a size or HEIGHT,WIDTH, not {self.resize}.")
            put("resize", (self.resize[0], self.resize[-1]))
        if self.scale == 0:
            raise InputError("--scale is 0, which would make every point the same. Give another factor.")
        if self.std is not None and min(self.std) <= 0:
            raise InputError(f"--std must be above 0 for every channel, not {self.std}.")

    @property
    def asks_for_rgb(self) -> bool:
        """Whether the options are those of images with three channels."""
        shape = self.input_shape or ()
        return (len(shape) == 3 and shape[0] == 3) or 3 in (len(self.mean or ()), len(self.std or ()))

    def sample_shape(self, stored: Shape) -> Shape:
        """Return the shape of a preprocessed row, or refuse options that do not fit rows of shape `stored`."""
        return self._find_shapes(stored)[2]

    def apply(self, rows: np.ndarray) -> np.ndarray:
        """Return the preprocessed rows as a new C-contiguous float32 array. Overflow gives infinities."""
        unpacked, image, final = self._find_shapes(rows.shape[1:])
        with np.errstate(all="ignore"):
            x = rows.reshape(len(rows), *unpacked)
            x = np.moveaxis(x, -1, 1) if self.channels_last else x
            x = x.astype(np.float32, order="C").reshape(len(rows), *image)
            if self.resize is not None:
                x = resize_images(x, self.resize)
            if (self.scale, self.shift) != (1, 0):
                x *= np.float32(self.scale)
                x += np.float32(self.shift)
            per_channel = (-1,) + (1,) * (x.ndim - 2)
            if self.mean is not None:
                x -= np.array(self.mean, np.float32).reshape(per_channel)
            if self.std is not None:
                x /= np.array(self.std, np.float32).reshape(per_channel)
        return x.reshape(len(rows), *final)

    def _find_shapes(self, stored: Shape) -> tuple[Shape, Shape, Shape]:
        """Return a row's shape before its channels move, before it is resized, and at the end."""
        unpacked, wanted = stored or (1,), self.input_shape
        early = wanted if wanted and len(wanted) in (2, 3) and math.prod(wanted) == math.prod(stored) else None
        image = unpacked
        if self.channels_last:
            if early and len(unpacked) == 1:
                unpacked = (*early[1:], early[0])
            if len(unpacked) < 2 or _has_channels_first(unpacked):
                raise InputError(
                    f"--channels-last expects rows of HEIGHT,WIDTH,CHANNELS, but they have shape {stored}. "
                    "Leave it out, or for flat rows add --input-shape CHANNELS,HEIGHT,WIDTH."
                )
            image = (unpacked[-1], *unpacked[:-1])
        if early:
            image = _check_reshape(image, early)
        resized = image
        if self.resize is not None:
            if len(image) not in (2, 3) or _has_channels_first(image[::-1]):
                raise InputError(
                    f"--resize expects images of CHANNELS,HEIGHT,WIDTH, but rows have shape {image}. "
                    "Add --channels-last if the channels come last, or --input-shape if the rows are flat."
                )
            resized = (*image[:-2], *self.resize)
        for flag, values in (("--mean", self.mean), ("--std", self.std)):
            if values is not None and len(values) not in (1, resized[0]):
                raise InputError(
                    f"{flag} has {len(values)} values, but rows of shape {resized} have {resized[0]} along "
                    "their first axis. Give one value or one per channel, or add --channels-last."
                )
        return unpacked, image, _check_reshape(resized, wanted) if wanted and not early else resized


def resize_images(images: np.ndarray, size: Shape) -> np.ndarray:
    """Resample the last two axes of a float32 array, bilinearly and with antialiasing."""
    if images.shape[-2:] == size:
        return images
    from PIL import Image

    planes = images.reshape(-1, *images.shape[-2:])
    resized = np.empty((len(planes), *size), np.float32)
    for plane, target in zip(planes, resized, strict=True):
        target[:] = np.asarray(Image.fromarray(plane).resize((size[1], size[0]), Image.Resampling.BILINEAR))
    return resized.reshape(*images.shape[:-2], *size)


def _has_channels_first(shape: Shape) -> bool:
    return len(shape) == 3 and shape[0] <= _MAX_COLOUR_CHANNELS < shape[-1]


def _check_reshape(found: Shape, wanted: Shape) -> Shape:
    if math.prod(found) != math.prod(wanted):
        raise InputError(
            f"--input-shape {wanted} holds {math.prod(wanted):,} values, but a row of shape {found} has "
            f"{math.prod(found):,}. Give the shape of one sample, without the batch axis."
        )
    old, new = ([n for n in shape if n > 1] for shape in (found, wanted))
    if old != new and sorted(old) == sorted(new):
        raise InputError(
            f"--input-shape {wanted} has the axes of a row, {found}, in another order, and reshaping would "
            "scramble the values. Give it channels first, with --channels-last if they are stored last."
        )
    return wanted


def _check_each(value: object, flag: str, check: Callable[[object, str], float]) -> tuple[float, ...] | None:
    """Return one number or several as a tuple, each as `check` returns it."""
    if value is None:
        return None
    items = value.tolist() if hasattr(value, "tolist") else value
    items = items if isinstance(items, list | tuple) else [items]
    if not items:
        raise InputError(f"{flag} is empty. Give at least one number, or leave it out.")
    return tuple(check(item, flag) for item in items)


def _check_finite(value: object, flag: str) -> float:
    if not isinstance(value, Real) or not abs(float(value)) <= float(np.finfo(np.float32).max):
        raise InputError(f"{flag} takes finite numbers, not {value!r}.")
    return float(value)
