"""A folder of images, with a class per subfolder, in the order of torchvision's ImageFolder."""

import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from concap_scale.data.arrays import SlicedArray
from concap_scale.data.blocks import clip
from concap_scale.data.container import Contents, ReadOptions, listing, reading
from concap_scale.data.preprocessing import resize_images
from concap_scale.errors import ConcapWarning, InputError

SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".pbm", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
_GREY_MODES = ("1", "L", "LA")
_DEEP_MODES = ("F", "I", "I;16", "I;16B", "I;16L", "I;16N")


def open_images(folder: Path, options: ReadOptions) -> Contents:
    classes = sorted(p.name for p in folder.iterdir() if p.is_dir() and _visible(p.name))
    by_class = {name: _image_files(folder / name) for name in classes}
    loose = sorted(str(p) for p in folder.iterdir() if p.is_file() and _is_image(p.name))
    files = [file for found in by_class.values() for file in found]
    if not files and not loose:
        found = listing(sorted(p.name for p in folder.iterdir())) or "nothing"
        raise InputError(
            f"The folder {folder} holds no images, zarr array or CIFAR batches. Name a file in it; it has: {found}."
        )
    if files and loose:
        raise InputError(
            f"{folder} has images both in class subfolders and beside them, such as {loose[0]}. "
            "Move those into a class or out of the folder."
        )
    if loose:
        return Contents(ImageFiles(loose, options.resize))
    if empty := [name for name, found in by_class.items() if not found]:
        message = f"These subfolders of {folder} hold no images but keep their class numbers: {listing(empty)}."
        warnings.warn(message, ConcapWarning, stacklevel=2)
    targets = np.repeat(np.arange(len(classes)), [len(found) for found in by_class.values()])
    return Contents(ImageFiles(files, options.resize), SlicedArray(targets))


def pixels(image: Any, *, colour: bool | None = None) -> np.ndarray:
    """A PIL image as (C, H, W), with its stored values: one channel if grey, otherwise RGB."""
    if image.mode in _DEEP_MODES:
        return np.asarray(image, np.float32)[None]
    if not (image.mode not in _GREY_MODES if colour is None else colour):
        return np.asarray(image.convert("L"))[None]
    image = image.convert("RGBA") if image.mode == "P" else image  # a palette may carry transparency
    return np.asarray(image.convert("RGB")).transpose(2, 0, 1)


class ImageFiles:
    """A Dataset of (C, H, W) images. Grey ones become RGB if any has colour.

    Images that differ in size are resized as they are read, since they have no common shape before.
    """

    file_per_row = True

    def __init__(self, files: list[str], resize: tuple[int, ...] | None) -> None:
        from PIL import Image

        self._files = files
        sizes: dict[tuple[int, ...], str] = {}
        depths: dict[bool, str] = {}
        self._colour = False
        for file in files:
            with reading(file), Image.open(file) as image:  # reads only the header
                sizes.setdefault((image.height, image.width), file)
                depths.setdefault(image.mode in _DEEP_MODES, file)
                self._colour |= image.mode not in _GREY_MODES + _DEEP_MODES
        if len(depths) > 1:
            raise InputError(
                f"{depths[True]} has more than 8 bits a value and {depths[False]} does not, so no one "
                "--scale fits both. Save all the images at one depth."
            )
        size, *others = sizes
        if others:
            if resize is None:
                raise InputError(
                    f"The images differ in size: {sizes[size]} is {size} and {sizes[others[0]]} is "
                    f"{others[0]}. Add --resize with the size that the model takes."
                )
            size = resize
        self.shape = (len(files), 3 if self._colour else 1, *size)
        self.dtype = np.dtype(np.float32 if others or True in depths else np.uint8)

    def read(self, start: int, stop: int) -> np.ndarray:
        from PIL import Image

        start, stop = clip(start, stop, self.shape[0])
        rows = np.empty((stop - start, *self.shape[1:]), self.dtype)
        for row, file in zip(rows, self._files[start:stop], strict=True):
            with reading(file), Image.open(file) as image:
                values = pixels(image, colour=self._colour)
            row[:] = resize_images(values.astype(self.dtype, order="C"), self.shape[2:])
        return rows


def _image_files(folder: Path) -> list[str]:
    found = []
    for root, folders, names in os.walk(folder, followlinks=True):
        folders[:] = filter(_visible, folders)
        found += [(root, name) for name in names if _is_image(name)]
    return [f"{root}{os.sep}{name}" for root, name in sorted(found)]


def _visible(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "__pycache__")


def _is_image(name: str) -> bool:
    return _visible(name) and name.lower().endswith(SUFFIXES)
