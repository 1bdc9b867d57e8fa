"""Image files, from a folder or a table's column, decoded by Pillow as they are read."""

import functools
import itertools
import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import IO, TYPE_CHECKING

import numpy as np

from concap_scale.data.blocks import Computed, Dataset
from concap_scale.data.contents import Contents, ReadOptions, list_names, reading
from concap_scale.data.named import make_contents
from concap_scale.data.preprocessing import resize_images
from concap_scale.errors import InputError
from concap_scale.remarks import note, refuse

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageFile import ImageFile

_DEEP_MODES = ("F", "I", "I;16", "I;16B", "I;16L", "I;16N")
_GREY_MODES = ("1", "L", "LA", *_DEEP_MODES)
_NOT_DECODED = ("BUFR", "EPS", "GRIB", "HDF5", "MPEG", "PALM", "PDF", "WMF")  # Pillow only writes or recognises these.
_ORIENTATION_TAG = 274
_HEADERS_PER_TASK, _HEADER_BYTES = 64, 1 << 20
_BYTES_PER_PIXEL = 18  # The copies of an image take about this much while it is decoded and resized.


@functools.cache
def _list_suffixes() -> frozenset[str]:
    from PIL import Image

    return frozenset(suffix for suffix, kind in Image.registered_extensions().items() if kind not in _NOT_DECODED)


