"""Splitting what a loader yields into the model's inputs and the targets."""

from collections.abc import Hashable, Mapping
from numbers import Number
from typing import Any

import numpy as np

from concap_scale.data.arrays import is_a, is_array, is_pair, one_hot_rows, to_numpy
from concap_scale.data.columns import ID_NAMES, split_columns, text_columns
from concap_scale.data.container import ReadOptions, account
from concap_scale.data.formats.images import as_rgb, has_colour, pixels
from concap_scale.data.formats.texts import holds_texts
from concap_scale.data.named import TARGET_KEYS
from concap_scale.errors import InputError

Batch = tuple[dict[str, np.ndarray], np.ndarray | None]  # rows of each input, and their targets

PLAIN = ""  # the name of a lone input, which the model takes by position
_SECOND = "second"  # the name of the second text of a pair
_IMAGE_KEYS = ("image", "images", "img")
_INPUT_KEYS = ("x", "input", "inputs", *_IMAGE_KEYS, "pixel_values", "input_ids", "data", "features")


Roles = tuple[dict[str, Hashable], Hashable]  # a sample's key for each input, and that of its target or None


def is_image(value: object) -> bool:
    return is_a(value, "PIL.Image", "Image")


class SampleSplitter:
    """Splits the samples or batches of one loader, and remembers what it met among them."""

    def __init__(self, options: ReadOptions) -> None:
        self._options = options
        self._roles: dict[tuple[Hashable, ...], Roles] = {}
        self._left_out: dict[str, None] = {}
        self.grey: dict[str, bool] = {}  # for each input of images, which are given as RGB, whether all were grey
        self.encoded = False

    @property
    def saw_mapping(self) -> bool:
        return bool(self._roles)

    def is_batch(self, item: object, *, unless_one_hot: bool = False) -> bool:
        """Whether the item is a pair with the same first axis. A sample with a one-hot target may be one by chance."""
        inputs, y = self._parts(item)
        if not is_pair((next(iter(inputs.values())), y)):
            return False
        return not (unless_one_hot and y.ndim == 1 and len(y) > 2 and one_hot_rows(to_numpy(y)[None])[0])

    def split(self, item: object, *, batched: bool) -> Batch:
        """An item's rows and their targets. A target that is not a class, such as a mask or a box, is left out."""
        inputs, y = self._parts(item, batched=batched)
        arrays: dict[str, np.ndarray] = {}
        encoder = self._options.encoder_of("image")
        for name, x in inputs.items():
            if is_image(x) and encoder is not None:
                arrays |= encoder.encode_images([as_rgb(x)])
                self.encoded = True
            elif is_image(x):
                arrays[name] = pixels(x, colour=True)[None]
                self.grey[name] = self.grey.get(name, not self._options.rgb) and not has_colour(x)
            else:
                arrays[name] = to_numpy(x) if batched else to_numpy(x)[None]
        if y is None:
            return arrays, None
        if not isinstance(y, Mapping) and not is_image(y):
            classes = to_numpy(y) if batched else to_numpy(y)[None]
            if classes.ndim in (1, 2) and len(classes) == len(next(iter(arrays.values()))):
                return arrays, classes
        self._left_out["the target, which is no class"] = None
        return arrays, None

    def account_for_entries(self) -> None:
        account(self._left_out, (), "item", "each sample")

    def _parts(self, item: Any, *, batched: bool = False) -> tuple[dict[str, Any], Any]:
        x, y = item, None
        takes_text = self._options.encoder_of("text") is not None
        labelled_text = takes_text and not batched and holds_texts(item) and len(item) == 2
        if isinstance(item, tuple | list) and item and (labelled_text or not np.isscalar(item[0])):
            x, y = item[0], item[1] if len(item) > 1 else None
            self._left_out |= {f"number {at} (counting from 0)": None for at in range(2, len(item))}
        if takes_text and isinstance(x, tuple | list) and len(x) == 2 and holds_texts(x[0] if batched else x):
            return {PLAIN: x[0], _SECOND: x[1]}, y
        if not isinstance(x, Mapping):
            return {PLAIN: x}, y
        keys = tuple(x)
        if keys not in self._roles:
            inputs, label = self._roles[keys] = self._find_roles(x)
            self._left_out |= {str(key): None for key in keys if key not in (*inputs.values(), label)}
        inputs, label = self._roles[keys]
        return {name: x[key] for name, key in inputs.items()}, y if label is None else x[label]

    def _find_roles(self, sample: Mapping[Hashable, object]) -> Roles:
        keys, input_key = {str(key): key for key in sample}, self._options.input_key
        names, label = split_columns(list(keys), self._options, "the samples", TARGET_KEYS)
        target = None if label is None else keys[label]
        names = [name for name in names if name not in TARGET_KEYS or name == input_key]
        if self._options.encoder_of("text"):
            texts = [name for name in names if isinstance(sample[keys[name]], str) or holds_texts(sample[keys[name]])]
            if columns := text_columns(list(keys), texts, self._options, "the samples"):
                return {name: keys[column] for name, column in zip((PLAIN, _SECOND), columns, strict=False)}, target
        known = [name for name in names if name in (*_INPUT_KEYS, input_key)]
        others = [n for n in names if n not in known and n.lower() not in ID_NAMES and _is_numeric(sample[keys[n]])]
        # Beside an image, a mask is more often a segmentation to be predicted than an input.
        masked = any("mask" in name.lower() or name.endswith("_ids") for name in others)
        if len(known) == 1 and others and input_key is None and (known[0] in _IMAGE_KEYS or not masked):
            model = self._options.model()
            others = [name for name in others if name in model.keywords or model.takes_any_keyword]
        inputs = known + others or names
        if not inputs:
            raise InputError(f"A sample is a dict with the keys {list(sample)}, and none is an input. Add one.")
        lone = len(inputs) == 1 and input_key is None
        return {PLAIN if lone else name: keys[name] for name in inputs}, target


def _is_numeric(value: object) -> bool:
    while isinstance(value, list | tuple) and value:
        value = value[0]
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return isinstance(value, Number) or is_array(value) or is_image(value)