def is_image_file(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in _list_suffixes()  # noqa: PTH122


def has_colour(image: "Image") -> bool:
    return image.mode not in _GREY_MODES


def to_rgb(image: "Image") -> "Image":
    image.load()
    if image.mode == "RGB":
        return image
    return (image.convert("RGBA") if image.mode == "P" else image).convert("RGB")  # a palette may carry transparency


def read_pixels(image: "Image", *, colour: bool) -> np.ndarray:
    """Return an image as (C, H, W), with its stored values: RGB if `colour`, and otherwise one channel."""
    if image.mode in _DEEP_MODES:
        return np.tile(np.asarray(image, np.float32), (3 if colour else 1, 1, 1))
    return np.asarray(to_rgb(image)).transpose(2, 0, 1) if colour else np.asarray(image.convert("L"))[None]


def open_image_files(
    names: Sequence[str],
    open_file: Callable[[int], IO[bytes]],
    options: ReadOptions,
    where: object,
    *,
    mode: str | None = None,
    resize_all: bool = False,
) -> Contents:
    """Open images upright and in `mode`, or as the model's processor encodes them. Grey ones are RGB if any is.

    Images that differ in size are resized as they are read, since they have no common shape before.
    `open_file` is called from several threads at once.
    """
    from PIL import Image, ImageOps, TiffImagePlugin

    Image.init()  # Pillow would load its plugins when it first needs one, and a second thread could then miss them.
    processor, encoding = options.image_processor, threading.Lock()
    turned, animated, reduced = set(), set(), set()

    @contextmanager
    def open_stored(at: int) -> Iterator["ImageFile"]:
        # Given a path, Pillow would map an uncompressed TIFF with its width and height already turned.
        with reading(names[at]), open_file(at) as file, Image.open(file) as stored:
            yield stored

    def read_header(at: int) -> tuple[int, int, str]:
        """Return the height, width and mode that `open_image` will give."""
        with open_stored(at) as stored:
            if _loses_depth(stored) or (processor is not None and stored.mode in _DEEP_MODES):
                reduced.add(at)
            if getattr(stored, "is_animated", False) and stored.format != "MPO":  # A photo's other frames are previews.
                animated.add(at)
            orientation = Image.Image.getexif(stored).get(_ORIENTATION_TAG)  # PNG's own method decodes the pixels.
            if orientation in range(2, 9):
                turned.add(at)
            width, height = stored.size
            if isinstance(stored, TiffImagePlugin.TiffImageFile):  # Some versions of Pillow have turned its size.
                width, height = stored.tag_v2[TiffImagePlugin.IMAGEWIDTH], stored.tag_v2[TiffImagePlugin.IMAGELENGTH]
            if orientation in range(5, 9):
                width, height = height, width
            return height, width, mode or stored.mode

    def read_headers(task: int) -> list[tuple[int, int, str]]:
        return [read_header(at) for at in range(starts[task], min(starts[task] + _HEADERS_PER_TASK, len(names)))]

    @contextmanager
    def open_image(at: int) -> Iterator[Image.Image]:
        with open_stored(at) as stored:
            image = ImageOps.exif_transpose(stored) if at in turned else stored
            yield image if mode in (None, image.mode) else image.convert(mode)

    sizes: dict[tuple[int, ...], str] = {}
    depths: dict[bool, str] = {}
    colour, are_floats = options.rgb, False
    decoding_bytes = np.zeros(len(names), np.int64)
    starts = range(0, len(names), _HEADERS_PER_TASK)
    headers = options.decoder.map(read_headers, np.full(len(starts), _HEADER_BYTES))
    for at, (height, width, image_mode) in enumerate(itertools.chain.from_iterable(headers)):
        sizes.setdefault((height, width), names[at])
        depths.setdefault(image_mode in _DEEP_MODES, names[at])
        colour |= image_mode not in _GREY_MODES
        are_floats |= image_mode == "F"
        decoding_bytes[at] = _BYTES_PER_PIXEL * height * width
    if turned:
        note(
            f"{len(turned):,} of the images are turned upright by their EXIF orientation, such as {names[min(turned)]}."
        )
    if animated:
        refuse(
            "left_out",
            f"{len(animated):,} of the images have several frames, of which only the first would be read: "
            f"{list_names(names[at] for at in sorted(animated))}. Save each frame as a file, or all as one .npy array.",
        )
    if reduced:
        refuse(
            "image_depth",
            f"{names[min(reduced)]} has 16 bits a value or more, but would be cut to 8, as would {len(reduced) - 1:,} "
            "more. Save the images at 8 bits or, to keep their depth, as one .npy array.",
        )

    if processor is not None:  # Its arrays are computed as they are read, being up to a hundred times the files' size.

        def encode(at: int) -> dict[str, np.ndarray]:
            with open_image(at) as image:
                rgb = to_rgb(image)
                with encoding:  # A processor need not be thread-safe.
                    return processor.encode_images([rgb])

        def open_input(key: str) -> Dataset:
            return _stack_files(names, lambda at: encode(at)[key][0], decoding_bytes)

        return make_contents({key: open_input(key) for key in encode(0)}, options, where, encoded=True)

    if len(depths) > 1:
        raise InputError(
            f"{depths[True]} is read with more than 8 bits a value and {depths[False]} is not, so no one "
            "--scale fits both. Save all the images at one depth."
        )
    if len(sizes) > 1 and options.resize is None:
        found = " and ".join(f"{name} is {size}" for size, name in list(sizes.items())[:2])
        raise InputError(f"The images differ in size: {found}. Add --resize with the size that the model takes.")
    size = options.resize if len(sizes) > 1 or resize_all else None

    def decode(at: int) -> np.ndarray:
        with open_image(at) as image:
            values = read_pixels(image, colour=colour)
        if size is None:
            return values
        return np.stack([resize_images(plane.astype(np.float32, order="C"), size) for plane in values])

    return Contents(_stack_files(names, decode, decoding_bytes), are_pixels=not are_floats)


def _stack_files(names: Sequence[str], decode: Callable[[int], np.ndarray], decoding_bytes: np.ndarray) -> Dataset:
    """Return a Dataset whose rows are the files, each decoded when it is read."""
    first = decode(0)

    def read_rows(start: int, stop: int) -> np.ndarray:
        block = np.empty((stop - start, *first.shape), first.dtype)
        for at in range(start, stop):
            values = decode(at)
            if values.shape != first.shape:
                raise InputError(
                    f"{names[at]} gives values of shape {values.shape}, but {names[0]} gives {first.shape}. "
                    "Save the images at one size."
                )
            block[at - start] = values
        return block

    return Computed((len(names), *first.shape), first.dtype, read_rows, decoding_bytes)


def _loses_depth(image: "ImageFile") -> bool:
    """Whether the file has 16-bit colour. Pillow has no mode for it, so only the decoder's arguments show it."""
    decoder, *_, arguments = image.tile[0] if image.tile else ("", "")
    if decoder.startswith("ppm") and image.mode == "RGB" and isinstance(arguments, tuple):
        return arguments[-1] > 255
    return image.mode not in _DEEP_MODES and re.search(";16[BLN]", str(arguments)) is not None
